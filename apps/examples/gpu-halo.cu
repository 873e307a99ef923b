/* Heat flow on a plate whose rows are spread over the ranks' GPUs, checked against the host.
 *
 * One kernel does a step: each block computes a row, and those at the edges wait for their halo and put
 * their result into the next rank's. The host only launches. Ranks may share a GPU.
 *
 *     nvcc -arch=native gpu-halo.cu $(pkg-config --cflags-only-I --libs-only-L --libs-only-l gasline)
 *     gasline run -n 4 ./a.out
 */
#include <gasline.h>
#include <gasline_device.cuh>
#include <gasnet_mk.h>
#include <stdio.h>

#include <vector>

#define WIDTH 1024
#ifndef ROWS
#define ROWS 128 /* of one rank, without its two halo rows */
#define STEPS 100
#endif

#define OK(call) ((call) ? fprintf(stderr, "%s failed\n", #call), gasnet_exit(1) : (void)0)

/* A rank's device segment. */
struct band {
  float cells[2][ROWS + 2][WIDTH]; /* after the even steps, and the odd */
  uint64_t arrived[2];             /* the steps whose rows have come from above, and from below */
};

static __host__ __device__ float mean_around(const float *cell) {
  return (cell[-WIDTH] + cell[WIDTH] + cell[-1] + cell[1]) * 0.25f;
}

static __global__ void relax(gasline_device_t device, unsigned rank, band *own, band *above, band *below,
                             unsigned step) {
  const unsigned row = blockIdx.x + 1, side = row == ROWS, now = step % 2;
  band *peer = row == 1 ? above : row == ROWS ? below : NULL;
  /* A neighbour's row also shows that it has finished reading the halo that is about to be written. */
  if (peer) gasline_device_wait_block(device, &own->arrived[side], step - 1);
  for (unsigned column = 1 + threadIdx.x; column < WIDTH - 1; column += blockDim.x)
    own->cells[now][row][column] = mean_around(&own->cells[!now][row][column]);
  if (peer)
    gasline_device_put_signal_block(device, side ? rank + 1 : rank - 1, peer->cells[now][side ? 0 : ROWS + 1],
                                    own->cells[now][row], sizeof(float) * WIDTH, &peer->arrived[!side],
                                    GASLINE_SIGNAL_SET, step);
}

/* The same steps on the host, for a whole plate. */
static std::vector<float> reference(std::vector<float> plate) {
  for (int step = 0; step < STEPS; step++) {
    const std::vector<float> old = plate;
    for (size_t at = WIDTH; at < old.size() - WIDTH; at++)
      if (at % WIDTH != 0 && at % WIDTH != WIDTH - 1) plate[at] = mean_around(&old[at]);
  }
  return plate;
}

int main(int argc, char **argv) {
  gex_Client_t client;
  gex_EP_t primordial, endpoint;
  gex_TM_t world;
  OK(gex_Client_Init(&client, &primordial, &world, "HALO", &argc, &argv, 0));
  const gex_Rank_t rank = gex_TM_QueryRank(world), size = gex_TM_QuerySize(world);

  int gpus;
  gex_MK_t kind;
  gex_Segment_t segment;
  gex_MK_Create_args_t args = {};
  OK(cudaGetDeviceCount(&gpus) || cudaSetDevice(rank % gpus));
  args.gex_class = GEX_MK_CLASS_CUDA_UVA;
  args.gex_args.gex_class_cuda_uva.gex_CUdevice = rank % gpus;
  OK(gex_MK_Create(&kind, client, &args, 0));
  OK(gex_Segment_Create(&segment, client, NULL, sizeof(band), kind, 0));
  OK(gex_EP_Create(&endpoint, client, GEX_EP_CAPABILITY_RMA, 0));
  OK(gex_EP_BindSegment(endpoint, segment, 0));
  OK(gex_EP_PublishBoundSegment(world, &endpoint, 1, 0));
  const gex_TM_t tm = gex_TM_Pair(endpoint, 1), from_host = gex_TM_Pair(primordial, 1);
  const auto band_of = [=](gex_Rank_t owner) {
    void *base = NULL;
    if (owner < size) gex_Event_Wait(gex_EP_QueryBoundSegmentNB(tm, owner, &base, NULL, NULL, 0));
    return (band *)base;
  };

  band *own = band_of(rank), *above = band_of(rank - 1), *below = band_of(rank + 1);
  std::vector<float> plate((size * ROWS + 2) * WIDTH);
  for (size_t at = 0; at < plate.size(); at++) plate[at] = at * 7919 % 1009;
  for (auto &cells : own->cells)
    gex_RMA_PutBlocking(from_host, rank, cells, &plate[rank * ROWS * WIDTH], sizeof cells, 0);
  gasline_device_t device;
  cudaStream_t stream;
  OK(gasline_device_open(&device, tm));
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  gex_Event_Wait(gex_Coll_BarrierNB(world, 0));

  const gasnett_tick_t start = gasnett_ticks_now();
  for (unsigned step = 1; step <= STEPS; step++)
    relax<<<ROWS, 256, 0, stream>>>(device, rank, own, above, below, step);
  OK(cudaStreamSynchronize(stream));
  const double each = gasnett_ticks_to_ns(gasnett_ticks_now() - start) / 1e3 / STEPS;
  OK(gasline_device_close(device));
  gex_Event_Wait(gex_Coll_BarrierNB(world, 0));

  if (rank == 0) {
    std::vector<float> found = plate;
    for (gex_Rank_t owner = 0; owner < size; owner++)
      gex_RMA_GetBlocking(from_host, &found[(owner * ROWS + 1) * WIDTH], owner, band_of(owner)->cells[STEPS % 2][1],
                          sizeof(float) * ROWS * WIDTH, 0);
    OK(found != reference(plate));
    printf("%d steps on %u ranks match the host: %.1f us a step\n", STEPS, size, each);
  }
  gex_Event_Wait(gex_Coll_BarrierNB(world, 0));
  gasnet_exit(0);
}
