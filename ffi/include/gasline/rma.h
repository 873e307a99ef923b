/* Put and get, for gasnetex.h. A transfer that lies within a neighbour's segment is done
 * here. Anything else, every error included, goes to the library. */
#ifndef GASLINEI_RMA_H
#define GASLINEI_RMA_H

/* A rank's segment, if it is mapped here; otherwise its limit is 0. */
struct gaslinei_window {
  uintptr_t base; /* its owner's address for it */
  size_t limit;   /* the least offset at which 8 bytes would not fit, so one test checks a word */
  char *local;
};

/* How a team or a domain begins. The rest is private to the library. */
struct gaslinei_reach {
  const struct gaslinei_window *windows; /* by job rank */
  const gex_Rank_t *job_ranks;           /* by rank in the team */
  gex_Rank_t ranks;                      /* 0 if everything must go to the library */
  gex_Rank_t plain_ranks;                /* the same if they index gaslinei_windows; else 0 */
};

/* All ones while this thread runs a handler, which puts every rank out of range. */
extern __thread gex_Rank_t gaslinei_in_handler;

/* The windows of a job of up to this many ranks. At a fixed address, they are found with one load
 * fewer, and that load would delay a put's store by more than all the checks do. */
#define GASLINEI_FIXED_WINDOWS 4096
extern struct gaslinei_window gaslinei_windows[GASLINEI_FIXED_WINDOWS];

/* For each of those, `local` less `base`. The checks are branches, which a processor predicts, but
 * later loads may wait until a store's address is known. From here that takes one load. */
extern uintptr_t gaslinei_shifts[GASLINEI_FIXED_WINDOWS];

/* Whether a call that names `rank` may be done here, and if so, with which window and shift. */
GASLINEI_INLINE int gaslinei_find_window(const void *object, gex_Rank_t rank,
                                         const struct gaslinei_window **window_p,
                                         uintptr_t *shift_p) {
  const struct gaslinei_reach *reach = (const struct gaslinei_reach *)object;
  const gex_Rank_t checked = rank | gaslinei_in_handler;
  if (GASNETT_PREDICT_FALSE(checked >= reach->plain_ranks)) {
    if (checked >= reach->ranks) return 0;
    *window_p = &reach->windows[reach->job_ranks[rank]];
    *shift_p = (uintptr_t)(*window_p)->local - (*window_p)->base;
  } else {
    *window_p = &gaslinei_windows[rank];
    *shift_p = gaslinei_shifts[rank];
  }
  return 1;
}

/* Whether nbytes at `address` on `rank` are mapped here, and if so, where. It may say no for a range
 * that starts in the last word of a segment. */
