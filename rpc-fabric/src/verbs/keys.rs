//! mlx5's indirect memory keys: interleaved layouts (UMR), and signatures that compute CRC32C.

use std::ptr;
use std::sync::Arc;

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::TRAILER_BYTES;

use super::mlx5::Mlx5;
use super::mlx5_sys::{self as dv, Direct};
use super::{Device, VerbsError, check_ptr, check_status, sys, to_u32};

/// The places in the send queue that configuring a key may take: its own request, and one for
/// each of a signature's two domains.
pub(super) const CONFIGURE_REQUESTS: u64 = 3;
/// A layout's header, its data and its checksums, rounded up as the NIC does.
const KEY_ENTRIES: u16 = 4;

/// How the NIC spreads a peer's contiguous blocks out into units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scatter {
    /// By an entry for each block in a READ's scatter list.
    List,
    /// By an interleaved key.
    Interleaved,
    /// By an interleaved key that also stores each block's CRC32C.
    Signed,
}

impl Device {
    /// Whether the NIC claims to have `scatter`, or else why not. Test its memory windows first.
    pub(crate) fn offers(&self, scatter: Scatter) -> Result<(), String> {
        match (scatter, &self.mlx5) {
            _ if !self.has_windows() => Err("it needs memory windows".into()),
            (Scatter::List, _) => Ok(()),
            (_, Err(why)) => Err(why.clone()),
            (Scatter::Signed, Ok(Mlx5 { signs: false, .. })) => {
                Err("the NIC has no CRC32C signatures for 4 KiB blocks".into())
            }
            _ => Ok(()),
        }
    }

    fn direct(&self) -> &Direct {
        &self.mlx5.as_ref().expect("keys are used only where they are offered").direct
    }

    /// Makes a queue pair that can configure keys. It is null on failure.
    ///
    /// # Safety
    ///
    /// `attr` must name live completion queues and a protection domain of this device.
    pub(super) unsafe fn create_keyed_pair(&self, attr: &mut sys::QpInitAttr) -> *mut sys::Qp {
        attr.comp_mask = sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = sys::IBV_QP_EX_WITH_SEND
            | sys::IBV_QP_EX_WITH_RDMA_READ
            | sys::IBV_QP_EX_WITH_LOCAL_INV
            | sys::IBV_QP_EX_WITH_BIND_MW;
        let mut direct_attr = dv::QpInitAttr {
            comp_mask: dv::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS
                | dv::MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
            // Otherwise the library would copy short data to a key's offset as if to an address.
            create_flags: dv::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            send_ops_flags: dv::MLX5DV_QP_EX_WITH_MKEY_CONFIGURE,
            ..Default::default()
        };
        // SAFETY: the context is open, and the caller vouches for the rest.
        unsafe { (self.direct().mlx5dv_create_qp)(self.context, attr, &raw mut direct_attr) }
    }
}

/// Where an interleaved key puts the bytes that are read through it.
pub(super) struct KeyLayout {
    pub(super) first_block: u64,
    pub(super) blocks: usize,
    pub(super) extras: KeyExtras,
}

/// What a key's layout has besides the blocks.
#[derive(Clone, Copy)]
pub(super) enum KeyExtras {
    /// A gap after each block, for its trailer.
    Gaps,
    /// The gaps, and at this address an array of the blocks' checksums. It needs a signed key.
    Checksums(u64),
    /// No gaps. The source is units, whose trailers go to an array at this address.
    Trailers(u64),
}

/// An indirect key. It has local access only.
pub(super) struct Key {
    device: Arc<Device>,
    raw: *mut dv::Mkey,
    signed: bool,
}

// SAFETY: any thread may configure, check or destroy a key.
unsafe impl Send for Key {}

impl Key {
    pub(super) fn new(device: &Arc<Device>, signed: bool) -> Result<Self, VerbsError> {
        let signature = if signed { dv::MLX5DV_MKEY_INIT_ATTR_FLAGS_BLOCK_SIGNATURE } else { 0 };
        let mut attr = dv::MkeyInitAttr {
            pd: device.domain,
            create_flags: dv::MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | signature,
            max_entries: KEY_ENTRIES,
        };
        // SAFETY: the protection domain exists.
        let raw = unsafe { (device.direct().mlx5dv_create_mkey)(&raw mut attr) };
        Ok(Self { device: device.clone(), raw: check_ptr("make a memory key", raw)?, signed })
    }

