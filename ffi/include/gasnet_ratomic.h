/* Remote atomics. Where the domain uses the processor's atomics, an operation on a neighbour's
 * segment is done here. Anything else, every error included, goes to the library. */
#ifndef GASLINEI_RATOMIC_H
#define GASLINEI_RATOMIC_H

#include "gasnetex.h"

GASNETT_BEGIN_EXTERNC

void gex_AD_Create(gex_AD_t *ad_p, gex_TM_t tm, gex_DT_t dt, gex_OP_t ops, gex_Flags_t flags);
void gex_AD_Destroy(gex_AD_t ad);
gex_Flags_t gex_AD_QueryFlags(gex_AD_t ad);
gex_TM_t gex_AD_QueryTM(gex_AD_t ad);
gex_DT_t gex_AD_QueryDT(gex_AD_t ad);
gex_OP_t gex_AD_QueryOps(gex_AD_t ad);
void gex_AD_SetCData(gex_AD_t ad, const void *data);
void *gex_AD_QueryCData(gex_AD_t ad);

struct gaslinei_cached_window {
  struct gaslinei_window window;
  gex_Rank_t rank;
};

/* How a domain begins. The rest is private to the library. */
struct gaslinei_domain_head {
  struct gaslinei_reach by_rank, by_job_rank;
  gex_DT_t dt;
  gex_OP_t ops;
  /* Copies of the neighbours' windows, at their ranks in the team modulo the length. An atomic
   * instruction is not overlapped with the loads that lead to it, and this way has the fewest. */
  struct gaslinei_cached_window cache[256];
};

gex_Event_t gaslinei_atomic_far(gex_AD_t, gex_DT_t, void *result, gex_Rank_t, void *, gex_OP_t,
                                uint64_t operand1, uint64_t operand2, gex_Flags_t, int mode,
                                const char *call);

GASLINEI_INLINE int gaslinei_atomic_near(gex_AD_t ad, gex_DT_t dt, gex_Rank_t rank, void *address,
                                         size_t size, gex_OP_t op, gex_Flags_t flags,
                                         char **local_p) {
  const struct gaslinei_domain_head *head = (const struct gaslinei_domain_head *)ad;
  const struct gaslinei_cached_window *cached = &head->cache[rank % 256];
  size_t offset = (uintptr_t)address - cached->window.base;
  if (GASNETT_PREDICT_FALSE(head->dt != dt || !(head->ops & op) || (op & (op - 1)) ||
                            (uintptr_t)address % size != 0))
    return 0;
  if (flags & GEX_FLAG_RANK_IS_JOBRANK)
    return gaslinei_mapped(&head->by_job_rank, rank, address, 0, local_p);
  if (GASNETT_PREDICT_FALSE(cached->rank != (rank | gaslinei_in_handler) ||
                            offset >= cached->window.limit))
    return gaslinei_mapped(&head->by_rank, rank, address, 0, local_p);
  *local_p = cached->window.local + offset;
  return 1;
}

#define GASLINEI_EITHER(op) \
  case op:                  \
  case GEX_OP_TO_FETCHING(op)

#define GASLINEI_SWAP_IF_SAME_BITS                                                         \
  seen = a.bits;                                                                           \
  __atomic_compare_exchange_n(word, &seen, b.bits, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED); \
  return seen

/* The operations that the processor has for integers. */
#define GASLINEI_INTEGER_CASES(U)                                                               \
  GASLINEI_EITHER(GEX_OP_ADD): return __atomic_fetch_add(word, a.bits, __ATOMIC_RELAXED);       \
  GASLINEI_EITHER(GEX_OP_SUB): return __atomic_fetch_sub(word, a.bits, __ATOMIC_RELAXED);       \
  GASLINEI_EITHER(GEX_OP_INC): return __atomic_fetch_add(word, 1, __ATOMIC_RELAXED);            \
  GASLINEI_EITHER(GEX_OP_DEC): return __atomic_fetch_sub(word, 1, __ATOMIC_RELAXED);            \
  GASLINEI_EITHER(GEX_OP_AND): return __atomic_fetch_and(word, a.bits, __ATOMIC_RELAXED);       \
  GASLINEI_EITHER(GEX_OP_OR): return __atomic_fetch_or(word, a.bits, __ATOMIC_RELAXED);         \
  GASLINEI_EITHER(GEX_OP_XOR): return __atomic_fetch_xor(word, a.bits, __ATOMIC_RELAXED);       \
  GASLINEI_EITHER(GEX_OP_CAS):                                                                  \
    GASLINEI_SWAP_IF_SAME_BITS;

