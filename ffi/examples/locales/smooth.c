/* Smooths a block-distributed array on the runtime in locales.c, and checks it against one locale.
 *
 *   cc smooth.c locales.c $(pkg-config --cflags --libs gasnet-udp-par) -o smooth
 *   amudprun -np 4 ./smooth
 */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "locales.h"

enum { LENGTH = 10007, STEPS = 10, MAX_LOCALES = 256 };
enum { MAKE_BLOCKS, SMOOTH, COUNT_STEPS, ASK_NEXT };

/* Each locale has two blocks, for even and odd steps. Only their owner can dereference them. */
static struct {
  uint32_t *blocks[MAX_LOCALES][2];
  unsigned step;
} globals;

static unsigned steps_done;

static uint32_t mix(uint32_t left, uint32_t middle, uint32_t right) {
  return (left + 2 * middle + right) / 4;
}

static uint32_t element(size_t index) {
  Locale owner = 0;
  while (block_of(owner, LENGTH).end <= index) owner++;
  uint32_t value, *block = globals.blocks[owner][globals.step % 2];
  remote_read(&value, owner, block + index - block_of(owner, LENGTH).start, sizeof value);
  return value;
}

static void make_blocks(void *argument) {
  uint32_t **blocks = argument;
  Range mine = block_of(here(), LENGTH);
  for (int i = 0; i < 2; i++) blocks[i] = allocate((mine.end - mine.start) * sizeof **blocks);
}

static void smooth(void *argument) {
  const Range *range = argument;
  const size_t count = range->end - range->start;
  const uint32_t *from = globals.blocks[here()][globals.step % 2];
  uint32_t *to = globals.blocks[here()][(globals.step + 1) % 2];
  uint32_t before = element((range->start + LENGTH - 1) % LENGTH);
  uint32_t after = element(range->end % LENGTH);
  for (size_t i = 0; i < count; i++)
    to[i] = mix(i ? from[i - 1] : before, from[i], i + 1 < count ? from[i + 1] : after);
  steps_done++;
}

static void count_steps(void *total) { *(unsigned *)total += steps_done; }

/* Tasks nest: each locale moves on to the next, and the last comes back to ask them all. */
static void ask_next(void *total) {
  if (here() + 1 < locale_count()) on(here() + 1, ASK_NEXT, total, sizeof(unsigned));
  else for (Locale i = 0; i < locale_count(); i++) on_fast(i, COUNT_STEPS, total, sizeof(unsigned));
}

static int program(void) {
  static uint32_t serial[2][LENGTH], gathered[LENGTH];
  if (locale_count() > MAX_LOCALES) {
    fprintf(stderr, "smooth: use at most %d locales\n", MAX_LOCALES);
    return 2;
  }
  for (size_t i = 0; i < LENGTH; i++) serial[0][i] = (uint32_t)(i * i % 1000003);

  for (Locale i = 0; i < locale_count(); i++) {
    Range range = block_of(i, LENGTH);
    on(i, MAKE_BLOCKS, globals.blocks[i], sizeof globals.blocks[i]);
    remote_write(i, globals.blocks[i][0], serial[0] + range.start,
                 (range.end - range.start) * sizeof **serial);
  }

  for (; globals.step < STEPS; globals.step++) {
    broadcast_globals();
    forall(SMOOTH, LENGTH);
    const uint32_t *from = serial[globals.step % 2];
    for (size_t i = 0; i < LENGTH; i++)
      serial[(globals.step + 1) % 2][i] =
          mix(from[(i + LENGTH - 1) % LENGTH], from[i], from[(i + 1) % LENGTH]);
  }

  for (Locale i = 0; i < locale_count(); i++) {
    Range range = block_of(i, LENGTH);
    remote_read(gathered + range.start, i, globals.blocks[i][STEPS % 2],
                (range.end - range.start) * sizeof *gathered);
  }
  unsigned total = 0;
  ask_next(&total);

  int right = !memcmp(gathered, serial[STEPS % 2], sizeof gathered);
  right &= total == STEPS * locale_count();
  printf("%u locales with heaps of %zu MiB: the result is %s\n", locale_count(), heap_size() >> 20,
         right ? "right" : "WRONG");
  return !right;
}

int main(void) {
  static const Task tasks[] = {
      [MAKE_BLOCKS] = make_blocks,
      [SMOOTH] = smooth,
      [COUNT_STEPS] = count_steps,
      [ASK_NEXT] = ask_next,
  };
  locales_run(program, tasks, &globals, sizeof globals);
}
