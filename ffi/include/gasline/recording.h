/* The client's lines, for --profile, --strict and --trace, for gasnet_tools.h. */
#ifndef GASLINEI_RECORDING_H
#define GASLINEI_RECORDING_H

GASNETT_BEGIN_EXTERNC

/* Whether calls are recorded. Then none is done inline, and each is marked before it is made. */
extern int gaslinei_is_recording;
#define GASLINEI_IF_RECORDING(action) \
  (__builtin_expect(gaslinei_is_recording, 0) ? (void)(action) : (void)0)

/* Notes where it is called from. The call that follows could not, since a compiler may make that a
 * jump, or share it between lines. `calls` is 0 if that goes on with one that has been counted. */
void gaslinei_mark(int calls) __attribute__((__cold__));
#define GASLINEI_MARKED(call) (GASLINEI_IF_RECORDING(gaslinei_mark(1)), call)

/* A compiler that generates C gives its own source's line, for this thread's later calls. The name
 * of the file must last. While the line is frozen, later ones are ignored. */
void gaslinei_set_source_line(const char *file, unsigned int line);
void gaslinei_get_source_line(const char **file_p, unsigned int *line_p);
void gaslinei_freeze_source_line(int change);
#define GASNETT_TRACE_SETSOURCELINE(file, line) \
  GASLINEI_IF_RECORDING(gaslinei_set_source_line(file, line))
#define GASNETT_TRACE_GETSOURCELINE(file_p, line_p) \
  GASLINEI_IF_RECORDING(gaslinei_get_source_line(file_p, line_p))
#define GASNETT_TRACE_FREEZESOURCELINE() GASLINEI_IF_RECORDING(gaslinei_freeze_source_line(1))
#define GASNETT_TRACE_UNFREEZESOURCELINE() GASLINEI_IF_RECORDING(gaslinei_freeze_source_line(-1))
#define GASNET_TRACE_SETSOURCELINE GASNETT_TRACE_SETSOURCELINE
#define GASNET_TRACE_GETSOURCELINE GASNETT_TRACE_GETSOURCELINE
#define GASNET_TRACE_FREEZESOURCELINE GASNETT_TRACE_FREEZESOURCELINE
#define GASNET_TRACE_UNFREEZESOURCELINE GASNETT_TRACE_UNFREEZESOURCELINE

GASNETT_END_EXTERNC

#endif
