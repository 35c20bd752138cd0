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

use crate::{control, master::MasterNode, metrics, peers::lock, proto::MasterHealth};

const MIB: u64 = 1 << 20;
/// A leader needs this much free space, plus room for two more Raft snapshots.
const RESERVE_BYTES: u64 = 4 * MIB;
/// The warning starts at this much free space or a tenth of the file system, whichever is less, and
/// no later than at twice what a leader needs.
const WARNING_BYTES: u64 = 1 << 30;
const INTERVAL: Duration = Duration::from_secs(1);
/// A leadership transfer delays calls, so a failed one is retried only after this long.
const TRANSFER_INTERVAL: Duration = Duration::from_secs(5);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);
const TEST_FILE: &str = "write-trial";
const TEST_BYTES: usize = 64 << 10;

/// The result of the latest check of free space, and the signal that triggers an early check.
#[derive(Default)]
pub struct SpaceMonitor {
    health: Mutex<MasterHealth>,
    write_failed: Notify,
}

impl SpaceMonitor {
    pub fn health(&self) -> MasterHealth {
        lock(&self.health).clone()
    }

    pub fn is_full(&self) -> bool {
        lock(&self.health).is_full
    }
}

/// `Low` causes a warning. `Full` also makes a leader transfer leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SpaceStatus {
    Enough,
    Low,
    Full,
}

fn classify(free_bytes: u64, total_bytes: u64, snapshot_bytes: u64) -> SpaceStatus {
    let needed = RESERVE_BYTES + 2 * snapshot_bytes;
    match free_bytes {
        free if free < needed => SpaceStatus::Full,
        free if free < WARNING_BYTES.min(total_bytes / 10).max(2 * needed) => SpaceStatus::Low,
        _ => SpaceStatus::Enough,
    }
}

/// The status and the free bytes, or `None` if the file system does not report them.
fn measure(directory: &Path, snapshot_bytes: u64) -> Option<(SpaceStatus, u64)> {
    let found = rustix::fs::statvfs(directory).ok().filter(|it| it.f_blocks > 0)?;
    let [free, total] =
        [found.f_bavail, found.f_blocks].map(|it| it.saturating_mul(found.f_frsize));
    let space = classify(free, total, snapshot_bytes);
    metrics::FREE_BYTES.set(free.try_into().unwrap_or(i64::MAX));
    metrics::SPACE_LOW.set((space != SpaceStatus::Enough).into());
    Some((space, free))
}

/// A quota, or a lack of inodes, shows only in a write.
fn try_writing(directory: &Path) -> io::Result<()> {
    let path = directory.join(TEST_FILE);
    let mut file = File::create(&path)?;
    fs::remove_file(path)?;
    file.write_all(&vec![1; TEST_BYTES])?;
    file.sync_data()
}

/// Whether a master that has stopped for lack of room should start again.
pub fn has_room(directory: &Path) -> bool {
    // There may have been no room even for the directory.
    let Some(present) = directory.ancestors().find(|it| it.exists()) else { return true };
    measure(present, 0).is_none_or(|(space, _)| space != SpaceStatus::Full)
        && (present != directory || try_writing(directory).is_ok())
}

/// For a leader that could not write its audit log: triggers a check, and waits briefly for a
/// leadership transfer to begin, if another master can lead.
pub async fn after_failed_write(node: &MasterNode) {
    node.space.write_failed.notify_one();
    if !control::successors(node).is_empty() {
        control::poll_until(TRANSFER_TIMEOUT, || node.call_queue().is_none()).await;
    }
}

pub async fn watch(node: &MasterNode) -> Infallible {
    let (mut needs_write_test, mut logged, mut transferred_at) =
        (false, SpaceStatus::Enough, None::<Instant>);
    loop {
        let (directory, snapshot_bytes) = (node.directory.clone(), node.store.snapshot_bytes());
        let check = move || {
            let write_error = needs_write_test.then(|| try_writing(&directory).err()).flatten();
            (measure(&directory, snapshot_bytes), write_error)
        };
        let (measured, write_error) = spawn_blocking(check).await.unwrap_or_default();
        needs_write_test = write_error.is_some();
        let (space, problem) = describe(&node.directory, measured, write_error);
        match &problem {
            _ if space == logged => {}
            Some(problem) => tracing::warn!("this master {problem}"),
            None => tracing::info!("the master's directory has room again"),
        }
        logged = space;
        *lock(&node.space.health) = MasterHealth {
            free_bytes: measured.map(|(_, free)| free),
            is_full: space == SpaceStatus::Full,
            problems: problem.into_iter().collect(),
            ..MasterHealth::default()
        };

        if space == SpaceStatus::Full
            && node.call_queue().is_some()
            && !control::successors(node).is_empty()
            && transferred_at.is_none_or(|at| at.elapsed() > TRANSFER_INTERVAL)
        {
            tracing::warn!("transferring leadership: no space in {:?}", node.directory);
            control::transfer_leadership(node).await;
            transferred_at = Some(Instant::now());
        }
        needs_write_test |= timeout(INTERVAL, node.space.write_failed.notified()).await.is_ok();
    }
}

fn describe(
    directory: &Path,
    measured: Option<(SpaceStatus, u64)>,
    write_error: Option<io::Error>,
) -> (SpaceStatus, Option<String>) {
    let (space, free) = measured.unwrap_or((SpaceStatus::Enough, 0));
    let left = format!("has less than {} MiB free for {directory:?}", free / MIB + 1);
    let (space, problem) = match (space, write_error) {
        (SpaceStatus::Full, _) => (space, format!("{left}, so it leads only if no other can")),
        (_, Some(error)) => (SpaceStatus::Full, format!("cannot write in {directory:?} ({error})")),
        (SpaceStatus::Low, None) => (space, format!("{left}, and stops when that is full")),
        (SpaceStatus::Enough, None) => return (space, None),
    };
    (space, Some(format!("{problem}; make room on that file system")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_comes_well_before_a_leader_must_step_down() {
        for (free, total, snapshot, expected) in [
            (1100, 500_000, 0, SpaceStatus::Enough),
            (1000, 500_000, 0, SpaceStatus::Low),
            (900, 8000, 0, SpaceStatus::Enough),
            (700, 8000, 0, SpaceStatus::Low),
            (7, 16, 0, SpaceStatus::Low),
            (3, 16, 0, SpaceStatus::Full),
            (1900, 500_000, 500, SpaceStatus::Low),
            (1000, 500_000, 500, SpaceStatus::Full),
        ] {
            assert_eq!(classify(free * MIB, total * MIB, snapshot * MIB), expected, "{free}");
        }
    }
}
