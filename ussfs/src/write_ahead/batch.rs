//! The write-ahead area's part in one commit: a record, and the write-back of some chunks.

use cairn_protocol::ChunkId;
use cairn_reactor::Buf;

use super::format::{self, Entry, RECORD_MAX_ENTRIES, RecordId};
use super::ring::{AREA, Piece, Ring};
use crate::chunk::Chunk;
use crate::metrics;
use crate::record::ChunkTable;
use crate::superblock::DiskLayout;
use crate::writes::Writes;

/// A chunk with this much in memory gains little from waiting for more.
const DUE_BYTES: usize = 256 << 10;
/// A commit's appends wait for its write-backs, so it takes only so many, and so much.
const WRITE_BACKS: usize = 32;
const WRITE_BACK_BYTES: usize = 2 << 20;

/// A chunk that stops needing the records from `position` on, once the batch is durable.
struct WriteBack {
    position: u64,
    chunk: ChunkId,
    /// `None` if there is nothing to write.
    instance: Option<u64>,
}

/// What one commit writes for the packed chunks.
#[derive(Default)]
pub(crate) struct WriteAheadBatch {
    pub record_writes: Writes,
    pub write_back_writes: Writes,
    record: Option<(RecordId, usize)>,
    pieces: Vec<Piece>,
    write_backs: Vec<WriteBack>,
    /// No piece had room.
    is_blocked: bool,
}

impl WriteAheadBatch {
    /// Takes as many queued pieces as one record holds. The same commit must take every journal
    /// record so far, since a deleted chunk needs its entries until the deletion is durable.
    pub fn begin(ring: &mut Ring, table: &mut ChunkTable, layout: &DiskLayout) -> Self {
        let mut batch = Self::default();
        let pieces = batch.take_pieces(ring, table, layout.page_bytes);
        batch.plan_write_backs(ring, table, layout, pieces.len());
        batch.pieces = pieces;
        batch.plan_record(ring, table, layout);
        batch
    }

    fn take_pieces(&mut self, ring: &mut Ring, table: &ChunkTable, page_bytes: u32) -> Vec<Piece> {
        let (mut pieces, mut data_bytes) = (Vec::new(), 0);
        while let Some(piece) = ring.queue.front() {
            let chunk = table.chunks.get(&piece.chunk);
            if !chunk.is_some_and(|it| it.info.instance == piece.instance && it.refused_writes == 0)
            {
                ring.queue.pop_front();
                continue;
            }
            // Each piece may need a copy of the page that it begins in.
            data_bytes += piece.data.len() + (piece.offset_bytes % page_bytes) as usize;
            let entries = 2 * (pieces.len() + 1);
            if entries > RECORD_MAX_ENTRIES
                || format::record_bytes(entries, data_bytes, page_bytes) > ring.room_bytes()
            {
                self.is_blocked = pieces.is_empty();
                break;
            }
            pieces.extend(ring.queue.pop_front());
        }
        pieces
    }

    fn plan_write_backs(
        &mut self,
        ring: &mut Ring,
        table: &mut ChunkTable,
        layout: &DiskLayout,
        pieces: usize,
    ) {
        // Each piece can make one more chunk need the ring, so write-back keeps pace with them.
        let (most, mut bytes) = (WRITE_BACKS.max(pieces), 0);
        let is_pressed = self.is_blocked || ring.is_nearly_full();
        for &(position, id) in ring.needed.iter().take(if is_pressed { most } else { 0 }) {
            bytes += self.plan_write_back(position, id, table, layout);
            if bytes >= WRITE_BACK_BYTES {
                break;
            }
        }
        // One due chunk is always taken. Commits follow each other until none is due, and the
        // oldest stay the oldest for as long as the device has no space for them.
        while let Some(id) = ring.due.pop_first() {
            if let Some(position) = table.chunks.get(&id).and_then(|it| it.pending.first_position) {
                bytes += self.plan_write_back(position, id, table, layout);
            }
            if self.write_backs.len() >= most || bytes >= WRITE_BACK_BYTES {
                break;
            }
        }
    }

