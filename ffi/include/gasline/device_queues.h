/* How kernels and the host pass work to each other, for gasline_device.cuh and the library's own
 * kernels. runtime/core/src/device has the host's side, with the same layouts.
 *
 * *Requests* go from kernels to the progress thread. *Errands* come back: they are the copies and
 * signals that other ranks' transfers need on this GPU. The host cannot do those through the driver
 * while a kernel waits for them, since any thread's cudaFree, or first launch of a kernel, holds the
 * driver's lock until that kernel ends. So whatever waits also runs errands. */
#ifndef GASLINEI_DEVICE_QUEUES_H
#define GASLINEI_DEVICE_QUEUES_H

#if defined __CUDA_ARCH__ && __CUDA_ARCH__ < 700
#error "kernels that communicate need compute capability 7.0; give nvcc -arch=sm_70 or later"
#endif

#define GASLINEI_DEVICE static __device__ __forceinline__
#define GASLINEI_DEVICE_COLD static __device__ __noinline__ __attribute__((unused))

/* A kernel needs the registers of its largest call, however rare, so those loops are kept small. */
#ifdef __CUDA_ARCH__
#define GASLINEI_ROLLED _Pragma("unroll 1")
#else
#define GASLINEI_ROLLED
#endif

typedef unsigned long long gaslinei_word;

enum {
  GASLINEI_ERRANDS = 4096,
  /* A request takes whole units of the ring, and runs on past its end. */
  GASLINEI_UNIT = 64,
  GASLINEI_UNITS = 65536,
  GASLINEI_CHUNK = 32768,
  /* The table of peers is filled up to this length. */
  GASLINEI_LEAST_PEERS = 4096,
  /* What a request or an errand does. A put may have a signal too. */
  GASLINEI_COPY = 0,
  GASLINEI_SET = 1,
  GASLINEI_ADD = 2,
  GASLINEI_GET = 3
};

/* Copies `rows` of `len` bytes; or signals `to` with the value `len`. */
struct gaslinei_errand {
  gaslinei_word to, from, len, rows, to_stride, from_stride, action, unused;
};

/* In host memory. */
struct gaslinei_errands {
  gaslinei_word posted, apart[15], served, apart_too[15];
  gaslinei_errand ring[GASLINEI_ERRANDS];
};

/* In device memory, one for each context. */
struct gaslinei_service {
  volatile gaslinei_errands *errands;
  gaslinei_word served;
  gaslinei_word looks; /* at a large errand, by lone threads that have left it for a block */
  unsigned lock;
  unsigned blocks; /* the library's own, which are running */
};

/* Its data follows it. */
struct alignas(16) gaslinei_request {
  gaslinei_word address, flag, value;
  unsigned rank;
  unsigned short len, action;
};

/* In host memory. Positions count units, and only grow. */
struct gaslinei_requests {
  gaslinei_word completed, released, apart[14];
  /* 2 * (position + 1) once a request is written, and one more once a get's data has been taken. */
  gaslinei_word stamps[GASLINEI_UNITS];
  char ring[GASLINEI_UNITS * GASLINEI_UNIT + GASLINEI_CHUNK + GASLINEI_UNIT];
};

/* A rank's segment, as far as it is mapped. The lengths are 0 where it is not. */
struct alignas(16) gaslinei_peer {
  gaslinei_word base, shift, len, len_for_atomics;
};

/* In device memory. Each rank's gaslinei_peer follows it. */
struct alignas(16) gaslinei_device {
  gaslinei_requests *requests;
  gaslinei_service *service;
  gaslinei_word ranks, apart[13];
  gaslinei_word claimed, apart_too[15];
  gaslinei_word completed, released; /* copies, so that only one thread at a time crosses the bus */
  gaslinei_word lock, apart_again[13];
};

/* The threads that make a call together. */
struct gaslinei_thread {
  GASLINEI_DEVICE unsigned index() { return 0; }
  GASLINEI_DEVICE unsigned size() { return 1; }
  GASLINEI_DEVICE void sync() {}
  GASLINEI_DEVICE gaslinei_word share(gaslinei_word value) { return value; }
};

struct gaslinei_block {
  GASLINEI_DEVICE unsigned index() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
  GASLINEI_DEVICE unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  GASLINEI_DEVICE void sync() { __syncthreads(); }
  /* Gives every thread the first one's value. */
  GASLINEI_DEVICE gaslinei_word share(gaslinei_word value) {
    __shared__ gaslinei_word shared;
    __syncthreads();
    if (index() == 0) shared = value;
    __syncthreads();
    return shared;
  }
};

