//! The problems that a status lists, and the checks of the service and the chunks that find them.

use std::collections::BTreeSet;

use cairn_protocol::pb::status::Health;

use crate::{
    View,
    chunk_master::{diagnosis::ChunkHealth, domains::Domains},
    failure::{NAMES_MAX, count, list_names},
    leader::forecast::repair_obstacle,
    stored::{self, Role},
};

/// The problems found so far for a status, and the volumes that they affect.
#[derive(Default)]
pub struct Findings {
    pub problems: Vec<(Health, String)>,
    pub affected: BTreeSet<String>,
}

impl Findings {
    pub fn add(&mut self, health: Health, problem: String) {
        self.problems.push((health, problem));
    }

    /// Adds problems that leave the cluster healthy.
    pub fn note(&mut self, problems: impl IntoIterator<Item = String>) {
        self.problems.extend(problems.into_iter().map(|it| (Health::Ok, it)));
    }

    /// `problem` gets the volumes' names in words.
    fn add_for_volumes(
        &mut self,
        health: Health,
        volumes: BTreeSet<String>,
        problem: impl Fn(&str) -> String,
    ) {
        if !volumes.is_empty() {
            self.add(health, problem(&list_names("volume", &volumes)));
            self.affected.extend(volumes);
        }
    }
}

/// Reports machines with several ChunkServers, if that affects the placement of replicas.
pub fn check_machines(view: &View, findings: &mut Findings) {
    let Domains { shared, count, needed, places_by_node, .. } = &view.monitor.disks.domains;
    let (effect, remedy) = match (places_by_node, count < needed) {
        (false, false) => return,
        (false, true) => (
            "are one failure domain",
            "add machines, or for a test give each its own `failure_domain`".to_owned(),
        ),
        (true, is_short) => (
            "still get copies as if they were apart, so losing that machine can lose data",
            match is_short {
                true => format!(
                    "the copies are spread once there are {needed} machines, and the upgrade is finished"
                ),
                false => "the copies are spread once the upgrade is finished".to_owned(),
            },
        ),
    };
    for nodes in shared.iter().take(NAMES_MAX) {
        let nodes = list_names("Node", nodes);
        findings.add(Health::Ok, format!("{nodes} run on one machine and {effect}; {remedy}."));
    }
}

pub fn check_service(view: &View, findings: &mut Findings) {
    let (domains, needed) = (view.monitor.disks.domains_writable, view.settings.min_copies);
    let remedy = "start or add chunkservers";
    if domains < needed {
        let problem = format!(
            "Writes wait: they need {needed} failure domains in service and have {domains}; {remedy}."
        );
        findings.add(Health::Unavailable, problem);
    } else if domains < 3 {
        let problem = format!(
            "Only two failure domains are in service, so new data gets two copies, and garbage \
             among older data keeps its space; {remedy}."
        );
        findings.add(Health::Ok, problem);
    }
    if !view.state.nodes.keys().any(|node| view.liveness.is_up(node, Role::Blockserver)) {
        findings.add(Health::Unavailable, "No blockserver is up; start one.".to_owned());
        findings.affected.extend(view.state.blocks.volumes().map(|volume| volume.name.clone()));
    }
    let domains = view.monitor.disks.domains_in_service;
    let lacks_domains = |volume: &&stored::Volume| {
        volume.redundancy_type().scheme().is_some_and(|scheme| scheme.shards() > domains)
    };
    let uncoded = view.state.blocks.volumes().filter(lacks_domains);
    let uncoded: BTreeSet<_> = uncoded.map(|volume| volume.name.clone()).collect();
    if !uncoded.is_empty() {
        let problem = format!(
            "New data of {} stays replicated, since {domains} failure domains are too few for \
             its code; start, resume or add chunkservers.",
            list_names("volume", &uncoded)
        );
        findings.add(Health::Ok, problem);
    }
    let (mut gaps, mut waiting) = (BTreeSet::new(), 0);
    for segment in view.state.blocks.segments() {
        let Some(usage) = view.usage.current(segment) else { continue };
        let name = || view.state.blocks.volume_name(segment.id().volume).unwrap_or_default();
        gaps.extend(usage.has_gap.then(name));
        if !usage.waiting_for.is_empty() {
            waiting += 1;
            findings.affected.insert(name());
            if waiting <= NAMES_MAX {
                let (index, cause) = (segment.index, usage.waiting_for.trim_end_matches('.'));
                let problem =
                    format!("Segment {index} of volume {} cannot be served yet: {cause}.", name());
                findings.add(Health::Unavailable, problem);
            }
        }
    }
    findings.add_for_volumes(Health::Unavailable, gaps, |volumes| {
        format!(
            "Part of the log or index of {volumes} is missing, so reads that depend on it \
             fail; bring back the disks that held it, or run `cairn volume accept-loss NAME`."
        )
    });
}

