//! The greetings that open a TCP connection: the caller's offer, and the answer.

use cairn_protocol::{ClusterId, Level, Levels, crc32c};
use prost::Message;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::channel::HandshakeError;

pub(super) const MAGIC: [u8; 8] = *b"CAIRNFAB";
const EXTENSION_BYTES_MAX: u32 = 16 << 10;

const ACCEPTED: u16 = 0;
const REFUSED_VERSION: u16 = 1;
const REFUSED_CLUSTER: u16 = 2;
const REFUSED_THREAD: u16 = 3;
const REFUSED_FULL: u16 = 4;
const REFUSED_REVOKED: u16 = 5;

/// The variable part of a greeting. Only the caller sets the first three fields.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct GreetingExtension {
    #[prost(string, tag = "1")]
    pub(crate) node: String,
    #[prost(uint32, tag = "2")]
    pub(crate) thread: u32,
    /// If not zero, the link serves the thread called and every `groups`-th after it.
    #[prost(uint32, tag = "3")]
    pub(crate) groups: u32,
    /// The callee's [`crate::Config::alt_address`], or empty.
    #[prost(string, tag = "4")]
    pub(crate) alt_address: String,
    /// The least [`cairn_security::Protection`] that the sender accepts.
    #[prost(uint32, tag = "50")]
    pub(crate) protection: u32,
    /// In a simulation these three fields replace a certificate. Elsewhere they are ignored.
    #[prost(string, repeated, tag = "51")]
    pub(crate) claims: Vec<String>,
    #[prost(bytes = "vec", tag = "52")]
    pub(crate) claimed_id: Vec<u8>,
    /// Detects the bits that a simulated network flips, as TLS would.
    #[prost(fixed32, tag = "53")]
    pub(crate) claims_crc: u32,
}

impl GreetingExtension {
    pub(crate) fn checksum_of_claims(&self) -> u32 {
        crc32c(&[self.claims.join(" ").as_bytes(), &self.claimed_id].concat())
    }

    /// Chooses which of `threads` holds the connection. Callers spread by their thread numbers over
    /// the group that begins with `called`.
    pub(crate) fn counterpart(&self, called: u16, threads: usize) -> u16 {
        let (first, groups) = (usize::from(called), self.groups as usize);
        if groups == 0 || first >= threads {
            return called;
        }
        let members = (threads - first).div_ceil(groups);
        u16::try_from(first + self.thread as usize % members * groups).unwrap_or(called)
    }
}

/// The fixed part of a connection's first message, and of the answer. All versions share it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 8],
    /// An acceptance names one version.
    version_min: u16,
    version_max: u16,
    pub(crate) thread: u16,
    status: u16,
    cluster: ClusterId,
    /// The length of the extension that follows.
    pub(super) extension_bytes: u32,
    crc: u32,
}

impl Greeting {
    pub(crate) fn new(cluster: ClusterId, thread: u16, versions: Levels) -> Self {
        Self {
            magic: MAGIC,
            version_min: versions.min.0,
            version_max: versions.max.0,
            thread,
            status: ACCEPTED,
            cluster,
            extension_bytes: 0,
            crc: 0,
        }
    }

    fn checksum(&self) -> u32 {
        crc32c(&self.as_bytes()[..size_of::<Self>() - size_of::<u32>()])
    }

    /// The bytes of the greeting, and then those of its extension.
    pub(super) fn encode(mut self, extension: &GreetingExtension) -> Vec<u8> {
        let extension = extension.encode_to_vec();
        self.extension_bytes = extension.len().try_into().expect("a short extension");
        self.crc = self.checksum();
        [self.as_bytes(), &extension].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let greeting = Self::read_from_bytes(bytes).expect("a whole greeting");
        if greeting.crc != greeting.checksum() || greeting.extension_bytes > EXTENSION_BYTES_MAX {
            return Err(HandshakeError::NotCairn);
        }
        Ok(greeting)
    }

    /// The answer to a caller whose credential has been revoked.
    pub(crate) fn revoked(cluster: ClusterId, versions: Levels) -> Self {
        Self { status: REFUSED_REVOKED, ..Self::new(cluster, 0, versions) }
    }

    fn versions(&self) -> Levels {
        Levels { min: Level(self.version_min), max: Level(self.version_max) }
    }

