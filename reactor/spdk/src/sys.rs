//! The part of SPDK's C interface that is used. `abi.c` checks it against the installed headers.
//! Each type mirrors the C struct of the like name; fields such as `_a` stand for unused members.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

pub enum Ctrlr {}
pub enum Ns {}
pub enum Qpair {}
pub enum PciDevice {}

/// The data of an Identify command, laid out as the NVMe specification says.
pub type IdentifyData = [u8; 4096];

pub const LOG_DISABLED: c_int = -1;
pub const LOG_WARN: c_int = 1;
pub const NS_DEALLOCATE_SUPPORTED: u32 = 1;
pub const NS_FLUSH_SUPPORTED: u32 = 2;
pub const FORCE_UNIT_ACCESS: u32 = 1 << 30;
pub const DSM_DEALLOCATE: u32 = 4;
pub const CSI_NVM: u32 = 0;

#[repr(C)]
pub struct EnvOpts {
    pub name: *const c_char,
    pub core_mask: *const c_char,
    pub lcore_map: *const c_char,
    _a: [u8; 17],
    pub hugepage_single_segments: bool,
    _b: [u8; 54],
    pub env_context: *const c_char,
    _c: [u8; 8],
    pub opts_size: usize,
    _d: [u8; 8],
}

#[repr(C, align(8))]
pub struct TransportId(pub [u8; 1024]);

#[repr(C, align(8))]
pub struct CtrlrOpts {
    _a: [u8; 16],
    pub keep_alive_timeout_ms: u32,
    _b: [u8; 562],
    pub disable_error_logging: bool,
    _c: [u8; 273],
}

#[repr(C, align(8))]
pub struct QpairOpts {
    _a: [u8; 12],
    pub delay_cmd_submit: bool,
    _b: [u8; 67],
}

#[repr(C)]
pub struct Completion {
    _a: [u8; 14],
    pub status: u16,
}

#[repr(C)]
pub struct DsmRange {
    pub attributes: u32,
    pub length: u32,
    pub starting_lba: u64,
}

const _: () = {
    assert!(size_of::<EnvOpts>() == 128 && offset_of!(EnvOpts, hugepage_single_segments) == 41);
    assert!(offset_of!(EnvOpts, env_context) == 96 && offset_of!(EnvOpts, opts_size) == 112);
    assert!(size_of::<CtrlrOpts>() == 856 && offset_of!(CtrlrOpts, disable_error_logging) == 582);
    assert!(size_of::<QpairOpts>() == 80 && size_of::<Completion>() == 16);
};

pub type Callback = unsafe extern "C" fn(*mut c_void, *const Completion);

unsafe extern "C" {
    pub fn rte_eal_get_runtime_dir() -> *const c_char;

    pub safe fn spdk_log_set_level(level: c_int);
    pub safe fn spdk_log_set_print_level(level: c_int);
    pub fn spdk_env_opts_init(opts: *mut EnvOpts);
    pub fn spdk_env_init(opts: *const EnvOpts) -> c_int;
    pub fn spdk_dma_zmalloc(size: usize, align: usize, unused: *mut u64) -> *mut c_void;

    pub fn spdk_pci_device_is_removed(device: *mut PciDevice) -> bool;
    pub fn spdk_pci_device_cfg_read16(device: *mut PciDevice, value: *mut u16, at: u32) -> c_int;
    pub fn spdk_pci_device_cfg_write16(device: *mut PciDevice, value: u16, at: u32) -> c_int;

    pub fn spdk_nvme_transport_id_parse(id: *mut TransportId, text: *const c_char) -> c_int;
    pub fn spdk_nvme_ctrlr_get_default_ctrlr_opts(opts: *mut CtrlrOpts, size: usize);
    pub fn spdk_nvme_connect(
        id: *const TransportId,
        opts: *const CtrlrOpts,
        size: usize,
    ) -> *mut Ctrlr;
    pub fn spdk_nvme_detach(ctrlr: *mut Ctrlr) -> c_int;
    pub fn spdk_nvme_ctrlr_fail(ctrlr: *mut Ctrlr);
    pub fn spdk_nvme_ctrlr_get_pci_device(ctrlr: *mut Ctrlr) -> *mut PciDevice;
    pub fn spdk_nvme_ctrlr_get_regs_csts(ctrlr: *mut Ctrlr) -> u32;
    pub fn spdk_nvme_ctrlr_get_data(ctrlr: *mut Ctrlr) -> *const IdentifyData;
    pub fn spdk_nvme_ctrlr_get_first_active_ns(ctrlr: *mut Ctrlr) -> u32;
    pub fn spdk_nvme_ctrlr_get_next_active_ns(ctrlr: *mut Ctrlr, previous: u32) -> u32;
    pub fn spdk_nvme_ctrlr_get_ns(ctrlr: *mut Ctrlr, id: u32) -> *mut Ns;

    pub fn spdk_nvme_ctrlr_get_default_io_qpair_opts(
        ctrlr: *mut Ctrlr,
        opts: *mut QpairOpts,
        size: usize,
    );
    pub fn spdk_nvme_ctrlr_alloc_io_qpair(
        ctrlr: *mut Ctrlr,
        opts: *const QpairOpts,
        size: usize,
    ) -> *mut Qpair;
    pub fn spdk_nvme_ctrlr_free_io_qpair(qpair: *mut Qpair) -> c_int;
    pub fn spdk_nvme_qpair_process_completions(qpair: *mut Qpair, most: u32) -> i32;

    pub fn spdk_nvme_ns_get_data(ns: *mut Ns) -> *const IdentifyData;
    pub fn spdk_nvme_ns_get_csi(ns: *const Ns) -> u32;
    pub fn spdk_nvme_ns_get_flags(ns: *mut Ns) -> u32;
    pub fn spdk_nvme_ns_get_sector_size(ns: *mut Ns) -> u32;
    pub fn spdk_nvme_ns_get_num_sectors(ns: *mut Ns) -> u64;
    pub fn spdk_nvme_ns_get_md_size(ns: *mut Ns) -> u32;
    pub fn spdk_nvme_ns_get_max_io_xfer_size(ns: *mut Ns) -> u32;
    pub fn spdk_nvme_ns_get_optimal_io_boundary(ns: *mut Ns) -> u32;

    pub fn spdk_nvme_ns_cmd_read(
        ns: *mut Ns,
        qpair: *mut Qpair,
        payload: *mut c_void,
        lba: u64,
        count: u32,
        callback: Callback,
        context: *mut c_void,
        flags: u32,
    ) -> c_int;
    pub fn spdk_nvme_ns_cmd_write(
        ns: *mut Ns,
        qpair: *mut Qpair,
        payload: *mut c_void,
        lba: u64,
        count: u32,
        callback: Callback,
        context: *mut c_void,
        flags: u32,
    ) -> c_int;
    pub fn spdk_nvme_ns_cmd_flush(
        ns: *mut Ns,
        qpair: *mut Qpair,
        callback: Callback,
        context: *mut c_void,
    ) -> c_int;
    pub fn spdk_nvme_ns_cmd_dataset_management(
        ns: *mut Ns,
        qpair: *mut Qpair,
        kind: u32,
        ranges: *const DsmRange,
        count: u16,
        callback: Callback,
        context: *mut c_void,
    ) -> c_int;
}
