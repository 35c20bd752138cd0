//! Preallocates real blocks for the reserved chunks in a sparse file, so that they can still be
//! written when the underlying file system is full.

use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::ChunkId;
use cairn_reactor::{BufMut, sleep};

use crate::chunk::Chunk;
use crate::error::is_out_of_space;
use crate::extents::Run;
use crate::metrics;
use crate::state::{Shared, State};

const WRITE_BYTES: u32 = 1 << 20;
const RETRY: Duration = Duration::from_secs(1);

/// Frees surplus preallocated extents, or takes the next run to preallocate.
fn next_run(shared: &Shared) -> Option<Run> {
    let (state, extent_bytes) = (&mut *shared.state.borrow_mut(), shared.layout().extent_bytes);
    let reserved = state.table.chunks.range(ChunkId::FIRST_RESERVED..).map(|(_, chunk)| chunk);
    let room = state.reserved_bytes / u64::from(extent_bytes);
    let wanted = u32::try_from(room).unwrap_or(u32::MAX);
    let wanted = wanted.saturating_sub(reserved.map(Chunk::extents).sum());
    let surplus = |state: &State| state.allocator.prealloc.count().saturating_sub(wanted);
    while let Some(run) = state.allocator.prealloc.take_first(surplus(state)) {
        shared.release(state, run);
    }
    let lacking = wanted - state.allocator.prealloc.count();
    state.allocator.take_highest(lacking.min(WRITE_BYTES.div_ceil(extent_bytes)))
}

pub(crate) async fn run(shared: Rc<Shared>) {
    let layout = *shared.layout();
    while shared.require_working().is_ok() {
        let Some(run) = next_run(&shared) else {
            shared.reserved_changed.notified().await;
            continue;
        };
        let at = layout.data_start_bytes + layout.extents_bytes(run.start);
        let zeros = BufMut::zeroed((run.count * layout.extent_bytes) as usize);
        metrics::count_write(zeros.len());
        match shared.disk.write_at(at, zeros).await {
            Ok(()) => shared.state.borrow_mut().allocator.prealloc.insert(run),
            Err(error) if is_out_of_space(&error) => {
                shared.release(&mut shared.state.borrow_mut(), run);
                sleep(RETRY).await;
            }
            Err(error) => shared.retire(format!("a write failed: {error}")),
        }
    }
}
