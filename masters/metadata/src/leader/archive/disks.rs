//! Choosing the disks that keep the archive.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{DiskId, Level};

use super::progress::{ArchiveProgress, STALL_TIMEOUT, count_domains};
use crate::{
    View,
    chunk_master::placement::Domain,
    liveness::ProcessStatus,
    stored::{self, Mode, Role, disk::Condition},
};

/// One more than the copies of the widest code's log, and two in each of three racks.
const DISKS_MAX: usize = 6;
/// This many failure domains keep an archive disk even while they are down or draining.
const DOMAINS_KEPT: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Candidate<'a> {
    disk: u64,
    node: &'a str,
    domain: Domain,
    is_current: bool,
    /// The disk stays only while there is no better one. A disk that is dropped while it is down
    /// cannot be told so, and would later confirm a state that is long out of date.
    is_unfit: bool,
    /// The disk is draining and can be told, so it stays only if its failure domain is needed.
    is_leaving: bool,
}

/// One disk of each of up to [`DISKS_MAX`] nodes, spread over the failure domains.
fn choose(mut candidates: Vec<Candidate>) -> BTreeSet<u64> {
    let (mut chosen, mut by_domain) = (BTreeSet::new(), BTreeMap::<Domain, usize>::new());
    while chosen.len() < DISKS_MAX {
        let count = |it: &Candidate| by_domain.get(&it.domain).copied().unwrap_or(0);
        let is_needed = |it: &Candidate| count(it) == 0 && by_domain.len() < DOMAINS_KEPT;
        candidates.retain(|it| !it.is_leaving || is_needed(it));
        let rank = |it: &&Candidate| {
            (it.is_unfit && !is_needed(it), count(it), it.is_unfit, !it.is_current, it.disk)
        };
        let Some(&best) = candidates.iter().min_by_key(rank) else { break };
        chosen.insert(best.disk);
        *by_domain.entry(best.domain).or_default() += 1;
        candidates.retain(|it| it.node != best.node);
    }
    chosen
}

fn candidate<'a>(
    view: &View,
    progress: &ArchiveProgress,
    disk: &'a stored::Disk,
    is_urgent: bool,
) -> Option<Candidate<'a>> {
    let (id, node) = (DiskId(disk.id), view.state.nodes.get(&disk.node)?);
    let is_current = view.state.cluster.archive_disks.contains(&disk.id);
    let may_return = disk.is_present() || disk.condition() == Condition::Missing && !disk.replaced;
    if !(view.is_in_use(disk) || is_current && may_return) {
        return None;
    }
    let timeout =
        if is_urgent { STALL_TIMEOUT } else { STALL_TIMEOUT + view.settings.repair_delay };

    let is_unfit = match view.liveness.status(&disk.node, Role::Chunkserver) {
        ProcessStatus::Up => is_current && progress.is_stalled(id, timeout, view.now),
        ProcessStatus::Down => is_urgent,
        ProcessStatus::Overdue => true,
    };
    let is_draining = disk.draining || node.mode() == Mode::Draining;
    Some(Candidate {
        disk: disk.id,
        node: &disk.node,
        domain: view.monitor.disks.domain_of(id)?,
        is_current,
        is_unfit: is_unfit || !disk.is_present() || is_draining,
        is_leaving: is_draining && !is_unfit && view.is_in_use(disk),
    })
}

/// Decides when the archive moves to other disks, and when a move is complete.
#[derive(Default)]
pub struct DiskChooser {
    /// The inputs for which the current disks were chosen.
    chosen_for: Option<(u64, u64, usize)>,
    /// The position that must be archived to complete a change of disks.
    changed_at: Option<u64>,
}

