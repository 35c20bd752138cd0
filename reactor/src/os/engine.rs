//! The choice between io_uring and the portable driver.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use super::Completions;
use super::portable::Portable;
use super::ring::{Doorbell, Ring};
use crate::StartError;
use crate::driver::{Request, Token};

/// What carries a reactor's requests to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoDriver {
    /// io_uring, unless it is forbidden or too old.
    #[default]
    Automatic,
    /// io_uring, or an error.
    IoUring,
    /// epoll for sockets and threads for disks, which is slower.
    Portable,
}

impl IoDriver {
    /// Checks whether this process can use io_uring.
    pub fn try_io_uring() -> Result<(), StartError> {
        Ring::new().map(drop)
    }

    /// Resolves `Automatic` to a driver, and warns if that is the portable one.
    pub fn resolve(self) -> Self {
        if self != Self::Automatic {
            return self;
        }
        match Self::try_io_uring() {
            Err(why @ (StartError::Forbidden(_) | StartError::KernelTooOld)) => {
                tracing::warn!("running on the slower portable driver, since {why}");
                Self::Portable
            }
            // If a resource limit was reached, report it rather than hide it by falling back.
            _ => Self::IoUring,
        }
    }
}

/// The chosen I/O back end of one reactor.
pub(super) enum Engine {
    Ring(Ring),
    Portable(Portable),
}

macro_rules! delegate {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        pub(super) fn $name(&mut self, $($argument: $type),*) $(-> $output)? {
            match self {
                Self::Ring(ring) => ring.$name($($argument),*),
                Self::Portable(portable) => portable.$name($($argument),*),
            }
        }
    )*};
}

impl Engine {
    pub(super) fn new(driver: IoDriver) -> Result<Self, StartError> {
        match driver.resolve() {
            IoDriver::Portable => {
                Portable::new().map(Self::Portable).map_err(StartError::Resources)
            }
            _ => Ring::new().map(Self::Ring),
        }
    }

    delegate! {
        doorbell() -> Doorbell;
        submit(token: Token, request: Request);
        cancel(token: Token);
        watch(descriptor: OwnedFd, signalled: Rc<Cell<bool>>) -> usize;
        unwatch(key: usize);
        poll(max_wait: Option<Duration>, completions: &mut Completions);
        drain();
    }
}
