/* Teams and collectives. */
#include "client.h"

/* x -> scale * x + shift. Composing these is associative but does not commute. */
typedef struct {
  uint32_t scale, shift, pad;
} Map;

static void compose(const void *left, void *right, size_t count, const void *cdata) {
  CHECK(cdata == &world);
  for (size_t i = 0; i < count; i++) {
    Map first = ((const Map *)left)[i], *then = (Map *)right + i;
    then->shift += then->scale * first.shift;
    then->scale *= first.scale;
  }
}

static void check_collectives(gex_TM_t tm, size_t count) {
  const gex_Rank_t rank = gex_TM_QueryRank(tm), size = gex_TM_QuerySize(tm), root = size / 2;
  int64_t *in = calloc(count, sizeof *in), *out = calloc(count, sizeof *out);
  Map *maps = calloc(count, sizeof *maps), all = {1, 0, 0};
  char *bytes = malloc(count);
  double most, mine = rank + 0.5;
  for (size_t i = 0; i < count; i++) {
    in[i] = (int64_t)rank - (int64_t)i;
    maps[i] = (Map){3, rank, 0};
  }
  fill(bytes, count, rank);
  gex_Event_t events[] = {
      gex_Coll_BroadcastNB(tm, root, bytes, rank == root ? bytes : NULL, count, 0),
      gex_Coll_BarrierNB(tm, 0),
      gex_Coll_ReduceToOneNB(tm, root, rank == root ? out : NULL, in, GEX_DT_I64, 8, count,
                             GEX_OP_ADD, NULL, NULL, 0),
      gex_Coll_ReduceToAllNB(tm, &most, &mine, GEX_DT_DBL, 8, 1, GEX_OP_MAX, NULL, NULL, 0),
      gex_Coll_ReduceToAllNB(tm, maps, maps, GEX_DT_USER, sizeof *maps, count, GEX_OP_USER_NC,
                             compose, &world, 0),
  };
  while (gex_Event_TestAll(events, COUNT(events), 0)) gasnet_AMPoll();

  for (gex_Rank_t r = 0; r < size; r++) all = (Map){3 * all.scale, 3 * all.shift + r, 0};
  CHECK(holds(bytes, count, root) && most == size - 0.5);
  for (size_t i = 0; i < count; i++) {
    CHECK(maps[i].scale == all.scale && maps[i].shift == all.shift);
    CHECK(rank != root || out[i] == (int64_t)size * (size - 1) / 2 - (int64_t)(i * size));
  }
  free(in);
  free(out);
  free(maps);
  free(bytes);
}

CASE(collectives) {
  check_collectives(world, 1);
  check_collectives(world, 100003);
  uint32_t bits = 1U << me, combined;
  const gex_OP_t ops[] = {GEX_OP_OR, GEX_OP_XOR, GEX_OP_AND, GEX_OP_MIN, GEX_OP_MULT};
  const uint32_t mask = (1U << ranks) - 1;
  const uint32_t expected[] = {mask, mask, ranks == 1, 1, 1U << ranks * (ranks - 1) / 2};
  for (size_t i = 0; i < COUNT(ops); i++) {
    gex_Event_Wait(
        gex_Coll_ReduceToAllNB(world, &combined, &bits, GEX_DT_U32, 4, 1, ops[i], NULL, NULL, 0));
    CHECK(combined == expected[i]);
  }
}

