//! As much of `infiniband/verbs.h` as Cairn uses.

use std::ffi::{c_char, c_int, c_void};

use super::abi::{constants, functions, structures};

pub type Opaque = *mut c_void;
type Call<A, R = c_int> = Option<unsafe extern "C" fn(A) -> R>;
type Post<W> = Option<unsafe extern "C" fn(*mut Qp, *mut W, *mut *mut W) -> c_int>;

functions!(Verbs {
    ibv_get_device_list: fn(*mut c_int) -> *mut Opaque;
    ibv_free_device_list: fn(*mut Opaque);
    ibv_get_device_name: fn(Opaque) -> *const c_char;
    ibv_open_device: fn(Opaque) -> *mut Context;
    ibv_close_device: fn(*mut Context) -> c_int;
    ibv_query_device: fn(*mut Context, *mut DeviceAttr) -> c_int;
    ibv_query_port: fn(*mut Context, u8, *mut PortAttr) -> c_int;
    _ibv_query_gid_table: fn(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
    ibv_alloc_pd: fn(*mut Context) -> Opaque;
    ibv_dealloc_pd: fn(Opaque) -> c_int;
    ibv_reg_mr_iova2: fn(Opaque, Opaque, usize, u64, u32) -> *mut Mr;
    ibv_dereg_mr: fn(*mut Mr) -> c_int;
    ibv_create_comp_channel: fn(*mut Context) -> *mut CompChannel;
    ibv_destroy_comp_channel: fn(*mut CompChannel) -> c_int;
    ibv_create_cq: fn(*mut Context, c_int, Opaque, *mut CompChannel, c_int) -> Opaque;
    ibv_destroy_cq: fn(Opaque) -> c_int;
    ibv_get_cq_event: fn(*mut CompChannel, *mut Opaque, *mut Opaque) -> c_int;
    ibv_ack_cq_events: fn(Opaque, u32);
    ibv_create_qp: fn(Opaque, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp: fn(*mut Qp, *mut QpAttr, u32) -> c_int;
    ibv_destroy_qp: fn(*mut Qp) -> c_int;
    ibv_qp_to_qp_ex: fn(*mut Qp) -> *mut QpEx;
    ibv_wc_status_str: fn(u32) -> *const c_char;
});

constants! {
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_MTU_256: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_MW_BIND: u32 = 1 << 4;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    IBV_MW_TYPE_2: u32 = 2;
    IBV_QPT_RC: u32 = 2;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;
    IBV_QP_STATE: u32 = 1;
    IBV_QP_ACCESS_FLAGS: u32 = 1 << 3;
    IBV_QP_PKEY_INDEX: u32 = 1 << 4;
    IBV_QP_PORT: u32 = 1 << 5;
    IBV_QP_AV: u32 = 1 << 7;
    IBV_QP_PATH_MTU: u32 = 1 << 8;
    IBV_QP_TIMEOUT: u32 = 1 << 9;
    IBV_QP_RETRY_CNT: u32 = 1 << 10;
    IBV_QP_RNR_RETRY: u32 = 1 << 11;
    IBV_QP_RQ_PSN: u32 = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: u32 = 1 << 15;
    IBV_QP_SQ_PSN: u32 = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    IBV_QP_DEST_QPN: u32 = 1 << 20;
    IBV_QP_INIT_ATTR_PD: u32 = 1;
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
    IBV_QP_EX_WITH_SEND: u64 = 1 << 2;
    IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << 4;
    IBV_QP_EX_WITH_LOCAL_INV: u64 = 1 << 7;
    IBV_QP_EX_WITH_BIND_MW: u64 = 1 << 8;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_WR_LOCAL_INV: u32 = 7;
    IBV_WR_BIND_MW: u32 = 8;
    IBV_SEND_SIGNALED: u32 = 1 << 1;
    IBV_SEND_INLINE: u32 = 1 << 3;
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_WR_FLUSH_ERR: u32 = 5;
    IBV_WC_REM_ACCESS_ERR: u32 = 10;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
}

structures! {
    /// The data path's verbs are inline functions in C, which call through this table.
    Context == "ibv_context" {
        skipped_0: [usize; 8],
        alloc_mw as "ops.alloc_mw": Option<unsafe extern "C" fn(Opaque, u32) -> *mut Mw>,
        skipped_1: usize,
        dealloc_mw as "ops.dealloc_mw": Call<*mut Mw>,
        skipped_2: usize,
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(Opaque, c_int) -> c_int>,
        skipped_3: [usize; 12],
        post_send as "ops.post_send": Post<SendWr>,
        post_recv as "ops.post_recv": Post<RecvWr>,
        skipped_4: [usize; 5],
        skipped_5: [c_int; 2],
        num_comp_vectors: c_int,
        skipped_6: [usize; size_of::<libc::pthread_mutex_t>() / size_of::<usize>()],
        abi_compat: Opaque,
    }
    TdInitAttr == "ibv_td_init_attr" {
        comp_mask: u32,
    }
    ParentDomainInitAttr == "ibv_parent_domain_init_attr" {
        pd: Opaque,
        td: Opaque,
        comp_mask: u32,
        skipped: [usize; 3],
    }
    DeviceAttr == "ibv_device_attr" {
        fw_ver: [u8; 64],
        skipped_0: [u64; 4],
        skipped_1: [u32; 6],
        max_sge: u32,
        max_sge_rd: u32,
        skipped_2: [u32; 4],
        max_qp_rd_atom: u32,
        skipped_3: [u32; 2],
        max_qp_init_rd_atom: u32,
        skipped_4: [u32; 18],
    }
    PortAttr == "ibv_port_attr" {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        skipped: [u32; 10],
    }
    GidEntry == "ibv_gid_entry" {
        gid: [u8; 16],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    Mr <= "ibv_mr" {
        skipped: [usize; 4],
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    Mw <= "ibv_mw" {
        skipped: [usize; 2],
        rkey: u32,
    }
    CompChannel <= "ibv_comp_channel" {
        context: Opaque,
        fd: c_int,
    }
    Wc == "ibv_wc" {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        skipped: [u32; 6],
    }
    Qp <= "ibv_qp" {
        skipped: [usize; 6],
        handle: u32,
        qp_num: u32,
    }
    QpEx <= "ibv_qp_ex" {
        skipped_0: [u8; size_of::<libc::pthread_mutex_t>() + size_of::<libc::pthread_cond_t>()],
        skipped_1: [u64; 10],
        wr_id: u64,
        wr_flags: u32,
        skipped_2: [usize; 17],
        wr_start: Call<*mut QpEx, ()>,
        wr_complete: Call<*mut QpEx>,
    }
    /// It begins as `ibv_qp_init_attr` does, and C passes it as one.
    QpInitAttr == "ibv_qp_init_attr_ex" {
        qp_context: Opaque,
        send_cq: Opaque,
        recv_cq: Opaque,
        srq: Opaque,
        max_send_wr as "cap.max_send_wr": u32,
        max_recv_wr as "cap.max_recv_wr": u32,
        max_send_sge as "cap.max_send_sge": u32,
        max_recv_sge as "cap.max_recv_sge": u32,
        max_inline_data as "cap.max_inline_data": u32,
        qp_type: u32,
        sq_sig_all: u32,
        comp_mask: u32,
        pd: Opaque,
        skipped: [u64; 7],
        send_ops_flags: u64,
    }
    QpAttr == "ibv_qp_attr" {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        skipped_0: [u32; 2],
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        skipped_1: [u32; 5],
        dgid as "ah_attr.grh.dgid": [u8; 16],
        flow_label as "ah_attr.grh.flow_label": u32,
        sgid_index as "ah_attr.grh.sgid_index": u8,
        hop_limit as "ah_attr.grh.hop_limit": u8,
        traffic_class as "ah_attr.grh.traffic_class": u8,
        skipped_2: [u8; 3],
        sl as "ah_attr.sl": u8,
        skipped_3: [u8; 2],
        is_global as "ah_attr.is_global": u8,
        ah_port_num as "ah_attr.port_num": u8,
        skipped_4: [u64; 4],
        skipped_5: [u8; 6],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        rate_limit: u32,
    }
    Sge == "ibv_sge" {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    SendWr == "ibv_send_wr" {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *mut Sge,
        num_sge: u32,
        opcode: u32,
        send_flags: u32,
        invalidate_rkey: u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        skipped: [u64; 3],
        mw as "bind_mw.mw": *mut Mw,
        bind_rkey as "bind_mw.rkey": u32,
        bind_mr as "bind_mw.bind_info.mr": *mut Mr,
        bind_addr as "bind_mw.bind_info.addr": u64,
        bind_length as "bind_mw.bind_info.length": u64,
        bind_access as "bind_mw.bind_info.mw_access_flags": u32,
    }
    RecvWr == "ibv_recv_wr" {
        wr_id: u64,
        next: *mut RecvWr,
        sg_list: *mut Sge,
        num_sge: u32,
    }
}

/// The part of `verbs_context` that ends where its `ibv_context` begins. Newer releases add verbs
/// at the structure's start.
#[repr(C)]
pub struct ExtendedVerbs {
    pub alloc_parent_domain:
        Option<unsafe extern "C" fn(*mut Context, *mut ParentDomainInitAttr) -> Opaque>,
    pub dealloc_td: Call<Opaque>,
    pub alloc_td: Option<unsafe extern "C" fn(*mut Context, *mut TdInitAttr) -> Opaque>,
    skipped: [usize; 22],
    sz: usize,
}

/// Assertions for the C compiler, of how far each field of [`ExtendedVerbs`] is from its end.
#[cfg(test)]
pub fn extended_claims() -> Vec<String> {
    macro_rules! claims {
        ($($field:ident),*) => {
            vec![$(format!(
                "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {}) == {}",
                stringify!($field),
                size_of::<ExtendedVerbs>() - std::mem::offset_of!(ExtendedVerbs, $field)
            )),*]
        };
    }
    claims!(alloc_parent_domain, dealloc_td, alloc_td, sz)
}
