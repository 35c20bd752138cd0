//! A rolling upgrade amid the faults: processes change release in any order, and the operator tries
//! to raise the cluster's level both too early and in time.

use std::time::Duration;

use cairn_protocol::{Level, Levels, pb};
use cairn_reactor::{sleep, spawn};
use fastrand::Rng;

use crate::{
    operator::{Operator, RETRY_PAUSE},
    plan::{CORE_NODES, MEMBERS, millis},
    release::{PreviousRelease, Target},
    stats::Activity,
    world::{Violation, new_rng},
};

/// The operator's steps in one rolling upgrade.
struct Rollout {
    operator: Operator,
    rng: Rng,
}

/// Returns once the new release is installed everywhere. A task keeps trying to raise the level.
pub async fn roll(operator: Operator) {
    let world = operator.world().clone();
    if world.plan.upgrades {
        world.check(Rollout { operator, rng: new_rng() }.run().await);
    }
}

/// Checks that the level can be raised once the faults end, and the previous release is refused.
pub async fn check_finished(operator: &Operator) -> Result<(), Violation> {
    if !operator.world().plan.upgrades {
        return Ok(());
    }
    let level = Level::from_field(operator.require(pb::FinishUpgrade {}).await?.level);
    match operator.client.masters().clone().wrap_transport(PreviousRelease).join().await {
        Err(error) if level == Levels::SUPPORTED.max && error.to_string().contains("0.1.0") => {
            operator.world().count(Activity::PreviousReleaseRefused);
            Ok(())
        }
        _ => Err(Violation::Data(format!("the previous release is admitted at level {level}"))),
    }
}

impl Rollout {
    async fn run(mut self) -> Result<(), Violation> {
        let world = self.operator.world().clone();
        // The last target must be one that the masters know of and that is never removed.
        let known = (0..MEMBERS.len()).map(Target::Master).chain((0..CORE_NODES).map(Target::Node));
        let last = self.rng.choice(known.collect::<Vec<_>>()).expect("there are some");
        let name = match last {
            Target::Master(index) => MEMBERS[index].to_owned(),
            Target::Node(index) => self.operator.cluster.nodes[index].name.clone(),
            Target::Gateways => unreachable!("the masters know only those that hold a volume"),
        };
        while self.operator.status().await.nodes.iter().all(|node| node.name != name) {
            sleep(RETRY_PAUSE).await;
        }
        let mut others = Vec::from_iter(world.installed.previous.borrow().iter().copied());
        others.retain(|&target| target != last);
        self.rng.shuffle(&mut others);
        for target in others {
            self.upgrade(target).await;
            if target != Target::Gateways && self.rng.u8(..4) == 0 {
                self.downgrade(target).await;
                self.upgrade(target).await;
            }
        }
        if self.rng.bool() {
            match self.operator.ask(pb::FinishUpgrade {}).await {
                Err(error) if error.to_string().contains(&name) => {
                    world.count(Activity::FinishRefused)
                }
                other => return Err(Violation::Data(format!("{name} is old, yet {other:?}"))),
            }
        }
        if world.level.get() != Level::FIRST {
            return Err(Violation::Data(format!("the level was raised while {name} was old")));
        }
        self.upgrade(last).await;

        // Downgrade a node while the masters check releases, or just after they raise the level.
        spawn(finish(self.operator.clone()));
        if self.rng.bool() {
            let target = Target::Node(self.rng.usize(..world.plan.nodes.len()));
            sleep(millis(&mut self.rng, 0..1500)).await;
            self.downgrade(target).await;
            sleep(millis(&mut self.rng, 0..1500)).await;
            self.upgrade(target).await;
        }
        Ok(())
    }

    async fn upgrade(&mut self, target: Target) {
        tracing::info!(?target, "upgrading");
        self.operator.world().installed.previous.borrow_mut().remove(&target);
        self.restart(target).await;
    }

    async fn downgrade(&mut self, target: Target) {
        tracing::info!(?target, "downgrading");
        self.operator.world().installed.previous.borrow_mut().insert(target);
        self.operator.world().count(Activity::SteppedBack);
        self.restart(target).await;
    }

    async fn restart(&mut self, target: Target) {
        let cluster = &self.operator.cluster;
        match target {
            Target::Master(index) if cluster.masters.leads(index) => {
                cluster.masters.change_leader(millis(&mut self.rng, 1..50), Duration::ZERO).await;
            }
            // A node that is down gets the release when it next starts.
            Target::Node(index) if cluster.nodes[index].process().is_some() => {
                if let Some(limit) = cluster.world.plan.hand_over_limit {
                    cluster.stop(&cluster.nodes[index], limit).await;
                }
                cluster.restart(&cluster.nodes[index]);
            }
            Target::Master(_) | Target::Node(_) => {}
            // Each tenant restarts its own running gateways.
            Target::Gateways => {
                while cluster.world.installed.starting_gateways.get() > 0 {
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
        sleep(millis(&mut self.rng, 0..300)).await;
    }
}

async fn finish(operator: Operator) {
    while operator.ask(pb::FinishUpgrade {}).await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
    if operator.world().in_fault_phase.get() {
        operator.world().count(Activity::LevelRaisedAmidFaults);
    }
}
