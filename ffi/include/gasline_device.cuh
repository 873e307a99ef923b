/* Communication from CUDA kernels; see docs/device-memory.md. It needs no other header, and no
 * library on the device's side.
 *
 * A kernel takes the handle that gasline_device_open gives. Remote addresses are the target's own.
 * Each call has a form for one thread, and a _block form that all the threads of a block call with
 * the same arguments. A bad rank or address ends the job with a message. */
#ifndef GASLINEI_DEVICE_CUH
#define GASLINEI_DEVICE_CUH

#include "gasline/device_queues.h"

typedef struct gaslinei_device *gasline_device_t;

/* The values of GEX_OP_SET and GEX_OP_ADD. */
enum { GASLINE_SIGNAL_SET = 1 << 10, GASLINE_SIGNAL_ADD = 1 << 3 };

GASLINEI_DEVICE char *gaslinei_mapped(gasline_device_t device, unsigned rank, const void *address,
                                      gaslinei_word len, bool is_for_atomics) {
  /* With a low rank, the loads below need not wait for this one. */
  if (rank >= GASLINEI_LEAST_PEERS && rank >= __ldg(&device->ranks)) return 0;
  const gaslinei_peer *peer = (const gaslinei_peer *)(device + 1) + rank;
  const gaslinei_word offset = (gaslinei_word)address - __ldg(&peer->base);
  const gaslinei_word size = __ldg(is_for_atomics ? &peer->len_for_atomics : &peer->len);
  const gaslinei_word shift = __ldg(&peer->shift);
  return offset < size && len <= size - offset ? (char *)((gaslinei_word)address + shift) : 0;
}

/* Where loads and stores reach `nbytes` of a rank's memory; or null if they do not. */
template <class T>
GASLINEI_DEVICE T *gasline_device_address(gasline_device_t device, unsigned rank, T *address,
                                          size_t nbytes = 1) {
  return (T *)gaslinei_mapped(device, rank, address, nbytes, false);
}

template <class Group>
GASLINEI_DEVICE void gaslinei_put(gasline_device_t device, unsigned rank, void *dest,
                                  const void *src, size_t nbytes) {
  Group::sync();
  if (char *to = gaslinei_mapped(device, rank, dest, nbytes, false))
    gaslinei_copy<false>(to, src, nbytes, Group::index(), Group::size());
  else
    gaslinei_transfer<Group>(device, {(gaslinei_word)dest, 0, 0, rank, 0, GASLINEI_COPY},
                             (char *)src, nbytes);
  Group::sync();
}

template <class Group>
GASLINEI_DEVICE void gaslinei_get(gasline_device_t device, void *dest, unsigned rank,
                                  const void *src, size_t nbytes) {
  Group::sync();
  if (const char *from = gaslinei_mapped(device, rank, src, nbytes, false))
    gaslinei_copy<true>(dest, from, nbytes, Group::index(), Group::size());
  else
    gaslinei_transfer<Group>(device, {(gaslinei_word)src, 0, 0, rank, 0, GASLINEI_GET},
                             (char *)dest, nbytes);
  Group::sync();
}

template <class Group>
GASLINEI_DEVICE void gaslinei_put_signal(gasline_device_t device, unsigned rank, void *dest,
                                         const void *src, size_t nbytes, void *flag, unsigned op,
                                         gaslinei_word value) {
  /* The host refuses any other action. */
  const unsigned short action = op == GASLINE_SIGNAL_SET   ? GASLINEI_SET
                                : op == GASLINE_SIGNAL_ADD ? GASLINEI_ADD
                                                           : 0xFFFF;
  char *to = gaslinei_mapped(device, rank, dest, nbytes, false);
  char *word = gaslinei_mapped(device, rank, flag, 8, action == GASLINEI_ADD);
  Group::sync();
  if (to) gaslinei_copy<false>(to, src, nbytes, Group::index(), Group::size()), nbytes = 0;
  __threadfence_system();
  Group::sync();
  if (nbytes || !word || (gaslinei_word)word % 8 || action == 0xFFFF)
    gaslinei_transfer<Group>(device, {(gaslinei_word)dest, (gaslinei_word)flag, value, rank, 0, action},
                             (char *)src, nbytes);
  else if (Group::index() == 0)
    gaslinei_signal((gaslinei_word *)word, action, value);
}

