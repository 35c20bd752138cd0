//! The emulated NVMe controllers that `scripts/test-spdk` gives its guest.

use std::{fs, io::Write, path::PathBuf, thread};

use crate::harness::{eventually, run, tool};

/// Namespaces of 16 MiB, with blocks of 512 B, of 4 KiB, and with metadata. It transfers 32 KiB.
pub const SMALL: Controller = Controller("0000:00:10.0");
/// One namespace, with blocks of 512 B.
pub const SINGLE: Controller = Controller("0000:00:11.0");
/// Two namespaces, with blocks of 4 KiB.
pub const DOUBLE: Controller = Controller("0000:00:12.0");
pub const SPARES: [Controller; 2] = [Controller("0000:00:13.0"), Controller("0000:00:14.0")];
/// It writes 256 KiB in a second.
pub const SLOW: Controller = Controller("0000:00:15.0");

/// Whether the test runs in that guest. If not, prints that the test is skipped.
pub fn in_the_guest() -> bool {
    let line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    if !line.split_whitespace().any(|word| word == "cairn.test=spdk") {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let why = "it needs SPDK and the guest of scripts/test-spdk";
        writeln!(std::io::stderr(), "\n*** SKIPPED, because {why}: {test} ***").ok();
        return false;
    }
    run(&mut tool("modprobe -a vfio-pci nvme")).ok();
    reserve_huge_pages(256);
    true
}

pub fn reserve_huge_pages(count: u32) {
    fs::write("/proc/sys/vm/nr_hugepages", count.to_string()).unwrap();
}

/// An emulated controller, by its PCI address, which is also its serial number.
pub struct Controller(pub &'static str);

impl Controller {
    fn file(&self, name: &str) -> PathBuf {
        format!("/sys/bus/pci/devices/{}/{name}", self.0).into()
    }

    /// Makes the kernel `reset` or `remove` the controller.
    pub fn trigger(&self, action: &str) {
        fs::write(self.file(action), "1").unwrap();
    }

    fn bind(&self, driver: &str) {
        let bound = fs::read_link(self.file("driver")).ok();
        if !bound.as_ref().is_some_and(|bound| bound.ends_with(driver)) {
            fs::write(self.file("driver_override"), driver).unwrap();
            if bound.is_some() {
                fs::write(self.file("driver/unbind"), self.0).unwrap();
            }
            fs::write("/sys/bus/pci/drivers_probe", self.0).unwrap();
        }
    }

    pub fn name(&self, namespace: u32) -> String {
        format!("spdk://{}/{namespace}", self.0)
    }

    /// Binds the controller to VFIO, and returns a namespace's `spdk://` name.
    pub fn for_spdk(&self, namespace: u32) -> String {
        self.bind("vfio-pci");
        self.name(namespace)
    }

    /// Binds the controller to the kernel's driver, and returns a namespace's block device.
    pub fn for_kernel(&self, namespace: u32) -> String {
        self.bind("nvme");
        let mut path = String::new();
        eventually("the kernel has found the namespace", || {
            fs::read_dir("/sys/block").unwrap().flatten().any(|block| {
                let says = |name, text: &str| {
                    fs::read_to_string(block.path().join(name)).is_ok_and(|it| it.trim() == text)
                };
                path = format!("/dev/{}", block.file_name().display());
                says("device/serial", self.0)
                    && says("nsid", &namespace.to_string())
                    && fs::File::open(&path).is_ok()
            })
        });
        path
    }
}
