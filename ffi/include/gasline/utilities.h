/* Timers, the environment, the system and fatal errors, for gasnet_tools.h. */
#ifndef GASLINEI_UTILITIES_H
#define GASLINEI_UTILITIES_H

GASNETT_BEGIN_EXTERNC

/* A tick is a nanosecond of CLOCK_MONOTONIC. */
typedef uint64_t gasnett_tick_t;
#define GASNETT_TICK_MIN ((gasnett_tick_t)0)
#define GASNETT_TICK_MAX (~(gasnett_tick_t)0)
gasnett_tick_t gasnett_ticks_now(void);
#define gasnett_ticks_to_ns(ticks) ((uint64_t)(ticks))
int gasnett_nsleep(uint64_t nanoseconds);

char *gasnett_format_number(int64_t value, char *buffer, size_t size, int is_mem_size);
int64_t gasnett_parse_int(const char *text, uint64_t mem_size_multiplier);
void gasnett_setenv(const char *key, const char *value);
void gasnett_unsetenv(const char *key);
char *gasnett_getenv(const char *key);
char *gasnett_getenv_withdefault(const char *key, const char *otherwise);
int gasnett_getenv_yesno_withdefault(const char *key, int otherwise);
int64_t gasnett_getenv_int_withdefault(const char *key, int64_t otherwise,
                                       uint64_t mem_size_multiplier);
double gasnett_getenv_dbl_withdefault(const char *key, double otherwise);
int gasnett_verboseenv(void);
void gasnett_envstr_display(const char *key, const char *value, int is_default);
void gasnett_envint_display(const char *key, int64_t value, int is_default, int is_mem_size);
void gasnett_envdbl_display(const char *key, double value, int is_default);

const char *gasnett_gethostname(void);
const char *gasnett_exe_name(void);
int gasnett_cpu_count(void);
uint64_t gasnett_getPhysMemSz(int failure_is_fatal);
#define gasnett_isLittleEndian() 1
const char *gasnett_performance_warning_str(void);
const char *gasnett_release_version_str(void);
uint64_t gasnett_release_version(void);
#define GASNETT_SET_AFFINITY_SUPPORT 1
int gasnett_set_affinity(int cpu);
#define gasnett_sched_yield() ((void)sched_yield())
void gasnett_flush_streams(void);
void gasnett_close_streams(void);
int gasnett_maximize_rlimits(void);
int gasnett_maximize_rlimit(int resource, const char *name);
typedef void (*gasnett_sighandlerfn_t)(int);
gasnett_sighandlerfn_t gasnett_reghandler(int signal_number, gasnett_sighandlerfn_t handler);

uint64_t gasnett_checksum(const void *data, int nbytes);
size_t gasnett_count0s(const void *data, size_t nbytes);
size_t gasnett_count0s_copy(void *dest, const void *src, size_t nbytes);
GASLINEI_INLINE int gasnett_count0s_uint64_t(uint64_t x) {
  /* Adding 0x7F to a byte's low bits carries into its top bit unless they are all zero. */
  const uint64_t low = 0x7F7F7F7F7F7F7F7FULL;
  return __builtin_popcountll(~(((x & low) + low) | x | low));
}
#define gasnett_count0s_uint32_t(x) (gasnett_count0s_uint64_t((uint32_t)(x)) - 4)
#define gasnett_count0s_uintptr_t(x) gasnett_count0s_uint64_t(x)

/* A client may define gasnett_backtrace_user to add its own way of printing a backtrace. */
typedef struct {
  const char *name;
  int (*fnp)(int fd);
  int threadsupport;
} gasnett_backtrace_type_t;
extern gasnett_backtrace_type_t gasnett_backtrace_user;
void gasnett_backtrace_init(const char *exe_name);
int gasnett_print_backtrace(int fd);
extern int (*gasnett_print_backtrace_ifenabled)(int fd);
void gasnett_freezeForDebuggerNow(volatile int *flag, const char *flag_name);
void gasnett_freezeForDebuggerErr(void);
void gasnett_killmyprocess(int status) GASNETT_NORETURN;

char *gaslinei_location(const char *function, const char *file, int line);
void gaslinei_fatal(const char *location, const char *format, ...) GASNETT_NORETURN
    __attribute__((__format__(__printf__, 2, 3)));
#define gasnett_current_loc gaslinei_location(__func__, __FILE__, __LINE__)
#define gasnett_fatalerror(...) gaslinei_fatal(gasnett_current_loc, __VA_ARGS__)
#define gasnett_fatalerror_nopos(...) gaslinei_fatal(NULL, __VA_ARGS__)

/* As in a GASNet built without tracing and statistics. */
#define GASNETT_TRACE_ENABLED 0
#define GASNETT_TRACE_GETMASK() ""
#define GASNETT_STATS_GETMASK() ""
#define GASNETT_TRACE_SETMASK(mask) ((void)0)
#define GASNETT_STATS_SETMASK(mask) ((void)0)
#define GASNETT_STATS_DUMP(reset) ((void)0)
#define GASNETT_TRACE_PRINTF _gasnett_trace_printf_noop
#define GASNETT_TRACE_PRINTF_FORCE _gasnett_trace_printf_noop
#define GASNETT_STATS_PRINTF _gasnett_trace_printf_noop
#define GASNETT_STATS_PRINTF_FORCE _gasnett_trace_printf_noop

GASNETT_END_EXTERNC

#endif
