//! Requests that a ChunkServer answers.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Class, Priority, cost};
use crate::{ChunkId, DiskId, Endpoint, Epoch, fixed::fixed, unit::Trailer};

/// The most that one [`Fetch`] or [`Scan`] covers.
pub const FETCH_MAX_BYTES: u32 = 4 << 20;
/// See [`Fetch::is_small`].
const SMALL_COST_MAX: u32 = 40 << 10;
/// See [`RepairFetched`]. It is also the least that repair gets of a busy disk.
pub const REPAIR_RATE_STEP_BYTES: u64 = 24 << 20;

fixed! {
    /// One copy of a chunk.
    pub struct Replica {
        pub disk: DiskId,
        pub chunk: ChunkId,
    }

    /// Makes an empty replica, durably. A repeat succeeds.
    pub struct Create {
        pub replica: Replica,
        pub epoch: Epoch,
        pub capacity_bytes: u32,
        pub alignment_bytes: u32,
        /// The level whose formats the chunk may get, or 0 for the first. The ChunkServer may not
        /// have heard of that level yet, and must keep earlier releases off the disk.
        pub level: u32,
        /// From level 2: 1 if the appends should go through the disk's write-ahead area.
        pub packed: u32,
    }

    /// Writes the body, one whole append with its padding, at the replica's end. It is answered
    /// once it and all before it are durable. An owner never sends other bytes for the same place,
    /// so a repeat succeeds without being written again.
    ///
    /// A replica takes appends only under the epoch that created it, until it is fenced or sealed
    /// or its ChunkServer restarts.
    pub struct Append {
        pub replica: Replica,
        pub epoch: Epoch,
        pub offset_bytes: u32,
        pub reserved: u32,
        pub priority: Priority,
    }

    /// Reads bytes of a replica, unchecked: the caller verifies the units. The reply's body has the
    /// length asked for, and whatever the replica does not hold fails those checks. Once a check
    /// has confirmed bad blocks, those come as [`crate::unit::UNREADABLE_FILL`].
    pub struct Fetch {
        pub replica: Replica,
        pub offset_bytes: u32,
        pub length_bytes: u32,
        pub priority: Priority,
        /// 1 if the range is whole units, which the fabric may deliver with their blocks gathered.
        pub gather: u32,
        pub reserved: u32,
    }

    /// The reply to a [`Fetch`].
    pub struct Fetched {
        /// Reads that are waiting for their turn at the disk.
        pub waiting: u32,
        /// From level 2. An empty list says nothing.
        pub readers: Readers,
    }

    /// The threads of a disk's node that take a [`Fetch`] for it, besides the thread of its route.
    /// The list may change at any time, and a thread that has left it refuses the request.
    pub struct Readers {
        count: u8,
        threads: [u8; Readers::MAX],
    }

    /// A [`Fetch`] on behalf of a repair, which is therefore not counted as foreground I/O.
    pub struct RepairFetch {
        pub fetch: Fetch,
    }

    /// The reply to a [`RepairFetch`].
    pub struct RepairFetched {
        /// 0 unless the source's node has served foreground I/O lately. Then it is the rate at
        /// which a node may fetch in this class, in steps of [`REPAIR_RATE_STEP_BYTES`] a second.
        pub rate_steps: u32,
    }

    /// Lists the units that begin in a range, which need not start or end with one. The reply's
    /// body is an array of [`Scanned`], in order, with an item for each intact trailer.
    pub struct Scan {
        pub replica: Replica,
        pub offset_bytes: u32,
        pub length_bytes: u32,
    }

    /// Ends all appends to a replica. The epoch is durable, and appends in flight have completed,
    /// before the answer. A greater epoch can fence again; a lesser one is refused.
    pub struct Fence {
        pub replica: Replica,
        pub epoch: Epoch,
    }

    /// What a fenced replica knows of its own end.
    pub struct Fenced {
        /// Whole appends up to here are known to have been durable on this replica.
        pub durable_bytes: u32,
        /// If exact, the same as `durable_bytes`. Otherwise the end, padding included, of the last
        /// append of which a scan finds an intact trailer, and no less than `durable_bytes`. If
        /// a bad sector could hide one, it is the end of the replica's space.
        pub end_bytes: u32,
        /// 1 if the replica knows that it acknowledged no append beyond `end_bytes`. It is 0 after
        /// a crash in the midst of appends, when damage could hide a later one, and if a scan finds
        /// an append beyond the end that the journal has.
        pub exact: u32,
        /// 1 if the replica has run since it was created, and knows its end from memory. After a
        /// restart it relies on its journal, which is wrong if the disk lost its last writes.
        pub from_memory: u32,
        /// From level 2: 1 if damage to the disk's write-ahead area may have taken appends without
        /// leaving a trace of them.
        pub may_lack_appends: u32,
    }

    /// Makes a replica of an unsealed chunk durable and whole from `offset_bytes` (the start of an
    /// append) to `length_bytes`, fetching what it lacks from the body's array of [`Source`]. The
    /// replica is made if it is missing, and then never answers a [`Fence`]. Nothing is cut or
    /// sealed. It is refused as `Busy` if a block is still lacking and a source did not answer.
    pub struct Repair {
        pub replica: Replica,
        pub epoch: Epoch,
        pub offset_bytes: u32,
        pub length_bytes: u32,
        pub alignment_bytes: u32,
        pub reserved: u32,
    }

    /// The reply to a [`Repair`].
    pub struct Repaired {
        /// Blocks that every source lacks.
        pub lost_blocks: u32,
    }

    /// Says that a reader found damage in a replica. It is answered at once, and the ChunkServer
    /// then checks the replica and has it repaired.
    pub struct Check {
        pub replica: Replica,
    }

    /// Where another replica of the same chunk is.
    pub struct Source {
        pub disk: DiskId,
        ip: [u8; 16],
        port: u16,
        thread: u16,
        reserved: u32,
    }
}

/// A unit that a [`Scan`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Scanned {
    pub trailer: Trailer,
    /// 1 if the data passes its checksum too.
    pub intact: u64,
}

impl Source {
    pub fn new(disk: DiskId, at: Endpoint) -> Self {
        let ip = match at.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { disk, ip: ip.octets(), port: at.address.port(), thread: at.thread, reserved: 0 }
    }

    pub fn endpoint(&self) -> Endpoint {
        let address = SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port);
        Endpoint { address, thread: self.thread }
    }
}

impl Fetch {
    /// Whether a client waits for it, and needs little from any chunk. A disk's scheduler lets such
    /// a read pass all others, so any of the disk's [`Readers`] may give it to the device.
    pub fn is_small(&self) -> bool {
        let Priority { part_cost, bottleneck_cost, .. } = self.priority;
        self.priority.class() == Class::Foreground
            && cost(self.length_bytes).max(part_cost).max(bottleneck_cost) <= SMALL_COST_MAX
    }
}

impl Readers {
    pub const MAX: usize = 7;

    /// Lists as many of `threads` as fit.
    pub fn new(threads: impl IntoIterator<Item = u8>) -> Self {
        let mut list = Self::default();
        for (place, thread) in list.threads.iter_mut().zip(threads) {
            (*place, list.count) = (thread, list.count + 1);
        }
        list
    }

    pub fn threads(&self) -> &[u8] {
        &self.threads[..usize::from(self.count).min(Self::MAX)]
    }
}
