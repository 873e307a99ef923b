/* Remote atomics: every operation on every type, against plain arithmetic. */
#include "client.h"

enum { BITWISE = GEX_OP_AND | GEX_OP_OR | GEX_OP_XOR, EVERY = (GEX_OP_GET << 1) - 1 };

#define CHECK_TYPE(D, T, allowed, low)                                                            \
  static void check_##D(void) {                                                                   \
    gex_AD_t ad;                                                                                  \
    gex_AD_Create(&ad, world, GEX_DT_##D, allowed, 0);                                            \
    CHECK(gex_AD_QueryDT(ad) == GEX_DT_##D && gex_AD_QueryOps(ad) == (allowed));                  \
    CHECK(gex_AD_QueryTM(ad) == world && !gex_AD_QueryCData(ad));                                 \
    const T starts[] = {12, (T)(low), 5};                                                         \
    for (gex_OP_t op = 1; op < GEX_OP_GET; op <<= 1) {                                            \
      for (size_t i = 0; (op & (allowed)) && i < COUNT(starts); i++) {                            \
        T old = starts[i], a = 5, b = 77, fetched = 99, after, expected;                          \
        switch (op > GEX_OP_CAS ? GEX_OP_TO_NONFETCHING(op) : op) {                               \
          case GEX_OP_AND: expected = (T)((int64_t)old & 5); break;                               \
          case GEX_OP_OR: expected = (T)((int64_t)old | 5); break;                                \
          case GEX_OP_XOR: expected = (T)((int64_t)old ^ 5); break;                               \
          case GEX_OP_ADD: expected = old + a; break;                                             \
          case GEX_OP_SUB: expected = old - a; break;                                             \
          case GEX_OP_MULT: expected = old * a; break;                                            \
          case GEX_OP_MIN: expected = MIN(old, a); break;                                         \
          case GEX_OP_MAX: expected = MAX(old, a); break;                                         \
          case GEX_OP_INC: expected = old + 1; break;                                             \
          case GEX_OP_DEC: expected = old - 1; break;                                             \
          case GEX_OP_SET: expected = a; break;                                                   \
          default: expected = old == a ? b : old;                                                 \
        }                                                                                         \
        OK(gex_AD_OpNBI_##D(ad, NULL, next, there, GEX_OP_SET, old, 0, GEX_FLAG_AD_REL));         \
        gex_NBI_Wait(GEX_EC_PUT, 0);                                                              \
        if (i % 2) OK(gex_AD_OpNBI_##D(ad, &fetched, next, there, op, a, b, 0));                  \
        else gex_Event_Wait(gex_AD_OpNB_##D(ad, &fetched, next, there, op, a, b, 0));             \
        gex_NBI_Wait(GEX_EC_RMW | GEX_EC_PUT, 0);                                                 \
        OK(gex_AD_OpNBI_##D(ad, &after, next, there, GEX_OP_GET, 0, 0, GEX_FLAG_AD_ACQ));         \
        gex_NBI_Wait(GEX_EC_GET, 0);                                                              \
        CHECK(after == expected && fetched == (op > GEX_OP_CAS ? old : 99));                      \
      }                                                                                           \
    }                                                                                             \
    barrier();                                                                                    \
    gex_AD_Destroy(ad);                                                                           \
  }
CHECK_TYPE(I32, int32_t, EVERY, -3)
CHECK_TYPE(U32, uint32_t, EVERY, UINT32_MAX)
CHECK_TYPE(I64, int64_t, EVERY, -(INT64_C(1) << 40))
CHECK_TYPE(U64, uint64_t, EVERY, UINT64_MAX)
CHECK_TYPE(FLT, float, EVERY & ~(BITWISE | GEX_OP_TO_FETCHING(BITWISE)), -2.5)
CHECK_TYPE(DBL, double, EVERY & ~(BITWISE | GEX_OP_TO_FETCHING(BITWISE)), -2.5)

CASE(atomic_operations) {
  check_I32();
  check_U32();
  check_I64();
  check_U64();
  check_FLT();
  check_DBL();
}

/* Neighbours and others add to one word, naming its owner by team rank and by job rank. */
CASE(atomic_contention) {
  enum { EACH = 400 };
  gex_TM_t reversed;
  gex_AD_t ad;
  gex_TM_Split(&reversed, world, 0, -(int)me, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  gex_AD_Create(&ad, reversed, GEX_DT_U64, GEX_OP_FADD, 0);
  char *word = segment_of(world, 0);
  uint64_t sum = 0, total = (uint64_t)EACH * ranks;
  for (int i = 0; i < EACH; i++) {
    uint64_t old;
    gex_Event_Wait(gex_AD_OpNB_U64(ad, &old, i % 2 ? 0 : ranks - 1, word, GEX_OP_FADD, 1, 0,
                                   i % 2 ? GEX_FLAG_RANK_IS_JOBRANK : 0));
    sum += old;
  }
  gex_Event_Wait(
      gex_Coll_ReduceToAllNB(world, &sum, &sum, GEX_DT_U64, 8, 1, GEX_OP_ADD, NULL, NULL, 0));
  CHECK(sum == total * (total - 1) / 2);
  gex_AD_Destroy(ad);
  gex_TM_Destroy(reversed, NULL, 0);
}

/* Each kind of domain makes twice as many additions as the last, so a count tells them apart. */
CASE(atomic_choice) {
  gex_TM_t alone;
  gex_TM_Split(&alone, world, (int)me, 0, NULL, 0, GEX_FLAG_TM_NO_SCRATCH);
  const gex_Flags_t flags[] = {0, GEX_FLAG_AD_FAVOR_REMOTE, GEX_FLAG_AD_FAVOR_MY_RANK,
                               GEX_FLAG_AD_FAVOR_MY_NBRHD, 0};
  for (size_t kind = 0; kind < COUNT(flags); kind++) {
    const int is_alone = kind == COUNT(flags) - 1;
    char *word = (is_alone ? here : there) + 8 * kind;
    gex_AD_t ad;
    gex_AD_Create(&ad, is_alone ? alone : world, GEX_DT_U64, GEX_OP_FADD, flags[kind]);
    for (uint64_t i = 0, old; i < 1U << kind; i++) {
      gex_Event_Wait(gex_AD_OpNB_U64(ad, &old, is_alone ? 0 : next, word, GEX_OP_FADD, 1, 0, 0));
      CHECK(old == i);
    }
    barrier();
    gex_AD_Destroy(ad);
  }
  gex_TM_Destroy(alone, NULL, 0);
}
