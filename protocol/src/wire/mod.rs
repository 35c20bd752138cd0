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

// The replies' heads. Those of the requests are in `operations!`.
heads! {
    () = 0,
    Epoch = 8,
    Fetched = 4,
    Fenced = 16,
    Repaired = 4,
    RepairFetched = 4,
    PresentBlocks = 40,
    Mapped = 4,
}

/// A request's head, which also fixes the type of its reply's.
pub trait Request: Head {
    const OP: Op;
    type Reply: Head;
}

macro_rules! operations {
    ($($number:literal $service:ident $request:ident[$min_bytes:literal] -> $reply:ty,)*) => {
        heads! { $($request = $min_bytes,)* }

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

// Each row has the number, the service, the head with its `Head::MIN_BYTES`, and the reply's head.
operations! {
    1 Chunk Create[32] -> (),
    2 Chunk Append[48] -> (),
    3 Chunk Fetch[48] -> Fetched,
    4 Chunk Scan[24] -> (),
    5 Chunk Fence[24] -> Fenced,
    6 Chunk Repair[40] -> Repaired,
    7 Chunk Check[16] -> (),
    8 Chunk RepairFetch[48] -> RepairFetched,
    32 Block Write[72] -> (),
    33 Block Zero[72] -> (),
    34 Block Read[48] -> PresentBlocks,
    35 Block Map[48] -> Mapped,
    36 Block Announce[32] -> (),
    37 Block Prepare[24] -> (),
    38 Block Freeze[32] -> (),
    39 Block Unfreeze[32] -> (),
    50 Block ShowCapabilities[8] -> (),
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

/// The items of a body that is an array of `T`, or `None` if its length does not fit that.
pub fn items<T: FromBytes>(body: &[u8]) -> Option<impl ExactSizeIterator<Item = T>> {
    body.len().is_multiple_of(size_of::<T>()).then(|| {
        body.chunks_exact(size_of::<T>()).map(|item| T::read_from_bytes(item).expect("exact size"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixed::fixed;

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
