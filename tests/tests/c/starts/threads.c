/* Starts the job, and prints how many CPUs each thread of the process has. */
#include <dirent.h>
#include <gasnet.h>
#include <sched.h>
#include <signal.h>

#ifdef MODULE
int start(void) {
  int argc = 0;
  char **argv = NULL;
#else
int main(int argc, char **argv) {
#endif
  if (gasnet_init(&argc, &argv) != GASNET_OK) return 1;
  /* The progress thread places itself as it starts, which it has done once it is seen to sleep. */
  for (int is_settled = 0; !is_settled; usleep(1000)) {
    char report[4096] = "";
    is_settled = 1;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *thread; (thread = readdir(threads));) {
      int id = atoi(thread->d_name);
      if (!id) continue;
      char path[64], name[32], state;
      snprintf(path, sizeof path, "/proc/self/task/%d/stat", id);
      FILE *file = fopen(path, "r");
      if (!file || fscanf(file, "%*d (%31[^)]) %c", name, &state) != 2) return 1;
      fclose(file);
      if (id != getpid() && (state != 'S' || strncmp(name, "gasline-", 8))) is_settled = 0;
      cpu_set_t cpus;
      sched_getaffinity(id, sizeof cpus, &cpus);
      sprintf(report + strlen(report), "%s has %d\n", id == getpid() ? "main" : name, CPU_COUNT(&cpus));
    }
    closedir(threads);
    if (is_settled) fputs(report, stdout);
  }
  if (getenv("RAISE")) raise(SIGUSR2);
  fflush(stdout);
  return gasnet_barrier(0, 0);
}
