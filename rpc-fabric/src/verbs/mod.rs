//! RDMA verbs behind safe types. libibverbs and libmlx5 are loaded at run time.
//!
//! A queue pair owns every buffer that the NIC may touch until the NIC is done with it, and all of
//! those buffers lie in the reactor's pinned region. Nothing here knows frames or links.
//!
//! Making and dropping any of these types blocks, so a reactor leaves both to its
//! [`ControlThread`].
//!
//! Cairn uses neither the `ibverbs` crate nor `sideway`; `sys` and `mlx5_sys` are its own bindings.
//! It needs one binary that also starts on hosts without rdma-core, type 2 memory windows for
//! remote READs, and mlx5's keys for scattering and CRC32C.
//!
//! - `ibverbs` 0.9.2 links libibverbs at build time, so the binary would not start without that
//!   library. It wraps neither memory windows nor mlx5's direct verbs.
//! - `sideway` 0.4.2 comes closer, since it needs rdma-core only where RDMA is used. But it cannot
//!   allocate or bind a window, its `rdma-mummy-sys` 0.2.4 lacks `mlx5dv_create_mkey`, and its
//!   build needs cmake and libclang. Windows and keys would still need unsafe code here.
#![allow(unsafe_code)]

mod abi;
mod completions;
mod control_thread;
mod device;
mod key_pool;
mod keys;
mod mlx5;
mod mlx5_sys;
mod pair;
mod send_queue;
mod sys;
mod thread_domain;
mod vectors;

use std::io;

pub(crate) use completions::{Completion, CompletionQueue, Notifier};
pub(crate) use control_thread::{ControlThread, DropOnControl};
pub(crate) use device::{Device, OpenError, Port, gid_to_ip};
pub(crate) use key_pool::RefillBatch;
pub(crate) use keys::Scatter;
pub(crate) use pair::{MESSAGE_BYTES, PREFIX_BYTES, PairBuffers, QpAddress, QueuePair};
pub(crate) use send_queue::{
    ReadBuffer, RemoteReadGrant, SEND_DEPTH, SLOT_BYTES, SendQueue, Window,
};
pub(crate) use thread_domain::ThreadDomain;

/// Why an RDMA operation failed, in words for an operator.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct VerbsError(pub(crate) String);

impl VerbsError {
    fn of(action: &str, cause: &io::Error) -> Self {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
        match (cause.raw_os_error(), limit) {
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Self(format!(
                "cannot {action}: the locked-memory limit of {} KiB is too low; raise it with \
                 `ulimit -l` or LimitMEMLOCK, or lower `rdma.memory`",
                limit >> 10
            )),
            _ => Self(format!("cannot {action}: {cause}")),
        }
    }

    pub(crate) fn out_of_memory() -> Self {
        Self("the registered memory is used up; raise `rdma.memory`".into())
    }
}

/// Checks a verb that returns null and sets `errno` on failure.
fn check_ptr<T>(action: &str, object: *mut T) -> Result<*mut T, VerbsError> {
    if object.is_null() {
        return Err(VerbsError::of(action, &io::Error::last_os_error()));
    }
    Ok(object)
}

/// Checks a verb that returns an error's number.
fn check_status(action: &str, status: i32) -> Result<(), VerbsError> {
    match status {
        0 => Ok(()),
        -1 => Err(VerbsError::of(action, &io::Error::last_os_error())),
        _ => Err(VerbsError::of(action, &io::Error::from_raw_os_error(status.abs()))),
    }
}

/// Checks a verb that takes memory away from the NIC. The memory must not be reused unless the verb
/// worked or the device has gone, so any other failure panics.
fn check_freed(what: &str, status: i32) {
    assert!(status == 0 || status == libc::EIO, "cannot destroy {what}: error {status}");
}

/// Every length here is bounded by that of a body.
fn to_u32(count: usize) -> u32 {
    u32::try_from(count).expect("a bounded length")
}
