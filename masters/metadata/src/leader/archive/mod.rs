//! Keeping the archive: a copy of the state's snapshot and commands on a few storage disks.
//!
//! Only committed commands are sent, so every disk holds a part of one history. No reply reveals a
//! command's effect until enough disks have the command: see [`durability`].

pub mod directives;
mod disks;
pub mod durability;
pub mod progress;

use std::{cell::RefCell, rc::Rc, time::Duration};

use cairn_protocol::{DiskId, pb};
use tokio::sync::Notify;

use self::{
    directives::ArchiveSender,
    disks::DiskChooser,
    durability::{Durability, WithheldDrops},
    progress::{ArchiveProgress, STALL_TIMEOUT},
};
use crate::{
    ClusterTracker, Committer, Consensus, State, View,
    failure::{ApiResult, Code, refuse},
    stored::{self, command::Action},
};

const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends committed commands to the archive's disks, and lets replies wait until they are stored.
pub struct Archive<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    /// Tells the disks' calls to this leader from those that were meant for another.
    pub term: u64,
    progress: RefCell<ArchiveProgress>,
    sender: RefCell<ArchiveSender>,
    chooser: RefCell<DiskChooser>,
    withheld: RefCell<WithheldDrops>,
    /// In turn: more of the history may have been archived; a disk waits for a snapshot.
    advanced: Notify,
    wanted: Notify,
}

