/* Starting, ending, polling and asking about the job, for gasnetex.h. */
#ifndef GASLINEI_JOB_H
#define GASLINEI_JOB_H

#define GASNET_OK 0
#define GASNET_ERR_NOT_INIT 10001
#define GASNET_ERR_RESOURCE 10002
#define GASNET_ERR_BAD_ARG 10003
#define GASNET_ERR_NOT_READY 10004
#define GASNET_ERR_BARRIER_MISMATCH 10005
const char *gasnet_ErrorName(int error);
const char *gasnet_ErrorDesc(int error);
int gex_System_GetVerboseErrors(void);
void gex_System_SetVerboseErrors(int enable);

int gaslinei_start(gex_Client_t *client_p, gex_EP_t *ep_p, gex_TM_t *tm_p, const char *name,
                   gex_Flags_t flags, const char *conduit, const char *segment, const char *ident);
void gaslinei_set_defaults(const char *lines);
void gaslinei_launch_self(int argc, char **argv);

GASLINEI_INLINE int gex_Client_Init(gex_Client_t *client_p, gex_EP_t *ep_p, gex_TM_t *tm_p,
                                    const char *name, int *argc, char ***argv, gex_Flags_t flags) {
  GASNETT_UNUSED_ARGS2(argc, argv);
  gaslinei_set_defaults(GASLINEI_DEFAULTS);
#ifdef GASNET_CONDUIT_UDP
  if (argc && argv && *argv) gaslinei_launch_self(*argc, *argv);
#endif
  return gaslinei_start(client_p, ep_p, tm_p, name, flags, GASNET_CONDUIT_NAME_STR,
                        GASLINEI_SEGMENT, GASLINEI_IDENT);
}

void gasnet_exit(int status) GASNETT_NORETURN;
#define gasnet_getenv(key) gasnett_getenv(key)

/* The team of all ranks, once the job has started. */
extern gex_TM_t gaslinei_world;

gex_Rank_t gex_System_QueryJobRank(void);
gex_Rank_t gex_System_QueryJobSize(void);
int gex_System_QueryHiddenAMConcurrencyLevel(void);
uintptr_t gasnet_getMaxLocalSegmentSize(void);
uintptr_t gasnet_getMaxGlobalSegmentSize(void);

#ifdef GASNET_SEQ
#define gex_System_QueryMaxThreads() ((uint64_t)1)
#else
#define gex_System_QueryMaxThreads() ((uint64_t)INT32_MAX)
#endif

struct gaslinei_rank_info {
  gex_Rank_t gex_jobrank;
};
typedef const struct gaslinei_rank_info gex_RankInfo_t;
void gex_System_QueryNbrhdInfo(gex_RankInfo_t **info_p, gex_Rank_t *count_p, gex_Rank_t *mine_p);
void gex_System_QueryHostInfo(gex_RankInfo_t **info_p, gex_Rank_t *count_p, gex_Rank_t *mine_p);
void gex_System_QueryMyPosition(gex_Rank_t *nbrhd_count_p, gex_Rank_t *nbrhd_p,
                                gex_Rank_t *host_count_p, gex_Rank_t *host_p);

typedef struct {
  void *addr;
  uintptr_t size;
} gasnet_seginfo_t;
int gasnet_getSegmentInfo(gasnet_seginfo_t *table, int count);

typedef struct {
  gex_Rank_t host;
  gex_Rank_t supernode;
  uintptr_t offset; /* add it to an address in that rank's segment to reach it from here */
} gasnet_nodeinfo_t;
int gasnet_getNodeInfo(gasnet_nodeinfo_t *table, int count);

typedef struct {
  const char *gex_device_list;
  unsigned int gex_thread_roles;
  void *(*gex_progress_fn)(void *);
  void *gex_progress_arg;
} gex_ProgressThreadInfo_t;
int gex_System_QueryProgressThreads(gex_Client_t client, unsigned int *count_p,
                                    const gex_ProgressThreadInfo_t **info_p, gex_Flags_t flags);

int gasnet_AMPoll(void);
#define gasnet_AMPoll() GASLINEI_MARKED(gasnet_AMPoll())

/* Polls once; the longer that nothing happens, the more it gives way to other threads. */
struct gaslinei_waiting {
  uint64_t state[2];
};
void gaslinei_wait_step(struct gaslinei_waiting *wait);

#define GASNET_BLOCKUNTIL(cond)                              \
  do {                                                       \
    struct gaslinei_waiting gaslinei_waited = {{0, 0}};      \
    int gaslinei_calls = 1;                                  \
    for (; !(cond); gaslinei_calls = 0) {                    \
      GASLINEI_IF_RECORDING(gaslinei_mark(gaslinei_calls));  \
      gaslinei_wait_step(&gaslinei_waited);                  \
    }                                                        \
    gasnett_local_rmb();                                     \
  } while (0)

/* Until a mode is set, a wait spins for as long as nothing else wants its processor, up to 0.25 s. */
#define GASNET_WAIT_SPIN 0
#define GASNET_WAIT_BLOCK 1
#define GASNET_WAIT_SPINBLOCK 2
int gasnet_set_waitmode(int mode);

/* The library finds its per-thread state without help. */
typedef void *gasnet_threadinfo_t;
#define GASNET_GET_THREADINFO() ((gasnet_threadinfo_t)0)
#define GASNET_POST_THREADINFO(info) ((void)(info))
#define GASNET_BEGIN_FUNCTION() ((void)0)

/* The named, split-phase barrier of GASNet-1. */
#define GASNET_BARRIERFLAG_ANONYMOUS 1
#define GASNET_BARRIERFLAG_MISMATCH 2
#define GASNET_BARRIERFLAG_UNNAMED 4
void gasnet_barrier_notify(int id, int flags);
int gasnet_barrier_wait(int id, int flags);
int gasnet_barrier_try(int id, int flags);
int gasnet_barrier(int id, int flags);
#define gasnet_barrier_notify(...) GASLINEI_MARKED(gasnet_barrier_notify(__VA_ARGS__))
#define gasnet_barrier_wait(...) GASLINEI_MARKED(gasnet_barrier_wait(__VA_ARGS__))
#define gasnet_barrier_try(...) GASLINEI_MARKED(gasnet_barrier_try(__VA_ARGS__))
#define gasnet_barrier(...) GASLINEI_MARKED(gasnet_barrier(__VA_ARGS__))
int gasnet_barrier_result(int *id_p);

#endif
