/* Like Chapel's runtime, this registers handlers the GASNet-EX way and sends GASNet-1 messages. */
#include "locales.h"

#include <gasnet.h>

enum { SPAWN = GEX_AM_INDEX_BASE, RUN_FAST, FINISHED, SET_GLOBALS };
enum { MAX_ARGUMENT = 256 };

/* Travels to the task's locale, and back when it has finished. */
typedef struct {
  Group *group;
  void *result; /* where the caller wants the argument back, if it does */
  Locale caller;
  unsigned task;
  size_t size;
  uint64_t argument[MAX_ARGUMENT / sizeof(uint64_t)];
} Call;
#define CALL_SIZE(call) (offsetof(Call, argument) + (call)->size)

static const Task *task_table;
static void *own_globals;
static size_t own_globals_size;
static char *heap;
static size_t heap_capacity;
static gasnett_atomic64_t heap_used;
static gasnett_mutex_t groups_lock = GASNETT_MUTEX_INITIALIZER;
static gasnett_cond_t group_emptied = GASNETT_COND_INITIALIZER;

static void check(int status) {
  if (status != GASNET_OK) gasnett_fatalerror_nopos("%s", gasnet_ErrorDesc(status));
}

Locale here(void) { return gasnet_mynode(); }
Locale locale_count(void) { return gasnet_nodes(); }
size_t heap_size(void) { return heap_capacity; }

void *allocate(size_t size) {
  size = (size + 15) & ~(size_t)15;
  uint64_t end = gasnett_atomic64_add(&heap_used, size, 0);
  if (end > heap_capacity) gasnett_fatalerror("locale %u is out of memory", here());
  return heap + end - size;
}

void remote_write(Locale to, void *address, const void *from, size_t size) {
  gasnet_put_bulk(to, address, from, size);
}

void remote_read(void *to, Locale from, const void *address, size_t size) {
  gasnet_get_bulk(to, from, address, size);
}

static void *run_task(void *copy) {
  Call *call = copy;
  task_table[call->task](call->argument);
  check(gasnet_AMRequestMedium0(call->caller, FINISHED, call, CALL_SIZE(call)));
  free(call);
  return NULL;
}

/* A handler may not block, so a task gets a thread. */
static void on_spawn(gex_Token_t token, void *call, size_t size) {
  (void)token;
  pthread_t thread;
  Call *copy = malloc(sizeof *copy);
  if (!copy || pthread_create(&thread, NULL, run_task, memcpy(copy, call, size)))
    gasnett_fatalerror("locale %u cannot start a task", here());
  pthread_detach(thread);
}

static void on_run_fast(gex_Token_t token, void *payload, size_t size) {
  Call *call = payload;
  task_table[call->task](call->argument);
  check(gasnet_AMReplyMedium0(token, FINISHED, call, size));
}

static void on_finished(gex_Token_t token, void *payload, size_t size) {
  GASNETT_UNUSED_ARGS2(token, size);
  Call *call = payload;
  if (call->result) memcpy(call->result, call->argument, call->size);
  gasnett_mutex_lock(&groups_lock);
  if (--call->group->running == 0) gasnett_cond_broadcast(&group_emptied);
  gasnett_mutex_unlock(&groups_lock);
}

static void on_set_globals(gex_Token_t token, void *globals, size_t size, gex_AM_Arg_t high,
                           gex_AM_Arg_t low) {
  memcpy(own_globals, globals, size);
  Call call = {.group = (Group *)((uintptr_t)(uint32_t)high << 32 | (uint32_t)low)};
  check(gasnet_AMReplyMedium0(token, FINISHED, &call, CALL_SIZE(&call)));
}

static void join(Group *group) {
  gasnett_mutex_lock(&groups_lock);
  group->running++;
  gasnett_mutex_unlock(&groups_lock);
}

void wait_for(Group *group) {
  gasnett_mutex_lock(&groups_lock);
  while (group->running) gasnett_cond_wait(&group_emptied, &groups_lock);
  gasnett_mutex_unlock(&groups_lock);
}

