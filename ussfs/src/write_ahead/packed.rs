//! What a mounted disk does for packed chunks outside a commit.

use std::sync::atomic::Ordering::Relaxed;

use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, Epoch};
use cairn_reactor::{Buf, random};

use super::ring::{AREA, IN_PLACE_MIN_BYTES, Piece, Ring, area_min_bytes};
use crate::chunk::Chunk;
use crate::error::Result;
use crate::state::{Shared, State};
use crate::{ChunkInfo, ChunkState, Error};

/// The area is made only if this fraction of the disk stays free besides.
const FREE_DIVISOR: u32 = 16;
/// At least this much of an append's end goes into a record. The pages in place are written first,
/// so a blackout can leave just those on every replica. Segment recovery tells that from damage
/// only if a whole trailer is missing, and the last trailer lies in these bytes.
const RECORDED_END_BYTES: u32 = 1024;

/// For [`crate::Ussfs::add_write_ahead_area`].
pub(crate) async fn add_area(shared: &Shared, wanted_bytes: u64) -> Result<()> {
    let layout = shared.layout();
    let size_bytes = u32::try_from(wanted_bytes).unwrap_or(u32::MAX).min(CHUNK_MAX_BYTES);
    let extents = size_bytes / layout.extent_bytes;
    let size_bytes = extents * layout.extent_bytes;
    // In a sparse file, acknowledged appends might find no space to be written back to.
    if shared.options.sparse || size_bytes < area_min_bytes(layout.page_bytes) {
        return Ok(());
    }
    shared.raise_version().await?;
    let serial = {
        let state = &mut *shared.state.borrow_mut();
        if state.table.chunks.contains_key(&AREA) {
            return Ok(());
        }
        if shared.open_extents(state) < extents + layout.extents / FREE_DIVISOR
            || state.table.chunks.len() >= layout.max_chunks as usize
        {
            return Err(Error::NoSpace);
        }
        let info = ChunkInfo::new(ChunkState::Open, Epoch(random()), size_bytes, layout.page_bytes);
        state.table.chunks.insert(AREA, Chunk::new(info));
        shared.grow(state, AREA, size_bytes, false).expect("there is space");
        // A packed chunk's own record follows the area's, and is durable before any append is.
        state.ring = Some(Ring::new(&state.table.chunks[&AREA].info, layout.page_bytes));
        shared.status.write_ahead_bytes.store(size_bytes.into(), Relaxed);
        state.serial
    };
    shared.wait_durable(serial).await
}

/// Queues an append to a packed chunk that has space for it. Its last piece completes it, so a
/// chunk's appends end in order.
pub(crate) fn append(shared: &Shared, state: &mut State, id: ChunkId, at: u32, data: &Buf) {
    let (page_bytes, instance) =
        (shared.layout().page_bytes, state.table.chunks[&id].info.instance);
    let end_bytes = at + u32::try_from(data.len()).expect("the range was checked");
    let part = |from: u32, to: u32| data.slice((from - at) as usize..(to - at) as usize);
    let queue = |state: &mut State, offset_bytes, to, completes_bytes| {
        shared.enqueue(state);
        let (serial, data) = (state.serial, part(offset_bytes, to));
        let piece = Piece { serial, chunk: id, instance, offset_bytes, data, completes_bytes };
        state.ring.as_mut().expect("a packed chunk has an area").queue.push_back(piece);
    };
    shared.note_change(id);
    let limit_bytes = end_bytes.saturating_sub(RECORDED_END_BYTES);
    let pages = at.next_multiple_of(page_bytes)..limit_bytes - limit_bytes % page_bytes;
    let mut rest = at;
    if pages.len() >= IN_PLACE_MIN_BYTES as usize {
        queue(state, at, pages.start, None);
        shared.write(state, id, pages.start, &shared.aligned(&part(pages.start, pages.end)), false);
        rest = pages.end;
    }
    queue(state, rest, end_bytes, Some(end_bytes));
}

/// Waits until a chunk's extents hold all its appends, none of which may be in flight or follow.
/// It is an ordinary chunk from then on.
pub(crate) async fn unpack(shared: &Shared, id: ChunkId, instance: u64) -> Result<()> {
    let mut refused_before = None;
    loop {
        shared.require_working()?;
        {
            let state = &mut *shared.state.borrow_mut();
            let Chunk { info, pending, .. } = state.same_chunk(id, instance)?;
            if !info.packed {
                return Ok(());
            }
            if pending.unwritten_bytes == 0 {
                (info.packed, pending.spans) = (false, Vec::new());
                shared.journal(state, id);
                return Ok(());
            }
            match refused_before.replace(pending.refused_write_backs) {
                None => {
                    state.ring.as_mut().expect("a packed chunk has an area").due.insert(id);
                    shared.enqueue(state);
                }
                Some(before) if before < pending.refused_write_backs => return Err(Error::NoSpace),
                Some(_) => {}
            }
        }
        shared.committed.notified().await;
    }
}
