/* OpenSHMEM's functions. They are in C for the sake of its types, and so that a tool can replace them.
 * What lies in a neighbour's memory is done here. Anything else, every error included, is left to
 * src/shmem. */
#include "shmem_glue.h"

#include <gasnetex.h>
#include <string.h>

#define SITE ((struct site){__func__, __builtin_extract_return_addr(__builtin_return_address(0))})
#define LIKELY GASNETT_PREDICT_TRUE
#define UNLIKELY GASNETT_PREDICT_FALSE
#define NEAR gaslinei_shmem_near

/* Before the program's own constructors, which may start threads. */
__attribute__((__constructor__(101))) static void load(void) { gaslinei_shmem_load(); }

/* The number in the job of a context's PE, or one that is out of range. */
GASLINEI_INLINE unsigned int in_job(shmem_ctx_t ctx, int pe) {
  if (LIKELY(ctx == SHMEM_CTX_DEFAULT)) return pe;
  return ctx && (unsigned int)pe < ctx->size ? ctx->pes[pe] : ~0U;
}

/* Whether some symmetric bytes of one of the first `pes` are mapped here, and if so, where. It may say
 * no near the end of an area. */
GASLINEI_INLINE bool find(const void *address, size_t bytes, unsigned int pe, unsigned int pes, char **near) {
  if (UNLIKELY(pe >= pes)) return false;
  size_t offset = (uintptr_t)address - NEAR.areas[HEAP].base, limit = NEAR.areas[HEAP].limit;
  char *base = NEAR.peers[pe].areas[HEAP];
  if (UNLIKELY(offset >= limit)) {
    offset = (uintptr_t)address - NEAR.areas[VARIABLES].base, limit = NEAR.areas[VARIABLES].limit;
    base = NEAR.peers[pe].areas[VARIABLES];
    if (UNLIKELY(offset >= limit)) return false;
  }
  *near = (char *)((uintptr_t)base + offset);
  return LIKELY(base) && ((__builtin_constant_p(bytes) && bytes <= 16) || LIKELY(bytes <= limit - offset));
}

GASLINEI_INLINE bool find_elements(const void *address, size_t nelems, size_t size, unsigned int pe, char **near) {
  return LIKELY(nelems <= SIZE_MAX / size) && find(address, nelems * size, pe, NEAR.pes, near);
}

GASLINEI_INLINE bool find_word(const void *address, size_t size, unsigned int pe, unsigned int pes, char **near) {
  return LIKELY((uintptr_t)address % size == 0) && find(address, size, pe, pes, near);
}

/* Follows a write to a neighbour. */
GASLINEI_INLINE void wake(unsigned int pe) {
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  if (UNLIKELY(__atomic_load_n(NEAR.peers[pe].armed, __ATOMIC_RELAXED) & GASLINEI_WANTS_WAKING))
    gaslinei_shmem_wake(pe);
}

GASLINEI_INLINE bool try_put(void *dest, const void *source, size_t nelems, size_t size, unsigned int pe) {
  char *near;
  if (UNLIKELY(!find_elements(dest, nelems, size, pe, &near))) return false;
  gaslinei_copy(near, source, nelems * size);
  wake(pe);
  return true;
}

GASLINEI_INLINE bool try_get(void *dest, const void *source, size_t nelems, size_t size, unsigned int pe) {
  char *near;
  if (UNLIKELY(!find_elements(source, nelems, size, pe, &near))) return false;
  gaslinei_copy(dest, near, nelems * size);
  GASLINEI_FENCE(__ATOMIC_ACQUIRE);
  return true;
}

GASLINEI_INLINE bool try_put_signal(void *dest, const void *source, size_t nelems, size_t size, uint64_t *sig_addr,
                                    uint64_t signal, int sig_op, unsigned int pe) {
  char *near = NULL, *flag;
  if (UNLIKELY(sig_op != SHMEM_SIGNAL_SET && sig_op != SHMEM_SIGNAL_ADD)) return false;
  if (UNLIKELY(!find_word(sig_addr, 8, pe, NEAR.pes, &flag))) return false;
  if (nelems && UNLIKELY(!find_elements(dest, nelems, size, pe, &near))) return false;
  gaslinei_copy(near, source, nelems * size);
  if (sig_op == SHMEM_SIGNAL_SET) __atomic_store_n((uint64_t *)flag, signal, __ATOMIC_RELEASE);
  else __atomic_fetch_add((uint64_t *)flag, signal, __ATOMIC_RELEASE);
  wake(pe);
  return true;
}

