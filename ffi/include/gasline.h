/* What Gasline adds to GASNet-EX. Arguments that GASNet-EX has mean what they do there. */
#ifndef GASLINEI_EXTENSIONS_H
#define GASLINEI_EXTENSIONS_H

#include "gasnet_coll.h"

GASNETT_BEGIN_EXTERNC

/* The conduit that the job is using: "smp", "udp", "ofi" or "ibv". */
const char *gasline_conduit(void);

gex_Event_t gaslinei_put_signal(gex_TM_t, gex_Rank_t, void *, const void *, size_t, uint64_t *,
                                gex_OP_t, uint64_t, gex_Event_t *, gex_Flags_t, int mode,
                                const char *call);

/* A put, after which `op` (GEX_OP_SET or GEX_OP_ADD) applies `value` to `flag`, an aligned word of
 * the target's segment. The flag never changes before the data is there. */
#define GASLINEI_SIGNAL_PARAMETERS                                                          \
  gex_TM_t tm, gex_Rank_t rank, void *dest, const void *src, size_t nbytes, uint64_t *flag, \
      gex_OP_t op, uint64_t value
#define GASLINEI_SIGNAL(lc_opt, mode) \
  GASLINEI_MARKED(gaslinei_put_signal)(tm, rank, dest, src, nbytes, flag, op, value, lc_opt, flags, mode, __func__)

GASLINEI_INLINE int gasline_put_signal(GASLINEI_SIGNAL_PARAMETERS, gex_Flags_t flags) {
  return GASLINEI_AS_int(GASLINEI_SIGNAL(GEX_EVENT_DEFER, GASLINEI_BLOCKING));
}

GASLINEI_INLINE gex_Event_t gasline_put_signal_nb(GASLINEI_SIGNAL_PARAMETERS, gex_Event_t *lc_opt,
                                                  gex_Flags_t flags) {
  return GASLINEI_SIGNAL(lc_opt, GASLINEI_NB);
}

GASLINEI_INLINE int gasline_put_signal_nbi(GASLINEI_SIGNAL_PARAMETERS, gex_Event_t *lc_opt,
                                           gex_Flags_t flags) {
  return GASLINEI_AS_int(GASLINEI_SIGNAL(lc_opt, GASLINEI_NBI));
}

/* Reads a flag of this rank's. The data of every put that it counts can then be read. */
GASLINEI_INLINE uint64_t gasline_signal_read(const uint64_t *flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

GASNETT_END_EXTERNC

#endif
