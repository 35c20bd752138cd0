//! The test harness: clusters, disks, clients, and a model of a volume's contents.

mod cluster;
mod disk;
pub mod export;
mod model;
pub mod nbd;
mod process;
mod relay;
mod vm;

use std::{
    io::Write,
    net::{Ipv4Addr, TcpListener},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

pub use cluster::Cluster;
pub use disk::{Disk, LoopDevice};
pub use model::{Load, Model, assert_same, noise};
pub use nbd::Nbd;
pub use process::{Process, cairn, run, send_signal, tool};
pub use relay::{Interceptor, Relay};
use serde_json::Value;
pub use vm::Vm;

pub const BLOCK: u64 = 4096;
pub const MIB: u64 = 1 << 20;
/// The timeout of every wait. It is generous, since a test that passes never reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(150);

/// Polls until `holds` returns true, and fails the test after the timeout.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "timed out waiting until {what}");
        thread::sleep(
            (began.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        );
    }
}

/// Whether the test runs as root. If not, prints that it is skipped, bypassing output capture.
pub fn have_root() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        writeln!(std::io::stderr(), "\n*** SKIPPED, because it needs root: {test} ***").ok();
    }
    root
}

/// A free loopback address, below the ports that `cairn dev` and the kernel hand out.
pub fn free_address() -> String {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(2000..10_000).into());
    loop {
        let port = NEXT.fetch_add(1, Relaxed);
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return format!("127.0.0.1:{port}");
        }
    }
}

/// Typed access to JSON that must have the shape asked for.
pub trait Json {
    fn text(&self) -> &str;
    fn number(&self) -> u64;
    fn items(&self) -> &[Value];
}

impl Json for Value {
    #[track_caller]
    fn text(&self) -> &str {
        self.as_str().expect("a string")
    }

    #[track_caller]
    fn number(&self) -> u64 {
        self.as_u64().expect("a whole number")
    }

    #[track_caller]
    fn items(&self) -> &[Value] {
        self.as_array().expect("a list")
    }
}

/// Converts a count or offset of bytes for use in memory.
pub fn to_usize(bytes: u64) -> usize {
    bytes.try_into().unwrap()
}
