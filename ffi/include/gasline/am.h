/* Active messages and handler-safe locks, for gasnetex.h. */
#ifndef GASLINEI_AM_H
#define GASLINEI_AM_H

#include "arity.h"

#pragma GCC diagnostic push
#ifndef __cplusplus
#pragma GCC diagnostic ignored "-Wstrict-prototypes"
#endif
typedef void (*gex_AM_Fn_t)();
#pragma GCC diagnostic pop

typedef struct {
  gex_AM_Index_t gex_index;
  gex_AM_Fn_t gex_fnptr;
  gex_Flags_t gex_flags;
  unsigned int gex_nargs;
  const void *gex_cdata;
  const char *gex_name;
} gex_AM_Entry_t;

int gex_EP_RegisterHandlers(gex_EP_t ep, gex_AM_Entry_t *table, size_t count);

typedef struct {
  gex_Rank_t gex_srcrank;
  gex_EP_t gex_ep;
  const gex_AM_Entry_t *gex_entry;
  int gex_is_req;
  int gex_is_long;
} gex_Token_Info_t;

gex_TI_t gex_Token_Info(gex_Token_t token, gex_Token_Info_t *info, gex_TI_t mask);

/* The limits are constants: the same for every conduit, peer, flag and number of arguments. */
#define GASLINEI_MAX_ARGS 16
#define GASLINEI_MAX_MEDIUM 65536
#define GASLINEI_MAX_LONG 0x40000000
#define gex_AM_MaxArgs() ((unsigned int)GASLINEI_MAX_ARGS)
#define gex_AM_LUBRequestMedium() ((size_t)GASLINEI_MAX_MEDIUM)
#define gex_AM_LUBReplyMedium() ((size_t)GASLINEI_MAX_MEDIUM)
#define gex_AM_LUBRequestLong() ((size_t)GASLINEI_MAX_LONG)
#define gex_AM_LUBReplyLong() ((size_t)GASLINEI_MAX_LONG)

/* The library lends no buffer larger than a Medium, even for a Long. */
#define GASLINEI_LIMIT(name, limit, ...)                                                 \
  GASLINEI_INLINE size_t name(__VA_ARGS__ __attribute__((__unused__)),                   \
                              const gex_Event_t *lc_opt, gex_Flags_t flags,              \
                              unsigned int nargs) {                                      \
    GASNETT_UNUSED_ARGS2(lc_opt, nargs);                                                 \
    return flags & GEX_FLAG_AM_PREPARE_LEAST_ALLOC ? GASLINEI_MAX_MEDIUM : (size_t)limit; \
  }
#define GASLINEI_PEER gex_TM_t tm __attribute__((__unused__)), gex_Rank_t rank
GASLINEI_LIMIT(gex_AM_MaxRequestMedium, GASLINEI_MAX_MEDIUM, GASLINEI_PEER)
GASLINEI_LIMIT(gex_AM_MaxReplyMedium, GASLINEI_MAX_MEDIUM, GASLINEI_PEER)
GASLINEI_LIMIT(gex_AM_MaxRequestLong, GASLINEI_MAX_LONG, GASLINEI_PEER)
GASLINEI_LIMIT(gex_AM_MaxReplyLong, GASLINEI_MAX_LONG, GASLINEI_PEER)
GASLINEI_LIMIT(gex_Token_MaxReplyMedium, GASLINEI_MAX_MEDIUM, gex_Token_t token)
GASLINEI_LIMIT(gex_Token_MaxReplyLong, GASLINEI_MAX_LONG, gex_Token_t token)

int gaslinei_request_short(gex_TM_t, gex_Rank_t, gex_AM_Index_t, gex_Flags_t, const gex_AM_Arg_t *,
                           size_t);
int gaslinei_request_medium(gex_TM_t, gex_Rank_t, gex_AM_Index_t, const void *, size_t,
                            gex_Event_t *, gex_Flags_t, const gex_AM_Arg_t *, size_t);
int gaslinei_request_long(gex_TM_t, gex_Rank_t, gex_AM_Index_t, const void *, size_t, void *,
                          gex_Event_t *, gex_Flags_t, const gex_AM_Arg_t *, size_t);
int gaslinei_reply_short(gex_Token_t, gex_AM_Index_t, gex_Flags_t, const gex_AM_Arg_t *, size_t);
int gaslinei_reply_medium(gex_Token_t, gex_AM_Index_t, const void *, size_t, gex_Event_t *,
                          gex_Flags_t, const gex_AM_Arg_t *, size_t);
int gaslinei_reply_long(gex_Token_t, gex_AM_Index_t, const void *, size_t, void *, gex_Event_t *,
                        gex_Flags_t, const gex_AM_Arg_t *, size_t);

