/* Teams, collectives, contexts and locks. */
#include <complex.h>
#include <pthread.h>

#include "cases.h"

#define SUMS(T, N, team)                                                       \
  {                                                                            \
    static T values[3], sums[3];                                               \
    values[0] = me + 1, values[1] = 1, values[2] = me ? 1 : 3;                 \
    CHECK(!shmem_sum_reduce(team, sums, values, 2));                           \
    CHECK(!shmem##N##_prod_reduce(team, values + 2, values + 2, 1));           \
    CHECK(sums[0] == (T)(pes * (pes + 1) / 2) && sums[1] == (T)pes && values[2] == 3); \
    CHECK(!shmem_sum_inscan(team, sums, values, 2) && sums[1] == (T)(me + 1)); \
    CHECK(!shmem_sum_exscan(team, values, values, 2) && values[1] == (T)me);   \
  }
#define EXTREMES(T, N, team)                                                   \
  {                                                                            \
    static T value, least, most;                                               \
    value = me == pes - 1 ? (T)-1 : 1;                                         \
    CHECK(!shmem_min_reduce(team, &least, &value, 1) && !shmem_max_reduce(team, &most, &value, 1)); \
    CHECK(pes == 1 || ((T)-1 < 1 ? least == (T)-1 && most == 1 : least == 1 && most == (T)-1)); \
  }
#define MASKS(T, N, team)                                                      \
  {                                                                            \
    static T value, result;                                                    \
    value = me ? 3 : 5;                                                        \
    CHECK(!shmem_and_reduce(team, &result, &value, 1) && result == (pes > 1 ? 1 : 5)); \
    CHECK(!shmem_or_reduce(team, &result, &value, 1) && result == (pes > 1 ? 7 : 5)); \
    CHECK(!shmem_xor_reduce(team, &result, &value, 1) && result == (pes % 2 ? 5 : 6)); \
  }

CASE(reductions) {
  enum { MANY = 70001 };
  double complex *many = shmem_malloc(MANY * sizeof *many);
  SUMS(float complex, _complexf, SHMEM_TEAM_WORLD)
  REAL_TYPES(SUMS, SHMEM_TEAM_WORLD)
  REAL_TYPES(EXTREMES, SHMEM_TEAM_WORLD)
  BITWISE_TYPES(MASKS, SHMEM_TEAM_WORLD)
  NARROW_TYPES(MASKS, SHMEM_TEAM_WORLD)
  for (int i = 0; i < MANY; i++) many[i] = i + I;
  shmem_sum_reduce(SHMEM_TEAM_WORLD, many, many, MANY);
  for (int i = 0; i < MANY; i++) CHECK(many[i] == pes * (i + I));
}

/* On a team, or if that is invalid on the active set of the even PEs. As programs often do, it uses
 * one destination again with no barrier between. */
static void exchange(shmem_team_t team, int64_t *source, int64_t *dest, size_t len) {
  static long sync[SHMEM_SYNC_SIZE];
  const int rank = team ? shmem_team_my_pe(team) : me / 2, size = team ? shmem_team_n_pes(team) : (pes + 1) / 2;
#define EITHER(name, ...) (team ? (void)shmem_##name(team, __VA_ARGS__) : shmem_##name##64(__VA_ARGS__, 0, 1, size, sync))
  for (size_t i = 0; i < 3 * MOST * len; i++) source[i] = rank * 1000000000LL + i, dest[i] = -1;
  EITHER(broadcast, dest, source, len, size - 1);
  CHECK(dest[len - 1] == (team || rank < size - 1 ? (size - 1) * 1000000000LL + (long)len - 1 : -1));
  EITHER(fcollect, dest, source, len);
  for (size_t i = 0; i < size * len; i++) CHECK(dest[i] == (int64_t)(i / len * 1000000000 + i % len));
  EITHER(collect, dest, source, rank % 3 * len);
  for (size_t from = 0, at = 0; from < (size_t)size; from++)
    for (size_t i = 0; i < from % 3 * len; i++) CHECK(dest[at++] == (int64_t)(from * 1000000000 + i));
  EITHER(alltoall, dest, source, len);
  for (size_t i = 0; i < size * len; i++) CHECK(dest[i] == (int64_t)(i / len * 1000000000 + rank * len + i % len));
  EITHER(alltoalls, dest, source, 2, 3, len);
  for (size_t i = 0; i < size * len; i++)
    CHECK(dest[2 * i] == (int64_t)(i / len * 1000000000 + 3 * (rank * len + i % len)));
  if (team) shmem_sync(team);
  else shmem_sync(0, 1, size, sync);
}

CASE(exchanges) {
  enum { LONGEST = 140000 };
  static int total, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
  static long sync[SHMEM_SYNC_SIZE];
  int64_t *source = shmem_malloc(3 * MOST * LONGEST * 8), *dest = shmem_malloc(3 * MOST * LONGEST * 8);
  shmem_team_t reversed;
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &reversed));
  for (size_t len = 1; len <= LONGEST; len *= 51) {
    exchange(SHMEM_TEAM_WORLD, source, dest, len);
    exchange(reversed, source, dest, len);
    exchange(SHMEM_TEAM_SHARED, source, dest, len);
    if (me % 2 == 0) exchange(SHMEM_TEAM_INVALID, source, dest, len);
  }
  shmem_team_destroy(reversed);
  total = me;
  shmem_int_max_to_all(&total, &total, 1, 0, 0, pes, work, sync);
  shmem_barrier(0, 0, pes, sync);
  CHECK(total == pes - 1 && sync[0] == SHMEM_SYNC_VALUE);
}

