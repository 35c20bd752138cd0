//! A reader: a worker that takes reads for a disk that another worker has mounted.
//!
//! It does a small read itself if it has the chunk's map. It forwards every other read to the disk's
//! worker, whose scheduler thus orders all that may hold up small requests. The data comes back by
//! reference, so this thread still encrypts and sends it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cairn_fabric::{CallError, Fabric, Incoming};
use cairn_protocol::wire::{Code, Fetch, Fetched, Refusal};
use cairn_protocol::{ChunkId, DiskId, Endpoint};
use cairn_reactor::sync::Semaphore;
use cairn_reactor::{BufList, Instant, now, remote};
use cairn_ussfs::{ChunkMap, DiskReader, ReaderHandle};

use crate::metrics;
use crate::rate_limit::RateLimits;
use crate::schedule::CheapReads;

/// The most reads that a reader has at the device. Further ones wait in the disk's scheduler.
const IN_FLIGHT_MAX: usize = 128;
/// While repair adapts to the clients' latency, a read is forwarded this often to be timed.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// Longer than a BlockServer waits.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(30);

/// Asks a worker to be a reader of a disk.
pub(crate) struct ReadJob {
    pub handle: ReaderHandle,
    pub link: DiskLink,
    /// Answers the lookups, and ends when the reader must stop.
    pub maps: remote::Receiver<ChunkMap>,
}

/// How a reader reaches its disk's worker.
pub(crate) struct DiskLink {
    pub disk: DiskId,
    pub worker: Endpoint,
    pub lookups: remote::Sender<ChunkId>,
    pub limits: Arc<RateLimits>,
    pub cheap_reads: Arc<CheapReads>,
    pub is_timing: Arc<AtomicBool>,
}

/// Answers the reads of one disk that reach a reader.
pub(crate) struct ReadService {
    link: DiskLink,
    fabric: Fabric,
    /// Without a queue to the device, every read is forwarded.
    reader: Option<DiskReader>,
    in_flight: Semaphore,
    next_sample: Cell<Instant>,
}

impl ReadService {
    pub fn new(handle: ReaderHandle, link: DiskLink, fabric: Fabric) -> Rc<Self> {
        let reader = handle.open().inspect_err(|error| {
            tracing::warn!(disk = %link.disk, %error, "a reader has no queue, and only forwards");
        });
        let (in_flight, next_sample) = (Semaphore::new(IN_FLIGHT_MAX), Cell::new(now()));
        Rc::new(Self { link, fabric, reader: reader.ok(), in_flight, next_sample })
    }

    pub fn disk(&self) -> DiskId {
        self.link.disk
    }

    /// Returns when the reader must stop.
    pub async fn receive_maps(&self, mut maps: remote::Receiver<ChunkMap>) {
        while let Some(map) = maps.recv().await {
            if let Some(reader) = &self.reader {
                reader.insert(map);
            }
        }
    }

    pub async fn answer(self: Rc<Self>, fetch: Fetch, incoming: Incoming) {
        let result = match self.read(&fetch).await {
            Some(bytes) => Ok((Fetched::default(), bytes)),
            None => self.forward(&fetch).await,
        };
        match result {
            Ok((head, body)) if fetch.gather == 1 => incoming.reply_units(&head, body),
            Ok((head, body)) => incoming.reply(&head, body),
            Err(refusal) => incoming.refuse(refusal),
        }
    }

    async fn read(&self, fetch: &Fetch) -> Option<BufList> {
        let reader = self.reader.as_ref().filter(|_| fetch.is_small() && !self.takes_sample())?;
        let (_permit, chunk) = (self.in_flight.try_acquire(1)?, fetch.replica.chunk);
        let Some(bytes) = reader.read(chunk, fetch.offset_bytes, fetch.length_bytes).await else {
            // If the lookup does not fit, a later read repeats it.
            self.link.lookups.try_send(chunk).ok();
            return None;
        };
        self.link.limits.note_foreground();
        self.link.cheap_reads.add_one();
        metrics::READS.inc();
        metrics::READ_BYTES.inc_by(fetch.length_bytes.into());
        metrics::READER_READS.inc();
        Some(bytes)
    }

    fn takes_sample(&self) -> bool {
        let is_due = self.link.is_timing.load(Relaxed) && now() >= self.next_sample.get();
        if is_due {
            self.next_sample.set(now() + SAMPLE_INTERVAL);
        }
        is_due
    }

    async fn forward(&self, fetch: &Fetch) -> Result<(Fetched, BufList), Refusal> {
        metrics::FORWARDED_READS.inc();
        let fetch = Fetch { gather: 0, ..*fetch };
        match self.fabric.call(self.link.worker, &fetch, BufList::new(), FORWARD_TIMEOUT).await {
            Ok((head, body)) => Ok((head, body.into())),
            Err(CallError::Refused(refusal)) => Err(refusal),
            Err(CallError::Unreachable | CallError::TimedOut) => Err(Code::Busy.into()),
        }
    }
}
