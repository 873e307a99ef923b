/* Remote atomics. The operands are chosen so that each operation takes the word from one number to
 * the next, or leaves it alone, and so every result is known. */
#include "sweep.h"

enum { START = 7 };

static gex_AD_t domain;

#define APPLY(form, D, result, op, first, second) \
  gex_AD_Op##form##_##D(domain, result, p.peer, p.remote, op, first, second, 0)

/* The operations whose rows leave the word alone. */
#define IDLE_OPS (GEX_OP_GET | GEX_OP_FAND | GEX_OP_FMULT | GEX_OP_FMIN)

/* Defines WORD_D, the data of the rows on the type T, which the API calls D. */
#define TYPE(D, T)                                                                      \
  typedef T Type##D;                                                                    \
  static void prepare_##D(Point p) {                                                    \
    gex_AD_Create(&domain, p.team, GEX_DT_##D, p.row->op | GEX_OP_SET | GEX_OP_GET, 0); \
    barrier();                                                                          \
    if (me == 0) gex_Event_Wait(APPLY(NB, D, NULL, GEX_OP_SET, START, 0));              \
  }                                                                                     \
  static void check_##D(Point p) {                                                      \
    T word = 0;                                                                         \
    long operations = p.done * (p.row->flags & WINDOWED ? WINDOW : 1);                  \
    if (p.row->flags & EVERYONE) operations *= ranks;                                   \
    if (p.row->op & IDLE_OPS) operations = 0;                                           \
    if (me == 0) {                                                                      \
      gex_Event_Wait(APPLY(NB, D, &word, GEX_OP_GET, 0, 0));                            \
      CHECK(word == (T)(START + operations));                                           \
    }                                                                                   \
    barrier();                                                                          \
    gex_AD_Destroy(domain);                                                             \
  }                                                                                     \
  static const Data WORD_##D = {prepare_##D, check_##D};
TYPE(I32, int32_t)
TYPE(U32, uint32_t)
TYPE(I64, int64_t)
TYPE(U64, uint64_t)
TYPE(FLT, float)
TYPE(DBL, double)

/* What the word holds before and after this turn, in a row that counts. */
#define OLD (START + p.done + i)
#define NEW (OLD + 1)