/* Byte `at` of what `pe` gives in a call of `len` bytes. */
static unsigned char given(int pe, size_t len, size_t at) { return pe * 37 + len * 11 + at * 3 + at / 251; }

/* Neighbours send these in different ways on each side of several lengths. No barrier parts the calls. */
CASE(short_collectives) {
  enum { LONGEST = 2100 };
  static unsigned char source[MOST * LONGEST], dest[MOST * LONGEST + 1];
  const shmem_team_t world = SHMEM_TEAM_WORLD;
  for (size_t len = 0; len <= LONGEST; len += len < 40 || (len + 9) % 128 < 10 ? 1 : 128 - (len + 9) % 128) {
    const int root = len % pes;
    size_t at = 0;
    for (size_t i = 0; i < pes * len; i++) source[i] = given(me, len, i);
    memset(dest, 0xee, sizeof dest);
    shmem_broadcastmem(world, dest, source, len, root);
    for (size_t i = 0; i <= len; i++) CHECK(dest[i] == (i < len ? given(root, len, i) : 0xee));
    shmem_fcollectmem(world, dest, source, len);
    for (size_t i = 0; i < pes * len; i++) CHECK(dest[i] == given(i / len, len, i % len));
    shmem_alltoallmem(world, dest, source, len);
    for (size_t i = 0; i < pes * len; i++) CHECK(dest[i] == given(i / len, len, me * len + i % len));
    shmem_collectmem(world, dest, source, me == root ? len : len / 3);
    for (int pe = 0; pe < pes; pe++)
      for (size_t i = 0; i < (pe == root ? len : len / 3); i++) CHECK(dest[at++] == given(pe, len, i));
    shmem_uchar_sum_inscan(world, dest, source, len);
    shmem_uchar_sum_exscan(world, dest + len, source, pes > 1 ? len : 0);
    shmem_uchar_sum_reduce(world, source, source, len);
    for (size_t i = 0; i < len; i++) {
      unsigned char sum = 0;
      for (int pe = 0; pe < pes; pe++) {
        CHECK(pe != me || pes == 1 || dest[len + i] == sum);
        sum += given(pe, len, i);
        CHECK(pe != me || dest[i] == sum);
      }
      CHECK(source[i] == sum);
    }
    CHECK(dest[pes * len] == 0xee);
  }
}

/* Among a few neighbours only. Added from the right, the small parts would not be lost. */
CASE(sums_as_a_loop_would) {
  static double parts[4000], sums[4000];
  for (size_t i = 0; i < COUNT(parts); i++) parts[i] = me ? 1 : 0x1p53;
  for (size_t count = 1; count <= COUNT(parts); count *= 7) {
    shmem_sum_reduce(SHMEM_TEAM_WORLD, sums, parts, count);
    for (size_t i = 0; i < count; i++) CHECK(sums[i] == 0x1p53);
  }
}

