//! The dispatcher, on thread 0. It runs each connection's handshake, assigns the connection to a
//! thread, and holds its export until it closes.

mod suspend;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io::ErrorKind,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use cairn_reactor::{
    net::{DetachedStream, Interrupt, Reader, Stream},
    remote::{self, oneshot},
    spawn,
    sync::Semaphore,
};
use parking_lot::Mutex;

use super::{
    admission::{Admission, ConnectionPermit},
    exports::Export,
    handshake::Handshake,
    metrics,
    peer::CloseReason,
    request::ExportParams,
    saved::{HandshakeState, SuspendedGateway},
    stream::{DetachedConnection, StreamReader},
    transmission::{Backlog, CloseSignals, NewConnection, SuspendReply},
};

/// Beyond this the oldest handshake is closed, so that idle peers cannot keep others out.
const HANDSHAKES_MAX: usize = 256;
const HANDSHAKE_TASKS_MAX: usize = 2 * HANDSHAKES_MAX;
/// Only this many connections read far ahead, which takes 256 KiB each.
const READ_AHEAD_SLOTS: usize = 32;
const SMALL_WINDOW_BYTES: usize = 32 << 10;

/// The dispatcher's input, which it handles in order.
pub enum Event {
    Accepted(DetachedStream),
    Restore(SuspendedGateway),
    /// No event may follow this one.
    Suspend(oneshot::Sender<SuspendedGateway>),
}

/// The threads that serve connections, which the gateway starts and the dispatcher chooses among.
#[derive(Default)]
pub struct Threads {
    /// A queue of new connections for each thread that has started.
    pub queues: Mutex<Vec<remote::Sender<NewConnection>>>,
    /// Counts each connection from the end of its handshake until its volume has been released.
    pub connections: AtomicUsize,
}

/// The gateway's state on thread 0: its handshakes, and the connections that are past theirs.
pub struct Dispatcher {
    admission: Admission,
    threads: Arc<Threads>,
    read_ahead_slots: Semaphore,
    /// Numbers the connections in order of arrival.
    arrivals: Cell<u64>,
    handshakes: RefCell<BTreeMap<u64, (Stream, Interrupt)>>,
    /// The task of a closed handshake goes on for as long as it waits for the masters.
    handshake_tasks: Semaphore,
    suspended_handshakes: RefCell<Vec<(DetachedConnection, HandshakeState)>>,
    /// The connections that are past their handshake.
    active: RefCell<BTreeMap<u64, ActiveConnection>>,
    /// How many connections each thread serves.
    thread_loads: RefCell<Vec<usize>>,
    next_thread: Cell<usize>,
}

/// What the dispatcher needs to suspend a connection.
struct ActiveConnection {
    export: Rc<Export>,
    params: ExportParams,
    suspend: oneshot::Sender<SuspendReply>,
}

impl Dispatcher {
    pub fn new(admission: Admission, threads: Arc<Threads>) -> Rc<Self> {
        Rc::new(Self {
            admission,
            threads,
            read_ahead_slots: Semaphore::new(READ_AHEAD_SLOTS),
            arrivals: Cell::new(0),
            handshakes: RefCell::default(),
            handshake_tasks: Semaphore::new(HANDSHAKE_TASKS_MAX),
            suspended_handshakes: RefCell::default(),
            active: RefCell::default(),
            thread_loads: RefCell::default(),
            next_thread: Cell::new(0),
        })
    }

