/* Active messages, with fixed and negotiated payloads. */
#include <fenv.h>

#include "client.h"

static gex_AM_Index_t short_of[17], payload_of[17], echo, echoed;

static gex_Token_Info_t info_of(gex_Token_t token) {
  gex_Token_Info_t info;
  CHECK(gex_Token_Info(token, &info, GEX_TI_ALL) == GEX_TI_ALL);
  CHECK(info.gex_ep == endpoint && info.gex_srcrank == (info.gex_is_req ? previous : next));
  return info;
}

#define ARG(i) , INT32_MIN + i
#define ARGS(n) GASLINEI_TIMES_##n(ARG)
#define CHECK_ARG(i) CHECK(gaslinei_a##i == INT32_MIN + i);

/* Each handler serves the request and its reply. The calls with no number count their arguments. */
#define ARITY(n)                                                                                  \
  static void on_short##n(gex_Token_t token GASLINEI_PARAMETERS(n)) {                             \
    GASLINEI_TIMES_##n(CHECK_ARG);                                                                \
    CHECK(info_of(token).gex_entry->gex_nargs == n);                                              \
    if (info_of(token).gex_is_req) OK(gex_AM_ReplyShort(token, short_of[n], 0 ARGS(n)));          \
    arrive();                                                                                     \
  }                                                                                               \
  static void on_payload##n(gex_Token_t token, void *data, size_t size GASLINEI_PARAMETERS(n)) {  \
    gex_Token_Info_t info = info_of(token);                                                       \
    GASLINEI_TIMES_##n(CHECK_ARG);                                                                \
    CHECK(size == 41 && holds(data, size, n) && (uintptr_t)data % 16 == 0);                       \
    if (info.gex_is_long) CHECK(data == here + 128 * n + 64 * !info.gex_is_req);                  \
    if (info.gex_is_req && info.gex_is_long)                                                      \
      OK(gex_AM_ReplyLong##n(token, payload_of[n], data, size, back + 128 * n + 64,               \
                             GEX_EVENT_NOW, 0 ARGS(n)));                                          \
    else if (info.gex_is_req)                                                                     \
      OK(gex_AM_ReplyMedium##n(token, payload_of[n], data, size, GEX_EVENT_NOW, 0 ARGS(n)));      \
    arrive();                                                                                     \
  }                                                                                               \
  static void send##n(void) {                                                                     \
    char data[41];                                                                                \
    fill(data, sizeof data, n);                                                                   \
    HANDLER(short_of[n], on_short##n, SHORT, n);                                                 \
    HANDLER(payload_of[n], on_payload##n, MEDLONG, n);                                           \
    OK(gex_AM_RequestShort##n(world, next, short_of[n], 0 ARGS(n)));                              \
    OK(gex_AM_RequestMedium(world, next, payload_of[n], data, 41, GEX_EVENT_NOW, 0 ARGS(n)));     \
    OK(gex_AM_RequestLong(world, next, payload_of[n], data, 41, there + 128 * n, GEX_EVENT_NOW,   \
                          0 ARGS(n)));                                                            \
    await(6);                                                                                     \
  }
static char *back;
GASLINEI_EACH_ARITY(ARITY)

CASE(am_arguments) {
  back = segment_of(world, previous);
#define SEND(n) send##n();
  GASLINEI_EACH_ARITY(SEND)
  CHECK(short_of[0] == 255 && payload_of[0] == 254);
}

static void on_echo(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t seed) {
  CHECK(holds(data, n, seed));
  if (info_of(token).gex_is_long)
    gex_AM_ReplyLong1(token, echoed, data, n, back + 4 * MIB, GEX_EVENT_NOW, 0, seed);
  else
    gex_AM_ReplyMedium1(token, echoed, data, n, GEX_EVENT_NOW, 0, seed);
}

static void on_echoed(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t seed) {
  CHECK(!info_of(token).gex_is_req && holds(data, n, seed));
  arrive();
}

CASE(am_payloads) {
  back = segment_of(world, previous);
  HANDLER(echoed, on_echoed, MEDLONG, 1);
  HANDLER(echo, on_echo, MEDLONG, 1);
  const size_t most = gex_AM_MaxRequestMedium(world, next, GEX_EVENT_NOW, 0, 1);
  CHECK(most == 65536 && gex_AM_LUBRequestLong() >= 4 * MIB);
  char *data = malloc(4 * MIB);
  const size_t sizes[] = {0, 1, 1500, most, 4 * MIB};
  for (unsigned i = 0; i < 3 * COUNT(sizes); i++) {
    size_t n = sizes[i / 3];
    gex_Event_t event = GEX_EVENT_INVALID;
    gex_Event_t *lc_opt = i % 3 == 0 ? GEX_EVENT_NOW : i % 3 == 1 ? GEX_EVENT_GROUP : &event;
    fill(data, n, i);
    if (n <= most) {
      OK(gex_AM_RequestMedium1(world, next, echo, data, n, lc_opt, 0, i));
      gex_Event_Wait(event);
      await(1);
    }
    OK(gex_AM_RequestLong1(world, next, echo, data, n, there, lc_opt, 0, i));
    gex_Event_Wait(event);
    gex_NBI_Wait(GEX_EC_AM, 0);
    memset(data, 0, n);
    await(1);
  }
  free(data);
}

static void on_count(gex_Token_t token, void *data, size_t n) {
  CHECK(source_of(token) == 0 && holds(data, n, 0));
  arrive();
}

/* Rank 1 runs no handlers until rank 0 has been refused, and then gets just what was accepted. */
CASE(am_immediate) {
  static char data[2000];
  gex_AM_Index_t count;
  HANDLER(count, on_count, MEDIUM, 0);
  volatile gex_RMA_Value_t *accepted = (gex_RMA_Value_t *)here;
  fill(data, sizeof data, 0);
  if (me == 0) {
    gex_RMA_Value_t sent = 1;
    while (gex_AM_RequestMedium0(world, 1, count, data, 2000, GEX_EVENT_NOW, GEX_FLAG_IMMEDIATE))
      gasnet_AMPoll();
    while (!gex_AM_RequestMedium0(world, 1, count, data, 2000, GEX_EVENT_NOW, GEX_FLAG_IMMEDIATE))
      sent++;
    gex_RMA_PutBlockingVal(world, 1, there, sent, sizeof sent, 0);
  } else if (me == 1) {
    while (!*accepted) gasnett_nsleep(100000);
    await(*accepted);
  }
}

enum { IS_LONG = 1, OWN_BUFFER = 2, CANCELS_FIRST = 4, STYLES = 8 };

static void on_prepared(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t style) {
  CHECK(holds(data, n, style) && info_of(token).gex_is_long == (style & IS_LONG));
  const void *own = style & OWN_BUFFER ? data : NULL;
  gex_Event_t *lc_opt = own ? GEX_EVENT_NOW : NULL;
  if (style & CANCELS_FIRST)
    OK(gex_AM_CancelReplyMedium(gex_AM_PrepareReplyMedium(token, own, n, n, lc_opt, 0, 1), 0));
  gex_AM_SrcDesc_t sd = style & IS_LONG
                            ? gex_AM_PrepareReplyLong(token, own, n, n, NULL, lc_opt, 0, 1)
                            : gex_AM_PrepareReplyMedium(token, own, n, n, lc_opt, 0, 1);
  CHECK(gex_AM_SrcDescSize(sd) == n);
  if (!own) memcpy(gex_AM_SrcDescAddr(sd), data, n);
  if (style & IS_LONG) gex_AM_CommitReplyLong(sd, echoed, n, back + 4 * MIB, style);
  else OK(gex_AM_CommitReplyMedium_v2(sd, echoed, n, 0, style));
}

CASE(am_negotiated) {
  static char buffer[65536];
  back = segment_of(world, previous);
  HANDLER(echoed, on_echoed, MEDLONG, 1);
  HANDLER(echo, on_prepared, MEDLONG, 1);
  const size_t sizes[] = {2, 900, sizeof buffer};
  for (unsigned i = 0; i < STYLES * COUNT(sizes); i++) {
    size_t least = sizes[i / STYLES], most = least + i % 3 * 100000;
    int style = i % STYLES;
    gex_Event_t event = GEX_EVENT_INVALID;
    const void *own = style & OWN_BUFFER ? buffer : NULL;
    gex_Event_t *lc_opt = own ? &event : NULL;
    if (style & CANCELS_FIRST)
      OK(gex_AM_CancelRequestMedium(
          gex_AM_PrepareRequestMedium(world, next, own, least, most, lc_opt, 0, 1), 0));
    gex_AM_SrcDesc_t sd =
        style & IS_LONG
            ? gex_AM_PrepareRequestLong(world, next, own, least, most, there, lc_opt, 0, 1)
            : gex_AM_PrepareRequestMedium(world, next, own, least, most, lc_opt, 0, 1);
    void *data = gex_AM_SrcDescAddr(sd);
    CHECK(least <= gex_AM_SrcDescSize(sd) && gex_AM_SrcDescSize(sd) <= most);
    CHECK(own ? data == own : (uintptr_t)data % 16 == 0);
    fill(data, least, style);
    if (style & IS_LONG) OK(gex_AM_CommitRequestLong1_v2(sd, echo, least - 1, there, 0, style));
    else gex_AM_CommitRequestMedium1(sd, echo, least - 1, style);
    gex_Event_Wait(event);
    await(1);
  }
}

static gex_HSL_t lock = GEX_HSL_INITIALIZER;
static long guarded;
enum { THREADS = 3, EACH = 500 };

static void on_increment(gex_Token_t token) {
  (void)token;
  gex_HSL_Lock(&lock);
  guarded++;
  gex_HSL_Unlock(&lock);
  arrive();
}

static void on_increment_with_payload(gex_Token_t token, void *data, size_t n) {
  GASNETT_UNUSED_ARGS2(data, n);
  on_increment(token);
}

static void *send_increments(void *unused) {
  for (int i = 0; i < EACH; i++) {
    gex_AM_RequestShort0(world, i % ranks, echo, 0);
    on_increment(NULL);
  }
  return unused;
}

CASE(am_from_threads) {
  pthread_t threads[THREADS];
  HANDLER(echo, on_increment, SHORT, 0);
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, send_increments, NULL));
  await(THREADS * (EACH + (EACH - me + ranks - 1) / ranks * ranks));
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
  OK(gex_HSL_Trylock(&lock));
  CHECK(gex_HSL_Trylock(&lock) == GASNET_ERR_NOT_READY);
  CHECK(guarded == THREADS * (EACH + (EACH - me + ranks - 1) / ranks * ranks));
}

