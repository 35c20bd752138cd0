//! The disks in a ChunkServer's heartbeats, and the order in which their reports are applied.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{DiskId, pb};

use crate::{
    State, View,
    failure::{ApiResult, Code, refuse, sanitize},
    state::nodes::was_removed,
    stored::{self, Role, disk::Condition},
};

const DISKS_MAX: usize = 1024;
const DISK_MAX_BYTES: u64 = 1 << 50;
const ALIGNMENT_MAX_BYTES: u32 = 1 << 20;
/// The bounds on a node's share of [`crate::Settings::reports_per_round`].
const REPORTS_MIN: usize = 256;
const REPORTS_MAX: usize = 8192;

/// Validates the disks that a node reports, and converts them to stored records.
pub fn disk_records(node: &str, reports: &[pb::DiskReport]) -> ApiResult<Vec<stored::Disk>> {
    let ids: BTreeSet<_> = reports.iter().map(|disk| disk.id).collect();
    if ids.len() < reports.len() || ids.len() > DISKS_MAX {
        let message = format!("node {node} reports one disk twice, or more than {DISKS_MAX} disks");
        return refuse(Code::Invalid, message);
    }
    let record = |disk: &pb::DiskReport| {
        let works = disk.failure.is_empty();
        let sound = disk.alignment_bytes.is_power_of_two()
            && disk.alignment_bytes <= ALIGNMENT_MAX_BYTES
            && disk.extent_bytes > 0;
        if disk.capacity_bytes > DISK_MAX_BYTES
            || disk.incarnation >= u16::MAX.into()
            || works && !sound
        {
            let message =
                format!("node {node} reports an impossible shape for disk {}", DiskId(disk.id));
            return refuse(Code::Invalid, message);
        }
        Ok(stored::Disk {
            id: disk.id,
            node: node.to_owned(),
            path: sanitize(&disk.path),
            thread: disk.thread,
            capacity_bytes: disk.capacity_bytes,
            alignment_bytes: disk.alignment_bytes,
            extent_bytes: disk.extent_bytes,
            condition: if works { Condition::Present } else { Condition::Retired }.into(),
            failure: sanitize(&disk.failure),
            ..stored::Disk::default()
        })
    };
    reports.iter().filter(|disk| disk.id != 0).map(record).collect()
}

/// How every notice about a node's unused disks begins.
fn unused_disk_prefix(node: &str) -> String {
    format!("Node {node} does not use")
}

fn describe_removed(node: &str, id: DiskId, path: &str) -> String {
    format!(
        "{} disk {id} ({path}), which was removed; take it out of `chunkserver.disks`, and reload \
         the node.",
        unused_disk_prefix(node)
    )
}

/// Adds notices for the paths at which a ChunkServer has no disk. Returns whether the server
/// still counts as down: it started with no disk, and nothing shows that its disks are lost.
/// Reads then wait for the server, whereas they would fail if its disks counted as missing.
pub fn hear_unmounted(
    view: &mut View,
    name: &str,
    instance: u64,
    heartbeat: &pb::ChunkHeartbeat,
) -> bool {
    let start = unused_disk_prefix(name);
    view.withdraw_notices(&start);
    for disk in heartbeat.unmounted.iter().take(DISKS_MAX) {
        view.notice(match disk.removed {
            0 => format!("{start} one of its `chunkserver.disks`: {}.", sanitize(&disk.cause)),
            id => describe_removed(name, DiskId(id), &sanitize(&disk.path)),
        });
    }
    let is_lost =
        |path| heartbeat.unmounted.iter().any(|it| it.is_lost && sanitize(&it.path) == path);
    let mut known = view.state.chunks.disks_of(name).map(|(_, disk)| &disk.record);
    let process = view.state.nodes.process(name, Role::Chunkserver);
    heartbeat.disks.is_empty()
        && !heartbeat.unmounted.is_empty()
        && process.is_some_and(|it| it.instance != instance)
        && known.any(|disk| disk.is_present() && !is_lost(disk.path.as_str()))
}

