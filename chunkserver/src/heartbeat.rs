//! The task that sends heartbeats to the masters, and dispatches their directives.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use cairn_fabric::Fabric;
use cairn_protocol::control::HEARTBEAT_INTERVAL;
use cairn_protocol::{ChunkId, DiskId, HeartbeatPace, VERSION, pb};
use cairn_reactor::{Instant, next_tick, now, random, sleep, sleep_until};

use crate::metrics;
use crate::node::Node;

const REVISION_POLL: Duration = Duration::from_millis(5);
const MOUNT_POLL: Duration = Duration::from_millis(20);
/// At boot a node's only device may appear a little after its daemon. Reads wait for a node that
/// is down, but fail if their disks are missing.
const FIRST_DISK_WAIT: Duration = Duration::from_secs(3);
const ARCHIVE_WAKE_INTERVAL: Duration = Duration::from_secs(2);
/// The most replicas in a heartbeat, until the masters set the limit.
const FIRST_REPORTS_MAX: usize = 256;

pub(crate) async fn run(node: Arc<Node>, fabric: Fabric) {
    metrics::register();
    cairn_ussfs::register_metrics();
    // The masters take a disk that a heartbeat omits to be gone.
    while node.workers_up.load(Acquire) < node.threads {
        sleep(MOUNT_POLL).await;
    }
    let limit = now() + FIRST_DISK_WAIT;
    while node.heartbeat.is_empty() && now() < limit {
        sleep(MOUNT_POLL).await;
    }
    let identity = pb::NodeIdentity {
        name: node.config.name.clone(),
        address: node.config.address.to_string(),
        failure_domain: node.config.failure_domain.clone(),
        default_domain: node.config.default_domain,
        machine: node.config.machine,
        threads: node.threads.try_into().expect("it came from a u16"),
        instance: random().max(1),
        version: VERSION.to_owned(),
        ..Default::default()
    };
    let (mut begins_inventory, mut last_error) = (true, None);
    let (mut reports_max, mut reported_serial) = (FIRST_REPORTS_MAX, 0);
    let (mut woken_at, mut pace, mut is_early) = (None, HeartbeatPace::default(), false);
    for serial in 1.. {
        node.limits.expire();
        let mut report = node.heartbeat.report(begins_inventory, reports_max);
        report.node = Some(pb::NodeIdentity { rdma: fabric.rdma_summary(), ..identity.clone() });
        (report.serial, report.reported_serial) = (serial, reported_serial);
        let capacity_bytes: u64 = report.disks.iter().map(|disk| disk.capacity_bytes).sum();
        let used_bytes = report.disks.iter().map(|disk| disk.used_bytes).sum();
        pace.note_space(capacity_bytes.saturating_sub(used_bytes), capacity_bytes);
        let next = next_tick(pace.next_interval());
        report.early = std::mem::replace(&mut is_early, next < next_tick(HEARTBEAT_INTERVAL));
        report.unmounted = node.slots.problems();
        metrics::observe_disks(&report.disks, report.unmounted.len());
        begins_inventory = report.begins_inventory;
        let changes: Vec<_> =
            report.replicas.iter().map(|r| (DiskId(r.disk), ChunkId(r.chunk))).collect();
        let more = report.more;
        let answer = node.masters.call(report).await;
        node.masters_reachable.store(answer.is_ok(), Relaxed);
        match answer {
            Ok(directives) => {
                if last_error.take().is_some() {
                    tracing::info!("the masters answer heartbeats again");
                }
                if begins_inventory || !changes.is_empty() {
                    reported_serial = serial;
                }
                let send_again = if directives.send_inventory { !begins_inventory } else { more };
                begins_inventory = directives.send_inventory;
                reports_max = (directives.reports_max as usize).max(1);
                let has_revisions = !directives.revisions.is_empty();
                node.heartbeat.dispatch(directives);
                // Report a new revision soon: until then the disk waits, or a clone could pass for
                // it.
                while has_revisions
                    && !send_again
                    && node.heartbeat.has_pending_revision()
                    && now() < next
                {
                    sleep(REVISION_POLL).await;
                }
                if send_again || has_revisions {
                    continue;
                }
            }
            Err(error) => {
                node.heartbeat.mark_unreported(changes);
                // The masters may be checking their state against the disks, or be blank.
                if woken_at.is_none_or(|at: Instant| at.elapsed() >= ARCHIVE_WAKE_INTERVAL) {
                    woken_at = Some(now());
                    node.heartbeat.wake_archives();
                }
                if last_error.replace(error.code()) != Some(error.code()) {
                    tracing::warn!(%error, "a heartbeat failed");
                }
            }
        }
        sleep_until(next).await;
    }
}
