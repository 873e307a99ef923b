/* The GASNet-EX API on Gasline. Names that begin gaslinei_ or GASLINEI_ are private. */
#ifndef _GASNETEX_H
#define _GASNETEX_H

#include "gasline/variant.h"
#include "gasnet_fwd.h"
#include "gasnet_tools.h"

GASNETT_BEGIN_EXTERNC
/* In order of dependence. */
#include "gasline/job.h"
#include "gasline/objects.h"
#include "gasline/events.h"
#include "gasline/am.h"
#include "gasline/rma.h"
GASNETT_END_EXTERNC

#endif
