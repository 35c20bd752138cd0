//! The interface for a back end that drives disks without the kernel, from a [`crate::Poller`].

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::OnceLock;

use super::NvmeName;
pub use crate::driver::Command;
use crate::driver::{Geometry, Token};
use crate::error::OpenError;
use crate::executor::{Core, Op};

/// Opens a namespace for the calling thread.
pub type Opener = fn(&NvmeName) -> Result<Rc<dyn Device>, OpenError>;

/// Opens another queue to a namespace that is open, for the thread that calls it.
pub type QueueOpener = Box<dyn FnOnce() -> Result<Rc<dyn Device>, OpenError> + Send>;

static OPENER: OnceLock<Opener> = OnceLock::new();

/// Installs the function with which [`super::Disk::open`] opens NVMe namespaces.
pub fn set_opener(opener: Opener) {
    OPENER.get_or_init(|| opener);
}

pub(super) fn open(name: &NvmeName) -> Result<Rc<dyn Device>, OpenError> {
    OPENER.get().ok_or_else(|| OpenError::NoSpdk(name.to_path()))?(name)
}

/// An open disk. Requests that were submitted still run to completion if it is dropped.
pub trait Device {
    fn geometry(&self) -> Geometry;

    fn submit(&self, command: Command, reply: Reply);

    fn queue_opener(&self) -> QueueOpener;

    /// Resolves, with the cause, once the device has failed for good.
    fn lost(&self) -> Pin<Box<dyn Future<Output = String>>>;
}

/// Completes one request.
#[must_use = "every request is answered"]
pub struct Reply {
    core: Rc<Core>,
    token: Token,
}

impl Reply {
    /// A command that has succeeded comes back, since a read holds its data.
    pub fn send(self, result: io::Result<Command>) {
        self.core.ops.complete(self.token, result.map(Command::into_outcome));
    }
}

pub(super) fn submit(device: &dyn Device, command: Command) -> Op {
    Op::start(|core, token| device.submit(command, Reply { core: core.clone(), token }))
}