/* Overwrites its payload after it has replied with it. */
static void on_scribble(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t seed) {
  CHECK((uintptr_t)data % 16 == 0 && holds(data, n, seed));
  gex_AM_ReplyMedium1(token, echoed, data, n, GEX_EVENT_NOW, 0, seed);
  memset(data, 0, n);
}

static void on_scribbled(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t seed) {
  (void)token;
  CHECK(holds(data, n, seed));
  arrive();
}

static void *send_to_scribbler(void *unused) {
  static char source[65536];
  for (size_t n = 1; n <= sizeof source; n *= 4) {
    fill(source, n, 0);
    gex_AM_RequestMedium1(world, me, echo, source, n, GEX_EVENT_NOW, 0, 0);
    CHECK(holds(source, n, 0));
    await(1);
  }
  return unused;
}

/* The second thread takes over the buffers of the first. */
CASE(am_loopback_copies) {
  HANDLER(echoed, on_scribbled, MEDIUM, 1);
  HANDLER(echo, on_scribble, MEDIUM, 1);
  for (int i = 0; i < 2; i++) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, send_to_scribbler, NULL));
    CHECK(!pthread_join(thread, NULL));
  }
}

/* As in GASNet, a request to oneself has run when the call returns. */
CASE(am_loopback) {
  gex_AM_Index_t with_payload;
  HANDLER(echo, on_increment, SHORT, 0);
  HANDLER(with_payload, on_increment_with_payload, MEDLONG, 0);
  gex_AM_RequestShort0(world, me, echo, 0);
  CHECK(guarded == 1);
  gex_AM_RequestLong0(world, me, with_payload, &me, sizeof me, here, GEX_EVENT_NOW, 0);
  CHECK(guarded == 2);
  gex_AM_CommitRequestMedium0(gex_AM_PrepareRequestMedium(world, me, NULL, 8, 8, NULL, 0, 0),
                              with_payload, 0);
  CHECK(guarded == 3);
}

