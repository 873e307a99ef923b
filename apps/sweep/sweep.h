/* The sweep times every call of GASNet-EX that moves data, polls or synchronises. It builds on any
 * thread-safe (PAR) library that offers that API. Each other file holds a table of rows, except
 * main.c, which times them, and data.c, which lays out and checks what they move. */
#ifndef SWEEP_H
#define SWEEP_H

#include <gasnetex.h>

#include <gasnet.h>
#include <gasnet_coll.h>
#include <gasnet_ratomic.h>
#include <gasnet_vis.h>

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KIB = 1 << 10, MIB = 1 << 20, LARGEST = 64 * MIB, WINDOW = 64 };

/* A segment is two areas, each with room for the largest size and margins, and a team's scratch. */
enum { MARGIN = 4 * KIB, AREA = LARGEST + 16 * MARGIN, SCRATCH = 4 * MIB };

typedef struct Row Row;

/* A row at one size. Loops take it by value, so that its fields stay in registers. */
typedef struct {
  const Row *row;
  size_t size;
  gex_TM_t team;
  gex_Rank_t peer; /* its rank in the team */
  bool is_peer;    /* whether this rank is the peer */
  char *local;  /* this rank's buffer: its first area, or memory from malloc */
  char *remote; /* the peer's second area, at the peer's address */
  char *inbox;  /* this rank's second area */
  long done;    /* how many turns of the loop earlier batches made */
} Point;

/* What every rank does before and after the timing of a point. */
typedef struct {
  void (*prepare)(Point);
  void (*check)(Point);
} Data;

enum {
  HEAP = 1 << 0,     /* the local buffer is from malloc */
  ODD = 1 << 1,      /* both buffers are misaligned, by different amounts */
  SELF = 1 << 2,     /* the peer is rank 0 itself, and not the last rank */
  EVERYONE = 1 << 3, /* all ranks run the loop, and not only rank 0 */
  SUBTEAM = 1 << 4,  /* on a team made by gex_TM_Split */
  PAIR = 1 << 5,     /* on a team made by gex_TM_Pair */
  WINDOWED = 1 << 6, /* a turn of the loop is WINDOW operations, on buffers side by side */
  SHUFFLED = 1 << 7, /* the remote pieces are in no order */
  BOX = 1 << 8,      /* the remote pieces form a box of three dimensions */
};

struct Row {
  const char *name;
  void (*loop)(Point, long turns);
  const Data *data;    /* NULL if the loop checks all that there is to check */
  const size_t *sizes; /* rising, and ended by 0; NULL if the row has no size */
  unsigned flags;
  size_t (*limit)(Point); /* the largest size that the library takes */
  size_t piece;           /* the size is made up of pieces this long, with gaps between them */
  double (*trial)(Point); /* in place of a loop: gives one delay, in nanoseconds */
  double spell_ns;        /* how long a rank computes in a trial */
  gex_OP_t op;
};

/* The tables, each ended by a row without a name. */
extern const Row TRANSFER_ROWS[], EVENT_ROWS[], MESSAGE_ROWS[], PIECE_ROWS[], ATOMIC_ROWS[],
    COLLECTIVE_ROWS[], PATTERN_ROWS[];

/* main.c */
extern gex_TM_t world;
extern gex_Rank_t me, ranks;
extern char **segments;
extern atomic_bool warming_up; /* the turn that runs now is not timed */
double now_ns(void);
void barrier(void);
double from_rank(gex_Rank_t root, double value);
_Noreturn void wrong(const char *what);

/* data.c */
extern const size_t ALL_SIZES[], SOME_SIZES[], FEW_SIZES[], ONE_WORD[];
extern const Data PUTS, GETS;
void renew_pattern(void);
char pattern_at(size_t offset);
void fill(char *to, size_t offset, size_t length);
bool matches(const char *data, size_t offset, size_t length);
void clear(char *buffer, size_t length);
bool margins_are_clear(const char *buffer, size_t length);
size_t piece_count(Point);
size_t remote_offset(Point, size_t piece);

/* A box is made of planes of BOX_SIDE by BOX_SIDE pieces. Its strides, in pieces, leave gaps, so
 * that no library can merge two dimensions. */
enum { BOX_SIDE = 4, PIECE_STRIDE = 3, LINE_STRIDE = 13, PLANE_STRIDE = 55 };

/* messages.c */
enum {
  H_PING = 200, H_PONG, H_PING_16, H_PONG_16, H_COUNT, H_COUNT_16, H_TALLY, H_TALLIED, H_DATA,
  H_ECHO_MEDIUM, H_ECHO_LONG, H_ECHO_PREPARED_MEDIUM, H_ECHO_PREPARED_LONG, H_ECHOED, H_ARRIVED,
  H_STAMP,
};
extern atomic_long replies, stamps;
extern _Atomic double stamped_at;
void register_handlers(gex_EP_t);
void await_handled(Point, long messages);

#define CHECK(condition)                 \
  do {                                   \
    if (!(condition)) wrong(#condition); \
  } while (0)

/* Keeps the compiler from merging the turns of a loop. */
#define KEEP() __asm__ volatile("" ::: "memory")

/* Defines a loop. Its statements see the point `p`, the turn `i` and the number of `turns`. They
 * are compiled in place, as in a user's loop, and `finish` runs once after the last turn. */
#define LOOP_THEN(name, finish, ...)      \
  static void name(Point p, long turns) { \
    (void)p;                              \
    for (long i = 0; i < turns; i++) {    \
      __VA_ARGS__;                        \
      KEEP();                             \
    }                                     \
    finish;                               \
  }
#define LOOP(name, ...) LOOP_THEN(name, (void)0, __VA_ARGS__)

/* Expands the arguments first, since a library's calls may be macros that count them. */
#define CALL(function, ...) function(__VA_ARGS__)
#define UNUSED __attribute__((unused))

#define EACH_SLOT for (size_t slot = 0; slot < WINDOW; slot++)

/* Tests need not make progress, so a loop of them has to poll. */
#define POLL_UNTIL_OK(test) \
  while ((test) != GASNET_OK) gasnet_AMPoll()

/* A library may refuse an IMMEDIATE call every time, so a refused one is repeated without the flag.
 * The call sees its `flags`. */
#define IMMEDIATELY(call)                   \
  do {                                      \
    gex_Flags_t flags = GEX_FLAG_IMMEDIATE; \
    if (!(call)) break;                     \
    flags = 0;                              \
    call;                                   \
  } while (0)

#endif
