/* A stand-in for libcuda.so.1 that needs no GPU, and is stricter than the real one.
 *
 * Device addresses fault when the host touches them. A copy runs only when its stream has been
 * asked about a few times, so a result that is used early is wrong. A call with no context or the
 * wrong one is rejected and reported on standard error.
 *
 * GASLINE_TEST_CUDA_LACKS takes any of the words devices, ipc, pinning and dma-buf. With
 * GASLINE_TEST_KERNELS set, the host can touch device addresses, so that kernels.cc can run kernels. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
       INVALID_CONTEXT = 201, NOT_READY = 600, ALREADY_REGISTERED = 712, NOT_SUPPORTED = 801 };
enum { DEVICES = 2, CAPACITY = 256 << 20, PAGE = 4096, RANGES = 512, MAX_PITCH = 1 << 20 };

struct context { int device, made; };

/* Device memory, or with no `bytes` a page-locked host range. */
struct range {
  char *base, *bytes;
  size_t len;
  struct context *context;
  int file, imported;
};

struct handle { int process, file; size_t len; char rest[48]; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct context primaries[DEVICES] = {{0, 0}, {1, 0}};
static struct range ranges[RANGES];
static size_t allocated;
static atomic_int initialised;
static int pageable_copies;
static __thread struct context *stack[8];
static __thread int depth;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock)
#define CURRENT (depth ? stack[depth - 1] : NULL)
#define REQUIRE(condition, status) \
  if (!(condition)) return fprintf(stderr, "stand-in: %s: not %s\n", __func__, #condition), status
#define IN_CONTEXT REQUIRE(CURRENT, INVALID_CONTEXT); LOCKED

static int lacks(const char *feature) {
  const char *list = getenv("GASLINE_TEST_CUDA_LACKS");
  return list && strstr(list, feature);
}

static struct range *find(const char *address) {
  for (struct range *range = ranges; range < ranges + RANGES; range++)
    if (range->base && address >= range->base && address < range->base + range->len) return range;
  return NULL;
}

static int add(struct range new_range) {
  for (struct range *range = ranges; range < ranges + RANGES; range++)
    if (!range->base) return *range = new_range, 0;
  return OUT_OF_MEMORY;
}

/* The page before an allocation's bytes counts the processes that have imported it. */
static atomic_int *importers(struct range *range) { return (atomic_int *)(range->bytes - PAGE); }

static int map(char **address, int file, size_t len, int imported) {
  char *bytes = mmap(NULL, PAGE + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  *address = getenv("GASLINE_TEST_KERNELS")
                 ? bytes + PAGE
                 : mmap(NULL, len + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(bytes != MAP_FAILED && *address != MAP_FAILED, OUT_OF_MEMORY);
  return add((struct range){*address, bytes + PAGE, len, CURRENT, file, imported});
}

static int unmap(struct range *range) {
  munmap(range->bytes - PAGE, PAGE + range->len);
  if (range->base != range->bytes) munmap(range->base, range->len + PAGE);
  range->base = NULL;
  return close(range->file);
}

#include "streams.c"

/* What the tests ask. */
long stand_in_count(const char *what) {
  LOCKED;
  long pinned = 0, imports = 0;
  for (struct range *range = ranges; range < ranges + RANGES; range++) {
    if (range->base && !range->bytes) pinned += range->len;
    imports += range->base && range->imported;
  }
  if (!strcmp(what, "contexts")) return primaries[0].made + primaries[1].made;
  if (!strcmp(what, "streams")) return streams;
  if (!strcmp(what, "copies")) return copies;
  if (!strcmp(what, "pageable copies")) return pageable_copies;
  if (!strcmp(what, "pinned")) return pinned;
  if (!strcmp(what, "imports")) return imports;
  abort();
}

/* Where device memory really is, for the stand-ins of adapters; or null if it is none. */
char *stand_in_bytes(const char *address) {
  LOCKED;
  struct range *range = find(address);
  return range && range->bytes ? range->bytes + (address - range->base) : NULL;
}

int cuInit(unsigned flags) {
  initialised = !flags && !lacks("devices");
  return initialised ? 0 : NO_DEVICE;
}

int cuGetErrorName(int status, const char **name) {
  *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_STAND_IN";
  return 0;
}

int cuDeviceGetCount(int *count) {
  REQUIRE(initialised, NOT_INITIALIZED);
  return *count = DEVICES, 0;
}

int cuDeviceGetName(char *name, int len, int device) {
  return snprintf(name, len, "Stand-in %d", device), 0;
}

int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 'a' + device, 16), 0; }

int cuDevicePrimaryCtxRetain(struct context **context, int device) {
  REQUIRE(initialised && device >= 0 && device < DEVICES, INVALID_VALUE);
  LOCKED;
  *context = &primaries[device];
  return (*context)->made = 1, 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  LOCKED;
  return *flags = 0, *active = primaries[device].made, 0;
}

int cuCtxGetCurrent(struct context **context) { return *context = CURRENT, 0; }

int cuCtxPushCurrent_v2(struct context *context) {
  REQUIRE(context && context->made && depth < 8, INVALID_CONTEXT);
  return stack[depth++] = context, 0;
}

int cuCtxPopCurrent_v2(struct context **context) {
  REQUIRE(depth, INVALID_CONTEXT);
  return *context = stack[--depth], 0;
}

int cuCtxCreate_v2(struct context **context, unsigned flags, int device) {
  *context = malloc(sizeof **context);
  **context = (struct context){device, !flags};
  return cuCtxPushCurrent_v2(*context);
}

int cuThreadExchangeStreamCaptureMode(int *mode) { return *mode = 0; }

int cuMemAlloc_v2(char **address, size_t len) {
  IN_CONTEXT;
  if (len > CAPACITY - allocated) return OUT_OF_MEMORY;
  int file = memfd_create("stand-in", MFD_CLOEXEC);
  REQUIRE(len && !ftruncate(file, PAGE + len) && !map(address, file, len, 0), INVALID_VALUE);
  memset(find(*address)->bytes, 0xDD, len < PAGE ? len : PAGE);
  return allocated += len, 0;
}

int cuMemFree_v2(char *address) {
  IN_CONTEXT;
  struct range *range = find(address);
  REQUIRE(range && range->base == address && range->bytes && !range->imported, INVALID_VALUE);
  REQUIRE(*importers(range) == 0, INVALID_VALUE);
  wait_for_kernels();
  allocated -= range->len;
  return unmap(range);
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
  IN_CONTEXT;
  return *free_bytes = CAPACITY - allocated, *total = CAPACITY, 0;
}

int cuMemHostRegister_v2(char *address, size_t len, unsigned flags) {
  IN_CONTEXT;
  if (lacks("pinning") || !flags) return OUT_OF_MEMORY;
  if (find(address) || find(address + len - 1)) return ALREADY_REGISTERED;
  return add((struct range){address, NULL, len, CURRENT, -1, 0});
}

int cuMemHostUnregister(char *address) {
  IN_CONTEXT;
  struct range *range = find(address);
  REQUIRE(range && range->base == address && !range->bytes, INVALID_VALUE);
  return range->base = NULL, 0;
}

int cuMemHostGetDevicePointer_v2(char **on_device, char *address, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(!flags && find(address) && !find(address)->bytes, INVALID_VALUE);
  return *on_device = address, 0;
}

/* The "dma-buf" is the allocation's file, and starts at the descriptor's position. */
int cuMemGetHandleForAddressRange(int *file, char *address, size_t len, int type, uint64_t flags) {
  IN_CONTEXT;
  if (lacks("dma-buf")) return NOT_SUPPORTED;
  struct range *range = find(address);
  REQUIRE(range && range->bytes && type == 1 && !flags, INVALID_VALUE);
  REQUIRE(((uintptr_t)address | len) % PAGE == 0, INVALID_VALUE);
  char path[64];
  sprintf(path, "/proc/self/fd/%d", range->file);
  *file = open(path, O_RDWR | O_CLOEXEC);
  return lseek(*file, PAGE + (address - range->base), SEEK_SET) < 0;
}

int cuPointerGetAttributes(unsigned count, const int *names, void **values, char *address) {
  IN_CONTEXT;
  struct range *range = find(address);
  for (unsigned i = 0; range && i < count; i++) switch (names[i]) {
    case 1: *(struct context **)values[i] = range->context; break;
    case 2: *(int *)values[i] = range->bytes ? 2 : 1; break;
    case 9: *(int *)values[i] = range->context->device; break;
    case 11: *(char **)values[i] = range->base; break;
    case 12: *(size_t *)values[i] = range->len; break;
    default: return INVALID_VALUE;
  }
  return 0;
}

int cuPointerSetAttribute(const int *value, int name, char *address) {
  IN_CONTEXT;
  REQUIRE(*value == 1 && name == 6 && find(address), INVALID_VALUE);
  return 0;
}

int cuIpcGetMemHandle(struct handle *handle, char *address) {
  IN_CONTEXT;
  struct range *range = find(address);
  REQUIRE(range && range->base == address && range->context == CURRENT, INVALID_VALUE);
  /* The address makes the handle of a later allocation differ. */
  *handle = (struct handle){getpid(), range->file, range->len, {0}};
  return memcpy(handle->rest, &address, sizeof address), 0;
}

int cuIpcOpenMemHandle_v2(char **address, struct handle handle, unsigned flags) {
  IN_CONTEXT;
  if (lacks("ipc")) return NOT_SUPPORTED;
  char path[64];
  sprintf(path, "/proc/%d/fd/%d", handle.process, handle.file);
  REQUIRE(flags == 1 && handle.process != getpid(), INVALID_VALUE);
  REQUIRE(!map(address, open(path, O_RDWR | O_CLOEXEC), handle.len, 1), INVALID_VALUE);
  ++*importers(find(*address));
  return 0;
}

int cuIpcCloseMemHandle(char *address) {
  IN_CONTEXT;
  struct range *range = find(address);
  REQUIRE(range && range->base == address && range->imported, INVALID_VALUE);
  --*importers(range);
  return unmap(range);
}
