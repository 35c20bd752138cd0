//! Whether the disks that have been heard rule out a later state than the newest one found.
//!
//! An acknowledged command is in two failure domains of the archive's disks. So is the command that
//! replaces those disks. So a state is the latest once all but one of its domains confirm it.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ClusterId, DiskId, pb};

use crate::{
    State,
    chunk_master::domains::Domains,
    leader::archive::{Report, durability::DOMAINS_MIN},
    stored::disk::Condition,
};

/// An archive disk, as a state records it.
#[derive(Clone, Debug)]
pub struct Member {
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
pub struct Outline {
    pub cluster: ClusterId,
    pub position: u64,
    /// The archive's disks, and during a change the previous set.
    pub sets: [Vec<Member>; 2],
    pub disks: BTreeSet<DiskId>,
    pub volumes: u64,
    pub snapshots: u64,
    pub chunks: u64,
}

impl Outline {
    pub fn of(state: &State) -> Self {
        let (domains, cluster) = (Domains::of(state, &BTreeMap::new()), &state.cluster);
        let member = |&id: &u64| {
            let disk = &state.chunks.disk(DiskId(id)).filter(|it| !it.record.is_removed())?.record;
            let (node, path) = (disk.node.clone(), disk.path.clone());
            let domain = domains.for_placement(state, &node).to_owned();
            let is_gone = disk.replaced || disk.condition() == Condition::Retired;
            Some(Member { disk: DiskId(id), node, path, domain, revision: disk.revision, is_gone })
        };
        let sets = [&cluster.archive_disks, &cluster.previous_archive_disks];
        Self {
            cluster: state.cluster(),
            position: state.position(),
            sets: sets.map(|set| set.iter().filter_map(member).collect()),
            disks: state.chunks.disks().map(|(id, _)| id).collect(),
            volumes: state.blocks.volumes().len() as u64,
            snapshots: state.blocks.volumes().map(|it| it.snapshots.len() as u64).sum(),
            chunks: state.chunks.iter().len() as u64,
        }
    }

    pub fn has_member(&self, disk: DiskId) -> bool {
        self.sets.iter().flatten().any(|member| member.disk == disk)
    }
}

/// What one archive disk's report shows about a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Testimony {
    /// The disk has never been ahead of the state.
    Vouches,
    /// The disk has not reported, or only a stale clone of it has.
    Absent,
    /// The disk's last records are unreadable, or a new disk has replaced it.
    Lost,
    /// The disk has been ahead of the state, and cannot provide the later commands.
    Contradicts,
}

fn testimony(member: &Member, state: &Outline, reports: &BTreeMap<DiskId, Report>) -> Testimony {
    let is_heir = |(id, Report { sync, .. }): (&DiskId, &Report)| {
        (&sync.node, &sync.path) == (&member.node, &member.path) && !state.disks.contains(id)
    };
    match reports.get(&member.disk).filter(|it| it.sync.cluster == state.cluster.0) {
        Some(report) if report.summary.known > state.position => Testimony::Contradicts,
        Some(report) if report.sync.revision < member.revision => Testimony::Absent,
        Some(report) if report.sync.damaged => Testimony::Lost,
        Some(_) => Testimony::Vouches,
        None if member.is_gone || reports.iter().any(is_heir) => Testimony::Lost,
        None => Testimony::Absent,
    }
}

/// What all reports together show about whether a state is the latest.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub heard: BTreeSet<String>,
    /// Nodes that have not reported, and whether the masters must wait for some of them.
    pub absent: BTreeSet<String>,
    pub must_wait: bool,
    /// Too few disks confirm the state, so an acknowledged command may be missing.
    pub is_doubtful: bool,
    /// A disk knows of a later state, which may have been acknowledged.
    pub is_outdated: bool,
    /// The disks that confirm the state, in each set.
    witnesses: [Vec<(DiskId, String)>; 2],
}

fn count_domains<'a>(domains: impl Iterator<Item = &'a String>) -> usize {
    domains.collect::<BTreeSet<_>>().len()
}

/// `without` are the nodes that an operator has said not to wait for.
pub fn judge(
    state: &Outline,
    reports: &BTreeMap<DiskId, Report>,
    without: &BTreeSet<String>,
) -> Verdict {
    let mut verdict = Verdict::default();
    for (set, witnesses) in state.sets.iter().zip(&mut verdict.witnesses) {
        let all: Vec<_> = set.iter().map(|it| (it, testimony(it, state, reports))).collect();
        let having = |wanted| all.iter().filter(move |it| it.1 == wanted).map(|it| it.0);
        let silent = all.iter().filter(|it| it.1 != Testimony::Vouches).map(|it| &it.0.domain);
        let least = DOMAINS_MIN.min(count_domains(set.iter().map(|it| &it.domain)));
        let is_doubtful = !set.is_empty() && count_domains(silent) >= least;
        let absent = || having(Testimony::Absent).map(|it| it.node.clone());
        verdict.is_doubtful |= is_doubtful;
        verdict.is_outdated |= is_doubtful && having(Testimony::Contradicts).next().is_some();
        verdict.must_wait |= is_doubtful && absent().any(|node| !without.contains(&node));
        verdict.absent.extend(absent());
        witnesses.extend(having(Testimony::Vouches).map(|it| (it.disk, it.domain.clone())));
    }
    for (&disk, Report { sync, summary, .. }) in reports {
        if sync.cluster == state.cluster.0 {
            verdict.heard.insert(sync.node.clone());
            verdict.is_outdated |= summary.known > state.position && !state.has_member(disk);
        }
    }
    verdict
}

impl Verdict {
    pub fn is_witness(&self, disk: DiskId) -> bool {
        self.witnesses.iter().flatten().any(|it| it.0 == disk)
    }

    /// Whether any later metadata recovery is sure to see the generation, and so to exceed it.
    pub fn is_promised(&self, reports: &BTreeMap<DiskId, Report>, generation: u64) -> bool {
        let summary = |disk| reports.get(disk).map(|it| it.summary);
        let has_promised = |summary: pb::ArchiveSummary| summary.promised >= generation;
        self.witnesses.iter().all(|set| {
            let promised = set.iter().filter(|it| summary(&it.0).is_some_and(has_promised));
            count_domains(promised.map(|it| &it.1))
                >= DOMAINS_MIN.min(count_domains(set.iter().map(|it| &it.1)))
        })
    }
}
