//! Which replies and drop tasks wait until the archive has the state.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::pb::{
    self, replica_task::Action, reply::Body as Reply, request::Body as Request,
};

use crate::{State, failure::ApiResult};

/// How widely the archive must have the state before a reply is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// No wait: nobody relies on the reply, or it is needed to bring the disks back.
    None,
    /// On as many disks as answer, up to the wanted copies. So reads go on with one node.
    BestEffort,
    /// As [`Self::BestEffort`], and in at least [`super::progress::DOMAINS_MIN`] failure domains.
    Full,
}

impl Durability {
    /// A new request is [`Self::Full`] unless it is listed here.
    pub fn of(request: &Request) -> Self {
        use Request as R;
        match request {
            R::Hello(_) | R::GetTrust(_) | R::Report(_) | R::SyncArchive(_) => Self::None,
            R::ChunkHeartbeat(_) | R::BlockHeartbeat(_) => Self::None,
            R::GetStatus(_) | R::GetBlacklist(_) | R::GetEvents(_) | R::GetSla(_) => Self::None,
            R::GetTotals(_) | R::GetRestoration(_) | R::GetUpgrade(_) => Self::None,
            R::CheckStop(_) | R::CheckRemoval(_) | R::GetRecovery(_) | R::Recover(_) => Self::None,

            R::UpdateSegment(update) if update.activate.is_empty() => Self::BestEffort,
            R::OpenSegment(_) | R::GetSegment(_) | R::PlaceCopy(_) | R::Locate(_) => {
                Self::BestEffort
            }
            R::GetVolume(_) | R::ListVolumes(_) | R::Authorize(_) => Self::BestEffort,
            R::Attach(_) | R::Detach(_) | R::HandOver(_) | R::UpdateUsers(_) => Self::BestEffort,
            R::ClientHeartbeat(_) => Self::BestEffort,
            // An operator needs these most when the disks are down.
            R::SetNodeMode(_) | R::RemoveNode(_) | R::SetDiskMode(_) | R::RemoveDisk(_) => {
                Self::BestEffort
            }
            R::AcceptStaleDisk(_) | R::AcceptLoss(_) | R::Scrub(_) => Self::BestEffort,
            R::AcceptRestored(_) => Self::BestEffort,
            R::Revoke(_) | R::RotateKey(_) | R::SetLinks(_) => Self::BestEffort,
            R::AddToBlacklist(_) | R::RemoveFromBlacklist(_) => Self::BestEffort,
            _ => Self::Full,
        }
    }

    /// A new chunk's identifier must never be issued again, and a refusal changes nothing.
    pub fn for_reply(self, reply: &ApiResult<Reply>) -> Self {
        match reply {
            Ok(Reply::SegmentUpdated(updated)) if updated.allocated.is_some() => Self::Full,
            Err(_) if self == Self::Full => Self::BestEffort,
            _ => self,
        }
    }
}

/// By node: drop tasks that became due at this position, before it was archived.
#[derive(Default)]
pub struct WithheldDrops(BTreeMap<String, (u64, BTreeSet<(u64, u64)>)>);

impl WithheldDrops {
    /// Removes the drop tasks that may depend on commands after `archived`, up to `position`.
    pub fn withhold(
        &mut self,
        node: &str,
        tasks: &mut Vec<pb::ReplicaTask>,
        position: u64,
        archived: u64,
    ) {
        let is_drop = |task: &pb::ReplicaTask| task.action() == Action::Drop;
        if archived >= position || !tasks.iter().any(is_drop) {
            return;
        }
        let earlier = self.0.get(node).filter(|(at, _)| *at <= archived).map(|(_, drops)| drops);
        let (ready, mut waiting) = (earlier.is_some(), BTreeSet::new());
        tasks.retain(|task| {
            let key = (task.disk, task.chunk);
            let may_go = !is_drop(task) || earlier.is_some_and(|drops| drops.contains(&key));
            waiting.extend((!may_go).then_some(key));
            may_go
        });
        if ready || !self.0.contains_key(node) {
            self.0.insert(node.to_owned(), (position, waiting));
        }
    }

    pub fn forget_removed(&mut self, state: &State) {
        self.0.retain(|node, _| state.nodes.contains_key(node));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_goes_out_once_the_position_at_which_it_was_due_is_archived() {
        let mut withheld = WithheldDrops::default();
        let mut sent = |position, archived, drops: &[u64]| {
            let task = |chunk, action: Action| pb::ReplicaTask {
                chunk,
                action: action.into(),
                ..<_>::default()
            };
            let mut tasks = Vec::from_iter(drops.iter().map(|&chunk| task(chunk, Action::Drop)));
            tasks.push(task(9, Action::Seal));
            withheld.withhold("c1", &mut tasks, position, archived);
            Vec::from_iter(tasks.iter().map(|task| task.chunk))
        };
        assert_eq!(sent(5, 4, &[1]), [9]);
        assert_eq!(sent(6, 4, &[1, 2]), [9]);
        assert_eq!(sent(7, 5, &[1, 2]), [1, 9]);
        assert_eq!(sent(7, 7, &[2, 3]), [2, 3, 9]);
    }
}
