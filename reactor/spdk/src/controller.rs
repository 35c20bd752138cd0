//! An attached controller and its queue pairs: every call of SPDK's NVMe driver.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_void};
use std::sync::{Arc, OnceLock};
use std::{io, iter, mem, ptr};

use cairn_reactor::Buf;
use cairn_reactor::disk::Geometry;
use parking_lot::Mutex;

use crate::caps::{self, NamespaceCaps};
use crate::metrics::METRICS;
use crate::sys;

/// In a device's PCI configuration space: the command register, and its bit that allows DMA.
const PCI_COMMAND: u32 = 4;
const BUS_MASTER: u16 = 4;
const BLOCK_BYTES_MAX: u32 = 64 << 10;

/// Proof of the exclusive right to call SPDK other than on a queue pair. Such calls may block for
/// seconds, so a reactor takes the token only to open or close a disk.
pub(crate) struct AdminToken(());

impl AdminToken {
    /// # Safety
    ///
    /// The process must have no other token.
    pub const unsafe fn new() -> Self {
        Self(())
    }
}

/// An NVMe controller, which stays attached until [`Self::detach`].
pub(crate) struct Controller {
    raw: *mut sys::Ctrlr,
    pci: *mut sys::PciDevice,
    pub address: String,
    failure: OnceLock<String>,
    /// The buffers of commands that the controller never completed.
    abandoned_buffers: Mutex<Vec<Buf>>,
}

// SAFETY: any thread may call SPDK for a controller, one at a time, which `AdminToken` proves.
unsafe impl Send for Controller {}
// SAFETY: as above.
unsafe impl Sync for Controller {}

