//! What a request tells a ChunkServer's scheduler.

use crate::fixed::fixed;

/// What a request costs a disk besides its bytes.
const REQUEST_COST_BYTES: u32 = 4096;

/// What a request of this length costs a disk, counted in bytes.
pub fn cost(length_bytes: u32) -> u32 {
    length_bytes.saturating_add(REQUEST_COST_BYTES)
}

/// On whose behalf a request is made. The numbers are on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Class {
    /// A client waits for it.
    Foreground = 0,
    Gc = 1,
    Repair = 2,
    Scrub = 3,
    /// The repair of a chunk that one more failure would lose.
    LastCopy = 4,
}

fixed! {
    /// A request's scheduling class and costs. The default suits a client's request that has no
    /// other parts.
    pub struct Priority {
        class: u32,
        /// The [`cost`] of all that the client's request needs from this chunk.
        pub part_cost: u32,
        /// The same for the chunk from which the request needs most, and which bounds its latency.
        pub bottleneck_cost: u32,
        reserved: u32,
    }
}

impl Priority {
    pub fn of_part(part_cost: u32, bottleneck_cost: u32) -> Self {
        Self { part_cost, bottleneck_cost, ..Self::default() }
    }

    /// A class of a later release counts as GC.
    pub fn class(&self) -> Class {
        match self.class {
            0 => Class::Foreground,
            2 => Class::Repair,
            3 => Class::Scrub,
            4 => Class::LastCopy,
            _ => Class::Gc,
        }
    }
}

impl From<Class> for Priority {
    fn from(class: Class) -> Self {
        Self { class: class as u32, ..Self::default() }
    }
}
