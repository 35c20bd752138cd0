//! The workload's operations on each volume: snapshot, clone, roll back and delete.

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
use cairn_reactor::{JoinHandle, sleep, spawn};
use fastrand::Rng;
use futures_util::future::try_join;

use crate::{
    attachment::Attachment,
    holder,
    io_path::IoPath,
    model::{
        Cut, History,
        cells::{self, PER_BLOCK},
    },
    operator::{Operator, retry, token},
    plan::{millis, pick},
    release::Target,
    stats::Activity,
    world::{Violation, World, new_rng},
};

const VOLUMES_MAX: usize = 3;
const SNAPSHOTS_MAX: usize = 3;

/// The tenants of all volumes that exist.
pub struct Tenants {
    operator: Operator,
    /// Each task returns its `Tenant`, or `None` if it deleted the volume.
    tasks: RefCell<Vec<JoinHandle<Option<Tenant>>>>,
    alive: Cell<usize>,
}

impl Tenants {
    pub async fn start(operator: &Operator) -> Rc<Self> {
        let (tasks, alive) = Default::default();
        let tenants = Rc::new(Self { operator: operator.clone(), tasks, alive });
        let plan = &operator.world().plan;
        for _ in 0..plan.volumes {
            let blocks = new_rng().usize(if plan.overcommit { 300..600 } else { 8..100 });
            if let Some(tenant) = operator.world().check(Tenant::create(operator, blocks).await) {
                tenants.add(tenant);
            }
        }
        tenants
    }

