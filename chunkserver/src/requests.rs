//! Answering the requests for one disk.

use std::cell::Cell;
use std::rc::Rc;

use cairn_protocol::unit::{UNIT_ALIGN, UNIT_STRIDE};
use cairn_protocol::wire::{
    self, Check, Class, Code, Create, FETCH_MAX_BYTES, Fence, Fenced, Fetch, Fetched, Priority,
    Readers, Refusal, Repair, RepairFetch, Repaired, Request, Scan, Scanned,
};
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, Level};
use cairn_reactor::sync::{Permit, Semaphore};
use cairn_reactor::{Buf, BufList, Safeguard, sabotaged};
use cairn_ussfs::{ChunkInfo, ChunkState, Error};
use zerocopy::IntoBytes;

use crate::appends::Appender;
use crate::refusals::{REQUEST_MIN_BYTES, admit, refusal};
use crate::repair::{RepairPlan, RepairSource, Repairer};
use crate::schedule::Direction;
use crate::scrub::Scrubber;
use crate::store::ChunkStore;
use crate::verify::WINDOW_BYTES;
use crate::{Config, metrics};

const SOURCES_MAX: usize = 32;
const CONTROL_REQUESTS_MAX: usize = 4096;
const SCANS_MAX: usize = 4;

type Answer<R> = Result<(<R as Request>::Reply, BufList), Refusal>;

/// Serves one disk's requests, within its budgets.
pub(crate) struct DiskService {
    pub store: Rc<ChunkStore>,
    pub appender: Rc<Appender>,
    /// For callers to learn from the replies to their reads.
    pub readers: Cell<Readers>,
    repairer: Repairer,
    scrubber: Rc<Scrubber>,
    /// Apart from each other and from the appender's, so that a flood of one kind of request cannot
    /// keep out a fence or a read.
    read_budget: Semaphore,
    control_budget: Semaphore,
    /// Bounds the fences and repairs that scan a replica while their caller waits.
    scan_permits: Semaphore,
}

/// A request that is answered by a task of its own.
pub(crate) trait Handler: Request {
    /// Only a request that has a body may carry one, so that those waiting hold little memory.
    const BODY_MAX_BYTES: usize = 0;

    fn admit(&self, disk: &DiskService) -> Result<Permit, Refusal> {
        admit(&disk.control_budget, 1)
    }

    /// Whether the caller wants the reply's blocks gathered.
    fn gathers(&self) -> bool {
        false
    }

    async fn answer(self, disk: &DiskService, body: Buf) -> Answer<Self>;
}

impl DiskService {
    pub fn new(
        config: &Config,
        appender: Rc<Appender>,
        repairer: Repairer,
        scrubber: Rc<Scrubber>,
    ) -> Rc<Self> {
        Rc::new(Self {
            store: repairer.store.clone(),
            appender,
            readers: Cell::default(),
            repairer,
            scrubber,
            read_budget: Semaphore::new(config.budget_bytes()),
            control_budget: Semaphore::new(CONTROL_REQUESTS_MAX),
            scan_permits: Semaphore::new(SCANS_MAX),
        })
    }

    fn admit_read(&self, offset_bytes: u32, length_bytes: u32) -> Result<Permit, Refusal> {
        if length_bytes > FETCH_MAX_BYTES || offset_bytes > CHUNK_MAX_BYTES - length_bytes {
            return Err(Code::Invalid.into());
        }
        admit(&self.read_budget, length_bytes as usize + REQUEST_MIN_BYTES)
    }

