/* Put, get and their events. */
#include <sys/mman.h>

#include "client.h"

/* Either side of each size at which the path changes. */
static const size_t SIZES[] = {0, 1, 4, 7, 8, 9, 64, 65, 2048, 2049, 70001, MIB + 3};
enum { PUT_FORMS = 7, GET_FORMS = 3 };

/* Spoils the source as soon as the form allows, so that a late read of it shows. */
static void put_in_form(int form, char *dest, char *src, size_t n) {
  gex_Event_t done = GEX_EVENT_INVALID, local = GEX_EVENT_NO_OP;
  switch (form) {
    case 0: OK(gex_RMA_PutBlocking(world, next, dest, src, n, 0)); break;
    case 1: done = gex_RMA_PutNB(world, next, dest, src, n, GEX_EVENT_NOW, 0); break;
    case 2: gex_Event_Wait(gex_RMA_PutNB(world, next, dest, src, n, GEX_EVENT_DEFER, 0)); break;
    case 3:
      done = gex_RMA_PutNB(world, next, dest, src, n, &local, 0);
      gex_Event_Wait(local);
      OK(gex_Event_Test(local));
      OK(gex_Event_Test(gex_Event_QueryLeaf(done, GEX_EC_LC)));
      break;
    case 4: OK(gex_RMA_PutNBI(world, next, dest, src, n, GEX_EVENT_NOW, 0)); break;
    case 5:
      OK(gex_RMA_PutNBI(world, next, dest, src, n, GEX_EVENT_GROUP, 0));
      gex_NBI_Wait(GEX_EC_LC, 0);
      break;
    default:
      while (gex_RMA_PutNBI(world, next, dest, src, n, GEX_EVENT_DEFER, GEX_FLAG_IMMEDIATE))
        gasnet_AMPoll();
      while (gex_NBI_Test(GEX_EC_PUT, 0)) gasnet_AMPoll();
  }
  memset(src, 0, n);
  gex_Event_Wait(done);
  gex_NBI_Wait(GEX_EC_PUT, 0);
}

static void get_in_form(int form, char *dest, char *src, size_t n) {
  if (form == 0) OK(gex_RMA_GetBlocking(world, dest, next, src, n, 0));
  if (form == 1) gex_Event_Wait(gex_RMA_GetNB(world, dest, next, src, n, 0));
  if (form == 2) OK(gex_RMA_GetNBI(world, dest, next, src, n, 0));
  gex_NBI_Wait(GEX_EC_GET, 0);
}

CASE(put_and_get) {
  unsigned seed = 0;
  for (size_t i = 0; i < COUNT(SIZES); i++) {
    size_t n = SIZES[i];
    /* Exactly n bytes, so that AddressSanitizer sees an overrun; and the segment's last bytes. */
    char *buffer = malloc(n), *remote = there + SEGMENT - n;
    for (int form = 0; form < PUT_FORMS; form++, seed++) {
      fill(buffer, n, seed + me);
      put_in_form(form, remote, buffer, n);
      get_in_form(seed % GET_FORMS, buffer, remote, n);
      CHECK(holds(buffer, n, seed + me));
    }
    barrier();
    CHECK(holds(here + SEGMENT - n, n, seed - 1 + previous) && here[SEGMENT - n - 1] == 0);
    barrier();
    free(buffer);
  }
  OK(gex_RMA_PutBlocking(world, next, NULL, NULL, 0, 0));
  OK(gex_RMA_GetBlocking(world, NULL, next, NULL, 0, 0));

  char *read_only = gasnett_mmap(MIB);
  fill(read_only, MIB, me);
  CHECK(mprotect(read_only, MIB, PROT_READ) == 0);
  gex_RMA_PutBlocking(world, next, there, read_only, MIB, 0);
  barrier();
  CHECK(holds(here, MIB, previous));
}

CASE(values) {
  const uint64_t value = 0x8899AABBCCDDEEFF;
  for (size_t n = 1; n <= 8; n++) {
    char *at = there + 32 * n;
    OK(gex_RMA_PutBlockingVal(world, next, at, value, n, 0));
    gex_Event_Wait(gex_RMA_PutNBVal(world, next, at + 8, value, n, 0));
    OK(gex_RMA_PutNBIVal(world, next, at + 16, value, n, 0));
    gex_NBI_Wait(GEX_EC_ALL, 0);
    for (int i = 0; i < 3; i++) {
      uint64_t low = value & UINT64_MAX >> (64 - 8 * n);
      CHECK(gex_RMA_GetBlockingVal(world, next, at + 8 * i, 8, 0) == low);
      CHECK(gex_RMA_GetBlockingVal(world, next, at + 8 * i, 1, 0) == 0xFF);
    }
  }

  /* Every width, with other bytes on both sides, and then at the very end of the segment. */
  OK(gex_RMA_PutBlockingVal(world, next, there + SEGMENT - 8, value, 8, 0));
  for (size_t n = 1; n <= 8; n++) {
    for (size_t skip = 0; skip + n <= 8; skip++) {
      const char *at = there + SEGMENT - 8 + skip;
      const uint64_t part = value >> 8 * skip & UINT64_MAX >> (64 - 8 * n);
      CHECK(gex_RMA_GetBlockingVal(world, next, at, n, 0) == part);
      CHECK(gasnet_wait_syncnb_valget(gasnet_get_nb_val(next, at, n)) == part);
    }
  }
  CHECK(gex_RMA_GetBlockingVal(world, next, there + SEGMENT - 8, 3, 0) == 0xDDEEFF);
  CHECK(gex_RMA_GetBlockingVal(world, next, there + SEGMENT - 6, 6, 0) == 0x8899AABBCCDD);
}

