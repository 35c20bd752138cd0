//! Keeps work away from servers that are up but slow or failing.

use std::time::Duration;

use cairn_protocol::{VolumeId, pb};
use cairn_security::{Access, Principal};

use super::{Leader, View, status::list_names};
use crate::{
    Consensus,
    failure::{ApiResult, sanitize},
    service::last_blockserver_error,
    sla::slow_servers,
    stored::{
        self, Role,
        service_change::{AddBan, Change},
    },
};

/// How often the ChunkServers' latencies are compared.
const COMPARE_INTERVAL: Duration = Duration::from_secs(3);

impl View<'_> {
    /// A client's complaints count only against the BlockServers of volumes that it holds.
    pub(super) fn apply_io_stats(
        &mut self,
        caller: &Principal,
        holder: &str,
        io_stats: &pb::IoStats,
    ) {
        // A holder chooses its own name, so a client's complaints are counted by its credential.
        let client_name =
            if caller.role == cairn_security::Role::Client { &caller.name } else { holder };
        let blocks = &self.state.blocks;
        let observed = &mut self.soft.io_stats;
        let mut held = Vec::new();
        for pb::io_stats::Volume { id, stats } in &io_stats.volumes {
            let (Ok(volume), Some(stats)) = (blocks.volume(VolumeId(*id)), stats) else {
                continue;
            };
            let access = volume.access(caller);
            if access != Access::None {
                observed.volumes.add(*id, stats);
                observed.totals.add_volume(VolumeId(*id), stats, self.now);
            }
            if access == Access::Write && volume.holder == holder {
                held.push(VolumeId(*id));
            }
        }
        for (node, &requests) in &io_stats.slow_or_failed {
            let serves = |&id: &VolumeId| blocks.segments_of(id).any(|s| s.node == *node);
            if requests > 0 && blocks.owners().contains_key(node) && held.iter().any(serves) {
                observed.complaints.hear(node, client_name, requests, self.now);
            }
        }
    }

    /// The BlockServers that are up and may be given segments.
    fn serving(&self) -> impl Iterator<Item = &str> {
        let nodes = self.state.nodes.values().filter(|node| self.state.takes_segments(node));
        nodes.map(|node| &*node.name).filter(|n| self.soft.liveness.is_up(n, Role::Blockserver))
    }

    /// The BlockServer to blacklist now, and why.
    fn next_to_blacklist(&mut self) -> Option<(String, String)> {
        let Self { state, soft, settings, now } = self;
        soft.io_stats.complaints.expire(settings.blacklist_window, *now, |node| {
            soft.liveness.is_up(node, Role::Blockserver)
                && state.nodes.get(node).is_some_and(|node| state.takes_segments(node))
        });
        let offenders = self.soft.io_stats.complaints.offenders(self.settings);
        let (node, clients) = offenders.iter().max_by_key(|(_, clients)| clients.len())?;
        let has_room = self.state.service.blacklist.len() < self.settings.blacklist_max as usize;
        let reason =
            format!("slow or failed I/O, as reported by {}", list_names("client", clients));
        (has_room && self.are_most_healthy()).then(|| ((*node).to_owned(), sanitize(&reason)))
    }

    /// If most BlockServers are slow, the cause is the load or something they share, and removing
    /// one would make it worse. A BlockServer without segments counts only if there is one owner.
    fn are_most_healthy(&self) -> bool {
        let complaints = &self.soft.io_stats.complaints;
        let (slow, mut healthy): (Vec<_>, Vec<_>) =
            self.serving().partition(|node| complaints.has_complaints(node));
        let owners = self.state.blocks.owners();
        if owners.len() > 1 {
            healthy.retain(|node| owners.contains_key(*node));
        }
        let banned = self.state.service.blacklist.keys();
        let banned = banned.filter(|node| self.state.process(node, Role::Blockserver).is_some());
        healthy.len() >= slow.len() + banned.count()
    }

    /// Updates the list of slow ChunkServers, and returns an event for each new entry.
    fn find_slow_chunkservers(&mut self, unix_ms: u64) -> Vec<stored::Event> {
        let Self { state, soft, settings, now } = self;
        let (observed, mut events) = (&mut soft.io_stats, Vec::new());
        observed.volumes.expire(*now);
        observed.links.expire(*now);
        observed.slow.retain(|_, until| *now < *until);
        if *now >= observed.compared_at + COMPARE_INTERVAL {
            observed.compared_at = *now;
            let mut served = std::mem::take(&mut observed.served);
            // Calls to a ChunkServer that has died or just started say nothing of its speed.
            served
                .retain(|node, _| soft.liveness.is_steady(node, Role::Chunkserver, settings, *now));
            for (node, us, usual_us) in slow_servers(&served, settings.slow_chunkserver_latency) {
                let until = *now + settings.slow_chunkserver_for;
                if observed.slow.insert(node.clone(), until).is_none() {
                    let [took, usual] = [us, usual_us].map(Duration::from_micros);
                    events.push(stored::Event {
                        unix_ms,
                        kind: "slow-chunkserver".to_owned(),
                        node: node.clone(),
                        reason: format!("its calls take {took:.0?}, and others' {usual:.1?}"),
                        ..Default::default()
                    });
                }
            }
        }
        let avoided = observed.slow.keys().chain(state.service.blacklist.keys()).cloned().collect();
        if soft.monitor.slow_nodes != avoided {
            (soft.monitor.slow_nodes, soft.disk_routes.is_current) = (avoided, false);
        }
        events
    }

    fn blacklist(&self, unix_ms: u64) -> pb::Blacklist {
        let entry = |(node, ban): (&String, &stored::Ban)| pb::blacklist::Entry {
            node: node.clone(),
            reason: ban.reason.clone(),
            expires_in_s: ban.until_unix_ms.saturating_sub(unix_ms).div_ceil(1000),
        };
        pb::Blacklist { entries: self.state.service.blacklist.iter().map(entry).collect() }
    }

    /// Status sentences on blacklisted and slow nodes, and on links that are kept on TCP.
    pub(super) fn service_problems(&self) -> Vec<String> {
        let service = &self.state.service;
        let banned = service.blacklist.iter().map(|(node, ban)| {
            format!(
                "Node {node} is blacklisted ({}); `cairn blacklist remove {node}` ends that.",
                ban.reason
            )
        });
        let slow = self.soft.io_stats.slow.keys().map(|node| {
            format!(
                "Node {node} is slow, so it gets no new chunks and is read last; see `cairn sla`."
            )
        });
        let pinned = service.link_rules.iter().any(|rule| rule.tcp).then(|| {
            "The operator keeps some links on TCP; `cairn link restore --all` ends that.".to_owned()
        });
        banned.chain(slow).chain(pinned).collect()
    }
}

