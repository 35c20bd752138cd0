//! Requests about volumes, snapshots and clones.

pub mod upkeep;

use std::{collections::BTreeMap, ops::RangeInclusive, rc::Rc};

use cairn_protocol::{ChunkId, Geometry, VolumeId, code::Redundancy, pb};

use super::assigner::SegmentAssigner;
use crate::{
    ClusterTracker, Committer, Consensus, Settings, State, View,
    block_master::{clones::clone_step, describe},
    chunk_master::disks::DiskStatus,
    failure::{ApiResult, Code, check_name, failure, refuse, sanitize},
    stored::{self, Volume, command::Action},
};

const SNAPSHOTS_MAX: usize = 4096;
const BANDWIDTH_MIN_BYTES: u64 = 64 << 10;
const BURST_MS: RangeInclusive<u32> = 10..=3_600_000;

/// A request's value, unless that is 0, which leaves the choice to the masters.
fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// The stripe of a volume that specifies none: the default, or less if the segment size needs it.
fn default_stripe_bytes(segment_bytes: u64) -> u32 {
    let fitting = 1 << segment_bytes.trailing_zeros().clamp(12, 31);
    Geometry::DEFAULT_STRIPE_BYTES.min(fitting)
}

/// Refuses a geometry that wastes space or requests. Existing volumes that have one still work.
fn check_geometry(volume: &Volume, settings: &Settings) -> ApiResult<()> {
    let (segment_mib, stripe_mib) =
        (settings.segment_min_bytes >> 20, settings.stripe_min_bytes >> 20);
    let message = if volume.segment_bytes < settings.segment_min_bytes {
        format!(
            "the segment size must be at least {segment_mib}M, since each written segment takes \
             about 1M on every copy besides its data; the default, 32G, suits any volume"
        )
    } else if volume.stripe_bytes < settings.stripe_min_bytes {
        format!(
            "the segment size must be a multiple of {stripe_mib}M, and a stripe at least that, or \
             large requests are cut into many small ones"
        )
    } else {
        return volume.geometry().map(drop);
    };
    refuse(Code::Invalid, message)
}

/// A code needs all its failure domains, whereas replication can make do with fewer.
fn parse_redundancy(view: &View, text: &str) -> ApiResult<stored::Redundancy> {
    let redundancy: Redundancy = text.parse().map_err(|remedy| {
        failure(Code::Invalid, format!("there is no redundancy {:?}; {remedy}", sanitize(text)))
    })?;
    let domains = view.monitor.disks.count_domains(DiskStatus::is_nominal);
    if let Some(needed) = redundancy.scheme().map(|s| s.shards()).filter(|&n| n > domains) {
        let message = format!(
            "{redundancy} needs {needed} failure domains and the cluster has {domains}; add \
             chunkservers, or choose fewer shards or 3x"
        );
        return refuse(Code::Invalid, message);
    }
    Ok(redundancy.into())
}

/// The segments that have lost something, with their chunks that have no replica left.
fn losses(view: &View, volume: VolumeId) -> BTreeMap<u32, stored::Loss> {
    let mut losses = BTreeMap::new();
    for segment in view.state.blocks.segments_of(volume) {
        let is_lost = |&id: &ChunkId| view.is_lost(id) && view.state.blocks.needs(segment.id(), id);
        let chunks: Vec<_> = segment.listed().filter(is_lost).map(|chunk| chunk.0).collect();
        let usage = view.usage.current(segment);
        if !chunks.is_empty() || usage.is_some_and(|u| u.has_gap || u.awaits_replicas) {
            losses.insert(segment.index, stored::Loss { chunks });
        }
    }
    losses
}

/// Checks requests about volumes and their snapshots, and turns them into commands.
pub struct Volumes<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    assigner: Rc<SegmentAssigner<C>>,
}

