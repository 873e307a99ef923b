/* Ranks that outlast the others: conduct ENDING CONDUCT SECONDS.
 *
 * After a last barrier every rank but 0 ends as ENDING says. Rank 0 does CONDUCT for SECONDS, or for
 * ever, and then prints "result". Each rank first leaves an unfinished line in its buffer. */
#include <gasnet.h>
#include <gasnet_coll.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>

#define CHECK(cond) ((cond) ? (void)0 : gasnett_fatalerror("line %d: %s", __LINE__, #cond))
enum { ASK = 200, ANSWER, QUIT, SLOW, LAST };
enum { LAST_REQUESTS = 3000 };

static gex_TM_t world;
static gex_Rank_t me, ranks;
static const char *conduct;
static double seconds, until;
static volatile int answer, is_done;
static volatile unsigned sink;

static double now(void) { return gasnett_ticks_to_ns(gasnett_ticks_now()) / 1e9; }
static int goes_on(void) { return now() < until; }
static int is(const char *name) { return !strcmp(conduct, name); }
static void barrier(gex_TM_t team) { gex_Event_Wait(gex_Coll_BarrierNB(team, 0)); }

static void compute_for(double span) {
  for (double end = now() + span; now() < end;) sink = sink * 3 + 1;
}

static void on_ask(gex_Token_t token, gex_AM_Arg_t number) {
  gex_AM_ReplyShort1(token, ANSWER, 0, number + 1);
}

static void on_answer(gex_Token_t token, gex_AM_Arg_t number) {
  (void)token;
  answer = number;
}

static void on_quit(gex_Token_t token) {
  (void)token;
  exit(0);
}

static void on_slow(gex_Token_t token) {
  usleep(seconds * 1e6);
  gex_AM_ReplyShort1(token, ANSWER, 0, 1);
}

static void on_last(gex_Token_t token) {
  static gasnett_atomic_t count = gasnett_atomic_init(0);
  (void)token;
  compute_for(20e-6);
  if (gasnett_atomic_add(&count, 1, 0) == LAST_REQUESTS) puts("result");
}

static void save_slowly(void) {
  if (me == 0) usleep(seconds * 1e6), puts("result");
}

static void *poll_for_ever(void *unused) {
  GASNET_BLOCKUNTIL(0);
  return unused;
}

static void *park(void *unused) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
  pthread_mutex_lock(&mutex);
  for (;;) pthread_cond_wait(&never, &mutex);
  return unused;
}

static void await_child(void) {
  char command[32];
  snprintf(command, sizeof command, "sleep %f", seconds);
  FILE *output = popen(command, "r");
  CHECK(output && poll(&(struct pollfd){fileno(output), POLLIN, 0}, 1, -1) == 1);
  CHECK(pclose(output) == 0);
}

static sem_t turns[2];

static void *take_turns(void *unused) {
  for (;;) sem_wait(&turns[0]), sem_post(&turns[1]);
  return unused;
}

static void *work(void *unused) {
  if (is("thread-sleeps")) usleep(seconds * 1e6);
  if (is("thread-computes")) compute_for(seconds);
  if (is("thread-awaits-child")) await_child();
  while (is("threads-take-turns") && goes_on()) sem_post(&turns[0]), sem_wait(&turns[1]);
  is_done = 1;
  return unused;
}

static void spawn(void *(*body)(void *)) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, NULL) == 0);
  pthread_detach(thread);
}

static int get_from(gex_Rank_t rank) {
  void *segment;
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(world, rank, &segment, NULL, NULL, 0));
  return (int)gex_RMA_GetBlockingVal(world, rank, segment, sizeof(int), 0);
}

static void ask(gex_Rank_t rank, int number) {
  gex_AM_RequestShort1(world, rank, ASK, 0, number);
  GASNET_BLOCKUNTIL(answer == number + 1);
}

/* Returns unless the conduct is one that only polls. */
static void behave(void) {
  const gex_Rank_t last = ranks - 1;
  if (is("sleeps")) usleep(seconds * 1e6);
  if (is("computes")) compute_for(seconds);
  while (is("computes-and-polls") && goes_on()) compute_for(20e-6), gasnet_AMPoll();
  while (is("sleeps-and-polls") && goes_on()) usleep(50000), gasnet_AMPoll();
  while (is("gets") && goes_on()) CHECK(get_from(last) == 100 + (int)last);
  while (is("gets-and-polls") && goes_on()) CHECK(get_from(last) > 0), gasnet_AMPoll();
  for (int i = 1; is("asks") && goes_on(); i++) ask(last, i);
  if (is("asks-late")) usleep(seconds * 1e6), ask(last, 7);
  if (is("awaits-handler")) {
    gex_AM_RequestShort0(world, last, SLOW, 0);
    GASNET_BLOCKUNTIL(answer);
  }
  for (int i = 0; is("prints") && i < 200000; i++) printf("line %d\n", i), gasnet_AMPoll();
  if (is("threads-take-turns")) {
    CHECK(sem_init(&turns[0], 0, 0) == 0 && sem_init(&turns[1], 0, 0) == 0);
    spawn(take_turns);
  }
  if (is("thread-polls")) {
    spawn(poll_for_ever), usleep(seconds * 1e6);
  } else if (!strncmp(conduct, "thread", 6)) {
    spawn(work);
    GASNET_BLOCKUNTIL(is_done);
  }

  while (is("polls")) gasnet_AMPoll();
  while (is("yields")) gasnet_AMPoll(), sched_yield();
  while (is("naps")) gasnet_AMPoll(), usleep(500);
  if (is("blocks")) poll_for_ever(NULL);
  if (is("parks")) spawn(poll_for_ever), spawn(park), park(NULL);
}

