/* The forms of OpenSHMEM's functions that take any type, in C11 and in C++, for shmem.h. */
#ifndef GASLINEI_SHMEM_GENERIC_H
#define GASLINEI_SHMEM_GENERIC_H
#pragma GCC system_header

#ifdef __cplusplus

#define GASLINEI_OVERLOAD static inline __attribute__((__always_inline__, __unused__))
#define GASLINEI_PASS_CONTEXT(...) (ctx, __VA_ARGS__)
#define GASLINEI_OVERLOAD_ONE(result, N, name, parameters, arguments) \
  GASLINEI_OVERLOAD result shmem##name parameters { return shmem##N##name arguments; }
#define GASLINEI_OVERLOAD_TEAM GASLINEI_OVERLOAD_ONE
#define GASLINEI_OVERLOAD_BOTH(result, N, name, parameters, arguments) \
  GASLINEI_OVERLOAD_ONE(result, N, name, parameters, arguments) \
  GASLINEI_OVERLOAD result shmem##name GASLINEI_WITH_CONTEXT parameters { \
    return shmem_ctx##N##name GASLINEI_PASS_CONTEXT arguments; \
  }
#define GASLINEI_OVERLOADS(forms, T, N, W, result, stem, suffix, parameters, arguments) \
  GASLINEI_OVERLOAD_##forms(result, N, stem##suffix, parameters, arguments)

/* A program may include this header within extern "C". */
extern "C++" {
GASLINEI_SHMEM_GENERIC(GASLINEI_SHMEM_OF, GASLINEI_OVERLOADS)
GASLINEI_OVERLOAD void shmem_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) {
  shmem_ctx_signal_set(ctx, sig_addr, signal, pe);
}
GASLINEI_OVERLOAD void shmem_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) {
  shmem_ctx_signal_add(ctx, sig_addr, signal, pe);
}
GASLINEI_OVERLOAD int shmem_sync(shmem_team_t team) { return shmem_team_sync(team); }
}

#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L

#define GASLINEI_FIRST(first, ...) (first)
#define GASLINEI_SECOND(first, second, ...) (second)
#define GASLINEI_FIFTH(first, second, third, fourth, fifth, ...) fifth
#define GASLINEI_CASES(T, N, prefix, name) \
  , T *: prefix##N##name, const T *: prefix##N##name, volatile T *: prefix##N##name

#define GASLINEI_BY_FIRST(types, name, ...) \
  _Generic(GASLINEI_FIRST(__VA_ARGS__, 0) types(GASLINEI_CASES, shmem, name))(__VA_ARGS__)
#define GASLINEI_BY_SECOND(types, name, ...) \
  _Generic(GASLINEI_SECOND(__VA_ARGS__, 0) types(GASLINEI_CASES, shmem, name))(__VA_ARGS__)

/* The inner choice must compile even for a call with no context, so it has a default. */
void shmem_has_no_call_for_this_type(void);
#define GASLINEI_BY_EITHER(types, name, ...) \
  _Generic(GASLINEI_FIRST(__VA_ARGS__, 0), \
           shmem_ctx_t: _Generic(GASLINEI_SECOND(__VA_ARGS__, 0), default: shmem_has_no_call_for_this_type \
                                 types(GASLINEI_CASES, shmem_ctx, name)) \
           types(GASLINEI_CASES, shmem, name))(__VA_ARGS__)

/* One argument is a team, and four are an active set. */
#define shmem_sync(...) GASLINEI_FIFTH(__VA_ARGS__, shmem_sync, , , shmem_team_sync, )(__VA_ARGS__)

