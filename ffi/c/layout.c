/* The layouts that C and Rust share. Each has a twin, `layout!`, beside its Rust type. */
#include <fenv.h>
#include <gasnet.h>
#include <gasnet_mk.h>
#include <gasnet_ratomic.h>

#define SIZE(type, size) _Static_assert(sizeof(type) == size, #type)
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == offset, #field)

SIZE(struct gaslinei_window, 24);
AT(struct gaslinei_window, limit, 8);
AT(struct gaslinei_window, local, 16);

SIZE(struct gaslinei_reach, 24);
AT(struct gaslinei_reach, job_ranks, 8);
AT(struct gaslinei_reach, ranks, 16);
AT(struct gaslinei_reach, plain_ranks, 20);

SIZE(struct gaslinei_domain_head, 8248);
AT(struct gaslinei_domain_head, by_job_rank, 24);
AT(struct gaslinei_domain_head, dt, 48);
AT(struct gaslinei_domain_head, ops, 52);
AT(struct gaslinei_domain_head, cache, 56);

SIZE(struct gaslinei_cached_window, 32);
AT(struct gaslinei_cached_window, rank, 24);

SIZE(gex_AM_Entry_t, 40);
AT(gex_AM_Entry_t, gex_fnptr, 8);
AT(gex_AM_Entry_t, gex_flags, 16);
AT(gex_AM_Entry_t, gex_nargs, 20);
AT(gex_AM_Entry_t, gex_cdata, 24);
AT(gex_AM_Entry_t, gex_name, 32);

SIZE(gasnet_handlerentry_t, 16);
AT(gasnet_handlerentry_t, fnptr, 8);

SIZE(gex_Token_Info_t, 32);
AT(gex_Token_Info_t, gex_ep, 8);
AT(gex_Token_Info_t, gex_entry, 16);
AT(gex_Token_Info_t, gex_is_req, 24);
AT(gex_Token_Info_t, gex_is_long, 28);

SIZE(gex_Memvec_t, 16);
AT(gex_Memvec_t, gex_len, 8);
SIZE(gasnet_memvec_t, 16);
AT(gasnet_memvec_t, len, 8);
SIZE(gasnet_seginfo_t, 16);
AT(gasnet_seginfo_t, size, 8);

SIZE(gex_EP_Location_t, 8);
AT(gex_EP_Location_t, gex_ep_index, 4);

SIZE(gex_RankInfo_t, 4);
SIZE(struct gaslinei_waiting, 16);

SIZE(gasnet_nodeinfo_t, 16);
AT(gasnet_nodeinfo_t, supernode, 4);
AT(gasnet_nodeinfo_t, offset, 8);

SIZE(gex_ProgressThreadInfo_t, 32);
AT(gex_ProgressThreadInfo_t, gex_thread_roles, 8);
AT(gex_ProgressThreadInfo_t, gex_progress_fn, 16);
AT(gex_ProgressThreadInfo_t, gex_progress_arg, 24);

SIZE(gex_MK_Create_args_t, 40);
AT(gex_MK_Create_args_t, gex_class, 8);
AT(gex_MK_Create_args_t, gex_args, 16);

_Static_assert(sizeof(fenv_t) <= 64, "QuietFloats has no room");
