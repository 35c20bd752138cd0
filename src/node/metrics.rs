//! The metrics of the process itself.

use std::{fs, sync::LazyLock, time::SystemTime};

use prometheus::{IntGaugeVec, TextEncoder, register_gauge, register_int_gauge_vec};

/// The unit of CPU time in `/proc`, whatever the kernel's own tick.
const TICKS_PER_SECOND: f64 = 100.0;

pub static ROLE_FAILED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "1 while a role has failed in a process that goes on.";
    register_int_gauge_vec!("cairn_role_failed", help, &["role"]).expect("the name is unique")
});

pub fn register(name: &str, roles: &[&str]) -> prometheus::Result<()> {
    roles.iter().for_each(|&role| drop(ROLE_FAILED.with_label_values(&[role])));
    let (help, labels) = ("Always 1; the labels say what runs here.", ["version", "node", "roles"]);
    let info = register_int_gauge_vec!("cairn_build_info", help, &labels)?;
    info.with_label_values(&[cairn_protocol::VERSION, name, &roles.join(",")]).set(1);
    register_gauge!("process_start_time_seconds", "When the process started, since 1970.")?
        .set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
    Ok(())
}

/// Everything that is registered, and what `/proc` says.
pub fn render() -> String {
    let mut text =
        TextEncoder::new().encode_to_string(&prometheus::gather()).expect("valid metrics");
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name| -> Option<f64> {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse().ok()
    };
    let cpu = fs::read_to_string("/proc/self/stat").ok().and_then(|stat| cpu_seconds(&stat));
    let files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64);
    let resident = field("VmRSS:").map(|kib| kib * 1024.0);
    for (name, kind, help, value) in [
        ("process_cpu_seconds_total", "counter", "User and system CPU time.", cpu),
        ("process_resident_memory_bytes", "gauge", "Resident memory.", resident),
        ("process_open_fds", "gauge", "Open file descriptors.", files),
        ("process_threads", "gauge", "Threads.", field("Threads:")),
    ] {
        if let Some(value) = value {
            text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}\n");
        }
    }
    text
}

fn cpu_seconds(stat: &str) -> Option<f64> {
    // The program's name, in brackets, may itself hold spaces and brackets.
    let mut ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).map(str::parse::<f64>);
    Some((ticks.next()?.ok()? + ticks.next()?.ok()?) / TICKS_PER_SECOND)
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_time_is_user_and_system_time() {
        let stat = "7 (a) b) S 1 7 7 0 -1 4194304 90 0 0 0 150 25 9 9 20 0 3";
        assert_eq!(super::cpu_seconds(stat), Some(1.75));
    }
}
