//! Serves one connection's requests, on the thread that it was given to.

mod backlog;
mod pending;

use std::{
    cell::{Cell, RefCell},
    io,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use cairn_client::{Error, Queue, Volume};
use cairn_fabric::Fabric;
use cairn_reactor::{
    Buf, BufList, Task,
    net::{Interrupt, Stream},
    now,
    remote::oneshot,
    spawn,
    sync::Notify,
    timeout,
};

pub use self::backlog::Backlog;
use self::{backlog::InFlight, pending::Pending};
use super::{
    Gateway,
    budget::{Budget, Grant},
    line::{Inlet, Outlet, Parcel},
    metrics,
    outbox::Outbox,
    peer::Ending,
    request::{Action, Failure, Request, Terms},
    saved::SavedBacklog,
    wire::{PAYLOAD_MAX_BYTES, REQUEST_BYTES, command, flag},
};

/// The payload of a refused write is skipped up to this length. Beyond it the connection is closed.
const SKIP_MAX_BYTES: usize = 2 * PAYLOAD_MAX_BYTES as usize;
/// The memory that a `BLOCK_STATUS` request is charged for the extents that it gathers.
const STATUS_BYTES: usize = 2 << 20;
/// How long a connection that is being suspended waits for its requests. All connections are paused
/// meanwhile, so slower requests are left for the next program to repeat.
const FINISH_LIMIT: Duration = Duration::from_millis(50);

/// Where a suspended connection sends its state. A connection that has closed sends nothing.
pub type SuspendReply = oneshot::Sender<(Parcel, SavedBacklog)>;

/// A connection that has finished its handshake.
pub struct Handover {
    pub parcel: Parcel,
    pub backlog: Backlog,
    /// How far the reader may read ahead.
    pub window_bytes: usize,
    pub volume: Volume,
    pub terms: Terms,
    pub milestones: Milestones,
    pub suspend: oneshot::Receiver<SuspendReply>,
}

/// Signals between a closing connection and the dispatcher, in order. All but the first are given
/// by dropping the sender.
pub struct Milestones {
    /// No more requests will be taken. Carries the reason, and whether any request was a change.
    pub hung_up: oneshot::Sender<(Ending, bool)>,
    /// All changes have had their final answer.
    pub settled: oneshot::Sender<()>,
    /// The volume is no longer needed.
    pub finished: oneshot::Sender<()>,
    /// The dispatcher has released the volume. The socket stays open until then, so a client that
    /// waits for the close finds the volume free.
    pub released: oneshot::Receiver<()>,
}

/// The state that a connection's tasks share.
struct Connection {
    stream: Stream,
    fabric: Fabric,
    queue: Queue,
    terms: Terms,
    budget: Rc<Budget>,
    stall_timeout: Duration,
    ignored_flags: u16,
    in_flight: RefCell<InFlight>,
    outbox: RefCell<Outbox>,
    ready: Notify,
    /// Raised when the connection is to be suspended.
    stop: Interrupt,
    /// Notified for each reply, but only once `stop` is raised.
    answered: Notify,
    hung_up: Cell<bool>,
    broken: Cell<bool>,
    ending: Cell<Ending>,
    has_written: Cell<bool>,
    complained: Cell<bool>,
}

/// The task that sends a connection's replies.
struct Sender {
    task: Task<(Outlet, BufList)>,
    interrupt: Interrupt,
}

impl Sender {
    /// Returns the writer, and the replies that were dequeued but not yet given to it.
    async fn stop(self) -> (Outlet, BufList) {
        self.interrupt.raise();
        self.task.await
    }
}

pub async fn serve(gateway: Gateway, fabric: Fabric, handover: Handover) {
    let Handover { parcel, mut backlog, window_bytes, volume, terms, milestones, suspend } =
        handover;
    let credential = parcel.client().map(|client| client.id);
    let (mut reader, outlet) = parcel.attach(window_bytes);
    let connection = Rc::new(Connection {
        stream: reader.stream().clone(),
        queue: volume.queue(&fabric),
        fabric,
        terms,
        budget: Budget::new(gateway.0.pools.clone()),
        stall_timeout: gateway.0.config.stall_timeout,
        ignored_flags: if gateway.0.config.ignores_no_hole { flag::NO_HOLE } else { 0 },
        in_flight: RefCell::default(),
        outbox: RefCell::default(),
        ready: Notify::new(),
        stop: Interrupt::default(),
        answered: Notify::new(),
        hung_up: Cell::new(false),
        broken: Cell::new(false),
        ending: Cell::new(Ending::Closed),
        has_written: Cell::new(false),
        complained: Cell::new(false),
    });
    let sender = connection.start_sender(outlet);
    let _sentry = credential.map(|id| {
        let (guard, connection) = (gateway.0.config.guard.clone(), connection.clone());
        let revoked = io::Error::other("its credential has been revoked");
        // If it was revoked during a reload, the restored requests must not start.
        if guard.is_revoked(id) {
            connection.break_off(&revoked);
        }
        let watch = async move {
            guard.until_revoked(id).await;
            connection.break_off(&revoked);
        };
        spawn(watch).abort_on_drop()
    });
    let stop = connection.stop.clone();
    reader.set_interrupt(Some(stop.clone()));
    let suspension = spawn(async move { suspend.await.inspect(|_| stop.raise()) }).abort_on_drop();

    let Milestones { hung_up, settled, finished, released } = milestones;
    let life = async {
        match connection.receive_requests(&mut reader, &mut backlog).await {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return None,
            Err(error) => connection.break_off(&error),
            Ok(()) => {}
        }
        connection.hung_up.set(true);
        let _ = hung_up.send((connection.ending.get(), connection.has_written.get()));
        connection.stop.unless_raised(connection.queue.settled()).await?;
        drop(settled);
        connection.stop.unless_raised(connection.budget.idle()).await
    };
    if life.await.is_some() {
        drop((reader, suspension, finished));
        let _ = released.await;
        sender.stop().await.0.close().await;
    } else if let Ok(reply) = suspension.await
        && let Some(state) = connection.suspend(reader, sender, &backlog).await
    {
        drop(reply.send(state));
    }
}

impl Connection {
    /// Fails with [`io::ErrorKind::Interrupted`] once the connection is to be suspended. Whatever
    /// was read and not started is then in `backlog`, or back in `reader`.
    async fn receive_requests(
        self: &Rc<Self>,
        reader: &mut Inlet,
        backlog: &mut Backlog,
    ) -> io::Result<()> {
        while let Some(&(request, _)) = backlog.unanswered.front() {
            let (began, decision) = (now(), self.decide(&request).await?);
            let grant = self.admit(&request, &decision).await?;
            let (_, payload) = backlog.unanswered.pop_front().expect("just seen");
            if self.broken.get() {
                return Ok(());
            }
            Pending::start(self.clone(), request, payload, decision, began, grant);
        }
        let malformed = |text| io::Error::new(io::ErrorKind::InvalidData, text);
        while !self.broken.get() {
            let request = match backlog.receiving {
                Some(request) => request,
                None if reader.at_end().await? => break,
                None => Request::parse(&reader.read_array::<REQUEST_BYTES>().await?)
                    .ok_or_else(|| malformed("a request has the wrong magic number"))?,
            };
            backlog.receiving = Some(request);
            if request.command == command::DISC {
                self.ending.set(Ending::Disconnected);
                break;
            }
            let (began, mut decision) = (now(), self.decide(&request).await?);
            if backlog.skipped_bytes > 0 && decision.is_ok() {
                // The write was refused before a reload, and part of its payload was discarded.
                decision = Err(Error::Invalid("the write was refused".to_owned()).into());
            }
            let payload_bytes = request.payload_bytes();
            if payload_bytes > SKIP_MAX_BYTES {
                return Err(malformed("a write is far over the limit of 32 MiB"));
            }
            while decision.is_err() && backlog.skipped_bytes < payload_bytes {
                let left_bytes = payload_bytes - backlog.skipped_bytes;
                backlog.skipped_bytes += reader.skip_some(left_bytes).await?;
            }
            let grant = self.admit(&request, &decision).await?;
            let payload = match decision {
                _ if self.broken.get() => break,
                Ok(Action::Write) if reader.buffered_bytes() >= payload_bytes => {
                    reader.read_buf(payload_bytes).await?
                }
                Ok(Action::Write) => self.unless_stalled(reader.read_buf(payload_bytes)).await?,
                _ => Buf::default(),
            };
            (backlog.receiving, backlog.skipped_bytes) = (None, 0);
            Pending::start(self.clone(), request, payload, decision, began, grant);
        }
        Ok(())
    }

    async fn decide(&self, request: &Request) -> io::Result<Result<Action, Failure>> {
        let decision = async {
            let flags = request.flags & !self.ignored_flags;
            let action = Request { flags, ..*request }.decide(&self.terms)?;
            let is_change = !matches!(action, Action::Read | Action::Status | Action::Flush);
            self.queue.volume().step_in(&self.fabric, is_change).await?;
            self.has_written.update(|before| before || is_change);
            Ok(action)
        };
        self.unless_stopped(decision).await
    }

    async fn admit(
        &self,
        request: &Request,
        decision: &Result<Action, Failure>,
    ) -> io::Result<Grant> {
        let needed_bytes = match decision {
            Ok(Action::Read | Action::Write) => request.length_bytes as usize,
            Ok(Action::Status) => STATUS_BYTES,
            _ => 0,
        };
        self.unless_stopped(self.budget.admit(needed_bytes, self.queue.volume().is_limited())).await
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let done = if self.stop.is_raised() { None } else { self.stop.unless_raised(work).await };
        done.ok_or_else(|| io::ErrorKind::Interrupted.into())
    }

    fn start_sender(self: &Rc<Self>, outlet: Outlet) -> Sender {
        let (interrupt, bytes) = (outlet.interrupt.clone(), outlet.unsent_bytes());
        let grants = Vec::from_iter((bytes > 0).then(|| self.budget.admit_unsent(bytes)));
        Sender { task: spawn(self.clone().send_replies(outlet, grants)).abort_on_drop(), interrupt }
    }

    async fn send_replies(
        self: Rc<Self>,
        mut outlet: Outlet,
        mut grants: Vec<Grant>,
    ) -> (Outlet, BufList) {
        let mut batch = BufList::new();
        loop {
            while (!batch.is_empty() || outlet.unsent_bytes() > 0) && !self.broken.get() {
                if outlet.interrupt.is_raised() {
                    return (outlet, batch);
                }
                let sent = self.unless_stalled(outlet.send(batch)).await;
                batch = sent.inspect_err(|error| self.break_off(error)).unwrap_or_default();
            }
            batch = BufList::new();
            grants.clear();
            while self.outbox.borrow().is_empty() {
                if outlet.interrupt.unless_raised(self.ready.notified()).await.is_none() {
                    return (outlet, batch);
                }
            }
            batch = self.outbox.borrow_mut().take(&mut grants);
        }
    }

    /// The state of a connection that has stopped reading, unless it is broken. Each of its
    /// requests is either in the backlog, or has its reply sent or among the unsent bytes.
    async fn suspend(
        &self,
        reader: Inlet,
        sender: Sender,
        backlog: &Backlog,
    ) -> Option<(Parcel, SavedBacklog)> {
        let finish = async {
            while !self.in_flight.borrow().is_empty() {
                self.answered.notified().await;
            }
        };
        timeout(FINISH_LIMIT, finish).await.ok();
        let (outlet, mut replies) = sender.stop().await;
        if self.broken.get() {
            return None;
        }
        replies.extend(self.outbox.borrow_mut().take(&mut Vec::new()));
        let unsent = outlet.into_unsent(replies);
        Some((reader.detach(unsent), backlog.save(&self.in_flight.borrow())))
    }

    /// Waits for the peer. There is no timeout (a VM can be paused) unless the connection is
    /// closing, or holds memory that others wait for.
    async fn unless_stalled<T>(&self, io: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let (mut io, mut patience) = (pin!(io), self.stall_timeout);
        loop {
            if let Ok(result) = timeout(patience, &mut io).await {
                return result;
            }
            if self.hung_up.get() || self.budget.is_in_the_way() {
                metrics::STALLED.inc();
                let text = "the client has stalled, and holds memory that is needed";
                return Err(io::Error::new(io::ErrorKind::TimedOut, text));
            }
            patience = patience.min(Duration::from_secs(1));
        }
    }

    fn break_off(&self, error: &io::Error) {
        if !self.broken.replace(true) {
            if error.kind() == io::ErrorKind::TimedOut {
                self.ending.set(Ending::TimedOut);
            }
            let (export, peer) = (self.queue.volume().name(), self.stream.peer_addr());
            tracing::info!(export, ?peer, %error, "closing an NBD connection");
            self.stream.shutdown();
        }
    }
}
