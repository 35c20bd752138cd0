//! The NUMA nodes of NICs and disks, through whatever is stacked on them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cairn_reactor::disk::NvmeName;
use rustix::fs::{major, minor};

use crate::files::{entries, numbered_entries, value};

/// How deep devices may be stacked. A volume on a partition of a multipath namespace is four layers.
const LAYERS_MAX: u32 = 8;

/// The nodes of the NICs beneath the interface that has `address`. A RoCE device is on the same PCI
/// function as its interface.
pub fn nodes_of_address(address: IpAddr) -> BTreeSet<u32> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let own = interfaces.filter(|it| it.ip() == address.to_canonical());
    own.flat_map(|it| interface_nodes(Path::new("/sys"), &it.name)).collect()
}

/// The node of a block device, of the device that holds a file, or of an SPDK disk's controller.
/// `None` also if the disk spans several nodes.
pub fn node_of_disk(path: &Path) -> Option<u32> {
    disk_node(Path::new("/sys"), path)
}

pub(crate) fn interface_nodes(sysfs: &Path, label: &str) -> BTreeSet<u32> {
    // A second address may have a label such as `eth0:1`.
    let name = label.split_once(':').map_or(label, |(name, _)| name);
    nodes_beneath(sysfs, &sysfs.join("class/net").join(name), LAYERS_MAX)
}

pub(crate) fn disk_node(sysfs: &Path, path: &Path) -> Option<u32> {
    let device = match NvmeName::of(path).ok()? {
        Some(name) => sysfs.join("bus/pci/devices").join(name.address()),
        None => {
            let file = path.metadata().ok()?;
            let number = if file.file_type().is_block_device() { file.rdev() } else { file.dev() };
            sysfs.join(format!("dev/block/{}:{}", major(number), minor(number)))
        }
    };
    let nodes = nodes_beneath(sysfs, &device, LAYERS_MAX);
    nodes.first().copied().filter(|_| nodes.len() == 1)
}

fn nodes_beneath(sysfs: &Path, device: &Path, layers: u32) -> BTreeSet<u32> {
    let (Ok(top), Ok(device)) = (sysfs.canonicalize(), device.canonicalize()) else {
        return BTreeSet::new();
    };
    let lower = if layers == 0 { Vec::new() } else { lower_devices(&device) };
    if !lower.is_empty() {
        return lower.iter().flat_map(|it| nodes_beneath(sysfs, it, layers - 1)).collect();
    }
    // The bus's device is some way up from a virtio or SCSI one. Its node is -1 if unknown.
    let mut parents = device.ancestors().take_while(|it| it.starts_with(&top));
    parents.find_map(|it| value(it.join("numa_node"))).into_iter().collect()
}

/// The devices on which this one is stacked.
fn lower_devices(device: &Path) -> Vec<PathBuf> {
    let parent = device.parent().unwrap_or(device);
    if device.join("partition").exists() {
        return vec![parent.into()];
    }
    // With native multipath, a namespace belongs to a subsystem, which links to its controllers.
    if parent.parent().is_some_and(|it| it.ends_with("nvme-subsystem")) {
        return numbered_entries(parent, "nvme").into_iter().map(|(_, path)| path).collect();
    }
    // Bonds, bridges and VLANs have the first kind of link, and device-mapper and RAID the second.
    let links = entries(device, "lower_").into_iter().chain(entries(&device.join("slaves"), ""));
    links.map(|(_, path)| path).collect()
}
