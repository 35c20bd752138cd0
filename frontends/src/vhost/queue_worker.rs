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
    attachment::{Access, AccessGate},
    block::{self, BlockHandler, PART_BYTES, RequestError},
    device::Device,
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

/// The eventfds by which a queue signals the VMM, which may replace them while the queue runs.
#[derive(Clone, Default)]
pub struct QueueEvents {
    /// Interrupts the guest.
    pub call: Option<Arc<File>>,
    /// Tells the VMM that the queue is broken.
    pub error: Option<Arc<File>>,
}

/// What the control thread tells a running queue.
enum QueueCommand {
    Update(Arc<Memory>, QueueEvents),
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
        memory: Arc<Memory>,
        events: QueueEvents,
        gate: Arc<AccessGate>,
    ) -> Self {
        let (commands, mut received) = remote::channel::<(QueueCommand, oneshot::Sender<u16>)>(1);
        let (runtime, device) = (&device.runtime, device.clone());
        drop(runtime.spawn(index, async move |fabric| {
            let worker = QueueWorker::new(&device, &fabric, ring, memory, events, gate.clone());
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
            signal(&worker.events.borrow().call);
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

    pub fn update(&self, memory: Arc<Memory>, events: QueueEvents) {
        self.send(QueueCommand::Update(memory, events));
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

/// Polls one virtqueue, and runs each of its requests as a task.
struct QueueWorker {
    this: Weak<Self>,
    handler: BlockHandler,
    gate: Arc<AccessGate>,
    ring: RefCell<Ring>,
    events: RefCell<QueueEvents>,
    requests: Semaphore,
    /// Cleared when the queue is drained, abandoned or broken. It then takes no new request.
    is_serving: Cell<bool>,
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
        memory: Arc<Memory>,
        events: QueueEvents,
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
                memory: RefCell::new(memory),
                is_abandoned: Cell::new(false),
            },
            gate,
            ring: RefCell::new(ring),
            events: RefCell::new(events),
            requests,
            is_serving: Cell::new(true),
            in_flight: Cell::new(0),
            idle: Notify::new(),
            interrupt_due: Cell::new(false),
            has_logged_error: Cell::new(false),
        })
    }

    async fn handle_command(&self, command: QueueCommand) {
        match command {
            QueueCommand::Update(memory, events) => {
                // The last interrupt may have gone to a descriptor that the VMM no longer reads.
                signal(&events.call);
                self.handler.memory.replace(memory);
                self.events.replace(events);
            }
            QueueCommand::Drain => {
                self.is_serving.set(false);
                while self.ring.borrow().has_inherited() {
                    sleep(GATE_INTERVAL).await;
                }
                while self.in_flight.get() > 0 {
                    self.idle.notified().await;
                }
                self.interrupt();
                let _ = self.ring.borrow_mut().ask_for_kick(&self.handler.memory.borrow());
            }
            QueueCommand::Abandon => {
                self.is_serving.set(false);
                self.handler.is_abandoned.set(true);
            }
        }
    }

    /// Stops the queue until the guest resets it.
    fn mark_broken(&self, cause: Malformed) {
        if self.is_serving.replace(false) {
            tracing::error!(%cause, "a virtqueue is broken until the guest resets the device");
            signal(&self.events.borrow().error);
        }
    }

    fn takes_new_requests(&self) -> bool {
        self.is_serving.get()
            && self.gate.access() != Access::Pending
            && self.in_flight.get() < self.ring.borrow().size()
    }

    fn next_head(&self) -> Option<u16> {
        if self.handler.is_abandoned.get() || self.gate.access() == Access::Pending {
            return None;
        }
        if self.is_serving.get() {
            let begun = self.ring.borrow_mut().begin(&self.handler.memory.borrow());
            begun.inspect_err(|&cause| self.mark_broken(cause)).ok()?;
        }
        let inherited = self.ring.borrow_mut().pop_inherited();
        if inherited.is_some() || !self.takes_new_requests() {
            return inherited;
        }
        let popped = self.ring.borrow_mut().pop(&self.handler.memory.borrow());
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
        let mut chain = self.ring.borrow().chain(&*self.handler.guest()?, head)?;
        let status_at = chain.writable.take_last().ok_or(Malformed("a request has no status"))?;
        self.handler.guest()?.check(status_at, 1)?;
        let room_bytes = chain.writable.left_bytes;
        let result = match self.gate.access() {
            Access::Granted => self.handler.serve(&mut chain).await,
            _ => Err(Error::NotAttached.into()),
        };
        let memory = self.handler.guest()?;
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
            && let Ok(memory) = self.handler.guest()
            && self.ring.borrow_mut().wants_interrupt(&memory) != Ok(false)
        {
            signal(&self.events.borrow().call);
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
        match ring.ask_for_kick(&self.handler.memory.borrow()) {
            Ok(waiting) => !waiting && !ring.has_inherited(),
            Err(cause) => {
                self.mark_broken(cause);
                true
            }
        }
    }
}
