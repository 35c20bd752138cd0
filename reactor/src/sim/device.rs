//! A disk's requests and faults. A request takes effect at the moment it completes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;

use super::DiskConfig;
use super::driver::Resource;
use super::media::{Media, surviving_ranges};
use super::state::{Event, HostId, ProcessId, State, Waiter};
use crate::disk::{Geometry, OpenError};
use crate::driver::{Descriptor, Outcome, Request, os_error};
use crate::{BufList, BufMut};

/// An index into `State::devices`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DeviceId(pub(super) usize);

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
    request: Request,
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

    fn geometry(&self) -> Geometry {
        let DiskConfig { size_bytes, sector_bytes, physical_block_bytes, .. } = self.config;
        Geometry {
            size_bytes: size_bytes - size_bytes % u64::from(sector_bytes),
            logical_block_bytes: sector_bytes,
            physical_block_bytes: physical_block_bytes.max(sector_bytes),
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
        let index = |at| usize::try_from(at).expect("an offset within a buffer");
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
                let mut noise =
                    BufMut::zeroed(len.min(NOISE_MAX_BYTES).try_into().expect("it is small"));
                self.rng.fill(&mut noise);
                self.media.write(offset, noise.freeze(), false);
            }
        }
    }

    fn execute(&mut self, request: Request, barrier: u64) -> io::Result<Outcome> {
        match request {
            Request::Read { offset, mut buf, .. } => {
                self.fail(self.faults.read_errors)?;
                if self.unreadable.range(offset..offset + buf.len() as u64).next().is_some() {
                    return Err(os_error(libc::EIO));
                }
                self.media.read(offset, &mut buf);
                return Ok(Outcome::Read(buf.freeze()));
            }
            Request::Write { offset, data, durable, .. } => {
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
            Request::Flush { .. } => {
                if let Err(error) = self.fail(self.faults.flush_errors) {
                    self.media.crash(barrier, self.config.sector_bytes, &mut self.rng);
                    return Err(error);
                }
                self.media.flush(barrier);
            }
            Request::Discard { offset, len, .. } => self.discard(offset, len),
            _ => unreachable!("a socket's request reached a disk"),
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
            match orphan.request {
                _ if self.rng.u8(..4) == 0 => {}
                Request::Write { offset, data, .. } => self.store(offset, data, false),
                Request::Discard { offset, len, .. } => self.discard(offset, len),
                _ => {}
            }
        }
    }

    pub(super) fn lose_power(&mut self) {
        self.media.crash(u64::MAX, self.config.sector_bytes, &mut self.rng);
    }
}

impl State {
    pub(super) fn plug_in(&mut self, path: &Path, device: Device) -> DeviceId {
        let id = DeviceId(self.devices.len());
        let previous = self.hosts[device.host.0].disks.insert(path.into(), id);
        assert!(previous.is_none(), "the host already has a disk at {path:?}");
        self.devices.push(device);
        id
    }

    pub(super) fn open_disk(
        &mut self,
        process: ProcessId,
        path: &Path,
    ) -> Result<(Descriptor, Geometry), OpenError> {
        let disks = &self.hosts[self.processes[process.0].host.0].disks;
        let id = *disks.get(path).ok_or_else(|| OpenError::NotFound(path.into()))?;
        let device = &mut self.devices[id.0];
        if device.opened_by.is_some() {
            return Err(OpenError::InUse(path.into()));
        }
        device.opened_by = Some(process);
        let geometry = device.geometry();
        Ok((self.new_descriptor(Resource::Disk(id, process)), geometry))
    }

    pub(super) fn start_disk_request(&mut self, id: DeviceId, waiter: Waiter, request: Request) {
        let bytes = match &request {
            Request::Read { buf, .. } => buf.len(),
            Request::Write { offset, data, .. } => {
                self.record(*offset);
                self.record_data(data);
                data.len()
            }
            _ => 0,
        };
        // About 1 GB/s, on top of the latency.
        let transfer = Duration::from_nanos(bytes as u64);
        let delay = self.latency(self.devices[id.0].config.latency) + transfer;
        let serial = self.next_serial();
        let device = &mut self.devices[id.0];
        let delay = delay.saturating_mul(device.faults.slowdown.max(1));
        let barrier = device.media.barrier();
        device.in_flight.insert(serial, InFlight { waiter, request, barrier });
        self.schedule(self.now + delay, Event::Disk(id, serial));
    }

    pub(super) fn finish_disk_request(&mut self, id: DeviceId, serial: u64) {
        let device = &mut self.devices[id.0];
        if let Some(InFlight { waiter, request, barrier }) = device.in_flight.remove(&serial) {
            let result = device.execute(request, barrier);
            self.complete(waiter, result);
        }
    }
}
