/* Reads the command line, and times the points that it selects. */
#include "sweep.h"

#include <poll.h>
#include <sched.h>
#include <time.h>

static const char USAGE[] =
    "usage: sweep [OPTION...] [ROW-PREFIX...]\n"
    "Prints ROW SIZE NANOSECONDS for each point, or ROW SIZE skipped REASON.\n"
    "  --seconds S      time each point for this long (0.02)\n"
    "  --slowest S      skip a size whose one call would take longer than this (0.25)\n"
    "  --min-size B     skip smaller sizes; rows without a size always run\n"
    "  --max-size B     skip larger sizes\n"
    "  --cpus A,B,...   keep rank 0 on processor A, rank 1 on B, and so on\n"
    "  --list           print ROW SIZE for each point, and time nothing\n"
    "  --turns FOLDER   time points as the named pipes in FOLDER ask; see take_turns in main.c\n";

enum { BATCHES = 5, FEWEST_TRIALS = 5, MOST_SAMPLES = 99 };

static const Row *const TABLES[] = {TRANSFER_ROWS, EVENT_ROWS,      MESSAGE_ROWS, PIECE_ROWS,
                                    ATOMIC_ROWS,   COLLECTIVE_ROWS, PATTERN_ROWS, NULL};

static struct {
  double seconds, slowest, min_size, max_size;
  bool list;
  const char *cpus, *turns;
  char **prefixes;
  int prefix_count;
} options = {.seconds = 0.02, .slowest = 0.25, .max_size = LARGEST};

gex_TM_t world;
gex_Rank_t me, ranks;
char **segments;
atomic_bool warming_up;

static gex_EP_t endpoint;
static gex_TM_t subteam;
static char *heap;
static Point current;

double now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

void barrier(void) { gex_Event_Wait(gex_Coll_BarrierNB(world, 0)); }

double from_rank(gex_Rank_t root, double value) {
  double agreed;
  gex_Event_Wait(gex_Coll_BroadcastNB(world, root, &agreed, &value, sizeof value, 0));
  return agreed;
}

void wrong(const char *what) {
  fprintf(stderr, "sweep: %s %zu: on rank %u this does not hold: %s\n",
          current.row ? current.row->name : "start", current.size, (unsigned)me, what);
  gasnet_exit(1);
  abort();
}

static _Noreturn void refuse(const char *why, const char *text) {
  if (me == 0) fprintf(stderr, "sweep: %s%s\n%s", why, text, USAGE);
  barrier();
  gasnet_exit(2);
  abort();
}

static Point locate(const Row *row, size_t size) {
  Point p = {.row = row, .size = size, .team = world, .peer = row->flags & SELF ? 0 : ranks - 1};
  /* A shared page offset would make loads seem to depend on stores, which is rare in programs. */
  size_t inbox = AREA + MARGIN + (row->flags & ODD ? 3 : 0);
  p.local = (row->flags & HEAP ? heap : segments[me]) + MARGIN / 2 + (row->flags & ODD ? 1 : 0);
  p.is_peer = me == p.peer;
  p.inbox = segments[me] + inbox;
  p.remote = segments[p.peer] + inbox;
  if (row->flags & PAIR) p.team = gex_TM_Pair(endpoint, 0);
  if (row->flags & SUBTEAM) {
    p.team = subteam;
    p.peer = gex_TM_QuerySize(subteam) - 1;
  }
  return p;
}

/* How long rank 0 takes for `turns` turns. If all ranks run the loop, all get that figure. */
static double time_batch(long turns) {
  double start = now_ns();
  current.row->loop(current, turns);
  current.done += turns;
  if (!(current.row->flags & EVERYONE)) return now_ns() - start;
  barrier();
  return from_rank(0, now_ns() - start);
}

static int rising(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *samples, int count) {
  qsort(samples, count, sizeof *samples, rising);
  return samples[(count - 1) / 2];
}

/* Batches grow until one fills its share of the time, and those that do are the samples. A short
 * batch that a disturbance drew out is shown up by the next, and forgotten. */
static double time_loop(double seconds) {
  double samples[BATCHES];
  double budget = seconds * 1e9;
  double share = budget / BATCHES;
  double spent = 0;
  int count = 0;
  long turns = 1;
  /* One sample is trusted only if a second would take far too long. */
  while (count == 0 || (count < BATCHES && spent < (count == 1 ? 10 : 1) * budget)) {
    double took = time_batch(turns);
    if (took >= share / 2) {
      samples[count++] = took / turns;
      spent += took;
    } else {
      turns *= took < share / 16 ? 8 : 2;
      count = 0;
      spent = 0;
    }
  }
  return median(samples, count) / (current.row->flags & WINDOWED ? WINDOW : 1);
}

