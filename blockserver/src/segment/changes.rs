//! Turns writes and trims into units of the log, and answers them.

use std::{ops::Range, rc::Rc};

use cairn_fabric::Incoming;
use cairn_protocol::{
    BLOCK_BYTES, Epoch, crc32c,
    unit::Trailer,
    wire::{self, Code, IO_MAX_BLOCKS, WriteId},
};
use cairn_reactor::{Buf, BufMut, Safeguard, now, sabotaged, spawn};
use smallvec::SmallVec;

use super::{
    Segment, answer,
    fetch::UnitRange,
    head,
    log::{Block, Content, Entry, Waiter},
};
use crate::{
    lanes::{Admission, Lanes, Outcome},
    metrics,
    records::{Address, Record},
};

const BLOCK: u64 = BLOCK_BYTES as u64;

/// A change to part of a block, which has to be merged with the rest of it.
struct Patch {
    block: u32,
    within: Range<usize>,
    /// `None` for zeros.
    data: Option<Buf>,
    /// The stored version that has been read for the merge.
    base: Option<(Address, Block)>,
}

enum Body {
    /// Whole blocks from this one on, and the array of their checksums.
    Blocks(u32, Buf, Buf),
    Trim(Range<u32>),
}

/// A parsed write or trim: its whole blocks, and its partial blocks.
struct Change {
    write_id: WriteId,
    body: Body,
    patches: SmallVec<[Patch; 2]>,
}

/// A range of bytes as its whole blocks, and the parts of blocks before and after them.
struct Split {
    whole: Range<u32>,
    before: Option<(u32, Range<usize>)>,
    after: Option<(u32, Range<usize>)>,
}

fn split(offset_bytes: u64, length_bytes: u64, segment_blocks: u32) -> Result<Split, Code> {
    let end_bytes = offset_bytes.checked_add(length_bytes).ok_or(Code::Invalid)?;
    if length_bytes == 0 || end_bytes > u64::from(segment_blocks) * BLOCK {
        return Err(Code::Invalid);
    }
    let at = |bytes: u64| {
        let block = u32::try_from(bytes / BLOCK).expect("within the segment");
        (block, usize::try_from(bytes % BLOCK).expect("within a block"))
    };
    let ((first, from), (last, to)) = (at(offset_bytes), at(end_bytes));
    if first == last {
        return Ok(Split { whole: first..first, before: Some((first, from..to)), after: None });
    }
    Ok(Split {
        whole: first + u32::from(from > 0)..last,
        before: (from > 0).then_some((first, from..BLOCK_BYTES)),
        after: (to > 0).then_some((last, 0..to)),
    })
}

fn checksums(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&crc| u32::from_le_bytes(crc))
}

fn parse_write(
    write: &wire::Write,
    request: &mut Incoming,
    segment_blocks: u32,
) -> Result<Change, Code> {
    let Split { whole, before, after } =
        split(write.offset_bytes, write.length_bytes, segment_blocks)?;
    let parts = whole.len() + usize::from(before.is_some()) + usize::from(after.is_some());
    let length_bytes = usize::try_from(write.length_bytes).map_err(|_| Code::Invalid)?;
    let (data, crcs) = request.take_body_split(length_bytes).ok_or(Code::Invalid)?;
    if parts > IO_MAX_BLOCKS as usize || crcs.len() != parts * 4 {
        return Err(Code::Invalid);
    }
    // ChunkServers check whole blocks too, but their refusal would hold up the whole log.
    if !wire::block_parts(write.offset_bytes, &data).map(crc32c).eq(checksums(&crcs)) {
        return Err(Code::Corrupt);
    }
    let start = before.as_ref().map_or(0, |(_, within)| within.len());
    let end = start + whole.len() * BLOCK_BYTES;
    let first_crc = 4 * usize::from(before.is_some());
    let patch = |(block, within), bytes: Range<usize>| Patch {
        block,
        within,
        data: Some(data.slice(bytes)),
        base: None,
    };
    let patches = [before.map(|p| patch(p, 0..start)), after.map(|p| patch(p, end..length_bytes))];
    Ok(Change {
        write_id: write.write_id,
        body: Body::Blocks(whole.start, data.slice(start..end), crcs.slice(first_crc..)),
        patches: patches.into_iter().flatten().collect(),
    })
}

