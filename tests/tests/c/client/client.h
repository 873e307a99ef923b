/* What the cases of the C test client share. `client CASE` runs one case on every rank. */
#include <gasline.h>
#include <gasnet.h>
#include <gasnet_coll.h>
#include <gasnet_mk.h>
#include <gasnet_ratomic.h>
#include <gasnet_vis.h>

#define CHECK(cond) ((cond) ? (void)0 : fail(__FILE__, __LINE__, #cond))
#define OK(call) CHECK((call) == GASNET_OK)
#define COUNT(array) (sizeof(array) / sizeof *(array))

void fail(const char *file, int line, const char *what) GASNETT_NORETURN;

/* A case that starts the job itself. */
#define BARE_CASE(name)                                                       \
  static void name##_case(void);                                              \
  __attribute__((constructor)) static void add_##name(void) {                 \
    add_case(#name, name##_case);                                             \
  }                                                                           \
  static void name##_case(void)

/* A case that finds the job started and the segments attached. */
#define CASE(name)               \
  static void name##_body(void); \
  BARE_CASE(name) {              \
    start(0);                    \
    attach();                    \
    name##_body();               \
  }                              \
  static void name##_body(void)

void add_case(const char *name, void (*run)(void));

enum { MIB = 1 << 20, SEGMENT = 12 * MIB };

extern gex_Client_t client;
extern gex_EP_t endpoint;
extern gex_TM_t world;
extern gex_Segment_t segment;
extern gex_Rank_t me, ranks, next, previous;
extern char *here, *there; /* the segments of this rank and the next */

void start(gex_Flags_t flags);
void attach(void);
void barrier(void);
char *segment_of(gex_TM_t tm, gex_Rank_t rank);

/* Registers a handler on every rank. Collective. */
void add_handler(gex_AM_Index_t *index, gex_AM_Fn_t handler, gex_Flags_t kind, unsigned nargs);
#define HANDLER(index, function, kind, nargs) \
  add_handler(&index, (gex_AM_Fn_t)function, GEX_FLAG_AM_##kind, nargs)

gex_Rank_t source_of(gex_Token_t token);

/* Bytes that depend on the seed and on their position. */
void fill(void *buffer, size_t nbytes, unsigned seed);
int holds(const void *buffer, size_t nbytes, unsigned seed);

/* Counts handlers that have run; await(n) waits for n of them and takes them off the count. */
void arrive(void);
void await(unsigned count);

/* The bytes that malloc has given out. A sanitizer's malloc says 0. */
size_t heap_in_use(void);
