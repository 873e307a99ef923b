/* Times OpenSHMEM's calls between two PEs, on any library. It prints the median of each row in
 * nanoseconds for one operation. One argument chooses the rows whose names begin with it, and a
 * second is the largest size. */
#define _POSIX_C_SOURCE 200809L
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES = 15, LARGEST = 1 << 22, TABLE = 1 << 16 };
static const double SAMPLE_SECONDS = 0.004;

static struct {
  long flag, apart[31], word, lock, locks[8], in, out, sync[2][SHMEM_SYNC_SIZE], work[2][SHMEM_REDUCE_MIN_WRKDATA_SIZE + 1];
  double seconds;
  uint64_t signal;
} *on;
static char *remote, *local;
static long global, turn;
static size_t size;
static int me, other;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* A row that PE 0 does alone, and one that both do. */
#define ALONE(name, ...) \
  static void name(long count) { \
    for (long i = 0; i < count && me == 0; i++) { __VA_ARGS__; } \
    shmem_quiet(); \
  }
#define BOTH(name, ...) \
  static void name(long count) { \
    for (long i = 0; i < count; i++) { __VA_ARGS__; } \
  }
/* Each step goes one way. */
#define IN_TURNS(name, send, receive) BOTH(name, if (++turn % 2 == me) { send; } else { receive; })

ALONE(put_quiet, shmem_putmem(remote, local, size, other); shmem_quiet())
ALONE(get, shmem_getmem(local, remote, size, other))
ALONE(put_quiet_global, shmem_long_p(&global, i, other); shmem_quiet())
ALONE(fetch_add, shmem_long_atomic_fetch_add(&on->word, 1, other))
ALONE(lock_unlock, shmem_set_lock(on->locks + i % 8); shmem_clear_lock(on->locks + i % 8))
ALONE(stream_put, shmem_long_p((long *)remote + i % TABLE, i, other))
ALONE(stream_add, shmem_long_atomic_add((long *)remote + i * 4099 % TABLE, 1, other))
ALONE(stream_get, shmem_getmem_nbi(local + i % TABLE * 8, remote + i % TABLE * 8, 8, other))
ALONE(strided_put, shmem_long_iput((long *)remote, (long *)local, 2, 1, size / 16 + 1, other); shmem_quiet())
BOTH(barrier, shmem_barrier_all())
BOTH(reduce, shmem_long_sum_to_all(&on->out, &on->in, 1, 0, 0, 2, on->work[i % 2], on->sync[i % 2]))
BOTH(lock_contended, shmem_set_lock(&on->lock); shmem_clear_lock(&on->lock))
IN_TURNS(put_fence_flag, shmem_putmem(remote, local, size, other); shmem_fence(); shmem_long_p(&on->flag, turn, other),
         shmem_long_wait_until(&on->flag, SHMEM_CMP_GE, turn))
IN_TURNS(put_signal, shmem_putmem_signal(remote, local, size, &on->signal, turn, SHMEM_SIGNAL_SET, other),
         shmem_uint64_wait_until(&on->signal, SHMEM_CMP_GE, turn))

#define ROW(name, has_sizes) {#name, name, has_sizes}
static const struct {
  const char *name;
  void (*run)(long count);
  int has_sizes;
} rows[] = {
    ROW(put_quiet, 1),   ROW(get, 1),         ROW(put_quiet_global, 0), ROW(fetch_add, 0),      ROW(barrier, 0),
    ROW(reduce, 0),      ROW(lock_unlock, 0), ROW(lock_contended, 0),   ROW(put_fence_flag, 1), ROW(put_signal, 1),
    ROW(stream_put, 0),  ROW(stream_add, 0),  ROW(stream_get, 0),       ROW(strided_put, 1),
};

/* PE 0's time, on both PEs. */
static double sample(void (*run)(long), long count) {
  shmem_barrier_all();
  const double start = now();
  run(count);
  if (me == 0) on->seconds = now() - start;
  shmem_barrier_all();
  return shmem_double_g(&on->seconds, 0);
}

static int by_value(const void *left, const void *right) {
  return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

int main(int count, char **words) {
  const size_t largest = count > 2 ? strtoul(words[2], NULL, 10) : LARGEST;
  shmem_init();
  if (shmem_n_pes() != 2) {
    fprintf(stderr, "run this on two PEs\n");
    shmem_global_exit(2);
  }
  me = shmem_my_pe();
  other = 1 - me;
  on = shmem_calloc(1, sizeof *on);
  remote = shmem_calloc(2, LARGEST);
  local = memset(malloc(LARGEST), 1, LARGEST);
  for (int i = 0; i < 2 * SHMEM_SYNC_SIZE; i++) on->sync[i % 2][i / 2] = SHMEM_SYNC_VALUE;
  for (size_t row = 0; row < sizeof rows / sizeof *rows; row++) {
    if (count > 1 && strncmp(rows[row].name, words[1], strlen(words[1]))) continue;
    for (size = 8; size <= (rows[row].has_sizes ? largest : 8) && size <= LARGEST; size *= 8) {
      double times[SAMPLES];
      long steps = 2;
      sample(rows[row].run, steps);
      while (sample(rows[row].run, steps) < SAMPLE_SECONDS || sample(rows[row].run, steps) < SAMPLE_SECONDS) steps *= 2;
      for (int i = 0; i < SAMPLES; i++) times[i] = sample(rows[row].run, steps) / steps;
      qsort(times, SAMPLES, sizeof *times, by_value);
      if (me == 0) printf("%-18s %8zu %12.1f\n", rows[row].name, size, 1e9 * times[SAMPLES / 2]);
    }
  }
  shmem_finalize();
  return 0;
}
