//! The spans of the pinned region that a ring has registered, which spares a disk request the
//! pinning of its pages.
//!
//! The region keeps its pages for ever, so a registration cannot go stale, and none is replaced.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::{fs, io, ptr};

use io_uring::Submitter;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// Registering makes memory resident, so it is done a span at a time, as requests reach it.
const STRIDE_BYTES: usize = 4 << 20;
/// Each span runs this far into the next, so a transfer of up to this size lies within one.
const OVERLAP_BYTES: usize = 2 << 20;
const SPANS_MAX: u16 = 256;
/// `PROC_USER_INIT_INO`: the inode of the only user namespace whose capabilities lift limits.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// One ring's table of registered buffers.
pub(super) struct RegisteredBuffers {
    /// Whether more spans may be registered. It is decided at the first, and a refusal is final.
    pub(super) may_register: Option<bool>,
    /// The index in the table, by the span's address divided by the stride.
    indexes: BTreeMap<usize, u16>,
}

impl RegisteredBuffers {
    pub(super) fn new(is_allowed: bool) -> Self {
        Self { may_register: (!is_allowed).then_some(false), indexes: BTreeMap::new() }
    }

    /// The registered buffer that holds all of `memory`, if there is or can be one.
    ///
    /// # Safety
    ///
    /// `region` must be the same in every call, and keep its pages for as long as the ring lives.
    pub(super) unsafe fn index_of(
        &mut self,
        ring: &Submitter,
        region: &Range<usize>,
        memory: &[u8],
    ) -> Option<u16> {
        let start = memory.as_ptr().addr();
        let nth = start / STRIDE_BYTES;
        let span = region.start.max(nth * STRIDE_BYTES)
            ..region.end.min((nth + 1) * STRIDE_BYTES + OVERLAP_BYTES);
        if start < span.start || start + memory.len() > span.end {
            return None;
        }
        if let Some(&index) = self.indexes.get(&nth) {
            return Some(index);
        }
        let index = u16::try_from(self.indexes.len()).ok().filter(|&it| it < SPANS_MAX)?;
        if !*self.may_register.get_or_insert_with(may_lock_any_amount) {
            return None;
        }
        // SAFETY: the span lies in the region, for which the caller vouches.
        if let Err(error) = unsafe { register(ring, index, &span) } {
            tracing::info!(%error, "io_uring registers no more buffers for this thread");
            self.may_register = Some(false);
            return None;
        }
        self.indexes.insert(nth, index);
        Some(index)
    }
}

/// # Safety
///
/// `span` must keep its pages for as long as the ring lives.
unsafe fn register(ring: &Submitter, index: u16, span: &Range<usize>) -> io::Result<()> {
    if index == 0 {
        ring.register_buffers_sparse(SPANS_MAX.into())?;
    }
    let iov_base = ptr::with_exposed_provenance_mut(span.start);
    let vector = libc::iovec { iov_base, iov_len: span.len() };
    // SAFETY: the caller vouches for the span, and the kernel touches only what requests name.
    unsafe { ring.register_buffers_update(index.into(), &[vector], None) }
}

/// Registered buffers count against the user's locked memory, as rings do. Under a limit, they
/// could therefore keep another process from starting.
fn may_lock_any_amount() -> bool {
    let is_exempt = || {
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK))
            && fs::metadata("/proc/self/ns/user").is_ok_and(|it| it.ino() == INITIAL_USER_NAMESPACE)
    };
    getrlimit(Resource::Memlock).current.is_none() || is_exempt()
}
