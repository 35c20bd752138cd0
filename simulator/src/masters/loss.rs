//! Faults in which the masters restart, lose their directories or get old ones back, and the
//! operator's steps in metadata recovery.

use std::{rc::Rc, time::Duration};

use cairn_metadata::State;
use cairn_protocol::{
    ClusterId,
    pb::{self, metadata_recovery::Phase},
};
use cairn_reactor::sleep;

use super::{LeaderRc, MasterGroup, RaftStore};
use crate::{
    cluster::Node,
    faults::Injection,
    operator::{Operator, RETRY_PAUSE},
    plan::millis,
    stats::{Activity, Fault},
    world::new_rng,
};

fn blank() -> RaftStore {
    (State::default().snapshot(), Vec::new())
}

impl MasterGroup {
    /// Whether blank masters bootstrapped `cluster` after the real one was lost.
    pub fn is_interim(&self, cluster: ClusterId) -> bool {
        self.lost_cluster.get().is_some_and(|lost| lost != cluster)
    }

    /// Whether the masters have lost their state and not yet recovered it.
    pub fn is_blank(&self) -> bool {
        let leader = self.leader.borrow();
        let cluster = leader.as_ref().map(|leader| leader.consensus().0.state.borrow().cluster());
        self.is_interim(cluster.unwrap_or(ClusterId::NONE))
    }

    /// A copy of the masters' directories, or `None` if they are blank or the disks have no
    /// archive.
    fn copy_directories(&self) -> Option<RaftStore> {
        let leader = self.leader.borrow().clone()?;
        let state = leader.consensus().0.state.borrow();
        (self.has_archive.get() && !self.is_blank()).then(|| (state.snapshot(), Vec::new()))
    }

    /// Stops every master, and starts them again after `gap` with these directories or their own.
    async fn restart(self: &Rc<Self>, gap: Duration, directories: Option<RaftStore>) -> bool {
        let replace = |stored: &mut RaftStore| {
            self.is_fresh.set(false);
            if let Some(directories) = directories {
                *stored = directories;
            }
        };
        // A stale leader from an earlier fault stops too.
        self.stale.borrow().iter().for_each(|(leader, _)| leader.consensus().0.end());
        self.interrupt(gap, Duration::ZERO, replace).await
    }

    async fn lose(self: &Rc<Self>, operator: &Operator, gap: Duration) -> Option<()> {
        self.has_archive.get().then_some(())?;
        self.lost_cluster.set(Some(operator.client.masters().cluster()));
        self.restart(gap, Some(blank())).await.then_some(())
    }
}

/// Does what `cairn metadata recover` does. It must never need `--force`.
async fn recover(operator: &Operator) {
    let (masters, cluster) =
        (operator.client.masters().unjoined(), operator.client.masters().cluster());
    let is_back =
        |it: pb::MetadataRecovery| it.phase() == Phase::Serving && it.cluster == cluster.0;
    while !masters.call(pb::Recover::default()).await.is_ok_and(is_back) {
        sleep(RETRY_PAUSE).await;
    }
    operator.world().count(Activity::MastersRecovered);
}

pub async fn inject(injection: &mut Injection) -> Option<()> {
    let operator = &injection.operator.clone();
    let (world, masters) = (operator.world(), &operator.cluster.masters);
    world.plan.may_lose_masters().then_some(())?;
    let gap = millis(&mut injection.rng, 1..300);
    let mut directories = None;
    if injection.fault == Fault::RevertedMasters {
        directories = Some(masters.copy_directories()?);
        sleep(injection.span).await;
        world.burst.notify_all();
        sleep(millis(&mut injection.rng, 0..20)).await;
    }
    let is_unchecked = |leader: &LeaderRc| !leader.consensus().0.is_fresh.get();
    let is_recovering =
        masters.is_blank() || masters.leader.borrow().as_ref().is_some_and(is_unchecked);
    match injection.fault {
        Fault::LostMasters => masters.lose(operator, gap).await?,
        _ => masters.restart(gap, directories).await.then_some(())?,
    }
    injection.record("masters");
    if is_recovering {
        world.count(Activity::RecoveryInterrupted);
    }
    recover(operator).await;
    Some(())
}

/// Destroys every master and one storage node in a blackout. The node comes back with blank disks,
/// before or after metadata recovery.
pub async fn lose_with_a_node(operator: &Operator) {
    let (cluster, mut rng) = (&operator.cluster, new_rng());
    if !cluster.masters.has_archive.get() {
        return;
    }
    let victim: &Node = rng.choice(cluster.stores().collect::<Vec<_>>()).expect("there are some");
    tracing::info!(victim.name, "destroying the masters and a node");
    cluster.nodes.iter().for_each(|node| node.host.power_cut());
    while cluster.masters.lose(operator, Duration::from_millis(1)).await.is_none() {
        sleep(RETRY_PAUSE).await;
    }
    victim.disks().iter().for_each(|disk| disk.wipe());
    let is_early = rng.bool();
    let starting = cluster.nodes.iter().filter(|node| is_early || node.index != victim.index);
    starting.for_each(|node| cluster.boot(node));
    recover(operator).await;
    cluster.boot(victim);
    cluster.world.count(Activity::RecoveredWithLostNode);
}
