//! What an archive disk is sent next: commands, a snapshot piece, or a record to discard it all.

use cairn_protocol::{
    DiskId,
    pb::{
        self,
        archive_record::{Command, Commands, Content, Piece},
    },
};

use super::{DiskProgress, durability::STALL_TIMEOUT, idle};
use crate::leader::View;

/// A batch takes no further command once it is this large.
const BATCH_BYTES: usize = 1 << 20;
/// With its frame, a piece just fits two extents of the usual size.
const PIECE_BYTES: usize = 508 << 10;

fn record(content: Content) -> pb::ArchiveRecord {
    pb::ArchiveRecord { content: Some(content), ..<_>::default() }
}

impl View<'_> {
    /// Whether the report is from the disk in use, and not from a clone or another node.
    fn is_admitted(&self, sync: &pb::SyncArchive) -> bool {
        let disk = self.state.chunks.disk(DiskId(sync.disk)).map(|disk| &disk.record);
        !sync.awaits_admission && disk.is_some_and(|it| it.is_present() && it.node == sync.node)
    }

    fn progress_of(&mut self, disk: u64) -> &mut DiskProgress {
        self.soft.archive.progress.entry(DiskId(disk)).or_insert(DiskProgress::new(self.now))
    }

    pub(super) fn note_progress(&mut self, sync: &pb::SyncArchive) {
        if !self.is_admitted(sync) {
            return;
        }
        let (state, now) = (self.state, self.now);
        let pb::ArchiveSummary { head, partial_bytes, .. } = sync.summary.unwrap_or_default();
        let stored =
            head.filter(|&it| state.recent.after(it).is_some()).map_or(0, |it| it.position);
        let progress = self.progress_of(sync.disk);
        if stored > progress.stored.unwrap_or(0) || partial_bytes > progress.partial_bytes {
            progress.at = now;
        }
        (progress.stored, progress.partial_bytes) = (Some(stored), partial_bytes);
        self.update_archived();
    }

    /// `None` while there is nothing to do but wait.
    pub(super) fn archive_directives(
        &mut self,
        sync: &pb::SyncArchive,
    ) -> Option<pb::ArchiveDirectives> {
        let summary = sync.summary.unwrap_or_default();
        let store: Vec<_> = if !self.is_admitted(sync) {
            Vec::new()
        } else if self.archive_disks().any(|disk| disk == sync.disk) {
            let is_current = summary.head.is_some_and(|it| self.state.recent.after(it).is_some());
            let piece =
                (!is_current || sync.wants_snapshot).then(|| self.next_piece(sync, is_current));
            let records = self.next_commands(summary).into_iter().chain(piece.flatten());
            let blank = self.state.is_blank();
            let store: Vec<_> =
                records.map(|it| pb::ArchiveRecord { blank, ..record(it) }).collect();
            return (!store.is_empty()).then(|| pb::ArchiveDirectives { store, ..<_>::default() });
        } else {
            summary.head.or(summary.partial).and_then(|_| self.discard(sync)).into_iter().collect()
        };
        match store.is_empty() {
            true => summary.head.is_none().then(idle),
            false => Some(pb::ArchiveDirectives { store, ..<_>::default() }),
        }
    }

    fn next_commands(&self, summary: pb::ArchiveSummary) -> Option<Content> {
        let mut batch = Commands { after: summary.head, ..<_>::default() };
        let mut bytes = 0;
        for (mark, frame) in self.state.recent.after(summary.head?)? {
            batch.commands.push(Command { position: mark.position, frame: frame.clone() });
            (batch.last, bytes) = (Some(*mark), bytes + frame.len());
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        batch.last.map(|_| Content::Commands(batch))
    }

    /// If the disk's archive `is_current`, only a snapshot from after its request is of use.
    fn next_piece(&mut self, sync: &pb::SyncArchive, is_current: bool) -> Option<Content> {
        let (state, now, summary) = (self.state, self.now, sync.summary.unwrap_or_default());
        let cached = self.soft.archive.snapshot.as_ref().map(|(snapshot, _)| snapshot.clone());
        let cached = cached.filter(|it| state.recent.after(it.mark).is_some());
        let progress = self.progress_of(sync.disk);
        let asked_at = *progress.waits_from.get_or_insert(state.position());
        let oldest = if is_current { asked_at } else { summary.known };
        let goes_on = cached.as_ref().is_some_and(|it| Some(it.mark) == summary.partial);
        progress.receives_at = None;
        let Some(snapshot) = cached.filter(|it| goes_on || it.mark.position >= oldest) else {
            // Otherwise two disks would keep restarting each other's transfers.
            let archive = &mut self.soft.archive;
            let receives =
                |it: &DiskProgress| it.receives_at.is_some_and(|at| now < at + STALL_TIMEOUT);
            archive.is_snapshot_wanted |= !archive.progress.values().any(receives);
            return None;
        };
        let offset_bytes = if goes_on { summary.partial_bytes } else { 0 };
        let rest = snapshot.bytes.get(offset_bytes.try_into().ok()?..)?;
        let data = rest[..rest.len().min(PIECE_BYTES)].to_vec();
        (progress.waits_from, progress.receives_at) =
            (None, (data.len() < rest.len()).then_some(now));
        let (mark, total_bytes) = (Some(snapshot.mark), snapshot.bytes.len() as u64);
        self.soft.archive.snapshot = Some((snapshot, now));
        Some(Content::Piece(Piece { mark, total_bytes, offset_bytes, data }))
    }

    /// The disk remembers that a later state exists, for masters that are set back and ask it.
    fn discard(&mut self, sync: &pb::SyncArchive) -> Option<pb::ArchiveRecord> {
        let (position, archived) = (self.state.position(), self.soft.archive.archived.fully);
        let waits_from = &mut self.progress_of(sync.disk).waits_from;
        waits_from.get_or_insert(position);
        let known = waits_from.take_if(|since| *since <= archived)?;
        Some(pb::ArchiveRecord { known, ..record(Content::Discard(true)) })
    }
}
