/* Endpoints, segments, kinds and questions about the job. */
#include "client.h"

enum { SIZE = 300001 };

static void on_long(gex_Token_t token, void *data, size_t n) {
  CHECK(n == SIZE && holds(data, n, source_of(token) + 100));
  arrive();
}

CASE(endpoints) {
  gex_AM_Index_t check;
  HANDLER(check, on_long, LONG, 0);
  gex_EP_t eps[2];
  gex_Segment_t segments[2];
  char *own = calloc(1, SIZE + 3), *buffer = malloc(SIZE);
  for (int i = 0; i < 2; i++) {
    OK(gex_EP_Create(&eps[i], client, GEX_EP_CAPABILITY_RMA | GEX_EP_CAPABILITY_AM, 0));
    CHECK(gex_EP_QueryIndex(eps[i]) == i + 1 && !gex_EP_QuerySegment(eps[i]));
    OK(gex_Segment_Create(&segments[i], client, i ? own + 3 : NULL, SIZE, GEX_MK_HOST, 0));
    OK(gex_EP_BindSegment(eps[i], segments[i], 0));
    CHECK(gex_EP_QuerySegment(eps[i]) == segments[i]);
  }
  CHECK(gex_Segment_QueryAddr(segments[1]) == own + 3 && gex_Segment_QuerySize(segments[1]) == SIZE);
  OK(gex_EP_PublishBoundSegment(world, eps, 2, 0));
  CHECK(gex_TM_Pair(endpoint, 1) == gex_TM_Pair(endpoint, 1));
  CHECK(gex_TM_Pair(endpoint, 1) != gex_TM_Pair(eps[0], 1) && gex_TM_Pair(endpoint, 0) != world);

  for (int i = 0; i < 3; i++) {
    gex_TM_t pair = gex_TM_Pair(i == 1 ? endpoint : eps[0], i);
    char *mine = segment_of(pair, me), *theirs = segment_of(pair, next);
    fill(buffer, SIZE, me + i);
    gex_RMA_PutBlocking(pair, next, theirs, buffer, SIZE, 0);
    barrier();
    CHECK(holds(mine, SIZE, previous + i));
    CHECK(gex_RMA_GetBlockingVal(pair, next, theirs + SIZE - 1, 1, 0) == (uint8_t)buffer[SIZE - 1]);
    barrier();
    fill(buffer, SIZE, me + 100);
    OK(gex_AM_RequestLong0(pair, next, check, buffer, SIZE, theirs, GEX_EVENT_NOW, 0));
    await(1);
  }
  barrier();
  for (int i = 0; i < 2; i++) gex_Segment_Destroy(segments[i], 0);
  CHECK(!gex_EP_QuerySegment(eps[0]));
  free(own);
  free(buffer);
}

/* The first endpoint takes client memory in place of an attached segment. */
BARE_CASE(client_segment) {
  static char memory[5000];
  uintptr_t size = 1;
  start(0);
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(world, next, NULL, NULL, &size, 0));
  CHECK(size == 0 && gex_Segment_QueryBound(world, me, NULL, NULL, &size));
  barrier();
  OK(gex_Segment_Create(&segment, client, memory, sizeof memory, GEX_MK_HOST, 0));
  OK(gex_EP_BindSegment(endpoint, segment, 0));
  OK(gex_EP_PublishBoundSegment(world, &endpoint, 1, 0));
  gex_RMA_PutBlockingVal(world, next, segment_of(world, next) + 4999, me + 1, 1, 0);
  barrier();
  CHECK(memory[4999] == (char)(previous + 1));
}

static void ignore(gex_Token_t token) { (void)token; }

CASE(refusals) {
  const gex_Flags_t kind = GEX_FLAG_AM_REQUEST | GEX_FLAG_AM_SHORT;
  gex_AM_Entry_t good = {200, (gex_AM_Fn_t)ignore, kind, 0, NULL, NULL}, bad[] = {good, good, good, good};
  gex_Segment_t other;
  gex_EP_t ep;
  gex_MK_t mk;
  gex_System_SetVerboseErrors(me == 0);
  bad[0].gex_index = 127;
  bad[1].gex_fnptr = NULL;
  bad[2].gex_nargs = 17;
  bad[3].gex_flags = GEX_FLAG_AM_SHORT;
  for (size_t i = 0; i < COUNT(bad); i++)
    CHECK(gex_EP_RegisterHandlers(endpoint, &bad[i], 1) == GASNET_ERR_BAD_ARG);
  OK(gex_EP_RegisterHandlers(endpoint, &good, 1));
  CHECK(gex_EP_RegisterHandlers(endpoint, &good, 1) == GASNET_ERR_BAD_ARG);

  CHECK(gex_Client_Init(&client, &endpoint, &world, "AGAIN", NULL, NULL, 0) == GASNET_ERR_NOT_INIT);
  CHECK(gex_Segment_Attach(&other, world, MIB) == GASNET_ERR_NOT_INIT);
  CHECK(gex_Segment_Create(&other, client, NULL, 0, GEX_MK_HOST, 0) == GASNET_ERR_BAD_ARG);
  CHECK(gex_Segment_Create(&other, client, NULL, MIB, GEX_MK_INVALID, 0) == GASNET_ERR_BAD_ARG);
  CHECK(gex_Segment_Create(&other, client, NULL, (size_t)1 << 60, GEX_MK_HOST, 0) != GASNET_OK);
  CHECK(gex_EP_BindSegment(endpoint, segment, 0) == GASNET_ERR_BAD_ARG);
  CHECK(gex_EP_Create(&ep, client, GEX_EP_CAPABILITY_COLL, 0) == GASNET_ERR_BAD_ARG);
  for (int i = 1; i < GASNET_MAXEPS; i++) OK(gex_EP_Create(&ep, client, GEX_EP_CAPABILITY_RMA, 0));
  CHECK(gex_EP_Create(&ep, client, GEX_EP_CAPABILITY_RMA, 0) == GASNET_ERR_RESOURCE);

  gex_MK_Create_args_t args = {.gex_class = GEX_MK_CLASS_ZE};
  CHECK(gex_MK_Create(&mk, client, &args, 0) == GASNET_ERR_BAD_ARG);
  CHECK(strcmp(gasnet_ErrorName(GASNET_ERR_BAD_ARG), "GASNET_ERR_BAD_ARG") == 0);
}

