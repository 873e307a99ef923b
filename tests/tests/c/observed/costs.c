/* Cases for --profile. The tests find a call's line by the comment on it. */
#include "../client/client.h"

static gex_AM_Index_t on_note;

static void note(gex_Token_t token, void *payload, size_t nbytes) {
  (void)token, (void)payload, (void)nbytes;
  arrive();
}

__attribute__((noinline)) void read_words(int count) {
  uint64_t word;
  for (int i = 0; i < count; i++) gex_RMA_GetBlocking(world, &word, next, there, 8, 0); /* get */
}

static void *put_words(void *unused) {
  for (int i = 0; i < 500; i++) gex_RMA_PutBlockingVal(world, next, there + 64, 1, 4, 0); /* value */
  return unused;
}

CASE(counted) {
  static char data[3000];
  gex_AM_Entry_t entry = {0, (gex_AM_Fn_t)note, GEX_FLAG_AM_MEDIUM | GEX_FLAG_AM_REQUEST, 0, NULL,
                          "<b>note</b>"};
  OK(gex_EP_RegisterHandlers(endpoint, &entry, 1));
  on_note = entry.gex_index;
  barrier();
  read_words(2000);
  /* A compiler may make one call of these two. */
  if (me == 0) gex_RMA_PutNBI(world, next, there + 128, data, 3000, GEX_EVENT_NOW, 0); /* first */
  else gex_RMA_PutNBI(world, next, there + 128, data, 3000, GEX_EVENT_NOW, 0); /* other */
  gex_NBI_Wait(GEX_EC_PUT, 0);
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) CHECK(!pthread_create(&threads[i], NULL, put_words, NULL));
  for (int i = 0; i < 2; i++) CHECK(!pthread_join(threads[i], NULL));
  for (int i = 0; i < 7; i++)
    gex_AM_RequestMedium0(world, next, on_note, data, 100, GEX_EVENT_NOW, 0); /* medium */
  await(7);
  if (me == 1) usleep(600000);
  gex_Event_Wait(gex_Coll_BarrierNB(world, 0)); /* late */
}

CASE(given_lines) {
  GASNET_TRACE_SETSOURCELINE("kernel.chpl", 42);
  read_words(3);
  GASNET_TRACE_FREEZESOURCELINE();
  GASNET_TRACE_SETSOURCELINE("library.chpl", 1);
  read_words(2);
  GASNET_TRACE_UNFREEZESOURCELINE();
  for (unsigned line = 1; line <= 30000; line++) {
    GASNET_TRACE_SETSOURCELINE("generated.chpl", line);
    read_words(1);
  }
}

CASE(crashes) {
  read_words(100);
  barrier();
  /* A rank that is killed leaves the figures that it has reported. */
  usleep(500000);
  if (me == 1) raise(SIGKILL);
}

CASE(gives_up) {
  read_words(100);
  barrier();
  if (me == 1) gasnet_exit(7);
}

CASE(hangs) {
  read_words(100);
  if (me == 0) gex_Event_Wait(gex_Coll_BarrierNB(world, 0)); /* stuck */
  GASNET_BLOCKUNTIL(0); /* never */
}