/* The last rank ends, and the others call collectives. */
static void collect(void) {
  const gex_Rank_t last = ranks - 1;
  int value = (int)me;
  gex_TM_t team;
  size_t size = gex_TM_Split(&team, world, me == last, 0, NULL, 0, GEX_FLAG_TM_SCRATCH_SIZE_MIN);
  gex_TM_Split(&team, world, me == last, 0, NULL, size, GEX_FLAG_TM_NO_SCRATCH);
  if (me == last) {
    if (is("c-done-its-part")) {
      static int sent = 42;
      gex_Coll_BroadcastNB(world, last, &sent, &sent, sizeof sent, 0);
      gasnet_barrier_notify(5, 0);
    }
    if (is("c-early")) usleep(seconds * 1e6);
    return;
  }
  if (!is("c-early")) usleep(seconds * 1e6);
  if (is("c-early") || is("c-barrier")) barrier(world);
  if (is("c-named")) gasnet_barrier(5, 0);
  if (is("c-broadcast"))
    gex_Event_Wait(gex_Coll_BroadcastNB(world, last, &value, &value, sizeof value, 0));
  if (is("c-behind-poller")) {
    if (me != 1) GASNET_BLOCKUNTIL(0);
    gex_Event_Wait(gex_Coll_BroadcastNB(world, last, &value, &value, sizeof value, 0));
  }
  if (is("c-other-team")) barrier(team);
  until = now() + 3 * seconds;
  for (int again = is("c-loop"); again;) {
    const int is_early = goes_on();
    gex_Event_Wait(gex_Coll_ReduceToAllNB(team, &again, &is_early, GEX_DT_I32, sizeof again, 1,
                                          GEX_OP_MIN, NULL, NULL, 0));
  }
  if (is("c-done-its-part")) {
    gex_Event_Wait(gex_Coll_BroadcastNB(world, last, &value, &value, sizeof value, 0));
    CHECK(value == 42 && gasnet_barrier(5, 0) == GASNET_OK);
  }
  puts("result");
}

int main(int argc, char **argv) {
  const gex_Flags_t kind = GEX_FLAG_AM_SHORT | GEX_FLAG_AM_REQREP;
  gex_AM_Entry_t handlers[] = {{ASK, (gex_AM_Fn_t)on_ask, kind, 1, NULL, NULL},
                               {ANSWER, (gex_AM_Fn_t)on_answer, kind, 1, NULL, NULL},
                               {QUIT, (gex_AM_Fn_t)on_quit, kind, 0, NULL, NULL},
                               {SLOW, (gex_AM_Fn_t)on_slow, kind, 0, NULL, NULL},
                               {LAST, (gex_AM_Fn_t)on_last, kind, 0, NULL, NULL}};
  gex_Client_t client;
  gex_EP_t endpoint;
  gex_Segment_t segment;
  CHECK(argc == 4);
  const char *ending = argv[1];
  conduct = argv[2];
  seconds = atof(argv[3]);
  if (is("saves-at-exit")) atexit(save_slowly);
  CHECK(gex_Client_Init(&client, &endpoint, &world, "CONDUCT", NULL, NULL, 0) == GASNET_OK);
  CHECK(gex_EP_RegisterHandlers(endpoint, handlers, 5) == GASNET_OK);
  CHECK(gex_Segment_Attach(&segment, world, GASNET_PAGESIZE) == GASNET_OK);
  me = gex_TM_QueryRank(world);
  ranks = gex_TM_QuerySize(world);
  *(int *)gex_Segment_QueryAddr(segment) = 100 + (int)me;
  barrier(world);
  printf("[here]");
  until = now() + seconds;

  if (!strncmp(conduct, "c-", 2)) {
    collect();
    return 0;
  }
  if (is("saves-at-exit") && me == 0) return 0;
  if (is("sends-last")) {
    for (int i = 0; i < LAST_REQUESTS; i++) gex_AM_RequestShort0(world, (me + 1) % ranks, LAST, 0);
  } else if (me == 0) {
    behave();
    puts("result");
  }
  if (!strcmp(ending, "gasnet_exit")) gasnet_exit(0);
  if (!strcmp(ending, "_exit")) fflush(stdout), _exit(0);
  if (!strcmp(ending, "handlers") && me == 0) {
    for (int i = 0; i < 6; i++) gex_AM_RequestShort0(world, 1 + i % 2, QUIT, 0);
  }
  if (!strcmp(ending, "handlers") && me == 1) GASNET_BLOCKUNTIL(0);
  if (!strcmp(ending, "handler") && me != 0) {
    gex_AM_RequestShort0(world, me, QUIT, 0);
    GASNET_BLOCKUNTIL(0);
  }
  return 0;
}
