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
use cairn_security::{Access, Census, Counted, Principal};

use super::{
    Config, Gateway, Suspended,
    exports::{Export, Exports, Membership, Unavailable},
    handshake::Handshake,
    line::{Inlet, Parcel},
    lock, metrics,
    peer::{Ending, Extensions, Peer},
    request::Terms,
    saved::Negotiation,
    transmission::{Backlog, Handover, Milestones, SuspendReply},
};

/// Beyond this the oldest handshake is closed, so that idle peers cannot keep others out.
const HANDSHAKES_MAX: usize = 256;
const HANDSHAKE_TASKS_MAX: usize = 2 * HANDSHAKES_MAX;
/// Only this many connections read far ahead, which takes 256 KiB each.
const ROOMY_MAX: usize = 32;
const NARROW_WINDOW_BYTES: usize = 32 << 10;
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// The dispatcher's input, which it handles in order.
pub enum Event {
    Accepted(DetachedStream),
    Restore(Suspended),
    /// No event may follow this one.
    Suspend(oneshot::Sender<Suspended>),
}

/// The gateway's state on thread 0: handshakes, exports and the limits on connections.
pub struct Desk {
    gateway: Gateway,
    pub exports: Exports,
    seats: Semaphore,
    census: Census,
    roomy: Semaphore,
    /// Numbers the connections in order of arrival.
    arrivals: Cell<u64>,
    handshakes: RefCell<BTreeMap<u64, (Stream, Interrupt)>>,
    /// The task of a closed handshake goes on for as long as it waits for the masters.
    handshake_tasks: Semaphore,
    handshake_ended: Notify,
    suspended_handshakes: RefCell<Vec<(Parcel, Negotiation)>>,
    /// The connections that are past their handshake.
    served: RefCell<BTreeMap<u64, Served>>,
    /// How many connections each thread serves.
    loads: RefCell<Vec<usize>>,
    next_worker: Cell<usize>,
    quiet_until: Cell<Instant>,
}

/// An admitted connection's export, and its share of the gateway's connection limits.
pub struct Seat {
    pub export: Rc<Export>,
    pub member: Membership,
    /// Counts against the limit for each credential, if the client used TLS.
    _counted: Option<Counted>,
    /// A restored connection may be beyond the limit.
    _permit: Option<Permit>,
}

/// What the dispatcher needs to suspend a connection.
struct Served {
    export: Rc<Export>,
    terms: Terms,
    suspend: oneshot::Sender<SuspendReply>,
}

pub async fn run(gateway: Gateway, fabric: Fabric, mut events: remote::Receiver<Event>) {
    let desk = Rc::new(Desk {
        exports: Exports::new(gateway.0.client.clone(), fabric),
        seats: Semaphore::new(gateway.0.config.connections_max),
        census: Census::default(),
        roomy: Semaphore::new(ROOMY_MAX),
        gateway,
        arrivals: Cell::new(0),
        handshakes: RefCell::default(),
        handshake_tasks: Semaphore::new(HANDSHAKE_TASKS_MAX),
        handshake_ended: Notify::new(),
        suspended_handshakes: RefCell::default(),
        served: RefCell::default(),
        loads: RefCell::default(),
        next_worker: Cell::new(0),
        quiet_until: Cell::new(now()),
    });
    while let Some(event) = events.recv().await {
        match event {
            Event::Accepted(stream) => {
                let mut reader = Reader::new(&stream.attach());
                reader.limit_window(0);
                desk.start_handshake(Inlet::new(reader), None).await;
            }
            Event::Restore(suspended) => desk.restore(suspended).await,
            Event::Suspend(reply) => desk.suspend(reply).await,
        }
    }
}

impl Desk {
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

    pub async fn seat(
        &self,
        client: Option<&Principal>,
        peer: Peer,
        name: &str,
    ) -> Result<Seat, Unavailable> {
        let (access, seats) = (self.access(client, name).await?, self.config().connections_max);
        let permit = self.seats.try_acquire(1).ok_or(Unavailable::Crowded(seats))?;
        let count = |client: &Principal| {
            let counted = self.census.enter(client.id, seats.div_ceil(2));
            counted.ok_or_else(|| Unavailable::Greedy(client.to_string()))
        };
        let counted = client.map(count).transpose()?;
        let (export, member) = match access {
            Access::Write => self.exports.acquire(name, peer).await?,
            _ => self.exports.open(name).await?,
        };
        // The name may have passed to another volume meanwhile.
        if let Err(refusal) = self.access_to(client, &export.volume) {
            export.leave(member, Ending::Unused).await;
            return Err(refusal);
        }
        Ok(Seat { export, member, _counted: counted, _permit: Some(permit) })
    }

