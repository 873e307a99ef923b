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

/* In the order of a cudaStream_t or hipStream_t: each starts after the stream's earlier work, and its
 * later work starts when it is complete. They return at once, with GASNET_OK or an error. */
int gasline_put_on_stream(gex_TM_t tm, gex_Rank_t rank, void *dest, const void *src, size_t nbytes,
                          void *stream);
int gasline_get_on_stream(gex_TM_t tm, void *dest, gex_Rank_t rank, const void *src, size_t nbytes,
                          void *stream);
int gasline_put_signal_on_stream(GASLINEI_SIGNAL_PARAMETERS, void *stream);
/* The stream waits until a flag in a segment of this rank is at least `value`. */
int gasline_signal_wait_on_stream(const uint64_t *flag, uint64_t value, void *stream);
#define gasline_put_on_stream(...) GASLINEI_MARKED(gasline_put_on_stream)(__VA_ARGS__)
#define gasline_get_on_stream(...) GASLINEI_MARKED(gasline_get_on_stream)(__VA_ARGS__)
#define gasline_put_signal_on_stream(...) GASLINEI_MARKED(gasline_put_signal_on_stream)(__VA_ARGS__)
#define gasline_signal_wait_on_stream(...) GASLINEI_MARKED(gasline_signal_wait_on_stream)(__VA_ARGS__)

/* Where this rank's kernels reach `address` in the device segment of `rank`; or NULL if they cannot. */
void *gasline_device_pointer(gex_TM_t tm, gex_Rank_t rank, const void *address);

/* The handle by which kernels communicate with the ranks of `tm`; see gasline_device.cuh. Open it once
 * their segments are published, and close it before those are destroyed. Neither call is collective. */
typedef struct gaslinei_device *gasline_device_t;
int gasline_device_open(gasline_device_t *device_p, gex_TM_t tm);
int gasline_device_close(gasline_device_t device);

GASNETT_END_EXTERNC

#endif