/* For single elements that go forwards on the remote side. */
GASLINEI_INLINE bool try_strided(struct strided it, bool is_put, unsigned int pe) {
  const ptrdiff_t stride = is_put ? it.dst : it.sst;
  size_t last;
  char *near;
  if (stride <= 0 || __builtin_mul_overflow(it.count - 1, stride, &last) || last == SIZE_MAX) return false;
  if (UNLIKELY(!find_elements(is_put ? it.dest : it.source, last + 1, it.size, pe, &near))) return false;
  char *to = is_put ? near : it.dest;
  const char *from = is_put ? it.source : near;
  for (; it.count; it.count--, to += it.dst * it.size, from += it.sst * it.size) memmove(to, from, it.size);
  if (is_put) wake(pe);
  else GASLINEI_FENCE(__ATOMIC_ACQUIRE);
  return true;
}

/* Whether an atomic could be done here. With `old` null, its result is not needed. */
#define TRY_ATOMIC(T) \
  GASLINEI_INLINE bool try_atomic_##T(const void *address, enum op op, T operand, T comparand, void *old, \
                                      unsigned int pe) { \
    char *near; \
    if (UNLIKELY(!find_word(address, sizeof(T), pe, NEAR.atomic_pes, &near))) return false; \
    T *const word = (T *)near; \
    T was = comparand; \
    switch (op) { \
      case OP_get: was = __atomic_load_n(word, __ATOMIC_ACQUIRE); break; \
      case OP_set: \
        if (old) was = __atomic_exchange_n(word, operand, __ATOMIC_ACQ_REL); \
        else __atomic_store_n(word, operand, __ATOMIC_RELEASE); \
        break; \
      case OP_compare_swap: \
        __atomic_compare_exchange_n(word, &was, operand, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE); \
        break; \
      case OP_add: was = __atomic_fetch_add(word, operand, __ATOMIC_ACQ_REL); break; \
      case OP_and: was = __atomic_fetch_and(word, operand, __ATOMIC_ACQ_REL); break; \
      case OP_or: was = __atomic_fetch_or(word, operand, __ATOMIC_ACQ_REL); break; \
      default: was = __atomic_fetch_xor(word, operand, __ATOMIC_ACQ_REL); \
    } \
    if (old) memcpy(old, &was, sizeof was); \
    if (op != OP_get) wake(pe); \
    return true; \
  }
TRY_ATOMIC(uint32_t)
TRY_ATOMIC(uint64_t)

/* The bits of a value of four or eight bytes. */
#define BITS(T, value) (((union { uint64_t bits; T typed; }){.typed = (value)}).bits & ~0ULL >> (64 - 8 * sizeof(T)))

#define ATOMIC(T, word, op, operand, comparand, old, blocks) \
  if (UNLIKELY(!(sizeof(T) == 4 ? try_atomic_uint32_t(word, op, BITS(T, operand), BITS(T, comparand), old, PE) \
                                : try_atomic_uint64_t(word, op, BITS(T, operand), BITS(T, comparand), old, PE)))) \
  gaslinei_shmem_atomic(word, BITS(T, operand), BITS(T, comparand), pe, ctx, op, sizeof(T), old, blocks, SITE)

/* The slow way has a variable of its own, so that the quick one needs no stack. */
#define FETCH(T, word, op, operand, comparand) \
  T old, fetched; \
  if (LIKELY(sizeof(T) == 4 ? try_atomic_uint32_t(word, op, BITS(T, operand), BITS(T, comparand), &old, PE) \
                            : try_atomic_uint64_t(word, op, BITS(T, operand), BITS(T, comparand), &old, PE))) \
    return old; \
  gaslinei_shmem_atomic(word, BITS(T, operand), BITS(T, comparand), pe, ctx, op, sizeof(T), &fetched, true, SITE); \
  return fetched

