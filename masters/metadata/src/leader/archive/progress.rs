//! How far each archive disk has stored the history, and when the state counts as archived.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{DiskId, Level, pb};

use crate::{
    View,
    chunk_master::placement::Domain,
    failure::{ApiResult, Code, refuse},
    stored::Role,
};

/// The fewest failure domains that must have a command before data or an operator relies on it. A
/// metadata recovery therefore needs to hear all domains but one.
pub const DOMAINS_MIN: usize = 2;
/// A disk that is behind and makes no progress for this long is not waited for.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// How often the leader recomputes the most copies that any volume keeps.
const COPIES_INTERVAL: Duration = Duration::from_secs(1);

/// How much of this leader's history an archive disk has stored.
#[derive(Default)]
pub struct DiskProgress {
    /// `None` until the disk has reported, and 0 while it lacks a snapshot of this history.
    stored: Option<u64>,
    partial_bytes: u64,
    /// When the disk last made progress, or was up to date.
    at: Duration,
    /// The position at which the disk began to wait for a snapshot, or to discard its archive.
    pub waits_from: Option<u64>,
    /// When the disk was sent a piece of the current snapshot, unless that was the final piece.
    pub receives_at: Option<Duration>,
}

/// The positions up to which each [`super::durability::Durability`] has been reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Archived {
    pub best_effort: u64,
    pub fully: u64,
}

/// How far one archive disk has stored the history.
#[derive(Clone, Copy, Debug)]
pub struct DiskPosition {
    domain: Domain,
    stored: u64,
    /// The disk is worth waiting for: it is up, has a snapshot, and makes progress.
    pub is_responsive: bool,
    /// The disk's node has been told to stop.
    is_departing: bool,
}

pub fn count_domains<'a>(disks: impl IntoIterator<Item = &'a DiskPosition>) -> usize {
    disks.into_iter().map(|copy| copy.domain).collect::<BTreeSet<_>>().len()
}

/// The furthest position that `domains` failure domains have stored.
fn reached_by(disks: &[DiskPosition], domains: usize) -> u64 {
    let is_reached =
        |&at: &u64| count_domains(disks.iter().filter(|it| it.stored >= at)) >= domains;
    disks.iter().map(|it| it.stored).chain([u64::MAX]).filter(is_reached).max().unwrap_or(0)
}

fn archived(
    current: &[DiskPosition],
    previous: &[DiskPosition],
    wanted: usize,
    least: usize,
) -> Archived {
    let responsive = |copy: &&DiskPosition| copy.is_responsive;
    // A node that is stopping may exit at any moment, and replies would then wait out its silence.
    // So it is waited for only if too few others remain.
    let staying = || current.iter().filter(|it| it.is_responsive && !it.is_departing);
    let everywhere = match count_domains(staying()) >= DOMAINS_MIN {
        true => staying().map(|it| it.stored).min(),
        false => current.iter().filter(responsive).map(|it| it.stored).min(),
    };
    let wide = reached_by(current, wanted).max(everywhere.unwrap_or(u64::MAX));
    // Masters that are set back to the previous disks must learn from them that they were replaced.
    let handed_over = DOMAINS_MIN.min(count_domains(previous.iter().filter(responsive)));
    let best_effort = wide.min(reached_by(previous, handed_over));
    Archived { best_effort, fully: best_effort.min(reached_by(current, least)) }
}

/// [`DOMAINS_MIN`], or fewer while a cluster that is being set up has fewer domains.
fn domains_needed(view: &View, current: &[DiskPosition]) -> usize {
    DOMAINS_MIN.min(count_domains(current).max(view.monitor.disks.domains_writable))
}

/// Whether the report is from the disk in use, and not from a clone or another node.
pub fn is_admitted(view: &View, sync: &pb::SyncArchive) -> bool {
    let disk = view.state.disk(DiskId(sync.disk));
    !sync.awaits_admission && disk.is_some_and(|it| it.is_present() && it.node == sync.node)
}

/// The progress of the archive's disks, and the positions that it adds up to.
#[derive(Default)]
pub struct ArchiveProgress {
    disks: BTreeMap<DiskId, DiskProgress>,
    archived: Archived,
    /// The most copies that any volume keeps, and at which position and time they were counted.
    copies: Option<(usize, u64, Duration)>,
}

impl ArchiveProgress {
    pub fn archived(&self) -> Archived {
        self.archived
    }

