//! Blackouts that leave segment recovery little evidence of where a log ends. Each comes after the
//! fault phase, during or just after writes, before any replica has recorded its length.

use std::{pin::pin, time::Duration};

use cairn_protocol::pb;
use cairn_reactor::sleep;
use futures_util::future::select;

use crate::{
    cluster::{Node, SPARE_DISK},
    damage::{damage_every_replica, damage_tails},
    operator::Operator,
    stats::Activity,
    world::{Violation, new_rng},
};

const POLL: Duration = Duration::from_millis(250);
/// Long enough for every owner to learn whether a disk is back.
const SETTLE_TIME: Duration = Duration::from_secs(5);

/// Cuts the power, and damages the last appends on two nodes. The undamaged nodes boot late, or two
/// of them boot with a blank disk in place of their first.
pub async fn destroy_two_tails(operator: &Operator) {
    let (cluster, mut rng) = (&operator.cluster, new_rng());
    cluster.cut_power();
    let damaged = rng.choose_multiple(cluster.stores(), 2);
    for node in &damaged {
        tracing::info!(node.name, "damaging the node's last appends after a blackout");
        node.disks().iter().for_each(|disk| damage_tails(disk, &mut rng));
    }
    let is_early =
        |node: &&Node| node.paths.is_empty() || damaged.iter().any(|d| d.index == node.index);
    let (early, late): (Vec<_>, Vec<_>) = cluster.nodes.iter().partition(is_early);
    early.into_iter().for_each(|node| cluster.boot(node));
    let swap_disks = || {
        // The blank disks get new data, and are then removed together. Three of them could hold
        // every replica of a new chunk, so at most two are swapped.
        for node in late.iter().take(2) {
            cluster.swap_disks(node, &node.paths[0], SPARE_DISK.as_ref());
        }
    };
    let disks_go_missing = rng.bool();
    if disks_go_missing {
        tracing::info!("undamaged nodes boot without their first disks");
        // Reads may fail while a disk is missing, but must succeed again once it returns.
        cluster.world.tolerates_loss.set(true);
        swap_disks();
    }
    sleep(Duration::from_millis(rng.u64(..10_000))).await;
    if disks_go_missing {
        swap_disks();
        late.iter().for_each(|node| cluster.boot(node));
        sleep(SETTLE_TIME).await;
        cluster.world.tolerates_loss.set(false);
        cluster.world.count(Activity::SoundDiskMissing);
    }
    late.iter().for_each(|node| cluster.boot(node));
    cluster.world.count(Activity::TwoTailsDestroyed);
}

/// Cuts the power, and damages recent units on every replica.
pub fn destroy_a_unit(operator: &Operator) {
    let cluster = &operator.cluster;
    cluster.cut_power();
    if damage_every_replica(cluster, &mut new_rng()) {
        cluster.world.count(Activity::UnitDestroyed);
    }
    cluster.boot_where(|_| true);
}

/// Cuts the power just after the next write. Returns the one storage node that stays down.
pub async fn lose_a_server(operator: &Operator) -> &Node {
    let (cluster, mut rng) = (&operator.cluster, new_rng());
    let (world, writes) = (&cluster.world, cluster.world.counted(Activity::Write));
    let written = async {
        while world.counted(Activity::Write) == writes {
            sleep(Duration::from_micros(200)).await;
        }
    };
    select(pin!(written), pin!(sleep(Duration::from_secs(1)))).await;
    sleep(Duration::from_micros(rng.u64(..1500))).await;
    cluster.cut_power();
    let dead = cluster.random_store(&mut rng);
    tracing::info!(dead.name, "a blackout, after which this node stays down");
    cluster.boot_where(|node| node.index != dead.index);
    dead
}

/// Cuts the power, boots only one storage node, and accepts the loss for each segment that waits.
/// Nothing is damaged, so no data may be lost.
pub async fn boot_one_server(operator: &Operator) -> Result<(), Violation> {
    let (cluster, mut rng) = (&operator.cluster, new_rng());
    cluster.cut_power();
    let survivor = cluster.random_store(&mut rng);
    tracing::info!(survivor.name, "a blackout, after which only this storage node boots");
    cluster.boot_where(|node| node.paths.is_empty() || node.index == survivor.index);
    sleep(SETTLE_TIME).await;
    while let Some(problem) = find_blocked(operator, "accept-loss").await {
        let mut words = problem.split(' ');
        let name = words.find(|word| *word == "volume").and(words.next()).expect("it is named");
        operator.require(pb::AcceptLoss { name: name.to_owned() }).await?;
        cluster.world.count(Activity::WaitEndedByAcceptance);
        sleep(SETTLE_TIME).await;
    }
    cluster.boot_where(|_| true);
    Ok(())
}

/// The status's problem that contains `words` and says that a segment waits for replicas, if any.
async fn find_blocked(operator: &Operator, words: &str) -> Option<String> {
    let mut problems = operator.status().await.problems.into_iter();
    problems.find(|it| it.contains("waits for more replicas") && it.contains(words))
}

pub async fn await_blocked(operator: &Operator, words: &str) {
    while find_blocked(operator, words).await.is_none() {
        sleep(POLL).await;
    }
}

/// Removes the destroyed disks whenever a segment keeps waiting for a missing disk.
pub async fn remove_destroyed_disks(operator: &Operator) {
    const WORDS: &str = "(missing or retired)";
    loop {
        await_blocked(operator, WORDS).await;
        // A disk that is only unplugged returns within this time.
        sleep(3 * SETTLE_TIME).await;
        if find_blocked(operator, WORDS).await.is_none() {
            continue;
        }
        let disks = operator.status().await.nodes.into_iter().flat_map(|node| node.disks);
        for disk in disks.filter(|disk| disk.state == "missing") {
            tracing::info!(disk.id, "removing a destroyed disk");
            let target = Some(pb::check_removal::Target::Disk(disk.id));
            let Ok(cost) = operator.ask(pb::CheckRemoval { target }).await else { continue };
            let accept_loss = cost.volumes_losing_data;
            operator.ask(pb::RemoveDisk { disk: disk.id, force: true, accept_loss }).await.ok();
        }
    }
}
