//! Finds the length of a fenced chunk, and gives what is adopted two durable copies.

use std::{ops::Range, rc::Rc, time::Duration};

use cairn_protocol::{
    DiskId,
    control::Code as MastersCode,
    pb,
    unit::{self, UNIT_STRIDE},
    wire::{self, Fenced, Scanned, Source},
};
use cairn_reactor::{Buf, BufList, Safeguard, sabotaged, sleep};
use futures_util::future::join_all;
use tracing::{debug, error, warn};
use zerocopy::IntoBytes;

use super::recovery_wait::{RecoveryWait, WaitReason};
use crate::{
    chunks::{ChunkClient, scan},
    disks::DiskList,
    meta::{Chunk, ChunkState, Closed},
    tail::{
        self, AbsentReplicas, Evidence, FenceResult, MergedUnits, TailBounds, TailDecision,
        diagnosis::{self, BrokenAppend, Diagnosis},
    },
};

pub const TIMEOUT_MAX: Duration = Duration::from_secs(12);
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// The results of fencing one chunk's replicas.
pub struct FenceReport {
    pub chunk: Rc<Chunk>,
    /// In the order of the chunk's disks.
    pub results: Vec<FenceResult>,
    pub is_loss_accepted: bool,
}

impl FenceReport {
    pub fn has_answer(&self) -> bool {
        self.results.iter().any(|result| result.fenced().is_some())
    }

    pub fn wait(&self, reason: WaitReason) -> RecoveryWait {
        let all = self.chunk.disks().into_iter().zip(&self.results);
        let disks = all.filter(|(_, result)| result.may_return()).map(|(disk, _)| disk).collect();
        RecoveryWait { reason, chunk: self.chunk.clone(), disks }
    }
}

/// A replica that is fenced.
struct FencedReplica {
    disk: DiskId,
    fenced: Fenced,
    /// `None` if it cannot be read.
    units: Option<Vec<Scanned>>,
}

/// One attempt to agree on the tail of one chunk.
struct TailAgreement<'a> {
    chunks: &'a ChunkClient,
    chunk: &'a Rc<Chunk>,
    report: &'a FenceReport,
    timeout: Duration,
    replicas: Vec<FencedReplica>,
}

/// Decides a fenced chunk's length and queues its seal, unless that has to wait.
pub async fn agree_on_tail(
    chunks: &ChunkClient,
    report: &FenceReport,
    timeout: Duration,
) -> Result<Option<RecoveryWait>, Closed> {
    let FenceReport { chunk, results, .. } = report;
    let TailBounds::Between { from_bytes, to_bytes } = tail::bounds(results) else {
        warn!(segment = %chunks.meta.id, chunk = %chunk.id, "every replica of an unsealed chunk is gone");
        chunk.state.set(ChunkState::Lost);
        return Ok(None);
    };
    let scans = chunk.disks().into_iter().zip(results).filter_map(|(disk, result)| {
        let fenced = *result.fenced()?;
        let scan = scan::replica(chunks, chunk, disk, from_bytes..to_bytes, timeout);
        Some(async move { FencedReplica { disk, fenced, units: scan.await.ok() } })
    });
    let replicas = join_all(scans).await;
    let mut agreement = TailAgreement { chunks, chunk, report, timeout, replicas };
    let reason = match agreement.find_length(from_bytes, to_bytes).await {
        Ok(length_bytes) => agreement.adopt(from_bytes..length_bytes).await?,
        Err(reason) => Some(reason),
    };
    Ok(reason.map(|reason| {
        let mut wait = report.wait(reason);
        wait.disks.extend(agreement.unread());
        wait
    }))
}

