/* A libfabric.so.1 that passes for a provider of real hardware, and ends the process when that
 * provider's rules are broken. The real library's tcp;ofi_rxm carries the traffic, on loopback.
 * It models our reading of each provider's source. It is not the provider, nor the hardware.
 *
 * GASLINE_TEST_FABRIC    the profile: cxi, efa, opx, psm2 or novel
 * GASLINE_TEST_RELEASE   the release of libfabric, 1.22 unless it is set
 * GASLINE_TEST_RULE      if set, the only rule that is enforced
 * GASLINE_TEST_CONTEXTS  a directory with a file for each of the host's hardware contexts
 * GASLINE_TEST_FAULT     "short" cuts a byte off long writes, and "lost" never starts long reads
 * GASLINE_TEST_PINNABLE  the MiB that efa registers for peers in all; 95 GiB unless it is set
 * GASLINE_TEST_GPUS      cxi takes the memory of the GPU stand-in; with "deaf", it moves other memory
 * REAL_LIBRARY           a macro: the path of the real library
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_DEVICES = 4 };

static const struct profile {
    const char *name, *device;
    int devices, mr_mode;
    size_t inject;
    enum { WAKES, NO_DESCRIPTOR, SILENT } wait;
} PROFILES[] = {
    {"cxi", "cxi%d", 4, FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 192, WAKES},
    {"efa", "rdmap%d-rdm", 4, FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 4096,
     NO_DESCRIPTOR},
    {"opx", "hfi1_%d", 1, 0, 16, NO_DESCRIPTOR},
    {"psm2", "hfi1_%d", 1, 0, 64, SILENT},
    {"novel", "novel%d", 1, FI_MR_PROV_KEY, 64, SILENT},
}, *profile;

static struct {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    struct fi_info *offer;
} real;

/* What the environment said at the first query, which is when libfabric reads it. */
static bool cache_is_off, cache_can_fill, matching_is_hybrid, had_psm2_uuid, is_fork_safe;
static size_t default_queue, connect_seconds;

static bool is(const char *name) { return !strcmp(profile->name, name); }

static bool says(const char *variable, const char *value) {
    return getenv(variable) && !strcmp(getenv(variable), value);
}

static size_t number(const char *variable, size_t otherwise) {
    return getenv(variable) ? (size_t)atol(getenv(variable)) : otherwise;
}

uint32_t fi_version(void) {
    unsigned major = 1, minor = 22;
    const char *release = getenv("GASLINE_TEST_RELEASE");
    if (release && sscanf(release, "%u.%u", &major, &minor) != 2) abort();
    return FI_VERSION(major, minor);
}

static bool is_cxi_before(unsigned major, unsigned minor) {
    return is("cxi") && fi_version() < FI_VERSION(major, minor);
}

static bool enforces(const char *rule) {
    return !getenv("GASLINE_TEST_RULE") || says("GASLINE_TEST_RULE", rule);
}

static void require(const char *rule, bool is_kept, const char *otherwise) {
    if (!is_kept && enforces(rule)) {
        fprintf(stderr, "stand-in %s: rule '%s' is broken: %s\n", profile->name, rule, otherwise);
        _exit(99);
    }
}

/* Gives a real object a copy of one of its tables, in which entries can then be replaced. */
#define REPLACE(table, state, member) \
    ((state)->real_##member = (table), (state)->member = *(table), (table) = &(state)->member)
#define TABLE(type, member) struct type member, *real_##member
#define STATE(table, type, member) container_of(table, struct type, member)

struct endpoint {
    TABLE(fi_ops, base);
    TABLE(fi_ops_tagged, tagged);
    TABLE(fi_ops_rma, rma);
    TABLE(fi_ops_atomic, atomic);
    int context, regions;
    /* Atomic updates that no read has followed, by a digest of their word. */
    int unflushed[64];
};

struct region {
    struct fid_mr mr, *real;
    const char *start;
    size_t len;
    uint64_t access, key;
    /* From an address in device memory to where the bytes are. */
    ptrdiff_t shift;
    struct endpoint *endpoint;
};

struct domain {
    TABLE(fi_ops_domain, ops);
    TABLE(fi_ops_mr, mr);
};

struct fabric {
    TABLE(fi_ops_fabric, ops);
};

struct queue {
    TABLE(fi_ops, base);
};

/* Memory */

static bool is_writable(const void *start) {
    int *word = (int *)((uintptr_t)start & ~(uintptr_t)3), other = 0;
    int add_nothing = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0);
    return syscall(SYS_futex, &other, FUTEX_WAKE_OP_PRIVATE, 0, 0, word, add_nothing) >= 0;
}

