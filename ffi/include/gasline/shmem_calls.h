/* The functions of OpenSHMEM, for shmem.h. Their declarations, their definitions and their overloads
 * in C++ all come from these lists. */
#ifndef GASLINEI_SHMEM_CALLS_H
#define GASLINEI_SHMEM_CALLS_H
#pragma GCC system_header

#include "shmem_types.h"

/* F(PREFIX, result, name, parameters) */
#define GASLINEI_SHMEM_PLAIN(F, P) \
  F(P, void, shmem_init, (void)) \
  F(P, int, shmem_init_thread, (int requested, int *provided)) \
  F(P, void, shmem_finalize, (void)) \
  F(P, void, shmem_query_initialized, (int *initialized)) \
  F(P, void, shmem_query_thread, (int *provided)) \
  F(P, int, shmem_my_pe, (void)) \
  F(P, int, shmem_n_pes, (void)) \
  F(P, int, shmem_pe_accessible, (int pe)) \
  F(P, int, shmem_addr_accessible, (const void *addr, int pe)) \
  F(P, void *, shmem_ptr, (const void *dest, int pe)) \
  F(P, void *, shmem_team_ptr, (shmem_team_t team, const void *dest, int pe)) \
  F(P, void, shmem_info_get_version, (int *major, int *minor)) \
  F(P, void, shmem_info_get_name, (char *name)) \
  F(P, void *, shmem_malloc, (size_t size)) \
  F(P, void *, shmem_malloc_with_hints, (size_t size, long hints)) \
  F(P, void *, shmem_calloc, (size_t count, size_t size)) \
  F(P, void *, shmem_align, (size_t alignment, size_t size)) \
  F(P, void *, shmem_realloc, (void *ptr, size_t size)) \
  F(P, void, shmem_free, (void *ptr)) \
  F(P, int, shmem_team_my_pe, (shmem_team_t team)) \
  F(P, int, shmem_team_n_pes, (shmem_team_t team)) \
  F(P, int, shmem_team_get_config, (shmem_team_t team, long config_mask, shmem_team_config_t *config)) \
  F(P, int, shmem_team_translate_pe, (shmem_team_t src_team, int src_pe, shmem_team_t dest_team)) \
  F(P, int, shmem_team_split_strided, \
    (shmem_team_t parent_team, int start, int stride, int size, const shmem_team_config_t *config, \
     long config_mask, shmem_team_t *new_team)) \
  F(P, int, shmem_team_split_2d, \
    (shmem_team_t parent_team, int xrange, const shmem_team_config_t *xaxis_config, long xaxis_mask, \
     shmem_team_t *xaxis_team, const shmem_team_config_t *yaxis_config, long yaxis_mask, \
     shmem_team_t *yaxis_team)) \
  F(P, void, shmem_team_destroy, (shmem_team_t team)) \
  F(P, int, shmem_ctx_create, (long options, shmem_ctx_t *ctx)) \
  F(P, int, shmem_team_create_ctx, (shmem_team_t team, long options, shmem_ctx_t *ctx)) \
  F(P, void, shmem_ctx_destroy, (shmem_ctx_t ctx)) \
  F(P, int, shmem_ctx_get_team, (shmem_ctx_t ctx, shmem_team_t *team)) \
  F(P, void, shmem_ctx_session_start, \
    (shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config, long config_mask)) \
  F(P, void, shmem_ctx_session_stop, (shmem_ctx_t ctx)) \
  F(P, void, shmem_barrier_all, (void)) \
  F(P, void, shmem_sync_all, (void)) \
  F(P, int, shmem_team_sync, (shmem_team_t team)) \
  F(P, void, shmem_set_lock, (long *lock)) \
  F(P, int, shmem_test_lock, (long *lock)) \
  F(P, void, shmem_clear_lock, (long *lock)) \
  F(P, uint64_t, shmem_signal_fetch, (const uint64_t *sig_addr)) \
  F(P, uint64_t, shmem_signal_wait_until, (uint64_t *sig_addr, int cmp, uint64_t cmp_value)) \
  F(P, void, shmem_barrier, (int PE_start, int logPE_stride, int PE_size, long *pSync)) \
  F(P, void, shmem_sync, (int PE_start, int logPE_stride, int PE_size, long *pSync)) \
  F(P, void, start_pes, (int npes)) \
  F(P, int, _my_pe, (void)) \
  F(P, int, _num_pes, (void)) \
  F(P, void *, shmalloc, (size_t size)) \
  F(P, void *, shmemalign, (size_t alignment, size_t size)) \
  F(P, void *, shrealloc, (void *ptr, size_t size)) \
  F(P, void, shfree, (void *ptr)) \
  F(P, void, shmem_fence, (void)) \
  F(P, void, shmem_ctx_fence, (shmem_ctx_t ctx)) \
  F(P, void, shmem_quiet, (void)) \
  F(P, void, shmem_ctx_quiet, (shmem_ctx_t ctx)) \
  F(P, void, shmem_pcontrol, (int level, ...)) \
  F(P, __attribute__((__noreturn__)) void, shmem_global_exit, (int status))

