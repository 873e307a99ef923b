/* Communication on streams and from kernels. The first argument names a case. nvcc builds this for a
 * GPU, and a C++ compiler for the stand-in. */
#include <gasline.h>
#include <gasline_device.cuh>
#include <gasnet_mk.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <thread>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: not %s\n", __LINE__, #condition), gasnet_exit(1)))
#define OK(call) CHECK((call) == 0)

typedef unsigned char byte;
enum { MIB = 1 << 20, ROOM = 3 * MIB, WORDS = 80000 };

/* Each segment, of either kind, is one of these. */
struct memory {
  uint64_t arrived[2], taken[2], sum, wrong, apart[2];
  byte source[ROOM], inbox[ROOM], fetched[ROOM];
  uint64_t words[WORDS];
};

static gex_TM_t world, to_gpu, to_host, host_to_gpu;
static gex_Rank_t me, ranks, next, previous;
static memory *gpu, *host;
static cudaStream_t stream;

static void barrier() { gex_Event_Wait(gex_Coll_BarrierNB(world, 0)); }

static memory *of(gex_TM_t tm, gex_Rank_t rank) {
  void *base;
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(tm, rank, &base, NULL, NULL, 0));
  return (memory *)base;
}

static bool is_neighbour(gex_Rank_t rank) {
  gex_RankInfo_t *list;
  gex_Rank_t count;
  gex_System_QueryNbrhdInfo(&list, &count, NULL);
  while (count--)
    if (list[count].gex_jobrank == rank) return true;
  return false;
}

static __host__ __device__ byte pattern(size_t at, unsigned seed) { return at * 7 + at / 251 + seed * 13; }

static __global__ void fill(byte *bytes, size_t len, unsigned seed) {
  for (size_t at = threadIdx.x; at < len; at += blockDim.x) bytes[at] = pattern(at, seed);
}

static __global__ void verify(const byte *bytes, size_t len, unsigned seed, uint64_t *wrong) {
  for (size_t at = threadIdx.x; at < len; at += blockDim.x)
    if (bytes[at] != pattern(at, seed)) *wrong = seed;
}

static uint64_t read(const uint64_t *on_device) {
  uint64_t value;
  OK(cudaMemcpyAsync(&value, on_device, 8, cudaMemcpyDefault, stream));
  OK(cudaStreamSynchronize(stream));
  return value;
}

/* Data goes round the ring, and back, and the host waits only at the end. */
static void ring() {
  const size_t sizes[] = {0, 1, 8, 4096, 33001, 2 * MIB + 5};
  memory *there = of(to_gpu, next), *back = of(to_gpu, previous), *far_host = of(to_host, next);
  byte *own;
  OK(cudaMalloc(&own, ROOM));
  uint64_t round = 0;
  for (size_t len : sizes) {
    for (byte *source : {gpu->source, own + 3}) {
      const unsigned seed = ++round * ranks;
      byte *fetched = source == gpu->source ? own + 1 : gpu->fetched;
      fill<<<1, 64, 0, stream>>>(source, len, seed + me);
      OK(gasline_put_on_stream(to_host, next, far_host->inbox + 1, source, len, stream));
      OK(gasline_put_signal_on_stream(to_gpu, next, there->inbox, source, len, there->arrived,
                                      round % 2 ? GEX_OP_ADD : GEX_OP_SET, round % 2 ? 1 : round, stream));
      OK(gasline_signal_wait_on_stream(gpu->arrived, round, stream));
      verify<<<1, 64, 0, stream>>>(gpu->inbox, len, seed + previous, &gpu->wrong);
      OK(gasline_get_on_stream(to_host, fetched, next, far_host->inbox + 1, len, stream));
      verify<<<1, 64, 0, stream>>>(fetched, len, seed + me, &gpu->wrong);
      fill<<<1, 64, 0, stream>>>(fetched, len, 0);
      OK(gasline_get_on_stream(to_gpu, fetched, next, there->inbox, len, stream));
      verify<<<1, 64, 0, stream>>>(fetched, len, seed + me, &gpu->wrong);
      /* This flag is in host memory. */
      OK(gasline_put_signal_on_stream(to_gpu, previous, back->inbox, NULL, 0, of(to_host, previous)->taken,
                                      GEX_OP_ADD, 1, stream));
      OK(gasline_signal_wait_on_stream(host->taken, round, stream));
    }
  }
  CHECK(read(&gpu->wrong) == 0);
}

static __global__ void count(uint64_t *word) { ++*word; }

