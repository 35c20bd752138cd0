//! A disk for the tests that inject no faults, and so can run on a real one too.

use std::cell::RefCell;
use std::path::PathBuf;

use cairn_reactor::disk::NvmeName;

use super::*;

thread_local! {
    static REAL: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// The disk of this thread's test.
pub fn path() -> PathBuf {
    REAL.with_borrow(Clone::clone).unwrap_or_else(|| PATH.into())
}

/// Where a test runs: on a simulated host, or on a real disk.
pub enum Fixture<'a> {
    Simulated(&'a Host),
    Real,
}

impl Fixture<'_> {
    /// Runs a reactor that ends as a killed process does.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        match self {
            Self::Simulated(host) => host.block_on(future),
            Self::Real => cairn_reactor::block_on(future),
        }
    }

    pub fn power_cut_if_simulated(&self) {
        if let Self::Simulated(host) = self {
            host.power_cut();
        }
    }
}

/// Runs `test` on a blank file, or on the small device that `scripts/test-spdk` names.
pub fn on_a_real_disk(test: impl FnOnce(&Fixture)) {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(16 << 20).unwrap();
    let path =
        std::env::var_os("CAIRN_TEST_DISK").map_or_else(|| file.path().into(), PathBuf::from);
    let name = NvmeName::of(&path).unwrap();
    cairn_spdk::start(&cairn_spdk::Config::default(), name.as_slice()).unwrap();
    Fixture::Real.block_on(async {
        let disk = cairn_reactor::disk::Disk::open(&path).unwrap();
        for at in [0, disk.size_bytes() - (1 << 20)] {
            disk.write_at(at, BufMut::zeroed(1 << 20)).await.unwrap();
        }
    });
    REAL.set(Some(path));
    test(&Fixture::Real);
    REAL.set(None);
}

/// Makes each function a test in the simulator, and another on a real disk.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod simulated {
            use crate::tests::{fixture::Fixture, world};
            $(#[test] fn $name() {
                let (_sim, host, _) = world(1);
                super::$name(&Fixture::Simulated(&host));
            })*
        }
        mod real {
            $(#[test] fn $name() { crate::tests::fixture::on_a_real_disk(super::$name); })*
        }
    };
}
pub(super) use on_both;
