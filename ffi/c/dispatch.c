/* Calls a client's handler. This is C because the inline calls of the headers read a thread-local
 * variable that it sets, and Rust cannot export one. */
#include <gasnetex.h>

__thread gex_Rank_t gaslinei_in_handler;

/* Here too, since a program may have its own copy of a variable of the shared library. */
struct gaslinei_window gaslinei_windows[GASLINEI_FIXED_WINDOWS];
uintptr_t gaslinei_shifts[GASLINEI_FIXED_WINDOWS];

struct gaslinei_window *gaslinei_fixed_windows(void) { return gaslinei_windows; }
uintptr_t *gaslinei_fixed_shifts(void) { return gaslinei_shifts; }

#define TYPE(i) , gex_AM_Arg_t
#define VALUE(i) , args[i]
#define CALL(n, types, ...)                                                              \
  case n:                                                                                \
    ((void (*)(types GASLINEI_TIMES_##n(TYPE)))handler)(__VA_ARGS__ GASLINEI_TIMES_##n(VALUE)); \
    break;
#define WITH_PAYLOAD gex_Token_t, void *, size_t
#define CALL_SHORT(n) CALL(n, gex_Token_t, token)
#define CALL_WITH_PAYLOAD(n) CALL(n, WITH_PAYLOAD, token, payload, nbytes)

void gaslinei_run_short(gex_AM_Fn_t handler, gex_Token_t token, const gex_AM_Arg_t *args,
                        size_t nargs) {
  gaslinei_in_handler = GEX_RANK_INVALID;
  switch (nargs) { GASLINEI_EACH_ARITY(CALL_SHORT) }
  gaslinei_in_handler = 0;
}

void gaslinei_run_with_payload(gex_AM_Fn_t handler, gex_Token_t token, const gex_AM_Arg_t *args,
                               size_t nargs, void *payload, size_t nbytes) {
  gaslinei_in_handler = GEX_RANK_INVALID;
  switch (nargs) { GASLINEI_EACH_ARITY(CALL_WITH_PAYLOAD) }
  gaslinei_in_handler = 0;
}
