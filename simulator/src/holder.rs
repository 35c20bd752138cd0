//! A gateway that has a volume attached, and its I/O tasks, which issue all writes and most reads.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use cairn_client::{Content, Error, Extent, Place};
use cairn_masters_client::{NodeLifecycle, ServerRoles};
use cairn_reactor::{JoinHandle, sim::Process, sleep, spawn, timeout};
use fastrand::Rng;
use futures_util::future::join_all;

use crate::{
    cluster::{self, Cluster},
    io_path::{self, IoPath},
    model::{
        Change, History, Tick,
        cells::{self, Layout, PER_BLOCK},
    },
    nbd::Connection,
    plan::{HAND_OVER_LIMIT, millis, pick},
    release::Target,
    stats::Activity,
    world::{Violation, World, new_rng},
};

/// Half of all requests go to this many blocks, so that they often overlap.
const HOT_BLOCKS: usize = 6;

/// Whether a holder still has the attachment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HolderState {
    Current,
    /// A detach or another attach has begun. Requests may be refused, and reads may be stale.
    Deposed,
    /// None of the holder's changes can take effect any more.
    Fenced,
}

/// One gateway process with the volume attached. It checks each read against the volume's
/// `History`.
pub struct Holder {
    cluster: Rc<Cluster>,
    pub process: Process,
    lifecycle: Arc<NodeLifecycle>,
    volume: String,
    /// The socket of the gateway's NBD server, unless the I/O goes through the native client.
    pub socket: Option<PathBuf>,
    /// The process runs the previous release.
    pub is_previous: bool,
    history: Rc<RefCell<History>>,
    pub state: Cell<HolderState>,
    /// Each with the tick that identifies it in the model.
    paths: RefCell<Vec<(IoPath, Tick)>>,
    hot_blocks: [usize; HOT_BLOCKS],
    stopping: Cell<bool>,
    io_tasks: RefCell<Vec<JoinHandle<Option<()>>>>,
}

/// Reads some cells. Returns `None` if they are lost and the plan allows that.
pub async fn read(
    world: &World,
    path: &IoPath,
    cells: &Range<usize>,
) -> Result<Option<cairn_reactor::Buf>, Error> {
    match path.read(world.plan.layout.span(cells)).await {
        Err(Error::Lost) if world.tolerates_loss.get() => {
            world.count(Activity::FailedRead);
            Ok(None)
        }
        result => result.map(Some),
    }
}

pub fn content_of(world: &World, extents: &[Extent], cell: usize) -> Option<Content> {
    let at = world.plan.layout.offset_bytes(cell);
    extents.iter().find(|e| (e.offset_bytes..e.end_bytes()).contains(&at)).map(|e| e.content)
}

pub fn to_violation(name: &str, error: &Error) -> Violation {
    let kind = if *error == Error::Lost { Violation::Data } else { Violation::Refusal };
    kind(format!("{name}: {error}"))
}

/// Splits a volume into ranges to read. They are short if data may be lost, so that one lost block
/// fails the check of only a few others.
pub fn pieces(world: &World, cells: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let is_short = world.tolerates_loss.get() || world.plan.layout.has_gaps();
    let step = if is_short { Layout::GROUP_BLOCKS } else { 64 } * PER_BLOCK;
    (0..cells).step_by(step).map(move |start| start..cells.min(start + step))
}

/// The name under which a gateway holds a volume.
pub fn name_of(cluster: &Cluster, gateway: usize, volume: &str) -> String {
    format!("{}-{volume}", cluster.gateways[gateway].name())
}

