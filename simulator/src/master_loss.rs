//! Faults in which the masters restart, lose their directories or get old ones back, and the
//! operator's steps in metadata recovery.

use std::time::Duration;

use cairn_protocol::pb::{self, metadata_recovery::Phase};
use cairn_reactor::sleep;

use crate::{
    injection::Injection,
    operator::{Operator, RETRY_PAUSE},
    plan::millis,
    stats::{Activity, Fault},
    world::new_rng,
};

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
    let is_recovering = masters.is_recovering();
    match injection.fault {
        Fault::LostMasters => masters.lose(operator.client.masters().cluster(), gap).await?,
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
    let (victim, id) = (cluster.random_store(&mut rng), operator.client.masters().cluster());
    tracing::info!(victim.name, "destroying the masters and a node");
    cluster.cut_power();
    while cluster.masters.lose(id, Duration::from_millis(1)).await.is_none() {
        sleep(RETRY_PAUSE).await;
    }
    victim.disks().iter().for_each(|disk| disk.wipe());
    let is_early = rng.bool();
    cluster.boot_where(|node| is_early || node.index != victim.index);
    recover(operator).await;
    cluster.boot(victim);
    cluster.world.count(Activity::RecoveredWithLostNode);
}
