//! What the disks report of their archives, and reading one of those archives to replay it.

use std::{
    cell::{Cell, Ref, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{
    ClusterId, DiskId,
    pb::{self, archive_record::Content},
};
use tokio::sync::{Notify, futures::Notified};

use super::evidence::{ArchiveReport, StateSummary};
use crate::{Committer, Consensus, FormatError, State, failure::sanitize, stored::IMAGE};

/// How long a report counts.
const REPORT_TTL: Duration = Duration::from_secs(5);
const REPORTS_MAX: usize = 1 << 16;
/// How long a disk may take over one extract.
const EXTRACT_TIMEOUT: Duration = Duration::from_secs(10);

/// The archive that is being read.
struct Fetch {
    disk: DiskId,
    head: pb::HistoryMark,
    records: Vec<pb::ArchiveRecord>,
    is_complete: bool,
    /// The disk's head has changed since the reading began.
    is_outdated: bool,
}

/// A state that was replayed from a disk's archive.
pub struct FetchedState {
    pub summary: StateSummary,
    pub snapshot: Vec<u8>,
}

impl Fetch {
    fn awaits(&self, disk: DiskId) -> bool {
        self.disk == disk && !self.is_complete && !self.is_outdated
    }
}

fn replay(
    records: Vec<pb::ArchiveRecord>,
    head: pb::HistoryMark,
) -> Result<FetchedState, FormatError> {
    let (mut snapshot, mut commands) = (Vec::new(), Vec::new());
    for content in records.into_iter().filter_map(|record| record.content) {
        match content {
            Content::Piece(piece) => snapshot.extend(piece.data),
            Content::Commands(batch) => commands.extend(batch.commands),
            Content::Discard(_) => {}
        }
    }
    let mut state = State::from_snapshot(&std::mem::take(&mut snapshot))?;
    for command in commands {
        if command.position > state.position() {
            state.apply(&command.frame)?;
        }
    }
    if state.mark() != head {
        return Err(IMAGE.damaged("its commands do not lead to the state that they name"));
    }
    Ok(FetchedState { summary: StateSummary::of(&state), snapshot: state.snapshot() })
}

/// Keeps each disk's last report, and collects the records of the disk that is being read.
pub struct ArchiveReader<C> {
    committer: Rc<Committer<C>>,
    reports: RefCell<BTreeMap<DiskId, ArchiveReport>>,
    /// When a disk last reported for the first time.
    new_disk_at: Cell<Duration>,
    fetch: RefCell<Option<Fetch>>,
    reported: Notify,
}

impl<C: Consensus> ArchiveReader<C> {
    pub fn new(committer: Rc<Committer<C>>) -> Self {
        let (reports, new_disk_at, fetch, reported) = <_>::default();
        Self { committer, reports, new_disk_at, fetch, reported }
    }

    pub fn reports(&self) -> Ref<'_, BTreeMap<DiskId, ArchiveReport>> {
        self.reports.borrow()
    }

    pub fn next_report(&self) -> Notified<'_> {
        self.reported.notified()
    }

    /// For how long no further disk has appeared.
    pub fn quiet(&self) -> Duration {
        self.committer.now().saturating_sub(self.new_disk_at.get())
    }

    pub fn restart_quiet(&self) {
        self.new_disk_at.set(self.committer.now());
    }

    /// Records a report, unless a newer clone of the disk has reported. Returns whether it did.
    pub fn note_report(&self, sync: &pb::SyncArchive, extract: Option<pb::ArchiveExtract>) -> bool {
        let (id, mut reports) = (DiskId(sync.disk), self.reports.borrow_mut());
        match reports.get(&id) {
            Some(known) if known.sync.revision > sync.revision => return false,
            None if reports.len() >= REPORTS_MAX => return false,
            Some(_) => {}
            None => self.restart_quiet(),
        }
        let (node, path) = (sanitize(&sync.node), sanitize(&sync.path));
        let (summary, heard) = (sync.summary.unwrap_or_default(), self.committer.now());
        let sync = pb::SyncArchive { node, path, ..sync.clone() };
        reports.insert(id, ArchiveReport { sync, summary, heard });
        if let Some(fetch) = self.fetch.borrow_mut().as_mut().filter(|it| it.awaits(id)) {
            fetch.is_outdated = summary.head != Some(fetch.head);
            if let Some(extract) = extract.filter(|it| it.first == fetch.records.len() as u64) {
                fetch.records.extend(extract.records);
                fetch.is_complete = !extract.more;
            }
        }
        self.reported.notify_waiters();
        true
    }

    pub fn forget_silent(&self) {
        let now = self.committer.now();
        self.reports.borrow_mut().retain(|_, report| now < report.heard + REPORT_TTL);
    }

    /// The other clusters whose archives reach blank masters, and from which nodes. A cluster that
    /// never had a volume ranks last: earlier blank masters may have created it on a new disk.
    pub fn foreign_archives(&self) -> (BTreeSet<ClusterId>, BTreeSet<String>) {
        let (ours, is_blank) = self.committer.read(|state| (state.cluster(), state.is_blank()));
        let reports = self.reports();
        let archives = reports.values().filter(|report| {
            is_blank && report.sync.cluster != ours.0 && report.summary.head.is_some()
        });
        let are_all_blank = archives.clone().all(|it| it.summary.blank);
        let archives = archives.filter(|it| are_all_blank || !it.summary.blank);
        archives.map(|it| (ClusterId(it.sync.cluster), it.sync.node.clone())).unzip()
    }

    /// The furthest head of the cluster's archives, apart from the `unusable` positions.
    pub fn newest_head(
        &self,
        cluster: ClusterId,
        unusable: &BTreeSet<(DiskId, u64)>,
    ) -> Option<(DiskId, pb::HistoryMark)> {
        self.forget_silent();
        let reports = self.reports();
        let ours = reports.iter().filter(|(_, it)| it.sync.cluster == cluster.0);
        let heads = ours.filter_map(|(&disk, report)| Some((disk, report.summary.head?)));
        let usable = heads.filter(|(disk, it)| !unusable.contains(&(*disk, it.position)));
        usable.max_by_key(|(_, head)| head.position)
    }

    /// The next record that is wanted of this disk, if it is being read.
    pub fn next_record(&self, disk: DiskId) -> Option<u64> {
        let fetch = self.fetch.borrow();
        Some(fetch.as_ref().filter(|it| it.awaits(disk))?.records.len() as u64)
    }

    /// `None` if the disk has fallen silent, or no longer has that head. Its report is then void.
    pub async fn fetch(
        &self,
        disk: DiskId,
        head: pb::HistoryMark,
    ) -> Option<Result<FetchedState, FormatError>> {
        let fetch = Fetch { disk, head, records: vec![], is_complete: false, is_outdated: false };
        self.fetch.replace(Some(fetch));
        self.committer.long_polls.notify_waiters();
        let (mut seen, mut deadline) = (None, Duration::ZERO);
        while let Some(next) = self.next_record(disk) {
            if seen.replace(next) != Some(next) {
                deadline = self.committer.now() + EXTRACT_TIMEOUT;
            }
            if !self.committer.wait(self.next_report(), deadline).await {
                break;
            }
        }
        let Some(fetch) = self.fetch.take().filter(|it| it.is_complete && !it.is_outdated) else {
            self.reports.borrow_mut().remove(&disk);
            return None;
        };
        Some(self.committer.consensus().offload(move || replay(fetch.records, head)).await)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::Fixture;

    #[test]
    fn the_newest_head_is_of_a_recent_report_from_the_newest_clone() {
        let fixture = Fixture::new(0, 0);
        let reader = ArchiveReader::new(fixture.committer.clone());
        let report = |cluster, disk, revision, position| {
            let head = Some(pb::HistoryMark { position, digest: 0 });
            let summary = Some(pb::ArchiveSummary { head, ..<_>::default() });
            let sync = pb::SyncArchive { cluster, disk, revision, summary, ..<_>::default() };
            reader.note_report(&sync, None)
        };
        assert!(report(7, 1, 2, 10) && report(7, 2, 2, 20) && report(8, 3, 2, 30));
        assert!(!report(7, 1, 1, 40));
        let newest = |unusable| reader.newest_head(ClusterId(7), &unusable).map(|(disk, _)| disk.0);
        assert_eq!(newest([].into()), Some(2));
        assert_eq!(newest([(DiskId(2), 20)].into()), Some(1));
        fixture.run_ms(5000);
        assert_eq!(newest([].into()), None);
    }
}
