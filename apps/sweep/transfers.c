/* Contiguous puts and gets, of buffers and of values. */
#include "sweep.h"

#define PUT(form, ...) gex_RMA_Put##form(p.team, p.peer, p.remote, p.local, p.size, __VA_ARGS__)
#define GET(form, flags) gex_RMA_Get##form(p.team, p.local, p.peer, p.remote, p.size, flags)
#define WAIT_FOR_PUTS gex_NBI_Wait(GEX_EC_PUT, 0)
#define WAIT_FOR_GETS gex_NBI_Wait(GEX_EC_GET, 0)

LOOP(put_blocking, PUT(Blocking, 0))
LOOP(put_nb_now, gex_Event_Wait(PUT(NB, GEX_EVENT_NOW, 0)))
LOOP(put_nb_defer, gex_Event_Wait(PUT(NB, GEX_EVENT_DEFER, 0)))
LOOP(put_nb_event, {
  gex_Event_t reusable;
  gex_Event_t complete = PUT(NB, &reusable, 0);
  gex_Event_Wait(reusable);
  gex_Event_Wait(complete);
})
LOOP_THEN(put_nbi_now, WAIT_FOR_PUTS, PUT(NBI, GEX_EVENT_NOW, 0))
LOOP_THEN(put_nbi_defer, WAIT_FOR_PUTS, PUT(NBI, GEX_EVENT_DEFER, 0))
LOOP_THEN(put_nbi_group, WAIT_FOR_PUTS, {
  PUT(NBI, GEX_EVENT_GROUP, 0);
  gex_NBI_Wait(GEX_EC_LC, 0);
})
LOOP_THEN(put_immediate, WAIT_FOR_PUTS, IMMEDIATELY(PUT(NBI, GEX_EVENT_DEFER, flags)))
LOOP(put_constant, gex_RMA_PutBlocking(p.team, p.peer, p.remote, p.local, 8, 0))
LOOP(put_window, {
  gex_Event_t events[WINDOW];
  EACH_SLOT {
    size_t at = slot * p.size;
    events[slot] =
        gex_RMA_PutNB(p.team, p.peer, p.remote + at, p.local + at, p.size, GEX_EVENT_DEFER, 0);
  }
  gex_Event_WaitAll(events, WINDOW, 0);
})

LOOP(get_blocking, GET(Blocking, 0))
LOOP(get_nb, gex_Event_Wait(GET(NB, 0)))
LOOP_THEN(get_nbi, WAIT_FOR_GETS, GET(NBI, 0))
LOOP_THEN(get_immediate, WAIT_FOR_GETS, IMMEDIATELY(GET(NBI, flags)))
LOOP(get_constant, gex_RMA_GetBlocking(p.team, p.local, p.peer, p.remote, 8, 0))
LOOP(get_window, {
  EACH_SLOT {
    size_t at = slot * p.size;
    gex_RMA_GetNBI(p.team, p.local + at, p.peer, p.remote + at, p.size, 0);
  }
  WAIT_FOR_GETS;
})

/* The value whose low `width` bytes, as they lie in memory, are the start of the pattern. */
static gex_RMA_Value_t pattern_value(size_t width) {
  gex_RMA_Value_t value = 0;
  size_t low_bytes = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? sizeof value - width : 0;
  fill((char *)&value + low_bytes, 0, width);
  return value;
}

#define REPEAT(...)                  \
  for (long i = 0; i < turns; i++) { \
    __VA_ARGS__;                     \
    KEEP();                          \
  }
#define WIDTH_CASE(constant, ...) \
  case constant: {                \
    enum { width = constant };    \
    REPEAT(__VA_ARGS__)           \
    break;                        \
  }

/* Defines two loops whose statements see `value` and `width`. The compiler knows the width in
 * NAME_constant, and does not in NAME. */
#define VALUE_LOOPS(name, finish, ...)               \
  static void name(Point p, long turns) {            \
    size_t width = p.size;                           \
    gex_RMA_Value_t value = pattern_value(width);    \
    REPEAT(__VA_ARGS__)                              \
    finish;                                          \
  }                                                  \
  static void name##_constant(Point p, long turns) { \
    gex_RMA_Value_t value = pattern_value(p.size);   \
    switch (p.size) {                                \
      WIDTH_CASE(1, __VA_ARGS__)                     \
      WIDTH_CASE(2, __VA_ARGS__)                     \
      WIDTH_CASE(3, __VA_ARGS__)                     \
      WIDTH_CASE(4, __VA_ARGS__)                     \
      WIDTH_CASE(5, __VA_ARGS__)                     \
      WIDTH_CASE(6, __VA_ARGS__)                     \
      WIDTH_CASE(7, __VA_ARGS__)                     \
      WIDTH_CASE(8, __VA_ARGS__)                     \
    }                                                \
    finish;                                          \
  }

