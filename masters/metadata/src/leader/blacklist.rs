//! Keeps work away from servers that are up but slow or failing.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use cairn_protocol::pb;

use crate::{
    ClusterTracker, Committer, Consensus, State, View,
    committer::millis,
    failure::{ApiResult, list_names, sanitize},
    sla::{Complaints, slow_servers},
    state::service::last_blockserver_error,
    stored::{
        self, Event, Role,
        service_change::{AddBan, Change},
    },
};

/// How often the ChunkServers' latencies are compared.
const COMPARE_INTERVAL: Duration = Duration::from_secs(3);

/// Whether the node's BlockServer is up and may be given segments.
fn is_serving(view: &View, node: &str) -> bool {
    view.liveness.is_up(node, Role::Blockserver)
        && view.state.nodes.get(node).is_some_and(|node| view.state.service.takes_segments(node))
}

fn serving<'a>(view: &'a View) -> impl Iterator<Item = &'a str> {
    view.state.nodes.keys().map(String::as_str).filter(|node| is_serving(view, node))
}

/// If most BlockServers are slow, the cause is the load or something they share, and removing
/// one would make it worse. A BlockServer without segments counts only if there is one owner.
fn are_most_healthy(view: &View, complaints: &Complaints) -> bool {
    let (slow, mut healthy): (Vec<_>, Vec<_>) =
        serving(view).partition(|node| complaints.has_complaints(node));
    let owners = view.state.blocks.owners();
    if owners.len() > 1 {
        healthy.retain(|node| owners.contains_key(*node));
    }
    let banned = view.state.service.blacklist.keys();
    let banned = banned.filter(|node| view.state.nodes.process(node, Role::Blockserver).is_some());
    healthy.len() >= slow.len() + banned.count()
}

/// Blacklists the BlockServers that clients complain of, and finds slow ChunkServers.
pub struct Blacklist<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    complaints: RefCell<Complaints>,
    /// The calls to each ChunkServer since latencies were last compared, and when that was.
    served: RefCell<BTreeMap<String, pb::RequestStats>>,
    compared_at: Cell<Duration>,
    /// The ChunkServers that were found slow, and until when that counts.
    slow: RefCell<BTreeMap<String, Duration>>,
}