/* A float is equal to just those with the same bits, unless it is a zero or a NaN. */
#define GASLINEI_FLOAT_CASES(U)                                                      \
  GASLINEI_EITHER(GEX_OP_CAS):                                                       \
    if (GASNETT_PREDICT_FALSE(!(U)(a.bits << 1) || GASLINEI_IS_NAN(U, a.bits))) break; \
    GASLINEI_SWAP_IF_SAME_BITS;

/* Whether x wins a minimum or maximum against y, where `beats` is <= or >=. As in IEEE 754-2019, a NaN
 * wins, and -0 is less than +0. Floats are compared by their bits, which raises no flag and holds
 * under -ffast-math too. */
#define GASLINEI_INTEGER_WINS(U, x, beats, y) (x.value beats y.value)
#define GASLINEI_FLOAT_WINS(U, x, beats, y) \
  (GASLINEI_IS_NAN(U, x.bits) ||            \
   (!GASLINEI_IS_NAN(U, y.bits) && GASLINEI_ORDER(U, x.bits) beats GASLINEI_ORDER(U, y.bits)))
#define GASLINEI_SIGN(U) ((U)1 << (8 * sizeof(U) - 1))
#define GASLINEI_IS_NAN(U, bits) \
  GASNETT_PREDICT_FALSE((U)((bits) << 1) > (sizeof(U) == 4 ? 0xff000000U : (uint64_t)0x7ff << 53))
#define GASLINEI_ORDER(U, bits) ((bits) ^ ((U)-((bits) >> (8 * sizeof(U) - 1)) | GASLINEI_SIGN(U)))

/* Whether a compare-and-swap finds x equal to y. */
#define GASLINEI_INTEGER_EQUAL(U, x, y) (x.bits == y.bits)
#define GASLINEI_FLOAT_EQUAL(U, x, y) \
  (x.bits == y.bits ? !GASLINEI_IS_NAN(U, x.bits) : !((x.bits | y.bits) & ~GASLINEI_SIGN(U)))

/* gex_AD_Op{NB,NBI}_D on the type T, whose bits are a U. Arithmetic is done on the member `math`,
 * which for integers is the unsigned one so that it wraps. */
