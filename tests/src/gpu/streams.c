/* The stand-in's streams; a part of driver.c.
 *
 * Copies alone run when the host asks about them. Once a stream has a kernel, or a store or a wait, a
 * thread of its own runs it. As in the real driver, freeing memory and loading kernels wait for those
 * streams, and keep every other call out meanwhile. */

struct work {
  enum { COPY, STORE, WAIT, KERNEL } kind;
  char *to;
  const char *from; /* null to fill with `value` */
  size_t to_pitch, from_pitch, width, height;
  uint64_t value;
  void (*kernel)(void *to);
  struct work *next;
};

struct list { struct work *first, *last; };

struct stream {
  struct context *context;
  struct list queued, *captured;
  int queries, held, is_running;
};

struct side { size_t x, y; int kind; char *host, *device; void *array; size_t pitch; };
struct copy2d { struct side from, to; size_t width, height; };

/* For what running streams share with the host. They never take the driver's lock. */
static pthread_mutex_t queues = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t stopped = PTHREAD_COND_INITIALIZER;
static int streams, copies, running;
static atomic_int released;
static __thread int holding;

static void unlock_queues(int *unused) { (void)unused, pthread_mutex_unlock(&queues); }
#define QUEUES __attribute__((cleanup(unlock_queues))) int queues_guard = pthread_mutex_lock(&queues)
#define OF_CONTEXT REQUIRE(CURRENT == stream->context, INVALID_CONTEXT)
#define ON_STREAM OF_CONTEXT; LOCKED

/* While `hold` is set, streams that this thread copies on stall. Clearing it frees them all. */
void stand_in_hold(int hold) { holding = hold, released = !hold; }

static void perform(const struct work *work) {
  uint64_t *word = (uint64_t *)work->to;
  if (work->kind == KERNEL) work->kernel(work->to);
  if (work->kind == STORE) __atomic_store_n(word, work->value, __ATOMIC_RELEASE);
  while (work->kind == WAIT && __atomic_load_n(word, __ATOMIC_ACQUIRE) < work->value) usleep(20);
  for (size_t row = 0; row < work->height; row++) {
    char *to = work->to + row * work->to_pitch;
    if (work->from) memcpy(to, work->from + row * work->from_pitch, work->width);
    else memset(to, work->value, work->width);
  }
}

static void *run(void *argument) {
  struct stream *stream = argument;
  QUEUES;
  for (struct work *work; (work = stream->queued.first); stream->queued.first = work->next, free(work))
    pthread_mutex_unlock(&queues), perform(work), pthread_mutex_lock(&queues);
  stream->is_running = 0, running--;
  return pthread_cond_broadcast(&stopped), NULL;
}

static int append(struct stream *stream, struct work work) {
  QUEUES;
  struct list *list = stream->captured ? stream->captured : &stream->queued;
  struct work *queued = memcpy(malloc(sizeof work), &work, sizeof work);
  queued->next = NULL;
  *(list->first ? &list->last->next : &list->first) = queued;
  list->last = queued;
  if (work.kind == COPY || stream->captured || stream->is_running) return 0;
  pthread_t thread;
  stream->is_running = 1, running++;
  return pthread_create(&thread, NULL, run, stream) || pthread_detach(thread);
}

static int drain(struct stream *stream) {
  QUEUES;
  while (stream->is_running) pthread_cond_wait(&stopped, &queues);
  for (struct work *work; (work = stream->queued.first); stream->queued.first = work->next, free(work))
    perform(work);
  return stream->queries = stream->held = 0;
}

static int wait_for_kernels(void) {
  QUEUES;
  while (running) pthread_cond_wait(&stopped, &queues);
  return 0;
}

int cuCtxSynchronize(void) {
  REQUIRE(CURRENT, INVALID_CONTEXT);
  return wait_for_kernels();
}

int cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }

int cuStreamCreateWithPriority(struct stream **stream, unsigned non_blocking, int priority) {
  IN_CONTEXT;
  REQUIRE(non_blocking && priority >= -1 && priority <= 0, INVALID_VALUE);
  if (CAPACITY - allocated < 2 << 20) return OUT_OF_MEMORY; /* A real stream takes device memory too. */
  *stream = calloc(1, sizeof **stream);
  return (*stream)->context = CURRENT, streams++, 0;
}

