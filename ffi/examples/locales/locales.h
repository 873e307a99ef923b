/* A small runtime in the manner of Chapel's. The program starts on locale 0 and moves work to the
 * others. No locale ever polls: the progress thread runs every handler. */
#ifndef LOCALES_H
#define LOCALES_H

#include <stddef.h>

typedef unsigned Locale;

/* A function that any locale can name by its place in the program's table. */
typedef void (*Task)(void *argument);

/* Starts the job, runs `program` on locale 0 and ends the job with what it returns.
 * `globals` is this locale's copy of the variables that broadcast_globals() shares. */
void locales_run(int (*program)(void), const Task *tasks, void *globals, size_t globals_size);

Locale here(void);
Locale locale_count(void);

/* Zeroed memory from this locale's heap, which is its whole segment. It is never freed. */
void *allocate(size_t size);
size_t heap_size(void);

void remote_write(Locale to, void *address, const void *from, size_t size);
void remote_read(void *to, Locale from, const void *address, size_t size);

/* Copies this locale's globals to all the others. */
void broadcast_globals(void);

/* Each runs a task elsewhere, on a copy of the argument.
 * on() waits for it, and copies the argument back.
 * on_fast() does too, but runs it in the handler: it must be short and must not communicate.
 * begin_on() does not wait; wait_for() waits for every task that was begun in a group. */
typedef struct {
  unsigned running;
} Group;
void on(Locale locale, unsigned task, void *argument, size_t size);
void on_fast(Locale locale, unsigned task, void *argument, size_t size);
void begin_on(Locale locale, unsigned task, const void *argument, size_t size, Group *group);
void wait_for(Group *group);

/* Cuts 0..count into a block for each locale, and runs the task on each Range at once. */
typedef struct {
  size_t start, end;
} Range;
Range block_of(Locale locale, size_t count);
void forall(unsigned task, size_t count);

#endif
