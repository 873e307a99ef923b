/* The GASNet tools API: portable utilities that need no job. */
#ifndef GASLINEI_TOOLS_H
#define GASLINEI_TOOLS_H

/* Clients count on getting all of these from here. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/time.h>
#include <sys/types.h>
#include <unistd.h>

#include "gasnet_config.h"
#include "gasnet_portable_platform.h"

/* The tools are always thread-safe. This name only tells a client which model it asked for. */
#if !defined(GASNETT_THREAD_SAFE) && (defined(GASNET_PAR) || defined(GASNET_PARSYNC))
#define GASNETT_THREAD_SAFE 1
#endif

#include "gasline/annotations.h"
#include "gasline/local_atomics.h"
#include "gasline/threads.h"
#include "gasline/recording.h"
#include "gasline/undocumented.h"
#include "gasline/utilities.h"

#endif
