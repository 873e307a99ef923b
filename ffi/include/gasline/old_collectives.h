/* The collectives that came before GASNet-EX's, for gasnet_coll.h. No specification has them, but
 * real clients use them. Each rank passes its own buffers, anywhere in its memory. */
#ifndef GASLINEI_OLD_COLLECTIVES_H
#define GASLINEI_OLD_COLLECTIVES_H

#define GASNET_COLL_IN_NOSYNC (1U << 0)
#define GASNET_COLL_IN_MYSYNC (1U << 1)
#define GASNET_COLL_IN_ALLSYNC (1U << 2)
#define GASNET_COLL_OUT_NOSYNC (1U << 3)
#define GASNET_COLL_OUT_MYSYNC (1U << 4)
#define GASNET_COLL_OUT_ALLSYNC (1U << 5)
#define GASNET_COLL_SYNC_FLAG_MASK 0x3FU
#define GASNET_COLL_LOCAL (1U << 7)
#define GASNET_COLL_FIXED_THREADS_PER_NODE (1U << 9)
#define GASNET_COLL_DST_IN_SEGMENT (1U << 10)
#define GASNET_COLL_SRC_IN_SEGMENT (1U << 11)
#define GASNET_COLL_DISABLE_AUTOTUNE (1U << 18)
#define GASNET_COLL_NO_IMAGES (1U << 19)

/* There is one such team. */
typedef struct gaslinei_old_team *gasnet_team_handle_t;
#define GASNET_TEAM_ALL ((gasnet_team_handle_t)gaslinei_world)

typedef gex_Rank_t gasnet_image_t;
typedef gex_Event_t gasnet_coll_handle_t;
#define GASNET_COLL_INVALID_HANDLE GEX_EVENT_INVALID

/* nbytes is the size of one rank's block. */
gex_Event_t gasnet_coll_broadcast_nb(gasnet_team_handle_t team, void *dst, gasnet_image_t root,
                                     const void *src, size_t nbytes, int flags);
gex_Event_t gasnet_coll_scatter_nb(gasnet_team_handle_t team, void *dst, gasnet_image_t root,
                                   const void *src, size_t nbytes, int flags);
gex_Event_t gasnet_coll_gather_nb(gasnet_team_handle_t team, gasnet_image_t root, void *dst,
                                  const void *src, size_t nbytes, int flags);
gex_Event_t gasnet_coll_gather_all_nb(gasnet_team_handle_t team, void *dst, const void *src,
                                      size_t nbytes, int flags);
gex_Event_t gasnet_coll_exchange_nb(gasnet_team_handle_t team, void *dst, const void *src,
                                    size_t nbytes, int flags);

#define gasnet_coll_broadcast_nb(...) GASLINEI_MARKED(gasnet_coll_broadcast_nb(__VA_ARGS__))
#define gasnet_coll_scatter_nb(...) GASLINEI_MARKED(gasnet_coll_scatter_nb(__VA_ARGS__))
#define gasnet_coll_gather_nb(...) GASLINEI_MARKED(gasnet_coll_gather_nb(__VA_ARGS__))
#define gasnet_coll_gather_all_nb(...) GASLINEI_MARKED(gasnet_coll_gather_all_nb(__VA_ARGS__))
#define gasnet_coll_exchange_nb(...) GASLINEI_MARKED(gasnet_coll_exchange_nb(__VA_ARGS__))

#define gasnet_coll_broadcast(...) gex_Event_Wait(gasnet_coll_broadcast_nb(__VA_ARGS__))
#define gasnet_coll_scatter(...) gex_Event_Wait(gasnet_coll_scatter_nb(__VA_ARGS__))
#define gasnet_coll_gather(...) gex_Event_Wait(gasnet_coll_gather_nb(__VA_ARGS__))
#define gasnet_coll_gather_all(...) gex_Event_Wait(gasnet_coll_gather_all_nb(__VA_ARGS__))
#define gasnet_coll_exchange(...) gex_Event_Wait(gasnet_coll_exchange_nb(__VA_ARGS__))

#define gasnet_coll_wait_sync(handle) gex_Event_Wait(handle)
#define gasnet_coll_wait_sync_some(handles, count) gex_Event_WaitSome(handles, count, 0)
#define gasnet_coll_wait_sync_all(handles, count) gex_Event_WaitAll(handles, count, 0)
#define gasnet_coll_try_sync(handle) (gasnet_AMPoll(), gex_Event_Test(handle))
#define gasnet_coll_try_sync_some(handles, count) \
  (gasnet_AMPoll(), gex_Event_TestSome(handles, count, 0))
#define gasnet_coll_try_sync_all(handles, count) \
  (gasnet_AMPoll(), gex_Event_TestAll(handles, count, 0))

#define gasnet_coll_barrier_notify(team, id, flags) ((void)(team), gasnet_barrier_notify(id, flags))
#define gasnet_coll_barrier_try(team, id, flags) ((void)(team), gasnet_barrier_try(id, flags))
#define gasnet_coll_barrier_wait(team, id, flags) ((void)(team), gasnet_barrier_wait(id, flags))
#define gasnet_coll_barrier(team, id, flags) ((void)(team), gasnet_barrier(id, flags))
#define gasnet_coll_barrier_result(team, id_p) ((void)(team), gasnet_barrier_result(id_p))

#endif
