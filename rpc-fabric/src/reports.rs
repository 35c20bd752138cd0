//! Collects a process's link events, stats and NIC alerts, and reports them to the masters.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_protocol::control::Masters;
use cairn_protocol::pb;
use cairn_protocol::stats::Meter;
use cairn_reactor::{Instant, next_tick, now, random, sleep, sleep_until};

use crate::sync::lock;
use crate::{RdmaConfig, TransportPolicy};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The most events in one report. Further events are only counted.
const EVENTS_MAX: usize = 32;
const PEERS_MAX: usize = 128;
const ACTIVE_PEERS_MAX: usize = 4096;

/// Holds what the next report to the masters will say. Any thread may add to it. It takes a lock,
/// so calls only record into the meters that it hands out.
#[derive(Default)]
pub struct ReportBuffer(Mutex<State>);

#[derive(Default)]
struct State {
    events: Vec<(Instant, pb::Event)>,
    events_dropped: u64,
    alerts: Vec<String>,
    /// Keyed by the peer's address, and by whether the calls go to its ChunkServer.
    meters: Vec<((SocketAddr, bool), Arc<Meter>)>,
    stats: BTreeMap<(SocketAddr, bool), pb::RequestStats>,
    activity: [BTreeMap<String, u64>; RdmaConfig::PORTS_MAX],
}

impl State {
    fn read_meters(&mut self) {
        self.meters.retain(|(key, meter)| {
            let in_use = Arc::strong_count(meter) > 1;
            meter.take().inspect(|more| self.stats.entry(*key).or_default().add(more));
            in_use
        });
    }
}

impl ReportBuffer {
    /// Records an event for `cairn events`. Events of one kind and reason in a report are merged.
    pub fn record(&self, kind: &str, peers: impl IntoIterator<Item = String>, reason: &str) {
        let state = &mut *lock(&self.0);
        let mut peers: Vec<_> = peers.into_iter().take(PEERS_MAX).collect();
        // Merging must not move an event ahead of another event about the same peers.
        for (_, event) in state.events.iter_mut().rev() {
            let has_room = event.peers.len() + peers.len() <= PEERS_MAX;
            if event.kind == kind && event.reason == reason && has_room {
                peers.retain(|peer| !event.peers.contains(peer));
                return event.peers.extend(peers);
            }
            if peers.is_empty() || peers.iter().any(|peer| event.peers.contains(peer)) {
                break;
            }
        }
        if state.events.len() >= EVENTS_MAX {
            state.events_dropped += 1;
            return;
        }
        let (kind, reason) = (kind.to_owned(), reason.to_owned());
        state.events.push((now(), pb::Event { kind, peers, reason, ..Default::default() }));
    }

    /// Replaces the NIC alerts that `cairn status` shows for this node.
    pub fn set_alerts(&self, alerts: Vec<String>) {
        lock(&self.0).alerts = alerts;
    }

    /// The peers whose links have used `port` since the last call. Each has a count of late calls,
    /// late probes and channel failures.
    pub fn take_activity(&self, port: usize) -> BTreeMap<String, u64> {
        std::mem::take(&mut lock(&self.0).activity[port])
    }

    pub(crate) fn note_activity(&self, port: usize, peer: &str, was_late: bool) {
        let peers = &mut lock(&self.0).activity[port];
        if let Some(late_count) = peers.get_mut(peer) {
            *late_count += u64::from(was_late);
        } else if peers.len() < ACTIVE_PEERS_MAX {
            peers.insert(peer.to_owned(), was_late.into());
        }
    }

    pub(crate) fn meter(&self, peer: SocketAddr, chunks: bool) -> Arc<Meter> {
        let (mut state, meter) = (lock(&self.0), Arc::<Meter>::default());
        // A process that sends no reports must still drop the meters of its old links.
        if state.meters.len() == state.meters.capacity() {
            state.read_meters();
        }
        state.meters.push(((peer, chunks), meter.clone()));
        meter
    }

    fn take_events(&self) -> Vec<(Instant, pb::Event)> {
        let mut state = lock(&self.0);
        let mut events = std::mem::take(&mut state.events);
        if let dropped @ 1.. = std::mem::take(&mut state.events_dropped) {
            let reason = format!("{dropped} further events are only in the node's log");
            events.push((now(), pb::Event { kind: "more".into(), reason, ..Default::default() }));
        }
        events
    }

    fn take_report(&self) -> pb::Report {
        let mut state = lock(&self.0);
        state.read_meters();
        let links = std::mem::take(&mut state.stats).into_iter().map(|((peer, chunks), sum)| {
            pb::report::Link { address: peer.to_string(), chunks, stats: Some(sum) }
        });
        pb::Report { links: links.collect(), alerts: state.alerts.clone(), ..Default::default() }
    }

    /// Sends `node`'s reports for ever, and gives `policy` the rules from the replies.
    pub(crate) async fn send_all(&self, node: &str, masters: &Masters, policy: &TransportPolicy) {
        let aged = |(at, event): &(Instant, pb::Event)| pb::Event {
            age_ms: at.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            ..event.clone()
        };
        let (mut unsent, mut token) = (Vec::new(), 0);
        loop {
            if unsent.is_empty() {
                (unsent, token) = (self.take_events(), random().max(1));
            }
            let events = unsent.iter().map(aged).collect();
            let report = pb::Report { node: node.into(), token, events, ..self.take_report() };
            match masters.call(report).await {
                Ok(rules) => {
                    unsent.clear();
                    policy.set_rules(rules);
                    sleep_until(next_tick(REPORT_INTERVAL)).await;
                }
                Err(error) => {
                    tracing::debug!(%error, "the masters did not take a report");
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_events_are_merged_but_never_out_of_order_and_a_flood_is_counted() {
        let reports = ReportBuffer::default();
        for (kind, peer) in [("off", "a"), ("off", "a"), ("on", "a"), ("off", "b"), ("off", "a")] {
            reports.record(kind, [peer.to_owned()], "");
        }
        let shown =
            |(_, event): (Instant, pb::Event)| format!("{} {}", event.kind, event.peers.concat());
        assert!(reports.take_events().into_iter().map(shown).eq(["off ab", "on a", "off a"]));
        (0..100).for_each(|nth| reports.record("off", [], &nth.to_string()));
        assert!(reports.take_events()[EVENTS_MAX].1.reason.starts_with("68 further"));
    }
}
