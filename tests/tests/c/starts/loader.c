/* Does what each argument says: `own` starts the copy that is linked in, a path starts a module's,
 * `close` unloads that module, `fork` leaves the rest to a child, and `exec` to a child's program. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int start(void);

int main(int argc, char **argv) {
  void *module = NULL;
  for (int i = 1; i < argc; i++) {
    if (strcmp(argv[i], "own") == 0) {
      printf("step %d: %d\n", i, start());
    } else if (strcmp(argv[i], "close") == 0) {
      dlclose(module);
    } else if (strcmp(argv[i], "fork") == 0 || strcmp(argv[i], "exec") == 0) {
      int status;
      if (fork() > 0) return wait(&status) < 0 || status != 0;
      if (argv[i][0] == 'e') return execv(argv[0], argv + i);
    } else {
      module = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
      if (!module) return puts(dlerror()), 1;
      printf("step %d: %d\n", i, ((int (*)(void))dlsym(module, "start"))());
    }
    fflush(stdout);
  }
  return 0;
}
