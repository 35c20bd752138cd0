//! What must hold once the faults stop: every request ends, the cluster heals, all data reads
//! back, and deleting it gives all space back.

use std::{cell::Cell, pin::pin, time::Duration};

use cairn_protocol::pb::{self, Mode, status::Health};
use cairn_reactor::{JoinHandle, sleep, spawn, timeout};
use futures_util::future::select;

use crate::{
    blackouts,
    damage::{offer_newer_format, rot},
    masters::loss,
    operator::Operator,
    plan::Harm,
    stale,
    tally::Feat,
    tenant::{Tenant, Tenants},
    upgrade,
    world::{Violation, dice},
};

/// The timeout of each step: several times the longest backoff in any component.
const PATIENCE: Duration = Duration::from_secs(120);
const SPACE_PATIENCE: Duration = Duration::from_secs(30);
/// Longer than the pause between rounds of balancing.
const REST: Duration = Duration::from_millis(2500);
const POLL: Duration = Duration::from_millis(250);

pub async fn check(
    operator: &Operator,
    tenants: &Tenants,
    storm: JoinHandle<()>,
) -> Result<(), Violation> {
    let (ending, mut rng) = (Ending(operator), dice());
    let (world, plan) = (operator.world(), &operator.world().plan);
    let _accepting =
        cairn_reactor::spawn(stale::accept_damaged_disks(operator.clone())).abort_on_drop();
    ending.step("the faults do not end", PATIENCE, storm).await?;
    tracing::info!("the faults have ended");
    let attend = || {
        let operator = operator.clone();
        spawn(async move { blackouts::remove_destroyed_disks(&operator).await }).abort_on_drop()
    };
    let mut attendance = (plan.harm != Harm::None).then(attend);
    ending.resume_service().await;
    let mut tenants = ending.step("requests go unanswered", PATIENCE, tenants.finish()).await?;

    // On a full cluster, repair has no room for new replicas until something is deleted.
    if !plan.is_beyond_repair() && !plan.crowded {
        ending.heal(plan.harm != Harm::None).await?;
        if plan.harm != Harm::TwoNodes && rng.u8(..4) == 0 {
            ending.step("background work does not stop", PATIENCE, ending.rest()).await?;
            ending.step("a conversion does not end", PATIENCE, ending.converted()).await??;
        }
    }
    if plan.harm == Harm::None && rng.u8(..8) == 0 {
        offer_newer_format(&operator.cluster, &operator.cluster.nodes[0]).await?;
    } else if plan.harm == Harm::None && rng.u8(..3) == 0 {
        let offer = stale::offer_old_image(operator, &operator.cluster.nodes[0]);
        ending.step("a disk does not serve after its old image", PATIENCE, offer).await??;
        // Chunks that were made while the node was down have a copy less.
        if plan.outlasts_a_server() {
            ending.heal(false).await?;
        }
    }
    if plan.outlasts_a_server() && rng.u8(..3) == 0 {
        let loss = loss::lose_with_a_node(operator);
        ending.step("the masters are not recovered", PATIENCE, loss).await?;
        ending.read_back(&mut tenants, None).await?;
        ending.heal(false).await?;
    }
    if plan.harm == Harm::TwoNodes && rng.bool() {
        ending.step("requests go unanswered", PATIENCE, tenants[0].work_briefly()).await??;
        ending.heal(false).await?;
        attendance.take();
        blackouts::destroy_two_tails(operator).await;
    } else if plan.harm == Harm::TwoNodes {
        ending.destroy_two_nodes();
    } else if plan.outlasts_a_server() && rng.bool() {
        ending.outlast_a_server(&mut tenants).await?;
    } else if plan.harm == Harm::None && !plan.crowded && rng.u8(..3) == 0 {
        let acceptance = blackouts::accept_two_absences(operator);
        ending.step("segments wait after accept-loss", PATIENCE, acceptance).await??;
    } else if rng.bool() {
        tracing::info!("a last blackout");
        operator.cluster.nodes.iter().for_each(|node| node.host.power_cut());
        operator.cluster.nodes.iter().for_each(|node| operator.cluster.boot(node));
    }
    ending.read_back(&mut tenants, None).await?;
    if plan.harm == Harm::TwoNodes {
        ending.heal(true).await?;
    }
    if plan.is_beyond_repair() {
        ending.step("the scrub does not finish", PATIENCE, ending.scrub()).await??;
        for tenant in &mut tenants {
            tenant.accept_loss().await?;
        }
        world.tolerates_loss.set(false);
        ending.read_back(&mut tenants, Some(Feat::Write)).await?;
        world.tolerates_loss.set(true);
        ending.step("requests go unanswered", PATIENCE, tenants[0].work_briefly()).await??;
        blackouts::destroy_a_unit(operator);
        ending.read_back(&mut tenants, None).await?;
    }
    if plan.crowded {
        for tenant in &mut tenants {
            tenant.delete_snapshots().await?;
        }
        ending.read_back(&mut tenants, Some(Feat::Trim)).await?;
        let has_room = |status: &pb::Status| status.usable_free_bytes >= status.usable_bytes / 4;
        ending.step("trims free no space", SPACE_PATIENCE, ending.until(has_room)).await?;
        world.tolerates_no_space.set(false);
        tenants.push(Tenant::create(operator, 8).await?);
        let newest = tenants.len() - 1;
        ending.read_back(&mut tenants[newest..], Some(Feat::Write)).await?;
    }

    for tenant in tenants {
        ending.step("a volume is not deleted", PATIENCE, tenant.delete()).await??;
    }
    let is_empty = |status: &pb::Status| {
        let mut disks = status.nodes.iter().flat_map(|node| &node.disks);
        status.chunks == 0 && disks.all(|disk| disk.state != "up" || disk.used_bytes == 0)
    };
    ending.step("space does not come back", SPACE_PATIENCE, ending.until(is_empty)).await?;
    ending.heal(false).await?;
    upgrade::check_finished(operator).await
}

