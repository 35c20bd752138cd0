//! For how long this master knew of no serving leader, so that the next leader can list the outage.
//!
//! Nothing can be committed during such an outage, and the masters that end it may have restarted.
//! So each master keeps the time of its last contact as the modification time of an empty file.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

const FILE: &str = "last-leader-contact";
pub const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// An ordinary election takes less.
const GAP_MIN: Duration = Duration::from_secs(4);
/// A new leader has asked by then.
const GAP_KEPT_FOR: Duration = Duration::from_secs(10);

/// This master's contact with a serving leader, which may be itself.
pub struct LeaderContact {
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last: Option<SystemTime>,
    /// `last`, until it is written to the file.
    unsaved: Option<SystemTime>,
    /// The length of the latest gap, and when it ended.
    gap: Option<(Duration, Instant)>,
}

impl State {
    fn open_gap(&self) -> Option<Duration> {
        let elapsed = self.last.map_or(Duration::MAX, |last| last.elapsed().unwrap_or_default());
        (elapsed >= GAP_MIN).then_some(elapsed)
    }
}

impl LeaderContact {
    pub fn load(directory: &Path) -> Self {
        let path = directory.join(FILE);
        let last = path.metadata().and_then(|file| file.modified()).ok();
        Self { path, state: Mutex::new(State { last, ..State::default() }) }
    }

    pub fn note(&self) {
        let state = &mut *self.state.lock();
        state.gap = state.open_gap().map(|length| (length, Instant::now())).or(state.gap);
        state.last = Some(SystemTime::now());
        state.unsaved = state.last;
    }

    /// The length of a gap that goes on or has just ended: 0 if there is none, and the largest number
    /// if this master has never had a leader before.
    pub fn gap_ms(&self) -> u64 {
        let state = self.state.lock();
        let ended = state.gap.filter(|(_, ended)| ended.elapsed() < GAP_KEPT_FOR);
        let gap = state.open_gap().or(ended.map(|(length, _)| length)).unwrap_or_default();
        gap.as_millis().try_into().unwrap_or(u64::MAX)
    }

    /// Brings the file up to date. A failure to write it only makes an outage look longer.
    pub async fn save(&self) {
        let Some(last) = self.state.lock().unsaved.take() else { return };
        let path = self.path.clone();
        let touch =
            move || File::options().create(true).append(true).open(path)?.set_modified(last);
        tokio::task::spawn_blocking(touch).await.ok();
    }
}