CASE(teams) {
  /* Ranks of one parity, highest first. */
  gex_TM_t half = world;
  size_t room = gex_TM_Split(&half, world, me % 2, 0, NULL, 0, GEX_FLAG_TM_SCRATCH_SIZE_RECOMMENDED);
  CHECK(room > 0 && half == world);
  gex_TM_Split(&half, world, me % 2, -(int)me, here + MIB, room, 0);
  const gex_Rank_t size = gex_TM_QuerySize(half), rank = gex_TM_QueryRank(half);
  CHECK(size == (ranks + 1 - me % 2) / 2 && rank == size - 1 - me / 2);
  CHECK(gex_TM_QueryEP(half) == endpoint && gex_TM_QueryClient(half) == client);
  CHECK(gex_TM_TranslateRankToJobrank(half, rank) == me);
  CHECK(gex_TM_TranslateRankToEP(half, rank, 0).gex_rank == me);
  CHECK(gex_TM_TranslateJobrankToRank(half, me) == rank);
  CHECK((me ^ 1) >= ranks || gex_TM_TranslateJobrankToRank(half, me ^ 1) == GEX_RANK_INVALID);
  check_collectives(half, 1000);

  gex_Rank_t after = (rank + 1) % size, before = (rank + size - 1) % size;
  gex_RMA_PutBlocking(half, after, segment_of(half, after), &me, sizeof me, 0);
  barrier();
  CHECK(*(gex_Rank_t *)here == gex_TM_TranslateRankToJobrank(half, before));

  /* Only the first two members of each half, in the other order. */
  gex_EP_Location_t members[] = {{size > 1, 0}, {0, 0}};
  size_t count = rank < 2 ? MIN(size, 2) : 0;
  gex_TM_t few = GEX_TM_INVALID;
  CHECK(gex_TM_Create(NULL, 1, half, NULL, 2, NULL, 0, GEX_FLAG_TM_SCRATCH_SIZE_RECOMMENDED) > 0);
  gex_TM_Create(&few, 1, half, members, count, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  gex_Memvec_t scratch;
  if (count) {
    CHECK(gex_TM_QueryRank(few) == count - 1 - rank);
    check_collectives(few, 3);
    CHECK(gex_TM_Destroy(few, &scratch, 0) == 0);
  }
  CHECK(gex_TM_Destroy(half, &scratch, 0) && scratch.gex_addr == here + MIB);
  CHECK(scratch.gex_len == room);

  gex_TM_t others = GEX_TM_INVALID;
  gex_TM_Split(me ? &others : NULL, world, 0, 0, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  CHECK(me ? gex_TM_QueryRank(others) == me - 1 : others == GEX_TM_INVALID);
  if (me) gex_TM_Destroy(others, NULL, 0);
}

static void *drive(void *tm) {
  for (int i = 0; i < 10; i++) check_collectives(tm, 50);
  return NULL;
}

CASE(teams_on_threads) {
  gex_TM_t teams[2];
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) gex_TM_Split(&teams[i], world, 0, 0, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  for (int i = 0; i < 2; i++) CHECK(!pthread_create(&threads[i], NULL, drive, teams[(me + i) % 2]));
  for (int i = 0; i < 2; i++) CHECK(!pthread_join(threads[i], NULL));
  for (int i = 0; i < 2; i++) gex_TM_Destroy(teams[i], NULL, 0);
}

BARE_CASE(named_barriers) {
  const int ANONYMOUS = GASNET_BARRIERFLAG_ANONYMOUS, MISMATCH = GASNET_ERR_BARRIER_MISMATCH;
  int name;
  start(0);
  OK(gasnet_barrier(0, GASNET_BARRIERFLAG_UNNAMED));
  OK(gasnet_barrier(me, ANONYMOUS));
  CHECK(gasnet_barrier_result(&name) != 0);

  gasnet_barrier_notify(me ? 1 : -7, me ? ANONYMOUS : 0);
  GASNET_BLOCKUNTIL(gasnet_barrier_try(-7, 0) == GASNET_OK);
  CHECK(gasnet_barrier_result(&name) == 0 && name == -7);

  gasnet_barrier_notify(1, 0);
  CHECK(gasnet_barrier_wait(2, 0) == MISMATCH);
  CHECK(gasnet_barrier(0, me ? 0 : GASNET_BARRIERFLAG_MISMATCH) == MISMATCH);
  CHECK(gasnet_barrier(me, 0) == (ranks > 1 ? MISMATCH : GASNET_OK));
  OK(gasnet_barrier(INT_MIN, 0));
}
