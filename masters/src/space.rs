//! Monitors the free space on the file system of a master's directory.
//!
//! A master warns early, and transfers leadership before its writes would fail. It stays a follower
//! for as long as its writes succeed.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, task::spawn_blocking, time::timeout};

use crate::{metrics, proto::MasterHealth};

const MIB: u64 = 1 << 20;
/// A leader needs this much free space, plus room for two more Raft snapshots.
const RESERVE_BYTES: u64 = 4 * MIB;
/// The warning starts at this much free space or a tenth of the file system, whichever is less, and
/// no later than at twice what a leader needs.
const WARNING_BYTES: u64 = 1 << 30;
const INTERVAL: Duration = Duration::from_secs(1);
const TEST_FILE: &str = "write-trial";
const TEST_BYTES: usize = 64 << 10;

/// The result of the latest check of free space, and the signal that triggers an early check.
#[derive(Default)]
pub struct SpaceMonitor {
    latest: Mutex<SpaceCheck>,
    write_failed: Notify,
}

#[derive(Clone, Default)]
struct SpaceCheck {
    status: SpaceStatus,
    free_bytes: Option<u64>,
    problem: Option<String>,
    /// A write has failed, so the next check tries one too.
    needs_write_test: bool,
}

impl SpaceMonitor {
    pub fn health(&self) -> MasterHealth {
        let SpaceCheck { status, free_bytes, problem, .. } = self.latest.lock().clone();
        let (is_full, problems) = (status == SpaceStatus::Full, Vec::from_iter(problem));
        MasterHealth { free_bytes, is_full, problems, ..MasterHealth::default() }
    }

    pub fn is_full(&self) -> bool {
        self.latest.lock().status == SpaceStatus::Full
    }

    /// Makes the next check due at once.
    pub fn note_failed_write(&self) {
        self.write_failed.notify_one();
    }

    pub async fn until_check_is_due(&self) {
        if timeout(INTERVAL, self.write_failed.notified()).await.is_ok() {
            self.latest.lock().needs_write_test = true;
        }
    }

    /// Measures the free space, and logs a change of status.
    pub async fn check(&self, directory: &Path, snapshot_bytes: u64) {
        let (before, path) = (self.latest.lock().clone(), directory.to_owned());
        let check = move || {
            let write_error = before.needs_write_test.then(|| try_writing(&path).err()).flatten();
            (measure(&path, snapshot_bytes), write_error)
        };
        let (measured, write_error) = spawn_blocking(check).await.unwrap_or_default();
        let (free_bytes, needs_write_test) = (measured.map(|it| it.1), write_error.is_some());
        let (status, problem) = describe(directory, measured, write_error);
        match &problem {
            _ if status == before.status => {}
            Some(problem) => tracing::warn!("this master {problem}"),
            None => tracing::info!("the master's directory has room again"),
        }
        *self.latest.lock() = SpaceCheck { status, free_bytes, problem, needs_write_test };
    }
}

/// `Low` causes a warning. `Full` also makes a leader transfer leadership.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum SpaceStatus {
    #[default]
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
