#include "cases.h"

int me, pes, next, previous;

static struct {
  const char *name;
  void (*run)(void);
} cases[64];
static size_t case_count;

void add_case(const char *name, void (*run)(void)) {
  CHECK(case_count < COUNT(cases));
  cases[case_count].name = name;
  cases[case_count++].run = run;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "PE %d: %s:%d: check failed: %s\n", me, file, line, what);
  _exit(99);
}

int main(int count, char **words) {
  int level = SHMEM_THREAD_SINGLE;
  CHECK(count > 1);
  if (!strcmp(words[1], "too_early")) shmem_barrier_all();
  if (strstr(words[1], "threads")) CHECK(!shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level));
  else shmem_init();
  me = shmem_my_pe();
  pes = shmem_n_pes();
  CHECK(pes <= MOST);
  next = (me + 1) % pes;
  previous = (me + pes - 1) % pes;
  for (int word = 1; word < count; word++) {
    size_t index = 0;
    while (strcmp(cases[index].name, words[word])) CHECK(++index < case_count);
    cases[index].run();
    shmem_barrier_all();
    if (me == 0) printf("%s passed\n", words[word]);
  }
  shmem_finalize();
  return 0;
}
