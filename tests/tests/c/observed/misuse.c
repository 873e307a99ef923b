/* Cases for --strict. Rank 0 makes each mistake, on the line whose comment names the case. */
#include "../client/client.h"

static gex_HSL_t outer = GEX_HSL_INITIALIZER, inner = GEX_HSL_INITIALIZER;
static gex_AM_Index_t on_short;
static char buffer[5000];

static void nothing(gex_Token_t token) { (void)token; }

static void keep_lock(gex_Token_t token) {
  (void)token;
  gex_HSL_Lock(&outer); /* handler_keeps_lock */
}

#define MISUSE(name)                              \
  static void name(void);                         \
  CASE(name##_misuse) {                           \
    HANDLER(on_short, nothing, SHORT, 0);         \
    if (me == 0) name();                          \
  }                                               \
  static void name(void)

MISUSE(other_count) {
  gex_AM_RequestShort2(world, 1, on_short, 0, 1, 2); /* other_count */
}

MISUSE(other_kind) {
  gex_AM_RequestMedium0(world, 1, on_short, buffer, 8, GEX_EVENT_NOW, 0); /* other_kind */
}

MISUSE(put_under_lock) {
  gex_HSL_Lock(&outer);
  gex_RMA_PutBlocking(world, 1, there, buffer, 8, 0); /* put_under_lock */
}

MISUSE(poll_under_lock) {
  CHECK(gex_HSL_Trylock(&outer) == GASNET_OK);
  gasnet_AMPoll(); /* poll_under_lock */
}

MISUSE(locked_twice) {
  gex_HSL_Lock(&outer);
  gex_HSL_Lock(&outer); /* locked_twice */
}

MISUSE(unlocked_out_of_order) {
  gex_HSL_Lock(&outer);
  gex_HSL_Lock(&inner);
  gex_HSL_Unlock(&outer); /* unlocked_out_of_order */
}

MISUSE(unlocked_unheld) {
  gex_HSL_Unlock(&outer); /* unlocked_unheld */
}

CASE(handler_keeps_lock_misuse) {
  HANDLER(on_short, keep_lock, SHORT, 0);
  if (me == 0) gex_AM_RequestShort0(world, 1, on_short, 0);
}

MISUSE(waited_twice) {
  gex_Event_t event = gex_RMA_GetNB(world, buffer, 1, there, 8, 0);
  gex_Event_Wait(event);
  gex_Event_Wait(event); /* waited_twice */
}

MISUSE(leaf_after_root) {
  gex_Event_t local;
  gex_Event_Wait(gex_RMA_PutNB(world, 1, there, buffer, 8, &local, 0));
  gex_Event_Wait(local); /* leaf_after_root */
}

MISUSE(never_waited) {
  (void)!gex_RMA_GetNB(world, buffer, 1, there, 8, 0); /* never_waited */
}

MISUSE(source_changed) {
  gex_Event_t event =
      gex_RMA_PutNB(world, 1, there, buffer, 5000, GEX_EVENT_DEFER, 0); /* source_changed */
  buffer[4999]++;
  gex_Event_Wait(event);
}

MISUSE(group_source_changed) {
  gex_RMA_PutNBI(world, 1, there, buffer, 16, GEX_EVENT_GROUP, 0); /* group_source_changed */
  buffer[0]++;
  gex_NBI_Wait(GEX_EC_LC, 0);
}

MISUSE(outside_segment) {
  gex_RMA_PutBlocking(world, 1, there, buffer, 8, GEX_FLAG_SELF_SEG_BOUND); /* outside_segment */
}

MISUSE(self_after_all) {
  gex_RMA_GetBlocking(world, buffer, 0, here, 8, GEX_FLAG_PEER_NEVER_SELF); /* self_after_all */
}

MISUSE(group_with_event) {
  gex_Event_Wait(gex_RMA_PutNB(world, 1, there, here, 8, GEX_EVENT_GROUP, 0)); /* group_with_event */
}
