/* NaN and signed zero give one answer, whatever the path and the order of the operands. */
#include <fenv.h>
#include <math.h>

#include "client.h"

static double over_all(double value, gex_OP_t op) {
  gex_Event_Wait(gex_Coll_ReduceToAllNB(world, &value, &value, GEX_DT_DBL, 8, 1, op, NULL, NULL, 0));
  return value;
}

static void reduce_many(size_t count, gex_Rank_t odd_one) {
  float *mine = (float *)here, *result = mine + count;
  for (size_t i = 0; i < count; i++) mine[i] = me == odd_one && i % 3 == 0 ? NAN : (float)me;
  gex_Event_Wait(gex_Coll_ReduceToAllNB(world, result, mine, GEX_DT_FLT, 4, count, GEX_OP_MAX, NULL, NULL, 0));
  for (size_t i = 0; i < count; i++) CHECK(i % 3 == 0 ? isnan(result[i]) : result[i] == (float)(ranks - 1));
  gex_Event_Wait(gex_Coll_ReduceToOneNB(world, 0, result, mine, GEX_DT_FLT, 4, count, GEX_OP_MIN, NULL, NULL, 0));
  for (size_t i = 0; me == 0 && i < count; i++) CHECK(i % 3 == 0 ? isnan(result[i]) : result[i] == 0);
}

/* Applies `op` to the next rank's word when that holds `word`, and returns what it then holds. */
static double apply(gex_AD_t ad, double word, gex_OP_t op, double first, double second) {
  double old, now;
  gex_Event_Wait(gex_AD_OpNB_DBL(ad, NULL, next, there, GEX_OP_SET, word, 0, 0));
  gex_Event_Wait(gex_AD_OpNB_DBL(ad, &old, next, there, op, first, second, 0));
  gex_Event_Wait(gex_AD_OpNB_DBL(ad, &now, next, there, GEX_OP_GET, 0, 0, 0));
  CHECK(memcmp(&old, &word, sizeof old) == 0);
  return now;
}

CASE(nan_wins) {
  gex_AD_t ad;
  feclearexcept(FE_ALL_EXCEPT);
  for (gex_Rank_t odd_one = 0; odd_one < ranks; odd_one++) {
    const double value = me == odd_one ? NAN : me;
    CHECK(isnan(over_all(value, GEX_OP_MAX)) && isnan(over_all(value, GEX_OP_MIN)));
    CHECK(!signbit(over_all(me == odd_one ? 0.0 : -0.0, GEX_OP_MAX)));
    CHECK(signbit(over_all(me == odd_one ? -0.0 : 0.0, GEX_OP_MIN)));
    for (size_t count = 5; count < 600000; count *= 45) reduce_many(count, odd_one);
  }
  barrier();
  gex_AD_Create(&ad, world, GEX_DT_DBL, GEX_OP_SET | GEX_OP_GET | GEX_OP_FMIN | GEX_OP_FMAX, 0);
  for (int is_max = 0; is_max < 2; is_max++) {
    const gex_OP_t op = is_max ? GEX_OP_FMAX : GEX_OP_FMIN;
    CHECK(isnan(apply(ad, NAN, op, 1, 0)) && isnan(apply(ad, 1, op, NAN, 0)));
    CHECK(isnan(apply(ad, -NAN, op, INFINITY, 0)) && isnan(apply(ad, -INFINITY, op, -NAN, 0)));
    CHECK(!signbit(apply(ad, 0.0, op, -0.0, 0)) ? is_max : !is_max);
    CHECK(!signbit(apply(ad, -0.0, op, 0.0, 0)) ? is_max : !is_max);
    CHECK(apply(ad, -2, op, -3, 0) == (is_max ? -2 : -3) && apply(ad, -2, op, 3, 0) == (is_max ? 3 : -2));
  }
  CHECK(!fetestexcept(FE_INVALID));
  gex_AD_Destroy(ad);
}

CASE(float_compare_and_swap) {
  gex_AD_t ad;
  gex_AD_Create(&ad, world, GEX_DT_DBL, GEX_OP_SET | GEX_OP_GET | GEX_OP_FCAS, 0);
  CHECK(apply(ad, 2, GEX_OP_FCAS, 2, 5) == 5 && apply(ad, 2, GEX_OP_FCAS, -2, 5) == 2);
  CHECK(apply(ad, -0.0, GEX_OP_FCAS, 0.0, 5) == 5 && isnan(apply(ad, NAN, GEX_OP_FCAS, NAN, 5)));
  gex_AD_Destroy(ad);
}
