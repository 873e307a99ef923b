/* Each PE puts its number into a global variable of the next. */
#include <shmem.h>
#include <stdio.h>

static int inbox;

int main(void) {
  shmem_init();
  const int me = shmem_my_pe(), pes = shmem_n_pes();
  shmem_int_p(&inbox, me, (me + 1) % pes);
  shmem_barrier_all();
  printf("PE %d of %d heard from PE %d\n", me, pes, inbox);
  shmem_finalize();
  return 0;
}
