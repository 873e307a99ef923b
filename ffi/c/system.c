/* The tools that wrap the operating system. */
#include <gasnet_tools.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#define BILLION 1000000000U

static uint64_t nanoseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (uint64_t)now.tv_sec * BILLION + (uint64_t)now.tv_nsec;
}

gasnett_tick_t gasnett_ticks_now(void) { return nanoseconds(CLOCK_MONOTONIC); }

uint64_t gasnett_gettimeofday_us(void) { return nanoseconds(CLOCK_REALTIME) / 1000; }

enum { TIMER_SAMPLES = 1000 };

double gasnett_tick_granularityus(void) {
  gasnett_tick_t least = GASNETT_TICK_MAX;
  for (int i = 0; i < TIMER_SAMPLES / 10; i++) {
    gasnett_tick_t before = gasnett_ticks_now(), after;
    do after = gasnett_ticks_now();
    while (after == before);
    least = MIN(least, after - before);
  }
  return least / 1e3;
}

double gasnett_tick_overheadus(void) {
  gasnett_tick_t start = gasnett_ticks_now(), end = start;
  for (int i = 0; i < TIMER_SAMPLES; i++) end = gasnett_ticks_now();
  return (end - start) / 1e3 / TIMER_SAMPLES;
}

int gasnett_nsleep(uint64_t delay) {
  struct timespec span = {delay / BILLION, delay % BILLION};
  return delay ? nanosleep(&span, NULL) : 0;
}

static char host_name[HOST_NAME_MAX + 1], exe_name[PATH_MAX];
static pthread_once_t names_once = PTHREAD_ONCE_INIT;

static void read_names(void) {
  gethostname(host_name, sizeof host_name - 1);
  if (readlink("/proc/self/exe", exe_name, sizeof exe_name - 1) < 0) exe_name[0] = '\0';
}

const char *gasnett_gethostname(void) {
  pthread_once(&names_once, read_names);
  return host_name;
}

const char *gasnett_exe_name(void) {
  pthread_once(&names_once, read_names);
  return exe_name;
}

int gasnett_cpu_count(void) {
  long count = sysconf(_SC_NPROCESSORS_ONLN);
  return count > 0 ? (int)count : 0;
}

uint64_t gasnett_getPhysMemSz(int failure_is_fatal) {
  long pages = sysconf(_SC_PHYS_PAGES);
  if (pages > 0) return (uint64_t)pages * (uint64_t)sysconf(_SC_PAGESIZE);
  if (failure_is_fatal) gasnett_fatalerror_nopos("cannot find the size of physical memory");
  return 0;
}

const char *gasnett_performance_warning_str(void) { return ""; }

const char *gasnett_release_version_str(void) {
  return _STRINGIFY(GASNET_RELEASE_VERSION_MAJOR) "." _STRINGIFY(
      GASNET_RELEASE_VERSION_MINOR) "." _STRINGIFY(GASNET_RELEASE_VERSION_PATCH);
}

uint64_t gasnett_release_version(void) {
  return GASNET_RELEASE_VERSION_MAJOR * UINT64_C(1000000) + GASNET_RELEASE_VERSION_MINOR * 10000 +
         GASNET_RELEASE_VERSION_PATCH;
}

int gasnett_set_affinity(int cpu) {
  int count = gasnett_cpu_count();
  if (cpu < 0 || !count) return -1;
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu % count, &only);
  return sched_setaffinity(0, sizeof only, &only);
}

void *gasnett_mmap(uintptr_t size) {
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? NULL : memory;
}

void gasnett_flush_streams(void) { fflush(NULL); }

void gasnett_close_streams(void) {
  fclose(stdin);
  fclose(stdout);
  fclose(stderr);
}

int gasnett_maximize_rlimit(int resource, const char *name) {
  char key[64];
  snprintf(key, sizeof key, "GASNET_MAXIMIZE_%s", name);
  if (!gasnett_getenv_yesno_withdefault(key, 1)) return 1;
  struct rlimit limit;
  if (getrlimit(resource, &limit)) return 0;
  limit.rlim_cur = limit.rlim_max;
  return setrlimit(resource, &limit) == 0;
}

int gasnett_maximize_rlimits(void) {
#define MAXIMIZE(resource) gasnett_maximize_rlimit(resource, #resource)
  return MAXIMIZE(RLIMIT_CPU) & MAXIMIZE(RLIMIT_DATA) & MAXIMIZE(RLIMIT_RSS) &
         MAXIMIZE(RLIMIT_STACK) & MAXIMIZE(RLIMIT_AS);
}

static void raise_quit(int signal_number) {
  (void)signal_number;
  raise(SIGQUIT);
}

gasnett_sighandlerfn_t gasnett_reghandler(int signal_number, gasnett_sighandlerfn_t handler) {
  gasnett_sighandlerfn_t before = signal(signal_number, handler);
  if (before == SIG_ERR)
    gasnett_fatalerror_nopos("cannot handle signal %d: %s", signal_number, strerror(errno));
  if (signal_number != SIGQUIT) return before;

  /* In GASNet a SIGQUIT handler hears of every request to end the process, even a SIGINT that a
   * shell has set a background job to ignore. Only what nohup ignores stays ignored. */
  static const int REQUESTS[] = {SIGHUP, SIGINT, SIGTERM};
  static gasnett_sighandlerfn_t earlier[sizeof REQUESTS / sizeof *REQUESTS];
  int is_handled = handler != SIG_DFL && handler != SIG_IGN;
  for (size_t i = 0; i < sizeof REQUESTS / sizeof *REQUESTS; i++) {
    struct sigaction now;
    sigaction(REQUESTS[i], NULL, &now);
    int is_unused =
        now.sa_handler == SIG_DFL || (now.sa_handler == SIG_IGN && REQUESTS[i] != SIGHUP);
    if (is_handled && is_unused) earlier[i] = signal(REQUESTS[i], raise_quit);
    if (!is_handled && now.sa_handler == raise_quit) signal(REQUESTS[i], earlier[i]);
  }
  return before;
}

_Static_assert(sizeof(pthread_rwlock_t) <= sizeof(gasnett_rwlock_t), "no room for the lock");
#define POSIX(lock) ((pthread_rwlock_t *)(lock))

void gasnett_rwlock_init(gasnett_rwlock_t *lock) { pthread_rwlock_init(POSIX(lock), NULL); }
void gasnett_rwlock_destroy(gasnett_rwlock_t *lock) { pthread_rwlock_destroy(POSIX(lock)); }
void gasnett_rwlock_wrlock(gasnett_rwlock_t *lock) { pthread_rwlock_wrlock(POSIX(lock)); }
void gasnett_rwlock_unlock(gasnett_rwlock_t *lock) { pthread_rwlock_unlock(POSIX(lock)); }
int gasnett_rwlock_tryrdlock(gasnett_rwlock_t *lock) { return pthread_rwlock_tryrdlock(POSIX(lock)); }
int gasnett_rwlock_trywrlock(gasnett_rwlock_t *lock) { return pthread_rwlock_trywrlock(POSIX(lock)); }

void gasnett_rwlock_rdlock(gasnett_rwlock_t *lock) {
  while (pthread_rwlock_rdlock(POSIX(lock)) == EAGAIN) sched_yield();
}
