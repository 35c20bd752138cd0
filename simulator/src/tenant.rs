//! The workload's operations on each volume: attach, detach, snapshot, clone, roll back and delete.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use cairn_client::{Content, Error};
use cairn_protocol::{
    control::{Code, MasterError},
    pb,
};
use cairn_reactor::{JoinHandle, random, sleep, spawn, timeout};
use fastrand::Rng;
use futures_util::future::try_join;

use crate::{
    holder::{self, Holder, HolderState},
    model::{
        Cut, History,
        cells::{self, PER_BLOCK},
    },
    operator::{Operator, retry},
    plan::{millis, pick},
    stats::Activity,
    upgrade::Target,
    world::{Violation, World, new_rng},
};

const VOLUMES_MAX: usize = 3;
const SNAPSHOTS_MAX: usize = 3;
const DETACH_TIMEOUT: Duration = Duration::from_secs(30);

/// The tenants of all volumes that exist.
pub struct Tenants {
    operator: Operator,
    /// Each task returns its `Tenant`, or `None` if it deleted the volume.
    tasks: RefCell<Vec<JoinHandle<Option<Tenant>>>>,
    alive: Cell<usize>,
    winding_down: Cell<bool>,
}

impl Tenants {
    pub async fn start(operator: &Operator) -> Rc<Self> {
        let tenants = Rc::new(Self {
            operator: operator.clone(),
            tasks: RefCell::default(),
            alive: Cell::new(0),
            winding_down: Cell::new(false),
        });
        let plan = &operator.world().plan;
        for _ in 0..plan.volumes {
            let blocks = new_rng().usize(if plan.overcommit { 300..600 } else { 8..100 });
            match Tenant::create(operator, blocks).await {
                Ok(tenant) => tenants.add(tenant),
                Err(violation) => operator.world().fail(violation),
            }
        }
        tenants
    }

    fn add(self: &Rc<Self>, tenant: Tenant) {
        self.alive.update(|alive| alive + 1);
        let tenants = self.clone();
        self.tasks.borrow_mut().push(spawn(async move {
            let ended = tenant.run(&tenants).await;
            ended.map_err(|violation| tenants.operator.world().fail(violation)).ok().flatten()
        }));
    }

    pub fn wind_down(&self) {
        self.winding_down.set(true);
    }

    /// Waits until every request has been answered, and returns the volumes that are left.
    pub async fn finish(&self) -> Vec<Tenant> {
        let mut left = Vec::new();
        let next = || self.tasks.borrow_mut().pop();
        while let Some(task) = next() {
            left.extend(task.await);
        }
        left
    }
}

/// The user of one volume. It runs random operations, and keeps the models of the volume and its
/// snapshots.
pub struct Tenant {
    operator: Operator,
    name: String,
    rng: Rng,
    history: Rc<RefCell<History>>,
    snapshots: Vec<(String, Cut)>,
    gateway: usize,
    holder: Option<Rc<Holder>>,
    /// The gateway that still has the attachment, even if its process has died.
    held_by: Option<usize>,
    /// A forced detach went unanswered, and may yet end any attachment.
    has_stray_detach: bool,
    /// Former holders that keep trying.
    deposed: Vec<Rc<Holder>>,
}

fn token() -> u64 {
    random().max(1)
}

fn lacks_domains(error: &MasterError) -> bool {
    error.code() == Some(Code::Invalid) && error.to_string().contains("failure domains")
}

