/* Memory outside any attached segment: a rank's own, and in segment-everything mode anybody's. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "client.h"

static void on_long(gex_Token_t token, void *data, size_t nbytes, gex_AM_Arg_t seed) {
  (void)token;
  CHECK(holds(data, nbytes, (unsigned)seed));
  arrive();
}

/* Puts, gets and strided transfers on `nbytes` of `rank`. */
static void transfer(gex_Rank_t rank, char *remote, size_t nbytes) {
  char *out = malloc(nbytes), *in = calloc(nbytes, 1);
  for (size_t n = 1; n <= nbytes; n = n * 8 + 3) {
    fill(out, n, (unsigned)n);
    gex_RMA_PutBlocking(world, rank, remote, out, n, 0);
    gex_RMA_GetBlocking(world, in, rank, remote, n, 0);
    CHECK(holds(in, n, (unsigned)n));
  }
  for (size_t element = 8; element * 8 <= nbytes; element *= 32) {
    const ptrdiff_t apart[] = {2 * (ptrdiff_t)element}, packed[] = {(ptrdiff_t)element};
    const size_t four[] = {4};
    fill(out, 4 * element, 5);
    gex_VIS_StridedPutBlocking(world, rank, remote, apart, out, packed, element, four, 1, 0);
    gex_RMA_GetBlocking(world, in, rank, remote + 6 * element, element, 0);
    CHECK(!memcmp(in, out + 3 * element, element));
    gex_VIS_StridedGetBlocking(world, in, packed, rank, remote, apart, element, four, 1, 0);
    CHECK(holds(in, 4 * element, 5));
  }
  free(out);
  free(in);
}

CASE(own_memory) {
  static char fixed[70000];
  char stack[70000], *heap = malloc(70000);
  gex_AM_Index_t index;
  HANDLER(index, on_long, LONG, 1);
  char *const places[] = {fixed, stack, heap};
  for (size_t i = 0; i < COUNT(places); i++) {
    transfer(me, places[i], sizeof fixed);
    fill(here, 5000, 9);
    gex_AM_RequestLong1(world, me, index, here, 5000, places[i], GEX_EVENT_NOW, 0, 9);
    await(1);
  }
  /* One list with pieces on both sides of the segment. */
  void *pieces[] = {stack, here, fixed}, *whole[] = {heap};
  fill(heap, 24, 3);
  gex_VIS_IndexedPutBlocking(world, me, 3, pieces, 8, 1, whole, 24, 0);
  CHECK(!memcmp(stack, heap, 8) && !memcmp(here, heap + 8, 8) && !memcmp(fixed, heap + 16, 8));
  free(heap);
}

CASE(own_overrun) { gex_RMA_PutBlocking(world, me, here + SEGMENT - 7, here, 8, 0); }
CASE(own_null) { gex_RMA_PutBlocking(world, me, NULL, here, 8, 0); }

#ifdef GASNET_SEGMENT_EVERYTHING

BARE_CASE(no_segment) {
  start(0);
  gasnet_seginfo_t segments[8];
  gex_Rank_t neighbours;
  segment = (gex_Segment_t)segments;
  OK(gex_Segment_Attach(&segment, world, gasnet_getMaxLocalSegmentSize()));
  OK(gasnet_getSegmentInfo(segments, COUNT(segments)));
  gex_System_QueryNbrhdInfo(NULL, &neighbours, NULL);
  CHECK(segment == GEX_SEGMENT_INVALID && gasnet_getMaxGlobalSegmentSize() == UINTPTR_MAX);
  CHECK(segments[next].addr == NULL && segments[next].size == UINTPTR_MAX);
  CHECK(neighbours == 1 && !GASNET_PSHM && strstr(GASNET_CONFIG_STRING, "SEGMENT=EVERYTHING"));
}

