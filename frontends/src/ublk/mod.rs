//! A volume as `/dev/ublkbN`, with a queue on each reactor.
//!
//! The device outlives the process, and its I/O then waits. The next process for the volume finds
//! the device by its label, and the kernel resends the requests that were in flight.
//!
//! `libublk` is not used: it brings an executor of its own, and needs libclang to build.

mod abi;
mod control;
mod kernel_queue;
mod queue;

use std::{
    fs::File,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use cairn_client::Volume;
use parking_lot::Mutex;
use rustix::io::Errno;

use self::{
    abi::{DeviceInfo, Parameters},
    control::Control,
    kernel_queue::KernelQueue,
};
use crate::{
    ClientRuntime, SECTOR_BYTES,
    host::{self, Device, DeviceClaim, DeviceError, DeviceLabel, failed_to},
};

/// The tags of all queues together. Each tag has a buffer for the largest request.
const TAGS: u16 = 256;
const DEPTH_MAX: u16 = 128;
const IO_MAX_BYTES: u32 = 256 << 10;
const DISCARD_MAX_SECTORS: u32 = 1 << 22;
/// Some kernels notice a server's death only when one of its requests times out, after 30 s.
const USER_RECOVERY_TIMEOUT: Duration = Duration::from_secs(45);
const DEVICE_NODE_TIMEOUT: Duration = Duration::from_secs(2);
const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The kernel's ublk driver.
pub struct Driver(Control);

/// A device that is being served.
pub struct Export {
    runtime: ClientRuntime,
    volume: Volume,
    control: Control,
    info: DeviceInfo,
    path: PathBuf,
    /// Closes when every queue has ended.
    serving: Mutex<mpsc::Receiver<()>>,
    /// Whether the device has been removed.
    removed: Mutex<bool>,
    _claim: DeviceClaim,
}

fn block_path(info: &DeviceInfo) -> PathBuf {
    format!("/dev/ublkb{}", info.device).into()
}

/// Retries `attempt` while it fails with `transient`, for up to `timeout`.
fn retry_while<T>(
    transient: Errno,
    timeout: Duration,
    attempt: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(e) if Errno::from_io_error(&e) == Some(transient) && began.elapsed() < timeout => {
                thread::sleep(Duration::from_millis(20));
            }
            result => return result,
        }
    }
}

impl Driver {
    pub fn open() -> Result<Self, DeviceError> {
        Control::open().map(Self).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => DeviceError::NoUblk,
            _ => failed_to("open /dev/ublk-control")(cause),
        })
    }

    fn find(&self, claim: &DeviceClaim) -> Option<DeviceInfo> {
        let numbers = host::numbered_entries("/sys/class/ublk-char", "ublkc");
        let mut devices = numbers.filter_map(|number| self.0.describe(number).ok());
        devices.find(|info| claim.matches_name(DeviceLabel(info.label)))
    }

    /// Removes a device that has no server, and returns its path. Its waiting I/O fails.
    pub fn remove(&self, claim: &DeviceClaim) -> Result<PathBuf, DeviceError> {
        let info = self.find(claim).ok_or_else(|| DeviceError::NoDevice(claim.name.clone()))?;
        let removed = self.0.send_command(abi::DEL_DEV, info.device, 0);
        removed.map_err(failed_to("remove the device"))?;
        Ok(block_path(&info))
    }

    /// Attaches the volume, and creates its device or resumes the existing one.
    pub fn start(self, runtime: &ClientRuntime, claim: DeviceClaim) -> Result<Export, DeviceError> {
        let volume = runtime.open(&claim.name)?;
        let label = claim.label(&volume);
        let found = match self.find(&claim) {
            // The last server died before it started the device, or while removing it.
            Some(info) if info.state == abi::STATE_DEAD => self.remove(&claim).map(|_| None)?,
            Some(info) if DeviceLabel(info.label) != label => {
                return Err(DeviceError::Replaced(block_path(&info)));
            }
            found => found,
        };
        let attaching = volume.clone();
        let attached = match volume.is_read_only() {
            true => Ok(()),
            false if found.is_some() => runtime.run(async move |f| attaching.reattach(&f).await),
            false => runtime.run(async move |fabric| attaching.attach(&fabric).await),
        };
        let served = attached.map_err(DeviceError::from).and_then(|()| match found {
            Some(info) => self.resume(runtime, &volume, info),
            None => self.create(runtime, &volume, label),
        });
        // If an existing device still waits for a server, its volume stays attached.
        if served.is_err() && found.is_none() {
            drop(detach(runtime, &volume));
        }
        let (info, serving) = served?;
        Ok(Export {
            runtime: runtime.clone(),
            volume,
            control: self.0,
            info,
            path: block_path(&info),
            serving: Mutex::new(serving),
            removed: Mutex::new(false),
            _claim: claim,
        })
    }

    fn resume(&self, runtime: &ClientRuntime, volume: &Volume, info: DeviceInfo) -> StartResult {
        let failed = failed_to("resume the device that its last server left");
        let begin = || self.0.send_command(abi::START_USER_RECOVERY, info.device, 0);
        retry_while(Errno::BUSY, USER_RECOVERY_TIMEOUT, begin).map_err(&failed)?;
        let serving = open_queues(runtime, volume, info).map_err(&failed)?;
        let pid = std::process::id().into();
        self.0.send_command(abi::END_USER_RECOVERY, info.device, pid).map_err(failed)?;
        Ok((info, serving))
    }

    fn create(&self, runtime: &ClientRuntime, volume: &Volume, label: DeviceLabel) -> StartResult {
        let queues = u16::try_from(runtime.thread_count()).expect("few threads");
        let requested = DeviceInfo {
            queues,
            depth: (TAGS / queues).min(DEPTH_MAX),
            io_max_bytes: IO_MAX_BYTES,
            flags: abi::F_RECOVERY | abi::F_CMD_IOCTL_ENCODE | abi::F_UPDATE_SIZE,
            label: label.0,
            ..DeviceInfo::default()
        };
        // The kernel clears the flags that it lacks. Before 6.4 it does not know this command.
        let info = self.0.add(requested).map_err(|cause| match Errno::from_io_error(&cause) {
            Some(Errno::OPNOTSUPP | Errno::NODEV) => DeviceError::OldUblk,
            _ => failed_to("make a ublk device")(cause),
        })?;
        let failed = failed_to("start the ublk device");
        self.0.set_parameters(info.device, parameters(volume, &info)).map_err(&failed)?;
        let serving = open_queues(runtime, volume, info).map_err(&failed)?;
        let pid = std::process::id().into();
        self.0.send_command(abi::START_DEV, info.device, pid).map_err(failed)?;
        Ok((info, serving))
    }
}

