//! A gateway that has a volume attached, and its I/O tasks, which issue all writes and most reads.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    rc::Rc,
    time::Duration,
};

use cairn_client::{Client, Config, Content, Error, Extent, Place, Queue, Volume};
use cairn_fabric::FabricNode;
use cairn_protocol::control::Code;
use cairn_reactor::{JoinHandle, sim::Process, sleep, spawn, timeout};
use cairn_security::{Access, Principal, Role};
use fastrand::Rng;
use futures_util::future::join_all;

use crate::{
    cluster::{self, Cluster},
    model::{
        Change, History, Tick,
        cells::{self, PER_BLOCK},
    },
    operator::{RETRY_PAUSE, retry},
    plan::{millis, pick},
    stats::Activity,
    upgrade::Target,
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
    pub volume: Volume,
    /// The process runs the previous release.
    pub is_previous: bool,
    history: Rc<RefCell<History>>,
    pub state: Cell<HolderState>,
    /// A queue for each thread, with the tick that identifies the queue in the model.
    queues: Vec<(Queue, Tick)>,
    hot_blocks: [usize; HOT_BLOCKS],
    stopping: Cell<bool>,
    io_tasks: RefCell<Vec<JoinHandle<()>>>,
}

/// Reads some cells. Returns `None` if they are lost and the plan allows that.
pub async fn read(
    world: &World,
    queue: &Queue,
    cells: &Range<usize>,
) -> Result<Option<cairn_reactor::Buf>, Error> {
    let (offset_bytes, length_bytes) = cells::span(cells);
    match queue.read(offset_bytes, length_bytes).await {
        Err(Error::Lost) if world.tolerates_loss.get() => {
            world.count(Activity::FailedRead);
            Ok(None)
        }
        result => result.map(|data| Some(data.into_contiguous())),
    }
}

pub fn content_of(extents: &[Extent], cell: usize) -> Option<Content> {
    let at = cells::start(cell) as u64;
    extents.iter().find(|e| (e.offset_bytes..e.end_bytes()).contains(&at)).map(|e| e.content)
}

pub fn to_violation(name: &str, error: &Error) -> Violation {
    let kind = if *error == Error::Lost { Violation::Data } else { Violation::Refusal };
    kind(format!("{name}: {error}"))
}

/// Splits a volume into ranges to read. They are short if data may be lost, so that one lost block
/// fails the check of only a few others.
pub fn pieces(world: &World, cells: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let step = if world.tolerates_loss.get() { 8 } else { 64 } * PER_BLOCK;
    (0..cells).step_by(step).map(move |start| start..cells.min(start + step))
}

impl Holder {
    /// Starts a gateway's process and attaches the volume, or returns `None` if another holds it.
    pub async fn attach(
        cluster: &Rc<Cluster>,
        gateway: usize,
        name: &str,
        history: &Rc<RefCell<History>>,
    ) -> Result<Option<Rc<Self>>, Violation> {
        let (mut rng, host) = (new_rng(), &cluster.gateways[gateway]);
        let holder = format!("{}-{name}", host.name());
        let process = host.start(&holder, rng.usize(1..=2));
        let client = Principal::new(Role::Client, &holder).with_volume(name, Access::Write);
        let installed = &cluster.world.installed;
        let masters =
            installed.masters(Target::Gateways, cluster.masters.handle_for(host, &client));
        let levels = installed.release(Target::Gateways).levels();
        let is_previous = installed.is_previous(Target::Gateways);
        // Without a lock, a holder must wait until the masters see that the earlier process of its
        // name is down.
        let place = Place { lock: rng.u64(..8).min(1), origin: 0 };
        let (name, own) = (name.to_owned(), process.clone());
        let protection = cluster.world.plan.fabric.protection;
        let attached = process.spawn(async move {
            let masters = cluster::join(&masters).await;
            let cluster_level = masters.level().clone();
            let config = cairn_fabric::Config {
                levels,
                cluster_level,
                protection,
                ..cluster::client_fabric(client)
            };
            let fabrics = FabricNode::new(masters.cluster(), own.handles(), config);
            let client = Client::new(Config::new(holder), masters).at(place);
            spawn(client.heartbeat());
            let (fabric, volume) = (fabrics.fabric(0), retry("open", || client.open(&name)).await?);
            let attach = async || loop {
                match volume.attach(&fabric).await {
                    Err(Error::InUse(_)) => return Ok(false),
                    // Below level 2, the refusal lasts while an earlier process of this name runs.
                    Err(Error::Refused(error)) if error.to_string().contains("another process") => {
                        return Ok(false);
                    }
                    // A late duplicate of an earlier call has already ended this attachment.
                    Err(Error::Detached) => {}
                    Err(Error::Refused(error)) if error.code() == Some(Code::Stale) => {}
                    result => return result.map(|()| true),
                }
                sleep(RETRY_PAUSE).await;
            };
            if !retry("attach", attach).await? {
                return Ok(None);
            }
            let mut queues = vec![volume.queue(&fabric)];
            if own.handles().len() > 1 {
                let volume = volume.clone();
                queues.push(own.spawn_on(1, async move { volume.queue(&fabrics.fabric(1)) }).await);
            }
            Ok(Some((volume, queues)))
        });
        installed.starting_gateways.update(|count| count + usize::from(is_previous));
        let attached = attached.await;
        installed.starting_gateways.update(|count| count - usize::from(is_previous));
        let Some((volume, queues)) = attached? else {
            process.kill();
            return Ok(None);
        };
        let blocks = history.borrow().cells() / PER_BLOCK;
        Ok(Some(Rc::new(Self {
            cluster: cluster.clone(),
            process,
            volume,
            is_previous,
            history: history.clone(),
            state: Cell::new(HolderState::Current),
            queues: queues.into_iter().map(|queue| (queue, cluster.world.tick())).collect(),
            hot_blocks: std::array::from_fn(|_| rng.usize(..blocks)),
            stopping: Cell::new(false),
            io_tasks: RefCell::default(),
        })))
    }

