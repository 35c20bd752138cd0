//! How an interface's settings differ from what is expected.

use crate::dcb::Dcb;
use crate::sysfs::Sysfs;
use crate::{Expected, ethtool};

fn priorities(bits: u8) -> String {
    let set: Vec<_> =
        (0..8).filter(|bit| bits >> bit & 1 == 1).map(|bit| bit.to_string()).collect();
    if set.is_empty() { "none".to_owned() } else { set.join(", ") }
}

fn compare<T: PartialEq>(
    what: &str,
    expected: Option<T>,
    read: impl FnOnce() -> Option<T>,
    show: impl Fn(T) -> String,
) -> Option<String> {
    let expected = expected?;
    Some(match read() {
        Some(found) if found == expected => return None,
        Some(found) => format!("{what} is {}, and should be {}", show(found), show(expected)),
        None => format!("{what} cannot be read, and should be {}", show(expected)),
    })
}

fn plain(value: impl ToString) -> String {
    value.to_string()
}

/// Checks the MTU. It applies to the interface that has the address, and to those beneath it.
pub fn mtu(sysfs: &Sysfs, interface: &str, expected: &Expected) -> Option<String> {
    let what = format!("the MTU of {interface}");
    compare(&what, expected.mtu, || sysfs.attribute(interface, "mtu"), plain)
}

/// A sentence for each of a physical interface's other settings that is wrong.
pub fn find(sysfs: &Sysfs, interface: &str, dcb: Option<&Dcb>, expected: &Expected) -> Vec<String> {
    let of = |what: &str| format!("{what} of {interface}");
    let ecn = || {
        let has = |side, priority| {
            sysfs.attribute::<u8>(interface, &format!("ecn/{side}/enable/{priority}"))
        };
        (0..8).map(|p| Some(u8::from(has("roce_np", p)? & has("roce_rp", p)? == 1) << p)).sum()
    };
    let numa_node = || sysfs.attribute::<i64>(interface, "device/numa_node");
    let on_or_off = |on| plain(if on { "on" } else { "off" });
    let mut found = vec![
        compare(&of("the set of PFC priorities"), expected.pfc, || dcb?.pfc_enabled, priorities),
        compare(&of("the set of ECN priorities"), expected.ecn, ecn, priorities),
        compare(&of("LRO"), expected.lro, || ethtool::has_lro(interface).ok(), on_or_off),
        compare(&of("the NUMA node"), expected.numa_node.map(i64::from), numa_node, plain),
    ];
    found.extend(expected.dcqcn.iter().map(|(name, value)| {
        let what = of(&format!("DCQCN's {name}"));
        compare(&what, Some(*value), || sysfs.dcqcn(interface, name), plain)
    }));
    found.extend(expected.qos.iter().map(|&(dscp, priority)| {
        let mapped = || Some(dcb?.dscp.iter().filter(|app| app.0 == dscp).map(|app| app.1).max());
        let show = |priority: Option<u8>| priority.map_or_else(|| plain("unset"), plain);
        compare(&of(&format!("the priority for DSCP {dscp}")), Some(Some(priority)), mapped, show)
    }));
    found.into_iter().flatten().collect()
}
