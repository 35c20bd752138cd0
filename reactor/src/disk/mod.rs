//! Direct I/O on a block device, a file that stands in for one, or an NVMe namespace in user space.

pub mod device;
mod nvme_name;

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use self::device::{Command, Device};
pub use self::nvme_name::NvmeName;
pub use crate::driver::Geometry;
use crate::driver::{Descriptor, DiskRequest, IN_USE_BACKOFF_MS, Outcome, Request};
pub use crate::error::OpenError;
use crate::executor::{Core, Op, Registration};
use crate::{ALIGNMENT_BYTES, Buf, BufList, BufMut, sleep};

/// What executes a disk's requests: the reactor's driver, or a device in user space.
#[derive(Clone)]
enum BackEnd {
    Driver(Rc<Registration>),
    Device(Rc<dyn Device>),
}

impl BackEnd {
    fn of_driver(disk: Descriptor) -> Self {
        Self::Driver(Rc::new(Registration::new(disk)))
    }
}

/// A disk, held exclusively until its last clone and its last request are gone.
///
/// Every request is issued when it is made, not when it is awaited, and runs on if its future is
/// dropped. Requests in flight together complete in any order. Offsets, lengths and the addresses
/// of buffers must be multiples of the logical block, or the request fails with `InvalidInput`.
#[derive(Clone, derive_more::Debug)]
#[debug("Disk({geometry:?})")]
pub struct Disk {
    back_end: BackEnd,
    geometry: Geometry,
}

/// An open disk on its way to another thread of the process.
pub struct SharedDisk(Box<dyn FnOnce() -> Result<BackEnd, OpenError> + Send>, Geometry);

impl SharedDisk {
    /// Gives the calling thread a queue of its own to the disk. In user space that takes a queue
    /// pair, which blocks the thread briefly and may be refused.
    pub fn open(self) -> Result<Disk, OpenError> {
        Ok(Disk { back_end: self.0()?, geometry: self.1 })
    }
}

