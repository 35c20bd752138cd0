//! Block protocols over the client: NBD, vhost-user-blk and ublk.
//!
//! This crate owns what guests and hosts see: a protocol's framing, its error codes and the limits
//! on what its peers can make the process hold. It must not know segments, routes or retries.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod host;
pub mod nbd;
#[cfg(test)]
mod pinned;
mod process;
pub mod ublk;
pub mod vhost;

use cairn_client::ClientRuntime;
pub use process::claim_place;

/// The unit of offsets for virtio and the kernel, whatever a device's block size.
const SECTOR_BYTES: u64 = 512;
