//! A watchdog on files in the kernel's layout, and the readers on real interfaces.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;
use std::{fs, mem};

use cairn_netlink::attribute;

use crate::dcb::{self, Dcb};
use crate::sysfs::Sysfs;
use crate::watchdog::likely_peers;
use crate::{Config, Expected, Links, Response, Vendor, Watchdog, drift, ethtool, ports, vlan};

#[derive(Default)]
struct Node {
    disabled: [Option<String>; 2],
    activity: BTreeMap<String, u64>,
    events: Vec<String>,
    alerts: Vec<String>,
}

impl Links for Rc<RefCell<Node>> {
    fn set_disabled(&self, port: usize, reason: Option<String>) {
        self.borrow_mut().disabled[port] = reason;
    }

    fn take_activity(&self, _: usize) -> BTreeMap<String, u64> {
        mem::take(&mut self.borrow_mut().activity)
    }

    fn record(&self, kind: &str, peers: Vec<String>, reason: &str) {
        self.borrow_mut().events.push(format!("{kind}{}: {reason}", peers.concat()));
    }

    fn set_alerts(&self, alerts: Vec<String>) {
        self.borrow_mut().alerts = alerts;
    }
}

/// 10.0.0.1 is on a VLAN of a bond of `cairn-a` and `cairn-b`, and 10.0.0.2 on `cairn-c`.
struct Host {
    root: tempfile::TempDir,
    node: Rc<RefCell<Node>>,
    paused_us: BTreeMap<&'static str, u64>,
}

impl Host {
    fn new() -> Self {
        let paused_us = ["cairn-a", "cairn-b", "cairn-c"].map(|name| (name, 0)).into();
        let host = Self { root: tempfile::tempdir().unwrap(), node: Rc::default(), paused_us };
        for (nth, interface) in [(1, "cairn-bond.7"), (2, "cairn-c")] {
            let port = format!("class/infiniband/mlx5_{nth}/ports/1");
            host.put(&format!("{port}/gids/0"), "fe80:0000:0000:0000:0000:00ff:fe00:0001");
            host.put(
                &format!("{port}/gids/3"),
                format!("0000:0000:0000:0000:0000:ffff:0a00:000{nth}"),
            );
            host.put(&format!("{port}/gid_attrs/ndevs/3"), interface);
        }
        for link in ["bond.7/lower_cairn-bond", "bond/lower_cairn-a", "bond/lower_cairn-b"] {
            host.put(&format!("class/net/cairn-{link}"), "");
        }
        for name in host.paused_us.keys() {
            host.put(&format!("class/net/{name}/operstate"), "up");
            host.put(&format!("class/net/{name}/ifalias"), "uplink");
        }
        host
    }

    fn put(&self, path: &str, value: impl ToString) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value.to_string() + "\n").unwrap();
    }

    fn watchdog(&self, config: Config, tcp_host: u8) -> Watchdog<Rc<RefCell<Node>>> {
        let root = self.root.path();
        let config =
            Config { sysfs: root.into(), statistics: Some(root.join("statistics")), ..config };
        let [first, second, tcp] = [1, 2, tcp_host].map(|host| [10, 0, 0, host].into());
        Watchdog::new(config, "n", &[first, second], tcp, self.node.clone())
    }

    /// Returns the events, and which ports are disabled at the end.
    fn run(
        &mut self,
        watchdog: &mut Watchdog<Rc<RefCell<Node>>>,
        seconds: u32,
        paused: &[&'static str],
    ) -> (Vec<String>, [bool; 2]) {
        for _ in 0..seconds {
            paused.iter().for_each(|name| *self.paused_us.get_mut(name).unwrap() += 900_000);
            for (name, us) in &self.paused_us {
                self.put(
                    &format!("statistics/{name}"),
                    format!("     rx_prio3_pause_duration: {us}"),
                );
            }
            watchdog.poll(Duration::from_secs(1));
        }
        let node = &mut *self.node.borrow_mut();
        (mem::take(&mut node.events), node.disabled.each_ref().map(Option::is_some))
    }
}

