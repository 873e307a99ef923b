/* The GASNet-1 API, in terms of GASNet-EX. */
#ifndef _INCLUDED_GASNET_H
#define _INCLUDED_GASNET_H

#include "gasnet_vis.h"
#include "gasnetex.h"

GASNETT_BEGIN_EXTERNC

typedef gex_Rank_t gasnet_node_t;
typedef gex_Event_t gasnet_handle_t;
typedef gex_Token_t gasnet_token_t;
typedef gex_AM_Index_t gasnet_handler_t;
typedef gex_AM_Arg_t gasnet_handlerarg_t;
typedef gex_RMA_Value_t gasnet_register_value_t;
#define SIZEOF_GASNET_REGISTER_VALUE_T SIZEOF_GEX_RMA_VALUE_T
#define GASNET_INVALID_HANDLE GEX_EVENT_INVALID

typedef struct {
  gasnet_handler_t index;
  gex_AM_Fn_t fnptr;
} gasnet_handlerentry_t;

GASLINEI_INLINE int gasnet_init(int *argc, char ***argv) {
  gex_Client_t client;
  gex_EP_t ep;
  gex_TM_t tm;
  return gex_Client_Init(&client, &ep, &tm, "LEGACY", argc, argv, GEX_FLAG_USES_GASNET1);
}

int gasnet_attach(gasnet_handlerentry_t *table, int count, uintptr_t size, uintptr_t heap_offset);
void gasnet_QueryGexObjects(gex_Client_t *client_p, gex_EP_t *ep_p, gex_TM_t *tm_p,
                            gex_Segment_t *segment_p);
#define gasnet_mynode() gex_System_QueryJobRank()
#define gasnet_nodes() gex_System_QueryJobSize()

typedef gex_HSL_t gasnet_hsl_t;
#define GASNET_HSL_INITIALIZER GEX_HSL_INITIALIZER
#define gasnet_hsl_init gex_HSL_Init
#define gasnet_hsl_destroy gex_HSL_Destroy
#define gasnet_hsl_lock gex_HSL_Lock
#define gasnet_hsl_unlock gex_HSL_Unlock
#define gasnet_hsl_trylock gex_HSL_Trylock
#define gasnet_hold_interrupts() ((void)0)
#define gasnet_resume_interrupts() ((void)0)

/* Active messages. */
#define gasnet_AMMaxArgs() ((size_t)gex_AM_MaxArgs())
#define gasnet_AMMaxMedium() gex_AM_LUBRequestMedium()
#define gasnet_AMMaxLongRequest() gex_AM_LUBRequestLong()
#define gasnet_AMMaxLongReply() gex_AM_LUBReplyLong()

GASLINEI_INLINE int gasnet_AMGetMsgSource(gasnet_token_t token, gasnet_node_t *source_p) {
  gex_Token_Info_t info;
  gex_Token_Info(token, &info, GEX_TI_SRCRANK);
  *source_p = info.gex_srcrank;
  return GASNET_OK;
}

#define GASLINEI_LONG1(name, n)                                                                    \
  GASLINEI_INLINE int name(gasnet_node_t node, gasnet_handler_t handler, const void *src,          \
                           size_t nbytes, void *dest GASLINEI_PARAMETERS(n)) {                     \
    return gex_AM_RequestLong##n(gaslinei_world, node, handler, src, nbytes, dest, GEX_EVENT_NOW,  \
                                 0 GASLINEI_VALUES(n));                                            \
  }

