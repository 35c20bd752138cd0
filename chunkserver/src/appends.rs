//! Appends, which need no task of their own unless they have to wait for the disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::rc::Rc;

use cairn_fabric::Incoming;
use cairn_protocol::ChunkId;
use cairn_protocol::wire::{Append, Refusal};
use cairn_reactor::sync::{Permit, mpsc};
use cairn_reactor::{Buf, BufList, spawn};
use cairn_ussfs::AppendHandle;

use crate::metrics;
use crate::requests::admit;
use crate::schedule::{Direction, IoPermit};
use crate::store::{ChunkStore, REQUEST_MIN_BYTES, refusal};
use crate::verify::check_append;

/// An append that has been checked.
struct CheckedAppend {
    head: Append,
    body: Buf,
    incoming: Incoming,
    permit: Permit,
}

impl CheckedAppend {
    fn length_bytes(&self) -> u32 {
        self.body.len().try_into().expect("it fits in a chunk")
    }
}

/// An append that was issued to the disk, and awaits its reply.
pub(crate) type InFlightAppend = (AppendHandle, Incoming, Permit, IoPermit);

/// Appends that wait behind another of their chunk. A chunk's appends must reach the disk in order,
/// so only the first waits in the scheduler.
#[derive(Default)]
pub(crate) struct AppendBacklog(RefCell<BTreeMap<ChunkId, VecDeque<CheckedAppend>>>);

pub(crate) fn start(store: Rc<ChunkStore>, head: Append, mut incoming: Incoming) {
    let body = incoming.take_body();
    let append = match check(&store, &head, &body, &incoming) {
        Ok(permit) => CheckedAppend { head, body, incoming, permit },
        Err(refusal) => return incoming.refuse(refusal),
    };
    match store.backlog.0.borrow_mut().entry(head.replica.chunk) {
        Entry::Occupied(waiting) => waiting.into_mut().push_back(append),
        Entry::Vacant(place) => {
            match store.scheduler.try_acquire(
                Direction::Write,
                head.priority,
                append.length_bytes(),
            ) {
                Some(io_permit) => issue(&store, append, io_permit),
                None => {
                    place.insert(VecDeque::new());
                    spawn(drain_backlog(store.clone(), append));
                }
            }
        }
    }
}

fn check(
    store: &ChunkStore,
    head: &Append,
    body: &Buf,
    incoming: &Incoming,
) -> Result<Permit, Refusal> {
    let chunk = head.replica.chunk;
    store.node.limits.note_foreground();
    let alignment_bytes = store.fs.info(chunk).map_err(refusal)?.alignment_bytes;
    let permit = admit(&store.append_budget, body.len().max(REQUEST_MIN_BYTES))?;
    let computed = incoming.block_checksums();
    check_append(store.stamp(chunk), body, computed, head.offset_bytes, alignment_bytes)
        .inspect_err(|_| metrics::CORRUPT_APPENDS.inc())?;
    Ok(permit)
}

async fn drain_backlog(store: Rc<ChunkStore>, mut append: CheckedAppend) {
    let chunk = append.head.replica.chunk;
    loop {
        let (priority, length_bytes) = (append.head.priority, append.length_bytes());
        let io_permit = store.scheduler.acquire(Direction::Write, priority, length_bytes).await;
        issue(&store, append, io_permit);
        let mut backlog = store.backlog.0.borrow_mut();
        match backlog.get_mut(&chunk).and_then(VecDeque::pop_front) {
            Some(next) => append = next,
            None => return drop(backlog.remove(&chunk)),
        }
    }
}

/// If the chunk was fenced while the append waited, USSFS refuses the append here.
fn issue(
    store: &ChunkStore,
    CheckedAppend { head, body, incoming, permit }: CheckedAppend,
    io_permit: IoPermit,
) {
    match store.fs.append(head.replica.chunk, head.epoch, head.offset_bytes, &body) {
        Ok(handle) => {
            metrics::APPENDS.inc();
            metrics::APPENDED_BYTES.inc_by(body.len() as u64);
            // If the append cannot be queued, dropping `incoming` refuses it.
            drop(store.appends.try_send((handle, incoming, permit, io_permit)));
        }
        Err(error) => incoming.refuse(refusal(error)),
    }
}

pub(crate) async fn reply_when_durable(
    store: Rc<ChunkStore>,
    mut in_flight: mpsc::Receiver<InFlightAppend>,
) {
    while let Some((handle, incoming, _permit, _io_permit)) = in_flight.recv().await {
        match store.fs.durable(handle).await {
            Ok(()) => incoming.reply(&(), BufList::new()),
            Err(error) => incoming.refuse(refusal(error)),
        }
    }
}