/* The bytes that are open to peers. */
static size_t pinned;

static bool is_for_peers(uint64_t access) { return access & FI_REMOTE_WRITE; }

/* An adapter places the pages that it registers. EFA takes under 2^20 of them in one region. */
static int pin(const void *start, size_t len) {
    enum { POPULATE_WRITE = 23 };
    size_t most = number("GASLINE_TEST_PINNABLE", 95 << 10) << 20;
    size_t total = __atomic_add_fetch(&pinned, len, __ATOMIC_RELAXED), slack = (uintptr_t)start % 4096;
    bool is_refused = is("efa") && (len >= (size_t)4 << 30 || total > most);
    if (is_refused) __atomic_sub_fetch(&pinned, len, __ATOMIC_RELAXED);
    else if (profile->mr_mode & FI_MR_ALLOCATED) madvise((char *)start - slack, len + slack, POPULATE_WRITE);
    return is_refused ? -FI_ENOMEM : 0;
}

static int close_region(struct fid *fid) {
    struct region *region = (struct region *)fid;
    int status = region->real ? fi_close(&region->real->fid) : 0;
    if (region->endpoint) region->endpoint->regions--;
    if (is_for_peers(region->access)) __atomic_sub_fetch(&pinned, region->len, __ATOMIC_RELAXED);
    /* It is not freed, so that a later use of its descriptor is seen. */
    region->len = 0;
    return status;
}

static int bind_region(struct fid *fid, struct fid *ep, uint64_t flags) {
    struct region *region = (struct region *)fid;
    require("mr-endpoint", profile->mr_mode & FI_MR_ENDPOINT && !flags && !region->endpoint,
            "a region was bound needlessly, or twice");
    region->endpoint = STATE(ep->ops, endpoint, base);
    region->endpoint->regions++;
    return 0;
}

static int control_region(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    (void)argument;
    require("mr-endpoint", command == FI_ENABLE && region->endpoint, "an unbound region was enabled");
    region->mr.key = region->key;
    return 0;
}

static int register_memory(struct fid *fid, const void *start, size_t len, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **out,
                           void *context) {
    static struct fi_ops ops = {sizeof ops, close_region, bind_region, control_region, 0, 0, 0};
    static uint64_t last_key;
    struct domain *domain = STATE(((struct fid_domain *)fid)->mr, domain, mr);
    if ((is_cxi_before(2, 2) || access & (FI_READ | FI_RECV)) && !is_writable(start)) return -FI_EFAULT;
    if (is_for_peers(access) && pin(start, len)) return -FI_ENOMEM;
    struct region *region = calloc(1, sizeof *region);
    if (profile->mr_mode & FI_MR_PROV_KEY) key = __atomic_add_fetch(&last_key, 1, __ATOMIC_RELAXED);
    *region = (struct region){.start = start, .len = len, .access = access, .key = key};
    region->mr.fid = (struct fid){FI_CLASS_MR, context, &ops};
    region->mr.mem_desc = region;
    region->mr.key = profile->mr_mode & FI_MR_ENDPOINT ? FI_KEY_NOTAVAIL : key;
    *out = &region->mr;
    if (!(access & (FI_REMOTE_READ | FI_REMOTE_WRITE))) return 0;
    /* tcp counts from the start of a region, so one that starts at 0 takes virtual addresses. */
    if (profile->mr_mode & FI_MR_VIRT_ADDR) len += (uintptr_t)start, start = 0;
    return domain->real_mr->reg(fid, start, len, access, offset, key, flags, &region->real, context);
}

