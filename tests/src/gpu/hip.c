/* A stand-in for libamdhip64.so, over that for CUDA. HIP's own headers give each call its type and
 * each constant its value. It is not the driver, nor the hardware. */
#include "driver.c"

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

_Static_assert(hipErrorInvalidValue == 0 + INVALID_VALUE && hipErrorOutOfMemory == 0 + OUT_OF_MEMORY &&
                   hipErrorNotInitialized == 0 + NOT_INITIALIZED && hipErrorNoDevice == 0 + NO_DEVICE &&
                   hipErrorNotReady == 0 + NOT_READY && hipErrorNotSupported == 0 + NOT_SUPPORTED,
               "the statuses that are told apart are CUDA's");
_Static_assert(sizeof(hipIpcMemHandle_t) == sizeof(struct handle), "a handle has 64 bytes");

/* A thread always has a device, which is the first until it sets another. */
#define AS(call) { return depth || !hipSetDevice(0) ? (hipError_t)(call) : hipErrorNotInitialized; }
#define STREAM ((struct stream *)stream)

hipError_t hipInit(unsigned flags) { return cuInit(flags); }
hipError_t hipRuntimeGetVersion(int *version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
hipError_t hipSetDevice(int device) { return depth = 1, cuDevicePrimaryCtxRetain(stack, device); }
hipError_t hipGetDevice(int *device) AS((*device = CURRENT->device, 0))

const char *hipGetErrorName(hipError_t status) {
  return status == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorStandIn";
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device) AS(cuDeviceGetName(name, len, device))
hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) AS(cuDeviceGetUuid(uuid->bytes, device))
hipError_t hipDeviceSynchronize(void) AS(cuCtxSynchronize())
hipError_t hipDeviceGetStreamPriorityRange(int *least, int *greatest)
    AS(cuCtxGetStreamPriorityRange(least, greatest))
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode)
    AS(cuThreadExchangeStreamCaptureMode((int *)mode))

hipError_t hipMalloc(void **address, size_t len) AS(cuMemAlloc_v2((char **)address, len))
hipError_t hipFree(void *address) AS(cuMemFree_v2(address))
hipError_t hipMemGetInfo(size_t *left, size_t *total) AS(cuMemGetInfo_v2(left, total))
hipError_t hipHostRegister(void *address, size_t len, unsigned flags)
    AS(cuMemHostRegister_v2(address, len, flags == (hipHostRegisterPortable | hipHostRegisterMapped)))
hipError_t hipHostUnregister(void *address) AS(cuMemHostUnregister(address))
hipError_t hipHostGetDevicePointer(void **on_device, void *address, unsigned flags)
    AS(cuMemHostGetDevicePointer_v2((char **)on_device, address, flags))

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute name, hipDeviceptr_t address) {
  LOCKED;
  struct range *range = find(address);
  if (!range) return hipErrorInvalidValue;
  switch (name) {
    case HIP_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return *(unsigned *)value = range->bytes ? hipMemoryTypeDevice : hipMemoryTypeHost, hipSuccess;
    case HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return *(int *)value = range->context->device, hipSuccess;
    case HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR: return *(char **)value = range->base, hipSuccess;
    case HIP_POINTER_ATTRIBUTE_RANGE_SIZE: return *(size_t *)value = range->len, hipSuccess;
    default: return fprintf(stderr, "stand-in: HIP lacks attribute %d\n", name), hipErrorNotSupported;
  }
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *address)
    AS(cuIpcGetMemHandle((struct handle *)handle, address))
hipError_t hipIpcCloseMemHandle(void *address) AS(cuIpcCloseMemHandle(address))
hipError_t hipIpcOpenMemHandle(void **address, hipIpcMemHandle_t handle, unsigned flags) {
  struct handle same;
  memcpy(&same, &handle, sizeof same);
  AS(flags == hipIpcMemLazyEnablePeerAccess ? cuIpcOpenMemHandle_v2((char **)address, same, 1)
                                            : INVALID_VALUE)
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority)
    AS(cuStreamCreateWithPriority((struct stream **)stream, flags == hipStreamNonBlocking, priority))
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *state)
    AS(cuStreamIsCapturing(STREAM, (int *)state))
hipError_t hipStreamWaitValue64(hipStream_t stream, void *word, uint64_t value, unsigned test, uint64_t mask)
    AS(cuStreamWaitValue64_v2(STREAM, word, value, test != hipStreamWaitValueGte || ~mask))
hipError_t hipStreamWriteValue64(hipStream_t stream, void *word, uint64_t value, unsigned flags)
    AS(cuStreamWriteValue64_v2(STREAM, word, value, flags))
hipError_t hipStreamDestroy(hipStream_t stream) AS(cuStreamDestroy_v2(STREAM))
hipError_t hipStreamQuery(hipStream_t stream) AS(cuStreamQuery(STREAM))
hipError_t hipStreamSynchronize(hipStream_t stream) AS(cuStreamSynchronize(STREAM))

hipError_t hipMemcpyAsync(void *to, const void *from, size_t len, hipMemcpyKind kind, hipStream_t stream)
    AS(kind == hipMemcpyDefault ? cuMemcpyAsync(to, from, len, STREAM) : INVALID_VALUE)
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t len, hipStream_t stream)
    AS(cuMemcpyAsync(to, from, len, STREAM))
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t len, hipStream_t stream)
    AS(cuMemsetD8Async(to, byte, len, STREAM))
hipError_t hipMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                            size_t height, hipMemcpyKind kind, hipStream_t stream) {
  const int unified = kind == hipMemcpyDefault ? 4 : 0;
  const struct copy2d rows = {{.kind = unified, .device = (char *)from, .pitch = from_pitch},
                              {.kind = unified, .device = to, .pitch = to_pitch}, width, height};
  AS(cuMemcpy2DAsync_v2(&rows, STREAM))
}
