//! Serves one connection's requests, on the thread that it was given to.

mod backlog;
mod pending;

use std::{cell::Cell, io, pin::pin, rc::Rc, time::Duration};

use cairn_client::{Error, Volume};
use cairn_fabric::Fabric;
use cairn_reactor::{
    Buf, BufList, Task,
    net::{Interrupt, Stream},
    now,
    remote::oneshot,
    spawn, timeout,
};

pub use self::backlog::Backlog;
use self::pending::Executor;
use super::{
    Config,
    budget::{MemoryBudget, MemoryGrant, Pools},
    metrics,
    peer::CloseReason,
    request::{Action, ErrorReply, ExportParams, Request},
    saved::SavedBacklog,
    stream::{DetachedConnection, StreamReader, StreamWriter},
    wire::{PAYLOAD_MAX_BYTES, REQUEST_BYTES, command, flag},
};

/// The payload of a refused write is skipped up to this length. Beyond it the connection is closed.
const SKIP_MAX_BYTES: usize = 2 * PAYLOAD_MAX_BYTES as usize;
/// The memory that a `BLOCK_STATUS` request is charged for the extents that it gathers.
const STATUS_BYTES: usize = 2 << 20;
/// How long a connection that is being suspended waits for its requests. All connections are paused
/// meanwhile, so slower requests are left for the next program to repeat.
const SUSPEND_TIMEOUT: Duration = Duration::from_millis(50);

/// Where a suspended connection sends its state. A connection that has closed sends nothing.
pub type SuspendReply = oneshot::Sender<(DetachedConnection, SavedBacklog)>;

/// A connection that has finished its handshake.
pub struct NewConnection {
    pub detached: DetachedConnection,
    pub backlog: Backlog,
    /// How far the reader may read ahead.
    pub window_bytes: usize,
    pub volume: Volume,
    pub params: ExportParams,
    pub signals: CloseSignals,
    pub suspend: oneshot::Receiver<SuspendReply>,
}

/// Signals between a closing connection and the dispatcher, in order. All but the first are given
/// by dropping the sender.
pub struct CloseSignals {
    /// No more requests will be taken. Carries the reason, and whether any request was a change.
    pub hung_up: oneshot::Sender<(CloseReason, bool)>,
    /// All changes have had their final answer.
    pub drained: oneshot::Sender<()>,
    /// The volume is no longer needed.
    pub finished: oneshot::Sender<()>,
    /// The dispatcher has released the volume. The socket stays open until then, so a client that
    /// waits for the close finds the volume free.
    pub released: oneshot::Receiver<()>,
}

/// The state that a connection's tasks share.
struct Connection {
    stream: Stream,
    executor: Rc<Executor>,
    budget: Rc<MemoryBudget>,
    stall_timeout: Duration,
    ignored_flags: u16,
    hung_up: Cell<bool>,
    broken: Cell<bool>,
    close_reason: Cell<CloseReason>,
    has_written: Cell<bool>,
}

/// The task that sends a connection's replies.
struct ReplySender {
    task: Task<(StreamWriter, BufList)>,
    interrupt: Interrupt,
}

impl ReplySender {
    /// Returns the writer, and the replies that were dequeued but not yet given to it.
    async fn stop(self) -> (StreamWriter, BufList) {
        self.interrupt.raise();
        self.task.await
    }
}

