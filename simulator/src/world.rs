//! What every part of one run shares: the plan, the stats, the first violation and a logical clock.

use std::{
    cell::{Cell, RefCell},
    fmt,
    time::Duration,
};

use cairn_protocol::KnownLevel;
use cairn_reactor::{random, sim::Control, sync::Notify};
use fastrand::Rng;

use crate::{
    model::Tick,
    plan::Plan,
    release::Installed,
    stats::{Activity, Fault, Stats},
};

/// A guarantee that the cluster broke.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Violation {
    /// Data was wrong or lost, a former holder could write, or another invariant was broken.
    Data(String),
    /// A request was refused without cause.
    Refusal(String),
    /// Something did not finish, or heal, though the faults had stopped.
    Stuck(String),
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Data(what) => write!(f, "wrong or lost data: {what}"),
            Self::Refusal(what) => write!(f, "refused without cause: {what}"),
            Self::Stuck(what) => write!(f, "stuck: {what}"),
        }
    }
}

/// The state that all tasks of one run share.
pub struct World {
    pub sim: Control,
    pub plan: Plan,
    pub installed: Installed,
    /// The highest level that any leader has committed.
    pub level: KnownLevel,
    /// New faults are still being injected.
    pub in_fault_phase: Cell<bool>,
    pub roce: cairn_fabric::SimRoce,
    /// Wakes every I/O task at once. Faults and snapshots follow, so that they meet I/O in flight.
    pub burst: Notify,
    /// Reads may fail.
    pub tolerates_loss: Cell<bool>,
    /// Writes may fail for lack of space.
    pub tolerates_no_space: Cell<bool>,
    ticks: Cell<Tick>,
    stats: RefCell<Stats>,
    violation: RefCell<Option<(Duration, Violation)>>,
    failed: Notify,
}

/// A random number generator for one task, derived from the seed.
pub fn new_rng() -> Rng {
    Rng::with_seed(random())
}

impl World {
    pub fn new(sim: Control, plan: Plan) -> Self {
        // Clusters of an odd size have NICs without memory windows.
        let roce = cairn_fabric::SimRoce::default();
        roce.set_in_parts(plan.nodes.len() % 2 == 1);
        Self {
            sim,
            tolerates_loss: Cell::new(plan.is_beyond_repair()),
            tolerates_no_space: Cell::new(plan.overcommit),
            installed: Installed::new(&plan),
            level: KnownLevel::default(),
            in_fault_phase: Cell::new(true),
            plan,
            roce,
            burst: Notify::new(),
            ticks: Cell::new(0),
            stats: RefCell::default(),
            violation: RefCell::default(),
            failed: Notify::new(),
        }
    }

    /// Returns a tick later than all earlier ones, even within one instant of simulated time.
    pub fn tick(&self) -> Tick {
        self.ticks.update(|ticks| ticks + 1);
        self.ticks.get()
    }

    pub fn count(&self, activity: Activity) {
        *self.stats.borrow_mut().activities.entry(activity).or_default() += 1;
    }

    /// Logs and counts an operation on a volume.
    pub fn record(&self, volume: &str, activity: Activity) {
        tracing::info!(volume, "{activity:?}");
        self.count(activity);
    }

    pub fn counted(&self, activity: Activity) -> u64 {
        self.stats.borrow().activities.get(&activity).copied().unwrap_or(0)
    }

    pub fn count_fault(&self, fault: Fault) {
        *self.stats.borrow_mut().faults.entry(fault).or_default() += 1;
    }

    /// Records the first violation, and ends the run.
    pub fn fail(&self, violation: Violation) {
        tracing::error!("{violation}");
        self.violation.borrow_mut().get_or_insert((self.sim.elapsed(), violation));
        self.failed.notify_one();
    }

    /// Returns the value, or fails the run.
    pub fn check<T>(&self, result: Result<T, Violation>) -> Option<T> {
        result.map_err(|violation| self.fail(violation)).ok()
    }

    pub async fn violated(&self) {
        self.failed.notified().await;
    }

    pub fn take_results(&self) -> (Option<(Duration, Violation)>, Stats) {
        (self.violation.take(), self.stats.take())
    }
}
