//! Monitors the free space on the file system of a master's directory.
//!
//! A master warns early, and transfers leadership before its writes would fail. It stays a follower
//! for as long as its writes succeed.

use std::{
    convert::Infallible,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use tokio::{sync::Notify, task::spawn_blocking, time::timeout};

use crate::{control, master::Node, metrics, peers::lock, proto::Condition};

const MIB: u64 = 1 << 20;
/// A leader needs this much free space, plus room for two more Raft snapshots.
const RESERVE_BYTES: u64 = 4 * MIB;
/// The warning starts at this much free space or a tenth of the file system, whichever is less, and
/// no later than at twice what a leader needs.
const WARNING_BYTES: u64 = 1 << 30;
const INTERVAL: Duration = Duration::from_secs(1);
/// A leadership transfer delays calls, so a failed one is retried only after this long.
const HAND_OVER_INTERVAL: Duration = Duration::from_secs(5);
const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);
const TRIAL_FILE: &str = "write-trial";
const TRIAL_BYTES: usize = 64 << 10;

/// The result of the latest check of free space, and the signal that triggers an early check.
#[derive(Default)]
pub struct Space {
    condition: Mutex<Condition>,
    write_failed: Notify,
}

impl Space {
    pub fn condition(&self) -> Condition {
        lock(&self.condition).clone()
    }

    pub fn is_full(&self) -> bool {
        lock(&self.condition).is_full
    }
}

/// `Low` causes a warning. `Full` also makes a leader transfer leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Room {
    Ample,
    Low,
    Full,
}

fn judge(free_bytes: u64, total_bytes: u64, snapshot_bytes: u64) -> Room {
    let needed = RESERVE_BYTES + 2 * snapshot_bytes;
    match free_bytes {
        free if free < needed => Room::Full,
        free if free < WARNING_BYTES.min(total_bytes / 10).max(2 * needed) => Room::Low,
        _ => Room::Ample,
    }
}

/// The status and the free bytes, or `None` if the file system does not report them.
fn measure(directory: &Path, snapshot_bytes: u64) -> Option<(Room, u64)> {
    let found = rustix::fs::statvfs(directory).ok().filter(|it| it.f_blocks > 0)?;
    let [free, total] =
        [found.f_bavail, found.f_blocks].map(|it| it.saturating_mul(found.f_frsize));
    let room = judge(free, total, snapshot_bytes);
    metrics::FREE_BYTES.set(free.try_into().unwrap_or(i64::MAX));
    metrics::SPACE_LOW.set((room != Room::Ample).into());
    Some((room, free))
}

/// A quota, or a lack of inodes, shows only in a write.
fn try_writing(directory: &Path) -> io::Result<()> {
    let path = directory.join(TRIAL_FILE);
    let mut file = File::create(&path)?;
    fs::remove_file(path)?;
    file.write_all(&vec![1; TRIAL_BYTES])?;
    file.sync_data()
}

/// Whether a master that has stopped for lack of room should start again.
pub fn has_room(directory: &Path) -> bool {
    // There may have been no room even for the directory.
    let Some(present) = directory.ancestors().find(|it| it.exists()) else { return true };
    measure(present, 0).is_none_or(|(room, _)| room != Room::Full)
        && (present != directory || try_writing(directory).is_ok())
}

/// For a leader that could not write its audit log: triggers a check, and waits briefly for a
/// leadership transfer to begin, if another master can lead.
pub async fn after_failed_write(node: &Node) {
    node.space.write_failed.notify_one();
    if !control::successors(node).is_empty() {
        control::until(HAND_OVER_LIMIT, || node.desk().is_none()).await;
    }
}

pub async fn watch(node: &Node) -> Infallible {
    let (mut is_suspect, mut logged, mut handed_over) = (false, Room::Ample, None::<Instant>);
    loop {
        let (directory, snapshot_bytes) = (node.directory.clone(), node.store.snapshot_bytes());
        let look = move || {
            let refusal = is_suspect.then(|| try_writing(&directory).err()).flatten();
            (measure(&directory, snapshot_bytes), refusal)
        };
        let (measured, refusal) = spawn_blocking(look).await.unwrap_or_default();
        is_suspect = refusal.is_some();
        let (room, problem) = describe(&node.directory, measured, refusal);
        match &problem {
            _ if room == logged => {}
            Some(problem) => tracing::warn!("this master {problem}"),
            None => tracing::info!("the master's directory has room again"),
        }
        logged = room;
        *lock(&node.space.condition) = Condition {
            free_bytes: measured.map(|(_, free)| free),
            is_full: room == Room::Full,
            problems: problem.into_iter().collect(),
            ..Condition::default()
        };

        if room == Room::Full
            && node.desk().is_some()
            && !control::successors(node).is_empty()
            && handed_over.is_none_or(|at| at.elapsed() > HAND_OVER_INTERVAL)
        {
            tracing::warn!("transferring leadership: no space in {:?}", node.directory);
            control::pass_lead(node).await;
            handed_over = Some(Instant::now());
        }
        is_suspect |= timeout(INTERVAL, node.space.write_failed.notified()).await.is_ok();
    }
}

fn describe(
    directory: &Path,
    measured: Option<(Room, u64)>,
    refusal: Option<io::Error>,
) -> (Room, Option<String>) {
    let (room, free) = measured.unwrap_or((Room::Ample, 0));
    let left = format!("has less than {} MiB free for {directory:?}", free / MIB + 1);
    let (room, problem) = match (room, refusal) {
        (Room::Full, _) => (room, format!("{left}, so it leads only if no other can")),
        (_, Some(error)) => (Room::Full, format!("cannot write in {directory:?} ({error})")),
        (Room::Low, None) => (room, format!("{left}, and stops when that is full")),
        (Room::Ample, None) => return (room, None),
    };
    (room, Some(format!("{problem}; make room on that file system")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_comes_well_before_a_leader_must_go() {
        for (free, total, snapshot, expected) in [
            (1100, 500_000, 0, Room::Ample),
            (1000, 500_000, 0, Room::Low),
            (900, 8000, 0, Room::Ample),
            (700, 8000, 0, Room::Low),
            (7, 16, 0, Room::Low),
            (3, 16, 0, Room::Full),
            (1900, 500_000, 500, Room::Low),
            (1000, 500_000, 500, Room::Full),
        ] {
            assert_eq!(judge(free * MIB, total * MIB, snapshot * MIB), expected, "{free}");
        }
    }
}
