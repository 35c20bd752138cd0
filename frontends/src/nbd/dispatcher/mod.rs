//! The dispatcher, on thread 0. It runs each connection's handshake, assigns the connection to a
//! thread, and holds its export until it closes.

mod access;
mod suspend;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::atomic::Ordering::SeqCst,
    time::Duration,
};

use cairn_fabric::Fabric;
use cairn_reactor::{
    Instant,
    net::{DetachedStream, Interrupt, Reader, Stream},
    now,
    remote::{self, oneshot},
    spawn,
    sync::{Notify, Permit, Semaphore},
};
use cairn_security::{Access, CredentialQuota, Principal, QuotaPermit};

use super::{
    Config, Gateway, SuspendedGateway,
    exports::{Export, ExportError, Exports, Membership},
    handshake::Handshake,
    lock, metrics,
    peer::{CloseReason, Extensions, Peer},
    request::ExportParams,
    saved::HandshakeState,
    stream::{DetachedConnection, StreamReader},
    transmission::{Backlog, CloseSignals, NewConnection, SuspendReply},
};

/// Beyond this the oldest handshake is closed, so that idle peers cannot keep others out.
const HANDSHAKES_MAX: usize = 256;
const HANDSHAKE_TASKS_MAX: usize = 2 * HANDSHAKES_MAX;
/// Only this many connections read far ahead, which takes 256 KiB each.
const READ_AHEAD_SLOTS: usize = 32;
const SMALL_WINDOW_BYTES: usize = 32 << 10;
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// The dispatcher's input, which it handles in order.
pub enum Event {
    Accepted(DetachedStream),
    Restore(SuspendedGateway),
    /// No event may follow this one.
    Suspend(oneshot::Sender<SuspendedGateway>),
}

/// The gateway's state on thread 0: handshakes, exports and the limits on connections.
pub struct Dispatcher {
    gateway: Gateway,
    pub exports: Exports,
    permits: Semaphore,
    quota: CredentialQuota,
    read_ahead_slots: Semaphore,
    /// Numbers the connections in order of arrival.
    arrivals: Cell<u64>,
    handshakes: RefCell<BTreeMap<u64, (Stream, Interrupt)>>,
    /// The task of a closed handshake goes on for as long as it waits for the masters.
    handshake_tasks: Semaphore,
    handshake_ended: Notify,
    suspended_handshakes: RefCell<Vec<(DetachedConnection, HandshakeState)>>,
    /// The connections that are past their handshake.
    active: RefCell<BTreeMap<u64, ActiveConnection>>,
    /// How many connections each thread serves.
    thread_loads: RefCell<Vec<usize>>,
    next_thread: Cell<usize>,
    next_warning_at: Cell<Instant>,
}

/// An admitted connection's export, and its share of the gateway's connection limits.
pub struct ConnectionPermit {
    pub export: Rc<Export>,
    pub member: Membership,
    /// Counts against the limit for each credential, if the client used TLS.
    _quota_permit: Option<QuotaPermit>,
    /// A restored connection may be beyond the limit.
    _permit: Option<Permit>,
}

/// What the dispatcher needs to suspend a connection.
struct ActiveConnection {
    export: Rc<Export>,
    params: ExportParams,
    suspend: oneshot::Sender<SuspendReply>,
}

pub async fn run(gateway: Gateway, fabric: Fabric, mut events: remote::Receiver<Event>) {
    let dispatcher = Rc::new(Dispatcher {
        exports: Exports::new(gateway.0.client.clone(), fabric),
        permits: Semaphore::new(gateway.0.config.connections_max),
        quota: CredentialQuota::default(),
        read_ahead_slots: Semaphore::new(READ_AHEAD_SLOTS),
        gateway,
        arrivals: Cell::new(0),
        handshakes: RefCell::default(),
        handshake_tasks: Semaphore::new(HANDSHAKE_TASKS_MAX),
        handshake_ended: Notify::new(),
        suspended_handshakes: RefCell::default(),
        active: RefCell::default(),
        thread_loads: RefCell::default(),
        next_thread: Cell::new(0),
        next_warning_at: Cell::new(now()),
    });
    while let Some(event) = events.recv().await {
        match event {
            Event::Accepted(stream) => {
                let mut reader = Reader::new(&stream.attach());
                reader.limit_window(0);
                dispatcher.start_handshake(StreamReader::new(reader), None).await;
            }
            Event::Restore(suspended) => dispatcher.restore(suspended).await,
            Event::Suspend(reply) => dispatcher.suspend(reply).await,
        }
    }
}

impl Dispatcher {
    pub fn config(&self) -> &Config {
        &self.gateway.0.config
    }

    /// Whether a connection may be served without TLS. False if its user cannot be determined.
    pub fn admits_plaintext(&self, stream: &Stream) -> bool {
        self.config().plaintext.admits(stream).unwrap_or_else(|error| {
            let text = format!("the kernel does not say which user it runs as: {error}");
            self.report_refusal(&std::io::Error::other(text));
            false
        })
    }

    pub async fn identify(
        &self,
        stream: DetachedStream,
        client: Option<&Principal>,
        extensions: Extensions,
    ) -> Peer {
        Peer::identify(self.gateway.0.client.holder(), stream, client, extensions).await
    }