    /// How many failure domains should have each command: the most copies of any volume, or 3.
    pub fn copies_wanted(&self) -> usize {
        self.copies.map_or(0, |(copies, ..)| copies).max(3)
    }

    pub fn count_copies(&mut self, &View { state, now, .. }: &View) {
        let is_due =
            |(_, position, at)| position != state.position() && now >= at + COPIES_INTERVAL;
        if self.copies.is_none_or(is_due) {
            let copies = state.blocks.volumes().map(|it| it.redundancy_type().copies() as usize);
            self.copies = Some((copies.max().unwrap_or(0), state.position(), now));
        }
    }

    pub fn disk(&mut self, id: u64, now: Duration) -> &mut DiskProgress {
        self.disks.entry(DiskId(id)).or_insert(DiskProgress { at: now, ..<_>::default() })
    }

    pub fn retain(&mut self, keep: impl Fn(&u64) -> bool) {
        self.disks.retain(|id, _| keep(&id.0));
    }

    /// Whether the disk has been behind for `timeout`, and has made no progress in that time.
    pub fn is_stalled(&self, id: DiskId, timeout: Duration, now: Duration) -> bool {
        self.disks.get(&id).is_some_and(|it| now >= it.at + timeout)
    }

    /// Whether some disk is in the middle of a snapshot.
    pub fn is_sending_snapshot(&self, now: Duration) -> bool {
        self.disks.values().any(|it| it.receives_at.is_some_and(|at| now < at + STALL_TIMEOUT))
    }

    pub fn note_report(&mut self, view: &View, sync: &pb::SyncArchive) {
        if !is_admitted(view, sync) {
            return;
        }
        let (state, now) = (view.state, view.now);
        let pb::ArchiveSummary { head, partial_bytes, .. } = sync.summary.unwrap_or_default();
        let stored =
            head.filter(|&it| state.recent.after(it).is_some()).map_or(0, |it| it.position);
        let progress = self.disk(sync.disk, now);
        if stored > progress.stored.unwrap_or(0) || partial_bytes > progress.partial_bytes {
            progress.at = now;
        }
        (progress.stored, progress.partial_bytes) = (Some(stored), partial_bytes);
        self.advance(view);
    }

    /// Leaves out disks that have been removed.
    pub fn disk_positions(&self, view: &View, disks: &[u64]) -> Vec<DiskPosition> {
        let copy = |&id: &u64| {
            let disk = view.state.disk(DiskId(id))?;
            let progress = self.disks.get(&DiskId(id));
            let silence = view.liveness.silence(&disk.node, Role::Chunkserver);
            let is_responsive = view.is_in_use(disk)
                && silence < view.settings.blockserver_unreachable_after
                && progress
                    .is_none_or(|it| view.now < it.at + STALL_TIMEOUT && it.stored != Some(0));
            let domain = view.monitor.disks.domain_of(DiskId(id))?;
            let stored = progress.and_then(|it| it.stored).unwrap_or(0);
            let node = view.state.nodes.get(&disk.node);
            let is_departing = node.is_some_and(|it| it.is_departing(Role::Chunkserver));
            let position = DiskPosition { domain, stored, is_responsive, is_departing };
            (!disk.is_removed()).then_some(position)
        };
        disks.iter().filter_map(copy).collect()
    }

    /// Advances the archived positions. Returns whether they changed.
    pub fn advance(&mut self, view: &View) -> bool {
        let (cluster, position, now) = (&view.state.cluster, view.state.position(), view.now);
        for id in view.state.cluster.all_archive_disks().map(DiskId) {
            let is_away = view.state.disk(id).is_none_or(|it| !view.is_in_use(it));
            let progress = self.disk(id.0, now);
            if progress.stored >= Some(position) || is_away {
                progress.at = now;
            }
        }
        let current = self.disk_positions(view, &cluster.archive_disks);
        let previous = self.disk_positions(view, &cluster.previous_archive_disks);
        let (wanted, least) = (self.copies_wanted(), domains_needed(view, &current));
        let reached = match current.is_empty() && least > 0 && view.state.level() > Level::FIRST {
            // The archive's first disks are about to be chosen.
            true => Archived::default(),
            false => archived(&current, &previous, wanted, least),
        };
        let known = &mut self.archived;
        let next = Archived {
            best_effort: known.best_effort.max(reached.best_effort.min(position)),
            fully: known.fully.max(reached.fully.min(position)),
        };
        std::mem::replace(known, next) != next
    }