static int register_device(struct fid *fid, const struct fi_mr_attr *wanted, uint64_t flags,
                           struct fid_mr **out) {
    bool is_hip = getenv("GASLINE_TEST_HIP");
    void *driver = dlopen(is_hip ? "libamdhip64.so.7" : "libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char *(*find)(void *) = dlsym(driver, "stand_in_bytes");
    char *start = wanted->mr_iov->iov_base, *bytes = find(start);
    require("hmem", bytes && wanted->iov_count == 1 && wanted->iface == (is_hip ? FI_HMEM_ROCR : FI_HMEM_CUDA),
            "that is not memory of such a device");
    if (says("GASLINE_TEST_GPUS", "deaf")) bytes = calloc(1, wanted->mr_iov->iov_len);
    int status = register_memory(fid, bytes, wanted->mr_iov->iov_len, wanted->access, wanted->offset,
                                 wanted->requested_key, flags, out, wanted->context);
    if (!status) ((struct region *)*out)->shift = bytes - start;
    return status;
}

/* Checks the local side of an operation, which needs `access`. */
static void use(struct endpoint *endpoint, const void *start, size_t len, struct region *region,
                uint64_t access) {
    if (is("cxi") && len > profile->inject) {
        require("cache", !cache_is_off, "with no cache, the buffer is pinned for this operation");
        require("cache", !cache_can_fill, "once a segment fills the cache, buffers are pinned anew");
        require("read-only", !is_cxi_before(2, 2) || is_writable(start),
                "a buffer cannot be mapped writable");
    }
    require("mr-local", region || !(profile->mr_mode & FI_MR_LOCAL), "a buffer is not registered");
    if (!region) return;
    const char *first = start;
    require("mr-local", first >= region->start && first + len <= region->start + region->len,
            "a buffer is outside its region, or that is closed");
    require("mr-local", region->access & access, "a region lacks the access");
    bool is_ready = region->endpoint == endpoint && region->mr.key != FI_KEY_NOTAVAIL;
    require("mr-endpoint", is_ready || !(profile->mr_mode & FI_MR_ENDPOINT),
            "a region is not enabled on this endpoint");
}

/* Operations */

static ssize_t send_message(struct fid_ep *ep, const void *start, size_t len, void *region,
                            fi_addr_t to, uint64_t tag, void *context) {
    struct endpoint *endpoint = STATE(ep->tagged, endpoint, tagged);
    use(endpoint, start, len, region, FI_SEND);
    return endpoint->real_tagged->send(ep, start, len, 0, to, tag, context);
}

static ssize_t inject_message(struct fid_ep *ep, const void *start, size_t len, fi_addr_t to,
                              uint64_t tag) {
    require("inject", len <= profile->inject, "a message is too long to inject");
    return STATE(ep->tagged, endpoint, tagged)->real_tagged->inject(ep, start, len, to, tag);
}

static ssize_t receive_message(struct fid_ep *ep, void *start, size_t len, void *region,
                               fi_addr_t from, uint64_t tag, uint64_t ignore, void *context) {
    struct endpoint *endpoint = STATE(ep->tagged, endpoint, tagged);
    use(endpoint, start, len, region, FI_RECV);
    return endpoint->real_tagged->recv(ep, start, len, 0, from, tag, ignore, context);
}

static int *unflushed(struct endpoint *endpoint, fi_addr_t peer, uint64_t address) {
    return &endpoint->unflushed[(peer * 7 + address / 8) % 64];
}

static ssize_t transfer(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags,
                        uint64_t access) {
    struct endpoint *endpoint = STATE(ep->rma, endpoint, rma);
    struct fi_msg_rma plain = *message;
    void *none = 0;
    require("iov", message->iov_count == 1 && message->rma_iov_count == 1, "it cannot scatter");
    require("mr-endpoint", message->rma_iov->key != FI_KEY_NOTAVAIL, "a key was taken too early");
    struct iovec local = *message->msg_iov;
    struct fi_rma_iov remote = *message->rma_iov;
    struct region *region = *message->desc;
    local.iov_base = (char *)local.iov_base + (region ? region->shift : 0);
    use(endpoint, local.iov_base, local.iov_len, region, access);
    plain.desc = &none, plain.msg_iov = &local, plain.rma_iov = &remote;
    if (local.iov_len > 4096 && says("GASLINE_TEST_FAULT", access == FI_WRITE ? "short" : "lost")) {
        if (access == FI_READ) return 0;
        local.iov_len--, remote.len--;
    }
    if (access == FI_WRITE) return endpoint->real_rma->writemsg(ep, &plain, flags);
    ssize_t status = endpoint->real_rma->readmsg(ep, &plain, flags);
    int *count = unflushed(endpoint, message->addr, message->rma_iov->addr);
    if (!status && message->rma_iov->len == 1 && *count) --*count;
    return status;
}

static ssize_t write_memory(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_WRITE);
}

