//! The table of disks that BlockServers are sent, and what has changed in it lately.

use std::collections::{BTreeSet, VecDeque};

use cairn_protocol::pb;

use crate::{View, state::history::mix};

/// A BlockServer that is further behind than this gets the whole table.
const VERSIONS_MAX: usize = 8;

/// The latest versions of the table of disk routes.
#[derive(Default)]
pub struct DiskRoutes {
    /// The monitor's stamp and slow nodes when the table was last built.
    built_for: Option<(u64, BTreeSet<String>)>,
    /// Each with its digest, the newest first.
    versions: VecDeque<(u64, Vec<pb::DiskRoute>)>,
}

impl DiskRoutes {
    pub fn refresh(&mut self, View { state, monitor, .. }: &View) {
        let inputs = Some((monitor.disks.stamp, monitor.disks.slow_nodes.clone()));
        if self.built_for != inputs {
            self.built_for = inputs;
            let ids = state.chunks.disks().map(|(id, _)| id);
            self.update(ids.filter_map(|id| monitor.disks.route(state, id)).collect());
        }
    }

    fn update(&mut self, table: Vec<pb::DiskRoute>) {
        if self.versions.front().is_none_or(|(_, newest)| *newest != table) {
            let bytes = table.iter().flat_map(prost::Message::encode_to_vec);
            self.versions.push_front((bytes.map(u64::from).fold(0, mix).max(1), table));
            self.versions.truncate(VERSIONS_MAX);
        }
    }

    /// Adds the routes that a BlockServer lacks, given that its table has the digest `known`.
    pub fn add_missing(&self, known: u64, directives: &mut pb::BlockDirectives) {
        let Some((digest, newest)) = self.versions.front() else { return };
        directives.disks_digest = *digest;
        if *digest == known {
            return;
        }
        let has_same_disks =
            |old: &[pb::DiskRoute]| old.iter().map(|it| it.id).eq(newest.iter().map(|it| it.id));
        match self.versions.iter().find(|(digest, old)| *digest == known && has_same_disks(old)) {
            Some((_, old)) => {
                let changed = newest.iter().zip(old).filter(|(new, old)| new != old);
                directives.disks = changed.map(|(new, _)| new.clone()).collect();
                directives.disks_are_changes = true;
            }
            None => directives.disks.clone_from(newest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_are_sent_while_the_disks_stay_the_same() {
        let mut routes = DiskRoutes::default();
        let mut step = |disks: u64, slow: u64, known: u64| {
            let route = |id| pb::DiskRoute { id, slow: id == slow, ..Default::default() };
            routes.update((1..=disks).map(route).collect());
            let mut directives = pb::BlockDirectives::default();
            routes.add_missing(known, &mut directives);
            let sent: Vec<_> = directives.disks.iter().map(|route| route.id).collect();
            (directives.disks_digest, (sent, directives.disks_are_changes))
        };
        let (first, sent) = step(3, 0, 0);
        assert_eq!(sent, (vec![1, 2, 3], false));
        assert_eq!(step(3, 0, first).1, (vec![], false));
        let (second, sent) = step(3, 2, first);
        assert_eq!(sent, (vec![2], true));
        assert_eq!(step(3, 3, first).1, (vec![3], true));
        assert_eq!(step(3, 3, second).1, (vec![2, 3], true));
        assert_eq!(step(2, 0, second).1, (vec![1, 2], false));
    }
}