impl DiskChooser {
    /// A change has two steps, so that no command is missing from both the old and the new disks.
    pub fn next_change(
        &mut self,
        view: &View,
        progress: &mut ArchiveProgress,
    ) -> Option<stored::SetArchiveDisks> {
        let (state, current) = (view.state, &view.state.cluster.archive_disks);
        let copies = progress.disk_positions(view, current);
        let responsive = count_domains(copies.iter().filter(|it| it.is_responsive));
        let is_urgent =
            responsive < progress.copies_wanted().min(view.monitor.disks.domains_writable);
        let stamps = (state.nodes.topology_stamp, view.liveness.stamp, responsive);
        let is_settled = responsive == count_domains(&copies) && self.chosen_for == Some(stamps);
        let mut previous = state.cluster.previous_archive_disks.clone();
        if state.level() == Level::FIRST || is_settled && previous.is_empty() {
            return None;
        }
        if !previous.is_empty() {
            let since = *self.changed_at.get_or_insert(state.position());
            if progress.archived().fully >= since {
                self.changed_at = None;
                return Some(stored::SetArchiveDisks { disks: current.clone(), previous: vec![] });
            }
            if !is_urgent {
                return None;
            }
        }
        let disks = state.chunks.disks().map(|(_, disk)| &disk.record);
        let candidates = disks.filter_map(|it| candidate(view, progress, it, is_urgent));
        let disks = Vec::from_iter(choose(candidates.collect()));
        if disks == *current {
            self.chosen_for = Some(stamps);
            return None;
        }
        let ids = Vec::from_iter(disks.iter().copied().map(DiskId));
        tracing::info!(disks = ?ids, is_urgent, "moving the archive");
        // A change that cannot be finished is superseded by the next.
        if previous.is_empty() {
            previous.clone_from(current);
        }
        progress.retain(|id| current.contains(id) || previous.contains(id));
        self.changed_at = None;
        Some(stored::SetArchiveDisks { disks, previous })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_are_spread_over_nodes_and_domains_and_stay_where_they_are() {
        const NODES: [&str; 9] = ["a", "b", "c", "d", "e", "f", "g", "h", "i"];
        // Two disks a node, three nodes a domain. Disk 21 is the second of the third node.
        let chosen = |nodes: u8, current: &[u64], unfit: &[u64]| {
            let disks = (0..nodes).flat_map(|node| [0, 1].map(|slot| (node, slot)));
            let candidate = |(node, slot): (u8, u64)| {
                let disk = u64::from(node) * 10 + slot;
                let (is_current, is_unfit) = (current.contains(&disk), unfit.contains(&disk));
                let (domain, node) = (Domain((node / 3).into()), NODES[usize::from(node)]);
                Candidate { disk, node, domain, is_current, is_unfit, is_leaving: false }
            };
            Vec::from_iter(choose(disks.map(candidate).collect()))
        };
        let spread = [11, 21, 41, 51, 71, 81];
        assert_eq!(chosen(9, &[], &[]), [0, 10, 30, 40, 60, 70]);
        assert_eq!(chosen(9, &spread, &[]), spread);
        assert_eq!(chosen(9, &spread, &[40, 41]), [11, 21, 30, 51, 71, 81]);
        assert_eq!(chosen(9, &[1, 11, 21, 31, 41, 51], &[]), [1, 11, 31, 41, 60, 70]);
        let others = [60, 61, 70, 71, 80, 81];
        assert_eq!(chosen(9, &spread, &others), [0, 11, 21, 41, 51, 71]);
        assert_eq!(chosen(3, &[1, 11, 21], &[20, 21]), [1, 11, 21]);
    }

    #[test]
    fn a_draining_disk_stays_only_as_one_of_three_domains() {
        let chosen = |leaving: &[u64]| {
            let candidate = |(disk, node): (u8, _)| {
                let (domain, disk) = (Domain(disk.into()), disk.into());
                let is_leaving = leaving.contains(&disk);
                Candidate { disk, node, domain, is_current: true, is_unfit: is_leaving, is_leaving }
            };
            Vec::from_iter(choose((0..).zip(["a", "b", "c", "d", "e"]).map(candidate).collect()))
        };
        assert_eq!(chosen(&[0, 3]), [1, 2, 4]);
        assert_eq!(chosen(&[0, 1, 3]), [0, 2, 4]);
    }
}
