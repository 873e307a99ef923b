/* Enough of CUDA C for a C++ compiler to build the kernels and programs of the tests, on the stand-in.
 *
 * A kernel runs on one thread of the host. Its blocks run one after another, and the threads of a block
 * take turns at each barrier. So this checks the protocols, and nothing of a GPU's memory order. */
#pragma once
#include <cstddef>
#include <cstring>
#include <functional>
#include <unistd.h>

#define __global__
#define __device__
#define __host__
#define __noinline__
#define __forceinline__ inline
#define __shared__ static thread_local

struct dim3 { unsigned x, y, z; };
extern thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { usleep(20); }
template <class T> T __ldg(const T *from) { return *from; }
template <class T, class U> T atomicAdd(T *to, U by) { return __atomic_fetch_add(to, by, __ATOMIC_SEQ_CST); }
template <class T, class U> T atomicAdd_system(T *to, U by) { return atomicAdd(to, by); }
template <class T, class U> T atomicSub(T *to, U by) { return atomicAdd(to, -T(by)); }
template <class T, class U> T atomicExch(T *to, U value) {
  return __atomic_exchange_n(to, value, __ATOMIC_SEQ_CST);
}
/* Each loop that waits tries a lock, so this is where it lets the host's other threads run. */
template <class T, class U> T atomicCAS(T *to, U old, U value) {
  return usleep(20), __sync_val_compare_and_swap(to, old, value);
}

typedef struct stream *cudaStream_t;
typedef struct list *cudaGraph_t, *cudaGraphExec_t;
typedef int cudaError_t;
enum { cudaSuccess, cudaStreamNonBlocking, cudaMemcpyDefault, cudaStreamCaptureModeGlobal };

extern "C" {
int cuInit(unsigned), cuDeviceGetCount(int *), cuDevicePrimaryCtxRetain(void **, int);
int cuCtxPushCurrent_v2(void *), cuMemAlloc_v2(void *, size_t), cuMemFree_v2(void *);
int cuStreamCreateWithPriority(cudaStream_t *, unsigned, int), cuStreamSynchronize(cudaStream_t);
int cuMemcpyAsync(void *, const void *, size_t, cudaStream_t);
int stand_in_launch(cudaStream_t, void (*)(void *), void *), stand_in_load();
cudaGraph_t stand_in_capture(cudaStream_t);
int stand_in_replay(cudaGraph_t, cudaStream_t);
}

inline int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
inline int cudaSetDevice(int device) {
  void *context;
  return cuInit(0) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxPushCurrent_v2(context);
}
inline const char *cudaGetErrorString(int) { return "an error of the stand-in"; }
template <class T> int cudaMalloc(T **address, size_t len) { return cuMemAlloc_v2(address, len); }
inline int cudaFree(void *address) { return cuMemFree_v2(address); }
inline int cudaStreamCreateWithFlags(cudaStream_t *stream, int) {
  return cuStreamCreateWithPriority(stream, 1, 0);
}
inline int cudaStreamSynchronize(cudaStream_t stream) { return cuStreamSynchronize(stream); }
inline int cudaMemcpyAsync(void *to, const void *from, size_t len, int, cudaStream_t stream) {
  return cuMemcpyAsync(to, from, len, stream);
}
inline int cudaStreamBeginCapture(cudaStream_t stream, int) { return !!stand_in_capture(stream); }
inline int cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  return !(*graph = stand_in_capture(stream));
}
inline int cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, int) {
  return *ready = graph, 0;
}
inline int cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return stand_in_replay(graph, stream);
}

int launch_grid(unsigned blocks, unsigned threads, cudaStream_t stream, std::function<void()> body);

/* The tests rewrite `kernel<<<blocks, threads, 0, stream>>>` as `kernel % chevrons(...)`. */
template <class Call> struct Launch {
  unsigned blocks, threads;
  cudaStream_t stream;
  Call call;
  template <class Kernel> friend void operator%(Kernel kernel, Launch launch) {
    if (launch_grid(launch.blocks, launch.threads, launch.stream, [=] { launch.call(kernel); })) abort();
  }
};

inline auto chevrons(unsigned blocks, unsigned threads, int, cudaStream_t stream) {
  return [=](auto... arguments) {
    auto call = [=](auto kernel) { kernel(arguments...); };
    return Launch<decltype(call)>{blocks, threads, stream, call};
  };
}