    fn world(&self) -> &World {
        &self.cluster.world
    }

    pub fn start_work(self: &Rc<Self>) {
        let mut rng = new_rng();
        self.stopping.set(false);
        let tasks = (0..rng.usize(1..=4)).map(|nth| {
            let (holder, thread) = (self.clone(), nth % self.queues.len());
            self.process.spawn_on(thread, async move {
                if let Err(violation) = holder.work(thread).await {
                    holder.world().fail(violation);
                }
            })
        });
        self.io_tasks.replace(tasks.collect());
    }

    /// Waits for every request in flight to be answered.
    pub async fn finish_work(&self) {
        self.stopping.set(true);
        self.world().burst.notify_all();
        join_all(self.io_tasks.take()).await;
    }

    async fn work(&self, thread: usize) -> Result<(), Violation> {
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
                    0..11 => self.change(thread, Activity::Write, cells).await?,
                    11 => self.change(thread, Activity::Zero, cells).await?,
                    12 => self.change(thread, Activity::Trim, cells).await?,
                    13 => self.check_holes(thread, cells).await?,
                    _ => self.check(thread, cells).await?,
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
        start..size.min(start + length)
    }

    /// Checks that the error has a cause, and returns whether the holder can go on.
    fn check_error(&self, error: &Error) -> Result<bool, Violation> {
        let replaced = self.state.get() > HolderState::Current;
        match error {
            Error::Detached | Error::Deleted if replaced => {
                self.world().count(Activity::OldHolderRefused);
                Ok(false)
            }
            Error::Detached if self.cluster.masters.was_unreliable() => Ok(false),
            Error::Lost if self.world().tolerates_loss.get() => Ok(true),
            // The volume has grown, but the holder has not yet learned that from the masters.
            Error::OutOfRange { .. } if self.is_behind() => Ok(true),
            _ => Err(to_violation(self.volume.name(), error)),
        }
    }

    fn is_behind(&self) -> bool {
        self.volume.size_bytes() < cells::start(self.history.borrow().cells()) as u64
    }

    async fn change(
        &self,
        thread: usize,
        kind: Activity,
        cells: Range<usize>,
    ) -> Result<bool, Violation> {
        let (world, name, (queue, id)) = (self.world(), self.volume.name(), &self.queues[thread]);
        let ((offset_bytes, length_bytes), began) = (cells::span(&cells), world.tick());
        let mut promised = cells.clone();
        if kind == Activity::Trim && world.plan.overcommit {
            let start = cells.start.next_multiple_of(PER_BLOCK).min(cells.end);
            promised = start..start.max(cells.end / PER_BLOCK * PER_BLOCK);
        }
        let change = Change { cells, promised, zeros: kind != Activity::Write, queue: *id, began };
        let fenced = self.state.get() == HolderState::Fenced;
        if !fenced {
            self.history.borrow_mut().begin(&change);
        }
        tracing::debug!(name, offset_bytes, length_bytes, "{kind:?} {began} begins");
        let result = match kind {
            Activity::Write => {
                queue.write(offset_bytes, cells::payload(began, change.cells.clone())).await
            }
            Activity::Zero => queue.zero(offset_bytes, length_bytes).await,
            _ => queue.trim(offset_bytes, length_bytes).await,
        };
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
                if error != Error::Detached {
                    history.settle(&change, world.tick());
                }
                drop(history);
                return self.check_error(&error);
            }
        }
        Ok(true)
    }

    async fn check(&self, thread: usize, cells: Range<usize>) -> Result<bool, Violation> {
        let began = self.world().tick();
        match read(self.world(), &self.queues[thread].0, &cells).await {
            Ok(Some(bytes)) => self.observe(Activity::Read, cells, &bytes, began).map(|()| true),
            Ok(None) => Ok(true),
            Err(error) => self.check_error(&error),
        }
    }

    /// Checks each reported hole as a read of zeros.
    async fn check_holes(&self, thread: usize, cells: Range<usize>) -> Result<bool, Violation> {
        let ((offset_bytes, length_bytes), began) = (cells::span(&cells), self.world().tick());
        let extents = match self.queues[thread].0.extents(offset_bytes, length_bytes).await {
            Ok(extents) => extents,
            Err(error) => return self.check_error(&error),
        };
        for cell in cells {
            if content_of(&extents, cell) == Some(Content::Zeros) {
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
        checked.map_err(|what| Violation::Data(format!("{}: {what}", self.volume.name())))
    }

    /// Reads the whole volume, having first written or trimmed all of it if `change` says so.
    /// Returns false if the attachment ended meanwhile.
    pub async fn check_all(self: &Rc<Self>, change: Option<Activity>) -> Result<bool, Violation> {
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
