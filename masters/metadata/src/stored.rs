//! The stored schema of `proto/`, and the frame around each command and snapshot.

use cairn_protocol::{ChunkId, DiskId, Level, Levels, SegmentId, VolumeId, code, crc32c};
use prost::Message;

pub use self::generated::*;

#[allow(clippy::large_enum_variant)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/cairn.stored.rs"));
}

const HEADER_BYTES: usize = 16;

/// A command or snapshot that this release cannot read. The master must stop, since skipping it
/// would make its state diverge from the other masters'.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("this is not a {0} of Cairn's masters: its magic number is wrong")]
    Magic(&'static str),
    #[error(
        "the masters' {kind} has format version {found}, and this release supports {}; run a \
         newer release",
        Levels::SUPPORTED
    )]
    Version { kind: &'static str, found: u32 },
    #[error(
        "the masters' log holds a command that this release does not know; run a newer release"
    )]
    UnknownCommand,
    #[error("the masters' {0} has a field that this release does not know; run a newer release")]
    UnknownField(&'static str),
    #[error("the masters' {kind} is damaged ({cause}); replace this master")]
    Damaged { kind: &'static str, cause: String },
}

/// Magic number, version and the body's CRC32C, then the body. The version is the level that a
/// reader must support.
pub struct Frame {
    kind: &'static str,
    magic: &'static [u8; 8],
}

pub const COMMAND: Frame = Frame { kind: "command", magic: b"CAIRNCMD" };
pub const IMAGE: Frame = Frame { kind: "snapshot", magic: b"CAIRNIMG" };
pub const BACKUP: Frame = Frame { kind: "backup", magic: b"CAIRNBAK" };

impl Frame {
    /// Frames the parts, which are read back merged into one message.
    pub fn encode<M: Message>(&self, level: Level, parts: impl IntoIterator<Item = M>) -> Vec<u8> {
        let version = u32::from(level).to_le_bytes();
        let mut bytes = [self.magic.as_slice(), &version, &[0; 4]].concat();
        for part in parts {
            part.encode(&mut bytes).expect("a vector grows");
        }
        let crc = crc32c(&bytes[HEADER_BYTES..]);
        bytes[12..HEADER_BYTES].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    pub fn decode<M: Message + Default>(&self, bytes: &[u8]) -> Result<M, FormatError> {
        if bytes.len() < HEADER_BYTES || !bytes.starts_with(self.magic) {
            return Err(FormatError::Magic(self.kind));
        }
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        if !(1..=Levels::SUPPORTED.max.into()).contains(&word(8)) {
            return Err(FormatError::Version { kind: self.kind, found: word(8) });
        }
        if word(12) != crc32c(&bytes[HEADER_BYTES..]) {
            return Err(self.damaged("its checksum is wrong"));
        }
        let body = &bytes[HEADER_BYTES..];
        let message = M::decode(body).map_err(|error| self.damaged(error))?;
        // prost drops the fields that it does not know, which leaves the message shorter.
        if message.encoded_len() < body.len() {
            return Err(FormatError::UnknownField(self.kind));
        }
        Ok(message)
    }

    pub fn damaged(&self, cause: impl ToString) -> FormatError {
        FormatError::Damaged { kind: self.kind, cause: cause.to_string() }
    }
}

pub fn segment_id(volume: u64, index: u32) -> SegmentId {
    SegmentId { volume: VolumeId(volume), index }
}

impl From<code::Scheme> for Code {
    fn from(scheme: code::Scheme) -> Self {
        let cairn_protocol::pb::Code { data, parity } = scheme.into();
        Self { data, parity }
    }
}

impl From<code::Redundancy> for Redundancy {
    fn from(redundancy: code::Redundancy) -> Self {
        let scheme = match redundancy {
            code::Redundancy::Copies(copies) => redundancy::Scheme::Copies(copies),
            code::Redundancy::Coded(scheme) => redundancy::Scheme::Code(scheme.into()),
        };
        Self { scheme: Some(scheme) }
    }
}

fn to_redundancy(stored: Option<Redundancy>) -> code::Redundancy {
    match stored.and_then(|stored| stored.scheme) {
        Some(redundancy::Scheme::Copies(copies)) => code::Redundancy::Copies(copies),
        Some(redundancy::Scheme::Code(Code { data, parity })) => code::Redundancy::Coded(
            code::Scheme::new(data, parity).expect("further codes need a new format version"),
        ),
        None => code::Redundancy::Copies(3),
    }
}

impl Volume {
    pub fn redundancy_type(&self) -> code::Redundancy {
        to_redundancy(self.redundancy)
    }
}

impl Event {
    pub fn new(unix_ms: u64, kind: &str, node: &str, reason: String) -> Self {
        Self { unix_ms, kind: kind.to_owned(), node: node.to_owned(), reason, ..Self::default() }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Chunkserver => "chunkserver",
            Self::Blockserver => "blockserver",
            Self::Gateway => "gateway",
        }
    }
}

impl Node {
    pub fn process(&self, role: Role) -> Option<&Process> {
        self.processes.iter().find(|process| process.role() == role)
    }

    /// Whether the role's process has been told to stop, and has not restarted since.
    pub fn is_departing(&self, role: Role) -> bool {
        self.process(role).is_some_and(|process| process.departing)
    }

    pub fn maintenance_is_over(&self, unix_s: u64) -> bool {
        self.mode() == Mode::Maintenance && self.maintenance_until_unix_s <= unix_s
    }

    /// Whether the node may be given segments when no better node can take them.
    pub fn can_be_fallback(&self) -> bool {
        self.mode() == Mode::InService && !self.is_departing(Role::Blockserver)
    }
}

impl Disk {
    /// The space that a replica of this length takes on this disk.
    pub fn footprint_bytes(&self, length_bytes: u32) -> u64 {
        u64::from(length_bytes).next_multiple_of(self.extent_bytes.max(1).into())
    }

    pub fn is_present(&self) -> bool {
        self.condition() == disk::Condition::Present
    }

    pub fn is_removed(&self) -> bool {
        self.condition() == disk::Condition::Removed
    }
}

impl Chunk {
    /// What each replica may grow to.
    pub fn reserved_bytes(&self) -> u32 {
        self.sealed_bytes.unwrap_or(self.capacity_bytes)
    }

    pub fn redundancy_type(&self) -> code::Redundancy {
        to_redundancy(self.redundancy)
    }

    pub fn group(&self) -> Option<code::Group> {
        Some(code::Group {
            first: ChunkId(self.first_shard),
            scheme: self.redundancy_type().scheme()?,
        })
    }

    pub fn is_parity(&self) -> bool {
        self.group().is_some_and(|group| group.is_parity(ChunkId(self.id)))
    }

    pub fn copies(&self) -> usize {
        match self.redundancy_type() {
            code::Redundancy::Copies(copies) => copies as usize,
            code::Redundancy::Coded(_) => 1,
        }
    }

    pub fn disk_ids(&self) -> impl Iterator<Item = DiskId> {
        self.disks.iter().copied().map(DiskId)
    }

    /// Every disk on which space is reserved for the chunk.
    pub fn reserved_disks(&self) -> impl Iterator<Item = DiskId> {
        self.disks.iter().chain(&self.placed).copied().map(DiskId)
    }
}

impl Entry {
    pub fn chunk(&self) -> Option<u64> {
        if let Some(entry::Step::Chunk(chunk)) = self.step { Some(chunk) } else { None }
    }
}

impl Segment {
    pub fn id(&self) -> SegmentId {
        segment_id(self.volume, self.index)
    }

    pub fn owner(&self) -> Owner {
        Owner { node: self.node.clone(), thread: self.thread }
    }

    /// The chunks that hold the segment's data.
    pub fn listed(&self) -> impl Iterator<Item = ChunkId> {
        let log = self.log.iter().filter_map(Entry::chunk);
        self.checkpoint.iter().chain(&self.retained).copied().chain(log).map(ChunkId)
    }

    /// All chunks that the segment references, including those that are only allocated.
    pub fn chunks(&self) -> impl Iterator<Item = ChunkId> {
        self.listed().chain(self.allocated.iter().copied().map(ChunkId))
    }

    /// Adds to the log, and returns the position.
    pub fn append(&mut self, step: entry::Step) -> u64 {
        self.last_position += 1;
        self.log.push(Entry { position: self.last_position, step: Some(step) });
        self.last_position
    }
}