    pub async fn admit(
        &self,
        client: Option<&Principal>,
        peer: Peer,
        name: &str,
    ) -> Result<ConnectionPermit, ExportError> {
        let (access, connections_max) =
            (self.access(client, name).await?, self.config().connections_max);
        let permit =
            self.permits.try_acquire(1).ok_or(ExportError::TooManyConnections(connections_max))?;
        let count = |client: &Principal| {
            let quota_permit = self.quota.try_acquire(client.id, connections_max.div_ceil(2));
            quota_permit.ok_or_else(|| ExportError::CredentialLimit(client.to_string()))
        };
        let quota_permit = client.map(count).transpose()?;
        let (export, member) = match access {
            Access::Write => self.exports.acquire(name, peer).await?,
            _ => self.exports.open(name).await?,
        };
        // The name may have passed to another volume meanwhile.
        if let Err(refusal) = self.access_to(client, &export.volume) {
            export.leave(member, CloseReason::Unused).await;
            return Err(refusal);
        }
        Ok(ConnectionPermit { export, member, _quota_permit: quota_permit, _permit: Some(permit) })
    }

    /// Logs missing or failed TLS, rate-limited so that unauthenticated peers cannot fill the log.
    pub fn report_refusal(&self, error: &std::io::Error) {
        if now() >= self.next_warning_at.get() {
            self.next_warning_at.set(now() + WARNING_INTERVAL);
            tracing::warn!("refusing an NBD client: {}", cairn_security::explain_tls_error(error));
        }
    }

    fn next_number(&self) -> u64 {
        self.arrivals.replace(self.arrivals.get() + 1)
    }

    /// A `state` resumes a handshake that began before a reload, so the greeting has been sent.
    async fn start_handshake(
        self: &Rc<Self>,
        mut reader: StreamReader,
        state: Option<HandshakeState>,
    ) {
        let task = self.handshake_tasks.acquire(1).await;
        let (dispatcher, number, interrupt) =
            (self.clone(), self.next_number(), Interrupt::default());
        let mut handshakes = self.handshakes.borrow_mut();
        handshakes.insert(number, (reader.stream().clone(), interrupt.clone()));
        if handshakes.len() > HANDSHAKES_MAX
            && let Some((_, (oldest, _))) = handshakes.pop_first()
        {
            oldest.shutdown();
        }
        spawn(async move {
            let (is_greeted, mut state) = (state.is_some(), state.unwrap_or_default());
            let outcome = Handshake::new(&dispatcher, &mut reader, &mut state, interrupt)
                .run(is_greeted)
                .await;
            dispatcher.handshakes.borrow_mut().remove(&number);
            match outcome {
                Ok(Some((permit, params))) => {
                    dispatcher.dispatch(
                        reader.detach(Vec::new()),
                        Backlog::default(),
                        permit,
                        params,
                    );
                }
                Ok(None) => {}
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {
                    dispatcher
                        .suspended_handshakes
                        .borrow_mut()
                        .push((reader.detach(Vec::new()), state));
                }
                Err(error) => {
                    let peer = reader.stream().peer_addr();
                    tracing::debug!(?peer, %error, "an NBD handshake failed");
                }
            }
            drop(task);
            dispatcher.handshake_ended.notify_all();
        });
    }

    /// Sends the connection to a thread, and holds its export until that thread is done with it.
    fn dispatch(
        self: &Rc<Self>,
        detached: DetachedConnection,
        backlog: Backlog,
        permit: ConnectionPermit,
        params: ExportParams,
    ) {
        let (hung_up, on_hung_up) = oneshot::channel();
        let [(drained, on_drained), (finished, on_finished), (release, released)] =
            [(); 3].map(|()| oneshot::channel());
        let signals = CloseSignals { hung_up, drained, finished, released };
        let (dispatcher, number, (suspend_sender, suspend)) =
            (self.clone(), self.next_number(), oneshot::channel());
        let active =
            ActiveConnection { export: permit.export.clone(), params, suspend: suspend_sender };
        self.active.borrow_mut().insert(number, active);
        let (stream, volume) = (detached.stream(), permit.export.volume.clone());
        let (index, thread) = self.choose_thread();
        metrics::CONNECTIONS.inc();
        let read_ahead = self.read_ahead_slots.try_acquire(1);
        let window_bytes = if read_ahead.is_some() { usize::MAX } else { SMALL_WINDOW_BYTES };
        self.gateway.0.connections.fetch_add(1, SeqCst);
        let incoming =
            NewConnection { detached, backlog, window_bytes, volume, params, signals, suspend };
        spawn(async move {
            // Bound whole, or the task would capture only the fields that it uses.
            let (permit, _read_ahead) = (permit, read_ahead);
            // If the thread has ended, the senders are dropped and nothing below waits.
            drop(thread.send(incoming).await);
            // Only a client without structured replies can be the kernel.
            let watch = (!params.structured).then(|| permit.export.watch_process(&permit.member));
            let close_reason = permit.export.track_connection(stream, on_hung_up, on_drained).await;
            let (close_reason, has_written) = close_reason.unwrap_or((CloseReason::Closed, false));
            drop(watch);
            let _ = on_finished.await;
            metrics::CONNECTIONS.dec();
            dispatcher.thread_loads.borrow_mut()[index] -= 1;
            dispatcher.active.borrow_mut().remove(&number);
            if has_written {
                permit.export.note_written(&permit.member);
            }
            permit.export.leave(permit.member, close_reason).await;
            dispatcher.gateway.0.connections.fetch_sub(1, SeqCst);
            drop(release);
        });
    }

    /// The thread with the fewest connections, round-robin among equals.
    fn choose_thread(&self) -> (usize, remote::Sender<NewConnection>) {
        let (threads, mut loads) = (lock(&self.gateway.0.threads), self.thread_loads.borrow_mut());
        loads.resize(threads.len(), 0);
        let turns = (0..threads.len()).map(|nth| (self.next_thread.get() + nth) % threads.len());
        let index = turns.min_by_key(|&index| loads[index]).expect("thread 0 has started");
        loads[index] += 1;
        self.next_thread.set(index + 1);
        (index, threads[index].clone())
    }
}
