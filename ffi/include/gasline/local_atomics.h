/* Fences, and atomics between the threads of one process, for gasnet_tools.h. */
#ifndef GASLINEI_LOCAL_ATOMICS_H
#define GASLINEI_LOCAL_ATOMICS_H

/* ThreadSanitizer does not understand a fence, and GCC warns of that. It does understand this. */
#ifdef __SANITIZE_THREAD__
extern int gaslinei_fences;
#define GASLINEI_FENCE(order) ((void)__atomic_fetch_add(&gaslinei_fences, 0, order))
#else
#define GASLINEI_FENCE(order) __atomic_thread_fence(order)
#endif

#define gasnett_compiler_fence() __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define gasnett_local_rmb() GASLINEI_FENCE(__ATOMIC_ACQUIRE)
/* A write barrier also holds back later loads, which takes a full fence. */
#define gasnett_local_wmb() GASLINEI_FENCE(__ATOMIC_SEQ_CST)
#define gasnett_local_mb() GASLINEI_FENCE(__ATOMIC_SEQ_CST)
/* Never weaker, since the progress thread may run handlers even in a SEQ client. */
#define gasnett_weak_rmb() gasnett_local_rmb()
#define gasnett_weak_wmb() gasnett_local_wmb()
#define gasnett_weak_mb() gasnett_local_mb()

#if defined(__x86_64__)
#define gasnett_spinloop_hint() __asm__ __volatile__("pause" : : : "memory")
#elif defined(__aarch64__)
#define gasnett_spinloop_hint() __asm__ __volatile__("yield" : : : "memory")
#else
#define gasnett_spinloop_hint() __asm__ __volatile__("" : : : "memory")
#endif

#define GASNETT_ATOMIC_NONE 0x00
#define GASNETT_ATOMIC_RMB_PRE 0x01
#define GASNETT_ATOMIC_WMB_PRE 0x02
#define GASNETT_ATOMIC_MB_PRE 0x03
#define GASNETT_ATOMIC_RMB_POST 0x04
#define GASNETT_ATOMIC_WMB_POST 0x08
#define GASNETT_ATOMIC_MB_POST 0x0C
#define GASNETT_ATOMIC_RMB_POST_IF_TRUE 0x10
#define GASNETT_ATOMIC_RMB_POST_IF_FALSE 0x20
#define GASNETT_ATOMIC_REL GASNETT_ATOMIC_WMB_PRE
#define GASNETT_ATOMIC_ACQ GASNETT_ATOMIC_RMB_POST
#define GASNETT_ATOMIC_ACQ_IF_TRUE GASNETT_ATOMIC_RMB_POST_IF_TRUE
#define GASNETT_ATOMIC_ACQ_IF_FALSE GASNETT_ATOMIC_RMB_POST_IF_FALSE

GASLINEI_INLINE void gaslinei_fence_before(int flags) {
  if ((flags & GASNETT_ATOMIC_MB_PRE) == GASNETT_ATOMIC_MB_PRE) gasnett_local_mb();
  else if (flags & GASNETT_ATOMIC_MB_PRE) GASLINEI_FENCE(__ATOMIC_ACQ_REL);
}

GASLINEI_INLINE void gaslinei_fence_after(int flags) {
  const int reads = GASNETT_ATOMIC_ACQ | GASNETT_ATOMIC_ACQ_IF_TRUE | GASNETT_ATOMIC_ACQ_IF_FALSE;
  if (flags & GASNETT_ATOMIC_WMB_POST) gasnett_local_mb();
  else if (flags & reads) gasnett_local_rmb();
}

#define GASLINEI_FENCED(T, expr) \
  T result;                      \
  gaslinei_fence_before(flags);  \
  result = expr;                 \
  gaslinei_fence_after(flags);   \
  return result

