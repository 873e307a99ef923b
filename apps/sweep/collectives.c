/* Barriers, broadcasts, reductions, and the collectives that came before GASNet-EX's. Each rank
 * gives its local buffer and receives in its inbox. */
#include "sweep.h"

#define RANK gex_TM_QueryRank(p.team)
#define MEMBERS gex_TM_QuerySize(p.team)

LOOP(team_barrier, gex_Event_Wait(gex_Coll_BarrierNB(p.team, 0)))
LOOP(tested_barrier, {
  gex_Event_t event = gex_Coll_BarrierNB(p.team, 0);
  POLL_UNTIL_OK(gex_Event_Test(event));
})
LOOP(barrier_window, {
  gex_Event_t events[WINDOW];
  EACH_SLOT events[slot] = gex_Coll_BarrierNB(p.team, 0);
  gex_Event_WaitAll(events, WINDOW, 0);
})
LOOP(named_barrier, {
  gasnet_barrier_notify((int)i, 0);
  CHECK(gasnet_barrier_wait((int)i, 0) == GASNET_OK);
})
LOOP(tried_barrier, {
  gasnet_barrier_notify(0, GASNET_BARRIERFLAG_ANONYMOUS);
  POLL_UNTIL_OK(gasnet_barrier_try(0, GASNET_BARRIERFLAG_ANONYMOUS));
})
LOOP(unnamed_barrier, CHECK(gasnet_barrier(0, GASNET_BARRIERFLAG_UNNAMED) == GASNET_OK))

/* Each turn changes the last element by this much, so that an earlier turn's result does not pass
 * for its own. The last turn leaves the data as it was prepared. */
#define CHANGE ((turns - 1 - i) % 64)

static void prepare_broadcast(Point p) {
  fill(p.local, 0, p.size);
  clear(p.inbox, p.size);
}

static void check_broadcast(Point p) {
  CHECK(matches(p.inbox, 0, p.size) && margins_are_clear(p.inbox, p.size));
}

static const Data COPIES = {prepare_broadcast, check_broadcast};

#define BROADCAST(name, root)                                                          \
  static void name(Point p, long turns) {                                              \
    char last = pattern_at(p.size - 1);                                                \
    for (long i = 0; i < turns; i++) {                                                 \
      p.local[p.size - 1] = (char)(last + CHANGE);                                     \
      gex_Event_Wait(gex_Coll_BroadcastNB(p.team, root, p.inbox, p.local, p.size, 0)); \
      CHECK(p.inbox[p.size - 1] == (char)(last + CHANGE));                             \
    }                                                                                  \
  }
BROADCAST(broadcast, 0)
BROADCAST(broadcast_in_turn, i % MEMBERS)

/* What a rank gives to a reduction: small enough that every type adds it exactly. */
static inline int32_t element(gex_Rank_t rank, size_t index) {
  return (uint32_t)(index + 977 * rank) * 2654435761u >> 22;
}

static int32_t reduced(gex_OP_t op, gex_Rank_t members, size_t index, int32_t change) {
  int32_t result = element(0, index) + change;
  for (gex_Rank_t rank = 1; rank < members; rank++) {
    int32_t next = element(rank, index) + change;
    if (op != GEX_OP_MAX) result += next;
    else if (next > result) result = next;
  }
  return result;
}

static void add_words(const void *left, void *right, size_t count, UNUSED const void *data) {
  for (size_t i = 0; i < count; i++) ((uint64_t *)right)[i] += ((const uint64_t *)left)[i];
}

#define REDUCE(name, T, receives, call)                                               \
  static void name(Point p, long turns) {                                             \
    size_t count = p.size / sizeof(T);                                                \
    gex_OP_t op = p.row->op;                                                          \
    gex_Coll_ReduceFn_t function = op == GEX_OP_USER ? add_words : NULL;              \
    gex_Rank_t rank = RANK;                                                           \
    int32_t mine = element(rank, count - 1);                                          \
    int32_t result = reduced(op, MEMBERS, count - 1, 0);                              \
    int32_t slope = reduced(op, MEMBERS, count - 1, 1) - result;                      \
    for (long i = 0; i < turns; i++) {                                                \
      ((T *)p.local)[count - 1] = (T)(mine + CHANGE);                                 \
      gex_Event_Wait(call);                                                           \
      if (receives) CHECK(((T *)p.inbox)[count - 1] == (T)(result + slope * CHANGE)); \
    }                                                                                 \
  }                                                                                   \
  static void check_##name(Point p) {                                                 \
    UNUSED gex_Rank_t rank = RANK;                                                    \
    gex_Rank_t members = MEMBERS;                                                     \
    for (size_t i = 0; (receives) && i < p.size / sizeof(T); i++)                     \
      CHECK(((T *)p.inbox)[i] == (T)reduced(p.row->op, members, i, 0));               \
    CHECK(margins_are_clear(p.inbox, p.size));                                        \
  }