/* A family is F(forms, T, N, W, result, stem, suffix, parameters, arguments) for each of its functions.
 * That is named shmem N stem W suffix, as are shmem_long_put_nbi and shmem_put64_nbi: N is the name of
 * the type T, or else W is the width of an element. Its forms are ONE, on its own; BOTH, if it has a
 * twin shmem_ctx_... that takes a context first; or for a collective, TEAM or (active) SET. */

/* These have no type, but have a form with a context. */
#define GASLINEI_SHMEM_UNTYPED(T, N, W, F) \
  F(BOTH, T, N, W, void, _pe_quiet, , (const int *target_pes, size_t npes), (target_pes, npes)) \
  F(BOTH, T, N, W, void, _signal_set, , \
    (uint64_t *sig_addr, uint64_t signal, int pe), \
    (sig_addr, signal, pe)) \
  F(BOTH, T, N, W, void, _signal_add, , \
    (uint64_t *sig_addr, uint64_t signal, int pe), \
    (sig_addr, signal, pe))

#define GASLINEI_SHMEM_COPIES(T, N, W, F) \
  F(BOTH, T, N, W, void, _put, , \
    (T *dest, const T *source, size_t nelems, int pe), \
    (dest, source, nelems, pe)) \
  F(BOTH, T, N, W, void, _put, _nbi, \
    (T *dest, const T *source, size_t nelems, int pe), \
    (dest, source, nelems, pe)) \
  F(BOTH, T, N, W, void, _get, , \
    (T *dest, const T *source, size_t nelems, int pe), \
    (dest, source, nelems, pe)) \
  F(BOTH, T, N, W, void, _get, _nbi, \
    (T *dest, const T *source, size_t nelems, int pe), \
    (dest, source, nelems, pe)) \
  F(BOTH, T, N, W, void, _put, _signal, \
    (T *dest, const T *source, size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe), \
    (dest, source, nelems, sig_addr, signal, sig_op, pe)) \
  F(BOTH, T, N, W, void, _put, _signal_nbi, \
    (T *dest, const T *source, size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe), \
    (dest, source, nelems, sig_addr, signal, sig_op, pe))

#define GASLINEI_SHMEM_STRIDED(T, N, W, F) \
  F(BOTH, T, N, W, void, _iput, , \
    (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe), \
    (dest, source, dst, sst, nelems, pe)) \
  F(BOTH, T, N, W, void, _iget, , \
    (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe), \
    (dest, source, dst, sst, nelems, pe)) \
  F(BOTH, T, N, W, void, _ibput, , \
    (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t bsize, size_t nblocks, int pe), \
    (dest, source, dst, sst, bsize, nblocks, pe)) \
  F(BOTH, T, N, W, void, _ibget, , \
    (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t bsize, size_t nblocks, int pe), \
    (dest, source, dst, sst, bsize, nblocks, pe))