    /// The newest version that both ends speak.
    fn agree(&self, theirs: &Self) -> Result<Level, HandshakeError> {
        let version = Level(self.version_max.min(theirs.version_max));
        if !(self.versions().contains(version) && theirs.versions().contains(version)) {
            return Err(HandshakeError::Version {
                ours: self.versions(),
                theirs: theirs.versions(),
            });
        }
        if theirs.cluster != self.cluster {
            return Err(HandshakeError::Cluster { ours: self.cluster, theirs: theirs.cluster });
        }
        Ok(version)
    }

    /// The answer to this offer, and the connection's version or the reason for refusing it.
    pub(crate) fn answer(
        &self,
        cluster: ClusterId,
        versions: Levels,
        threads: usize,
        has_room: bool,
    ) -> (Self, Result<Level, HandshakeError>) {
        let ours = Self::new(cluster, self.thread, versions);
        let (status, reason) = match ours.agree(self) {
            Err(reason @ HandshakeError::Version { .. }) => (REFUSED_VERSION, reason),
            Err(reason) => (REFUSED_CLUSTER, reason),
            Ok(_) if usize::from(self.thread) >= threads => {
                (REFUSED_THREAD, HandshakeError::Thread(self.thread))
            }
            Ok(_) if !has_room => (REFUSED_FULL, HandshakeError::Full),
            Ok(version) => {
                let accepted = Self { version_min: version.0, version_max: version.0, ..ours };
                return (accepted, Ok(version));
            }
        };
        (Self { status, ..ours }, Err(reason))
    }

    /// Returns the connection's version.
    pub(crate) fn check_answer(&self, answer: &Self) -> Result<Level, HandshakeError> {
        let version = self.agree(answer)?;
        match answer.status {
            ACCEPTED => Ok(version),
            REFUSED_THREAD => Err(HandshakeError::Thread(self.thread)),
            REFUSED_FULL => Err(HandshakeError::Full),
            REFUSED_REVOKED => Err(HandshakeError::Revoked),
            other => Err(HandshakeError::Unknown(other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_spread_over_the_threads_of_a_group() {
        let counterparts = |groups, called, threads| {
            let caller =
                |thread| GreetingExtension { thread, groups, ..GreetingExtension::default() };
            [0, 1, 2, 3].map(|thread| caller(thread).counterpart(called, threads))
        };
        assert_eq!(counterparts(0, 2, 4), [2, 2, 2, 2]);
        assert_eq!(counterparts(1, 0, 4), [0, 1, 2, 3]);
        assert_eq!(counterparts(1, 0, 3), [0, 1, 2, 0]);
        assert_eq!(counterparts(2, 1, 5), [1, 3, 1, 3]);
        assert_eq!(counterparts(u32::MAX, 1, 2), [1, 1, 1, 1]);
    }

    #[test]
    fn both_ends_learn_the_version_or_why_they_do_not_connect() {
        use HandshakeError::{Cluster, Full, Thread, Version};
        let (ours, theirs) = (ClusterId(1), ClusterId(2));
        let levels = |min, max| Levels { min: Level(min), max: Level(max) };
        let own = levels(2, 3);
        let offer = |min, max| Greeting::new(ours, 1, levels(min, max));
        let agreed = |version| [Ok(Level(version)), Ok(Level(version))];
        let mismatch = |other| {
            [Version { ours: own, theirs: other }, Version { ours: other, theirs: own }].map(Err)
        };
        let foreign = [Cluster { ours, theirs }, Cluster { ours: theirs, theirs: ours }].map(Err);
        for (offer, has_room, at_callee_and_caller) in [
            (offer(1, 2), true, agreed(2)),
            (offer(1, 9), true, agreed(3)),
            (offer(1, 1), true, mismatch(levels(1, 1))),
            (offer(8, 9), true, mismatch(levels(8, 9))),
            (Greeting::new(theirs, 1, own), true, foreign),
            (Greeting::new(ours, 2, own), true, [Thread(2), Thread(2)].map(Err)),
            (offer(2, 3), false, [Full, Full].map(Err)),
        ] {
            let (answer, at_callee) = offer.answer(ours, own, 2, has_room);
            assert_eq!([at_callee, offer.check_answer(&answer)], at_callee_and_caller);
        }
    }
}
