//! When the state counts as archived, and which replies wait for that.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{
    DiskId, Level,
    pb::{self, replica_task::Action, reply::Body as Reply, request::Body as Request},
};

use super::DiskProgress;
use crate::{
    Consensus, State,
    chunk_master::placement::Domain,
    failure::{ApiResult, Code, refuse},
    leader::{Leader, View},
    stored::Role,
};

/// The fewest failure domains that must have a command before data or an operator relies on it. A
/// metadata recovery therefore needs to hear all domains but one.
pub const DOMAINS_MIN: usize = 2;
/// A disk that is behind and makes no progress for this long is not waited for.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(3);
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

/// How widely the archive must have the state before a reply is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// No wait: nobody relies on the reply, or it is needed to bring the disks back.
    None,
    /// On as many disks as answer, up to the wanted copies. So reads go on with one node.
    BestEffort,
    /// As [`Self::BestEffort`], and in at least [`DOMAINS_MIN`] failure domains.
    Full,
}

/// The positions up to which each [`Durability`] has been reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Archived {
    best_effort: u64,
    pub(super) fully: u64,
}

impl Durability {
    /// A new request is [`Self::Full`] unless it is listed here.
    pub fn of(request: &Request) -> Self {
        use Request as R;
        match request {
            R::Hello(_) | R::GetTrust(_) | R::Report(_) | R::SyncArchive(_) => Self::None,
            R::ChunkHeartbeat(_) | R::BlockHeartbeat(_) => Self::None,
            R::GetStatus(_) | R::GetBlacklist(_) | R::GetEvents(_) | R::GetSla(_) => Self::None,
            R::GetTotals(_) | R::GetRestoration(_) | R::GetUpgrade(_) => Self::None,
            R::CheckStop(_) | R::CheckRemoval(_) | R::GetRecovery(_) | R::Recover(_) => Self::None,

            R::UpdateSegment(update) if update.activate.is_empty() => Self::BestEffort,
            R::OpenSegment(_) | R::GetSegment(_) | R::PlaceCopy(_) | R::Locate(_) => {
                Self::BestEffort
            }
            R::GetVolume(_) | R::ListVolumes(_) | R::Authorize(_) => Self::BestEffort,
            R::Attach(_) | R::Detach(_) | R::HandOver(_) | R::UpdateUsers(_) => Self::BestEffort,
            R::ClientHeartbeat(_) => Self::BestEffort,
            // An operator needs these most when the disks are down.
            R::SetNodeMode(_) | R::RemoveNode(_) | R::SetDiskMode(_) | R::RemoveDisk(_) => {
                Self::BestEffort
            }
            R::AcceptStaleDisk(_) | R::AcceptLoss(_) | R::Scrub(_) => Self::BestEffort,
            R::AcceptRestored(_) => Self::BestEffort,
            R::Revoke(_) | R::RotateKey(_) | R::SetLinks(_) => Self::BestEffort,
            R::AddToBlacklist(_) | R::RemoveFromBlacklist(_) => Self::BestEffort,
            _ => Self::Full,
        }
    }

    /// A new chunk's identifier must never be issued again, and a refusal changes nothing.
    pub fn for_reply(self, reply: &ApiResult<Reply>) -> Self {
        match reply {
            Ok(Reply::SegmentUpdated(updated)) if updated.allocated.is_some() => Self::Full,
            Err(_) if self == Self::Full => Self::BestEffort,
            _ => self,
        }
    }
}

/// How far one archive disk has stored the history.
#[derive(Clone, Copy, Debug)]
pub(super) struct DiskPosition {
    pub domain: Domain,
    pub stored: u64,
    /// The disk is worth waiting for: it is up, has a snapshot, and makes progress.
    pub is_responsive: bool,
}

pub(super) fn count_domains<'a>(disks: impl IntoIterator<Item = &'a DiskPosition>) -> usize {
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
    let everywhere = current.iter().filter(responsive).map(|it| it.stored).min();
    let wide = reached_by(current, wanted).max(everywhere.unwrap_or(u64::MAX));
    // Masters that are set back to the previous disks must learn from them that they were replaced.
    let handed_over = DOMAINS_MIN.min(count_domains(previous.iter().filter(responsive)));
    let best_effort = wide.min(reached_by(previous, handed_over));
    Archived { best_effort, fully: best_effort.min(reached_by(current, least)) }
}

