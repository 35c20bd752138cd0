//! Identifiers. Each can be embedded in a fixed-layout message or stored record.

use std::{fmt, net::SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::pb;

// Fixed layouts hold integers in the host's order, and the formats say little-endian.
const _: () = assert!(cfg!(target_endian = "little"));

macro_rules! identifiers {
    ($($(#[$doc:meta])* $name:ident $format:literal,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(FromBytes, IntoBytes, Immutable)]
        #[repr(transparent)]
        pub struct $name(pub u64);

        impl $name {
            /// Names nothing.
            pub const NONE: Self = Self(0);
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}

identifiers! {
    /// Identifies a cluster. It is drawn at random when the masters first start.
    ClusterId "{:016x}",
    /// Identifies a disk. It is drawn at random when the disk is formatted, and written on it.
    DiskId "{:016x}",
    /// Identifies a chunk. The masters issue it, and never reuse it.
    ChunkId "{:x}",
    /// Identifies a volume. A volume created under a deleted one's name gets a new identifier.
    VolumeId "{:x}",
    /// Identifies a snapshot. The masters issue these in rising order.
    SnapshotId "{:x}",
    /// One term of a segment's owner, or of a volume's attachment. Later terms are greater.
    Epoch "{:x}",
}

impl ChunkId {
    /// The masters issue no identifier from here up. Disks use these for the masters' archive.
    pub const FIRST_RESERVED: Self = Self(0xffff << crate::INCARNATION_SHIFT);

    pub fn is_reserved(self) -> bool {
        self >= Self::FIRST_RESERVED
    }
}

/// A segment of a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId {
    pub volume: VolumeId,
    pub index: u32,
}

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.volume, self.index)
    }
}

impl From<pb::SegmentKey> for SegmentId {
    fn from(key: pb::SegmentKey) -> Self {
        Self { volume: VolumeId(key.volume), index: key.index }
    }
}

impl From<SegmentId> for pb::SegmentKey {
    fn from(id: SegmentId) -> Self {
        Self { volume: id.volume.0, index: id.index }
    }
}

/// One thread of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub thread: u16,
}

impl Endpoint {
    /// From the fields of a route. `None` if the route names nobody.
    pub fn parse(address: &str, thread: u32) -> Option<Self> {
        Some(Self { address: address.parse().ok()?, thread: thread.try_into().ok()? })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.address, self.thread)
    }
}
