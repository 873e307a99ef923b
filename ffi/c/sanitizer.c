/* ThreadSanitizer's annotations, for src/sanitizer.rs. This is C because Rust has no weak symbols. */
#define WEAK __attribute__((__weak__))
WEAK void __tsan_acquire(void *object);
WEAK void __tsan_release(void *object);
WEAK void AnnotateIgnoreWritesBegin(const char *file, int line);
WEAK void AnnotateIgnoreWritesEnd(const char *file, int line);

int gaslinei_fences;
void (*const gaslinei_has_thread_sanitizer)(void *) = __tsan_acquire;

/* The annotation for writes hides reads too. */
void gaslinei_sanitizer_hide(int hide) {
  static char library;
  if (hide) {
    __tsan_release(&library);
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  } else {
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    __tsan_acquire(&library);
  }
}