/* Defines the loops one_NAME and all_NAME, and their data ONE_NAME and ALL_NAME. */
#define REDUCTIONS(name, T, type)                                                                  \
  static void prepare_##name(Point p) {                                                            \
    gex_Rank_t rank = RANK;                                                                        \
    for (size_t i = 0; i < p.size / sizeof(T); i++) ((T *)p.local)[i] = (T)element(rank, i);       \
    clear(p.inbox, p.size);                                                                        \
  }                                                                                                \
  REDUCE(one_##name, T, rank == 0,                                                                 \
         gex_Coll_ReduceToOneNB(p.team, 0, p.inbox, p.local, type, sizeof(T), count, op, function, \
                                NULL, 0))                                                          \
  REDUCE(all_##name, T, true,                                                                      \
         gex_Coll_ReduceToAllNB(p.team, p.inbox, p.local, type, sizeof(T), count, op, function,    \
                                NULL, 0))                                                          \
  static const Data ONE_##name = {prepare_##name, check_one_##name};                               \
  static const Data ALL_##name = {prepare_##name, check_all_##name};
REDUCTIONS(u64, uint64_t, GEX_DT_U64)
REDUCTIONS(i32, int32_t, GEX_DT_I32)
REDUCTIONS(dbl, double, GEX_DT_DBL)
REDUCTIONS(user, uint64_t, GEX_DT_USER)

/* In the older collectives a row's size is that of one block. A rank's local buffer holds a block
 * for each rank, and this is where in the pattern a block comes from. */
static size_t block(Point p, gex_Rank_t from, gex_Rank_t to) {
  return ((size_t)from * ranks + to) * p.size;
}

static size_t max_block(UNUSED Point p) { return LARGEST / ranks; }

static void prepare_blocks(Point p) {
  fill(p.local, block(p, me, 0), ranks * p.size);
  clear(p.inbox, ranks * p.size);
}

/* Defines a loop and its data. A rank receives `count` blocks, each the `to`th of its sender. */
#define OLDER(name, count, to, ...)                                              \
  LOOP(older_##name,                                                             \
       CALL(gasnet_coll_##name, GASNET_TEAM_ALL, __VA_ARGS__, p.size,            \
            GASNET_COLL_LOCAL | GASNET_COLL_IN_MYSYNC | GASNET_COLL_OUT_MYSYNC)) \
  static void check_older_##name(Point p) {                                      \
    gex_Rank_t blocks = count;                                                   \
    for (gex_Rank_t from = 0; from < blocks; from++)                             \
      CHECK(matches(p.inbox + from * p.size, block(p, from, to), p.size));       \
    CHECK(margins_are_clear(p.inbox, ranks * p.size));                           \
  }                                                                              \
  static const Data OLDER_##name = {prepare_blocks, check_older_##name};
OLDER(broadcast, 1, 0, p.inbox, 0, p.local)
OLDER(scatter, 1, me, p.inbox, 0, p.local)
OLDER(gather, me == 0 ? ranks : 0, 0, 0, p.inbox, p.local)
OLDER(gather_all, ranks, 0, p.inbox, p.local)
OLDER(exchange, ranks, me, p.inbox, p.local)

static const size_t MANY[] = {8,     24,     104, 704,     2048,    9000,    24000,
                              65536, 200000, MIB, 9000000, LARGEST, 0};
static const size_t FEW[] = {8, 1504, 40000, 500000, 0};

#define REDUCE_ROWS(name, to, TO)                                                            \
  {name ".add.u64", to##_u64, &TO##_u64, MANY, EVERYONE, .op = GEX_OP_ADD},                  \
  {name ".add.u64.subteam", to##_u64, &TO##_u64, FEW, EVERYONE | SUBTEAM, .op = GEX_OP_ADD}, \
  {name ".add.dbl.heap", to##_dbl, &TO##_dbl, FEW, EVERYONE | HEAP, .op = GEX_OP_ADD},       \
  {name ".max.i32", to##_i32, &TO##_i32, FEW, EVERYONE, .op = GEX_OP_MAX},                   \
  {name ".user", to##_user, &TO##_user, FEW, EVERYONE, .op = GEX_OP_USER}
#define OLDER_ROW(name) \
  {"older." #name, older_##name, &OLDER_##name, FEW_SIZES, EVERYONE, .limit = max_block}

const Row COLLECTIVE_ROWS[] = {
    {"barrier.team", team_barrier, .flags = EVERYONE},
    {"barrier.team.subteam", team_barrier, .flags = EVERYONE | SUBTEAM},
    {"barrier.team.test", tested_barrier, .flags = EVERYONE},
    {"barrier.team.window", barrier_window, .flags = EVERYONE | WINDOWED},
    {"barrier.legacy.named", named_barrier, .flags = EVERYONE},
    {"barrier.legacy.try", tried_barrier, .flags = EVERYONE},
    {"barrier.legacy.unnamed", unnamed_barrier, .flags = EVERYONE},
    {"broadcast.fixed", broadcast, &COPIES, MANY, .flags = EVERYONE},
    {"broadcast.fixed.heap.odd", broadcast, &COPIES, SOME_SIZES, .flags = EVERYONE | HEAP | ODD},
    {"broadcast.fixed.subteam", broadcast, &COPIES, FEW, .flags = EVERYONE | SUBTEAM},
    {"broadcast.rotating", broadcast_in_turn, &COPIES, FEW, .flags = EVERYONE},
    REDUCE_ROWS("reduce.one", one, ONE),
    REDUCE_ROWS("reduce.all", all, ALL),
    OLDER_ROW(broadcast),
    OLDER_ROW(scatter),
    OLDER_ROW(gather),
    OLDER_ROW(gather_all),
    OLDER_ROW(exchange),
    {0},
};
