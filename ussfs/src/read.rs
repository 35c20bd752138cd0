//! Reading chunks.

use std::io;
use std::ops::Range;

use cairn_protocol::unit::UNREADABLE_FILL;
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId};
use cairn_reactor::{Buf, BufList, BufMut, disk::DiskOp, now};

use crate::error::Result;
use crate::state::Shared;
use crate::{ChunkState, Error, Ussfs, metrics};

/// A salvage gives up on a range after this many unreadable blocks in a row.
const SALVAGE_ERRORS_MAX: u32 = 32;

/// A part of what a read returns.
enum Part {
    /// A range of what the device returns.
    Device(DiskOp<Buf>, Range<usize>),
    /// Bytes of a packed chunk that are in memory.
    Pending(Buf),
}

/// While a read is in flight, keeps the extents that are freed meanwhile from being reused.
struct ReadGuard<'a>(&'a Shared, u64);

impl Drop for ReadGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.borrow_mut();
        state.reads_in_flight.remove(&self.1);
        self.0.reclaim(&mut state);
    }
}

impl Ussfs {
    /// Reads any range. Beyond a chunk's space or its sealed length the result is zeros; in other
    /// unwritten space it is whatever the device holds. A bad sector beyond an exact length is
    /// ignored.
    pub async fn read(&self, id: ChunkId, offset_bytes: u32, length_bytes: u32) -> Result<BufList> {
        let mut result = self.read_once(id, offset_bytes, length_bytes).await?;
        if result.is_err() {
            // A bad sector beyond a known end holds no data, so no repair would ever rewrite it.
            let info = self.info(id)?;
            let held_bytes = info.length_bytes.saturating_sub(offset_bytes).min(length_bytes);
            let wanted_bytes = if info.exact { held_bytes } else { length_bytes };
            result = self.read_once(id, offset_bytes, wanted_bytes).await?.map(|mut bytes| {
                bytes.push(BufMut::zeroed((length_bytes - wanted_bytes) as usize).freeze());
                bytes
            });
        }
        result.map_err(|error| {
            metrics::READ_ERRORS.inc();
            let (disk, page_bytes) = (self.id(), self.shared.layout().page_bytes);
            let pages = offset_bytes - offset_bytes % page_bytes
                ..(offset_bytes + length_bytes).next_multiple_of(page_bytes);
            if self.shared.state.borrow_mut().read_errors.count(now(), id, pages) {
                tracing::warn!(%disk, chunk = %id, offset_bytes, length_bytes, %error, "a read failed");
            }
            if self.shared.state.borrow().read_errors.are_too_many() {
                self.shared.retire(format!("reads keep failing: {error}"));
            }
            Error::Unreadable
        })
    }

    /// Like [`Self::read`], but with [`UNREADABLE_FILL`] for the blocks that the device cannot read.
    /// Zeros would be mistaken for space that was never written.
    pub async fn salvage(&self, id: ChunkId, offset_bytes: u32, length_bytes: u32) -> Result<Buf> {
        match self.read(id, offset_bytes, length_bytes).await {
            Err(Error::Unreadable) => {}
            result => return result.map(BufList::into_contiguous),
        }
        let block_bytes = self.shared.layout().page_bytes;
        let mut bytes = BufMut::new(length_bytes as usize);
        bytes.fill(UNREADABLE_FILL);
        let (mut done, mut errors) = (0, 0);
        while done < length_bytes && errors < SALVAGE_ERRORS_MAX {
            let at = offset_bytes + done;
            let step = (block_bytes - at % block_bytes).min(length_bytes - done);
            errors += 1;
            if let Ok(block) = self.read_once(id, at, step).await? {
                bytes[done as usize..][..step as usize].copy_from_slice(&block.into_contiguous());
                errors = 0;
            }
            done += step;
        }
        Ok(bytes.freeze())
    }

    async fn read_once(
        &self,
        id: ChunkId,
        offset_bytes: u32,
        length_bytes: u32,
    ) -> Result<io::Result<BufList>> {
        let shared = &*self.shared;
        shared.require_working()?;
        let end_bytes = offset_bytes.checked_add(length_bytes).ok_or(Error::Invalid)?;
        if end_bytes > CHUNK_MAX_BYTES {
            return Err(Error::Invalid);
        }
        let (parts, _guard) = {
            let mut state = shared.state.borrow_mut();
            let chunk = state.chunk(id)?;
            let sealed = chunk.info.state == ChunkState::Sealed;
            let end_bytes = if sealed { end_bytes.min(chunk.info.length_bytes) } else { end_bytes };
            let sector_bytes = shared.disk.logical_block_bytes() as usize;
            let (layout, mut parts) = (shared.layout(), Vec::new());
            for (range, span) in chunk.pending.split(offset_bytes..end_bytes, layout.page_bytes) {
                if let Some(span) = span {
                    parts.push(Part::Pending(span.copy(range)));
                    continue;
                }
                for (at, length) in chunk.pieces(layout.extent_bytes, range.start, range.end) {
                    let skip = usize::try_from(at % sector_bytes as u64).expect("below a sector");
                    let at = layout.data_start_bytes + at - skip as u64;
                    let op =
                        shared.disk.read_at(at, (skip + length).next_multiple_of(sector_bytes));
                    parts.push(Part::Device(op, skip..skip + length));
                }
            }
            state.reads_begun += 1;
            let read = state.reads_begun;
            state.reads_in_flight.insert(read);
            (parts, ReadGuard(shared, read))
        };
        let (mut bytes, mut has_read) = (BufList::new(), false);
        for part in parts {
            match part {
                Part::Pending(copy) => bytes.push(copy),
                Part::Device(op, range) => match op.await {
                    Ok(piece) => {
                        bytes.push(piece.slice(range));
                        has_read = true;
                    }
                    Err(error) => return Ok(Err(error)),
                },
            }
        }
        if has_read {
            shared.state.borrow_mut().read_errors.in_a_row = 0;
        }
        if bytes.len() < length_bytes as usize {
            bytes.push(BufMut::zeroed(length_bytes as usize - bytes.len()).freeze());
        }
        Ok(Ok(bytes))
    }
}
