//! Code shared by the exports that make a block device on this host: ublk and the kernel's NBD
//! client.

mod users;

use std::{
    fmt,
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use cairn_client::{Error, Volume};
use cairn_protocol::{ClusterId, crc32c};
use rustix::fs::{Mode, OFlags};

use crate::ClientRuntime;

/// No systemd unit's runtime directory can have this name, so systemd never removes or chowns it.
const RUN_DIRECTORY: &str = "/run/cairn.exports";
/// Where release 0.1.0 has its locks, beside a gateway's socket.
const LEGACY_RUN_DIRECTORY: &str = "/run/cairn";
/// udev opens a device for a moment whenever a writer has closed it.
const UDEV_OPEN_GRACE: Duration = Duration::from_millis(500);

/// Why a volume cannot be a block device.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error(transparent)]
    Client(#[from] Error),
    #[error(
        "this kernel has no ublk, or its module is not loaded; try `modprobe ublk_drv`, or use NBD \
         instead: `cairn export nbd NAME`, or nbd-client with a gateway"
    )]
    NoUblk,
    #[error("this kernel's ublk cannot survive a restart; use Linux 6.4 or later, or NBD instead")]
    OldUblk,
    #[error("this kernel has no NBD client, or its module is not loaded; try `modprobe nbd`")]
    NoNbd,
    #[error("only root can make a block device; use sudo")]
    NotRoot,
    #[error("another process on this host already exports {0:?}; stop it first")]
    AlreadyExported(String),
    #[error(
        "{0:?} is left from an earlier volume of this name; remove it by running this command \
         with --remove"
    )]
    Replaced(PathBuf),
    #[error("{0:?} has no device on this host, so there is nothing to remove")]
    NoDevice(String),
    #[error("{0}")]
    Refused(String),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

/// For `map_err`: adds the action that failed.
pub(crate) fn failed_to(action: &'static str) -> impl Fn(io::Error) -> DeviceError {
    move |cause| match cause.kind() {
        io::ErrorKind::PermissionDenied if !rustix::process::geteuid().is_root() => {
            DeviceError::NotRoot
        }
        _ => DeviceError::System(action, cause),
    }
}

/// A block device that this process serves.
pub trait Device: Send + Sync {
    fn path(&self) -> &Path;

    /// Blocks until the device has been removed, by anyone, or cannot be served any more.
    fn wait(&self) -> Result<(), DeviceError>;

    /// Removes the device and detaches its volume.
    fn remove(&self) -> Result<(), DeviceError>;

    /// Removes the device unless it is in use. Otherwise returns a description of its user.
    fn remove_if_unused(&self) -> Result<Option<String>, DeviceError> {
        let began = Instant::now();
        while let Some(user) = users::find_user(self.path()) {
            if began.elapsed() > UDEV_OPEN_GRACE {
                return Ok(Some(user));
            }
            thread::sleep(UDEV_OPEN_GRACE / 10);
        }
        // Flush first: removal would drop the cached writes of a process that this one cannot see.
        let flushed = File::open(self.path()).and_then(|device| device.sync_all());
        self.remove()?;
        flushed.map(|()| None).map_err(failed_to("write out what the kernel had cached"))
    }
}

/// Ends the attachment that the server of a removed device has left, if there is one.
pub fn release(runtime: &ClientRuntime, name: &str) -> Result<(), DeviceError> {
    let volume = match runtime.open(name) {
        Err(Error::NoSuchVolume(_) | Error::NoSuchSnapshot(_)) => return Ok(()),
        opened => opened?,
    };
    Ok(runtime.run(async move |_| {
        volume.adopt_attachment().await?;
        volume.detach().await
    })?)
}

/// An exclusive lock on exporting one volume or snapshot name as a device of this host. It lasts as
/// long as the process.
pub struct DeviceClaim {
    pub(crate) name: String,
    /// Identifies the cluster and the name in a [`DeviceLabel`].
    name_hash: u32,
    /// The path of the lock file and the socket, without an extension.
    pub(crate) path_stem: PathBuf,
    _lock: File,
}

impl DeviceClaim {
    /// `name` is a valid volume or snapshot name.
    pub fn new(cluster: ClusterId, name: &str) -> Result<Self, DeviceError> {
        let failed = failed_to("make a lock in /run/cairn.exports");
        DirBuilder::new().recursive(true).mode(0o700).create(RUN_DIRECTORY).map_err(&failed)?;
        let name_hash = name_hash(cluster, name);
        let path_stem = Path::new(RUN_DIRECTORY).join(format!("export-{name_hash:08x}"));
        let lock = File::create(path_stem.with_extension("lock")).map_err(&failed)?;
        // An export of release 0.1.0 would have the same holder name, so both could write.
        let legacy = Path::new(LEGACY_RUN_DIRECTORY).join(format!("export-{name_hash:08x}.lock"));
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let legacy = rustix::fs::open(legacy, flags, Mode::empty()).map(File::from);
        match legacy.map_or(Ok(()), |file| file.try_lock()).and_then(|()| lock.try_lock()) {
            Ok(()) => Ok(Self { name: name.to_owned(), name_hash, path_stem, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(DeviceError::AlreadyExported(name.to_owned())),
            Err(TryLockError::Error(cause)) => Err(failed(cause)),
        }
    }

    pub(crate) fn label(&self, volume: &Volume) -> DeviceLabel {
        let snapshot = volume.snapshot().map_or(0, |snapshot| snapshot.id);
        DeviceLabel::new(self.name_hash, volume.id().0, snapshot)
    }

    /// Whether a device was made for this name, even if for a volume that has since been deleted.
    pub(crate) fn matches_name(&self, label: DeviceLabel) -> bool {
        label.0 >> 32 == u64::from(self.name_hash)
    }
}

pub(crate) fn name_hash(cluster: ClusterId, name: &str) -> u32 {
    crc32c(format!("{cluster}/{name}").as_bytes())
}

/// A tag that the kernel stores with a device, so that a new process can find the device again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceLabel(pub u64);

impl DeviceLabel {
    /// `snapshot` is 0 for the volume itself.
    pub fn new(name_hash: u32, volume: u64, snapshot: u64) -> Self {
        let contents_hash = crc32c([volume, snapshot].map(u64::to_le_bytes).as_flattened());
        Self(u64::from(name_hash) << 32 | u64::from(contents_hash))
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text.trim().strip_prefix("cairn-")?, 16).ok().map(Self)
    }
}

impl fmt::Display for DeviceLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cairn-{:016x}", self.0)
    }
}

/// The number of each entry in a sysfs directory whose name is `prefix` and a number.
pub(crate) fn numbered_entries(directory: &str, prefix: &str) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
}