impl Segment {
    pub(super) fn write(self: &Rc<Self>, mut request: Incoming) {
        let write: wire::Write = head(&request);
        match parse_write(&write, &mut request, self.blocks) {
            Ok(change) => {
                metrics::WRITTEN_BYTES.inc_by(write.length_bytes);
                self.admit(change, request);
            }
            Err(code) => answer(request, Err(code)),
        }
    }

    pub(super) fn zero(self: &Rc<Self>, request: Incoming) {
        let zero: wire::Zero = head(&request);
        match split(zero.offset_bytes, zero.length_bytes, self.blocks) {
            Ok(Split { whole, before, after }) => {
                let patch = |(block, within)| Patch { block, within, data: None, base: None };
                let patches = before.into_iter().chain(after).map(patch).collect();
                self.admit(
                    Change { write_id: zero.write_id, body: Body::Trim(whole), patches },
                    request,
                );
            }
            Err(code) => answer(request, Err(code)),
        }
    }

    pub(super) async fn announce(self: &Rc<Self>, announce: wire::Announce) -> Outcome {
        self.raise_attachment(announce.attachment);
        self.expect_writes();
        let earlier = Epoch(1)..announce.attachment;
        self.wait_until(|log| !log.entries().any(|entry| earlier.contains(&entry.attachment)))
            .await?;
        Ok(())
    }

    pub(super) fn raise_attachment(&self, attachment: Epoch) {
        if attachment > self.attachment.get() {
            self.attachment.set(attachment);
            self.lanes.replace(Lanes::default());
        }
    }

    fn admit(self: &Rc<Self>, mut change: Change, mut request: Incoming) {
        let write_id = change.write_id;
        self.raise_attachment(write_id.attachment);
        if write_id.attachment != self.attachment.get() || write_id.attachment == Epoch::NONE {
            return answer(request, Err(Code::Detached));
        }
        if !sabotaged(Safeguard::DuplicateCheck) {
            let admission = self.lanes.borrow_mut().admit(&write_id, request);
            request = match admission {
                Admission::Execute(request) => request,
                Admission::Answer(request, outcome) => return answer(request, outcome),
                Admission::Joined => return,
            };
        }
        if change.patches.is_empty() {
            return self.enqueue(change, SmallVec::new(), request);
        }
        let (segment, index_use) = (self.clone(), self.index_users.clone());
        spawn(async move {
            match segment.merge(&mut change).await {
                Ok(merged) => segment.enqueue(change, merged, request),
                Err(code) => segment.complete_change(&write_id, request, Err(code)),
            }
            drop(index_use);
        });
    }

