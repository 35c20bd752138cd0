//! Builds a segment's index from its checkpoint and the log since.
//!
//! | What replay meets | What it does |
//! |---|---|
//! | A unit at or before the last one applied | Skips it: it was sent again to the next chunk |
//! | The next counter, or 1 of a later epoch | Applies it |
//! | Any other counter, a missing trailer, lost records, a lost chunk or checkpoint | A gap |
//! | A lost page of the checkpoint | Nothing: pages are read when they are needed |
//! | A data unit whose data is damaged | Applies it; reading that block fails |
//! | The same before an accepted loss | Skips it; the block keeps its older contents |
//! | A format of a later release | Stops, and the segment does not serve |

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, SnapshotId,
    pb::{ChunkPurpose, log_entry::Step},
    unit::{Kind, Sequence, Trailer, UNIT_BYTES, UnknownUnit},
    wire::Priority,
};
use cairn_reactor::yield_now;
use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::error;

use super::{
    stored::{self, CheckpointChunks},
    walk::PageWalk,
};
use crate::{
    chunks::{BackgroundError, ChunkClient, UnitRange, scan},
    format_error::FormatError,
    index::{
        Index, PAGE_BLOCKS, Page, PageAddress,
        codec::{self, Opening},
    },
    meta::{Chunk, ChunkState, Closed, MetaClient},
    records::{self, Record},
};

const CHUNKS_AT_ONCE: usize = 3;
const RECORD_READS_AT_ONCE: usize = 32;
/// The most units in one read of a checkpoint.
const READ_UNITS: u32 = 512;

/// Why a segment's index could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Closed(#[from] Closed),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Unit(#[from] UnknownUnit),
}

/// What could be read of one chunk of the log.
struct ChunkContents {
    chunk: Rc<Chunk>,
    units: Vec<Trailer>,
    /// The offsets of the units whose data is lost, where the operator has accepted the loss.
    loss_accepted: BTreeSet<u32>,
    /// By the offset of their unit.
    records: BTreeMap<u32, Vec<Record>>,
}

fn follows(last: Sequence, next: Sequence) -> bool {
    next.counter == if next.epoch == last.epoch { last.counter + 1 } else { 1 }
}

/// The index at the checkpoint: empty if there has been none, `None` if its root is lost.
async fn read_checkpoint(chunks: &ChunkClient) -> Result<Option<Index>, LoadError> {
    let ids = chunks.meta.borrow().checkpoint.clone();
    let Some(&chunk) = ids.first() else { return Ok(Some(Index::default())) };
    let first = UnitRange { offset_bytes: 0, units: 1, first_block: 0 };
    let Some(unit) = chunks.read(chunk, first).await? else { return Ok(None) };
    Trailer::of(&unit).kind()?;
    let Opening::Root { length_bytes } = codec::opening(&unit[..BLOCK_BYTES])? else {
        return read_v1(chunks, ids).await;
    };
    let root = match unit[..BLOCK_BYTES].get(..length_bytes as usize) {
        Some(root) => Some(root.to_vec()),
        None => {
            let at = PageAddress { chunk, offset_bytes: 0, length_bytes };
            stored::read(chunks, at, Priority::default()).await?
        }
    };
    let all = CheckpointChunks::of(&chunks.meta);
    Ok(root.map(|root| codec::decode_root(&root, |page| all.locate(page))).transpose()?)
}

/// The same for version 1, all of which must be read.
async fn read_v1(chunks: &ChunkClient, ids: Vec<ChunkId>) -> Result<Option<Index>, LoadError> {
    let (mut bytes, mut first_block) = (Vec::new(), 0);
    for id in ids {
        let Some(chunk) = chunks.meta.chunk(id) else { return Ok(None) };
        // The first unit of an append says how many follow.
        let mut offset_bytes = 0;
        while offset_bytes < chunk.length_bytes.get() {
            let first = UnitRange { offset_bytes, units: 1, first_block };
            let Some(unit) = chunks.read(id, first).await? else { return Ok(None) };
            Trailer::of(&unit).kind()?;
            let units = (u32::from(Trailer::of(&unit).following) + 1).min(READ_UNITS);
            let wanted = UnitRange { units, ..first };
            let Some(read) = chunks.read(id, wanted).await? else { return Ok(None) };
            for unit in read.chunks(UNIT_BYTES) {
                bytes.extend_from_slice(&unit[..BLOCK_BYTES]);
                offset_bytes = Trailer::of(unit).next_offset_bytes(chunk.alignment_bytes);
            }
            first_block += units;
        }
    }
    Ok(Some(codec::v1::decode(&bytes)?))
}

