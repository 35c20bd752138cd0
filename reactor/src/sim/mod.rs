//! Many hosts, processes and threads in one real thread, in virtual time, from a seed.
//!
//! Code runs unchanged: the crate's ordinary calls reach the simulated clock, network and disks.
//! One host with a disk:
//!
//! ```
//! use cairn_reactor::sim::{DiskConfig, Sim};
//! use cairn_reactor::{BufMut, disk::Disk};
//!
//! let sim = Sim::new(7);
//! let host = sim.host("a");
//! host.add_disk("/dev/a", DiskConfig::new(1 << 30));
//! host.block_on(async {
//!     Disk::open("/dev/a").unwrap().write_at(0, BufMut::zeroed(4096)).await.unwrap();
//! });
//! host.power_cut(); // The write was not flushed: it may now be lost or torn.
//! ```
//!
//! Two hosts and a socket:
//!
//! ```
//! use cairn_reactor::net::{Listener, Reader, Stream};
//! use cairn_reactor::{Buf, sim::Sim};
//!
//! let sim = Sim::new(7);
//! let (a, b) = (sim.host("a"), sim.host("b"));
//! let address = a.address(9000);
//! a.start("server", 1).spawn(async move {
//!     let stream = Listener::bind_tcp(address).unwrap().accept().await.unwrap();
//!     stream.send_all(Buf::copy_from(b"hi").into()).await.unwrap();
//! });
//! b.block_on(async {
//!     let stream = Stream::connect_tcp(address).await.unwrap();
//!     assert_eq!(&Reader::new(&stream).read_array().await.unwrap(), b"hi");
//! });
//! ```
//!
//! Time passes only inside a `block_on` or [`Sim::run_for`]. Every control also works from within a
//! simulated task: the future of a `block_on` may borrow the [`Sim`], and a spawned task can own
//! clones of [`Control`], [`Host`], [`Process`] and [`SimDisk`].
//!
//! Inside, each part knows only those before it: `scheduler` (time, events and threads), `device`
//! and `socket`, `network`, `state` (all of these), `world` (the loop), and then the controls.

mod device;
mod disk;
mod driver;
mod host;
mod ids;
mod media;
mod network;
mod scheduler;
mod socket;
mod state;
mod world;

use std::cell::RefMut;
use std::rc::Rc;
use std::time::Duration;

pub use device::DiskConfig;
pub use disk::SimDisk;
pub use host::{Host, Process};
use socket::NetPath;
use state::State;
use world::World;
pub use world::{LogContext, log_context};

use crate::{Instant, Safeguard};

/// A simulated world, with every method of [`Control`]. Dropping it drops all its tasks.
#[derive(derive_more::Deref)]
pub struct Sim {
    #[deref]
    control: Control,
    supervisor: Process,
}

impl Sim {
    /// An empty world. The same seed and the same calls give the same run.
    pub fn new(seed: u64) -> Self {
        let control = Control { world: Rc::new(World::new(seed)) };
        let supervisor = control.host("supervisor").start("supervisor", 1);
        Self { control, supervisor }
    }

    /// The controls, for a task that cannot borrow them.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Runs the world until `future` is done. It runs on a host named `supervisor`, where the tasks
    /// that it spawns live on afterwards. Panics if nothing is left that could ever finish it.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.supervisor.block_on(future)
    }

    /// Runs the world for `duration` of virtual time.
    pub fn run_for(&self, duration: Duration) {
        self.block_on(async { crate::sleep(duration).await });
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulation of seed {} failed after {:?}", self.seed(), self.elapsed());
        }
        self.control.world.end();
    }
}

/// Controls over the whole world and the network between its hosts.
#[derive(Clone)]
pub struct Control {
    world: Rc<World>,
}

impl Control {
    /// The host of this name, created with the next free address on first use.
    pub fn host(&self, name: &str) -> Host {
        Host { world: self.world.clone(), id: self.world.scheduler().host_named(name) }
    }