    /// Merges each patch with its block's newest version; `None` is a block that stays a hole.
    /// There is no await between reading those versions and returning, so the caller can log the
    /// results as the next versions (safety rule 4).
    async fn merge(&self, change: &mut Change) -> Result<SmallVec<[Option<Block>; 2]>, Code> {
        'again: loop {
            self.check_open()?;
            if change.write_id.attachment != self.attachment.get() {
                return Err(Code::Detached);
            }
            if self.lanes.borrow().is_completed(&change.write_id) {
                return Err(Code::Busy);
            }
            let mut merged = SmallVec::new();
            for patch in &mut change.patches {
                let pending = self.log.borrow().pending_version(patch.block);
                let newest = match (pending, &patch.base) {
                    (Some(version), _) => version,
                    (None, base) => match (self.stored_at(patch.block)?, base) {
                        (None, _) => None,
                        (Some(address), Some((read, base))) if address == *read => {
                            Some(base.clone())
                        }
                        (Some(address), _) => {
                            patch.base =
                                Some((address, self.read_block(patch.block, address).await?));
                            continue 'again;
                        }
                    },
                };
                merged.push(patch.apply(newest));
            }
            return Ok(merged);
        }
    }

    fn stored_at(&self, block: u32) -> Result<Option<Address>, Code> {
        let index = self.index();
        if index.head().suspect.touches(block..block + 1) {
            return Err(Code::Lost);
        }
        let place = index.head().map.get(block);
        Ok(place.map(|at| Address { chunk: index.chunk(at.slot), offset_bytes: at.offset_bytes }))
    }

    async fn read_block(&self, block: u32, at: Address) -> Result<Block, Code> {
        let wanted = UnitRange { offset_bytes: at.offset_bytes, units: 1, first_block: block };
        let unit = self.read_units(at.chunk, wanted).await?;
        Ok(Block { data: unit.slice(..BLOCK_BYTES), crc: Trailer::of(&unit).data_crc })
    }

    fn enqueue(&self, change: Change, merged: SmallVec<[Option<Block>; 2]>, request: Incoming) {
        let attachment = change.write_id.attachment;
        let mut log = self.log.borrow_mut();
        // Data goes last, so that the change's waiter is refused with it if there is no space.
        let holes = change.patches.iter().zip(&merged).filter(|(_, block)| block.is_none());
        for (patch, _) in holes {
            log.push_record(Record::Trim { block: patch.block, blocks: 1 }, attachment);
        }
        match change.body {
            Body::Trim(Range { start, end }) if start < end => {
                log.push_record(Record::Trim { block: start, blocks: end - start }, attachment);
            }
            Body::Trim(_) => {}
            Body::Blocks(first, data, crcs) => {
                let starts = (0..data.len()).step_by(BLOCK_BYTES);
                for ((block, start), crc) in (first..).zip(starts).zip(checksums(&crcs)) {
                    let data = data.slice(start..start + BLOCK_BYTES);
                    log.push(Content::Data(block, Block { data, crc }), attachment);
                }
            }
        }
        for (patch, block) in change.patches.iter().zip(merged) {
            if let Some(block) = block {
                log.push(Content::Data(patch.block, block), attachment);
            }
        }
        log.await_last(Waiter::Change(change.write_id, request));
        (log.expects_writes, log.last_change) = (true, now());
        self.writer.notify_one();
    }

    /// Tells a unit's waiters its outcome.
    pub(super) fn finish(&self, entry: Entry, outcome: Outcome) {
        for waiter in entry.waiters {
            match waiter {
                Waiter::Change(write_id, request) => {
                    self.complete_change(&write_id, request, outcome)
                }
                Waiter::Refused(write_id, request) => {
                    self.complete_change(&write_id, request, outcome.and(Err(Code::NoSpace)));
                }
                Waiter::Signal(signal) if outcome.is_ok() => drop(signal.send(())),
                Waiter::Signal(_) => {}
            }
        }
    }

    fn complete_change(&self, write_id: &WriteId, request: Incoming, outcome: Outcome) {
        answer(request, outcome);
        if write_id.attachment == self.attachment.get() {
            let repeat = self.lanes.borrow_mut().finish(write_id, outcome);
            repeat.into_iter().for_each(|repeat| answer(repeat, outcome));
        }
    }
}

impl Patch {
    fn apply(&self, base: Option<Block>) -> Option<Block> {
        let mut data = match (base, &self.data) {
            (None, None) => return None,
            (None, Some(_)) => BufMut::zeroed(BLOCK_BYTES),
            (Some(base), _) => {
                // The new checksum must not cover up bytes that were corrupted in memory.
                let intact = crc32c(&base.data) == base.crc || sabotaged(Safeguard::CrcCheck);
                assert!(intact, "a verified block changed in memory");
                BufMut::copy_from(&base.data)
            }
        };
        match &self.data {
            Some(bytes) => data[self.within.clone()].copy_from_slice(bytes),
            None => data[self.within.clone()].fill(0),
        }
        Some(Block { crc: crc32c(&data), data: data.freeze() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_split_into_whole_blocks_and_edges() {
        for (offset, length, whole, before, after) in [
            (0, 8192, 0..2, None, None),
            (4096, 10, 1..1, Some((1, 0..10)), None),
            (4100, 4092, 2..2, Some((1, 4..4096)), None),
            (4095, 2, 1..1, Some((0, 4095..4096)), Some((1, 0..1))),
            (1, 12_288, 1..3, Some((0, 1..4096)), Some((3, 0..1))),
        ] {
            let split = split(offset, length, 4).unwrap();
            assert_eq!((split.whole, split.before, split.after), (whole, before, after));
        }
        for (offset, length) in [(0, 0), (16_384, 1), (1, 16_384), (u64::MAX, 2)] {
            assert_eq!(split(offset, length, 4).err(), Some(Code::Invalid));
        }
    }
}