/// The steps of the final checks, which run as the operator.
struct Ending<'a>(&'a Operator);

impl Ending<'_> {
    /// Awaits `step`. On a timeout, reports `failure` with the problems that the status lists.
    async fn step<T>(
        &self,
        complaint: &str,
        patience: Duration,
        step: impl Future<Output = T>,
    ) -> Result<T, Violation> {
        if let Ok(value) = timeout(patience, step).await {
            return Ok(value);
        }
        // Masters that are still blank would refuse the operator's joined handle.
        let masters = self.0.client.masters().unjoined();
        let status = masters.call(pb::GetStatus {}).await;
        tracing::info!("{status:#?}");
        let problems = status.map_or_else(|error| vec![error.to_string()], |it| it.problems);
        Err(Violation::Stuck(format!("{complaint}; the status says {problems:?}")))
    }

    async fn until(&self, holds: impl Fn(&pb::Status) -> bool) {
        while !holds(&self.0.status().await) {
            sleep(POLL).await;
        }
    }

    /// Waits until GC, repair and balancing have stopped adding to the Raft log.
    async fn rest(&self) {
        let (masters, mut seen) = (&self.0.cluster.masters, None);
        while seen.replace(masters.commands()) != Some(masters.commands()) {
            sleep(REST).await;
        }
        self.0.world().count(Feat::CameToRest);
    }

    /// Waits until no volume has data in a code other than its own.
    async fn converted(&self) -> Result<(), Violation> {
        let lingers = |volume: &pb::VolumeInfo| {
            volume.stored_as.keys().any(|kept| kept.starts_with("rs") && *kept != volume.redundancy)
        };
        while self.0.demand(pb::ListVolumes {}).await?.volumes.iter().any(lingers) {
            sleep(POLL).await;
        }
        self.0.world().count(Feat::Settled);
        Ok(())
    }

    /// Ends the drains that late duplicates of the operator's calls have restarted.
    async fn resume_service(&self) {
        for node in self.0.status().await.nodes {
            if node.mode() != Mode::InService {
                self.0.set_mode(&node.name, Mode::InService).await.expect("the node is listed");
            }
            for disk in node.disks.iter().filter(|disk| disk.mode() != Mode::InService) {
                self.0.set_disk_mode(disk.id, Mode::InService).await.expect("the disk is listed");
            }
        }
    }

    /// Waits for three good copies of everything. Only a scrub finds damage that nobody has read.
    async fn heal(&self, scrub: bool) -> Result<(), Violation> {
        let healthy = || self.until(|s| s.health() == Health::Ok && s.chunks_degraded == 0);
        if scrub {
            self.step("the cluster does not heal", PATIENCE, healthy()).await?;
            let lost = self.step("the scrub does not finish", PATIENCE, self.scrub()).await??;
            if lost > 0 {
                return Err(Violation::Data(format!("a scrub finds {lost} blocks lost")));
            }
        }
        self.step("the cluster does not heal", PATIENCE, healthy()).await
    }

    /// Returns the number of blocks lost.
    async fn scrub(&self) -> Result<u64, Violation> {
        let mut progress = self.0.demand(pb::Scrub { generation: 0 }).await?;
        while !progress.finished {
            sleep(POLL).await;
            progress = self.0.demand(pb::Scrub { generation: progress.generation }).await?;
        }
        Ok(progress.lost_blocks)
    }

    fn destroy_two_nodes(&self) {
        let (cluster, mut rng) = (&self.0.cluster, dice());
        for node in rng.choose_multiple(cluster.stores(), 2) {
            node.harmed.set(true);
            let wipe = rng.bool();
            tracing::info!(node.name, wipe, "destroying its data");
            if wipe {
                cluster.replace_disks(node, &node.disks());
            } else {
                node.disks().iter().for_each(|disk| rot(disk, 10, &mut rng));
            }
        }
        cluster.world.count(Feat::TwoCopiesDestroyed);
    }

    /// Checks that all requests end and all data reads back while a node stays down after a
    /// blackout.
    async fn outlast_a_server(&self, tenants: &mut [Tenant]) -> Result<(), Violation> {
        let (operator, dead) = (self.0, Cell::new(None));
        let is_waiting = Cell::new(false);
        let blackout = async {
            let node = blackouts::lose_a_server(operator).await;
            dead.set(Some(node));
            // Two replicas that were both torn out of order look damaged, so segment recovery waits
            // for the third.
            blackouts::await_wait(operator, "damaged or torn").await;
            is_waiting.set(true);
            operator.cluster.boot(node);
            std::future::pending().await
        };
        let work = async {
            self.step("requests go unanswered", PATIENCE, tenants[0].work_briefly()).await??;
            while dead.get().is_none() {
                sleep(POLL).await;
            }
            self.read_back(tenants, None).await
        };
        select(pin!(work), pin!(blackout)).await.factor_first().0?;
        dead.get().inspect(|node| operator.cluster.boot(node));
        if !is_waiting.get() {
            operator.world().count(Feat::RecoveredWithoutServer);
        }
        Ok(())
    }

    async fn read_back(
        &self,
        tenants: &mut [Tenant],
        change: Option<Feat>,
    ) -> Result<(), Violation> {
        for tenant in tenants {
            self.step("data does not read back", PATIENCE, tenant.check_all(change)).await??;
        }
        Ok(())
    }
}
