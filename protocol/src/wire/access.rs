//! Capabilities, and the access that each request requires.

use zerocopy::FromBytes;

use super::{Announce, Head, Op, Target, Write, Zero};
use crate::{ClusterId, Epoch, VolumeId, fixed::fixed};

/// The most capabilities in one [`ShowCapabilities`].
pub const CAPABILITIES_MAX: usize = 4;

/// The bits of [`Claims::rights`].
pub mod right {
    /// The volume and its snapshots.
    pub const READ: u64 = 1;
    pub const WRITE: u64 = 2;
    /// Pausing writes, to cut a snapshot.
    pub const SNAPSHOT: u64 = 4;
}

fixed! {
    /// The rights that the masters sign. They have no expiry time, so no clock matters.
    pub struct Claims {
        pub cluster: ClusterId,
        /// The key that signs it. The capability ends when that key is retired.
        pub key: u64,
        pub volume: VolumeId,
        pub rights: u64,
        /// The latest attachment that a change may name.
        pub attachment: Epoch,
        /// The SHA-256 of the role and name of the only credential that can use it.
        pub subject: [u8; 32],
    }

    /// Signed [`Claims`], which let a client use one volume on BlockServers.
    pub struct Capability {
        pub claims: Claims,
        pub signature: [[u8; 32]; 2],
    }

    /// Makes the capabilities in its body hold for the rest of the connection. It is refused as
    /// `Unauthorized` if none is good, and as `Busy` while a key is too new to be known.
    pub struct ShowCapabilities {
        pub reserved: u64,
    }
}

/// What a request's sender must be, or have shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequiredAccess {
    Nothing,
    Node,
    Capability { volume: VolumeId, rights: u64, attachment: Epoch },
}

impl RequiredAccess {
    /// `None` if the head is too short.
    #[inline]
    pub fn of(op: Op, head: &[u8]) -> Option<Self> {
        let (rights, attachment) = match op {
            // ChunkServers serve storage nodes only, whatever the request.
            _ if op.service() == super::Service::Chunk => return Some(Self::Node),
            Op::ShowCapabilities => return Some(Self::Nothing),
            Op::Read | Op::Map => (right::READ, Epoch::NONE),
            Op::Write => (right::WRITE, Write::parse(head)?.write_id.attachment),
            Op::Zero => (right::WRITE, Zero::parse(head)?.write_id.attachment),
            Op::Announce => (right::WRITE, Announce::parse(head)?.attachment),
            Op::Prepare | Op::Freeze | Op::Unfreeze => (right::SNAPSHOT, Epoch::NONE),
            // A request that is not listed is closed to clients.
            _ => return Some(Self::Node),
        };
        // Each of those begins with its target.
        let (target, _) = Target::read_from_prefix(head).ok()?;
        Some(Self::Capability { volume: target.volume, rights, attachment })
    }
}
