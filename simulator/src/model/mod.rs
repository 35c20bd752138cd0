//! The model of a volume that decides what a read may return. It does no I/O.
//!
//! Each cell keeps every version that was ever written to it. A version becomes *outdated* when a
//! change that certainly came after it is acknowledged, or when a read shows that it is not the
//! newest. A read must return a version that was not outdated when the read began.

pub mod cells;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use self::cells::Tick;

const NEVER: Tick = Tick::MAX;

/// A write, a zeroing or a trim.
#[derive(Clone, Debug)]
pub struct Change {
    pub cells: Range<usize>,
    /// The cells that must have changed once the change is acknowledged.
    pub promised: Range<usize>,
    pub zeros: bool,
    /// The ID of the client queue. A queue's changes take effect in the order in which they began.
    pub queue: Tick,
    pub began: Tick,
}

/// What one change wrote to one cell.
#[derive(Clone, Copy, Debug)]
struct Version {
    zeros: bool,
    queue: Tick,
    began: Tick,
    /// By this tick the change has taken effect, or never will.
    settled: Tick,
    outdated: Tick,
}

impl Version {
    const BLANK: Self = Self { zeros: true, queue: 0, began: 0, settled: 0, outdated: NEVER };

    fn is(&self, cell: usize, bytes: &[u8]) -> bool {
        cells::content((!self.zeros).then_some(self.began), cell) == bytes
    }

    fn name(&self) -> String {
        format!("{} {}", if self.zeros { "zeroing" } else { "write" }, self.began)
    }
}

fn mismatch(cell: usize, bytes: &[u8], versions: &[Version], at: Tick) -> String {
    let found = match versions.iter().rfind(|version| version.is(cell, bytes)) {
        Some(version) => version.name(),
        None if bytes == cells::content(None, cell) => "zeros".to_owned(),
        None => "other bytes".to_owned(),
    };
    let allowed: Vec<_> = versions.iter().filter(|v| v.outdated > at).map(Version::name).collect();
    format!("byte {} holds {found} instead of {}", cells::start(cell), allowed.join(" or "))
}

/// A volume's contents, since it was created, cloned or rolled back.
pub struct History(Vec<Vec<Version>>);

impl History {
    pub fn blank(cells: usize) -> Self {
        Self(vec![vec![Version::BLANK]; cells])
    }

    pub fn grow(&mut self, cells: usize) {
        self.0.resize(cells.max(self.0.len()), vec![Version::BLANK]);
    }

    pub fn cells(&self) -> usize {
        self.0.len()
    }

    pub fn begin(&mut self, change: &Change) {
        let Change { zeros, queue, began, .. } = *change;
        let version = Version { zeros, queue, began, settled: NEVER, outdated: NEVER };
        self.0[change.cells.clone()].iter_mut().for_each(|versions| versions.push(version));
    }

    /// Records the change's final reply. If it failed, any part of it may have taken effect.
    pub fn settle(&mut self, change: &Change, now: Tick) {
        let versions = self.0[change.cells.clone()].iter_mut().flatten();
        versions.filter(|v| v.began == change.began).for_each(|v| v.settled = v.settled.min(now));
    }

    pub fn acknowledge(&mut self, change: &Change, now: Tick) {
        self.settle(change, now);
        for version in self.0[change.promised.clone()].iter_mut().flatten() {
            let queued_before = version.queue == change.queue && version.began < change.began;
            if queued_before || version.settled < change.began {
                version.outdated = version.outdated.min(now);
            }
        }
    }

    /// Records that no change that has already begun can take effect after `now`.
    pub fn fence(&mut self, now: Tick) {
        self.0.iter_mut().flatten().for_each(|version| version.settled = version.settled.min(now));
    }

    /// Like [`Self::fence`], for the changes of one queue.
    pub fn fence_queue(&mut self, queue: Tick, now: Tick) {
        let versions = self.0.iter_mut().flatten();
        versions.filter(|v| v.queue == queue).for_each(|v| v.settled = v.settled.min(now));
    }

    /// Checks a read that lasted from the start of `during` to its end.
    pub fn observe(
        &mut self,
        cells: Range<usize>,
        bytes: &[u8],
        during: Range<Tick>,
    ) -> Result<(), String> {
        for (cell, bytes) in cells::split(cells, bytes) {
            let versions = &mut self.0[cell];
            let is_current = |version: &Version| version.outdated > during.start;
            if !versions.iter().any(|version| is_current(version) && version.is(cell, bytes)) {
                return Err(mismatch(cell, bytes, versions, during.start));
            }
            for version in versions {
                if version.settled < during.start && is_current(version) && !version.is(cell, bytes)
                {
                    version.outdated = version.outdated.min(during.end);
                }
            }
        }
        Ok(())
    }

    /// A snapshot that was taken between `began` and now.
    pub fn cut(&self, began: Tick) -> Cut {
        let current = |versions: &Vec<Version>| {
            versions.iter().filter(|version| version.outdated > began).copied().collect()
        };
        Cut(self.0.iter().map(current).collect())
    }
}

/// The versions that a snapshot may hold. Each read narrows them down.
pub struct Cut(Vec<Vec<Version>>);

impl Cut {
    pub fn cells(&self) -> usize {
        self.0.len()
    }

    /// Checks a read, and that everything read so far existed at one moment.
    pub fn observe(&mut self, cells: Range<usize>, bytes: &[u8]) -> Result<(), String> {
        let mut narrowed = false;
        for (cell, bytes) in cells::split(cells, bytes) {
            if !self.0[cell].iter().any(|version| version.is(cell, bytes)) {
                return Err(mismatch(cell, bytes, &self.0[cell], 0));
            }
            if self.0[cell].len() > 1 {
                self.0[cell].retain(|version| version.is(cell, bytes));
                narrowed = true;
            }
        }
        if narrowed { self.check_moment() } else { Ok(()) }
    }

    fn check_moment(&self) -> Result<(), String> {
        let cells = || self.0.iter().zip(0..);
        let newest = cells().map(|(all, cell)| (all.iter().map(|v| v.began).min(), cell)).max();
        let oldest = cells().map(|(all, cell)| (all.iter().map(|v| v.outdated).max(), cell)).min();
        match newest.zip(oldest) {
            Some(((Some(began), late), (Some(outdated), early))) if outdated < began => {
                Err(format!(
                    "not one cut: byte {} holds change {began}, but byte {} lacks a change \
                     that was acknowledged before, at {outdated}",
                    cells::start(late),
                    cells::start(early)
                ))
            }
            _ => Ok(()),
        }
    }

    /// The history of a clone of the snapshot, or of a volume that is rolled back to it.
    pub fn to_history(&self) -> History {
        let past = |version: &Version| Version { settled: 0, outdated: NEVER, ..*version };
        History(self.0.iter().map(|versions| versions.iter().map(past).collect()).collect())
    }
}
