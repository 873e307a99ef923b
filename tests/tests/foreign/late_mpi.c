/* A client with a model of MPICH 4.2 and later, whose MPI_Finalize leaves it to an exit handler to
 * sign off with the launcher: late_mpi STEP...
 *
 * A STEP is "init" or "finalize" for MPI's calls, "gasline", or "exit" for gasnet_exit. */
#include <gasnetex.h>
#include <unistd.h>

static int is_initialized, is_finalized;

int MPI_Initialized(int *flag) { return *flag = is_initialized, 0; }
int MPI_Finalized(int *flag) { return *flag = is_finalized, 0; }

static void call_pmi(const char *request, const char *expected) {
  char reply[200] = "";
  int fd = atoi(getenv("PMI_FD"));
  if (dprintf(fd, "cmd=%s\n", request) < 0 || read(fd, reply, sizeof reply - 1) < 0) abort();
  if (!strstr(reply, expected)) abort();
}

static void sign_off(void) {
  call_pmi("finalize", "finalize_ack");
  dprintf(STDOUT_FILENO, "signed off\n");
}

int main(int argc, char **argv) {
  gex_Client_t client;
  gex_EP_t endpoint;
  gex_TM_t team;
  for (int step = 1; step < argc; step++) {
    if (!strcmp(argv[step], "init")) {
      call_pmi("init pmi_version=1 pmi_subversion=1", "rc=0");
      atexit(sign_off);
      is_initialized = 1;
    }
    if (!strcmp(argv[step], "finalize")) is_finalized = 1;
    if (!strcmp(argv[step], "gasline")) {
      if (gex_Client_Init(&client, &endpoint, &team, "late", NULL, NULL, 0)) abort();
      dprintf(STDOUT_FILENO, "rank %u of %u \n", gex_TM_QueryRank(team), gex_TM_QuerySize(team));
    }
    if (!strcmp(argv[step], "exit")) gasnet_exit(0);
  }
  return 0;
}
