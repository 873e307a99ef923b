/* Vector, indexed and strided transfers, under their GASNet-EX and GASNet-1 names. */
#ifndef GASLINEI_VIS_H
#define GASLINEI_VIS_H

#include "gasnetex.h"

GASNETT_BEGIN_EXTERNC

#define GASLINEI_MAX_PEER_COMPLETION 127
#define GEX_VIS_MAX_PEERCOMPLETION ((size_t)GASLINEI_MAX_PEER_COMPLETION)
void gex_VIS_SetPeerCompletionHandler(gex_AM_Index_t handler, const void *src, size_t nbytes,
                                      gex_Flags_t flags);

#define GASLINEI_GET 0
#define GASLINEI_PUT 1

/* The arguments that describe the two sides of each kind of transfer. */
#define GASLINEI_VECTOR(side) size_t side##_count, const gex_Memvec_t side##_list[]
#define GASLINEI_INDEXED(side) size_t side##_count, void *const side##_list[], size_t side##_each
#define GASLINEI_STRIDED(side) void *side, const ptrdiff_t side##_strides[]
#define GASLINEI_SHAPE size_t element, const size_t count[], size_t levels

/* For each kind of transfer, the library has a call that only copies to or from a neighbour's segment,
 * and returns 0 if it cannot; and a call for anything else, every error included. */
int gaslinei_copy_vector(int direction, const struct gaslinei_window *, GASLINEI_VECTOR(dst),
                         GASLINEI_VECTOR(src));
int gaslinei_copy_indexed(int direction, const struct gaslinei_window *, GASLINEI_INDEXED(dst),
                          GASLINEI_INDEXED(src));
int gaslinei_copy_strided(int direction, const struct gaslinei_window *, GASLINEI_STRIDED(dst),
                          GASLINEI_STRIDED(src), GASLINEI_SHAPE);
gex_Event_t gaslinei_vector(int direction, gex_TM_t, gex_Rank_t, GASLINEI_VECTOR(dst),
                            GASLINEI_VECTOR(src), gex_Flags_t, int mode, const char *call);
gex_Event_t gaslinei_indexed(int direction, gex_TM_t, gex_Rank_t, GASLINEI_INDEXED(dst),
                             GASLINEI_INDEXED(src), gex_Flags_t, int mode, const char *call);
gex_Event_t gaslinei_strided(int direction, gex_TM_t, gex_Rank_t, GASLINEI_STRIDED(dst),
                             GASLINEI_STRIDED(src), GASLINEI_SHAPE, gex_Flags_t, int mode,
                             const char *call);

/* The segment of `rank` if it is mapped here, or NULL. An empty transfer need not name a team. */
GASLINEI_INLINE const struct gaslinei_window *gaslinei_near(gex_TM_t tm, gex_Rank_t rank) {
  const struct gaslinei_window *window;
  uintptr_t shift;
  return tm && gaslinei_find_window(tm, rank, &window, &shift) && window->limit ? window : NULL;
}

#define GASLINEI_DO(kind, direction, tm, flags, mode, ...)                          \
  __extension__({                                                                   \
    const struct gaslinei_window *window = gaslinei_near(tm, rank);                 \
    window && gaslinei_copy_##kind(direction, window, __VA_ARGS__)                  \
        ? GEX_EVENT_INVALID                                                         \
        : GASLINEI_MARKED(gaslinei_##kind)(direction, tm, rank, __VA_ARGS__, flags, mode, __func__); \
  })
#define GASLINEI_DO_VECTOR(direction, tm, flags, mode)                                       \
  GASLINEI_DO(vector, direction, tm, flags, mode, dst_count, (const gex_Memvec_t *)dst_list, \
              src_count, (const gex_Memvec_t *)src_list)
#define GASLINEI_DO_INDEXED(direction, tm, flags, mode)                                      \
  GASLINEI_DO(indexed, direction, tm, flags, mode, dst_count, dst_list, dst_each, src_count, \
              src_list, src_each)
#define GASLINEI_DO_STRIDED(direction, tm, element, count, flags, mode)                      \
  GASLINEI_DO(strided, direction, tm, flags, mode, dst, (const ptrdiff_t *)dst_strides, src, \
              (const ptrdiff_t *)src_strides, element, count, levels)

/* gex_VIS_{Vector,Indexed,Strided}{Put,Get}{Blocking,NB,NBI}. */
#define GASLINEI_VIS(Form, mode, R)                                                               \
  GASLINEI_INLINE R gex_VIS_VectorPut##Form(gex_TM_t tm, gex_Rank_t rank, GASLINEI_VECTOR(dst),   \
                                            GASLINEI_VECTOR(src), gex_Flags_t flags) {            \
    return GASLINEI_AS_##R(GASLINEI_DO_VECTOR(GASLINEI_PUT, tm, flags, mode));                    \
  }                                                                                               \
  GASLINEI_INLINE R gex_VIS_VectorGet##Form(gex_TM_t tm, GASLINEI_VECTOR(dst), gex_Rank_t rank,   \
                                            GASLINEI_VECTOR(src), gex_Flags_t flags) {            \
    return GASLINEI_AS_##R(GASLINEI_DO_VECTOR(GASLINEI_GET, tm, flags, mode));                    \
  }                                                                                               \
  GASLINEI_INLINE R gex_VIS_IndexedPut##Form(gex_TM_t tm, gex_Rank_t rank, GASLINEI_INDEXED(dst), \
                                             GASLINEI_INDEXED(src), gex_Flags_t flags) {          \
    return GASLINEI_AS_##R(GASLINEI_DO_INDEXED(GASLINEI_PUT, tm, flags, mode));                   \
  }                                                                                               \
  GASLINEI_INLINE R gex_VIS_IndexedGet##Form(gex_TM_t tm, GASLINEI_INDEXED(dst), gex_Rank_t rank, \
                                             GASLINEI_INDEXED(src), gex_Flags_t flags) {          \
    return GASLINEI_AS_##R(GASLINEI_DO_INDEXED(GASLINEI_GET, tm, flags, mode));                   \
  }                                                                                               \
  GASLINEI_INLINE R gex_VIS_StridedPut##Form(gex_TM_t tm, gex_Rank_t rank, GASLINEI_STRIDED(dst), \
                                             GASLINEI_STRIDED(src), GASLINEI_SHAPE,               \
                                             gex_Flags_t flags) {                                 \
    return GASLINEI_AS_##R(GASLINEI_DO_STRIDED(GASLINEI_PUT, tm, element, count, flags, mode));   \
  }                                                                                               \
  GASLINEI_INLINE R gex_VIS_StridedGet##Form(gex_TM_t tm, GASLINEI_STRIDED(dst), gex_Rank_t rank, \
                                             GASLINEI_STRIDED(src), GASLINEI_SHAPE,               \
                                             gex_Flags_t flags) {                                 \
    return GASLINEI_AS_##R(GASLINEI_DO_STRIDED(GASLINEI_GET, tm, element, count, flags, mode));   \
  }
