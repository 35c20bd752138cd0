//! Appends, which need no task of their own unless they have to wait for the disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::rc::Rc;

use cairn_fabric::Incoming;
use cairn_protocol::ChunkId;
use cairn_protocol::wire::{Append, Refusal};
use cairn_reactor::sync::{Permit, mpsc};
use cairn_reactor::{Buf, BufList, spawn};
use cairn_ussfs::Ticket;

use crate::metrics;
use crate::requests::admit;
use crate::schedule::{Direction, Turn};
use crate::store::{REQUEST_MIN_BYTES, Store, refusal};
use crate::survey::check_append;

/// An append that has been checked.
struct Admitted {
    head: Append,
    body: Buf,
    incoming: Incoming,
    permit: Permit,
}

impl Admitted {
    fn length_bytes(&self) -> u32 {
        self.body.len().try_into().expect("it fits in a chunk")
    }
}

/// An append that was issued to the disk, and awaits its reply.
pub(crate) type Pending = (Ticket, Incoming, Permit, Turn);

/// Appends that wait behind another of their chunk. A chunk's appends must reach the disk in order,
/// so only the first waits in the scheduler.
#[derive(Default)]
pub(crate) struct Backlog(RefCell<BTreeMap<ChunkId, VecDeque<Admitted>>>);

pub(crate) fn take(store: Rc<Store>, head: Append, mut incoming: Incoming) {
    let body = incoming.take_body();
    let append = match check(&store, &head, &body, &incoming) {
        Ok(permit) => Admitted { head, body, incoming, permit },
        Err(refusal) => return incoming.refuse(refusal),
    };
    match store.backlog.0.borrow_mut().entry(head.replica.chunk) {
        Entry::Occupied(waiting) => waiting.into_mut().push_back(append),
        Entry::Vacant(place) => {
            match store.scheduler.try_turn(Direction::Write, head.priority, append.length_bytes()) {
                Some(turn) => issue(&store, append, turn),
                None => {
                    place.insert(VecDeque::new());
                    spawn(issue_in_turn(store.clone(), append));
                }
            }
        }
    }
}

fn check(store: &Store, head: &Append, body: &Buf, incoming: &Incoming) -> Result<Permit, Refusal> {
    let chunk = head.replica.chunk;
    store.node.pace.note_foreground();
    let granule_bytes = store.fs.info(chunk).map_err(refusal)?.granule_bytes;
    let permit = admit(&store.append_budget, body.len().max(REQUEST_MIN_BYTES))?;
    let computed = incoming.block_checksums();
    check_append(store.stamp(chunk), body, computed, head.offset_bytes, granule_bytes)
        .inspect_err(|_| metrics::CORRUPT_APPENDS.inc())?;
    Ok(permit)
}

async fn issue_in_turn(store: Rc<Store>, mut append: Admitted) {
    let chunk = append.head.replica.chunk;
    loop {
        let (priority, length_bytes) = (append.head.priority, append.length_bytes());
        let turn = store.scheduler.turn(Direction::Write, priority, length_bytes).await;
        issue(&store, append, turn);
        let mut backlog = store.backlog.0.borrow_mut();
        match backlog.get_mut(&chunk).and_then(VecDeque::pop_front) {
            Some(next) => append = next,
            None => return drop(backlog.remove(&chunk)),
        }
    }
}

/// If the chunk was fenced while the append waited, USSFS refuses the append here.
fn issue(store: &Store, Admitted { head, body, incoming, permit }: Admitted, turn: Turn) {
    match store.fs.append(head.replica.chunk, head.epoch, head.offset_bytes, &body) {
        Ok(ticket) => {
            metrics::APPENDS.inc();
            metrics::APPENDED_BYTES.inc_by(body.len() as u64);
            // If the append cannot be queued, dropping `incoming` refuses it.
            drop(store.appends.try_send((ticket, incoming, permit, turn)));
        }
        Err(error) => incoming.refuse(refusal(error)),
    }
}

pub(crate) async fn answer(store: Rc<Store>, mut pending: mpsc::Receiver<Pending>) {
    while let Some((ticket, incoming, _permit, _turn)) = pending.recv().await {
        match store.fs.durable(ticket).await {
            Ok(()) => incoming.reply(&(), BufList::new()),
            Err(error) => incoming.refuse(refusal(error)),
        }
    }
}
