/* gasnet_coll_*, with each kind of synchronisation. */
#include "client.h"

static void each_collective(size_t block, int flags) {
  const gex_Rank_t root = ranks - 1;
  char *one = malloc(block), *all = malloc(ranks * block), *out = malloc(ranks * block);
  fill(out, block, me);
  gasnet_coll_broadcast(GASNET_TEAM_ALL, one, root, out, block, flags);
  CHECK(holds(one, block, root));
  gasnet_coll_gather(GASNET_TEAM_ALL, root, all, out, block, flags);
  for (gex_Rank_t r = 0; me == root && r < ranks; r++) CHECK(holds(all + r * block, block, r));
  gasnet_coll_scatter(GASNET_TEAM_ALL, one, root, all, block, flags);
  CHECK(holds(one, block, me));
  fill(all + me * block, block, me + 9);
  gasnet_coll_gather_all(GASNET_TEAM_ALL, all, all + me * block, block, flags);
  for (gex_Rank_t r = 0; r < ranks; r++) CHECK(holds(all + r * block, block, r + 9));
  for (gex_Rank_t r = 0; r < ranks; r++) fill(out + r * block, block, me * 100 + r);
  gasnet_coll_handle_t handle = gasnet_coll_exchange_nb(GASNET_TEAM_ALL, all, out, block, flags);
  while (gasnet_coll_try_sync(handle) != GASNET_OK) sched_yield();
  for (gex_Rank_t r = 0; r < ranks; r++) CHECK(holds(all + r * block, block, r * 100 + me));
  free(one), free(all), free(out);
}

CASE(old_collectives) {
  const int mine = GASNET_COLL_LOCAL | GASNET_COLL_IN_MYSYNC | GASNET_COLL_OUT_MYSYNC;
  const int all = GASNET_COLL_LOCAL | GASNET_COLL_IN_ALLSYNC | GASNET_COLL_OUT_ALLSYNC;
  for (size_t block = 3; block < MIB; block *= 50) each_collective(block, mine), each_collective(block, all);

  /* With ALLSYNC a late rank may write the root's source first, and the root may then read its result. */
  uint64_t *words = (uint64_t *)here;
  char *const first = segment_of(world, 0), *const last = segment_of(world, ranks - 1);
  if (me == ranks - 1) usleep(20000), gex_RMA_PutBlockingVal(world, 0, first, 77, 8, 0);
  gasnet_coll_broadcast(GASNET_TEAM_ALL, words + 1, 0, words, 8, all);
  CHECK(gex_RMA_GetBlockingVal(world, ranks - 1, last + 8, 8, 0) == 77);
  OK(gasnet_coll_barrier(GASNET_TEAM_ALL, 0, GASNET_BARRIERFLAG_ANONYMOUS));
  CHECK(GASNETI_MAX_THREADS > 128);
}