impl TailAgreement<'_> {
    fn unread(&self) -> impl Iterator<Item = DiskId> {
        self.replicas.iter().filter(|replica| replica.units.is_none()).map(|replica| replica.disk)
    }

    fn readable(&self) -> impl Iterator<Item = (DiskId, &Vec<Scanned>)> {
        self.replicas.iter().filter_map(|replica| Some((replica.disk, replica.units.as_ref()?)))
    }

    /// A replica that can be fenced but never read must not block the agreement for good.
    fn check_reads(&self) -> Result<(), WaitReason> {
        let may_pass = self.unread().next().is_some() && self.timeout < TIMEOUT_MAX;
        if may_pass || self.readable().next().is_none() { Err(WaitReason::Retry) } else { Ok(()) }
    }

    fn absent_replicas(&self) -> AbsentReplicas {
        let FenceReport { results, is_loss_accepted, .. } = self.report;
        let is_unread = self.unread().next().is_some() && !is_loss_accepted;
        if is_unread || results.iter().any(FenceResult::is_expected) {
            AbsentReplicas::MayReturn
        } else if results.contains(&FenceResult::Replaced) {
            AbsentReplicas::Replaced
        } else if *is_loss_accepted {
            AbsentReplicas::LossAccepted
        } else {
            AbsentReplicas::Gone
        }
    }

    async fn find_length(&mut self, from_bytes: u32, to_bytes: u32) -> Result<u32, WaitReason> {
        self.check_reads()?;
        let (segment, chunk) = (self.chunks.meta.id, self.chunk);
        let found = self.readable().flat_map(|(_, units)| units).copied();
        let merged = MergedUnits::new(found, chunk.alignment_bytes);
        // A scan does not see an append whose trailers are all damaged, so one may follow
        // `to_bytes`.
        let is_live = tail::has_live(&self.report.results);
        let limit_bytes = if is_live { to_bytes } else { chunk.capacity_bytes };
        let mut kept_bytes = from_bytes;
        loop {
            let append = merged.first_broken(kept_bytes);
            let offset_bytes = append.offset_bytes;
            if offset_bytes + UNIT_STRIDE > limit_bytes {
                return Ok(offset_bytes.min(limit_bytes));
            }
            let evidence = self.gather_evidence(append, &merged).await?;
            match tail::decide(&evidence) {
                TailDecision::Truncate => return Ok(offset_bytes),
                _ if sabotaged(Safeguard::DamagedTail) => return Ok(offset_bytes),
                TailDecision::Wait => return Err(WaitReason::Damage),
                TailDecision::Keep => error!(
                    %segment, chunk = %chunk.id, offset_bytes, ?evidence,
                    "an append that may have been acknowledged is damaged on every replica"
                ),
            }
            let least_bytes = offset_bytes + unit::append_bytes(1, chunk.alignment_bytes);
            kept_bytes = merged.next_end(offset_bytes).unwrap_or(to_bytes.max(least_bytes));
            // Such a replica rules out no append up to the chunk's capacity, and one gap says so.
            let may_lack = |replica: &FencedReplica| replica.fenced.may_lack_appends == 1;
            if offset_bytes >= to_bytes && self.replicas.iter().any(may_lack) {
                return Ok(kept_bytes.min(limit_bytes));
            }
        }
    }

    /// Reads `append` from each replica whose answer to the fence leaves its state open.
    async fn gather_evidence(
        &mut self,
        append: BrokenAppend,
        merged: &MergedUnits,
    ) -> Result<Evidence, WaitReason> {
        let (chunks, chunk, timeout) = (self.chunks, self.chunk, self.timeout);
        let (offset_bytes, length_bytes) = (append.offset_bytes, append.length_bytes());
        let fetch = wire::Fetch { offset_bytes, length_bytes, ..Default::default() };
        let stamp = chunks.cluster.stamp(chunk.id);
        let diagnose = async |replica: &mut FencedReplica| {
            if let Some(recorded) = tail::diagnose_from_fence(&replica.fenced, offset_bytes) {
                return Some((recorded, Buf::default()));
            }
            let units = replica.units.take()?;
            let (disk, end_bytes) = (replica.disk, replica.fenced.end_bytes);
            let fetch = wire::Fetch { replica: chunk.replica_on(disk), ..fetch };
            let reply = chunks.cluster.call(disk, &fetch, BufList::new(), timeout).await;
            let (_, bytes) =
                reply.ok().filter(|(_, bytes)| bytes.len() == length_bytes as usize)?;
            replica.units = Some(units);
            Some((diagnosis::diagnose(stamp, append, &bytes, end_bytes), bytes))
        };
        let found = join_all(self.replicas.iter_mut().map(diagnose)).await;
        self.check_reads()?;
        let unclear =
            found.iter().flatten().filter(|(diagnosis, _)| *diagnosis == Diagnosis::Unclear);
        let unclear: Vec<_> = unclear.map(|(_, bytes)| append.lacking_data(bytes)).collect();
        Ok(Evidence {
            is_acknowledged: merged.proves_acknowledged(offset_bytes),
            diagnoses: found.iter().flatten().map(|&(diagnosis, _)| diagnosis).collect(),
            lost_sectors: diagnosis::lost_sectors(&unclear),
            absent: self.absent_replicas(),
        })
    }

    /// Gives the adopted tail two durable copies, since clients will read it, and queues the seal.
    /// Returns the reason if that has to wait.
    async fn adopt(&self, range: Range<u32>) -> Result<Option<WaitReason>, Closed> {
        let Range { start: from_bytes, end: length_bytes } = range;
        let Self { chunks, chunk, report: FenceReport { results, .. }, .. } = *self;
        let sources: DiskList = self.readable().map(|(disk, _)| disk).collect();
        let (mut complete, mut lacking) = (DiskList::new(), DiskList::new());
        for (disk, units) in self.readable() {
            let intact = units.iter().filter(|unit| unit.intact == 1).map(|unit| &unit.trailer);
            let has_all =
                tail::complete_end_bytes(intact, from_bytes, chunk.alignment_bytes) >= length_bytes;
            if has_all { &mut complete } else { &mut lacking }.push(disk);
        }
        // A silent replica may have what the others cannot read, or show that it was never
        // acknowledged, so a copy with lost blocks does not count while there is one.
        let all_answered = !results.contains(&FenceResult::Silent)
            && (self.unread().next().is_none() || self.report.is_loss_accepted);
        let repair = async |disk, from_bytes| {
            let lost = self.repair(disk, from_bytes..length_bytes, &sources).await;
            lost.is_some_and(|lost_blocks| lost_blocks == 0 || all_answered)
        };
        for disk in lacking {
            if complete.len() < 2 && repair(disk, from_bytes).await {
                complete.push(disk);
            }
        }
        if complete.len() < 2 && length_bytes > 0 {
            match self.place_copy(&sources).await? {
                Some(disk) if repair(disk, 0).await => complete.push(disk),
                // With the others gone and nowhere to copy to, waiting would protect nothing.
                None if all_answered && complete.len() == sources.len() => {}
                None if complete.len() == sources.len() => {
                    return Ok(Some(WaitReason::NoSecondCopy));
                }
                _ if all_answered => return Ok(Some(WaitReason::Retry)),
                _ => return Ok(Some(WaitReason::Damage)),
            }
        }
        debug!(segment = %chunks.meta.id, chunk = %chunk.id, ?results, length_bytes, ?complete, "tail agreed");
        chunk.length_bytes.set(length_bytes);
        chunks.meta.seal(chunk, &complete);
        Ok(None)
    }

    /// Has `disk` fetch what it lacks of `range`, and returns how many blocks no source had.
    async fn repair(&self, disk: DiskId, range: Range<u32>, sources: &[DiskId]) -> Option<u32> {
        let Self { chunks, chunk, timeout, .. } = *self;
        let source =
            |&it: &DiskId| Some(Source::new(it, chunks.cluster.disks.borrow().endpoint(it)?));
        let sources: Vec<_> = sources.iter().filter(|&&it| it != disk).filter_map(source).collect();
        let repair = wire::Repair {
            replica: chunk.replica_on(disk),
            epoch: chunks.meta.epoch,
            offset_bytes: range.start,
            length_bytes: range.end,
            alignment_bytes: chunk.alignment_bytes,
            reserved: 0,
        };
        let body = Buf::copy_from(sources.as_bytes()).into();
        let (repaired, _) = chunks.cluster.call(disk, &repair, body, timeout * 4).await.ok()?;
        Some(repaired.lost_blocks)
    }

    async fn place_copy(&self, existing_disks: &[DiskId]) -> Result<Option<DiskId>, Closed> {
        let ChunkClient { cluster, meta } = self.chunks;
        let call = pb::PlaceCopy {
            segment: Some(meta.id.into()),
            epoch: meta.epoch.0,
            chunk: self.chunk.id.0,
            existing_disks: existing_disks.iter().map(|disk| disk.0).collect(),
        };
        loop {
            match cluster.masters.call(call.clone()).await {
                Ok(route) => {
                    cluster.learn_disks(std::slice::from_ref(&route));
                    return Ok(Some(DiskId(route.id)));
                }
                Err(error) if error.code() == Some(MastersCode::Unavailable) => return Ok(None),
                Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
                Err(error) => return Err(meta.close(&error.to_string())),
            }
        }
    }
}