static void send_call(gex_AM_Index_t handler, Locale locale, unsigned task, const void *argument,
                      size_t size, void *result, Group *group) {
  Call call = {.group = group, .result = result, .caller = here(), .task = task, .size = size};
  if (size > MAX_ARGUMENT) gasnett_fatalerror("an argument of %zu bytes is too large", size);
  memcpy(call.argument, argument, size);
  join(group);
  check(gasnet_AMRequestMedium0(locale, handler, &call, CALL_SIZE(&call)));
}

void begin_on(Locale locale, unsigned task, const void *argument, size_t size, Group *group) {
  send_call(SPAWN, locale, task, argument, size, NULL, group);
}

void on(Locale locale, unsigned task, void *argument, size_t size) {
  Group group = {0};
  send_call(SPAWN, locale, task, argument, size, argument, &group);
  wait_for(&group);
}

void on_fast(Locale locale, unsigned task, void *argument, size_t size) {
  Group group = {0};
  send_call(RUN_FAST, locale, task, argument, size, argument, &group);
  wait_for(&group);
}

void broadcast_globals(void) {
  Group group = {0};
  uintptr_t address = (uintptr_t)&group;
  for (Locale locale = 0; locale < locale_count(); locale++) {
    if (locale == here()) continue;
    join(&group);
    check(gasnet_AMRequestMedium2(locale, SET_GLOBALS, own_globals, own_globals_size,
                                  (gex_AM_Arg_t)(address >> 32), (gex_AM_Arg_t)address));
  }
  wait_for(&group);
}

Range block_of(Locale locale, size_t count) {
  return (Range){count * locale / locale_count(), count * (locale + 1) / locale_count()};
}

void forall(unsigned task, size_t count) {
  Group group = {0};
  for (Locale locale = 0; locale < locale_count(); locale++) {
    Range range = block_of(locale, count);
    begin_on(locale, task, &range, sizeof range, &group);
  }
  wait_for(&group);
}

void locales_run(int (*program)(void), const Task *tasks, void *globals, size_t globals_size) {
  const gex_Flags_t request = GEX_FLAG_AM_MEDIUM | GEX_FLAG_AM_REQUEST;
  gex_AM_Entry_t handlers[] = {
      {SPAWN, (gex_AM_Fn_t)on_spawn, request, 0, NULL, "spawn"},
      {RUN_FAST, (gex_AM_Fn_t)on_run_fast, request, 0, NULL, "run fast"},
      {FINISHED, (gex_AM_Fn_t)on_finished, request | GEX_FLAG_AM_REPLY, 0, NULL, "finished"},
      {SET_GLOBALS, (gex_AM_Fn_t)on_set_globals, request, 2, NULL, "set globals"},
  };
  task_table = tasks;
  own_globals = globals;
  own_globals_size = globals_size;

  gex_Client_t client;
  gex_EP_t endpoint;
  gex_TM_t team;
  gex_Segment_t segment;
  gasnett_setenv("GASNET_RCV_THREAD", "1");
  check(gex_Client_Init(&client, &endpoint, &team, "LOCALES", NULL, NULL, GEX_FLAG_USES_GASNET1));
  if (!gex_System_QueryHiddenAMConcurrencyLevel())
    gasnett_fatalerror_nopos("this runtime never polls, so it needs --progress handlers");
  check(gex_Segment_Attach(&segment, team, gasnet_getMaxLocalSegmentSize()));
  check(gex_EP_RegisterHandlers(endpoint, handlers, sizeof handlers / sizeof *handlers));
  heap = gex_Segment_QueryAddr(segment);
  heap_capacity = gex_Segment_QuerySize(segment);
  check(gasnet_barrier(0, GASNET_BARRIERFLAG_ANONYMOUS));

  if (here() == 0) gasnet_exit(program());
  for (;;) pause();
}
