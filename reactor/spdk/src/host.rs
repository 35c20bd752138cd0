//! Checks of the host's prerequisites, each with its remedy. SPDK itself would only say that it
//! found no controller.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

const NVME_CLASS: &str = "0x010802";
/// The drivers that VFIO allows beside its own in an IOMMU group.
const HARMLESS_DRIVERS: [&str; 3] = ["vfio-pci", "pci-stub", "pcieport"];

/// The host's sysfs and /dev, under a root that tests can replace.
pub(crate) struct Host {
    root: PathBuf,
    /// For retries: a killed process keeps its huge pages and devices until the kernel has reset
    /// the devices.
    backoff_ms: &'static [u64],
}

fn link_name(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_string_lossy().into_owned())
}

fn number_in(path: &Path) -> usize {
    fs::read_to_string(path).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let found = fs::read_dir(directory).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

impl Host {
    pub fn real() -> Self {
        Self { root: "/".into(), backoff_ms: &[10, 40, 150, 300, 500, 1000] }
    }

    fn retry_while<T>(&self, probe: impl Fn() -> T, should_retry: impl Fn(&T) -> bool) -> T {
        for &pause_ms in self.backoff_ms {
            match probe() {
                seen if should_retry(&seen) => thread::sleep(Duration::from_millis(pause_ms)),
                seen => return seen,
            }
        }
        probe()
    }

    /// The IOMMU group of an NVMe controller, if the controller is bound to VFIO.
    pub fn group_of(&self, address: &str) -> Result<String, String> {
        let device = self.root.join("sys/bus/pci/devices").join(address);
        let list = "`lspci -D -d ::0108` lists the controllers";
        let class = fs::read_to_string(device.join("class"))
            .map_err(|_| format!("this host has no PCI device {address}; {list}"))?;
        if class.trim() != NVME_CLASS {
            return Err(format!("{address} is no NVMe controller; {list}"));
        }
        // Without an IOMMU, a controller could go on writing to the pages of a dead process.
        let group = device.join("iommu_group");
        let is_fake = fs::read_to_string(group.join("name")).is_ok_and(|n| n.contains("noiommu"));
        let number = link_name(&group).filter(|_| !is_fake).ok_or_else(|| {
            format!(
                "no IOMMU guards {address}; turn on VT-d or AMD-Vi in the firmware, and on Intel \
                 boot with intel_iommu=on"
            )
        })?;
        let bind = |address: &str| format!("run `driverctl set-override {address} vfio-pci`");
        match link_name(&device.join("driver")).as_deref() {
            Some("vfio-pci") => {}
            Some(driver) => {
                return Err(format!(
                    "{address} is still bound to the kernel's {driver} driver; once nothing uses \
                     any of its namespaces, {}",
                    bind(address)
                ));
            }
            None => return Err(format!("{address} is bound to no driver; {}", bind(address))),
        }
        for (other, path) in entries(&group.join("devices")) {
            let driver = link_name(&path.join("driver"));
            if let Some(driver) = driver.filter(|name| !HARMLESS_DRIVERS.contains(&name.as_str())) {
                return Err(format!(
                    "{address} shares its IOMMU group with {other}, which the kernel's {driver} \
                     driver has; move one to another slot, or if the host can spare it, {}",
                    bind(&other)
                ));
            }
        }
        Ok(number)
    }

    /// Whether another process has the group, which VFIO gives to one at a time.
    pub fn is_taken(&self, group: &str) -> Result<bool, String> {
        let open = |name: &str| {
            let path = self.root.join("dev/vfio").join(name);
            match File::options().read(true).write(true).open(&path) {
                Ok(_) => Ok(false),
                Err(why) if why.kind() == ErrorKind::ResourceBusy => Ok(true),
                Err(why) => Err(format!(
                    "{} cannot be opened ({why}); let this user read and write it, and in a \
                     container mount /dev/vfio",
                    path.display()
                )),
            }
        };
        open("vfio")?;
        self.retry_while(|| open(group), |taken| *taken == Ok(true))
    }

    pub fn require_huge_pages(&self, bytes: usize) -> Result<(), String> {
        let sizes = self.root.join("sys/kernel/mm/hugepages");
        let free_bytes_of = |(name, path): (String, PathBuf)| {
            let kib: usize = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
            let [free, promised] =
                ["free", "resv"].map(|count| number_in(&path.join(format!("{count}_hugepages"))));
            Some(free.saturating_sub(promised) * (kib << 10))
        };
        let probe = || entries(&sizes).filter_map(free_bytes_of).sum::<usize>();
        let small = number_in(&sizes.join("hugepages-2048kB/nr_hugepages"));
        let free_bytes = self.retry_while(probe, |&free_bytes| free_bytes < bytes);
        if free_bytes >= bytes {
            return Ok(());
        }
        Err(format!(
            "{} MiB of huge pages are needed, and {} MiB are free; run `sysctl vm.nr_hugepages={}`, \
             or on a host with several NUMA nodes what `cairn doctor` says",
            bytes.div_ceil(1 << 20),
            free_bytes >> 20,
            small + (bytes - free_bytes).div_ceil(2 << 20)
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const ADDRESS: &str = "0000:5e:00.0";

    #[test]
    fn each_missing_prerequisite_is_named_with_its_remedy() {
        let root = tempfile::tempdir().unwrap();
        let host = Host { root: root.path().into(), backoff_ms: &[] };
        let place = |path: &str| {
            let path = root.path().join(path.replace("DEVICE", "sys/bus/pci/devices/0000:5e:00.0"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::remove_file(&path).ok();
            path
        };
        let write = |path, text| fs::write(place(path), text).unwrap();
        let link = |path, target| symlink(root.path().join(target), place(path)).unwrap();
        let lacks = |words: &str| {
            let outcome = (host.group_of(ADDRESS).and_then(|group| host.is_taken(&group)))
                .and_then(|_| host.require_huge_pages(64 << 20));
            assert!(outcome.as_ref().is_err_and(|why| why.contains(words)), "{outcome:?}");
        };
        lacks("no PCI device");
        write("DEVICE/class", "0x020000\n");
        lacks("no NVMe controller");
        write("DEVICE/class", "0x010802\n");
        lacks("intel_iommu=on");
        link("DEVICE/iommu_group", "groups/7");
        write("groups/7/name", "vfio-noiommu\n");
        lacks("no IOMMU");
        place("groups/7/name");
        lacks("no driver");
        link("DEVICE/driver", "nvme");
        lacks("driverctl set-override 0000:5e:00.0 vfio-pci");
        link("DEVICE/driver", "vfio-pci");
        link("groups/7/devices/0000:5e:00.1/driver", "ahci");
        lacks("with 0000:5e:00.1, which the kernel's ahci");
        link("groups/7/devices/0000:5e:00.1/driver", "pcieport");
        write("dev/vfio/vfio", "");
        lacks("vfio/7 cannot be opened");
        write("dev/vfio/7", "");
        lacks("vm.nr_hugepages=32");
        write("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "100\n");
        write("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "32\n");
        write("sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages", "2\n");
        lacks("60 MiB are free; run `sysctl vm.nr_hugepages=102`");
        write("sys/kernel/mm/hugepages/hugepages-1048576kB/free_hugepages", "1\n");
        assert_eq!(host.require_huge_pages(64 << 20), Ok(()));
    }
}
