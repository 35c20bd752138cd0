//! What daemons and clients report of their I/O, and the operator's view of it: stats and rules.

mod totals;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use cairn_protocol::{VolumeId, names, pb};
use cairn_security::{Access, Principal};

use self::totals::{Totals, sla_row};
use super::blacklist::Blacklist;
use crate::{
    ClusterTracker, Committer, Consensus, State, View,
    committer::millis,
    failure::{ApiResult, Code, check_name, failure, sanitize},
    sla::RecentStats,
    stored::{self, Event, Role, service_change::Change},
};

/// The limits for one report.
const EVENTS_MAX: usize = 64;
const PEERS_MAX: usize = 128;
const ALERTS_MAX: usize = 16;

fn link_rules(view: &View, concerns: impl Fn(&stored::LinkRule) -> bool) -> pb::LinkRules {
    let service = &view.state.service;
    let rules = service.link_rules.iter().filter(|rule| concerns(rule)).cloned();
    let rules = rules.map(|stored::LinkRule { from, to, tcp }| pb::LinkRule { from, to, tcp });
    pb::LinkRules { generation: service.links_generation, rules: rules.collect() }
}

/// Keeps the reported stats, records the reported events, and commits the rules for links.
pub struct Reports<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    blacklist: Rc<Blacklist<C>>,
    volumes: RefCell<RecentStats<u64>>,
    /// By caller, by called node, and by that node's role.
    links: RefCell<RecentStats<(String, String, &'static str)>>,
    totals: RefCell<Totals>,
    /// The topology stamp at which this cache was built, and node names by address.
    names: RefCell<(Option<u64>, BTreeMap<String, String>)>,
}

