// Logs each verb that is slow on a real NIC, with the name of the thread that calls it, to the file
// that CAIRN_TEST_VERBS_LOG names. It also gives Soft-RoCE thread domains, which change nothing.
//
// Load it with LD_PRELOAD. It then stands in for libibverbs where that is opened by name, and passes
// on what it does not define.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#undef ibv_query_port
#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

struct parent_domain {
    struct ibv_pd public;
    struct ibv_td *thread_domain;
};

// The one protection domain of each device. Any other is a parent domain.
static struct ibv_pd *real_domains[16];
static _Atomic int real_domain_count;
static struct ibv_context_ops real;

static void note(const char *verb, unsigned long detail)
{
    char thread[16];
    prctl(PR_GET_NAME, thread);
    int log = open(getenv("CAIRN_TEST_VERBS_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (log < 0 || dprintf(log, "%s %lu %s\n", verb, detail, thread) < 0)
        abort();
    close(log);
}

static struct ibv_td *thread_domain_of(struct ibv_pd *domain)
{
    for (int nth = 0; nth < real_domain_count; nth++)
        if (real_domains[nth] == domain)
            return NULL;
    return ((struct parent_domain *)domain)->thread_domain;
}

void *dlopen(const char *name, int flags)
{
    Dl_info self;
    if (name && strcmp(name, "libibverbs.so.1") == 0 && dladdr(&real, &self))
        name = self.dli_fname;
    return REAL(dlopen)(name, flags);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *domain, enum ibv_mw_type type)
{
    note("alloc_mw", 0);
    return real.alloc_mw(domain, type);
}

static int dealloc_mw(struct ibv_mw *window)
{
    note("dealloc_mw", 0);
    return real.dealloc_mw(window);
}

// A thread domain is never freed, so that no two have the same address in the log.
static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *wish)
{
    note("alloc_td", wish->comp_mask);
    return calloc(1, sizeof(struct ibv_td));
}

static int dealloc_td(struct ibv_td *thread_domain)
{
    note("dealloc_td", 0);
    return 0;
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
                                          struct ibv_parent_domain_init_attr *wish)
{
    struct parent_domain *parent = malloc(sizeof *parent);
    *parent = (struct parent_domain){*wish->pd, wish->td};
    return &parent->public;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context) {
        real = context->ops;
        context->ops.alloc_mw = alloc_mw;
        context->ops.dealloc_mw = dealloc_mw;
        verbs_get_ctx(context)->alloc_td = alloc_td;
        verbs_get_ctx(context)->dealloc_td = dealloc_td;
        verbs_get_ctx(context)->alloc_parent_domain = alloc_parent_domain;
    }
    return context;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return real_domains[real_domain_count++] = REAL(ibv_alloc_pd)(context);
}

int ibv_dealloc_pd(struct ibv_pd *domain)
{
    if (!thread_domain_of(domain))
        return REAL(ibv_dealloc_pd)(domain);
    free(domain);
    return 0;
}

// Soft-RoCE alone needs a region for each grant. Those have no local write access.
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t bytes, uint64_t iova,
                                unsigned access)
{
    if (access & IBV_ACCESS_LOCAL_WRITE)
        note("reg_mr", !!(access & IBV_ACCESS_RELAXED_ORDERING));
    return REAL(ibv_reg_mr_iova2)(domain, start, bytes, iova, access);
}

#define LOGGED(result, verb, detail, parameters, arguments) \
    result ibv_##verb parameters                            \
    {                                                       \
        note(#verb, (unsigned long)(detail));               \
        return REAL(ibv_##verb) arguments;                  \
    }

LOGGED(int, query_port, 0,
       (struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *found),
       (context, port, found))
LOGGED(struct ibv_comp_channel *, create_comp_channel, 0, (struct ibv_context *context), (context))
LOGGED(int, destroy_comp_channel, 0, (struct ibv_comp_channel *channel), (channel))
LOGGED(struct ibv_cq *, create_cq, vector,
       (struct ibv_context *context, int entries, void *own, struct ibv_comp_channel *channel,
        int vector),
       (context, entries, own, channel, vector))
LOGGED(int, destroy_cq, 0, (struct ibv_cq *queue), (queue))
LOGGED(struct ibv_qp *, create_qp, thread_domain_of(domain),
       (struct ibv_pd *domain, struct ibv_qp_init_attr *wish), (domain, wish))
LOGGED(int, modify_qp, 0, (struct ibv_qp *pair, struct ibv_qp_attr *change, int mask),
       (pair, change, mask))
LOGGED(int, destroy_qp, thread_domain_of(pair->pd), (struct ibv_qp *pair), (pair))
