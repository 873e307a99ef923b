/* Polling, the ways to learn that operations are complete, and handler-safe locks. */
#include "sweep.h"

LOOP(empty_poll, gasnet_AMPoll())

/* With nothing in flight. The size of a row over an array is that of the array, in bytes. */
enum { MOST_EVENTS = 1000 };
static const size_t ARRAY_SIZES[] = {8, 7 * 8, 64 * 8, MOST_EVENTS * 8, 0};
#define EVENTS (p.size / 8)
static gex_Event_t finished[MOST_EVENTS];

static void prepare_finished(Point p) {
  for (size_t i = 0; i < EVENTS; i++) finished[i] = GEX_EVENT_INVALID;
}

static void check_finished(Point p) {
  for (size_t i = 0; i < EVENTS; i++) CHECK(finished[i] == GEX_EVENT_INVALID);
}

static const Data FINISHED = {prepare_finished, check_finished};

LOOP(idle_test_all, CHECK(gex_Event_TestAll(finished, EVENTS, 0) == GASNET_OK))
LOOP(idle_test_some, CHECK(gex_Event_TestSome(finished, EVENTS, 0) == GASNET_OK))
LOOP(idle_wait_all, gex_Event_WaitAll(finished, EVENTS, 0))
LOOP(idle_wait_some, gex_Event_WaitSome(finished, EVENTS, 0))
LOOP(idle_nbi_test, CHECK(gex_NBI_Test(GEX_EC_ALL, 0) == GASNET_OK))
LOOP(idle_nbi_wait, gex_NBI_Wait(GEX_EC_ALL, 0))
LOOP(idle_region, {
  gex_NBI_BeginAccessRegion(0);
  gex_Event_Wait(gex_NBI_EndAccessRegion(0));
})

/* After a window of gets, whose events are in `events`. */
#define GET_SLOT(form) \
  gex_RMA_Get##form(p.team, p.local + slot * p.size, p.peer, p.remote + slot * p.size, p.size, 0)
#define AFTER_GETS(name, ...)              \
  LOOP(name, {                             \
    gex_Event_t events[WINDOW];            \
    EACH_SLOT events[slot] = GET_SLOT(NB); \
    __VA_ARGS__;                           \
  })

static bool any_left(const gex_Event_t *events) {
  EACH_SLOT if (events[slot] != GEX_EVENT_INVALID) return true;
  return false;
}

AFTER_GETS(test_each, EACH_SLOT POLL_UNTIL_OK(gex_Event_Test(events[slot])))
AFTER_GETS(wait_each, EACH_SLOT gex_Event_Wait(events[slot]))
AFTER_GETS(test_all, POLL_UNTIL_OK(gex_Event_TestAll(events, WINDOW, 0)))
AFTER_GETS(wait_all, gex_Event_WaitAll(events, WINDOW, 0))
AFTER_GETS(test_some,
           do POLL_UNTIL_OK(gex_Event_TestSome(events, WINDOW, 0)); while (any_left(events)))
AFTER_GETS(wait_some, do gex_Event_WaitSome(events, WINDOW, 0); while (any_left(events)))

#define PUT_NBI(lc_opt) gex_RMA_PutNBI(p.team, p.peer, p.remote, p.local, p.size, lc_opt, 0)

LOOP(nbi_test, {
  PUT_NBI(GEX_EVENT_DEFER);
  POLL_UNTIL_OK(gex_NBI_Test(GEX_EC_PUT, 0));
})
LOOP(nbi_wait, {
  PUT_NBI(GEX_EVENT_DEFER);
  gex_NBI_Wait(GEX_EC_PUT, 0);
})
LOOP(region, {
  gex_NBI_BeginAccessRegion(0);
  EACH_SLOT GET_SLOT(NBI);
  gex_Event_Wait(gex_NBI_EndAccessRegion(0));
})
LOOP(region_leaf, {
  gex_NBI_BeginAccessRegion(0);
  PUT_NBI(GEX_EVENT_GROUP);
  gex_Event_t root = gex_NBI_EndAccessRegion(0);
  if (root != GEX_EVENT_INVALID) gex_Event_Wait(gex_Event_QueryLeaf(root, GEX_EC_LC));
  gex_Event_Wait(root);
})

static gex_HSL_t lock = GEX_HSL_INITIALIZER;

LOOP(lock_unlock, {
  gex_HSL_Lock(&lock);
  gex_HSL_Unlock(&lock);
})
LOOP(trylock_unlock, {
  CHECK(gex_HSL_Trylock(&lock) == GASNET_OK);
  gex_HSL_Unlock(&lock);
})

const Row EVENT_ROWS[] = {
    {"poll.empty", .loop = empty_poll},
    {"poll.empty.everyone", empty_poll, .flags = EVERYONE},
    {"event.idle.test_all", idle_test_all, &FINISHED, .sizes = ARRAY_SIZES},
    {"event.idle.test_some", idle_test_some, &FINISHED, .sizes = ARRAY_SIZES},
    {"event.idle.wait_all", idle_wait_all, &FINISHED, .sizes = ARRAY_SIZES},
    {"event.idle.wait_some", idle_wait_some, &FINISHED, .sizes = ARRAY_SIZES},
    {"event.idle.nbi_test", .loop = idle_nbi_test},
    {"event.idle.nbi_wait", .loop = idle_nbi_wait},
    {"event.idle.region", .loop = idle_region},
    {"event.test", test_each, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.wait", wait_each, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.test_all", test_all, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.wait_all", wait_all, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.test_some", test_some, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.wait_some", wait_some, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.nbi_test", nbi_test, &PUTS, .sizes = ONE_WORD},
    {"event.nbi_wait", nbi_wait, &PUTS, .sizes = ONE_WORD},
    {"event.region", region, &GETS, ONE_WORD, .flags = WINDOWED},
    {"event.region.leaf", region_leaf, &PUTS, .sizes = FEW_SIZES},
    {"lock.lock", .loop = lock_unlock},
    {"lock.trylock", .loop = trylock_unlock},
    {0},
};
