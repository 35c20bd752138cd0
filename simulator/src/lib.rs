//! Runs a whole cluster in one thread, deterministically from a seed.
//!
//! This crate owns what surrounds the production code in a simulation: a model of the masters'
//! consensus, the workload, the faults and the model that checks every read. It must not know a
//! BlockServer's or ChunkServer's internal state: it sees only calls, metrics and the bytes on
//! disks.

mod attachment;
mod blackouts;
mod cluster;
mod damage;
mod faults;
mod final_checks;
mod holder;
mod injection;
mod io_path;
mod master_loss;
mod masters;
mod model;
mod nbd;
mod operator;
mod plan;
pub mod podset;
mod release;
mod stale;
pub mod stalls;
mod stats;
mod tenant;
mod upgrade;
mod world;

use std::{pin::pin, rc::Rc, time::Duration};

use cairn_reactor::{Safeguard, sim::Sim, sleep, spawn};
use futures_util::{
    FutureExt,
    future::{join, select},
};

pub use stats::Stats;
pub use world::Violation;

use crate::{cluster::Cluster, operator::Operator, plan::Plan, tenant::Tenants, world::World};

/// The result of one seed.
pub struct Report {
    /// The first thing that went wrong, and the simulated time at which it did.
    pub violation: Option<(Duration, Violation)>,
    /// A hash of every simulated event. A replay of the seed gives the same hash.
    pub digest: u64,
    pub elapsed: Duration,
    pub stats: Stats,
}

/// Runs one seed, with the safeguard `disabled` turned off. Panics if the production code breaks
/// one of its own invariants.
pub fn run(seed: u64, disabled: Option<Safeguard>) -> Report {
    let sim = Sim::new(seed);
    disabled.into_iter().for_each(|safeguard| sim.sabotage(safeguard));
    let world = Rc::new(World::new(sim.control(), Plan::from_seed(seed)));
    sim.set_scheduling_delay(world.plan.scheduling_delay);
    sim.block_on(async {
        select(pin!(world.violated()), pin!(scenario(&world))).await;
    });
    let (violation, stats) = world.take_results();
    Report { violation, digest: sim.digest(), elapsed: sim.elapsed(), stats }
}

async fn scenario(world: &Rc<World>) {
    tracing::info!("{:#?}", world.plan);
    let cluster = Cluster::start(world);
    let operator = Operator::join(&cluster).await;
    let tenants = Tenants::start(&operator).await;
    let injecting =
        spawn(join(faults::inject(operator.clone()), upgrade::roll(operator.clone())).map(drop));
    sleep(world.plan.fault_phase).await;
    world.in_fault_phase.set(false);
    world.check(final_checks::check(&operator, &tenants, injecting).await);
}
