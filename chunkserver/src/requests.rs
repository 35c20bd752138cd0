//! Answering the fabric's requests.

use std::rc::{Rc, Weak};

use cairn_fabric::Incoming;
use cairn_protocol::unit::{UNIT_ALIGN, UNIT_STRIDE};
use cairn_protocol::wire::{
    self, Append, Check, Class, Code, Create, FETCH_MAX_BYTES, Fence, Fenced, Fetch, Fetched, Mend,
    Mended, Op, Priority, Pull, Refusal, Replica, Request, Scan, Scanned,
};
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId};
use cairn_reactor::sync::{Permit, Semaphore};
use cairn_reactor::{Buf, BufList, Safeguard, sabotaged, spawn};
use cairn_ussfs::{ChunkInfo, ChunkState, Error};
use zerocopy::IntoBytes;

use crate::mend::{Plan, Source};
use crate::schedule::Direction;
use crate::store::{REQUEST_MIN_BYTES, Store, refusal};
use crate::survey::WINDOW_BYTES;
use crate::{appends, metrics};

const SOURCES_MAX: usize = 32;

type Stores = [(DiskId, Weak<Store>)];
type Answer<R> = Result<(<R as Request>::Reply, BufList), Refusal>;

pub(crate) fn handle(stores: &Stores, incoming: Incoming) {
    match incoming.op() {
        Op::Append => {
            let head = incoming.parse::<Append>();
            match head.and_then(|head| Ok((find(stores, head.replica)?, head))) {
                Ok((store, head)) => appends::take(store, head, incoming),
                Err(refusal) => incoming.refuse(refusal),
            }
        }
        Op::Fetch => serve::<Fetch>(stores, incoming),
        Op::Pull => serve::<Pull>(stores, incoming),
        Op::Scan => serve::<Scan>(stores, incoming),
        Op::Create => serve::<Create>(stores, incoming),
        Op::Fence => serve::<Fence>(stores, incoming),
        Op::Mend => serve::<Mend>(stores, incoming),
        Op::Check => serve::<Check>(stores, incoming),
        _ => incoming.refuse(Code::Unsupported.into()),
    }
}