#define GASLINEI_ATOMIC(D, T, U, math, KIND)                                                       \
  typedef union {                                                                                  \
    T value;                                                                                       \
    U bits;                                                                                        \
  } gaslinei_##D;                                                                                  \
  GASLINEI_INLINE U gaslinei_apply_##D(U *word, gex_OP_t op, gaslinei_##D a, gaslinei_##D b) {     \
    gaslinei_##D old, next;                                                                        \
    U seen; /* apart from `old`, which would otherwise be kept in memory */                        \
    switch (op) {                                                                                  \
      GASLINEI_##KIND##_CASES(U)                                                                   \
      case GEX_OP_GET: return __atomic_load_n(word, __ATOMIC_RELAXED);                             \
      case GEX_OP_SET: __atomic_store_n(word, a.bits, __ATOMIC_RELAXED); return 0;                 \
      case GEX_OP_SWAP: return __atomic_exchange_n(word, a.bits, __ATOMIC_RELAXED);                \
      default: break;                                                                              \
    }                                                                                              \
    seen = __atomic_load_n(word, __ATOMIC_RELAXED);                                                \
    do {                                                                                           \
      old.bits = seen;                                                                             \
      switch (op) {                                                                                \
        GASLINEI_EITHER(GEX_OP_ADD): next.math = old.math + a.math; break;                         \
        GASLINEI_EITHER(GEX_OP_SUB): next.math = old.math - a.math; break;                         \
        GASLINEI_EITHER(GEX_OP_INC): next.math = old.math + 1; break;                              \
        GASLINEI_EITHER(GEX_OP_DEC): next.math = old.math - 1; break;                              \
        GASLINEI_EITHER(GEX_OP_MULT): next.math = old.math * a.math; break;                        \
        GASLINEI_EITHER(GEX_OP_CAS):                                                               \
          if (!GASLINEI_##KIND##_EQUAL(U, old, a)) return old.bits;                                \
          next = b;                                                                                \
          break;                                                                                   \
        GASLINEI_EITHER(GEX_OP_MIN):                                                               \
          if (GASLINEI_##KIND##_WINS(U, old, <=, a)) return old.bits;                              \
          next = a;                                                                                \
          break;                                                                                   \
        default:                                                                                   \
          if (GASLINEI_##KIND##_WINS(U, old, >=, a)) return old.bits;                              \
          next = a;                                                                                \
      }                                                                                            \
    } while (!__atomic_compare_exchange_n(word, &seen, next.bits, 1, __ATOMIC_RELAXED,             \
                                          __ATOMIC_RELAXED));                                      \
    return old.bits;                                                                               \
  }                                                                                                \
  GASLINEI_INLINE gex_Event_t gaslinei_atomic_##D(gex_AD_t ad, T *result, gex_Rank_t rank,         \
                                                  void *address, gex_OP_t op, T operand1,          \
                                                  T operand2, gex_Flags_t flags, int mode,         \
                                                  const char *call) {                              \
    gaslinei_##D a, b, old;                                                                        \
    char *near;                                                                                    \
    a.value = operand1;                                                                            \
    b.value = operand2;                                                                            \
    if (flags & GEX_FLAG_AD_REL) GASLINEI_FENCE(__ATOMIC_RELEASE);                                 \
    if (GASNETT_PREDICT_FALSE(                                                                     \
            !gaslinei_atomic_near(ad, GEX_DT_##D, rank, address, sizeof(T), op, flags, &near)))    \
      return GASLINEI_MARKED(gaslinei_atomic_far)(ad, GEX_DT_##D, result, rank, address, op, a.bits, b.bits, flags, \
                                 mode, call);                                                      \
    old.bits = gaslinei_apply_##D((U *)(void *)near, op, a, b);                                    \
    if (op > GEX_OP_CAS && result) *result = old.value;                                            \
    if (flags & GEX_FLAG_AD_ACQ) GASLINEI_FENCE(__ATOMIC_ACQUIRE);                                 \
    return GEX_EVENT_INVALID;                                                                      \
  }                                                                                                \
  GASLINEI_INLINE gex_Event_t gex_AD_OpNB_##D(gex_AD_t ad, T *result, gex_Rank_t rank,             \
                                              void *address, gex_OP_t op, T operand1, T operand2,  \
                                              gex_Flags_t flags) {                                 \
    return gaslinei_atomic_##D(ad, result, rank, address, op, operand1, operand2, flags,           \
                               GASLINEI_NB, __func__);                                             \
  }                                                                                                \
  GASLINEI_INLINE int gex_AD_OpNBI_##D(gex_AD_t ad, T *result, gex_Rank_t rank, void *address,     \
                                       gex_OP_t op, T operand1, T operand2, gex_Flags_t flags) {   \
    return GASLINEI_AS_int(gaslinei_atomic_##D(ad, result, rank, address, op, operand1, operand2,  \
                                               flags, GASLINEI_NBI, __func__));                    \
  }

GASLINEI_ATOMIC(I32, int32_t, uint32_t, bits, INTEGER)
GASLINEI_ATOMIC(U32, uint32_t, uint32_t, bits, INTEGER)
GASLINEI_ATOMIC(I64, int64_t, uint64_t, bits, INTEGER)
GASLINEI_ATOMIC(U64, uint64_t, uint64_t, bits, INTEGER)
GASLINEI_ATOMIC(FLT, float, uint32_t, value, FLOAT)
GASLINEI_ATOMIC(DBL, double, uint64_t, value, FLOAT)

GASNETT_END_EXTERNC

#endif
