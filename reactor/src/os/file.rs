//! Opening a disk, learning its geometry, and discarding ranges of it.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{
    FallocateFlags, fallocate, fstatfs, ioctl_blkpbszget, ioctl_blksszget, major, minor,
};

use crate::BufMut;
use crate::driver::{Descriptor, Geometry};
use crate::error::OpenError;

const SECTOR_BYTES: u32 = 512;
const PAGE_BYTES: u32 = 4096;

pub(super) fn of(descriptor: &Descriptor) -> &File {
    descriptor.downcast_ref().expect("a disk of another driver")
}

pub(super) fn open(path: &Path) -> Result<(Descriptor, Geometry), OpenError> {
    let explain = |cause: io::Error| match cause.kind() {
        ErrorKind::NotFound => OpenError::NotFound(path.into()),
        ErrorKind::ResourceBusy => OpenError::InUse(path.into()),
        _ => OpenError::Io { path: path.into(), cause },
    };
    let metadata = fs::metadata(path).map_err(explain)?;
    let is_device = metadata.file_type().is_block_device();
    if !is_device && !metadata.is_file() {
        return Err(OpenError::NotADisk(path.into()));
    }
    let exclusive = if is_device { libc::O_EXCL } else { 0 };
    let open = |flags| OpenOptions::new().read(true).write(true).custom_flags(flags).open(path);
    let file = match open(exclusive | libc::O_DIRECT) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            tracing::warn!(?path, "the file system refuses direct I/O; using the page cache");
            open(exclusive)
        }
        opened => opened,
    }
    .map_err(explain)?;
    if !is_device {
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::InUse(path.into()),
            TryLockError::Error(cause) => explain(cause),
        })?;
    }
    let end = size(&file).map_err(explain)?;
    let (logical, physical) = if is_device {
        device_block_sizes(&file).map_err(explain)?
    } else {
        file_block_sizes(&file, &metadata)
    };
    let geometry = Geometry {
        size_bytes: end - end % u64::from(logical),
        logical_block_bytes: logical,
        physical_block_bytes: physical.max(logical),
        has_write_cache: has_write_cache(&file, &metadata),
    };
    Ok((Arc::new(file), geometry))
}

/// A seek to a device's end would wait for a lock that a discard holds.
pub(super) fn size(disk: &File) -> io::Result<u64> {
    if is_device(disk) { ioctl::size(disk) } else { Ok(disk.metadata()?.len()) }
}

pub(super) fn is_device(disk: &File) -> bool {
    disk.metadata().is_ok_and(|metadata| metadata.file_type().is_block_device())
}

/// A device's node lies on a tmpfs too.
pub(super) fn is_in_memory(disk: &File) -> bool {
    !is_device(disk) && fstatfs(disk).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
}

/// Blocks until the discard is done. A device gets `BLKDISCARD`, since punching a hole asks it for
/// zeros: some devices that can discard refuse that, and others write the zeros.
pub(super) fn discard(disk: &File, offset: u64, len: u64) -> io::Result<()> {
    let result = if is_device(disk) {
        ioctl::discard(disk, offset, len)
    } else {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(disk, mode, offset, len).map_err(io::Error::from)
    };
    match result {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
        result => result,
    }
}

/// Disks with power-loss protection report no cache. A file counts as having one unless it is in
/// memory, since each durable write to it may need a commit of its file system's journal.
fn has_write_cache(disk: &File, metadata: &Metadata) -> bool {
    if !metadata.file_type().is_block_device() {
        return !is_in_memory(disk);
    }
    let device = format!("/sys/dev/block/{}:{}", major(metadata.rdev()), minor(metadata.rdev()));
    // A partition has the queue of its parent.
    let mode = fs::read_to_string(format!("{device}/queue/write_cache"))
        .or_else(|_| fs::read_to_string(format!("{device}/../queue/write_cache")));
    !mode.is_ok_and(|mode| mode.trim() == "write through")
}

/// The logical and the physical block.
fn device_block_sizes(device: &File) -> io::Result<(u32, u32)> {
    Ok((ioctl_blksszget(device)?, ioctl_blkpbszget(device)?))
}

fn file_block_sizes(file: &File, metadata: &Metadata) -> (u32, u32) {
    // Older kernels do not report a file's alignment, but all refuse a read that breaks it.
    let mut sector = BufMut::for_overwrite(SECTOR_BYTES as usize);
    let takes_sectors = file.read_at(&mut sector, SECTOR_BYTES.into()).is_ok_and(|bytes| bytes > 0);
    let logical = if takes_sectors { SECTOR_BYTES } else { PAGE_BYTES };
    // Network file systems report a preferred transfer of megabytes here, which is no block size.
    let block = u32::try_from(metadata.blksize()).ok();
    let block = block.filter(|bytes| bytes.is_power_of_two() && *bytes <= 64 << 10);
    (logical, block.unwrap_or(PAGE_BYTES).max(PAGE_BYTES))
}

#[allow(unsafe_code)]
mod ioctl {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;

    /// From `linux/fs.h`.
    const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);
    const BLKGETSIZE64: libc::Ioctl = libc::_IOR::<usize>(0x12, 114);

    pub(super) fn size(device: &File) -> io::Result<u64> {
        let mut bytes = 0u64;
        // SAFETY: the request stores one 64-bit integer through the pointer.
        let status = unsafe { libc::ioctl(device.as_raw_fd(), BLKGETSIZE64, &raw mut bytes) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(bytes) }
    }

    pub(super) fn discard(device: &File, offset: u64, len: u64) -> io::Result<()> {
        let range = [offset, len];
        // SAFETY: the request reads two 64-bit integers through the pointer.
        let status = unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, range.as_ptr()) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}
