/* Puts, gets, atomics, signals and waits. */
#include <signal.h>
#include <time.h>

#include "cases.h"

#define LARGE (3 * 1000 * 1000 + 7)
static unsigned char global[LARGE];

#define COPIES(T, N, ctx)                                                       \
  {                                                                             \
    static T box[12];                                                           \
    T mine[3] = {me + 1, me + 2, me + 3}, got[6] = {0};                         \
    shmem_put(box, mine, 3, next);                                              \
    shmem_ctx##N##_put_nbi(ctx, box + 3, mine, 2, next);                        \
    shmem##N##_p(box + 5, 9, next);                                             \
    shmem_iput(ctx, box + 6, mine, 2, 1, 3, next);                              \
    shmem_ctx_quiet(ctx);                                                       \
    shmem_barrier_all();                                                        \
    CHECK(box[2] == (T)(previous + 3) && box[4] == (T)(previous + 2));          \
    CHECK(box[5] == 9 && box[10] == (T)(previous + 3) && box[9] == 0);          \
    shmem##N##_get(got, box, 2, next);                                          \
    shmem_get_nbi(got + 2, box + 2, 1, next);                                   \
    shmem##N##_iget(got + 3, box + 6, 2, 4, 2, next);                           \
    shmem_quiet();                                                              \
    CHECK(got[1] == mine[1] && got[2] == mine[2] && shmem_g(box + 5, next) == 9); \
    CHECK(got[3] == mine[0] && got[4] == 0 && got[5] == mine[2]);               \
  }

CASE(typed_copies) {
  shmem_ctx_t ctx;
  CHECK(!shmem_ctx_create(0, &ctx));
  REAL_TYPES(COPIES, ctx)
  COPIES(long, _long, SHMEM_CTX_DEFAULT)
  shmem_ctx_destroy(ctx);
}

static unsigned char byte(int pe, size_t len, size_t index) { return pe * 31 + len + index * 7 + index / 251; }

CASE(sizes) {
  unsigned char *const areas[] = {global, shmem_malloc(LARGE)}, *local = malloc(LARGE);
  for (size_t len = 0; len < LARGE; len = len * 3 + 1) {
    for (size_t area = 0; area < 2; area++) {
      unsigned char *const box = areas[area] + LARGE - len;
      for (size_t i = 0; i < len; i++) local[i] = byte(me, len, i);
      shmem_putmem(box, local, len, next);
      memset(local, 0, len);
      shmem_barrier_all();
      for (size_t i = 0; i < len; i++) CHECK(box[i] == byte(previous, len, i));
      shmem_getmem(local, box, len, next);
      for (size_t i = 0; i < len; i++) CHECK(local[i] == byte(me, len, i));
      shmem_sync_all();
    }
  }
  free(local);
  shmem_free(areas[1]);
}

CASE(blocks_and_constants) {
  static int box[40];
  static const int primes[] = {2, 3, 5, 7};
  int mine[12], got[12] = {0};
  for (int i = 0; i < 12; i++) mine[i] = 100 * me + i;
  shmem_ibput(box, mine, 5, 3, 2, 4, next);
  shmem_iput32(box + 39, mine, -2, 1, 3, next);
  shmem_barrier_all();
  CHECK(box[16] == 100 * previous + 10 && box[17] == 0 && box[35] == 100 * previous + 2);
  shmem_ibget(got, box, 3, 5, 2, 4, next);
  CHECK(got[9] == mine[9] && got[10] == mine[10] && got[11] == 0);
  shmem_iget(got, primes, 1, 2, 2, next);
  CHECK(got[1] == 5 && shmem_g(&primes[3], next) == 7 && shmem_atomic_fetch(primes, next) == 2);
}

#define SUMS(T, N, _)                                                                 \
  {                                                                                   \
    static T sum, owner;                                                              \
    T seen = 0, first;                                                                \
    for (int round = 0; round < 50; round++) {                                        \
      shmem_atomic_inc(&sum, 0);                                                      \
      shmem##N##_atomic_add(&sum, 2, 0);                                              \
      const T now = shmem_atomic_fetch_add(SHMEM_CTX_DEFAULT, &sum, 3, 0);            \
      CHECK(now >= seen);                                                             \
      shmem_atomic_fetch_inc_nbi(&seen, &sum, 0);                                     \
      shmem_quiet();                                                                  \
      CHECK(seen >= now + 3);                                                         \
    }                                                                                 \
    first = shmem_atomic_compare_swap(&owner, 0, me + 1, pes - 1);                    \
    shmem_barrier_all();                                                              \
    CHECK(shmem_atomic_fetch(&sum, 0) == (T)(350 * pes));                             \
    CHECK(shmem_atomic_fetch(&owner, pes - 1) == (first ? first : (T)(me + 1)));      \
  }
