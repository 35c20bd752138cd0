//! A segment's part in taking a snapshot.
//!
//! The cut is a log record. What comes after it is held back until the coordinator has seen every
//! segment's cut durable, so no write that the snapshot lacks is acknowledged before one it has.

use std::{
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_protocol::{
    Epoch, SnapshotId,
    wire::{self, Code},
};
use cairn_reactor::{Buf, BufList, now, sleep, sleep_until, spawn, sync::oneshot, timeout};

use super::{
    Closed, Segment,
    log::{FREEZE_MAX, Waiter},
};
use crate::{lanes::Outcome, records::Record};

/// A full cluster has no spare to give, and a snapshot goes ahead without one.
const SPARE_WAIT_MAX: Duration = Duration::from_millis(500);

impl Segment {
    pub(super) async fn prepare(self: &Rc<Self>, _: wire::Prepare) -> Result<((), BufList), Code> {
        // The cut needs a chunk, and a segment that is being written needs another after it.
        let written = !self.is_idle();
        self.log.borrow_mut().wants_spare = written;
        self.expect_writes();
        let ready = self.wait_until(|log| !log.spares.is_empty() || log.open.is_some() && !written);
        timeout(SPARE_WAIT_MAX, ready).await.unwrap_or(Ok(()))?;
        Ok(((), if self.is_idle() { Buf::copy_from(&[1]).into() } else { BufList::new() }))
    }

    pub(super) async fn freeze(
        self: &Rc<Self>,
        wire::Freeze { snapshot, .. }: wire::Freeze,
    ) -> Outcome {
        self.check_open()?;
        let (signal, durable) = oneshot::channel();
        {
            let mut log = self.log.borrow_mut();
            // A retry must not move a cut that has been made.
            let is_new = snapshot > log.last_cut && self.index().version(snapshot).is_none();
            let is_taken = log.frozen_for.is_some() && log.frozen_at.elapsed() < FREEZE_MAX;
            if !is_new || is_taken || !self.meta.borrow().keeps_snapshot(snapshot) {
                return Err(Code::Aborted);
            }
            // End any earlier freeze. Its coordinator has died, or will try again.
            log.unfreeze();
            log.push_record(Record::Cut { snapshot }, Epoch::NONE);
            log.await_last(Waiter::Signal(signal));
            (log.frozen_for, log.frozen_at, log.last_cut) = (Some(snapshot), now(), snapshot);
        }
        self.writer.notify_one();
        spawn(Self::limit_freeze(Rc::downgrade(self), snapshot));
        durable.await.map_err(|_| Closed)?;
        // The snapshot may have been abandoned while its cut was being appended.
        if !self.meta.borrow().keeps_snapshot(snapshot) {
            self.wake_refresh();
        }
        Ok(())
    }

    /// Ends a freeze that has held a change for too long. One that holds nothing back may last,
    /// since thousands of segments take long to cut.
    async fn limit_freeze(segment: Weak<Self>, snapshot: SnapshotId) -> Option<bool> {
        let deadline = loop {
            sleep(FREEZE_MAX).await;
            let segment = segment.upgrade()?;
            let log = segment.log.borrow();
            if log.frozen_for != Some(snapshot) || !segment.meta.borrow().keeps_snapshot(snapshot) {
                break now();
            }
            if let Some(due) = log.unfreeze_by.filter(|&due| due <= now() + FREEZE_MAX) {
                break due;
            }
        };
        sleep_until(deadline).await;
        Some(segment.upgrade()?.resume(snapshot))
    }

    /// Returns whether changes were still held back for `snapshot`.
    fn resume(&self, snapshot: SnapshotId) -> bool {
        let mut log = self.log.borrow_mut();
        let was_frozen = log.frozen_for == Some(snapshot);
        if was_frozen {
            log.unfreeze();
            self.writer.notify_one();
        }
        was_frozen
    }

    pub(super) async fn unfreeze(
        self: &Rc<Self>,
        wire::Unfreeze { snapshot, .. }: wire::Unfreeze,
    ) -> Outcome {
        self.check_open()?;
        if !self.resume(snapshot) || self.index().version(snapshot).is_none() {
            return Err(Code::Aborted);
        }
        // A clone can share only sealed chunks.
        self.roll().await?;
        Ok(self.commit_seals().await?)
    }
}