impl Controller {
    /// Resets the controller and brings it up.
    pub fn attach(_: &AdminToken, address: &str) -> Option<Self> {
        let text = CString::new(format!("trtype:PCIe traddr:{address}")).ok()?;
        let (mut id, size) = (sys::TransportId([0; 1024]), size_of::<sys::CtrlrOpts>());
        // SAFETY: the structures are as large as C's, and zeros are valid in them.
        let raw = unsafe {
            if sys::spdk_nvme_transport_id_parse(&raw mut id, text.as_ptr()) != 0 {
                return None;
            }
            let mut options: sys::CtrlrOpts = mem::zeroed();
            sys::spdk_nvme_ctrlr_get_default_ctrlr_opts(&raw mut options, size);
            // The admin queue is not polled, since its events would have SPDK rewrite namespaces
            // under the threads that use them. So nothing would send a keep-alive.
            options.keep_alive_timeout_ms = 0;
            options.disable_error_logging = true;
            sys::spdk_nvme_connect(&raw const id, &raw const options, size)
        };
        (!raw.is_null()).then(|| Self {
            raw,
            // SAFETY: the controller has just been attached, over PCI.
            pci: unsafe { sys::spdk_nvme_ctrlr_get_pci_device(raw) },
            address: address.into(),
            failure: OnceLock::new(),
            abandoned_buffers: Mutex::default(),
        })
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Marks the controller and all its namespaces as failed. Only the first cause is kept.
    pub fn fail(&self, what: &str) -> &str {
        self.failure.get_or_init(|| {
            METRICS.controllers_lost.inc();
            format!("the controller {} {what}", self.address)
        })
    }

    /// Marks the controller as failed if it reports a fatal error, or was reset or removed.
    pub fn check_health(&self, _: &AdminToken) {
        // SAFETY: the controller is attached. SPDK turns a fault on its registers into all ones.
        let fault = unsafe {
            match sys::spdk_pci_device_is_removed(self.pci) {
                true => Some("is being removed"),
                false => caps::controller_fault(sys::spdk_nvme_ctrlr_get_regs_csts(self.raw)),
            }
        };
        if let Some(fault) = fault {
            self.fail(fault);
        }
    }

    /// Shuts the controller down and hands it back to VFIO. No [`QueuePair`] is left by then, since
    /// each holds a reference.
    pub fn detach(self, _: &AdminToken) {
        let is_dma_off = self.failure().is_none() || self.disable_dma();
        // SAFETY: the controller is attached, and nothing can use it afterwards.
        unsafe { sys::spdk_nvme_detach(self.raw) };
        if !is_dma_off {
            tracing::warn!(self.address, "a controller may still do DMA, and keeps its buffers");
            mem::forget(self.abandoned_buffers);
        } else if self.failure().is_some() {
            // This thread's pool would keep the buffers for good. A thread that exits frees its
            // pool.
            let buffers = self.abandoned_buffers;
            std::thread::Builder::new().spawn(move || drop(buffers)).ok();
        }
    }

    /// Disables DMA on a failed controller, since SPDK frees the queues before it stops the device.
    /// Returns whether DMA is known to be off.
    fn disable_dma(&self) -> bool {
        let command = || {
            let mut value = 0;
            // SAFETY: the device is attached, and the pointer is to a live integer.
            let status =
                unsafe { sys::spdk_pci_device_cfg_read16(self.pci, &raw mut value, PCI_COMMAND) };
            (status == 0).then_some(value)
        };
        // SAFETY: the controller is attached, and no queue pair is in use. Once it is marked as
        // failed, SPDK does not wait for its answers.
        unsafe {
            sys::spdk_nvme_ctrlr_fail(self.raw);
            if let Some(value) = command().filter(|&value| value != u16::MAX) {
                sys::spdk_pci_device_cfg_write16(self.pci, value & !BUS_MASTER, PCI_COMMAND);
            }
        }
        // This read cannot overtake the device's earlier writes. A removed device reads as ones.
        command().is_some_and(|value| value == u16::MAX || value & BUS_MASTER == 0)
    }

    fn namespace(&self, _: &AdminToken, id: u32) -> Result<(*mut sys::Ns, NamespaceCaps), String> {
        // SAFETY: the controller is attached. An active namespace and its data live as long as it.
        unsafe {
            let first = Some(sys::spdk_nvme_ctrlr_get_first_active_ns(self.raw));
            let next = |&id: &u32| Some(sys::spdk_nvme_ctrlr_get_next_active_ns(self.raw, id));
            let active: Vec<_> = iter::successors(first, next).take_while(|&id| id != 0).collect();
            let raw = active.contains(&id).then(|| sys::spdk_nvme_ctrlr_get_ns(self.raw, id));
            let raw = raw.filter(|raw| !raw.is_null()).ok_or_else(|| {
                format!("the controller has no namespace {id}; those that it has are {active:?}")
            })?;
            if sys::spdk_nvme_ns_get_csi(raw) != sys::CSI_NVM {
                return Err("the namespace is zoned, or holds no blocks; use a plain one".into());
            }
            let logical = sys::spdk_nvme_ns_get_sector_size(raw);
            let transfer_bytes_max = sys::spdk_nvme_ns_get_max_io_xfer_size(raw);
            let metadata = sys::spdk_nvme_ns_get_md_size(raw);
            if metadata > 0 || !(512..=BLOCK_BYTES_MAX.min(transfer_bytes_max)).contains(&logical) {
                return Err(format!(
                    "its blocks have {logical} bytes and {metadata} of metadata; with `nvme \
                     format`, which erases it, choose 512 or 4096 and none"
                ));
            }
            let flags = sys::spdk_nvme_ns_get_flags(raw);
            let controller = &*sys::spdk_nvme_ctrlr_get_data(self.raw);
            let ns_data = &*sys::spdk_nvme_ns_get_data(raw);
            let geometry = Geometry {
                size_bytes: sys::spdk_nvme_ns_get_num_sectors(raw).saturating_mul(logical.into()),
                logical_block_bytes: logical,
                physical_block_bytes: caps::physical_block_bytes(logical, controller, ns_data),
                has_write_cache: flags & sys::NS_FLUSH_SUPPORTED != 0,
            };
            let caps = NamespaceCaps {
                geometry,
                transfer_bytes_max,
                boundary_blocks: sys::spdk_nvme_ns_get_optimal_io_boundary(raw),
                can_deallocate: flags & sys::NS_DEALLOCATE_SUPPORTED != 0,
            };
            Ok((raw, caps))
        }
    }
}

/// One command, and where in the pool its data is.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Read(*mut u8),
    Write { from: *const u8, durable: bool },
    Flush,
    Deallocate,
}