static void *communicate(void *unused) {
  gex_AM_RequestMedium0(world, next, echo, here + MIB, 65536, GEX_EVENT_NOW, 0);
  gex_AM_RequestLong0(world, next, echo, here + MIB, MIB, there, GEX_EVENT_NOW, 0);
  gex_RMA_GetBlocking(world, here + 2 * MIB, next, there + MIB, MIB, 0);
  await(2);
  barrier();
  return unused;
}

/* Chapel calls in on the small stacks of its tasks. An overflow here hits the guard page. */
CASE(small_stack) {
  pthread_attr_t small;
  pthread_t thread;
  HANDLER(echo, on_increment_with_payload, MEDLONG, 0);
  fill(here + MIB, MIB, me);
  barrier();
  CHECK(!pthread_attr_init(&small));
  CHECK(!pthread_attr_setstacksize(&small, MAX(48 << 10, PTHREAD_STACK_MIN)));
  CHECK(!pthread_create(&thread, &small, communicate, NULL) && !pthread_join(thread, NULL));
  CHECK(holds(here, MIB, previous) && holds(here + 2 * MIB, MIB, next));
}

/* Some clients trap on these flags, even on the one for an inexact result. */
BARE_CASE(floating_point_flags) {
  gasnett_setenv("GASNET_MAX_SEGSIZE", "0.3/H");
  feclearexcept(FE_ALL_EXCEPT);
  start(0);
  attach();
  HANDLER(echo, on_increment, SHORT, 0);
  for (int i = 0; i < 200; i++) {
    gex_AM_RequestShort0(world, next, echo, 0);
    gex_RMA_PutBlocking(world, next, there, here + MIB, 1000 * i, 0);
  }
  await(200);
  barrier();
  CHECK(fetestexcept(FE_ALL_EXCEPT) == 0);
}

/* Not a correct client: a handler and another thread change one word, with nothing between them. */
static volatile int raced;
static int has_written;
static void on_race(gex_Token_t token) { (void)token, raced = 1; }
static void *race(void *unused) {
  raced = 2;
  __atomic_store_n(&has_written, 1, __ATOMIC_RELAXED);
  return unused;
}

CASE(data_race) {
  gex_AM_Index_t index;
  pthread_t thread;
  HANDLER(index, on_race, SHORT, 0);
  OK(pthread_create(&thread, NULL, race, NULL));
  while (!__atomic_load_n(&has_written, __ATOMIC_RELAXED)) sched_yield();
  gex_AM_RequestShort0(world, me, index, 0);
  OK(pthread_join(thread, NULL));
}
