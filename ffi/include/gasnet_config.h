/* Versions, and the features that this implementation has. Macros only. */
#ifndef GASLINEI_CONFIG_H
#define GASLINEI_CONFIG_H

#define GASLINE_VERSION "0.1.0"

/* The versions of the API offered. Build scripts grep this file for them, so each name stands once. */
#define GASNET_RELEASE_VERSION_MAJOR 2025
#define GASNET_RELEASE_VERSION_MINOR 8
#define GASNET_RELEASE_VERSION_PATCH 0
#define GEX_SPEC_VERSION_MAJOR 0
#define GEX_SPEC_VERSION_MINOR 19
#define GASNET_SPEC_VERSION_MAJOR 1
#define GASNET_SPEC_VERSION_MINOR 8
#define GASNETT_SPEC_VERSION_MAJOR 1
#define GASNETT_SPEC_VERSION_MINOR 20
#define GASNET_VERSION 1
#define GASNETT_RELEASE_VERSION_MAJOR 2025
#define GASNETT_RELEASE_VERSION_MINOR 8
#define GASNETT_RELEASE_VERSION_PATCH 0

/* What `configure` chose, if it was used. */

#if defined(GASNET_SEGMENT_FAST) + defined(GASNET_SEGMENT_LARGE) + defined(GASNET_SEGMENT_EVERYTHING) > 1
#error "Define only one of GASNET_SEGMENT_FAST, GASNET_SEGMENT_LARGE and GASNET_SEGMENT_EVERYTHING"
#elif defined(GASNET_SEGMENT_EVERYTHING)
#undef GASNET_SEGMENT_EVERYTHING
#define GASNET_SEGMENT_EVERYTHING 1
#define GASLINEI_SEGMENT "EVERYTHING"
#elif defined(GASNET_SEGMENT_LARGE)
#undef GASNET_SEGMENT_LARGE
#define GASNET_SEGMENT_LARGE 1
#define GASLINEI_SEGMENT "LARGE"
#else
#undef GASNET_SEGMENT_FAST
#define GASNET_SEGMENT_FAST 1
#define GASLINEI_SEGMENT "FAST"
#endif
#define GASNET_ALIGNED_SEGMENTS 0

/* Whether a client may map its neighbours' segments. */
#ifdef GASNET_SEGMENT_EVERYTHING
#define GASNET_PSHM 0
#else
#define GASNET_PSHM 1
#endif
#ifndef GASNET_DEBUG
#define GASNET_NDEBUG 1
#endif

/* Lines of NAME=VALUE, for variables that the user has not set. */
#ifndef GASLINEI_DEFAULTS
#define GASLINEI_DEFAULTS ""
#endif

#define GASNET_MAXNODES 0x7FFFFFFF
#define GASNET_MAXEPS 33

/* The CUDA driver is loaded on first use. Without it, gex_MK_Create returns an error. */
#define GASNET_HAVE_MK_CLASS_CUDA_UVA 1
#define GASNET_HAVE_MK_CLASS_HIP 1
#define GASNET_HAVE_MK_CLASS_MULTIPLE 1

/* The progress thread can run client handlers. */
#define GASNET_HIDDEN_AM_CONCURRENCY_LEVEL 1
#define GASNET_RCV_THREAD 1
#define GASNET_SND_THREAD 1

#define GASNET_SUPPORTS_TI_SRCRANK 1
#define GASNET_SUPPORTS_TI_EP 1
#define GASNET_SUPPORTS_TI_ENTRY 1
#define GASNET_SUPPORTS_TI_IS_REQ 1
#define GASNET_SUPPORTS_TI_IS_LONG 1
#define GASNET_SUPPORTS_AM_CANCEL 20240418L
#define GASNET_SUPPORTS_AM_COMMIT_V2 20240906L
#define GASNET_NATIVE_NP_ALLOC_REQ_MEDIUM 1
#define GASNET_NATIVE_NP_ALLOC_REP_MEDIUM 1

/* Only x86-64 has one size of page and of cache line; elsewhere these are the largest in use. */
#ifdef __x86_64__
#define GASNETT_PAGESHIFT 12
#define GASNETT_PAGESIZE 4096
#define GASNETT_CACHE_LINE_BYTES 64
#else
#define GASNETT_PAGESHIFT 16
#define GASNETT_PAGESIZE 65536
#define GASNETT_CACHE_LINE_BYTES 256
#endif
#define GASNET_PAGESIZE GASNETT_PAGESIZE

#endif
