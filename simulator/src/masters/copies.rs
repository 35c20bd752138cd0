//! Checks that a new chunk lacks a replica only while too few failure domains are up.
//!
//! The check uses only the leader's requests and replies, not the leader's own view of the nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use cairn_metadata::Settings;
use cairn_protocol::{
    Level,
    pb::{self, reply::Body as Reply, request::Body as Request},
};
use cairn_reactor::{Instant, now};

/// An allocation must count a node as up once it has sent heartbeats for this long.
const SETTLE_TIME: Duration = Duration::from_millis(300);

/// An unbroken series of answered heartbeats with the same working disks.
struct Uptime {
    address: SocketAddr,
    since: Instant,
    last: Instant,
    disks: Vec<u64>,
}

/// What the check remembers of a request until its reply.
pub enum Call {
    Heartbeat { node: String, address: SocketAddr, disks: Vec<u64>, arrived: Instant },
    Allocation { failing: Vec<u64>, arrived: Instant },
    Conversion,
}

/// Tracks which nodes are up, and checks each allocation against them.
#[derive(Default)]
pub struct CopyCheck {
    nodes: BTreeMap<String, Uptime>,
    /// When a connection to each address was last refused.
    refusals: BTreeMap<SocketAddr, Instant>,
    /// The allocations seen, by volume, index, epoch and serial. A retry gets the earlier chunk.
    updates: BTreeSet<(u64, u32, u64, u64)>,
    /// How many changes of redundancy are under way, and when the last one ended.
    conversions: (u32, Option<Instant>),
}

impl CopyCheck {
    pub fn note_election(&mut self) {
        self.nodes.clear();
        self.conversions.0 = 0;
    }

    /// Records that connections to these addresses were refused.
    pub fn note_refusals(&mut self, addresses: &[SocketAddr]) {
        self.refusals.extend(addresses.iter().map(|&address| (address, now())));
    }

    pub fn note_request(&mut self, request: &pb::Request) -> Option<Call> {
        match request.body.as_ref()? {
            // A node that is stopping gets no new chunks.
            Request::ChunkHeartbeat(pb::ChunkHeartbeat { node: Some(node), .. })
                if node.departing =>
            {
                self.nodes.remove(&node.name);
                None
            }
            Request::ChunkHeartbeat(heartbeat) => {
                let working = heartbeat.disks.iter().filter(|disk| disk.failure.is_empty());
                let (node, disks) = (heartbeat.node.as_ref()?, working.map(|it| it.id).collect());
                let address = node.address.parse().ok()?;
                Some(Call::Heartbeat { node: node.name.clone(), address, disks, arrived: now() })
            }
            Request::UpdateSegment(update) => {
                let (segment, allocate) = (update.segment?, update.allocate.as_ref()?);
                // Release 0.1.0 does not say which of the disks that it avoids are failing.
                let is_first =
                    request.release.as_ref().is_none_or(|it| it.levels().max == Level::FIRST);
                let failing = if is_first { &allocate.avoid } else { &allocate.failing }.clone();
                let key = (segment.volume, segment.index, update.epoch, update.serial);
                self.updates.insert(key).then(|| Call::Allocation { failing, arrived: now() })
            }
            Request::RemoveNode(removal) => {
                self.nodes.remove(&removal.node);
                None
            }
            Request::SetVolume(change) if change.redundancy.is_some() => {
                self.conversions.0 += 1;
                Some(Call::Conversion)
            }
            _ => None,
        }
    }

    /// Checks a reply of the current leader, and returns the violation if there is one.
    pub fn check(&mut self, call: Call, reply: &pb::Reply, settings: &Settings) -> Option<String> {
        let limit = settings.blockserver_unreachable_after.min(settings.chunkserver_down_after);
        let is_unbroken = |uptime: &Uptime| {
            uptime.last.elapsed() < limit && self.refusals.get(&uptime.address) < Some(&uptime.last)
        };
        match (call, reply.body.as_ref()?) {
            (
                Call::Heartbeat { node, address, mut disks, arrived },
                Reply::ChunkDirectives(directives),
            ) => {
                disks.retain(|disk| !directives.unused_disks.contains(disk));
                let earlier = self.nodes.remove(&node);
                let earlier = earlier.filter(|it| is_unbroken(it) && it.disks == disks);
                let since =
                    earlier.filter(|_| !directives.send_inventory).map_or(now(), |it| it.since);
                self.nodes.insert(node, Uptime { address, since, last: arrived, disks });
                None
            }
            (Call::Conversion, _) => {
                self.conversions = (self.conversions.0.saturating_sub(1), Some(now()));
                None
            }
            // The chunk may have been placed for the earlier redundancy.
            (Call::Allocation { arrived, .. }, _)
                if self.conversions.0 > 0 || self.conversions.1 >= Some(arrived) =>
            {
                None
            }
            (Call::Allocation { failing, arrived }, Reply::SegmentUpdated(updated)) => {
                let chunk = updated.allocated.as_ref().filter(|chunk| chunk.group.is_none())?;
                let is_up = |it: &&Uptime| {
                    is_unbroken(it)
                        && it.since + SETTLE_TIME <= arrived
                        && it.disks.iter().any(|disk| !failing.contains(disk))
                };
                let (copies, up) = (chunk.disks.len(), self.nodes.values().filter(is_up).count());
                (copies < up.min(chunk.copies as usize)).then(|| {
                    format!("chunk {:x} gets {copies} copies while {up} domains are up", chunk.id)
                })
            }
            _ => None,
        }
    }
}
