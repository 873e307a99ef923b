/* Collectives. The barrier is in gasnetex.h, and there are more in gasline.h. */
#ifndef GASLINEI_COLL_H
#define GASLINEI_COLL_H

#include "gasnetex.h"

GASNETT_BEGIN_EXTERNC

typedef void (*gex_Coll_ReduceFn_t)(const void *left, void *right_and_result, size_t count,
                                    const void *cdata);

gex_Event_t gex_Coll_BroadcastNB(gex_TM_t tm, gex_Rank_t root, void *dst, const void *src,
                                 size_t nbytes, gex_Flags_t flags);
gex_Event_t gex_Coll_ReduceToOneNB(gex_TM_t tm, gex_Rank_t root, void *dst, const void *src,
                                   gex_DT_t dt, size_t dt_size, size_t dt_count, gex_OP_t op,
                                   gex_Coll_ReduceFn_t user_op, void *user_cdata,
                                   gex_Flags_t flags);
gex_Event_t gex_Coll_ReduceToAllNB(gex_TM_t tm, void *dst, const void *src, gex_DT_t dt,
                                   size_t dt_size, size_t dt_count, gex_OP_t op,
                                   gex_Coll_ReduceFn_t user_op, void *user_cdata,
                                   gex_Flags_t flags);

#define gex_Coll_BroadcastNB(...) GASLINEI_MARKED(gex_Coll_BroadcastNB(__VA_ARGS__))
#define gex_Coll_ReduceToOneNB(...) GASLINEI_MARKED(gex_Coll_ReduceToOneNB(__VA_ARGS__))
#define gex_Coll_ReduceToAllNB(...) GASLINEI_MARKED(gex_Coll_ReduceToAllNB(__VA_ARGS__))

#include "gasline/old_collectives.h"

GASNETT_END_EXTERNC

#endif