static void *hooked_base;

static void on_attach(void *base, uintptr_t size) {
  CHECK(size == gasnet_getMaxLocalSegmentSize());
  hooked_base = base;
  ((char *)base)[size - 1] = 42;
}

/* As Chapel does: the largest segment on every rank at once. */
BARE_CASE(neighbourhood) {
  start(0);
  const uintptr_t most = gasnet_getMaxLocalSegmentSize();
  CHECK(most % GASNET_PAGESIZE == 0 && most >= gasnet_getMaxGlobalSegmentSize());
  gasnet_client_attach_hook = on_attach;
  OK(gex_Segment_Attach(&segment, world, most));
  CHECK(hooked_base == gex_Segment_QueryAddr(segment));
  CHECK(strcmp(gex_Client_QueryName(client), "CLIENT") == 0);
  gex_Segment_SetCData(segment, &me);
  CHECK(gex_Segment_QueryCData(segment) == &me && !gex_EP_QueryCData(endpoint));

  gex_RankInfo_t *near;
  gex_Rank_t count, mine, groups, group, hosts, host, seen = 0;
  gasnet_nodeinfo_t nodes[64];
  gex_System_QueryHostInfo(&near, &count, &mine);
  CHECK(count == ranks && near[mine].gex_jobrank == me);
  gex_System_QueryNbrhdInfo(&near, &count, &mine);
  CHECK(near[mine].gex_jobrank == me);
  gex_System_QueryMyPosition(&groups, &group, &hosts, &host);
  CHECK(group < groups && hosts == 1 && host == 0);
  OK(gasnet_getNodeInfo(nodes, COUNT(nodes)));
  for (gex_Rank_t rank = 0; rank < ranks; rank++) {
    char *base, *local;
    uintptr_t size;
    OK(gex_Segment_QueryBound(world, rank, (void **)&base, (void **)&local, &size));
    CHECK(gex_RMA_GetBlockingVal(world, rank, base + size - 1, 1, 0) == 42);
    CHECK((local != NULL) == (nodes[rank].supernode == group));
    if (!local) continue;
    CHECK(near[seen++].gex_jobrank == rank && local[size - 1] == 42);
    CHECK((uintptr_t)base + nodes[rank].offset == (uintptr_t)local);
  }
  CHECK(seen == count);
}

static volatile int ran_on_other_thread;
static pthread_t main_thread;

static void on_note_thread(gex_Token_t token) {
  (void)token;
  if (!pthread_equal(pthread_self(), main_thread)) ran_on_other_thread = 1;
}

/* A thread of the client's runs handlers while the main thread stays out of the library. */
BARE_CASE(deferred_threads) {
  unsigned count;
  const gex_ProgressThreadInfo_t *info;
  pthread_t thread;
  main_thread = pthread_self();
  gasnett_setenv("GASNET_RCV_THREAD", "1");
  start(GEX_FLAG_DEFER_THREADS);
  gex_AM_Index_t note;
  HANDLER(note, on_note_thread, SHORT, 0);
  CHECK(gex_System_QueryHiddenAMConcurrencyLevel() == 1);
  OK(gex_System_QueryProgressThreads(client, &count, &info, 0));
  CHECK(count == 1 && info->gex_thread_roles & GEX_THREAD_ROLE_RCV && *info->gex_device_list);
  CHECK(!pthread_create(&thread, NULL, info->gex_progress_fn, info->gex_progress_arg));
  barrier();
  /* Sending may poll, so keep sending until every rank has seen its thread take a message. */
  for (uint32_t all = 0; !all;) {
    gex_AM_RequestShort0(world, next, note, 0);
    gasnett_nsleep(20000000 * (me + 1));
    gex_AM_RequestShort0(world, previous, note, 0);
    gasnett_nsleep(20000000 * (ranks - me));
    all = ran_on_other_thread;
    gex_Event_Wait(
        gex_Coll_ReduceToAllNB(world, &all, &all, GEX_DT_U32, 4, 1, GEX_OP_AND, NULL, NULL, 0));
  }
}