impl<C: Consensus> Archive<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, term: u64) -> Self {
        let committer = cluster.committer.clone();
        let (progress, sender, chooser, withheld, advanced, wanted) = <_>::default();
        Self { committer, cluster, term, progress, sender, chooser, withheld, advanced, wanted }
    }

    /// Records how far a disk has got, and wakes the replies that wait.
    pub fn note_report(&self, sync: &pb::SyncArchive) {
        self.cluster.view(|view| self.progress.borrow_mut().note_report(view, sync));
        self.advanced.notify_waiters();
    }

    /// What the disk is to store next. `None` while there is nothing to do but wait.
    pub fn directives(&self, sync: &pb::SyncArchive) -> Option<pb::ArchiveDirectives> {
        let (sender, progress) = (&mut self.sender.borrow_mut(), &mut self.progress.borrow_mut());
        let directives = self.cluster.view(|view| sender.directives(view, progress, sync));
        if directives.is_none() && sender.wants_snapshot() {
            self.wanted.notify_one();
        }
        directives
    }

    /// Runs every tick, and keeps the archive on the right disks.
    pub async fn maintain(&self) -> ApiResult<()> {
        let change = self.cluster.view(|view| {
            let progress = &mut self.progress.borrow_mut();
            progress.count_copies(view);
            self.sender.borrow_mut().expire(view.now);
            self.withheld.borrow_mut().forget_removed(view.state);
            if progress.advance(view) {
                self.advanced.notify_waiters();
            }
            self.chooser.borrow_mut().next_change(view, progress)
        });
        let Some(command) = change else { return Ok(()) };
        self.committer.commit(Action::SetArchiveDisks(command)).await.map(drop)
    }

    /// Encodes a snapshot whenever a disk waits for one.
    pub async fn snapshot_loop(&self) {
        loop {
            self.wanted.notified().await;
            if self.sender.borrow().wants_snapshot() {
                let (mark, captured) = self.committer.read(|state| (state.mark(), state.capture()));
                let bytes = self.committer.consensus().offload(move || captured.encode()).await;
                self.sender.borrow_mut().set_snapshot(mark, bytes, self.committer.now());
                self.committer.long_polls.notify_waiters();
            }
        }
    }

    /// Removes the drop tasks that depend on commands which a metadata recovery might lack. A later
    /// heartbeat gets them. This heartbeat does not wait, or its node would seem silent.
    pub fn withhold_drops(&self, view: &View, node: &str, tasks: &mut Vec<pb::ReplicaTask>) {
        // On a full file system that copies on write, only drops can make room for the archive.
        let is_full = |id| view.monitor.disks.is_out_of_space(DiskId(id));
        if !view.state.cluster.all_archive_disks().any(is_full) {
            let archived = self.progress.borrow().archived().fully;
            self.withheld.borrow_mut().withhold(node, tasks, view.state.position(), archived);
        }
    }

    /// A status sentence for each archive disk that is up but stalled.
    pub fn problems(&self, view: &View) -> Vec<String> {
        let is_stalled =
            |&id: &DiskId| self.progress.borrow().is_stalled(id, STALL_TIMEOUT, view.now);
        let describe = |id| {
            let stored::Disk { path, node, .. } =
                view.state.disk(id).filter(|it| view.is_in_use(it))?;
            Some(format!(
                "Disk {id} ({path} on {node}) is behind with the masters' archive; if that lasts, \
                 check the disk and the space under it."
            ))
        };
        let disks = view.state.cluster.archive_disks.iter().copied().map(DiskId);
        disks.filter(is_stalled).filter_map(describe).collect()
    }

    pub fn check_archivable(&self) -> ApiResult<()> {
        self.cluster.view(|view| self.progress.borrow().check_archivable(view))
    }

    /// Waits until the current state has reached `durability`.
    pub async fn wait_for(&self, durability: Durability) -> ApiResult<()> {
        let position = self.committer.read(State::position);
        let deadline = self.committer.now() + WAIT_TIMEOUT;
        let is_reached = || {
            let archived = self.progress.borrow().archived();
            match durability {
                Durability::None => true,
                Durability::BestEffort => archived.best_effort >= position,
                Durability::Full => archived.fully >= position,
            }
        };
        if !is_reached() && self.cluster.view(|view| self.progress.borrow_mut().advance(view)) {
            self.advanced.notify_waiters();
        }
        if !is_reached() {
            // The request that proposed the command may have been dropped before it notified.
            self.committer.long_polls.notify_waiters();
        }
        while !is_reached() {
            if !self.committer.wait(self.advanced.notified(), deadline).await {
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
    use std::pin::pin;

    use cairn_protocol::pb::archive_record::Content;

    use super::*;
    use crate::tests::{
        cluster::poll,
        fixture::{Fixture, at_once},
    };

    #[test]
    fn a_reply_waits_until_the_disks_have_stored_what_they_were_sent() {
        let fixture = Fixture::new(3, 0);
        let archive = Archive::new(fixture.cluster.clone(), 1);
        let mut reports = fixture.keep_archive_on(&[1, 2, 3]);
        reports.iter().for_each(|report| archive.note_report(report));
        assert_eq!(archive.directives(&reports[0]), None);
        fixture.create("v");
        let mut reply = pin!(archive.wait_for(Durability::Full));
        for report in &mut reports {
            assert!(poll(reply.as_mut()).is_pending());
            let sent = archive.directives(report).unwrap().store.remove(0).content;
            let Some(Content::Commands(batch)) = sent else { panic!("{sent:?}") };
            report.summary.as_mut().unwrap().head = batch.last;
            archive.note_report(report);
        }
        assert_eq!(at_once(reply), Ok(()));
    }

    #[test]
    fn a_disk_without_an_archive_is_sent_a_snapshot() {
        let fixture = Fixture::new(1, 0);
        let archive = Archive::new(fixture.cluster.clone(), 1);
        let report = pb::SyncArchive { summary: None, ..fixture.keep_archive_on(&[1]).remove(0) };
        assert_eq!(archive.directives(&report), None);
        assert!(poll(pin!(archive.snapshot_loop())).is_pending());
        let sent = archive.directives(&report).unwrap().store.remove(0).content;
        let Some(Content::Piece(piece)) = sent else { panic!("{sent:?}") };
        assert_eq!(piece.data, fixture.committer.read(State::snapshot));
    }
}