impl<C: Consensus> Leader<C> {
    async fn ban(
        &self,
        token: u64,
        node: String,
        reason: String,
        duration: Duration,
    ) -> ApiResult<()> {
        let duration_ms = duration.as_millis().try_into().unwrap_or(u64::MAX);
        let ban = stored::Ban { reason, until_unix_ms: self.unix_ms().saturating_add(duration_ms) };
        let entries_max = self.settings.blacklist_max;
        self.change_service(token, Change::AddBan(AddBan { node, ban: Some(ban), entries_max }))
            .await
    }

    /// Runs every tick: expires bans, blacklists a slow BlockServer, and finds slow ChunkServers.
    pub(super) async fn update_blacklist(&self) -> ApiResult<()> {
        let unix_ms = self.unix_ms();
        let (expired, offender, events) = self.view(|view| {
            let expired = view.state.expired_bans(unix_ms).next().is_some();
            (expired, view.next_to_blacklist(), view.find_slow_chunkservers(unix_ms))
        });
        self.record(events).await?;
        if expired {
            self.change_service(0, Change::ExpireBans(true)).await?;
        }
        if let Some((node, reason)) = offender {
            tracing::warn!(node, "blacklisting a blockserver for {reason}");
            self.ban(0, node, reason, self.settings.blacklist_for).await?;
        }
        Ok(())
    }

    pub(super) async fn get_blacklist(&self) -> ApiResult<pb::Blacklist> {
        self.confirm().await?;
        let unix_ms = self.unix_ms();
        Ok(self.view(|view| view.blacklist(unix_ms)))
    }

    pub(super) async fn add_to_blacklist(
        &self,
        add: pb::AddToBlacklist,
    ) -> ApiResult<pb::Blacklist> {
        self.confirm().await?;
        let node = sanitize(&add.node);
        if self.view(|view| view.serving().eq([node.as_str()])) {
            return Err(last_blockserver_error(&node));
        }
        let duration = match add.duration_s {
            0 => self.settings.blacklist_for,
            seconds => Duration::from_secs(seconds.into()),
        };
        self.ban(add.token, node, "the operator's choice".to_owned(), duration).await?;
        self.get_blacklist().await
    }

    pub(super) async fn remove_from_blacklist(
        &self,
        remove: pb::RemoveFromBlacklist,
    ) -> ApiResult<pb::Blacklist> {
        self.change_service(remove.token, Change::LiftBan(sanitize(&remove.node))).await?;
        self.get_blacklist().await
    }
}