GASLINEI_INLINE int gaslinei_mapped(const void *object, gex_Rank_t rank, const void *address,
                                    size_t nbytes, char **local_p) {
  const struct gaslinei_window *window;
  uintptr_t shift;
  size_t offset;
  if (GASNETT_PREDICT_FALSE(!gaslinei_find_window(object, rank, &window, &shift))) return 0;
  offset = (uintptr_t)address - window->base;
  /* Or the compiler works the room after it out afresh, in more steps. */
  __asm__("" : "+r"(offset));
  if (GASNETT_PREDICT_FALSE(offset >= window->limit)) return 0;
  if (!(__builtin_constant_p(nbytes) && nbytes <= 8) &&
      GASNETT_PREDICT_FALSE(nbytes > window->limit - offset + 7))
    return 0;
  *local_p = (char *)((uintptr_t)address + shift);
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
  if (GASNETT_PREDICT_TRUE(nbytes == 8)) {
    __builtin_memmove(to, from, 8);
  } else if (nbytes > (__builtin_constant_p(nbytes) ? 64 : 32)) {
    if (GASNETT_PREDICT_TRUE(nbytes <= GASLINEI_LONG_COPY)) __builtin_memmove(to, from, nbytes);
    else gaslinei_copy_long(to, from, nbytes);
  } else if (nbytes < 8) {
    if (nbytes == 4) __builtin_memmove(to, from, 4);
    else if (nbytes == 1) __builtin_memmove(to, from, 1);
    else if (nbytes == 2) __builtin_memmove(to, from, 2);
    else if (nbytes > 4) GASLINEI_COPY_ENDS(uint32_t);
    else if (nbytes) GASLINEI_COPY_ENDS(uint16_t);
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
    return GASLINEI_MARKED(gaslinei_put_far)(tm, rank, dest, src, nbytes, lc_opt, flags, mode, call);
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
    return GASLINEI_MARKED(gaslinei_get_far)(tm, dest, rank, src, nbytes, flags, mode, call);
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

/* A value stays in a register. If it were copied through a variable, a narrow store would be followed
 * by a wide load, on which a processor stalls. Words have 1, 2, 4 or 8 bytes, and values 1 to 8. */
GASLINEI_INLINE gex_RMA_Value_t gaslinei_load_word(const char *from, size_t size) {
  uint64_t eight;
  uint32_t four;
  uint16_t two;
  if (size == 8) return __builtin_memcpy(&eight, from, 8), eight;
  if (size == 4) return __builtin_memcpy(&four, from, 4), four;
  if (size == 2) return __builtin_memcpy(&two, from, 2), two;
  return (unsigned char)*from;
}

GASLINEI_INLINE gex_RMA_Value_t gaslinei_load_value(const char *from, size_t nbytes) {
  if (nbytes == 8) return gaslinei_load_word(from, 8);
  if (nbytes >= 4)
    return gaslinei_load_word(from, 4) |
           gaslinei_load_word(from + nbytes - 4, 4) >> (64 - 8 * nbytes) << 32;
  if (nbytes == 1) return gaslinei_load_word(from, 1);
  return gaslinei_load_word(from, 2) | gaslinei_load_word(from + nbytes - 1, 1) * (nbytes - 2) << 16;
}

GASLINEI_INLINE void gaslinei_store_word(char *to, gex_RMA_Value_t word, size_t size) {
  __builtin_memcpy(to, &word, size);
}

GASLINEI_INLINE void gaslinei_store_value(char *to, gex_RMA_Value_t value, size_t nbytes) {
  if (nbytes >= 4) {
    if (nbytes == 8) {
      gaslinei_store_word(to, value, 8);
    } else {
      gaslinei_store_word(to, value, 4);
      if (nbytes > 4) gaslinei_store_word(to + nbytes - 4, value >> (8 * nbytes - 32), 4);
    }
  } else if (nbytes >= 2) {
    gaslinei_store_word(to, value, 2);
    if (nbytes > 2) gaslinei_store_word(to + 2, value >> 16, 1);
  } else {
    gaslinei_store_word(to, value, 1);
  }
}

/* As gaslinei_mapped, for a valid size of value. */
GASLINEI_INLINE int gaslinei_value_mapped(gex_TM_t tm, gex_Rank_t rank, const void *address,
                                          size_t nbytes, char **local_p) {
  if (GASNETT_PREDICT_FALSE(nbytes - 1 >= sizeof(gex_RMA_Value_t))) return 0;
  return gaslinei_mapped(tm, rank, address, sizeof(gex_RMA_Value_t), local_p);
}

GASLINEI_INLINE gex_Event_t gaslinei_put_value(gex_TM_t tm, gex_Rank_t rank, void *dest,
                                               gex_RMA_Value_t value, size_t nbytes,
                                               gex_Flags_t flags, int mode, const char *call) {
  char *near;
  if (GASNETT_PREDICT_FALSE(!gaslinei_value_mapped(tm, rank, dest, nbytes, &near))) {
    const gex_RMA_Value_t source = value;
    return GASLINEI_MARKED(gaslinei_put_far)(tm, rank, dest, &source, gaslinei_value_size(nbytes, call),
                            GEX_EVENT_NOW, flags, mode, call);
  }
  gaslinei_store_value(near, value, nbytes);
  GASLINEI_FENCE(__ATOMIC_RELEASE);
  return GEX_EVENT_INVALID;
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
    return GASLINEI_AS_##R(                                                                      \
        gaslinei_put_value(tm, rank, dest, value, nbytes, flags, mode, __func__));               \
  }
GASLINEI_EACH_FORM(GASLINEI_RMA)

GASLINEI_INLINE gex_RMA_Value_t gex_RMA_GetBlockingVal(gex_TM_t tm, gex_Rank_t rank,
                                                       const void *src, size_t nbytes,
                                                       gex_Flags_t flags) {
  gex_RMA_Value_t value;
  char *near;
  if (GASNETT_PREDICT_FALSE(!gaslinei_value_mapped(tm, rank, src, nbytes, &near))) {
    gex_RMA_Value_t fetched = 0;
    /* There is no way to say that nothing was done, so this call may always wait. */
    GASLINEI_MARKED(gaslinei_get_far)(tm, &fetched, rank, src, gaslinei_value_size(nbytes, __func__),
                     flags & ~GEX_FLAG_IMMEDIATE, GASLINEI_BLOCKING, __func__);
    return fetched;
  }
  value = gaslinei_load_value(near, nbytes);
  GASLINEI_FENCE(__ATOMIC_ACQUIRE);
  return value;
}

#endif
