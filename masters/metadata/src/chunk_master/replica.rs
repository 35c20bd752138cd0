//! What is known of one replica of a chunk. No state, no I/O.

use cairn_protocol::DiskId;

use super::placement::Domain;

/// Whether a disk can be reached, or may be again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Presence {
    Up,
    /// Down, and worth waiting for.
    Down,
    /// Down for too long to wait for.
    Overdue,
    #[default]
    Gone,
}

/// What a disk has of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Not reported yet, and presumed complete.
    Presumed,
    /// Complete, but not sealed.
    Open,
    /// Sealed at the committed length.
    Sealed {
        lost_blocks: u32,
    },
    /// Short, unfinished or of the wrong length.
    Partial,
    Damaged,
    Absent,
}

/// How a replica belongs to its chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// Committed state lists the replica.
    Listed,
    /// This leader has asked for the replica to be created.
    Target,
    /// Only the replica's disk knows of it.
    Stray,
}

/// All that a diagnosis needs to know of one replica.
#[derive(Clone, Copy, Debug)]
pub struct Replica {
    pub disk: DiskId,
    pub domain: Domain,
    pub membership: Membership,
    pub presence: Presence,
    pub content: Content,
    /// The replica is to be replaced, although nothing is wrong with it.
    pub leaving: bool,
    /// Its disk takes new data.
    pub in_service: bool,
}

impl Replica {
    pub fn is_up(&self) -> bool {
        self.presence == Presence::Up
    }

    pub fn is_listed(&self) -> bool {
        self.membership == Membership::Listed
    }

    pub fn is_good(&self) -> bool {
        self.is_listed() && self.is_up() && self.lost_blocks() == Some(0)
    }

    /// How many blocks the replica lacks, if that is known or presumed.
    pub fn lost_blocks(&self) -> Option<u32> {
        match self.content {
            Content::Presumed | Content::Open => Some(0),
            Content::Sealed { lost_blocks } => Some(lost_blocks),
            Content::Partial | Content::Damaged | Content::Absent => None,
        }
    }

    /// How many blocks the replica lacks, if it is up and reported as sealed.
    pub fn sealed_lost_blocks(&self) -> Option<u32> {
        match self.content {
            Content::Sealed { lost_blocks } if self.is_up() => Some(lost_blocks),
            _ => None,
        }
    }

    /// The fewest blocks that the replica may lack. If that is unknown, it is taken to lack none.
    pub fn lost_at_best(&self) -> u32 {
        if self.content == Content::Absent { u32::MAX } else { self.lost_blocks().unwrap_or(0) }
    }

    /// Whether the replica has data of the chunk. An unfinished target does not count.
    pub fn has_data(&self) -> bool {
        self.presence != Presence::Gone
            && self.content != Content::Absent
            && (self.membership != Membership::Target || self.sealed_lost_blocks().is_some())
    }
}
