/* The benchmark's kernels. `make kernels` compiles them to kernels.ptx. */
#include <gasline_device.cuh>

typedef unsigned long long word;

/* One block sets `count` words to `value`, and then puts them if it has a `device`. */
extern "C" __global__ void step(word *data, word count, word value, gasline_device_t device, word *to) {
  for (word i = threadIdx.x; i < count; i += blockDim.x) data[i] = value;
  if (device) gasline_device_put_block(device, 0, to, data, sizeof(word) * count);
}

/* Stores `value` to `count` scattered places among `mask + 1`; with no `device`, in its own memory. */
extern "C" __global__ void scatter(word *to, word mask, word count, word value, gasline_device_t device) {
  for (word i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    word *place = to + (i * 0x9E3779B1 & mask);
    if (device) gasline_device_put_value(device, 0, place, value);
    else *place = value;
  }
}

extern "C" __global__ void quiet(gasline_device_t device) { gasline_device_quiet_block(device); }
