//! Checks RDMA ports: their GIDs, MTUs and PFC, and what their NICs offload.

use cairn_fabric::RdmaConfig;
use cairn_watchdog::{Marking, Port};

use super::{Findings, Verdict, host, huge_pages, pfc};
use crate::config::Daemon;

/// The least Ethernet MTU that carries RoCE packets of 4096 bytes.
const MTU_MIN: u32 = 4200;
/// Enough for the self-tests, and little enough to run beside a daemon.
const TRIAL_BYTES: usize = 16 << 20;

pub fn check(daemon: Option<&Daemon>, findings: &mut Findings) {
    let watchdog = daemon.and_then(|it| it.watchdog.clone()).unwrap_or_default();
    let mut ports = cairn_watchdog::ports(&watchdog);
    let rdma = daemon.and_then(|daemon| daemon.rdma.as_ref());
    let is_off = |it: &RdmaConfig| !it.enabled.unwrap_or(!it.address.is_loopback());
    let is_unused = daemon.is_some() && rdma.is_none_or(is_off);
    let is_required = rdma.is_some_and(|it| it.enabled == Some(true));
    let pinned_bytes = rdma
        .filter(|_| !is_unused && !ports.is_empty())
        .map_or(0, |it| it.memory_bytes as u64 * (1 + u64::from(it.second_address.is_some())));
    host::locked_memory(
        pinned_bytes + daemon.and_then(huge_pages::spdk_bytes).unwrap_or(0),
        findings,
    );
    if is_unused {
        return findings.skip("RDMA", "this node does not use it");
    } else if ports.is_empty() && is_required {
        let remedy = "load the NIC's RDMA driver, and install ibverbs-providers";
        return findings.fault(Verdict::Failed, "RDMA", "this host has no RDMA device", remedy);
    } else if ports.is_empty() {
        return findings.skip("RDMA", "this host has no device, so its links use TCP");
    }
    let wanted: Vec<_> =
        rdma.iter().flat_map(|it| [it.address].into_iter().chain(it.second_address)).collect();
    for address in wanted.iter().filter(|it| !ports.iter().any(|port| port.addresses.contains(it)))
    {
        findings.fault(
            if is_required { Verdict::Failed } else { Verdict::Warning },
            "RDMA GID",
            format!("no port has a RoCE v2 GID for {address}, so links use TCP"),
            "put that address on the NIC's interface, or set `rdma.address`",
        );
    }
    let is_wanted =
        |addresses: &[_]| wanted.is_empty() || wanted.iter().any(|it| addresses.contains(it));
    ports.retain(|port| is_wanted(&port.addresses));
    let marking = rdma.map_or_else(Marking::default, |it| Marking {
        traffic_class: it.traffic_class,
        service_level: it.service_level,
    });
    for port in &ports {
        let can_be_tried = check_port(port, findings);
        for member in port.pfc.iter().filter(|it| is_wanted(&it.addresses)) {
            pfc::check(member, marking, watchdog.priority, findings);
        }
        if can_be_tried {
            let address =
                *wanted.iter().find(|it| port.addresses.contains(it)).unwrap_or(&port.addresses[0]);
            let config = rdma.cloned().unwrap_or_else(|| RdmaConfig::new(address, 1));
            let trial = RdmaConfig {
                address,
                second_address: None,
                enabled: Some(true),
                memory_bytes: TRIAL_BYTES,
                ..config
            };
            check_offloads(&port.name, &trial, findings);
        }
    }
}

/// Returns whether the port can run the self-tests.
fn check_port(port: &Port, findings: &mut Findings) -> bool {
    let Port { name, is_active, addresses, interfaces, drifts, .. } = port;
    if !is_active {
        let remedy = "bring its interface up, and check its cable";
        findings.fault(Verdict::Warning, "RDMA", format!("port {name} is down"), remedy);
    } else if addresses.is_empty() {
        let (detail, remedy) =
            (format!("port {name} has no RoCE v2 GID"), "give its interface an IP address");
        findings.fault(Verdict::Warning, "RDMA GID", detail, remedy);
    } else {
        let all: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        findings.ok("RDMA GID", format!("port {name} is up, with {}", all.join(", ")));
    }
    for (interface, mtu) in interfaces.iter().filter_map(|(it, mtu)| Some((it, (*mtu)?))) {
        let detail = format!("{interface} has {mtu}");
        match mtu {
            MTU_MIN.. => findings.ok("MTU", detail),
            _ => findings.fault(
                Verdict::Warning,
                "MTU",
                detail + ", so each block takes several packets",
                format!("set {MTU_MIN} or more on every node and switch alike, as with `ip link set {interface} mtu 9000`"),
            ),
        }
    }
    for drift in drifts {
        findings.fault(Verdict::Warning, "NIC settings", drift, "set that, or correct [watchdog]");
    }
    *is_active && !addresses.is_empty()
}

fn check_offloads(port: &str, config: &RdmaConfig, findings: &mut Findings) {
    for (trial, verdict) in cairn_fabric::qualify(config) {
        let is_offload = matches!(trial, "umr" | "crc");
        let check = if is_offload { "offloads" } else { "RDMA" };
        match verdict {
            cairn_fabric::Verdict::Passed(what) => findings.ok(check, format!("{port}: {what}")),
            cairn_fabric::Verdict::Absent(why) => {
                findings.skip(check, format!("{port}, {trial}: {why}"))
            }
            cairn_fabric::Verdict::Failed(why) => findings.relay(
                if is_offload { Verdict::Warning } else { Verdict::Failed },
                check,
                &format!("{port} fails the {trial} self-test: {why}"),
                "update the NIC's firmware and driver; Cairn does without meanwhile",
            ),
        }
    }
}