impl Tenant {
    pub async fn create(operator: &Operator, blocks: usize) -> Result<Self, Violation> {
        let mut rng = new_rng();
        // Some volumes end in the midst of a block.
        let size = blocks * PER_BLOCK + pick(&mut rng, &[0, 0, 2]);
        let tenant = Self::new(operator, History::blank(size));
        let size_bytes = cells::start(size) as u64;
        let stripe_bytes: u32 = pick(&mut rng, &[4 << 10, 16 << 10, 64 << 10, 1 << 20]);
        let segment_bytes = (size_bytes / rng.u64(2..=5)).next_multiple_of(stripe_bytes.into());
        let redundancy = pick(&mut rng, &operator.world().plan.redundancies);
        let (name, redundancy) = (tenant.name.clone(), redundancy.to_owned());
        let create = pb::CreateVolume {
            name,
            size_bytes,
            segment_bytes,
            stripe_bytes,
            stripe_width: pick(&mut rng, &[1, 2, 4, 4]),
            redundancy,
            token: token(),
            ..Default::default()
        };
        // The nodes that a code needs may not have joined yet.
        let plain = pb::CreateVolume { redundancy: String::new(), ..create.clone() };
        let id = match operator.ask(create).await {
            Err(error) if lacks_domains(&error) => operator.require(plain).await?.id,
            result => result.map_err(|error| Violation::Refusal(format!("create: {error}")))?.id,
        };
        tracing::info!(tenant.name, size_bytes, segment_bytes, stripe_bytes, "created {id:x}");
        Ok(tenant)
    }

    fn new(operator: &Operator, history: History) -> Self {
        Self {
            operator: operator.clone(),
            name: format!("v{}", operator.world().tick()),
            rng: new_rng(),
            history: Rc::new(RefCell::new(history)),
            snapshots: Vec::new(),
            gateway: new_rng().usize(..2),
            holder: None,
            held_by: None,
            has_stray_detach: false,
            deposed: Vec::new(),
        }
    }

    fn world(&self) -> &World {
        self.operator.world()
    }

    fn record(&self, activity: Activity) {
        tracing::info!(self.name, "{activity:?}");
        self.world().count(activity);
    }

    async fn run(mut self, tenants: &Rc<Tenants>) -> Result<Option<Self>, Violation> {
        let interval = self.world().plan.fault_interval * pick(&mut self.rng, &[1, 2, 6]);
        loop {
            if !self.world().installed.is_previous(Target::Gateways) {
                self.stop_previous_gateways();
            }
            if !self.holder.as_ref().is_some_and(|holder| holder.volume.is_attached()) {
                self.attach().await?.start_work();
            }
            sleep(interval.mul_f64(self.rng.f64())).await;
            if tenants.winding_down.get() {
                break;
            }
            self.world().burst.notify_all();
            sleep(Duration::from_micros(self.rng.u64(..1000))).await;
            let snapshot = self.rng.choice(0..self.snapshots.len());
            let choice = self.rng.u8(..16);
            tracing::debug!(self.name, choice, "choosing an operation");
            match (choice, snapshot) {
                (0..4, _) if self.snapshots.len() < SNAPSHOTS_MAX => self.take_snapshot().await?,
                (0..5, Some(nth)) => self.delete_snapshot(nth).await?,
                (5, Some(nth)) => self.check_snapshot(nth).await?,
                (6, Some(nth)) => self.check_difference(nth).await?,
                (7..9, Some(nth)) => self.roll_back(nth).await?,
                (9..11, Some(nth)) if tenants.alive.get() < VOLUMES_MAX => {
                    tenants.add(self.clone_snapshot(nth).await?);
                }
                (11, _) => self.grow().await?,
                (12, _) => self.crash_gateway(),
                (13, _) => self.move_to_other_gateway(),
                (14, _) if tenants.alive.get() > 1 => {
                    tenants.alive.update(|alive| alive - 1);
                    self.stop_previous_gateways();
                    return self.delete().await.map(|()| None);
                }
                _ => {}
            }
            if self.world().plan.redundancies.len() > 1 && self.rng.u8(..4) == 0 {
                self.convert().await?;
            }
        }
        // The final checks need gateways that the cluster still admits once its level is raised.
        while self.world().installed.is_previous(Target::Gateways) {
            sleep(Duration::from_millis(100)).await;
        }
        self.stop_previous_gateways();
        for holder in self.holder.iter().chain(&self.deposed) {
            holder.finish_work().await;
        }
        self.deposed.drain(..).for_each(|holder| holder.process.kill());
        Ok(Some(self))
    }

