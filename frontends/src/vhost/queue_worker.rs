//! Serves one virtqueue on a reactor.

use std::{
    cell::{Cell, OnceCell, RefCell},
    fs::File,
    io::Write,
    os::fd::OwnedFd,
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use cairn_client::Error;
use cairn_fabric::Fabric;
use cairn_reactor::{
    FdWatch, Poller, defer, register_poller,
    remote::{self, oneshot},
    sleep, spawn,
    sync::{Notify, Semaphore},
};

use super::{
    Device,
    attachment::{Access, AccessGate},
    block::{self, BlockHandler, GuestAccess, PART_BYTES, RequestError},
    memory::{Malformed, Memory},
    ring::Ring,
};

/// The bound for all threads together. Each request holds a list of its buffers, of up to 32 KiB.
const REQUESTS_MAX: usize = 1024;
const PAYLOAD_MAX_BYTES: usize = 48 << 20;
const GATE_INTERVAL: Duration = Duration::from_millis(2);

thread_local! {
    /// The thread's share of `REQUESTS_MAX` and `PAYLOAD_MAX_BYTES`.
    static BUDGET: OnceCell<[Semaphore; 2]> = const { OnceCell::new() };
}

/// What the VMM may replace while the queue runs.
#[derive(Clone)]
pub struct QueueResources {
    pub memory: Arc<Memory>,
    /// Interrupts the guest.
    pub call: Option<Arc<File>>,
    /// Tells the VMM that the queue is broken.
    pub error: Option<Arc<File>>,
}

/// What the control thread tells a running queue.
enum QueueCommand {
    UpdateResources(QueueResources),
    Drain,
    Abandon,
}

/// The control thread's handle on a running queue. Each call blocks until it has taken effect.
pub struct QueueHandle(remote::Sender<(QueueCommand, oneshot::Sender<u16>)>);

impl QueueHandle {
    pub fn start(
        device: &Arc<Device>,
        index: usize,
        ring: Ring,
        kick: OwnedFd,
        resources: QueueResources,
        gate: Arc<AccessGate>,
    ) -> Self {
        let (commands, mut received) = remote::channel::<(QueueCommand, oneshot::Sender<u16>)>(1);
        let (runtime, device) = (&device.runtime, device.clone());
        drop(runtime.spawn(index, async move |fabric| {
            let worker = QueueWorker::new(&device, &fabric, ring, resources, gate.clone());
            // These two only wake the thread: the ring is polled on every turn.
            let _kicks = FdWatch::new(kick);
            let _gate_watch = spawn(async move {
                while gate.access() == Access::Pending {
                    sleep(GATE_INTERVAL).await;
                }
            })
            .abort_on_drop();
            let _poller = register_poller(worker.clone());
            // An earlier process may have died before it could interrupt the guest.
            signal(&worker.resources.borrow().call);
            while let Some((command, done)) = received.recv().await {
                worker.handle_command(command).await;
                let _ = done.send(worker.ring.borrow().next_available);
            }
        }));
        Self(commands)
    }

    fn send(&self, command: QueueCommand) -> u16 {
        let (done, result) = oneshot::channel();
        drop(self.0.try_send((command, done)));
        result.wait().expect("the reactors run until the process ends")
    }

    pub fn update_resources(&self, resources: QueueResources) {
        self.send(QueueCommand::UpdateResources(resources));
    }

    /// Answers the requests that were taken, and returns the index of the next.
    pub fn drain(self) -> u16 {
        self.send(QueueCommand::Drain)
    }

    /// Leaves the requests unanswered, and never touches the guest's memory again.
    pub fn abandon(self) {
        self.send(QueueCommand::Abandon);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// The queue takes no new request.
    Draining,
    Abandoned,
}

/// Polls one virtqueue, and runs each of its requests as a task.
struct QueueWorker {
    this: Weak<Self>,
    handler: BlockHandler,
    gate: Arc<AccessGate>,
    ring: RefCell<Ring>,
    resources: RefCell<QueueResources>,
    requests: Semaphore,
    phase: Cell<Phase>,
    in_flight: Cell<u16>,
    idle: Notify,
    interrupt_due: Cell<bool>,
    has_logged_error: Cell<bool>,
}

fn signal(event: &Option<Arc<File>>) {
    if let Some(mut event) = event.as_deref() {
        // It fails only if a signal is pending already, or if nobody listens.
        let _ = event.write(&1u64.to_ne_bytes());
    }
}

impl QueueWorker {
    fn new(
        device: &Device,
        fabric: &Fabric,
        ring: Ring,
        resources: QueueResources,
        gate: Arc<AccessGate>,
    ) -> Rc<Self> {
        let threads = device.runtime.thread_count();
        let shares = [REQUESTS_MAX / threads, (PAYLOAD_MAX_BYTES / threads).max(PART_BYTES)];
        let [requests, buffers] =
            BUDGET.with(|budget| budget.get_or_init(|| shares.map(Semaphore::new)).clone());
        Rc::new_cyclic(|this| Self {
            this: this.clone(),
            handler: BlockHandler {
                queue: device.volume.queue(fabric),
                serial: device.serial,
                buffers,
            },
            gate,
            ring: RefCell::new(ring),
            resources: RefCell::new(resources),
            requests,
            phase: Cell::new(Phase::Serving),
            in_flight: Cell::new(0),
            idle: Notify::new(),
            interrupt_due: Cell::new(false),
            has_logged_error: Cell::new(false),
        })
    }

    async fn handle_command(&self, command: QueueCommand) {
        match command {
            QueueCommand::UpdateResources(resources) => {
                // The last interrupt may have gone to a descriptor that the VMM no longer reads.
                signal(&resources.call);
                self.resources.replace(resources);
            }
            QueueCommand::Drain => {
                self.phase.set(Phase::Draining);
                while self.ring.borrow().has_inherited() {
                    sleep(GATE_INTERVAL).await;
                }
                while self.in_flight.get() > 0 {
                    self.idle.notified().await;
                }
                self.interrupt();
                let _ = self.ring.borrow_mut().ask_for_kick(&self.resources.borrow().memory);
            }
            QueueCommand::Abandon => self.phase.set(Phase::Abandoned),
        }
    }

    /// Stops the queue until the guest resets it.
    fn mark_broken(&self, cause: Malformed) {
        if self.phase.get() == Phase::Serving {
            tracing::error!(%cause, "a virtqueue is broken until the guest resets the device");
            self.phase.set(Phase::Draining);
            signal(&self.resources.borrow().error);
        }
    }

    fn takes_new_requests(&self) -> bool {
        self.phase.get() == Phase::Serving
            && self.gate.access() != Access::Pending
            && self.in_flight.get() < self.ring.borrow().size()
    }

    fn next_head(&self) -> Option<u16> {
        if self.phase.get() == Phase::Abandoned || self.gate.access() == Access::Pending {
            return None;
        }
        if self.phase.get() == Phase::Serving {
            let begun = self.ring.borrow_mut().begin(&self.resources.borrow().memory);
            begun.inspect_err(|&cause| self.mark_broken(cause)).ok()?;
        }
        let inherited = self.ring.borrow_mut().pop_inherited();
        if inherited.is_some() || !self.takes_new_requests() {
            return inherited;
        }
        let popped = self.ring.borrow_mut().pop(&self.resources.borrow().memory);
        popped.inspect_err(|&cause| self.mark_broken(cause)).ok()?
    }

    async fn handle_request(self: Rc<Self>, head: u16) {
        let _permit = self.requests.acquire(1).await;
        if let Err(RequestError::Malformed(cause)) = self.answer(head).await {
            self.mark_broken(cause);
        }
        self.in_flight.update(|count| count - 1);
        if self.in_flight.get() == 0 {
            self.idle.notify_all();
        }
        if !self.interrupt_due.replace(true) {
            // Deferred to the end of the reactor's turn, so that one interrupt covers all answers.
            defer(move || self.interrupt());
        }
    }

    /// Fails only if the request's status cannot be written.
    async fn answer(&self, head: u16) -> Result<(), RequestError> {
        let mut chain = self.ring.borrow().chain(&*self.memory()?, head)?;
        let status_at = chain.writable.take_last().ok_or(Malformed("a request has no status"))?;
        self.memory()?.check(status_at, 1)?;
        let room_bytes = chain.writable.left_bytes;
        let result = match self.gate.access() {
            Access::Granted => self.handler.serve(self, &mut chain).await,
            _ => Err(Error::NotAttached.into()),
        };
        let memory = self.memory()?;
        if let Err(error @ (RequestError::Malformed(_) | RequestError::Volume(_))) = &result
            && !self.has_logged_error.replace(true)
        {
            tracing::warn!(%error, "a request failed; later ones on its queue are not logged");
        }
        memory.write(status_at, &[block::status(&result)])?;
        let written = u32::try_from(room_bytes - chain.writable.left_bytes + 1).unwrap_or(u32::MAX);
        Ok(self.ring.borrow_mut().push(&memory, head, written)?)
    }

    fn interrupt(&self) {
        if self.interrupt_due.take()
            && let Ok(memory) = self.memory()
            && self.ring.borrow_mut().wants_interrupt(&memory) != Ok(false)
        {
            signal(&self.resources.borrow().call);
        }
    }
}

impl GuestAccess for QueueWorker {
    fn memory(&self) -> Result<Arc<Memory>, RequestError> {
        match self.phase.get() {
            Phase::Abandoned => Err(RequestError::Abandoned),
            _ => Ok(self.resources.borrow().memory.clone()),
        }
    }
}

impl Poller for QueueWorker {
    fn poll(&self) {
        while let Some(head) = self.next_head() {
            self.in_flight.update(|count| count + 1);
            spawn(self.this.upgrade().expect("it is being polled").handle_request(head));
        }
    }

    fn arm(&self) -> bool {
        if !self.takes_new_requests() {
            return true;
        }
        let mut ring = self.ring.borrow_mut();
        match ring.ask_for_kick(&self.resources.borrow().memory) {
            Ok(waiting) => !waiting && !ring.has_inherited(),
            Err(cause) => {
                self.mark_broken(cause);
                true
            }
        }
    }
}