#define SWAPS(T, N, _)                                                  \
  {                                                                     \
    static T words[3];                                                  \
    shmem_atomic_set(words + 1, (T)-3, next);                             \
    shmem_fence();                                                      \
    CHECK(shmem_atomic_swap(words + 1, 4, next) == (T)-3);            \
    shmem_barrier_all();                                                \
    CHECK(words[0] == 0 && words[1] == 4 && words[2] == 0);             \
  }
#define BITS(T, N, _)                                                   \
  {                                                                     \
    static T word;                                                      \
    CHECK(!(shmem_atomic_fetch_or(&word, (T)7 << 3 * me, 0) >> 3 * me & 7)); \
    shmem_atomic_xor(&word, (T)1 << 3 * me, 0);                         \
    shmem##N##_atomic_and(&word, ~((T)2 << 3 * me), 0);                 \
    shmem_barrier_all();                                                \
    CHECK(shmem_g(&word, 0) == (T)(044444444 >> 3 * (MOST - pes)));     \
  }

CASE(atomics) {
  static long old;
  ATOMIC_TYPES(SUMS, )
  SWAPPED_TYPES(SWAPS, )
  BITWISE_TYPES(BITS, )
  CHECK(shmem_long_fadd(&old, 2, next) == 0 && shmem_finc(&old, next) == 2);
  CHECK(shmem_cswap(&old, 3, -1, next) == 3 && (shmem_swap)(&old, 0, next) == -1);
}

/* Each round overwrites the last with no quiet between, from sizes that are packed to those that are not. */
CASE(fences) {
  static long flag, answer;
  unsigned char *const areas[] = {global, shmem_malloc(LARGE)}, *stale = calloc(LARGE, 1), *fresh = malloc(LARGE);
  long round = 0;
  for (size_t len = 1; len < LARGE; len = len < 60000 ? len * 4 : len * 2) {
    for (int way = 0; way < 6; way++) {
      unsigned char *const box = areas[way % 2];
      memset(fresh, ++round % 255 + 1, len);
      for (int put = 0; put < 3; put++) shmem_putmem_nbi(box, stale, len, next);
      shmem_fence();
      if (way < 2) shmem_putmem_nbi(box, fresh, len, next);
      else shmem_putmem(box + len / 2, fresh, len - len / 2, next), shmem_putmem(box, fresh, len / 2, next);
      shmem_fence();
      if (way < 4) shmem_p(&flag, round, next);
      else shmem_atomic_inc(&flag, next);
      shmem_wait_until(&flag, SHMEM_CMP_EQ, round);
      CHECK(!memcmp(box, fresh, len));
      shmem_quiet();
      shmem_atomic_set(&answer, round, previous);
      shmem_wait_until(&answer, SHMEM_CMP_EQ, round);
    }
  }
  free(stale);
  free(fresh);
  shmem_free(areas[1]);
}

CASE(signals) {
  static uint64_t global_flag;
  uint64_t *const flags[] = {&global_flag, shmem_calloc(1, 8)};
  unsigned char *const areas[] = {global, shmem_malloc(LARGE)}, *mine = malloc(LARGE);
  uint64_t round = 0;
  for (size_t len = 0; len < LARGE; len = len * 9 + 1) {
    for (int way = 0; way < 4; way++) {
      uint64_t *const flag = flags[way / 2], before = shmem_signal_fetch(flag);
      memset(mine, ++round, len);
      shmem_sync_all();
      if (way % 2) shmem_put_signal(areas[1], mine, len, flag, 5, SHMEM_SIGNAL_ADD, next);
      else shmem_putmem_signal_nbi(areas[0], mine, len, flag, before + 5, SHMEM_SIGNAL_SET, next);
      CHECK(shmem_signal_wait_until(flag, SHMEM_CMP_GT, before) == before + 5);
      CHECK(!memcmp(areas[way % 2], mine, len));
      shmem_quiet();
    }
  }
  shmem_sync_all();
  shmem_signal_set(&global_flag, 1, next);
  shmem_fence();
  shmem_signal_add(SHMEM_CTX_DEFAULT, &global_flag, 2, next);
  while (shmem_signal_fetch(&global_flag) != 3) continue;
  free(mine);
}

