//! The list of segments that each BlockServer is told to serve, and whether the server has it.

use std::collections::BTreeMap;

use cairn_protocol::{ChunkId, SegmentId, pb};

use crate::{State, state::history::mix, stored::Segment};

/// What this leader has exchanged with a BlockServer.
#[derive(Default)]
struct Session {
    /// The digest in the last reply. When the node echoes it, the reply has arrived.
    digest: u64,
    /// The stamp of the node's segments for which `digest` holds.
    stamp: Option<u64>,
    is_echoed: bool,
}

/// The revisions and digests by which BlockServers notice that their segments have changed.
pub struct Assignments {
    /// Makes digests differ from other leaders'.
    salt: u64,
    /// Added to a segment's revision. It changes when the owner has another chunk to seal or empty.
    offsets: BTreeMap<SegmentId, u64>,
    sessions: BTreeMap<String, Session>,
}

impl Assignments {
    pub fn new(salt: u64) -> Self {
        Self { salt, offsets: BTreeMap::new(), sessions: BTreeMap::new() }
    }

    /// Makes the owners of the chunk's segments ask for those segments again.
    pub fn note_owner_request(&mut self, state: &State, chunk: ChunkId) {
        let referrers = state.chunks.referrers(chunk).iter();
        for segment in referrers.filter_map(|&id| state.blocks.segment(id)) {
            let offset = self.offsets.entry(segment.id()).or_insert(self.salt);
            *offset = mix(*offset, chunk.0);
            if let Some(session) = self.sessions.get_mut(&segment.node) {
                session.stamp = None;
            }
        }
    }

    pub fn revision(&self, segment: &Segment) -> u64 {
        segment.revision.wrapping_add(self.offsets.get(&segment.id()).copied().unwrap_or(0))
    }

    pub fn list(&self, state: &State, node: &str) -> impl Iterator<Item = pb::Assignment> {
        let served = state.blocks.owned_by(node).filter(|s| !state.is_held(s.id()));
        served.map(|segment| pb::Assignment {
            segment: Some(segment.id().into()),
            thread: segment.thread,
            revision: self.revision(segment),
        })
    }

    /// Takes the digest in a node's heartbeat, and returns the digest for the reply.
    pub fn exchange_digests(&mut self, state: &State, node: &str, echoed: u64) -> u64 {
        let stamp = Some(state.blocks.owners().get(node).map_or(0, |owned| owned.stamp));
        let last = self.sessions.get(node);
        let digest = last.filter(|it| it.stamp == stamp).map(|it| it.digest).unwrap_or_else(|| {
            let fields = self.list(state, node).flat_map(|assignment| {
                let key = assignment.segment.unwrap_or_default();
                [key.volume, key.index.into(), assignment.thread.into(), assignment.revision]
            });
            fields.fold(self.salt, mix).max(1)
        });
        let is_echoed = last.is_some_and(|it| it.digest == echoed);
        self.sessions.insert(node.to_owned(), Session { digest, stamp, is_echoed });
        digest
    }

    /// Whether the node got the last reply. If not, some of its reports may be with another leader.
    pub fn is_echoed(&self, node: &str) -> bool {
        self.sessions.get(node).is_some_and(|session| session.is_echoed)
    }

    pub fn forget_removed(&mut self, state: &State) {
        self.offsets.retain(|&id, _| state.blocks.segment(id).is_some());
        self.sessions.retain(|name, _| state.nodes.contains_key(name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::Fixture;

    #[test]
    fn the_digest_changes_with_the_segments_and_with_requests_to_their_owner() {
        let (fixture, mut assignments) = (Fixture::new(3, 1), Assignments::new(7));
        let empty = assignments.exchange_digests(&fixture.log.state.borrow(), "b1", 0);
        assert!(!assignments.is_echoed("b1"));
        let (_, chunk) = fixture.create_with_chunk("v", &[1, 2, 3]);
        let state = fixture.log.state.borrow();
        let first = assignments.exchange_digests(&state, "b1", empty);
        assert!(first != empty && assignments.is_echoed("b1"));
        assert_eq!(assignments.exchange_digests(&state, "b1", empty), first);
        assert!(!assignments.is_echoed("b1"));

        let revisions =
            |it: &Assignments| Vec::from_iter(it.list(&state, "b1").map(|it| it.revision));
        let before = revisions(&assignments);
        assignments.note_owner_request(&state, chunk);
        assert_ne!(revisions(&assignments), before);
        assert_ne!(assignments.exchange_digests(&state, "b1", first), first);
    }
}
