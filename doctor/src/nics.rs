//! Checks RDMA ports: their GIDs, MTUs and PFC, and what their NICs offload.

use cairn_fabric::{CheckResult, RdmaConfig};
use cairn_watchdog::{Marking, Port};

use crate::findings::Findings;
use crate::findings::Severity::{Failed, Warning};
use crate::{daemon::Daemon, host, huge_pages, pfc};

/// The least Ethernet MTU that carries RoCE packets of 4096 bytes.
const MTU_MIN: u32 = 4200;
/// Enough for the self-tests, and little enough to run beside a daemon.
const SELF_TEST_BYTES: usize = 16 << 20;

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
    let spdk_bytes = daemon.and_then(huge_pages::spdk_bytes).unwrap_or(0);
    host::check_locked_memory(pinned_bytes + spdk_bytes, findings);
    if is_unused {
        return findings.skip("RDMA", "this node does not use it");
    } else if ports.is_empty() && is_required {
        let remedy = "load the NIC's RDMA driver, and install ibverbs-providers";
        return findings.fail("RDMA", "this host has no RDMA device", remedy);
    } else if ports.is_empty() {
        return findings.skip("RDMA", "this host has no device, so its links use TCP");
    }
    let wanted: Vec<_> =
        rdma.iter().flat_map(|it| [it.address].into_iter().chain(it.second_address)).collect();
    let has_gid = |address| ports.iter().any(|port| port.addresses.contains(address));
    for address in wanted.iter().filter(|address| !has_gid(address)) {
        let detail = format!("no port has a RoCE v2 GID for {address}, so links use TCP");
        let remedy = "put that address on the NIC's interface, or set `rdma.address`";
        findings.add(if is_required { Failed } else { Warning }, "RDMA GID", &detail, Some(remedy));
    }
    let is_wanted =
        |addresses: &[_]| wanted.is_empty() || wanted.iter().any(|it| addresses.contains(it));
    ports.retain(|port| is_wanted(&port.addresses));
    let marking = rdma.map_or_else(Marking::default, |it| Marking {
        traffic_class: it.traffic_class,
        service_level: it.service_level,
    });
    for port in &ports {
        let can_self_test = check_port(port, findings);
        for member in port.pfc.iter().filter(|it| is_wanted(&it.addresses)) {
            pfc::check(member, marking, watchdog.priority, findings);
        }
        if can_self_test {
            let address =
                *wanted.iter().find(|it| port.addresses.contains(it)).unwrap_or(&port.addresses[0]);
            let config = rdma.cloned().unwrap_or_else(|| RdmaConfig::new(address, 1));
            let config = RdmaConfig { address, second_address: None, ..config };
            check_offloads(&port.name, config, findings);
        }
    }
}

/// Returns whether the port can run the self-tests.
fn check_port(port: &Port, findings: &mut Findings) -> bool {
    let Port { name, is_active, addresses, interfaces, drifts, .. } = port;
    if !is_active {
        let remedy = "bring its interface up, and check its cable";
        findings.warn("RDMA", &format!("port {name} is down"), remedy);
    } else if addresses.is_empty() {
        let remedy = "give its interface an IP address";
        findings.warn("RDMA GID", &format!("port {name} has no RoCE v2 GID"), remedy);
    } else {
        let all: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        findings.ok("RDMA GID", &format!("port {name} is up, with {}", all.join(", ")));
    }
    for (interface, mtu) in interfaces.iter().filter_map(|(it, mtu)| Some((it, (*mtu)?))) {
        let detail = format!("{interface} has {mtu}");
        match mtu {
            MTU_MIN.. => findings.ok("MTU", &detail),
            _ => findings.warn(
                "MTU",
                &format!("{detail}, so each block takes several packets"),
                &format!("set {MTU_MIN} or more on every node and switch alike, as with `ip link set {interface} mtu 9000`"),
            ),
        }
    }
    for drift in drifts {
        findings.warn("NIC settings", drift, "set that, or correct [watchdog]");
    }
    *is_active && !addresses.is_empty()
}

/// Runs the NIC's self-tests, even if `config` leaves RDMA off.
pub fn self_test(config: RdmaConfig) -> Vec<(&'static str, CheckResult)> {
    let config = RdmaConfig { enabled: Some(true), memory_bytes: SELF_TEST_BYTES, ..config };
    cairn_fabric::qualify(&config)
}

fn check_offloads(port: &str, config: RdmaConfig, findings: &mut Findings) {
    let remedy = "update the NIC's firmware and driver; Cairn does without meanwhile";
    for (test, result) in self_test(config) {
        let is_offload = matches!(test, "umr" | "crc");
        let (check, severity) = if is_offload { ("offloads", Warning) } else { ("RDMA", Failed) };
        match result {
            CheckResult::Passed(what) => findings.ok(check, &format!("{port}: {what}")),
            CheckResult::Absent(why) => findings.skip(check, &format!("{port}, {test}: {why}")),
            CheckResult::Failed(why) => {
                let message = format!("{port} fails the {test} self-test: {why}");
                findings.add_error(severity, check, message, remedy);
            }
        }
    }
}