    fn depose_holder(&mut self) {
        if let Some(holder) = self.holder.take() {
            holder.state.set(HolderState::Deposed);
            self.deposed.push(holder);
        }
    }

    fn fence(&self) {
        self.deposed.iter().for_each(|holder| holder.state.set(HolderState::Fenced));
        self.history.borrow_mut().fence(self.world().tick());
    }

    async fn attach(&mut self) -> Result<Rc<Holder>, Violation> {
        self.depose_holder();
        loop {
            let cluster = &self.operator.cluster;
            match Holder::attach(cluster, self.gateway, &self.name, &self.history).await? {
                Some(holder) => {
                    self.held_by.take_if(|held_by| *held_by == self.gateway);
                    self.check_was_free()?;
                    self.held_by = Some(self.gateway);
                    self.fence();
                    tracing::info!(self.name, self.gateway, "attached");
                    self.holder = Some(holder.clone());
                    return Ok(holder);
                }
                None => self.force_detach().await?,
            }
        }
    }

    /// Only a forced detach may take a volume from its holder, however long the holder is silent.
    fn check_was_free(&self) -> Result<(), Violation> {
        let Some(gateway) = self.held_by.filter(|_| !self.has_stray_detach) else { return Ok(()) };
        Err(Violation::Data(format!("{}: taken from gateway {gateway} without force", self.name)))
    }

    async fn force_detach(&mut self) -> Result<(), Violation> {
        self.depose_holder();
        let Operator { client, fabric, .. } = &self.operator;
        let attempts = Cell::new(0);
        // Time out, as the CLI does. Masters that were lost before they reached any disk may have
        // forgotten the detach's first step.
        let attempt = async || {
            attempts.update(|count| count + 1);
            let detached = timeout(DETACH_TIMEOUT, client.force_detach(fabric, &self.name)).await;
            detached.unwrap_or_else(|_| Err(Error::MastersUnreachable("timed out".into())))
        };
        retry("force_detach", attempt).await?;
        self.has_stray_detach |= attempts.get() > 1;
        self.held_by = None;
        self.fence();
        self.record(Activity::ForcedDetach);
        Ok(())
    }

    /// The next holder has the same name, so it can attach without force if no other is running.
    fn crash_gateway(&mut self) {
        self.holder.take().inspect(|holder| holder.process.kill());
        self.record(Activity::GatewayCrash);
    }

    fn stop_previous_gateways(&mut self) {
        let holder = self.holder.take_if(|holder| holder.is_previous);
        let deposed = self.deposed.extract_if(.., |holder| holder.is_previous);
        deposed.chain(holder).for_each(|holder| holder.process.kill());
    }

    fn move_to_other_gateway(&mut self) {
        if let Some(holder) = self.holder.as_ref().filter(|_| self.rng.bool()) {
            // Some pauses are long enough for the masters to mark the holder as down.
            let longest_ms = pick(&mut self.rng, &[1000, 1000, 8000]);
            holder.pause(millis(&mut self.rng, 1..longest_ms));
        }
        self.depose_holder();
        self.gateway ^= 1;
    }

    async fn take_snapshot(&mut self) -> Result<(), Violation> {
        let (Operator { client, fabric, .. }, began) = (&self.operator, self.world().tick());
        let name = format!("s{began}");
        match client.create_snapshot(fabric, &self.name, &name, None).await {
            Ok(_) => {}
            // The snapshot may have been committed despite the error.
            Err(Error::MastersUnreachable(_) | Error::SnapshotAbandoned(_) | Error::Refused(_)) => {
                let volume =
                    self.operator.require(pb::GetVolume { name: self.name.clone() }).await?;
                if volume.snapshots.iter().all(|snapshot| snapshot.name != name) {
                    return Ok(());
                }
            }
            Err(error) => return Err(holder::to_violation(&self.name, &error)),
        }
        self.snapshots.push((name, self.history.borrow().cut(began)));
        self.record(Activity::Snapshot);
        // Reading the snapshot now pins down its contents. A first read much later tests more.
        if self.rng.bool() { self.check_snapshot(self.snapshots.len() - 1).await } else { Ok(()) }
    }