GASLINEI_EACH_FORM(GASLINEI_VIS)

typedef struct {
  void *addr;
  size_t len;
} gasnet_memvec_t;

/* In GASNet-1 strides are unsigned, and the first count is the size of an element. */
#define GASLINEI_VECTOR1(side) size_t side##_count, const gasnet_memvec_t side##_list[]
#define GASLINEI_STRIDED1(side) void *side, const size_t side##_strides[]

/* gasnet_{put,get}{v,i,s}{_bulk,_nb_bulk,_nbi_bulk}. */
#define GASLINEI_VIS1(form, mode, R, finish)                                                       \
  GASLINEI_INLINE R gasnet_putv##form(gex_Rank_t rank, GASLINEI_VECTOR1(dst),                      \
                                      GASLINEI_VECTOR1(src)) {                                     \
    finish GASLINEI_DO_VECTOR(GASLINEI_PUT, gaslinei_world, 0, mode);                              \
  }                                                                                                \
  GASLINEI_INLINE R gasnet_getv##form(GASLINEI_VECTOR1(dst), gex_Rank_t rank,                      \
                                      GASLINEI_VECTOR1(src)) {                                     \
    finish GASLINEI_DO_VECTOR(GASLINEI_GET, gaslinei_world, 0, mode);                              \
  }                                                                                                \
  GASLINEI_INLINE R gasnet_puti##form(gex_Rank_t rank, GASLINEI_INDEXED(dst),                      \
                                      GASLINEI_INDEXED(src)) {                                     \
    finish GASLINEI_DO_INDEXED(GASLINEI_PUT, gaslinei_world, 0, mode);                             \
  }                                                                                                \
  GASLINEI_INLINE R gasnet_geti##form(GASLINEI_INDEXED(dst), gex_Rank_t rank,                      \
                                      GASLINEI_INDEXED(src)) {                                     \
    finish GASLINEI_DO_INDEXED(GASLINEI_GET, gaslinei_world, 0, mode);                             \
  }                                                                                                \
  GASLINEI_INLINE R gasnet_puts##form(gex_Rank_t rank, GASLINEI_STRIDED1(dst),                     \
                                      GASLINEI_STRIDED1(src), const size_t count[],                \
                                      size_t levels) {                                             \
    finish GASLINEI_DO_STRIDED(GASLINEI_PUT, gaslinei_world, count[0], count + 1, 0, mode);        \
  }                                                                                                \
  GASLINEI_INLINE R gasnet_gets##form(GASLINEI_STRIDED1(dst), gex_Rank_t rank,                     \
                                      GASLINEI_STRIDED1(src), const size_t count[],                \
                                      size_t levels) {                                             \
    finish GASLINEI_DO_STRIDED(GASLINEI_GET, gaslinei_world, count[0], count + 1, 0, mode);        \
  }
GASLINEI_VIS1(_bulk, GASLINEI_BLOCKING, void, (void))
GASLINEI_VIS1(_nb_bulk, GASLINEI_NB, gex_Event_t, return)
GASLINEI_VIS1(_nbi_bulk, GASLINEI_NBI, void, (void))

GASNETT_END_EXTERNC

#endif