static ssize_t read_memory(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return transfer(ep, message, flags, FI_READ);
}

static ssize_t compare_atomic(struct fid_ep *ep, const struct fi_msg_atomic *message,
                              const struct fi_ioc *compare, void **compare_region,
                              size_t compare_count, struct fi_ioc *result, void **result_region,
                              size_t result_count, uint64_t flags) {
    struct endpoint *endpoint = STATE(ep->atomic, endpoint, atomic);
    struct fi_ops_atomic *ops = endpoint->real_atomic;
    struct fi_msg_atomic plain = *message;
    void *none = 0;
    bool flushes = flags & FI_DELIVERY_COMPLETE;
    (void)compare_region;
    require("atomics", is("cxi"), "an atomic waits for its target's poll");
    use(endpoint, message->msg_iov->addr, 8, *message->desc, FI_WRITE);
    use(endpoint, result->addr, 8, *result_region, FI_READ);
    /* The flush would be counted as a second access. */
    if (flushes && says("FI_CXI_MR_MATCH_EVENTS", "1")) return -FI_EINVAL;
    plain.desc = &none;
    flags &= ~FI_DELIVERY_COMPLETE;
    ssize_t status = compare ? ops->compwritemsg(ep, &plain, compare, &none, compare_count, result,
                                                 &none, result_count, flags)
                             : ops->readwritemsg(ep, &plain, result, &none, result_count, flags);
    if (!status && !flushes && message->op != FI_ATOMIC_READ)
        ++*unflushed(endpoint, message->addr, message->rma_iov->addr);
    return status;
}

static ssize_t fetch_atomic(struct fid_ep *ep, const struct fi_msg_atomic *message,
                            struct fi_ioc *result, void **result_region, size_t result_count,
                            uint64_t flags) {
    return compare_atomic(ep, message, 0, 0, 0, result, result_region, result_count, flags);
}

/* Endpoints and queues */

static int close_endpoint(struct fid *fid) {
    struct endpoint *endpoint = STATE(fid->ops, endpoint, base);
    require("mr-endpoint", !endpoint->regions, "an endpoint was closed before its regions");
    for (int word = 0; word < 64; word++)
        require("flush", !endpoint->unflushed[word] || !is("cxi"), "an atomic was never flushed");
    if (endpoint->context >= 0) close(endpoint->context);
    return endpoint->real_base->close(fid);
}

/* Locks a free file of the directory, or gives -1. */
static int take_context(const char *directory) {
    for (int index = 0;; index++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%d", directory, index);
        int file = open(path, O_RDONLY | O_CLOEXEC);
        if (file < 0 || !flock(file, LOCK_EX | LOCK_NB)) return file;
        close(file);
    }
}

static int open_endpoint(struct fid_domain *parent, struct fi_info *info, struct fid_ep **out,
                         void *context) {
    const char *contexts = getenv("GASLINE_TEST_CONTEXTS");
    require("uuid", !is("psm2") || had_psm2_uuid || info->ep_attr->auth_key_size == 16,
            "every job has the same UUID");
    require("connect", !is("psm2") || connect_seconds >= 60,
            "the first send to a peer that is briefly stopped would abort");
    int file = contexts ? take_context(contexts) : -1;
    if (contexts && file < 0) return -FI_EBUSY;
    int status = STATE(parent->ops, domain, ops)->real_ops->endpoint(parent, real.offer, out, context);
    if (status) return status;
    struct endpoint *endpoint = calloc(1, sizeof *endpoint);
    endpoint->context = file;
    REPLACE((*out)->fid.ops, endpoint, base)->close = close_endpoint;
    REPLACE((*out)->tagged, endpoint, tagged)->send = send_message;
    endpoint->tagged.inject = inject_message;
    endpoint->tagged.recv = receive_message;
    REPLACE((*out)->rma, endpoint, rma)->writemsg = write_memory;
    endpoint->rma.readmsg = read_memory;
    REPLACE((*out)->atomic, endpoint, atomic)->readwritemsg = fetch_atomic;
    endpoint->atomic.compwritemsg = compare_atomic;
    return 0;
}

