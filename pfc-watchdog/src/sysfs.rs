//! What sysfs says of RDMA ports and their interfaces.

use std::fs;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// How deep interfaces may be stacked. A VLAN on a bond is two layers.
pub const LAYERS_MAX: u32 = 4;

/// Reads the sysfs that is mounted at this path.
pub struct Sysfs(pub PathBuf);

/// The RDMA port and the interfaces that have an address.
#[derive(Clone, Debug)]
pub struct PortLocation {
    /// The RDMA port's directory.
    port: PathBuf,
    /// The interface that has the address.
    pub interface: String,
    /// The physical interfaces beneath it, which are the ones that count pauses.
    pub members: Vec<String>,
}

pub fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

impl PortLocation {
    pub fn counter(&self, name: &str) -> Option<u64> {
        value(self.port.join("hw_counters").join(name))
    }
}

impl Sysfs {
    fn net(&self, interface: &str) -> PathBuf {
        self.0.join("class/net").join(interface)
    }

    /// Each RDMA port's name, such as `mlx5_0/1`, and its directory.
    pub fn rdma_ports(&self) -> Vec<(String, PathBuf)> {
        let (devices, mut found) = (self.0.join("class/infiniband"), Vec::new());
        for device in names_in(&devices) {
            let ports = devices.join(&device).join("ports");
            found.extend(
                names_in(&ports).iter().map(|it| (format!("{device}/{it}"), ports.join(it))),
            );
        }
        found
    }

    /// `None` if no RDMA port has a GID for the address, as while its interface is down.
    pub fn locate(&self, address: IpAddr) -> Option<PortLocation> {
        self.rdma_ports().into_iter().find_map(|(_, port)| {
            let interface: String = names_in(&port.join("gids")).iter().find_map(|index| {
                let gid: Ipv6Addr = value(port.join("gids").join(index))?;
                let interface = || value(port.join("gid_attrs/ndevs").join(index));
                (gid.to_canonical() == address.to_canonical()).then(interface)?
            })?;
            Some(PortLocation { members: self.members(&interface, LAYERS_MAX), interface, port })
        })
    }

    pub fn members(&self, interface: &str, layers: u32) -> Vec<String> {
        let names = names_in(&self.net(interface));
        let lower =
            names.iter().filter_map(|name| name.strip_prefix("lower_")).filter(|_| layers > 0);
        let members: Vec<_> = lower.flat_map(|lower| self.members(lower, layers - 1)).collect();
        if members.is_empty() { vec![interface.to_owned()] } else { members }
    }

    pub fn attribute<T: FromStr>(&self, interface: &str, name: &str) -> Option<T> {
        value(self.net(interface).join(name))
    }

    pub fn driver(&self, interface: &str) -> Option<String> {
        let path = fs::read_link(self.net(interface).join("device/driver")).ok()?;
        Some(path.file_name()?.to_str()?.to_owned())
    }

    pub fn is_up(&self, interface: &str) -> bool {
        self.attribute::<String>(interface, "operstate").is_some_and(|state| state == "up")
    }

    /// A DCQCN parameter, from NVIDIA's own driver or else from the kernel's mlx5 debugfs.
    pub fn dcqcn(&self, interface: &str, name: &str) -> Option<u64> {
        let vendor = |side| self.attribute(interface, &format!("ecn/{side}/{name}"));
        vendor("roce_rp").or_else(|| vendor("roce_np")).or_else(|| {
            let device = fs::read_link(self.net(interface).join("device")).ok()?;
            let debugfs = self.0.join("kernel/debug/mlx5").join(device.file_name()?);
            value(debugfs.join("cc_params").join(name))
        })
    }

    /// Appends `mark` to an interface's alias, or removes it. The mark outlasts this process.
    pub fn set_mark(&self, interface: &str, mark: &str, is_set: bool) -> io::Result<()> {
        let path = self.net(interface).join("ifalias");
        let alias = fs::read_to_string(&path)?;
        let own = alias.trim_end().trim_end_matches(mark);
        fs::write(path, format!("{own}{}\n", if is_set { mark } else { "" }))
    }

    pub fn marked(&self, mark: &str) -> Vec<String> {
        let is_marked = |name: &String| {
            self.attribute(name, "ifalias").is_some_and(|a: String| a.ends_with(mark))
        };
        names_in(&self.net("")).into_iter().filter(is_marked).collect()
    }
}