template <class T> GASLINEI_DEVICE T gaslinei_load(const volatile T *from) { return *from; }
template <class T> GASLINEI_DEVICE void gaslinei_store(volatile T *to, T value) { *to = value; }

struct alignas(16) gaslinei_pair {
  gaslinei_word first, second;
};

GASLINEI_DEVICE gaslinei_pair gaslinei_load(const volatile gaslinei_pair *from) {
  gaslinei_pair pair;
#ifdef __CUDA_ARCH__
  asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(pair.first), "=l"(pair.second) : "l"(from));
#else
  pair.first = from->first, pair.second = from->second;
#endif
  return pair;
}

/* One of `threads` does its share of `count` words. A source that `is_foreign` may have been written
 * by the host or another GPU, so no cache may answer for it. */
template <class Word, bool is_foreign>
GASLINEI_DEVICE void gaslinei_copy_words(char *to, const char *from, gaslinei_word count,
                                         unsigned index, unsigned threads) {
  /* A load across the bus takes a microsecond, so several are under way at once. */
  enum { AT_ONCE = 4 };
  GASLINEI_ROLLED
  for (gaslinei_word first = index; first < count; first += AT_ONCE * threads) {
    Word words[AT_ONCE] = {};
    for (unsigned i = 0; i < AT_ONCE; i++) {
      const Word *word = (const Word *)from + first + i * threads;
      if (first + i * threads < count) words[i] = is_foreign ? gaslinei_load(word) : *word;
    }
    for (unsigned i = 0; i < AT_ONCE; i++)
      if (first + i * threads < count) ((Word *)to)[first + i * threads] = words[i];
  }
}

template <bool is_foreign>
GASLINEI_DEVICE void gaslinei_copy(void *destination, const void *source, gaslinei_word len,
                                   unsigned index, unsigned threads) {
  char *to = (char *)destination;
  const char *from = (const char *)source;
  const gaslinei_word both = (gaslinei_word)to | (gaslinei_word)from;
  gaslinei_word done = 0;
  if (both % 16 == 0 && len >= 16) {
    gaslinei_copy_words<gaslinei_pair, is_foreign>(to, from, len / 16, index, threads);
    done = len - len % 16;
  } else if (both % 8 == 0 && len >= 8) {
    gaslinei_copy_words<gaslinei_word, is_foreign>(to, from, len / 8, index, threads);
    done = len - len % 8;
  } else if (both % 4 == 0) {
    gaslinei_copy_words<unsigned, is_foreign>(to, from, len / 4, index, threads);
    done = len - len % 4;
  }
  gaslinei_copy_words<char, is_foreign>(to + done, from + done, len - done, index, threads);
}

GASLINEI_DEVICE void gaslinei_signal(gaslinei_word *flag, unsigned action, gaslinei_word value) {
  if (action == GASLINEI_ADD) atomicAdd_system(flag, value);
  else gaslinei_store(flag, value);
}

GASLINEI_DEVICE gaslinei_errand gaslinei_read_errand(gaslinei_service *service, gaslinei_word number) {
  const volatile gaslinei_pair *from =
      (const volatile gaslinei_pair *)&service->errands->ring[number % GASLINEI_ERRANDS];
  const gaslinei_pair a = gaslinei_load(from), b = gaslinei_load(from + 1),
                      c = gaslinei_load(from + 2), d = gaslinei_load(from + 3);
  return {a.first, a.second, b.first, b.second, c.first, c.second, d.first, 0};
}

GASLINEI_DEVICE bool gaslinei_is_large(const gaslinei_errand &errand) {
  return errand.action == GASLINEI_COPY && errand.len * errand.rows > 2048;
}

/* A lone thread's copy, in as few registers as can be. */
GASLINEI_DEVICE void gaslinei_copy_alone(char *to, const char *from, gaslinei_word len) {
  const char *end = from + len;
  GASLINEI_ROLLED
  while (from != end) {
    if (((gaslinei_word)to | (gaslinei_word)from) % 8 || end - from < 8) *to++ = gaslinei_load(from++);
    else *(gaslinei_word *)to = gaslinei_load((const gaslinei_word *)from), to += 8, from += 8;
  }
}

/* For the holder of the lock, whose errands' data has been fenced. */
GASLINEI_DEVICE void gaslinei_end_errands(gaslinei_service *service, gaslinei_word served) {
  if (served != gaslinei_load(&service->served)) {
    gaslinei_store(&service->looks, 0ULL);
    gaslinei_store(&service->served, served);
    service->errands->served = served;
    __threadfence_system();
  }
  atomicExch(&service->lock, 0);
}

