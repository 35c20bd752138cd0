//! Whether PFC is on for the priority that this node's RoCE packets get.

use cairn_watchdog::{Marking, Pfc, Vendor};

use crate::findings::Findings;

/// `watched` is `watchdog.priority`.
pub fn check(pfc: &Pfc, marking: Marking, watched: Option<u8>, findings: &mut Findings) {
    let Pfc { interface, qos, .. } = pfc;
    let Some(enabled) = pfc.enabled else {
        return findings.skip("PFC", &format!("the driver of {interface} does not tell"));
    };
    let on: Vec<_> =
        (0..8).filter(|bit| enabled >> bit & 1 == 1).map(|it| it.to_string()).collect();
    let on = if on.is_empty() { "off".to_owned() } else { format!("on for {}", on.join(", ")) };
    let change = qos.marking_for(enabled, marking).map(|better| {
        match better.service_level == marking.service_level {
            true => format!("set `rdma.traffic_class = {}` on every node", better.traffic_class),
            false => format!("set `rdma.service_level = {}` on every node", better.service_level),
        }
    });
    let change_or = change.map(|change| change + ", or ").unwrap_or_default();
    let Some(priority) = qos.priority(marking) else {
        let dscp = marking.dscp();
        let entries = if qos.vendor == Vendor::Broadcom { " dgram-port-prio 4791:N" } else { "" };
        let detail = format!(
            "the firmware of {interface} picks RoCE's priority for DSCP {dscp}, and PFC is {on}"
        );
        let remedy = format!(
            "{change_or}run `dcb app replace dev {interface} dscp-prio {dscp}:N{entries}`, where N is the switches' lossless priority"
        );
        return findings.warn("PFC", &detail, &remedy);
    };
    let subject = format!("RoCE has priority {priority} on {interface}");
    if enabled >> priority & 1 == 0 {
        let detail = format!("{subject}, where PFC is {on}, so congestion drops its packets");
        let remedy = format!(
            "{change_or}run `dcb pfc set dev {interface} prio-pfc {priority}:on` and do likewise on the switches, unless the network is meant to be lossy"
        );
        findings.warn("PFC", &detail, &remedy);
    } else if priority > 0 && qos.lacks_tag() {
        let remedy = format!(
            "put the address on a VLAN, or run `dcb app replace dev {interface} dscp-prio 26:{priority}` and set `rdma.traffic_class = 106`"
        );
        findings.warn("PFC", &format!("{subject}, but no VLAN tag tells the switch so"), &remedy);
    } else if let Some(watched) = watched.filter(|&it| it != priority) {
        let detail = format!("{subject}, and the watchdog counts only the pauses of {watched}");
        let remedy = format!("set `watchdog.priority = {priority}`, or remove it");
        findings.warn("PFC", &detail, &remedy);
    } else {
        findings.ok("PFC", &format!("{subject}, where it is {on}"));
    }
}

#[cfg(test)]
mod tests {
    use cairn_watchdog::Qos;

    use super::*;

    #[test]
    fn pfc_counts_only_on_the_priority_of_roce() {
        let pcp = Qos { vlan: Some(Vec::new()), ..Qos::default() };
        let dscp = Qos { dscp: (0..64).map(|it| (it, it / 8)).collect(), ..Qos::default() };
        let broadcom = Qos { vendor: Vendor::Broadcom, ..Qos::default() };
        // The remedy, or none if all is well.
        for (qos, enabled, (traffic_class, service_level), watched, remedy) in [
            (&pcp, 0b1000, (0, 0), None, Some("set `rdma.service_level = 3`")),
            (&pcp, 0b1000, (106, 0), None, Some("set `rdma.service_level = 3`")),
            (&pcp, 0b1000, (0, 3), Some(3), None),
            (&pcp, 0b0001, (0, 0), None, None),
            (&pcp, 0, (0, 3), None, Some("run `dcb pfc set dev eth0 prio-pfc 3:on`")),
            (&dscp, 0b1000, (0, 3), None, Some("set `rdma.traffic_class = 106`")),
            (&dscp, 0b1000, (106, 0), None, None),
            (&dscp, 0b1000, (106, 0), Some(4), Some("set `watchdog.priority = 3`")),
            (&Qos::default(), 0b1000, (0, 3), None, Some("put the address on a VLAN")),
            (
                &broadcom,
                0b1000,
                (106, 3),
                None,
                Some("run `dcb app replace dev eth0 dscp-prio 26:N dgram"),
            ),
        ] {
            let (interface, enabled, qos) = ("eth0".into(), Some(enabled), qos.clone());
            let (pfc, mut findings) =
                (Pfc { interface, enabled, qos, ..Pfc::default() }, Findings::default());
            check(&pfc, Marking { traffic_class, service_level }, watched, &mut findings);
            let found = findings.0[0].remedy.as_deref();
            assert_eq!(found.is_some(), remedy.is_some(), "{pfc:?}: {found:?}");
            assert!(found.zip(remedy).is_none_or(|(it, start)| it.starts_with(start)), "{found:?}");
        }
    }
}
