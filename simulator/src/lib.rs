//! Runs a whole cluster in one thread, deterministically from a seed.
//!
//! This crate owns what surrounds the production code in a simulation: a model of the masters'
//! consensus, the workload, the faults and the model that checks every read. It must not know a
//! BlockServer's or ChunkServer's internal state: it sees only calls, metrics and the bytes on
//! disks.

mod blackouts;
mod cluster;
mod damage;
mod ending;
mod faults;
mod holder;
mod masters;
mod model;
mod operator;
mod plan;
pub mod podset;
mod stale;
pub mod stalls;
mod tally;
mod tenant;
mod upgrade;
mod world;

use std::{pin::pin, rc::Rc, time::Duration};

use cairn_reactor::{Safeguard, sim::Sim, sleep, spawn};
use futures_util::{
    FutureExt,
    future::{join, select},
};

pub use tally::Tally;
pub use world::Violation;

use crate::{cluster::Cluster, operator::Operator, plan::Plan, tenant::Tenants, world::World};

/// The result of one seed.
pub struct Report {
    /// The first thing that went wrong, and the simulated time at which it did.
    pub violation: Option<(Duration, Violation)>,
    /// A hash of every simulated event. A replay of the seed gives the same hash.
    pub digest: u64,
    pub elapsed: Duration,
    pub tally: Tally,
}

/// Runs one seed, with the safeguard `disabled` turned off. Panics if the production code breaks
/// one of its own invariants.
pub fn run(seed: u64, sabotage: Option<Safeguard>) -> Report {
    let sim = Sim::new(seed);
    sabotage.into_iter().for_each(|safeguard| sim.sabotage(safeguard));
    let world = Rc::new(World::new(sim.control(), Plan::draw(seed)));
    sim.set_scheduling_delay(world.plan.scheduling_delay);
    sim.block_on(async {
        select(pin!(world.violated()), pin!(scenario(&world))).await;
    });
    let (violation, tally) = world.findings();
    Report { violation, digest: sim.digest(), elapsed: sim.elapsed(), tally }
}

async fn scenario(world: &Rc<World>) {
    tracing::info!("{:#?}", world.plan);
    let cluster = Cluster::start(world);
    let operator = Operator::join(&cluster).await;
    let tenants = Tenants::start(&operator).await;
    let storm =
        spawn(join(faults::storm(operator.clone()), upgrade::roll(operator.clone())).map(drop));
    sleep(world.plan.storm).await;
    world.is_stormy.set(false);
    tenants.wind_down();
    if let Err(violation) = ending::check(&operator, &tenants, storm).await {
        world.fail(violation);
    }
}