    /// Posts the key's new layout, and returns the key to name in the READ that follows.
    ///
    /// # Safety
    ///
    /// `pair` must be from [`Device::create_keyed_pair`], no request may still use the key, and the
    /// layout's memory must be the NIC's for as long as any will.
    pub(super) unsafe fn configure(
        &self,
        pair: *mut sys::Qp,
        id: u64,
        layout: &KeyLayout,
    ) -> Result<u32, VerbsError> {
        assert_eq!(self.signed, matches!(layout.extras, KeyExtras::Checksums(_)));
        let entry = |addr, bytes, skipped| dv::Interleaved {
            addr,
            bytes_count: to_u32(bytes),
            bytes_skip: to_u32(skipped),
            lkey: self.device.local_key,
        };
        // In memory the NIC follows each block with its signature, which the second entry diverts.
        let (gap_bytes, second, used) = match layout.extras {
            KeyExtras::Gaps => (TRAILER_BYTES, entry(0, 0, 0), 1),
            KeyExtras::Checksums(array) => (TRAILER_BYTES, entry(array, size_of::<u32>(), 0), 2),
            KeyExtras::Trailers(array) => (0, entry(array, TRAILER_BYTES, 0), 2),
        };
        let entries = [entry(layout.first_block, BLOCK_BYTES, gap_bytes), second];
        let crc = dv::SigCrc { kind: dv::MLX5DV_SIG_CRC_TYPE_CRC32C, seed: u32::MAX.into() };
        let in_memory = dv::SigDomain {
            sig_type: dv::MLX5DV_SIG_TYPE_CRC,
            crc: &raw const crc,
            block_size: dv::MLX5DV_BLOCK_SIZE_4096,
            comp_mask: 0,
        };
        let signature =
            dv::SigBlock { mem: &raw const in_memory, wire: ptr::null(), ..Default::default() };
        let setters = if self.signed { 3 } else { 2 };
        const SET: &str = "a queue pair that configures keys has this verb";
        // SAFETY: the caller vouches for the queue pair and the memory. The setters copy what their
        // arguments point to.
        unsafe {
            let extended = (self.device.verbs.ibv_qp_to_qp_ex)(pair);
            let direct = (self.device.direct().mlx5dv_qp_ex_from_ibv_qp_ex)(extended);
            (*extended).wr_start.expect(SET)(extended);
            (*extended).wr_id = id;
            (*extended).wr_flags = sys::IBV_SEND_INLINE;
            let mut plain = dv::MkeyConf::default();
            (*direct).wr_mkey_configure.expect(SET)(direct, self.raw, setters, &raw mut plain);
            (*direct).wr_set_mkey_access_flags.expect(SET)(direct, sys::IBV_ACCESS_LOCAL_WRITE);
            let interleave = (*direct).wr_set_mkey_layout_interleaved.expect(SET);
            interleave(direct, to_u32(layout.blocks), used, entries.as_ptr());
            if self.signed {
                (*direct).wr_set_mkey_sig_block.expect(SET)(direct, &raw const signature);
            }
            check_status("configure a memory key", (*extended).wr_complete.expect(SET)(extended))?;
            Ok((*self.raw).lkey)
        }
    }

    /// Fails if the key's signature reports an error for the transfer that has just ended.
    pub(super) fn check(&self) -> Result<(), VerbsError> {
        if !self.signed {
            return Ok(());
        }
        let (check, mut fault) = (self.device.direct()._mlx5dv_mkey_check, dv::MkeyErr::default());
        // SAFETY: the key exists, and the structure is of the size given.
        check_status("check a memory key", unsafe {
            check(self.raw, &raw mut fault, size_of_val(&fault))
        })?;
        match fault.err_type {
            dv::MLX5DV_MKEY_NO_ERR => Ok(()),
            kind => Err(VerbsError(format!("a signature key reports a fault of kind {kind}"))),
        }
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: its queue pair holds it while a request uses it.
        unsafe { (self.device.direct().mlx5dv_destroy_mkey)(self.raw) };
    }
}
