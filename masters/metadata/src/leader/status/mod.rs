//! The operator's view: health, and each problem as a sentence with its remedy.

mod findings;
mod nodes;

use std::{collections::BTreeSet, rc::Rc};

use cairn_protocol::pb::{self, status::Health};

use self::{
    findings::{Findings, check_chunks, check_machines, check_service},
    nodes::node_statuses,
};
use super::{
    archive::Archive,
    blacklist::Blacklist,
    forecast::{capacity_forecast, garbage_permille},
    recovery::MetadataRecovery,
    registry::NodeRegistry,
    restore,
    upgrade::Upgrades,
};
use crate::{
    ClusterTracker, Consensus, Member, View,
    committer::Phase,
    failure::{ApiResult, list_names},
};

/// Garbage does not count towards this, since overwrites alone fill a healthy cluster further.
const WARN_FULL_PERMILLE: u64 = 800;
/// From here on writes slow down, however much of it is garbage.
const SLOW_FULL_PERMILLE: u32 = 940;
/// The cluster counts as full from here on: the rest is in pieces too small to count on.
pub const FULL_PERMILLE: u32 = 980;

/// Collects what the other owners know into a status. It keeps nothing, and changes nothing.
pub struct StatusReporter<C> {
    pub cluster: Rc<ClusterTracker<C>>,
    pub registry: Rc<NodeRegistry<C>>,
    pub archive: Rc<Archive<C>>,
    pub recovery: Rc<MetadataRecovery<C>>,
    pub blacklist: Rc<Blacklist<C>>,
    pub upgrades: Rc<Upgrades<C>>,
}

impl<C: Consensus> StatusReporter<C> {
    /// The status as far as this leader knows it now.
    pub fn current(&self, view: &View, members: &[Member], unix_s: u64) -> pb::Status {
        let (mut findings, monitor) = (Findings::default(), &view.monitor);
        if let Some((health, problem, held)) = restore::problem(view) {
            findings.add(health, problem);
            findings.affected.extend(held);
        }
        let clones = self.registry.disk_clones();
        let nodes = node_statuses(view, &clones, members, unix_s, &mut findings);
        check_service(view, &mut findings);
        check_machines(view, &mut findings);
        findings.note(self.archive.problems(view));
        findings.note(clones.problems(view));
        let (chunks_degraded, chunks_unavailable) = check_chunks(view, &mut findings);
        let full_permille = view.full_permille();
        let data_permille = u64::from(full_permille).saturating_sub(garbage_permille(view));
        if data_permille >= WARN_FULL_PERMILLE || full_permille >= SLOW_FULL_PERMILLE {
            let problem = format!(
                "The cluster is {}% full, and writes fail when it is full; add disks, trim, or \
                 delete volumes or snapshots.",
                full_permille / 10
            );
            let health = if full_permille >= FULL_PERMILLE { Health::Degraded } else { Health::Ok };
            findings.add(health, problem);
        }
        let capacity = view.space().nominal_capacity();
        let (forecast, warning) = capacity_forecast(view, capacity.usable_bytes, unix_s);
        findings.note(warning);
        let portable = nodes.iter().filter(|node| node.portable_driver && node.up);
        let portable: BTreeSet<_> = portable.map(|node| node.name.clone()).collect();
        if !portable.is_empty() {
            let problem = format!(
                "The slower portable driver stands in for io_uring on {}; `cairn doctor` there says why.",
                list_names("node", &portable)
            );
            findings.add(Health::Ok, problem);
        }
        findings.note(self.upgrades.problem(view, members));
        findings.note(self.blacklist.problems(view.state));
        if view.state.service.link_rules.iter().any(|rule| rule.tcp) {
            let problem =
                "The operator keeps some links on TCP; `cairn link restore --all` ends that.";
            findings.add(Health::Ok, problem.to_owned());
        }
        findings.note(view.notices().cloned());
        findings.problems.sort_by_key(|&(health, _)| std::cmp::Reverse(health));

        let leader = members.iter().find(|member| member.leads);
        let disks =
            || nodes.iter().flat_map(|n| &n.disks).filter(|d| matches!(&*d.state, "up" | "down"));
        pb::Status {
            health: findings.problems.first().map_or(Health::Ok, |&(health, _)| health).into(),
            problems: findings.problems.into_iter().map(|(_, problem)| problem).collect(),
            cluster: view.state.cluster.id,
            master_leader: leader.map(|it| it.name.clone()).unwrap_or_default(),
            raw_bytes: disks().map(|disk| disk.capacity_bytes).sum(),
            raw_used_bytes: disks().map(|disk| disk.used_bytes.min(disk.capacity_bytes)).sum(),
            usable_bytes: capacity.usable_bytes,
            usable_free_bytes: capacity.free_bytes,
            chunks: view.state.chunks.iter().len() as u64,
            chunks_degraded,
            chunks_unavailable,
            volumes_affected: findings.affected.into_iter().collect(),
            repair_done_bytes: monitor.work.repair_done_bytes,
            repair_left_bytes: monitor.work.repair_left_bytes,
            volumes: view.state.blocks.volumes().len() as u64,
            failovers: view.state.cluster.failovers,
            restoring: view.state.is_restoring(),
            level: view.state.level().into(),
            forecast: Some(forecast),
            nodes,
            masters: Vec::new(),
        }
    }

    /// Waits for the nodes' reports, and puts a metadata recovery before all other problems.
    pub async fn get(&self) -> ApiResult<pb::Status> {
        let committer = &self.cluster.committer;
        let is_serving = committer.phase() == Phase::Serving;
        if is_serving {
            self.cluster.await_reports().await?;
        }
        let (members, unix_s) = (committer.members(), committer.unix_s());
        let mut status = self.cluster.view(|view| self.current(view, &members, unix_s));
        let obstacle = self.recovery.report().obstacle;
        if let Some((first, rest)) = obstacle.split_at_checked(1) {
            status.set_health(Health::Unavailable);
            // Nothing is known of the nodes and chunks yet.
            status.problems.retain(|_| is_serving);
            status.problems.insert(0, format!("{}{rest}.", first.to_uppercase()));
        }
        Ok(status)
    }
}