    /// A range that the device cannot read is refused, since zeros would say that nothing is there
    /// and the error may be transient. Such an error also queues a check of the replica.
    async fn read(
        &self,
        chunk: ChunkId,
        offset_bytes: u32,
        length_bytes: u32,
        priority: Priority,
    ) -> Result<BufList, Refusal> {
        let (fs, scheduler) = (&self.store.fs, &self.store.scheduler);
        let _io_permit = scheduler.acquire(Direction::Read, priority, length_bytes).await;
        // Once a check has confirmed bad blocks, they must not fail reads of the good blocks
        // nearby. The same goes for a partial replica, which is never checked.
        let is_damaged = |info: ChunkInfo| {
            info.damaged || info.lost_blocks > 0 || info.state == ChunkState::Partial
        };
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
            Err(Error::Unreadable) => self.scrubber.request_check(chunk),
            Err(_) => {}
        }
        result.map_err(refusal)
    }

    /// The end of the last append that has left an intact trailer. If a bad sector could hide a
    /// later append, this returns the end of the replica's space.
    async fn find_end(&self, chunk: ChunkId, info: &ChunkInfo) -> Result<u32, Refusal> {
        let _io_permit = self.scan_permits.acquire(1).await;
        let (fs, mut before_bytes) = (&self.store.fs, info.allocated_bytes);
        while before_bytes > info.length_bytes {
            let at = before_bytes.saturating_sub(WINDOW_BYTES).max(info.length_bytes);
            let bytes = match fs.read(chunk, at, with_last_unit(at, before_bytes - at)).await {
                Ok(bytes) => bytes.into_contiguous(),
                Err(Error::Unreadable) if info.damaged => {
                    let most_bytes = info.allocated_bytes.min(info.capacity_bytes);
                    return Ok(most_bytes - most_bytes % info.alignment_bytes);
                }
                Err(error) => {
                    self.scrubber.request_check(chunk);
                    return Err(refusal(error));
                }
            };
            if let Some(last) = self.store.stamp(chunk).find(&bytes, at).last() {
                return Ok(last.trailer.append_end_bytes(info.alignment_bytes));
            }
            before_bytes = at;
        }
        Ok(info.length_bytes)
    }
}

/// How much to read to hold every unit that begins in a range.
fn with_last_unit(offset_bytes: u32, length_bytes: u32) -> u32 {
    (length_bytes + UNIT_STRIDE - 1).min(CHUNK_MAX_BYTES - offset_bytes)
}

impl Handler for Fetch {
    fn admit(&self, disk: &DiskService) -> Result<Permit, Refusal> {
        disk.admit_read(self.offset_bytes, self.length_bytes)
    }

    fn gathers(&self) -> bool {
        self.gather == 1
    }

    async fn answer(self, disk: &DiskService, _: Buf) -> Answer<Self> {
        disk.store.limits.note_foreground();
        let Self { replica, offset_bytes, length_bytes, priority, .. } = self;
        let bytes = disk.read(replica.chunk, offset_bytes, length_bytes, priority).await?;
        let has_level = disk.store.level.get() >= Level(2);
        let readers = if has_level { disk.readers.get() } else { Readers::default() };
        Ok((Fetched { waiting: disk.store.scheduler.waiting(Direction::Read), readers }, bytes))
    }
}

impl Handler for RepairFetch {
    fn admit(&self, disk: &DiskService) -> Result<Permit, Refusal> {
        self.fetch.admit(disk)
    }

    async fn answer(self, disk: &DiskService, _: Buf) -> Answer<Self> {
        let Fetch { replica, offset_bytes, length_bytes, priority, .. } = self.fetch;
        let bytes = disk.read(replica.chunk, offset_bytes, length_bytes, priority).await?;
        let throttle = &disk.store.scheduler.throttle;
        Ok((disk.store.limits.repair_fetch_reply(throttle, priority.class()), bytes))
    }
}

impl Handler for Scan {
    fn admit(&self, disk: &DiskService) -> Result<Permit, Refusal> {
        disk.admit_read(self.offset_bytes, self.length_bytes)
    }

    async fn answer(self, disk: &DiskService, _: Buf) -> Answer<Self> {
        let chunk = self.replica.chunk;
        let mut length_bytes = with_last_unit(self.offset_bytes, self.length_bytes);
        // No check looks beyond a known end, so a bad sector there would fail the scan for good.
        let known = disk.store.fs.info(chunk).ok().filter(|info| info.exact);
        let left_bytes = known.map(|info| info.length_bytes.saturating_sub(self.offset_bytes));
        if let Some(left_bytes) = left_bytes.filter(|&left| left >= self.length_bytes) {
            length_bytes = length_bytes.min(left_bytes);
        }
        let bytes = disk.read(chunk, self.offset_bytes, length_bytes, Priority::default());
        let bytes = bytes.await?.into_contiguous();
        let found = disk.store.stamp(chunk).find(&bytes, self.offset_bytes);
        let scanned: Vec<_> = found
            .map(|found| Scanned { trailer: found.trailer, intact: found.is_intact().into() })
            .collect();
        Ok(((), Buf::copy_from(scanned.as_bytes()).into()))
    }
}

