// Open MPI fills a receive buffer on whichever thread polls, and hands it over with atomics that
// ThreadSanitizer cannot see. A suppression needs the stack of that write, which is often forgotten
// on a busy machine. So this takes the place of the polling function, and hides what it touches.
#ifdef __SANITIZE_THREAD__

#include <dlfcn.h>

extern "C" {

void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);

[[gnu::visibility("default")]] int opal_progress() {
  static const auto poll = reinterpret_cast<int (*)()>(dlsym(RTLD_NEXT, "opal_progress"));
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  const int events = poll();
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  return events;
}
}

#endif
