//! How much of the free space repair and drains may take. No state, no I/O.
//!
//! An overwrite needs new space before GC frees the old space, so a cluster that repair has filled
//! would refuse even writes that add no data.

use std::collections::BTreeMap;

use super::placement::{Domain, placeable_bytes, sum_by_domain};

/// Repair leaves this fraction of the usable space to overwrites, as free space or as garbage.
const HEADROOM_DIVISOR: u64 = 8;
/// This fraction stays free however much garbage there is. Below it GC runs at its hardest.
const FREE_DIVISOR: u64 = 25;
/// How full repair makes a cluster at most.
pub const REPAIR_FULL_PERCENT: u64 = 100 * (HEADROOM_DIVISOR - 1) / HEADROOM_DIVISOR;

/// The free space that repair leaves, counted in one copy.
pub fn wanted_bytes(usable_bytes: u64, garbage_bytes: u64) -> u64 {
    (usable_bytes / HEADROOM_DIVISOR).saturating_sub(garbage_bytes).max(usable_bytes / FREE_DIVISOR)
}

/// Decides where new replicas may go without pushing the space for writes below a floor.
///
/// Writes can have `n` bytes if the domains' free space, each counted up to `n`, adds up to `n` for
/// each copy. So a domain's space beyond `n` is of no use to writes, and repair may always take it.
pub struct Headroom {
    room_bytes: BTreeMap<Domain, u64>,
    floor_bytes: u64,
    /// By how much the useful free space exceeds what the floor needs.
    slack_bytes: u64,
}

impl Headroom {
    /// The floor is `wanted_bytes`, or what writes can have now if that is less.
    pub fn new(
        rooms: impl IntoIterator<Item = (Domain, u64)>,
        copies: usize,
        wanted_bytes: u64,
    ) -> Self {
        let room_bytes = sum_by_domain(rooms);
        let floor_bytes = placeable_bytes(room_bytes.clone(), copies).min(wanted_bytes);
        let useful_bytes: u64 = room_bytes.values().map(|&bytes| bytes.min(floor_bytes)).sum();
        Self { room_bytes, floor_bytes, slack_bytes: useful_bytes - floor_bytes * copies as u64 }
    }

    fn cost_bytes(&self, domain: Domain, bytes: u64) -> u64 {
        let room_bytes = self.room_bytes.get(&domain).copied().unwrap_or(0);
        room_bytes.min(self.floor_bytes) - room_bytes.saturating_sub(bytes).min(self.floor_bytes)
    }

    pub fn allows(&self, domain: Domain, bytes: u64) -> bool {
        self.cost_bytes(domain, bytes) <= self.slack_bytes
    }

    pub fn take(&mut self, domain: Domain, bytes: u64) {
        self.slack_bytes = self.slack_bytes.saturating_sub(self.cost_bytes(domain, bytes));
        self.room_bytes.entry(domain).and_modify(|room| *room = room.saturating_sub(bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_allowed_exactly_if_writes_keep_their_floor() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut rooms: Vec<_> =
                (0..rng.usize(2..6)).map(|n| (Domain(n), rng.u64(..99))).collect();
            let (copies, wanted_bytes) = (rng.usize(2..=3), rng.u64(..60));
            let floor_bytes = placeable_bytes(rooms.clone(), copies).min(wanted_bytes);
            let mut headroom = Headroom::new(rooms.clone(), copies, wanted_bytes);
            for _ in 0..10 {
                let (at, mut after) = (rng.usize(..rooms.len()), rooms.clone());
                let bytes = rng.u64(..=rooms[at].1);
                after[at].1 -= bytes;
                let keeps = placeable_bytes(after.clone(), copies) >= floor_bytes;
                assert_eq!(headroom.allows(Domain(at), bytes), keeps, "{rooms:?} to {after:?}");
                if keeps {
                    headroom.take(Domain(at), bytes);
                    rooms = after;
                }
            }
        }
    }

    #[test]
    fn garbage_counts_as_headroom_down_to_a_floor() {
        assert_eq!([0, 50, 500].map(|garbage| wanted_bytes(1000, garbage)), [125, 75, 40]);
    }
}