    /// The seed of this run.
    pub fn seed(&self) -> u64 {
        self.world.seed
    }

    /// The virtual time since the world began.
    pub fn elapsed(&self) -> Duration {
        self.world.scheduler().now - Instant::ORIGIN
    }

    /// The next number from the seed.
    pub fn random(&self) -> u64 {
        self.world.scheduler().rng.u64(..)
    }

    /// A hash of every event so far: its time and target, and the length and first bytes of what
    /// was sent or written. An exact replay has the same digest.
    pub fn digest(&self) -> u64 {
        self.world.scheduler().digest
    }

    /// Makes [`crate::sabotaged`] true for `safeguard`, in every process.
    pub fn sabotage(&self, safeguard: Safeguard) {
        self.world.state().sabotaged.push(safeguard);
    }

    /// The run panics once [`Self::elapsed`] passes `limit`, a day unless set. This ends a run
    /// that is stuck while its timers go on ticking.
    pub fn set_time_limit(&self, limit: Duration) {
        self.world.state().time_limit = limit;
    }

    /// How long a woken thread typically waits for its core; 10 µs unless set.
    pub fn set_scheduling_delay(&self, typical: Duration) {
        self.world.scheduler().scheduling_delay = typical;
    }

    /// The typical delay from one host to another; 100 µs unless set.
    pub fn set_delay(&self, from: &Host, to: &Host, typical: Duration) {
        self.path(from, to).delay = typical;
    }

    /// Holds back everything from one host to another, in that direction only. Streams stall
    /// without losing a byte, and connects either way hang.
    pub fn partition(&self, from: &Host, to: &Host) {
        self.path(from, to).blocked = true;
    }

    /// Partitions two hosts both ways, as a firewall that answers does: their connections are
    /// reset, and new ones refused.
    pub fn reject(&self, a: &Host, b: &Host) {
        for (from, to) in [(a, b), (b, a)] {
            let mut path = self.path(from, to);
            (path.blocked, path.rejects) = (true, true);
        }
        self.break_connections(a, b);
    }

    /// Whether what one host sends now can arrive at another, for traffic that a test models itself.
    pub fn reaches(&self, from: &Host, to: &Host) -> bool {
        let State { scheduler, network, .. } = &mut *self.world.state();
        network.sockets.reaches(scheduler, from.id, to.id)
    }

    /// Ends one [`Self::partition`].
    pub fn heal(&self, from: &Host, to: &Host) {
        let State { scheduler, network, .. } = &mut *self.world.state();
        let path = network.sockets.path(from.id, to.id);
        (path.blocked, path.rejects) = (false, false);
        network.sockets.restart_stalled(scheduler);
    }

    /// Resets both ends of every TCP connection between two hosts. Bytes in transit are lost.
    pub fn break_connections(&self, a: &Host, b: &Host) {
        let State { scheduler, network, .. } = &mut *self.world.state();
        network.sockets.break_connections(scheduler, a.id, b.id, None);
    }

    /// Resets the `from` end of every TCP connection between two hosts. The other end notices
    /// nothing for `delay`, then receives the bytes that were in transit, then the reset. Partition
    /// the hosts for a moment first, so that some bytes are in transit.
    pub fn break_connections_late(&self, from: &Host, to: &Host, delay: Duration) {
        let State { scheduler, network, .. } = &mut *self.world.state();
        network.sockets.break_connections(scheduler, from.id, to.id, Some(delay));
    }

    /// Flips one bit of the next TCP send from one host to another.
    pub fn flip_bit(&self, from: &Host, to: &Host) {
        self.path(from, to).flips += 1;
    }

    fn path(&self, from: &Host, to: &Host) -> RefMut<'_, NetPath> {
        RefMut::map(self.world.state(), |state| state.network.sockets.path(from.id, to.id))
    }
}
