/* What src/recording.rs cannot do in Rust: take a return address, and own a variable that a program
 * may have its own copy of. */
#include <gasnetex.h>

int gaslinei_is_recording;

void gaslinei_note_caller(void *address, int calls);

void gaslinei_start_recording(void) { gaslinei_is_recording = 1; }

__attribute__((__noinline__)) void gaslinei_mark(int calls) {
  gaslinei_note_caller(__builtin_extract_return_addr(__builtin_return_address(0)), calls);
}
