/* The tools, which need no job. */
#include "client.h"

GASNETT_THREADKEY_DEFINE(own_key);
static gasnett_atomic64_t total = gasnett_atomic64_init(UINT32_MAX);
static gasnett_rwlock_t rwlock = GASNETT_RWLOCK_INITIALIZER;
static long guarded;

static void *add(void *name) {
  CHECK(gasnett_threadkey_get(own_key) == NULL);
  gasnett_threadkey_set(own_key, name);
  for (int i = 0; i < 10000; i++) {
    gasnett_atomic64_increment(&total, 0);
    gasnett_rwlock_wrlock(&rwlock);
    guarded++;
    gasnett_rwlock_unlock(&rwlock);
  }
  return gasnett_threadkey_get(own_key);
}

BARE_CASE(tools) {
  pthread_t threads[2];
  char names[2];
  for (int i = 0; i < 2; i++) CHECK(!pthread_create(&threads[i], NULL, add, &names[i]));
  for (int i = 0; i < 2; i++) {
    void *name;
    CHECK(!pthread_join(threads[i], &name) && name == &names[i]);
  }
  CHECK(guarded == 20000 && gasnett_atomic64_read(&total, 0) == UINT32_MAX + UINT64_C(20000));
  gasnett_rwlock_rdlock(&rwlock);
  CHECK(gasnett_rwlock_tryrdlock(&rwlock) == 0 && gasnett_rwlock_trywrlock(&rwlock) == EBUSY);

  gasnett_atomic_t word = gasnett_atomic_init(2);
  CHECK(!gasnett_atomic_compare_and_swap(&word, 3, 9, 0) && gasnett_atomic_swap(&word, 1, 0) == 2);
  CHECK(gasnett_atomic_decrement_and_test(&word, GASNETT_ATOMIC_MB_PRE));
  CHECK(gasnett_atomic_signed(gasnett_atomic_subtract(&word, 5, 0)) == -5);

  char text[64];
  CHECK(strcmp(gasnett_format_number(3 << 20, text, sizeof text, 1), "3 MB") == 0);
  CHECK(strcmp(gasnett_format_number(1025, text, sizeof text, 1), "1025 B") == 0);
  CHECK(gasnett_parse_int("1025 B", 1024) == 1025 && gasnett_parse_int("7", 1024) == 7168);
  CHECK(gasnett_parse_int(" 1.5gb", 1) == 3 << 29 && gasnett_parse_int("-0x1B", 0) == -27);
  CHECK(gasnett_parse_int("010", 0) == 10 && gasnett_parse_int("9223372036854775807", 0) == INT64_MAX);
  gasnett_setenv("TOOLS_TEST", "3/8");
  CHECK(gasnett_getenv_dbl_withdefault("TOOLS_TEST", 0) == 0.375);
  gasnett_setenv("TOOLS_TEST", "No");
  CHECK(gasnett_getenv_yesno_withdefault("TOOLS_TEST", 1) == 0);
  gasnett_unsetenv("TOOLS_TEST");
  CHECK(gasnett_getenv_int_withdefault("TOOLS_TEST", -4, 0) == -4);

  CHECK(gasnett_count0s("a\0\0b", 5) == 3 && gasnett_count0s_uint32_t(0x80000100) == 2);
  CHECK(gasnett_checksum("ab", 2) != gasnett_checksum("ba", 2));
  size_t room = gasnett_format_op(text, GEX_OP_ADD | GEX_OP_USER_NC);
  CHECK(strcmp(text, "GEX_OP_ADD|GEX_OP_USER_NC") == 0 && room == strlen(text) + 1);

  gasnett_tick_t before = gasnett_ticks_now();
  CHECK(gasnett_nsleep(2000000) == 0 && gasnett_ticks_to_ns(gasnett_ticks_now() - before) >= 2000000);
  CHECK(gasnett_exe_name()[0] == '/' && gasnett_cpu_count() > 0 && gasnett_getPhysMemSz(1) > MIB);
}

BARE_CASE(bad_variable) { gasnett_getenv_int_withdefault("HEAP", 0, 1); }
