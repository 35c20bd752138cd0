//! The mapping of 1024 neighbouring blocks, as a sorted array of seven-byte extents.

use cairn_protocol::{
    CHUNK_MAX_BYTES,
    unit::{UNIT_ALIGN, UNIT_STRIDE},
};
use smallvec::SmallVec;

pub const PAGE_BLOCKS: u32 = 1024;
const EXTENT_MAX_BLOCKS: u32 = 256;
/// Room is added and given back this many extents at a time, since doubling would waste a third.
const GROWTH_EXTENTS: usize = 8;

const _: () = assert!(CHUNK_MAX_BYTES / UNIT_ALIGN <= 1 << 22);

/// A chunk's number within one index, which is far shorter than its identifier.
pub type Slot = u16;

/// The slot of blocks that have no unit. Their offsets rise as those of units would, from 0 for a
/// hole and from `LOST_BYTES` for a block whose place is unknown, so that they split and merge alike.
const NO_SLOT: Slot = Slot::MAX;
const LOST_BYTES: u32 = CHUNK_MAX_BYTES / 2;

/// Where a unit is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub slot: Slot,
    pub offset_bytes: u32,
}

impl Place {
    /// The place `units` further on in the same append.
    pub fn plus(self, units: u32) -> Self {
        Self { offset_bytes: self.offset_bytes + units * UNIT_STRIDE, ..self }
    }
}

/// Neighbouring blocks whose units are neighbours too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub block: u32,
    pub blocks: u32,
    pub place: Place,
}

/// From the lowest bit: 10 of block, 8 of length less one, 16 of slot, 22 of offset over 16.
pub type Packed = [u8; 7];

impl Extent {
    /// Blocks of a page that read as zeros.
    pub fn hole(from: u32, to: u32) -> Self {
        let place = Place { slot: NO_SLOT, offset_bytes: 0 }.plus(from);
        Self { block: from, blocks: to - from, place }
    }

    /// All the blocks of a page that could not be read.
    pub fn lost() -> Self {
        let place = Place { slot: NO_SLOT, offset_bytes: LOST_BYTES };
        Self { block: 0, blocks: PAGE_BLOCKS, place }
    }

    pub fn has_units(&self) -> bool {
        self.place.slot != NO_SLOT
    }

    pub fn is_hole(&self) -> bool {
        !self.has_units() && self.place.offset_bytes < LOST_BYTES
    }

    /// The same extent of page `number`, with its blocks counted from the start of the segment.
    pub fn in_page(self, number: u32) -> Self {
        Self { block: number * PAGE_BLOCKS + self.block, ..self }
    }

    /// The extent in pieces that are short enough to be packed.
    pub fn pieces(self) -> impl Iterator<Item = Self> {
        let starts = (self.block..self.end()).step_by(EXTENT_MAX_BLOCKS as usize);
        starts.filter_map(move |block| self.clip(block, block + EXTENT_MAX_BLOCKS))
    }

    pub fn end(&self) -> u32 {
        self.block + self.blocks
    }

    /// The part that lies in `from..to`, if any.
    pub fn clip(self, from: u32, to: u32) -> Option<Self> {
        let (block, end) = (self.block.max(from), self.end().min(to));
        (block < end).then(|| Self {
            block,
            blocks: end - block,
            place: self.place.plus(block - self.block),
        })
    }

    fn continues(&self, next: &Self) -> bool {
        self.end() == next.block
            && self.place.plus(self.blocks) == next.place
            && self.blocks + next.blocks <= EXTENT_MAX_BLOCKS
    }

    pub fn pack(self) -> Packed {
        assert!(self.end() <= PAGE_BLOCKS && self.place.offset_bytes < CHUNK_MAX_BYTES);
        let bits = u64::from(self.block)
            | u64::from(self.blocks - 1) << 10
            | u64::from(self.place.slot) << 18
            | u64::from(self.place.offset_bytes / UNIT_ALIGN) << 34;
        let [packed @ .., _] = bits.to_le_bytes();
        packed
    }

    pub fn unpack(&[a, b, c, d, e, f, g]: &Packed) -> Self {
        let low = u32::from_le_bytes([a, b, c, d]);
        let [slot_low, slot_high, ..] = (u32::from_le_bytes([c, d, e, 0]) >> 2).to_le_bytes();
        let place = Place {
            slot: Slot::from_le_bytes([slot_low, slot_high]),
            offset_bytes: (u32::from_le_bytes([e, f, g, 0]) >> 2) * UNIT_ALIGN,
        };
        Self { block: low % PAGE_BLOCKS, blocks: (low >> 10) % EXTENT_MAX_BLOCKS + 1, place }
    }
}

/// Extents in order, with blocks numbered from the start of their page.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents {
    extents: Vec<Packed>,
}

impl Extents {
    /// `None` unless the extents are in order, apart and within the page.
    pub fn from_packed(extents: &[Packed]) -> Option<Self> {
        let mut end = 0;
        for extent in extents.iter().map(Extent::unpack) {
            let last_bytes = extent.place.plus(extent.blocks).offset_bytes;
            if extent.block < end || extent.end() > PAGE_BLOCKS || last_bytes > CHUNK_MAX_BYTES {
                return None;
            }
            end = extent.end();
        }
        Some(Self { extents: extents.to_vec() })
    }

    pub fn packed(&self) -> &[Packed] {
        &self.extents
    }

    pub fn heap_bytes(&self) -> usize {
        self.extents.capacity() * size_of::<Packed>()
    }

    pub fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Extent> {
        self.extents.iter().map(Extent::unpack)
    }

