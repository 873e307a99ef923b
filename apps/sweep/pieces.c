/* Vector, indexed and strided transfers, between a packed local buffer and remote pieces with gaps.
 * A row's size is the sum of its pieces. */
#include "sweep.h"

enum { MOST_PIECES = 20000 };

static gex_Memvec_t local_vectors[MOST_PIECES], remote_vectors[MOST_PIECES];
static void *local_addresses[MOST_PIECES], *remote_addresses[MOST_PIECES];
static ptrdiff_t local_strides[3], remote_strides[3];
static size_t counts[3], levels, pieces, length;

static void describe(Point p) {
  pieces = piece_count(p);
  length = p.row->piece;
  for (size_t i = 0; i < pieces; i++) {
    local_addresses[i] = p.local + i * length;
    remote_addresses[i] = p.remote + remote_offset(p, i);
    local_vectors[i] = (gex_Memvec_t){.gex_addr = local_addresses[i], .gex_len = length};
    remote_vectors[i] = (gex_Memvec_t){.gex_addr = remote_addresses[i], .gex_len = length};
  }
  bool box = p.row->flags & BOX;
  levels = box ? 3 : 1;
  counts[0] = box ? BOX_SIDE : pieces;
  counts[1] = BOX_SIDE;
  counts[2] = pieces / (BOX_SIDE * BOX_SIDE);
  local_strides[0] = length;
  local_strides[1] = length * BOX_SIDE;
  local_strides[2] = length * BOX_SIDE * BOX_SIDE;
  remote_strides[0] = length * PIECE_STRIDE;
  remote_strides[1] = length * LINE_STRIDE;
  remote_strides[2] = length * PLANE_STRIDE;
}

static void prepare_put(Point p) {
  describe(p);
  PUTS.prepare(p);
}

static void prepare_get(Point p) {
  describe(p);
  GETS.prepare(p);
}

static void check_put(Point p) { PUTS.check(p); }

static void check_get(Point p) { GETS.check(p); }

static const Data OUT = {prepare_put, check_put};
static const Data IN = {prepare_get, check_get};

#define VECTOR_PUT(form, flags) \
  gex_VIS_VectorPut##form(p.team, p.peer, pieces, remote_vectors, pieces, local_vectors, flags)
#define VECTOR_GET(form, flags) \
  gex_VIS_VectorGet##form(p.team, pieces, local_vectors, p.peer, pieces, remote_vectors, flags)
#define INDEXED_PUT(form, flags)                                                     \
  gex_VIS_IndexedPut##form(p.team, p.peer, pieces, remote_addresses, length, pieces, \
                           local_addresses, length, flags)
#define INDEXED_GET(form, flags)                                                    \
  gex_VIS_IndexedGet##form(p.team, pieces, local_addresses, length, p.peer, pieces, \
                           remote_addresses, length, flags)
#define STRIDED_PUT(form, flags)                                                             \
  gex_VIS_StridedPut##form(p.team, p.peer, p.remote, remote_strides, p.local, local_strides, \
                           length, counts, levels, flags)
#define STRIDED_GET(form, flags)                                                             \
  gex_VIS_StridedGet##form(p.team, p.local, local_strides, p.peer, p.remote, remote_strides, \
                           length, counts, levels, flags)

#define FORMS(name, TRANSFER)                      \
  LOOP(name, TRANSFER(Blocking, 0))                \
  LOOP(name##_nb, gex_Event_Wait(TRANSFER(NB, 0))) \
  LOOP_THEN(name##_nbi, gex_NBI_Wait(GEX_EC_ALL, 0), TRANSFER(NBI, 0))
FORMS(vector_put, VECTOR_PUT)
FORMS(vector_get, VECTOR_GET)
FORMS(indexed_put, INDEXED_PUT)
FORMS(indexed_get, INDEXED_GET)
FORMS(strided_put, STRIDED_PUT)
FORMS(strided_get, STRIDED_GET)

/* The local side is one piece. */
LOOP(scatter, gex_VIS_IndexedPutBlocking(p.team, p.peer, pieces, remote_addresses, length, 1,
                                         local_addresses, p.size, 0))
LOOP(gather, gex_VIS_IndexedGetBlocking(p.team, 1, local_addresses, p.size, p.peer, pieces,
                                        remote_addresses, length, 0))

LOOP_THEN(peer_completion, await_handled(p, turns), {
  gex_VIS_SetPeerCompletionHandler(H_ARRIVED, p.local, 8, 0);
  STRIDED_PUT(Blocking, 0);
})

static const size_t WORDS[] = {2 * 8, 5 * 8, 30 * 8, 200 * 8, 1024 * 8, MOST_PIECES * 8, 0};
static const size_t FEW_WORDS[] = {4 * 8, 1024 * 8, 0};
static const size_t OF_3[] = {4 * 3, 1000 * 3, 0};
static const size_t OF_40[] = {4 * 40, 1000 * 40, 0};
static const size_t OF_1000[] = {4 * 1000, 1000 * 1000, 0};
static const size_t BOXES[] = {32 * 8, 4096 * 8, 0};

#define ROWS(name, loop, data, order)                                \
  {name, loop, data, WORDS, order, .piece = 8},                      \
  {name ".of3.odd", loop, data, OF_3, order | ODD, .piece = 3},      \
  {name ".of40.heap", loop, data, OF_40, order | HEAP, .piece = 40}, \
  {name ".of1000", loop, data, OF_1000, order, .piece = 1000},       \
  {name ".nb", loop##_nb, data, FEW_WORDS, order, .piece = 8},       \
  {name ".nbi", loop##_nbi, data, FEW_WORDS, order, .piece = 8}

const Row PIECE_ROWS[] = {
    ROWS("vector.put", vector_put, &OUT, SHUFFLED),
    ROWS("vector.get", vector_get, &IN, SHUFFLED),
    ROWS("indexed.put", indexed_put, &OUT, SHUFFLED),
    {"indexed.put.scatter", scatter, &OUT, FEW_WORDS, SHUFFLED, .piece = 8},
    ROWS("indexed.get", indexed_get, &IN, SHUFFLED),
    {"indexed.get.gather", gather, &IN, FEW_WORDS, SHUFFLED, .piece = 8},
    ROWS("strided.put", strided_put, &OUT, 0),
    {"strided.put.box", strided_put, &OUT, BOXES, BOX, .piece = 8},
    {"strided.put.peer_completion", peer_completion, &OUT, FEW_WORDS, .piece = 8},
    ROWS("strided.get", strided_get, &IN, 0),
    {"strided.get.box", strided_get, &IN, BOXES, BOX, .piece = 8},
    {0},
};
