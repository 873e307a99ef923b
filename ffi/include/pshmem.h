/* OpenSHMEM's profiling interface. A tool defines its own shmem_NAME, which calls pshmem_NAME.
 * If the tool is a shared library, link the program with -lgasline-shmem. */
#ifndef GASLINEI_PSHMEM_H
#define GASLINEI_PSHMEM_H

#include "shmem.h"

GASLINEI_SHMEM_DECLARE(p)

#endif