thread_local! {
    /// The tags and statuses of completed commands. A callback gets a tag and not a pointer, since
    /// detaching a controller calls back for abandoned commands long after their queue has gone.
    static COMPLETED: RefCell<Vec<(usize, u16)>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn completed(tag: *mut c_void, completion: *const sys::Completion) {
    // SAFETY: SPDK passes a completion that lives for the call.
    let status = unsafe { (*completion).status };
    COMPLETED.with_borrow_mut(|completed| completed.push((tag.addr(), status)));
}

/// One thread's queue pair, for one namespace.
pub(crate) struct QueuePair {
    raw: *mut sys::Qpair,
    namespace: *mut sys::Ns,
    pub caps: NamespaceCaps,
    pub controller: Arc<Controller>,
}

impl QueuePair {
    /// `None` if the namespace is usable but the controller cannot create a queue pair.
    pub fn new(
        admin: &AdminToken,
        controller: Arc<Controller>,
        id: u32,
    ) -> Result<Option<Self>, String> {
        let (namespace, caps) = controller.namespace(admin, id)?;
        let size = size_of::<sys::QpairOpts>();
        // SAFETY: the controller is attached, and the options are as large as C's.
        let raw = unsafe {
            let mut options: sys::QpairOpts = mem::zeroed();
            sys::spdk_nvme_ctrlr_get_default_io_qpair_opts(controller.raw, &raw mut options, size);
            // One doorbell, at the next poll, for all that a turn of the loop submits.
            options.delay_cmd_submit = true;
            sys::spdk_nvme_ctrlr_alloc_io_qpair(controller.raw, &raw const options, size)
        };
        Ok((!raw.is_null()).then(|| Self { raw, namespace, caps, controller }))
    }

    /// Queues a command for `len` bytes at `offset`.
    ///
    /// # Safety
    ///
    /// The `len` bytes of a read or a write must be in the pinned region. They must be left alone
    /// until [`Self::poll`] has reported `tag`, or be given to [`Self::abandon`].
    pub unsafe fn submit(
        &mut self,
        tag: usize,
        operation: Operation,
        offset: u64,
        len: usize,
    ) -> io::Result<()> {
        let (ns, pair, tag) = (self.namespace, self.raw, ptr::without_provenance_mut(tag));
        let (first, count) = self.caps.blocks(offset, len);
        // SAFETY: the pair is this thread's, the caller guarantees the data, and SPDK copies the
        // range of a deallocation.
        let status = unsafe {
            match operation {
                Operation::Read(into) => {
                    let into = into.cast();
                    sys::spdk_nvme_ns_cmd_read(ns, pair, into, first, count, completed, tag, 0)
                }
                Operation::Write { from, durable } => {
                    let forced = durable && self.caps.geometry.has_write_cache;
                    let flags = if forced { sys::FORCE_UNIT_ACCESS } else { 0 };
                    let from = from.cast_mut().cast();
                    sys::spdk_nvme_ns_cmd_write(ns, pair, from, first, count, completed, tag, flags)
                }
                Operation::Flush => sys::spdk_nvme_ns_cmd_flush(ns, pair, completed, tag),
                Operation::Deallocate => {
                    let range = sys::DsmRange { attributes: 0, length: count, starting_lba: first };
                    let (kind, range) = (sys::DSM_DEALLOCATE, &raw const range);
                    sys::spdk_nvme_ns_cmd_dataset_management(
                        ns, pair, kind, range, 1, completed, tag,
                    )
                }
            }
        };
        if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-status)) }
    }

    /// Rings the doorbell, and adds the tags and statuses of the commands that have completed.
    pub fn poll(&mut self, completions: &mut Vec<(usize, u16)>) {
        COMPLETED.with_borrow_mut(Vec::clear);
        // SAFETY: the pair is this thread's.
        if unsafe { sys::spdk_nvme_qpair_process_completions(self.raw, 0) } < 0 {
            self.controller.fail("has lost a queue pair");
        }
        COMPLETED.with_borrow_mut(|completed| completions.append(completed));
    }

    /// Deletes a pair that has no command in flight.
    pub fn close(self, _: &AdminToken) {
        // A failed controller would not answer. Detaching it frees its pairs.
        if self.controller.failure().is_none() {
            // SAFETY: the pair is this thread's, and is not used again.
            unsafe { sys::spdk_nvme_ctrlr_free_io_qpair(self.raw) };
        }
    }

    /// Gives up a failed controller's pair without blocking. The pair, and the buffers that the
    /// controller may still access, are freed when the controller is detached.
    pub fn abandon(self, buffers: Vec<Buf>) {
        assert!(self.controller.failure().is_some(), "only a failed controller is abandoned");
        self.controller.abandoned_buffers.lock().extend(buffers);
    }
}
