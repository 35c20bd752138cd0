//! A disk's requests and faults. A request takes effect at the moment it completes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::ids::{DeviceId, HostId, ProcessId, Waiter};
use super::media::{Media, index, surviving_ranges};
use super::scheduler::{Event, Scheduler};
use crate::driver::{Command, DiskRequest, Geometry, Outcome, os_error};
use crate::{BufList, BufMut};

/// What kind of disk to simulate.
#[derive(Clone, Debug)]
pub struct DiskConfig {
    /// Only what is written takes memory.
    pub size_bytes: u64,
    /// The logical block: the unit of addressing, and of tearing in a power cut.
    pub sector_bytes: u32,
    /// The physical block that it reports, if larger than a sector.
    pub physical_block_bytes: u32,
    /// What a small request typically takes.
    pub latency: Duration,
    /// Whether unwritten and discarded space holds noise instead of zeros.
    pub garbage: bool,
    /// Whether a discard may also leave the old bytes, or others, as on a block device.
    pub loose_discard: bool,
    /// What it reports. A write that is neither durable nor flushed can be lost either way.
    pub has_write_cache: bool,
}

impl DiskConfig {
    /// A zeroed disk of 512 B sectors in 4 KiB blocks, which answers in about 100 µs.
    pub fn new(size_bytes: u64) -> Self {
        Self {
            size_bytes,
            sector_bytes: 512,
            physical_block_bytes: 4096,
            latency: Duration::from_micros(100),
            garbage: false,
            loose_discard: false,
            has_write_cache: true,
        }
    }
}

/// The faults that a test has injected into a disk.
#[derive(Default)]
pub(super) struct Faults {
    pub(super) slowdown: u32,
    pub(super) read_errors: f64,
    pub(super) write_errors: f64,
    pub(super) flush_errors: f64,
    pub(super) misdirect_to: Option<u64>,
    pub(super) refuses_new_space: bool,
}

struct InFlight {
    waiter: Waiter,
    request: DiskRequest,
    /// The writes that had completed when it began.
    barrier: u64,
}

/// The state of one simulated disk.
pub(super) struct Device {
    pub(super) host: HostId,
    pub(super) config: DiskConfig,
    pub(super) media: Media,
    pub(super) faults: Faults,
    /// The offsets of sectors that fail every read until they are written.
    pub(super) unreadable: BTreeSet<u64>,
    pub(super) rng: Rng,
    pub(super) opened_by: Option<ProcessId>,
    in_flight: BTreeMap<u64, InFlight>,
}

impl Device {
    pub(super) fn new(host: HostId, config: DiskConfig, seed: u64) -> Self {
        assert!(config.sector_bytes.is_power_of_two(), "a sector is a power of two");
        Self {
            host,
            media: Media::new(config.garbage.then_some(seed)),
            config,
            faults: Faults::default(),
            unreadable: BTreeSet::new(),
            rng: Rng::with_seed(seed),
            opened_by: None,
            in_flight: BTreeMap::new(),
        }
    }

    pub(super) fn geometry(&self) -> Geometry {
        let DiskConfig { size_bytes, sector_bytes, physical_block_bytes, .. } = self.config;
        Geometry {
            size_bytes: size_bytes - size_bytes % u64::from(sector_bytes),
            logical_block_bytes: sector_bytes,
            physical_block_bytes: physical_block_bytes.max(sector_bytes),
            has_write_cache: self.config.has_write_cache,
        }
    }

    pub(super) fn random_written_sector(&mut self) -> Option<u64> {
        let ranges = self.media.written_ranges();
        let total: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let mut skip = self.rng.u64(..total.max(1));
        for range in ranges {
            if skip < range.end - range.start {
                let byte = range.start + skip;
                return Some(byte - byte % u64::from(self.config.sector_bytes));
            }
            skip -= range.end - range.start;
        }
        None
    }

    fn fail(&mut self, probability: f64) -> io::Result<()> {
        let fails = probability > 0.0 && self.rng.f64() < probability;
        if fails { Err(os_error(libc::EIO)) } else { Ok(()) }
    }

    fn store(&mut self, mut offset: u64, data: BufList, durable: bool) {
        for part in data {
            let len = part.len() as u64;
            self.unreadable.retain(|sector| !(offset..offset + len).contains(sector));
            self.media.write(offset, part, durable);
            offset += len;
        }
    }

