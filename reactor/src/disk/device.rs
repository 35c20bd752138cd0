//! The interface for a back end that drives disks without the kernel, from a [`crate::Poller`].

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::OnceLock;

use super::{Geometry, NvmeName, OpenError};
use crate::driver::{Outcome, Token};
use crate::executor::{Core, Op};
use crate::{Buf, BufList, BufMut};

/// Opens a namespace for the calling thread.
pub type Opener = fn(&NvmeName) -> Result<Rc<dyn Device>, OpenError>;

static OPENER: OnceLock<Opener> = OnceLock::new();

/// Installs the function with which [`super::Disk::open`] opens NVMe namespaces.
pub fn set_opener(opener: Opener) {
    OPENER.get_or_init(|| opener);
}

pub(super) fn open(name: &NvmeName) -> Result<Rc<dyn Device>, OpenError> {
    OPENER.get().ok_or_else(|| OpenError::NoSpdk(name.to_path()))?(name)
}

/// A request of [`super::Disk`], which has checked that it is aligned, in range and not empty.
pub enum Command {
    Read { offset: u64, buf: BufMut },
    Write { offset: u64, data: BufList, durable: bool },
    Flush,
    Discard { offset: u64, len: u64 },
}

/// An open disk. Requests that were submitted still run to completion if it is dropped.
pub trait Device {
    fn geometry(&self) -> Geometry;

    fn submit(&self, command: Command, reply: Reply);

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
    /// A read is answered with its buffer, and the others without one.
    pub fn send(self, result: io::Result<Option<Buf>>) {
        self.core
            .complete(self.token, result.map(|read| read.map_or(Outcome::Done, Outcome::Read)));
    }
}

pub(super) fn submit(device: &dyn Device, command: Command) -> Op {
    Op::submit_external(|core, token| device.submit(command, Reply { core, token }))
}
