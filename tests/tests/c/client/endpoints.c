/* Every operation finds its memory through the endpoint that it names. */
#include <sys/mman.h>

#include "client.h"

enum { SIZE = 4 * MIB, PAYLOAD = 100000 };

static gex_AM_Index_t check_index, echo_index;

static gex_EP_t new_endpoint(void) {
  gex_EP_t made;
  OK(gex_EP_Create(&made, client, GEX_EP_CAPABILITY_RMA | GEX_EP_CAPABILITY_AM | GEX_EP_CAPABILITY_VIS, 0));
  return made;
}

static gex_Segment_t bind_new_segment(gex_EP_t to) {
  gex_Segment_t made;
  OK(gex_Segment_Create(&made, client, NULL, SIZE, GEX_MK_HOST, 0));
  OK(gex_EP_BindSegment(to, made, 0));
  return made;
}

static gex_Segment_t publish_new_segment(gex_EP_t to) {
  gex_Segment_t made = bind_new_segment(to);
  OK(gex_EP_PublishBoundSegment(world, &to, 1, 0));
  return made;
}

static void on_check(gex_Token_t token, void *data, size_t n) {
  gex_Token_Info_t info;
  CHECK(gex_Token_Info(token, &info, GEX_TI_EP | GEX_TI_IS_REQ) & GEX_TI_EP);
  CHECK(gex_EP_QueryIndex(info.gex_ep) == (info.gex_is_req ? 2 : 3));
  CHECK(n == PAYLOAD && holds(data, n, 5));
  arrive();
}

/* Sends the payload back to the second half of the segment of the requester's endpoint 3. */
static char *echo_places[64];
static void on_echo(gex_Token_t token, void *data, size_t n, gex_AM_Arg_t last) {
  CHECK(last == 77);
  gex_AM_ReplyLong0(token, check_index, data, n, echo_places[source_of(token)], GEX_EVENT_NOW, 0);
}

static void on_notice(gex_Token_t token, void *data, size_t n) {
  gex_Token_Info_t info;
  (void)data, (void)n;
  CHECK(gex_Token_Info(token, &info, GEX_TI_EP) & GEX_TI_EP);
  CHECK(gex_EP_QueryIndex(info.gex_ep) == 2);
  arrive();
}

/* The later segments are likely to get the addresses of the one that is destroyed. */
CASE(long_endpoints) {
  HANDLER(check_index, on_check, LONG, 0);
  HANDLER(echo_index, on_echo, LONG, 1);
  gex_Segment_Destroy(publish_new_segment(new_endpoint()), 0);
  gex_Segment_t second = publish_new_segment(new_endpoint());
  gex_EP_t third_endpoint = new_endpoint();
  gex_Segment_t third = publish_new_segment(third_endpoint);
  for (gex_Rank_t rank = 0; rank < ranks; rank++)
    echo_places[rank] = segment_of(gex_TM_Pair(endpoint, 3), rank) + SIZE / 2;
  barrier();

  gex_TM_t pair = gex_TM_Pair(third_endpoint, 2);
  char *to = segment_of(pair, next);
  fill(here, PAYLOAD, 5);
  gex_AM_RequestLong0(gex_TM_Pair(endpoint, 2), next, check_index, here, PAYLOAD, to, GEX_EVENT_NOW, 0);
  gex_AM_RequestLong1(pair, next, echo_index, here, PAYLOAD, to + MIB, GEX_EVENT_NOW, 0, 77);
  gex_AM_CommitRequestLong0(gex_AM_PrepareRequestLong(pair, next, here, PAYLOAD, PAYLOAD, NULL, GEX_EVENT_NOW, 0, 0),
                            check_index, PAYLOAD, to + 2 * MIB);
  gex_AM_Index_t notice;
  await(3);
  HANDLER(notice, on_notice, MEDIUM, 0);
  barrier();
  gex_VIS_SetPeerCompletionHandler(notice, NULL, 0, 0);
  OK(gex_VIS_VectorPutBlocking(pair, next, 1, &(gex_Memvec_t){to + 3 * MIB, 8}, 1, &(gex_Memvec_t){here, 8}, 0));
  await(1);
  barrier();
  gex_Segment_Destroy(second, 0);
  gex_Segment_Destroy(third, 0);
}

CASE(impossible_segments) {
  gex_Segment_t made;
  char *pages = mmap(NULL, 2 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  gex_System_SetVerboseErrors(0);
  OK(munmap(pages + MIB / 2, GASNET_PAGESIZE));
  CHECK(gex_Segment_Create(&made, client, NULL, (size_t)1 << 45, GEX_MK_HOST, 0) == GASNET_ERR_RESOURCE);
  CHECK(gex_Segment_Create(&made, client, pages, MIB, GEX_MK_HOST, 0) == GASNET_ERR_BAD_ARG);
  CHECK(gex_Segment_Create(&made, client, pages + MIB, (size_t)-1, GEX_MK_HOST, 0) == GASNET_ERR_BAD_ARG);
  OK(gex_Segment_Create(&made, client, pages + MIB + 1, MIB - 1, GEX_MK_HOST, 0));
  gex_Segment_Destroy(made, 0);
}

/* Rank 0 does `what`, which must end the job. `first` is endpoint 1, and `far` in its next rank's segment. */
#define REFUSED(name, prepare, what)                         \
  CASE(name) {                                               \
    gex_EP_t first = new_endpoint();                         \
    gex_Segment_t made = publish_new_segment(first);         \
    gex_TM_t pair = gex_TM_Pair(endpoint, 1);                \
    char *far = segment_of(pair, next);                      \
    (void)made, (void)far;                                   \
    HANDLER(check_index, on_check, MEDLONG, 0);              \
    prepare;                                                 \
    barrier();                                               \
    if (me == 0) what;                                       \
    barrier();                                               \
  }

#define SEND_LONG(tm) gex_AM_RequestLong0(tm, next, check_index, here, 8, far, GEX_EVENT_NOW, 0)

REFUSED(long_to_other_segment, , SEND_LONG(world))
REFUSED(long_to_destroyed, gex_Segment_Destroy(made, 0), SEND_LONG(pair))
REFUSED(put_to_replaced, (gex_Segment_Destroy(made, 0), bind_new_segment(first)),
        gex_RMA_PutBlocking(pair, next, far, here, 8, 0))
REFUSED(medium_to_no_endpoint, ,
        gex_AM_RequestMedium0(gex_TM_Pair(endpoint, 9), next, check_index, here, 8, GEX_EVENT_NOW, 0))
REFUSED(huge_broadcast, , gex_Coll_BroadcastNB(world, 0, here, here, (size_t)1 << 50, 0))
REFUSED(huge_exchange, , gasnet_coll_exchange(GASNET_TEAM_ALL, here, here + 8, (size_t)-8, GASNET_COLL_LOCAL))
REFUSED(null_reduction, , gex_Coll_ReduceToAllNB(world, NULL, here, GEX_DT_U64, 8, 1, GEX_OP_ADD, NULL, NULL, 0))
