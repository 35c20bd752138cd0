//! Finding the nodes of NICs and disks.

use std::os::unix::fs::MetadataExt;

use rustix::fs::{major, minor};

use super::Root;
use crate::devices::{disk_node, interface_nodes};

/// PCI devices on node 0, on node 1, and on no known node.
const PCI: [&str; 3] = [
    "sys/devices/pci0000:17/0000:17:01.0/0000:18:00.0",
    "sys/devices/pci0000:97/0000:97:01.0/0000:98:00.0",
    "sys/devices/pci0000:00/0000:00:04.0",
];

fn with_pci_devices() -> Root {
    let root = Root::new();
    for (device, node) in PCI.into_iter().zip([0, 1, -1]) {
        root.put(&format!("{device}/numa_node"), node);
    }
    root
}

#[test]
fn a_nic_is_found_beneath_bonds_bridges_and_vlans() {
    let (root, virtual_) = (with_pci_devices(), "sys/devices/virtual");
    for (name, parent, lower, nodes) in [
        ("eth0", PCI[0], &[][..], &[0][..]),
        ("eth1", &format!("{}/virtio2", PCI[1]), &[], &[1]),
        ("eth2", PCI[2], &[], &[]),
        ("tap0", virtual_, &[], &[]),
        ("eth1.7", virtual_, &["eth1"], &[1]),
        ("bond0", virtual_, &["eth0", "eth1"], &[0, 1]),
        ("bond0.7", virtual_, &["bond0"], &[0, 1]),
        ("br0", virtual_, &["tap0", "eth1.7"], &[1]),
        ("cycle", virtual_, &["cycle"], &[]),
    ] {
        root.link(&format!("sys/class/net/{name}"), &format!("{parent}/net/{name}"));
        for lower in lower {
            let link = format!("{parent}/net/{name}/lower_{lower}");
            root.link(&link, &format!("sys/class/net/{lower}"));
        }
        for label in [name.to_owned(), format!("{name}:1")] {
            assert!(interface_nodes(&root.path("sys"), &label).iter().eq(nodes), "{label}");
        }
    }
    assert!(interface_nodes(&root.path("sys"), "absent").is_empty());
}

#[test]
fn a_disk_is_found_beneath_partitions_device_mapper_and_multipath() {
    let root = with_pci_devices();
    let [near, far] = [0, 1].map(|nth| format!("{}/nvme/nvme{nth}/nvme{nth}n1", PCI[nth]));
    let subsystem = |nth| format!("sys/devices/virtual/nvme-subsystem/nvme-subsys{nth}");
    root.link(&format!("{}/nvme2", subsystem(2)), &format!("{}/nvme/nvme2", PCI[1]));
    root.link(&format!("{}/nvme3", subsystem(3)), &format!("{}/nvme/nvme3", PCI[0]));
    root.link(&format!("{}/nvme4", subsystem(3)), &format!("{}/nvme/nvme4", PCI[1]));
    let one_path = format!("{}/nvme2n1", subsystem(2));
    let stacked = |name| format!("sys/devices/virtual/block/{name}");
    let partitions =
        [format!("{far}/nvme1n1p2"), format!("{one_path}/nvme2n1p1"), stacked("md0/md0p1")];
    partitions.iter().for_each(|it| root.put(&format!("{it}/partition"), 1));

    // A test can make no block device, so each case holds this file's file system in turn.
    root.put("disk.img", "");
    let (sysfs, file) = (root.path("sys"), root.path("disk.img"));
    let number = file.metadata().unwrap().dev();
    assert_eq!(disk_node(&sysfs, &file), None);
    for (device, lower, node) in [
        (&near, &[][..], Some(0)),
        (&partitions[0], &[], Some(1)),
        (&format!("{}/ata1/host0/target0:0:0/0:0:0:0/block/sda", PCI[1]), &[], Some(1)),
        (&format!("{}/virtio1/block/vda", PCI[2]), &[], None),
        (&one_path, &[], Some(1)),
        (&format!("{}/nvme3n1", subsystem(3)), &[], None),
        (&stacked("dm-0"), &[&partitions[1]], Some(1)),
        (&stacked("md0"), &[&stacked("dm-0"), &far], Some(1)),
        (&partitions[2], &[], Some(1)),
        (&stacked("dm-1"), &[&near, &far], None),
        (&stacked("loop0"), &[], None),
    ] {
        for (nth, lower) in lower.iter().enumerate() {
            root.link(&format!("{device}/slaves/{nth}"), lower);
        }
        root.link(&format!("sys/dev/block/{}:{}", major(number), minor(number)), device);
        assert_eq!(disk_node(&sysfs, &file), node, "{device}");
    }
    root.link("sys/bus/pci/devices/0000:98:00.0", PCI[1]);
    assert_eq!(disk_node(&sysfs, "spdk://98:00.0/1".as_ref()), Some(1));
    assert_eq!(disk_node(&sysfs, &root.path("absent")), None);
}