    /// Logs missing or failed TLS, rate-limited so that unauthenticated peers cannot fill the log.
    pub fn report_refusal(&self, error: &std::io::Error) {
        if now() >= self.quiet_until.get() {
            self.quiet_until.set(now() + WARNING_INTERVAL);
            tracing::warn!("refusing an NBD client: {}", cairn_security::explain(error));
        }
    }

    fn next_number(&self) -> u64 {
        self.arrivals.replace(self.arrivals.get() + 1)
    }

    /// A `state` resumes a handshake that began before a reload, so the greeting has been sent.
    async fn start_handshake(self: &Rc<Self>, mut reader: Inlet, state: Option<Negotiation>) {
        let task = self.handshake_tasks.acquire(1).await;
        let (desk, number, interrupt) = (self.clone(), self.next_number(), Interrupt::default());
        let mut handshakes = self.handshakes.borrow_mut();
        handshakes.insert(number, (reader.stream().clone(), interrupt.clone()));
        if handshakes.len() > HANDSHAKES_MAX
            && let Some((_, (oldest, _))) = handshakes.pop_first()
        {
            oldest.shutdown();
        }
        spawn(async move {
            let (is_greeted, mut state) = (state.is_some(), state.unwrap_or_default());
            let outcome =
                Handshake::new(&desk, &mut reader, &mut state, interrupt).run(is_greeted).await;
            desk.handshakes.borrow_mut().remove(&number);
            match outcome {
                Ok(Some((seat, terms))) => {
                    desk.dispatch(reader.detach(Vec::new()), Backlog::default(), seat, terms);
                }
                Ok(None) => {}
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {
                    desk.suspended_handshakes.borrow_mut().push((reader.detach(Vec::new()), state));
                }
                Err(error) => {
                    let peer = reader.stream().peer_addr();
                    tracing::debug!(?peer, %error, "an NBD handshake failed");
                }
            }
            drop(task);
            desk.handshake_ended.notify_all();
        });
    }

    /// Sends the connection to a thread, and holds its export until that thread is done with it.
    fn dispatch(self: &Rc<Self>, parcel: Parcel, backlog: Backlog, seat: Seat, terms: Terms) {
        let (hung_up, on_hung_up) = oneshot::channel();
        let [(settled, on_settled), (finished, on_finished), (release, released)] =
            [(); 3].map(|()| oneshot::channel());
        let milestones = Milestones { hung_up, settled, finished, released };
        let (desk, number, (ask, suspend)) = (self.clone(), self.next_number(), oneshot::channel());
        let served = Served { export: seat.export.clone(), terms, suspend: ask };
        self.served.borrow_mut().insert(number, served);
        let (followed, volume) = (parcel.stream(), seat.export.volume.clone());
        let (index, worker) = self.choose_worker();
        metrics::CONNECTIONS.inc();
        let roomy = self.roomy.try_acquire(1);
        let window_bytes = if roomy.is_some() { usize::MAX } else { NARROW_WINDOW_BYTES };
        self.gateway.0.connections.fetch_add(1, SeqCst);
        let handover =
            Handover { parcel, backlog, window_bytes, volume, terms, milestones, suspend };
        spawn(async move {
            // Bound whole, or the task would capture only the fields that it uses.
            let (seat, _roomy) = (seat, roomy);
            // If the thread has ended, the senders are dropped and nothing below waits.
            drop(worker.send(handover).await);
            // Only a client without structured replies can be the kernel.
            let watch = (!terms.structured).then(|| seat.export.watch_process(&seat.member));
            let ending = seat.export.follow(followed, on_hung_up, on_settled).await;
            let (ending, has_written) = ending.unwrap_or((Ending::Closed, false));
            drop(watch);
            let _ = on_finished.await;
            metrics::CONNECTIONS.dec();
            desk.loads.borrow_mut()[index] -= 1;
            desk.served.borrow_mut().remove(&number);
            if has_written {
                seat.export.note_written(&seat.member);
            }
            seat.export.leave(seat.member, ending).await;
            desk.gateway.0.connections.fetch_sub(1, SeqCst);
            drop(release);
        });
    }

    /// The thread with the fewest connections, round-robin among equals.
    fn choose_worker(&self) -> (usize, remote::Sender<Handover>) {
        let (workers, mut loads) = (lock(&self.gateway.0.workers), self.loads.borrow_mut());
        loads.resize(workers.len(), 0);
        let turns = (0..workers.len()).map(|nth| (self.next_worker.get() + nth) % workers.len());
        let index = turns.min_by_key(|&index| loads[index]).expect("thread 0 has started");
        loads[index] += 1;
        self.next_worker.set(index + 1);
        (index, workers[index].clone())
    }
}