    fn add(self: &Rc<Self>, tenant: Tenant) {
        self.alive.update(|alive| alive + 1);
        let tenants = self.clone();
        let run = async move { tenants.operator.world().check(tenant.run(&tenants).await)? };
        self.tasks.borrow_mut().push(spawn(run));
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
    snapshots: Vec<(String, Cut)>,
    attachment: Attachment,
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
        let size_bytes = operator.world().plan.layout.offset_bytes(size);
        let stripe_bytes: u32 = pick(&mut rng, &[4 << 10, 16 << 10, 64 << 10, 1 << 20]);
        let segment_bytes = (size_bytes / rng.u64(2..=5)).next_multiple_of(stripe_bytes.into());
        let redundancy = pick(&mut rng, &operator.world().plan.redundancies);
        let create = pb::CreateVolume {
            name: tenant.name.clone(),
            size_bytes,
            segment_bytes,
            stripe_bytes,
            stripe_width: pick(&mut rng, &[1, 2, 4, 4]),
            redundancy: redundancy.to_owned(),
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
        let (name, rng) = (format!("v{}", operator.world().tick()), new_rng());
        let attachment = Attachment::new(operator, &name, history);
        Self { operator: operator.clone(), name, rng, snapshots: Vec::new(), attachment }
    }

    fn world(&self) -> &World {
        self.operator.world()
    }

    fn record(&self, activity: Activity) {
        self.world().record(&self.name, activity);
    }

    async fn run(mut self, tenants: &Rc<Tenants>) -> Result<Option<Self>, Violation> {
        let interval = self.world().plan.fault_interval * pick(&mut self.rng, &[1, 2, 6]);
        loop {
            if !self.world().installed.is_previous(Target::Gateways) {
                self.attachment.stop_previous_gateways();
            }
            if !self.attachment.holder.as_ref().is_some_and(|holder| holder.is_attached()) {
                self.attachment.attach().await?.start_work();
            }
            sleep(interval.mul_f64(self.rng.f64())).await;
            if !self.world().in_fault_phase.get() {
                break;
            }
            self.world().burst.notify_all();
            sleep(Duration::from_micros(self.rng.u64(..1000))).await;
            if self.world().plan.uses_nbd && self.rng.bool() {
                self.attachment.act_over_nbd(&mut self.rng).await?;
                continue;
            }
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
                (12, _) => self.attachment.crash_gateway(),
                (13, _) => self.attachment.move_to_other_gateway(&mut self.rng),
                (14, _) if tenants.alive.get() > 1 => {
                    tenants.alive.update(|alive| alive - 1);
                    self.attachment.stop_previous_gateways();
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
        self.attachment.stop_previous_gateways();
        for holder in self.attachment.holder.iter().chain(&self.attachment.deposed) {
            holder.finish_work().await;
        }
        self.attachment.deposed.drain(..).for_each(|holder| holder.process.kill());
        Ok(Some(self))
    }

    async fn take_snapshot(&mut self) -> Result<(), Violation> {
        let (Operator { client, fabric, .. }, began) = (&self.operator, self.world().tick());
        let name = format!("s{began}");
        match client.create_snapshot(fabric, &self.name, &name, None).await {
            Ok(_) => {}
            // The snapshot may have been committed despite the error.
            Err(Error::MastersUnreachable(_) | Error::SnapshotAbandoned(_) | Error::Refused(_)) => {
                let volume = self.operator.volume(&self.name).await?;
                if volume.snapshots.iter().all(|snapshot| snapshot.name != name) {
                    return Ok(());
                }
            }
            Err(error) => return Err(holder::to_violation(&self.name, &error)),
        }
        self.snapshots.push((name, self.attachment.history.borrow().cut(began)));
        self.record(Activity::Snapshot);
        // Reading the snapshot now pins down its contents. A first read much later tests more.
        if self.rng.bool() { self.check_snapshot(self.snapshots.len() - 1).await } else { Ok(()) }
    }

    async fn check_snapshot(&mut self, nth: usize) -> Result<(), Violation> {
        let (world, Operator { client, fabric, .. }) = (self.operator.world(), &self.operator);
        let (name, cut) = &mut self.snapshots[nth];
        let name = format!("{}@{name}", self.name);
        let path = IoPath::Native(retry("open", || client.open(&name)).await?.queue(fabric));
        for cells in holder::pieces(world, cut.cells()) {
            let read = holder::read(world, &path, &cells).await;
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
            let (offset_bytes, length_bytes) = world.plan.layout.span(&cells);
            let extents = queue.differences(base.volume(), offset_bytes, length_bytes);
            let (extents, bytes) =
                match try_join(extents, base.read(offset_bytes, length_bytes)).await {
                    Ok((extents, bytes)) => (extents, bytes.into_contiguous()),
                    Err(Error::Lost) if world.tolerates_loss.get() => continue,
                    Err(error) => return Err(holder::to_violation(&name, &error)),
                };
            for (cell, bytes) in cells::split(cells, &bytes) {
                let implied = match holder::content_of(world, &extents, cell) {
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

    async fn roll_back(&mut self, nth: usize) -> Result<(), Violation> {
        let (volume, name) = (self.name.clone(), self.snapshots[nth].0.clone());
        self.attachment.call_detached(pb::Rollback { volume, name, token: token() }).await?;
        // Former holders keep the old history, since nothing that they still write may show.
        let mut history = self.snapshots[nth].1.to_history();
        history.grow(self.attachment.history.borrow().cells());
        self.attachment.history = Rc::new(RefCell::new(history));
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
        let size = (self.attachment.history.borrow().cells() / PER_BLOCK + self.rng.usize(1..20))
            * PER_BLOCK;
        let (name, size_bytes) = (self.name.clone(), self.world().plan.layout.offset_bytes(size));
        self.operator.require(pb::ResizeVolume { name, size_bytes }).await?;
        self.attachment.history.borrow_mut().grow(size);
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
        self.attachment
            .call_detached(pb::DeleteVolume { name: self.name.clone(), token: token() })
            .await?;
        self.record(Activity::Delete);
        for holder in self.attachment.deposed.drain(..) {
            holder.finish_work().await;
            holder.process.kill();
        }
        Ok(())
    }

    /// Does a little more I/O, and returns as soon as all of it has been answered.
    pub async fn work_briefly(&mut self) -> Result<(), Violation> {
        let holder = self.attachment.attach().await?;
        holder.start_work();
        sleep(millis(&mut self.rng, 2..20)).await;
        holder.finish_work().await;
        Ok(())
    }

    /// Reads the volume, having first applied `change` to all of it, and every snapshot.
    pub async fn check_all(&mut self, change: Option<Activity>) -> Result<(), Violation> {
        let mut holder = self.attachment.holder.clone().filter(|_| self.rng.bool());
        loop {
            let holder = match holder.take() {
                Some(holder) => holder,
                None => self.attachment.attach().await?,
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
        let volume = self.operator.volume(&self.name).await?;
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
