//! The reactor through its public interface.

use std::path::PathBuf;
use std::time::Duration;

use cairn_reactor::sim::{DiskConfig, Sim};
use cairn_reactor::{Buf, BufMut, Handle, IoDriver, Runtime, RuntimeConfig};

/// Runs a test on both real drivers and in the simulator.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod uring {
            $(#[test] fn $name() { crate::on_uring(super::$name); })*
        }
        mod portable {
            $(#[test] fn $name() { crate::on_linux(cairn_reactor::IoDriver::Portable, super::$name); })*
        }
        mod simulated {
            $(#[test] fn $name() { crate::simulated(super::$name); })*
        }
    };
}

mod disk;
mod embedded;
mod faults;
mod io;
mod linux;
mod tasks;

const DISK_BYTES: u64 = 16 << 20;

struct Fixture {
    dir: PathBuf,
    disk: PathBuf,
    other_thread: Handle,
}

fn on_uring(test: impl AsyncFn(Fixture)) {
    on_linux(IoDriver::IoUring, test);
}

fn on_linux(driver: IoDriver, test: impl AsyncFn(Fixture)) {
    let dir = tempfile::tempdir().unwrap();
    let disk = dir.path().join("disk");
    std::fs::File::create(&disk).unwrap().set_len(DISK_BYTES).unwrap();
    let disk = disk::disk_from_env().unwrap_or(disk);
    let runtime = Runtime::start_with(&RuntimeConfig { driver, ..RuntimeConfig::new(1) }).unwrap();
    let fixture =
        Fixture { dir: dir.path().into(), disk, other_thread: runtime.handles()[0].clone() };
    cairn_reactor::try_block_on_with(driver, test(fixture)).unwrap();
}

fn simulated(test: impl AsyncFn(Fixture)) {
    for seed in 0..5 {
        let sim = Sim::new(seed);
        let host = sim.host("a");
        host.add_disk("/disk", DiskConfig::new(DISK_BYTES));
        let process = host.start("test", 2);
        let other_thread = process.handles()[1].clone();
        process.block_on(test(Fixture { dir: "/".into(), disk: "/disk".into(), other_thread }));
    }
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn noise(seed: u64, len: usize) -> Buf {
    let mut buf = BufMut::new(len);
    fastrand::Rng::with_seed(seed).fill(&mut buf);
    buf.freeze()
}