#define TYPE(T) \
  ((struct type){sizeof(T), _Generic((T)0, float: FLOATING, double: FLOATING, long double: OTHER, \
                                     float _Complex: OTHER, double _Complex: OTHER, \
                                     default: __real__(T) - 1 < 1 ? SIGNED : UNSIGNED)})

/* The body of each function of the families in shmem_calls.h is DO, its stem and its suffix. It is given the
 * type T, that type's name N, and the size S of an element. */
#define PE in_job(ctx, pe)

#define COPY(verb, S, blocks) \
  if (UNLIKELY(!try_##verb(dest, source, nelems, S, PE))) \
  gaslinei_shmem_##verb(dest, source, nelems, pe, ctx, S, blocks, SITE)
#define DO_put(T, N, S) COPY(put, S, true)
#define DO_get(T, N, S) COPY(get, S, true)
#define DO_put_nbi(T, N, S) COPY(put, S, false)
#define DO_get_nbi(T, N, S) COPY(get, S, false)

#define DO_p(T, N, S) \
  if (LIKELY(try_put(dest, &value, 1, S, PE))) return; \
  const T copy = value; \
  gaslinei_shmem_put(dest, &copy, 1, pe, ctx, S, true, SITE)
#define DO_g(T, N, S) \
  T value, fetched; \
  if (LIKELY(try_get(&value, source, 1, S, PE))) return value; \
  gaslinei_shmem_get(&fetched, source, 1, pe, ctx, S, true, SITE); \
  return fetched

#define PUT_SIGNAL(S, blocks) \
  if (UNLIKELY(!try_put_signal(dest, source, nelems, S, sig_addr, signal, sig_op, PE))) \
  gaslinei_shmem_put_signal(dest, source, nelems, sig_addr, signal, sig_op, pe, ctx, S, blocks, SITE)
#define DO_put_signal(T, N, S) PUT_SIGNAL(S, true)
#define DO_put_signal_nbi(T, N, S) PUT_SIGNAL(S, false)

#define SIGNAL(sig_op) \
  if (UNLIKELY(!try_put_signal(NULL, NULL, 0, 1, sig_addr, signal, sig_op, PE))) \
  gaslinei_shmem_put_signal(NULL, NULL, 0, sig_addr, signal, sig_op, pe, ctx, 1, false, SITE)
#define DO_signal_set(T, N, S) SIGNAL(SHMEM_SIGNAL_SET)
#define DO_signal_add(T, N, S) SIGNAL(SHMEM_SIGNAL_ADD)

#define STRIDED(block, count, S) ((struct strided){dest, source, dst, sst, block, count, S})
#define DO_ibput(T, N, S) gaslinei_shmem_put_strided(&STRIDED(bsize, nblocks, S), pe, ctx, SITE)
#define DO_ibget(T, N, S) gaslinei_shmem_get_strided(&STRIDED(bsize, nblocks, S), pe, ctx, SITE)
#define DO_iput(T, N, S) \
  if (!try_strided(STRIDED(1, nelems, S), true, PE)) gaslinei_shmem_put_strided(&STRIDED(1, nelems, S), pe, ctx, SITE)
#define DO_iget(T, N, S) \
  if (!try_strided(STRIDED(1, nelems, S), false, PE)) gaslinei_shmem_get_strided(&STRIDED(1, nelems, S), pe, ctx, SITE)

#define DO_atomic_fetch(T, N, S) FETCH(T, source, OP_get, 0, 0)
#define DO_atomic_swap(T, N, S) FETCH(T, dest, OP_set, value, 0)
#define DO_atomic_compare_swap(T, N, S) FETCH(T, dest, OP_compare_swap, value, cond)
#define DO_atomic_fetch_inc(T, N, S) FETCH(T, dest, OP_add, 1, 0)
#define DO_atomic_fetch_add(T, N, S) FETCH(T, dest, OP_add, value, 0)
#define DO_atomic_fetch_and(T, N, S) FETCH(T, dest, OP_and, value, 0)
#define DO_atomic_fetch_or(T, N, S) FETCH(T, dest, OP_or, value, 0)
#define DO_atomic_fetch_xor(T, N, S) FETCH(T, dest, OP_xor, value, 0)
#define DO_atomic_fetch_nbi(T, N, S) ATOMIC(T, source, OP_get, 0, 0, fetch, false)
#define DO_atomic_swap_nbi(T, N, S) ATOMIC(T, dest, OP_set, value, 0, fetch, false)
#define DO_atomic_compare_swap_nbi(T, N, S) ATOMIC(T, dest, OP_compare_swap, value, cond, fetch, false)
#define DO_atomic_fetch_inc_nbi(T, N, S) ATOMIC(T, dest, OP_add, 1, 0, fetch, false)
#define DO_atomic_fetch_add_nbi(T, N, S) ATOMIC(T, dest, OP_add, value, 0, fetch, false)
#define DO_atomic_fetch_and_nbi(T, N, S) ATOMIC(T, dest, OP_and, value, 0, fetch, false)
#define DO_atomic_fetch_or_nbi(T, N, S) ATOMIC(T, dest, OP_or, value, 0, fetch, false)
#define DO_atomic_fetch_xor_nbi(T, N, S) ATOMIC(T, dest, OP_xor, value, 0, fetch, false)
#define DO_atomic_set(T, N, S) ATOMIC(T, dest, OP_set, value, 0, NULL, false)
#define DO_atomic_inc(T, N, S) ATOMIC(T, dest, OP_add, 1, 0, NULL, false)
#define DO_atomic_add(T, N, S) ATOMIC(T, dest, OP_add, value, 0, NULL, false)
#define DO_atomic_and(T, N, S) ATOMIC(T, dest, OP_and, value, 0, NULL, false)
#define DO_atomic_or(T, N, S) ATOMIC(T, dest, OP_or, value, 0, NULL, false)
#define DO_atomic_xor(T, N, S) ATOMIC(T, dest, OP_xor, value, 0, NULL, false)
#define DO_fetch DO_atomic_fetch
#define DO_set DO_atomic_set
#define DO_swap DO_atomic_swap
#define DO_cswap DO_atomic_compare_swap
#define DO_finc DO_atomic_fetch_inc
#define DO_inc DO_atomic_inc
#define DO_fadd DO_atomic_fetch_add
#define DO_add DO_atomic_add

#define ORDER(verb, order, ctx) \
  if (LIKELY(NEAR.is_all_near)) __atomic_thread_fence(order); \
  else gaslinei_shmem_##verb(ctx, SITE)
/* A context is completed for all its PEs at once. */
#define DO_pe_quiet(T, N, S) ORDER(quiet, __ATOMIC_SEQ_CST, ctx)

#define WAIT(T, needs, indices, values, is_vector, blocks) \
  gaslinei_shmem_wait(&(struct condition){ivars, nelems, status, indices, values, cmp, TYPE(T), is_vector, needs}, \
                      blocks, SITE)
#define DO_wait_until(T, N, S) gaslinei_shmem_wait_for_one(ivar, cmp, cmp_value, TYPE(T), SITE)
#define DO_wait(T, N, S) gaslinei_shmem_wait_for_one(ivar, SHMEM_CMP_NE, cmp_value, TYPE(T), SITE)
#define DO_wait_until_all(T, N, S) WAIT(T, NEEDS_all, NULL, &cmp_value, false, true)
#define DO_wait_until_any(T, N, S) return WAIT(T, NEEDS_any, NULL, &cmp_value, false, true)
#define DO_wait_until_some(T, N, S) return WAIT(T, NEEDS_some, indices, &cmp_value, false, true)
#define DO_wait_until_all_vector(T, N, S) WAIT(T, NEEDS_all, NULL, cmp_values, true, true)
#define DO_wait_until_any_vector(T, N, S) return WAIT(T, NEEDS_any, NULL, cmp_values, true, true)
#define DO_wait_until_some_vector(T, N, S) return WAIT(T, NEEDS_some, indices, cmp_values, true, true)
#define DO_test(T, N, S) \
  return gaslinei_shmem_wait(&(struct condition){ivar, 1, NULL, NULL, &cmp_value, cmp, TYPE(T), false, NEEDS_all}, \
                             false, SITE)
#define DO_test_all(T, N, S) return WAIT(T, NEEDS_all, NULL, &cmp_value, false, false)
#define DO_test_any(T, N, S) return WAIT(T, NEEDS_any, NULL, &cmp_value, false, false)
#define DO_test_some(T, N, S) return WAIT(T, NEEDS_some, indices, &cmp_value, false, false)
#define DO_test_all_vector(T, N, S) return WAIT(T, NEEDS_all, NULL, cmp_values, true, false)
#define DO_test_any_vector(T, N, S) return WAIT(T, NEEDS_any, NULL, cmp_values, true, false)
#define DO_test_some_vector(T, N, S) return WAIT(T, NEEDS_some, indices, cmp_values, true, false)

/* On an active set, `team` stands for that. */
#define DO_broadcast(T, N, S) gaslinei_shmem_broadcast(team, dest, source, nelems, PE_root, S, is_team, SITE)
#define DO_collect(T, N, S) gaslinei_shmem_collect(team, dest, source, nelems, S, SITE)
#define DO_fcollect(T, N, S) gaslinei_shmem_fcollect(team, dest, source, nelems, S, SITE)
#define DO_alltoall(T, N, S) \
  gaslinei_shmem_alltoall(team, &(struct strided){dest, source, 1, 1, 1, nelems, S}, SITE)
#define DO_alltoalls(T, N, S) gaslinei_shmem_alltoall(team, &STRIDED(1, nelems, S), SITE)

/* The library uses its own operator where it has one. */
#define OPERATOR(T, N, name, expression) \
  GASLINEI_INLINE T combine##N##name(T a, T b) { return expression; } \
  __attribute__((__unused__)) static void operator##N##name(const void *left, void *right, size_t count, \
                                                            const void *unused) { \
    for (size_t i = 0; i < count; i++) ((T *)right)[i] = combine##N##name(((const T *)left)[i], ((T *)right)[i]); \
  }
#define MASK_OPERATORS(T, N, _) OPERATOR(T, N, _and, a & b) OPERATOR(T, N, _or, a | b) OPERATOR(T, N, _xor, a ^ b)
#define ORDER_OPERATORS(T, N, _) \
  OPERATOR(T, N, _min, a < b || a != a ? a : b) OPERATOR(T, N, _max, a > b || a != a ? a : b)
#define SUM_OPERATORS(T, N, _) OPERATOR(T, N, _sum, a + b) OPERATOR(T, N, _prod, a * b)

#pragma GCC diagnostic ignored "-Wunused-parameter"
GASLINEI_INTEGERS(MASK_OPERATORS, )
GASLINEI_REAL_ALIASES(MASK_OPERATORS, )
GASLINEI_REAL(ORDER_OPERATORS, )
GASLINEI_REAL_ALIASES(ORDER_OPERATORS, )
GASLINEI_NUMBERS(SUM_OPERATORS, )
GASLINEI_REAL_ALIASES(SUM_OPERATORS, )

#define REDUCE(T, N, op, kind, count) \
  gaslinei_shmem_reduce(team, dest, source, count, \
                               (struct reduction){operator##N##op, OP##op, TYPE(T), KIND##kind}, SITE)
#define DO_and_reduce(T, N, S) REDUCE(T, N, _and, _reduce, nelems)
#define DO_or_reduce(T, N, S) REDUCE(T, N, _or, _reduce, nelems)
#define DO_xor_reduce(T, N, S) REDUCE(T, N, _xor, _reduce, nelems)
#define DO_max_reduce(T, N, S) REDUCE(T, N, _max, _reduce, nelems)
#define DO_min_reduce(T, N, S) REDUCE(T, N, _min, _reduce, nelems)
#define DO_sum_reduce(T, N, S) REDUCE(T, N, _sum, _reduce, nelems)
#define DO_prod_reduce(T, N, S) REDUCE(T, N, _prod, _reduce, nelems)
#define DO_sum_inscan(T, N, S) REDUCE(T, N, _sum, _inscan, nelems)
#define DO_sum_exscan(T, N, S) REDUCE(T, N, _sum, _exscan, nelems)
#define DO_and_to_all(T, N, S) REDUCE(T, N, _and, _reduce, nreduce)
#define DO_or_to_all(T, N, S) REDUCE(T, N, _or, _reduce, nreduce)
#define DO_xor_to_all(T, N, S) REDUCE(T, N, _xor, _reduce, nreduce)
#define DO_max_to_all(T, N, S) REDUCE(T, N, _max, _reduce, nreduce)
#define DO_min_to_all(T, N, S) REDUCE(T, N, _min, _reduce, nreduce)
#define DO_sum_to_all(T, N, S) REDUCE(T, N, _sum, _reduce, nreduce)
#define DO_prod_to_all(T, N, S) REDUCE(T, N, _prod, _reduce, nreduce)

#define SIZE_(T) sizeof(T)
#define SIZE_mem(T) 1
#define SIZE_8(T) 1
#define SIZE_16(T) 2
#define SIZE_32(T) 4
#define SIZE_64(T) 8
#define SIZE_128(T) 16

/* A function that a tool may replace, and the name by which that then reaches it. */
#define FUNCTION(result, name, parameters) \
  result p##name parameters __attribute__((__alias__(#name))); \
  __attribute__((__weak__)) result name parameters

#define ACTIVE_SET gaslinei_shmem_active_set(PE_start, logPE_stride, PE_size, pSync, SITE)

#define DEFINE_ONE(result, name, parameters, ...) \
  FUNCTION(result, shmem##name, parameters) { \
    const shmem_ctx_t ctx __attribute__((__unused__)) = SHMEM_CTX_DEFAULT; \
    __VA_ARGS__; \
  }
#define DEFINE_BOTH(result, name, parameters, ...) \
  DEFINE_ONE(result, name, parameters, __VA_ARGS__) \
  FUNCTION(result, shmem_ctx##name, GASLINEI_WITH_CONTEXT parameters) { __VA_ARGS__; }
#define DEFINE_TEAM(result, name, parameters, ...) \
  FUNCTION(result, shmem##name, parameters) { \
    const bool is_team __attribute__((__unused__)) = true; \
    return __VA_ARGS__; \
  }
#define DEFINE_SET(result, name, parameters, ...) \
  FUNCTION(result, shmem##name, parameters) { \
    const shmem_team_t team = ACTIVE_SET; \
    const bool is_team __attribute__((__unused__)) = false; \
    __VA_ARGS__; \
  }
#define DEFINE(forms, T, N, W, result, stem, suffix, parameters, arguments) \
  DEFINE_##forms(result, N##stem##W##suffix, parameters, DO##stem##suffix(T, N, SIZE_##W(T)))

GASLINEI_SHMEM_FAMILIES(DEFINE)

/* The bodies of the plain functions. */
#define ALLOCATE(count, size, alignment, zeroed) return gaslinei_shmem_allocate(count, size, alignment, zeroed, SITE)
#define DO_shmem_init gaslinei_shmem_init(SHMEM_THREAD_SINGLE, NULL, SITE)
#define DO_shmem_init_thread return gaslinei_shmem_init(requested, provided, SITE)
#define DO_shmem_finalize gaslinei_shmem_finalize(SITE)
#define DO_shmem_global_exit gaslinei_shmem_exit(status)
#define DO_shmem_query_initialized *initialized = gaslinei_shmem_is_initialized()
#define DO_shmem_query_thread *provided = gaslinei_shmem_thread_level(SITE)
#define DO_shmem_my_pe return gaslinei_shmem_my_pe(SITE)
#define DO_shmem_n_pes return gaslinei_shmem_n_pes(SITE)
#define DO_shmem_pe_accessible return pe >= 0 && pe < gaslinei_shmem_n_pes(SITE)
#define DO_shmem_addr_accessible return gaslinei_shmem_is_accessible(addr, pe, SITE)
#define DO_shmem_ptr \
  char *near; \
  return find(dest, 1, pe, NEAR.pes, &near) ? near : gaslinei_shmem_pointer(SHMEM_TEAM_WORLD, dest, pe, SITE)
#define DO_shmem_team_ptr return gaslinei_shmem_pointer(team, dest, pe, SITE)
#define DO_shmem_info_get_version *major = SHMEM_MAJOR_VERSION, *minor = SHMEM_MINOR_VERSION
#define DO_shmem_info_get_name strcpy(name, SHMEM_VENDOR_STRING)
#define DO_shmem_pcontrol
#define DO_shmem_malloc ALLOCATE(1, size, sizeof(void *), false)
#define DO_shmem_malloc_with_hints DO_shmem_malloc
#define DO_shmem_calloc ALLOCATE(count, size, sizeof(void *), true)
#define DO_shmem_align ALLOCATE(1, size, alignment, false)
#define DO_shmem_realloc return gaslinei_shmem_reallocate(ptr, size, SITE)
#define DO_shmem_free gaslinei_shmem_reallocate(ptr, 0, SITE)
#define DO_shmem_team_my_pe return gaslinei_shmem_team_rank(team, SITE)
#define DO_shmem_team_n_pes return gaslinei_shmem_team_size(team, SITE)
#define DO_shmem_team_get_config return gaslinei_shmem_team_config(team, config_mask, config, SITE)
#define DO_shmem_team_translate_pe return gaslinei_shmem_translate(src_team, src_pe, dest_team, SITE)
#define DO_shmem_team_split_strided \
  return gaslinei_shmem_split(parent_team, start, stride, size, config, config_mask, new_team, SITE)
#define DO_shmem_team_split_2d \
  return gaslinei_shmem_split_2d(parent_team, xrange, xaxis_config, xaxis_mask, xaxis_team, yaxis_config, \
                                 yaxis_mask, yaxis_team, SITE)
#define DO_shmem_team_destroy gaslinei_shmem_destroy_team(team, SITE)
#define DO_shmem_ctx_create return gaslinei_shmem_create_context(SHMEM_TEAM_WORLD, options, ctx, SITE)
#define DO_shmem_team_create_ctx return gaslinei_shmem_create_context(team, options, ctx, SITE)
#define DO_shmem_ctx_destroy gaslinei_shmem_destroy_context(ctx, SITE)
#define DO_shmem_ctx_get_team return gaslinei_shmem_context_team(ctx, team, SITE)
/* A session is only a hint to pack operations, as is done anyway. */
#define DO_shmem_ctx_session_start
#define DO_shmem_ctx_session_stop
#define DO_shmem_fence ORDER(fence, __ATOMIC_RELEASE, SHMEM_CTX_DEFAULT)
#define DO_shmem_ctx_fence ORDER(fence, __ATOMIC_RELEASE, ctx)
#define DO_shmem_quiet ORDER(quiet, __ATOMIC_SEQ_CST, SHMEM_CTX_DEFAULT)
#define DO_shmem_ctx_quiet ORDER(quiet, __ATOMIC_SEQ_CST, ctx)
#define DO_shmem_barrier_all gaslinei_shmem_barrier(SHMEM_TEAM_WORLD, true, SITE)
#define DO_shmem_sync_all gaslinei_shmem_barrier(SHMEM_TEAM_WORLD, false, SITE)
#define DO_shmem_team_sync return gaslinei_shmem_barrier(team, false, SITE)
#define DO_shmem_barrier gaslinei_shmem_barrier(ACTIVE_SET, true, SITE)
#define DO_shmem_sync gaslinei_shmem_barrier(ACTIVE_SET, false, SITE)
#define DO_shmem_set_lock gaslinei_shmem_set_lock(lock, SITE)
#define DO_shmem_test_lock return gaslinei_shmem_test_lock(lock, SITE)
#define DO_shmem_clear_lock gaslinei_shmem_clear_lock(lock, SITE)
/* A program may spin on this, so it polls, as does a test that fails. */
#define DO_shmem_signal_fetch \
  gaslinei_shmem_wait(&(struct condition){sig_addr, 1, NULL, NULL, &(uint64_t){0}, SHMEM_CMP_LT, TYPE(uint64_t), \
                                          false, NEEDS_all}, false, SITE); \
  return __atomic_load_n(sig_addr, __ATOMIC_ACQUIRE)
#define DO_shmem_signal_wait_until return gaslinei_shmem_wait_for_one(sig_addr, cmp, cmp_value, TYPE(uint64_t), SITE)
#define DO_start_pes if (!gaslinei_shmem_is_initialized()) DO_shmem_init
#define DO__my_pe DO_shmem_my_pe
#define DO__num_pes DO_shmem_n_pes
#define DO_shmalloc DO_shmem_malloc
#define DO_shmemalign DO_shmem_align
#define DO_shrealloc DO_shmem_realloc
#define DO_shfree DO_shmem_free

#define DEFINE_PLAIN(P, result, name, parameters) FUNCTION(result, name, parameters) { DO_##name; }
GASLINEI_SHMEM_PLAIN(DEFINE_PLAIN, )