#define FETCH(name, D, op, first, second, expected)            \
  LOOP(name, {                                                 \
    Type##D fetched = 0;                                       \
    gex_Event_Wait(APPLY(NB, D, &fetched, op, first, second)); \
    CHECK(fetched == (Type##D)(expected));                     \
  })
#define UPDATE(name, D, op, first, second) \
  LOOP(name, gex_Event_Wait(APPLY(NB, D, NULL, op, first, second)))
#define FLOOD(name, D, op, operand) \
  LOOP_THEN(name, gex_NBI_Wait(GEX_EC_RMW, 0), APPLY(NBI, D, NULL, op, operand, 0))

FETCH(fadd_u64, U64, GEX_OP_FADD, 1, 0, OLD)
FETCH(fadd_i32, I32, GEX_OP_FADD, 1, 0, OLD)
FETCH(fadd_dbl, DBL, GEX_OP_FADD, 1, 0, OLD)
FETCH(fsub_i64, I64, GEX_OP_FSUB, -1, 0, OLD)
FETCH(finc_u32, U32, GEX_OP_FINC, 0, 0, OLD)
FETCH(fxor_u64, U64, GEX_OP_FXOR, OLD ^ NEW, 0, OLD)
FETCH(fmax_i64, I64, GEX_OP_FMAX, NEW, 0, OLD)
FETCH(fcas_u64, U64, GEX_OP_FCAS, OLD, NEW, OLD)
FETCH(fcas_dbl, DBL, GEX_OP_FCAS, OLD, NEW, OLD)
FETCH(swap_flt, FLT, GEX_OP_SWAP, NEW, 0, OLD)
FETCH(get_u64, U64, GEX_OP_GET, 0, 0, START)
FETCH(fand_u32, U32, GEX_OP_FAND, 0xff, 0, START)
FETCH(fmult_flt, FLT, GEX_OP_FMULT, 1, 0, START)
FETCH(fmin_dbl, DBL, GEX_OP_FMIN, NEW, 0, START)
FETCH(any_op_u64, U64, p.row->op, 1, 0, OLD)
UPDATE(add_u64, U64, GEX_OP_ADD, 1, 0)
UPDATE(set_i32, I32, GEX_OP_SET, NEW, 0)
UPDATE(cas_u32, U32, GEX_OP_CAS, OLD, NEW)
FLOOD(add_u64_nbi, U64, GEX_OP_ADD, 1)
FLOOD(add_dbl_nbi, DBL, GEX_OP_ADD, 1)
FLOOD(inc_i32_nbi, I32, GEX_OP_INC, 0)
FLOOD(xor_u64_nbi, U64, GEX_OP_XOR, OLD ^ NEW)
FLOOD(max_dbl_nbi, DBL, GEX_OP_MAX, NEW)

/* The operations of a window take effect in any order, so only their results' sum is known. */
LOOP(fadd_u64_nbi, {
  uint64_t fetched[WINDOW];
  uint64_t sum = 0;
  uint64_t first = START + (p.done + i) * WINDOW;
  EACH_SLOT APPLY(NBI, U64, &fetched[slot], GEX_OP_FADD, 1, 0);
  gex_NBI_Wait(GEX_EC_RMW, 0);
  EACH_SLOT sum += fetched[slot] - first;
  CHECK(sum == WINDOW * (WINDOW - 1) / 2);
})

const Row ATOMIC_ROWS[] = {
    {"atomic.nb.fadd.u64", fadd_u64, &WORD_U64, .op = GEX_OP_FADD},
    {"atomic.nb.fadd.u64.self", fadd_u64, &WORD_U64, .flags = SELF, .op = GEX_OP_FADD},
    {"atomic.nb.fadd.u64.variable", any_op_u64, &WORD_U64, .op = GEX_OP_FADD},
    {"atomic.nb.fadd.i32", fadd_i32, &WORD_I32, .op = GEX_OP_FADD},
    {"atomic.nb.fadd.dbl", fadd_dbl, &WORD_DBL, .op = GEX_OP_FADD},
    {"atomic.nb.fsub.i64", fsub_i64, &WORD_I64, .op = GEX_OP_FSUB},
    {"atomic.nb.finc.u32", finc_u32, &WORD_U32, .op = GEX_OP_FINC},
    {"atomic.nb.fxor.u64", fxor_u64, &WORD_U64, .op = GEX_OP_FXOR},
    {"atomic.nb.fand.u32", fand_u32, &WORD_U32, .op = GEX_OP_FAND},
    {"atomic.nb.fmult.flt", fmult_flt, &WORD_FLT, .op = GEX_OP_FMULT},
    {"atomic.nb.fmax.i64", fmax_i64, &WORD_I64, .op = GEX_OP_FMAX},
    {"atomic.nb.fmin.dbl", fmin_dbl, &WORD_DBL, .op = GEX_OP_FMIN},
    {"atomic.nb.fcas.u64", fcas_u64, &WORD_U64, .op = GEX_OP_FCAS},
    {"atomic.nb.fcas.dbl", fcas_dbl, &WORD_DBL, .op = GEX_OP_FCAS},
    {"atomic.nb.swap.flt", swap_flt, &WORD_FLT, .op = GEX_OP_SWAP},
    {"atomic.nb.get.u64", get_u64, &WORD_U64, .op = GEX_OP_GET},
    {"atomic.nb.set.i32", set_i32, &WORD_I32, .op = GEX_OP_SET},
    {"atomic.nb.add.u64", add_u64, &WORD_U64, .op = GEX_OP_ADD},
    {"atomic.nb.add.u64.everyone", add_u64, &WORD_U64, .flags = EVERYONE, .op = GEX_OP_ADD},
    {"atomic.nb.cas.u32", cas_u32, &WORD_U32, .op = GEX_OP_CAS},
    {"atomic.nbi.add.u64", add_u64_nbi, &WORD_U64, .op = GEX_OP_ADD},
    {"atomic.nbi.add.dbl", add_dbl_nbi, &WORD_DBL, .op = GEX_OP_ADD},
    {"atomic.nbi.inc.i32", inc_i32_nbi, &WORD_I32, .op = GEX_OP_INC},
    {"atomic.nbi.xor.u64", xor_u64_nbi, &WORD_U64, .op = GEX_OP_XOR},
    {"atomic.nbi.max.dbl", max_dbl_nbi, &WORD_DBL, .op = GEX_OP_MAX},
    {"atomic.nbi.fadd.u64", fadd_u64_nbi, &WORD_U64, .flags = WINDOWED, .op = GEX_OP_FADD},
    {0},
};
