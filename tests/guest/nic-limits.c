// Gives Soft-RoCE devices the limits of other vendors' NICs, as their drivers' sources have them:
// rxe0 those of an Intel E810 (irdma), and any other those of a Broadcom NetXtreme-E (bnxt_re).
//
// Load it with LD_PRELOAD. It then stands in for libibverbs where that is opened by name, and passes
// on what it does not define. It shows nothing of how the hardware behaves within those limits.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <string.h>

struct limits {
    unsigned pieces, inline_bytes;
    bool has_windows;
};

static const struct limits INTEL = {13, 101, true}, BROADCOM = {6, 96, false};
static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static const struct limits *limits_of(struct ibv_context *context)
{
    return strcmp(ibv_get_device_name(context->device), "rxe0") == 0 ? &INTEL : &BROADCOM;
}

void *dlopen(const char *name, int flags)
{
    Dl_info self;
    if (name && strcmp(name, "libibverbs.so.1") == 0 && dladdr(&INTEL, &self))
        name = self.dli_fname;
    return REAL(dlopen)(name, flags);
}

// What libibverbs puts in the table for a provider that has no windows.
static struct ibv_mw *no_window(struct ibv_pd *domain, enum ibv_mw_type type)
{
    errno = EOPNOTSUPP;
    return NULL;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
    const struct limits *limits = limits_of(pair->context);
    for (struct ibv_send_wr *request = chain; request; request = request->next) {
        unsigned bytes = 0;
        for (int nth = 0; nth < request->num_sge; nth++)
            bytes += request->sg_list[nth].length;
        bool for_window = request->opcode == IBV_WR_BIND_MW || request->opcode == IBV_WR_LOCAL_INV;
        if (request->num_sge > limits->pieces || (for_window && !limits->has_windows) ||
            (request->send_flags & IBV_SEND_INLINE && bytes > limits->inline_bytes)) {
            *bad = request;
            return EINVAL;
        }
    }
    return real_post_send(pair, chain, bad);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context) {
        real_post_send = context->ops.post_send;
        context->ops.post_send = post_send;
        if (!limits_of(context)->has_windows)
            context->ops.alloc_mw = no_window;
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *found)
{
    const struct limits *limits = limits_of(context);
    int status = REAL(ibv_query_device)(context, found);
    found->max_sge = found->max_sge_rd = limits->pieces;
    // Each driver claims the opposite of what a program can use.
    found->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    if (!limits->has_windows)
        found->device_cap_flags |= IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    return status;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wish)
{
    const struct limits *limits = limits_of(domain->context);
    if (wish->cap.max_send_sge > limits->pieces || wish->cap.max_recv_sge > limits->pieces ||
        wish->cap.max_inline_data > limits->inline_bytes) {
        errno = EINVAL;
        return NULL;
    }
    return REAL(ibv_create_qp)(domain, wish);
}
