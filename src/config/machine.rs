//! Identifies this machine, so that the masters can tell which ChunkServers share one.

use cairn_protocol::crc32c;

/// The same for all processes on this running kernel.
///
/// `/etc/machine-id` and the host name would not do: servers that are made from one image share
/// them, and containers on one server do not. The kernel draws its boot identifier at random.
pub fn machine_id() -> u64 {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let boot = u128::from_str_radix(&text.trim().replace('-', ""), 16).ok();
    let folded =
        boot.and_then(|boot| u64::try_from((boot >> 64) ^ (boot & u128::from(u64::MAX))).ok());
    // A sandbox may hide /proc/sys.
    folded.unwrap_or_else(|| crc32c(rustix::system::uname().nodename().to_bytes()).into()).max(1)
}