    /// Refuses a command that could not be acknowledged, before it has any effect.
    pub fn check_archivable(&self, view: &View) -> ApiResult<()> {
        let disks = &view.state.cluster.archive_disks;
        let is_up = |&id: &u64| view.state.disk(DiskId(id)).is_some_and(|it| view.is_in_use(it));
        let up = self.disk_positions(view, &Vec::from_iter(disks.iter().copied().filter(is_up)));
        let up = count_domains(&up).max(view.monitor.disks.domains_writable);
        let needed = domains_needed(view, &self.disk_positions(view, disks));
        if up >= needed {
            return Ok(());
        }
        let message = format!(
            "a change must be stored in {needed} failure domains, and {up} have a disk that is up; \
             start chunkservers, or remove those that are gone for good"
        );
        refuse(Code::Unavailable, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_archived_once_enough_domains_have_it() {
        // Each disk's domain, its position, and whether it answers.
        type Disks<'a> = &'a [(usize, u64, bool)];
        let cases: [(&str, Disks, Disks, [u64; 2]); 6] = [
            (
                "three of four",
                &[(1, 9, true), (2, 8, true), (3, 7, true), (4, 1, true)],
                &[],
                [7; 2],
            ),
            ("a slow third", &[(1, 9, true), (2, 9, true), (3, 7, true)], &[], [7, 7]),
            ("a silent third", &[(1, 9, true), (2, 8, true), (3, 7, false)], &[], [8, 8]),
            ("one domain left", &[(1, 9, true), (1, 9, true), (2, 5, false)], &[], [9, 5]),
            ("none left", &[(1, 6, false), (2, 5, false)], &[], [u64::MAX, 5]),
            (
                "the earlier set lags",
                &[(1, 9, true), (2, 9, true)],
                &[(3, 4, true), (4, 6, true)],
                [4; 2],
            ),
        ];
        for (item, current, previous, [best_effort, fully]) in cases {
            let copy = |&(domain, stored, is_responsive)| DiskPosition {
                domain: Domain(domain),
                stored,
                is_responsive,
                is_departing: false,
            };
            let [current, previous] =
                [current, previous].map(|it| Vec::from_iter(it.iter().map(copy)));
            assert_eq!(
                archived(&current, &previous, 3, 2),
                Archived { best_effort, fully },
                "{item}"
            );
        }
    }

    #[test]
    fn a_stopping_node_is_waited_for_only_if_too_few_others_remain() {
        #[derive(Clone, Copy, PartialEq)]
        enum Node {
            Up,
            Stopping,
            Silent,
        }
        use Node::{Silent, Stopping, Up};
        // Each disk's domain, its position, and its node.
        type Disks<'a> = &'a [(usize, u64, Node)];
        let cases: [(&str, Disks, u64); 8] = [
            ("none stops", &[(1, 7, Up), (2, 8, Up), (3, 9, Up)], 7),
            ("two stay", &[(1, 7, Stopping), (2, 8, Up), (3, 9, Up)], 8),
            ("one stays", &[(1, 7, Stopping), (2, 8, Stopping), (3, 9, Up)], 7),
            ("none stays", &[(1, 7, Stopping), (2, 8, Stopping), (3, 9, Stopping)], 7),
            ("two stay in one domain", &[(1, 7, Stopping), (2, 8, Up), (2, 9, Up)], 7),
            ("one of two others is silent", &[(1, 7, Stopping), (2, 8, Silent), (3, 9, Up)], 7),
            ("three stay", &[(1, 6, Stopping), (2, 7, Up), (3, 8, Up), (4, 9, Up)], 7),
            ("its copy counts", &[(1, 9, Stopping), (2, 6, Up), (3, 8, Up), (4, 9, Up)], 8),
        ];
        for (item, disks, expected) in cases {
            let disks = Vec::from_iter(disks.iter().map(|&(domain, stored, node)| DiskPosition {
                domain: Domain(domain),
                stored,
                is_responsive: node != Silent,
                is_departing: node == Stopping,
            }));
            let expected = Archived { best_effort: expected, fully: expected };
            assert_eq!(archived(&disks, &[], 3, 2), expected, "{item}");
        }
    }
}
