/* Mistakes, each of which ends the job. */
#include <pthread.h>

#include "cases.h"

static long word, words[8];

/* Only PE 0 makes it. The last call keeps the one before from being compiled as a jump. */
#define MISTAKE(name, ...) \
  CASE(name) {             \
    long *block = shmem_malloc(64), private = 0; \
    if (me == 0) {         \
      __VA_ARGS__;         \
    }                      \
    shmem_sync_all();      \
    CHECK(block && !private); \
  }

static shmem_ctx_t destroyed(void) {
  shmem_ctx_t ctx;
  shmem_ctx_create(0, &ctx);
  shmem_ctx_destroy(ctx);
  return ctx;
}

static shmem_team_t disbanded(void) {
  shmem_team_t team;
  shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 1, NULL, 0, &team);
  shmem_team_destroy(team);
  return team;
}

MISTAKE(on_the_stack, shmem_long_p(&private, 1, next))
MISTAKE(no_such_pe, shmem_long_g(&word, pes))
MISTAKE(negative_pe, shmem_long_atomic_inc(&word, -1))
MISTAKE(past_the_end, shmem_putmem(words, words, 1L << 34, next))
MISTAKE(negative_count, shmem_long_get(words, words, -1, next))
MISTAKE(wild_stride, shmem_long_iput(words, words, 1L << 61, 1, 3, next))
MISTAKE(misaligned, shmem_long_atomic_add((long *)((char *)block + 4), 1, next))
MISTAKE(bad_comparison, shmem_long_wait_until(&word, 77, 0))
MISTAKE(bad_signal, shmem_putmem_signal(words, words, 8, (uint64_t *)&word, 1, 9, next))
MISTAKE(invalid_context, shmem_ctx_long_p(SHMEM_CTX_INVALID, &word, 1, next))
MISTAKE(stale_context, shmem_ctx_long_p(destroyed(), &word, 1, next))
MISTAKE(stale_team, shmem_team_sync(disbanded()))
MISTAKE(invalid_team, shmem_team_sync(SHMEM_TEAM_INVALID))
MISTAKE(bad_root, shmem_long_broadcast(SHMEM_TEAM_WORLD, words, words, 1, pes))
MISTAKE(not_a_member, shmem_barrier(1, 0, 1, words))
MISTAKE(bad_free, shmem_free(block + 1))
MISTAKE(unheld_lock, shmem_clear_lock(&word))
MISTAKE(held_lock, shmem_set_lock(&word), shmem_set_lock(&word))
MISTAKE(endless, shmem_long_wait_until(&word, SHMEM_CMP_EQ, 1))
MISTAKE(leaves, printf("last words"), shmem_global_exit(42))
MISTAKE(null_source, shmem_long_fcollect(SHMEM_TEAM_WORLD, words, NULL, 1))

static long many[4][4096];
CASE(other_root) { shmem_long_broadcast(SHMEM_TEAM_WORLD, many[0], many[2], 8, me); }
CASE(other_long_root) { shmem_long_broadcast(SHMEM_TEAM_WORLD, many[0], many[2], 1024, me); }
CASE(other_count) { shmem_long_fcollect(SHMEM_TEAM_WORLD, many[0], many[2], 32 << me); }
CASE(other_long_count) { shmem_long_sum_reduce(SHMEM_TEAM_WORLD, many[0], many[2], 1024 << me); }
CASE(other_memory) { shmem_long_fcollect(SHMEM_TEAM_WORLD, me ? many[0] : malloc(sizeof many), many[2], 1024); }
CASE(collect_past_the_end) { shmem_collectmem(SHMEM_TEAM_WORLD, (char *)shmem_malloc(1 << 20) + (1 << 20) - 8, words, 8); }

static void *gather(void *unused) {
  shmem_long_fcollect(SHMEM_TEAM_WORLD, many[0], many[2], 8);
  return unused;
}

CASE(threads_on_one_team) {
  pthread_t other;
  if (me > 0) shmem_long_wait_until(&word, SHMEM_CMP_NE, 0);
  CHECK(!pthread_create(&other, NULL, gather, NULL));
  gather(NULL);
}

/* These are found by --strict. */
MISTAKE(overrun, shmem_long_put(block + 4, words, 5, next))
MISTAKE(changed_source, shmem_long_put_nbi(&word, words, 1, next), words[0]++, shmem_quiet())
MISTAKE(private_buffer, shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &private, &word, 1))

CASE(costs) {
  for (int i = 0; i < 1000; i++) words[1] += shmem_g(&word, next); /* gets */
  shmem_put(words + 2, words, 2, next); /* put */
  CHECK(words[1] == 0);
}
