/* Preprocessor loops over the 0 to 16 arguments of an active message. */
#ifndef GASLINEI_ARITY_H
#define GASLINEI_ARITY_H

/* GASLINEI_TIMES_n(F) is F(0) F(1) ... F(n-1). */
#define GASLINEI_TIMES_0(F)
#define GASLINEI_TIMES_1(F) GASLINEI_TIMES_0(F) F(0)
#define GASLINEI_TIMES_2(F) GASLINEI_TIMES_1(F) F(1)
#define GASLINEI_TIMES_3(F) GASLINEI_TIMES_2(F) F(2)
#define GASLINEI_TIMES_4(F) GASLINEI_TIMES_3(F) F(3)
#define GASLINEI_TIMES_5(F) GASLINEI_TIMES_4(F) F(4)
#define GASLINEI_TIMES_6(F) GASLINEI_TIMES_5(F) F(5)
#define GASLINEI_TIMES_7(F) GASLINEI_TIMES_6(F) F(6)
#define GASLINEI_TIMES_8(F) GASLINEI_TIMES_7(F) F(7)
#define GASLINEI_TIMES_9(F) GASLINEI_TIMES_8(F) F(8)
#define GASLINEI_TIMES_10(F) GASLINEI_TIMES_9(F) F(9)
#define GASLINEI_TIMES_11(F) GASLINEI_TIMES_10(F) F(10)
#define GASLINEI_TIMES_12(F) GASLINEI_TIMES_11(F) F(11)
#define GASLINEI_TIMES_13(F) GASLINEI_TIMES_12(F) F(12)
#define GASLINEI_TIMES_14(F) GASLINEI_TIMES_13(F) F(13)
#define GASLINEI_TIMES_15(F) GASLINEI_TIMES_14(F) F(14)
#define GASLINEI_TIMES_16(F) GASLINEI_TIMES_15(F) F(15)

#define GASLINEI_EACH_ARITY(F) \
  F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15) F(16)

/* The trailing parameters of a function with n handler arguments. */
#define GASLINEI_PARAMETER(i) , gex_AM_Arg_t gaslinei_a##i
#define GASLINEI_PARAMETERS(n) GASLINEI_TIMES_##n(GASLINEI_PARAMETER)

/* Declares those parameters as an array, which GASLINEI_ARGS passes on with its length. The
 * leading zero is there because C has no empty arrays. */
#define GASLINEI_VALUE(i) , gaslinei_a##i
#define GASLINEI_VALUES(n) GASLINEI_TIMES_##n(GASLINEI_VALUE)
#define GASLINEI_PACK(n) const gex_AM_Arg_t gaslinei_args[] = {0 GASLINEI_VALUES(n)}
#define GASLINEI_ARGS(n) gaslinei_args + 1, n

/* One less than the number of its arguments. */
#define GASLINEI_COUNT_REST(...) \
  GASLINEI_18TH(__VA_ARGS__, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0, ~)
#define GASLINEI_18TH(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, this_one, ...) this_one

/* `name` followed by the number of handler arguments, given those and the argument before them. */
#define GASLINEI_NUMBERED(name, ...) GASLINEI_PASTE(name, GASLINEI_COUNT_REST(__VA_ARGS__))
#define GASLINEI_NUMBERED_V2(name, ...) GASLINEI_PASTE(GASLINEI_NUMBERED(name, __VA_ARGS__), _v2)

#endif
