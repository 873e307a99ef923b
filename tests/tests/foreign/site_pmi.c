/* With Slurm's libpmi2 behind it, this is a PMI library that alone knows the way to the launcher,
 * as Cray's is. The test hides PMI_FD in SITE_FD. */

#include <stdlib.h>

__attribute__((constructor)) static void find_the_launcher(void) {
  setenv("PMI_FD", getenv("SITE_FD"), 1);
}