template <class Group>
GASLINEI_DEVICE void gaslinei_add(gasline_device_t device, unsigned rank, void *address,
                                  gaslinei_word value) {
  if (Group::index() != 0) return;
  char *word = gaslinei_mapped(device, rank, address, 8, true);
  if (word && (gaslinei_word)word % 8 == 0)
    gaslinei_signal((gaslinei_word *)word, GASLINEI_ADD, value);
  else
    gaslinei_transfer<gaslinei_thread>(
        device, {0, (gaslinei_word)address, value, rank, 0, GASLINEI_ADD}, 0, 0);
}

template <class Group>
GASLINEI_DEVICE void gaslinei_wait(gasline_device_t device, const void *flag, gaslinei_word value) {
  while (Group::index() == 0 && gaslinei_load((const gaslinei_word *)flag) < value)
    gaslinei_serve_alone(device->service);
  Group::sync();
  __threadfence_system();
}

template <class Group> GASLINEI_DEVICE void gaslinei_quiet(gasline_device_t device) {
  __threadfence_system();
  Group::sync();
  if (Group::index() == 0)
    gaslinei_await(device, &device->completed, gaslinei_load(&device->claimed));
  Group::sync();
}

#define GASLINEI_DEVICE_CALLS(suffix, Group)                                                        \
  /* Returns when `src` may be used again. */                                                       \
  GASLINEI_DEVICE void gasline_device_put##suffix(gasline_device_t device, unsigned rank,           \
                                                  void *dest, const void *src, size_t nbytes) {     \
    gaslinei_put<Group>(device, rank, dest, src, nbytes);                                           \
  }                                                                                                 \
  /* Returns when the data is at `dest`. */                                                         \
  GASLINEI_DEVICE void gasline_device_get##suffix(gasline_device_t device, void *dest,              \
                                                  unsigned rank, const void *src, size_t nbytes) {  \
    gaslinei_get<Group>(device, dest, rank, src, nbytes);                                           \
  }                                                                                                 \
  /* A put, after which `op` applies `value` to the aligned 64-bit `flag`. */                       \
  GASLINEI_DEVICE void gasline_device_put_signal##suffix(                                           \
      gasline_device_t device, unsigned rank, void *dest, const void *src, size_t nbytes,           \
      void *flag, unsigned op, gaslinei_word value) {                                               \
    gaslinei_put_signal<Group>(device, rank, dest, src, nbytes, flag, op, value);                   \
  }                                                                                                 \
  /* Adds to an aligned 64-bit word, atomically and once. */                                        \
  GASLINEI_DEVICE void gasline_device_add##suffix(gasline_device_t device, unsigned rank,           \
                                                  void *word, gaslinei_word value) {                \
    gaslinei_add<Group>(device, rank, word, value);                                                 \
  }                                                                                                 \
  /* Waits until a flag of this rank is at least `value`. The data behind it can then be read. */   \
  GASLINEI_DEVICE void gasline_device_wait##suffix(gasline_device_t device, const void *flag,       \
                                                   gaslinei_word value) {                           \
    gaslinei_wait<Group>(device, flag, value);                                                      \
  }                                                                                                 \
  /* Waits until the caller's puts, signals and adds are complete at their targets. */              \
  GASLINEI_DEVICE void gasline_device_quiet##suffix(gasline_device_t device) {                      \
    gaslinei_quiet<Group>(device);                                                                  \
  }

GASLINEI_DEVICE_CALLS(, gaslinei_thread)
GASLINEI_DEVICE_CALLS(_block, gaslinei_block)

/* A put of one aligned value by one thread. To a neighbour it is one store. */
template <class T>
GASLINEI_DEVICE void gasline_device_put_value(gasline_device_t device, unsigned rank, T *dest,
                                              T value) {
  if (T *to = gasline_device_address(device, rank, dest, sizeof value)) {
    *to = value;
    return;
  }
  /* Only this path needs the value in memory. */
  T copy = value;
  gaslinei_transfer<gaslinei_thread>(device, {(gaslinei_word)dest, 0, 0, rank, 0, GASLINEI_COPY},
                                     (char *)&copy, sizeof copy);
}

#endif
