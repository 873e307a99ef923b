/* PLATFORM_* names for the compiler, system and processor. Gasline runs on 64-bit Linux with a
 * compiler that speaks GNU C, so only those are described. Stands alone. */
#ifndef GASLINEI_PLATFORM_H
#define GASLINEI_PLATFORM_H

#if !defined(__GNUC__) || !defined(__linux__) || __SIZEOF_POINTER__ != 8
#error "Gasline needs 64-bit Linux and a compiler with the GNU C extensions"
#endif

#define GASLINEI_TEXT_(x) #x
#define GASLINEI_TEXT(x) GASLINEI_TEXT_(x)
#define GASLINEI_PASTE_(a, b) a##b
#define GASLINEI_PASTE(a, b) GASLINEI_PASTE_(a, b)

/* Open MPI's mpi.h has its own copy of these names. If it came first we replace them; if it comes
 * later, its guard is set and it uses ours. */
#ifndef OPAL_PORTABLE_PLATFORM_H
#define OPAL_PORTABLE_PLATFORM_H
#endif
#undef PLATFORM_COMPILER_FAMILYNAME
#undef PLATFORM_COMPILER_FAMILYID
#undef PLATFORM_COMPILER_VERSION
#undef PLATFORM_COMPILER_VERSION_STR
#undef PLATFORM_COMPILER_VERSION_INT
#undef PLATFORM_COMPILER_VERSION_LT
#undef PLATFORM_COMPILER_VERSION_LE
#undef PLATFORM_COMPILER_VERSION_EQ
#undef PLATFORM_COMPILER_VERSION_GE
#undef PLATFORM_COMPILER_VERSION_GT
#undef PLATFORM_COMPILER_IDSTR
#undef PLATFORM_COMPILER_C_LANGLVL
#undef PLATFORM_COMPILER_CXX_LANGLVL
#undef PLATFORM_OS_FAMILYNAME
#undef PLATFORM_ARCH_FAMILYNAME

#define PLATFORM_COMPILER_VERSION_INT(major, minor, patch) \
  (((major) << 16) | ((minor) << 8) | (patch))

#ifdef __clang__
#define PLATFORM_COMPILER_CLANG 1
#define PLATFORM_COMPILER_FAMILYNAME CLANG
#define PLATFORM_COMPILER_FAMILYID 19
#ifdef __cplusplus
#define PLATFORM_COMPILER_CLANG_CXX 1
#else
#define PLATFORM_COMPILER_CLANG_C 1
#endif
#define PLATFORM_COMPILER_VERSION \
  PLATFORM_COMPILER_VERSION_INT(__clang_major__, __clang_minor__, __clang_patchlevel__)
#define PLATFORM_COMPILER_VERSION_STR __clang_version__
#else
#define PLATFORM_COMPILER_GNU 1
#define PLATFORM_COMPILER_FAMILYNAME GNU
#define PLATFORM_COMPILER_FAMILYID 1
#ifdef __cplusplus
#define PLATFORM_COMPILER_GNU_CXX 1
#else
#define PLATFORM_COMPILER_GNU_C 1
#endif
#define PLATFORM_COMPILER_VERSION \
  PLATFORM_COMPILER_VERSION_INT(__GNUC__, __GNUC_MINOR__, __GNUC_PATCHLEVEL__)
#define PLATFORM_COMPILER_VERSION_STR __VERSION__
#endif

#define GASLINEI_COMPILER_IS(relation, a, b, c) \
  (PLATFORM_COMPILER_VERSION relation PLATFORM_COMPILER_VERSION_INT(a, b, c))
#define PLATFORM_COMPILER_VERSION_LT(a, b, c) GASLINEI_COMPILER_IS(<, a, b, c)
#define PLATFORM_COMPILER_VERSION_LE(a, b, c) GASLINEI_COMPILER_IS(<=, a, b, c)
#define PLATFORM_COMPILER_VERSION_EQ(a, b, c) GASLINEI_COMPILER_IS(==, a, b, c)
#define PLATFORM_COMPILER_VERSION_GE(a, b, c) GASLINEI_COMPILER_IS(>=, a, b, c)
#define PLATFORM_COMPILER_VERSION_GT(a, b, c) GASLINEI_COMPILER_IS(>, a, b, c)
#define PLATFORM_COMPILER_IDSTR \
  "|COMPILER_FAMILY:" GASLINEI_TEXT( \
      PLATFORM_COMPILER_FAMILYNAME) "|COMPILER_VERSION:" PLATFORM_COMPILER_VERSION_STR "|"

#ifdef __cplusplus
#define PLATFORM_COMPILER_CXX_LANGLVL __cplusplus
#else
#define PLATFORM_COMPILER_C_LANGLVL __STDC_VERSION__
#endif

#define PLATFORM_OS_LINUX 1
#define PLATFORM_OS_FAMILYNAME LINUX

#define PLATFORM_ARCH_64 1
#if defined(__x86_64__)
#define PLATFORM_ARCH_X86_64 1
#define PLATFORM_ARCH_FAMILYNAME X86_64
#define GASNETT_SYSTEM_TUPLE "x86_64-unknown-linux-gnu"
#elif defined(__aarch64__)
#define PLATFORM_ARCH_AARCH64 1
#define PLATFORM_ARCH_FAMILYNAME AARCH64
#define GASNETT_SYSTEM_TUPLE "aarch64-unknown-linux-gnu"
#else
#define PLATFORM_ARCH_FAMILYNAME UNKNOWN
#define GASNETT_SYSTEM_TUPLE "unknown-unknown-linux-gnu"
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Gasline needs a little-endian processor"
#endif
#define PLATFORM_ARCH_LITTLE_ENDIAN 1

#endif