/* Puts and gets n bytes among others, which must stay as they were. */
#define AMONG_OTHERS(n)                                                    \
  do {                                                                     \
    char source[80], wanted[96], found[96];                                \
    fill(source, sizeof source, n);                                        \
    memset(wanted, 0x55, sizeof wanted);                                   \
    OK(gex_RMA_PutBlocking(world, next, there, wanted, sizeof wanted, 0)); \
    memcpy(wanted + 3, source, n);                                         \
    OK(gex_RMA_PutBlocking(world, next, there + 3, source, n, 0));         \
    OK(gex_RMA_GetBlocking(world, found, next, there, sizeof found, 0));   \
    CHECK(!memcmp(found, wanted, sizeof found));                           \
    memset(found, 0x55, sizeof found);                                     \
    OK(gex_RMA_GetBlocking(world, found + 3, next, there + 3, n, 0));      \
    CHECK(!memcmp(found, wanted, sizeof found));                           \
  } while (0)

CASE(short_copies) {
  for (volatile size_t n = 0; n <= 70; n++) {
    AMONG_OTHERS(n);
    /* Within one rank the ranges may overlap. */
    char wanted[80], *own = here + MIB;
    fill(own, sizeof wanted, n);
    memcpy(wanted, own, sizeof wanted);
    memmove(wanted + 5, wanted, n);
    OK(gex_RMA_PutBlocking(world, me, own + 5, own, n, 0));
    CHECK(!memcmp(own, wanted, sizeof wanted));
  }
  /* A length that the compiler knows takes other code. */
  AMONG_OTHERS(3);
  AMONG_OTHERS(7);
  AMONG_OTHERS(12);
  AMONG_OTHERS(16);
  AMONG_OTHERS(40);
  AMONG_OTHERS(64);
}

enum { PIECES = 16, PIECE = 200000 };

static void *wait_elsewhere(void *events) {
  gex_Event_WaitAll(events, 2 * PIECES, 0);
  return NULL;
}

static int pending(const gex_Event_t *events, size_t count) {
  int sum = 0;
  while (count--) sum += events[count] != GEX_EVENT_INVALID;
  return sum;
}

CASE(events) {
  /* Clients tell a neighbour from a distant rank by whether a put returns an event. */
  void *mapped;
  OK(gex_Segment_QueryBound(world, next, NULL, &mapped, NULL));
  for (int i = 0; i < 20; i++) {
    gex_Event_t put = gex_RMA_PutNB(world, next, there, here + MIB, 20000 * i + 8, GEX_EVENT_NOW, 0);
    CHECK((put == GEX_EVENT_INVALID) == (mapped != NULL));
    gex_Event_Wait(put);
  }
  barrier();

  char *out = here + 4 * MIB, *in = here + 8 * MIB;
  gex_Event_t events[2 * PIECES];
  for (unsigned round = 0; round < 3; round++) {
    fill(out, PIECES * PIECE, me + round);
    /* Each leaf comes after its root, which an array allows. */
    for (int i = 0; i < PIECES; i++)
      events[i] = gex_RMA_PutNB(world, next, there + i * PIECE, out + i * PIECE, PIECE,
                                &events[PIECES + i], 0);
    if (round == 0) {
      for (int before; (before = pending(events, 2 * PIECES));) {
        gex_Event_WaitSome(events, 2 * PIECES, 0);
        CHECK(pending(events, 2 * PIECES) < before);
      }
    } else if (round == 1) {
      while (gex_Event_TestAll(events, 2 * PIECES, 0)) gasnet_AMPoll();
    } else {
      pthread_t other;
      CHECK(!pthread_create(&other, NULL, wait_elsewhere, events) && !pthread_join(other, NULL));
    }
    CHECK(!pending(events, 2 * PIECES));
    OK(gex_Event_TestSome(events, 2 * PIECES, 0));
    barrier();
    CHECK(holds(here, PIECES * PIECE, previous + round));
    barrier();
  }

  gex_NBI_BeginAccessRegion(0);
  gex_RMA_GetNBI(world, in, next, there, MIB, 0);
  gex_RMA_PutNBI(world, next, there + MIB, out, MIB, GEX_EVENT_GROUP, 0);
  gex_Event_t region = gex_NBI_EndAccessRegion(0);
  OK(gex_NBI_Test(GEX_EC_ALL, 0));
  gex_Event_Wait(gex_Event_QueryLeaf(region, GEX_EC_LC));
  memset(out, 0, MIB);
  gex_Event_Wait(gex_Event_QueryLeaf(region, GEX_EC_GET));
  CHECK(holds(in, MIB, me + 2));
  gex_Event_Wait(region);
  barrier();
  CHECK(holds(here + MIB, MIB, previous + 2));
}

CASE(put_with_signal) {
  enum { ROUNDS = 30, SIZE = 100000 };
  uint64_t *count = (uint64_t *)here, *flag = (uint64_t *)there;
  char *out = here + 8 * MIB;
  for (unsigned round = 1; round <= ROUNDS; round++) {
    char *dest = there + round * SIZE;
    fill(out, SIZE, me + round);
    if (round % 3 == 0)
      OK(gasline_put_signal(world, next, dest, out, SIZE, flag, GEX_OP_SET, round, 0));
    else if (round % 3 == 1)
      gex_Event_Wait(gasline_put_signal_nb(world, next, dest, out, SIZE, flag, GEX_OP_ADD, 1,
                                           GEX_EVENT_DEFER, 0));
    else
      OK(gasline_put_signal_nbi(world, next, dest, out, SIZE, flag, GEX_OP_ADD, 1, GEX_EVENT_NOW, 0));
    GASNET_BLOCKUNTIL(gasline_signal_read(count) >= round);
    CHECK(holds(here + round * SIZE, SIZE, previous + round));
    gex_NBI_Wait(GEX_EC_PUT, 0);
  }
}
