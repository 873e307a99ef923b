/* Vector, indexed and strided transfers. */
#include "client.h"

enum { ROWS = 300, COLUMNS = 40, CELLS = ROWS * COLUMNS, BYTES = 8 * CELLS };
static uint64_t out[CELLS], in[CELLS];

static void on_delivered(gex_Token_t token, void *note, size_t n) {
  gex_Token_Info_t info;
  gex_Token_Info(token, &info, GEX_TI_ALL);
  CHECK(!info.gex_is_req && info.gex_srcrank == previous);
  CHECK(n == GEX_VIS_MAX_PEERCOMPLETION && holds(note, n, previous));
  CHECK(holds(here, BYTES, previous));
  arrive();
}

CASE(vis_strided) {
  /* A transpose that also turns the rows upside down. */
  const size_t count[] = {COLUMNS, ROWS};
  const ptrdiff_t plain[] = {8, 8 * COLUMNS}, turned[] = {8 * ROWS, -8};
  char *corner = there + 8 * (ROWS - 1);
  fill(out, BYTES, previous);
  memcpy(in, out, BYTES);
  fill(out, BYTES, me);
  gex_Event_t done = gex_VIS_StridedPutNB(world, next, corner, turned, out, plain, 8, count, 2,
                                          GEX_FLAG_ENABLE_LEAF_LC);
  gex_Event_Wait(gex_Event_QueryLeaf(done, GEX_EC_LC));
  memset(out, 0, BYTES);
  gex_Event_Wait(done);
  barrier();
  for (int i = 0; i < CELLS; i++)
    CHECK(((uint64_t *)here)[i % COLUMNS * ROWS + ROWS - 1 - i / COLUMNS] == in[i]);
  OK(gex_VIS_StridedGetNBI(world, out, plain, next, corner, turned, 8, count, 2, 0));
  gex_NBI_Wait(GEX_EC_GET, 0);
  CHECK(holds(out, BYTES, me));

  /* A blocking put has ended when it returns, whatever it was asked to report. */
  char *large = malloc(2 * MIB);
  gex_Memvec_t from[] = {{large, MIB / 2}, {large + MIB, MIB / 2}}, to[] = {{there + 2 * MIB, MIB}};
  memset(large, 7, 2 * MIB);
  OK(gex_VIS_VectorPutBlocking(world, next, 1, to, 2, from, GEX_FLAG_ENABLE_LEAF_LC));
  memset(large, 0, 2 * MIB);
  barrier();
  for (size_t i = 0; i < MIB; i++) CHECK(here[2 * MIB + i] == 7);

  /* An implicit put frees its source when local completion is waited for. */
  barrier();
  OK(gex_VIS_VectorPutNBI(world, next, 1, to, 2, from, GEX_FLAG_ENABLE_LEAF_LC));
  gex_NBI_Wait(GEX_EC_LC, 0);
  memset(large, 9, 2 * MIB);
  gex_NBI_Wait(GEX_EC_PUT, 0);
  barrier();
  for (size_t i = 0; i < MIB; i++) CHECK(here[2 * MIB + i] == 0);
  free(large);

  /* No levels is one element; an empty shape ignores the other arguments. */
  const size_t none[] = {4, 0};
  OK(gex_VIS_StridedPutBlocking(world, next, there + MIB, NULL, out, NULL, 24, NULL, 0, 0));
  OK(gex_VIS_StridedGetBlocking(world, in, NULL, next, there + MIB, NULL, 24, NULL, 0, 0));
  CHECK(holds(in, 24, me));
  OK(gex_VIS_StridedPutBlocking(GEX_TM_INVALID, 99, NULL, NULL, NULL, NULL, 0, NULL, 5, 0));
  OK(gex_VIS_StridedPutBlocking(GEX_TM_INVALID, 99, NULL, plain, NULL, plain, 8, none, 2, 0));
}

/* Pieces of every short length, the last of which ends where the segment does. */
CASE(vis_short_pieces) {
  enum { PIECES = 5 };
  for (size_t each = 1; each <= 70; each++) {
    const size_t total = PIECES * each, count[] = {PIECES};
    const ptrdiff_t dense[] = {each}, downwards[] = {-100};
    void *far[PIECES], *source = out, *destination = in;
    gex_Memvec_t far_vectors[PIECES], whole = {in, total};
    for (int i = 0; i < PIECES; i++) {
      far[i] = there + SEGMENT - each - 100 * i;
      far_vectors[i] = (gex_Memvec_t){far[i], each};
    }
    fill(out, total, each);
    OK(gex_VIS_IndexedPutBlocking(world, next, PIECES, far, each, 1, &source, total, 0));
    OK(gex_VIS_StridedGetBlocking(world, in, dense, next, far[0], downwards, each, count, 1, 0));
    CHECK(holds(in, total, each));

    fill(out, total, each + 1);
    OK(gex_VIS_StridedPutBlocking(world, next, far[0], downwards, out, dense, each, count, 1, 0));
    OK(gex_VIS_VectorGetBlocking(world, 1, &whole, next, PIECES, far_vectors, 0));
    CHECK(holds(in, total, each + 1));
    memset(in, 0, total + 1);
    OK(gex_VIS_IndexedGetBlocking(world, 1, &destination, total, next, PIECES, far, each, 0));
    CHECK(holds(in, total, each + 1) && ((char *)in)[total] == 0);
  }
}

CASE(vis_lists) {
  static void *rows[ROWS], *columns[COLUMNS];
  char note[GEX_VIS_MAX_PEERCOMPLETION], *from = (char *)out;
  gex_AM_Index_t delivered;
  HANDLER(delivered, on_delivered, MEDIUM, 0);
  fill(out, BYTES, me);
  fill(note, sizeof note, me);

  /* The two sides are cut at different places. */
  const gex_Memvec_t near[] = {{from, 5}, {NULL, 0}, {from + 5, BYTES - 5}};
  const gex_Memvec_t far[] = {{there, 70001}, {there + 70001, BYTES - 70001}, {NULL, 0}};
  gex_VIS_SetPeerCompletionHandler(delivered, note, sizeof note, 0);
  OK(gex_VIS_VectorPutNBI(world, next, 3, far, 3, near, 0));
  gex_NBI_Wait(GEX_EC_PUT, 0);
  await(1);

  for (int i = 0; i < ROWS; i++) rows[i] = in + i * COLUMNS;
  for (int i = 0; i < COLUMNS; i++) columns[i] = there + 8 * i * ROWS;
  gex_Event_Wait(
      gex_VIS_IndexedGetNB(world, ROWS, rows, 8 * COLUMNS, next, COLUMNS, columns, 8 * ROWS, 0));
  CHECK(holds(in, BYTES, me));
  OK(gex_VIS_IndexedPutBlocking(world, next, COLUMNS, columns, 8 * ROWS, ROWS, rows, 8 * COLUMNS, 0));
  memset(out, 0, BYTES);
  OK(gex_VIS_VectorGetBlocking(world, 3, near, next, 3, far, 0));
  CHECK(holds(out, BYTES, me));

  /* Even a transfer of nothing tells the peer. */
  gex_VIS_SetPeerCompletionHandler(delivered, note, sizeof note, 0);
  OK(gex_VIS_VectorPutBlocking(world, next, 0, NULL, 0, NULL, 0));
  await(1);
}
