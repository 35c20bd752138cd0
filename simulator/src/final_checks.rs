//! What must hold once the faults stop: every request ends, the cluster heals, all data reads
//! back, and deleting it gives all space back.

use std::{cell::Cell, pin::pin, time::Duration};

use cairn_protocol::pb::{self, Mode, status::Health};
use cairn_reactor::{JoinHandle, sleep, spawn, timeout};
use futures_util::future::select;

use crate::{
    blackouts,
    damage::{check_newer_format, rot},
    master_loss,
    operator::Operator,
    plan::{Damage, HAND_OVER_LIMIT},
    stale,
    stats::Activity,
    tenant::{Tenant, Tenants},
    upgrade,
    world::{Violation, new_rng},
};

/// The timeout of each step: several times the longest backoff in any component.
const TIMEOUT: Duration = Duration::from_secs(120);
const SPACE_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than the pause between rounds of balancing.
const QUIET_TIME: Duration = Duration::from_millis(2500);
const POLL: Duration = Duration::from_millis(250);

pub async fn check(
    operator: &Operator,
    tenants: &Tenants,
    faults: JoinHandle<()>,
) -> Result<(), Violation> {
    let (checks, mut rng) = (FinalChecks(operator), new_rng());
    let (world, plan) = (operator.world(), &operator.world().plan);
    let _accepting = spawn(stale::accept_damaged_disks(operator.clone())).abort_on_drop();
    checks.step("the faults do not end", TIMEOUT, faults).await?;
    tracing::info!("the faults have ended");
    let start_remover = || {
        let operator = operator.clone();
        spawn(async move { blackouts::remove_destroyed_disks(&operator).await }).abort_on_drop()
    };
    let mut remover = (plan.damage != Damage::None).then(start_remover);
    checks.resume_service().await;
    let mut tenants = checks.step("requests go unanswered", TIMEOUT, tenants.finish()).await?;

    // On a full cluster, repair has no room for new replicas until something is deleted.
    if !plan.is_beyond_repair() && !plan.overcommit {
        checks.heal(plan.damage != Damage::None).await?;
        if plan.hand_over_limit.is_some() && plan.damage == Damage::None {
            checks.restart_gracefully(rng.usize(..plan.nodes.len())).await?;
        }
        if plan.damage != Damage::TwoNodes && rng.u8(..4) == 0 {
            checks.step("background work does not stop", TIMEOUT, checks.await_quiet()).await?;
            checks.step("a conversion does not end", TIMEOUT, checks.await_converted()).await??;
        }
    }
    if plan.damage == Damage::None && rng.u8(..8) == 0 {
        check_newer_format(&operator.cluster, &operator.cluster.nodes[0]).await?;
    } else if plan.damage == Damage::None && rng.u8(..3) == 0 {
        let stale_check = stale::check_old_image(operator, &operator.cluster.nodes[0]);
        checks.step("a disk does not serve after its old image", TIMEOUT, stale_check).await??;
        // Chunks that were made while the node was down have a copy less.
        if plan.survives_node_loss() {
            checks.heal(false).await?;
        }
    }
    if plan.survives_node_loss() && rng.u8(..3) == 0 {
        let loss = master_loss::lose_with_a_node(operator);
        checks.step("the masters are not recovered", TIMEOUT, loss).await?;
        checks.read_back(&mut tenants, None).await?;
        checks.heal(false).await?;
    }
    if plan.damage == Damage::TwoNodes && rng.bool() {
        checks.step("requests go unanswered", TIMEOUT, tenants[0].work_briefly()).await??;
        checks.heal(false).await?;
        remover.take();
        blackouts::destroy_two_tails(operator).await;
    } else if plan.damage == Damage::TwoNodes {
        checks.destroy_two_nodes();
    } else if plan.survives_node_loss() && rng.bool() {
        checks.survive_node_loss(&mut tenants).await?;
    } else if plan.damage == Damage::None && !plan.overcommit && rng.u8(..3) == 0 {
        let acceptance = blackouts::boot_one_server(operator);
        checks.step("segments wait after accept-loss", TIMEOUT, acceptance).await??;
    } else if rng.bool() {
        tracing::info!("a last blackout");
        operator.cluster.cut_power();
        operator.cluster.boot_where(|_| true);
    }
    checks.read_back(&mut tenants, None).await?;
    if plan.damage == Damage::TwoNodes {
        checks.heal(true).await?;
    }
    if plan.is_beyond_repair() {
        checks.step("the scrub does not finish", TIMEOUT, checks.scrub()).await??;
        for tenant in &mut tenants {
            tenant.accept_loss().await?;
        }
        world.tolerates_loss.set(false);
        checks.read_back(&mut tenants, Some(Activity::Write)).await?;
        world.tolerates_loss.set(true);
        checks.step("requests go unanswered", TIMEOUT, tenants[0].work_briefly()).await??;
        blackouts::destroy_a_unit(operator);
        checks.read_back(&mut tenants, None).await?;
    }
    if plan.overcommit {
        for tenant in &mut tenants {
            tenant.delete_snapshots().await?;
        }
        checks.read_back(&mut tenants, Some(Activity::Trim)).await?;
        let has_room = |status: &pb::Status| status.usable_free_bytes >= status.usable_bytes / 4;
        checks.step("trims free no space", SPACE_TIMEOUT, checks.until(has_room)).await?;
        world.tolerates_no_space.set(false);
        tenants.push(Tenant::create(operator, 8).await?);
        let newest = tenants.len() - 1;
        checks.read_back(&mut tenants[newest..], Some(Activity::Write)).await?;
    }

    for tenant in tenants {
        checks.step("a volume is not deleted", TIMEOUT, tenant.delete()).await??;
    }
    let is_empty = |status: &pb::Status| {
        let mut disks = status.nodes.iter().flat_map(|node| &node.disks);
        status.chunks == 0 && disks.all(|disk| disk.state != "up" || disk.used_bytes == 0)
    };
    checks.step("space does not come back", SPACE_TIMEOUT, checks.until(is_empty)).await?;
    checks.heal(false).await?;
    upgrade::check_finished(operator).await
}

