/* The tools that read and report environment variables. */
#include <gasnet_tools.h>
#include <search.h>

static const char UNITS[] = "KMGTP";

/* Whether this process reports for the job: rank 0 does, and so does a program that is in none. */
static int reports = 1;

void gaslinei_set_reporting(int on) { reports = on; }

char *gasnett_format_number(int64_t value, char *buffer, size_t size, int is_mem_size) {
  int unit = 0;
  while (is_mem_size && value && value % 1024 == 0 && UNITS[unit]) {
    value /= 1024;
    unit++;
  }
  if (unit) snprintf(buffer, size, "%" PRId64 " %cB", value, UNITS[unit - 1]);
  else snprintf(buffer, size, "%" PRId64 "%s", value, is_mem_size ? " B" : "");
  return buffer;
}

static const char *skip_spaces(const char *text) {
  while (isspace((unsigned char)*text)) text++;
  return text;
}

/* Reads a number, and returns whether that was all there was. */
static int parse_int(const char *text, uint64_t multiplier, int64_t *value_p) {
  char *end;
  text = skip_spaces(text);
  int is_hex = strncasecmp(text + (*text == '-' || *text == '+'), "0x", 2) == 0;
  errno = 0;
  int64_t whole = strtoll(text, &end, is_hex ? 16 : 10);
  int in_range = errno == 0;
  /* Floating point only for a fraction: clients may trap on its flags. */
  int has_fraction = multiplier && !is_hex && (*end == '.' || *end == 'e' || *end == 'E');
  double real = has_fraction ? strtod(text, &end) : 0;

  const char *rest = skip_spaces(end);
  const char *unit = multiplier && *rest ? strchr(UNITS, toupper((unsigned char)*rest)) : NULL;
  if (unit) {
    multiplier = (uint64_t)1024 << 10 * (unit - UNITS);
    rest++;
  }
  if (multiplier && toupper((unsigned char)*rest) == 'B') {
    if (!unit) multiplier = 1;
    rest++;
  }
  if (has_fraction) {
    real *= (double)multiplier;
    in_range = real > -0x1p63 && real < 0x1p63;
    *value_p = in_range ? (int64_t)real : 0;
  } else if (__builtin_mul_overflow(whole, multiplier ? multiplier : 1, value_p)) {
    in_range = 0;
  }
  return in_range && end != text && !*skip_spaces(rest);
}

int64_t gasnett_parse_int(const char *text, uint64_t mem_size_multiplier) {
  int64_t value = 0;
  if (text) parse_int(text, mem_size_multiplier, &value);
  return value;
}

void gasnett_setenv(const char *key, const char *value) {
  if (setenv(key, value, 1)) gasnett_fatalerror_nopos("cannot set '%s': %s", key, strerror(errno));
}

void gasnett_unsetenv(const char *key) { unsetenv(key); }

char *gasnett_getenv(const char *key) { return getenv(key); }

/* 1 for yes, 0 for no and -1 for anything else. */
static int parse_yesno(const char *text) {
  static const char *const WORDS[] = {"n", "y", "no", "yes", "0", "1", "false", "true"};
  for (size_t i = 0; i < sizeof WORDS / sizeof *WORDS; i++)
    if (strcasecmp(text, WORDS[i]) == 0) return i % 2;
  return -1;
}

int gasnett_verboseenv(void) {
  const char *setting = getenv("GASNET_VERBOSEENV");
  return reports && setting && parse_yesno(setting) != 0;
}

static int compare_keys(const void *a, const void *b) { return strcmp(a, b); }

void gasnett_envstr_display(const char *key, const char *value, int is_default) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void *shown;
  if (!gasnett_verboseenv()) return;
  pthread_mutex_lock(&lock);
  if (!tfind(key, &shown, compare_keys)) {
    char *copy = strdup(key);
    if (copy) tsearch(copy, &shown, compare_keys);
    fprintf(stderr, "ENV parameter: %s = %s%s\n", key, value ? value : "*not set*",
            is_default ? "   (default)" : "");
  }
  pthread_mutex_unlock(&lock);
}

void gasnett_envint_display(const char *key, int64_t value, int is_default, int is_mem_size) {
  char text[32];
  gasnett_format_number(value, text, sizeof text, is_mem_size);
  gasnett_envstr_display(key, text, is_default);
}

void gasnett_envdbl_display(const char *key, double value, int is_default) {
  char text[32];
  snprintf(text, sizeof text, "%g", value);
  gasnett_envstr_display(key, text, is_default);
}

char *gasnett_getenv_withdefault(const char *key, const char *otherwise) {
  char *text = getenv(key);
  gasnett_envstr_display(key, text ? text : otherwise, !text);
  return text ? text : (char *)otherwise;
}

/* An empty variable counts as unset where a value has to be parsed. */
static const char *setting(const char *key) {
  const char *text = getenv(key);
  return text && *text ? text : NULL;
}

int gasnett_getenv_yesno_withdefault(const char *key, int otherwise) {
  const char *text = setting(key);
  int value = text ? parse_yesno(text) : otherwise != 0;
  if (value < 0) gasnett_fatalerror_nopos("%s is '%s': use yes, no, 1 or 0", key, text);
  gasnett_envstr_display(key, value ? "YES" : "NO", !text);
  return value;
}

int64_t gasnett_getenv_int_withdefault(const char *key, int64_t otherwise, uint64_t multiplier) {
  const char *text = setting(key);
  int64_t value = otherwise;
  if (text && !parse_int(text, multiplier, &value))
    gasnett_fatalerror_nopos("%s is '%s': use %s", key, text,
                             multiplier ? "a size such as 512KB or 1.5GB" : "a 64-bit integer");
  gasnett_envint_display(key, value, !text, multiplier != 0);
  return value;
}

double gasnett_getenv_dbl_withdefault(const char *key, double otherwise) {
  const char *text = setting(key);
  double value = otherwise;
  if (text) {
    char *end;
    value = strtod(text, &end);
    const char *slash = skip_spaces(end);
    double divisor = end != text && *slash == '/' ? strtod(slash + 1, &end) : 1;
    if (end == text || *skip_spaces(end) || divisor == 0)
      gasnett_fatalerror_nopos("%s is '%s': use a number such as 1.5, 1e4 or 3/8", key, text);
    value /= divisor;
  }
  gasnett_envdbl_display(key, value, !text);
  return value;
}

void gaslinei_set_defaults(const char *lines) {
  char *rest = strdup(lines), *const copy = rest;
  for (char *value; (value = strsep(&rest, "\n")) && *value;) {
    const char *name = strsep(&value, "=");
    setenv(name, value, 0);
  }
  free(copy);
}
