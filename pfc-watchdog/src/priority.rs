//! The Ethernet priority that a NIC gives to RoCE packets, by Linux 6.12's drivers. No I/O.

/// The traffic class and service level that a queue pair asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marking {
    /// The DSCP value, and two bits of ECN.
    pub traffic_class: u8,
    pub service_level: u8,
}

impl Marking {
    pub fn dscp(self) -> u8 {
        self.traffic_class >> 2
    }
}

/// The NIC's vendor, which decides how a marking maps to a priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Vendor {
    Intel,
    Broadcom,
    /// NVIDIA, and whoever else follows the verbs' own rule that the service level is the priority.
    #[default]
    Other,
}

impl Vendor {
    /// From the name of an Ethernet interface's driver.
    pub(crate) fn of(driver: &str) -> Self {
        match driver {
            "ice" | "i40e" | "idpf" => Self::Intel,
            "bnxt_en" => Self::Broadcom,
            _ => Self::Other,
        }
    }
}

/// The settings that choose a packet's priority.
#[derive(Clone, Debug, Default)]
pub struct Qos {
    pub vendor: Vendor,
    /// DSCP values and their priorities. A NIC trusts DSCP while it has any, and otherwise PCP.
    pub dscp: Vec<(u8, u8)>,
    /// The priority of the DCB entry for RoCE's UDP port.
    pub roce_port: Option<u8>,
    /// If the address is on a VLAN, its egress map.
    pub vlan: Option<Vec<(u32, u8)>>,
}

/// The kernel's `rt_tos2priority`.
fn priority_of_tos(traffic_class: u8) -> u8 {
    [0, 2, 6, 4][usize::from(traffic_class >> 3 & 3)]
}

impl Qos {
    /// `None` where the NIC's firmware decides, by defaults that the host cannot read.
    pub fn priority(&self, marking: Marking) -> Option<u8> {
        let by_dscp = self.dscp.iter().filter(|it| it.0 == marking.dscp()).map(|it| it.1).max();
        let trusted = |by_pcp| if self.dscp.is_empty() { Some(by_pcp) } else { by_dscp };
        let priority = match self.vendor {
            Vendor::Other => trusted(marking.service_level & 7),
            // irdma ignores the service level, and goes on through the VLAN's map.
            Vendor::Intel => trusted(priority_of_tos(marking.traffic_class)).map(|priority| {
                let Some(map) = &self.vlan else { return priority };
                map.iter().find(|it| it.0 == u32::from(priority)).map_or(0, |it| it.1)
            }),
            // bnxt_re ignores it too, and bnxt_en hands both kinds of entry to the firmware.
            Vendor::Broadcom => match (self.roce_port, by_dscp) {
                (Some(one), Some(other)) if one != other => None,
                (one, other) => one.or(other),
            },
        };
        priority.filter(|&it| it < 8)
    }

    /// Whether the priority needs a VLAN tag that the packets lack, so that no switch sees it.
    /// irdma adds a tag itself, and what Broadcom's firmware does is not known.
    pub fn lacks_tag(&self) -> bool {
        self.vendor == Vendor::Other && self.dscp.is_empty() && self.vlan.is_none()
    }

    /// Changes one field of `near` so that it maps to a priority in the bit set `priorities`.
    pub fn marking_for(&self, priorities: u8, near: Marking) -> Option<Marking> {
        // 26 is what switches' manuals use for RoCE, and 2 marks a packet as fit for ECN.
        let classes = [26].into_iter().chain(0..64);
        let classes = classes.map(|dscp| Marking { traffic_class: dscp << 2 | 2, ..near });
        let levels = (0..8).map(|service_level| Marking { service_level, ..near });
        classes
            .chain(levels)
            .find(|&it| self.priority(it).is_some_and(|p| priorities >> p & 1 == 1))
    }
}

#[cfg(test)]
mod tests {
    use super::{Vendor::*, *};

    #[test]
    fn each_driver_has_its_own_rule() {
        let (none, mapped) = (&[][..], &[(26, 3), (0, 0)][..]);
        for (vendor, dscp, roce_port, vlan, (traffic_class, service_level), priority) in [
            (Other, none, None, None, (0, 0), Some(0)),
            (Other, none, None, None, (106, 0), Some(0)),
            (Other, none, None, Some(vec![(3, 5)]), (0, 11), Some(3)),
            (Other, mapped, None, None, (0, 3), Some(0)),
            (Other, mapped, None, None, (106, 0), Some(3)),
            (Other, mapped, None, None, (160, 3), None),
            (Intel, none, None, None, (0, 3), Some(0)),
            (Intel, none, None, None, (106, 0), Some(2)),
            (Intel, none, None, Some(vec![]), (106, 0), Some(0)),
            (Intel, none, None, Some(vec![(2, 3)]), (106, 0), Some(3)),
            (Intel, mapped, None, None, (104, 0), Some(3)),
            (Intel, mapped, None, Some(vec![]), (104, 0), Some(0)),
            (Broadcom, none, None, None, (106, 3), None),
            (Broadcom, none, Some(3), None, (0, 0), Some(3)),
            (Broadcom, mapped, Some(3), None, (106, 0), Some(3)),
            (Broadcom, mapped, Some(3), None, (0, 0), None),
            (Broadcom, none, Some(200), None, (0, 0), None),
        ] {
            let qos = Qos { vendor, dscp: dscp.into(), roce_port, vlan };
            let marking = Marking { traffic_class, service_level };
            assert_eq!(qos.priority(marking), priority, "{qos:?} {marking:?}");
        }
    }
}
