//! Whether the disks that have been heard rule out a later state than the newest one found.
//!
//! An acknowledged command is in two failure domains of the archive's disks. So is the command that
//! replaces those disks. So a state is the latest once all but one of its domains confirm it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{ClusterId, DiskId, pb};

use crate::{
    State, chunk_master::domains::Domains, leader::archive::progress::DOMAINS_MIN,
    stored::disk::Condition,
};

/// What a disk last reported of its archive.
pub struct ArchiveReport {
    pub sync: pb::SyncArchive,
    pub summary: pb::ArchiveSummary,
    pub heard: Duration,
}

/// An archive disk, as a state records it.
#[derive(Clone, Debug)]
pub struct ArchiveDisk {
    pub disk: DiskId,
    pub node: String,
    pub path: String,
    pub domain: String,
    pub revision: u64,
    /// The disk has been retired or replaced.
    pub is_gone: bool,
}

/// What a metadata recovery needs to know of a state.
#[derive(Debug, Default)]
pub struct StateSummary {
    pub cluster: ClusterId,
    pub position: u64,
    /// The archive's disks, and during a change the previous set.
    pub sets: [Vec<ArchiveDisk>; 2],
    pub disks: BTreeSet<DiskId>,
    /// The counts that the operator is shown.
    pub counts: pb::MetadataRecovery,
}

pub fn count_contents(state: &State) -> pb::MetadataRecovery {
    pb::MetadataRecovery {
        volumes: state.blocks.volumes().len() as u64,
        snapshots: state.blocks.volumes().map(|it| it.snapshots.len() as u64).sum(),
        chunks: state.chunks.iter().len() as u64,
        ..<_>::default()
    }
}

impl StateSummary {
    pub fn of(state: &State) -> Self {
        let (domains, cluster) = (Domains::of(state, &BTreeMap::new()), &state.cluster);
        let member = |&id: &u64| {
            let record = state.disk(DiskId(id)).filter(|it| !it.is_removed())?;
            let (disk, node, path) = (DiskId(id), record.node.clone(), record.path.clone());
            let domain = domains.for_placement(state, &node).to_owned();
            let is_gone = record.replaced || record.condition() == Condition::Retired;
            Some(ArchiveDisk { disk, node, path, domain, revision: record.revision, is_gone })
        };
        let sets = [&cluster.archive_disks, &cluster.previous_archive_disks];
        Self {
            cluster: state.cluster(),
            position: state.position(),
            sets: sets.map(|set| set.iter().filter_map(member).collect()),
            disks: state.chunks.disks().map(|(id, _)| id).collect(),
            counts: count_contents(state),
        }
    }

    pub fn has_member(&self, disk: DiskId) -> bool {
        self.sets.iter().flatten().any(|member| member.disk == disk)
    }
}

/// What one archive disk's report shows about a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum DiskEvidence {
    /// The disk has never been ahead of the state.
    Confirms,
    /// The disk has not reported, or only a stale clone of it has.
    Absent,
    /// The disk's last records are unreadable, or a new disk has replaced it.
    Lost,
    /// The disk has been ahead of the state, and cannot provide the later commands.
    Contradicts,
}

fn disk_evidence(
    member: &ArchiveDisk,
    state: &StateSummary,
    reports: &BTreeMap<DiskId, ArchiveReport>,
) -> DiskEvidence {
    let is_replacement = |(id, ArchiveReport { sync, .. }): (&DiskId, &ArchiveReport)| {
        (&sync.node, &sync.path) == (&member.node, &member.path) && !state.disks.contains(id)
    };
    match reports.get(&member.disk).filter(|it| it.sync.cluster == state.cluster.0) {
        Some(report) if report.summary.known > state.position => DiskEvidence::Contradicts,
        Some(report) if report.sync.revision < member.revision => DiskEvidence::Absent,
        Some(report) if report.sync.damaged => DiskEvidence::Lost,
        Some(_) => DiskEvidence::Confirms,
        None if member.is_gone || reports.iter().any(is_replacement) => DiskEvidence::Lost,
        None => DiskEvidence::Absent,
    }
}

/// What all reports together show about whether a state is the latest.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    pub heard: BTreeSet<String>,
    /// Nodes that have not reported, and whether the masters must wait for some of them.
    pub absent: BTreeSet<String>,
    pub must_wait: bool,
    /// Too few disks confirm the state, so an acknowledged command may be missing.
    pub is_doubtful: bool,
    /// A disk knows of a later state, which may have been acknowledged.
    pub is_outdated: bool,
    /// The disks that confirm the state, in each set.
    confirming: [Vec<(DiskId, String)>; 2],
}

fn count_domains<'a>(domains: impl Iterator<Item = &'a String>) -> usize {
    domains.collect::<BTreeSet<_>>().len()
}

/// `without` are the nodes that an operator has said not to wait for.
pub fn weigh_reports(
    state: &StateSummary,
    reports: &BTreeMap<DiskId, ArchiveReport>,
    without: &BTreeSet<String>,
) -> Evidence {
    let mut evidence = Evidence::default();
    for (set, confirming) in state.sets.iter().zip(&mut evidence.confirming) {
        let all: Vec<_> = set.iter().map(|it| (it, disk_evidence(it, state, reports))).collect();
        let having = |wanted| all.iter().filter(move |it| it.1 == wanted).map(|it| it.0);
        let silent = all.iter().filter(|it| it.1 != DiskEvidence::Confirms).map(|it| &it.0.domain);
        let least = DOMAINS_MIN.min(count_domains(set.iter().map(|it| &it.domain)));
        let is_doubtful = !set.is_empty() && count_domains(silent) >= least;
        let absent = || having(DiskEvidence::Absent).map(|it| it.node.clone());
        evidence.is_doubtful |= is_doubtful;
        evidence.is_outdated |= is_doubtful && having(DiskEvidence::Contradicts).next().is_some();
        evidence.must_wait |= is_doubtful && absent().any(|node| !without.contains(&node));
        evidence.absent.extend(absent());
        confirming.extend(having(DiskEvidence::Confirms).map(|it| (it.disk, it.domain.clone())));
    }
    for (&disk, ArchiveReport { sync, summary, .. }) in reports {
        if sync.cluster == state.cluster.0 {
            evidence.heard.insert(sync.node.clone());
            evidence.is_outdated |= summary.known > state.position && !state.has_member(disk);
        }
    }
    evidence
}

impl Evidence {
    pub fn is_confirming(&self, disk: DiskId) -> bool {
        self.confirming.iter().flatten().any(|it| it.0 == disk)
    }

    /// Whether any later metadata recovery is sure to see the generation, and so to exceed it.
    pub fn is_promised(&self, reports: &BTreeMap<DiskId, ArchiveReport>, generation: u64) -> bool {
        let summary = |disk| reports.get(disk).map(|it| it.summary);
        let has_promised = |summary: pb::ArchiveSummary| summary.promised >= generation;
        self.confirming.iter().all(|set| {
            let promised = set.iter().filter(|it| summary(&it.0).is_some_and(has_promised));
            count_domains(promised.map(|it| &it.1))
                >= DOMAINS_MIN.min(count_domains(set.iter().map(|it| &it.1)))
        })
    }
}
