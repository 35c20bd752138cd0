//! Reading a disk's archive, and replaying it.

use std::time::Duration;

use cairn_protocol::{
    DiskId,
    pb::{self, archive_record::Content},
};

use super::evidence::StateSummary;
use crate::{Consensus, FormatError, State, leader::Leader, stored::IMAGE};

/// How long a disk may take over one extract.
const EXTRACT_TIMEOUT: Duration = Duration::from_secs(10);

/// The archive that is being read.
pub struct Fetch {
    pub disk: DiskId,
    head: pb::HistoryMark,
    pub records: Vec<pb::ArchiveRecord>,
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
    pub fn is_under_way(&self) -> bool {
        !self.is_complete && !self.is_outdated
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

impl<C: Consensus> Leader<C> {
    pub(in crate::leader) fn take_extract(
        &self,
        sync: &pb::SyncArchive,
        extract: Option<pb::ArchiveExtract>,
    ) {
        let recovery = &mut *self.recovery.borrow_mut();
        let is_awaited = |it: &&mut Fetch| it.disk.0 == sync.disk && it.is_under_way();
        let Some(fetch) = recovery.fetch.as_mut().filter(is_awaited) else { return };
        fetch.is_outdated = sync.summary.and_then(|summary| summary.head) != Some(fetch.head);
        if let Some(extract) = extract.filter(|it| it.first == fetch.records.len() as u64) {
            fetch.records.extend(extract.records);
            fetch.is_complete = !extract.more;
        }
    }

    /// `None` if the disk has fallen silent, or no longer has that head.
    pub(super) async fn fetch(
        &self,
        disk: DiskId,
        head: pb::HistoryMark,
    ) -> Option<Result<FetchedState, FormatError>> {
        let fetch =
            Fetch { disk, head, records: Vec::new(), is_complete: false, is_outdated: false };
        self.recovery.borrow_mut().fetch = Some(fetch);
        self.archive_work.notify_waiters();
        let count = || {
            let recovery = self.recovery.borrow();
            recovery.fetch.as_ref().filter(|it| it.is_under_way()).map(|it| it.records.len())
        };
        let (mut seen, mut deadline) = (None, Duration::ZERO);
        while let Some(count) = count() {
            if seen.replace(count) != Some(count) {
                deadline = self.consensus.now() + EXTRACT_TIMEOUT;
            }
            if !self.wait(self.archive_progress.notified(), deadline).await {
                break;
            }
        }
        let fetch = self.recovery.borrow_mut().fetch.take();
        let Fetch { records, .. } = fetch.filter(|it| it.is_complete && !it.is_outdated)?;
        Some(self.consensus.offload(move || replay(records, head)).await)
    }
}
