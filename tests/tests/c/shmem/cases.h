/* An OpenSHMEM program whose cases check their own results. It takes the name of one. */
#include <pshmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern int me, pes, next, previous;

void add_case(const char *name, void (*run)(void));
void fail(const char *file, int line, const char *what);

#define CASE(name)                                                                      \
  static void name(void);                                                               \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
  static void name(void)
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* The most PEs that a case has room for. */
#define MOST 8

/* The specification's tables of types, written apart from the header's. */
#define BITWISE_TYPES(X, A)                                                                 \
  X(unsigned, _uint, A) X(unsigned long, _ulong, A) X(unsigned long long, _ulonglong, A)    \
  X(int32_t, _int32, A) X(int64_t, _int64, A) X(uint32_t, _uint32, A) X(uint64_t, _uint64, A)
#define ATOMIC_TYPES(X, A)                                                                  \
  BITWISE_TYPES(X, A) X(int, _int, A) X(long, _long, A) X(long long, _longlong, A)          \
  X(size_t, _size, A) X(ptrdiff_t, _ptrdiff, A)
#define SWAPPED_TYPES(X, A) ATOMIC_TYPES(X, A) X(float, _float, A) X(double, _double, A)
#define NARROW_TYPES(X, A)                                                                  \
  X(unsigned char, _uchar, A) X(unsigned short, _ushort, A) X(int8_t, _int8, A)             \
  X(int16_t, _int16, A) X(uint8_t, _uint8, A) X(uint16_t, _uint16, A)
#define REAL_TYPES(X, A)                                                                    \
  SWAPPED_TYPES(X, A) NARROW_TYPES(X, A) X(char, _char, A) X(signed char, _schar, A)        \
  X(short, _short, A) X(long double, _longdouble, A)
