//! Ends the previous owner's log: fences its unsealed chunks, and agrees on their lengths.
//!
//! Nothing here shortens a replica, and nothing is served before the lengths are committed. So a
//! take-over can crash at any point, and the next one simply begins again.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_fabric::CallError;
use cairn_protocol::{
    DiskId,
    control::Code as MastersCode,
    pb,
    wire::{self, Code, Source},
};
use cairn_reactor::{Buf, BufList, now, sleep, timeout_at};
use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream::FuturesUnordered,
};
use tracing::{debug, warn};
use zerocopy::IntoBytes;

use super::{
    Closed, Segment,
    fetch::Miss,
    isolation::Isolation,
    layout::{Chunk, Phase},
};
use crate::{
    disks::DiskList,
    tail::{self, Bounds, Witness},
};

const FIRST_PATIENCE: Duration = Duration::from_millis(750);
const PATIENCE_MAX: Duration = Duration::from_secs(12);
/// How long the last replica is waited for once the others have said enough.
const STRAGGLER_GRACE: Duration = Duration::from_millis(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl Segment {
    pub(super) async fn take_over(&self) -> Result<(), Closed> {
        let (mut patience, mut isolation) = (FIRST_PATIENCE, Isolation::default());
        let mut hearsay_since = BTreeMap::new();
        loop {
            let is_open = |chunk: &&Rc<Chunk>| chunk.phase.get() == Phase::Open;
            let open: Vec<_> = self.layout.borrow().log_chunks().filter(is_open).cloned().collect();
            let testimony =
                try_join_all(open.iter().map(|chunk| self.fence(chunk, patience))).await?;
            let (mut waiting, mut is_stuck) = (None, false);
            for (chunk, witnesses) in open.iter().zip(&testimony) {
                if tail::bounds(witnesses) == Bounds::Wait {
                    (waiting, is_stuck) = (Some(chunk), true);
                } else if tail::is_hearsay(witnesses) {
                    let waited = hearsay_since.entry(chunk.id).or_insert_with(now).elapsed();
                    waiting =
                        waiting.or((waited < self.config().late_replica_wait).then_some(chunk));
                }
            }
            // The old owner could go on in any chunk that is not yet fenced.
            if waiting.is_none() {
                let settle = |(chunk, witnesses): (_, _)| {
                    self.settle(chunk, Vec::as_slice(witnesses), patience)
                };
                try_join_all(open.iter().zip(&testimony).map(settle)).await?;
                self.commit_seals().await?;
                (waiting, is_stuck) = (open.iter().find(is_open), true);
            }
            let Some(chunk) = waiting else { return Ok(()) };
            // A wait that ends by itself would only begin again under another owner.
            if is_stuck {
                self.resign_if_cut_off(chunk, &mut isolation);
            }
            let chunk = chunk.id;
            debug!(segment = %self.id, %chunk, ?testimony, "the take-over waits");
            self.report(|usage| {
                usage.waiting_for =
                    format!("more replicas of its unsealed chunk {chunk} to answer");
            });
            sleep(RETRY_PAUSE).await;
            self.refresh().await?;
            patience = (patience * 2).min(PATIENCE_MAX);
        }
    }

    /// What each of the chunk's disks says, in their order.
    async fn fence(&self, chunk: &Chunk, patience: Duration) -> Result<Vec<Witness>, Closed> {
        let disks = chunk.disks();
        let ask = async |(nth, &disk): (usize, &DiskId)| {
            let fence = wire::Fence { replica: chunk.on(disk), epoch: self.epoch };
            (nth, self.call(disk, &fence, BufList::new(), patience).await)
        };
        let mut answers: FuturesUnordered<_> = disks.iter().enumerate().map(ask).collect();
        let mut witnesses = vec![Witness::Silent; disks.len()];
        let mut deadline = now() + patience * 2;
        while let Ok(Some((nth, answer))) = timeout_at(deadline, answers.next()).await {
            let disk = disks[nth];
            witnesses[nth] = match answer {
                Ok((fenced, _)) => Witness::Fenced(fenced),
                Err(CallError::Refused(refusal)) if refusal.code == Code::StaleEpoch => {
                    return Err(self.close("a newer owner fenced its chunk"));
                }
                Err(error) if self.judge(disk, &error) == Miss::Absent => Witness::Gone,
                Err(_) => Witness::Silent,
            };
            let fenced = witnesses.iter().filter(|w| matches!(w, Witness::Fenced(_))).count();
            if fenced >= 2 && tail::has_live(&witnesses) && patience == FIRST_PATIENCE {
                deadline = deadline.min(now() + STRAGGLER_GRACE);
            }
        }
        Ok(witnesses)
    }

    /// Decides a fenced chunk's length and queues its seal, unless that has to wait.
    async fn settle(
        &self,
        chunk: &Rc<Chunk>,
        witnesses: &[Witness],
        patience: Duration,
    ) -> Result<(), Closed> {
        let Bounds::Between { from_bytes, to_bytes } = tail::bounds(witnesses) else {
            warn!(segment = %self.id, chunk = %chunk.id, "every replica of an unsealed chunk is gone");
            chunk.phase.set(Phase::Lost);
            return Ok(());
        };
        let scans = (chunk.disks().into_iter().zip(witnesses))
            .filter(|(_, witness)| matches!(witness, Witness::Fenced(_)))
            .map(async |(disk, _)| {
                (disk, self.scan(chunk, disk, from_bytes..to_bytes, patience).await)
            });
        let (mut fenced, mut intact) = (DiskList::new(), Vec::<Vec<_>>::new());
        let mut all_read = true;
        for (disk, scan) in join_all(scans).await {
            match scan {
                Ok(units) => {
                    fenced.push(disk);
                    intact.push(units.iter().filter(|u| u.whole == 1).map(|u| u.trailer).collect());
                }
                // One that can be fenced but never read must not keep the others from settling.
                Err(_) if patience == PATIENCE_MAX => all_read = false,
                Err(_) => return Ok(()),
            }
        }
        if fenced.is_empty() {
            return Ok(());
        }
        let merged: BTreeMap<_, _> =
            intact.iter().flatten().map(|t| (t.offset_bytes, *t)).collect();
        let reach_bytes = tail::reach(merged.values(), from_bytes, chunk.granule_bytes);
        let Some(length_bytes) = tail::length(witnesses, all_read, to_bytes, reach_bytes) else {
            return Ok(());
        };

        let (mut whole, mut lacking) = (DiskList::new(), DiskList::new());
        for (&disk, units) in fenced.iter().zip(&intact) {
            let has_all = tail::reach(units, from_bytes, chunk.granule_bytes) >= length_bytes;
            if has_all { &mut whole } else { &mut lacking }.push(disk);
        }
        // What is adopted will be read, so it must survive the loss of another disk.
        // A silent replica may have what the others cannot read, or show that it was never
        // acknowledged, so a copy with holes does not count while there is one.
        let all_heard = all_read && !witnesses.contains(&Witness::Silent);
        let mend = async |disk, from_bytes| {
            let lost = self.mend(chunk, disk, from_bytes..length_bytes, &fenced, patience).await;
            lost.is_some_and(|lost_blocks| lost_blocks == 0 || all_heard)
        };
        for disk in lacking {
            if whole.len() < 2 && mend(disk, from_bytes).await {
                whole.push(disk);
            }
        }
        if whole.len() < 2 && length_bytes > 0 {
            match self.place_copy(chunk, &fenced).await? {
                Some(disk) if mend(disk, 0).await => {
                    whole.push(disk);
                }
                // With the others gone and nowhere to copy to, waiting would protect nothing.
                None if all_heard && whole.len() == fenced.len() => {}
                _ => return Ok(()),
            }
        }
        debug!(segment = %self.id, chunk = %chunk.id, ?witnesses, length_bytes, ?whole, "tail agreed");
        chunk.length_bytes.set(length_bytes);
        self.layout.borrow_mut().seal(chunk, &whole);
        Ok(())
    }

    /// Has `disk` fetch what it lacks of `range`, and returns how many blocks no source had.
    async fn mend(
        &self,
        chunk: &Chunk,
        disk: DiskId,
        range: std::ops::Range<u32>,
        sources: &[DiskId],
        patience: Duration,
    ) -> Option<u32> {
        let source =
            |&from: &DiskId| Some(Source::new(from, self.shard.disks.borrow().endpoint(from)?));
        let sources: Vec<Source> =
            sources.iter().filter(|&&from| from != disk).filter_map(source).collect();
        let mend = wire::Mend {
            replica: chunk.on(disk),
            epoch: self.epoch,
            offset_bytes: range.start,
            length_bytes: range.end,
            granule_bytes: chunk.granule_bytes,
            reserved: 0,
        };
        let body = Buf::copy_from(sources.as_bytes()).into();
        let (mended, _) = self.call(disk, &mend, body, patience * 4).await.ok()?;
        Some(mended.lost_blocks)
    }

    async fn place_copy(&self, chunk: &Chunk, beside: &[DiskId]) -> Result<Option<DiskId>, Closed> {
        let call = pb::PlaceCopy {
            segment: Some(self.id.into()),
            epoch: self.epoch.0,
            chunk: chunk.id.0,
            beside: beside.iter().map(|disk| disk.0).collect(),
        };
        loop {
            match self.shard.masters.call(call.clone()).await {
                Ok(route) => {
                    self.shard.learn_disks(std::slice::from_ref(&route));
                    return Ok(Some(DiskId(route.id)));
                }
                Err(error) if error.code() == Some(MastersCode::Unavailable) => return Ok(None),
                Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
                Err(error) => return Err(self.close(&error.to_string())),
            }
        }
    }
}
