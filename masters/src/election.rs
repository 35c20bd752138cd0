//! Deciding when to campaign for leadership.
//!
//! openraft 0.9 has no pre-vote, so a master that had been paused or cut off would depose a healthy
//! leader on its return. Here a master probes the others first, and raises the term only if it can
//! win.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use cairn_masters_client::proto::ProbeReply;
use futures_util::future::join_all;
use openraft::ServerState;

use crate::{
    codec::{Membership, RaftMetrics, is_quorum, last_log},
    metrics,
    node::MasterNode,
};

/// A master votes for no one else until its leader has been silent for this long.
pub const LEASE: Duration = Duration::from_millis(700);
/// The election timeout, drawn anew each time: a master probes the others once the leader has been
/// silent for this long.
const TIMEOUT_MS: std::ops::Range<u64> = 900..1200;
/// A leader that answers probes but sends no heartbeats is waiting for its disk. The others wait
/// this long before they campaign.
const BUSY_LEADER_GRACE: Duration = Duration::from_secs(5);
/// A master that is short of space waits this long before it campaigns, so that another can win.
const FULL_MASTER_DELAY: Duration = Duration::from_secs(3);
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);

/// A group's only voter campaigns at once, since it has no leader to wait for.
pub async fn campaign_if_alone(node: &MasterNode) {
    let id = node.id;
    let is_due = node.raft.with_raft_state(move |raft| {
        raft.membership_state.effective().voter_ids().eq([id])
            && raft.server_state == ServerState::Follower
    });
    if is_due.await == Ok(true) {
        node.raft.trigger().elect().await.ok();
    }
}

pub async fn campaign_when_needed(node: &MasterNode) -> Infallible {
    loop {
        let timeout = Duration::from_millis(fastrand::u64(TIMEOUT_MS));
        let RaftMetrics { state, membership_config: group, .. } = node.metrics.borrow().clone();
        if state == ServerState::Leader {
            *node.heard_leader_at.lock() = Instant::now();
        }
        if let Some(left) = timeout.checked_sub(node.leader_silence()) {
            tokio::time::sleep(left).await;
            if node.leader_silence() < timeout || state == ServerState::Leader {
                continue;
            }
        }
        let should_defer = node.space.is_full() && node.leader_silence() < FULL_MASTER_DELAY;
        if group.voter_ids().any(|id| id == node.id) && node.may_campaign() && !should_defer {
            let others = group.nodes().filter(|(id, _)| **id != node.id);
            let probes = others.map(|(&id, peer)| async move {
                let answer =
                    node.peers.channels.probe(&node.peers.address(id, peer), PROBE_TIMEOUT).await;
                answer.ok().filter(|probed| probed.id == id)
            });
            let answers: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
            if should_campaign(&node.probe_reply(), &answers, group.membership()) {
                tracing::info!("no leader for {:.1?}; starting an election", node.leader_silence());
                metrics::ELECTIONS.inc();
                // A failure of Raft itself is reported by the task that watches its metrics.
                node.raft.trigger().elect().await.ok();
                tokio::time::sleep(LEASE).await;
            }
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(100..300))).await;
    }
}

fn should_campaign(me: &ProbeReply, others: &[ProbeReply], group: &Membership) -> bool {
    let silence = |probed: &ProbeReply| Duration::from_millis(probed.silence_ms);
    if me.leads || (others.iter().any(|other| other.leads) && silence(me) < BUSY_LEADER_GRACE) {
        return false;
    }
    // This master could win without the longest log. But if the majority's directories were
    // reverted, the longest log holds committed entries, so let its master campaign first.
    let is_further = |other: &ProbeReply| !other.leads && last_log(other) > last_log(me);
    if others.iter().any(is_further) && silence(me) < BUSY_LEADER_GRACE {
        return false;
    }
    let willing = (others.iter().chain([me]))
        .filter(|voter| !voter.leads && silence(voter) > LEASE && last_log(voter) <= last_log(me));
    // A leader that was paused while another came and went still believes that it leads, and is
    // deposed only by a higher term.
    let stale = others.iter().filter(|other| other.leads && !other.serving);
    let supporters: Vec<_> = willing.chain(stale).map(|voter| voter.id).collect();
    is_quorum(group, |id| supporters.contains(&id))
}

#[cfg(test)]
mod tests {
    use cairn_masters_client::proto;

    use super::*;

    fn master(id: u64, silence_ms: u64, index: u64) -> ProbeReply {
        let last_log = Some(proto::LogId { term: 1, node: 3, index });
        ProbeReply { id, silence_ms, last_log, ..ProbeReply::default() }
    }

    #[test]
    fn a_master_campaigns_only_if_it_can_win() {
        let group = Membership::new(vec![[1, 2, 3].into()], ());
        let leader = ProbeReply { leads: true, serving: true, ..master(3, 0, 5) };
        let stale = ProbeReply { serving: false, ..leader.clone() };
        for (case, silence_ms, others, expected) in [
            ("the leader is gone", 1000, vec![master(2, 900, 5)], true),
            ("cut off from all", 9000, vec![], false),
            ("only this one is cut off", 9000, vec![master(2, 100, 5)], false),
            ("the other knows more", 1000, vec![master(2, 900, 6)], false),
            ("a third knows more", 1000, vec![master(2, 900, 5), master(3, 900, 6)], false),
            ("the third does not campaign", 6000, vec![master(2, 900, 5), master(3, 900, 6)], true),
            ("a heartbeat has just come", 10, vec![master(2, 900, 5)], false),
            ("the leader is busy", 1000, vec![master(2, 900, 5), leader.clone()], false),
            ("the leader is stuck", 6000, vec![master(2, 6000, 5), leader], true),
            ("the leader is stale", 6000, vec![stale], true),
        ] {
            assert_eq!(
                should_campaign(&master(1, silence_ms, 5), &others, &group),
                expected,
                "{case}"
            );
        }
    }
}