#define GASLINEI_BY_CONTEXT(name, ...) \
  _Generic(GASLINEI_FIRST(__VA_ARGS__, 0), shmem_ctx_t: shmem_ctx##name, default: shmem##name)(__VA_ARGS__)
#define shmem_signal_set(...) GASLINEI_BY_CONTEXT(_signal_set, __VA_ARGS__)
#define shmem_signal_add(...) GASLINEI_BY_CONTEXT(_signal_add, __VA_ARGS__)

#define shmem_put(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _put, __VA_ARGS__)
#define shmem_get(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _get, __VA_ARGS__)
#define shmem_put_nbi(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _put_nbi, __VA_ARGS__)
#define shmem_get_nbi(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _get_nbi, __VA_ARGS__)
#define shmem_put_signal(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _put_signal_nbi, __VA_ARGS__)
#define shmem_iput(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _iput, __VA_ARGS__)
#define shmem_iget(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _iget, __VA_ARGS__)
#define shmem_ibput(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _ibput, __VA_ARGS__)
#define shmem_ibget(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _ibget, __VA_ARGS__)
#define shmem_p(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _p, __VA_ARGS__)
#define shmem_g(...) GASLINEI_BY_EITHER(GASLINEI_REAL, _g, __VA_ARGS__)
#define shmem_atomic_fetch(...) GASLINEI_BY_EITHER(GASLINEI_SWAPPED, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) GASLINEI_BY_EITHER(GASLINEI_SWAPPED, _atomic_fetch_nbi, __VA_ARGS__)
#define shmem_atomic_set(...) GASLINEI_BY_EITHER(GASLINEI_SWAPPED, _atomic_set, __VA_ARGS__)
#define shmem_atomic_swap(...) GASLINEI_BY_EITHER(GASLINEI_SWAPPED, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) GASLINEI_BY_EITHER(GASLINEI_SWAPPED, _atomic_swap_nbi, __VA_ARGS__)
#define shmem_atomic_compare_swap(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_compare_swap_nbi, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_inc(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_fetch_add_nbi, __VA_ARGS__)
#define shmem_atomic_add(...) GASLINEI_BY_EITHER(GASLINEI_ATOMIC, _atomic_add, __VA_ARGS__)
#define shmem_atomic_and(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_and, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_or(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_or, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_xor(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) GASLINEI_BY_EITHER(GASLINEI_BITWISE, _atomic_fetch_xor_nbi, __VA_ARGS__)
#define shmem_wait_until(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_any(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_some(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test, __VA_ARGS__)
#define shmem_test_all(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test_all, __VA_ARGS__)
#define shmem_test_any(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test_any, __VA_ARGS__)
#define shmem_test_some(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test_some, __VA_ARGS__)
#define shmem_test_all_vector(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test_all_vector, __VA_ARGS__)
#define shmem_test_any_vector(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test_any_vector, __VA_ARGS__)
#define shmem_test_some_vector(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _test_some_vector, __VA_ARGS__)
#define shmem_wait(...) GASLINEI_BY_FIRST(GASLINEI_AWAITED, _wait, __VA_ARGS__)
#define shmem_broadcast(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _broadcast, __VA_ARGS__)
#define shmem_collect(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _collect, __VA_ARGS__)
#define shmem_fcollect(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _alltoalls, __VA_ARGS__)
#define shmem_max_reduce(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _max_reduce, __VA_ARGS__)
#define shmem_min_reduce(...) GASLINEI_BY_SECOND(GASLINEI_REAL, _min_reduce, __VA_ARGS__)
#define shmem_and_reduce(...) GASLINEI_BY_SECOND(GASLINEI_MASKS, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) GASLINEI_BY_SECOND(GASLINEI_MASKS, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) GASLINEI_BY_SECOND(GASLINEI_MASKS, _xor_reduce, __VA_ARGS__)
#define shmem_sum_reduce(...) GASLINEI_BY_SECOND(GASLINEI_NUMBERS, _sum_reduce, __VA_ARGS__)
#define shmem_prod_reduce(...) GASLINEI_BY_SECOND(GASLINEI_NUMBERS, _prod_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) GASLINEI_BY_SECOND(GASLINEI_NUMBERS, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) GASLINEI_BY_SECOND(GASLINEI_NUMBERS, _sum_exscan, __VA_ARGS__)
#define shmem_fetch(...) GASLINEI_BY_FIRST(GASLINEI_SWAPPED, _fetch, __VA_ARGS__)
#define shmem_set(...) GASLINEI_BY_FIRST(GASLINEI_SWAPPED, _set, __VA_ARGS__)
#define shmem_swap(...) GASLINEI_BY_FIRST(GASLINEI_SWAPPED, _swap, __VA_ARGS__)
#define shmem_cswap(...) GASLINEI_BY_FIRST(GASLINEI_ATOMIC, _cswap, __VA_ARGS__)
#define shmem_finc(...) GASLINEI_BY_FIRST(GASLINEI_ATOMIC, _finc, __VA_ARGS__)
#define shmem_inc(...) GASLINEI_BY_FIRST(GASLINEI_ATOMIC, _inc, __VA_ARGS__)
#define shmem_fadd(...) GASLINEI_BY_FIRST(GASLINEI_ATOMIC, _fadd, __VA_ARGS__)
#define shmem_add(...) GASLINEI_BY_FIRST(GASLINEI_ATOMIC, _add, __VA_ARGS__)

#endif
#endif
