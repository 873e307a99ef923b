/* A seeded model: segments, endpoints, teams, atomic domains and threads come and go under traffic.
 *
 * Every rank draws the same numbers for what they do together, so each can work out what it must
 * find. One thread keeps requests and puts flowing throughout. The job ends in a random round, with
 * some ranks still printing. MODEL_SEED and MODEL_ROUNDS set it up. */
#include <dirent.h>
#include <malloc.h>

#include "client.h"

enum { SLOTS = 6, MAX_THREADS = 4, PART = 96 << 10, BACKGROUND = 8 * MIB };

/* What may be there or not. */
static struct slot {
  gex_EP_t endpoint;
  gex_Segment_t segment;
  void *own_memory;
  gex_TM_t team;
  gex_AD_t domain;
  /* The team is the ranks with this rank's remainder. */
  unsigned modulus;
} slots[SLOTS];

static gex_AM_Index_t check_index, count_index;
static gasnett_atomic_t checked, background_count, must_stop;
static uint64_t shared_state;

static unsigned draw(uint64_t *state, unsigned below) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (unsigned)(*state >> 33) % below;
}

static unsigned together(unsigned below) { return draw(&shared_state, below); }

static void on_check(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t seed) {
  (void)token;
  CHECK(holds(data, n, (unsigned)seed));
  gasnett_atomic_increment(&checked, 0);
}

static void on_count(gex_Token_t token, gex_AM_Arg_t wants_reply) {
  if (wants_reply) gex_AM_ReplyShort1(token, count_index, 0, 0);
  else gasnett_atomic_increment(&background_count, 0);
}

static void *keep_traffic_flowing(void *unused) {
  for (unsigned sent = 1; !gasnett_atomic_read(&must_stop, 0); sent++) {
    gex_AM_RequestShort1(world, sent % ranks, count_index, 0, 1);
    gex_RMA_PutBlockingVal(world, next, there + BACKGROUND, sent, 4, 0);
    CHECK(gex_RMA_GetBlockingVal(world, next, there + BACKGROUND, 4, 0) == sent);
    GASNET_BLOCKUNTIL(gasnett_atomic_read(&background_count, 0) == sent);
    gasnett_nsleep(200000);
  }
  return unused;
}

static void change_segment(struct slot *slot) {
  const size_t size = MAX_THREADS * PART + together(MIB);
  if (slot->segment) gex_Segment_Destroy(slot->segment, 0);
  free(slot->own_memory);
  slot->segment = NULL;
  slot->own_memory = NULL;
  if (together(4) == 0) return;
  if (!slot->endpoint)
    OK(gex_EP_Create(&slot->endpoint, client, GEX_EP_CAPABILITY_RMA | GEX_EP_CAPABILITY_AM | GEX_EP_CAPABILITY_VIS, 0));
  if (together(2)) slot->own_memory = malloc(size);
  OK(gex_Segment_Create(&slot->segment, client, slot->own_memory, size, GEX_MK_HOST, 0));
  OK(gex_EP_BindSegment(slot->endpoint, slot->segment, 0));
  OK(gex_EP_PublishBoundSegment(world, &slot->endpoint, 1, 0));
}