    async fn check_snapshot(&mut self, nth: usize) -> Result<(), Violation> {
        let (world, Operator { client, fabric, .. }) = (self.operator.world(), &self.operator);
        let (name, cut) = &mut self.snapshots[nth];
        let name = format!("{}@{name}", self.name);
        let queue = retry("open", || client.open(&name)).await?.queue(fabric);
        for cells in holder::pieces(world, cut.cells()) {
            let read = holder::read(world, &queue, &cells).await;
            if let Some(bytes) = read.map_err(|error| holder::to_violation(&name, &error))? {
                let checked = cut.observe(cells, &bytes);
                checked.map_err(|what| Violation::Data(format!("{name}: {what}")))?;
            }
        }
        self.record(Activity::SnapshotRead);
        Ok(())
    }

    /// Checks the ranges that an incremental backup would skip, against a read of its base.
    async fn check_difference(&mut self, nth: usize) -> Result<(), Violation> {
        let (world, Operator { client, fabric, .. }) = (self.operator.world(), &self.operator);
        let [base, name] = [0, nth].map(|nth| format!("{}@{}", self.name, self.snapshots[nth].0));
        let base = retry("open", || client.open(&base)).await?.queue(fabric);
        let queue = retry("open", || client.open(&name)).await?.queue(fabric);
        for cells in holder::pieces(world, self.snapshots[0].1.cells()) {
            let (offset_bytes, length_bytes) = cells::span(&cells);
            let extents = queue.differences(base.volume(), offset_bytes, length_bytes);
            let (extents, bytes) =
                match try_join(extents, base.read(offset_bytes, length_bytes)).await {
                    Ok((extents, bytes)) => (extents, bytes.into_contiguous()),
                    Err(Error::Lost) if world.tolerates_loss.get() => continue,
                    Err(error) => return Err(holder::to_violation(&name, &error)),
                };
            for (cell, bytes) in cells::split(cells, &bytes) {
                let implied = match holder::content_of(&extents, cell) {
                    Some(Content::Unchanged) => bytes,
                    Some(Content::Zeros) => cells::content(None, cell),
                    Some(Content::Data) | None => continue,
                };
                let checked = self.snapshots[nth].1.observe(cell..cell + 1, implied);
                checked
                    .map_err(|what| Violation::Data(format!("{name}, by difference: {what}")))?;
            }
        }
        self.record(Activity::Difference);
        Ok(())
    }

    async fn delete_snapshot(&mut self, nth: usize) -> Result<(), Violation> {
        let (volume, (name, _)) = (self.name.clone(), self.snapshots.remove(nth));
        self.operator.require(pb::DeleteSnapshot { volume, name, token: token() }).await?;
        self.record(Activity::SnapshotDelete);
        Ok(())
    }

    /// Makes a call that needs the volume detached. It forces a detach, and does not wait for the
    /// holder.
    async fn call_detached<C>(&mut self, call: C) -> Result<(), Violation>
    where
        C: cairn_protocol::control::Call + Clone + std::fmt::Debug,
    {
        self.depose_holder();
        loop {
            match self.operator.ask(call.clone()).await {
                Ok(_) => return self.check_was_free(),
                Err(error) if error.code() == Some(Code::InUse) => {}
                Err(error) => return Err(Violation::Refusal(format!("{call:?}: {error}"))),
            }
            // A late duplicate of the call may have deleted the volume by now.
            if let Ok(volume) = self.operator.ask(pb::GetVolume { name: self.name.clone() }).await {
                let (volume, token) = (volume.id, token());
                let call = pb::Detach { volume, force: true, token, ..Default::default() };
                drop(self.operator.ask(call).await);
            }
            self.held_by = None;
        }
    }

    async fn roll_back(&mut self, nth: usize) -> Result<(), Violation> {
        let (volume, name) = (self.name.clone(), self.snapshots[nth].0.clone());
        self.call_detached(pb::Rollback { volume, name, token: token() }).await?;
        // Former holders keep the old history, since nothing that they still write may show.
        let mut history = self.snapshots[nth].1.to_history();
        history.grow(self.history.borrow().cells());
        self.history = Rc::new(RefCell::new(history));
        self.record(Activity::Rollback);
        Ok(())
    }