/* Clients may cast any integer or float of the same width to one of these types. */
#define GASLINEI_LOCAL_ATOMIC(A, T)                                                             \
  typedef struct __attribute__((__may_alias__)) {                                               \
    T gaslinei_word;                                                                            \
  } A##_t;                                                                                      \
  GASLINEI_INLINE void A##_set(A##_t *p, T v, int flags) {                                      \
    gaslinei_fence_before(flags);                                                               \
    __atomic_store_n(&p->gaslinei_word, v, __ATOMIC_RELAXED);                                   \
    gaslinei_fence_after(flags);                                                                \
  }                                                                                             \
  GASLINEI_INLINE T A##_read(const A##_t *p, int flags) {                                       \
    GASLINEI_FENCED(T, __atomic_load_n(&p->gaslinei_word, __ATOMIC_RELAXED));                   \
  }                                                                                             \
  GASLINEI_INLINE T A##_add(A##_t *p, T v, int flags) {                                         \
    GASLINEI_FENCED(T, __atomic_add_fetch(&p->gaslinei_word, v, __ATOMIC_RELAXED));             \
  }                                                                                             \
  GASLINEI_INLINE T A##_swap(A##_t *p, T v, int flags) {                                        \
    GASLINEI_FENCED(T, __atomic_exchange_n(&p->gaslinei_word, v, __ATOMIC_RELAXED));            \
  }                                                                                             \
  GASLINEI_INLINE int A##_compare_and_swap(A##_t *p, T old, T v, int flags) {                   \
    GASLINEI_FENCED(int, __atomic_compare_exchange_n(&p->gaslinei_word, &old, v, 0,             \
                                                     __ATOMIC_RELAXED, __ATOMIC_RELAXED));      \
  }                                                                                             \
  GASLINEI_INLINE T A##_subtract(A##_t *p, T v, int flags) { return A##_add(p, 0 - v, flags); } \
  GASLINEI_INLINE void A##_increment(A##_t *p, int flags) { A##_add(p, 1, flags); }             \
  GASLINEI_INLINE void A##_decrement(A##_t *p, int flags) { A##_subtract(p, 1, flags); }        \
  GASLINEI_INLINE int A##_decrement_and_test(A##_t *p, int flags) {                             \
    return A##_subtract(p, 1, flags) == 0;                                                      \
  }

GASLINEI_LOCAL_ATOMIC(gasnett_atomic, uint32_t)
GASLINEI_LOCAL_ATOMIC(gasnett_atomic32, uint32_t)
GASLINEI_LOCAL_ATOMIC(gasnett_atomic64, uint64_t)
GASLINEI_LOCAL_ATOMIC(gasnett_strongatomic, uint32_t)
GASLINEI_LOCAL_ATOMIC(gasnett_strongatomic32, uint32_t)
GASLINEI_LOCAL_ATOMIC(gasnett_strongatomic64, uint64_t)

#define gasnett_atomic_init(v) {(uint32_t)(v)}
#define gasnett_atomic32_init(v) {(uint32_t)(v)}
#define gasnett_atomic64_init(v) {(uint64_t)(v)}
#define gasnett_strongatomic_init gasnett_atomic_init
#define gasnett_strongatomic32_init gasnett_atomic32_init
#define gasnett_strongatomic64_init gasnett_atomic64_init

typedef uint32_t gasnett_atomic_val_t, gasnett_strongatomic_val_t;
typedef int32_t gasnett_atomic_sval_t, gasnett_strongatomic_sval_t;
#define gasnett_atomic_signed(v) ((int32_t)(v))
#define gasnett_strongatomic_signed gasnett_atomic_signed
#define GASNETT_ATOMIC_MAX 0xFFFFFFFFU
#define GASNETT_ATOMIC_SIGNED_MAX 0x7FFFFFFF
#define GASNETT_ATOMIC_SIGNED_MIN (-GASNETT_ATOMIC_SIGNED_MAX - 1)

#define GASNETT_HAVE_ATOMIC_CAS 1
#define GASNETT_HAVE_ATOMIC_ADD_SUB 1
#define GASNETT_HAVE_STRONGATOMIC_CAS 1
#define GASNETT_HAVE_STRONGATOMIC_ADD_SUB 1

#endif
