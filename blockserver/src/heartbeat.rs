//! Sends heartbeats to the masters, and publishes their directives to the workers.

use std::{collections::BTreeMap, rc::Rc};

use cairn_protocol::{HeartbeatPace, VERSION, control::MasterError, pb};
use cairn_reactor::{next_tick, random, sleep_until};
use tracing::{info, warn};

use crate::cluster::Cluster;

fn merge_routes(known: &[pb::DiskRoute], changes: &[pb::DiskRoute]) -> Vec<pb::DiskRoute> {
    let routes: BTreeMap<_, _> = known.iter().chain(changes).map(|it| (it.id, it)).collect();
    routes.into_values().cloned().collect()
}

pub async fn run(cluster: Rc<Cluster>) {
    let Cluster { config, fabric, masters, heartbeat_state, .. } = &*cluster;
    let node = pb::NodeIdentity {
        name: config.name.clone(),
        address: config.address.to_string(),
        failure_domain: config.failure_domain.clone(),
        threads: heartbeat_state.thread_count.into(),
        instance: random(),
        version: VERSION.to_owned(),
        ..Default::default()
    };
    let (mut assignments_digest, mut disks_digest, mut all_usage) = (0, 0, true);
    let mut last_error: Option<MasterError> = None;
    let mut pace = HeartbeatPace::default();
    loop {
        let next = next_tick(pace.next_interval());
        if heartbeat_state.take_disks_invalid() {
            disks_digest = 0;
        }
        let usage = heartbeat_state.take_usage(all_usage);
        let node = Some(pb::NodeIdentity { rdma: fabric.rdma_summary(), ..node.clone() });
        let request = pb::BlockHeartbeat { node, assignments_digest, disks_digest, usage };
        match masters.call(request).await {
            Ok(reply) => {
                if last_error.take().is_some() {
                    info!("the masters answer again");
                }
                pace.note_space(reply.free_permille.into(), 1000);
                let mut directives = heartbeat_state.directives();
                let mut changed = directives.free_permille != reply.free_permille;
                directives.free_permille = reply.free_permille;
                if reply.assignments_digest != assignments_digest {
                    (directives.assignments, changed) = (Some(reply.assignments.into()), true);
                }
                if reply.disks_digest != disks_digest {
                    let known = directives.disks.as_deref().filter(|_| reply.disks_are_changes);
                    let disks =
                        known.map(|it| merge_routes(it, &reply.disks)).unwrap_or(reply.disks);
                    (directives.disks, changed) = (Some(disks.into()), true);
                }
                if changed {
                    heartbeat_state.publish(directives);
                }
                (assignments_digest, disks_digest) = (reply.assignments_digest, reply.disks_digest);
                all_usage = reply.send_usage;
            }
            Err(error) => {
                if last_error.as_ref().is_none_or(|known| known.code() != error.code()) {
                    warn!(%error, "the BlockServer's heartbeat failed; it keeps trying");
                }
                (last_error, all_usage) = (Some(error), true);
            }
        }
        sleep_until(next).await;
    }
}
