/* The types of OpenSHMEM's typed functions, for shmem.h.
 *
 * A list calls X(TYPE, _TYPENAME, ...) for each of its types. The parts of names begin with their
 * underscore, so that a program's macros, such as `uint` or `max`, leave them alone. */
#ifndef GASLINEI_SHMEM_TYPES_H
#define GASLINEI_SHMEM_TYPES_H
#pragma GCC system_header

#define GASLINEI_CHARS(X, ...) X(char, _char, __VA_ARGS__) X(signed char, _schar, __VA_ARGS__)
#define GASLINEI_UCHAR(X, ...) X(unsigned char, _uchar, __VA_ARGS__)
#define GASLINEI_SHORT(X, ...) X(short, _short, __VA_ARGS__)
#define GASLINEI_USHORT(X, ...) X(unsigned short, _ushort, __VA_ARGS__)
#define GASLINEI_INTS(X, ...) \
  X(int, _int, __VA_ARGS__) X(long, _long, __VA_ARGS__) X(long long, _longlong, __VA_ARGS__)
#define GASLINEI_UINTS(X, ...)                                              \
  X(unsigned int, _uint, __VA_ARGS__) X(unsigned long, _ulong, __VA_ARGS__) \
  X(unsigned long long, _ulonglong, __VA_ARGS__)
#define GASLINEI_FLOATS(X, ...) X(float, _float, __VA_ARGS__) X(double, _double, __VA_ARGS__)
#define GASLINEI_LONG_DOUBLE(X, ...) X(long double, _longdouble, __VA_ARGS__)
#define GASLINEI_COMPLEX(X, ...) \
  X(float _Complex, _complexf, __VA_ARGS__) X(double _Complex, _complexd, __VA_ARGS__)
#define GASLINEI_INT8_16(X, ...) X(int8_t, _int8, __VA_ARGS__) X(int16_t, _int16, __VA_ARGS__)
#define GASLINEI_INT32_64(X, ...) X(int32_t, _int32, __VA_ARGS__) X(int64_t, _int64, __VA_ARGS__)
#define GASLINEI_UINT8_16(X, ...) X(uint8_t, _uint8, __VA_ARGS__) X(uint16_t, _uint16, __VA_ARGS__)
#define GASLINEI_UINT32_64(X, ...) X(uint32_t, _uint32, __VA_ARGS__) X(uint64_t, _uint64, __VA_ARGS__)
#define GASLINEI_SIZE(X, ...) X(size_t, _size, __VA_ARGS__)
#define GASLINEI_PTRDIFF(X, ...) X(ptrdiff_t, _ptrdiff, __VA_ARGS__)

/* The specification's tables. The generic forms take the types of the first list, which all differ.
 * Those of its ALIASES are other names for them. */
#define GASLINEI_ATOMIC(...) GASLINEI_INTS(__VA_ARGS__) GASLINEI_UINTS(__VA_ARGS__)
#define GASLINEI_ATOMIC_ALIASES(...)                                                        \
  GASLINEI_INT32_64(__VA_ARGS__) GASLINEI_UINT32_64(__VA_ARGS__) GASLINEI_SIZE(__VA_ARGS__) \
  GASLINEI_PTRDIFF(__VA_ARGS__)

#define GASLINEI_SWAPPED(...) GASLINEI_ATOMIC(__VA_ARGS__) GASLINEI_FLOATS(__VA_ARGS__)
#define GASLINEI_SWAPPED_ALIASES GASLINEI_ATOMIC_ALIASES

#define GASLINEI_BITWISE(...) GASLINEI_UINTS(__VA_ARGS__) GASLINEI_INT32_64(__VA_ARGS__)
#define GASLINEI_BITWISE_ALIASES GASLINEI_UINT32_64

#define GASLINEI_AWAITED(...) \
  GASLINEI_ATOMIC(__VA_ARGS__) GASLINEI_SHORT(__VA_ARGS__) GASLINEI_USHORT(__VA_ARGS__)
#define GASLINEI_AWAITED_ALIASES GASLINEI_ATOMIC_ALIASES

#define GASLINEI_INTEGERS(...) \
  GASLINEI_AWAITED(__VA_ARGS__) GASLINEI_CHARS(__VA_ARGS__) GASLINEI_UCHAR(__VA_ARGS__)
#define GASLINEI_REAL(...) \
  GASLINEI_INTEGERS(__VA_ARGS__) GASLINEI_FLOATS(__VA_ARGS__) GASLINEI_LONG_DOUBLE(__VA_ARGS__)
#define GASLINEI_REAL_ALIASES(...) \
  GASLINEI_ATOMIC_ALIASES(__VA_ARGS__) GASLINEI_INT8_16(__VA_ARGS__) GASLINEI_UINT8_16(__VA_ARGS__)

#define GASLINEI_NUMBERS(...) GASLINEI_REAL(__VA_ARGS__) GASLINEI_COMPLEX(__VA_ARGS__)
#define GASLINEI_NUMBERS_ALIASES GASLINEI_REAL_ALIASES

#define GASLINEI_MASKS(...)                                                              \
  GASLINEI_BITWISE(__VA_ARGS__) GASLINEI_UCHAR(__VA_ARGS__) GASLINEI_USHORT(__VA_ARGS__) \
  GASLINEI_INT8_16(__VA_ARGS__)
#define GASLINEI_MASKS_ALIASES(...) \
  GASLINEI_UINT8_16(__VA_ARGS__) GASLINEI_UINT32_64(__VA_ARGS__) GASLINEI_SIZE(__VA_ARGS__)

#endif
