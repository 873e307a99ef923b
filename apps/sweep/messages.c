/* Active messages: round trips, floods, and streams with a poll after each request. */
#include "sweep.h"

atomic_long replies, stamps;
_Atomic double stamped_at;
static atomic_long handled, tally;

static struct {
  size_t size;
  char first, last;
  char *reply_to; /* rank 0's second area */
} payload;

static void prepare_medium(Point p) {
  payload.size = p.size;
  payload.first = pattern_at(0);
  payload.last = pattern_at(p.size - 1);
  payload.reply_to = segments[0] + AREA + MARGIN;
  fill(p.local, 0, p.size);
  clear(p.inbox, p.size);
}

static void check_long(Point p) { PUTS.check(p); }

static const Data MEDIUMS = {prepare_medium, NULL};
static const Data LONGS = {prepare_medium, check_long};

/* Reading every byte would take as long as sending it, so timed turns check only the two ends. */
static void check_payload(const char *data, size_t size) {
  CHECK(size == payload.size && data[0] == payload.first && data[size - 1] == payload.last);
  if (warming_up) CHECK(matches(data, 0, size));
}

#define SIXTEEN(each)                                                                        \
  each(1), each(2), each(3), each(4), each(5), each(6), each(7), each(8), each(9), each(10), \
      each(11), each(12), each(13), each(14), each(15), each(16)
#define PARAMETER(n) gex_AM_Arg_t a##n
#define ARGUMENT(n) a##n
#define VALUE(n) (n * -1000003)
#define DIFFERENCE(n) differences |= a##n ^ VALUE(n)
#define CHECK_SIXTEEN()         \
  gex_AM_Arg_t differences = 0; \
  SIXTEEN(DIFFERENCE);          \
  CHECK(differences == 0)

static void on_ping(gex_Token_t token) { gex_AM_ReplyShort0(token, H_PONG, 0); }

static void on_pong(UNUSED gex_Token_t token) { replies++; }

static void on_ping_16(gex_Token_t token, SIXTEEN(PARAMETER)) {
  CALL(gex_AM_ReplyShort16, token, H_PONG_16, 0, SIXTEEN(ARGUMENT));
}

static void on_pong_16(UNUSED gex_Token_t token, SIXTEEN(PARAMETER)) {
  CHECK_SIXTEEN();
  replies++;
}

static void on_count(UNUSED gex_Token_t token) { handled++; }

static void on_count_16(UNUSED gex_Token_t token, SIXTEEN(PARAMETER)) {
  CHECK_SIXTEEN();
  handled++;
}

static void on_tally(gex_Token_t token) {
  gex_AM_ReplyShort1(token, H_TALLIED, 0, (gex_AM_Arg_t)atomic_exchange(&handled, 0));
}

static void on_tallied(UNUSED gex_Token_t token, gex_AM_Arg_t count) {
  tally = count;
  replies++;
}

static void on_data(UNUSED gex_Token_t token, void *data, size_t size) {
  check_payload(data, size);
  handled++;
}

static void on_echo_medium(gex_Token_t token, void *data, size_t size) {
  gex_AM_ReplyMedium0(token, H_ECHOED, data, size, GEX_EVENT_NOW, 0);
}

static void on_echo_long(gex_Token_t token, void *data, size_t size) {
  gex_AM_ReplyLong0(token, H_ECHOED, data, size, payload.reply_to, GEX_EVENT_NOW, 0);
}

static void on_echo_prepared_medium(gex_Token_t token, void *data, size_t size) {
  gex_AM_SrcDesc_t reply = gex_AM_PrepareReplyMedium(token, NULL, size, size, NULL, 0, 0);
  memcpy(gex_AM_SrcDescAddr(reply), data, size);
  gex_AM_CommitReplyMedium0(reply, H_ECHOED, size);
}

static void on_echo_prepared_long(gex_Token_t token, void *data, size_t size) {
  gex_AM_SrcDesc_t reply =
      gex_AM_PrepareReplyLong(token, data, size, size, payload.reply_to, GEX_EVENT_NOW, 0, 0);
  gex_AM_CommitReplyLong0(reply, H_ECHOED, size, payload.reply_to);
}

