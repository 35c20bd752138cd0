//! Works out which of a disk's archive records form a usable copy of the masters' state.

use crate::pb::{self, HistoryMark, archive_record::Content};

/// The bits of a position from here up are its generation.
pub const GENERATION_SHIFT: u32 = 40;

/// Indexes a disk's archive records, any of which may have been lost. `P` is a record's location.
#[derive(Debug, Default)]
pub struct ArchiveIndex<P> {
    promised: u64,
    known: u64,
    is_blank: bool,
    snapshot: Option<Snapshot<P>>,
    partial: Option<Snapshot<P>>,
    /// Batches of commands, each of which begins where the one before it ends.
    batches: Vec<Batch<P>>,
}

#[derive(Debug)]
struct Snapshot<P> {
    mark: HistoryMark,
    bytes: u64,
    pieces: Vec<P>,
}

#[derive(Debug)]
struct Batch<P> {
    after: HistoryMark,
    last: HistoryMark,
    place: P,
}

impl<P> ArchiveIndex<P> {
    /// Copies the highest `promised` and `known` into a new record, so that earlier records can be
    /// deleted.
    pub fn carry_forward(&self, record: &mut pb::ArchiveRecord) {
        record.promised = record.promised.max(self.promised);
        record.known = record.known.max(self.known);
    }

    pub fn push(&mut self, record: &pb::ArchiveRecord, place: P) {
        self.promised = self.promised.max(record.promised);
        self.known = self.known.max(record.known);
        if record.content.is_some() {
            self.is_blank = record.blank;
        }
        match &record.content {
            None => {}
            Some(Content::Discard(_)) => {
                (self.snapshot, self.partial, self.batches) = (None, None, Vec::new());
            }
            Some(Content::Commands(commands)) => {
                let [after, last] = [commands.after, commands.last].map(Option::unwrap_or_default);
                if self.batches.last().is_some_and(|batch| batch.last != after) {
                    self.batches.clear();
                }
                self.batches.push(Batch { after, last, place });
                self.known = self.known.max(last.position);
            }
            Some(Content::Piece(piece)) => self.push_piece(piece, place),
        }
    }

    fn push_piece(&mut self, piece: &pb::archive_record::Piece, place: P) {
        let mark = piece.mark.unwrap_or_default();
        if piece.offset_bytes == 0 {
            self.partial = Some(Snapshot { mark, bytes: 0, pieces: Vec::new() });
        }
        let is_next = |it: &Snapshot<P>| (it.mark, it.bytes) == (mark, piece.offset_bytes);
        let Some(mut snapshot) = self.partial.take().filter(is_next) else { return };
        snapshot.bytes += piece.data.len() as u64;
        snapshot.pieces.push(place);
        if snapshot.bytes < piece.total_bytes {
            self.partial = Some(snapshot);
        } else {
            self.snapshot = Some(snapshot);
            self.batches.retain(|batch| batch.last.position > mark.position);
            self.known = self.known.max(mark.position);
        }
    }

    /// The batches that continue from the Raft snapshot.
    fn continuation(&self) -> &[Batch<P>] {
        let joins = |(snapshot, first): (&Snapshot<P>, &Batch<P>)| {
            first.after.position <= snapshot.mark.position
        };
        let joins = self.snapshot.as_ref().zip(self.batches.first()).is_some_and(joins);
        if joins { &self.batches } else { &[] }
    }

    pub fn summary(&self) -> pb::ArchiveSummary {
        let last = self.continuation().last().map(|batch| batch.last);
        pb::ArchiveSummary {
            promised: self.promised,
            known: self.known,
            blank: self.is_blank,
            head: last.or(self.snapshot.as_ref().map(|snapshot| snapshot.mark)),
            partial: self.partial.as_ref().map(|partial| partial.mark),
            partial_bytes: self.partial.as_ref().map_or(0, |partial| partial.bytes),
        }
    }