/* Rank 0 uses the stack, static data and heap of the last rank, which makes no call meanwhile. */
static void use_any_address(void) {
  enum { BYTES = 300000 };
  static uint64_t fixed[BYTES / 8], done;
  uint64_t stack[BYTES / 8], *heap = malloc(BYTES);
  const gex_Rank_t last = ranks - 1;
  char *places[] = {(char *)fixed, (char *)stack, (char *)heap, (char *)&done};
  gex_AM_Index_t index;
  gex_AD_t ad;
  HANDLER(index, on_long, LONG, 1);
  gex_AD_Create(&ad, world, GEX_DT_U64, GEX_OP_SET | GEX_OP_FADD, 0);
  gex_Event_Wait(gex_Coll_BroadcastNB(world, last, places, places, sizeof places, 0));
  barrier();
  for (size_t i = 0; me == 0 && i < 3; i++) {
    uint64_t old;
    transfer(last, places[i], BYTES);
    gex_Event_Wait(gex_AD_OpNB_U64(ad, NULL, last, places[i], GEX_OP_SET, 40 + i, 0, 0));
    gex_Event_Wait(gex_AD_OpNB_U64(ad, &old, last, places[i], GEX_OP_FADD, 2, 0, 0));
    CHECK(old == 40 + i);
    fill(heap, BYTES, 7);
    gex_AM_RequestLong1(world, last, index, heap, i ? BYTES - 8 : 100, places[i] + 8, GEX_EVENT_NOW, 0, 7);
  }
  if (me == 0) {
    uint64_t words[3];
    void *whole[] = {words};
    gex_VIS_IndexedGetBlocking(world, 1, whole, sizeof words, last, 3, (void **)places, 8, 0);
    CHECK(words[0] == 42 && words[1] == 43 && words[2] == 44);
    gex_RMA_PutBlockingVal(world, last, places[3], 1, 8, 0);
  } else if (me == last) {
    while (!gasline_signal_read(&done)) sched_yield();
    CHECK(fixed[0] == 42 && stack[0] == 43 && heap[0] == 44);
    await(3);
  }
  barrier();
  gex_AD_Destroy(ad);
  free(heap);
}

BARE_CASE(any_address) {
  start(0);
  use_any_address();
}

/* As in a container that forbids the calls, here from after start-up. */
BARE_CASE(any_address_untraced) {
  struct sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
  };
  const struct sock_fprog filter = {COUNT(steps), steps};
  start(0);
  CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
  use_any_address();
}

/* With no progress thread, nothing on rank 1 could serve these. */
CASE(one_copy) {
  enum { ROW = 16384 };
  const ptrdiff_t apart[] = {2 * ROW}, packed[] = {ROW};
  const size_t rows[] = {8};
  memset(here, 0, SEGMENT);
  barrier();
  if (me == 0) {
    fill(here, MIB, 1);
    gex_VIS_StridedPutBlocking(world, 1, there + MIB, apart, here, packed, ROW, rows, 1, 0);
    gex_RMA_GetBlocking(world, here + MIB, 1, there + MIB + 2 * ROW, ROW, 0);
    CHECK(!memcmp(here + MIB, here + ROW, ROW));
    gex_RMA_PutBlocking(world, 1, there, here, MIB, 0);
  } else {
    while (!holds(here, MIB, 1)) gasnett_local_rmb();
  }
}

/* Rank 0 does `what` with rank 1's `page`, the last of 64 that rank 1 has mapped with these rights. */
#define BAD_ADDRESS(name, rights, what)                                                   \
  CASE(name) {                                                                            \
    const size_t size = GASNET_PAGESIZE;                                                  \
    char *page = mmap(NULL, 64 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); \
    gex_AD_t ad;                                                                          \
    gex_AD_Create(&ad, world, GEX_DT_U64, GEX_OP_ADD, 0);                                 \
    page += 63 * size;                                                                    \
    CHECK(!mprotect(page, size, rights));                                                 \
    gex_Event_Wait(gex_Coll_BroadcastNB(world, 1, &page, &page, sizeof page, 0));         \
    if (me == 0) what;                                                                    \
    GASNET_BLOCKUNTIL(0);                                                                 \
  }
BAD_ADDRESS(bad_put, PROT_READ, gex_RMA_PutBlocking(world, 1, page, here, 8, 0))
BAD_ADDRESS(bad_get, PROT_NONE, gex_RMA_GetBlocking(world, here, 1, page, 8, 0))
BAD_ADDRESS(bad_large_put, PROT_READ, gex_RMA_PutBlocking(world, 1, page - 63 * size, here, 64 * size, 0))
BAD_ADDRESS(bad_large_get, PROT_NONE, gex_RMA_GetBlocking(world, here, 1, page - 63 * size, 64 * size, 0))
BAD_ADDRESS(bad_long, PROT_READ, gex_AM_RequestLong0(world, 1, 200, here, 8, page, GEX_EVENT_NOW, 0))
BAD_ADDRESS(bad_atomic, PROT_READ, gex_Event_Wait(gex_AD_OpNB_U64(ad, NULL, 1, page, GEX_OP_ADD, 1, 0, 0)))
BAD_ADDRESS(wild_get, PROT_READ, gex_RMA_GetBlocking(world, here, 1, (void *)0x7EADBEEFDEADBEE8, 8, 0))
BAD_ADDRESS(null_put, PROT_READ, gex_RMA_PutBlocking(world, 1, NULL, here, 8, 0))
BAD_ADDRESS(local_fault, PROT_READ, *(volatile char *)(uintptr_t)size = 1)

#endif
