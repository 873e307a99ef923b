// The generic forms in C++.
extern "C" {
#include <shmem.h>
}
#include <cstdio>

int main() {
  static double value, sum;
  static unsigned flag;
  shmem_init();
  const int next = (shmem_my_pe() + 1) % shmem_n_pes();
  shmem_p(&value, 2, next);
  shmem_fence();
  shmem_atomic_or(SHMEM_CTX_DEFAULT, &flag, 4, next);
  shmem_wait_until_all(&flag, 1, NULL, SHMEM_CMP_EQ, 4);
  shmem_sum_reduce(SHMEM_TEAM_WORLD, &sum, &value, 1);
  static uint64_t signal;
  shmem_signal_add(SHMEM_CTX_DEFAULT, &signal, 1, next);
  shmem_sync(SHMEM_TEAM_WORLD);
  std::printf("sum %g\n", sum);
  shmem_finalize();
}
