/* What OpenSHMEM's functions in shmem.c share with src/shmem, which does their work. */
#ifndef GASLINEI_SHMEM_GLUE_H
#define GASLINEI_SHMEM_GLUE_H

#define GASLINEI_SHMEM_NO_GENERICS
#include <shmem.h>
#include <stdbool.h>

/* The name of a call, and the address to which it returns. */
struct site {
  const char *name;
  void *caller;
};

/* The heap and the variables, as the indexes of these arrays. */
enum { HEAP, VARIABLES, AREAS };

/* What a neighbour's memory is reached by. Any other PE's is all null. */
struct peer {
  char *areas[AREAS];
  const uint32_t *armed;
  uintptr_t unused;
};

/* Set in `armed` while a PE sleeps. */
#define GASLINEI_WANTS_WAKING 8

extern struct {
  struct {
    uintptr_t base;
    size_t limit; /* the least offset at which the largest type would not fit */
  } areas[AREAS];
  const struct peer *peers;
  unsigned int pes;        /* 0 if everything must go to the library */
  unsigned int atomic_pes; /* the same, but also if the adapter does the atomics */
  bool is_all_near;        /* whether every operation is complete when its call returns */
} gaslinei_shmem_near __attribute__((__visibility__("hidden")));

/* How a context begins. */
struct gaslinei_shmem_context {
  const unsigned int *pes;
  size_t size;
};

/* An operation of an atomic, a reduction or a signal. */
enum op { OP_get, OP_set, OP_compare_swap, OP_add, OP_and, OP_or, OP_xor, OP_sum, OP_prod, OP_min, OP_max };

struct type {
  unsigned char size;
  enum __attribute__((__packed__)) { SIGNED, UNSIGNED, FLOATING, OTHER } class;
};

/* A condition on the elements of an array, and how many of them must meet it. */
struct condition {
  const void *ivars;
  size_t nelems;
  const int *status;
  size_t *indices;
  const void *values;
  int cmp;
  struct type type;
  bool is_vector;
  enum __attribute__((__packed__)) { NEEDS_all, NEEDS_any, NEEDS_some } needs;
};

/* `count` blocks of `block` elements, with strides in elements. */
struct strided {
  void *dest;
  const void *source;
  ptrdiff_t dst, sst;
  size_t block, count, size;
};

/* Sets each element of `right` to that of `left` combined with it. */
typedef void operator(const void *left, void *right, size_t count, const void *unused);

struct reduction {
  operator *operator;
  enum op op;
  struct type type;
  enum __attribute__((__packed__)) { KIND_reduce, KIND_inscan, KIND_exscan } kind;
};

#pragma GCC visibility push(hidden)

void gaslinei_shmem_load(void);
int gaslinei_shmem_init(int requested, int *provided, struct site);
void gaslinei_shmem_finalize(struct site);
void gaslinei_shmem_exit(int status) __attribute__((__noreturn__));
int gaslinei_shmem_is_initialized(void);
int gaslinei_shmem_thread_level(struct site);
int gaslinei_shmem_my_pe(struct site);
int gaslinei_shmem_n_pes(struct site);
int gaslinei_shmem_is_accessible(const void *, int pe, struct site);
void *gaslinei_shmem_pointer(shmem_team_t, const void *, int pe, struct site);

void *gaslinei_shmem_allocate(size_t count, size_t size, size_t alignment, bool zeroed, struct site);
void *gaslinei_shmem_reallocate(void *, size_t size, struct site);

int gaslinei_shmem_team_rank(shmem_team_t, struct site);
int gaslinei_shmem_team_size(shmem_team_t, struct site);
int gaslinei_shmem_team_config(shmem_team_t, long mask, shmem_team_config_t *, struct site);
int gaslinei_shmem_translate(shmem_team_t from, int pe, shmem_team_t to, struct site);
int gaslinei_shmem_split(shmem_team_t, int start, int stride, int size, const shmem_team_config_t *, long mask,
                         shmem_team_t *, struct site);
int gaslinei_shmem_split_2d(shmem_team_t, int xrange, const shmem_team_config_t *, long xmask, shmem_team_t *,
                            const shmem_team_config_t *, long ymask, shmem_team_t *, struct site);
void gaslinei_shmem_destroy_team(shmem_team_t, struct site);
shmem_team_t gaslinei_shmem_active_set(int start, int log_stride, int size, const long *work, struct site);

int gaslinei_shmem_create_context(shmem_team_t, long options, shmem_ctx_t *, struct site);
void gaslinei_shmem_destroy_context(shmem_ctx_t, struct site);
int gaslinei_shmem_context_team(shmem_ctx_t, shmem_team_t *, struct site);
void gaslinei_shmem_fence(shmem_ctx_t, struct site);
void gaslinei_shmem_quiet(shmem_ctx_t, struct site);

void gaslinei_shmem_wake(unsigned int pe);
void gaslinei_shmem_put(void *, const void *, size_t nelems, int pe, shmem_ctx_t, size_t size, bool blocks,
                        struct site);
void gaslinei_shmem_get(void *, const void *, size_t nelems, int pe, shmem_ctx_t, size_t size, bool blocks,
                        struct site);
void gaslinei_shmem_put_signal(void *, const void *, size_t nelems, uint64_t *flag, uint64_t signal, int sig_op,
                               int pe, shmem_ctx_t, size_t size, bool blocks, struct site);
void gaslinei_shmem_put_strided(const struct strided *, int pe, shmem_ctx_t, struct site);
void gaslinei_shmem_get_strided(const struct strided *, int pe, shmem_ctx_t, struct site);
void gaslinei_shmem_atomic(const void *word, uint64_t operand, uint64_t comparand, int pe, shmem_ctx_t, enum op,
                           size_t size, void *fetched, bool blocks, struct site);

uint64_t gaslinei_shmem_wait_for_one(const void *ivar, int cmp, uint64_t value, struct type, struct site);
size_t gaslinei_shmem_wait(const struct condition *, bool blocks, struct site);

void gaslinei_shmem_set_lock(long *, struct site);
int gaslinei_shmem_test_lock(long *, struct site);
void gaslinei_shmem_clear_lock(long *, struct site);

int gaslinei_shmem_barrier(shmem_team_t, bool quiets, struct site);
int gaslinei_shmem_broadcast(shmem_team_t, void *, const void *, size_t nelems, int root, size_t size,
                             bool writes_root, struct site);
int gaslinei_shmem_collect(shmem_team_t, void *, const void *, size_t nelems, size_t size, struct site);
int gaslinei_shmem_fcollect(shmem_team_t, void *, const void *, size_t nelems, size_t size, struct site);
int gaslinei_shmem_alltoall(shmem_team_t, const struct strided *, struct site);
int gaslinei_shmem_reduce(shmem_team_t, void *, const void *, ptrdiff_t nelems, struct reduction, struct site);

#pragma GCC visibility pop
#endif
