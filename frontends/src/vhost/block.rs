//! virtio-blk: what the device offers, and what its requests do.

use std::{
    cell::{Cell, RefCell},
    str::FromStr,
    sync::Arc,
};

use cairn_client::{Error, Queue, Volume};
use cairn_protocol::{BLOCK_BYTES, crc32c};
use cairn_reactor::{BufMut, sync::Semaphore};
use virtio_bindings::{virtio_blk::*, virtio_config::VIRTIO_F_VERSION_1, virtio_ring};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, little_endian as le};

use super::{
    memory::{Malformed, Memory},
    ring::Chain,
};
use crate::SECTOR_BYTES;

pub const QUEUES_MAX: u16 = 256;
/// With its header and status, a request then fits QEMU's default queue of 128.
const SEGMENTS_MAX: u32 = 126;
const RANGES_MAX: u32 = 32;
const RANGE_MAX_SECTORS: u32 = 1 << 22;
/// A longer request is carried out in parts of this size, so that any length takes little memory.
pub const PART_BYTES: usize = 2 << 20;
const SERIAL_BYTES: usize = VIRTIO_BLK_ID_BYTES as usize;

/// A disk's serial number.
#[derive(Clone, Copy, Debug)]
pub struct Serial([u8; SERIAL_BYTES]);

impl Serial {
    /// The name, or if that is too long its beginning and a checksum.
    pub fn of_name(name: &str) -> Self {
        let shortened = || format!("{name:.11}-{:08x}", crc32c(name.as_bytes())).parse();
        name.parse().or_else(|_| shortened()).expect("names are plain ASCII")
    }
}

impl FromStr for Serial {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if !(1..=SERIAL_BYTES).contains(&text.len()) || !text.bytes().all(|b| b.is_ascii_graphic())
        {
            return Err("a serial number is 1 to 20 ASCII letters, digits or punctuation marks");
        }
        let mut serial = [0; SERIAL_BYTES];
        serial[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self(serial))
    }
}

pub fn features(volume: &Volume) -> u64 {
    let always = [
        VIRTIO_F_VERSION_1,
        virtio_ring::VIRTIO_RING_F_INDIRECT_DESC,
        virtio_ring::VIRTIO_RING_F_EVENT_IDX,
        VIRTIO_BLK_F_SEG_MAX,
        VIRTIO_BLK_F_BLK_SIZE,
        VIRTIO_BLK_F_TOPOLOGY,
        VIRTIO_BLK_F_FLUSH,
        VIRTIO_BLK_F_MQ,
    ];
    let access = match volume.is_read_only() {
        true => &[VIRTIO_BLK_F_RO][..],
        false => &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES],
    };
    always.iter().chain(access).fold(0, |features, bit| features | 1 << bit)
}

/// The device's configuration space, up to the last field that is in use.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConfigSpace {
    capacity_sectors: le::U64,
    size_max: le::U32,
    segments_max: le::U32,
    geometry: [u8; 4],
    block_bytes: le::U32,
    physical_block_exponent: u8,
    alignment_offset: u8,
    least_io_sectors: le::U16,
    optimal_io_sectors: le::U32,
    writeback: [u8; 2],
    queues: le::U16,
    discard_max_sectors: le::U32,
    discard_ranges_max: le::U32,
    discard_alignment_sectors: le::U32,
    zeroes_max_sectors: le::U32,
    zeroes_ranges_max: le::U32,
    zeroes_may_unmap: u8,
}

impl ConfigSpace {
    pub fn new(size_bytes: u64) -> Self {
        const SECTORS_PER_BLOCK: u16 = 8;
        const { assert!(SECTORS_PER_BLOCK as u64 * SECTOR_BYTES == BLOCK_BYTES as u64) };
        Self {
            capacity_sectors: (size_bytes / SECTOR_BYTES).into(),
            segments_max: SEGMENTS_MAX.into(),
            block_bytes: 512.into(),
            physical_block_exponent: 3,
            least_io_sectors: SECTORS_PER_BLOCK.into(),
            queues: QUEUES_MAX.into(),
            discard_max_sectors: RANGE_MAX_SECTORS.into(),
            discard_ranges_max: RANGES_MAX.into(),
            discard_alignment_sectors: u32::from(SECTORS_PER_BLOCK).into(),
            zeroes_max_sectors: RANGE_MAX_SECTORS.into(),
            zeroes_ranges_max: RANGES_MAX.into(),
            zeroes_may_unmap: 1,
            ..Self::default()
        }
    }
}

/// `virtio_blk_outhdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: le::U32,
    reserved: le::U32,
    sector: le::U64,
}

/// `virtio_blk_discard_write_zeroes`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Range {
    sector: le::U64,
    sectors: le::U32,
    flags: le::U32,
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Volume(#[from] Error),
    #[error("the request is not supported")]
    Unsupported,
    /// The guest's memory must be left alone.
    #[error("the VMM has gone")]
    Abandoned,
}

pub fn status(result: &Result<(), RequestError>) -> u8 {
    let status = match result {
        Ok(()) => VIRTIO_BLK_S_OK,
        Err(RequestError::Unsupported) => VIRTIO_BLK_S_UNSUPP,
        Err(_) => VIRTIO_BLK_S_IOERR,
    };
    status.try_into().expect("a byte")
}

