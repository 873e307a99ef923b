/* A client of both Gasline and MPI: mixed FIRST ENDING.
 *
 * FIRST is the library that starts first, "gasline" or "mpi". ENDING is one of:
 *   return    MPI_Finalize, and then more Gasline traffic and a return from main
 *   exit      gasnet_exit(0), with no MPI_Finalize
 *   handler   a return from main, with MPI_Finalize in the last exit handler to run
 *   failure   gasnet_exit(5) on rank 1, while the others wait in MPI
 *
 * Each line is one write, since MPICH makes stdout unbuffered.
 */

#include <gasnet_coll.h>
#include <gasnetex.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

static gex_TM_t team;

static void fail(const char *condition) {
  fprintf(stderr, "failed: %s\n", condition);
  abort();
}

static void finalize(void) {
  CHECK(MPI_Finalize() == MPI_SUCCESS);
  dprintf(STDOUT_FILENO, "finalized\n");
}

static void barrier(void) { gex_Event_Wait(gex_Coll_BarrierNB(team, 0)); }

static int *word_of(int rank) {
  void *address;
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(team, rank, &address, NULL, NULL, 0));
  return address;
}

/* Puts a value to the next rank, and returns the one from the rank before. */
static int pass_on(int value) {
  int rank = gex_TM_QueryRank(team), next = (rank + 1) % gex_TM_QuerySize(team);
  barrier();
  gex_RMA_PutBlocking(team, next, word_of(next), &value, sizeof value, 0);
  barrier();
  return *word_of(rank);
}

int main(int argc, char **argv) {
  gex_Client_t client;
  gex_EP_t endpoint;
  gex_Segment_t segment;
  int rank, size, is_started, sum;
  const char *ending = argv[2];

  if (!strcmp(ending, "handler")) atexit(finalize);
  if (!strcmp(argv[1], "mpi")) MPI_Init(&argc, &argv);
  CHECK(gex_Client_Init(&client, &endpoint, &team, "mixed", &argc, &argv, 0) == GASNET_OK);
  CHECK(gex_Segment_Attach(&segment, team, GASNET_PAGESIZE) == GASNET_OK);
  MPI_Initialized(&is_started);
  if (!is_started) MPI_Init(&argc, &argv);

  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  CHECK(rank == (int)gex_TM_QueryRank(team) && size == (int)gex_TM_QuerySize(team));
  for (int round = 0; round < 3; round++) {
    int heard = pass_on(rank + round);
    CHECK(heard == (rank + size - 1) % size + round);
    MPI_Allreduce(&heard, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == size * (size - 1) / 2 + size * round);
  }
  dprintf(STDOUT_FILENO, "rank %d of %d agrees\n", rank, size);

  if (!strcmp(ending, "return")) finalize();
  CHECK(pass_on(7) == 7);
  if (!strcmp(ending, "exit")) gasnet_exit(0);
  if (!strcmp(ending, "failure")) {
    if (rank == 1) gasnet_exit(5);
    MPI_Barrier(MPI_COMM_WORLD);
  }
  return 0;
}
