/* What has happened by the time that a barrier or a request returns. */
#include "client.h"

static gasnett_atomic_t handled;
static gex_AM_Index_t count_index, answer_index;

static unsigned handled_so_far(void) { return gasnett_atomic_read(&handled, 0); }

static void on_count(gex_Token_t token, void *data, size_t n) {
  (void)token, (void)data, (void)n;
  gasnett_atomic_increment(&handled, 0);
}

static void on_ask(gex_Token_t token) {
  gex_AM_ReplyMedium0(token, count_index, NULL, 0, GEX_EVENT_NOW, 0);
}

enum { BARRIER_KINDS = 6 };

static void barrier_of_kind(int kind, gex_TM_t reversed) {
  gex_Event_t event;
  switch (kind) {
    case 0: barrier(); break;
    case 1: gex_Event_Wait(gex_Coll_BarrierNB(reversed, 0)); break;
    case 2: OK(gasnet_barrier(7, 0)); break;
    case 3: OK(gasnet_barrier(0, GASNET_BARRIERFLAG_UNNAMED)); break;
    case 4:
      gasnet_barrier_notify(0, GASNET_BARRIERFLAG_ANONYMOUS);
      while (gasnet_barrier_try(0, GASNET_BARRIERFLAG_ANONYMOUS)) sched_yield();
      break;
    default:
      /* With no poll, so that only the test can run the handlers. */
      for (event = gex_Coll_BarrierNB(world, 0); gex_Event_Test(event);) sched_yield();
  }
}

CASE(barrier_order) {
  enum { EACH = 300 };
  gex_TM_t reversed;
  HANDLER(count_index, on_count, MEDLONG, 0);
  gex_TM_Split(&reversed, world, 0, -(int)me, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  for (unsigned round = 1; round <= 5 * BARRIER_KINDS; round++) {
    for (int i = 1; i < EACH; i++) gex_AM_RequestMedium0(world, next, count_index, &i, sizeof i, GEX_EVENT_NOW, 0);
    gex_AM_RequestLong0(world, previous, count_index, here + 2 * MIB, MIB, segment_of(world, previous), GEX_EVENT_GROUP, 0);
    barrier_of_kind(round % BARRIER_KINDS, reversed);
    CHECK(handled_so_far() == round * EACH);
    barrier();
  }
  gex_NBI_Wait(GEX_EC_AM, 0);
  gex_TM_Destroy(reversed, NULL, 0);
}

static void on_nothing(gex_Token_t token, void *data, size_t n) { (void)token, (void)data, (void)n; }

/* Rank 0's own request does not queue behind the many that others have left for it. */
CASE(own_request) {
  gex_AM_Index_t nothing;
  HANDLER(nothing, on_nothing, MEDIUM, 0);
  HANDLER(count_index, on_count, MEDLONG, 0);
  HANDLER(answer_index, on_ask, SHORT, 0);
  if (me != 0) {
    gasnett_nsleep(50000000);
    for (int i = 0; i < 200; i++) gex_AM_RequestMedium0(world, 0, nothing, here, 20000, GEX_EVENT_NOW, GEX_FLAG_IMMEDIATE);
  } else {
    gasnett_nsleep(150000000);
  }
  for (unsigned sent = 0; sent < 300;) {
    const gex_Flags_t flags = sent % 2 ? GEX_FLAG_IMMEDIATE : 0;
    OK(gex_AM_RequestShort0(world, me, answer_index, flags));
    CHECK(handled_so_far() == ++sent);
    OK(gex_AM_RequestMedium0(world, me, count_index, here, 65536, GEX_EVENT_NOW, flags));
    CHECK(handled_so_far() == ++sent);
    gex_AM_CommitRequestMedium0(gex_AM_PrepareRequestMedium(world, me, NULL, 8, 8, NULL, flags, 0), count_index, 8);
    CHECK(handled_so_far() == ++sent);
  }
}
