//! A disk's worker's side of its readers: starting and stopping them, and giving them chunks' maps.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use cairn_protocol::Endpoint;
use cairn_protocol::wire::Readers;
use cairn_reactor::{Task, remote, spawn};
use cairn_ussfs::{ChunkMap, ReaderHandle};

use crate::node::Node;
use crate::read_service::{DiskLink, ReadJob};
use crate::requests::DiskService;
use crate::slots::SlotId;
use crate::store::ChunkStore;

/// The most lookups, and the most answers, that wait between a reader and its disk's worker.
const LOOKUPS_MAX: usize = 256;

/// Keeps a serving disk's readers as the node's slots assign them. They stop when this is dropped.
pub(crate) async fn run(node: Arc<Node>, slot: SlotId, thread: u16, service: Rc<DiskService>) {
    let (mut changes, mut running) = (node.slots.watch(), BTreeMap::new());
    let (store, worker) = (&service.store, Endpoint { address: node.config.address, thread });
    loop {
        let wanted = node.slots.readers_of(slot);
        if wanted.len() != running.len() || !wanted.iter().all(|it| running.contains_key(it)) {
            tracing::info!(disk = %store.fs.id(), thread, readers = ?wanted, "assigned readers");
        }
        running.retain(|reader, _| wanted.contains(reader));
        for reader in wanted {
            if !running.contains_key(&reader) {
                let (job, task) = connect(store, worker);
                running.extend(node.slots.start_reader(reader, job).then_some((reader, task)));
            }
        }
        service.readers.set(Readers::new(running.keys().copied()));
        changes.recv().await.expect("the slots outlive this task");
    }
}

/// A job for a reader, and the task that answers its lookups. Dropping the task stops the reader.
fn connect(store: &ChunkStore, worker: Endpoint) -> (ReadJob, Task<()>) {
    let ((lookups, mut asked), (answers, maps)) =
        (remote::channel(LOOKUPS_MAX), remote::channel(LOOKUPS_MAX));
    let link = DiskLink {
        disk: store.fs.id(),
        worker,
        lookups,
        limits: store.limits.clone(),
        cheap_reads: store.scheduler.cheap_reads.clone(),
        is_timing: store.scheduler.throttle.is_timing.clone(),
    };
    let fs = store.fs.clone();
    let task = spawn(async move {
        while let Some(chunk) = asked.recv().await {
            if let Some(map) = ChunkMap::of(&fs, chunk) {
                answers.try_send(map).ok();
            }
        }
    });
    (ReadJob { handle: ReaderHandle::of(&store.fs), link, maps }, task.abort_on_drop())
}
