/* A GASNet-1 client. */
#include "client.h"

#include <sys/resource.h>

static gasnet_handlerentry_t table[3];
static gasnet_seginfo_t segments[64];

static void on_short(gasnet_token_t token, gasnet_handlerarg_t a, gasnet_handlerarg_t b) {
  gasnet_node_t source;
  OK(gasnet_AMGetMsgSource(token, &source));
  CHECK(source == previous && b == 2);
  OK(gasnet_AMReplyMedium1(token, table[1].index, "reply", 6, a));
}

static void on_medium(gasnet_token_t token, void *data, size_t n, gasnet_handlerarg_t a) {
  CHECK(source_of(token) == next && n == 6 && strcmp(data, "reply") == 0 && a == -1);
  arrive();
}

static void on_long(gasnet_token_t token, void *data, size_t n) {
  CHECK(data == here && holds(data, n, source_of(token)));
  arrive();
}

BARE_CASE(legacy) {
  static char out[100000], in[sizeof out];
  OK(gasnet_init(NULL, NULL));
  me = gasnet_mynode();
  ranks = gasnet_nodes();
  next = (me + 1) % ranks;
  previous = (me + ranks - 1) % ranks;
  table[0] = (gasnet_handlerentry_t){0, (gex_AM_Fn_t)on_short};
  table[1] = (gasnet_handlerentry_t){255, (gex_AM_Fn_t)on_medium};
  table[2] = (gasnet_handlerentry_t){0, (gex_AM_Fn_t)on_long};
  OK(gasnet_attach(table, COUNT(table), MIB, 0));
  CHECK(table[0].index == 254 && table[2].index == 253);
  gasnet_QueryGexObjects(&client, &endpoint, &world, &segment);
  OK(gasnet_getSegmentInfo(segments, COUNT(segments)));
  here = segments[me].addr;
  there = segments[next].addr;
  CHECK(here == gex_Segment_QueryAddr(segment) && segments[next].size == MIB);
  barrier();

  fill(out, sizeof out, me);
  OK(gasnet_AMRequestShort2(next, table[0].index, -1, 2));
  OK(gasnet_AMRequestLongAsync0(next, table[2].index, out, sizeof out, there));
  await(2);
  barrier();

  char *far = there + sizeof out;
  gasnet_put_nbi_bulk(next, far, out, sizeof out);
  GASNET_BLOCKUNTIL(gasnet_try_syncnbi_puts() == GASNET_OK);
  gasnet_wait_syncnb(gasnet_get_nb(in, next, far, sizeof in));
  CHECK(holds(in, sizeof in, me));

  gasnet_memset(next, far + 1, 0xAB, sizeof out - 2);
  gasnet_get_bulk(in, next, far, sizeof in);
  CHECK(in[0] == out[0] && in[sizeof in - 1] == out[sizeof in - 1]);
  for (size_t i = 1; i < sizeof in - 1; i++) CHECK(in[i] == (char)0xAB);

  gasnet_put_val(next, far, 0x1234, 2);
  CHECK(gasnet_wait_syncnb_valget(gasnet_get_nb_val(next, far, 3)) == 0xAB1234);

  const size_t wide[] = {10}, tight[] = {3}, count[] = {3, 4};
  gasnet_puts_bulk(next, far, wide, out, tight, count, 1);
  gasnet_memvec_t whole = {in, 6}, parts[] = {{far, 3}, {far + 10, 3}};
  gasnet_begin_nbi_accessregion();
  gasnet_getv_nbi_bulk(1, &whole, next, 2, parts);
  gasnet_wait_syncnb(gasnet_end_nbi_accessregion());
  CHECK(holds(in, 6, me));
}

/* The times that this thread has slept during a barrier for which rank 0 is late. */
static long sleeps_in_a_late_barrier(void) {
  struct rusage before, after;
  OK(gasnet_barrier(0, GASNET_BARRIERFLAG_ANONYMOUS));
  if (gasnet_mynode() == 0) usleep(400000);
  getrusage(RUSAGE_THREAD, &before);
  OK(gasnet_barrier(0, GASNET_BARRIERFLAG_ANONYMOUS));
  getrusage(RUSAGE_THREAD, &after);
  return after.ru_nvcsw - before.ru_nvcsw;
}

BARE_CASE(wait_modes) {
  OK(gasnet_set_waitmode(GASNET_WAIT_SPIN));
  OK(gasnet_init(NULL, NULL));
  OK(gasnet_attach(NULL, 0, GASNET_PAGESIZE, 0));
  me = gasnet_mynode();
  CHECK(sleeps_in_a_late_barrier() < 10);
  CHECK(gasnet_set_waitmode(3) == GASNET_ERR_BAD_ARG);
  OK(gasnet_set_waitmode(GASNET_WAIT_BLOCK));
  CHECK(sleeps_in_a_late_barrier() >= 10 || me == 0);
}
