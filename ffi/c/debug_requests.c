/* What the environment asks of a rank for a debugger's sake: to freeze, or to show its stack. */
#include <execinfo.h>
#include <gasnet_tools.h>
#include <signal.h>

extern volatile int gasnet_frozen;

/* The signal that the variable `key` names, as SIGUSR1, usr1 or 10; or 0 if it is not set. */
static int signal_in(const char *key) {
#define NAMED(name) {#name, SIG##name}
  static const struct {
    const char *name;
    int number;
  } SIGNALS[] = {NAMED(HUP),  NAMED(INT),  NAMED(QUIT), NAMED(ILL),   NAMED(ABRT), NAMED(BUS),
                 NAMED(FPE),  NAMED(USR1), NAMED(SEGV), NAMED(USR2),  NAMED(PIPE), NAMED(ALRM),
                 NAMED(TERM), NAMED(CONT), NAMED(TSTP), NAMED(WINCH), NAMED(URG),  NAMED(XCPU)};
  const char *text = gasnett_getenv_withdefault(key, NULL);
  if (!text || !*text) return 0;
  const char *name = strncasecmp(text, "SIG", 3) == 0 ? text + 3 : text;
  for (size_t i = 0; i < sizeof SIGNALS / sizeof *SIGNALS; i++)
    if (strcasecmp(name, SIGNALS[i].name) == 0 || atoi(text) == SIGNALS[i].number)
      return SIGNALS[i].number;
  gasnett_fatalerror_nopos("%s is '%s': use a signal that can be caught, such as SIGUSR2", key, text);
}

static void freeze(int signal_number) {
  (void)signal_number;
  gasnett_freezeForDebuggerNow(&gasnet_frozen, "gasnet_frozen");
}

static void show_stack(int signal_number) {
  (void)signal_number;
  int saved = errno;
  gasnett_print_backtrace(STDERR_FILENO);
  errno = saved;
}

static void catch_signal(int signal_number, void (*handler)(int)) {
  struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
  if (signal_number) sigaction(signal_number, &action, NULL);
}

void gaslinei_obey_debug_requests(void) {
  int backtrace_signal = signal_in("GASNET_BACKTRACE_SIGNAL");
  /* The first call loads the unwinder, which must not happen inside a signal handler. */
  void *frame;
  if (backtrace_signal) backtrace(&frame, 1);
  catch_signal(backtrace_signal, show_stack);
  catch_signal(signal_in("GASNET_FREEZE_SIGNAL"), freeze);
  if (gasnett_getenv_yesno_withdefault("GASNET_FREEZE", 0)) freeze(0);
}
