//! Lists a host's RDMA ports and their settings, for `cairn doctor`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use crate::sysfs::{LAYERS_MAX, Sysfs, names_in, value};
use crate::{Config, Expected, Qos, Vendor, dcb, drift, vlan};

/// One RDMA port of the host, with its addresses and interfaces.
#[derive(Debug, Default)]
pub struct Port {
    /// Such as `mlx5_0/1`.
    pub name: String,
    pub is_active: bool,
    /// The addresses that have a RoCE v2 GID, but for link-local ones.
    pub addresses: Vec<IpAddr>,
    /// The interfaces that have those addresses, with their MTUs.
    pub interfaces: Vec<(String, Option<u32>)>,
    /// An entry for each pair of such an interface and a physical interface beneath it.
    pub pfc: Vec<Pfc>,
    /// How the interfaces' settings differ from what the configuration expects.
    pub drifts: Vec<String>,
}

/// How one physical interface treats the packets of some of a port's addresses.
#[derive(Debug, Default)]
pub struct Pfc {
    pub interface: String,
    pub addresses: Vec<IpAddr>,
    /// A bit for each priority that has PFC, if the driver tells.
    pub enabled: Option<u8>,
    pub qos: Qos,
}

/// The RDMA ports of this host.
pub fn ports(config: &Config) -> Vec<Port> {
    let sysfs = Sysfs(config.sysfs.clone());
    let inspect = |(name, path): (_, PathBuf)| inspect(&sysfs, name, &path, &config.expected);
    sysfs.rdma_ports().into_iter().map(inspect).collect()
}

fn inspect(sysfs: &Sysfs, name: String, path: &Path, expected: &Expected) -> Port {
    let is_active =
        value(path.join("state")).is_some_and(|state: String| state.ends_with("ACTIVE"));
    let mut port = Port { name, is_active, ..Port::default() };
    let mut addresses = BTreeMap::<String, Vec<IpAddr>>::new();
    for index in names_in(&path.join("gids")) {
        let attribute = |name: &str| value::<String>(path.join(name).join(&index));
        let gid = value(path.join("gids").join(&index));
        if let Some(gid) =
            gid.filter(|it: &Ipv6Addr| !it.is_unspecified() && !it.is_unicast_link_local())
            && attribute("gid_attrs/types").as_deref() == Some("RoCE v2")
        {
            port.addresses.push(gid.to_canonical());
            if let Some(interface) = attribute("gid_attrs/ndevs") {
                addresses.entry(interface).or_default().push(gid.to_canonical());
            }
        }
    }
    let interfaces: BTreeSet<_> = addresses.keys().cloned().collect();
    let members: BTreeSet<_> =
        interfaces.iter().flat_map(|it| sysfs.members(it, LAYERS_MAX)).collect();
    port.drifts.extend(interfaces.union(&members).filter_map(|it| drift::mtu(sysfs, it, expected)));
    for member in members {
        let dcb = dcb::read(&member).ok();
        port.drifts.extend(drift::find(sysfs, &member, dcb.as_ref(), expected));
        let dcb = dcb.unwrap_or_default();
        let vendor = Vendor::of(&sysfs.driver(&member).unwrap_or_default());
        let above = addresses.iter().filter(|it| sysfs.members(it.0, LAYERS_MAX).contains(&member));
        port.pfc.extend(above.map(|(interface, addresses)| {
            let vlan = vlan::read(interface).ok().flatten();
            Pfc {
                interface: member.clone(),
                addresses: addresses.clone(),
                enabled: dcb.pfc_enabled,
                qos: Qos { vendor, dscp: dcb.dscp.clone(), roce_port: dcb.roce_port, vlan },
            }
        }));
    }
    port.interfaces =
        interfaces.into_iter().map(|it| (it.clone(), sysfs.attribute(&it, "mtu"))).collect();
    port
}