/// Carries out one virtqueue's requests on the volume.
pub struct BlockHandler {
    pub queue: Queue,
    pub serial: Serial,
    /// Bytes of payload, shared with the thread's other virtqueues.
    pub buffers: Semaphore,
    /// The guest's current memory map, which may change at any `await`.
    pub memory: RefCell<Arc<Memory>>,
    /// Whether the VMM has gone.
    pub is_abandoned: Cell<bool>,
}

impl BlockHandler {
    /// The memory map, unless the guest's memory must be left alone.
    pub fn guest(&self) -> Result<Arc<Memory>, RequestError> {
        if self.is_abandoned.get() {
            return Err(RequestError::Abandoned);
        }
        Ok(self.memory.borrow().clone())
    }

    /// Carries out a request whose status byte has been taken off.
    pub async fn serve(&self, chain: &mut Chain) -> Result<(), RequestError> {
        let mut header = Header::new_zeroed();
        {
            let memory = self.guest()?;
            chain.readable.check(&memory)?;
            chain.writable.check(&memory)?;
            chain.readable.read(&memory, header.as_mut_bytes())?;
        }
        let (volume, sector) = (self.queue.volume(), header.sector.get());
        match header.kind.get() {
            VIRTIO_BLK_T_IN if chain.readable.left_bytes == 0 => self.read(sector, chain).await,
            VIRTIO_BLK_T_OUT if chain.writable.left_bytes == 0 => self.write(sector, chain).await,
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(Malformed("data goes the wrong way").into()),
            // Every change that has been answered is durable already.
            VIRTIO_BLK_T_FLUSH if volume.is_attached() || volume.is_read_only() => Ok(()),
            VIRTIO_BLK_T_FLUSH => Err(Error::Detached.into()),
            VIRTIO_BLK_T_GET_ID => {
                let serial = &self.serial.0[..chain.writable.left_bytes.min(SERIAL_BYTES)];
                Ok(chain.writable.write(&*self.guest()?, serial)?)
            }
            VIRTIO_BLK_T_DISCARD => Box::pin(self.discard_or_zero(chain, true)).await,
            VIRTIO_BLK_T_WRITE_ZEROES => Box::pin(self.discard_or_zero(chain, false)).await,
            _ => Err(RequestError::Unsupported),
        }
    }

    /// The offset of a range that lies wholly within the volume.
    fn checked_offset(&self, sector: u64, length_bytes: u64) -> Result<u64, Malformed> {
        let fits = |offset: &u64| {
            let end = offset.checked_add(length_bytes);
            end.is_some_and(|end| end <= self.queue.volume().size_bytes())
                && length_bytes.is_multiple_of(SECTOR_BYTES)
        };
        let offset_bytes = sector.checked_mul(SECTOR_BYTES).filter(fits);
        offset_bytes.ok_or(Malformed("a request is not for whole sectors of the disk"))
    }

    async fn read(&self, sector: u64, chain: &mut Chain) -> Result<(), RequestError> {
        let mut offset_bytes = self.checked_offset(sector, chain.writable.left_bytes as u64)?;
        while let bytes @ 1.. = chain.writable.left_bytes.min(PART_BYTES) {
            let _permit = self.buffers.acquire(bytes).await;
            let data = self.queue.read(offset_bytes, bytes as u64).await?;
            let memory = self.guest()?;
            data.iter().try_for_each(|part| chain.writable.write(&memory, part))?;
            offset_bytes += bytes as u64;
        }
        Ok(())
    }

    async fn write(&self, sector: u64, chain: &mut Chain) -> Result<(), RequestError> {
        let mut offset_bytes = self.checked_offset(sector, chain.readable.left_bytes as u64)?;
        while let bytes @ 1.. = chain.readable.left_bytes.min(PART_BYTES) {
            let _permit = self.buffers.acquire(bytes).await;
            // The checksums are of this copy, which the guest cannot change under them.
            let mut data = BufMut::new(bytes);
            chain.readable.read(&*self.guest()?, &mut data)?;
            self.queue.write(offset_bytes, data.freeze()).await?;
            offset_bytes += bytes as u64;
        }
        Ok(())
    }

    /// Zeroing always unmaps: space is never reserved, so a guest could not tell the difference.
    async fn discard_or_zero(&self, chain: &mut Chain, trim: bool) -> Result<(), RequestError> {
        let allowed_flags = if trim { 0 } else { VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP };
        let mut ranges = Vec::new();
        while ranges.is_empty() || chain.readable.left_bytes > 0 {
            let mut range = Range::new_zeroed();
            chain.readable.read(&*self.guest()?, range.as_mut_bytes())?;
            if range.flags.get() & !allowed_flags != 0 || ranges.len() == RANGES_MAX as usize {
                return Err(RequestError::Unsupported);
            }
            let length_bytes = u64::from(range.sectors.get()) * SECTOR_BYTES;
            ranges.push((self.checked_offset(range.sector.get(), length_bytes)?, length_bytes));
        }
        for (offset_bytes, length_bytes) in ranges {
            // Stop if the VMM has gone, or this would run under the next VMM's attachment.
            self.guest()?;
            match trim {
                true => self.queue.trim(offset_bytes, length_bytes).await?,
                false => self.queue.zero(offset_bytes, length_bytes).await?,
            }
        }
        Ok(())
    }
}