impl<C: Consensus> Volumes<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, assigner: Rc<SegmentAssigner<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, assigner }
    }

    pub async fn create(&self, request: pb::CreateVolume) -> ApiResult<pb::VolumeInfo> {
        check_name("volume", &request.name)?;
        let segment_bytes = given(request.segment_bytes).unwrap_or(Geometry::DEFAULT_SEGMENT_BYTES);
        let redundancy = if request.redundancy.is_empty() { "3x" } else { &request.redundancy };
        let volume = Volume {
            name: request.name,
            size_bytes: request.size_bytes,
            segment_bytes,
            stripe_bytes: given(request.stripe_bytes)
                .unwrap_or(default_stripe_bytes(segment_bytes)),
            stripe_width: given(request.stripe_width).unwrap_or(Geometry::DEFAULT_STRIPE_WIDTH),
            redundancy: Some(self.cluster.view(|view| parse_redundancy(view, redundancy))?),
            created_unix_s: self.committer.unix_s(),
            temporary_for: self.committer.at_level_2(sanitize(&request.temporary_for)),
            ..Volume::default()
        };
        check_geometry(&volume, &self.committer.settings)?;
        let id = self.committer.commit_once(request.token, Action::CreateVolume(volume)).await?;
        self.cluster.describe(id)
    }

    pub async fn delete(&self, request: pb::DeleteVolume) -> ApiResult<()> {
        let unix_ms = self.committer.at_level_2(self.committer.unix_ms());
        let (name, step) = (sanitize(&request.name), self.committer.step());
        let command = stored::DeleteVolume { name, dead_attachment: 0, unix_ms, step };
        self.committer.commit_once(request.token, Action::DeleteVolume(command)).await.map(drop)
    }

    pub async fn resize(&self, request: pb::ResizeVolume) -> ApiResult<pb::VolumeInfo> {
        self.committer.confirm().await?;
        let size_bytes = request.size_bytes;
        let volume =
            self.cluster.view(|view| view.state.blocks.volume_named(&request.name).cloned())?;
        let command = stored::ResizeVolume { volume: volume.id, size_bytes };
        Volume { size_bytes, ..volume }.geometry()?;
        self.committer.commit(Action::ResizeVolume(command)).await?;
        self.cluster.describe(command.volume)
    }

    pub async fn get(&self, request: pb::GetVolume) -> ApiResult<pb::VolumeInfo> {
        self.committer.confirm().await?;
        self.cluster
            .view(|view| Ok(view.volume_info(view.state.blocks.volume_named(&request.name)?)))
    }

    pub async fn list(&self) -> ApiResult<pb::VolumeList> {
        self.committer.confirm().await?;
        let volumes = self.cluster.view(|view| {
            let summary =
                |volume| view.with_soft_state(volume, describe::volume_summary(view.state, volume));
            view.state.blocks.volumes().map(summary).collect()
        });
        Ok(pb::VolumeList { volumes })
    }

    pub async fn set(&self, request: pb::SetVolume) -> ApiResult<pb::VolumeInfo> {
        let pb::SetVolume { name, iops, bytes_per_second, burst_ms, redundancy, token } = request;
        if let Some(bytes @ 1..BANDWIDTH_MIN_BYTES) = bytes_per_second {
            let message = format!(
                "{bytes} bytes a second is below the least bandwidth, 64K; give a unit, as in 100M"
            );
            return refuse(Code::Invalid, message);
        }
        if burst_ms.is_some_and(|ms| !BURST_MS.contains(&ms)) {
            return refuse(Code::Invalid, "a burst lasts from 10ms to 1h");
        }
        self.committer.confirm().await?;
        let volume =
            self.cluster.view(|view| view.state.blocks.volume_named(&name).map(|v| v.id))?;
        let parse = |text: String| self.cluster.view(|view| parse_redundancy(view, &text));
        let (redundancy, step) = (redundancy.map(parse).transpose()?, self.committer.step());
        let command =
            stored::SetVolume { volume, iops, bytes_per_second, burst_ms, redundancy, step };
        self.committer.commit_once(token, Action::SetVolume(command)).await?;
        self.cluster.describe(volume)
    }

    pub async fn accept_loss(&self, request: pb::AcceptLoss) -> ApiResult<pb::VolumeInfo> {
        self.cluster.await_reports().await?;
        let command = self.cluster.view(|view| {
            let volume = view.state.blocks.volume_named(&request.name)?.id;
            // The node may have the last replica of a chunk.
            if let Some(node) = view.without_inventory().next() {
                let text = format!("the masters do not know yet what {node} holds; ask again");
                return refuse(Code::Unavailable, text);
            }
            ApiResult::Ok(stored::AcceptLoss { volume, losses: losses(view, VolumeId(volume)) })
        })?;
        let volume = command.volume;
        self.committer.commit(Action::AcceptLoss(command)).await?;
        self.cluster.describe(volume)
    }

    pub async fn begin_snapshot(
        &self,
        request: pb::BeginSnapshot,
    ) -> ApiResult<pb::PendingSnapshot> {
        check_name("snapshot", &request.name)?;
        let volume = sanitize(&request.volume);
        let count =
            |it: &View| it.state.blocks.volume_named(&volume).map_or(0, |v| v.snapshots.len());
        if self.cluster.view(count) >= SNAPSHOTS_MAX {
            let message = format!(
                "volume {volume} has {SNAPSHOTS_MAX} snapshots, which is the limit; delete some"
            );
            return refuse(Code::Invalid, message);
        }
        let random = || self.committer.consensus().random().max(1);
        let command = stored::BeginSnapshot {
            volume: volume.clone(),
            name: request.name,
            fingerprint: given(request.fingerprint).unwrap_or_else(random),
            unix_s: given(request.created_unix_s).unwrap_or_else(|| self.committer.unix_s()),
            temporary_for: self.committer.at_level_2(sanitize(&request.temporary_for)),
        };
        let id = self.committer.commit_once(request.token, Action::BeginSnapshot(command)).await?;
        self.cluster.view(|view| {
            let volume = view.state.blocks.volume_named(&volume)?;
            if volume.snapshots.iter().all(|snapshot| snapshot.id != id) {
                return refuse(Code::Stale, "the snapshot was abandoned; take it again");
            }
            Ok(pb::PendingSnapshot { id, volume: Some(view.volume_info(volume)) })
        })
    }

    pub async fn finish_snapshot(&self, request: pb::FinishSnapshot) -> ApiResult<()> {
        let pb::FinishSnapshot { volume, snapshot, cuts, abandon } = request;
        let command = stored::FinishSnapshot { volume, snapshot, cuts, abandon };
        self.committer.commit(Action::FinishSnapshot(command)).await.map(drop)
    }

    pub async fn delete_snapshot(&self, request: pb::DeleteSnapshot) -> ApiResult<()> {
        let (volume, name) = (sanitize(&request.volume), sanitize(&request.name));
        let command = stored::DeleteSnapshot { volume, name };
        self.committer.commit_once(request.token, Action::DeleteSnapshot(command)).await.map(drop)
    }

    pub async fn rollback(&self, request: pb::Rollback) -> ApiResult<pb::VolumeInfo> {
        let (volume, name) = (sanitize(&request.volume), sanitize(&request.name));
        let command = stored::Rollback { volume, name, dead_attachment: 0 };
        let id = self.committer.commit_once(request.token, Action::Rollback(command)).await?;
        self.cluster.describe(id)
    }

    pub async fn clone_volume(&self, request: pb::CloneVolume) -> ApiResult<pb::VolumeInfo> {
        check_name("volume", &request.name)?;
        let (volume, snapshot) = (sanitize(&request.volume), sanitize(&request.snapshot));
        let prepare = stored::PrepareClone {
            volume: volume.clone(),
            snapshot: snapshot.clone(),
            name: request.name.clone(),
            step: self.committer.step(),
        };
        let next_step = |state: &State| clone_step(&state.blocks, &state.chunks, &prepare);
        while self.committer.read(next_step).is_some() {
            self.committer.commit(Action::PrepareClone(prepare.clone())).await?;
        }
        let owners = self.cluster.view(|view| {
            let cut =
                view.state.blocks.volume_named(&volume).and_then(|v| v.snapshot_named(&snapshot));
            let mut planner = self.assigner.first_owners(view);
            let segments = cut.into_iter().flat_map(|snapshot| &snapshot.segments);
            segments.filter_map(|&index| Some((index, planner.choose(VolumeId::NONE)?))).collect()
        });
        let (name, unix_s) = (request.name, self.committer.unix_s());
        let command = stored::CloneVolume { volume, snapshot, name, unix_s, owners };
        let id = self.committer.commit_once(request.token, Action::CloneVolume(command)).await?;
        self.cluster.describe(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        leader::failure_detector::FailureDetector,
        tests::fixture::{Fixture, at_once},
    };

    #[test]
    fn a_bad_volume_is_refused_before_a_commit_and_a_retry_creates_no_second() {
        let fixture = Fixture::new(3, 0);
        let detector = Rc::new(FailureDetector::new(fixture.cluster.clone()));
        let assigner = Rc::new(SegmentAssigner::new(fixture.cluster.clone(), detector));
        let (volumes, commits) =
            (Volumes::new(fixture.cluster.clone(), assigner), fixture.commits());
        let good = || pb::CreateVolume {
            name: "v".into(),
            size_bytes: 1 << 30,
            token: 7,
            ..<_>::default()
        };
        for (request, words) in [
            (pb::CreateVolume { segment_bytes: 1 << 20, ..good() }, "at least 16M"),
            (pb::CreateVolume { stripe_bytes: 4096, ..good() }, "a stripe at least"),
            (pb::CreateVolume { redundancy: "9y".into(), ..good() }, "no redundancy"),
            (pb::CreateVolume { redundancy: "rs4+2".into(), ..good() }, "needs 6 failure domains"),
        ] {
            let message = at_once(volumes.create(request)).unwrap_err().message;
            assert!(message.contains(words), "{message}");
        }
        assert_eq!(fixture.commits(), commits);
        let created = at_once(volumes.create(good())).unwrap();
        assert_eq!(
            (&*created.redundancy, created.segment_bytes),
            ("3x", Geometry::DEFAULT_SEGMENT_BYTES)
        );
        assert_eq!(at_once(volumes.create(good())), Ok(created));
        assert_eq!(at_once(volumes.list()).unwrap().volumes.len(), 1);
    }
}
