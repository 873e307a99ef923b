/* Locks and thread-specific data, for gasnet_tools.h. */
#ifndef GASLINEI_THREADS_H
#define GASLINEI_THREADS_H

GASNETT_BEGIN_EXTERNC

typedef pthread_mutex_t gasnett_mutex_t;
#define GASNETT_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define gasnett_mutex_init(m) ((void)pthread_mutex_init(m, NULL))
#define gasnett_mutex_destroy(m) ((void)pthread_mutex_destroy(m))
#define gasnett_mutex_destroy_ignoreerr(m) pthread_mutex_destroy(m)
#define gasnett_mutex_lock(m) ((void)pthread_mutex_lock(m))
#define gasnett_mutex_trylock(m) pthread_mutex_trylock(m)
#define gasnett_mutex_unlock(m) ((void)pthread_mutex_unlock(m))

typedef pthread_cond_t gasnett_cond_t;
#define GASNETT_COND_INITIALIZER PTHREAD_COND_INITIALIZER
#define gasnett_cond_init(c) ((void)pthread_cond_init(c, NULL))
#define gasnett_cond_destroy(c) ((void)pthread_cond_destroy(c))
#define gasnett_cond_signal(c) ((void)pthread_cond_signal(c))
#define gasnett_cond_broadcast(c) ((void)pthread_cond_broadcast(c))
#define gasnett_cond_wait(c, m) ((void)pthread_cond_wait(c, m))

/* Room for a pthread_rwlock_t, which strict C99 does not declare. */
typedef struct {
  uint64_t gaslinei_room[8];
} gasnett_rwlock_t;
#define GASNETT_RWLOCK_INITIALIZER {{0}}
void gasnett_rwlock_init(gasnett_rwlock_t *lock);
void gasnett_rwlock_destroy(gasnett_rwlock_t *lock);
void gasnett_rwlock_rdlock(gasnett_rwlock_t *lock);
void gasnett_rwlock_wrlock(gasnett_rwlock_t *lock);
void gasnett_rwlock_unlock(gasnett_rwlock_t *lock);
int gasnett_rwlock_tryrdlock(gasnett_rwlock_t *lock);
int gasnett_rwlock_trywrlock(gasnett_rwlock_t *lock);

/* By their specification these act only in a debugging build of the library, and there is none. */
#define gasnett_mutex_assertlocked(m) ((void)(m))
#define gasnett_mutex_assertunlocked(m) ((void)(m))
#define gasnett_rwlock_assertlocked(l) ((void)(l))
#define gasnett_rwlock_assertrdlocked(l) ((void)(l))
#define gasnett_rwlock_assertwrlocked(l) ((void)(l))
#define gasnett_rwlock_assertunlocked(l) ((void)(l))

#define GASNETT_THREADKEY_DEFINE(key) __thread void *key
#define GASNETT_THREADKEY_DECLARE(key) extern __thread void *key
#define gasnett_threadkey_init(key) ((void)(key))
#define gasnett_threadkey_get(key) ((void *)(key))
#define gasnett_threadkey_set(key, value) ((void)((key) = (value)))
#define gasnett_threadkey_get_noinit gasnett_threadkey_get
#define gasnett_threadkey_set_noinit gasnett_threadkey_set

GASNETT_END_EXTERNC

#endif