fn find(stores: &Stores, replica: Replica) -> Result<Rc<Store>, Refusal> {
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
trait Served: Request {
    fn replica(&self) -> Replica;

    fn admit(&self, store: &Store) -> Result<Permit, Refusal> {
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

    async fn answer(self, store: &Rc<Store>, body: Buf) -> Answer<Self>;
}

fn serve<R: Served>(stores: &Stores, mut incoming: Incoming) {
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

fn admit_read(store: &Store, offset_bytes: u32, length_bytes: u32) -> Result<Permit, Refusal> {
    if length_bytes > FETCH_MAX_BYTES || offset_bytes > CHUNK_MAX_BYTES - length_bytes {
        return Err(Code::Invalid.into());
    }
    admit(&store.read_budget, length_bytes as usize + REQUEST_MIN_BYTES)
}

/// A range that the device cannot read is refused, since zeros would say that nothing is there and
/// the error may be transient. Such an error also queues a check of the replica.
async fn read(
    store: &Store,
    chunk: ChunkId,
    offset_bytes: u32,
    length_bytes: u32,
    priority: Priority,
) -> Result<BufList, Refusal> {
    let fs = &store.fs;
    let _turn = store.scheduler.turn(Direction::Read, priority, length_bytes).await;
    // Once a check has confirmed bad blocks, they must not fail reads of the good blocks nearby.
    // The same goes for a partial replica, which is never checked.
    let is_flawed =
        |info: ChunkInfo| info.damaged || info.lost_blocks > 0 || info.state == ChunkState::Partial;
    let result = if fs.info(chunk).is_ok_and(is_flawed) {
        fs.salvage(chunk, offset_bytes, length_bytes).await.map(BufList::from)
    } else {
        fs.read(chunk, offset_bytes, length_bytes).await
    };
    match result {
        Ok(_) => {
            metrics::READS.inc();
            metrics::READ_BYTES.inc_by(length_bytes.into());
        }
        Err(Error::Unreadable) => store.scrubs.suspect(chunk),
        Err(_) => {}
    }
    result.map_err(refusal)
}

/// How much to read to hold every unit that begins in a range.
fn with_last_unit(offset_bytes: u32, length_bytes: u32) -> u32 {
    (length_bytes + UNIT_STRIDE - 1).min(CHUNK_MAX_BYTES - offset_bytes)
}

impl Served for Fetch {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn admit(&self, store: &Store) -> Result<Permit, Refusal> {
        admit_read(store, self.offset_bytes, self.length_bytes)
    }

    fn gathers(&self) -> bool {
        self.gather == 1
    }

    async fn answer(self, store: &Rc<Store>, _: Buf) -> Answer<Self> {
        store.node.pace.note_foreground();
        let Self { replica, offset_bytes, length_bytes, priority, .. } = self;
        let bytes = read(store, replica.chunk, offset_bytes, length_bytes, priority).await?;
        Ok((Fetched { waiting: store.scheduler.waiting(Direction::Read) }, bytes))
    }
}

impl Served for Pull {
    fn replica(&self) -> Replica {
        self.fetch.replica
    }

    fn admit(&self, store: &Store) -> Result<Permit, Refusal> {
        self.fetch.admit(store)
    }

    async fn answer(self, store: &Rc<Store>, _: Buf) -> Answer<Self> {
        let Fetch { replica, offset_bytes, length_bytes, priority, .. } = self.fetch;
        let bytes = read(store, replica.chunk, offset_bytes, length_bytes, priority).await?;
        Ok((store.node.pace.answer_pull(&store.scheduler.allowance, priority.class()), bytes))
    }
}

impl Served for Scan {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn admit(&self, store: &Store) -> Result<Permit, Refusal> {
        admit_read(store, self.offset_bytes, self.length_bytes)
    }

    async fn answer(self, store: &Rc<Store>, _: Buf) -> Answer<Self> {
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
            .map(|found| Scanned { trailer: found.trailer, whole: found.is_whole().into() })
            .collect();
        Ok(((), Buf::copy_from(scanned.as_bytes()).into()))
    }
}

impl Served for Create {
    fn replica(&self) -> Replica {
        self.replica
    }

    async fn answer(self, store: &Rc<Store>, _: Buf) -> Answer<Self> {
        let chunk = self.replica.chunk;
        let created = store.fs.create(chunk, self.epoch, self.capacity_bytes, self.granule_bytes);
        created.await.map_err(refusal)?;
        store.post(chunk);
        Ok(((), BufList::new()))
    }
}

impl Served for Fence {
    fn replica(&self) -> Replica {
        self.replica
    }

    async fn answer(self, store: &Rc<Store>, _: Buf) -> Answer<Self> {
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
        let live = info.exact && store.fs.is_live(chunk);
        let is_certain = live || info.state == ChunkState::Sealed;
        let end_bytes =
            if is_certain { durable_bytes } else { find_end(store, chunk, &info).await? };
        metrics::FENCES.inc();
        let (exact, live) = ((info.exact && end_bytes == durable_bytes).into(), live.into());
        Ok((Fenced { durable_bytes, end_bytes, exact, live }, BufList::new()))
    }
}

/// The end of the last append that has left an intact trailer. If a bad sector could hide a later
/// append, this returns the end of the replica's space.
async fn find_end(store: &Store, chunk: ChunkId, info: &ChunkInfo) -> Result<u32, Refusal> {
    let _turn = store.scan_turns.acquire(1).await;
    let mut before_bytes = info.allocated_bytes;
    while before_bytes > info.length_bytes {
        let at = before_bytes.saturating_sub(WINDOW_BYTES).max(info.length_bytes);
        let bytes = match store.fs.read(chunk, at, with_last_unit(at, before_bytes - at)).await {
            Ok(bytes) => bytes.into_contiguous(),
            Err(Error::Unreadable) if info.damaged => {
                let most_bytes = info.allocated_bytes.min(info.capacity_bytes);
                return Ok(most_bytes - most_bytes % info.granule_bytes);
            }
            Err(error) => {
                store.scrubs.suspect(chunk);
                return Err(refusal(error));
            }
        };
        if let Some(last) = store.stamp(chunk).find(&bytes, at).last() {
            return Ok(last.trailer.append_end_bytes(info.granule_bytes));
        }
        before_bytes = at;
    }
    Ok(info.length_bytes)
}

impl Served for Mend {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn body_max_bytes() -> usize {
        SOURCES_MAX * size_of::<wire::Source>()
    }

    async fn answer(self, store: &Rc<Store>, body: Buf) -> Answer<Self> {
        let (fs, chunk, range) =
            (&store.fs, self.replica.chunk, self.offset_bytes..self.length_bytes);
        let sources = wire::items::<wire::Source>(&body).ok_or(Code::Invalid)?;
        let sources = sources.filter(|source| source.disk != fs.id());
        let sources = sources.map(|s| Source::new(s.disk, Some(s.endpoint()))).collect();
        let existing = fs.info(chunk).ok();
        if range.start > range.end
            || range.end > existing.map_or(CHUNK_MAX_BYTES, |info| info.capacity_bytes)
            || !range.start.is_multiple_of(self.granule_bytes.max(UNIT_ALIGN))
            || existing.is_some_and(|info| info.granule_bytes != self.granule_bytes)
        {
            return Err(Code::Invalid.into());
        }
        let _claim = store.claim(chunk).ok_or(Code::Busy)?;
        let fresh = existing.is_none();
        if fresh {
            fs.create_partial(chunk, self.granule_bytes).map_err(refusal)?;
            store.post(chunk);
        }
        let info = fs.fence(chunk, self.epoch).await.map_err(refusal)?;
        let sealed = info.state == ChunkState::Sealed;
        if sealed && range.end > info.length_bytes {
            return Err(Code::Closed.into());
        }
        let _turn = store.scan_turns.acquire(1).await;
        let (group, kin, class) = (None, Vec::new(), Class::Foreground);
        let plan = Plan { chunk, range: range.clone(), sources, group, kin, fresh, class };
        let outcome = crate::mend::mend(store, plan).await.map_err(refusal)?;
        if outcome.inconclusive {
            return Err(Code::Busy.into());
        }
        // Later scans begin at the known length, so it must be the end of an append.
        let whole = outcome.lacking_blocks == 0 && range.end.is_multiple_of(info.granule_bytes);
        if whole && !sealed && range.start <= info.length_bytes {
            fs.extend(chunk, range.end).await.map_err(refusal)?;
        }
        Ok((Mended { lost_blocks: outcome.lacking_blocks }, BufList::new()))
    }
}

impl Served for Check {
    fn replica(&self) -> Replica {
        self.replica
    }

    async fn answer(self, store: &Rc<Store>, _: Buf) -> Answer<Self> {
        store.fs.info(self.replica.chunk).map_err(refusal)?;
        store.scrubs.suspect(self.replica.chunk);
        Ok(((), BufList::new()))
    }
}