#[test]
fn a_storm_on_a_bond_s_member_disables_its_port_unless_it_is_only_to_be_reported() {
    for (response, disabled) in [(Response::Switch, true), (Response::Alert, false)] {
        let mut host = Host::new();
        let watchdog = &mut host.watchdog(Config { response, ..Config::default() }, 1);
        assert_eq!(host.run(watchdog, 3, &["cairn-b"]), (vec![], [false; 2]));
        let storm = vec!["storm: cairn-b is in a PFC storm".into()];
        assert_eq!(host.run(watchdog, 9, &["cairn-b"]), (storm, [disabled, false]));
        assert_eq!(host.node.borrow().alerts, ["cairn-b is in a PFC storm"]);
        let calm = vec!["storm-over: the PFC storm on cairn-b is over".into()];
        assert_eq!(host.run(watchdog, 5, &[]), (calm, [false; 2]));
    }
}

#[test]
fn retransmissions_name_the_late_links_and_a_counter_reset_is_ignored() {
    let mut host = Host::new();
    let watchdog = &mut host.watchdog(Config::default(), 1);
    for (count, events) in [(500, 0), (505, 0), (3, 0), (90, 0), (90, 1), (999, 0), (999, 0)] {
        host.put("class/infiniband/mlx5_1/ports/1/hw_counters/packet_seq_err", count);
        host.node.borrow_mut().activity =
            [(" a".into(), 1), (" b".into(), 0), (" c".into(), 4)].into();
        let event = "retransmissions c a: 87 packets were sent again or came out of sequence on cairn-bond.7";
        assert_eq!(host.run(watchdog, 1, &[]).0, vec![event; events]);
    }
    let quiet =
        |links| likely_peers((0..links).map(|nth: u8| (nth.to_string(), 0)).collect()).len();
    assert_eq!([2, 50].map(quiet), [2, 0]);
}

#[test]
fn each_setting_that_drifts_is_named() {
    let host = Host::new();
    let set = |name: &str, value: i32| host.put(&format!("class/net/cairn-c/{name}"), value);
    for (side, priority) in ["np", "rp"].into_iter().flat_map(|side| (0..8).map(move |p| (side, p)))
    {
        set(&format!("ecn/roce_{side}/enable/{priority}"), (priority == 3).into());
    }
    host.put("devices/0000:5e:00.0/numa_node", 1);
    let device = host.root.path().join("class/net/cairn-c/device");
    std::os::unix::fs::symlink("../../../devices/0000:5e:00.0", device).unwrap();
    host.put("kernel/debug/mlx5/0000:5e:00.0/cc_params/rp_time_reset", 300);
    set("ecn/roce_np/cnp_dscp", 48);
    let mut expected = Expected {
        pfc: Some(8),
        ecn: Some(8),
        dcqcn: vec![("rp_time_reset".into(), 300), ("cnp_dscp".into(), 48)],
        qos: vec![(26, 3)],
        numa_node: Some(1),
        ..Expected::default()
    };
    let sysfs = Sysfs(host.root.path().into());
    let correct = Dcb { pfc_enabled: Some(8), dscp: vec![(26, 3)], ..Dcb::default() };
    assert_eq!(drift::find(&sysfs, "cairn-c", Some(&correct), &expected), [""; 0]);

    set("ecn/roce_rp/enable/3", 0);
    set("ecn/roce_np/cnp_dscp", 0);
    set("device/numa_node", -1);
    expected.lro = Some(false);
    let reset = Dcb { pfc_enabled: Some(0b11), ..Dcb::default() };
    assert_eq!(
        drift::find(&sysfs, "cairn-c", Some(&reset), &expected),
        [
            "the set of PFC priorities of cairn-c is 0, 1, and should be 3",
            "the set of ECN priorities of cairn-c is none, and should be 3",
            "LRO of cairn-c cannot be read, and should be off",
            "the NUMA node of cairn-c is -1, and should be 1",
            "DCQCN's cnp_dscp of cairn-c is 0, and should be 48",
            "the priority for DSCP 26 of cairn-c is unset, and should be 3",
        ]
    );
}