impl<C: Consensus> Blacklist<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>) -> Self {
        let (complaints, served, slow) = <_>::default();
        let (committer, compared_at) = (cluster.committer.clone(), cluster.committer.now().into());
        Self { committer, cluster, complaints, served, compared_at, slow }
    }

    pub fn note_complaint(&self, node: &str, client: &str, requests: u64, now: Duration) {
        self.complaints.borrow_mut().hear(node, client, requests, now);
    }

    pub fn note_calls(&self, chunkserver: &str, stats: &pb::RequestStats) {
        self.served.borrow_mut().entry(chunkserver.to_owned()).or_default().add(stats);
    }

    /// The BlockServer to blacklist now, and why.
    fn next_offender(&self, view: &View) -> Option<(String, String)> {
        let mut complaints = self.complaints.borrow_mut();
        complaints.expire(view.settings.blacklist_window, view.now, |node| is_serving(view, node));
        let offenders = complaints.offenders(view.settings);
        let (node, clients) = offenders.iter().max_by_key(|(_, clients)| clients.len())?;
        let has_room = view.state.service.blacklist.len() < view.settings.blacklist_max as usize;
        let reason =
            format!("slow or failed I/O, as reported by {}", list_names("client", clients));
        (has_room && are_most_healthy(view, &complaints))
            .then(|| ((*node).to_owned(), sanitize(&reason)))
    }

    /// Updates the list of slow ChunkServers, and returns an event for each new entry.
    fn find_slow_chunkservers(&self, view: &mut View, unix_ms: u64) -> Vec<Event> {
        let View { state, settings, now, .. } = *view;
        let (mut slow, mut events) = (self.slow.borrow_mut(), Vec::new());
        slow.retain(|_, until| now < *until);
        if now >= self.compared_at.get() + COMPARE_INTERVAL {
            self.compared_at.set(now);
            let mut served = self.served.take();
            // Calls to a ChunkServer that has died or just started say nothing of its speed.
            served.retain(|node, _| view.liveness.is_steady(node, Role::Chunkserver));
            for (node, us, usual_us) in slow_servers(&served, settings.slow_chunkserver_latency) {
                if slow.insert(node.clone(), now + settings.slow_chunkserver_for).is_none() {
                    let [took, usual] = [us, usual_us].map(Duration::from_micros);
                    let reason = format!("its calls take {took:.0?}, and others' {usual:.1?}");
                    events.push(Event::new(unix_ms, "slow-chunkserver", node, reason));
                }
            }
        }
        view.monitor.disks.slow_nodes =
            slow.keys().chain(state.service.blacklist.keys()).cloned().collect();
        events
    }

    /// Status sentences on blacklisted and slow nodes.
    pub fn problems(&self, state: &State) -> Vec<String> {
        let banned = state.service.blacklist.iter().map(|(node, stored::Ban { reason, .. })| {
            format!(
                "Node {node} is blacklisted ({reason}); `cairn blacklist remove {node}` ends that."
            )
        });
        let slow = |node| {
            format!(
                "Node {node} is slow, so it gets no new chunks and is read last; see `cairn sla`."
            )
        };
        banned.chain(self.slow.borrow().keys().map(slow)).collect()
    }

    async fn ban(&self, token: u64, node: String, reason: String, span: Duration) -> ApiResult<()> {
        let until_unix_ms = self.committer.unix_ms().saturating_add(millis(span));
        let ban = Some(stored::Ban { reason, until_unix_ms });
        let change = AddBan { node, ban, entries_max: self.committer.settings.blacklist_max };
        self.committer.change_service(token, Change::AddBan(change)).await
    }

    /// Runs every tick: expires bans, blacklists a slow BlockServer, and finds slow ChunkServers.
    pub async fn update(&self) -> ApiResult<()> {
        let unix_ms = self.committer.unix_ms();
        let (expired, offender, events) = self.cluster.update(|view| {
            let expired = !view.state.service.expired_bans(&view.state.nodes, unix_ms).is_empty();
            (expired, self.next_offender(view), self.find_slow_chunkservers(view, unix_ms))
        });
        self.committer.record(events).await?;
        if expired {
            self.committer.change_service(0, Change::ExpireBans(true)).await?;
        }
        if let Some((node, reason)) = offender {
            tracing::warn!(node, "blacklisting a blockserver for {reason}");
            self.ban(0, node, reason, self.committer.settings.blacklist_for).await?;
        }
        Ok(())
    }

    pub async fn list(&self) -> ApiResult<pb::Blacklist> {
        self.committer.confirm().await?;
        let unix_ms = self.committer.unix_ms();
        let entry = |(node, ban): (&String, &stored::Ban)| pb::blacklist::Entry {
            node: node.clone(),
            reason: ban.reason.clone(),
            expires_in_s: ban.until_unix_ms.saturating_sub(unix_ms).div_ceil(1000),
        };
        let entries =
            self.cluster.view(|it| it.state.service.blacklist.iter().map(entry).collect());
        Ok(pb::Blacklist { entries })
    }

    pub async fn add(&self, add: pb::AddToBlacklist) -> ApiResult<pb::Blacklist> {
        self.committer.confirm().await?;
        let node = sanitize(&add.node);
        if self.cluster.view(|view| serving(view).eq([node.as_str()])) {
            return Err(last_blockserver_error(&node));
        }
        let duration = match add.duration_s {
            0 => self.committer.settings.blacklist_for,
            seconds => Duration::from_secs(seconds.into()),
        };
        self.ban(add.token, node, "the operator's choice".to_owned(), duration).await?;
        self.list().await
    }

    pub async fn remove(&self, remove: pb::RemoveFromBlacklist) -> ApiResult<pb::Blacklist> {
        let change = Change::LiftBan(sanitize(&remove.node));
        self.committer.change_service(remove.token, change).await?;
        self.list().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn a_blockserver_is_blacklisted_for_a_time_unless_most_are_slow() {
        for (slow, expected) in [(&["b1"][..], &["b1"][..]), (&["b1", "b2"], &[])] {
            let fixture = Fixture::new(0, 3);
            let blacklist = Blacklist::new(fixture.cluster.clone());
            for _ in 0..3 {
                fixture.run_ms(1000);
                for (node, client) in
                    slow.iter().flat_map(|node| ["x", "y", "z"].map(|it| (node, it)))
                {
                    blacklist.note_complaint(node, client, 9, fixture.committer.now());
                }
            }
            let listed = || {
                at_once(blacklist.update()).unwrap();
                Vec::from_iter(
                    at_once(blacklist.list()).unwrap().entries.into_iter().map(|it| it.node),
                )
            };
            assert_eq!(listed(), expected);
            fixture.log.now.set(fixture.committer.now() + fixture.committer.settings.blacklist_for);
            assert!(listed().is_empty());
        }
    }
}