/// The steps of the final checks, which run as the operator.
struct FinalChecks<'a>(&'a Operator);

impl FinalChecks<'_> {
    /// Awaits `step`. On a timeout, reports `failure` with the problems that the status lists.
    async fn step<T>(
        &self,
        failure: &str,
        limit: Duration,
        step: impl Future<Output = T>,
    ) -> Result<T, Violation> {
        if let Ok(value) = timeout(limit, step).await {
            return Ok(value);
        }
        // Masters that are still blank would refuse the operator's joined handle.
        let masters = self.0.client.masters().unjoined();
        let status = masters.call(pb::GetStatus {}).await;
        tracing::info!("{status:#?}");
        let problems = status.map_or_else(|error| vec![error.to_string()], |it| it.problems);
        Err(Violation::Stuck(format!("{failure}; the status says {problems:?}")))
    }

    async fn until(&self, holds: impl Fn(&pb::Status) -> bool) {
        while !holds(&self.0.status().await) {
            sleep(POLL).await;
        }
    }

    /// Waits until GC, repair and balancing have stopped adding to the Raft log.
    async fn await_quiet(&self) {
        let (masters, mut seen) = (&self.0.cluster.masters, None);
        while seen.replace(masters.commands()) != Some(masters.commands()) {
            sleep(QUIET_TIME).await;
        }
        self.0.world().count(Activity::CameToRest);
    }

    /// Waits until no volume has data in a code other than its own.
    async fn await_converted(&self) -> Result<(), Violation> {
        let has_old_code = |volume: &pb::VolumeInfo| {
            volume.stored_as.keys().any(|kept| kept.starts_with("rs") && *kept != volume.redundancy)
        };
        while self.0.require(pb::ListVolumes {}).await?.volumes.iter().any(has_old_code) {
            sleep(POLL).await;
        }
        self.0.world().count(Activity::Settled);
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
            self.step("the cluster does not heal", TIMEOUT, healthy()).await?;
            let lost = self.step("the scrub does not finish", TIMEOUT, self.scrub()).await??;
            if lost > 0 {
                return Err(Violation::Data(format!("a scrub finds {lost} blocks lost")));
            }
        }
        self.step("the cluster does not heal", TIMEOUT, healthy()).await
    }

    /// Returns the number of blocks lost.
    async fn scrub(&self) -> Result<u64, Violation> {
        let mut progress = self.0.require(pb::Scrub { generation: 0 }).await?;
        while !progress.finished {
            sleep(POLL).await;
            progress = self.0.require(pb::Scrub { generation: progress.generation }).await?;
        }
        Ok(progress.lost_blocks)
    }

    /// Checks that a healthy cluster takes a node's work over in time, and then the node back.
    async fn restart_gracefully(&self, index: usize) -> Result<(), Violation> {
        let (cluster, node) = (&self.0.cluster, &self.0.cluster.nodes[index]);
        if cluster.stop(node, HAND_OVER_LIMIT).await == Some(false) {
            return Err(Violation::Stuck(format!("{} cannot hand its work over", node.name)));
        }
        cluster.boot(node);
        self.heal(false).await
    }

    fn destroy_two_nodes(&self) {
        let (cluster, mut rng) = (&self.0.cluster, new_rng());
        for node in rng.choose_multiple(cluster.stores(), 2) {
            node.is_damaged.set(true);
            let wipe = rng.bool();
            tracing::info!(node.name, wipe, "destroying its data");
            if wipe {
                cluster.replace_disks(node, &node.disks());
            } else {
                node.disks().iter().for_each(|disk| rot(disk, 10, &mut rng));
            }
        }
        cluster.world.count(Activity::TwoCopiesDestroyed);
    }

    /// Checks that all requests end and all data reads back while a node stays down after a
    /// blackout.
    async fn survive_node_loss(&self, tenants: &mut [Tenant]) -> Result<(), Violation> {
        let (operator, dead) = (self.0, Cell::new(None));
        let is_waiting = Cell::new(false);
        let blackout = async {
            let node = blackouts::lose_a_server(operator).await;
            dead.set(Some(node));
            // Two replicas that were both torn out of order look damaged, so segment recovery waits
            // for the third.
            blackouts::await_blocked(operator, "damaged or torn").await;
            is_waiting.set(true);
            operator.cluster.boot(node);
            std::future::pending().await
        };
        let work = async {
            self.step("requests go unanswered", TIMEOUT, tenants[0].work_briefly()).await??;
            while dead.get().is_none() {
                sleep(POLL).await;
            }
            self.read_back(tenants, None).await
        };
        select(pin!(work), pin!(blackout)).await.factor_first().0?;
        dead.get().inspect(|node| operator.cluster.boot(node));
        if !is_waiting.get() {
            operator.world().count(Activity::RecoveredWithoutServer);
        }
        Ok(())
    }

    async fn read_back(
        &self,
        tenants: &mut [Tenant],
        change: Option<Activity>,
    ) -> Result<(), Violation> {
        for tenant in tenants {
            self.step("data does not read back", TIMEOUT, tenant.check_all(change)).await??;
        }
        Ok(())
    }
}
