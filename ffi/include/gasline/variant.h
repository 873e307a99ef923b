/* The thread model and default conduit that the client is built for. One library serves them all. */
#ifndef GASLINEI_VARIANT_H
#define GASLINEI_VARIANT_H

#if defined(GASNET_SEQ) + defined(GASNET_PAR) + defined(GASNET_PARSYNC) > 1
#error "Define only one of GASNET_SEQ, GASNET_PAR and GASNET_PARSYNC"
#elif defined(GASNET_SEQ)
#define GASLINEI_MODEL "SEQ"
#elif defined(GASNET_PARSYNC)
#define GASLINEI_MODEL "PARSYNC"
#else
#ifndef GASNET_PAR
#define GASNET_PAR 1
#endif
#define GASLINEI_MODEL "PAR"
#endif

/* Makefiles written by hand choose a conduit with -I PREFIX/include/CONDUIT-conduit alone. */
#ifdef __has_include
#if __has_include(<gasline_conduit.h>)
#include <gasline_conduit.h>
#endif
#endif

#if defined(GASNET_CONDUIT_SMP) + defined(GASNET_CONDUIT_UDP) + defined(GASNET_CONDUIT_OFI) + \
        defined(GASNET_CONDUIT_IBV) > 1
#error "Use the flags of only one conduit"
#elif defined(GASNET_CONDUIT_SMP)
#define GASNET_CONDUIT_NAME SMP
#define GASNET_SMP_CONDUIT 1
#elif defined(GASNET_CONDUIT_UDP)
#define GASNET_CONDUIT_NAME UDP
#define GASNET_UDP_CONDUIT 1
#elif defined(GASNET_CONDUIT_OFI)
#define GASNET_CONDUIT_NAME OFI
#define GASNET_OFI_CONDUIT 1
#elif defined(GASNET_CONDUIT_IBV)
#define GASNET_CONDUIT_NAME IBV
#define GASNET_IBV_CONDUIT 1
#else
#define GASNET_CONDUIT_NAME AUTO
#endif

#define GASNET_CONDUIT_NAME_STR GASLINEI_TEXT(GASNET_CONDUIT_NAME)
#define GASNET_CORE_NAME GASNET_CONDUIT_NAME
#define GASNET_CORE_NAME_STR GASNET_CONDUIT_NAME_STR
#define GASNET_CORE_VERSION 0.1
#define GASNET_CORE_VERSION_STR GASLINEI_TEXT(GASNET_CORE_VERSION)
#define GASNET_CONFIG_STRING                                                                  \
  "RELEASE=2025.8.0,SPEC=0.19,CONDUIT=" GASNET_CONDUIT_NAME_STR ",THREADMODEL=" GASLINEI_MODEL \
  ",SEGMENT=" GASLINEI_SEGMENT "," GASNETT_CONFIG_STRING

/* Launch scripts search a program for these. Passing them to the library keeps them in it. */
#define GASLINEI_IDENT                                  \
  "$GASNetConduitName: " GASNET_CONDUIT_NAME_STR " $\0" \
  "$GASNetThreadModel: GASNET_" GASLINEI_MODEL " $\0"   \
  "$GASNetConfig: (libgasline) " GASNET_CONFIG_STRING " $"

#endif
