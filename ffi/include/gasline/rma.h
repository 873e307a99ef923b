/* Put and get, for gasnetex.h. A small transfer that lies within a neighbour's segment is done
 * here. Anything else, every error included, goes to the library. */
#ifndef GASLINEI_RMA_H
#define GASLINEI_RMA_H

/* A rank's segment, if it is mapped here; otherwise its size is 0. */
struct gaslinei_window {
  uintptr_t base; /* its owner's address for it */
  size_t size;
  char *local;
};

/* How a team or a domain begins. The rest is private to the library. */
struct gaslinei_reach {
  const struct gaslinei_window *windows; /* by job rank */
  const gex_Rank_t *job_ranks;           /* by rank in the team; NULL if they are the same */
  gex_Rank_t ranks;                      /* 0 if everything must go to the library */
};

/* All ones while this thread runs a handler, which puts every rank out of range. */
extern __thread gex_Rank_t gaslinei_in_handler;

/* What every reach has as its windows. Read from here, it need not wait for the team to be read. */
extern const struct gaslinei_window *gaslinei_windows;

/* Whether nbytes at `address` on `rank` are mapped here, and if so, where. */
GASLINEI_INLINE int gaslinei_mapped(const void *object, gex_Rank_t rank, const void *address,
                                    size_t nbytes, char **local_p) {
  const struct gaslinei_reach *reach = (const struct gaslinei_reach *)object;
  const struct gaslinei_window *window;
  size_t offset;
  if (GASNETT_PREDICT_FALSE((rank | gaslinei_in_handler) >= reach->ranks)) return 0;
  if (GASNETT_PREDICT_FALSE(reach->job_ranks != NULL)) rank = reach->job_ranks[rank];
  window = &gaslinei_windows[rank];
  offset = (uintptr_t)address - window->base;
  if (GASNETT_PREDICT_FALSE(offset >= window->size || nbytes > window->size - offset)) return 0;
  *local_p = window->local + offset;
  return 1;
}

#define GASLINEI_SMALL 4096

GASLINEI_INLINE void gaslinei_copy(void *dest, const void *src, size_t nbytes) {
  if (__builtin_constant_p(nbytes)) {
    if (nbytes) __builtin_memmove(dest, src, nbytes);
    return;
  }
  /* Hides the objects' sizes, or the compiler warns about branches that are never taken. */
  __asm__("" : "+r"(dest), "+r"(src));
  if (GASNETT_PREDICT_TRUE(nbytes == 8)) __builtin_memmove(dest, src, 8);
  else if (nbytes == 4) __builtin_memmove(dest, src, 4);
  else if (nbytes) __builtin_memmove(dest, src, nbytes);
}

/* Reports local completion, if lc_opt points to an event. */
GASLINEI_INLINE void gaslinei_completed(gex_Event_t *lc_opt) {
  if ((uintptr_t)lc_opt > (uintptr_t)GEX_EVENT_GROUP) *lc_opt = GEX_EVENT_INVALID;
}

gex_Event_t gaslinei_put_far(gex_TM_t, gex_Rank_t, void *, const void *, size_t, gex_Event_t *,
                             gex_Flags_t, int mode, const char *call);
gex_Event_t gaslinei_get_far(gex_TM_t, void *, gex_Rank_t, const void *, size_t, gex_Flags_t,
                             int mode, const char *call);

GASLINEI_INLINE gex_Event_t gaslinei_put(gex_TM_t tm, gex_Rank_t rank, void *dest, const void *src,
                                         size_t nbytes, gex_Event_t *lc_opt, gex_Flags_t flags,
                                         int mode, const char *call) {
  char *near;
  if (GASNETT_PREDICT_FALSE(nbytes > GASLINEI_SMALL ||
                            !gaslinei_mapped(tm, rank, dest, nbytes, &near)))
    return gaslinei_put_far(tm, rank, dest, src, nbytes, lc_opt, flags, mode, call);
  gaslinei_copy(near, src, nbytes);
  GASLINEI_FENCE(__ATOMIC_RELEASE);
  gaslinei_completed(lc_opt);
  return GEX_EVENT_INVALID;
}

