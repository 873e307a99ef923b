/* The CUDA memory kind. These cases need a driver, which may be the stand-in. */
#include "client.h"

CASE(cuda_kind) {
  enum { SIZE = MIB + 24 };
  gex_MK_Create_args_t args = {.gex_class = GEX_MK_CLASS_CUDA_UVA};
  gex_MK_t kind;
  gex_EP_t eps[2];
  gex_Segment_t whole, part;
  CHECK(GASNET_HAVE_MK_CLASS_CUDA_UVA && GASNET_HAVE_MK_CLASS_MULTIPLE);
  OK(gex_MK_Create(&kind, client, &args, 0));
  OK(gex_Segment_Create(&whole, client, NULL, 3 * SIZE, kind, 0));
  /* To the library, this second segment is memory of the client's. */
  char *mine = gex_Segment_QueryAddr(whole);
  OK(gex_Segment_Create(&part, client, mine + 2 * SIZE, SIZE, kind, 0));
  for (int i = 0; i < 2; i++) {
    OK(gex_EP_Create(&eps[i], client, GEX_EP_CAPABILITY_RMA | GEX_EP_CAPABILITY_VIS, 0));
    OK(gex_EP_BindSegment(eps[i], i ? part : whole, 0));
  }
  OK(gex_EP_PublishBoundSegment(world, eps, 2, 0));

  /* Host to device, device to device and device to host, one rank further each time. */
  gex_TM_t up = gex_TM_Pair(endpoint, 1), across = gex_TM_Pair(eps[0], 2);
  fill(here, SIZE, me);
  gex_RMA_PutNBI(up, next, segment_of(up, next), here, SIZE, GEX_EVENT_NOW, 0);
  memset(here, 0, SIZE);
  gex_NBI_Wait(GEX_EC_ALL, 0);
  barrier();
  gex_Event_Wait(gex_RMA_PutNB(across, next, segment_of(across, next), mine, SIZE, GEX_EVENT_DEFER, 0));
  barrier();
  gex_RMA_PutBlocking(gex_TM_Pair(eps[1], 0), next, there, mine + 2 * SIZE, SIZE, 0);
  barrier();
  CHECK(holds(here, SIZE, (me + 3 * ranks - 3) % ranks));

  gex_RMA_GetBlocking(gex_TM_Pair(eps[0], 0), mine + SIZE, me, here, SIZE, 0);
  CHECK(gex_RMA_GetBlockingVal(up, me, mine + 2 * SIZE - 1, 1, 0) == (uint8_t)here[SIZE - 1]);
  ptrdiff_t packed[] = {1}, spread[] = {1000};
  size_t count[] = {100};
  gex_VIS_StridedGetBlocking(up, here + SIZE, packed, me, mine + SIZE, spread, 1, count, 1, 0);
  for (int i = 0; i < 100; i++) CHECK(here[SIZE + i] == here[1000 * i]);

  gex_MK_t other;
  gex_Segment_t refused;
  gex_System_SetVerboseErrors(0);
  CHECK(gex_Segment_Create(&refused, client, NULL, (size_t)1 << 50, kind, 0) == GASNET_ERR_RESOURCE);
  CHECK(gex_Segment_Create(&refused, client, here, SIZE, kind, 0) == GASNET_ERR_BAD_ARG);
  args.gex_args.gex_class_cuda_uva.gex_CUdevice = 99;
  CHECK(gex_MK_Create(&other, client, &args, 0) == GASNET_ERR_BAD_ARG);
  barrier();
  gex_Segment_Destroy(part, 0);
  gex_Segment_Destroy(whole, 0);
  gex_MK_Destroy(kind, 0);
  CHECK(gex_Segment_Create(&refused, client, NULL, SIZE, kind, 0) == GASNET_ERR_BAD_ARG);
}

CASE(cuda_stray_pointer) {
  gex_MK_Create_args_t args = {.gex_class = GEX_MK_CLASS_CUDA_UVA};
  gex_MK_t kind;
  gex_EP_t ep;
  gex_Segment_t device;
  OK(gex_MK_Create(&kind, client, &args, 0));
  OK(gex_Segment_Create(&device, client, NULL, 8, kind, 0));
  OK(gex_EP_Create(&ep, client, GEX_EP_CAPABILITY_RMA, 0));
  OK(gex_EP_BindSegment(ep, device, 0));
  gex_RMA_PutBlocking(gex_TM_Pair(ep, 0), me, here, (char *)gex_Segment_QueryAddr(device) + 8, 1, 0);
}

CASE(cuda_unusable) {
  gex_MK_Create_args_t args = {.gex_class = GEX_MK_CLASS_CUDA_UVA};
  gex_MK_t kind;
  CHECK(gex_MK_Create(&kind, client, &args, 0) == GASNET_ERR_RESOURCE);
  gex_RMA_PutBlockingVal(world, next, there, 7, 1, 0);
  barrier();
  CHECK(*here == 7);
}
