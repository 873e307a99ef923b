/* A plug-in with its own copy of the library. */
#include <gasnetex.h>

/* Starts the job and returns its size, or -1 if it is refused. */
int start(void) {
  gex_Client_t client;
  gex_EP_t endpoint;
  gex_TM_t team;
  if (gex_Client_Init(&client, &endpoint, &team, "MODULE", NULL, NULL, 0) != GASNET_OK) return -1;
  gex_Event_Wait(gex_Coll_BarrierNB(team, 0));
  return (int)gex_TM_QuerySize(team);
}
