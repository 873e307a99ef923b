/* The tools for fatal errors, backtraces and waiting for a debugger. */
#include <execinfo.h>
#include <gasnet_tools.h>
#include <signal.h>

#pragma weak gasnett_backtrace_user

/* Whether a backtrace was asked for and is still to come, so that an abort prints no second one. */
static volatile sig_atomic_t backtrace_due;
static int freezes_on_error;

int gasnett_print_backtrace(int fd) {
  const gasnett_backtrace_type_t *user = &gasnett_backtrace_user;
  const char *chosen = getenv("GASNET_BACKTRACE_TYPE");
  if (user && user->fnp && (!chosen || strcasestr(chosen, user->name)) && user->fnp(fd) == 0)
    return 0;
  void *frames[64];
  int depth = backtrace(frames, sizeof frames / sizeof *frames);
  backtrace_symbols_fd(frames, depth, fd);
  return depth == 0;
}

static int print_if_due(int fd) {
  if (!backtrace_due) return 1;
  backtrace_due = 0;
  return gasnett_print_backtrace(fd);
}

int (*gasnett_print_backtrace_ifenabled)(int fd) = print_if_due;

void gasnett_backtrace_init(const char *exe_name) {
  (void)exe_name;
  freezes_on_error = gasnett_getenv_yesno_withdefault("GASNET_FREEZE_ON_ERROR", 0);
  backtrace_due = gasnett_getenv_yesno_withdefault("GASNET_BACKTRACE", 0);
  /* The first call loads the unwinder, which must not happen inside a signal handler. */
  void *frame;
  if (backtrace_due) backtrace(&frame, 1);
}

void gasnett_freezeForDebuggerNow(volatile int *flag, const char *flag_name) {
  fprintf(stderr, "gasline: process %d on %s is frozen: attach a debugger and set %s to 0\n",
          (int)getpid(), gasnett_gethostname(), flag_name);
  for (*flag = 1; *flag;) sleep(1);
}

volatile int gasnet_frozen;

void gasnett_freezeForDebuggerErr(void) {
  if (freezes_on_error) gasnett_freezeForDebuggerNow(&gasnet_frozen, "gasnet_frozen");
  freezes_on_error = 0;
}

/* What every fatal error does between its message and the end of the process. */
void gaslinei_debug_failure(void) {
  gasnett_freezeForDebuggerErr();
  gasnett_print_backtrace_ifenabled(STDERR_FILENO);
}

static void on_crash(int signal_number) {
  gaslinei_debug_failure();
  raise(signal_number);
}

/* Catches crashes only if the environment asks for a backtrace or a freeze. */
void gaslinei_debug_init(void) {
  static const int CRASHES[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
  gasnett_backtrace_init(NULL);
  if (!backtrace_due && !freezes_on_error) return;
  struct sigaction once = {.sa_handler = on_crash, .sa_flags = SA_RESETHAND | SA_NODEFER};
  for (size_t i = 0; i < sizeof CRASHES / sizeof *CRASHES; i++) sigaction(CRASHES[i], &once, NULL);
}

char *gaslinei_location(const char *function, const char *file, int line) {
  char *text;
  return asprintf(&text, "%s() at %s:%d", function, file, line) < 0 ? NULL : text;
}

void gaslinei_fatal(const char *location, const char *format, ...) {
  va_list args;
  va_start(args, format);
  char *message;
  if (vasprintf(&message, format, args) < 0) message = (char *)format;
  va_end(args);
  fflush(NULL);
  fprintf(stderr, "*** FATAL ERROR%s%s: %s\n", location ? " in " : "", location ? location : "",
          message);
  gasnett_backtrace_init(NULL);
  gaslinei_debug_failure();
  abort();
}

void gasnett_killmyprocess(int status) { _exit(status); }
