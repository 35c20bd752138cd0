//! Finds the length of a fenced chunk, and gives what is adopted two durable copies.

use std::{rc::Rc, time::Duration};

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

use super::{
    Closed, Segment,
    awaited::{Reason, Wait},
    layout::{Chunk, Phase},
    take_over::{PATIENCE_MAX, RETRY_PAUSE, Testimony},
};
use crate::{
    disks::DiskList,
    tail::{
        self, Bounds, Broken, Evidence, Merged, Others, Verdict, Witness,
        remains::{self, Remains},
    },
};

/// A replica that is fenced.
struct Replica {
    disk: DiskId,
    fenced: Fenced,
    /// `None` if it cannot be read.
    units: Option<Vec<Scanned>>,
}

/// One attempt to agree on the tail of one chunk.
struct Settling<'a> {
    segment: &'a Segment,
    chunk: &'a Rc<Chunk>,
    testimony: &'a Testimony,
    patience: Duration,
    replicas: Vec<Replica>,
}

impl Segment {
    /// Decides a fenced chunk's length and queues its seal, unless that has to wait.
    pub(super) async fn settle(
        &self,
        testimony: &Testimony,
        patience: Duration,
    ) -> Result<Option<Wait>, Closed> {
        let Testimony { chunk, witnesses, .. } = testimony;
        let Bounds::Between { from_bytes, to_bytes } = tail::bounds(witnesses) else {
            warn!(segment = %self.id, chunk = %chunk.id, "every replica of an unsealed chunk is gone");
            chunk.phase.set(Phase::Lost);
            return Ok(None);
        };
        let scans = chunk.disks().into_iter().zip(witnesses).filter_map(|(disk, witness)| {
            let fenced = *witness.fenced()?;
            let scan = self.scan(chunk, disk, from_bytes..to_bytes, patience);
            Some(async move { Replica { disk, fenced, units: scan.await.ok() } })
        });
        let replicas = join_all(scans).await;
        let mut settling = Settling { segment: self, chunk, testimony, patience, replicas };
        let reason = match settling.find_length(from_bytes, to_bytes).await {
            Ok(length_bytes) => settling.adopt(from_bytes, length_bytes).await?.err(),
            Err(reason) => Some(reason),
        };
        Ok(reason.map(|reason| {
            let mut wait = testimony.wait(reason);
            wait.disks.extend(settling.unread());
            wait
        }))
    }
}

