/* The sizes, and the bytes that transfers carry. A source holds a pattern that has no zero and is
 * new for each point. A destination starts as zeros, so a missing, stale or stray byte shows. */
#include "sweep.h"

const size_t ALL_SIZES[] = {1,      3,      8,   13,      32,      57,       100,     256,
                            700,    1500,   4096, 9000,   20000,   40000,    65536,   100000,
                            200000, 500000, MIB, 3000000, 9000000, 24000000, LARGEST, 0};
const size_t SOME_SIZES[] = {1, 8, 100, 1500, 9000, 70000, 500000, 3000000, 0};
const size_t FEW_SIZES[] = {8, 1500, 70000, 0};
const size_t ONE_WORD[] = {8, 0};

/* Primes: no fragment that a library misplaces is likely to be off by a multiple of the period, and
 * multiplying by SHUFFLE permutes any number of pieces that is used here. */
enum { PERIOD = 65521, SHUFFLE = 7919 };
enum { GUARD = 64 };

static char noise[PERIOD];
static size_t phase;

void renew_pattern(void) {
  uint32_t state = 1;
  for (size_t i = 0; !noise[PERIOD - 1]; i++) {
    state = state * 1664525 + 1013904223;
    noise[i] = (char)(1 + (state >> 16) % 255);
  }
  phase = (phase + 101) % PERIOD;
}

char pattern_at(size_t offset) { return noise[(phase + offset) % PERIOD]; }

/* The pattern from `offset` on, as far as it is contiguous, and at most `*length` bytes. */
static const char *stretch(size_t offset, size_t *length) {
  size_t start = (phase + offset) % PERIOD;
  if (*length > PERIOD - start) *length = PERIOD - start;
  return noise + start;
}

void fill(char *to, size_t offset, size_t length) {
  for (size_t at = 0, step; at < length; at += step) {
    step = length - at;
    const char *expected = stretch(offset + at, &step);
    memcpy(to + at, expected, step);
  }
}

bool matches(const char *data, size_t offset, size_t length) {
  for (size_t at = 0, step; at < length; at += step) {
    step = length - at;
    const char *expected = stretch(offset + at, &step);
    if (memcmp(data + at, expected, step) != 0) return false;
  }
  return true;
}

void clear(char *buffer, size_t length) { memset(buffer - GUARD, 0, length + 2 * GUARD); }

static bool is_clear(const char *data, size_t length) {
  return data[0] == 0 && memcmp(data, data + 1, length - 1) == 0;
}

bool margins_are_clear(const char *buffer, size_t length) {
  return is_clear(buffer - GUARD, GUARD) && is_clear(buffer + length, GUARD);
}

static size_t piece_length(Point p) { return p.row->piece ? p.row->piece : p.size; }

size_t piece_count(Point p) { return p.row->flags & WINDOWED ? WINDOW : p.size / piece_length(p); }

/* Where a piece lies in the remote buffer. In the local one, pieces are side by side. */
size_t remote_offset(Point p, size_t piece) {
  size_t length = piece_length(p);
  if (!p.row->piece) return piece * length;
  if (p.row->flags & SHUFFLED) piece = piece * SHUFFLE % piece_count(p);
  if (!(p.row->flags & BOX)) return piece * PIECE_STRIDE * length;
  size_t line = piece / BOX_SIDE;
  size_t plane = line / BOX_SIDE;
  return (piece % BOX_SIDE * PIECE_STRIDE + line % BOX_SIDE * LINE_STRIDE + plane * PLANE_STRIDE) *
         length;
}

static size_t local_span(Point p) { return piece_count(p) * piece_length(p); }

static size_t remote_span(Point p) { return local_span(p) * (p.row->piece ? PIECE_STRIDE + 1 : 1); }

static void prepare_put(Point p) {
  if (me == 0) fill(p.local, 0, local_span(p));
  if (p.is_peer) clear(p.inbox, remote_span(p));
}

static void check_put(Point p) {
  if (!p.is_peer) return;
  size_t length = piece_length(p);
  for (size_t i = 0; i < piece_count(p); i++) {
    char *piece = p.inbox + remote_offset(p, i);
    CHECK(matches(piece, i * length, length));
    if (p.row->piece) memset(piece, 0, length);
  }
  /* With the pieces wiped, whatever is left was written into a gap. */
  if (p.row->piece) CHECK(is_clear(p.inbox, remote_span(p)));
  CHECK(margins_are_clear(p.inbox, remote_span(p)));
}

static void prepare_get(Point p) {
  if (me == 0) clear(p.local, local_span(p));
  if (p.is_peer) fill(p.inbox, 0, remote_span(p));
}

static void check_get(Point p) {
  if (me != 0) return;
  size_t length = piece_length(p);
  for (size_t i = 0; i < piece_count(p); i++)
    CHECK(matches(p.local + i * length, remote_offset(p, i), length));
  CHECK(margins_are_clear(p.local, local_span(p)));
}

const Data PUTS = {prepare_put, check_put};
const Data GETS = {prepare_get, check_get};
