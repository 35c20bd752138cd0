//! Segment recovery: fences the previous owner's unsealed chunks, and agrees on their lengths
//! (safety rules 6 and 7).
//!
//! Nothing here shortens a replica, and nothing is served before the lengths are committed. So a
//! recovery can crash at any point, and the next one simply begins again.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_fabric::CallError;
use cairn_protocol::{
    DiskId,
    pb::disk_route::State,
    wire::{self, Code},
};
use cairn_reactor::{BufList, Safeguard, now, sabotaged, sleep, timeout_at};
use futures_util::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use tracing::debug;

use super::{
    Closed, Segment,
    fetch::ReadFailure,
    meta::{Chunk, ChunkState},
    recovery_wait::{RecoveryWait, WaitReason},
};
use crate::tail::{self, FenceResult, TailBounds};

const FIRST_TIMEOUT: Duration = Duration::from_millis(750);
pub const TIMEOUT_MAX: Duration = Duration::from_secs(12);
/// How long the last replica is waited for once the others have given enough evidence.
const STRAGGLER_GRACE: Duration = Duration::from_millis(30);
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The results of fencing one chunk's replicas.
pub struct FenceReport {
    pub chunk: Rc<Chunk>,
    /// In the order of the chunk's disks.
    pub results: Vec<FenceResult>,
    pub is_loss_accepted: bool,
}

impl FenceReport {
    fn has_answer(&self) -> bool {
        self.results.iter().any(|result| result.fenced().is_some())
    }

    pub fn wait(&self, reason: WaitReason) -> RecoveryWait {
        let all = self.chunk.disks().into_iter().zip(&self.results);
        let disks = all.filter(|(_, result)| result.may_return()).map(|(disk, _)| disk).collect();
        RecoveryWait { reason, chunk: self.chunk.clone(), disks }
    }
}

impl Segment {
    pub(super) async fn recover(&self) -> Result<(), Closed> {
        let mut timeout = FIRST_TIMEOUT;
        let mut silent_since = BTreeMap::new();
        loop {
            let is_open = |chunk: &&Rc<Chunk>| chunk.state.get() == ChunkState::Open;
            let open: Vec<_> = self.meta.borrow().log_chunks().filter(is_open).cloned().collect();
            let all = try_join_all(open.iter().map(|chunk| self.fence(chunk, timeout))).await?;
            let mut waits = Vec::new();
            for report @ FenceReport { chunk, results, .. } in &all {
                if tail::bounds(results) == TailBounds::Wait {
                    let reason = if report.has_answer() {
                        WaitReason::OneRestarted
                    } else {
                        WaitReason::NoAnswer
                    };
                    waits.push(report.wait(reason));
                } else if tail::should_await_silent(results) {
                    // This only delays a decision that the evidence already allows.
                    let waited = silent_since.entry(chunk.id).or_insert_with(now).elapsed();
                    let is_early = waited < self.config().late_replica_wait;
                    waits.extend(is_early.then(|| report.wait(WaitReason::Late)));
                }
            }
            // The old owner could go on in any chunk that is not yet fenced.
            if waits.is_empty() {
                let agreed =
                    try_join_all(all.iter().map(|it| self.agree_on_tail(it, timeout))).await?;
                waits.extend(agreed.into_iter().flatten());
                self.commit_seals().await?;
            }
            let Some(wait) = waits.iter().max_by_key(|wait| wait.reason) else {
                if self.usage.borrow().awaits_replicas {
                    self.report(|usage| usage.awaits_replicas = false);
                }
                return Ok(());
            };
            // A wait that ends by itself would only begin again under another owner.
            if wait.reason != WaitReason::Late {
                self.fail_over_if_partitioned(&wait.chunk);
            }
            let results: Vec<_> = all.iter().map(|report| &report.results).collect();
            debug!(segment = %self.id, chunk = %wait.chunk.id, ?results, "segment recovery waits");
            self.report_wait(wait);
            sleep(RETRY_PAUSE).await;
            self.refresh().await?;
            // The disks of lost chunks may have come back along with the awaited ones.
            for chunk in self.meta.borrow().log_chunks() {
                chunk.state.update(|phase| {
                    if phase == ChunkState::Lost { ChunkState::Open } else { phase }
                });
            }
            timeout = (timeout * 2).min(TIMEOUT_MAX);
        }
    }

    async fn fence(&self, chunk: &Rc<Chunk>, timeout: Duration) -> Result<FenceReport, Closed> {
        let disks = chunk.disks();
        let ask = async |(nth, &disk): (usize, &DiskId)| {
            let fence = wire::Fence { replica: chunk.replica_on(disk), epoch: self.epoch };
            (nth, self.call(disk, &fence, BufList::new(), timeout).await)
        };
        let mut answers: FuturesUnordered<_> = disks.iter().enumerate().map(ask).collect();
        let mut results = vec![FenceResult::Silent; disks.len()];
        let mut deadline = now() + timeout * 2;
        while let Ok(Some((nth, answer))) = timeout_at(deadline, answers.next()).await {
            results[nth] = match answer {
                Ok((fenced, _)) => FenceResult::Fenced(fenced),
                Err(CallError::Refused(refusal)) if refusal.code == Code::StaleEpoch => {
                    return Err(self.close("a newer owner fenced its chunk"));
                }
                Err(error) => self.failed_fence_result(disks[nth], &error),
            };
            let fenced = results.iter().filter_map(FenceResult::fenced).count();
            if fenced >= 2 && tail::has_live(&results) && timeout == FIRST_TIMEOUT {
                deadline = deadline.min(now() + STRAGGLER_GRACE);
            }
        }
        let is_loss_accepted =
            self.meta.borrow().accepts_loss_in(chunk.id) || sabotaged(Safeguard::ReplicaWait);
        let mut report = FenceReport { chunk: chunk.clone(), results, is_loss_accepted };
        if is_loss_accepted && report.has_answer() {
            let known = self.worker.disks.borrow();
            for (result, &disk) in report.results.iter_mut().zip(&disks) {
                // A replica that is merely slow can still save data that the operator was ready to
                // lose.
                let may_be_slow = known.state(disk) == State::Up && timeout < TIMEOUT_MAX;
                if result.may_return() && !may_be_slow {
                    *result = FenceResult::Gone;
                }
            }
        }
        Ok(report)
    }

    fn failed_fence_result(&self, disk: DiskId, error: &CallError) -> FenceResult {
        let lacks_chunk = matches!(error, CallError::Refused(it) if it.code == Code::NoSuchChunk);
        match self.classify_failure(disk, error) {
            ReadFailure::Unanswered => FenceResult::Silent,
            ReadFailure::Absent if lacks_chunk => FenceResult::Gone,
            ReadFailure::Absent => self.worker.disks.borrow().fence_result_if_gone(disk),
        }
    }
}