#define WAITS(T, N, _)                                                                      \
  {                                                                                         \
    static T words[MOST];                                                                   \
    T wanted[MOST];                                                                         \
    int status[MOST] = {0};                                                                 \
    size_t indices[MOST], seen = 0;                                                         \
    for (int pe = 0; pe < pes; pe++) shmem_p(words + me, me + 1, pe), wanted[pe] = pe + 1; \
    for (int left = pes; left; left--) status[shmem_wait_until_any(words, pes, status, SHMEM_CMP_NE, 0)]++; \
    CHECK(shmem_wait_until_any(words, pes, status, SHMEM_CMP_EQ, 0) == SIZE_MAX);           \
    shmem##N##_wait_until_all_vector(words, pes, NULL, SHMEM_CMP_EQ, wanted);               \
    CHECK(shmem_wait_until_some(words, pes, indices, NULL, SHMEM_CMP_GE, pes) == 1);        \
    CHECK(indices[0] == (size_t)pes - 1 && !shmem_test_some(words, pes, indices, NULL, SHMEM_CMP_LT, 1)); \
    CHECK(shmem_test_all(words, pes, NULL, SHMEM_CMP_LE, pes) && shmem_test_all(words, 0, NULL, SHMEM_CMP_EQ, 9)); \
    CHECK(shmem_test(words, SHMEM_CMP_GT, (T)-1) == ((T)-1 < 1));                           \
    while (seen != (1u << pes) - 1) seen |= 1u << shmem_test_any(words, pes, NULL, SHMEM_CMP_NE, 0); \
  }

CASE(waits) {
  ATOMIC_TYPES(WAITS, )
  WAITS(short, _short, )
  WAITS(unsigned short, _ushort, )
}

/* Writes that nothing waits for go unacknowledged, and a late quiet must still complete them. */
CASE(late_quiet) {
  static long boxes[MOST][300], told;
  for (long round = 1; round <= 20; round++) {
    for (int i = 0; i < 300; i++) shmem_p(&boxes[me][i], round, i % 2 ? next : previous);
    shmem_quiet();
    shmem_atomic_inc(&told, 0);
    while (shmem_atomic_fetch(&told, 0) < round * pes) usleep(10);
    CHECK(boxes[previous][299] == round && boxes[next][298] == round);
    shmem_sync_all();
  }
}

/* PE 1 is stopped meanwhile, so a call that waited for it would never return. */
CASE(stopped_peer) {
  static long process, words[100], other;
  shmem_ctx_t ctx;
  process = getpid();
  CHECK(!shmem_ctx_create(0, &ctx));
  shmem_barrier_all();
  if (me == 0) {
    const pid_t stopped = shmem_g(&process, 1);
    CHECK(!kill(stopped, SIGSTOP));
    usleep(20 * 1000);
    for (long i = 0; i < 100; i++) {
      shmem_p(words + i, i, 1);
      shmem_fence();
      shmem_atomic_inc(words + i, 1);
    }
    shmem_p(ctx, &other, 1, 2);
    shmem_ctx_quiet(ctx);
    CHECK(!kill(stopped, SIGCONT));
  }
  shmem_barrier_all();
  CHECK((me != 1 || words[99] == 100) && other == (me == 2));
}

static long milliseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* The test has a waiter spin for 300 ms and then nap for as long, so one that is not woken never returns
 * within 600. One that is may be delayed, and so tries again. */
CASE(sleepers) {
  static long flag, waited;
  static uint64_t signal;
  long turn = 0;
  for (int way = 0; way < 4; way++) {
    int tries = 0;
    do {
      const long start = milliseconds();
      CHECK(++tries < 10);
      turn++;
      shmem_barrier_all();
      if (me == 0) {
        usleep(340 * 1000);
        if (way == 0) shmem_p(&flag, turn, 1);
        if (way == 1) shmem_atomic_inc(&flag, 1);
        if (way == 2) shmem_ibput(&flag, &turn, 1, 1, 1, 1, 1);
        if (way == 3) shmem_put_signal(&flag, &turn, 1, &signal, 1, SHMEM_SIGNAL_SET, 1);
        /* A barrier would wake it too. */
        while (shmem_atomic_fetch(&flag, 0) != turn) usleep(1000);
      } else {
        shmem_wait_until(&flag, SHMEM_CMP_EQ, turn);
        shmem_p(&waited, waited = milliseconds() - start, 0);
        shmem_fence();
        shmem_atomic_set(&flag, turn, 0);
      }
    } while (waited >= 600);
  }
}