/// Leaves out disks that were removed.
pub fn skip_removed_disks(
    view: &mut View,
    name: &str,
    disks: &mut Vec<stored::Disk>,
) -> ApiResult<()> {
    let (state, reported) = (view.state, disks.len());
    let is_removed = |id| state.disk(DiskId(id)).is_some_and(stored::Disk::is_removed);
    for disk in disks.extract_if(.., |disk| is_removed(disk.id)) {
        view.notice(describe_removed(name, DiskId(disk.id), &disk.path));
    }
    if reported > 0 && disks.is_empty() && !view.state.nodes.contains_key(name) {
        return Err(was_removed(name));
    }
    Ok(())
}

/// The most replica reports per heartbeat. After a change of leader every node sends its
/// inventory, and other calls wait behind one piece from each node.
pub fn reports_max(view: &View) -> u32 {
    let round = view.settings.reports_per_round;
    let share = (round / view.state.nodes.len().max(1)).max(REPORTS_MIN.min(round));
    share.min(REPORTS_MAX).try_into().expect("a small number")
}

/// The last heartbeat that this leader accepted from a ChunkServer.
struct Session {
    instance: u64,
    serial: u64,
    /// The disks whose reports are accepted.
    disks: Vec<DiskId>,
}

/// Keeps late, repeated and missed heartbeats from corrupting what the leader knows of replicas.
#[derive(Default)]
pub struct ChunkSessions(BTreeMap<String, Session>);

impl ChunkSessions {
    /// The serial of the last heartbeat that was accepted from this process.
    pub fn last_serial(&self, name: &str, instance: u64) -> Option<u64> {
        self.0.get(name).filter(|it| it.instance == instance).map(|it| it.serial)
    }

    /// Whether this leader has received all that the process reported before this heartbeat.
    pub fn is_in_sync(&self, name: &str, instance: u64, heartbeat: &pb::ChunkHeartbeat) -> bool {
        self.last_serial(name, instance) >= Some(heartbeat.reported_serial)
    }

    /// Gives the monitor the reports on `disks`. It forgets a disk of which it may have missed one.
    pub fn apply(
        &mut self,
        view: &mut View,
        name: &str,
        instance: u64,
        disks: &[DiskId],
        heartbeat: &mut pb::ChunkHeartbeat,
    ) {
        let in_sync = self.is_in_sync(name, instance, heartbeat);
        let session = Session { instance, serial: heartbeat.serial, disks: disks.to_vec() };
        let previous = self.0.insert(name.to_owned(), session);
        let restarted = previous.as_ref().is_some_and(|previous| previous.instance != instance);
        // This could be a late heartbeat of a process that has died. So an inventory counts only if
        // it follows a reply to the same process.
        heartbeat.begins_inventory &= !restarted;
        let known = previous.filter(|_| in_sync).map(|p| p.disks).unwrap_or_default();
        for &disk in disks.iter().filter(|disk| !known.contains(disk)) {
            view.monitor.forget_inventory(view.state, disk);
        }
        view.monitor.apply_reports(view.state, disks, heartbeat);
    }

    pub fn forget_removed(&mut self, state: &State) {
        self.0.retain(|name, _| state.nodes.contains_key(name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::Fixture;

    #[test]
    fn an_inventory_is_void_after_a_missed_heartbeat_or_a_restart() {
        let (fixture, mut sessions) = (Fixture::new(1, 0), ChunkSessions::default());
        for (instance, serial, reported_serial, begins_inventory, is_inventoried) in [
            (1, 1, 0, true, true),
            (1, 2, 1, false, true),
            (1, 4, 3, false, false),
            (1, 5, 4, true, true),
            (2, 1, 0, true, false),
            (2, 2, 0, true, true),
        ] {
            let disks = vec![pb::DiskReport { id: 1, ..<_>::default() }];
            let mut heartbeat = pb::ChunkHeartbeat {
                serial,
                reported_serial,
                begins_inventory,
                disks,
                ..<_>::default()
            };
            fixture.cluster.update(|view| {
                sessions.apply(view, "c1", instance, &[DiskId(1)], &mut heartbeat);
                assert_eq!(
                    view.monitor.replicas.is_inventoried(DiskId(1)),
                    is_inventoried,
                    "{instance} {serial}"
                );
            });
            assert_eq!(sessions.last_serial("c1", instance), Some(serial));
        }
    }
}
