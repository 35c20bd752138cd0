// A stand-in for libmlx5's indirect keys, on top of Soft-RoCE.
//
// It aborts the process if a key is made, configured or used against the manual, or with a layout
// other than Cairn's units, or if a reactor makes or destroys one. A READ through a key goes to a
// buffer here, and when it completes the key's layout and signature are carried out as the manual
// describes them.
//
// Build it with -DWRONG_CRC or -DWRONG_LAYOUT for a NIC that claims a feature and gets it wrong.
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define REQUIRE(holds)                                                          \
    do {                                                                        \
        if (!(holds)) {                                                         \
            fprintf(stderr, "mlx5 stand-in, line %d: %s\n", __LINE__, #holds); \
            abort();                                                            \
        }                                                                       \
    } while (0)

enum { BLOCK = 4096, TRAILER = 48, BLOCKS_MAX = 64, KEYS_MAX = 1024, PAIRS_MAX = 4096 };
// Soft-RoCE's own keys are far below this.
static const uint32_t FIRST_KEY = 0xf0000000;

struct key {
    struct mlx5dv_mkey public;
    struct mlx5dv_mkey_init_attr made;
    uint32_t access, repeats;
    uint16_t entries;
    struct mlx5dv_mr_interleaved layout[2];
    bool signs, gathers, ready, reading, unchecked;
    // The READ that is under way.
    uint32_t pair;
    uint64_t request;
    bool signalled;
    struct ibv_mr *staging;
};

struct pair {
    struct mlx5dv_qp_ex public;
    struct ibv_qp_ex *verbs;
    uint32_t inline_bytes;
    bool open;
    struct key *key;
    int setters_due;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct key *keys[KEYS_MAX];
static struct pair pairs[PAIRS_MAX];
static struct ibv_context_ops real;

static bool on_reactor(void) {
    char thread[16];
    prctl(PR_GET_NAME, thread);
    return strncmp(thread, "reactor-", 8) == 0;
}

static struct pair *pair_of(const struct ibv_qp_ex *verbs) {
    pthread_mutex_lock(&lock);
    struct pair *pair = pairs;
    while (pair->verbs && pair->verbs != verbs) REQUIRE(++pair < pairs + PAIRS_MAX);
    pair->verbs = (struct ibv_qp_ex *)verbs;
    pthread_mutex_unlock(&lock);
    return pair;
}

static uint32_t crc32c(const uint8_t *bytes) {
    uint32_t crc = UINT32_MAX;
    for (int at = 0; at < BLOCK; at++) {
        crc ^= bytes[at];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    return ~crc;
}

// A key that gathers reads whole units, and one that scatters reads blocks.
static uint32_t wire_bytes(const struct key *key) { return BLOCK + (key->gathers ? TRAILER : 0); }

// In memory each block is followed by its signature, and the entries take that stream in turn.
static void land(struct key *key) {
    for (uint32_t nth = 0; nth < key->repeats; nth++) {
        uint8_t stream[BLOCK + TRAILER], *from = stream;
        memcpy(stream, (uint8_t *)key->staging->addr + nth * wire_bytes(key), wire_bytes(key));
        uint32_t signature = key->signs ? htobe32(crc32c(stream)) : 0;
#ifdef WRONG_CRC
        signature ^= nth == 40;
#endif
        if (key->signs) memcpy(stream + BLOCK, &signature, 4);
        for (int entry = 0; entry < key->entries; entry++) {
            struct mlx5dv_mr_interleaved part = key->layout[entry];
#ifdef WRONG_LAYOUT
            part.bytes_skip = 0;
#endif
            memcpy((uint8_t *)part.addr + nth * (part.bytes_count + part.bytes_skip), from,
                   part.bytes_count);
            from += part.bytes_count;
        }
    }
    key->reading = false;
    key->unchecked = key->signs;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    pthread_mutex_lock(&lock);
    for (struct ibv_send_wr *wr = first; wr; wr = wr->next) {
        if (wr->num_sge == 0 || wr->sg_list->lkey < FIRST_KEY) continue;
        struct key *key = keys[wr->sg_list->lkey - FIRST_KEY];
        REQUIRE(key && key->ready && !key->reading && key->made.pd->handle == qp->pd->handle);
        REQUIRE(wr->opcode == IBV_WR_RDMA_READ && wr->num_sge == 1);
        // Keys are zero-based, and lengths are those on the wire.
        REQUIRE(wr->sg_list->addr == 0 && wr->sg_list->length == key->repeats * wire_bytes(key));
        key->reading = true;
        key->pair = qp->qp_num;
        key->request = wr->wr_id;
        key->signalled = wr->send_flags & IBV_SEND_SIGNALED;
        wr->send_flags |= IBV_SEND_SIGNALED;
        wr->sg_list->addr = (uintptr_t)key->staging->addr;
        wr->sg_list->lkey = key->staging->lkey;
    }
    pthread_mutex_unlock(&lock);
    return real.post_send(qp, first, bad);
}

// Lands what a completion stands for, and says whether the caller asked for that completion.
static bool complete(const struct ibv_wc *wc) {
    if (wc->status != IBV_WC_SUCCESS || wc->opcode != IBV_WC_RDMA_READ) return true;
    bool wanted = true;
    pthread_mutex_lock(&lock);
    for (int nth = 0; nth < KEYS_MAX; nth++) {
        struct key *key = keys[nth];
        if (key && key->reading && key->pair == wc->qp_num && key->request == wc->wr_id) {
            land(key);
            wanted = key->signalled;
        }
    }
    pthread_mutex_unlock(&lock);
    return wanted;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc) {
    int count = 0;
    while (count < room && real.poll_cq(cq, 1, wc + count) == 1) count += complete(wc + count);
    return count;
}

static void start(struct ibv_qp_ex *verbs) {
    struct pair *pair = pair_of(verbs);
    REQUIRE(!pair->open);
    pair->open = true;
}

static int finish(struct ibv_qp_ex *verbs) {
    struct pair *pair = pair_of(verbs);
    struct key *key = pair->key;
    REQUIRE(pair->open && key && pair->setters_due == 0);
    REQUIRE(key->access == IBV_ACCESS_LOCAL_WRITE && !(key->signs && key->gathers));
    REQUIRE(key->entries == 1 + key->signs + key->gathers);
    // The layout and the signature's 64 bytes travel inline, after a header of 4.
    REQUIRE(pair->inline_bytes + 4 >= 64u * (1 + key->signs));
    key->ready = true;
    pair->open = false;
    pair->key = NULL;
    return 0;
}

static void configure(struct mlx5dv_qp_ex *public, struct mlx5dv_mkey *mkey, uint8_t setters,
                      struct mlx5dv_mkey_conf_attr *attr) {
    struct pair *pair = (struct pair *)public;
    struct key *key = (struct key *)mkey;
    REQUIRE(pair->open && !pair->key && pair->verbs->wr_flags == IBV_SEND_INLINE);
    REQUIRE(attr->conf_flags == 0 && attr->comp_mask == 0 && !key->reading && !key->unchecked);
    key->ready = key->signs = false;
    key->access = key->entries = 0;
    pair->key = key;
    pair->setters_due = setters;
}

static struct key *setter(struct mlx5dv_qp_ex *public) {
    struct pair *pair = (struct pair *)public;
    REQUIRE(pair->key && pair->setters_due-- > 0);
    return pair->key;
}

static void set_access(struct mlx5dv_qp_ex *public, uint32_t access) {
    setter(public)->access = access;
}

static void set_layout(struct mlx5dv_qp_ex *public, uint32_t repeats, uint16_t entries,
                       const struct mlx5dv_mr_interleaved *layout) {
    struct key *key = setter(public);
    REQUIRE(key->entries == 0 && entries >= 1 && entries <= 2 && entries < key->made.max_entries);
    REQUIRE(repeats >= 1 && repeats <= BLOCKS_MAX && layout[0].lkey < FIRST_KEY);
    key->gathers = entries == 2 && layout[1].bytes_count == TRAILER;
    REQUIRE(repeats * wire_bytes(key) <= BLOCKS_MAX * BLOCK);
    REQUIRE(layout[0].bytes_count == BLOCK && layout[0].bytes_skip == (key->gathers ? 0 : TRAILER));
    if (entries == 2) {
        REQUIRE((key->gathers || layout[1].bytes_count == 4) && layout[1].bytes_skip == 0);
        REQUIRE(layout[1].lkey == layout[0].lkey);
        REQUIRE(layout[1].addr >= layout[0].addr + repeats * (BLOCK + layout[0].bytes_skip));
    }
    key->repeats = repeats;
    key->entries = entries;
    memcpy(key->layout, layout, entries * sizeof *layout);
}

static void set_signature(struct mlx5dv_qp_ex *public, const struct mlx5dv_sig_block_attr *attr) {
    struct key *key = setter(public);
    REQUIRE(!key->signs && key->made.create_flags & MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE);
    REQUIRE(attr->mem && !attr->wire && attr->flags == 0 && attr->comp_mask == 0);
    REQUIRE(attr->mem->sig_type == MLX5DV_SIG_TYPE_CRC && attr->mem->comp_mask == 0);
    REQUIRE(attr->mem->block_size == MLX5DV_BLOCK_SIZE_4096);
    REQUIRE(attr->mem->sig.crc->type == MLX5DV_SIG_CRC_TYPE_CRC32C);
    REQUIRE(attr->mem->sig.crc->seed == UINT32_MAX);
    key->signs = true;
}

bool mlx5dv_is_supported(struct ibv_device *device) { return device != NULL; }

struct ibv_context *mlx5dv_open_device(struct ibv_device *device,
                                       struct mlx5dv_context_attr *attr) {
    REQUIRE(attr->flags == MLX5DV_CONTEXT_FLAGS_DEVX && attr->comp_mask == 0);
    struct ibv_context *context = ibv_open_device(device);
    if (context) {
        real = context->ops;
        context->ops.post_send = post_send;
        context->ops.poll_cq = poll_cq;
    }
    return context;
}

int mlx5dv_query_device(struct ibv_context *context, struct mlx5dv_context *caps) {
    REQUIRE(context && caps->comp_mask == MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD);
    caps->sig_caps.block_size = MLX5DV_BLOCK_SIZE_CAP_512 | MLX5DV_BLOCK_SIZE_CAP_4096;
    caps->sig_caps.block_prot = MLX5DV_SIG_PROT_CAP_CRC;
    caps->sig_caps.crc_type = MLX5DV_SIG_CRC_TYPE_CAP_CRC32C;
    return 0;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                struct mlx5dv_qp_init_attr *direct) {
    REQUIRE(attr->comp_mask == (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS));
    REQUIRE(attr->qp_type == IBV_QPT_RC && attr->send_ops_flags & IBV_QP_EX_WITH_RDMA_READ);
    REQUIRE(direct->comp_mask ==
            (MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS));
    REQUIRE(direct->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
    REQUIRE(direct->send_ops_flags == MLX5DV_QP_EX_WITH_MKEY_CONFIGURE);
    REQUIRE(!on_reactor());
    uint32_t inline_bytes = attr->cap.max_inline_data;
    struct ibv_qp *qp = ibv_create_qp_ex(context, attr);
    if (!qp) return NULL;
    struct ibv_qp_ex *verbs = ibv_qp_to_qp_ex(qp);
    verbs->wr_start = start;
    verbs->wr_complete = finish;
    struct pair *pair = pair_of(verbs);
    pair->inline_bytes = inline_bytes;
    pair->public.wr_mkey_configure = configure;
    pair->public.wr_set_mkey_access_flags = set_access;
    pair->public.wr_set_mkey_layout_interleaved = set_layout;
    pair->public.wr_set_mkey_sig_block = set_signature;
    return qp;
}

struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *verbs) {
    return &pair_of(verbs)->public;
}

struct mlx5dv_mkey *mlx5dv_create_mkey(struct mlx5dv_mkey_init_attr *attr) {
    uint32_t kind = attr->create_flags & ~MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE;
    REQUIRE(kind == MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT && attr->pd && !on_reactor());
    struct key *key = calloc(1, sizeof *key);
    REQUIRE(key);
    key->made = *attr;
    size_t bytes = BLOCKS_MAX * BLOCK;
    key->staging = ibv_reg_mr(attr->pd, malloc(bytes), bytes, IBV_ACCESS_LOCAL_WRITE);
    REQUIRE(key->staging);
    pthread_mutex_lock(&lock);
    int nth = 0;
    while (keys[nth]) REQUIRE(++nth < KEYS_MAX);
    keys[nth] = key;
    pthread_mutex_unlock(&lock);
    key->public.lkey = key->public.rkey = FIRST_KEY + nth;
    return &key->public;
}

int mlx5dv_destroy_mkey(struct mlx5dv_mkey *mkey) {
    struct key *key = (struct key *)mkey;
    pthread_mutex_lock(&lock);
    REQUIRE(keys[mkey->lkey - FIRST_KEY] == key && !on_reactor());
    keys[mkey->lkey - FIRST_KEY] = NULL;
    pthread_mutex_unlock(&lock);
    void *staging = key->staging->addr;
    ibv_dereg_mr(key->staging);
    free(staging);
    free(key);
    return 0;
}

int _mlx5dv_mkey_check(struct mlx5dv_mkey *mkey, struct mlx5dv_mkey_err *fault, size_t bytes) {
    struct key *key = (struct key *)mkey;
    REQUIRE(bytes == sizeof *fault && key->signs && !key->reading);
    key->unchecked = false;
    fault->err_type = MLX5DV_MKEY_NO_ERR;
    return 0;
}
