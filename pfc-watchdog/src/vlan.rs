//! A VLAN interface's map from the host's priorities to those in its tags, after `linux/if_link.h`.

use std::io;

use cairn_netlink::{attributes, find, query};

pub const RTM_GETLINK: u16 = 18;
pub const IFLA_IFNAME: u16 = 3;
pub const IFLA_LINKINFO: u16 = 18;
pub const IFLA_INFO_KIND: u16 = 1;
pub const IFLA_INFO_DATA: u16 = 2;
pub const IFLA_VLAN_EGRESS_QOS: u16 = 3;
/// The size of `struct ifinfomsg`.
pub const LINK_BYTES: usize = 16;

/// Host priorities and the tags' priorities for them. A priority that is not listed maps to 0.
pub type EgressMap = Vec<(u32, u8)>;

/// Parses the attributes of the kernel's reply. `None` if the interface is not a VLAN.
pub fn parse(reply: &[u8]) -> Option<EgressMap> {
    let info =
        find(reply, IFLA_LINKINFO).filter(|it| find(it, IFLA_INFO_KIND) == Some(b"vlan\0"))?;
    let map = find(info, IFLA_INFO_DATA).and_then(|data| find(data, IFLA_VLAN_EGRESS_QOS));
    let entries = attributes(map.unwrap_or_default()).filter_map(|(_, entry)| {
        let &[from, to] = entry.as_chunks().0 else { return None };
        Some((u32::from_ne_bytes(from), u32::from_ne_bytes(to).try_into().ok()?))
    });
    Some(entries.collect())
}

pub fn read(interface: &str) -> io::Result<Option<EgressMap>> {
    query(RTM_GETLINK, &[0; LINK_BYTES], IFLA_IFNAME, interface).map(|reply| parse(&reply))
}
