//! Checks a node's disks and its master's directory. No disk is written.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use cairn_ops_cli::size;
use cairn_ussfs::DiskIdentity;
use cairn_ussfs_cli::read_identity;
use rustix::fs::{Access, access, major, minor, statfs, statvfs};

use crate::daemon::{Daemon, read_value, spdk_address};
use crate::findings::Findings;
use crate::findings::Severity::{Failed, Warning};

const TMPFS_MAGIC: u64 = 0x0102_1994;
const MASTER_FREE_MIN_BYTES: u64 = 1 << 30;

pub fn check(daemon: Option<&Daemon>, findings: &mut Findings) {
    let disks = daemon.map_or(&[][..], |daemon| &daemon.disks);
    if disks.is_empty() {
        findings.skip("disks", "give --config with a ChunkServer's file to check its own");
    }
    for path in disks {
        match spdk_address(path) {
            Some(address) => check_controller(address, findings),
            None => check_disk(path, findings),
        }
    }
    if let Some(directory) = daemon.and_then(|daemon| daemon.master_directory.as_ref()) {
        check_master_directory(directory, findings);
    }
}

fn check_controller(address: &str, findings: &mut Findings) {
    let device = Path::new("/sys/bus/pci/devices").join(address);
    let driver = fs::read_link(device.join("driver")).unwrap_or_default();
    let (problem, remedy) = if !device.exists() {
        ("is no PCI device", "look it up with `lspci -D`".to_owned())
    } else if !device.join("iommu_group").exists() {
        ("is behind no IOMMU", "turn it on in the firmware, and boot with intel_iommu=on".into())
    } else if !driver.ends_with("vfio-pci") {
        ("is not bound to vfio-pci", format!("driverctl set-override {address} vfio-pci"))
    } else {
        return findings.ok("disks", &format!("{address} is bound to vfio-pci"));
    };
    findings.fail("disks", &format!("{address} {problem}"), &remedy);
}

fn is_in_memory(path: &Path) -> bool {
    statfs(path).is_ok_and(|it| u64::try_from(it.f_type) == Ok(TMPFS_MAGIC))
}

fn free_bytes(path: &Path) -> u64 {
    statvfs(path).map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize))
}

/// Whether a file system or another device sits on this one, or on a partition of it.
fn is_in_use(device: &Path) -> bool {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let parts = fs::read_dir(device).into_iter().flatten().flatten().map(|entry| entry.path());
    parts.filter(|it| it.join("partition").exists()).chain([device.into()]).any(|part: PathBuf| {
        let number = read_value::<String>(part.join("dev")).unwrap_or_default();
        mounts.lines().any(|line| line.split(' ').nth(2) == Some(&number))
            || fs::read_dir(part.join("holders")).is_ok_and(|mut all| all.next().is_some())
    })
}

/// The name in `/dev/disk/by-id` of a device that is given by the kernel's own name for it.
fn stable_name(path: &Path) -> Option<PathBuf> {
    let links = fs::read_dir("/dev/disk/by-id").ok()?.flatten().map(|entry| entry.path());
    links.filter(|link| link.canonicalize().is_ok_and(|device| device == path)).min()
}

fn check_disk(path: &Path, findings: &mut Findings) {
    let mut add_problem = |severity, problem: &str, remedy: &str| {
        findings.add(severity, "disks", &format!("{path:?} {problem}"), Some(remedy));
    };
    let remedy = "correct `chunkserver.disks`";
    let file = match fs::metadata(path) {
        Ok(file) if file.is_file() || file.file_type().is_block_device() => file,
        Ok(_) => return add_problem(Failed, "is no block device or file", remedy),
        Err(error) => return add_problem(Failed, &format!("cannot be found: {error}"), remedy),
    };
    if access(path, Access::READ_OK | Access::WRITE_OK).is_err() {
        let remedy = "run this as the daemon's user with the group of the disk, as by `runuser -u cairn -g cairn -G disk`";
        return add_problem(Failed, "cannot be read and written by this user", remedy);
    }
    let contents = match read_identity(path) {
        Ok(DiskIdentity::Occupied(what)) => Some(what),
        Ok(DiskIdentity::Unknown) => Some("data that is not Cairn's"),
        _ => None,
    };
    if let Some(what) = contents {
        let remedy = "check the path, and list Cairn's own disk by its name in /dev/disk/by-id";
        return add_problem(Failed, &format!("holds {what}, so the node will not use it"), remedy);
    }
    if file.is_file() {
        let unbacked_bytes = file.len().saturating_sub(file.blocks() * 512);
        return if is_in_memory(path) {
            add_problem(Warning, "is in memory, and ends with the host's power", "use a disk");
        } else if unbacked_bytes > free_bytes(path) {
            let problem =
                format!("can grow by {}, more than its file system has free", size(unbacked_bytes));
            add_problem(Warning, &problem, "make room there, or use a block device");
        } else {
            findings.ok("disks", &format!("{path:?} is a file of {}", size(file.len())));
        };
    }
    let device =
        PathBuf::from(format!("/sys/dev/block/{}:{}", major(file.rdev()), minor(file.rdev())));
    // A partition has its disk's queue.
    let rotational = |queue| read_value::<u64>(device.join(queue).join("rotational"));
    if is_in_use(&device) {
        let remedy =
            "list Cairn's own disk by its name in /dev/disk/by-id, which a reboot does not change";
        add_problem(Failed, "is mounted, or part of another device", remedy);
    } else if let Some(name) = stable_name(path) {
        let remedy = format!("list it as {name:?}, and reload the node");
        add_problem(Warning, "may name another disk after a reboot", &remedy);
    } else if rotational("queue").or_else(|| rotational("../queue")) == Some(1) {
        let problem = "says that it rotates, and scattered reads are slow on such disks";
        add_problem(Warning, problem, "use an SSD, unless this is a virtual disk");
    } else {
        let bytes = read_value::<u64>(device.join("size")).unwrap_or(0) * 512;
        findings.ok("disks", &format!("{path:?} is a block device of {}", size(bytes)));
    }
}

fn check_master_directory(path: &Path, findings: &mut Findings) {
    // The master creates missing directories, so check the nearest one that exists.
    let present = path.ancestors().find(|it| it.exists()).unwrap_or(path);
    let free = format!("has {} free", size(free_bytes(present)));
    let (severity, problem, remedy) = if access(present, Access::WRITE_OK).is_err() {
        (Failed, "cannot be written by this user", "run this as the daemon's user, who must own it")
    } else if is_in_memory(present) {
        (Warning, "is in memory, so a power cut loses the metadata", "put it on a disk")
    } else if free_bytes(present) < MASTER_FREE_MIN_BYTES {
        (Warning, free.as_str(), "make room there: a master stops if it cannot write")
    } else {
        return findings.ok("master store", &format!("{path:?} {free}"));
    };
    findings.add(severity, "master store", &format!("{path:?} {problem}"), Some(remedy));
}