/* gex_AM_{Request,Reply}{Short,Medium,Long}{0..16}. */
#define GASLINEI_FIXED_AM(n)                                                                       \
  GASLINEI_INLINE int gex_AM_RequestShort##n(gex_TM_t tm, gex_Rank_t rank, gex_AM_Index_t handler, \
                                             gex_Flags_t flags GASLINEI_PARAMETERS(n)) {           \
    GASLINEI_PACK(n);                                                                              \
    return GASLINEI_MARKED(gaslinei_request_short)(tm, rank, handler, flags, GASLINEI_ARGS(n));                     \
  }                                                                                                \
  GASLINEI_INLINE int gex_AM_RequestMedium##n(                                                     \
      gex_TM_t tm, gex_Rank_t rank, gex_AM_Index_t handler, const void *src, size_t nbytes,        \
      gex_Event_t *lc_opt, gex_Flags_t flags GASLINEI_PARAMETERS(n)) {                             \
    GASLINEI_PACK(n);                                                                              \
    return GASLINEI_MARKED(gaslinei_request_medium)(tm, rank, handler, src, nbytes, lc_opt, flags,                  \
                                   GASLINEI_ARGS(n));                                              \
  }                                                                                                \
  GASLINEI_INLINE int gex_AM_RequestLong##n(                                                       \
      gex_TM_t tm, gex_Rank_t rank, gex_AM_Index_t handler, const void *src, size_t nbytes,        \
      void *dest, gex_Event_t *lc_opt, gex_Flags_t flags GASLINEI_PARAMETERS(n)) {                 \
    GASLINEI_PACK(n);                                                                              \
    return GASLINEI_MARKED(gaslinei_request_long)(tm, rank, handler, src, nbytes, dest, lc_opt, flags,              \
                                 GASLINEI_ARGS(n));                                                \
  }                                                                                                \
  GASLINEI_INLINE int gex_AM_ReplyShort##n(gex_Token_t token, gex_AM_Index_t handler,              \
                                           gex_Flags_t flags GASLINEI_PARAMETERS(n)) {             \
    GASLINEI_PACK(n);                                                                              \
    return GASLINEI_MARKED(gaslinei_reply_short)(token, handler, flags, GASLINEI_ARGS(n));                          \
  }                                                                                                \
  GASLINEI_INLINE int gex_AM_ReplyMedium##n(gex_Token_t token, gex_AM_Index_t handler,             \
                                            const void *src, size_t nbytes, gex_Event_t *lc_opt,   \
                                            gex_Flags_t flags GASLINEI_PARAMETERS(n)) {            \
    GASLINEI_PACK(n);                                                                              \
    return GASLINEI_MARKED(gaslinei_reply_medium)(token, handler, src, nbytes, lc_opt, flags, GASLINEI_ARGS(n));    \
  }                                                                                                \
  GASLINEI_INLINE int gex_AM_ReplyLong##n(                                                         \
      gex_Token_t token, gex_AM_Index_t handler, const void *src, size_t nbytes, void *dest,       \
      gex_Event_t *lc_opt, gex_Flags_t flags GASLINEI_PARAMETERS(n)) {                             \
    GASLINEI_PACK(n);                                                                              \
    return GASLINEI_MARKED(gaslinei_reply_long)(token, handler, src, nbytes, dest, lc_opt, flags, GASLINEI_ARGS(n));\
  }
GASLINEI_EACH_ARITY(GASLINEI_FIXED_AM)

#define gex_AM_RequestShort(tm, rank, handler, ...) \
  GASLINEI_NUMBERED(gex_AM_RequestShort, __VA_ARGS__)(tm, rank, handler, __VA_ARGS__)
#define gex_AM_RequestMedium(tm, rank, handler, src, nbytes, lc_opt, ...) \
  GASLINEI_NUMBERED(gex_AM_RequestMedium, __VA_ARGS__)                    \
  (tm, rank, handler, src, nbytes, lc_opt, __VA_ARGS__)
#define gex_AM_RequestLong(tm, rank, handler, src, nbytes, dest, lc_opt, ...) \
  GASLINEI_NUMBERED(gex_AM_RequestLong, __VA_ARGS__)                          \
  (tm, rank, handler, src, nbytes, dest, lc_opt, __VA_ARGS__)
#define gex_AM_ReplyShort(token, handler, ...) \
  GASLINEI_NUMBERED(gex_AM_ReplyShort, __VA_ARGS__)(token, handler, __VA_ARGS__)
#define gex_AM_ReplyMedium(token, handler, src, nbytes, lc_opt, ...) \
  GASLINEI_NUMBERED(gex_AM_ReplyMedium, __VA_ARGS__)                 \
  (token, handler, src, nbytes, lc_opt, __VA_ARGS__)