/// One replay of a segment of `blocks` blocks.
pub struct Replay<'a> {
    pub chunks: &'a ChunkClient,
    pub meta: &'a MetaClient,
    pub blocks: u32,
}

impl Replay<'_> {
    pub async fn run(&self) -> Result<Index, LoadError> {
        let with_chunk = |step: &Step| match step {
            Step::Chunk(id) => (step.clone(), self.meta.chunk(ChunkId(*id))),
            _ => (step.clone(), None),
        };
        let steps: Vec<_> = self.meta.borrow().log.values().map(with_chunk).collect();
        let accepted = steps.iter().any(|(step, _)| matches!(step, Step::AcceptedLoss(_)));
        let mut index = match read_checkpoint(self.chunks).await? {
            Some(index) if !accepted => index,
            Some(index) if !self.meta.borrow().checkpoint.is_empty() => {
                self.salvage_lost_pages(index).await?
            }
            _ if accepted => {
                let mut index = Index::default();
                index.mark_cuts_suspect(&self.meta.borrow().needed_cuts(), self.blocks);
                self.salvage(index, |_| true).await?
            }
            _ => {
                let mut index = Index::default();
                self.note_gap(&mut index, "its checkpoint");
                index
            }
        };

        let read = async |(step, chunk): (Step, Option<Rc<Chunk>>)| match chunk {
            Some(chunk) => self.read_contents(chunk).await.map(|contents| (step, Some(contents))),
            None => Ok((step, None)),
        };
        let mut steps = std::pin::pin!(stream::iter(steps).map(read).buffered(CHUNKS_AT_ONCE));
        while let Some((step, contents)) = steps.try_next().await? {
            match (step, contents) {
                (Step::Chunk(_), Some(contents)) => self.apply_contents(&mut index, &contents)?,
                (Step::Chunk(_), None) => self.note_gap(&mut index, "a chunk of its log"),
                (Step::RevertTo(snapshot), _) => index.revert(SnapshotId(snapshot), self.blocks),
                (Step::AcceptedLoss(loss), _) => {
                    index.accept_loss(&loss.chunks.into_iter().map(ChunkId).collect::<Vec<_>>());
                }
            }
            yield_now().await;
        }
        let meta = self.meta.borrow();
        index.retain_snapshots(|snapshot| meta.keeps_snapshot(snapshot));
        Ok(index)
    }

    fn note_gap(&self, index: &mut Index, what: &str) {
        error!(segment = %self.meta.id, "no good copy of {what} is left; older blocks are suspect");
        index.mark_cuts_suspect(&self.meta.borrow().needed_cuts(), self.blocks);
        index.mark_all_suspect(self.blocks);
    }

    /// After the masters were restored, a log can have moves into chunks that they do not list.
    /// Such blocks stay at their old place, which has the same contents until that chunk is
    /// deleted.
    fn can_apply(&self, record: &Record) -> bool {
        match record {
            Record::Move { to, .. } => self.meta.borrow().chunks.contains_key(&to.chunk),
            Record::Trim { .. } | Record::Cut { .. } => true,
        }
    }

    async fn read_contents(&self, chunk: Rc<Chunk>) -> Result<ChunkContents, LoadError> {
        let is_loss_accepted = self.meta.borrow().accepts_loss_in(chunk.id);
        let (units, loss_accepted): (Vec<_>, BTreeSet<_>) = if is_loss_accepted {
            let found = scan::after_loss(self.chunks, &chunk).await?;
            let lost = found.iter().filter(|unit| unit.intact != 1);
            let lost = lost.map(|unit| unit.trailer.offset_bytes).collect();
            (found.iter().map(|unit| unit.trailer).collect(), lost)
        } else {
            (scan::trailers(self.chunks, &chunk).await?, BTreeSet::new())
        };
        let read = async |unit: &Trailer| {
            let wanted = UnitRange { offset_bytes: unit.offset_bytes, units: 1, first_block: 0 };
            let bytes = self.chunks.read(chunk.id, wanted).await?;
            let mut records =
                bytes.map(|bytes| records::decode(&bytes[..BLOCK_BYTES])).transpose()?;
            records.iter_mut().for_each(|records| records.retain(|record| self.can_apply(record)));
            Ok::<_, LoadError>(records.map(|records| (unit.offset_bytes, records)))
        };
        let with_records = units.iter().filter(|unit| {
            unit.kind() == Ok(Kind::Records) && !loss_accepted.contains(&unit.offset_bytes)
        });
        let reads = stream::iter(with_records).map(read).buffered(RECORD_READS_AT_ONCE);
        let records = reads.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        Ok(ChunkContents { chunk, units, loss_accepted, records })
    }

    fn apply_contents(&self, index: &mut Index, contents: &ChunkContents) -> Result<(), LoadError> {
        let ChunkContents { chunk, units, loss_accepted, records } = contents;
        let (mut last, mut next_bytes) = (index.sequence, 0);
        let mut batch = index.batch(chunk.id);
        for unit in units {
            next_bytes = unit.next_offset_bytes(chunk.alignment_bytes);
            if unit.sequence <= last {
                continue;
            }
            if !follows(last, unit.sequence) {
                self.note_gap(batch.index(), "part of its log");
            }
            last = unit.sequence;
            match (unit.kind()?, records.get(&unit.offset_bytes)) {
                (Kind::Data, _) if loss_accepted.contains(&unit.offset_bytes) => {}
                (Kind::Data, _) if unit.block < self.blocks => {
                    batch.write(unit.block, unit.offset_bytes)
                }
                (Kind::Records, Some(records)) => drop(batch.apply(records)),
                (Kind::Records, None) => self.note_gap(batch.index(), "some records of its log"),
                _ => return Err(FormatError::Malformed("unit of the log").into()),
            }
        }
        drop(batch);
        index.sequence = last;
        if next_bytes < chunk.length_bytes.get() || chunk.state.get() == ChunkState::Lost {
            self.note_gap(index, "the end of a chunk of its log");
        }
        Ok(())
    }

    /// Reads every page of a checkpoint, and salvages those that are lost.
    async fn salvage_lost_pages(&self, mut index: Index) -> Result<Index, LoadError> {
        let mut walk = PageWalk::new(self.chunks, 0..u32::MAX, Priority::default());
        let mut lost = BTreeSet::new();
        loop {
            match walk.next(|| &index, |_, _| true).await {
                Ok(Some((number, page))) => lost.extend(page.filter(Page::is_lost).map(|_| number)),
                Ok(None) if lost.is_empty() => return Ok(index),
                Ok(None) => break,
                Err(BackgroundError::Closed) => return Err(Closed.into()),
                // A replica that may come back is waited for.
                Err(BackgroundError::Failed) => {}
            }
        }
        index.pages.reset(lost.iter().copied());
        self.salvage(index, |block| lost.contains(&(block / PAGE_BLOCKS))).await
    }

    /// The best guess at what a checkpoint had lost, once an operator has accepted the loss: the
    /// newest version of each such block in the chunks that the checkpoint covered. The blocks'
    /// trims are gone, and snapshots have holes there.
    async fn salvage(
        &self,
        mut index: Index,
        is_lost: impl Fn(u32) -> bool,
    ) -> Result<Index, LoadError> {
        let covered: Vec<Rc<Chunk>> = {
            let meta = self.meta.borrow();
            let in_log = |chunk: &Chunk| meta.log_chunks().any(|logged| logged.id == chunk.id);
            let chunks = meta.chunks.values().filter(|c| c.purpose != ChunkPurpose::Checkpoint);
            chunks.filter(|chunk| !in_log(chunk)).cloned().collect()
        };
        let mut newest = BTreeMap::new();
        for chunk in covered {
            let units = scan::with_siblings(self.chunks, &chunk).await?;
            let mut batch = index.batch(chunk.id);
            for unit in
                units.iter().filter(|unit| unit.kind() == Ok(Kind::Data) && is_lost(unit.block))
            {
                let known = newest.entry(unit.block).or_insert(unit.sequence);
                if unit.sequence >= *known {
                    *known = unit.sequence;
                    batch.write(unit.block, unit.offset_bytes);
                }
            }
        }
        Ok(index)
    }
}
