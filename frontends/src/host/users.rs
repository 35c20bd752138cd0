//! Whether anything on this host uses a block device.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags, statx},
    io::Errno,
};

/// The major and the minor.
type DeviceNumber = (u32, u32);

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Uses cached attributes, since a network file system's server may hang.
fn block_device_at(path: &Path) -> Option<DeviceNumber> {
    let file = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    (FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice)
        .then_some((file.stx_rdev_major, file.stx_rdev_minor))
}

fn with_partitions((major, minor): DeviceNumber) -> Vec<DeviceNumber> {
    let number = |directory: PathBuf| {
        let text = fs::read_to_string(directory.join("dev")).ok()?;
        let (major, minor) = text.trim().split_once(':')?;
        major.parse().ok().zip(minor.parse().ok())
    };
    let children = entries(format!("/sys/dev/block/{major}:{minor}"));
    let partitions = children.filter(|child| child.join("partition").exists());
    partitions.filter_map(number).chain([(major, minor)]).collect()
}

/// Describes what uses a device or one of its partitions. The kernel reports only exclusive users,
/// so this searches `/sys/block` and `/proc` for the others.
pub fn find_user(device: &Path) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC;
    if rustix::fs::open(device, flags, Mode::empty()).err() == Some(Errno::BUSY) {
        return Some("a mount, another device or a program".to_owned());
    }
    let numbers = with_partitions(block_device_at(device)?);
    let is_ours = |path: &Path| block_device_at(path).is_some_and(|it| numbers.contains(&it));
    let name = |path: PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_backed = |disk: &PathBuf| {
        let file = fs::read_to_string(disk.join("loop/backing_file"));
        file.is_ok_and(|file| is_ours(file.trim_end().as_ref()))
    };
    let has_it_open = |pid: &String| {
        let files = ["fd", "map_files"].map(|kind| entries(format!("/proc/{pid}/{kind}")));
        files.into_iter().flatten().any(|file| is_ours(&file))
    };
    entries("/sys/block").find(is_backed).map(name).or_else(|| {
        let mut pids = entries("/proc").map(name).filter(|name| name.parse::<u32>().is_ok());
        pids.find(has_it_open).map(|pid| format!("process {pid}"))
    })
}
