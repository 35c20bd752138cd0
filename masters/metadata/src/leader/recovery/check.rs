//! Decides whether the masters may go on from a state, and with which generation.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    ClusterId, DiskId,
    pb::{self, metadata_recovery::Phase as Stage},
};

use super::evidence::{ArchiveDisk, ArchiveReport, Evidence, StateSummary, weigh_reports};
use crate::{
    Committer, Consensus, State, failure::list_names, leader::archive::directives::idle,
    state::history::generation_of,
};

/// How long the leader waits for disks that it does not need, after the last new disk reported.
const GRACE: Duration = Duration::from_secs(1);
/// A disk that has not stored a promise after this long probably cannot.
const PROMISE_TIMEOUT: Duration = Duration::from_secs(5);
/// Masters that go on without enough disks skip the numbers that those disks may have seen.
const DOUBTFUL_GENERATIONS: u64 = 1024;

/// The generation with which the masters go on, and how safe that is.
pub struct RecoveryDecision {
    pub generation: u64,
    pub is_doubtful: bool,
    /// The state is known or likely to be out of date, so its volumes are held.
    pub holds: bool,
    pub without_disks: Vec<u64>,
}

/// The progress of a check against the archive, and the operator's choices for it.
#[derive(Default)]
pub struct Check {
    /// Another cluster, which blank masters have been told to adopt.
    pub cluster: Option<ClusterId>,
    /// A position that a disk has reported, ahead of the masters' own.
    pub position_ahead: u64,
    /// At level 1, a heartbeat from any known disk shows whether the level has since been raised.
    pub awaits_heartbeat: bool,
    /// The operator has said to go on, without these nodes.
    pub is_forced: bool,
    pub without: BTreeSet<String>,
    /// Why the last archive that could not be replayed could not.
    pub replay_error: String,
    pub report: pb::MetadataRecovery,
    /// The disks whose reports count, and the generation that they are to promise.
    members: BTreeSet<DiskId>,
    promise: Option<(u64, Evidence)>,
    /// When the disks were first asked for that generation.
    promise_asked: Duration,
    /// The disks did not promise in time, and the operator has said to go on.
    skips_promise: bool,
}

impl Check {
    pub fn set_stage(&mut self, stage: Stage, obstacle: &str) {
        self.report.set_phase(stage);
        self.report.obstacle = obstacle.to_owned();
    }

    /// Asks a disk for its promise, or tells a disk that is of no use to stay idle.
    pub fn directives(&self, sync: &pb::SyncArchive) -> Option<pb::ArchiveDirectives> {
        let (disk, summary) = (DiskId(sync.disk), sync.summary.unwrap_or_default());
        match &self.promise {
            Some((promised, evidence))
                if evidence.is_confirming(disk) && summary.promised < *promised =>
            {
                let store = vec![pb::ArchiveRecord { promised: *promised, ..<_>::default() }];
                Some(pb::ArchiveDirectives { store, ..<_>::default() })
            }
            _ => (summary.head.is_none() && !self.members.contains(&disk)).then(idle),
        }
    }

    /// `None` while the masters have to wait, or the disks have yet to promise.
    pub fn decide(
        &mut self,
        committer: &Committer<impl Consensus>,
        reports: &BTreeMap<DiskId, ArchiveReport>,
        state: &StateSummary,
        from_disks: bool,
        quiet: Duration,
    ) -> Option<RecoveryDecision> {
        let mut evidence = weigh_reports(state, reports, &self.without);
        evidence.is_outdated |= state.sets[0].is_empty() && self.position_ahead > state.position;
        self.members = state.sets.iter().flatten().map(|it| it.disk).collect();
        let obstacle = if self.cluster.is_some() && !from_disks {
            format!(
                "no disk has shown a usable archive{}; start the storage nodes",
                self.replay_error
            )
        } else if evidence.must_wait {
            format!(
                "the masters cannot tell whether their state is the latest until they hear more of \
                 {}; start them, or if they are gone for good run `cairn metadata recover --force`",
                list_names("node", &evidence.absent)
            )
        } else if evidence.is_outdated && !self.is_forced {
            format!(
                "the masters are behind the disks, and no disk has shown the later state{}; start \
                 the storage nodes, or if that state is lost run `cairn metadata recover --force`",
                self.replay_error
            )
        } else {
            String::new()
        };
        let is_blocked = !obstacle.is_empty();
        self.report = pb::MetadataRecovery {
            phase: if is_blocked { Stage::Waiting } else { Stage::Loading }.into(),
            cluster: state.cluster.0,
            from_disks,
            heard_nodes: evidence.heard.iter().cloned().collect(),
            awaited_nodes: evidence.absent.iter().cloned().collect(),
            obstacle,
            ..state.counts.clone()
        };
        let is_unanimous = evidence.absent.is_empty() && self.position_ahead <= state.position;
        if is_blocked || !is_unanimous && quiet < GRACE {
            self.promise = None;
            return None;
        }
        let ours = || reports.values().filter(|it| it.sync.cluster == state.cluster.0);
        let is_unconfirmed = !from_disks
            && committer.read(State::is_restored)
            && ours().all(|it| it.summary.head.is_none());
        let holds = evidence.is_outdated || is_unconfirmed;
        // For masters that kept their directories, disks that are gone for good raise no doubt.
        let is_doubtful = holds
            || self.skips_promise
            || evidence.is_doubtful && (from_disks || !evidence.absent.is_empty());
        let positions =
            ours().map(|it| it.summary.known).chain([state.position, self.position_ahead]);
        let used = positions.map(generation_of).max().unwrap_or(0);
        let promised = ours().map(|it| it.summary.promised).max().unwrap_or(0);
        let step = if is_doubtful { DOUBTFUL_GENERATIONS } else { 1 };
        let begun = self.promise.as_ref().map(|it| it.0);
        let kept = begun.filter(|&it| it >= (used + step).max(promised));
        let generation = kept.unwrap_or(used.max(promised) + step);
        if kept.is_none() {
            self.promise_asked = committer.now();
        }
        let mut is_promised = self.skips_promise || evidence.is_promised(reports, generation);
        if !is_promised && committer.now() >= self.promise_asked + PROMISE_TIMEOUT {
            // Full disks must not keep masters from freeing space, if all confirm the state.
            is_promised = is_unanimous && !from_disks && !is_doubtful;
            self.skips_promise = self.is_forced;
            let obstacle = "the masters cannot write to the archive's disks; check those and the \
                            space under them, or run `cairn metadata recover --force`";
            self.set_stage(Stage::Waiting, obstacle);
        }
        let is_given_up = |it: &&ArchiveDisk| is_doubtful && evidence.absent.contains(&it.node);
        let without_disks = state.sets.iter().flatten().filter(is_given_up);
        let without_disks = without_disks.map(|member| member.disk.0).collect();
        let next = (generation, evidence);
        if self.promise.as_ref() != Some(&next) {
            self.promise = Some(next);
            committer.long_polls.notify_waiters();
        }
        is_promised.then_some(RecoveryDecision { generation, is_doubtful, holds, without_disks })
    }
}