    /// The length of the Raft snapshot, or of the part received of a new one if that is larger.
    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshot.iter().chain(&self.partial).map(|it| it.bytes).max().unwrap_or(0)
    }

    /// The records that make up the head, in the order in which they are replayed.
    pub fn contents(&self) -> impl Iterator<Item = &P> {
        let pieces = self.snapshot.iter().flat_map(|snapshot| &snapshot.pieces);
        pieces.chain(self.continuation().iter().map(|batch| &batch.place))
    }

    /// The records with content that must be kept.
    pub fn needed(&self) -> impl Iterator<Item = &P> {
        self.contents().chain(self.partial.iter().flat_map(|partial| &partial.pieces))
    }
}

/// An archive that is kept in memory, for the nodes of a benchmark or a test.
impl ArchiveIndex<pb::ArchiveRecord> {
    /// Applies `directives`, and turns `report` into the next request.
    pub fn apply_directives(
        &mut self,
        directives: pb::ArchiveDirectives,
        report: &mut pb::SyncArchive,
    ) {
        for record in directives.store {
            self.push(&record.clone(), record);
        }
        report.extract = directives.read_from.map(|first| {
            let mut rest = self.contents().skip(first.try_into().unwrap_or(usize::MAX));
            let mut bytes = 0;
            let records = std::iter::from_fn(|| {
                let record = (bytes < EXTRACT_BYTES).then(|| rest.next())??;
                bytes += prost::Message::encoded_len(record);
                Some(record.clone())
            });
            pb::ArchiveExtract { first, records: records.collect(), more: rest.next().is_some() }
        });
        let batches = self.batches.iter().map(|it| prost::Message::encoded_len(&it.place) as u64);
        report.wants_snapshot = batches.sum::<u64>() > self.snapshot_bytes().max(1 << 20);
        (report.term, report.summary) = (directives.term, Some(self.summary()));
    }
}

/// An extract takes no further record once it is this large.
pub const EXTRACT_BYTES: usize = 2 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(position: u64) -> Option<HistoryMark> {
        Some(HistoryMark { position, digest: position })
    }

    fn batch(after: u64, last: u64) -> Content {
        let (after, last) = (mark(after), mark(last));
        Content::Commands(pb::archive_record::Commands { after, last, commands: Vec::new() })
    }

    /// One of the two bytes of a snapshot.
    fn half(position: u64, offset_bytes: u64) -> Content {
        let (mark, data) = (mark(position), vec![0]);
        Content::Piece(pb::archive_record::Piece { mark, total_bytes: 2, offset_bytes, data })
    }

    #[test]
    fn the_head_is_a_whole_snapshot_and_the_commands_that_join_it() {
        for (case, records, head, known, contents) in [
            ("a batch", vec![batch(3, 4)], Some(4), 4, vec![0, 1, 2]),
            ("half a snapshot", vec![half(9, 0), batch(3, 9)], Some(9), 9, vec![0, 1, 3]),
            ("a lost batch", vec![batch(3, 4), batch(5, 6)], Some(3), 6, vec![0, 1]),
            ("a lost piece", vec![half(9, 1), batch(9, 10)], Some(3), 10, vec![0, 1]),
            (
                "commands while a snapshot comes",
                vec![batch(3, 4), batch(4, 6), half(5, 0), batch(6, 7), half(5, 1)],
                Some(7),
                7,
                vec![4, 6, 3, 5],
            ),
            ("another history", vec![batch(3, 4), half(9, 0), half(9, 1)], Some(9), 9, vec![3, 4]),
            ("discarded", vec![batch(3, 4), Content::Discard(true)], None, 4, vec![]),
        ] {
            let mut index = ArchiveIndex::default();
            for (place, content) in [half(3, 0), half(3, 1)].into_iter().chain(records).enumerate()
            {
                index.push(&pb::ArchiveRecord { content: Some(content), ..<_>::default() }, place);
            }
            let summary = index.summary();
            assert_eq!((summary.head, summary.known), (head.and_then(mark), known), "{case}");
            assert_eq!(index.contents().copied().collect::<Vec<_>>(), contents, "{case}");
        }
    }
}