impl Holder {
    /// Starts a gateway's process and attaches the volume, or returns `None` if it is refused
    /// until the operator acts.
    pub async fn attach(
        cluster: &Rc<Cluster>,
        gateway: usize,
        name: &str,
        over_nbd: bool,
        history: &Rc<RefCell<History>>,
    ) -> Result<Option<Rc<Self>>, Violation> {
        let (mut rng, holder) = (new_rng(), name_of(cluster, gateway, name));
        let process = cluster.gateways[gateway].start(&holder, rng.usize(1..=2));
        let installed = &cluster.world.installed;
        let is_previous = installed.is_previous(Target::Gateways);
        // Without a lock, a holder must wait until the masters see that the earlier process of its
        // name is down.
        let place = Place { lock: rng.u64(..8).min(1), origin: 0 };
        let (lifecycle, start) = cluster.start_client(&process, holder, name, place);
        let socket = over_nbd.then(|| PathBuf::from(format!("/run/{}", cluster.world.tick())));
        let (volume, own, own_socket) = (name.to_owned(), process.clone(), socket.clone());
        let attached = process.spawn(async move {
            let (client, fabrics) = start.await;
            match own_socket {
                Some(socket) => Ok(io_path::connect(&own, client, fabrics, &volume, &socket).await),
                None => io_path::attach(&own, client, fabrics, &volume).await,
            }
        });
        installed.starting_gateways.update(|count| count + usize::from(is_previous));
        let attached = attached.await;
        installed.starting_gateways.update(|count| count - usize::from(is_previous));
        let Some(paths) = attached? else {
            process.kill();
            return Ok(None);
        };
        let blocks = history.borrow().cells() / PER_BLOCK;
        Ok(Some(Rc::new(Self {
            cluster: cluster.clone(),
            process,
            lifecycle,
            volume: name.to_owned(),
            socket,
            is_previous,
            history: history.clone(),
            state: Cell::new(HolderState::Current),
            paths: RefCell::new(paths.into_iter().map(|it| (it, cluster.world.tick())).collect()),
            hot_blocks: std::array::from_fn(|_| rng.usize(..blocks)),
            stopping: Cell::new(false),
            io_tasks: RefCell::default(),
        })))
    }

    fn world(&self) -> &World {
        &self.cluster.world
    }

    fn path(&self, nth: usize) -> (IoPath, Tick) {
        self.paths.borrow()[nth].clone()
    }

    pub fn is_attached(&self) -> bool {
        self.paths.borrow().iter().all(|(path, _)| path.is_attached())
    }

    /// Closes some or all NBD connections amid their requests, and returns which.
    pub async fn disconnect(&self, all: bool) -> Vec<usize> {
        let (mut rng, count) = (new_rng(), self.paths.borrow().len());
        let chosen: Vec<_> = (0..count).filter(|_| all || rng.bool()).collect();
        let closes = chosen.iter().map(|&nth| {
            let ((path, _), is_orderly) = (self.path(nth), rng.u8(..3) == 0);
            self.process.spawn(async move { path.close(is_orderly).await })
        });
        join_all(closes).await;
        chosen
    }

    /// Replaces a closed NBD connection, whose changes must all have finished once the gateway
    /// admits the new one. Returns false if the gateway refuses.
    pub async fn reconnect(&self, nth: usize) -> bool {
        let (socket, name) = (self.socket.clone().expect("it uses NBD"), self.volume.clone());
        let opened = self.process.spawn(async move { Connection::open(&socket, &name).await });
        let Ok(connection) = opened.await else { return false };
        let (now, (_, closed)) = (self.world().tick(), self.path(nth));
        self.history.borrow_mut().fence_queue(closed, now);
        self.paths.borrow_mut()[nth] = (IoPath::Nbd(connection), now);
        self.world().burst.notify_all();
        true
    }

    /// Stops the process as SIGTERM does. A gateway has no work to hand over, and keeps its volume.
    pub async fn terminate(&self) {
        let (lifecycle, roles) = (self.lifecycle.clone(), ServerRoles::default());
        cluster::terminate(&self.process, lifecycle, roles, HAND_OVER_LIMIT).await;
    }

    pub fn start_work(self: &Rc<Self>) {
        let mut rng = new_rng();
        self.stopping.set(false);
        let tasks = (0..rng.usize(1..=4)).map(|nth| {
            let (holder, path) = (self.clone(), nth % self.paths.borrow().len());
            let thread = if self.socket.is_some() { 0 } else { path };
            self.process
                .spawn_on(thread, async move { holder.world().check(holder.work(path).await) })
        });
        self.io_tasks.replace(tasks.collect());
    }

    /// Waits for every request in flight to be answered.
    pub async fn finish_work(&self) {
        self.stopping.set(true);
        self.world().burst.notify_all();
        join_all(self.io_tasks.take()).await;
    }

