//! What daemons report of their links, and the operator's view of the links: stats and rules.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::{VolumeId, names, pb};
use cairn_security::Principal;

use super::{Leader, View, totals::Totals};
use crate::{
    Consensus,
    failure::{ApiResult, Code, check_name, failure, sanitize},
    sla::{Complaints, RecentStats},
    stored::{self, command::Action, service_change::Change},
};

/// The limits for one report.
const EVENTS_MAX: usize = 64;
const PEERS_MAX: usize = 128;
const ALERTS_MAX: usize = 16;

/// The soft state that concerns the quality of service.
pub struct ReportedStats {
    pub volumes: RecentStats<u64>,
    /// By caller, by called node, and by whether the calls went to its ChunkServer.
    pub links: RecentStats<(String, String, bool)>,
    pub complaints: Complaints,
    pub totals: Totals,
    /// The calls to each ChunkServer since latencies were last compared, and when that was.
    pub served: BTreeMap<String, pb::RequestStats>,
    pub compared_at: Duration,
    /// The ChunkServers that were found slow, and until when that counts.
    pub slow: BTreeMap<String, Duration>,
    /// The topology stamp at which this cache was built, and node names by address.
    names: (Option<u64>, BTreeMap<String, String>),
}

impl ReportedStats {
    pub fn new(now: Duration) -> Self {
        Self {
            volumes: RecentStats::new(now),
            links: RecentStats::new(now),
            complaints: Complaints::default(),
            totals: Totals::default(),
            served: BTreeMap::new(),
            compared_at: now,
            slow: BTreeMap::new(),
            names: (None, BTreeMap::new()),
        }
    }
}

impl View<'_> {
    fn name_at(&mut self, address: &str) -> Option<String> {
        let (stamp, names) = &mut self.soft.io_stats.names;
        if stamp.replace(self.state.topology_stamp) != Some(self.state.topology_stamp) {
            let nodes = self.state.nodes.values();
            let all =
                nodes.flat_map(|n| n.processes.iter().map(|p| (p.address.clone(), n.name.clone())));
            *names = all.filter(|(address, _)| !address.is_empty()).collect();
        }
        names.get(address).cloned()
    }

    fn apply_report(&mut self, report: &pb::Report) {
        let from = &report.node;
        for alert in report.alerts.iter().take(ALERTS_MAX) {
            self.notice(format!("On {from}, {}; see `cairn events`.", sanitize(alert)));
        }
        for link in report.links.iter().filter(|_| self.state.nodes.contains_key(from)) {
            let (Some(to), Some(stats)) = (self.name_at(&link.address), &link.stats) else {
                continue;
            };
            let observed = &mut self.soft.io_stats;
            if link.chunks && self.state.process(from, stored::Role::Blockserver).is_some() {
                observed.served.entry(to.clone()).or_default().add(stats);
            }
            observed.totals.add_calls(&to, link.chunks, stats, self.now);
            observed.links.add((from.clone(), to, link.chunks), stats);
        }
    }

    fn events_of(&mut self, report: &pb::Report, unix_ms: u64) -> Vec<stored::Event> {
        let mut record = |event: &pb::Event| {
            let peers = event.peers.iter().take(PEERS_MAX);
            let peers = peers.filter_map(|peer| {
                self.name_at(peer)
                    .or_else(|| names::check("node", peer).ok().map(|()| peer.clone()))
            });
            stored::Event {
                unix_ms: unix_ms.saturating_sub(event.age_ms),
                kind: sanitize(&event.kind),
                node: report.node.clone(),
                peers: peers.collect(),
                reason: sanitize(&event.reason),
                token: report.token,
            }
        };
        report.events.iter().take(EVENTS_MAX).map(&mut record).collect()
    }

    fn link_rules(&self, concerns: impl Fn(&stored::LinkRule) -> bool) -> pb::LinkRules {
        let service = &self.state.service;
        let rules = service.link_rules.iter().filter(|rule| concerns(rule)).cloned();
        let rules = rules.map(|stored::LinkRule { from, to, tcp }| pb::LinkRule { from, to, tcp });
        pb::LinkRules { generation: service.links_generation, rules: rules.collect() }
    }

    fn sla(&self) -> pb::Sla {
        let observed = &self.soft.io_stats;
        let row = |from: &str, name: &str, role: &str, stats| pb::sla::Row {
            from: from.to_owned(),
            name: name.to_owned(),
            role: role.to_owned(),
            stats: Some(stats),
            as_of_ms: 0,
        };
        let volumes = observed.volumes.rows().filter_map(|(&id, stats)| {
            Some(row("", &self.state.blocks.volume(VolumeId(id)).ok()?.name, "", stats))
        });
        let (mut links, mut nodes) = (Vec::new(), BTreeMap::<_, pb::RequestStats>::new());
        for ((from, to, chunks), stats) in observed.links.rows() {
            let role = if *chunks { "chunkserver" } else { "blockserver" };
            nodes.entry((to, role)).or_default().add(&stats);
            links.push(row(from, to, role, stats));
        }
        let span = self.now.saturating_sub(observed.links.since());
        pb::Sla {
            span_ms: span.as_millis().try_into().unwrap_or(u64::MAX),
            volumes: volumes.collect(),
            links,
            nodes: nodes.into_iter().map(|((to, role), sum)| row("", to, role, sum)).collect(),
        }
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) fn unix_ms(&self) -> u64 {
        self.consensus.unix_time().as_millis().try_into().unwrap_or(u64::MAX)
    }

    pub(super) async fn change_service(&self, token: u64, change: Change) -> ApiResult<()> {
        let command = stored::ServiceChange { unix_ms: self.unix_ms(), change: Some(change) };
        self.commit_once(token, Action::ServiceChange(command)).await.map(drop)
    }

    pub(super) async fn record(&self, events: Vec<stored::Event>) -> ApiResult<()> {
        if events.is_empty() {
            return Ok(());
        }
        self.change_service(0, Change::Record(stored::service_change::Events { events })).await
    }

    /// A deposed leader may answer with old rules, which the node detects by their generation.
    pub(super) async fn report(
        &self,
        caller: &Principal,
        mut report: pb::Report,
    ) -> ApiResult<pb::LinkRules> {
        check_name("node", &report.node)?;
        // A gateway with a client's credential may report only its calls to BlockServers. Those
        // stats are not stored, and no decision depends on them.
        if caller.role != cairn_security::Role::Node {
            report.links.retain(|link| !link.chunks);
            (report.events, report.alerts) = (Vec::new(), Vec::new());
        }
        let unix_ms = self.unix_ms();
        self.record(self.view(|view| view.events_of(&report, unix_ms))).await?;
        Ok(self.view(|view| {
            view.apply_report(&report);
            view.link_rules(|rule| rule.to.is_empty() || rule.to == report.node)
        }))
    }

    pub(super) async fn set_links(&self, request: pb::SetLinks) -> ApiResult<pb::LinkRules> {
        let rule = request.rule.ok_or_else(|| failure(Code::Invalid, "the request has no rule"))?;
        let rule =
            stored::LinkRule { from: sanitize(&rule.from), to: sanitize(&rule.to), tcp: rule.tcp };
        self.change_service(request.token, Change::SetLinks(rule)).await?;
        Ok(self.view(|view| view.link_rules(|_| true)))
    }

    pub(super) async fn sla(&self) -> ApiResult<pb::Sla> {
        self.confirm().await?;
        Ok(self.view(|view| view.sla()))
    }
}
