//! Controls over a simulated disk.

use std::cell::RefMut;
use std::rc::Rc;

use super::device::Device;
use super::ids::DeviceId;
use super::world::World;
use crate::Buf;

/// Controls over one simulated disk, whatever its path and whoever has it open.
#[derive(Clone)]
pub struct SimDisk {
    pub(super) world: Rc<World>,
    pub(super) id: DeviceId,
}

impl SimDisk {
    fn device(&self) -> RefMut<'_, Device> {
        RefMut::map(self.world.state(), |state| &mut state.devices[self.id.0])
    }

    /// Its size.
    pub fn size_bytes(&self) -> u64 {
        self.device().config.size_bytes
    }

    /// Changes the disk's size, even while it is open.
    pub fn resize(&self, size_bytes: u64) {
        self.device().config.size_bytes = size_bytes;
    }

    /// Requests made from now on take `factor` times as long.
    pub fn set_slowdown(&self, factor: u32) {
        self.device().faults.slowdown = factor;
    }

    /// Each read fails with this probability.
    pub fn fail_reads(&self, probability: f64) {
        self.device().faults.read_errors = probability;
    }

    /// Each write fails with this probability, having written all, some or none of its sectors.
    pub fn fail_writes(&self, probability: f64) {
        self.device().faults.write_errors = probability;
    }

    /// Each flush, and each durable write, fails with this probability. What it should have made
    /// durable is then kept, lost or torn.
    pub fn fail_flushes(&self, probability: f64) {
        self.device().faults.flush_errors = probability;
    }

    /// The next write reports success but lands at `offset`, or with `None` on a random sector that
    /// has been written.
    pub fn misdirect_next_write(&self, offset: Option<u64>) {
        let mut device = self.device();
        device.faults.misdirect_to = offset.or_else(|| device.random_written_sector()).or(Some(0));
    }

    /// Writes to space that holds no data fail with `ENOSPC`, as in a sparse file on a full file
    /// system.
    pub fn refuse_new_space(&self) {
        self.device().faults.refuses_new_space = true;
    }

    /// Ends slowness, errors and misdirection. Damage already done remains.
    pub fn heal(&self) {
        self.device().faults = Default::default();
    }

    /// Changes every byte of a range, durably.
    pub fn corrupt(&self, offset: u64, len: usize) {
        let mut bytes = self.peek(offset, len);
        let mut device = self.device();
        bytes.iter_mut().for_each(|byte| *byte ^= device.rng.u8(1..));
        device.media.write(offset, Buf::copy_from(&bytes), true);
    }

    /// Reads of the sector that holds `offset` fail until it is written again.
    pub fn make_unreadable(&self, offset: u64) {
        let mut device = self.device();
        let sector = offset - offset % u64::from(device.config.sector_bytes);
        device.unreadable.insert(sector);
    }

    /// Forgets everything that was ever written.
    pub fn wipe(&self) {
        self.device().media.wipe();
        self.device().unreadable.clear();
    }

    /// The bytes that a read would return, at any alignment.
    pub fn peek(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.device().media.read(offset, &mut bytes);
        bytes
    }

    /// Overwrites bytes durably, at any alignment.
    pub fn poke(&self, offset: u64, bytes: &[u8]) {
        self.device().media.write(offset, Buf::copy_from(bytes), true);
    }

    /// The ranges that hold written data, in order.
    pub fn written_ranges(&self) -> Vec<std::ops::Range<u64>> {
        self.device().media.written_ranges()
    }
}
