//! The fabric's messages. Each is a head of fixed layout and a body of bytes.
//!
//! A head may grow at its end. A reader ignores the fields that it does not know, and reads as zero
//! those that the sender did not know: see [`Head`].

mod access;
mod block;
mod chunk;
mod priority;

pub use access::*;
pub use block::*;
pub use chunk::*;
pub use priority::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Epoch;

/// The longest head.
pub const HEAD_MAX_BYTES: usize = 128;
/// The longest body: the largest read of a chunk, and room to spare.
pub const BODY_MAX_BYTES: usize = (4 << 20) + (64 << 10);

/// The kind of server that answers a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Chunk,
    Block,
}

/// The fixed part of a message.
pub trait Head: FromBytes + IntoBytes + Immutable + Copy + Unpin + 'static {
    /// Its length in the first release that sent it. This never changes.
    const MIN_BYTES: usize;

    /// Reads it as any release sends it. `None` if it is shorter than it ever was.
    #[inline]
    fn parse(bytes: &[u8]) -> Option<Self> {
        if let Ok((head, _)) = Self::read_from_prefix(bytes) {
            return Some(head);
        }
        (bytes.len() >= Self::MIN_BYTES).then(|| {
            let mut head = Self::new_zeroed();
            head.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
            head
        })
    }
}

macro_rules! heads {
    ($($head:ty = $min_bytes:literal,)*) => {$(
        impl Head for $head {
            const MIN_BYTES: usize = $min_bytes;
        }
        const _: () = assert!(<$head>::MIN_BYTES <= size_of::<$head>());
        const _: () = assert!(size_of::<$head>() <= HEAD_MAX_BYTES);
    )*};
}

heads! {
    () = 0,
    Epoch = 8,
    Create = 32,
    Append = 48,
    Fetch = 48,
    Fetched = 4,
    Scan = 24,
    Fence = 24,
    Fenced = 16,
    Repair = 40,
    Repaired = 4,
    Check = 16,
    RepairFetch = 48,
    RepairFetched = 4,
    Write = 72,
    Zero = 72,
    Read = 48,
    PresentBlocks = 40,
    Map = 48,
    Mapped = 4,
    Announce = 32,
    Prepare = 24,
    Freeze = 32,
    Unfreeze = 32,
    ShowCapabilities = 8,
}

/// A request's head, which also fixes the type of its reply's.
pub trait Request: Head {
    const OP: Op;
    type Reply: Head;
}

macro_rules! operations {
    ($($number:literal $service:ident $request:ident -> $reply:ty,)*) => {
        /// The kinds of request. The numbers are on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u16)]
        pub enum Op {
            $($request = $number,)*
        }

        impl Op {
            pub fn from_number(number: u16) -> Option<Self> {
                match number {
                    $($number => Some(Self::$request),)*
                    _ => None,
                }
            }

            pub fn service(self) -> Service {
                match self {
                    $(Self::$request => Service::$service,)*
                }
            }
        }

        $(impl Request for $request {
            const OP: Op = Op::$request;
            type Reply = $reply;
        })*
    };
}

operations! {
    1 Chunk Create -> (),
    2 Chunk Append -> (),
    3 Chunk Fetch -> Fetched,
    4 Chunk Scan -> (),
    5 Chunk Fence -> Fenced,
    6 Chunk Repair -> Repaired,
    7 Chunk Check -> (),
    8 Chunk RepairFetch -> RepairFetched,
    32 Block Write -> (),
    33 Block Zero -> (),
    34 Block Read -> PresentBlocks,
    35 Block Map -> Mapped,
    36 Block Announce -> (),
    37 Block Prepare -> (),
    38 Block Freeze -> (),
    39 Block Unfreeze -> (),
    50 Block ShowCapabilities -> (),
}

macro_rules! codes {
    ($($number:literal $name:ident $text:literal,)*) => {
        /// Why a request was refused. The numbers are on the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        #[repr(u16)]
        pub enum Code {
            $(#[doc = $text] #[error($text)] $name = $number,)*
        }

        impl Code {
            pub fn from_number(number: u16) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    1 Invalid "the request is malformed or out of range",
    2 Unsupported "the peer does not serve this kind of request",
    3 Busy "the peer cannot take the request now",
    4 StaleEpoch "the epoch is older than the peer's",
    5 Corrupt "the payload fails its checksum",
    6 NoSpace "there is no space left",
    16 NoSuchDisk "the disk is not served here",
    17 NoSuchChunk "the disk has no replica of the chunk",
    18 Closed "the replica takes no more appends",
    19 OutOfOrder "the append does not begin at the replica's end",
    20 DiskError "the disk failed the request",
    32 NotOwner "the segment is not served here",
    33 Detached "the attachment has ended",
    34 Lost "no good copy of the data is left",
    35 NoSuchSnapshot "the segment has no such snapshot",
    36 Aborted "writes resumed before the snapshot was complete",
    50 Unauthorized "the connection has shown no capability for that",
    51 Forbidden "the credential's role does not allow that",
}

/// The answer to a request that was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}")]
pub struct Refusal {
    pub code: Code,
    /// With [`Code::StaleEpoch`], the peer's epoch.
    pub epoch: Epoch,
}

impl Refusal {
    pub fn stale(epoch: Epoch) -> Self {
        Self { code: Code::StaleEpoch, epoch }
    }
}

impl From<Code> for Refusal {
    fn from(code: Code) -> Self {
        Self { code, epoch: Epoch::NONE }
    }
}

/// Declares structures of fixed layout without padding.
macro_rules! fixed {
    ($($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name { $($fields)* }
    )*};
}
use fixed;

/// The items of a body that is an array of `T`, or `None` if its length does not fit that.
pub fn items<T: FromBytes>(body: &[u8]) -> Option<impl ExactSizeIterator<Item = T>> {
    body.len().is_multiple_of(size_of::<T>()).then(|| {
        body.chunks_exact(size_of::<T>()).map(|item| T::read_from_bytes(item).expect("exact size"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fixed! {
        /// [`Fence`], as a later release might have it.
        pub struct GrownFence {
            pub fence: Fence,
            pub added: u64,
        }
    }

    heads! { GrownFence = 24, }

    #[test]
    fn a_head_that_has_grown_is_read_by_both_releases() {
        let fence = Fence { epoch: Epoch(7), ..Fence::default() };
        let grown = GrownFence { fence, added: 9 };
        assert_eq!(Fence::parse(grown.as_bytes()), Some(fence));
        assert_eq!(GrownFence::parse(grown.as_bytes()), Some(grown));
        assert_eq!(GrownFence::parse(fence.as_bytes()), Some(GrownFence { fence, added: 0 }));
        assert_eq!(GrownFence::parse(&fence.as_bytes()[..23]), None);
    }
}