    fn store_torn(&mut self, offset: u64, data: BufList) {
        let data = data.into_contiguous();
        for part in surviving_ranges(0..data.len() as u64, self.config.sector_bytes, &mut self.rng)
        {
            let bytes = data.slice(index(part.start)..index(part.end));
            self.media.write(offset + part.start, bytes, false);
        }
    }

    fn discard(&mut self, offset: u64, len: u64) {
        const NOISE_MAX_BYTES: u64 = 16 << 10;
        match self.config.loose_discard.then(|| self.rng.u8(..3)) {
            None | Some(0) => self.media.discard(offset..offset + len),
            Some(1) => {}
            Some(_) => {
                self.media.discard(offset..offset + len);
                let mut noise = BufMut::zeroed(index(len.min(NOISE_MAX_BYTES)));
                self.rng.fill(&mut noise);
                self.media.write(offset, noise.freeze(), false);
            }
        }
    }

    fn execute(&mut self, command: Command, barrier: u64) -> io::Result<Outcome> {
        match command {
            Command::Read { offset, mut buf } => {
                self.fail(self.faults.read_errors)?;
                if self.unreadable.range(offset..offset + buf.len() as u64).next().is_some() {
                    return Err(os_error(libc::EIO));
                }
                self.media.read(offset, &mut buf);
                return Ok(Outcome::Read(buf.freeze()));
            }
            Command::Write { offset, data, durable } => {
                let covers =
                    |it: &Range<u64>| it.start <= offset && offset + data.len() as u64 <= it.end;
                if self.faults.refuses_new_space && !self.media.written_ranges().iter().any(covers)
                {
                    return Err(os_error(libc::ENOSPC));
                }
                let flush_errors = if durable { self.faults.flush_errors } else { 0.0 };
                if let Err(error) = self.fail(self.faults.write_errors.max(flush_errors)) {
                    self.store_torn(offset, data);
                    return Err(error);
                }
                let last = self.geometry().size_bytes - data.len() as u64;
                let offset = self.faults.misdirect_to.take().map_or(offset, |to| to.min(last));
                self.store(offset, data, durable);
            }
            Command::Flush => {
                if let Err(error) = self.fail(self.faults.flush_errors) {
                    self.media.crash(barrier, self.config.sector_bytes, &mut self.rng);
                    return Err(error);
                }
                self.media.flush(barrier);
            }
            Command::Discard { offset, len } => self.discard(offset, len),
        }
        Ok(Outcome::Done)
    }

    /// The process that had the disk open has died. Each write or discard in flight either reaches
    /// the cache, in any order, or is lost.
    pub(super) fn abandon(&mut self) {
        self.opened_by = None;
        let mut orphans: Vec<_> = std::mem::take(&mut self.in_flight).into_values().collect();
        self.rng.shuffle(&mut orphans);
        for orphan in orphans {
            match orphan.request.command {
                _ if self.rng.u8(..4) == 0 => {}
                Command::Write { offset, data, .. } => self.store(offset, data, false),
                Command::Discard { offset, len } => self.discard(offset, len),
                _ => {}
            }
        }
    }

    pub(super) fn lose_power(&mut self) {
        self.media.crash(u64::MAX, self.config.sector_bytes, &mut self.rng);
    }

    /// Schedules the request's completion on this disk, which is `id`.
    pub(super) fn start(
        &mut self,
        scheduler: &mut Scheduler,
        id: DeviceId,
        waiter: Waiter,
        request: DiskRequest,
    ) {
        let bytes = match &request.command {
            Command::Read { buf, .. } => buf.len(),
            Command::Write { offset, data, .. } => {
                scheduler.record(*offset);
                scheduler.record_data(data);
                data.len()
            }
            _ => 0,
        };
        // About 1 GB/s, on top of the latency.
        let delay = scheduler.latency(self.config.latency) + Duration::from_nanos(bytes as u64);
        let delay = delay.saturating_mul(self.faults.slowdown.max(1));
        let serial = scheduler.next_serial();
        self.in_flight.insert(serial, InFlight { waiter, request, barrier: self.media.barrier() });
        scheduler.schedule(scheduler.now + delay, Event::Disk(id, serial));
    }

    pub(super) fn finish(&mut self, scheduler: &mut Scheduler, serial: u64) {
        if let Some(InFlight { waiter, request, barrier }) = self.in_flight.remove(&serial) {
            scheduler.complete(waiter, self.execute(request.command, barrier));
        }
    }
}
