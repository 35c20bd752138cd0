//! Which volumes would lose data by a forced removal, and the operator's acceptance of the loss.

use std::collections::BTreeSet;

use cairn_protocol::{
    DiskId,
    pb::{self, check_removal::Target},
};

use super::{Leader, View, status::list_names};
use crate::{
    Consensus,
    failure::{ApiResult, Code, failure, refuse},
    stored::{self, command::Action},
};

impl View<'_> {
    /// No replica on the `unheard` nodes is relied on.
    fn volumes_losing_data(&self, target: &Target, unheard: &BTreeSet<String>) -> BTreeSet<String> {
        let (state, monitor) = (self.state, &self.soft.monitor);
        let disks_of = |node| state.chunks.disks_of(node).map(|(id, _)| id);
        let removed = match target {
            Target::Node(node) => disks_of(node.as_str()).collect(),
            Target::Disk(disk) => BTreeSet::from([DiskId(*disk)]),
        };
        let unheard = unheard.iter().map(String::as_str).chain(self.without_inventory());
        let doubtful = unheard.flat_map(disks_of).collect();
        let chunks = monitor.lost_without(state, &removed, &doubtful);
        let referrers = chunks.into_iter().flat_map(|chunk| {
            state
                .chunks
                .referrers(chunk)
                .iter()
                .filter(move |&&referrer| state.needs(referrer, chunk))
        });
        let mut volumes: BTreeSet<_> = referrers.map(|referrer| referrer.volume).collect();
        // A segment recovery that waits for a replica has found that the others may not be enough.
        let is_awaited = |chunk: &stored::Chunk| {
            chunk.sealed_bytes.is_none() && chunk.disk_ids().any(|disk| removed.contains(&disk))
        };
        let waiting = state.blocks.segments().filter(|segment| {
            self.soft.usage.current(segment).is_some_and(|usage| usage.awaits_replicas)
                && segment.listed().filter_map(|chunk| state.chunks.get(chunk)).any(is_awaited)
        });
        volumes.extend(waiting.map(|segment| segment.id().volume));
        volumes.into_iter().filter_map(|id| self.volume_name(id)).collect()
    }
}

impl<C: Consensus> Leader<C> {
    async fn volumes_losing_data(&self, target: &Target) -> ApiResult<BTreeSet<String>> {
        let node = if let Target::Node(node) = target { node } else { "" };
        let silent = self.hear_others(node).await?;
        Ok(self.view(|view| view.volumes_losing_data(target, &silent)))
    }

    pub(super) async fn check_removal(
        &self,
        request: pb::CheckRemoval,
    ) -> ApiResult<pb::RemovalImpact> {
        let nothing = || failure(Code::Invalid, "the request names no node or disk");
        let volumes = self.volumes_losing_data(&request.target.ok_or_else(nothing)?).await?;
        Ok(pb::RemovalImpact { volumes_losing_data: volumes.into_iter().collect() })
    }

    /// Commits `action`, which removes `target`, unless a volume that is not `accepted` would lose
    /// data by it.
    pub(super) async fn remove(
        &self,
        action: Action,
        target: &Target,
        force: bool,
        accepted: &[String],
    ) -> ApiResult<()> {
        if !force {
            return self.commit(action).await.map(drop);
        }
        let _turn = self.removals.lock().await;
        // An earlier removal whose request was dropped may still be in the Raft log, unapplied.
        self.commit(Action::Barrier(stored::Barrier {})).await?;
        let mut volumes = self.volumes_losing_data(target).await?;
        accepted.iter().for_each(|name| drop(volumes.take(name)));
        if !volumes.is_empty() {
            let message = format!(
                "{} would lose data of which no other disk that is up has a copy; bring the other \
                 copies back or wait for repair, or name each volume with --accept-loss",
                list_names("volume", &volumes)
            );
            return refuse(Code::InUse, message);
        }
        self.commit(action).await.map(drop)
    }
}