/* gasnet_AM{Request,Reply}{Short,Medium,Long}{0..16} and gasnet_AMRequestLongAsync{0..16}. */
#define GASLINEI_AM1(n)                                                                            \
  GASLINEI_INLINE int gasnet_AMRequestShort##n(gasnet_node_t node,                                 \
                                               gasnet_handler_t handler GASLINEI_PARAMETERS(n)) {  \
    return gex_AM_RequestShort##n(gaslinei_world, node, handler, 0 GASLINEI_VALUES(n));            \
  }                                                                                                \
  GASLINEI_INLINE int gasnet_AMRequestMedium##n(gasnet_node_t node, gasnet_handler_t handler,      \
                                                const void *src,                                   \
                                                size_t nbytes GASLINEI_PARAMETERS(n)) {            \
    return gex_AM_RequestMedium##n(gaslinei_world, node, handler, src, nbytes, GEX_EVENT_NOW,      \
                                   0 GASLINEI_VALUES(n));                                          \
  }                                                                                                \
  GASLINEI_LONG1(gasnet_AMRequestLong##n, n)                                                       \
  GASLINEI_LONG1(gasnet_AMRequestLongAsync##n, n)                                                  \
  GASLINEI_INLINE int gasnet_AMReplyShort##n(gasnet_token_t token,                                 \
                                             gasnet_handler_t handler GASLINEI_PARAMETERS(n)) {    \
    return gex_AM_ReplyShort##n(token, handler, 0 GASLINEI_VALUES(n));                             \
  }                                                                                                \
  GASLINEI_INLINE int gasnet_AMReplyMedium##n(gasnet_token_t token, gasnet_handler_t handler,      \
                                              const void *src,                                     \
                                              size_t nbytes GASLINEI_PARAMETERS(n)) {              \
    return gex_AM_ReplyMedium##n(token, handler, src, nbytes, GEX_EVENT_NOW,                       \
                                 0 GASLINEI_VALUES(n));                                            \
  }                                                                                                \
  GASLINEI_INLINE int gasnet_AMReplyLong##n(gasnet_token_t token, gasnet_handler_t handler,        \
                                            const void *src, size_t nbytes,                        \
                                            void *dest GASLINEI_PARAMETERS(n)) {                   \
    return gex_AM_ReplyLong##n(token, handler, src, nbytes, dest, GEX_EVENT_NOW,                   \
                               0 GASLINEI_VALUES(n));                                              \
  }
GASLINEI_EACH_ARITY(GASLINEI_AM1)

/* Completes before it returns, which every form of gasnet_memset is allowed to do. */
void gasnet_memset(gasnet_node_t node, void *dest, int value, size_t nbytes);
#define gasnet_memset(...) GASLINEI_MARKED(gasnet_memset(__VA_ARGS__))

/* gasnet_{put,get}{,_nb,_nbi}{,_bulk} and gasnet_put{,_nb,_nbi}_val. The source of a put that is
 * not "bulk" may be reused as soon as the call returns. */
#define GASLINEI_COPY1(form, mode, lc_opt, R, finish)                                              \
  GASLINEI_INLINE R gasnet_put##form(gasnet_node_t node, void *dest, const void *src,              \
                                     size_t nbytes) {                                              \
    finish gaslinei_put(gaslinei_world, node, dest, src, nbytes, lc_opt, 0, mode, __func__);       \
  }                                                                                                \
  GASLINEI_INLINE R gasnet_get##form(void *dest, gasnet_node_t node, const void *src,              \
                                     size_t nbytes) {                                              \
    finish gaslinei_get(gaslinei_world, dest, node, src, nbytes, 0, mode, __func__);               \
  }
#define GASLINEI_RMA1(form, Form, mode, R, finish)                                                 \
  GASLINEI_COPY1(form, mode, GEX_EVENT_NOW, R, finish)                                             \
  GASLINEI_COPY1(form##_bulk, mode, GEX_EVENT_DEFER, R, finish)                                    \
  GASLINEI_INLINE R gasnet_put##form##_val(gasnet_node_t node, void *dest,                         \
                                           gasnet_register_value_t value, size_t nbytes) {         \
    finish gex_RMA_Put##Form##Val(gaslinei_world, node, dest, value, nbytes, 0);                   \
  }
GASLINEI_RMA1(, Blocking, GASLINEI_BLOCKING, void, (void))
GASLINEI_RMA1(_nb, NB, GASLINEI_NB, gasnet_handle_t, return)
GASLINEI_RMA1(_nbi, NBI, GASLINEI_NBI, void, (void))

