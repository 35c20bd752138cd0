//! Answering the fabric's requests.

use std::rc::{Rc, Weak};

use cairn_fabric::Incoming;
use cairn_protocol::unit::{UNIT_ALIGN, UNIT_STRIDE};
use cairn_protocol::wire::{
    self, Append, Check, Class, Code, Create, FETCH_MAX_BYTES, Fence, Fenced, Fetch, Fetched, Op,
    Priority, Refusal, Repair, RepairFetch, Repaired, Replica, Request, Scan, Scanned,
};
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId};
use cairn_reactor::sync::{Permit, Semaphore};
use cairn_reactor::{Buf, BufList, Safeguard, sabotaged, spawn};
use cairn_ussfs::{ChunkInfo, ChunkState, Error};
use zerocopy::IntoBytes;

use crate::repair::{RepairPlan, RepairSource};
use crate::schedule::Direction;
use crate::store::{ChunkStore, REQUEST_MIN_BYTES, refusal};
use crate::verify::WINDOW_BYTES;
use crate::{appends, metrics};

const SOURCES_MAX: usize = 32;

type Stores = [(DiskId, Weak<ChunkStore>)];
type Answer<R> = Result<(<R as Request>::Reply, BufList), Refusal>;

pub(crate) fn handle(stores: &Stores, incoming: Incoming) {
    match incoming.op() {
        Op::Append => {
            let head = incoming.parse::<Append>();
            match head.and_then(|head| Ok((find(stores, head.replica)?, head))) {
                Ok((store, head)) => appends::start(store, head, incoming),
                Err(refusal) => incoming.refuse(refusal),
            }
        }
        Op::Fetch => serve::<Fetch>(stores, incoming),
        Op::RepairFetch => serve::<RepairFetch>(stores, incoming),
        Op::Scan => serve::<Scan>(stores, incoming),
        Op::Create => serve::<Create>(stores, incoming),
        Op::Fence => serve::<Fence>(stores, incoming),
        Op::Repair => serve::<Repair>(stores, incoming),
        Op::Check => serve::<Check>(stores, incoming),
        _ => incoming.refuse(Code::Unsupported.into()),
    }
}

fn find(stores: &Stores, replica: Replica) -> Result<Rc<ChunkStore>, Refusal> {
    if replica.chunk.is_reserved() {
        return Err(Code::Invalid.into());
    }
    let found = stores.iter().find(|(disk, _)| *disk == replica.disk);
    found.and_then(|(_, store)| store.upgrade()).ok_or(Code::NoSuchDisk.into())
}

pub(crate) fn admit(budget: &Semaphore, count: usize) -> Result<Permit, Refusal> {
    budget.try_acquire(count).ok_or_else(|| {
        metrics::BUSY.inc();
        Code::Busy.into()
    })
}

/// A request that is answered by a task of its own.
trait Handler: Request {
    fn replica(&self) -> Replica;

    fn admit(&self, store: &ChunkStore) -> Result<Permit, Refusal> {
        admit(&store.control_budget, 1)
    }

    /// Only a request that has a body may carry one, so that those waiting hold little memory.
    fn body_max_bytes() -> usize {
        0
    }

    /// Whether the caller wants the reply's blocks gathered.
    fn gathers(&self) -> bool {
        false
    }

    async fn answer(self, store: &Rc<ChunkStore>, body: Buf) -> Answer<Self>;
}

fn serve<R: Handler>(stores: &Stores, mut incoming: Incoming) {
    let body = incoming.take_body();
    let admitted = incoming.parse::<R>().and_then(|request| {
        if body.len() > R::body_max_bytes() {
            return Err(Code::Invalid.into());
        }
        let store = find(stores, request.replica())?;
        Ok((request, request.admit(&store)?, store))
    });
    let (request, permit, store) = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) => return incoming.refuse(refusal),
    };
    let mut task = Box::pin(async move {
        match request.answer(&store, body).await {
            Ok((head, body)) if request.gathers() => incoming.reply_units(&head, body),
            Ok((head, body)) => incoming.reply(&head, body),
            Err(refusal) => incoming.refuse(refusal),
        }
        drop(permit);
    });
    // Poll the task once now, so that requests take effect in the order of their arrival: an append
    // may follow right behind the creation of its chunk.
    if futures_util::FutureExt::now_or_never(&mut task).is_none() {
        spawn(task);
    }
}

fn admit_read(store: &ChunkStore, offset_bytes: u32, length_bytes: u32) -> Result<Permit, Refusal> {
    if length_bytes > FETCH_MAX_BYTES || offset_bytes > CHUNK_MAX_BYTES - length_bytes {
        return Err(Code::Invalid.into());
    }
    admit(&store.read_budget, length_bytes as usize + REQUEST_MIN_BYTES)
}