static void change_team(struct slot *slot) {
  const int direction = together(2) ? 1 : -1;
  if (slot->team) {
    gex_AD_Destroy(slot->domain);
    gex_TM_Destroy(slot->team, NULL, 0);
  }
  slot->team = NULL;
  slot->modulus = together(4);
  if (!slot->modulus) return;
  gex_TM_Split(&slot->team, world, (int)(me % slot->modulus), direction * (int)me, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  gex_AD_Create(&slot->domain, slot->team, GEX_DT_U64, GEX_OP_ADD | GEX_OP_SWAP, 0);
}

/* One thread's part of a round: to fill its part of a segment of the rank `distance` further on. */
struct errand {
  pthread_t thread;
  gex_TM_t pair;
  unsigned part, distance, kind, seed;
  size_t size;
};

enum { PUT, IMPLICIT_PUT, STRIDED_PUT, LONG, MEDIUM_AND_PUT, KINDS };

static void *run_errand(void *argument) {
  const struct errand *errand = argument;
  const gex_Rank_t to = (me + errand->distance) % ranks;
  const size_t size = errand->size, pair_of_halves[] = {2};
  const ptrdiff_t backwards[] = {-(ptrdiff_t)size / 2};
  char *far = segment_of(errand->pair, to) + errand->part * PART;
  char *source = here + MIB + errand->part * PART, *back = here + 2 * MIB + errand->part * PART;
  fill(source, size, errand->seed);
  switch (errand->kind) {
    case LONG:
      /* The thread ends without waiting for its source. */
      gex_AM_RequestLong1(errand->pair, to, check_index, source, size, far, GEX_EVENT_GROUP, 0, errand->seed);
      return NULL;
    case IMPLICIT_PUT:
      gex_RMA_PutNBI(errand->pair, to, far, source, size, GEX_EVENT_GROUP, 0);
      gex_NBI_Wait(GEX_EC_PUT, 0);
      break;
    case STRIDED_PUT:
      GASNET_BLOCKUNTIL(!gex_VIS_StridedPutBlocking(errand->pair, to, far + size / 2, backwards, source + size / 2,
                                                    backwards, size / 2, pair_of_halves, 1, GEX_FLAG_IMMEDIATE));
      break;
    case MEDIUM_AND_PUT:
      gex_AM_RequestMedium1(errand->pair, to, check_index, source, MIN(size, 65536), GEX_EVENT_NOW, 0, errand->seed);
      /* fall through */
    default: gex_RMA_PutBlocking(errand->pair, to, far, source, size, 0);
  }
  gex_RMA_GetBlocking(errand->pair, back, to, far, size, 0);
  CHECK(holds(back, size, errand->seed));
  return NULL;
}

static void use_segment(const struct slot *slot) {
  struct errand errands[MAX_THREADS];
  const unsigned threads = 1 + together(MAX_THREADS);
  const gex_TM_t pair = slot->segment ? gex_TM_Pair(slot->endpoint, gex_EP_QueryIndex(slot->endpoint)) : world;
  unsigned messages = 0;
  for (unsigned i = 0; i < threads; i++) {
    struct errand *errand = &errands[i];
    errand->pair = pair;
    errand->part = i;
    errand->distance = together(ranks);
    errand->kind = together(KINDS);
    errand->seed = together(1 << 30);
    errand->size = 2 + 2 * together(together(2) ? 100 : PART / 2);
    messages += errand->kind == LONG || errand->kind == MEDIUM_AND_PUT;
    OK(pthread_create(&errand->thread, NULL, run_errand, errand));
  }
  for (unsigned i = 0; i < threads; i++) OK(pthread_join(errands[i].thread, NULL));
  barrier();
  CHECK(gasnett_atomic_swap(&checked, 0, 0) == messages);
  for (unsigned i = 0; i < threads; i++)
    CHECK(holds(segment_of(pair, me) + i * PART, errands[i].size, errands[i].seed));
}

static void use_team(const struct slot *slot) {
  const size_t count = 1 + together(together(2) ? 3 : 5000), word = BACKGROUND + 64;
  const uint64_t amount = together(1000);
  uint64_t *values = (uint64_t *)(void *)(here + 3 * MIB), expected = 0, total;
  if (!slot->team) return;
  const gex_Rank_t members = gex_TM_QuerySize(slot->team);
  for (gex_Rank_t rank = me % slot->modulus; rank < ranks; rank += slot->modulus) expected += rank;
  for (gex_Rank_t member = 0; member < members; member++)
    gex_AD_OpNBI_U64(slot->domain, NULL, member, segment_of(slot->team, member) + word, GEX_OP_ADD, amount, 0, 0);
  gex_NBI_Wait(GEX_EC_RMW, 0);
  for (size_t i = 0; i < count; i++) values[i] = me + i;
  gex_Event_Wait(gex_Coll_ReduceToAllNB(slot->team, values, values, GEX_DT_U64, 8, count, GEX_OP_ADD, NULL, NULL, 0));
  for (size_t i = 0; i < count; i++) CHECK(values[i] == expected + members * i);
  gex_Event_Wait(gex_AD_OpNB_U64(slot->domain, &total, gex_TM_QueryRank(slot->team), here + word, GEX_OP_SWAP, 0, 0, 0));
  CHECK(total == members * amount);
}

static size_t entries_in(const char *path) {
  size_t count = 0;
  DIR *directory = opendir(path);
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

/* The least that was in use over some rounds, since buffers in flight come and go. */
struct usage {
  size_t heap, descriptors, mappings;
};

static void note_usage(struct usage *least) {
  size_t own = 0;
  for (int i = 0; i < SLOTS; i++) own += slots[i].own_memory ? malloc_usable_size(slots[i].own_memory) : 0;
  least->heap = MIN(least->heap, heap_in_use() - MIN(own, heap_in_use()));
  least->descriptors = MIN(least->descriptors, entries_in("/proc/self/fd"));
  least->mappings = MIN(least->mappings, entries_in("/proc/self/map_files"));
}

CASE(model) {
  struct usage early = {SIZE_MAX, SIZE_MAX, SIZE_MAX}, late = early;
  pthread_t background;
  shared_state = (uint64_t)gasnett_getenv_int_withdefault("MODEL_SEED", 0, 0);
  const unsigned rounds = (unsigned)gasnett_getenv_int_withdefault("MODEL_ROUNDS", 400, 0) + together(50);
  HANDLER(check_index, on_check, MEDLONG, 1);
  HANDLER(count_index, on_count, SHORT, 1);
  OK(pthread_create(&background, NULL, keep_traffic_flowing, NULL));
  for (unsigned round = 0; round < rounds; round++) {
    change_segment(&slots[together(SLOTS)]);
    change_team(&slots[together(SLOTS)]);
    use_team(&slots[together(SLOTS)]);
    use_segment(&slots[together(SLOTS)]);
    barrier();
    if (round * 4 / rounds % 2) note_usage(round < rounds / 2 ? &early : &late);
  }
  gasnett_atomic_set(&must_stop, 1, 0);
  OK(pthread_join(background, NULL));
  if (me == 0) fprintf(stderr, "heap: %zu, then %zu\n", early.heap, late.heap);
  CHECK(late.heap <= early.heap + early.heap / 8 + MIB);
  CHECK(late.descriptors <= early.descriptors + SLOTS && late.mappings <= early.mappings + SLOTS * ranks);

  /* Each rank works on for its own time, reads the next one's memory, and prints its results. */
  uint64_t own_state = shared_state + me * 977;
  *(uint64_t *)(void *)here = me;
  barrier();
  gasnett_nsleep((uint64_t)draw(&own_state, 2) * draw(&own_state, 900) * 1000000);
  CHECK(gex_RMA_GetBlockingVal(world, next, there, 8, 0) == next);
  for (int line = 0; line < 1000; line++) printf("result %d of rank %u\n", line, me);
  exit(0);
}
