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
    awaited::{Reason, Wait},
    fetch::Miss,
    layout::{Chunk, Phase},
};
use crate::tail::{self, Bounds, Witness};

const FIRST_PATIENCE: Duration = Duration::from_millis(750);
pub const PATIENCE_MAX: Duration = Duration::from_secs(12);
/// How long the last replica is waited for once the others have given enough evidence.
const STRAGGLER_GRACE: Duration = Duration::from_millis(30);
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The results of fencing one chunk's replicas.
pub struct Testimony {
    pub chunk: Rc<Chunk>,
    /// In the order of the chunk's disks.
    pub witnesses: Vec<Witness>,
    pub is_loss_accepted: bool,
}

impl Testimony {
    fn has_answer(&self) -> bool {
        self.witnesses.iter().any(|witness| witness.fenced().is_some())
    }

    pub fn wait(&self, reason: Reason) -> Wait {
        let all = self.chunk.disks().into_iter().zip(&self.witnesses);
        let disks = all.filter(|(_, witness)| witness.may_return()).map(|(disk, _)| disk).collect();
        Wait { reason, chunk: self.chunk.clone(), disks }
    }
}

impl Segment {
    pub(super) async fn take_over(&self) -> Result<(), Closed> {
        let mut patience = FIRST_PATIENCE;
        let mut hearsay_since = BTreeMap::new();
        loop {
            let is_open = |chunk: &&Rc<Chunk>| chunk.phase.get() == Phase::Open;
            let open: Vec<_> = self.layout.borrow().log_chunks().filter(is_open).cloned().collect();
            let all = try_join_all(open.iter().map(|chunk| self.fence(chunk, patience))).await?;
            let mut waits = Vec::new();
            for testimony @ Testimony { chunk, witnesses, .. } in &all {
                if tail::bounds(witnesses) == Bounds::Wait {
                    let reason = if testimony.has_answer() {
                        Reason::OneRestarted
                    } else {
                        Reason::NoAnswer
                    };
                    waits.push(testimony.wait(reason));
                } else if tail::is_hearsay(witnesses) {
                    // This only delays a decision that the evidence already allows.
                    let waited = hearsay_since.entry(chunk.id).or_insert_with(now).elapsed();
                    let is_early = waited < self.config().late_replica_wait;
                    waits.extend(is_early.then(|| testimony.wait(Reason::Late)));
                }
            }
            // The old owner could go on in any chunk that is not yet fenced.
            if waits.is_empty() {
                let settled = try_join_all(all.iter().map(|it| self.settle(it, patience))).await?;
                waits.extend(settled.into_iter().flatten());
                self.commit_seals().await?;
            }
            let Some(wait) = waits.iter().max_by_key(|wait| wait.reason) else {
                if self.usage.borrow().awaits_replicas {
                    self.report(|usage| usage.awaits_replicas = false);
                }
                return Ok(());
            };
            // A wait that ends by itself would only begin again under another owner.
            if wait.reason != Reason::Late {
                self.resign_if_cut_off(&wait.chunk);
            }
            let witnesses: Vec<_> = all.iter().map(|testimony| &testimony.witnesses).collect();
            debug!(segment = %self.id, chunk = %wait.chunk.id, ?witnesses, "segment recovery waits");
            self.report_wait(wait);
            sleep(RETRY_PAUSE).await;
            self.refresh().await?;
            // The disks of lost chunks may have come back along with the awaited ones.
            for chunk in self.layout.borrow().log_chunks() {
                chunk.phase.update(|phase| if phase == Phase::Lost { Phase::Open } else { phase });
            }
            patience = (patience * 2).min(PATIENCE_MAX);
        }
    }

    async fn fence(&self, chunk: &Rc<Chunk>, patience: Duration) -> Result<Testimony, Closed> {
        let disks = chunk.disks();
        let ask = async |(nth, &disk): (usize, &DiskId)| {
            let fence = wire::Fence { replica: chunk.on(disk), epoch: self.epoch };
            (nth, self.call(disk, &fence, BufList::new(), patience).await)
        };
        let mut answers: FuturesUnordered<_> = disks.iter().enumerate().map(ask).collect();
        let mut witnesses = vec![Witness::Silent; disks.len()];
        let mut deadline = now() + patience * 2;
        while let Ok(Some((nth, answer))) = timeout_at(deadline, answers.next()).await {
            witnesses[nth] = match answer {
                Ok((fenced, _)) => Witness::Fenced(fenced),
                Err(CallError::Refused(refusal)) if refusal.code == Code::StaleEpoch => {
                    return Err(self.close("a newer owner fenced its chunk"));
                }
                Err(error) => self.failed_witness(disks[nth], &error),
            };
            let fenced = witnesses.iter().filter_map(Witness::fenced).count();
            if fenced >= 2 && tail::has_live(&witnesses) && patience == FIRST_PATIENCE {
                deadline = deadline.min(now() + STRAGGLER_GRACE);
            }
        }
        let is_loss_accepted =
            self.layout.borrow().accepts_loss_in(chunk.id) || sabotaged(Safeguard::ReplicaWait);
        let mut testimony = Testimony { chunk: chunk.clone(), witnesses, is_loss_accepted };
        if is_loss_accepted && testimony.has_answer() {
            let known = self.shard.disks.borrow();
            for (witness, &disk) in testimony.witnesses.iter_mut().zip(&disks) {
                // A replica that is merely slow can still save data that the operator was ready to
                // lose.
                let may_be_slow = known.state(disk) == State::Up && patience < PATIENCE_MAX;
                if witness.may_return() && !may_be_slow {
                    *witness = Witness::Gone;
                }
            }
        }
        Ok(testimony)
    }

    fn failed_witness(&self, disk: DiskId, error: &CallError) -> Witness {
        let lacks_chunk = matches!(error, CallError::Refused(it) if it.code == Code::NoSuchChunk);
        match self.judge(disk, error) {
            Miss::Unanswered => Witness::Silent,
            Miss::Absent if lacks_chunk => Witness::Gone,
            Miss::Absent => self.shard.disks.borrow().witness_if_gone(disk),
        }
    }
}