impl Handler for Create {
    async fn answer(self, disk: &DiskService, _: Buf) -> Answer<Self> {
        let (fs, chunk) = (&disk.store.fs, self.replica.chunk);
        if Level::from_field(self.level) > Level::FIRST {
            fs.raise_version().await.map_err(refusal)?;
        }
        let Self { epoch, capacity_bytes, alignment_bytes, .. } = self;
        let created = match self.packed {
            1 => fs.create_packed(chunk, epoch, capacity_bytes, alignment_bytes).await,
            _ => fs.create(chunk, epoch, capacity_bytes, alignment_bytes).await,
        };
        created.map_err(refusal)?;
        disk.store.report_replica(chunk);
        Ok(((), BufList::new()))
    }
}

impl Handler for Fence {
    async fn answer(self, disk: &DiskService, _: Buf) -> Answer<Self> {
        let (fs, chunk) = (&disk.store.fs, self.replica.chunk);
        let mut info = fs.info(chunk).map_err(refusal)?;
        if info.state == ChunkState::Partial {
            return Err(Code::NoSuchChunk.into());
        }
        if !sabotaged(Safeguard::Fence) {
            info = fs.fence(chunk, self.epoch).await.map_err(refusal)?;
        }
        let durable_bytes = info.length_bytes;
        // If the journal's last batch was damaged, replay gave the length from before that batch.
        let from_memory = info.exact && fs.created_since_mount(chunk);
        let is_certain = from_memory || info.state == ChunkState::Sealed;
        let end_bytes =
            if is_certain { durable_bytes } else { disk.find_end(chunk, &info).await? };
        metrics::FENCES.inc();
        let (exact, from_memory) =
            ((info.exact && end_bytes == durable_bytes).into(), from_memory.into());
        let may_lack_appends = info.may_lack_appends.into();
        let fenced = Fenced { durable_bytes, end_bytes, exact, from_memory, may_lack_appends };
        Ok((fenced, BufList::new()))
    }
}

impl Handler for Repair {
    const BODY_MAX_BYTES: usize = SOURCES_MAX * size_of::<wire::Source>();

    async fn answer(self, disk: &DiskService, body: Buf) -> Answer<Self> {
        let (fs, chunk, range) =
            (&disk.store.fs, self.replica.chunk, self.offset_bytes..self.length_bytes);
        let sources = wire::items::<wire::Source>(&body).ok_or(Code::Invalid)?;
        let sources = sources.filter(|source| source.disk != fs.id());
        let sources = sources.map(|s| RepairSource::new(s.disk, Some(s.endpoint()))).collect();
        disk.store.raise_version().await.map_err(refusal)?;
        let existing = fs.info(chunk).ok();
        if range.start > range.end
            || range.end > existing.map_or(CHUNK_MAX_BYTES, |info| info.capacity_bytes)
            || !range.start.is_multiple_of(self.alignment_bytes.max(UNIT_ALIGN))
            || existing.is_some_and(|info| info.alignment_bytes != self.alignment_bytes)
        {
            return Err(Code::Invalid.into());
        }
        let _lock = disk.store.try_lock(chunk).ok_or(Code::Busy)?;
        let is_new = existing.is_none();
        if is_new {
            fs.create_partial(chunk, self.alignment_bytes).map_err(refusal)?;
            disk.store.report_replica(chunk);
        }
        let info = fs.fence(chunk, self.epoch).await.map_err(refusal)?;
        let sealed = info.state == ChunkState::Sealed;
        if sealed && range.end > info.length_bytes {
            return Err(Code::Closed.into());
        }
        let _io_permit = disk.scan_permits.acquire(1).await;
        let (group, siblings, class) = (None, Vec::new(), Class::Foreground);
        let plan =
            RepairPlan { chunk, range: range.clone(), sources, group, siblings, is_new, class };
        let result = disk.repairer.repair(plan).await.map_err(refusal)?;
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
    async fn answer(self, disk: &DiskService, _: Buf) -> Answer<Self> {
        disk.store.fs.info(self.replica.chunk).map_err(refusal)?;
        disk.scrubber.request_check(self.replica.chunk);
        Ok(((), BufList::new()))
    }
}