/// A range that the device cannot read is refused, since zeros would say that nothing is there and
/// the error may be transient. Such an error also queues a check of the replica.
async fn read(
    store: &ChunkStore,
    chunk: ChunkId,
    offset_bytes: u32,
    length_bytes: u32,
    priority: Priority,
) -> Result<BufList, Refusal> {
    let fs = &store.fs;
    let _io_permit = store.scheduler.acquire(Direction::Read, priority, length_bytes).await;
    // Once a check has confirmed bad blocks, they must not fail reads of the good blocks nearby.
    // The same goes for a partial replica, which is never checked.
    let is_damaged =
        |info: ChunkInfo| info.damaged || info.lost_blocks > 0 || info.state == ChunkState::Partial;
    let result = if fs.info(chunk).is_ok_and(is_damaged) {
        fs.salvage(chunk, offset_bytes, length_bytes).await.map(BufList::from)
    } else {
        fs.read(chunk, offset_bytes, length_bytes).await
    };
    match result {
        Ok(_) => {
            metrics::READS.inc();
            metrics::READ_BYTES.inc_by(length_bytes.into());
        }
        Err(Error::Unreadable) => store.scrubs.request_check(chunk),
        Err(_) => {}
    }
    result.map_err(refusal)
}

/// How much to read to hold every unit that begins in a range.
fn with_last_unit(offset_bytes: u32, length_bytes: u32) -> u32 {
    (length_bytes + UNIT_STRIDE - 1).min(CHUNK_MAX_BYTES - offset_bytes)
}

impl Handler for Fetch {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn admit(&self, store: &ChunkStore) -> Result<Permit, Refusal> {
        admit_read(store, self.offset_bytes, self.length_bytes)
    }

    fn gathers(&self) -> bool {
        self.gather == 1
    }

    async fn answer(self, store: &Rc<ChunkStore>, _: Buf) -> Answer<Self> {
        store.node.limits.note_foreground();
        let Self { replica, offset_bytes, length_bytes, priority, .. } = self;
        let bytes = read(store, replica.chunk, offset_bytes, length_bytes, priority).await?;
        Ok((Fetched { waiting: store.scheduler.waiting(Direction::Read) }, bytes))
    }
}

impl Handler for RepairFetch {
    fn replica(&self) -> Replica {
        self.fetch.replica
    }

    fn admit(&self, store: &ChunkStore) -> Result<Permit, Refusal> {
        self.fetch.admit(store)
    }

    async fn answer(self, store: &Rc<ChunkStore>, _: Buf) -> Answer<Self> {
        let Fetch { replica, offset_bytes, length_bytes, priority, .. } = self.fetch;
        let bytes = read(store, replica.chunk, offset_bytes, length_bytes, priority).await?;
        Ok((
            store.node.limits.repair_fetch_reply(&store.scheduler.throttle, priority.class()),
            bytes,
        ))
    }
}

impl Handler for Scan {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn admit(&self, store: &ChunkStore) -> Result<Permit, Refusal> {
        admit_read(store, self.offset_bytes, self.length_bytes)
    }

    async fn answer(self, store: &Rc<ChunkStore>, _: Buf) -> Answer<Self> {
        let chunk = self.replica.chunk;
        let mut length_bytes = with_last_unit(self.offset_bytes, self.length_bytes);
        // No check looks beyond a known end, so a bad sector there would fail the scan for good.
        let known = store.fs.info(chunk).ok().filter(|info| info.exact);
        let left_bytes = known.map(|info| info.length_bytes.saturating_sub(self.offset_bytes));
        if let Some(left_bytes) = left_bytes.filter(|&left| left >= self.length_bytes) {
            length_bytes = length_bytes.min(left_bytes);
        }
        let bytes = read(store, chunk, self.offset_bytes, length_bytes, Priority::default());
        let bytes = bytes.await?.into_contiguous();
        let found = store.stamp(chunk).find(&bytes, self.offset_bytes);
        let scanned: Vec<_> = found
            .map(|found| Scanned { trailer: found.trailer, intact: found.is_intact().into() })
            .collect();
        Ok(((), Buf::copy_from(scanned.as_bytes()).into()))
    }
}

impl Handler for Create {
    fn replica(&self) -> Replica {
        self.replica
    }

    async fn answer(self, store: &Rc<ChunkStore>, _: Buf) -> Answer<Self> {
        let chunk = self.replica.chunk;
        let created = store.fs.create(chunk, self.epoch, self.capacity_bytes, self.alignment_bytes);
        created.await.map_err(refusal)?;
        store.report_replica(chunk);
        Ok(((), BufList::new()))
    }
}

impl Handler for Fence {
    fn replica(&self) -> Replica {
        self.replica
    }

