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
    recovery_wait::WaitReason,
    tail_agreement::{FenceReport, RETRY_PAUSE, TIMEOUT_MAX, agree_on_tail},
};
use crate::{
    chunks::ChunkClient,
    meta::{Chunk, ChunkState, Closed},
    tail::{self, FenceResult, TailBounds},
};

const FIRST_TIMEOUT: Duration = Duration::from_millis(750);
/// How long the last replica is waited for once the others have given enough evidence.
const STRAGGLER_GRACE: Duration = Duration::from_millis(30);

/// Returns once the masters have committed the length of every chunk of the log that is not lost.
pub async fn recover(chunks: &ChunkClient) -> Result<(), Closed> {
    let meta = &chunks.meta;
    let mut timeout = FIRST_TIMEOUT;
    let mut silent_since = BTreeMap::new();
    loop {
        let is_open = |chunk: &&Rc<Chunk>| chunk.state.get() == ChunkState::Open;
        let open: Vec<_> = meta.borrow().log_chunks().filter(is_open).cloned().collect();
        let all = try_join_all(open.iter().map(|chunk| fence(chunks, chunk, timeout))).await?;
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
                let is_early = waited < chunks.cluster.config.late_replica_wait;
                waits.extend(is_early.then(|| report.wait(WaitReason::Late)));
            }
        }
        // The old owner could go on in any chunk that is not yet fenced.
        if waits.is_empty() {
            let agreed =
                try_join_all(all.iter().map(|it| agree_on_tail(chunks, it, timeout))).await?;
            waits.extend(agreed.into_iter().flatten());
            meta.commit_seals().await?;
        }
        let Some(wait) = waits.iter().max_by_key(|wait| wait.reason) else {
            if meta.usage().awaits_replicas {
                meta.report(|usage| usage.awaits_replicas = false);
            }
            return Ok(());
        };
        // A wait that ends by itself would only begin again under another owner.
        if wait.reason != WaitReason::Late {
            meta.fail_over_if_partitioned(&wait.chunk);
        }
        let results: Vec<_> = all.iter().map(|report| &report.results).collect();
        debug!(segment = %meta.id, chunk = %wait.chunk.id, ?results, "segment recovery waits");
        wait.report(chunks);
        sleep(RETRY_PAUSE).await;
        meta.refresh().await?;
        // The disks of lost chunks may have come back along with the awaited ones.
        for chunk in meta.borrow().log_chunks().filter(|it| it.state.get() == ChunkState::Lost) {
            chunk.state.set(ChunkState::Open);
        }
        timeout = (timeout * 2).min(TIMEOUT_MAX);
    }
}

/// Fences the replicas of one chunk.
async fn fence(
    chunks: &ChunkClient,
    chunk: &Rc<Chunk>,
    timeout: Duration,
) -> Result<FenceReport, Closed> {
    let (ChunkClient { cluster, meta }, disks) = (chunks, chunk.disks());
    let ask = async |(nth, &disk): (usize, &DiskId)| {
        let fence = wire::Fence { replica: chunk.replica_on(disk), epoch: meta.epoch };
        (nth, cluster.call(disk, &fence, BufList::new(), timeout).await)
    };
    let mut answers: FuturesUnordered<_> = disks.iter().enumerate().map(ask).collect();
    let mut results = vec![FenceResult::Silent; disks.len()];
    let mut deadline = now() + timeout * 2;
    while let Ok(Some((nth, answer))) = timeout_at(deadline, answers.next()).await {
        results[nth] = match answer {
            Ok((fenced, _)) => FenceResult::Fenced(fenced),
            Err(CallError::Refused(refusal)) if refusal.code == Code::StaleEpoch => {
                return Err(meta.close("a newer owner fenced its chunk"));
            }
            Err(error) => cluster.disks.borrow_mut().failed_fence_result(disks[nth], &error),
        };
        let fenced = results.iter().filter_map(FenceResult::fenced).count();
        if fenced >= 2 && tail::has_live(&results) && timeout == FIRST_TIMEOUT {
            deadline = deadline.min(now() + STRAGGLER_GRACE);
        }
    }
    let is_loss_accepted =
        meta.borrow().accepts_loss_in(chunk.id) || sabotaged(Safeguard::ReplicaWait);
    let mut report = FenceReport { chunk: chunk.clone(), results, is_loss_accepted };
    if is_loss_accepted && report.has_answer() {
        let known = cluster.disks.borrow();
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
