//! `/ready?repaired`: a storage node's readiness, for whatever restarts nodes one after another.

use std::{collections::BTreeSet, sync::Arc};

use cairn_protocol::{control::Masters, pb};

use super::overview::{Cache, cached};

/// With fewer failure domains, a chunk that has two copies cannot get a third.
const DOMAINS_FOR_REPAIR: usize = 3;

/// Asks the masters whether this node is up, and whether the cluster has finished its repairs.
pub struct RepairCheck {
    node: String,
    masters: Masters,
    status: Cache<Option<Arc<pb::Status>>>,
}

impl RepairCheck {
    pub fn new(node: &str, masters: Masters) -> Self {
        Self { node: node.to_owned(), masters, status: Cache::default() }
    }

    /// Why the node is not ready, if it is not.
    pub async fn not_ready_reason(&self) -> Option<&'static str> {
        let masters = self.masters.clone();
        let ask = async move || masters.call(pb::GetStatus {}).await.ok().map(Arc::new);
        match cached(self.status.clone(), ask).await {
            Some(status) => not_ready_reason(&status, &self.node),
            None => Some("the masters do not answer\n"),
        }
    }
}

fn takes_data(node: &pb::NodeStatus) -> bool {
    let has_disk = node.disks.iter().any(|it| it.state == "up" && it.mode() == pb::Mode::InService);
    node.up && node.mode() == pb::Mode::InService && has_disk
}

/// Readiness waits only for repair that can make progress. If repair lacks a failure domain, the
/// missing node is itself not ready, which stops a rolling restart.
fn not_ready_reason(status: &pb::Status, name: &str) -> Option<&'static str> {
    let serving = || status.nodes.iter().filter(|node| takes_data(node));
    let domains: BTreeSet<_> = serving().map(|node| &node.failure_domain).collect();
    // A node that drains or is in maintenance must be able to finish a restart too.
    let is_up = |node: &pb::NodeStatus| node.up && node.disks.iter().any(|it| it.state == "up");
    let is_repair_deferred =
        status.nodes.iter().any(|it| !it.up && it.mode() == pb::Mode::Maintenance);
    if !status.nodes.iter().any(|node| node.name == name && is_up(node)) {
        Some("the masters have no disk of this node in service\n")
    } else if status.chunks_degraded > status.chunks_unavailable
        && domains.len() >= DOMAINS_FOR_REPAIR
        && !is_repair_deferred
    {
        Some("waiting for repair\n")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readiness_waits_only_for_repair_that_can_progress() {
        for (up, chunks_degraded, chunks_unavailable, ready) in [
            ("abc", 0, 0, "abc"),
            ("abc", 1, 0, ""),
            ("abc", 1, 1, "abc"),
            ("ab", 9, 0, "ab"),
            ("abd", 9, 1, ""),
            ("abcd", 0, 0, "abcd"),
        ] {
            let node = |name: char| pb::NodeStatus {
                name: name.into(),
                failure_domain: name.into(),
                up: up.contains(name),
                disks: vec![pb::DiskStatus { state: "up".into(), ..<_>::default() }],
                ..<_>::default()
            };
            let nodes = "abcd".chars().map(node).collect();
            let status =
                pb::Status { nodes, chunks_degraded, chunks_unavailable, ..<_>::default() };
            let is_ready = |name: &char| not_ready_reason(&status, &name.to_string()).is_none();
            assert_eq!("abcde".chars().filter(is_ready).collect::<String>(), ready, "{up}");
        }
    }

    #[test]
    fn maintenance_and_a_drain_do_not_delay_a_restart() {
        use pb::Mode::{Draining, InService, Maintenance};
        let modes = [InService, InService, InService, Draining, Maintenance];
        let node = |(name, mode): (char, pb::Mode)| pb::NodeStatus {
            name: name.into(),
            failure_domain: name.into(),
            up: mode != Maintenance,
            mode: mode.into(),
            disks: vec![pb::DiskStatus { state: "up".into(), ..<_>::default() }],
            ..<_>::default()
        };
        let nodes = "abcde".chars().zip(modes).map(node).collect();
        let status = pb::Status { nodes, chunks_degraded: 9, ..<_>::default() };
        assert_eq!(
            ["a", "d", "e"].map(|it| not_ready_reason(&status, it).is_none()),
            [true, true, false]
        );
    }
}