CASE(teams) {
  static int box;
  shmem_team_config_t config = {3}, found = {0};
  shmem_team_t row, column, odd, owner;
  shmem_ctx_t ctx;
  CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 2, &config, SHMEM_TEAM_NUM_CONTEXTS, &row, NULL, 0, &column));
  CHECK(shmem_team_my_pe(row) == me % 2 && shmem_team_my_pe(column) == me / 2);
  CHECK(!shmem_team_get_config(row, SHMEM_TEAM_NUM_CONTEXTS, &found) && found.num_contexts == 3);
  CHECK(shmem_team_translate_pe(column, 0, SHMEM_TEAM_WORLD) == me % 2);
  CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, me ^ 1, column) == -1);
  CHECK(!shmem_team_create_ctx(column, 0, &ctx) && !shmem_ctx_get_team(ctx, &owner) && owner == column);
  shmem_atomic_add(ctx, &box, 1, 0);
  shmem_team_destroy(column);
  shmem_barrier_all();
  CHECK(box == (me > 1 ? 0 : (pes + 1 - me) / 2));
  CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 1, pes, NULL, 0, &odd) && odd == SHMEM_TEAM_INVALID);
  CHECK(shmem_team_create_ctx(odd, 0, &ctx) && ctx == SHMEM_CTX_INVALID && shmem_team_n_pes(odd) == -1);
  for (int round = 0; round < 600 && pes > 1; round++) {
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 2, pes / 2, me % 2 ? &config : NULL, 1, &odd));
    CHECK(me % 2 ? !shmem_team_sync(odd) : odd == SHMEM_TEAM_INVALID);
    shmem_team_destroy(odd);
  }
}

static long locks[3], counts[3];

static void *count_under_locks(void *unused) {
  for (int round = 0; round < 150; round++) {
    const int which = round % 3;
    if (round % 5) shmem_set_lock(locks + which);
    else while (shmem_test_lock(locks + which)) continue;
    shmem_p(counts + which, shmem_g(counts + which, 0) + 1, 0);
    shmem_clear_lock(locks + which);
  }
  return unused;
}

CASE(exclusion) {
  static long asked, order;
  count_under_locks(NULL);
  shmem_barrier_all();
  CHECK(me > 0 || (counts[0] == 50 * pes && counts[2] == 50 * pes));
  /* The PEs queue from the last down while PE 0 holds the lock. */
  if (me == 0) CHECK(!shmem_test_lock(locks));
  shmem_barrier_all();
  if (me > 0) CHECK(shmem_test_lock(locks));
  shmem_sync_all();
  for (int pe = pes - 1; pe > 0 && me == 0; pe--) {
    /* The first half of the lock, on one of the PEs, names the last to have asked. */
    shmem_atomic_set(&asked, 1, pe);
    for (int at = 0; shmem_atomic_fetch((int *)locks, at) >> 3 != pe + 1;) at = (at + 1) % pes;
  }
  if (me > 0) shmem_wait_until(&asked, SHMEM_CMP_EQ, 1), shmem_set_lock(locks);
  CHECK(shmem_atomic_fetch_inc(&order, 0) == (pes - me) % pes);
  shmem_clear_lock(locks);
}

enum { THREADS = 3, PUTS = 3000 };
static long boxes[THREADS][PUTS], flags[THREADS], total;

static void *stream(void *argument) {
  const long thread = (long)argument;
  shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
  if (thread) CHECK(!shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx));
  for (long i = 0; i < PUTS; i++) {
    shmem_p(ctx, &boxes[thread][i], i + me, next);
    shmem_atomic_inc(&total, next);
    if (i % 500 == 0) shmem_quiet();
  }
  shmem_ctx_fence(ctx);
  shmem_p(ctx, flags + thread, 1, next);
  shmem_wait_until(flags + thread, SHMEM_CMP_EQ, 1);
  for (long i = 0; i < PUTS; i++) CHECK(boxes[thread][i] == i + previous);
  if (thread) shmem_ctx_destroy(ctx);
  static long sums[THREADS], work[THREADS][SHMEM_REDUCE_MIN_WRKDATA_SIZE], sync[THREADS][SHMEM_SYNC_SIZE];
  usleep((thread + me) % THREADS * 10000);
  sums[thread] = 1L << 8 * thread;
  shmem_long_sum_to_all(sums + thread, sums + thread, 1, 0, 0, pes, work[thread], sync[thread]);
  CHECK(sums[thread] == (long)pes << 8 * thread);
  return count_under_locks(NULL);
}

CASE(threads) {
  pthread_t all[THREADS];
  int level;
  shmem_query_thread(&level);
  CHECK(level == SHMEM_THREAD_MULTIPLE);
  for (long thread = 0; thread < THREADS; thread++) CHECK(!pthread_create(all + thread, NULL, stream, (void *)thread));
  for (long thread = 0; thread < THREADS; thread++) CHECK(!pthread_join(all[thread], NULL));
  shmem_barrier_all();
  CHECK(total == THREADS * PUTS && (me > 0 || counts[1] == 50 * THREADS * pes));
}