#define GASLINEI_SHMEM_VALUES(T, N, W, F) \
  F(BOTH, T, N, W, void, _p, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, T, _g, , (const T *source, int pe), (source, pe))

#define GASLINEI_SHMEM_SWAPS(T, N, W, F) \
  F(BOTH, T, N, W, T, _atomic_fetch, , (const T *source, int pe), (source, pe)) \
  F(BOTH, T, N, W, void, _atomic_fetch, _nbi, (T *fetch, const T *source, int pe), (fetch, source, pe)) \
  F(BOTH, T, N, W, void, _atomic_set, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, T, _atomic_swap, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_swap, _nbi, \
    (T *fetch, T *dest, T value, int pe), \
    (fetch, dest, value, pe))

#define GASLINEI_SHMEM_SUMS(T, N, W, F) \
  F(BOTH, T, N, W, T, _atomic_compare_swap, , (T *dest, T cond, T value, int pe), (dest, cond, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_compare_swap, _nbi, \
    (T *fetch, T *dest, T cond, T value, int pe), \
    (fetch, dest, cond, value, pe)) \
  F(BOTH, T, N, W, T, _atomic_fetch_inc, , (T *dest, int pe), (dest, pe)) \
  F(BOTH, T, N, W, void, _atomic_fetch_inc, _nbi, (T *fetch, T *dest, int pe), (fetch, dest, pe)) \
  F(BOTH, T, N, W, void, _atomic_inc, , (T *dest, int pe), (dest, pe)) \
  F(BOTH, T, N, W, T, _atomic_fetch_add, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_fetch_add, _nbi, \
    (T *fetch, T *dest, T value, int pe), \
    (fetch, dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_add, , (T *dest, T value, int pe), (dest, value, pe))

#define GASLINEI_SHMEM_BITS(T, N, W, F) \
  F(BOTH, T, N, W, T, _atomic_fetch_and, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_fetch_and, _nbi, \
    (T *fetch, T *dest, T value, int pe), \
    (fetch, dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_and, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, T, _atomic_fetch_or, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_fetch_or, _nbi, \
    (T *fetch, T *dest, T value, int pe), \
    (fetch, dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_or, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, T, _atomic_fetch_xor, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_fetch_xor, _nbi, \
    (T *fetch, T *dest, T value, int pe), \
    (fetch, dest, value, pe)) \
  F(BOTH, T, N, W, void, _atomic_xor, , (T *dest, T value, int pe), (dest, value, pe))

#define GASLINEI_SHMEM_WAITS(T, N, W, F) \
  F(ONE, T, N, W, void, _wait_until, , (T *ivar, int cmp, T cmp_value), (ivar, cmp, cmp_value)) \
  F(ONE, T, N, W, void, _wait_until_all, , \
    (T *ivars, size_t nelems, const int *status, int cmp, T cmp_value), \
    (ivars, nelems, status, cmp, cmp_value)) \
  F(ONE, T, N, W, void, _wait_until_all, _vector, \
    (T *ivars, size_t nelems, const int *status, int cmp, const T *cmp_values), \
    (ivars, nelems, status, cmp, cmp_values)) \
  F(ONE, T, N, W, size_t, _wait_until_any, , \
    (T *ivars, size_t nelems, const int *status, int cmp, T cmp_value), \
    (ivars, nelems, status, cmp, cmp_value)) \
  F(ONE, T, N, W, size_t, _wait_until_any, _vector, \
    (T *ivars, size_t nelems, const int *status, int cmp, const T *cmp_values), \
    (ivars, nelems, status, cmp, cmp_values)) \
  F(ONE, T, N, W, size_t, _wait_until_some, , \
    (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, T cmp_value), \
    (ivars, nelems, indices, status, cmp, cmp_value)) \
  F(ONE, T, N, W, size_t, _wait_until_some, _vector, \
    (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, const T *cmp_values), \
    (ivars, nelems, indices, status, cmp, cmp_values)) \
  F(ONE, T, N, W, int, _test, , (T *ivar, int cmp, T cmp_value), (ivar, cmp, cmp_value)) \
  F(ONE, T, N, W, int, _test_all, , \
    (T *ivars, size_t nelems, const int *status, int cmp, T cmp_value), \
    (ivars, nelems, status, cmp, cmp_value)) \
  F(ONE, T, N, W, int, _test_all, _vector, \
    (T *ivars, size_t nelems, const int *status, int cmp, const T *cmp_values), \
    (ivars, nelems, status, cmp, cmp_values)) \
  F(ONE, T, N, W, size_t, _test_any, , \
    (T *ivars, size_t nelems, const int *status, int cmp, T cmp_value), \
    (ivars, nelems, status, cmp, cmp_value)) \
  F(ONE, T, N, W, size_t, _test_any, _vector, \
    (T *ivars, size_t nelems, const int *status, int cmp, const T *cmp_values), \
    (ivars, nelems, status, cmp, cmp_values)) \
  F(ONE, T, N, W, size_t, _test_some, , \
    (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, T cmp_value), \
    (ivars, nelems, indices, status, cmp, cmp_value)) \
  F(ONE, T, N, W, size_t, _test_some, _vector, \
    (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, const T *cmp_values), \
    (ivars, nelems, indices, status, cmp, cmp_values))

#define GASLINEI_SHMEM_EXCHANGES(T, N, W, F) \
  F(TEAM, T, N, W, int, _broadcast, , \
    (shmem_team_t team, T *dest, const T *source, size_t nelems, int PE_root), \
    (team, dest, source, nelems, PE_root)) \
  F(TEAM, T, N, W, int, _collect, , \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _fcollect, , \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _alltoall, , \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _alltoalls, , \
    (shmem_team_t team, T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems), \
    (team, dest, source, dst, sst, nelems))

#define GASLINEI_SHMEM_MASK_REDUCTIONS(T, N, W, F) \
  F(TEAM, T, N, W, int, _and, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _or, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _xor, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems))

#define GASLINEI_SHMEM_ORDER_REDUCTIONS(T, N, W, F) \
  F(TEAM, T, N, W, int, _max, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _min, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems))

#define GASLINEI_SHMEM_SUM_REDUCTIONS(T, N, W, F) \
  F(TEAM, T, N, W, int, _sum, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _prod, _reduce, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _sum, _inscan, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems)) \
  F(TEAM, T, N, W, int, _sum, _exscan, \
    (shmem_team_t team, T *dest, const T *source, size_t nelems), \
    (team, dest, source, nelems))

/* The rest are deprecated. */
#define GASLINEI_SHMEM_OLD_SWAPS(T, N, W, F) \
  F(ONE, T, N, W, T, _fetch, , (const T *source, int pe), (source, pe)) \
  F(ONE, T, N, W, void, _set, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(ONE, T, N, W, T, _swap, , (T *dest, T value, int pe), (dest, value, pe))

#define GASLINEI_SHMEM_OLD_SUMS(T, N, W, F) \
  F(ONE, T, N, W, T, _cswap, , (T *dest, T cond, T value, int pe), (dest, cond, value, pe)) \
  F(ONE, T, N, W, T, _finc, , (T *dest, int pe), (dest, pe)) \
  F(ONE, T, N, W, void, _inc, , (T *dest, int pe), (dest, pe)) \
  F(ONE, T, N, W, T, _fadd, , (T *dest, T value, int pe), (dest, value, pe)) \
  F(ONE, T, N, W, void, _add, , (T *dest, T value, int pe), (dest, value, pe))

#define GASLINEI_SHMEM_OLD_WAITS(T, N, W, F) \
  F(ONE, T, N, W, void, _wait, , (T *ivar, T cmp_value), (ivar, cmp_value))

#define GASLINEI_SHMEM_OLD_EXCHANGES(T, N, W, F) \
  F(SET, T, N, W, void, _broadcast, , \
    (T *dest, const T *source, size_t nelems, int PE_root, int PE_start, int logPE_stride, int PE_size, \
     long *pSync), \
    (dest, source, nelems, PE_root, PE_start, logPE_stride, PE_size, pSync)) \
  F(SET, T, N, W, void, _collect, , \
    (T *dest, const T *source, size_t nelems, int PE_start, int logPE_stride, int PE_size, long *pSync), \
    (dest, source, nelems, PE_start, logPE_stride, PE_size, pSync)) \
  F(SET, T, N, W, void, _fcollect, , \
    (T *dest, const T *source, size_t nelems, int PE_start, int logPE_stride, int PE_size, long *pSync), \
    (dest, source, nelems, PE_start, logPE_stride, PE_size, pSync)) \
  F(SET, T, N, W, void, _alltoall, , \
    (T *dest, const T *source, size_t nelems, int PE_start, int logPE_stride, int PE_size, long *pSync), \
    (dest, source, nelems, PE_start, logPE_stride, PE_size, pSync)) \
  F(SET, T, N, W, void, _alltoalls, , \
    (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int PE_start, \
     int logPE_stride, int PE_size, long *pSync), \
    (dest, source, dst, sst, nelems, PE_start, logPE_stride, PE_size, pSync))

#define GASLINEI_SHMEM_OLD_MASK_REDUCTIONS(T, N, W, F) \
  F(SET, T, N, W, void, _and, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync)) \
  F(SET, T, N, W, void, _or, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync)) \
  F(SET, T, N, W, void, _xor, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync))