#define gasnet_memset_nbi gasnet_memset
GASLINEI_INLINE gasnet_handle_t gasnet_memset_nb(gasnet_node_t node, void *dest, int value,
                                                 size_t nbytes) {
  gasnet_memset(node, dest, value, nbytes);
  return GASNET_INVALID_HANDLE;
}

#define gasnet_get_val(node, src, nbytes) \
  gex_RMA_GetBlockingVal(gaslinei_world, node, src, nbytes, 0)

/* The value, if it was read at once, or else the library's record of the get. */
typedef struct {
  gasnet_register_value_t gaslinei_value;
  struct gaslinei_value_get *gaslinei_pending;
} gasnet_valget_handle_t;

struct gaslinei_value_get *gaslinei_start_value_get(gasnet_node_t, const void *, size_t);
gasnet_register_value_t gaslinei_finish_value_get(struct gaslinei_value_get *);

GASLINEI_INLINE gasnet_valget_handle_t gasnet_get_nb_val(gasnet_node_t node, const void *src,
                                                         size_t nbytes) {
  gasnet_valget_handle_t handle = {0, NULL};
  char *near;
  if (gaslinei_value_mapped(gaslinei_world, node, src, nbytes, &near)) {
    handle.gaslinei_value = gaslinei_load_value(near, nbytes);
    GASLINEI_FENCE(__ATOMIC_ACQUIRE);
  } else {
    handle.gaslinei_pending = GASLINEI_MARKED(gaslinei_start_value_get)(node, src, nbytes);
  }
  return handle;
}

GASLINEI_INLINE gasnet_register_value_t gasnet_wait_syncnb_valget(gasnet_valget_handle_t handle) {
  return handle.gaslinei_pending ? GASLINEI_MARKED(gaslinei_finish_value_get)(handle.gaslinei_pending)
                                 : handle.gaslinei_value;
}

/* A GASNet-1 "try" polls, which a GASNet-EX "test" does not. */
#define gasnet_wait_syncnb(handle) gex_Event_Wait(handle)
#define gasnet_wait_syncnb_some(handles, count) gex_Event_WaitSome(handles, count, 0)
#define gasnet_wait_syncnb_all(handles, count) gex_Event_WaitAll(handles, count, 0)
#define gasnet_try_syncnb_nopoll(handle) gex_Event_Test(handle)
#define gasnet_try_syncnb_some_nopoll(handles, count) gex_Event_TestSome(handles, count, 0)
#define gasnet_try_syncnb_all_nopoll(handles, count) gex_Event_TestAll(handles, count, 0)
#define gasnet_try_syncnb(handle) (gasnet_AMPoll(), gex_Event_Test(handle))
#define gasnet_try_syncnb_some(handles, count) \
  (gasnet_AMPoll(), gex_Event_TestSome(handles, count, 0))
#define gasnet_try_syncnb_all(handles, count) \
  (gasnet_AMPoll(), gex_Event_TestAll(handles, count, 0))

#define gasnet_wait_syncnbi_gets() gex_NBI_Wait(GEX_EC_GET, 0)
#define gasnet_wait_syncnbi_puts() gex_NBI_Wait(GEX_EC_PUT, 0)
#define gasnet_wait_syncnbi_all() gex_NBI_Wait(GEX_EC_ALL, 0)
#define gasnet_try_syncnbi_gets() (gasnet_AMPoll(), gex_NBI_Test(GEX_EC_GET, 0))
#define gasnet_try_syncnbi_puts() (gasnet_AMPoll(), gex_NBI_Test(GEX_EC_PUT, 0))
#define gasnet_try_syncnbi_all() (gasnet_AMPoll(), gex_NBI_Test(GEX_EC_ALL, 0))
#define gasnet_begin_nbi_accessregion() gex_NBI_BeginAccessRegion(0)
#define gasnet_end_nbi_accessregion() gex_NBI_EndAccessRegion(0)

GASNETT_END_EXTERNC

#endif
