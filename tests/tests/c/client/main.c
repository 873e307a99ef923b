#include "client.h"

gex_Client_t client;
gex_EP_t endpoint;
gex_TM_t world;
gex_Segment_t segment;
gex_Rank_t me, ranks, next, previous;
char *here, *there;

static struct {
  const char *name;
  void (*run)(void);
} cases[128];
static size_t case_count;
static gasnett_atomic_t arrivals;

void add_case(const char *name, void (*run)(void)) {
  CHECK(case_count < COUNT(cases));
  cases[case_count].name = name;
  cases[case_count++].run = run;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "rank %u: %s:%d: check failed: %s\n", me, file, line, what);
  _exit(99);
}

void start(gex_Flags_t flags) {
  OK(gex_Client_Init(&client, &endpoint, &world, "CLIENT", NULL, NULL, flags));
  me = gex_TM_QueryRank(world);
  ranks = gex_TM_QuerySize(world);
  next = (me + 1) % ranks;
  previous = (me + ranks - 1) % ranks;
}

#ifdef GASNET_SEGMENT_EVERYTHING
/* Each rank's stand-in for a segment, by job rank. */
static char *heaps[64];
#endif

void attach(void) {
  OK(gex_Segment_Attach(&segment, world, SEGMENT));
#ifdef GASNET_SEGMENT_EVERYTHING
  here = calloc(SEGMENT, 1);
  gasnet_coll_gather_all(GASNET_TEAM_ALL, heaps, &here, sizeof here, GASNET_COLL_LOCAL);
#else
  here = gex_Segment_QueryAddr(segment);
#endif
  there = segment_of(world, next);
}

void barrier(void) { gex_Event_Wait(gex_Coll_BarrierNB(world, 0)); }

char *segment_of(gex_TM_t tm, gex_Rank_t rank) {
  void *base;
  uintptr_t size;
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(tm, rank, &base, NULL, &size, 0));
  CHECK(size > 0);
#ifdef GASNET_SEGMENT_EVERYTHING
  base = heaps[gex_TM_TranslateRankToJobrank(tm, rank)];
#endif
  return base;
}

void add_handler(gex_AM_Index_t *index, gex_AM_Fn_t handler, gex_Flags_t kind, unsigned nargs) {
  gex_AM_Entry_t entry = {0, handler, kind | GEX_FLAG_AM_REQREP, nargs, NULL, NULL};
  OK(gex_EP_RegisterHandlers(endpoint, &entry, 1));
  *index = entry.gex_index;
  barrier();
}

gex_Rank_t source_of(gex_Token_t token) {
  gex_Token_Info_t info;
  CHECK(gex_Token_Info(token, &info, GEX_TI_SRCRANK) & GEX_TI_SRCRANK);
  return info.gex_srcrank;
}

static uint8_t byte_at(size_t i, unsigned seed) {
  return (uint8_t)(((uint32_t)i + seed * 7919U + 1) * 2654435761U >> 24);
}

void fill(void *buffer, size_t nbytes, unsigned seed) {
  for (size_t i = 0; i < nbytes; i++) ((uint8_t *)buffer)[i] = byte_at(i, seed);
}

int holds(const void *buffer, size_t nbytes, unsigned seed) {
  for (size_t i = 0; i < nbytes; i++)
    if (((const uint8_t *)buffer)[i] != byte_at(i, seed)) return 0;
  return 1;
}

void arrive(void) { gasnett_atomic_increment(&arrivals, GASNETT_ATOMIC_REL); }

void await(unsigned count) {
  GASNET_BLOCKUNTIL(gasnett_atomic_read(&arrivals, 0) >= count);
  gasnett_atomic_subtract(&arrivals, count, 0);
}

int main(int argc, char **argv) {
  for (size_t i = 0; argc == 2 && i < case_count; i++) {
    if (strcmp(argv[1], cases[i].name)) continue;
    cases[i].run();
    if (world) barrier();
    if (me == 0) printf("%s passed\n", argv[1]);
    if (world) barrier();
    return 0;
  }
  fprintf(stderr, "usage: client CASE\n");
  return 2;
}
