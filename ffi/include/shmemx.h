/* OpenSHMEM requires this header, for a library's extensions. Gasline has none. */
#include "shmem.h"