pub async fn serve(config: Config, pools: Pools, fabric: Fabric, incoming: NewConnection) {
    let NewConnection { detached, mut backlog, window_bytes, volume, params, signals, suspend } =
        incoming;
    let credential = detached.client().map(|client| client.id);
    let (mut reader, writer) = detached.attach(window_bytes);
    let connection = Rc::new(Connection {
        stream: reader.stream().clone(),
        executor: Executor::new(volume.queue(&fabric), params),
        budget: MemoryBudget::new(pools),
        stall_timeout: config.stall_timeout,
        ignored_flags: if config.ignores_no_hole { flag::NO_HOLE } else { 0 },
        hung_up: Cell::new(false),
        broken: Cell::new(false),
        close_reason: Cell::new(CloseReason::Closed),
        has_written: Cell::new(false),
    });
    let sender = connection.start_sender(writer);
    let _revocation_watch = credential.map(|id| {
        let (guard, connection) = (config.guard.clone(), connection.clone());
        let revoked = io::Error::other("its credential has been revoked");
        // If it was revoked during a reload, the restored requests must not start.
        if guard.is_revoked(id) {
            connection.abort(&revoked);
        }
        let watch = async move {
            guard.until_revoked(id).await;
            connection.abort(&revoked);
        };
        spawn(watch).abort_on_drop()
    });
    let Executor { queue, stop, .. } = &*connection.executor;
    reader.set_interrupt(Some(stop.clone()));
    let raised = stop.clone();
    let suspension =
        spawn(async move { suspend.await.inspect(|_| raised.raise()) }).abort_on_drop();

    let CloseSignals { hung_up, drained, finished, released } = signals;
    let serving = async {
        match connection.receive_requests(&mut reader, &mut backlog).await {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return None,
            Err(error) => connection.abort(&error),
            Ok(()) => {}
        }
        connection.hung_up.set(true);
        let _ = hung_up.send((connection.close_reason.get(), connection.has_written.get()));
        stop.unless_raised(queue.drain()).await?;
        drop(drained);
        stop.unless_raised(connection.budget.idle()).await
    };
    if serving.await.is_some() {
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
        &self,
        reader: &mut StreamReader,
        backlog: &mut Backlog,
    ) -> io::Result<()> {
        while let Some(&(request, _)) = backlog.unanswered.front() {
            let (began, decision) = (now(), self.decide(&request).await?);
            let grant = self.admit(&request, &decision).await?;
            let (_, payload) = backlog.unanswered.pop_front().expect("just seen");
            if self.broken.get() {
                return Ok(());
            }
            self.executor.start(request, payload, decision, began, grant);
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
                self.close_reason.set(CloseReason::Disconnected);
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
            self.executor.start(request, payload, decision, began, grant);
        }
        Ok(())
    }

    async fn decide(&self, request: &Request) -> io::Result<Result<Action, ErrorReply>> {
        let decision = async {
            let flags = request.flags & !self.ignored_flags;
            let action = Request { flags, ..*request }.decide(&self.executor.params)?;
            let is_change = !matches!(action, Action::Read | Action::Status | Action::Flush);
            let queue = &self.executor.queue;
            queue.volume().prepare_io(queue.fabric(), is_change).await?;
            self.has_written.update(|before| before || is_change);
            Ok(action)
        };
        self.unless_stopped(decision).await
    }

    async fn admit(
        &self,
        request: &Request,
        decision: &Result<Action, ErrorReply>,
    ) -> io::Result<MemoryGrant> {
        let needed_bytes = match decision {
            Ok(Action::Read | Action::Write) => request.length_bytes as usize,
            Ok(Action::Status) => STATUS_BYTES,
            _ => 0,
        };
        let is_limited = self.executor.queue.volume().is_limited();
        self.unless_stopped(self.budget.admit(needed_bytes, is_limited)).await
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let stop = &self.executor.stop;
        let done = if stop.is_raised() { None } else { stop.unless_raised(work).await };
        done.ok_or_else(|| io::ErrorKind::Interrupted.into())
    }

    fn start_sender(self: &Rc<Self>, writer: StreamWriter) -> ReplySender {
        let (interrupt, bytes) = (writer.interrupt.clone(), writer.unsent_bytes());
        let grants = Vec::from_iter((bytes > 0).then(|| self.budget.admit_unsent(bytes)));
        let task = spawn(self.clone().send_replies(writer, grants)).abort_on_drop();
        ReplySender { task, interrupt }
    }

    async fn send_replies(
        self: Rc<Self>,
        mut writer: StreamWriter,
        mut grants: Vec<MemoryGrant>,
    ) -> (StreamWriter, BufList) {
        let mut batch = BufList::new();
        loop {
            while (!batch.is_empty() || writer.unsent_bytes() > 0) && !self.broken.get() {
                if writer.interrupt.is_raised() {
                    return (writer, batch);
                }
                let sent = self.unless_stalled(writer.send(batch)).await;
                batch = sent.inspect_err(|error| self.abort(error)).unwrap_or_default();
            }
            batch = BufList::new();
            grants.clear();
            while self.executor.replies.borrow().is_empty() {
                if writer.interrupt.unless_raised(self.executor.ready.notified()).await.is_none() {
                    return (writer, batch);
                }
            }
            batch = self.executor.replies.borrow_mut().take(&mut grants);
        }
    }

    /// The state of a connection that has stopped reading, unless it is broken. Each of its
    /// requests is either in the backlog, or has its reply sent or among the unsent bytes.
    async fn suspend(
        &self,
        reader: StreamReader,
        sender: ReplySender,
        backlog: &Backlog,
    ) -> Option<(DetachedConnection, SavedBacklog)> {
        timeout(SUSPEND_TIMEOUT, self.executor.until_idle()).await.ok();
        let (writer, mut replies) = sender.stop().await;
        if self.broken.get() {
            return None;
        }
        replies.extend(self.executor.replies.borrow_mut().take(&mut Vec::new()));
        let unsent = writer.into_unsent(replies);
        Some((reader.detach(unsent), backlog.save(&self.executor.in_flight.borrow())))
    }

    /// Waits for the peer. There is no timeout (a VM can be paused) unless the connection is
    /// closing, or holds memory that others wait for.
    async fn unless_stalled<T>(&self, io: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let (mut io, mut wait) = (pin!(io), self.stall_timeout);
        loop {
            if let Ok(result) = timeout(wait, &mut io).await {
                return result;
            }
            if self.hung_up.get() || self.budget.is_blocking_others() {
                metrics::STALLED.inc();
                let text = "the client has stalled, and holds memory that is needed";
                return Err(io::Error::new(io::ErrorKind::TimedOut, text));
            }
            wait = wait.min(Duration::from_secs(1));
        }
    }

    fn abort(&self, error: &io::Error) {
        if !self.broken.replace(true) {
            if error.kind() == io::ErrorKind::TimedOut {
                self.close_reason.set(CloseReason::TimedOut);
            }
            let (export, peer) = (self.executor.queue.volume().name(), self.stream.peer_addr());
            tracing::info!(export, ?peer, %error, "closing an NBD connection");
            self.stream.shutdown();
        }
    }
}