    async fn clone_snapshot(&self, nth: usize) -> Result<Self, Violation> {
        let (snapshot, cut) = &self.snapshots[nth];
        let clone = Self::new(&self.operator, cut.to_history());
        let (volume, snapshot, name) = (self.name.clone(), snapshot.clone(), clone.name.clone());
        let call = pb::CloneVolume { volume, snapshot, name, token: token() };
        let id = self.operator.require(call.clone()).await?.id;
        tracing::info!(?call, "created {id:x}");
        self.record(Activity::Clone);
        Ok(clone)
    }

    async fn grow(&mut self) -> Result<(), Violation> {
        let size = (self.history.borrow().cells() / PER_BLOCK + self.rng.usize(1..20)) * PER_BLOCK;
        let (name, size_bytes) = (self.name.clone(), cells::start(size) as u64);
        self.operator.require(pb::ResizeVolume { name, size_bytes }).await?;
        self.history.borrow_mut().grow(size);
        self.record(Activity::Resize);
        Ok(())
    }

    async fn convert(&mut self) -> Result<(), Violation> {
        let redundancy = pick(&mut self.rng, &self.operator.world().plan.redundancies);
        let (name, wanted) = (self.name.clone(), Some(redundancy.to_owned()));
        let call = pb::SetVolume { name, redundancy: wanted, token: token(), ..Default::default() };
        tracing::info!(self.name, redundancy, "converting");
        match self.operator.ask(call).await {
            Ok(_) => self.record(Activity::Convert),
            Err(error) if lacks_domains(&error) => {}
            Err(error) => return Err(Violation::Refusal(format!("convert: {error}"))),
        }
        Ok(())
    }

    pub async fn delete(mut self) -> Result<(), Violation> {
        self.call_detached(pb::DeleteVolume { name: self.name.clone(), token: token() }).await?;
        self.record(Activity::Delete);
        for holder in self.deposed.drain(..) {
            holder.finish_work().await;
            holder.process.kill();
        }
        Ok(())
    }

    /// Does a little more I/O, and returns as soon as all of it has been answered.
    pub async fn work_briefly(&mut self) -> Result<(), Violation> {
        let holder = self.attach().await?;
        holder.start_work();
        sleep(millis(&mut self.rng, 2..20)).await;
        holder.finish_work().await;
        Ok(())
    }

    /// Reads the volume, having first applied `change` to all of it, and every snapshot.
    pub async fn check_all(&mut self, change: Option<Activity>) -> Result<(), Violation> {
        let mut holder = self.holder.clone().filter(|_| self.rng.bool());
        loop {
            let holder = match holder.take() {
                Some(holder) => holder,
                None => self.attach().await?,
            };
            if holder.check_all(change).await? {
                break;
            }
        }
        for nth in 0..self.snapshots.len() {
            self.check_snapshot(nth).await?;
        }
        Ok(())
    }

    /// Deletes all snapshots, including those that were committed although their creation failed.
    pub async fn delete_snapshots(&mut self) -> Result<(), Violation> {
        self.snapshots.clear();
        let volume = self.operator.require(pb::GetVolume { name: self.name.clone() }).await?;
        for pb::SnapshotInfo { name, .. } in volume.snapshots {
            let volume = self.name.clone();
            self.operator.require(pb::DeleteSnapshot { volume, name, token: token() }).await?;
        }
        Ok(())
    }

    /// Accepts the loss of data. The contents are then unknown until they are overwritten.
    pub async fn accept_loss(&mut self) -> Result<(), Violation> {
        self.delete_snapshots().await?;
        self.operator.require(pb::AcceptLoss { name: self.name.clone() }).await?;
        self.record(Activity::AcceptLoss);
        // Only a write of a whole block replaces a lost one, and the last block may be partial.
        self.grow().await
    }
}
