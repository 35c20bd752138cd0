//! An open namespace, as a disk that its thread's loop polls.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Instant;

use cairn_reactor::disk::device::{Command, Device, QueueOpener, Reply};
use cairn_reactor::disk::{Geometry, NvmeName, OpenError};
use cairn_reactor::sync::Notify;
use cairn_reactor::{Poller, PollerGuard, Task, register_poller, sleep, spawn};

use crate::env;
use crate::queue::{self, Queue};
use crate::registry::{self, Access, TICK, setup_error};

struct Shared {
    /// `None` once the namespace is closed or has failed.
    queue: RefCell<Option<Queue>>,
    failure: OnceCell<String>,
    lost: Notify,
}

/// The [`Device`] behind an SPDK disk.
struct Namespace {
    shared: Rc<Shared>,
    name: NvmeName,
    geometry: Geometry,
    _poller: PollerGuard,
    _clock: Task<()>,
}

pub(crate) fn open(name: &NvmeName) -> Result<Rc<dyn Device>, OpenError> {
    open_queue(name, Access::Exclusive)
}

fn open_queue(name: &NvmeName, access: Access) -> Result<Rc<dyn Device>, OpenError> {
    let bounce_bufs = queue::new_bounce_bufs().ok_or_else(|| {
        setup_error(name, "the buffer pool is used up; raise `spdk.memory`".into())
    })?;
    let pair = registry::open(name, access)?;
    let caps = pair.caps;
    tracing::info!(disk = %name, ?caps, ?access, "opened through SPDK");
    let queue = RefCell::new(Some(Queue::new(pair, bounce_bufs)));
    let shared = Rc::new(Shared { queue, failure: OnceCell::new(), lost: Notify::new() });
    let ticking = shared.clone();
    let clock = async move {
        while ticking.failure.get().is_none() {
            sleep(TICK).await;
            ticking.tick();
        }
    };
    Ok(Rc::new(Namespace {
        name: name.clone(),
        geometry: caps.geometry,
        _poller: register_poller(shared.clone()),
        _clock: spawn(clock).abort_on_drop(),
        shared,
    }))
}

impl Shared {
    fn is_idle(&self) -> bool {
        self.queue.borrow().as_ref().is_none_or(Queue::is_idle)
    }

    /// Detects a timeout, or a failure that another thread has found.
    fn tick(&self) {
        let mut slot = self.queue.borrow_mut();
        let Some(queue) = slot.as_mut() else { return };
        queue.tick(env::config().timeout);
        if let Some(cause) = queue.controller().failure() {
            let cause = self.failure.get_or_init(|| cause.into());
            self.lost.notify_all();
            slot.take().expect("it was just used").abandon(cause);
        }
    }
}

impl Poller for Shared {
    fn poll(&self) {
        if let Some(queue) = self.queue.borrow_mut().as_mut() {
            queue.poll();
        }
    }

    /// A completion raises no interrupt, so the thread sleeps only with no request in flight.
    fn arm(&self) -> bool {
        self.is_idle()
    }
}

impl Device for Namespace {
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn submit(&self, command: Command, reply: Reply) {
        match self.shared.queue.borrow_mut().as_mut() {
            Some(queue) => queue.push(command, reply),
            None => {
                let cause =
                    self.shared.failure.get().expect("an open namespace has lost its queue");
                reply.send(Err(io::Error::other(cause.as_str())));
            }
        }
    }

    fn queue_opener(&self) -> QueueOpener {
        let name = self.name.clone();
        Box::new(move || open_queue(&name, Access::Shared))
    }

    fn lost(&self) -> Pin<Box<dyn Future<Output = String>>> {
        let shared = self.shared.clone();
        Box::pin(async move {
            loop {
                match shared.failure.get() {
                    Some(cause) => return cause.clone(),
                    None => shared.lost.notified().await,
                }
            }
        })
    }
}

impl Drop for Namespace {
    /// The event loop may never run again, so this polls until no request is in flight.
    fn drop(&mut self) {
        let mut ticked = Instant::now();
        while !self.shared.is_idle() {
            self.shared.poll();
            if ticked.elapsed() >= TICK {
                self.shared.tick();
                ticked = Instant::now();
            }
        }
        if let Some(queue) = self.shared.queue.take() {
            registry::close(queue.into_pair(), self.name.namespace());
        }
    }
}