/* Runs errands on one thread. A block is a hundred times faster at a large one, so that is left for
 * a millisecond or so, in which the host can launch one. */
GASLINEI_DEVICE void gaslinei_serve_alone(gaslinei_service *service) {
  if (gaslinei_load(&service->blocks) || gaslinei_load(&service->lock) ||
      atomicCAS(&service->lock, 0, 1))
    return;
  const gaslinei_word posted = service->errands->posted;
  __threadfence_system();
  gaslinei_word next = gaslinei_load(&service->served);
  GASLINEI_ROLLED
  for (; next < posted; next++) {
    gaslinei_errand errand = gaslinei_read_errand(service, next);
    if (gaslinei_is_large(errand) && atomicAdd(&service->looks, 1ULL) < 300) break;
    if (errand.action != GASLINEI_COPY) gaslinei_signal((gaslinei_word *)errand.to, errand.action, errand.len);
    GASLINEI_ROLLED
    for (; errand.rows; errand.rows--, errand.to += errand.to_stride, errand.from += errand.from_stride)
      gaslinei_copy_alone((char *)errand.to, (const char *)errand.from, errand.len);
    __threadfence_system();
  }
  gaslinei_end_errands(service, next);
}

/* Waits until `copy`, which is one of the device's two, has reached `position`. */
GASLINEI_DEVICE void gaslinei_await(gaslinei_device *device, const gaslinei_word *copy,
                                    gaslinei_word position) {
  while (gaslinei_load(copy) < position) {
    if (gaslinei_load(&device->lock) || atomicCAS(&device->lock, 0ULL, 1ULL)) {
      __nanosleep(500);
      continue;
    }
    const gaslinei_pair both = gaslinei_load((gaslinei_pair *)device->requests);
    __threadfence_system();
    gaslinei_store(&device->completed, both.first);
    gaslinei_store(&device->released, both.second);
    __threadfence();
    atomicExch(&device->lock, 0ULL);
    gaslinei_serve_alone(device->service);
  }
  __threadfence_system();
}

/* Queues a request of at most one chunk. A get returns when `data` has it. */
template <class Group>
GASLINEI_DEVICE void gaslinei_post(gaslinei_device *device, gaslinei_request request, void *data) {
  const bool is_first = Group::index() == 0, is_get = request.action == GASLINEI_GET;
  const gaslinei_word units = (sizeof request + request.len + GASLINEI_UNIT - 1) / GASLINEI_UNIT;
  gaslinei_word position = 0;
  if (is_first) {
    position = atomicAdd(&device->claimed, units);
    if (position + units > gaslinei_load(&device->released) + GASLINEI_UNITS)
      gaslinei_await(device, &device->released, position + units - GASLINEI_UNITS);
  }
  position = Group::share(position);
  gaslinei_word *stamp = &device->requests->stamps[position % GASLINEI_UNITS];
  gaslinei_request *place =
      (gaslinei_request *)&device->requests->ring[position % GASLINEI_UNITS * GASLINEI_UNIT];
  if (is_first) *place = request;
  if (!is_get) gaslinei_copy<false>(place + 1, data, request.len, Group::index(), Group::size());
  __threadfence_system();
  Group::sync();
  if (is_first) gaslinei_store(stamp, 2 * (position + 1));
  if (!is_get) return;
  if (is_first) gaslinei_await(device, &device->completed, position + units);
  Group::sync();
  gaslinei_copy<true>(data, place + 1, request.len, Group::index(), Group::size());
  __threadfence_system();
  Group::sync();
  if (is_first) gaslinei_store(stamp, 2 * (position + 1) + 1);
}

/* Queues a transfer of any length. Only its last request has the signal, once the rest are complete. */
template <class Group>
GASLINEI_DEVICE_COLD void gaslinei_transfer(gaslinei_device *device, gaslinei_request request,
                                            char *data, gaslinei_word len) {
  const unsigned short action = request.action;
  const bool is_cut = len > GASLINEI_CHUNK;
  request.len = GASLINEI_CHUNK;
  request.action = action == GASLINEI_GET ? GASLINEI_GET : GASLINEI_COPY;
  for (; len > GASLINEI_CHUNK; len -= GASLINEI_CHUNK) {
    gaslinei_post<Group>(device, request, data);
    data += GASLINEI_CHUNK, request.address += GASLINEI_CHUNK;
  }
  if (is_cut && action != request.action && Group::index() == 0)
    gaslinei_await(device, &device->completed, gaslinei_load(&device->claimed));
  request.len = (unsigned short)len, request.action = action;
  gaslinei_post<Group>(device, request, data);
}

#endif
