//! Progress and cancellation of long calls.

use std::pin::pin;

use cairn_protocol::control::MasterError;
use futures_util::future::{Either, select};

use crate::{CancellationToken, Error};

/// The caller's side of a long call.
pub trait Observer {
    /// Runs on the calling thread, as often as once for each request, and must not block.
    fn report(&self, progress: Progress);
    /// Once the token is cancelled, the call cleans up and fails with [`Error::Cancelled`].
    fn cancellation(&self) -> &CancellationToken;
}

/// What a long call is doing.
#[derive(Debug)]
pub enum Progress {
    /// A transfer has passed its checks. From now on it has to clean up if it fails.
    Started,
    /// A transfer has come this far through the volume.
    Position { stage: Stage, done_bytes: u64, size_bytes: u64 },
    /// How far a drain has come, in the masters' words.
    Draining(String),
    /// A scrub has verified this much.
    Scrubbing { checked_bytes: u64 },
    /// The call has cleaned up, or failed to.
    CleanUp(Notice),
}

/// A transfer's pass over a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Verifying a stream before it changes a volume.
    Checking,
    Importing,
    Exporting,
}

impl Stage {
    /// Reports the start of this pass, and returns a function that reports its position.
    pub(crate) fn begin(self, size_bytes: u64, observer: &dyn Observer) -> impl Fn(u64) {
        let report = move |done_bytes| {
            observer.report(Progress::Position { stage: self, done_bytes, size_bytes });
        };
        report(0);
        report
    }
}

/// What a clean-up left behind, for the operator. It can accompany any result.
#[derive(Debug, thiserror::Error)]
pub enum Notice {
    #[error("Cannot clean up: {1}. Run `cairn volume delete {0}`.")]
    VolumeLeft(String, MasterError),
    #[error("Cannot clean up: {1}. Run `cairn snapshot delete {0}`.")]
    SnapshotLeft(String, MasterError),
    #[error("The volume is back at {0}.")]
    RolledBack(String),
    #[error("The volume holds part of the stream. Run `cairn snapshot rollback {0}`.")]
    NotRolledBack(String),
}

/// Runs `work` until it ends or `cancellation` is cancelled.
pub async fn unless_cancelled<T, E: From<Error>>(
    cancellation: &CancellationToken,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    match select(pin!(cancellation.cancelled()), pin!(work)).await {
        Either::Left(_) => Err(Error::Cancelled.into()),
        Either::Right((result, _)) => result,
    }
}