impl Settling<'_> {
    fn unread(&self) -> impl Iterator<Item = DiskId> {
        self.replicas.iter().filter(|replica| replica.units.is_none()).map(|replica| replica.disk)
    }

    fn readable(&self) -> impl Iterator<Item = (DiskId, &Vec<Scanned>)> {
        self.replicas.iter().filter_map(|replica| Some((replica.disk, replica.units.as_ref()?)))
    }

    /// A replica that can be fenced but never read must not block the agreement for good.
    fn check_reads(&self) -> Result<(), Reason> {
        let may_pass = self.unread().next().is_some() && self.patience < PATIENCE_MAX;
        if may_pass || self.readable().next().is_none() { Err(Reason::Retry) } else { Ok(()) }
    }

    fn others(&self) -> Others {
        let Testimony { witnesses, is_loss_accepted, .. } = self.testimony;
        let is_unread = self.unread().next().is_some() && !is_loss_accepted;
        if is_unread || witnesses.iter().any(Witness::is_expected) {
            Others::MayReturn
        } else if witnesses.contains(&Witness::Replaced) {
            Others::Replaced
        } else if *is_loss_accepted {
            Others::GivenUp
        } else {
            Others::Gone
        }
    }

    async fn find_length(&mut self, from_bytes: u32, to_bytes: u32) -> Result<u32, Reason> {
        self.check_reads()?;
        let (segment, chunk) = (self.segment.id, self.chunk);
        let found = self.readable().flat_map(|(_, units)| units).copied();
        let merged = Merged::new(found, chunk.granule_bytes);
        // A scan does not see an append whose trailers are all damaged, so one may follow
        // `to_bytes`.
        let is_live = tail::has_live(&self.testimony.witnesses);
        let limit_bytes = if is_live { to_bytes } else { chunk.capacity_bytes };
        let mut kept_bytes = from_bytes;
        loop {
            let append = merged.first_broken(kept_bytes);
            let offset_bytes = append.offset_bytes;
            if offset_bytes + UNIT_STRIDE > limit_bytes {
                return Ok(offset_bytes.min(limit_bytes));
            }
            let evidence = self.gather(append, &merged).await?;
            match tail::verdict(&evidence) {
                Verdict::Cut => return Ok(offset_bytes),
                _ if sabotaged(Safeguard::DamagedTail) => return Ok(offset_bytes),
                Verdict::Wait => return Err(Reason::Damage),
                Verdict::Keep => error!(
                    %segment, chunk = %chunk.id, offset_bytes, ?evidence,
                    "an append that may have been acknowledged is damaged on every replica"
                ),
            }
            let least_bytes = offset_bytes + unit::append_bytes(1, chunk.granule_bytes);
            kept_bytes = merged.next_end(offset_bytes).unwrap_or(to_bytes.max(least_bytes));
        }
    }

    /// Reads `append` from each replica whose answer to the fence leaves its state open.
    async fn gather(&mut self, append: Broken, merged: &Merged) -> Result<Evidence, Reason> {
        let (segment, chunk, patience) = (self.segment, self.chunk, self.patience);
        let (offset_bytes, length_bytes) = (append.offset_bytes, append.length_bytes());
        let examine = async |replica: &mut Replica| {
            if let Some(recorded) = tail::recorded(&replica.fenced, offset_bytes) {
                return Some((recorded, Buf::default()));
            }
            let units = replica.units.take()?;
            let (disk, end_bytes) = (replica.disk, replica.fenced.end_bytes);
            let fetch = wire::Fetch {
                replica: chunk.on(disk),
                offset_bytes,
                length_bytes,
                ..<_>::default()
            };
            let reply = segment.call(disk, &fetch, BufList::new(), patience).await;
            let (_, bytes) =
                reply.ok().filter(|(_, bytes)| bytes.len() == length_bytes as usize)?;
            replica.units = Some(units);
            Some((remains::examine(segment.stamp(chunk.id), append, &bytes, end_bytes), bytes))
        };
        let found = join_all(self.replicas.iter_mut().map(examine)).await;
        self.check_reads()?;
        let unclear = found.iter().flatten().filter(|(remains, _)| *remains == Remains::Unclear);
        let unclear: Vec<_> = unclear.map(|(_, bytes)| append.lacking_data(bytes)).collect();
        Ok(Evidence {
            is_acknowledged: merged.proves_acknowledged(offset_bytes),
            remains: found.iter().flatten().map(|&(remains, _)| remains).collect(),
            lost_sectors: remains::lost_sectors(&unclear),
            others: self.others(),
        })
    }

    /// Gives the adopted tail two durable copies, since clients will read it, and queues the seal.
    async fn adopt(
        &self,
        from_bytes: u32,
        length_bytes: u32,
    ) -> Result<Result<(), Reason>, Closed> {
        let Self { segment, chunk, testimony: Testimony { witnesses, .. }, .. } = *self;
        let sources: DiskList = self.readable().map(|(disk, _)| disk).collect();
        let (mut whole, mut lacking) = (DiskList::new(), DiskList::new());
        for (disk, units) in self.readable() {
            let intact = units.iter().filter(|unit| unit.whole == 1).map(|unit| &unit.trailer);
            let has_all = tail::reach(intact, from_bytes, chunk.granule_bytes) >= length_bytes;
            if has_all { &mut whole } else { &mut lacking }.push(disk);
        }
        // A silent replica may have what the others cannot read, or show that it was never
        // acknowledged, so a copy with lost blocks does not count while there is one.
        let all_heard = !witnesses.contains(&Witness::Silent)
            && (self.unread().next().is_none() || self.testimony.is_loss_accepted);
        let mend = async |disk, from_bytes| {
            let lost = self.mend(disk, from_bytes..length_bytes, &sources).await;
            lost.is_some_and(|lost_blocks| lost_blocks == 0 || all_heard)
        };
        for disk in lacking {
            if whole.len() < 2 && mend(disk, from_bytes).await {
                whole.push(disk);
            }
        }
        if whole.len() < 2 && length_bytes > 0 {
            match self.place_copy(&sources).await? {
                Some(disk) if mend(disk, 0).await => whole.push(disk),
                // With the others gone and nowhere to copy to, waiting would protect nothing.
                None if all_heard && whole.len() == sources.len() => {}
                None if whole.len() == sources.len() => return Ok(Err(Reason::NoSecondCopy)),
                _ if all_heard => return Ok(Err(Reason::Retry)),
                _ => return Ok(Err(Reason::Damage)),
            }
        }
        debug!(segment = %segment.id, chunk = %chunk.id, ?witnesses, length_bytes, ?whole, "tail agreed");
        chunk.length_bytes.set(length_bytes);
        segment.layout.borrow_mut().seal(chunk, &whole);
        Ok(Ok(()))
    }

    /// Has `disk` fetch what it lacks of `range`, and returns how many blocks no source had.
    async fn mend(
        &self,
        disk: DiskId,
        range: std::ops::Range<u32>,
        sources: &[DiskId],
    ) -> Option<u32> {
        let Self { segment, chunk, patience, .. } = *self;
        let source =
            |&from: &DiskId| Some(Source::new(from, segment.shard.disks.borrow().endpoint(from)?));
        let sources: Vec<Source> =
            sources.iter().filter(|&&from| from != disk).filter_map(source).collect();
        let mend = wire::Mend {
            replica: chunk.on(disk),
            epoch: segment.epoch,
            offset_bytes: range.start,
            length_bytes: range.end,
            granule_bytes: chunk.granule_bytes,
            reserved: 0,
        };
        let body = Buf::copy_from(sources.as_bytes()).into();
        let (mended, _) = segment.call(disk, &mend, body, patience * 4).await.ok()?;
        Some(mended.lost_blocks)
    }

    async fn place_copy(&self, beside: &[DiskId]) -> Result<Option<DiskId>, Closed> {
        let segment = self.segment;
        let call = pb::PlaceCopy {
            segment: Some(segment.id.into()),
            epoch: segment.epoch.0,
            chunk: self.chunk.id.0,
            beside: beside.iter().map(|disk| disk.0).collect(),
        };
        loop {
            match segment.shard.masters.call(call.clone()).await {
                Ok(route) => {
                    segment.shard.learn_disks(std::slice::from_ref(&route));
                    return Ok(Some(DiskId(route.id)));
                }
                Err(error) if error.code() == Some(MastersCode::Unavailable) => return Ok(None),
                Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
                Err(error) => return Err(segment.close(&error.to_string())),
            }
        }
    }
}
