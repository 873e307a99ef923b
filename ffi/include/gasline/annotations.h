/* Compiler annotations, for gasnet_tools.h. UPC++ pastes some expansions into a header of its own,
 * so they name nothing else of ours. */
#ifndef GASLINEI_ANNOTATIONS_H
#define GASLINEI_ANNOTATIONS_H

#ifdef __cplusplus
#define GASNETT_BEGIN_EXTERNC extern "C" {
#define GASNETT_END_EXTERNC }
#define GASNETT_EXTERNC extern "C"
#else
#define GASNETT_BEGIN_EXTERNC
#define GASNETT_END_EXTERNC
#define GASNETT_EXTERNC extern
#endif

#define GASLINEI_INLINE static __inline__ __attribute__((__always_inline__, __unused__))
#define GASNETT_INLINE(name) GASLINEI_INLINE
#define GASNETT_NEVER_INLINE(name, declarator) __attribute__((__noinline__)) declarator
#define GASNETT_RESTRICT __restrict__
#define GASNETT_NORETURN __attribute__((__noreturn__))
#define GASNETT_MALLOC __attribute__((__malloc__))
#define GASNETT_PURE __attribute__((__pure__))
#define GASNETT_CONST __attribute__((__const__))
#define GASNETT_HOT __attribute__((__hot__))
#define GASNETT_COLD __attribute__((__cold__))
#define GASNETT_DEPRECATED __attribute__((__deprecated__))
#define GASNETT_WARN_UNUSED_RESULT __attribute__((__warn_unused_result__))
#define GASNETT_USED __attribute__((__used__))
#define GASNETT_FALLTHROUGH __attribute__((__fallthrough__));
#define GASNETT_FORMAT_PRINTF(name, format_at, first_at, declarator) \
  __attribute__((__format__(__printf__, format_at, first_at))) declarator
#define GASNETT_FORMAT_PRINTF_FUNCPTR GASNETT_FORMAT_PRINTF

/* These are for compilers that annotate by pragma. */
#define GASNETT_NORETURNP(name)
#define GASNETT_MALLOCP(name)
#define GASNETT_PUREP(name)
#define GASNETT_CONSTP(name)

#define GASNETT_PREDICT_TRUE(expr) (__builtin_expect(!!(expr), 1))
#define GASNETT_PREDICT_FALSE(expr) (__builtin_expect(!!(expr), 0))
#ifndef if_pt
#define if_pt(cond) if (GASNETT_PREDICT_TRUE(cond))
#define if_pf(cond) if (GASNETT_PREDICT_FALSE(cond))
#endif

#define gasnett_constant_p(expr) __builtin_constant_p(expr)
#define gasnett_unreachable() __builtin_unreachable()
#define gasnett_assume(cond) ((cond) ? (void)0 : __builtin_unreachable())

#define GASNETT_CURRENT_FUNCTION __func__

#ifdef __has_attribute
#if __has_attribute(__retain__)
#define GASLINEI_KEEP __attribute__((__used__, __retain__))
#endif
#endif
#ifndef GASLINEI_KEEP
#define GASLINEI_KEEP GASNETT_USED
#endif
#define GASNETT_IDENT(name, text) \
  extern char volatile name[];    \
  GASLINEI_KEEP char volatile name[] = text

#define GASNETT_UNUSED_ARGS1(a) ((void)(a))
#define GASNETT_UNUSED_ARGS2(a, b) ((void)(a), (void)(b))
#define GASNETT_UNUSED_ARGS3(a, ...) ((void)(a), GASNETT_UNUSED_ARGS2(__VA_ARGS__))
#define GASNETT_UNUSED_ARGS4(a, ...) ((void)(a), GASNETT_UNUSED_ARGS3(__VA_ARGS__))
#define GASNETT_UNUSED_ARGS5(a, ...) ((void)(a), GASNETT_UNUSED_ARGS4(__VA_ARGS__))
#define GASNETT_UNUSED_ARGS6(a, ...) ((void)(a), GASNETT_UNUSED_ARGS5(__VA_ARGS__))
#define GASNETT_UNUSED_ARGS7(a, ...) ((void)(a), GASNETT_UNUSED_ARGS6(__VA_ARGS__))
#define GASNETT_UNUSED_ARGS8(a, ...) ((void)(a), GASNETT_UNUSED_ARGS7(__VA_ARGS__))

#endif
