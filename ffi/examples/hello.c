/* Each rank writes its number into the next rank's segment.
 *
 *   cc hello.c $(pkg-config --cflags --libs gasline) -o hello
 *   gasline run -n 4 ./hello
 */
#include <gasnetex.h>

int main(int argc, char **argv) {
  gex_Client_t client;
  gex_EP_t endpoint;
  gex_TM_t team;
  gex_Segment_t segment;
  if (gex_Client_Init(&client, &endpoint, &team, "HELLO", &argc, &argv, 0) != GASNET_OK) return 1;
  if (gex_Segment_Attach(&segment, team, GASNET_PAGESIZE) != GASNET_OK) return 1;

  gex_Rank_t me = gex_TM_QueryRank(team), next = (me + 1) % gex_TM_QuerySize(team);
  void *there;
  gex_Event_Wait(gex_EP_QueryBoundSegmentNB(team, next, &there, NULL, NULL, 0));
  gex_RMA_PutBlocking(team, next, there, &me, sizeof me, 0);
  gex_Event_Wait(gex_Coll_BarrierNB(team, 0));

  printf("rank %u heard from rank %u\n", me, *(gex_Rank_t *)gex_Segment_QueryAddr(segment));
  gex_Event_Wait(gex_Coll_BarrierNB(team, 0));
  return 0;
}
