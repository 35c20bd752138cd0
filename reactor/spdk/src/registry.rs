//! The controllers that this process has attached, and the thread that watches them.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cairn_reactor::disk::{NvmeName, OpenError};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::controller::{AdminToken, Controller, QueuePair};
use crate::env;
use crate::host::Host;

/// How often controllers' health is checked, and commands are checked against the timeout.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// An attached controller, with its IOMMU group and open namespaces.
struct Attached {
    controller: Arc<Controller>,
    group: String,
    /// Has a namespace once for each of its queue pairs.
    open: Vec<u32>,
}

/// Which queue pair of a namespace is wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    /// The first.
    Exclusive,
    /// One more, for another thread.
    Shared,
}

struct Registry {
    admin: AdminToken,
    attached: Vec<Attached>,
}

#[allow(unsafe_code)]
static REGISTRY: Mutex<Registry> =
    // SAFETY: this is the only token.
    Mutex::new(Registry { admin: unsafe { AdminToken::new() }, attached: Vec::new() });

impl Registry {
    /// The controller's IOMMU group, if this process can open it.
    fn check(&self, name: &NvmeName) -> Result<String, OpenError> {
        let host = Host::real();
        let group = host.group_of(name.address()).map_err(|cause| setup_error(name, cause))?;
        let is_ours = self.attached.iter().any(|attached| attached.group == group);
        if !is_ours && host.is_taken(&group).map_err(|cause| setup_error(name, cause))? {
            return Err(OpenError::InUse(name.to_path()));
        }
        Ok(group)
    }

    fn find(&self, address: &str) -> Option<usize> {
        self.attached.iter().position(|attached| attached.controller.address == address)
    }

    fn attach(&mut self, name: &NvmeName) -> Result<usize, OpenError> {
        let group = self.check(name)?;
        let controller = Controller::attach(&self.admin, name.address());
        let controller = Arc::new(controller.ok_or_else(|| attach_error(name))?);
        self.attached.push(Attached { controller, group, open: Vec::new() });
        Ok(self.attached.len() - 1)
    }

    fn open(&mut self, name: &NvmeName, access: Access) -> Result<QueuePair, OpenError> {
        let closed = || setup_error(name, "it has been closed".into());
        let index = match (self.find(name.address()), access) {
            (Some(index), _) => index,
            (None, Access::Exclusive) => self.attach(name)?,
            (None, Access::Shared) => return Err(closed()),
        };
        let attached = &mut self.attached[index];
        if let Some(failure) = attached.controller.failure() {
            return Err(controller_error(name, failure));
        }
        match (attached.open.contains(&name.namespace()), access) {
            (true, Access::Exclusive) => return Err(OpenError::InUse(name.to_path())),
            (false, Access::Shared) => return Err(closed()),
            _ => {}
        }
        let pair = QueuePair::new(&self.admin, attached.controller.clone(), name.namespace());
        let pair = pair.map_err(|cause| setup_error(name, cause))?.ok_or_else(|| {
            let cause = "no queue pair can be made for it; the controller is failing, or its \
                         queues or the huge pages are used up";
            controller_error(name, cause)
        })?;
        attached.open.push(name.namespace());
        Ok(pair)
    }

    /// Detaches the controllers that have no queue pair. A hot removal waits in the kernel for
    /// this.
    fn detach_unused(&mut self) {
        let unused = |attached: &mut Attached| Arc::strong_count(&attached.controller) == 1;
        for attached in self.attached.extract_if(.., unused) {
            Arc::into_inner(attached.controller).expect("the last reference").detach(&self.admin);
        }
    }
}

pub(crate) fn setup_error(name: &NvmeName, cause: String) -> OpenError {
    OpenError::Nvme { path: name.to_path(), cause, broken: false }
}

/// Why a controller did not come up, as far as that can be told.
fn attach_error(name: &NvmeName) -> OpenError {
    let needed_bytes = 2 * env::config().memory_bytes as u64 + (64 << 20);
    let Some(limit) = lock_limit_bytes().filter(|&limit| limit < needed_bytes) else {
        let cause = "its controller does not come up; SPDK's messages and the kernel's say why";
        return controller_error(name, cause);
    };
    let cause = format!(
        "SPDK cannot bring it up within the locked-memory limit of {} KiB; lift that with \
         `ulimit -l unlimited` or LimitMEMLOCK=infinity",
        limit >> 10
    );
    setup_error(name, cause)
}

fn controller_error(name: &NvmeName, cause: &str) -> OpenError {
    OpenError::Nvme { path: name.to_path(), cause: cause.into(), broken: true }
}

/// VFIO counts what it maps against this limit, and RDMA counts the pool again.
fn lock_limit_bytes() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// Checks whether a disk could be opened, as far as that can be told without SPDK.
pub(crate) fn check(name: &NvmeName) -> Result<(), OpenError> {
    REGISTRY.lock().check(name).map(drop)
}

pub(crate) fn open(name: &NvmeName, access: Access) -> Result<QueuePair, OpenError> {
    let mut registry = REGISTRY.lock();
    registry.open(name, access).inspect_err(|_| registry.detach_unused())
}

pub(crate) fn close(pair: QueuePair, namespace: u32) {
    let mut registry = REGISTRY.lock();
    let index = registry.find(&pair.controller.address).expect("a pair's controller is attached");
    let open = &mut registry.attached[index].open;
    open.swap_remove(open.iter().position(|&it| it == namespace).expect("each pair is listed"));
    pair.close(&registry.admin);
    registry.detach_unused();
}

pub(crate) fn watch() -> ! {
    loop {
        thread::sleep(TICK);
        let mut registry = REGISTRY.lock();
        for attached in &registry.attached {
            attached.controller.check_health(&registry.admin);
        }
        registry.detach_unused();
    }
}
