/* Names that no specification has, yet real clients or GASNet's tests use. New code should not. */
#ifndef GASLINEI_UNDOCUMENTED_H
#define GASLINEI_UNDOCUMENTED_H

#ifndef _STRINGIFY
#define _STRINGIFY(x) GASLINEI_TEXT(x)
#endif
#ifndef _CONCAT
#define _CONCAT(a, b) GASLINEI_PASTE(a, b)
#endif
#ifndef PRIuSZ
#define PRIuSZ "zu"
#define PRIdSZ "zd"
#define PRIxSZ "zx"
#endif
#ifndef SIZEOF_INT
#define SIZEOF_INT 4
#endif
#ifndef SIZEOF_LONG
#define SIZEOF_LONG 8
#endif
#ifndef SIZEOF_VOID_P
#define SIZEOF_VOID_P 8
#endif
#ifndef HAVE_PTHREAD_H
#define HAVE_PTHREAD_H 1
#endif

/* Any number of threads may call the library. Clients size arrays by this. */
#define GASNETT_MAX_THREADS 256
/* Chapel starts no more threads than this. */
#define GASNETI_MAX_THREADS 65536
#define GASNETT_CONFIG_STRING "IMPLEMENTATION=Gasline-" GASLINE_VERSION ",PTR=64bit,nodebug"

#define GASNETT_TRACE_GET_TRACELOCAL() 0
#define GASNETT_TRACE_SET_TRACELOCAL(on) ((void)0)

#define gasneti_builtin_unreachable() __builtin_unreachable()
#define gasneti_mynode gex_System_QueryJobRank()
#define gex_Coll_BarrierBlocking(tm, flags) gex_Event_Wait(gex_Coll_BarrierNB(tm, flags))
#define gasnett_ticks_to_us(ticks) ((uint64_t)(ticks) / 1000)

GASNETT_BEGIN_EXTERNC

/* Chapel takes the addresses of these two. */
static __inline__ __attribute__((__unused__)) void _gasneti_threadkey_init(void) {}
static __inline__ __attribute__((__unused__, __format__(__printf__, 1, 2))) void
_gasnett_trace_printf_noop(const char *format, ...) {
  (void)format;
}

/* If set, attaching calls it with the new segment, before any other rank can return. */
extern void (*gasnet_client_attach_hook)(void *base, uintptr_t size);

uint64_t gasnett_gettimeofday_us(void);
double gasnett_tick_granularityus(void);
double gasnett_tick_overheadus(void);
void *gasnett_mmap(uintptr_t size);

/* Each names the bits of a mask, and returns the room that takes. The buffer may be NULL. */
size_t gasnett_format_dt(char *buffer, uint32_t mask);
size_t gasnett_format_op(char *buffer, uint32_t mask);
size_t gasnett_format_ti(char *buffer, uint32_t mask);

/* Each describes a non-contiguous transfer, in a buffer of the size that its partner gives. */
struct gaslinei_memvec;
struct gaslinei_team;
#define gasnett_format_memveclist_bufsz(count) (8 + 48 * (size_t)(count))
void gasnett_format_memveclist(char *buffer, size_t count, const struct gaslinei_memvec *list);
#define gasnett_format_addrlist_bufsz(count) (48 + 24 * (size_t)(count))
void gasnett_format_addrlist(char *buffer, size_t count, void *const *list, size_t each);
#define gasnett_format_putsgets_bufsz(levels) (128 + 96 * (size_t)(levels))
void gasnett_format_putsgets(char *buffer, void *unused, struct gaslinei_team *tm, uint32_t rank,
                             void *dest, const ptrdiff_t *dest_strides, void *src,
                             const ptrdiff_t *src_strides, size_t element, const size_t *count,
                             size_t levels);

GASNETT_END_EXTERNC

#endif