    async fn work(&self, path: usize) -> Result<(), Violation> {
        let mut rng = new_rng();
        let mut cells = self.choose_cells(&mut rng);
        loop {
            for _ in 0..rng.u8(1..8) {
                if self.stopping.get() {
                    return Ok(());
                }
                // A change that takes effect twice shows only if another came in between.
                if rng.u8(..4) > 0 {
                    cells = self.choose_cells(&mut rng);
                }
                let cells = cells.clone();
                let can_go_on = match rng.u8(..20) {
                    0..11 => self.change(path, Activity::Write, cells).await?,
                    11 => self.change(path, Activity::Zero, cells).await?,
                    12 => self.change(path, Activity::Trim, cells).await?,
                    13 => self.check_holes(path, cells).await?,
                    14 if rng.u8(..6) == 0 => self.scan(path, cells.start / PER_BLOCK).await?,
                    _ => self.check(path, cells).await?,
                };
                if !can_go_on {
                    return Ok(());
                }
            }
            if !self.stopping.get() {
                let _idle = timeout(millis(&mut rng, 0..1500), self.world().burst.notified()).await;
            }
        }
    }

    fn choose_cells(&self, rng: &mut Rng) -> Range<usize> {
        let size = self.history.borrow().cells();
        let bulk = self.world().plan.overcommit && rng.bool();
        let blocks = if bulk { rng.usize(16..64) } else { pick(rng, &[1, 1, 1, 1, 1, 2, 3, 12]) };
        let first = match rng.bool() && !bulk {
            true => pick(rng, &self.hot_blocks),
            false => rng.usize(..size / PER_BLOCK),
        };
        let (mut start, mut length) = (first * PER_BLOCK, blocks * PER_BLOCK);
        if rng.u8(..3) == 0 {
            (start, length) = (start + rng.usize(..PER_BLOCK), length - rng.usize(..PER_BLOCK));
        }
        self.world().plan.layout.clip(start..size.min(start + length))
    }

    /// Checks that the error has a cause, and returns whether the holder can go on.
    fn check_error(&self, error: &Error) -> Result<bool, Violation> {
        let replaced = self.state.get() > HolderState::Current;
        match error {
            // Over NBD, a deleted volume looks like lost data.
            Error::Lost if replaced && self.socket.is_some() => Ok(false),
            // The client has closed this connection.
            Error::NotAttached if self.socket.is_some() => Ok(true),
            Error::Detached | Error::Deleted if replaced => {
                self.world().count(Activity::OldHolderRefused);
                Ok(false)
            }
            Error::Detached if self.cluster.masters.was_unreliable() => Ok(false),
            Error::Lost if self.world().tolerates_loss.get() => Ok(true),
            // The volume has grown, but the holder has not yet learned that from the masters.
            Error::OutOfRange { size_bytes, .. } if *size_bytes < self.size_bytes() => Ok(true),
            _ => Err(to_violation(&self.volume, error)),
        }
    }

    fn size_bytes(&self) -> u64 {
        self.world().plan.layout.offset_bytes(self.history.borrow().cells())
    }

    async fn change(
        &self,
        path: usize,
        kind: Activity,
        cells: Range<usize>,
    ) -> Result<bool, Violation> {
        let (world, name, (path, queue)) = (self.world(), &self.volume, self.path(path));
        let (span @ (offset_bytes, length_bytes), began) =
            (world.plan.layout.span(&cells), world.tick());
        let mut promised = cells.clone();
        if kind == Activity::Trim && world.plan.overcommit {
            let start = cells.start.next_multiple_of(PER_BLOCK).min(cells.end);
            promised = start..start.max(cells.end / PER_BLOCK * PER_BLOCK);
        }
        let change = Change { cells, promised, zeros: kind != Activity::Write, queue, began };
        let fenced = self.state.get() == HolderState::Fenced;
        if !fenced {
            self.history.borrow_mut().begin(&change);
        }
        tracing::debug!(name, offset_bytes, length_bytes, "{kind:?} {began} begins");
        let result = path.change(kind, &change, span).await;
        tracing::debug!(name, ?result, "{kind:?} {began} ends");
        let mut history = self.history.borrow_mut();
        match result {
            Ok(()) if fenced && kind == Activity::Write => {
                return Err(Violation::Data(format!("{name}: a former holder's write succeeded")));
            }
            // The client sends no request to zero a segment that it believes is unwritten.
            Ok(()) if fenced => {}
            Ok(()) => {
                history.acknowledge(&change, world.tick());
                world.count(kind);
            }
            Err(Error::NoSpace) if world.tolerates_no_space.get() && kind != Activity::Trim => {
                history.settle(&change, world.tick());
                world.count(Activity::NoSpace);
            }
            Err(error) => {
                if !matches!(error, Error::Detached | Error::NotAttached) {
                    history.settle(&change, world.tick());
                }
                drop(history);
                return self.check_error(&error);
            }
        }
        Ok(true)
    }

