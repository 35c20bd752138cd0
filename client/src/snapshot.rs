//! Taking a snapshot: one cut across all of a volume's segments.

use std::{collections::BTreeMap, time::Duration};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch, SegmentId, SnapshotId,
    control::Code,
    names, pb,
    wire::{Freeze, Prepare, Target, Thaw},
};
use cairn_reactor::{BufList, now, random, sleep, timeout};
use futures_util::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};

use crate::{Client, Error, Queue, Volume, link::Way, queue::SEGMENTS_AT_ONCE};

const ATTEMPTS_MAX: u32 = 10;
/// No attempt begins after this long.
const PATIENCE: Duration = Duration::from_secs(30);
const PREPARE_TIMEOUT: Duration = Duration::from_secs(15);
/// By then the segments that did answer have resumed by themselves.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(1);
const THAW_TIMEOUT: Duration = Duration::from_secs(10);

impl Client {
    /// Takes the crash-consistent snapshot `volume@name`, whoever is writing to the volume.
    /// `fingerprint` marks it as having the contents of a snapshot in another cluster.
    pub async fn create_snapshot(
        &self,
        fabric: &Fabric,
        volume: &str,
        name: &str,
        fingerprint: Option<u64>,
    ) -> Result<SnapshotId, Error> {
        names::check("volume", volume)?;
        names::check("snapshot", name)?;
        let deadline = now() + PATIENCE;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let begin = pb::BeginSnapshot {
                volume: volume.to_owned(),
                name: name.to_owned(),
                token: random().max(1),
                fingerprint: fingerprint.unwrap_or(0),
            };
            match self.attempt_snapshot(fabric, begin).await {
                Err(Error::SnapshotAbandoned(cause))
                    if attempts < ATTEMPTS_MAX && now() < deadline =>
                {
                    tracing::debug!(volume, name, cause, "trying a snapshot again");
                    sleep(Duration::from_millis(20) * attempts * attempts).await;
                }
                result => return result,
            }
        }
    }

    async fn attempt_snapshot(
        &self,
        fabric: &Fabric,
        begin: pb::BeginSnapshot,
    ) -> Result<SnapshotId, Error> {
        let pending = self.ask(begin).await?;
        let (info, snapshot) = (pending.volume.unwrap_or_default(), SnapshotId(pending.id));
        let queue = Volume::new(self.clone(), &info, None, "")?.queue(fabric);
        let finish =
            pb::FinishSnapshot { volume: info.id, snapshot: snapshot.0, ..Default::default() };
        match queue.cut(&info.segments, snapshot).await {
            Ok(cuts) => match self.ask(pb::FinishSnapshot { cuts, ..finish }).await {
                Ok(_) => Ok(snapshot),
                Err(error) if error.code() == Some(Code::Stale) => {
                    Err(Error::SnapshotAbandoned("the volume's segments changed meanwhile".into()))
                }
                Err(error) => Err(error.into()),
            },
            Err(error) => {
                // If this is lost, the masters abandon it by themselves in a minute.
                let _ = self.masters().call(pb::FinishSnapshot { abandon: true, ..finish }).await;
                Err(error)
            }
        }
    }
}

impl Queue {
    /// Cuts every segment, and returns the epochs under which that happened.
    async fn cut(
        &self,
        segments: &[pb::SegmentRoute],
        snapshot: SnapshotId,
    ) -> Result<BTreeMap<u32, u64>, Error> {
        let ways = timeout(PREPARE_TIMEOUT, self.prepare(segments)).await.map_err(|_| {
            Error::SnapshotAbandoned("a segment's BlockServer does not answer".into())
        })??;
        let (fabric, none) = (&self.0.fabric, BufList::default);
        let targets = || ways.iter().map(|&(id, way)| (way.owner, Target::new(id, way.epoch)));

        // Neither step is retried: under another epoch or after a pause, it would be another cut.
        let freeze =
            |(to, target)| fabric.call(to, &Freeze { target, snapshot }, none(), FREEZE_TIMEOUT);
        let frozen = try_join_all(targets().map(freeze)).await;
        let thaw = |(to, target)| fabric.call(to, &Thaw { target, snapshot }, none(), THAW_TIMEOUT);
        let thaws: Vec<_> = targets().map(thaw).collect();
        let outcome = match frozen {
            Ok(_) => try_join_all(thaws).await,
            Err(error) => {
                // A dropped call may never be sent, and writers wait for these.
                let _ = timeout(FREEZE_TIMEOUT, join_all(thaws)).await;
                Err(error)
            }
        };
        outcome.map_err(|e| Error::SnapshotAbandoned(format!("a segment was not cut ({e})")))?;
        Ok(ways.iter().map(|(id, way)| (id.index, way.epoch.0)).collect())
    }

    async fn prepare(&self, segments: &[pb::SegmentRoute]) -> Result<Vec<(SegmentId, Way)>, Error> {
        let prepare = async |route: &pb::SegmentRoute| {
            let link = self.link(route.index);
            let make = |target| (Prepare { target }, BufList::default());
            self.exchange(&link, Epoch::NONE, make, |(), _, way| Some((link.segment, way))).await
        };
        stream::iter(segments).map(prepare).buffer_unordered(SEGMENTS_AT_ONCE).try_collect().await
    }
}
