/* Memory stays within its bounds, however large the operations or however many. */
#include <malloc.h>
#include <sys/mman.h>

#include "client.h"

size_t heap_in_use(void) {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

/* How far the heap has grown at most since `watch_heap`, as seen by `note_heap`. */
static size_t heap_before, heap_growth;
static void watch_heap(void) { heap_before = heap_in_use(), heap_growth = 0; }

static int note_heap(void) {
  const size_t now = heap_in_use();
  if (now > heap_before + heap_growth) heap_growth = now - heap_before;
  return 1;
}

static void wait_watching(gex_Event_t event) { GASNET_BLOCKUNTIL(note_heap() && !gex_Event_Test(event)); }

/* One MiB that is mapped many times, so that the test itself needs little memory. */
static char *large_buffer(size_t mibs) {
  const int file = memfd_create("buffer", 0);
  char *start = mmap(NULL, mibs * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  OK(ftruncate(file, MIB));
  for (size_t i = 0; i < mibs; i++)
    CHECK(mmap(start + i * MIB, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
  return start;
}

CASE(large_immediate_transfers) {
  enum { MIBS = 64, PIECES = 20000 };
  char *buffer = large_buffer(MIBS);
  void **pieces = malloc(PIECES * sizeof *pieces);
  gex_Event_t event;
  fill(here, MIB, me);
  for (size_t i = 0; i < PIECES; i++) pieces[i] = there + 4096 * (i % 256);
  barrier();
  watch_heap();
  for (size_t element = 256; element <= 512; element *= 2) {
    const size_t counts[] = {MIB / element / 2, 2 * MIBS};
    const ptrdiff_t dense[] = {element, MIB / 2}, again[] = {2 * element, 0};
    GASNET_BLOCKUNTIL((event = gex_VIS_StridedGetNB(world, buffer, dense, next, there, again, element, counts, 2,
                                                    GEX_FLAG_IMMEDIATE)) != GEX_EVENT_NO_OP);
    wait_watching(event);
    CHECK(holds(buffer + (MIBS - 1) * MIB, element, next));
    GASNET_BLOCKUNTIL((event = gex_VIS_StridedPutNB(world, next, there + MIB, again, buffer, dense, element, counts, 2,
                                                    GEX_FLAG_IMMEDIATE)) != GEX_EVENT_NO_OP);
    wait_watching(event);
  }
  void *whole = buffer;
  GASNET_BLOCKUNTIL((event = gex_VIS_IndexedGetNB(world, 1, &whole, PIECES * 2048, next, PIECES, pieces, 2048,
                                                  GEX_FLAG_IMMEDIATE)) != GEX_EVENT_NO_OP);
  free(pieces);
  wait_watching(event);
  wait_watching(gex_Coll_BarrierNB(world, 0));
  CHECK(holds(here + MIB, 256, me) && heap_growth < 16 * MIB);
}

CASE(large_collectives) {
  enum { MIBS = 96, BLOCK = 8 * MIB };
  char *buffer = large_buffer(MAX(MIBS, ranks * BLOCK / MIB));
  watch_heap();
  wait_watching(gex_Coll_ReduceToAllNB(world, buffer, buffer, GEX_DT_U64, 8, MIBS * MIB / 8, GEX_OP_ADD, NULL, NULL, 0));
  wait_watching(gasnet_coll_gather_nb(GASNET_TEAM_ALL, 1, buffer, here, BLOCK, GASNET_COLL_LOCAL));
  wait_watching(gasnet_coll_scatter_nb(GASNET_TEAM_ALL, here, 1, buffer, BLOCK, GASNET_COLL_LOCAL));
  CHECK(heap_growth < 16 * MIB);
}

CASE(queued_collectives) {
  enum { QUEUED = 200 };
  gex_Event_t events[QUEUED];
  char *results = large_buffer(QUEUED);
  watch_heap();
  if (me == ranks - 1) gasnett_nsleep(300000000);
  for (size_t i = 0; i < QUEUED; i++)
    events[i] = gex_Coll_ReduceToOneNB(world, 0, results + i * MIB, here, GEX_DT_U64, 8, MIB / 8, GEX_OP_ADD, NULL, NULL, 0);
  for (size_t i = 0; i < QUEUED; i++) wait_watching(events[i]);
  CHECK(heap_growth < 48 * MIB);
}

static gex_AM_Index_t sink;
static pthread_key_t last_words;
static void on_sink(gex_Token_t token, void *data, size_t n) { (void)token, (void)data, (void)n; }

static void send_grouped(void *unused) {
  (void)unused;
  gex_AM_RequestLong0(world, next, sink, here + MIB, 100000, there, GEX_EVENT_GROUP, 0);
  gex_RMA_PutNBI(world, next, there, here + MIB, 20000, GEX_EVENT_GROUP, 0);
  gex_NBI_Wait(GEX_EC_PUT, 0);
}

/* Some threads communicate only from a destructor. */
static void *leave_events(void *is_late) {
  if (is_late) OK(pthread_setspecific(last_words, is_late));
  else send_grouped(NULL);
  return NULL;
}

CASE(threads_that_end) {
  enum { THREADS = 1500 };
  pthread_t thread;
  size_t before = 0;
  HANDLER(sink, on_sink, LONG, 0);
  OK(pthread_key_create(&last_words, send_grouped));
  for (int i = 0; i < 2 * THREADS && me == 0; i++) {
    if (i == THREADS) before = heap_in_use();
    OK(pthread_create(&thread, NULL, leave_events, i % 2 ? &last_words : NULL));
    OK(pthread_join(thread, NULL));
  }
  CHECK(me != 0 || heap_in_use() < before + THREADS * 32);
}