type StartResult = Result<(DeviceInfo, mpsc::Receiver<()>), DeviceError>;

/// The device declares no volatile cache, so the kernel sends it no flushes.
fn parameters(volume: &Volume, info: &DeviceInfo) -> Parameters {
    let read_only = volume.is_read_only();
    Parameters {
        length_bytes: size_of::<Parameters>().try_into().expect("small"),
        types: abi::PARAM_TYPE_BASIC | if read_only { 0 } else { abi::PARAM_TYPE_DISCARD },
        attributes: if read_only { abi::ATTR_READ_ONLY } else { 0 },
        logical_shift: 9,
        physical_shift: 12,
        optimal_shift: 12,
        least_shift: 12,
        io_max_sectors: info.io_max_bytes >> 9,
        sectors: volume.size_bytes() / SECTOR_BYTES,
        discard_granularity: 1 << 12,
        discard_max_sectors: DISCARD_MAX_SECTORS,
        zeroes_max_sectors: DISCARD_MAX_SECTORS,
        discard_ranges_max: 1,
        ..Parameters::default()
    }
}

fn open_queues(
    runtime: &ClientRuntime,
    volume: &Volume,
    info: DeviceInfo,
) -> io::Result<mpsc::Receiver<()>> {
    let open = || File::options().read(true).write(true).open(format!("/dev/ublkc{}", info.device));
    let device = Arc::new(retry_while(Errno::NOENT, DEVICE_NODE_TIMEOUT, open)?);
    let (alive, serving) = mpsc::channel();
    for number in 0..info.queues {
        let (device, volume, alive) = (device.clone(), volume.clone(), alive.clone());
        let opened = runtime.spawn(number.into(), async move |fabric| {
            let kernel = KernelQueue::open(device, &info, number)?;
            let served = queue::serve(kernel, info.depth, volume.queue(&fabric))?;
            cairn_reactor::spawn(async move {
                served.await;
                drop(alive);
            });
            io::Result::Ok(())
        });
        opened.wait().map_err(io::Error::other)??;
    }
    Ok(serving)
}

fn detach(runtime: &ClientRuntime, volume: &Volume) -> Result<(), DeviceError> {
    let volume = volume.clone();
    Ok(runtime.run(async move |_| volume.detach().await)?)
}

impl Export {
    fn announce_size(&self, size_bytes: u64) {
        let (device, sectors) = (self.info.device, size_bytes / SECTOR_BYTES);
        let resized = match self.info.flags & abi::F_UPDATE_SIZE {
            0 => Err(io::Error::other("that needs Linux 6.16; unmount it, and export it again")),
            _ => self.control.send_command(abi::UPDATE_SIZE, device, sectors),
        };
        if let Err(error) = resized {
            tracing::warn!(%error, "the volume has grown, but its device cannot");
        }
    }
}

impl Device for Export {
    fn path(&self) -> &Path {
        &self.path
    }

    fn wait(&self) -> Result<(), DeviceError> {
        let sectors = std::fs::read_to_string(format!("/sys/block/ublkb{}/size", self.info.device));
        let sectors = sectors.ok().and_then(|text| text.trim().parse::<u64>().ok());
        let mut reported_bytes = sectors.map_or(self.volume.size_bytes(), |n| n * SECTOR_BYTES);
        while self.serving.lock().recv_timeout(SIZE_CHECK_INTERVAL)
            == Err(RecvTimeoutError::Timeout)
        {
            if self.volume.size_bytes() > reported_bytes {
                reported_bytes = self.volume.size_bytes();
                self.announce_size(reported_bytes);
            }
        }
        self.remove()
    }

    fn remove(&self) -> Result<(), DeviceError> {
        let mut removed = self.removed.lock();
        if std::mem::replace(&mut *removed, true) {
            return Ok(());
        }
        // Somebody else may have done either step.
        let send = |command| match self.control.send_command(command, self.info.device, 0) {
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::NODEV) => Ok(()),
            result => result.map_err(failed_to("remove the device")),
        };
        send(abi::STOP_DEV)?;
        let detached = detach(&self.runtime, &self.volume);
        send(abi::DEL_DEV).and(detached)
    }
}
