/* Cases that end the job: on purpose, or by misusing a call. The test looks at how it ended. */
#include <signal.h>

#include "client.h"

/* Rank 0 does `what`, while the others wait for it for ever. */
#define ENDING(name, ...)                        \
  CASE(name) {                                   \
    gex_AM_Index_t act;                          \
    HANDLER(act, on_act, MEDLONG, 1);                                   \
    printf("rank %u was here\n", me);            \
    barrier();                                   \
    if (me == 0) {                               \
      __VA_ARGS__;                               \
    }                                            \
    GASNET_BLOCKUNTIL(0);                        \
  }

enum { NOTHING, EXIT, REPLY_TWICE, PUT, BARRIER, POLL, REQUEST, REPLY_FOR_EVER };

static void on_act(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t action) {
  const gex_AM_Index_t self = 255;
  switch (action) {
    case EXIT: gasnet_exit(23);
    case REPLY_TWICE:
      for (int i = 0; i < 2; i++) gex_AM_ReplyMedium1(token, self, data, n, GEX_EVENT_NOW, 0, NOTHING);
      break;
    case PUT: gex_RMA_PutBlocking(world, me, here, &me, sizeof me, 0); break;
    case BARRIER: barrier(); break;
    case POLL: gasnet_AMPoll(); break;
    case REQUEST: gex_AM_RequestMedium1(world, me, self, data, n, GEX_EVENT_NOW, 0, NOTHING); break;
    case REPLY_FOR_EVER: gex_AM_ReplyMedium1(token, self, data, n, GEX_EVENT_NOW, 0, action); break;
  }
}

#define IN_HANDLER(action) gex_AM_RequestMedium1(world, next, act, "", 0, GEX_EVENT_NOW, 0, action)

static void on_quit(int signal_number) { gasnet_exit(signal_number == SIGQUIT ? 24 : 1); }

ENDING(exit_call, gasnet_exit(21))
ENDING(exit_from_libc, exit(22))
ENDING(exit_in_handler, IN_HANDLER(EXIT))
ENDING(exit_on_interrupt, gasnett_reghandler(SIGQUIT, on_quit), raise(SIGINT))
ENDING(exit_in_background, signal(SIGINT, SIG_IGN), gasnett_reghandler(SIGQUIT, on_quit),
       raise(SIGINT))
ENDING(exit_while_prepared, gex_AM_PrepareRequestMedium(world, next, NULL, 8, 8, NULL, 0, 0),
       gasnet_exit(25))
ENDING(crash, raise(SIGSEGV))

/* Marks two pages of each rank's segment and one of a created segment, and then rank 0 does `what`. */
#define DUMP(name, what)                                                          \
  BARE_CASE(name) {                                                               \
    gex_Segment_t made;                                                           \
    start(0);                                                                     \
    OK(gex_Segment_Attach(&segment, world, 128 * MIB));                           \
    OK(gex_Segment_Create(&made, client, NULL, 128 * MIB, GEX_MK_HOST, 0));       \
    here = gex_Segment_QueryAddr(segment);                                        \
    memset(here, 0xA0 + (int)me, 4096);                                           \
    memset(here + 100 * MIB, 0xA0 + (int)me, 4096);                               \
    memset((char *)gex_Segment_QueryAddr(made) + MIB, 0xB0, 4096);                \
    barrier();                                                                    \
    if (me == 0) what;                                                            \
    GASNET_BLOCKUNTIL(0);                                                         \
  }
DUMP(dump_on_fault, *(volatile char *)(uintptr_t)ranks = 1)
DUMP(dump_on_abort, abort())