    /// Returns how many bytes the chunk's extents lack.
    fn plan_write_back(
        &mut self,
        position: u64,
        id: ChunkId,
        table: &mut ChunkTable,
        layout: &DiskLayout,
    ) -> usize {
        let chunk =
            table.chunks.get_mut(&id).filter(|it| it.pending.first_position == Some(position));
        let instance = chunk.as_ref().map(|it| it.info.instance);
        self.write_backs.push(WriteBack { position, chunk: id, instance });
        let Some(chunk) = chunk else { return 0 };
        chunk.pending.first_position = None;
        if chunk.pending.unwritten_bytes > 0 {
            metrics::WRITE_BACKS.inc();
            for span in &chunk.pending.spans {
                let data = span.copy(span.pages(layout.page_bytes));
                self.write_back_writes.extend(layout.place(chunk, span.start_bytes, &data));
            }
        }
        chunk.pending.unwritten_bytes
    }

    fn plan_record(&mut self, ring: &mut Ring, table: &mut ChunkTable, layout: &DiskLayout) {
        let mut contents = Vec::new();
        for piece in self.pieces.iter().filter(|piece| !piece.data.is_empty()) {
            let pending = &mut table.chunks.get_mut(&piece.chunk).expect("it was checked").pending;
            if pending.first_position.is_none() {
                pending.first_position = Some(ring.head);
                ring.needed.insert((ring.head, piece.chunk));
                contents.extend(pending.partial_page(layout.page_bytes).map(|page| {
                    let entry = Entry::new(piece.chunk, page.start_bytes, &page.bytes, true);
                    (entry, Buf::copy_from(&page.bytes))
                }));
            }
            pending.last_position = Some(ring.head);
            let entry = Entry::new(piece.chunk, piece.offset_bytes, &piece.data, false);
            contents.push((entry, piece.data.clone()));
        }
        if contents.is_empty() && !(self.is_blocked && ring.can_free()) {
            return;
        }
        metrics::WRITE_AHEAD_RECORDS.inc();
        let (id, at) = (ring.next_id(), ring.head_offset_bytes());
        let record = format::encode(id, &contents, layout.page_bytes);
        let (area, before_end) = (&table.chunks[&AREA], (ring.size_bytes - at) as usize);
        let before_end = before_end.min(record.len());
        self.record_writes.extend(layout.place(area, at, &record.slice(..before_end)));
        self.record_writes.extend(layout.place(area, 0, &record.slice(before_end..)));
        self.record = Some((id, record.len()));
    }

    /// Applies the outcome, once the commit's journal records are durable and its other writes have
    /// been applied. The flags say whether the device had space for each kind of write.
    pub fn finish(
        self,
        ring: &mut Ring,
        table: &mut ChunkTable,
        page_bytes: u32,
        [has_record, has_write_backs]: [bool; 2],
    ) {
        for WriteBack { position, chunk: id, instance } in self.write_backs {
            let chunk = instance.and_then(|instance| table.same_chunk(id, instance));
            if has_write_backs || instance.is_none() {
                ring.needed.remove(&(position, id));
                chunk.into_iter().for_each(|chunk| chunk.pending.mark_written(page_bytes));
            } else if let Some(Chunk { pending, .. }) = chunk {
                pending.refused_write_backs += 1;
                let newer = pending.first_position.replace(position);
                if let Some(newer) = newer.filter(|&newer| newer != position) {
                    ring.needed.remove(&(newer, id));
                }
            }
        }
        if let Some((id, record_bytes)) = self.record.filter(|_| has_record) {
            ring.advance(id, record_bytes);
        }
        for piece in self.pieces {
            let Some(chunk) = table.same_chunk(piece.chunk, piece.instance) else { continue };
            if has_record && !piece.data.is_empty() {
                chunk.pending.push(piece.offset_bytes, &piece.data, page_bytes);
                ring.due
                    .extend((chunk.pending.unwritten_bytes >= DUE_BYTES).then_some(piece.chunk));
            }
            chunk.end_write(has_record, piece.completes_bytes);
        }
        // Waiting for space would hold up the deletions that can free it.
        if self.is_blocked && !(has_record && has_write_backs) {
            for piece in ring.queue.drain(..) {
                let chunk = table.same_chunk(piece.chunk, piece.instance);
                chunk.into_iter().for_each(|chunk| chunk.end_write(false, None));
            }
        }
    }
}