int cuStreamDestroy_v2(struct stream *stream) {
  ON_STREAM;
  QUEUES;
  REQUIRE(stream->is_running || !stream->queued.first, INVALID_VALUE);
  if (!stream->is_running) free(stream);
  return streams--, 0;
}

int cuStreamQuery(struct stream *stream) {
  ON_STREAM;
  {
    QUEUES;
    if (stream->is_running) return NOT_READY;
    if (stream->queued.first && ((stream->held && !released) || ++stream->queries < 3))
      return NOT_READY;
  }
  return drain(stream);
}

int cuStreamSynchronize(struct stream *stream) {
  OF_CONTEXT;
  return drain(stream);
}

/* Where the bytes really are; or null, as for the driver, if they cross the end of a range. */
static char *resolve(const char *address, size_t len) {
  struct range *range = find(address);
  if (range != find(address + len - 1)) return NULL;
  pageable_copies += !range;
  return range && range->bytes ? range->bytes + (address - range->base) : (char *)address;
}

static int enqueue(struct stream *stream, struct work copy) {
  const char *source = copy.from;
  copy.to = resolve(copy.to, (copy.height - 1) * copy.to_pitch + copy.width);
  if (source) copy.from = resolve(source, (copy.height - 1) * copy.from_pitch + copy.width);
  REQUIRE(copy.to && (copy.from || !source), INVALID_VALUE);
  return stream->held |= holding, copies++, append(stream, copy);
}

int cuMemcpyAsync(char *to, const char *from, size_t len, struct stream *stream) {
  ON_STREAM;
  return enqueue(stream, (struct work){.to = to, .from = from, .width = len, .height = 1});
}

int cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t len, struct stream *stream) {
  return cuMemcpyAsync(to, from, len, stream);
}

int cuMemcpy2DAsync_v2(const struct copy2d *rows, struct stream *stream) {
  ON_STREAM;
  struct side to = rows->to, from = rows->from;
  REQUIRE(to.kind == 4 && from.kind == 4, INVALID_VALUE);
  REQUIRE(to.pitch >= rows->width && from.pitch >= rows->width, INVALID_VALUE);
  if (to.pitch > MAX_PITCH || from.pitch > MAX_PITCH) return INVALID_VALUE;
  return enqueue(stream, (struct work){COPY, to.device, from.device, to.pitch, from.pitch, rows->width,
                                       rows->height, 0, NULL, NULL});
}

int cuMemsetD8Async(char *to, unsigned char byte, size_t len, struct stream *stream) {
  ON_STREAM;
  return enqueue(stream, (struct work){.to = to, .width = len, .height = 1, .value = byte});
}

static int on_word(struct stream *stream, int kind, char *word, uint64_t value, unsigned flags) {
  ON_STREAM;
  REQUIRE(!flags && find(word) && (uintptr_t)word % 8 == 0, INVALID_VALUE);
  return append(stream, (struct work){.kind = kind, .to = resolve(word, 8), .value = value});
}

int cuStreamWaitValue64_v2(struct stream *stream, char *word, uint64_t value, unsigned flags) {
  return on_word(stream, WAIT, word, value, flags);
}

int cuStreamWriteValue64_v2(struct stream *stream, char *word, uint64_t value, unsigned flags) {
  return on_word(stream, STORE, word, value, flags);
}

int cuStreamIsCapturing(struct stream *stream, int *state) { return *state = !!stream->captured, 0; }

/* What kernels.cc and cuda_runtime.h are built on. */

int stand_in_launch(struct stream *stream, void (*kernel)(void *), void *argument) {
  ON_STREAM;
  REQUIRE(getenv("GASLINE_TEST_KERNELS"), NOT_SUPPORTED);
  return append(stream, (struct work){.kind = KERNEL, .kernel = kernel, .to = argument});
}

int stand_in_load(void) {
  IN_CONTEXT;
  return wait_for_kernels();
}

/* Starts a capture, or ends one and gives the graph. */
struct list *stand_in_capture(struct stream *stream) {
  struct list *graph = stream->captured;
  return stream->captured = graph ? NULL : calloc(1, sizeof *graph), graph;
}

int stand_in_replay(struct list *graph, struct stream *stream) {
  ON_STREAM;
  for (struct work *work = graph->first; work; work = work->next) append(stream, *work);
  return 0;
}