static int give_silent_descriptor(struct fid *fid, int command, void *argument) {
    (void)fid;
    if (command != FI_GETWAIT) return -FI_ENOSYS;
    require("wait", false, "its descriptor fires only while it is driven");
    *(int *)argument = eventfd(0, EFD_CLOEXEC);
    return 0;
}

/* It stands for a file of sysfs, which is polled for input and not for a change. */
static int give_readable_descriptor(struct fid *fid, int command, void *argument) {
    (void)fid;
    if (command != FI_GETWAIT) return -FI_ENOSYS;
    *(int *)argument = eventfd(1, EFD_CLOEXEC);
    return 0;
}

static int open_queue(struct fid_domain *parent, struct fi_cq_attr *wanted, struct fid_cq **out,
                      void *context) {
    struct fi_cq_attr attributes = *wanted;
    size_t size = wanted->size ? wanted->size : default_queue;
    require("incast", !is("cxi") || (matching_is_hybrid && size >= 16384),
            "match entries or the event queue would run out");
    if (profile->wait == NO_DESCRIPTOR && wanted->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    if (profile->wait == SILENT) attributes.wait_obj = FI_WAIT_NONE;
    if (!attributes.size) attributes.size = 16384;
    int status = STATE(parent->ops, domain, ops)->real_ops->cq_open(parent, &attributes, out, context);
    if (!status && (profile->wait == SILENT || is_cxi_before(2, 1))) {
        struct queue *queue = calloc(1, sizeof *queue);
        REPLACE((*out)->fid.ops, queue, base)->control =
            is("cxi") ? give_readable_descriptor : give_silent_descriptor;
    }
    return status;
}

/* Domains and fabrics */

static int open_domain(struct fid_fabric *parent, struct fi_info *info, struct fid_domain **out,
                       void *context) {
    const char *uuid = getenv("FI_OPX_UUID");
    if (is("cxi") && !getenv("SLINGSHOT_VNIS")) return -FI_ENOSYS;
    require("uuid", !is("opx") || (uuid && strlen(uuid) == 32), "every job has the same UUID");
    require("threads", info->domain_attr->threading == FI_THREAD_SAFE,
            "memory is registered while another thread is in an endpoint");
    require("api", !is("efa") || info->fabric_attr->api_version >= FI_VERSION(1, 18),
            "below 1.18 all RMA is done in software");
    require("api", !is("efa") || !getenv("FI_EFA_USE_DEVICE_RDMA"), "it aborts on some devices");
    require("fork", !is("efa") || is_fork_safe != says("FI_EFA_USE_HUGE_PAGE", "1"),
            "on an old kernel it aborts at a fork, or if it is to be safe with huge pages");
    int status = STATE(parent->ops, fabric, ops)->real_ops->domain(parent, real.offer, out, context);
    if (status) return status;
    struct domain *domain = calloc(1, sizeof *domain);
    REPLACE((*out)->ops, domain, ops)->endpoint = open_endpoint;
    domain->ops.cq_open = open_queue;
    REPLACE((*out)->mr, domain, mr)->reg = register_memory;
    domain->mr.regattr = register_device;
    return 0;
}

static int try_silent_wait(struct fid_fabric *fabric, struct fid **queues, int count) {
    (void)fabric, (void)queues, (void)count;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **out, void *context) {
    (void)wanted;
    int status = real.fabric(real.offer->fabric_attr, out, context);
    if (status) return status;
    struct fabric *fabric = calloc(1, sizeof *fabric);
    REPLACE((*out)->ops, fabric, ops)->domain = open_domain;
    if (profile->wait != WAKES) fabric->ops.wait_open = 0;
    if (profile->wait == SILENT) fabric->ops.trywait = try_silent_wait;
    return 0;
}

/* Offers */

__attribute__((constructor)) static void load(void) {
    void *library = dlopen(REAL_LIBRARY, RTLD_NOW);
    for (size_t at = 0; at < sizeof PROFILES / sizeof *PROFILES; at++)
        if (says("GASLINE_TEST_FABRIC", PROFILES[at].name)) profile = &PROFILES[at];
    if (!library || !profile) abort();
    real.getinfo = dlsym(library, "fi_getinfo");
    real.dupinfo = dlsym(library, "fi_dupinfo");
    real.freeinfo = dlsym(library, "fi_freeinfo");
    real.fabric = dlsym(library, "fi_fabric");
    real.strerror = dlsym(library, "fi_strerror");
}

static void find_real_offer(void) {
    cache_is_off = says("FI_MR_CACHE_MAX_COUNT", "0") || says("FI_MR_CACHE_MONITOR", "disabled");
    /* The limits bind every provider, so they are to be lifted only where the adapter is seen. */
    cache_can_fill = !access("/sys/class/cxi", F_OK) &&
                     !(says("FI_MR_CACHE_MAX_COUNT", "-1") && says("FI_MR_CACHE_MAX_SIZE", "-1"));
    default_queue = number("FI_CXI_DEFAULT_CQ_SIZE", is_cxi_before(2, 2) ? 1024 : 131072);
    matching_is_hybrid = says("FI_CXI_RX_MATCH_MODE", "hybrid");
    connect_seconds = number("FI_PSM2_CONN_TIMEOUT", 5);
    is_fork_safe = says("FI_EFA_FORK_SAFE", "1");
    had_psm2_uuid = getenv("FI_PSM2_UUID");
    struct fi_info *hints = real.dupinfo(0);
    hints->caps = FI_TAGGED | FI_RMA | FI_ATOMIC;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
    if (real.getinfo(FI_VERSION(1, 17), "127.0.0.1", 0, FI_SOURCE, hints, &real.offer)) abort();
    real.freeinfo(hints);
}

static int keep_nic(struct fid *fid) {
    (void)fid;
    return 0;
}

static void rename_to(char **name, const char *text) {
    free(*name);
    *name = strdup(text);
}

/* Device N is the PCI function 0000:N1:00.0. */
static struct fi_info *offer(int device, uint32_t version, uint64_t caps) {
    static struct fi_ops ops = {sizeof ops, keep_nic, 0, 0, 0, 0, 0};
#define BUS(number) {FI_BUS_PCI, {{0, number, 0, 0}}}
    static struct fi_bus_attr buses[MOST_DEVICES] = {BUS(0x01), BUS(0x11), BUS(0x21), BUS(0x31)};
#define NIC(number) {{FI_CLASS_NIC, 0, &ops}, 0, &buses[number], 0, 0}
    static struct fid_nic nics[MOST_DEVICES] = {NIC(0), NIC(1), NIC(2), NIC(3)};
    struct fi_info *info = real.dupinfo(real.offer);
    char name[32];
    snprintf(name, sizeof name, profile->device, device);
    rename_to(&info->domain_attr->name, name);
    rename_to(&info->fabric_attr->name, profile->name);
    rename_to(&info->fabric_attr->prov_name, profile->name);
    info->caps = caps;
    info->addr_format = FI_FORMAT_UNSPEC;
    info->nic = &nics[device];
    info->fabric_attr->api_version = version;
    info->domain_attr->mr_mode = profile->mr_mode;
    info->tx_attr->inject_size = profile->inject;
    info->tx_attr->rma_iov_limit = 1;
    info->tx_attr->size = 1024;
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)node, (void)service, (void)flags;
    pthread_once(&once, find_real_offer);
    *out = 0;
    if (hints && (profile->mr_mode & ~hints->domain_attr->mr_mode ||
                  hints->tx_attr->inject_size > profile->inject))
        return -FI_ENODATA;
    if (hints && hints->caps & FI_HMEM && !(getenv("GASLINE_TEST_GPUS") && hints->domain_attr->mr_mode & FI_MR_HMEM))
        return -FI_ENODATA;
    for (int device = profile->devices - 1; device >= 0; device--) {
        struct fi_info *info = offer(device, version, hints ? hints->caps : 0);
        info->next = *out;
        *out = info;
    }
    return 0;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return real.dupinfo(info); }
void fi_freeinfo(struct fi_info *info) { real.freeinfo(info); }
const char *fi_strerror(int status) { return real.strerror(status); }