GASLINEI_INLINE gex_Event_t gaslinei_get(gex_TM_t tm, void *dest, gex_Rank_t rank, const void *src,
                                         size_t nbytes, gex_Flags_t flags, int mode,
                                         const char *call) {
  char *near;
  if (GASNETT_PREDICT_FALSE(nbytes > GASLINEI_SMALL ||
                            !gaslinei_mapped(tm, rank, src, nbytes, &near)))
    return gaslinei_get_far(tm, dest, rank, src, nbytes, flags, mode, call);
  gaslinei_copy(dest, near, nbytes);
  GASLINEI_FENCE(__ATOMIC_ACQUIRE);
  return GEX_EVENT_INVALID;
}

#define SIZEOF_GEX_RMA_VALUE_T 8

void gaslinei_bad_value_size(size_t nbytes, const char *call) GASNETT_NORETURN GASNETT_COLD;

/* A value's low-order bytes come first, since the processor is little-endian. */
GASLINEI_INLINE size_t gaslinei_value_size(size_t nbytes, const char *call) {
  if (nbytes > sizeof(gex_RMA_Value_t)) gaslinei_bad_value_size(nbytes, call);
  return nbytes;
}

GASLINEI_INLINE int gex_RMA_PutBlocking(gex_TM_t tm, gex_Rank_t rank, void *dest, const void *src,
                                        size_t nbytes, gex_Flags_t flags) {
  return GASLINEI_AS_int(gaslinei_put(tm, rank, dest, src, nbytes, GEX_EVENT_DEFER, flags,
                                      GASLINEI_BLOCKING, __func__));
}

GASLINEI_INLINE gex_Event_t gex_RMA_PutNB(gex_TM_t tm, gex_Rank_t rank, void *dest, const void *src,
                                          size_t nbytes, gex_Event_t *lc_opt, gex_Flags_t flags) {
  return gaslinei_put(tm, rank, dest, src, nbytes, lc_opt, flags, GASLINEI_NB, __func__);
}

GASLINEI_INLINE int gex_RMA_PutNBI(gex_TM_t tm, gex_Rank_t rank, void *dest, const void *src,
                                   size_t nbytes, gex_Event_t *lc_opt, gex_Flags_t flags) {
  return GASLINEI_AS_int(
      gaslinei_put(tm, rank, dest, src, nbytes, lc_opt, flags, GASLINEI_NBI, __func__));
}

/* gex_RMA_Get{Blocking,NB,NBI} and gex_RMA_Put{Blocking,NB,NBI}Val. */
#define GASLINEI_RMA(Form, mode, R)                                                              \
  GASLINEI_INLINE R gex_RMA_Get##Form(gex_TM_t tm, void *dest, gex_Rank_t rank, const void *src, \
                                      size_t nbytes, gex_Flags_t flags) {                        \
    return GASLINEI_AS_##R(gaslinei_get(tm, dest, rank, src, nbytes, flags, mode, __func__));    \
  }                                                                                              \
  GASLINEI_INLINE R gex_RMA_Put##Form##Val(gex_TM_t tm, gex_Rank_t rank, void *dest,             \
                                           gex_RMA_Value_t value, size_t nbytes,                 \
                                           gex_Flags_t flags) {                                  \
    return GASLINEI_AS_##R(gaslinei_put(tm, rank, dest, &value,                                  \
                                        gaslinei_value_size(nbytes, __func__), GEX_EVENT_NOW,    \
                                        flags, mode, __func__));                                 \
  }
GASLINEI_EACH_FORM(GASLINEI_RMA)

GASLINEI_INLINE gex_RMA_Value_t gex_RMA_GetBlockingVal(gex_TM_t tm, gex_Rank_t rank,
                                                       const void *src, size_t nbytes,
                                                       gex_Flags_t flags) {
  gex_RMA_Value_t value = 0;
  /* There is no way to say that nothing was done, so this call may always wait. */
  gaslinei_get(tm, &value, rank, src, gaslinei_value_size(nbytes, __func__),
               flags & ~GEX_FLAG_IMMEDIATE, GASLINEI_BLOCKING, __func__);
  return value;
}

#endif