    async fn answer(self, store: &Rc<ChunkStore>, _: Buf) -> Answer<Self> {
        let chunk = self.replica.chunk;
        let mut info = store.fs.info(chunk).map_err(refusal)?;
        if info.state == ChunkState::Partial {
            return Err(Code::NoSuchChunk.into());
        }
        if !sabotaged(Safeguard::Fence) {
            info = store.fs.fence(chunk, self.epoch).await.map_err(refusal)?;
        }
        let durable_bytes = info.length_bytes;
        // If the journal's last batch was damaged, replay gave the length from before that batch.
        let from_memory = info.exact && store.fs.created_since_mount(chunk);
        let is_certain = from_memory || info.state == ChunkState::Sealed;
        let end_bytes =
            if is_certain { durable_bytes } else { find_end(store, chunk, &info).await? };
        metrics::FENCES.inc();
        let (exact, from_memory) =
            ((info.exact && end_bytes == durable_bytes).into(), from_memory.into());
        Ok((Fenced { durable_bytes, end_bytes, exact, from_memory }, BufList::new()))
    }
}

/// The end of the last append that has left an intact trailer. If a bad sector could hide a later
/// append, this returns the end of the replica's space.
async fn find_end(store: &ChunkStore, chunk: ChunkId, info: &ChunkInfo) -> Result<u32, Refusal> {
    let _io_permit = store.scan_permits.acquire(1).await;
    let mut before_bytes = info.allocated_bytes;
    while before_bytes > info.length_bytes {
        let at = before_bytes.saturating_sub(WINDOW_BYTES).max(info.length_bytes);
        let bytes = match store.fs.read(chunk, at, with_last_unit(at, before_bytes - at)).await {
            Ok(bytes) => bytes.into_contiguous(),
            Err(Error::Unreadable) if info.damaged => {
                let most_bytes = info.allocated_bytes.min(info.capacity_bytes);
                return Ok(most_bytes - most_bytes % info.alignment_bytes);
            }
            Err(error) => {
                store.scrubs.request_check(chunk);
                return Err(refusal(error));
            }
        };
        if let Some(last) = store.stamp(chunk).find(&bytes, at).last() {
            return Ok(last.trailer.append_end_bytes(info.alignment_bytes));
        }
        before_bytes = at;
    }
    Ok(info.length_bytes)
}

impl Handler for Repair {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn body_max_bytes() -> usize {
        SOURCES_MAX * size_of::<wire::Source>()
    }

    async fn answer(self, store: &Rc<ChunkStore>, body: Buf) -> Answer<Self> {
        let (fs, chunk, range) =
            (&store.fs, self.replica.chunk, self.offset_bytes..self.length_bytes);
        let sources = wire::items::<wire::Source>(&body).ok_or(Code::Invalid)?;
        let sources = sources.filter(|source| source.disk != fs.id());
        let sources = sources.map(|s| RepairSource::new(s.disk, Some(s.endpoint()))).collect();
        let existing = fs.info(chunk).ok();
        if range.start > range.end
            || range.end > existing.map_or(CHUNK_MAX_BYTES, |info| info.capacity_bytes)
            || !range.start.is_multiple_of(self.alignment_bytes.max(UNIT_ALIGN))
            || existing.is_some_and(|info| info.alignment_bytes != self.alignment_bytes)
        {
            return Err(Code::Invalid.into());
        }
        let _lock = store.try_lock(chunk).ok_or(Code::Busy)?;
        let is_new = existing.is_none();
        if is_new {
            fs.create_partial(chunk, self.alignment_bytes).map_err(refusal)?;
            store.report_replica(chunk);
        }
        let info = fs.fence(chunk, self.epoch).await.map_err(refusal)?;
        let sealed = info.state == ChunkState::Sealed;
        if sealed && range.end > info.length_bytes {
            return Err(Code::Closed.into());
        }
        let _io_permit = store.scan_permits.acquire(1).await;
        let (group, siblings, class) = (None, Vec::new(), Class::Foreground);
        let plan =
            RepairPlan { chunk, range: range.clone(), sources, group, siblings, is_new, class };
        let result = crate::repair::repair(store, plan).await.map_err(refusal)?;
        if result.inconclusive {
            return Err(Code::Busy.into());
        }
        // Later scans begin at the known length, so it must be the end of an append.
        let intact = result.missing_blocks == 0 && range.end.is_multiple_of(info.alignment_bytes);
        if intact && !sealed && range.start <= info.length_bytes {
            fs.extend(chunk, range.end).await.map_err(refusal)?;
        }
        Ok((Repaired { lost_blocks: result.missing_blocks }, BufList::new()))
    }
}

impl Handler for Check {
    fn replica(&self) -> Replica {
        self.replica
    }

    async fn answer(self, store: &Rc<ChunkStore>, _: Buf) -> Answer<Self> {
        store.fs.info(self.replica.chunk).map_err(refusal)?;
        store.scrubs.request_check(self.replica.chunk);
        Ok(((), BufList::new()))
    }
}
