/* Traffic as applications make it: every rank talking at once, reads that miss the caches, and
 * messages between spells of computing. */
#include "sweep.h"

static uint64_t draw(void) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return state >> 33;
}

static void compute(double ns) {
  double end = now_ns() + ns;
  while (now_ns() < end) KEEP();
}

static void call_everyone(Point p, long turns) {
  long goal = replies + turns;
  for (long i = 0; i < turns; i++)
    gex_AM_RequestShort0(p.team, (me + 1 + draw() % (ranks - 1)) % ranks, H_PING, 0);
  GASNET_BLOCKUNTIL(replies == goal);
}

/* Each rank puts to the next, and all meet before they go on. */
static void prepare_halo(Point p) {
  fill(p.local, me, p.size);
  clear(p.inbox, p.size);
}

static void check_halo(Point p) { CHECK(matches(p.inbox, (me + ranks - 1) % ranks, p.size)); }

static const Data HALO = {prepare_halo, check_halo};

LOOP(halo, {
  gex_Rank_t next = (me + 1) % ranks;
  gex_RMA_PutBlocking(p.team, next, segments[next] + AREA + MARGIN, p.local, p.size, 0);
  barrier();
})

/* Each word of the table holds its own index, and each read depends on the one before. */
enum { TABLE_WORDS = LARGEST / 8 };

static void prepare_table(Point p) {
  for (size_t i = 0; p.is_peer && i < TABLE_WORDS; i++) ((uint64_t *)p.inbox)[i] = i;
}

static const Data TABLE = {prepare_table, NULL};

static void table_walk(Point p, long turns) {
  uint64_t word = 0;
  for (long i = 0; i < turns; i++) {
    uint64_t index = (word + draw()) % TABLE_WORDS;
    gex_RMA_GetBlocking(p.team, &word, p.peer, p.remote + 8 * index, 8, 0);
    CHECK(word == index);
  }
}

/* The trials give a delay as rank 0 sees it. They compare the clocks of two ranks, so they mean
 * something only on one host. A spell's length varies, so that it beats with no timer. */
static void compute_a_spell(Point p) { compute(p.row->spell_ns * (1 + draw() % 100 / 200.0)); }

/* From the last rank's late arrival at a barrier until rank 0 leaves it. */
static double late_barrier(Point p) {
  if (p.is_peer) compute_a_spell(p);
  double arrived = now_ns();
  barrier();
  double left = now_ns();
  return left - from_rank(p.peer, arrived);
}

/* From a late put until rank 0, which waits for it, sees the word. */
static double late_put(Point p) {
  volatile uint64_t *flag = (uint64_t *)p.inbox;
  uint64_t raised = 1;
  *flag = 0;
  barrier();
  if (p.is_peer) compute_a_spell(p);
  double sent = now_ns();
  if (p.is_peer) gex_RMA_PutBlocking(p.team, 0, segments[0] + AREA + MARGIN, &raised, 8, 0);
  if (me == 0) GASNET_BLOCKUNTIL(*flag == raised);
  double seen = now_ns();
  return seen - from_rank(p.peer, sent);
}

/* A rank sends a few requests and then computes. How late is the last one handled? */
static double send_then_compute(Point p) {
  enum { REQUESTS = 4 };
  stamps = 0;
  barrier();
  if (p.is_peer) compute(1e5);
  double sent = now_ns();
  if (p.is_peer) {
    for (int i = 0; i < REQUESTS; i++) gex_AM_RequestShort0(p.team, 0, H_STAMP, 0);
    compute_a_spell(p);
  }
  if (me == 0) GASNET_BLOCKUNTIL(stamps == REQUESTS);
  return stamped_at - from_rank(p.peer, sent);
}

/* A rank polls and then computes. How long does a call to it take just afterwards? Only a library
 * whose own thread runs handlers can answer before the spell ends. */
static double call_after_polling(Point p) {
  double end = from_rank(p.peer, now_ns() + 1e6);
  while (now_ns() < end) gasnet_AMPoll();
  if (p.is_peer) compute(p.row->spell_ns);
  if (me != 0) return 0;
  compute(2e5);
  long before = replies;
  double start = now_ns();
  gex_AM_RequestShort0(p.team, p.peer, H_PING, 0);
  GASNET_BLOCKUNTIL(replies != before);
  return now_ns() - start;
}

const Row PATTERN_ROWS[] = {
    {"pattern.call_everyone", call_everyone, .flags = EVERYONE},
    {"pattern.halo", halo, &HALO, FEW_SIZES, .flags = EVERYONE},
    {"pattern.table_walk", table_walk, .data = &TABLE},
    {"pattern.late_barrier.100us", .flags = EVERYONE, .trial = late_barrier, .spell_ns = 1e5},
    {"pattern.late_barrier.5ms", .flags = EVERYONE, .trial = late_barrier, .spell_ns = 5e6},
    {"pattern.late_put.100us", .flags = EVERYONE, .trial = late_put, .spell_ns = 1e5},
    {"pattern.late_put.5ms", .flags = EVERYONE, .trial = late_put, .spell_ns = 5e6},
    {"pattern.send_then_compute", .flags = EVERYONE, .trial = send_then_compute, .spell_ns = 3e6},
    {"pattern.call_after_polling", .flags = EVERYONE, .trial = call_after_polling, .spell_ns = 5e6},
    {0},
};