#define gex_AM_ReplyLong(token, handler, src, nbytes, dest, lc_opt, ...) \
  GASLINEI_NUMBERED(gex_AM_ReplyLong, __VA_ARGS__)                       \
  (token, handler, src, nbytes, dest, lc_opt, __VA_ARGS__)

/* Negotiated payloads. */
gex_AM_SrcDesc_t gex_AM_PrepareRequestMedium(gex_TM_t tm, gex_Rank_t rank, const void *client_buf,
                                             size_t least, size_t most, gex_Event_t *lc_opt,
                                             gex_Flags_t flags, unsigned int nargs);
gex_AM_SrcDesc_t gex_AM_PrepareRequestLong(gex_TM_t tm, gex_Rank_t rank, const void *client_buf,
                                           size_t least, size_t most, void *dest,
                                           gex_Event_t *lc_opt, gex_Flags_t flags,
                                           unsigned int nargs);
gex_AM_SrcDesc_t gex_AM_PrepareReplyMedium(gex_Token_t token, const void *client_buf, size_t least,
                                           size_t most, gex_Event_t *lc_opt, gex_Flags_t flags,
                                           unsigned int nargs);
gex_AM_SrcDesc_t gex_AM_PrepareReplyLong(gex_Token_t token, const void *client_buf, size_t least,
                                         size_t most, void *dest, gex_Event_t *lc_opt,
                                         gex_Flags_t flags, unsigned int nargs);
#define gex_AM_PrepareRequestMedium(...) GASLINEI_MARKED(gex_AM_PrepareRequestMedium(__VA_ARGS__))
#define gex_AM_PrepareRequestLong(...) GASLINEI_MARKED(gex_AM_PrepareRequestLong(__VA_ARGS__))
#define gex_AM_PrepareReplyMedium(...) GASLINEI_MARKED(gex_AM_PrepareReplyMedium(__VA_ARGS__))
#define gex_AM_PrepareReplyLong(...) GASLINEI_MARKED(gex_AM_PrepareReplyLong(__VA_ARGS__))

void *gex_AM_SrcDescAddr(gex_AM_SrcDesc_t sd);
size_t gex_AM_SrcDescSize(gex_AM_SrcDesc_t sd);

/* A descriptor knows what it was prepared as, so one function serves each group of four. */
int gaslinei_cancel(gex_AM_SrcDesc_t, gex_Flags_t);
int gaslinei_commit(gex_AM_SrcDesc_t, gex_AM_Index_t, size_t, void *, gex_Flags_t,
                    const gex_AM_Arg_t *, size_t);
#define gex_AM_CancelRequestMedium gaslinei_cancel
#define gex_AM_CancelRequestLong gaslinei_cancel
#define gex_AM_CancelReplyMedium gaslinei_cancel
#define gex_AM_CancelReplyLong gaslinei_cancel

/* gex_AM_Commit{Request,Reply}{Medium,Long}{0..16}, and the same with _v2. */
#define GASLINEI_COMMIT(medium, long_, n)                                                         \
  GASLINEI_INLINE void medium(gex_AM_SrcDesc_t sd, gex_AM_Index_t handler,                        \
                              size_t nbytes GASLINEI_PARAMETERS(n)) {                             \
    GASLINEI_PACK(n);                                                                             \
    GASLINEI_MARKED(gaslinei_commit)(sd, handler, nbytes, NULL, 0, GASLINEI_ARGS(n));                              \
  }                                                                                               \
  GASLINEI_INLINE int medium##_v2(gex_AM_SrcDesc_t sd, gex_AM_Index_t handler, size_t nbytes,     \
                                  gex_Flags_t flags GASLINEI_PARAMETERS(n)) {                     \
    GASLINEI_PACK(n);                                                                             \
    return GASLINEI_MARKED(gaslinei_commit)(sd, handler, nbytes, NULL, flags, GASLINEI_ARGS(n));                   \
  }                                                                                               \
  GASLINEI_INLINE void long_(gex_AM_SrcDesc_t sd, gex_AM_Index_t handler, size_t nbytes,          \
                             void *dest GASLINEI_PARAMETERS(n)) {                                 \
    GASLINEI_PACK(n);                                                                             \
    GASLINEI_MARKED(gaslinei_commit)(sd, handler, nbytes, dest, 0, GASLINEI_ARGS(n));                              \
  }                                                                                               \
  GASLINEI_INLINE int long_##_v2(gex_AM_SrcDesc_t sd, gex_AM_Index_t handler, size_t nbytes,      \
                                 void *dest, gex_Flags_t flags GASLINEI_PARAMETERS(n)) {          \
    GASLINEI_PACK(n);                                                                             \
    return GASLINEI_MARKED(gaslinei_commit)(sd, handler, nbytes, dest, flags, GASLINEI_ARGS(n));                   \
  }
