/* The kernels that the library launches. `make kernels` compiles them to library.ptx. */
#include <gasline/device_queues.h>

enum { THREADS = 256, WARP = 32, BATCH = 64 };

/* Where a GPU can start a kernel early, src/kernel.rs puts the wait for its predecessor here. */
#ifdef __CUDA_ARCH__
#define AFTER_EARLIER_WORK() asm volatile("// after earlier work" ::: "memory")
#else
#define AFTER_EARLIER_WORK()
#endif

/* One block copies `len` bytes, and then signals `flag` unless that is null. */
extern "C" __global__ void copy(void *to, const void *from, gaslinei_word len, gaslinei_word *flag,
                                gaslinei_word action, gaslinei_word value) {
  AFTER_EARLIER_WORK();
  gaslinei_copy<true>(to, from, len, threadIdx.x, THREADS);
  if (!flag) return;
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) gaslinei_signal(flag, action, value);
}

GASLINEI_DEVICE void run_errand(const gaslinei_errand &errand, unsigned index, unsigned threads) {
  if (errand.action != GASLINEI_COPY) {
    if (index == 0) gaslinei_signal((gaslinei_word *)errand.to, errand.action, errand.len);
    return;
  }
  /* Narrow rows are dealt out whole. */
  const unsigned sharing = errand.len > 128 ? threads : 1;
  for (gaslinei_word row = index / sharing; row < errand.rows; row += threads / sharing)
    gaslinei_copy<true>((void *)(errand.to + row * errand.to_stride),
                        (void *)(errand.from + row * errand.from_stride), errand.len,
                        index % sharing, sharing);
}

/* Runs a batch of errands, unless another block has the lock. A warp does each small one. */
GASLINEI_DEVICE void serve(gaslinei_service *service) {
  __shared__ gaslinei_errand batch[BATCH];
  const unsigned index = threadIdx.x;
  gaslinei_word first = 0, count = 0;
  if (index == 0 && !atomicCAS(&service->lock, 0, 1)) {
    const gaslinei_word posted = service->errands->posted;
    __threadfence_system();
    first = gaslinei_load(&service->served);
    count = posted - first < BATCH ? posted - first : gaslinei_word(BATCH);
    if (count == 0) gaslinei_end_errands(service, first);
  }
  if (!(count = gaslinei_block::share(count))) return;
  first = gaslinei_block::share(first);
  if (index < count) batch[index] = gaslinei_read_errand(service, first + index);
  __syncthreads();
  for (unsigned i = 0; i < count; i++) {
    const bool is_large = gaslinei_is_large(batch[i]);
    if (is_large || i % (THREADS / WARP) == index / WARP)
      run_errand(batch[i], is_large ? index : index % WARP, is_large ? THREADS : WARP);
  }
  __threadfence_system();
  __syncthreads();
  if (index == 0) gaslinei_end_errands(service, first + count);
}

/* One block stores `value` at `ready` unless that is null, and runs errands until `word` has reached it. */
extern "C" __global__ void await(gaslinei_service *service, gaslinei_word *ready,
                                 const gaslinei_word *word, gaslinei_word value) {
  AFTER_EARLIER_WORK();
  const bool is_first = threadIdx.x == 0;
  if (is_first) {
    if (ready) __threadfence_system(), gaslinei_store(ready, value);
    atomicAdd(&service->blocks, 1);
  }
  while (gaslinei_block::share(is_first && gaslinei_load(word) < value)) serve(service);
  if (is_first) atomicSub(&service->blocks, 1), __threadfence_system();
}