#[test]
fn a_reply_of_a_driver_with_dcb_is_understood_and_any_part_of_it_is_harmless() {
    let mut pfc = [0; 136];
    pfc[dcb::PFC_ENABLED_AT] = 8;
    pfc[dcb::PFC_INDICATIONS_AT + 24..][..8].copy_from_slice(&77_u64.to_ne_bytes());
    let app = |selector, number: u16| attribute(1, &[[selector, 3], number.to_ne_bytes()].concat());
    let apps = attribute(
        dcb::DCB_ATTR_IEEE_APP_TABLE,
        &[app(5, 26), app(1, 0x8915), app(3, 4791)].concat(),
    );
    let ieee = [attribute(1, &[0; 59]), attribute(dcb::DCB_ATTR_IEEE_PFC, &pfc), apps];
    let reply = [attribute(1, b"eth0\0"), attribute(dcb::DCB_ATTR_IEEE, &ieee.concat())].concat();
    let indications = vec![0, 0, 0, 77, 0, 0, 0, 0];
    let (pfc_enabled, dscp, roce_port) = (Some(8), vec![(26, 3)], Some(3));
    assert_eq!(dcb::parse(&reply), Dcb { pfc_enabled, indications, dscp, roce_port });
    (0..reply.len()).for_each(|cut| assert_eq!(dcb::parse(&reply[..cut]), Dcb::default()));
}

#[test]
fn a_vlan_s_egress_map_is_understood() {
    let reply = |kind: &[u8], data: &[u8]| {
        let info = [attribute(vlan::IFLA_INFO_KIND, kind), attribute(vlan::IFLA_INFO_DATA, data)];
        [attribute(vlan::IFLA_IFNAME, b"eth0.7\0"), attribute(vlan::IFLA_LINKINFO, &info.concat())]
            .concat()
    };
    let entry = attribute(1, [2_u32, 3].map(u32::to_ne_bytes).as_flattened());
    let map = attribute(vlan::IFLA_VLAN_EGRESS_QOS, &entry);
    assert_eq!(vlan::parse(&reply(b"vlan\0", &map)), Some(vec![(2, 3)]));
    assert_eq!(vlan::parse(&reply(b"vlan\0", &[])), Some(vec![]));
    assert_eq!(vlan::parse(&reply(b"bond\0", &map)), None);
}

#[test]
fn each_member_of_a_bond_is_inspected_by_its_own_driver() {
    let host = Host::new();
    host.put("class/infiniband/mlx5_1/ports/1/gid_attrs/types/3", "RoCE v2");
    host.put("class/net/cairn-b/device/numa_node", 0);
    let driver = host.root.path().join("class/net/cairn-b/device/driver");
    std::os::unix::fs::symlink("../../bus/pci/drivers/ice", driver).unwrap();
    let found = ports(&Config { sysfs: host.root.path().into(), ..Config::default() });
    let members = found[0].pfc.iter().map(|it| (&*it.interface, it.qos.vendor));
    assert!(members.eq([("cairn-a", Vendor::Other), ("cairn-b", Vendor::Intel)]), "{found:?}");
    assert_eq!(found[0].pfc[1].addresses, found[0].addresses);
}

