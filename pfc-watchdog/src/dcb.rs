//! An interface's PFC settings, pause counts and DSCP map, by netlink, after `linux/dcbnl.h`.

use std::io;

use cairn_netlink::{attributes, query};

pub const RTM_GETDCB: u16 = 78;
pub const DCB_CMD_IEEE_GET: u8 = 21;
pub const DCB_ATTR_IFNAME: u16 = 1;
pub const DCB_ATTR_IEEE: u16 = 13;
pub const DCB_ATTR_IEEE_PFC: u16 = 2;
pub const DCB_ATTR_IEEE_APP_TABLE: u16 = 3;
pub const IEEE_8021QAZ_APP_SEL_DGRAM: u8 = 3;
pub const IEEE_8021QAZ_APP_SEL_DSCP: u8 = 5;
/// Offsets in `struct ieee_pfc`.
pub const PFC_ENABLED_AT: usize = 1;
pub const PFC_INDICATIONS_AT: usize = 72;

const ROCE_UDP_PORT: u16 = 4791;

/// An interface's Data Center Bridging settings and pause counts.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Dcb {
    /// A bit for each priority.
    pub pfc_enabled: Option<u8>,
    /// Pause frames received, by priority.
    pub indications: Vec<u64>,
    /// DSCP values and their priorities.
    pub dscp: Vec<(u8, u8)>,
    /// The priority for RoCE's UDP port.
    pub roce_port: Option<u8>,
}

/// Parses the attributes of the kernel's reply.
pub fn parse(reply: &[u8]) -> Dcb {
    let mut dcb = Dcb::default();
    let ieee = attributes(reply).filter(|&(kind, _)| kind == DCB_ATTR_IEEE);
    for (kind, value) in ieee.flat_map(|(_, nested)| attributes(nested)) {
        if kind == DCB_ATTR_IEEE_PFC {
            dcb.pfc_enabled = value.get(PFC_ENABLED_AT).copied();
            let counts = value.get(PFC_INDICATIONS_AT..).unwrap_or_default().as_chunks().0;
            dcb.indications = counts.iter().take(8).copied().map(u64::from_ne_bytes).collect();
        } else if kind == DCB_ATTR_IEEE_APP_TABLE {
            for (_, app) in attributes(value) {
                let &[selector, priority, a, b] = app else { continue };
                match (selector, u16::from_ne_bytes([a, b])) {
                    (IEEE_8021QAZ_APP_SEL_DSCP, dscp) => {
                        dcb.dscp.extend(u8::try_from(dscp).map(|dscp| (dscp, priority)));
                    }
                    (IEEE_8021QAZ_APP_SEL_DGRAM, ROCE_UDP_PORT) => dcb.roce_port = Some(priority),
                    _ => {}
                }
            }
        }
    }
    dcb
}

/// It fails as `Unsupported` if the driver has no DCB.
pub fn read(interface: &str) -> io::Result<Dcb> {
    let command = [0, DCB_CMD_IEEE_GET, 0, 0];
    query(RTM_GETDCB, &command, DCB_ATTR_IFNAME, interface).map(|reply| parse(&reply))
}