/// Returns how many chunks are unhealthy, and how many of those cannot be read in full.
pub fn check_chunks(view: &View, findings: &mut Findings) -> (u64, u64) {
    let chunks_with = |picks: fn(ChunkHealth) -> bool| {
        view.monitor.work.unreadable().filter(move |&(_, health)| picks(health)).map(|(id, _)| id)
    };
    let lost = view.state.volumes_of(chunks_with(|health| health == ChunkHealth::Lost));
    findings.add_for_volumes(Health::Unavailable, lost, |volumes| {
        format!(
            "Some data of {volumes} has no copy left, so reads of it fail; bring back a disk \
             that held it, or run `cairn volume accept-loss NAME`."
        )
    });
    let down = view.state.volumes_of(chunks_with(|health| health == ChunkHealth::Unreachable));
    findings.add_for_volumes(Health::Unavailable, down, |volumes| {
        format!("Some data of {volumes} is only on nodes that are down; start one of them.")
    });
    let with_lost_blocks = chunks_with(|health| matches!(health, ChunkHealth::LostBlocks(_)));
    let damaged = view.state.volumes_of(with_lost_blocks);
    findings.add_for_volumes(Health::Degraded, damaged, |volumes| {
        format!(
            "Some blocks of {volumes} are damaged on every copy, so reads of them fail; \
             overwrite them, or restore from a backup."
        )
    });
    let degraded = view.monitor.work.unhealthy;
    let repairable = degraded - chunks_with(|health| health != ChunkHealth::Unreachable).count();
    let lack = format!("Good copies are lacking for {}", count(repairable, "chunk"));
    match (repairable, view.monitor.work.unplaceable()) {
        (0, 0) => {}
        (_, 0) => findings.add(Health::Degraded, format!("{lack}; repair needs no command.")),
        (0, stuck) => {
            let (stuck, obstacle) = (count(stuck, "chunk"), repair_obstacle(view));
            findings.add(Health::Ok, format!("{stuck} cannot move, since {obstacle}."));
        }
        _ => {
            let problem = format!("{lack}, and repair waits, since {}.", repair_obstacle(view));
            findings.add(Health::Degraded, problem);
        }
    }
    (degraded as u64, view.monitor.work.unreadable().len() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::Fixture;

    #[test]
    fn the_service_needs_two_domains_and_a_blockserver() {
        for (chunkservers, blockservers, expected) in [
            (3, 1, &[][..]),
            (2, 1, &[Health::Ok]),
            (1, 1, &[Health::Unavailable]),
            (3, 0, &[Health::Unavailable]),
        ] {
            let (fixture, mut findings) =
                (Fixture::new(chunkservers, blockservers), Findings::default());
            fixture.create("v");
            fixture.cluster.view(|view| check_service(view, &mut findings));
            assert_eq!(Vec::from_iter(findings.problems.iter().map(|it| it.0)), expected);
            assert_eq!(findings.affected.contains("v"), blockservers == 0);
        }
    }
}