ENDING(put_past_end, gex_RMA_PutBlocking(world, next, there + SEGMENT - 7, here, 8, 0))
ENDING(get_before_start, gex_RMA_GetNBI(world, here, next, there - 1, 2, 0))
ENDING(long_put_past_end, gex_RMA_PutBlocking(world, next, there + SEGMENT - 99, here, 98 + ranks, 0))
ENDING(value_past_end, gex_RMA_GetBlockingVal(world, next, there + SEGMENT - 2, 3, 0))
ENDING(indexed_past_end, void *to[] = {there, there + SEGMENT - 2}, *from = here;
       gex_VIS_IndexedPutBlocking(world, next, 2, to, 3, 1, &from, 6, 0))
ENDING(put_to_no_rank, gex_RMA_PutNB(world, 77, there, here, 8, GEX_EVENT_NOW, 0))
ENDING(wide_value, gex_RMA_PutBlockingVal(world, next, there, 0, 7 + ranks, 0))
ENDING(strided_past_end, const ptrdiff_t far[] = {SEGMENT}, near[] = {8}; const size_t two[] = {2};
       gex_VIS_StridedPutBlocking(world, next, there, far, here, near, 8, two, 1, 0))
ENDING(uneven_vectors, gex_Memvec_t to = {there, 8}, from = {here, 9};
       gex_VIS_VectorPutBlocking(world, next, 1, &to, 1, &from, 0))
ENDING(am_to_no_rank, gex_AM_RequestShort0(world, 77, act, 0))
ENDING(no_handler, gex_AM_RequestShort0(world, next, 199, 0))
ENDING(large_medium, gex_AM_RequestMedium1(world, next, act, here, 65537, GEX_EVENT_NOW, 0, 0))
ENDING(long_past_end, gex_AM_RequestLong1(world, next, act, here, 9, there + SEGMENT - 8,
                                          GEX_EVENT_NOW, 0, 0))
ENDING(large_commit, gex_AM_CommitRequestMedium1(
                         gex_AM_PrepareRequestMedium(world, next, NULL, 8, 8, NULL, 0, 1), act, 9, 0))
ENDING(second_reply, IN_HANDLER(REPLY_TWICE))
ENDING(reply_to_reply, IN_HANDLER(REPLY_FOR_EVER))
ENDING(put_in_handler, IN_HANDLER(PUT))
ENDING(barrier_in_handler, IN_HANDLER(BARRIER))
ENDING(poll_in_handler, IN_HANDLER(POLL))
ENDING(request_in_handler, IN_HANDLER(REQUEST))
ENDING(pair_collective, gex_Coll_BarrierNB(gex_TM_Pair(endpoint, 0), 0))
ENDING(bad_root, gex_Coll_BroadcastNB(world, 77, here, here, 8, 0))
ENDING(bitwise_floats, gex_Coll_ReduceToAllNB(world, here, here, GEX_DT_DBL, 8, 1, GEX_OP_XOR, NULL,
                                              NULL, 0))
ENDING(wait_for_no_op, gex_Event_Wait(GEX_EVENT_NO_OP))
ENDING(wait_without_notify, gasnet_barrier_wait(0, 0))

#define BAD_ATOMIC(name, call)                              \
  CASE(name) {                                              \
    gex_AD_t ad;                                            \
    gex_AD_Create(&ad, world, GEX_DT_U64, GEX_OP_ADD, 0);   \
    if (me == 0) call;                                      \
    GASNET_BLOCKUNTIL(0);                                   \
  }
BAD_ATOMIC(atomic_misaligned, gex_AD_OpNBI_U64(ad, NULL, next, there + 4, GEX_OP_ADD, 1, 0, 0))
BAD_ATOMIC(atomic_past_end, gex_AD_OpNBI_U64(ad, NULL, next, there + SEGMENT, GEX_OP_ADD, 1, 0, 0))
BAD_ATOMIC(atomic_other_op, gex_AD_OpNBI_U64(ad, NULL, next, there, GEX_OP_XOR, 1, 0, 0))
BAD_ATOMIC(atomic_other_type, gex_AD_OpNBI_I32(ad, NULL, next, there, GEX_OP_ADD, 1, 0, 0))

BARE_CASE(before_init) { gasnet_AMPoll(); }
