//! A segment's units in the stream's queue: who waits for them, and how they are merged, looked up
//! and reordered.

use std::mem::discriminant;

use cairn_fabric::Incoming;
use cairn_protocol::{Epoch, wire::WriteId};
use cairn_reactor::sync::oneshot;

use crate::{
    records::{RECORDS_MAX, Record},
    stream::{Block, Content, Entry, NoSpaceAction, Queue},
};

/// Who is told when a unit is durable.
pub enum Waiter {
    Change(WriteId, Incoming),
    /// A change that found no space, of which a part may lie in the units up to this one.
    Refused(WriteId, Incoming),
    Signal(oneshot::Sender<()>),
}

/// What the segment keeps with each of its units.
pub struct Origin {
    /// The attachment that made the change; none for the segment's own records.
    pub attachment: Epoch,
    pub waiters: Vec<Waiter>,
}

pub fn push(queue: &mut Queue<Origin>, content: Content, attachment: Epoch, held: bool) {
    queue.push(Entry { content, held, origin: Origin { attachment, waiters: Vec::new() } });
}

/// Adds a record, to the last unit if that can still take it.
pub fn push_record(queue: &mut Queue<Origin>, record: Record, attachment: Epoch, held: bool) {
    if let Some(last) = queue.last_unpinned()
        && (last.origin.attachment, last.held) == (attachment, held)
        && let Content::Records(records) = &mut last.content
        && records.len() < RECORDS_MAX
        && discriminant(&records[0]) == discriminant(&record)
    {
        return records.push(record);
    }
    push(queue, Content::Records(vec![record]), attachment, held);
}

/// The newest version of `block` that is not yet in the index: `Some(None)` if it is trimmed.
pub fn pending_version(queue: &Queue<Origin>, block: u32) -> Option<Option<Block>> {
    let trims = |record: &Record| match *record {
        Record::Trim { block: first, blocks } => (first..first + blocks).contains(&block),
        Record::Move { .. } | Record::Cut { .. } => false,
    };
    queue.entries().rev().find_map(|entry| match &entry.content {
        Content::Data(written, version) => (*written == block).then(|| Some(version.clone())),
        Content::Records(records) => records.iter().any(trims).then_some(None),
    })
}

/// Puts `unsent` back with GC's records first, since they make room and change no contents. Returns
/// the entries that `action` fails instead.
pub fn prioritize_gc(
    queue: &mut Queue<Origin>,
    unsent: Vec<Entry<Origin>>,
    action: NoSpaceAction,
) -> Vec<Entry<Origin>> {
    let is_move = |record: &Record| matches!(record, Record::Move { .. });
    let (moves, rest): (Vec<_>, Vec<_>) = unsent.into_iter().partition(|entry| {
        matches!(&entry.content, Content::Records(list) if list.iter().all(is_move)) && !entry.held
    });
    let (mut refused, rest): (Vec<_>, Vec<_>) = rest.into_iter().partition(|entry| match action {
        NoSpaceAction::Wait => false,
        NoSpaceAction::FailData => entry.is_data(),
        NoSpaceAction::FailChanges => entry.origin.attachment != Epoch::NONE,
    });
    moves.into_iter().chain(rest).for_each(|entry| queue.push(entry));
    // No part of a change may take effect after its answer, even if the answer is a failure.
    if let Some(last) = queue.origins_mut().rfind(|origin| origin.attachment != Epoch::NONE) {
        let waiters = refused.iter_mut().flat_map(|entry| entry.origin.waiters.drain(..));
        last.waiters.extend(waiters.map(|waiter| match waiter {
            Waiter::Change(write_id, request) => Waiter::Refused(write_id, request),
            other => other,
        }));
    }
    refused
}