impl<C: Consensus> Reports<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, blacklist: Rc<Blacklist<C>>) -> Self {
        let (committer, now) = (cluster.committer.clone(), cluster.committer.now());
        let (volumes, links) = (RecentStats::new(now).into(), RecentStats::new(now).into());
        let (totals, names) = <_>::default();
        Self { committer, cluster, blacklist, volumes, links, totals, names }
    }

    /// Runs every tick.
    pub fn expire(&self) {
        self.volumes.borrow_mut().expire(self.committer.now());
        self.links.borrow_mut().expire(self.committer.now());
    }

    pub fn forget_removed(&self, state: &State) {
        self.totals.borrow_mut().forget_removed(state);
    }

    /// A client's complaints count only against the BlockServers of volumes that it holds.
    pub fn apply_io_stats(&self, view: &View, caller: &Principal, holder: &str, io: &pb::IoStats) {
        // A holder chooses its own name, so a client's complaints are counted by its credential.
        let client_name =
            if caller.role == cairn_security::Role::Client { &caller.name } else { holder };
        let blocks = &view.state.blocks;
        let mut held = Vec::new();
        for pb::io_stats::Volume { id, stats } in &io.volumes {
            let (Ok(volume), Some(stats)) = (blocks.volume(VolumeId(*id)), stats) else {
                continue;
            };
            let access = volume.access(caller);
            if access != Access::None {
                self.volumes.borrow_mut().add(*id, stats);
                self.totals.borrow_mut().add_volume(VolumeId(*id), stats, view.now);
            }
            if access == Access::Write && volume.holder == holder {
                held.push(VolumeId(*id));
            }
        }
        for (node, &requests) in &io.slow_or_failed {
            let serves = |&id: &VolumeId| blocks.segments_of(id).any(|s| s.node == *node);
            if requests > 0 && blocks.owners().contains_key(node) && held.iter().any(serves) {
                self.blacklist.note_complaint(node, client_name, requests, view.now);
            }
        }
    }

    fn name_at(&self, view: &View, address: &str) -> Option<String> {
        let (stamp, names) = &mut *self.names.borrow_mut();
        if stamp.replace(view.state.nodes.topology_stamp) != Some(view.state.nodes.topology_stamp) {
            let nodes = view.state.nodes.values();
            let all =
                nodes.flat_map(|n| n.processes.iter().map(|p| (p.address.clone(), n.name.clone())));
            *names = all.filter(|(address, _)| !address.is_empty()).collect();
        }
        names.get(address).cloned()
    }

    fn apply_report(&self, view: &mut View, report: &pb::Report) {
        let from = &report.node;
        for alert in report.alerts.iter().take(ALERTS_MAX) {
            view.notice(format!("On {from}, {}; see `cairn events`.", sanitize(alert)));
        }
        for link in report.links.iter().filter(|_| view.state.nodes.contains_key(from)) {
            let (Some(to), Some(stats)) = (self.name_at(view, &link.address), &link.stats) else {
                continue;
            };
            if link.chunks && view.state.nodes.process(from, Role::Blockserver).is_some() {
                self.blacklist.note_calls(&to, stats);
            }
            let role = if link.chunks { Role::Chunkserver } else { Role::Blockserver };
            self.totals.borrow_mut().add_calls(&to, role, stats, view.now);
            self.links.borrow_mut().add((from.clone(), to, role.name()), stats);
        }
    }

    fn events_of(&self, view: &View, report: &pb::Report, unix_ms: u64) -> Vec<Event> {
        let record = |event: &pb::Event| {
            let peers = event.peers.iter().take(PEERS_MAX);
            let peers = peers.filter_map(|peer| {
                self.name_at(view, peer)
                    .or_else(|| names::check("node", peer).ok().map(|()| peer.clone()))
            });
            Event {
                unix_ms: unix_ms.saturating_sub(event.age_ms),
                kind: sanitize(&event.kind),
                node: report.node.clone(),
                peers: peers.collect(),
                reason: sanitize(&event.reason),
                token: report.token,
            }
        };
        report.events.iter().take(EVENTS_MAX).map(record).collect()
    }

    /// A deposed leader may answer with old rules, which the node detects by their generation.
    pub async fn report(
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
        let unix_ms = self.committer.unix_ms();
        let events = self.cluster.view(|view| self.events_of(view, &report, unix_ms));
        self.committer.record(events).await?;
        Ok(self.cluster.update(|view| {
            self.apply_report(view, &report);
            link_rules(view, |rule| rule.to.is_empty() || rule.to == report.node)
        }))
    }

    pub async fn set_links(&self, request: pb::SetLinks) -> ApiResult<pb::LinkRules> {
        let rule = request.rule.ok_or_else(|| failure(Code::Invalid, "the request has no rule"))?;
        let rule =
            stored::LinkRule { from: sanitize(&rule.from), to: sanitize(&rule.to), tcp: rule.tcp };
        self.committer.change_service(request.token, Change::SetLinks(rule)).await?;
        Ok(self.cluster.view(|view| link_rules(view, |_| true)))
    }

    /// The stats of the last one to two periods.
    pub async fn sla(&self) -> ApiResult<pb::Sla> {
        self.committer.confirm().await?;
        let (volumes, links) = (self.volumes.borrow(), self.links.borrow());
        let mut sla = self.cluster.view(|view| {
            let rows = volumes.rows().filter_map(|(&id, stats)| {
                Some(sla_row("", &view.state.blocks.volume(VolumeId(id)).ok()?.name, "", stats))
            });
            let span_ms = millis(view.now.saturating_sub(links.since()));
            pb::Sla { span_ms, volumes: rows.collect(), ..<_>::default() }
        });
        let mut nodes = BTreeMap::<_, pb::RequestStats>::new();
        for ((from, to, role), stats) in links.rows() {
            nodes.entry((to, role)).or_default().add(&stats);
            sla.links.push(sla_row(from, to, role, stats));
        }
        sla.nodes = nodes.into_iter().map(|((to, role), sum)| sla_row("", to, role, sum)).collect();
        Ok(sla)
    }

    pub async fn totals(&self) -> ApiResult<pb::Sla> {
        self.committer.confirm().await?;
        Ok(self.cluster.view(|view| self.totals.borrow().report(view.state, view.now)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        sla::tests::uniform_stats,
        tests::fixture::{Fixture, at_once},
    };

    #[test]
    fn a_client_reports_only_its_calls_to_blockservers() {
        for (role, called, events) in [
            (cairn_security::Role::Node, &["b2", "c1"][..], 1),
            (cairn_security::Role::Client, &["b2"], 0),
        ] {
            let fixture = Fixture::new(1, 2);
            let blacklist = Rc::new(Blacklist::new(fixture.cluster.clone()));
            let reports = Reports::new(fixture.cluster.clone(), blacklist);
            let link = |(port, chunks)| pb::report::Link {
                address: format!("127.0.0.1:{port}"),
                chunks,
                stats: Some(uniform_stats(2, 1)),
            };
            let links = [(1, true), (102, false), (999, false)].map(link).into();
            let report = pb::Report {
                node: "b1".into(),
                links,
                events: vec![<_>::default()],
                ..<_>::default()
            };
            at_once(reports.report(&Principal::new(role, "b1"), report)).unwrap();
            for sla in [at_once(reports.sla()), at_once(reports.totals())] {
                assert_eq!(
                    Vec::from_iter(sla.unwrap().nodes.into_iter().map(|it| it.name)),
                    called
                );
            }
            assert_eq!(fixture.committer.read(|state| state.service.events.len()), events);
        }
    }
}