    fn first_ending_after(&self, block: u32) -> usize {
        // An extent has at least one block, which leaves little to search in a scattered page.
        let (count, reached) = (self.extents.len(), block as usize + 1);
        let least = (count + reached).saturating_sub(PAGE_BLOCKS as usize).min(count);
        let has_begun =
            |it: &Packed| u32::from_le_bytes([it[0], it[1], 0, 0]) % PAGE_BLOCKS <= block;
        let begun = least + self.extents[least..count.min(reached)].partition_point(has_begun);
        begun - usize::from(begun > 0 && Extent::unpack(&self.extents[begun - 1]).end() > block)
    }

    /// The extents in `from..to`, cut to it.
    pub fn range(&self, from: u32, to: u32) -> impl Iterator<Item = Extent> {
        self.extents[self.first_ending_after(from)..]
            .iter()
            .map_while(move |packed| Extent::unpack(packed).clip(from, to))
    }

    /// As [`Self::range`], with a hole wherever there is no extent.
    pub fn cover(&self, from: u32, to: u32) -> impl Iterator<Item = Extent> {
        let (mut extents, mut at) = (self.range(from, to).peekable(), from);
        std::iter::from_fn(move || {
            let next = extents.peek().map_or(to, |extent| extent.block);
            let extent = if at < next { Extent::hole(at, next) } else { extents.next()? };
            at = extent.end();
            Some(extent)
        })
    }

    /// The extents and holes in which this differs from `base`.
    pub fn differences(&self, base: &Self) -> impl Iterator<Item = Extent> {
        self.cover(0, PAGE_BLOCKS).flat_map(move |ours| {
            base.cover(ours.block, ours.end()).filter_map(move |theirs| {
                ours.clip(theirs.block, theirs.end()).filter(|&part| part != theirs)
            })
        })
    }

    /// Adds the parts of `extents` for which this has no extent yet. Returns how many blocks that is.
    pub fn fill(&mut self, extents: impl Iterator<Item = Extent>) -> u32 {
        let mut added = 0;
        for extent in extents.flat_map(Extent::pieces) {
            let last = self.extents.last().map(Extent::unpack);
            if last.is_none_or(|last| last.end() <= extent.block && !last.continues(&extent)) {
                self.extents.push(extent.pack());
                added += extent.blocks;
                continue;
            }
            let (mut gaps, mut at) = (SmallVec::<[Extent; 4]>::new(), extent.block);
            for present in self.range(extent.block, extent.end()) {
                gaps.extend(extent.clip(at, present.block));
                at = present.end();
            }
            for gap in gaps.into_iter().chain(extent.clip(at, extent.end())) {
                self.set(gap.block, gap.end(), Some(gap.place));
                added += gap.blocks;
            }
        }
        self.shrink();
        added
    }

    /// Points the blocks of `old` at `new` instead, each only if it is still where `old` says.
    pub fn relocate(&mut self, old: Extent, new: Place) {
        let is_there = |it: &Extent| it.place == old.place.plus(it.block - old.block);
        let found: SmallVec<[_; 4]> = self.range(old.block, old.end()).filter(is_there).collect();
        for extent in found {
            self.set(extent.block, extent.end(), Some(new.plus(extent.block - old.block)));
        }
    }

    fn shrink(&mut self) {
        if self.extents.capacity() >= self.extents.len() + 2 * GROWTH_EXTENTS {
            self.extents.shrink_to(self.extents.len().next_multiple_of(GROWTH_EXTENTS));
        }
    }

    fn reserve(&mut self, count: usize) {
        if count > self.extents.capacity() {
            self.extents.reserve_exact(count.next_multiple_of(GROWTH_EXTENTS) - self.extents.len());
        }
    }

    /// [`Self::set`] for a random write: one block that neither splits an extent nor continues one.
    fn set_block(&mut self, block: u32, place: Place) -> Option<u32> {
        let (at, new) = (self.first_ending_after(block), Extent { block, blocks: 1, place });
        if at > 0 && Extent::unpack(&self.extents[at - 1]).continues(&new) {
            return None;
        }
        match self.extents.get(at).map(Extent::unpack).filter(|old| old.block <= block) {
            Some(Extent { blocks: 1, .. }) => {
                self.extents[at] = new.pack();
                Some(1)
            }
            Some(_) => None,
            None => {
                self.reserve(self.extents.len() + 1);
                self.extents.insert(at, new.pack());
                Some(0)
            }
        }
    }

    /// Maps `from..to` to the units from `place` on, or to nothing. Returns how many of these
    /// blocks were mapped before.
    pub fn set(&mut self, from: u32, to: u32, place: Option<Place>) -> u32 {
        let single = place.filter(|_| to == from + 1);
        if let Some(replaced) = single.and_then(|place| self.set_block(from, place)) {
            return replaced;
        }
        // The extent that ends where this one begins is rewritten too, so that the two can merge.
        let first = self.first_ending_after(from.saturating_sub(1));
        let mut fresh = SmallVec::<[Extent; 8]>::new();
        let (mut last, mut replaced, mut after) = (first, 0, None);
        for old in self.extents[first..].iter().map(Extent::unpack) {
            if old.block >= to {
                break;
            }
            fresh.extend(old.clip(0, from));
            replaced += old.clip(from, to).map_or(0, |gone| gone.blocks);
            after = old.clip(to, PAGE_BLOCKS);
            last += 1;
        }
        if let Some(place) = place {
            for extent in (Extent { block: from, blocks: to - from, place }).pieces() {
                match fresh.last_mut() {
                    Some(before) if before.continues(&extent) => before.blocks += extent.blocks,
                    _ => fresh.push(extent),
                }
            }
        }
        fresh.extend(after);

        self.reserve(self.extents.len() - (last - first) + fresh.len());
        self.extents.splice(first..last, fresh.into_iter().map(Extent::pack));
        self.shrink();
        replaced
    }
}
