//! Records out-of-order answers in the used ring, so that the guest's memory alone shows which
//! requests are unanswered.
//!
//! A VMM migrates the guest's memory, but not the in-flight region. If the source's back end has
//! died, the destination's is told to resume from the used index, as if requests were answered in
//! order. So when a request overtakes the oldest one, the two swap positions: the oldest is noted
//! in the used entry at the other's position. The device owns that entry until the used index
//! passes it.
//!
//! The request at a position is thus the noted one, or else that of the available ring. The process
//! may die between any two stores, and all releases must read the notes alike.

use std::collections::VecDeque;

use super::{
    layout::RingLayout,
    memory::{Malformed, Memory},
};

// The halves of a used entry. A note has the head in the low half of the length.
const ID_AT: u64 = 0;
const NOTE_AT: u64 = 4;
const TAG_AT: u64 = 6;
/// The high half of a length that no request has.
const TAG: u16 = 0xfca1;
/// While the used ring's event index is this far ahead of its index, the first unanswered request
/// is the one in the next entry's id. A device never asks for a kick so far ahead.
const MARK_DISTANCE: u16 = 0x4000;

/// An address, and the 16 bits for it.
pub type RingStore = (u64, u16);

/// The heads of the unanswered requests from the used index on, each with whether it is noted.
pub struct RequestOrder {
    layout: RingLayout,
    heads: VecDeque<(u16, bool)>,
}

fn note(layout: &RingLayout, position: u16, head: u16) -> [RingStore; 2] {
    let entry = layout.used_entry(position);
    [(entry + NOTE_AT, head), (entry + TAG_AT, TAG)]
}

impl RequestOrder {
    /// Finds the requests from `used` on, whether or not an earlier process took them.
    pub fn read(memory: &Memory, layout: RingLayout, used: u16) -> Result<Self, Malformed> {
        let count = memory.load(layout.available_index())?.wrapping_sub(used);
        let mut heads = VecDeque::new();
        for position in (0..count).filter(|_| count <= layout.size).map(|n| used.wrapping_add(n)) {
            let entry = layout.used_entry(position);
            let is_noted = memory.load(entry + TAG_AT)? == TAG;
            let at = if is_noted { entry + NOTE_AT } else { layout.available_entry(position) };
            heads.push_back((memory.load(at)?, is_noted));
        }
        // The process died in the midst of an answer.
        if let Some(&(first, _)) = heads.front()
            && (memory.load(layout.available_event())? == used.wrapping_add(MARK_DISTANCE)
                || heads.iter().skip(1).any(|&other| other == (first, true)))
        {
            heads[0] = (memory.load(layout.used_entry(used) + ID_AT)?, true);
        }
        if heads.iter().any(|&(head, is_noted)| is_noted && head >= layout.size) {
            return Err(Malformed("the used ring has been overwritten"));
        }
        Ok(Self { layout, heads })
    }

    /// The heads up to the last noted one. The available ring has the rest.
    pub fn displaced(&self) -> Vec<u16> {
        let count = self.heads.iter().rposition(|&(_, is_noted)| is_noted).map_or(0, |at| at + 1);
        let heads = self.heads.iter().take(count).map(|&(head, _)| head);
        heads.filter(|&head| head < self.layout.size).collect()
    }

    /// Resumes with `taken` as the unanswered requests, and returns the stores that bring the notes
    /// up to date. `taken` differs from the first heads read only after a release that made no
    /// notes.
    pub fn start(&mut self, used: u16, taken: &[u16]) -> Vec<RingStore> {
        let beyond = self.heads.split_off(taken.len().min(self.heads.len()));
        if self.heads.len() < taken.len() || self.heads.iter().any(|it| !taken.contains(&it.0)) {
            self.heads = taken.iter().map(|&head| (head, true)).collect();
        }
        let mut stores = Vec::new();
        for (nth, &(head, is_noted)) in (0..).zip(self.heads.iter().chain(&beyond)) {
            let position = used.wrapping_add(nth);
            match (is_noted, usize::from(nth) < self.heads.len()) {
                (true, true) => stores.extend(note(&self.layout, position, head)),
                (true, false) => stores.push((self.layout.used_entry(position) + TAG_AT, 0)),
                (false, _) => {}
            }
        }
        stores.push((self.layout.available_event(), used));
        stores
    }

