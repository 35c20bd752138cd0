//! Checks RDMA ports: their GIDs, MTUs and PFC, and what their NICs offload.

use cairn_fabric::RdmaConfig;
use cairn_watchdog::{Marking, Port};

use super::{Daemon, Findings, Severity, host, huge_pages, pfc};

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
    host::check_locked_memory(
        pinned_bytes + daemon.and_then(huge_pages::spdk_bytes).unwrap_or(0),
        findings,
    );
    if is_unused {
        return findings.skip("RDMA", "this node does not use it");
    } else if ports.is_empty() && is_required {
        let remedy = "load the NIC's RDMA driver, and install ibverbs-providers";
        return findings.problem(Severity::Failed, "RDMA", "this host has no RDMA device", remedy);
    } else if ports.is_empty() {
        return findings.skip("RDMA", "this host has no device, so its links use TCP");
    }
    let wanted: Vec<_> =
        rdma.iter().flat_map(|it| [it.address].into_iter().chain(it.second_address)).collect();
    for address in wanted.iter().filter(|it| !ports.iter().any(|port| port.addresses.contains(it)))
    {
        findings.problem(
            if is_required { Severity::Failed } else { Severity::Warning },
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
        let can_self_test = check_port(port, findings);
        for member in port.pfc.iter().filter(|it| is_wanted(&it.addresses)) {
            pfc::check(member, marking, watchdog.priority, findings);
        }
        if can_self_test {
            let address =
                *wanted.iter().find(|it| port.addresses.contains(it)).unwrap_or(&port.addresses[0]);
            let config = rdma.cloned().unwrap_or_else(|| RdmaConfig::new(address, 1));
            let self_test = RdmaConfig {
                address,
                second_address: None,
                enabled: Some(true),
                memory_bytes: SELF_TEST_BYTES,
                ..config
            };
            check_offloads(&port.name, &self_test, findings);
        }
    }
}

/// Returns whether the port can run the self-tests.
fn check_port(port: &Port, findings: &mut Findings) -> bool {
    let Port { name, is_active, addresses, interfaces, drifts, .. } = port;
    if !is_active {
        let remedy = "bring its interface up, and check its cable";
        findings.problem(Severity::Warning, "RDMA", format!("port {name} is down"), remedy);
    } else if addresses.is_empty() {
        let (detail, remedy) =
            (format!("port {name} has no RoCE v2 GID"), "give its interface an IP address");
        findings.problem(Severity::Warning, "RDMA GID", detail, remedy);
    } else {
        let all: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        findings.ok("RDMA GID", format!("port {name} is up, with {}", all.join(", ")));
    }
    for (interface, mtu) in interfaces.iter().filter_map(|(it, mtu)| Some((it, (*mtu)?))) {
        let detail = format!("{interface} has {mtu}");
        match mtu {
            MTU_MIN.. => findings.ok("MTU", detail),
            _ => findings.problem(
                Severity::Warning,
                "MTU",
                detail + ", so each block takes several packets",
                format!("set {MTU_MIN} or more on every node and switch alike, as with `ip link set {interface} mtu 9000`"),
            ),
        }
    }
    for drift in drifts {
        findings.problem(
            Severity::Warning,
            "NIC settings",
            drift,
            "set that, or correct [watchdog]",
        );
    }
    *is_active && !addresses.is_empty()
}

fn check_offloads(port: &str, config: &RdmaConfig, findings: &mut Findings) {
    for (self_test, result) in cairn_fabric::qualify(config) {
        let is_offload = matches!(self_test, "umr" | "crc");
        let check = if is_offload { "offloads" } else { "RDMA" };
        match result {
            cairn_fabric::CheckResult::Passed(what) => {
                findings.ok(check, format!("{port}: {what}"))
            }
            cairn_fabric::CheckResult::Absent(why) => {
                findings.skip(check, format!("{port}, {self_test}: {why}"))
            }
            cairn_fabric::CheckResult::Failed(why) => findings.problem_from_message(
                if is_offload { Severity::Warning } else { Severity::Failed },
                check,
                &format!("{port} fails the {self_test} self-test: {why}"),
                "update the NIC's firmware and driver; Cairn does without meanwhile",
            ),
        }
    }
}
