//! The channels between processes: TCP and shared memory on the host, and RDMA in a guest.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use cairn_fabric::{Config, Fabric, Probing, Rdma, RdmaConfig, Sharing, Transport};
use cairn_protocol::Endpoint;
use cairn_reactor::{Runtime, now, sleep};
use cairn_security::{Guard, Principal, Role};

use crate::peer::*;

/// Set in the guest, where `soft-roce up` has run.
pub const IN_GUEST: &str = "CAIRN_TEST_SOFT_ROCE";
pub const WAIT_MAX: Duration = Duration::from_secs(60);

pub fn in_guest() -> bool {
    std::env::var_os(IN_GUEST).is_some()
}

/// The settings for the first or the second Soft-RoCE device.
pub fn nic(side: u8) -> RdmaConfig {
    // An emulated CPU that shares its core can leave a packet waiting for long.
    let (timeout, retry_after) = (Duration::from_secs(2), Duration::from_millis(50));
    let (probing, address) = (Probing::lenient(), [10, 77, 0, 1 + side].into());
    RdmaConfig { timeout, retry_after, probing, ..RdmaConfig::new(address, 1) }
}

/// A guard whose links are protected, without certificates.
pub fn simulated_guard() -> Guard {
    Guard::simulated(Principal::new(Role::Node, "node"))
}

/// A transport between processes, to run a test on.
#[derive(Clone, Copy, Debug)]
pub struct Medium(pub Transport);

impl Medium {
    pub fn all() -> Vec<Self> {
        match in_guest() {
            true => vec![Self(Transport::Rdma)],
            false => vec![Self(Transport::Tcp), Self(Transport::SharedMemory)],
        }
    }

    /// Side 0 calls, and side 1 serves.
    pub fn config(self, side: usize) -> Config {
        static NICS: [OnceLock<Rdma>; 2] = [const { OnceLock::new() }; 2];
        let open = || NICS[side].get_or_init(|| Rdma::open(&nic(side.try_into().unwrap()))).clone();
        let rdma = if self.0 == Transport::Rdma { open() } else { Rdma::default() };
        assert!(self.0 != Transport::Rdma || rdma.status().is_ok(), "{rdma:?}");
        Config {
            name: format!("side-{side}"),
            rdma,
            shared_memory: self.0 == Transport::SharedMemory,
            connect_timeout: WAIT_MAX,
            silence_timeout: WAIT_MAX,
            ..Config::unchecked()
        }
    }

    pub fn server(self) -> (Server, Runtime) {
        self.server_at(loopback())
    }

    pub fn server_at(self, address: SocketAddr) -> (Server, Runtime) {
        Server::real_at(address, self.config(1))
    }

    /// A client whose links to both threads are on this medium.
    pub async fn connect(self, server: &Server, sharing: Sharing) -> Fabric {
        let fabric = client(CLUSTER, Config { sharing, ..self.config(0) });
        for thread in 0..2 {
            self.until_in_use(&fabric, server.thread(thread)).await;
        }
        fabric
    }

    /// Makes calls that the server does not record, until the link is on this transport.
    pub async fn until_in_use(self, fabric: &Fabric, to: Endpoint) {
        let began = now();
        loop {
            let was_there = fabric.transport(to) == Some(self.0);
            let answer = fence(fabric, to).await;
            if was_there && answer.is_ok() {
                return;
            }
            if began.elapsed() > WAIT_MAX {
                panic!("not on {self:?}: {:?}", fabric.list_links(to.address, TIMEOUT).await);
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// A link that had fallen back to TCP would pass every other check.
    pub fn assert_in_use(self, fabric: &Fabric, server: &Server) {
        assert_eq!([0, 1].map(|thread| fabric.transport(server.thread(thread))), [Some(self.0); 2]);
        assert_eq!(metric("fallbacks_total"), 0.0);
    }
}

/// The sum of one of the fabric's metrics over its labels.
pub fn metric(name: &str) -> f64 {
    let families = prometheus::gather();
    let family = families.iter().find(|family| family.name() == format!("cairn_fabric_{name}"));
    let samples = family.unwrap().get_metric().iter();
    samples.map(|sample| sample.get_counter().get_value() + sample.get_gauge().get_value()).sum()
}

pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The objects of one kind that `rdma resource` counts in the guest, but for the kernel's own.
pub fn rdma_objects(kind: &str) -> usize {
    let objects = shell(&format!("rdma resource show {kind}"));
    objects.lines().filter(|line| !line.contains("comm [")).count()
}

/// Whether the calling test has a process to itself. If not, this reruns the test in a new one.
pub fn is_alone() -> bool {
    const ALONE: &str = "CAIRN_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1");
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

/// Waits for the control threads, until at most `count` queue pairs are left.
pub fn await_queue_pairs(count: usize) {
    let began = std::time::Instant::now();
    while rdma_objects("qp") > count {
        assert!(began.elapsed() < WAIT_MAX, "{}", shell("rdma resource show qp"));
    }
}
