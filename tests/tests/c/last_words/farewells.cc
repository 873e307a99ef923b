// Exit handlers and destructors that communicate. It is built twice, with two values of PART, so that
// each kind can be in a program, in a shared library and in a module.
#include <gasnetex.h>

#include <vector>

#define NAME(part) _STRINGIFY(part)

extern "C" void farewell(const char *part, const char *kind);

namespace {
void at_exit() { farewell(NAME(PART), "atexit"); }

struct Static {
  Static() { atexit(at_exit); }
  ~Static() { farewell(NAME(PART), "static"); }
} object;

__attribute__((destructor)) void destructor() { farewell(NAME(PART), "destructor"); }
}  // namespace

#ifdef HAS_START
namespace {
gex_TM_t world;
gex_Rank_t me, ranks;
volatile int answer;

// It is destroyed at exit, and a request needs it.
std::vector<int> table(100, 7);

void on_ask(gex_Token_t token) { gex_AM_ReplyShort1(token, 201, 0, table.at(0)); }
void on_answer(gex_Token_t, gex_AM_Arg_t value) { answer = value; }
void barrier() { gex_Event_Wait(gex_Coll_BarrierNB(world, 0)); }

int *word_of(gex_Rank_t rank) {
  void *address;
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(world, rank, &address, NULL, NULL, 0));
  return static_cast<int *>(address);
}
}  // namespace

extern "C" void farewell(const char *part, const char *kind) {
  static int count;
  count++;
  gex_RMA_PutBlocking(world, (me + 1) % ranks, word_of((me + 1) % ranks), &count, sizeof count, 0);
  barrier();
  if (*word_of(me) == count) dprintf(STDOUT_FILENO, "farewell: %s %s\n", part, kind);
  barrier();
}

extern "C" int start(int, char **argv) {
  const gex_Flags_t kind = GEX_FLAG_AM_SHORT | GEX_FLAG_AM_REQREP;
  gex_AM_Entry_t handlers[] = {{200, (gex_AM_Fn_t)on_ask, kind, 0, NULL, NULL},
                               {201, (gex_AM_Fn_t)on_answer, kind, 1, NULL, NULL}};
  gex_Client_t client;
  gex_EP_t endpoint;
  gex_Segment_t segment;
  if (gex_Client_Init(&client, &endpoint, &world, "FAREWELLS", NULL, NULL, 0)) return 1;
  gex_EP_RegisterHandlers(endpoint, handlers, 2);
  gex_Segment_Attach(&segment, world, GASNET_PAGESIZE);
  me = gex_TM_QueryRank(world);
  ranks = gex_TM_QuerySize(world);
  if (argv[2]) {
    // The other ranks have returned, and have yet to destroy their tables.
    if (me == 0) {
      usleep(1000000);
      gex_AM_RequestShort0(world, 1, 200, 0);
      GASNET_BLOCKUNTIL(answer);
      dprintf(STDOUT_FILENO, "answer %d\n", answer);
    }
  } else {
    atexit([] { farewell("late", "atexit"); });
  }
  return atoi(argv[1]);
}
#endif