#define PUT_VALUE(form) gex_RMA_Put##form##Val(p.team, p.peer, p.remote, value, width, 0)
VALUE_LOOPS(value_put, (void)0, PUT_VALUE(Blocking))
VALUE_LOOPS(value_put_nb, (void)0, gex_Event_Wait(PUT_VALUE(NB)))
VALUE_LOOPS(value_put_nbi, WAIT_FOR_PUTS, PUT_VALUE(NBI))

/* Every value is checked as it comes. The local buffer is filled only for the check of GETS. */
VALUE_LOOPS(value_get, fill(p.local, 0, p.size),
            CHECK(gex_RMA_GetBlockingVal(p.team, p.peer, p.remote, width, 0) == value))
VALUE_LOOPS(value_get_nb, fill(p.local, 0, p.size),
            CHECK(gasnet_wait_syncnb_valget(gasnet_get_nb_val(p.peer, p.remote, width)) == value))

static const size_t WIDTHS[] = {1, 2, 3, 4, 5, 6, 7, 8, 0};
static const size_t SOME_WIDTHS[] = {1, 4, 7, 8, 0};
static const size_t WINDOW_SIZES[] = {8, 100, 700, 4096, 20000, 65536, 0};

const Row TRANSFER_ROWS[] = {
    {"put.blocking", put_blocking, &PUTS, .sizes = ALL_SIZES},
    {"put.blocking.heap", put_blocking, &PUTS, ALL_SIZES, .flags = HEAP},
    {"put.blocking.odd", put_blocking, &PUTS, SOME_SIZES, .flags = ODD},
    {"put.blocking.heap.odd", put_blocking, &PUTS, SOME_SIZES, .flags = HEAP | ODD},
    {"put.blocking.constant", put_constant, &PUTS, .sizes = ONE_WORD},
    {"put.blocking.self", put_blocking, &PUTS, FEW_SIZES, .flags = SELF},
    {"put.blocking.subteam", put_blocking, &PUTS, ONE_WORD, .flags = SUBTEAM},
    {"put.blocking.pair", put_blocking, &PUTS, ONE_WORD, .flags = PAIR},
    {"put.nb.now", put_nb_now, &PUTS, .sizes = FEW_SIZES},
    {"put.nb.defer", put_nb_defer, &PUTS, .sizes = SOME_SIZES},
    {"put.nb.event", put_nb_event, &PUTS, FEW_SIZES, .flags = HEAP},
    {"put.nbi.now", put_nbi_now, &PUTS, SOME_SIZES, .flags = HEAP},
    {"put.nbi.defer", put_nbi_defer, &PUTS, .sizes = SOME_SIZES},
    {"put.nbi.group", put_nbi_group, &PUTS, .sizes = FEW_SIZES},
    {"put.nbi.immediate", put_immediate, &PUTS, .sizes = FEW_SIZES},
    {"put.window", put_window, &PUTS, WINDOW_SIZES, .flags = WINDOWED},

    {"get.blocking", get_blocking, &GETS, .sizes = ALL_SIZES},
    {"get.blocking.heap", get_blocking, &GETS, ALL_SIZES, .flags = HEAP},
    {"get.blocking.odd", get_blocking, &GETS, SOME_SIZES, .flags = ODD},
    {"get.blocking.heap.odd", get_blocking, &GETS, SOME_SIZES, .flags = HEAP | ODD},
    {"get.blocking.constant", get_constant, &GETS, .sizes = ONE_WORD},
    {"get.blocking.self", get_blocking, &GETS, FEW_SIZES, .flags = SELF},
    {"get.blocking.pair", get_blocking, &GETS, ONE_WORD, .flags = PAIR},
    {"get.nb", get_nb, &GETS, .sizes = SOME_SIZES},
    {"get.nbi", get_nbi, &GETS, .sizes = SOME_SIZES},
    {"get.nbi.immediate", get_immediate, &GETS, .sizes = FEW_SIZES},
    {"get.window", get_window, &GETS, WINDOW_SIZES, .flags = WINDOWED},

    {"value.put", value_put, &PUTS, .sizes = WIDTHS},
    {"value.put.constant", value_put_constant, &PUTS, .sizes = WIDTHS},
    {"value.put.odd", value_put, &PUTS, SOME_WIDTHS, .flags = ODD},
    {"value.put.nb", value_put_nb, &PUTS, .sizes = SOME_WIDTHS},
    {"value.put.nb.constant", value_put_nb_constant, &PUTS, .sizes = SOME_WIDTHS},
    {"value.put.nbi", value_put_nbi, &PUTS, .sizes = SOME_WIDTHS},
    {"value.put.nbi.constant", value_put_nbi_constant, &PUTS, .sizes = SOME_WIDTHS},
    {"value.get", value_get, &GETS, .sizes = WIDTHS},
    {"value.get.constant", value_get_constant, &GETS, .sizes = WIDTHS},
    {"value.get.odd", value_get, &GETS, SOME_WIDTHS, .flags = ODD},
    {"value.get.nb", value_get_nb, &GETS, .sizes = SOME_WIDTHS},
    {"value.get.nb.constant", value_get_nb_constant, &GETS, .sizes = ONE_WORD},
    {0},
};