static void on_echoed(UNUSED gex_Token_t token, void *data, size_t size) {
  check_payload(data, size);
  replies++;
}

static void on_arrived(UNUSED gex_Token_t token, void *data, size_t size) {
  CHECK(size == 8 && matches(data, 0, size));
  handled++;
}

static void on_stamp(UNUSED gex_Token_t token) {
  stamped_at = now_ns();
  stamps++;
}

void register_handlers(gex_EP_t endpoint) {
#define HANDLER(index, function, role, kind, arguments)                            \
  {.gex_index = index, .gex_fnptr = (gex_AM_Fn_t)function, .gex_nargs = arguments, \
   .gex_flags = GEX_FLAG_AM_##role | GEX_FLAG_AM_##kind}
  gex_AM_Entry_t table[] = {
      HANDLER(H_PING, on_ping, REQUEST, SHORT, 0),
      HANDLER(H_PONG, on_pong, REPLY, SHORT, 0),
      HANDLER(H_PING_16, on_ping_16, REQUEST, SHORT, 16),
      HANDLER(H_PONG_16, on_pong_16, REPLY, SHORT, 16),
      HANDLER(H_COUNT, on_count, REQUEST, SHORT, 0),
      HANDLER(H_COUNT_16, on_count_16, REQUEST, SHORT, 16),
      HANDLER(H_TALLY, on_tally, REQUEST, SHORT, 0),
      HANDLER(H_TALLIED, on_tallied, REPLY, SHORT, 1),
      HANDLER(H_DATA, on_data, REQUEST, MEDLONG, 0),
      HANDLER(H_ECHO_MEDIUM, on_echo_medium, REQUEST, MEDIUM, 0),
      HANDLER(H_ECHO_LONG, on_echo_long, REQUEST, LONG, 0),
      HANDLER(H_ECHO_PREPARED_MEDIUM, on_echo_prepared_medium, REQUEST, MEDIUM, 0),
      HANDLER(H_ECHO_PREPARED_LONG, on_echo_prepared_long, REQUEST, LONG, 0),
      HANDLER(H_ECHOED, on_echoed, REPLY, MEDLONG, 0),
      HANDLER(H_ARRIVED, on_arrived, REPLY, MEDIUM, 0),
      HANDLER(H_STAMP, on_stamp, REQUEST, SHORT, 0),
  };
  CHECK(gex_EP_RegisterHandlers(endpoint, table, sizeof table / sizeof *table) == GASNET_OK);
}

#define ROUND_TRIP(...)                   \
  do {                                    \
    long before = replies;                \
    __VA_ARGS__;                          \
    GASNET_BLOCKUNTIL(replies != before); \
  } while (0)

/* Requests may overtake each other, so this asks until the peer has handled them all. */
void await_handled(Point p, long messages) {
  while (messages > 0) {
    ROUND_TRIP(gex_AM_RequestShort0(p.team, p.peer, H_TALLY, 0));
    messages -= tally;
  }
  CHECK(messages == 0);
}

#define RTT(name, ...) LOOP(name, ROUND_TRIP(__VA_ARGS__))
#define FLOOD(name, ...) LOOP_THEN(name, await_handled(p, turns), __VA_ARGS__)

#define SHORT(handler, flags) gex_AM_RequestShort0(p.team, p.peer, handler, flags)
#define SHORT_16(handler) CALL(gex_AM_RequestShort16, p.team, p.peer, handler, 0, SIXTEEN(VALUE))
#define MEDIUM(handler, lc_opt, flags) \
  gex_AM_RequestMedium0(p.team, p.peer, handler, p.local, p.size, lc_opt, flags)
#define LONG(handler, lc_opt, flags) \
  gex_AM_RequestLong0(p.team, p.peer, handler, p.local, p.size, p.remote, lc_opt, flags)

RTT(short_rtt, SHORT(H_PING, 0))
RTT(short_rtt_16, SHORT_16(H_PING_16))
FLOOD(short_flood, SHORT(H_COUNT, 0))
FLOOD(short_flood_16, SHORT_16(H_COUNT_16))
FLOOD(short_immediate, IMMEDIATELY(SHORT(H_COUNT, flags)))
FLOOD(short_stream, SHORT(H_COUNT, 0); gasnet_AMPoll())

/* A flood of requests that each have a reply. */
#define CALLS(name, ...)                          \
  static void name(Point p, long turns) {         \
    long goal = replies + turns;                  \
    for (long i = 0; i < turns; i++) __VA_ARGS__; \
    GASNET_BLOCKUNTIL(replies == goal);           \
  }
CALLS(short_calls, SHORT(H_PING, 0))
CALLS(medium_calls, MEDIUM(H_ECHO_MEDIUM, GEX_EVENT_NOW, 0))

/* The loops that Mediums and Longs share. */
#define PAYLOAD_LOOPS(kind, SEND, echo)                                                           \
  RTT(kind##_rtt, SEND(echo, GEX_EVENT_NOW, 0))                                                   \
  FLOOD(kind##_flood, SEND(H_DATA, GEX_EVENT_NOW, 0))                                             \
  FLOOD(kind##_stream, SEND(H_DATA, GEX_EVENT_NOW, 0); gasnet_AMPoll())                           \
  FLOOD(kind##_immediate, IMMEDIATELY(SEND(H_DATA, GEX_EVENT_NOW, flags)))                        \
  FLOOD(kind##_event, gex_Event_t reusable; SEND(H_DATA, &reusable, 0); gex_Event_Wait(reusable)) \
  LOOP_THEN(kind##_group, gex_NBI_Wait(GEX_EC_AM, 0); await_handled(p, turns),                    \
            SEND(H_DATA, GEX_EVENT_GROUP, 0))
PAYLOAD_LOOPS(medium, MEDIUM, H_ECHO_MEDIUM)
PAYLOAD_LOOPS(long, LONG, H_ECHO_LONG)

/* Negotiated payloads, from the client's `buffer`, or in the library's if that is NULL. */
#define LC_OPT(buffer) ((buffer) ? GEX_EVENT_NOW : NULL)

static inline void prepared_medium(const Point *p, const char *buffer, gex_AM_Index_t handler) {
  gex_AM_SrcDesc_t request = gex_AM_PrepareRequestMedium(p->team, p->peer, buffer, p->size, p->size,
                                                         LC_OPT(buffer), 0, 0);
  if (!buffer) memcpy(gex_AM_SrcDescAddr(request), p->local, p->size);
  gex_AM_CommitRequestMedium0(request, handler, p->size);
}

static inline void prepared_long(const Point *p, const char *buffer, gex_AM_Index_t handler) {
  gex_AM_SrcDesc_t request = gex_AM_PrepareRequestLong(p->team, p->peer, buffer, p->size, p->size,
                                                       p->remote, LC_OPT(buffer), 0, 0);
  if (!buffer) memcpy(gex_AM_SrcDescAddr(request), p->local, p->size);
  gex_AM_CommitRequestLong0(request, handler, p->size, p->remote);
}

RTT(npam_medium_rtt, prepared_medium(&p, NULL, H_ECHO_PREPARED_MEDIUM))
FLOOD(npam_medium_alloc, prepared_medium(&p, NULL, H_DATA))
FLOOD(npam_medium_client, prepared_medium(&p, p.local, H_DATA))
RTT(npam_long_rtt, prepared_long(&p, p.local, H_ECHO_PREPARED_LONG))
FLOOD(npam_long_alloc, prepared_long(&p, NULL, H_DATA))
FLOOD(npam_long_client, prepared_long(&p, p.local, H_DATA))

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

#define LIMIT(name, Kind, lc_opt, flags)                                    \
  static size_t name(Point p) {                                             \
    return least(gex_AM_MaxRequest##Kind(p.team, p.peer, lc_opt, flags, 0), \
                 gex_AM_MaxReply##Kind(p.team, p.peer, lc_opt, flags, 0));  \
  }
LIMIT(max_medium, Medium, GEX_EVENT_NOW, 0)
LIMIT(max_long, Long, GEX_EVENT_NOW, 0)
LIMIT(max_medium_alloc, Medium, NULL, GEX_FLAG_AM_PREPARE_LEAST_ALLOC)
LIMIT(max_long_alloc, Long, NULL, GEX_FLAG_AM_PREPARE_LEAST_ALLOC)
LIMIT(max_medium_client, Medium, GEX_EVENT_NOW, GEX_FLAG_AM_PREPARE_LEAST_CLIENT)
LIMIT(max_long_client, Long, GEX_EVENT_NOW, GEX_FLAG_AM_PREPARE_LEAST_CLIENT)

static const size_t MEDIUM_SIZES[] = {1,    8,    32,    100,   256,   700, 1500,
                                      4096, 8000, 16384, 32768, 64000, 0};
static const size_t FEW[] = {8, 700, 8000, 40000, 0};
static const size_t LONG_SIZES[] = {1,     8,      100, 1500,    9000,    32768,
                                    64000, 200000, MIB, 9000000, LARGEST, 0};

const Row MESSAGE_ROWS[] = {
    {"short.rtt", .loop = short_rtt},
    {"short.rtt.args16", .loop = short_rtt_16},
    {"short.rtt.self", short_rtt, .flags = SELF},
    {"short.flood", .loop = short_flood},
    {"short.flood.args16", .loop = short_flood_16},
    {"short.flood.immediate", .loop = short_immediate},
    {"short.flood.replies", .loop = short_calls},
    {"short.flood.self", short_flood, .flags = SELF},
    {"short.flood.subteam", short_flood, .flags = SUBTEAM},
    {"short.stream", .loop = short_stream},

    {"medium.rtt", medium_rtt, &MEDIUMS, MEDIUM_SIZES, .limit = max_medium},
    {"medium.rtt.self", medium_rtt, &MEDIUMS, FEW, SELF, .limit = max_medium},
    {"medium.flood", medium_flood, &MEDIUMS, MEDIUM_SIZES, .limit = max_medium},
    {"medium.flood.heap.odd", medium_flood, &MEDIUMS, FEW, HEAP | ODD, .limit = max_medium},
    {"medium.flood.event", medium_event, &MEDIUMS, FEW, .limit = max_medium},
    {"medium.flood.group", medium_group, &MEDIUMS, FEW, .limit = max_medium},
    {"medium.flood.immediate", medium_immediate, &MEDIUMS, FEW, .limit = max_medium},
    {"medium.flood.replies", medium_calls, &MEDIUMS, MEDIUM_SIZES, .limit = max_medium},
    {"medium.flood.self", medium_flood, &MEDIUMS, FEW, SELF, .limit = max_medium},
    {"medium.stream", medium_stream, &MEDIUMS, FEW, .limit = max_medium},

    {"long.rtt", long_rtt, &LONGS, LONG_SIZES, .limit = max_long},
    {"long.flood", long_flood, &LONGS, LONG_SIZES, .limit = max_long},
    {"long.flood.heap.odd", long_flood, &LONGS, FEW, HEAP | ODD, .limit = max_long},
    {"long.flood.event", long_event, &LONGS, FEW, .limit = max_long},
    {"long.flood.group", long_group, &LONGS, FEW, .limit = max_long},
    {"long.flood.immediate", long_immediate, &LONGS, FEW, .limit = max_long},
    {"long.flood.self", long_flood, &LONGS, FEW, SELF, .limit = max_long},
    {"long.stream", long_stream, &LONGS, FEW, .limit = max_long},

    {"npam.medium.rtt", npam_medium_rtt, &MEDIUMS, FEW, .limit = max_medium_alloc},
    {"npam.medium.alloc", npam_medium_alloc, &MEDIUMS, FEW, .limit = max_medium_alloc},
    {"npam.medium.client", npam_medium_client, &MEDIUMS, FEW, .limit = max_medium_client},
    {"npam.long.rtt", npam_long_rtt, &LONGS, FEW, .limit = max_long_client},
    {"npam.long.alloc", npam_long_alloc, &LONGS, FEW, .limit = max_long_alloc},
    {"npam.long.client", npam_long_client, &LONGS, FEW, .limit = max_long_client},
    {0},
};
