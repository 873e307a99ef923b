/* Calls `start`, which is linked in, or else in the module that MODULE names. */
#include <dlfcn.h>
#include <stdlib.h>

int start(int argc, char **argv);

int main(int argc, char **argv) {
#ifdef MODULE
  void *module = dlopen(MODULE, RTLD_NOW);
  if (!module) abort();
  return ((int (*)(int, char **))dlsym(module, "start"))(argc, argv);
#else
  return start(argc, argv);
#endif
}