impl View<'_> {
    /// Leaves out disks that have been removed.
    pub(super) fn disk_positions(&self, disks: &[u64]) -> Vec<DiskPosition> {
        let copy = |&id: &u64| {
            let disk = &self.state.chunks.disk(DiskId(id))?.record;
            let progress = self.soft.archive.progress.get(&DiskId(id));
            let silence = self.soft.liveness.silence(&disk.node, Role::Chunkserver, self.now);
            let is_responsive = self.is_in_use(disk)
                && silence < self.settings.blockserver_unreachable_after
                && progress
                    .is_none_or(|it| self.now < it.at + STALL_TIMEOUT && it.stored != Some(0));
            let domain = self.soft.monitor.domain_of(DiskId(id))?;
            let stored = progress.and_then(|it| it.stored).unwrap_or(0);
            (!disk.is_removed()).then_some(DiskPosition { domain, stored, is_responsive })
        };
        disks.iter().filter_map(copy).collect()
    }

    /// [`DOMAINS_MIN`], or fewer while a cluster that is being set up has fewer domains.
    fn archive_domains_needed(&self, current: &[DiskPosition]) -> usize {
        DOMAINS_MIN.min(count_domains(current).max(self.soft.monitor.domains_writable()))
    }

    /// Advances the archived positions. Returns whether they changed.
    pub(super) fn update_archived(&mut self) -> bool {
        let (cluster, position, now) = (&self.state.cluster, self.state.position(), self.now);
        for id in self.archive_disks().map(DiskId).collect::<Vec<_>>() {
            let is_away = self.state.chunks.disk(id).is_none_or(|it| !self.is_in_use(&it.record));
            let progress = self.soft.archive.progress.entry(id).or_insert(DiskProgress::new(now));
            if progress.stored >= Some(position) || is_away {
                progress.at = now;
            }
        }
        let current = self.disk_positions(&cluster.archive_disks);
        let previous = self.disk_positions(&cluster.previous_archive_disks);
        let (wanted, least) =
            (self.soft.archive.copies_wanted, self.archive_domains_needed(&current));
        let reached = match current.is_empty() && least > 0 && self.state.level() > Level::FIRST {
            // The archive's first disks are about to be chosen.
            true => Archived::default(),
            false => archived(&current, &previous, wanted, least),
        };
        let known = &mut self.soft.archive.archived;
        let next = Archived {
            best_effort: known.best_effort.max(reached.best_effort.min(position)),
            fully: known.fully.max(reached.fully.min(position)),
        };
        std::mem::replace(known, next) != next
    }

    /// Removes the drop tasks that depend on commands which a metadata recovery might lack. A later
    /// heartbeat gets them. This heartbeat does not wait, or its node would seem silent.
    pub(in crate::leader) fn withhold_drops(
        &mut self,
        node: &str,
        tasks: &mut Vec<pb::ReplicaTask>,
    ) {
        let is_drop = |task: &pb::ReplicaTask| task.action() == Action::Drop;
        let (position, archived) = (self.state.position(), self.soft.archive.archived.fully);
        // On a full file system that copies on write, only drops can make room for the archive.
        let is_full = self.archive_disks().any(|id| self.soft.monitor.is_out_of_space(DiskId(id)));
        if archived >= position || is_full || !tasks.iter().any(is_drop) {
            return;
        }
        let withheld = &mut self.soft.archive.withheld;
        let earlier = withheld.get(node).filter(|(at, _)| *at <= archived).map(|(_, drops)| drops);
        let (ready, mut waiting) = (earlier.is_some(), BTreeSet::new());
        tasks.retain(|task| {
            let key = (task.disk, task.chunk);
            let may_go = !is_drop(task) || earlier.is_some_and(|drops| drops.contains(&key));
            waiting.extend((!may_go).then_some(key));
            may_go
        });
        if ready || !withheld.contains_key(node) {
            withheld.insert(node.to_owned(), (position, waiting));
        }
    }

    /// A status sentence for each archive disk that is up but stalled.
    pub(in crate::leader) fn archive_problems(&self) -> Vec<String> {
        let stalled = self.state.cluster.archive_disks.iter().filter_map(|&id| {
            let (id, archive) = (DiskId(id), &self.soft.archive);
            let disk = &self.state.chunks.disk(id)?.record;
            let is_stalled = self.now >= archive.progress.get(&id)?.at + STALL_TIMEOUT;
            (is_stalled && self.is_in_use(disk)).then(|| {
                format!(
                    "Disk {id} ({} on {}) is behind with the masters' archive; if that lasts, check \
                     the disk and the space under it.",
                    disk.path, disk.node
                )
            })
        });
        stalled.collect()
    }
}

impl<C: Consensus> Leader<C> {
    /// Refuses a command that could not be acknowledged, before it has any effect.
    pub(in crate::leader) fn check_archivable(&self) -> ApiResult<()> {
        let (up, needed) = self.view(|view| {
            let disks = &view.state.cluster.archive_disks;
            let is_up = |&id: &u64| {
                view.state.chunks.disk(DiskId(id)).is_some_and(|it| view.is_in_use(&it.record))
            };
            let up = view.disk_positions(&disks.iter().copied().filter(is_up).collect::<Vec<_>>());
            let up = count_domains(&up).max(view.soft.monitor.domains_writable());
            (up, view.archive_domains_needed(&view.disk_positions(disks)))
        });
        if up >= needed {
            return Ok(());
        }
        let message = format!(
            "a change must be stored in {needed} failure domains, and {up} have a disk that is up; \
             start chunkservers, or remove those that are gone for good"
        );
        refuse(Code::Unavailable, message)
    }

    /// Waits until the current state has reached `durability`.
    pub(in crate::leader) async fn await_archive(&self, durability: Durability) -> ApiResult<()> {
        let position = self.consensus.read(State::position);
        let deadline = self.consensus.now() + WAIT_TIMEOUT;
        let is_reached = || {
            let archived = self.soft.borrow().archive.archived;
            match durability {
                Durability::None => true,
                Durability::BestEffort => archived.best_effort >= position,
                Durability::Full => archived.fully >= position,
            }
        };
        if !is_reached() && self.view(|view| view.update_archived()) {
            self.archive_progress.notify_waiters();
        }
        if !is_reached() {
            // The request that proposed the command may have been dropped before it notified.
            self.archive_work.notify_waiters();
        }
        while !is_reached() {
            if !self.wait(self.archive_progress.notified(), deadline).await {
                let message = "too few storage disks have stored the masters' latest changes, so \
                               the request may or may not take effect; see `cairn status`";
                return refuse(Code::Unavailable, message);
            }
        }
        Ok(())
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
}
