/* Preloaded over libibverbs, this gives soft-RoCE the habits of real adapters and fabrics, and ends
 * the process when their rules are broken. It models them, and is not the hardware.
 *
 * GASLINE_TEST_NO_INLINE  queue pairs are granted no inline data, as on Omni-Path
 * GASLINE_TEST_TIMEOUTS   two of three look-ups of a route time out, as on a busy RoCE fabric
 * GASLINE_TEST_GATE       look-ups block while this file exists
 * GASLINE_TEST_SITE       "INDEX LEVEL CLASS" that packets must have; the port gets three partitions
 * GASLINE_TEST_MOST       the most connections that a protection domain may have at once
 * GASLINE_TEST_PAGING     the devices claim to page on demand, and each such region is reported
 * GASLINE_TEST_LOSS       one datagram in this many is lost
 * GASLINE_TEST_GPUS       how the devices take the GPU stand-in's memory: "dma-buf" or "peer memory"
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define COUNT(counter, step) __atomic_add_fetch(&(counter), step, __ATOMIC_RELAXED)

static int number(const char *variable) { return getenv(variable) ? atoi(getenv(variable)) : 0; }

static void require(bool is_kept, const char *otherwise) {
    if (!is_kept) {
        fprintf(stderr, "verbs shim: %s\n", otherwise);
        _exit(99);
    }
}

/* The conduit looks its calls up in the library that it opens, so it is given this one. */
void *dlopen(const char *name, int flags) {
    Dl_info self;
    if (name && !strcmp(name, "libibverbs.so.1") && dladdr(require, &self)) name = self.dli_fname;
    return NEXT(dlopen)(name, flags);
}

/* Inline data and lost datagrams */

static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *chain, struct ibv_send_wr **bad) {
    static unsigned datagrams;
    for (struct ibv_send_wr *request = chain; request; request = request->next)
        if (request->send_flags & IBV_SEND_INLINE && request->num_sge &&
            number("GASLINE_TEST_NO_INLINE"))
            return EINVAL;
    unsigned loss = pair->qp_type == IBV_QPT_UD ? number("GASLINE_TEST_LOSS") : 0;
    /* The count is scrambled, so that losses do not fall in step with the protocol. */
    if (loss && (COUNT(datagrams, 1) * 2654435761u >> 16) % loss == 0) chain->wr.ud.remote_qkey ^= 1;
    return real_post_send(pair, chain, bad);
}

/* Soft-RoCE pins a region all the same. */

static int query_paging(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                        struct ibv_device_attr_ex *found, size_t size) {
    (void)context, (void)input;
    require(size >= offsetof(struct ibv_device_attr_ex, odp_caps) + sizeof found->odp_caps, "no room");
    found->odp_caps.general_caps = IBV_ODP_SUPPORT;
    found->odp_caps.per_transport_caps.rc_odp_caps =
        IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    return 0;
}

static bool takes(const char *means) {
    return getenv("GASLINE_TEST_GPUS") && !strcmp(getenv("GASLINE_TEST_GPUS"), means);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t len, uint64_t address,
                                 int file, int access) {
    if (!takes("dma-buf")) return errno = EOPNOTSUPP, NULL;
    require(offset % 4096 == address % 4096, "the address and the offset differ within a page");
    char *pages = mmap(0, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, lseek(file, 0, SEEK_CUR));
    return ibv_reg_mr_iova2(domain, pages + offset, len, address, access);
}

#undef ibv_reg_mr
struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t len, int access) {
    void *driver = takes("peer memory") ? dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) : 0;
    char *bytes = driver ? ((char *(*)(void *))dlsym(driver, "stand_in_bytes"))(start) : 0;
    if (bytes) return ibv_reg_mr_iova2(domain, bytes, len, (uintptr_t)start, access);
    if (access & IBV_ACCESS_ON_DEMAND) {
        require(number("GASLINE_TEST_PAGING"), "the device cannot page on demand");
        fprintf(stderr, "verbs shim: %zu bytes on demand\n", len);
    }
    return NEXT(ibv_reg_mr)(domain, start, len, access & ~IBV_ACCESS_ON_DEMAND);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = NEXT(ibv_open_device)(device);
    if (context) {
        real_post_send = context->ops.post_send;
        context->ops.post_send = post_send;
        if (number("GASLINE_TEST_PAGING")) verbs_get_ctx(context)->query_device_ex = query_paging;
    }
    return context;
}

/* The number of connections */

static int *connections(struct ibv_pd *domain) {
    static struct {
        struct ibv_pd *domain;
        int count;
    } all[256];
    for (size_t at = 0;; at++) {
        struct ibv_pd *found = 0;
        require(at < sizeof all / sizeof *all, "too many protection domains");
        if (__atomic_compare_exchange_n(&all[at].domain, &found, domain, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST) ||
            found == domain)
            return &all[at].count;
    }
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes) {
    struct ibv_qp *pair = NEXT(ibv_create_qp)(domain, attributes);
    if (number("GASLINE_TEST_NO_INLINE")) attributes->cap.max_inline_data = 0;
    if (pair && pair->qp_type == IBV_QPT_RC) {
        int count = COUNT(*connections(domain), 1), most = number("GASLINE_TEST_MOST");
        require(!most || count <= most, "there are too many queue pairs");
    }
    return pair;
}

int ibv_destroy_qp(struct ibv_qp *pair) {
    if (pair->qp_type == IBV_QPT_RC) COUNT(*connections(pair->pd), -1);
    return NEXT(ibv_destroy_qp)(pair);
}

/* Partitions, service levels and traffic classes */

static const uint16_t PARTITIONS[] = {0x7fff, 0x8005, 0x8007};

struct site {
    int index, level, class;
};

static bool read_site(struct site *site) {
    const char *text = getenv("GASLINE_TEST_SITE");
    return text && sscanf(text, "%d %d %d", &site->index, &site->level, &site->class) == 3;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *state) {
    int status = NEXT(ibv_query_port)(context, port, state);
    if (getenv("GASLINE_TEST_SITE")) ((struct ibv_port_attr *)state)->pkey_tbl_len = 3;
    return status;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    if (!getenv("GASLINE_TEST_SITE")) return NEXT(ibv_query_pkey)(context, port, index, key);
    *key = htobe16(PARTITIONS[index]);
    return 0;
}

/* Routes */

/* Gives 0, or the error of a look-up that fails. */
static int look_up(const struct ibv_ah_attr *path) {
    static __thread int tries;
    struct site site;
    if (read_site(&site)) {
        require(path->sl == site.level, "the service level is wrong");
        require(path->grh.traffic_class == site.class, "the traffic class is wrong");
    }
    const char *gate = getenv("GASLINE_TEST_GATE");
    while (gate && !access(gate, F_OK)) usleep(1000);
    return number("GASLINE_TEST_TIMEOUTS") && ++tries % 3 ? ETIMEDOUT : 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *path) {
    int error = look_up(path);
    if (error) errno = error;
    return error ? 0 : NEXT(ibv_create_ah)(domain, path);
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *wanted, int mask) {
    struct ibv_qp_attr attributes = *wanted;
    struct site site;
    if (mask & IBV_QP_PKEY_INDEX && read_site(&site)) {
        require(attributes.pkey_index == site.index, "the partition is wrong");
        attributes.pkey_index = 0;
    }
    int error = mask & IBV_QP_AV ? look_up(&attributes.ah_attr) : 0;
    return error ? error : NEXT(ibv_modify_qp)(pair, &attributes, mask);
}