impl Disk {
    /// Opens an existing block device, regular file or [`NvmeName`]. This blocks the thread briefly.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::open_with(path.as_ref(), true)
    }

    /// Like [`Self::open`], but waits for a disk that is in use without blocking the thread.
    pub async fn open_when_free(path: &Path) -> Result<Self, OpenError> {
        for pause_ms in IN_USE_BACKOFF_MS {
            match Self::open_with(path, false) {
                Err(OpenError::InUse(_)) => sleep(Duration::from_millis(pause_ms)).await,
                result => return result,
            }
        }
        Self::open_with(path, false)
    }

    fn open_with(path: &Path, blocking: bool) -> Result<Self, OpenError> {
        if let Some(name) = NvmeName::of(path)? {
            let device = device::open(&name)?;
            return Ok(Self { geometry: device.geometry(), back_end: BackEnd::Device(device) });
        }
        let (disk, geometry) = Core::current().driver.open_disk(path, blocking)?;
        Ok(Self { back_end: BackEnd::of_driver(disk), geometry })
    }

    /// Lets another thread use the disk too. The disk stays held until that thread has dropped it.
    pub fn share(&self) -> SharedDisk {
        match &self.back_end {
            BackEnd::Driver(disk) => {
                let disk = disk.descriptor().clone();
                SharedDisk(Box::new(|| Ok(BackEnd::of_driver(disk))), self.geometry)
            }
            BackEnd::Device(device) => {
                let open = device.queue_opener();
                SharedDisk(Box::new(|| open().map(BackEnd::Device)), self.geometry)
            }
        }
    }

    /// Whether it is an NVMe namespace that this process drives itself.
    pub fn bypasses_kernel(&self) -> bool {
        matches!(self.back_end, BackEnd::Device(_))
    }

    /// If the disk bypasses the kernel, a future that resolves with the cause once the disk has
    /// hung, been reset or been removed. Kernel disks report that only by failing requests.
    pub fn lost(&self) -> Option<impl Future<Output = String> + use<>> {
        match &self.back_end {
            BackEnd::Driver(_) => None,
            BackEnd::Device(device) => Some(device.lost()),
        }
    }

    /// The size and both block sizes.
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// The size when it was opened, in whole logical blocks.
    pub fn size_bytes(&self) -> u64 {
        self.geometry.size_bytes
    }

    /// The size that the disk would have if it were opened now. For a namespace in user space this
    /// is always the size at opening.
    pub fn current_size_bytes(&self) -> io::Result<u64> {
        let BackEnd::Driver(disk) = &self.back_end else { return Ok(self.size_bytes()) };
        let size_bytes = Core::current().driver.disk_size(disk.descriptor())?;
        Ok(size_bytes - size_bytes % u64::from(self.logical_block_bytes()))
    }

    /// The unit of addressing.
    pub fn logical_block_bytes(&self) -> u32 {
        self.geometry.logical_block_bytes
    }

    /// The smallest write that cannot damage adjacent data in a power cut.
    pub fn physical_block_bytes(&self) -> u32 {
        self.geometry.physical_block_bytes
    }

    /// Whether durable writes may cost more than plain writes that share a flush. It is a hint for
    /// speed: a plain write needs a flush whatever this says.
    pub fn has_write_cache(&self) -> bool {
        self.geometry.has_write_cache
    }

    /// Reads exactly `len` bytes into a new aligned buffer.
    pub fn read_at(&self, offset: u64, len: usize) -> DiskOp<Buf> {
        let op = match self.check_range(offset, len as u64) {
            Ok(()) if len > 0 => {
                self.submit(Command::Read { offset, buf: BufMut::for_overwrite(len) })
            }
            checked => Op::ready(checked.map(|()| Outcome::Read(Buf::default()))),
        };
        let finish = |outcome| match outcome {
            Outcome::Read(buf) => buf,
            _ => unreachable!("the driver answered another request"),
        };
        DiskOp { op, finish }
    }

    /// Writes all of `data`, which a power cut may undo until a later [`Self::flush`] completes.
    pub fn write_at(&self, offset: u64, data: impl Into<BufList>) -> DiskOp<()> {
        self.write(offset, data.into(), false)
    }

    /// Writes all of `data` durably, and promises nothing about other writes. One such request is
    /// cheaper than a write and a flush, which io_uring always hands to a kernel thread.
    pub fn write_durable_at(&self, offset: u64, data: impl Into<BufList>) -> DiskOp<()> {
        self.write(offset, data.into(), true)
    }

    /// Makes durable every write that had completed when this was called. After a failure, those
    /// writes may be lost even if a later flush succeeds.
    pub fn flush(&self) -> DiskOp<()> {
        DiskOp { op: self.submit(Command::Flush), finish: drop }
    }

    /// Says that a range is no longer needed, leaving its contents unspecified. It does nothing on
    /// a disk that cannot discard. Await it before writing there again.
    pub fn discard(&self, offset: u64, len: u64) -> DiskOp<()> {
        let op = match self.check_range(offset, len) {
            Ok(()) if len > 0 => self.submit(Command::Discard { offset, len }),
            checked => Op::ready(checked.map(|()| Outcome::Done)),
        };
        DiskOp { op, finish: drop }
    }

    fn write(&self, offset: u64, data: BufList, durable: bool) -> DiskOp<()> {
        let checked =
            self.check_range(offset, data.len() as u64).and_then(|()| self.check_memory(&data));
        let op = match checked {
            Ok(()) if !data.is_empty() => self.submit(Command::Write { offset, data, durable }),
            checked => Op::ready(checked.map(|()| Outcome::Done)),
        };
        DiskOp { op, finish: drop }
    }

    #[inline]
    fn submit(&self, command: Command) -> Op {
        match &self.back_end {
            BackEnd::Driver(disk) => {
                Op::submit(Request::Disk(DiskRequest { disk: disk.descriptor().clone(), command }))
            }
            BackEnd::Device(device) => device::submit(&**device, command),
        }
    }

    fn check_range(&self, offset: u64, len: u64) -> io::Result<()> {
        let (block, size) = (u64::from(self.logical_block_bytes()), self.size_bytes());
        if !offset.is_multiple_of(block) || !len.is_multiple_of(block) {
            return Err(invalid(format!("{len} B at {offset} are not whole blocks of {block} B")));
        }
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(invalid(format!("{len} B at {offset} pass the disk's end at {size}")));
        }
        Ok(())
    }

    fn check_memory(&self, data: &BufList) -> io::Result<()> {
        let block = self.logical_block_bytes() as usize;
        let aligned = |part: &Buf| {
            part.as_ptr().addr().is_multiple_of(block.min(ALIGNMENT_BYTES))
                && part.len().is_multiple_of(block)
        };
        if data.iter().all(aligned) {
            Ok(())
        } else {
            Err(invalid(format!("a buffer is not aligned to the disk's blocks of {block} B")))
        }
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// A disk request in flight.
#[must_use = "the request runs anyway, but its failure would go unseen"]
pub struct DiskOp<T> {
    op: Op,
    finish: fn(Outcome) -> T,
}

impl<T> Future for DiskOp<T> {
    type Output = io::Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        Pin::new(&mut self.op).poll(cx).map_ok(self.finish)
    }
}
