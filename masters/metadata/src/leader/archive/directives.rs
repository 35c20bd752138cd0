//! What an archive disk is sent next: commands, a snapshot piece, or a record to discard it all.

use std::time::Duration;

use cairn_protocol::pb::{
    self,
    archive_record::{Command, Commands, Content, Piece},
};

use super::progress::{ArchiveProgress, is_admitted};
use crate::View;

/// A batch takes no further command once it is this large.
const BATCH_BYTES: usize = 1 << 20;
/// With its frame, a piece just fits two extents of the usual size.
const PIECE_BYTES: usize = 508 << 10;
/// An unused snapshot is kept for this long.
const SNAPSHOT_TTL: Duration = Duration::from_secs(5);

pub fn idle() -> pb::ArchiveDirectives {
    pb::ArchiveDirectives { idle: true, ..<_>::default() }
}

fn record(content: Content) -> pb::ArchiveRecord {
    pb::ArchiveRecord { content: Some(content), ..<_>::default() }
}

fn next_commands(view: &View, summary: pb::ArchiveSummary) -> Option<Content> {
    let mut batch = Commands { after: summary.head, ..<_>::default() };
    let mut bytes = 0;
    for (mark, frame) in view.state.recent.after(summary.head?)? {
        batch.commands.push(Command { position: mark.position, frame: frame.clone() });
        (batch.last, bytes) = (Some(*mark), bytes + frame.len());
        if bytes >= BATCH_BYTES {
            break;
        }
    }
    batch.last.map(|_| Content::Commands(batch))
}

/// The disk remembers that a later state exists, for masters that are set back and ask it.
fn discard(
    view: &View,
    progress: &mut ArchiveProgress,
    sync: &pb::SyncArchive,
) -> Option<pb::ArchiveRecord> {
    let (position, archived) = (view.state.position(), progress.archived().fully);
    let waits_from = &mut progress.disk(sync.disk, view.now).waits_from;
    waits_from.get_or_insert(position);
    let known = waits_from.take_if(|since| *since <= archived)?;
    Some(pb::ArchiveRecord { known, ..record(Content::Discard(true)) })
}

struct Snapshot {
    mark: pb::HistoryMark,
    bytes: Vec<u8>,
    used_at: Duration,
}

/// Chooses each disk's next records, and caches the snapshot that they are cut from.
#[derive(Default)]
pub struct ArchiveSender {
    snapshot: Option<Snapshot>,
    wants_snapshot: bool,
}

impl ArchiveSender {
    pub fn wants_snapshot(&self) -> bool {
        self.wants_snapshot
    }

    pub fn set_snapshot(&mut self, mark: pb::HistoryMark, bytes: Vec<u8>, now: Duration) {
        self.snapshot = Some(Snapshot { mark, bytes, used_at: now });
        self.wants_snapshot = false;
    }

    pub fn expire(&mut self, now: Duration) {
        self.snapshot.take_if(|it| now >= it.used_at + SNAPSHOT_TTL);
    }

    /// `None` while there is nothing to do but wait.
    pub fn directives(
        &mut self,
        view: &View,
        progress: &mut ArchiveProgress,
        sync: &pb::SyncArchive,
    ) -> Option<pb::ArchiveDirectives> {
        let summary = sync.summary.unwrap_or_default();
        let storing = |store| pb::ArchiveDirectives { store, ..<_>::default() };
        let is_admitted = is_admitted(view, sync);
        if !is_admitted || view.state.cluster.all_archive_disks().all(|disk| disk != sync.disk) {
            let is_obsolete = is_admitted && summary.head.or(summary.partial).is_some();
            let discard = is_obsolete.then(|| discard(view, progress, sync)).flatten();
            return discard.map(|it| storing(vec![it])).or(summary.head.is_none().then(idle));
        }
        let is_current = summary.head.is_some_and(|it| view.state.recent.after(it).is_some());
        let needs_piece = !is_current || sync.wants_snapshot;
        let piece = needs_piece.then(|| self.next_piece(view, progress, sync, is_current));
        let records = next_commands(view, summary).into_iter().chain(piece.flatten());
        let blank = view.state.is_blank();
        let store: Vec<_> = records.map(|it| pb::ArchiveRecord { blank, ..record(it) }).collect();
        (!store.is_empty()).then(|| storing(store))
    }

    /// If the disk's archive `is_current`, only a snapshot from after its request is of use.
    fn next_piece(
        &mut self,
        view: &View,
        progress: &mut ArchiveProgress,
        sync: &pb::SyncArchive,
        is_current: bool,
    ) -> Option<Content> {
        let (state, now, summary) = (view.state, view.now, sync.summary.unwrap_or_default());
        let cached = self.snapshot.as_mut().filter(|it| state.recent.after(it.mark).is_some());
        let disk = progress.disk(sync.disk, now);
        let asked_at = *disk.waits_from.get_or_insert(state.position());
        let oldest = if is_current { asked_at } else { summary.known };
        let goes_on = cached.as_ref().is_some_and(|it| Some(it.mark) == summary.partial);
        disk.receives_at = None;
        let Some(snapshot) = cached.filter(|it| goes_on || it.mark.position >= oldest) else {
            // Otherwise two disks would keep restarting each other's transfers.
            self.wants_snapshot |= !progress.is_sending_snapshot(now);
            return None;
        };
        let offset_bytes = if goes_on { summary.partial_bytes } else { 0 };
        let rest = snapshot.bytes.get(offset_bytes.try_into().ok()?..)?;
        let data = rest[..rest.len().min(PIECE_BYTES)].to_vec();
        (disk.waits_from, disk.receives_at) = (None, (data.len() < rest.len()).then_some(now));
        let (mark, total_bytes) = (Some(snapshot.mark), snapshot.bytes.len() as u64);
        snapshot.used_at = now;
        Some(Content::Piece(Piece { mark, total_bytes, offset_bytes, data }))
    }
}