#define GASLINEI_SHMEM_OLD_ORDER_REDUCTIONS(T, N, W, F) \
  F(SET, T, N, W, void, _max, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync)) \
  F(SET, T, N, W, void, _min, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync))

#define GASLINEI_SHMEM_OLD_SUM_REDUCTIONS(T, N, W, F) \
  F(SET, T, N, W, void, _sum, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync)) \
  F(SET, T, N, W, void, _prod, _to_all, \
    (T *dest, const T *source, int nreduce, int PE_start, int logPE_stride, int PE_size, T *pWrk, \
     long *pSync), \
    (dest, source, nreduce, PE_start, logPE_stride, PE_size, pWrk, pSync))

/* Each family that has generic forms, with its types. */
#define GASLINEI_SHMEM_GENERIC(G, F) \
  G(GASLINEI_REAL, COPIES, F) G(GASLINEI_REAL, STRIDED, F) G(GASLINEI_REAL, VALUES, F) \
  G(GASLINEI_SWAPPED, SWAPS, F) G(GASLINEI_ATOMIC, SUMS, F) G(GASLINEI_BITWISE, BITS, F) \
  G(GASLINEI_AWAITED, WAITS, F) G(GASLINEI_REAL, EXCHANGES, F) \
  G(GASLINEI_MASKS, MASK_REDUCTIONS, F) G(GASLINEI_REAL, ORDER_REDUCTIONS, F) \
  G(GASLINEI_NUMBERS, SUM_REDUCTIONS, F) G(GASLINEI_SWAPPED, OLD_SWAPS, F) \
  G(GASLINEI_ATOMIC, OLD_SUMS, F) G(GASLINEI_AWAITED, OLD_WAITS, F)