static double time_trials(double seconds) {
  double samples[MOST_SAMPLES];
  double end = now_ns() + seconds * 1e9;
  int count = 0;
  while (count < FEWEST_TRIALS || (count < MOST_SAMPLES && from_rank(0, now_ns() < end))) {
    barrier();
    samples[count++] = current.row->trial(current);
  }
  return median(samples, count);
}

static double time_point(double seconds) {
  const Row *row = current.row;
  if (row->trial) return time_trials(seconds);
  bool active = me == 0 || row->flags & EVERYONE;
  renew_pattern();
  if (row->data) row->data->prepare(current);
  warming_up = true;
  barrier();
  if (active) time_batch(1);
  barrier();
  warming_up = false;
  barrier();
  double ns = active ? time_loop(seconds) : 0;
  barrier();
  if (row->data && row->data->check) row->data->check(current);
  return ns;
}

/* Times a point on all ranks, and writes its line on rank 0. */
static void run_point(const Row *row, size_t size, FILE *out) {
  static struct {
    const Row *row;
    double ns_per_byte;
  } smaller;
  const char *skipped = NULL;
  double ns = 0;
  barrier();
  current = locate(row, size);
  /* Below this size, a call's time says little about a larger one's. */
  bool bulk = size >= 32 * KIB;
  if (from_rank(0, row->limit && size > row->limit(current))) {
    skipped = "over the library's limit";
  } else if (smaller.row == row && smaller.ns_per_byte * size > options.slowest * 1e9) {
    skipped = "a call would take too long";
  } else {
    ns = from_rank(0, time_point(options.seconds));
    smaller.row = bulk ? row : NULL;
    smaller.ns_per_byte = bulk ? ns / size : 0;
  }
  barrier();
  if (me != 0) return;
  if (skipped) fprintf(out, "%s %zu skipped %s\n", row->name, size, skipped);
  else fprintf(out, "%s %zu %.2f\n", row->name, size, ns);
  fflush(out);
}

static void list_point(const Row *row, size_t size, FILE *out) {
  if (me == 0) fprintf(out, "%s %zu\n", row->name, size);
}

static bool starts_with(const char *name, const char *prefix) {
  return strncmp(name, prefix, strlen(prefix)) == 0;
}

#define EACH_ROW                                          \
  for (const Row *const *table = TABLES; *table; table++) \
    for (const Row *row = *table; row->name; row++)

static void each_point(void (*visit)(const Row *, size_t, FILE *), FILE *out) {
  EACH_ROW {
    bool wanted = options.prefix_count == 0;
    for (int i = 0; i < options.prefix_count; i++)
      wanted |= starts_with(row->name, options.prefixes[i]);
    if (wanted && !row->sizes) visit(row, 0, out);
    for (const size_t *size = row->sizes; wanted && size && *size; size++)
      if (*size >= options.min_size && *size <= options.max_size) visit(row, *size, out);
  }
}

static const Row *row_named(const char *name) {
  EACH_ROW if (strcmp(row->name, name) == 0) return row;
  wrong("there is a row of that name");
}

/* A library's message buffers are slow until each page has been touched, which would otherwise be
 * charged to the first points that go round them. Each size may have buffers of its own. */
static void touch_buffers(void) {
  const Row *row = row_named("medium.rtt");
  size_t limit = (size_t)from_rank(0, row->limit(locate(row, 0)));
  for (size_t size = 4000; size <= 64000; size *= 4) {
    current = locate(row, size < limit ? size : limit);
    time_point(0.015);
  }
}

static FILE *open_pipe(const char *name, const char *mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", options.turns, name);
  FILE *pipe = fopen(path, mode);
  if (pipe) return pipe;
  perror(path);
  gasnet_exit(2);
  abort();
}

/* Lets a driver time two jobs by turns, point by point, while the other job sleeps.
 *
 * Rank N reads the pipe FOLDER/N, and all ranks write to FOLDER/answers. At first rank 0 lists the
 * points. Each rank then says "done", and polls, since others may still need it, until it reads an
 * empty line. It sleeps until it reads "ROW SIZE", times that point, and says "done" again. The job
 * ends when the driver closes the pipes. */
