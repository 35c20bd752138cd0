//! A queue of requests, whose reactor runs within the program's calls.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::{BTreeMap, VecDeque},
    ffi::{CString, c_char, c_int, c_void},
    mem::MaybeUninit,
    os::fd::{AsRawFd, RawFd},
    ptr,
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use cairn_client::Change;
use cairn_fabric::Fabric;
use cairn_reactor::{EmbeddedReactor, Spin, spawn};

use crate::{
    buffers::ReadBuffers,
    cluster::Cluster,
    error::{Error, Result, errno_of},
    volume::{Volume, VolumeQueue},
};

/// `CAIRN_DEPTH_MAX`.
const DEPTH_MAX: usize = 65_536;
/// With more requests in flight, one wake-up serves several, and polling only takes CPU time.
const SPIN_DEPTH_MAX: usize = 4;

pub enum Request {
    Read(ReadBuffers),
    Change(Change),
    Flush,
}

/// `cairn_completion`.
#[repr(C)]
pub struct Completion {
    context: *mut c_void,
    message: *const c_char,
    result: c_int,
}

/// `cairn_queue`.
pub struct Queue {
    /// The one field that another thread may read.
    thread: u64,
    state: RefCell<QueueState>,
}

/// A number that no other thread has had, unlike a `pthread_t`.
fn thread_number() -> u64 {
    static ISSUED: AtomicU64 = AtomicU64::new(0);
    thread_local! {
        static NUMBER: Cell<u64> = const { Cell::new(0) };
    }
    NUMBER.with(|number| {
        if number.get() == 0 {
            number.set(ISSUED.fetch_add(1, Relaxed) + 1);
        }
        number.get()
    })
}

impl Queue {
    pub fn new(cluster: &Cluster, depth: usize, spin: Spin) -> Result<Self> {
        if !(1..=DEPTH_MAX).contains(&depth) {
            return Err(Error::invalid(format_args!("a depth is 1 to {DEPTH_MAX}, not {depth}")));
        }
        let mut reactor = EmbeddedReactor::new(spin, cluster.driver)?;
        let state = QueueState {
            fabric: reactor.enter(|| cluster.connection.start_fabric()),
            reactor,
            volumes: BTreeMap::new(),
            finished: Rc::default(),
            messages: Vec::new(),
            outstanding: 0,
            depth,
            spin,
            cluster: cluster.clone(),
        };
        Ok(Self { thread: thread_number(), state: RefCell::new(state) })
    }

    /// The state, if the caller may use it now.
    pub fn state(&self) -> Result<RefMut<'_, QueueState>> {
        if self.thread != thread_number() {
            let message = "a queue is only for the thread that created it; create one for each";
            return Err(Error::new(libc::EPERM, message));
        }
        let nested = |_| Error::new(libc::EDEADLK, "the queue is within another call");
        self.state.try_borrow_mut().map_err(nested)
    }
}

/// A request that has ended, with its context.
type Finished = (*mut c_void, Result<()>);

pub struct QueueState {
    /// By [`Volume::key`].
    volumes: BTreeMap<usize, Rc<VolumeQueue>>,
    fabric: Fabric,
    /// Dropped after the two above, so that its tasks hold the last references to their links.
    reactor: EmbeddedReactor,
    finished: Rc<RefCell<VecDeque<Finished>>>,
    /// What the completions of the latest wait point to.
    messages: Vec<CString>,
    /// The requests whose completions have not been returned.
    outstanding: usize,
    depth: usize,
    spin: Spin,
    cluster: Cluster,
}

impl QueueState {
    /// Calls `make` only if the queue has room.
    pub fn submit(
        &mut self,
        volume: &Volume,
        offset_bytes: u64,
        context: *mut c_void,
        make: impl FnOnce() -> Result<Request>,
    ) -> Result<()> {
        if !volume.cluster.is(&self.cluster) {
            return Err(Error::invalid("the queue and the volume are of different connections"));
        }
        if self.outstanding == self.depth {
            return Err(Error::new(libc::EAGAIN, "the queue is full; take completions first"));
        }
        let request = make()?;
        let is_change = matches!(request, Request::Change(_));
        volume.admit(is_change)?;
        let (target, finished) = (self.volume_queue(volume), self.finished.clone());
        self.outstanding += 1;
        target.note_start(is_change);
        let io = target.io.clone();
        let finish = move |result: std::result::Result<(), cairn_client::Error>| {
            target.note_end(is_change);
            finished.borrow_mut().push_back((context, result.map_err(Error::from)));
        };
        self.reactor.enter(|| match request {
            Request::Read(buffers) => drop(spawn(async move {
                let read = io.read(offset_bytes, buffers.length_bytes as u64).await;
                finish(read.map(|data| buffers.fill(&data)));
            })),
            Request::Change(change) => io.submit(offset_bytes, change, finish),
            Request::Flush => finish(Ok(())),
        });
        Ok(())
    }

    fn volume_queue(&mut self, volume: &Volume) -> Rc<VolumeQueue> {
        if let Some(known) = self.volumes.get(&volume.key()) {
            return known.clone();
        }
        self.volumes.retain(|_, other| !other.is_closed());
        let new = Rc::new(VolumeQueue::new(volume, &self.fabric));
        self.volumes.insert(volume.key(), new.clone());
        new
    }

    /// Fills the start of `room`, and returns how much of it.
    pub fn wait(
        &mut self,
        room: &mut [MaybeUninit<Completion>],
        wanted: usize,
        timeout: Option<Duration>,
    ) -> usize {
        let wanted = wanted.min(self.outstanding);
        let is_shallow = self.outstanding <= SPIN_DEPTH_MAX;
        self.reactor.set_spin(if is_shallow { self.spin } else { Spin::NEVER });
        self.reactor.run_until(timeout, || self.finished.borrow().len() >= wanted);
        self.messages.clear();
        let mut finished = self.finished.borrow_mut();
        let count = finished.len().min(room.len());
        for (slot, (context, outcome)) in room.iter_mut().zip(finished.drain(..count)) {
            let mut completion = Completion { context, message: ptr::null(), result: 0 };
            if let Err(Error { errno, message }) = outcome {
                self.messages.push(message);
                completion.message = self.messages.last().expect("just added").as_ptr();
                completion.result = -errno;
            }
            slot.write(completion);
        }
        self.outstanding -= count;
        if !finished.is_empty() {
            self.reactor.request_run();
        }
        count
    }

    pub fn descriptor(&mut self) -> Result<RawFd> {
        self.reactor.descriptor().map(|descriptor| descriptor.as_raw_fd()).map_err(|error| {
            Error::new(errno_of(&error), format_args!("cannot create a descriptor: {error}"))
        })
    }
}