#define GASLINEI_SHMEM_TYPED(T, N, family, F) GASLINEI_SHMEM_##family(T, N, , F)
#define GASLINEI_SHMEM_OF(types, family, F) types(GASLINEI_SHMEM_TYPED, family, F)
#define GASLINEI_SHMEM_WITH_ALIASES(types, family, F) \
  GASLINEI_SHMEM_OF(types, family, F) GASLINEI_SHMEM_OF(types##_ALIASES, family, F)
#define GASLINEI_SHMEM_OF_WIDTH(W, F) GASLINEI_SHMEM_COPIES(void, , W, F) GASLINEI_SHMEM_STRIDED(void, , W, F)

/* Every function of every family. */
#define GASLINEI_SHMEM_FAMILIES(F) \
  GASLINEI_SHMEM_GENERIC(GASLINEI_SHMEM_WITH_ALIASES, F) \
  GASLINEI_SHMEM_OF_WIDTH(8, F) GASLINEI_SHMEM_OF_WIDTH(16, F) GASLINEI_SHMEM_OF_WIDTH(32, F) \
  GASLINEI_SHMEM_OF_WIDTH(64, F) GASLINEI_SHMEM_OF_WIDTH(128, F) \
  GASLINEI_SHMEM_COPIES(void, , mem, F) GASLINEI_SHMEM_EXCHANGES(void, , mem, F) \
  GASLINEI_SHMEM_OLD_EXCHANGES(void, , 32, F) GASLINEI_SHMEM_OLD_EXCHANGES(void, , 64, F) \
  GASLINEI_SHMEM_OF(GASLINEI_INTEGERS, OLD_MASK_REDUCTIONS, F) \
  GASLINEI_SHMEM_OF(GASLINEI_REAL, OLD_ORDER_REDUCTIONS, F) \
  GASLINEI_SHMEM_OF(GASLINEI_NUMBERS, OLD_SUM_REDUCTIONS, F) \
  GASLINEI_SHMEM_UNTYPED(void, , , F) GASLINEI_SHMEM_ON_LONGS(F)

/* Before there were generic forms, three of their names were those of functions on a long. */
#ifdef __cplusplus
#define GASLINEI_SHMEM_ON_LONGS(F)
#else
#define GASLINEI_SHMEM_ON_LONGS(F) \
  GASLINEI_SHMEM_OLD_WAITS(long, , , F) \
  F(ONE, long, , , void, _wait_until, , (long *ivar, int cmp, long cmp_value), ) \
  F(ONE, long, , , long, _swap, , (long *dest, long value, int pe), )
#endif

#define GASLINEI_WITH_CONTEXT(...) (shmem_ctx_t ctx, __VA_ARGS__)

#define GASLINEI_DECLARE_PLAIN(P, result, name, parameters) result P##name parameters;
#define GASLINEI_DECLARE_ONE(P, result, name, parameters) result P##shmem##name parameters;
#define GASLINEI_DECLARE_TEAM GASLINEI_DECLARE_ONE
#define GASLINEI_DECLARE_SET GASLINEI_DECLARE_ONE
#define GASLINEI_DECLARE_BOTH(P, result, name, parameters) \
  result P##shmem##name parameters; \
  result P##shmem_ctx##name GASLINEI_WITH_CONTEXT parameters;
#define GASLINEI_DECLARE_(forms, T, N, W, result, stem, suffix, parameters, arguments) \
  GASLINEI_DECLARE_##forms(, result, N##stem##W##suffix, parameters)
#define GASLINEI_DECLARE_p(forms, T, N, W, result, stem, suffix, parameters, arguments) \
  GASLINEI_DECLARE_##forms(p, result, N##stem##W##suffix, parameters)

/* Declares every function, with a prefix that is empty or `p`. */
#ifdef __cplusplus
#define GASLINEI_SHMEM_DECLARE(P) \
  extern "C" { GASLINEI_SHMEM_PLAIN(GASLINEI_DECLARE_PLAIN, P) GASLINEI_SHMEM_FAMILIES(GASLINEI_DECLARE_##P) }
#else
#define GASLINEI_SHMEM_DECLARE(P) \
  GASLINEI_SHMEM_PLAIN(GASLINEI_DECLARE_PLAIN, P) GASLINEI_SHMEM_FAMILIES(GASLINEI_DECLARE_##P)
#endif

#endif
