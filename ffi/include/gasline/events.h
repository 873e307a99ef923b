/* Waiting for operations, for gasnetex.h. */
#ifndef GASLINEI_EVENTS_H
#define GASLINEI_EVENTS_H

/* How a call completes: before it returns, by an event, or among the thread's implicit operations.
 * The library's entry points take one of these, and the public name of the call for their errors.
 * They return GEX_EVENT_NO_OP if they did nothing, and otherwise an event only for GASLINEI_NB. */
#define GASLINEI_BLOCKING 0
#define GASLINEI_NB 1
#define GASLINEI_NBI 2

/* Gives DEFINE each form of an operation: its GASNet-EX suffix, its mode and its return type. */
#define GASLINEI_EACH_FORM(DEFINE)         \
  DEFINE(Blocking, GASLINEI_BLOCKING, int) \
  DEFINE(NB, GASLINEI_NB, gex_Event_t)     \
  DEFINE(NBI, GASLINEI_NBI, int)
#define GASLINEI_AS_int(event) ((event) == GEX_EVENT_NO_OP)
#define GASLINEI_AS_gex_Event_t(event) (event)

int gaslinei_test(gex_Event_t event);
void gaslinei_wait(gex_Event_t event);

GASLINEI_INLINE int gex_Event_Test(gex_Event_t event) {
  return event ? GASLINEI_MARKED(gaslinei_test)(event) : GASNET_OK;
}

GASLINEI_INLINE void gex_Event_Wait(gex_Event_t event) {
  if (event) GASLINEI_MARKED(gaslinei_wait)(event);
}

int gex_Event_TestSome(gex_Event_t *events, size_t count, gex_Flags_t flags);
int gex_Event_TestAll(gex_Event_t *events, size_t count, gex_Flags_t flags);
void gex_Event_WaitSome(gex_Event_t *events, size_t count, gex_Flags_t flags);
void gex_Event_WaitAll(gex_Event_t *events, size_t count, gex_Flags_t flags);
gex_Event_t gex_Event_QueryLeaf(gex_Event_t root, gex_EC_t category);

int gex_NBI_Test(gex_EC_t categories, gex_Flags_t flags);
void gex_NBI_Wait(gex_EC_t categories, gex_Flags_t flags);
void gex_NBI_BeginAccessRegion(gex_Flags_t flags);
gex_Event_t gex_NBI_EndAccessRegion(gex_Flags_t flags);

#define gex_Event_TestSome(...) GASLINEI_MARKED(gex_Event_TestSome(__VA_ARGS__))
#define gex_Event_TestAll(...) GASLINEI_MARKED(gex_Event_TestAll(__VA_ARGS__))
#define gex_Event_WaitSome(...) GASLINEI_MARKED(gex_Event_WaitSome(__VA_ARGS__))
#define gex_Event_WaitAll(...) GASLINEI_MARKED(gex_Event_WaitAll(__VA_ARGS__))
#define gex_Event_QueryLeaf(...) GASLINEI_MARKED(gex_Event_QueryLeaf(__VA_ARGS__))
#define gex_NBI_EndAccessRegion(...) GASLINEI_MARKED(gex_NBI_EndAccessRegion(__VA_ARGS__))
#define gex_NBI_Test(...) GASLINEI_MARKED(gex_NBI_Test(__VA_ARGS__))
#define gex_NBI_Wait(...) GASLINEI_MARKED(gex_NBI_Wait(__VA_ARGS__))

#endif