    pub async fn run(self: Rc<Self>, mut events: remote::Receiver<Event>) {
        while let Some(event) = events.recv().await {
            match event {
                Event::Accepted(stream) => {
                    let mut reader = Reader::new(&stream.attach());
                    reader.limit_window(0);
                    self.start_handshake(StreamReader::new(reader), None).await;
                }
                Event::Restore(suspended) => self.restore(suspended).await,
                Event::Suspend(reply) => self.suspend(reply).await,
            }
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
        let (this, number, interrupt) = (self.clone(), self.next_number(), Interrupt::default());
        let mut handshakes = self.handshakes.borrow_mut();
        handshakes.insert(number, (reader.stream().clone(), interrupt.clone()));
        if handshakes.len() > HANDSHAKES_MAX
            && let Some((_, (oldest, _))) = handshakes.pop_first()
        {
            oldest.shutdown();
        }
        spawn(async move {
            let (is_greeted, mut state) = (state.is_some(), state.unwrap_or_default());
            let handshake = Handshake::new(&this.admission, &mut reader, &mut state, interrupt);
            let outcome = handshake.run(is_greeted).await;
            this.handshakes.borrow_mut().remove(&number);
            match outcome {
                Ok(Some(permit)) => {
                    this.dispatch(reader.detach(Vec::new()), Backlog::default(), permit)
                }
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {
                    this.suspended_handshakes.borrow_mut().push((reader.detach(Vec::new()), state));
                }
                Err(error) => {
                    let peer = reader.stream().peer_addr();
                    tracing::debug!(?peer, %error, "an NBD handshake failed");
                }
            }
            drop(task);
        });
    }

    /// Sends the connection to a thread, and holds its export until that thread is done with it.
    fn dispatch(
        self: &Rc<Self>,
        detached: DetachedConnection,
        backlog: Backlog,
        permit: ConnectionPermit,
    ) {
        let (hung_up, on_hung_up) = oneshot::channel();
        let [(drained, on_drained), (finished, on_finished), (release, released)] =
            [(); 3].map(|()| oneshot::channel());
        let signals = CloseSignals { hung_up, drained, finished, released };
        let (this, number, params) = (self.clone(), self.next_number(), permit.params);
        let (export, stream) = (permit.member.export.clone(), detached.stream());
        let (volume, (suspend_sender, suspend)) = (export.volume.clone(), oneshot::channel());
        let active = ActiveConnection { export, params, suspend: suspend_sender };
        self.active.borrow_mut().insert(number, active);
        let (index, thread) = self.choose_thread();
        metrics::CONNECTIONS.inc();
        let read_ahead = self.read_ahead_slots.try_acquire(1);
        let window_bytes = if read_ahead.is_some() { usize::MAX } else { SMALL_WINDOW_BYTES };
        self.threads.connections.fetch_add(1, SeqCst);
        let incoming =
            NewConnection { detached, backlog, window_bytes, volume, params, signals, suspend };
        spawn(async move {
            // Bound whole, or the task would capture only the fields that it uses.
            let (permit, _read_ahead) = (permit, read_ahead);
            // If the thread has ended, the senders are dropped and nothing below waits.
            drop(thread.send(incoming).await);
            // Only a client without structured replies can be the kernel.
            let watch = (!params.structured).then(|| permit.member.watch_process());
            let closed =
                permit.member.export.track_connection(stream, on_hung_up, on_drained).await;
            let (close_reason, has_written) = closed.unwrap_or((CloseReason::Closed, false));
            drop(watch);
            let _ = on_finished.await;
            metrics::CONNECTIONS.dec();
            this.thread_loads.borrow_mut()[index] -= 1;
            this.active.borrow_mut().remove(&number);
            if has_written {
                permit.member.note_written();
            }
            permit.member.leave(close_reason).await;
            this.threads.connections.fetch_sub(1, SeqCst);
            drop(release);
        });
    }

    /// The thread with the fewest connections, round-robin among equals.
    fn choose_thread(&self) -> (usize, remote::Sender<NewConnection>) {
        let (threads, mut loads) = (self.threads.queues.lock(), self.thread_loads.borrow_mut());
        loads.resize(threads.len(), 0);
        let turns = (0..threads.len()).map(|nth| (self.next_thread.get() + nth) % threads.len());
        let index = turns.min_by_key(|&index| loads[index]).expect("thread 0 has started");
        loads[index] += 1;
        self.next_thread.set(index + 1);
        (index, threads[index].clone())
    }
}
