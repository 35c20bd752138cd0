//! The ways in which a volume can be stored, and which chunks make up a coded group.

use std::{fmt, str::FromStr};

use crate::{ChunkId, pb};

/// A Reed-Solomon code: any `data` of its shards yield the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scheme {
    data: u8,
    parity: u8,
}

impl Scheme {
    pub const DATA_MAX: u8 = 16;
    pub const PARITY_MAX: u8 = 4;

    pub fn new(data: u32, parity: u32) -> Option<Self> {
        let (data, parity) = (data.try_into().ok()?, parity.try_into().ok()?);
        ((2..=Self::DATA_MAX).contains(&data) && (1..=Self::PARITY_MAX).contains(&parity))
            .then_some(Self { data, parity })
    }

    /// `None` if the message names no code that this release knows.
    pub fn of(code: pb::Code) -> Option<Self> {
        Self::new(code.data, code.parity)
    }

    pub fn data(self) -> usize {
        self.data.into()
    }

    pub fn parity(self) -> usize {
        self.parity.into()
    }

    pub fn shards(self) -> usize {
        self.data() + self.parity()
    }
}

impl From<Scheme> for pb::Code {
    fn from(Scheme { data, parity }: Scheme) -> Self {
        Self { data: data.into(), parity: parity.into() }
    }
}

/// How a volume, or one of its chunks, is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Redundancy {
    Copies(u32),
    Coded(Scheme),
}

impl Redundancy {
    /// The copies of a volume's logs and checkpoints, which survive as many losses as its code.
    pub fn copies(self) -> u32 {
        match self {
            Self::Copies(copies) => copies,
            Self::Coded(scheme) => (u32::from(scheme.parity) + 1).max(3),
        }
    }

    pub fn scheme(self) -> Option<Scheme> {
        if let Self::Coded(scheme) = self { Some(scheme) } else { None }
    }

    /// How many disks may be lost.
    pub fn tolerance(self) -> u32 {
        match self {
            Self::Copies(copies) => copies.saturating_sub(1),
            Self::Coded(scheme) => scheme.parity.into(),
        }
    }

    /// The space that so much data takes on all disks.
    pub fn raw_bytes(self, bytes: u64) -> u64 {
        match self {
            Self::Copies(copies) => bytes * u64::from(copies),
            Self::Coded(scheme) => bytes * scheme.shards() as u64 / scheme.data() as u64,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "use 2x, 3x, or rsK+M such as rs4+2, with 2 to {} data shards K and 1 to {} parity shards M",
    Scheme::DATA_MAX,
    Scheme::PARITY_MAX
)]
/// Text that names no redundancy.
pub struct BadRedundancy;

impl FromStr for Redundancy {
    type Err = BadRedundancy;

    fn from_str(text: &str) -> Result<Self, BadRedundancy> {
        let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
        let coded = |text: &str| {
            let (data, parity) = text.strip_prefix("rs")?.split_once('+')?;
            Scheme::new(number(data)?, number(parity)?)
        };
        match text.to_ascii_lowercase().as_str() {
            "2x" => Ok(Self::Copies(2)),
            "3x" => Ok(Self::Copies(3)),
            text => coded(text).map(Self::Coded).ok_or(BadRedundancy),
        }
    }
}

impl fmt::Display for Redundancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copies(copies) => write!(f, "{copies}x"),
            Self::Coded(Scheme { data, parity }) => write!(f, "rs{data}+{parity}"),
        }
    }
}

/// Chunks with consecutive identifiers that are the shards of one code, the data shards first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub first: ChunkId,
    pub scheme: Scheme,
}

impl Group {
    pub fn of(group: pb::Group) -> Option<Self> {
        Some(Self { first: ChunkId(group.first), scheme: Scheme::of(group.code?)? })
    }

    pub fn shards(self) -> impl Iterator<Item = ChunkId> + Clone {
        (0..self.scheme.shards() as u64).map(move |nth| ChunkId(self.first.0.wrapping_add(nth)))
    }

    pub fn position(self, shard: ChunkId) -> Option<usize> {
        self.shards().position(|other| other == shard)
    }

    pub fn is_parity(self, shard: ChunkId) -> bool {
        self.position(shard) >= Some(self.scheme.data())
    }
}

impl From<Group> for pb::Group {
    fn from(Group { first, scheme }: Group) -> Self {
        Self { first: first.0, code: Some(scheme.into()) }
    }
}