static void graph() {
  memory *there = of(to_gpu, next);
  cudaGraph_t captured;
  cudaGraphExec_t ready;
  gex_System_SetVerboseErrors(0);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  count<<<1, 1, 0, stream>>>(&gpu->sum);
  const int status = gasline_put_signal_on_stream(to_gpu, next, there->words, &gpu->sum, 8,
                                                  there->arrived, GEX_OP_ADD, 1, stream);
  CHECK(status == (is_neighbour(next) ? GASNET_OK : GASNET_ERR_BAD_ARG));
  OK(cudaStreamEndCapture(stream, &captured));
  OK(cudaGraphInstantiateWithFlags(&ready, captured, 0));
  CHECK(read(&gpu->sum) == 0);
  for (int launch = 0; launch < 10; launch++) OK(cudaGraphLaunch(ready, stream));
  if (is_neighbour(previous)) OK(gasline_signal_wait_on_stream(gpu->arrived, 10, stream));
  CHECK(read(gpu->words) == (is_neighbour(previous) ? 10 : 0) && read(&gpu->sum) == 10);
}

/* Two ranks each start with the thread that waits, and those are of different teams. */
static void threads() {
  const gex_Rank_t peer = me ^ 1;
  gex_TM_t teams[2];
  for (gex_TM_t &team : teams)
    gex_TM_Split(&team, world, 0, me, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  if (peer >= ranks) return barrier();
  auto play = [=](unsigned lane) {
    cudaStream_t own;
    OK(cudaSetDevice(0));
    OK(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
    const bool waits_first = lane == me % 2;
    if (!waits_first) usleep(200000);
    memory *there = of(to_gpu, peer);
    for (uint64_t round = 1; round <= 5; round++) {
      if (waits_first) OK(gasline_signal_wait_on_stream(&gpu->arrived[lane], round, own));
      OK(gasline_put_on_stream(teams[lane], peer, &of(to_host, peer)->words[lane], &gpu->arrived[lane], 8, own));
      OK(gasline_put_signal_on_stream(to_gpu, peer, there->inbox + lane * MIB, gpu->source, 100000,
                                      &there->arrived[lane], GEX_OP_ADD, 1, own));
      if (!waits_first) OK(gasline_signal_wait_on_stream(&gpu->arrived[lane], round, own));
    }
    OK(cudaStreamSynchronize(own));
  };
  std::thread other(play, 1);
  play(0);
  other.join();
  barrier();
  CHECK(host->words[peer % 2] == 5);
}

/* Freeing memory waits for the stream inside the driver, and the rank must still serve its peer. */
static void held_driver() {
  void *spare;
  OK(cudaMalloc(&spare, MIB));
  if (me == 0) OK(gasline_signal_wait_on_stream(gpu->arrived, 1, stream));
  barrier();
  if (me == 0) OK(cudaFree(spare));
  if (me != ranks - 1) return;
  usleep(200000);
  memory *there = of(to_gpu, 0);
  for (size_t at = 0; at < ROOM; at++) host->source[at] = pattern(at, 5);
  gex_RMA_PutBlocking(host_to_gpu, 0, there->inbox, host->source, ROOM, 0);
  gex_RMA_GetBlocking(host_to_gpu, host->fetched, 0, there->inbox, ROOM, 0);
  CHECK(!memcmp(host->source, host->fetched, ROOM));
  gasline_put_signal(host_to_gpu, 0, there->inbox, host->source, 8, there->arrived, GEX_OP_ADD, 1, 0);
}

static __global__ void pass_by_block(gasline_device_t device, memory *own, unsigned rank, memory *there,
                                     size_t len, uint64_t round) {
  gasline_device_put_block(device, rank, there->inbox + 1, own->source, len / 2);
  gasline_device_quiet_block(device);
  gasline_device_put_signal_block(device, rank, there->inbox + 1 + len / 2, own->source + len / 2,
                                  len - len / 2, there->arrived, GASLINE_SIGNAL_SET, round);
  gasline_device_add_block(device, rank, &there->sum, 1);
  gasline_device_quiet_block(device);
  gasline_device_get_block(device, own->fetched, rank, there->inbox + 1, len);
}

static __global__ void wait_by_block(gasline_device_t device, const uint64_t *flag, uint64_t value) {
  gasline_device_wait_block(device, flag, value);
}

/* More words than the queue holds. */
static __global__ void pass_by_thread(gasline_device_t device, memory *own, unsigned rank, memory *there) {
  const unsigned first = blockIdx.x * blockDim.x + threadIdx.x;
  for (uint64_t at = first; at < WORDS; at += gridDim.x * blockDim.x)
    gasline_device_put_value(device, rank, &there->words[at], at + 1);
  gasline_device_add(device, rank, &there->sum, 100);
  gasline_device_quiet(device);
  uint64_t word = 0;
  gasline_device_get(device, &word, rank, &there->words[first], 8);
  if (word != first + 1) own->wrong = 1;
  gasline_device_put_signal(device, rank, &there->words[first], &word, 8, &there->arrived[1],
                            GASLINE_SIGNAL_ADD, 1);
}

static void kernels() {
  static uint64_t words[WORDS];
  for (gex_TM_t tm : {to_host, to_gpu}) {
    gasline_device_t device;
    OK(gasline_device_open(&device, tm));
    memory *there = of(tm, next), *here = of(tm, me);
    uint64_t round = 0;
    for (size_t len : {0, 3, 4096, 100001}) {
      const unsigned seed = ++round * ranks;
      fill<<<1, 64, 0, stream>>>(gpu->source, len, seed + me);
      pass_by_block<<<1, 64, 0, stream>>>(device, gpu, next, there, len, round);
      verify<<<1, 64, 0, stream>>>(gpu->fetched, len, seed + me, &gpu->wrong);
      if (tm == to_gpu) {
        wait_by_block<<<1, 64, 0, stream>>>(device, gpu->arrived, round);
        verify<<<1, 64, 0, stream>>>(gpu->inbox + 1, len, seed + previous, &gpu->wrong);
      }
      CHECK(read(&gpu->wrong) == 0);
      barrier();
    }
    pass_by_thread<<<2, 32, 0, stream>>>(device, gpu, next, there);
    OK(gasline_device_close(device));
    barrier();
    gex_RMA_GetBlocking(tm == to_gpu ? host_to_gpu : world, words, me, here->words, sizeof words, 0);
    for (uint64_t at = 0; at < WORDS; at++) CHECK(words[at] == at + 1);
    CHECK(read(&here->sum) == 6404 && read(&here->arrived[1]) == 64 && read(&gpu->wrong) == 0);
  }
}

static void pointer() {
  byte *inbox = (byte *)gasline_device_pointer(to_gpu, next, of(to_gpu, next)->inbox);
  CHECK(!!inbox == is_neighbour(next) && gasline_device_pointer(to_gpu, me, gpu) == gpu);
  CHECK(!gasline_device_pointer(to_host, next, of(to_host, next)));
  if (inbox) fill<<<1, 64, 0, stream>>>(inbox, 5000, 1 + me);
  OK(cudaStreamSynchronize(stream));
  barrier();
  if (is_neighbour(previous)) verify<<<1, 64, 0, stream>>>(gpu->inbox, 5000, 1 + previous, &gpu->wrong);
  CHECK(read(&gpu->wrong) == 0);
}

static void refusals() {
  memory *there = of(to_gpu, next);
  gex_System_SetVerboseErrors(0);
  CHECK(gasline_put_on_stream(to_gpu, next, there + 1, gpu, 8, stream) == GASNET_ERR_BAD_ARG);
  CHECK(gasline_get_on_stream(to_gpu, (byte *)(gpu + 1) - 4, next, there, 8, stream) == GASNET_ERR_BAD_ARG);
  uint64_t flag = 0;
  CHECK(gasline_signal_wait_on_stream(&flag, 1, stream) == GASNET_ERR_BAD_ARG);
  CHECK(gasline_device_close((gasline_device_t)&flag) == GASNET_ERR_BAD_ARG);
  OK(cudaStreamSynchronize(stream));
}

static __global__ void put_word(gasline_device_t device, unsigned rank, uint64_t *to) {
  gasline_device_put_value(device, rank, to, uint64_t(1));
  gasline_device_quiet(device);
}

static void stray(unsigned rank, uint64_t *to) {
  gasline_device_t device;
  OK(gasline_device_open(&device, to_gpu));
  if (me == 0) put_word<<<1, 1, 0, stream>>>(device, rank, to);
  OK(cudaStreamSynchronize(stream));
}

static void bad_rank() { stray(77, gpu->words); }
static void bad_address() { stray(next, of(to_gpu, next)->words + WORDS); }

int main(int argc, char **argv) {
  gex_Client_t client;
  gex_EP_t primordial, endpoint;
  gex_Segment_t on_host, on_gpu;
  gex_MK_t kind;
  gex_MK_Create_args_t args = {};
  args.gex_class = GEX_MK_CLASS_CUDA_UVA;
  OK(gex_Client_Init(&client, &primordial, &world, "CASES", &argc, &argv, 0));
  me = gex_TM_QueryRank(world), ranks = gex_TM_QuerySize(world);
  next = (me + 1) % ranks, previous = (me + ranks - 1) % ranks;
  OK(gex_Segment_Attach(&on_host, world, 16 * MIB));
  OK(gex_MK_Create(&kind, client, &args, 0));
  OK(gex_Segment_Create(&on_gpu, client, NULL, sizeof(memory), kind, 0));
  OK(gex_EP_Create(&endpoint, client, GEX_EP_CAPABILITY_RMA, 0));
  OK(gex_EP_BindSegment(endpoint, on_gpu, 0));
  OK(gex_EP_PublishBoundSegment(world, &endpoint, 1, 0));
  to_gpu = gex_TM_Pair(endpoint, 1), to_host = gex_TM_Pair(endpoint, 0);
  host_to_gpu = gex_TM_Pair(primordial, 1);
  gpu = of(to_gpu, me), host = of(to_host, me);
  OK(cudaSetDevice(0));
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  barrier();

#define CASE(name) if (!strcmp(argv[1], #name)) name(), barrier(), printf(#name " passed\n");
  CASE(ring) CASE(graph) CASE(threads) CASE(held_driver) CASE(kernels) CASE(pointer)
  CASE(refusals) CASE(bad_rank) CASE(bad_address)
  barrier();
  gasnet_exit(0);
}