    /// Writes a range backwards and reads it again and again, so that its owner defragments it.
    async fn scan(&self, path: usize, block: usize) -> Result<bool, Violation> {
        let start = block * PER_BLOCK;
        let end = self.history.borrow().cells().min(start + 16 * PER_BLOCK);
        let cells = self.world().plan.layout.clip(start..end);
        for first in cells.clone().step_by(PER_BLOCK).rev() {
            if !self.change(path, Activity::Write, first..cells.end.min(first + PER_BLOCK)).await? {
                return Ok(false);
            }
        }
        for _ in 0..6 {
            if !self.check(path, cells.clone()).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn check(&self, path: usize, cells: Range<usize>) -> Result<bool, Violation> {
        let began = self.world().tick();
        match read(self.world(), &self.path(path).0, &cells).await {
            Ok(Some(bytes)) => self.observe(Activity::Read, cells, &bytes, began).map(|()| true),
            Ok(None) => Ok(true),
            Err(error) => self.check_error(&error),
        }
    }

    /// Checks each reported hole as a read of zeros.
    async fn check_holes(&self, path: usize, cells: Range<usize>) -> Result<bool, Violation> {
        let (IoPath::Native(queue), _) = self.path(path) else {
            return self.check(path, cells).await;
        };
        let ((offset_bytes, length_bytes), began) =
            (self.world().plan.layout.span(&cells), self.world().tick());
        let extents = match queue.extents(offset_bytes, length_bytes).await {
            Ok(extents) => extents,
            Err(error) => return self.check_error(&error),
        };
        for cell in cells {
            if content_of(self.world(), &extents, cell) == Some(Content::Zeros) {
                self.observe(Activity::Extents, cell..cell + 1, cells::content(None, cell), began)?;
            }
        }
        Ok(true)
    }

    fn observe(
        &self,
        activity: Activity,
        cells: Range<usize>,
        bytes: &[u8],
        began: Tick,
    ) -> Result<(), Violation> {
        if self.state.get() > HolderState::Current {
            return Ok(());
        }
        self.world().count(activity);
        let checked = self.history.borrow_mut().observe(cells, bytes, began..self.world().tick());
        checked.map_err(|what| Violation::Data(format!("{}: {what}", self.volume)))
    }

    /// Reads the whole volume, having first written or trimmed all of it if `change` says so.
    /// Returns false if the attachment ended meanwhile, or an NBD connection is from before a resize.
    pub async fn check_all(self: &Rc<Self>, change: Option<Activity>) -> Result<bool, Violation> {
        if matches!(self.path(0).0, IoPath::Nbd(it) if it.client.size_bytes < self.size_bytes()) {
            return Ok(false);
        }
        let holder = self.clone();
        let checking = async move {
            let size = holder.history.borrow().cells();
            for cells in pieces(holder.world(), size) {
                if let Some(kind) = change
                    && !holder.change(0, kind, cells.clone()).await?
                {
                    return Ok(false);
                }
                if !holder.check(0, cells).await? {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        self.process.spawn(checking).await
    }

    /// Makes the first change of a holder that stands by, which takes the attachment. Returns false
    /// if the hand-over was cancelled.
    pub async fn take_over(self: &Rc<Self>) -> Result<bool, Violation> {
        let holder = self.clone();
        self.process
            .spawn(async move { holder.change(0, Activity::Write, 0..PER_BLOCK).await })
            .await
    }

    /// Pauses the process, like a gateway that seems dead and then comes back.
    pub fn pause(&self, span: Duration) {
        let process = self.process.clone();
        process.pause();
        spawn(async move {
            sleep(span).await;
            process.resume();
        });
    }
}
