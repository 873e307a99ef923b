/* Put and get, for gasnetex.h. A transfer that lies within a neighbour's segment is done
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

/* A longer copy is the library's, which knows when the C library's way would be slow. */
#define GASLINEI_LONG_COPY 2048
void gaslinei_copy_long(void *dest, const void *src, size_t nbytes);

typedef char gaslinei_16_bytes __attribute__((__vector_size__(16)));

/* Copies a T from each end of the range. The two may overlap in the middle. */
#define GASLINEI_COPY_ENDS(T)                                      \
  do {                                                             \
    T head, tail;                                                  \
    __builtin_memcpy(&head, from, sizeof(T));                      \
    __builtin_memcpy(&tail, from + nbytes - sizeof(T), sizeof(T)); \
    __builtin_memcpy(to, &head, sizeof(T));                        \
    __builtin_memcpy(to + nbytes - sizeof(T), &tail, sizeof(T));   \
  } while (0)

/* As memmove, with no call for a short copy. One of 1, 2, 4 or 8 bytes is a single store. */
GASLINEI_INLINE void gaslinei_copy(void *dest, const void *src, size_t nbytes) {
  char *to = (char *)dest;
  const char *from = (const char *)src;
  /* Hides the objects' sizes, or the compiler warns about branches that are never taken. */
  if (!__builtin_constant_p(nbytes)) __asm__("" : "+r"(to), "+r"(from));
  if (nbytes == 8) {
    __builtin_memmove(to, from, 8);
  } else if (nbytes < 8) {
    if (nbytes == 4) __builtin_memmove(to, from, 4);
    else if (nbytes == 1) __builtin_memmove(to, from, 1);
    else if (nbytes == 2) __builtin_memmove(to, from, 2);
    else if (nbytes > 4) GASLINEI_COPY_ENDS(uint32_t);
    else if (nbytes) GASLINEI_COPY_ENDS(uint16_t);
  } else if (nbytes > 64) {
    if (nbytes <= GASLINEI_LONG_COPY) __builtin_memmove(to, from, nbytes);
    else gaslinei_copy_long(to, from, nbytes);
  } else if (nbytes > 32) {
    gaslinei_16_bytes second, third;
    __builtin_memcpy(&second, from + 16, 16);
    __builtin_memcpy(&third, from + nbytes - 32, 16);
    GASLINEI_COPY_ENDS(gaslinei_16_bytes);
    __builtin_memcpy(to + 16, &second, 16);
    __builtin_memcpy(to + nbytes - 32, &third, 16);
  } else if (nbytes >= 16) {
    GASLINEI_COPY_ENDS(gaslinei_16_bytes);
  } else {
    GASLINEI_COPY_ENDS(uint64_t);
  }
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
  if (GASNETT_PREDICT_FALSE(!gaslinei_mapped(tm, rank, dest, nbytes, &near)))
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
  if (GASNETT_PREDICT_FALSE(!gaslinei_mapped(tm, rank, src, nbytes, &near)))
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

GASLINEI_INLINE gex_RMA_Value_t gaslinei_load_word(const char *from, size_t size) {
  uint64_t eight;
  uint32_t four;
  uint16_t two;
  if (size == 8) return __builtin_memcpy(&eight, from, 8), eight;
  if (size == 4) return __builtin_memcpy(&four, from, 4), four;
  if (size == 2) return __builtin_memcpy(&two, from, 2), two;
  return (unsigned char)*from;
}

/* Reads 1 to 8 bytes straight into a register. Copied to a variable, they would be read back by a
 * load that is wider than the stores, and a processor stalls on that. */
GASLINEI_INLINE gex_RMA_Value_t gaslinei_load_value(const char *from, size_t nbytes) {
  if (nbytes == 8) return gaslinei_load_word(from, 8);
  if (nbytes == 4) return gaslinei_load_word(from, 4);
  if (nbytes == 1) return gaslinei_load_word(from, 1);
  if (nbytes == 2) return gaslinei_load_word(from, 2);
  if (nbytes == 3) return gaslinei_load_word(from, 2) | gaslinei_load_word(from + 2, 1) << 16;
  return gaslinei_load_word(from, 4) |
         gaslinei_load_word(from + nbytes - 4, 4) >> (64 - 8 * nbytes) << 32;
}

GASLINEI_INLINE gex_RMA_Value_t gex_RMA_GetBlockingVal(gex_TM_t tm, gex_Rank_t rank,
                                                       const void *src, size_t nbytes,
                                                       gex_Flags_t flags) {
  gex_RMA_Value_t value;
  char *near;
  if (GASNETT_PREDICT_FALSE(nbytes - 1 >= sizeof value ||
                            !gaslinei_mapped(tm, rank, src, nbytes, &near))) {
    gex_RMA_Value_t fetched = 0;
    /* There is no way to say that nothing was done, so this call may always wait. */
    gaslinei_get_far(tm, &fetched, rank, src, gaslinei_value_size(nbytes, __func__),
                     flags & ~GEX_FLAG_IMMEDIATE, GASLINEI_BLOCKING, __func__);
    return fetched;
  }
  value = gaslinei_load_value(near, nbytes);
  GASLINEI_FENCE(__ATOMIC_ACQUIRE);
  return value;
}

#endif