static void take_turns(void) {
  char line[256];
  snprintf(line, sizeof line, "%u", (unsigned)me);
  FILE *orders = open_pipe(line, "r");
  FILE *answers = open_pipe("answers", "w");
  setvbuf(orders, NULL, _IONBF, 0);
  setvbuf(answers, NULL, _IOLBF, 0);
  each_point(list_point, answers);
  for (;;) {
    fputs("done\n", answers);
    struct pollfd order = {.fd = fileno(orders), .events = POLLIN};
    while (poll(&order, 1, 0) <= 0) {
      gasnet_AMPoll();
      sched_yield();
    }
    char name[sizeof line];
    size_t size;
    if (!fgets(line, sizeof line, orders) || !fgets(line, sizeof line, orders)) return;
    CHECK(sscanf(line, "%255s %zu", name, &size) == 2);
    run_point(row_named(name), size, answers);
  }
}

static double number(const char *option, const char *text) {
  char *end = NULL;
  double value = text ? strtod(text, &end) : 0;
  if (!text || end == text || *end || !(value >= 0 && value < 1e18))
    refuse("give a number that is not negative after ", option);
  return value;
}

static void read_options(char **words) {
  options.prefixes = words;
  for (; *words; words++) {
    char *word = *words;
    if (strcmp(word, "--seconds") == 0) options.seconds = number(word, *++words);
    else if (strcmp(word, "--slowest") == 0) options.slowest = number(word, *++words);
    else if (strcmp(word, "--min-size") == 0) options.min_size = number(word, *++words);
    else if (strcmp(word, "--max-size") == 0) options.max_size = number(word, *++words);
    else if (strcmp(word, "--cpus") == 0 && words[1]) options.cpus = *++words;
    else if (strcmp(word, "--list") == 0) options.list = true;
    else if (strcmp(word, "--turns") == 0 && words[1]) options.turns = *++words;
    else if (word[0] == '-') refuse("unknown or incomplete option ", word);
    else options.prefixes[options.prefix_count++] = word;
  }
  for (int i = 0; i < options.prefix_count; i++) {
    bool found = false;
    EACH_ROW found |= starts_with(row->name, options.prefixes[i]);
    if (!found) refuse("--list names the rows, and none begins with ", options.prefixes[i]);
  }
  if (ranks < 2 && !options.list) refuse("start at least 2 ranks", "");
}

/* Pins only this thread, so that a library's own threads stay where the library put them. */
static void pin(const char *list) {
  for (gex_Rank_t rank = 0; rank < me && list; rank++) {
    list = strchr(list, ',');
    if (list) list++;
  }
#ifdef CPU_SET
  unsigned cpu;
  cpu_set_t only;
  CPU_ZERO(&only);
  if (list && sscanf(list, "%u", &cpu) == 1) CPU_SET(cpu, &only);
  if (sched_setaffinity(0, sizeof only, &only) == 0) return;
#endif
  fprintf(stderr, "sweep: --cpus names no usable processor for rank %u\n", (unsigned)me);
  gasnet_exit(2);
}

static void attach(void) {
  gex_Segment_t segment;
  register_handlers(endpoint);
  CHECK(gex_Segment_Attach(&segment, world, 2 * AREA + SCRATCH) == GASNET_OK);
  segments = calloc(ranks, sizeof *segments);
  heap = malloc(AREA);
  CHECK(segments && heap);
  for (gex_Rank_t rank = 0; rank < ranks; rank++)
    gex_Event_Wait(
        gex_EP_QueryBoundSegmentNB(world, rank, (void **)&segments[rank], NULL, NULL, 0));
  /* The first and the last rank share a subteam, which on 4 or more ranks is half of the job. */
  int color = me > 0 && me < ranks - 1 && me >= ranks / 2 - 1;
  gex_TM_Split(&subteam, world, color, me, segments[me] + 2 * AREA, SCRATCH, 0);
}

int main(int argc, char **argv) {
  gex_Client_t client;
  CHECK(gex_Client_Init(&client, &endpoint, &world, "SWEEP", &argc, &argv, GEX_FLAG_USES_GASNET1) ==
        GASNET_OK);
  me = gex_TM_QueryRank(world);
  ranks = gex_TM_QuerySize(world);
  read_options(argv + 1);
  if (options.list) {
    each_point(list_point, stdout);
  } else {
    attach();
    if (options.cpus) pin(options.cpus);
    touch_buffers();
    if (options.turns) take_turns();
    else each_point(run_point, stdout);
  }
  fflush(stdout);
  barrier();
  gasnet_exit(0);
}