#define GASLINEI_COMMITS(n)                                                         \
  GASLINEI_COMMIT(gex_AM_CommitRequestMedium##n, gex_AM_CommitRequestLong##n, n) \
  GASLINEI_COMMIT(gex_AM_CommitReplyMedium##n, gex_AM_CommitReplyLong##n, n)
GASLINEI_EACH_ARITY(GASLINEI_COMMITS)

#define gex_AM_CommitRequestMedium(sd, handler, ...) \
  GASLINEI_NUMBERED(gex_AM_CommitRequestMedium, __VA_ARGS__)(sd, handler, __VA_ARGS__)
#define gex_AM_CommitReplyMedium(sd, handler, ...) \
  GASLINEI_NUMBERED(gex_AM_CommitReplyMedium, __VA_ARGS__)(sd, handler, __VA_ARGS__)
#define gex_AM_CommitRequestLong(sd, handler, nbytes, ...) \
  GASLINEI_NUMBERED(gex_AM_CommitRequestLong, __VA_ARGS__)(sd, handler, nbytes, __VA_ARGS__)
#define gex_AM_CommitReplyLong(sd, handler, nbytes, ...) \
  GASLINEI_NUMBERED(gex_AM_CommitReplyLong, __VA_ARGS__)(sd, handler, nbytes, __VA_ARGS__)
#define gex_AM_CommitRequestMedium_v2(sd, handler, nbytes, ...) \
  GASLINEI_NUMBERED_V2(gex_AM_CommitRequestMedium, __VA_ARGS__)(sd, handler, nbytes, __VA_ARGS__)
#define gex_AM_CommitReplyMedium_v2(sd, handler, nbytes, ...) \
  GASLINEI_NUMBERED_V2(gex_AM_CommitReplyMedium, __VA_ARGS__)(sd, handler, nbytes, __VA_ARGS__)
#define gex_AM_CommitRequestLong_v2(sd, handler, nbytes, dest, ...) \
  GASLINEI_NUMBERED_V2(gex_AM_CommitRequestLong, __VA_ARGS__)       \
  (sd, handler, nbytes, dest, __VA_ARGS__)
#define gex_AM_CommitReplyLong_v2(sd, handler, nbytes, dest, ...) \
  GASLINEI_NUMBERED_V2(gex_AM_CommitReplyLong, __VA_ARGS__)(sd, handler, nbytes, dest, __VA_ARGS__)

/* Handlers never interrupt a thread, so a plain mutex is safe in them. */
typedef struct {
  pthread_mutex_t gaslinei_mutex;
} gex_HSL_t;
#define GEX_HSL_INITIALIZER {PTHREAD_MUTEX_INITIALIZER}
GASLINEI_INLINE void gex_HSL_Init(gex_HSL_t *hsl) { gasnett_mutex_init(&hsl->gaslinei_mutex); }

/* For --strict: what this thread is about to do with a lock. */
#define GASLINEI_HSL_LOCK 0
#define GASLINEI_HSL_UNLOCK 1
#define GASLINEI_HSL_DESTROY 2
void gaslinei_check_lock(gex_HSL_t *hsl, int action, const char *call) GASNETT_COLD;
#define GASLINEI_CHECK_LOCK(action) \
  GASLINEI_IF_RECORDING((gaslinei_mark(1), gaslinei_check_lock(hsl, action, __func__)))

GASLINEI_INLINE void gex_HSL_Destroy(gex_HSL_t *hsl) {
  GASLINEI_CHECK_LOCK(GASLINEI_HSL_DESTROY);
  gasnett_mutex_destroy(&hsl->gaslinei_mutex);
}

GASLINEI_INLINE void gex_HSL_Lock(gex_HSL_t *hsl) {
  GASLINEI_CHECK_LOCK(GASLINEI_HSL_LOCK);
  gasnett_mutex_lock(&hsl->gaslinei_mutex);
}

GASLINEI_INLINE void gex_HSL_Unlock(gex_HSL_t *hsl) {
  GASLINEI_CHECK_LOCK(GASLINEI_HSL_UNLOCK);
  gasnett_mutex_unlock(&hsl->gaslinei_mutex);
}

GASLINEI_INLINE int gex_HSL_Trylock(gex_HSL_t *hsl) {
  GASLINEI_CHECK_LOCK(GASLINEI_HSL_LOCK);
  if (!gasnett_mutex_trylock(&hsl->gaslinei_mutex)) return GASNET_OK;
  GASLINEI_CHECK_LOCK(GASLINEI_HSL_UNLOCK);
  return GASNET_ERR_NOT_READY;
}

#endif