    pub fn mark_taken(&mut self, head: u16) {
        self.heads.push_back((head, false));
    }

    /// The stores to make before the entry at `used` is given to `head`. A request that is answered
    /// in order needs no note. `event` is the used ring's event index.
    pub fn begin_answer(
        &mut self,
        used: u16,
        head: u16,
        event: u16,
    ) -> impl Iterator<Item = RingStore> + use<> {
        let layout = self.layout;
        let nth = (0..).zip(&self.heads).find(|(_, it)| it.0 == head).map_or(0, |(nth, _)| nth);
        let (first, is_noted) = self.heads.pop_front().unwrap_or_default();
        let overtaken = (nth > 0).then(|| {
            self.heads[usize::from(nth) - 1] = (first, true);
            note(&layout, used.wrapping_add(nth), first)
        });
        let (mark, moves) = (used.wrapping_add(MARK_DISTANCE), nth > 0 || is_noted);
        // An old event index must not be mistaken for the next entry's mark.
        let event =
            if moves { Some(mark) } else { (event == mark.wrapping_add(1)).then_some(used) };
        let id = moves.then_some((layout.used_entry(used) + ID_AT, head));
        let event = event.map(|event| (layout.available_event(), event));
        id.into_iter().chain(overtaken.into_iter().flatten()).chain(event)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::fs::File;

    use rustix::fs::{MemfdFlags, memfd_create};
    use vhost::vhost_user::message::VhostUserMemoryRegion;

    use super::*;

    pub const LAYOUT: RingLayout =
        RingLayout { size: 8, descriptors: 0, available: 0x100, used: 0x200, event_index: true };

    pub fn memory() -> Memory {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(4096).unwrap();
        let mut memory = Memory::default();
        memory.add(VhostUserMemoryRegion::new(0, 4096, 0, 0), file).unwrap();
        memory
    }

    #[test]
    fn whenever_the_process_dies_the_rings_tell_the_unanswered_requests() {
        let (memory, mut rng) = (memory(), fastrand::Rng::with_seed(1));
        let (mut used, mut unanswered) = (u16::MAX - 100, Vec::<u16>::new());
        memory.store(LAYOUT.available_index(), used).unwrap();
        let mut order = RequestOrder::read(&memory, LAYOUT, used).unwrap();
        for _ in 0..5000 {
            for head in (0..8).filter(|_| rng.u8(..4) == 0) {
                if !unanswered.contains(&head) {
                    let position = memory.load(LAYOUT.available_index()).unwrap();
                    memory.store(LAYOUT.available_entry(position), head).unwrap();
                    memory.store(LAYOUT.available_index(), position.wrapping_add(1)).unwrap();
                    unanswered.push(head);
                    order.mark_taken(head);
                }
            }
            unanswered.sort_unstable();
            let Some(&head) = rng.choice(&unanswered) else { continue };
            if rng.u8(..8) == 0 {
                let old_event = used.wrapping_add(MARK_DISTANCE + 1);
                memory.store(LAYOUT.available_event(), old_event).unwrap();
            }
            let apply = |stores: &[RingStore]| {
                for &(address, value) in stores {
                    memory.store(address, value).unwrap();
                    let found = RequestOrder::read(&memory, LAYOUT, used).unwrap().heads;
                    let mut found: Vec<_> = found.iter().map(|&(head, _)| head).collect();
                    found.sort_unstable();
                    assert_eq!(found, unanswered);
                }
            };
            let event = memory.load(LAYOUT.available_event()).unwrap();
            let mut stores: Vec<_> = order.begin_answer(used, head, event).collect();
            let entry = LAYOUT.used_entry(used);
            stores.extend([(entry + TAG_AT, 0), (entry + NOTE_AT, 1), (entry + ID_AT, head)]);
            if rng.u8(..4) == 0 {
                apply(&stores[..rng.usize(..=stores.len())]);
                order = RequestOrder::read(&memory, LAYOUT, used).unwrap();
                apply(&order.start(used, &unanswered));
            } else {
                apply(&stores);
                used = used.wrapping_add(1);
                unanswered.retain(|&other| other != head);
            }
        }
    }
}
