//! Keeps work away from servers that are up but slow or failing.

use std::time::Duration;

use cairn_protocol::{VolumeId, pb};
use cairn_security::{Access, Principal};

use super::{Leader, View, status::some_of};
use crate::{
    Consensus,
    failure::{Answer, tame},
    service::the_last,
    sla::laggards,
    stored::{
        self, Role,
        service_change::{AddBan, Change},
    },
};

/// How often the ChunkServers' latencies are compared.
const JUDGING_INTERVAL: Duration = Duration::from_secs(3);

impl View<'_> {
    /// A client's complaints count only against the BlockServers of volumes that it holds.
    pub(super) fn absorb_experience(
        &mut self,
        caller: &Principal,
        holder: &str,
        experience: &pb::Experience,
    ) {
        // A holder chooses its own name, so a client's complaints are counted by its credential.
        let voice = if caller.role == cairn_security::Role::Client { &caller.name } else { holder };
        let blocks = &self.state.blocks;
        let observed = &mut self.soft.observed;
        let mut held = Vec::new();
        for pb::experience::Volume { id, figures } in &experience.volumes {
            let (Ok(volume), Some(figures)) = (blocks.volume(VolumeId(*id)), figures) else {
                continue;
            };
            let access = volume.access(caller);
            if access != Access::None {
                observed.volumes.add(*id, figures);
                observed.totals.add_volume(VolumeId(*id), figures, self.now);
            }
            if access == Access::Write && volume.holder == holder {
                held.push(VolumeId(*id));
            }
        }
        for (node, &requests) in &experience.complaints {
            let serves = |&id: &VolumeId| blocks.segments_of(id).any(|s| s.node == *node);
            if requests > 0 && blocks.owners().contains_key(node) && held.iter().any(serves) {
                observed.complaints.hear(node, voice, requests, self.now);
            }
        }
    }

    /// The BlockServers that are up and may be given segments.
    fn serving(&self) -> impl Iterator<Item = &str> {
        let nodes = self.state.nodes.values().filter(|node| self.state.takes_segments(node));
        nodes.map(|node| &*node.name).filter(|n| self.soft.liveness.is_up(n, Role::Blockserver))
    }

    /// The BlockServer to blacklist now, and why.
    fn culprit(&mut self) -> Option<(String, String)> {
        let Self { state, soft, settings, now } = self;
        soft.observed.complaints.age(settings.blacklist_window, *now, |node| {
            soft.liveness.is_up(node, Role::Blockserver)
                && state.nodes.get(node).is_some_and(|node| state.takes_segments(node))
        });
        let accused = self.soft.observed.complaints.accused(self.settings);
        let (node, clients) = accused.iter().max_by_key(|(_, clients)| clients.len())?;
        let has_room = self.state.service.blacklist.len() < self.settings.blacklist_max as usize;
        let reason = format!("slow or failed I/O, as reported by {}", some_of("client", clients));
        (has_room && self.is_trouble_rare()).then(|| ((*node).to_owned(), tame(&reason)))
    }

    /// If most BlockServers are slow, the cause is the load or something they share, and removing
    /// one would make it worse. A BlockServer without segments counts only if there is one owner.
    fn is_trouble_rare(&self) -> bool {
        let complaints = &self.soft.observed.complaints;
        let (troubled, mut calm): (Vec<_>, Vec<_>) =
            self.serving().partition(|node| complaints.is_troubled(node));
        let owners = self.state.blocks.owners();
        if owners.len() > 1 {
            calm.retain(|node| owners.contains_key(*node));
        }
        let banned = self.state.service.blacklist.keys();
        let banned = banned.filter(|node| self.state.process(node, Role::Blockserver).is_some());
        calm.len() >= troubled.len() + banned.count()
    }

    /// Updates the list of slow ChunkServers, and returns an event for each new entry.
    fn judge_chunkservers(&mut self, unix_ms: u64) -> Vec<stored::Event> {
        let Self { state, soft, settings, now } = self;
        let (observed, mut events) = (&mut soft.observed, Vec::new());
        observed.volumes.age(*now);
        observed.links.age(*now);
        observed.slow.retain(|_, until| *now < *until);
        if *now >= observed.judged_at + JUDGING_INTERVAL {
            observed.judged_at = *now;
            let mut served = std::mem::take(&mut observed.served);
            // Calls to a ChunkServer that has died or just started say nothing of its speed.
            served
                .retain(|node, _| soft.liveness.is_steady(node, Role::Chunkserver, settings, *now));
            for (node, us, usual_us) in laggards(&served, settings.slow_chunkserver_latency) {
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
        let shunned = observed.slow.keys().chain(state.service.blacklist.keys()).cloned().collect();
        if soft.monitor.slow_nodes != shunned {
            (soft.monitor.slow_nodes, soft.disk_routes.is_current) = (shunned, false);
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
    pub(super) fn service_remarks(&self) -> Vec<String> {
        let service = &self.state.service;
        let banned = service.blacklist.iter().map(|(node, ban)| {
            format!(
                "Node {node} is blacklisted ({}); `cairn blacklist remove {node}` ends that.",
                ban.reason
            )
        });
        let slow = self.soft.observed.slow.keys().map(|node| {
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
    async fn ban(&self, token: u64, node: String, reason: String, term: Duration) -> Answer<()> {
        let term_ms = term.as_millis().try_into().unwrap_or(u64::MAX);
        let ban = stored::Ban { reason, until_unix_ms: self.unix_ms().saturating_add(term_ms) };
        let entries_max = self.settings.blacklist_max;
        self.change_service(token, Change::AddBan(AddBan { node, ban: Some(ban), entries_max }))
            .await
    }

    /// Runs every tick: expires bans, blacklists a slow BlockServer, and finds slow ChunkServers.
    pub(super) async fn police(&self) -> Answer<()> {
        let unix_ms = self.unix_ms();
        let (lapsed, culprit, events) = self.view(|view| {
            let lapsed = view.state.lapsed_bans(unix_ms).next().is_some();
            (lapsed, view.culprit(), view.judge_chunkservers(unix_ms))
        });
        self.record(events).await?;
        if lapsed {
            self.change_service(0, Change::ExpireBans(true)).await?;
        }
        if let Some((node, reason)) = culprit {
            tracing::warn!(node, "blacklisting a blockserver for {reason}");
            self.ban(0, node, reason, self.settings.blacklist_for).await?;
        }
        Ok(())
    }

    pub(super) async fn get_blacklist(&self) -> Answer<pb::Blacklist> {
        self.confirm().await?;
        let unix_ms = self.unix_ms();
        Ok(self.view(|view| view.blacklist(unix_ms)))
    }

    pub(super) async fn add_to_blacklist(&self, add: pb::AddToBlacklist) -> Answer<pb::Blacklist> {
        self.confirm().await?;
        let node = tame(&add.node);
        if self.view(|view| view.serving().eq([node.as_str()])) {
            return Err(the_last(&node));
        }
        let term = match add.duration_s {
            0 => self.settings.blacklist_for,
            seconds => Duration::from_secs(seconds.into()),
        };
        self.ban(add.token, node, "the operator's choice".to_owned(), term).await?;
        self.get_blacklist().await
    }

    pub(super) async fn remove_from_blacklist(
        &self,
        remove: pb::RemoveFromBlacklist,
    ) -> Answer<pb::Blacklist> {
        self.change_service(remove.token, Change::LiftBan(tame(&remove.node))).await?;
        self.get_blacklist().await
    }
}
