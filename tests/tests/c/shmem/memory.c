/* The heap, global variables, and beginning again. */
#include <sys/resource.h>
#include <sys/wait.h>

#include "cases.h"

static long initialised = 7, zeroed, constructed;
static char vast[1L << 30];

__attribute__((constructor)) static void construct(void) { constructed = 5; }

CASE(pointers) {
  long *const words[] = {&zeroed, shmem_calloc(1, sizeof(long))}, private;
  struct rusage usage;
  CHECK(shmem_g(&initialised, next) == 7 && shmem_g(&constructed, next) == 5);
  CHECK(shmem_addr_accessible(&zeroed, next) && !shmem_addr_accessible(&private, next));
  CHECK(!shmem_ptr(&private, me) && !shmem_ptr(&zeroed, pes) && shmem_ptr(&zeroed, me) == &zeroed);
  for (int area = 0; area < 2; area++) {
    long *const near = shmem_ptr(words[area], next);
    CHECK(!near == (shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) < 0));
    if (near) *near = me + 1;
    else shmem_p(words[area], me + 1, next);
    shmem_barrier_all();
    CHECK(*words[area] == previous + 1);
  }
  shmem_p(vast + sizeof vast - 1, 1, next);
  shmem_barrier_all();
  CHECK(vast[sizeof vast - 1] == 1 && !getrusage(RUSAGE_SELF, &usage) && usage.ru_maxrss < 500 * 1000);
}

CASE(forks) {
  int status, gate[2];
  vast[12345678] = 3;
  zeroed = 1;
  CHECK(!pipe(gate));
  const pid_t child = fork();
  if (child == 0) {
    CHECK(read(gate[0], &status, 1) == 1);
    CHECK(zeroed == 1 && initialised == 7 && vast[12345678] == 3 && vast[99999999] == 0);
    zeroed = initialised = vast[99999999] = 9;
    if (fork() == 0) _exit(zeroed++ != 9);
    exit(wait(&status) < 0 || status || zeroed != 9);
  }
  shmem_barrier_all();
  shmem_p(&zeroed, 2, next);
  shmem_barrier_all();
  CHECK(write(gate[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
  CHECK(zeroed == 2 && initialised == 7 && vast[99999999] == 0);
}

CASE(heap) {
  char *first = shmem_malloc(100), *second = shmem_malloc(100), *aligned;
  CHECK(!shmem_malloc(0) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2, 4) && !shmem_align(24, 8));
  strcpy(first, "kept");
  memset(second, 1, 100);
  CHECK(!shmem_realloc(first, SIZE_MAX / 2) && shmem_realloc(second, 5000) == second);
  first = shmem_realloc(first, 1 << 20);
  CHECK(shmem_g(first + 3, next) == 't');
  shmem_free(second);
  second = shmem_calloc(50, 100);
  for (int i = 0; i < 5000; i += 50) CHECK(shmem_g(second + i, next) == 0);
  for (size_t alignment = 8; alignment <= 16 << 20; alignment *= 8) {
    CHECK((aligned = shmem_align(alignment, 3)) && (uintptr_t)aligned % alignment == 0);
    shmem_p(aligned + 2, 1, next);
    shmem_barrier_all();
    CHECK(aligned[2] == 1);
    aligned[2] = 0;
    shmem_free(aligned);
  }
  for (int round = 0; round < 100; round++) {
    CHECK((aligned = shmem_malloc(400 << 20)));
    shmem_free(aligned);
  }
}

/* For a heap of 1.5 MiB. */
CASE(small_heap) {
  void *all = shmem_malloc(3 << 19);
  CHECK(all && !shmem_malloc(1));
  shmem_p((char *)all + (3 << 19) - 1, 1, next);
  shmem_free(all);
}

CASE(again) {
  int is_initialized;
  shmem_init();
  shmem_finalize();
  long *first = shmem_malloc(8);
  *first = 1;
  shmem_finalize();
  shmem_query_initialized(&is_initialized);
  CHECK(!is_initialized);
  start_pes(0);
  CHECK(_my_pe() == me && _num_pes() == pes);
  first = shmem_calloc(1, 8);
  CHECK(shmem_atomic_fetch_inc(first, next) == 0);
  shfree(first);
}

static int barriers;

void shmem_sync_all(void) {
  barriers++;
  pshmem_sync_all();
}

CASE(interposed) {
  const int before = barriers;
  shmem_sync_all();
  pshmem_sync_all();
  CHECK(barriers == before + 1);
}