#[test]
fn the_numbers_are_those_of_the_kernel_s_headers() {
    macro_rules! named {
        ($($module:ident::$name:ident),*) => { [$(format!("{} == {}", stringify!($name), $module::$name)),*] };
    }
    let constants = named!(
        dcb::RTM_GETDCB,
        dcb::DCB_CMD_IEEE_GET,
        dcb::DCB_ATTR_IFNAME,
        dcb::DCB_ATTR_IEEE,
        dcb::DCB_ATTR_IEEE_PFC,
        dcb::DCB_ATTR_IEEE_APP_TABLE,
        dcb::IEEE_8021QAZ_APP_SEL_DGRAM,
        dcb::IEEE_8021QAZ_APP_SEL_DSCP,
        vlan::RTM_GETLINK,
        vlan::IFLA_IFNAME,
        vlan::IFLA_LINKINFO,
        vlan::IFLA_INFO_KIND,
        vlan::IFLA_INFO_DATA,
        vlan::IFLA_VLAN_EGRESS_QOS,
        ethtool::ETHTOOL_GSTRINGS,
        ethtool::ETHTOOL_GSTATS,
        ethtool::ETHTOOL_GFLAGS,
        ethtool::ETH_SS_STATS,
        ethtool::ETH_FLAG_LRO,
        ethtool::ETH_GSTRING_LEN
    );
    let offsets = [("pfc_en", dcb::PFC_ENABLED_AT), ("indications", dcb::PFC_INDICATIONS_AT)]
        .map(|(field, at)| format!("offsetof(struct ieee_pfc, {field}) == {at}"));
    let headers = ["stddef", "linux/dcbnl", "linux/ethtool", "linux/rtnetlink"];
    let mut source = headers.map(|name| format!("#include <{name}.h>\n")).concat();
    let size = format!("sizeof(struct ifinfomsg) == {}", vlan::LINK_BYTES);
    for claim in constants.iter().chain(&offsets).chain([&size]) {
        source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    }
    let mut compiler = Command::new("cc");
    let mut compiler =
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

/// Whether the calling test has its own network namespace, with `Host`'s interfaces as veths. If
/// not, this reruns the test in a new one.
fn has_own_interfaces() -> bool {
    const INSIDE: &str = "CAIRN_TEST_OWN_NETWORK";
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    if !rustix::process::geteuid().is_root() {
        writeln!(std::io::stderr(), "\n*** SKIPPED, because it needs root: {test} ***").ok();
        return false;
    }
    let script = r#"for name in a b c; do ip link add "cairn-$name" up type veth; done; exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-ec", script, "sh"]).arg(std::env::current_exe().unwrap());
    let output = command.args(["--exact", &test]).env(INSIDE, "1").output().unwrap();
    let [report, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && report.contains("1 passed"), "{report}{errors}");
    false
}

fn ip_link(interface: &str) -> String {
    String::from_utf8(Command::new("ip").args(["link", "show", interface]).output().unwrap().stdout)
        .unwrap()
}

#[test]
fn the_readers_run_against_a_real_interface() {
    if !has_own_interfaces() {
        return;
    }
    let statistics = ethtool::statistics("cairn-a").unwrap();
    let peer = ip_link("veth0").split(':').next().unwrap().parse().unwrap();
    assert_eq!(statistics[0], ("peer_ifindex".to_owned(), peer));
    assert!(statistics.iter().any(|(name, _)| name == "rx_queue_0_drops"), "{statistics:?}");
    assert!(!ethtool::has_lro("cairn-a").unwrap());
    // The kernel has understood the request, and found the interface, whose driver has no DCB.
    assert_eq!(dcb::read("cairn-a").unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(vlan::read("cairn-a").unwrap(), None);
    assert_eq!(vlan::read("cairn-z").unwrap_err().raw_os_error(), Some(libc::ENODEV));
    for error in [dcb::read("cairn-z").unwrap_err(), ethtool::statistics("cairn-z").unwrap_err()] {
        assert!([Some(libc::ENODEV), Some(libc::EOPNOTSUPP)].contains(&error.raw_os_error()));
    }
}

#[test]
fn a_port_is_taken_down_only_beside_a_healthy_one_and_always_comes_back() {
    if !has_own_interfaces() {
        return;
    }
    let (mut host, config) =
        (Host::new(), Config { response: Response::Shutdown, ..Config::default() });
    let up = || ["cairn-a", "cairn-b", "cairn-c"].map(|name| ip_link(name).contains(",UP"));
    let mut watchdog = host.watchdog(config.clone(), 2);
    assert_eq!(host.run(&mut watchdog, 4, &["cairn-a"]).1, [false; 2]);
    assert_eq!(up(), [false, true, true]);
    let (events, disabled) = host.run(&mut watchdog, 6, &[]);
    assert_eq!((events.len(), disabled, up()), (2, [false; 2], [true; 3]), "{events:?}");

    // TCP has no interface but cairn-c. After that, no interface is healthy.
    assert_eq!((host.run(&mut watchdog, 4, &["cairn-c"]).1, up()), ([false, true], [true; 3]));
    let all = ["cairn-a", "cairn-b", "cairn-c"];
    assert_eq!((host.run(&mut watchdog, 4, &all).1, up()), ([true; 2], [true; 3]));
    drop(watchdog);

    for is_killed in [false, true] {
        let mut watchdog = host.watchdog(config.clone(), 1);
        assert_eq!(host.run(&mut watchdog, 4, &["cairn-c"]).1, [false, true]);
        assert_eq!(up(), [true, true, false]);
        if is_killed {
            mem::forget(watchdog);
            watchdog = host.watchdog(config.clone(), 1);
            assert_eq!(up(), [true; 3]);
        }
        drop(watchdog);
        let alias = fs::read_to_string(host.root.path().join("class/net/cairn-c/ifalias")).unwrap();
        assert_eq!((up(), &*alias), ([true; 3], "uplink\n"));
    }
}
