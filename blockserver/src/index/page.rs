//! The mapping of 1024 neighbouring blocks, as a sorted array of seven-byte extents.

use cairn_protocol::{
    CHUNK_MAX_BYTES,
    unit::{UNIT_ALIGN, UNIT_STRIDE},
};

pub const PAGE_BLOCKS: u32 = 1024;
const EXTENT_MAX_BLOCKS: u32 = 256;
/// Room is added and given back this many extents at a time, since doubling would waste a third.
const GROWTH_EXTENTS: usize = 8;

const _: () = assert!(CHUNK_MAX_BYTES / UNIT_ALIGN <= 1 << 22);

/// A chunk's number within one index, which is far shorter than its identifier.
pub type Slot = u16;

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

    fn pack(self) -> Packed {
        assert!(self.end() <= PAGE_BLOCKS && self.place.offset_bytes < CHUNK_MAX_BYTES);
        let bits = u64::from(self.block)
            | u64::from(self.blocks - 1) << 10
            | u64::from(self.place.slot) << 18
            | u64::from(self.place.offset_bytes / UNIT_ALIGN) << 34;
        let [packed @ .., _] = bits.to_le_bytes();
        packed
    }

    fn unpack(&[a, b, c, d, e, f, g]: &Packed) -> Self {
        let low = u32::from_le_bytes([a, b, c, d]);
        let [slot_low, slot_high, ..] = (u32::from_le_bytes([c, d, e, 0]) >> 2).to_le_bytes();
        let place = Place {
            slot: Slot::from_le_bytes([slot_low, slot_high]),
            offset_bytes: (u32::from_le_bytes([e, f, g, 0]) >> 2) * UNIT_ALIGN,
        };
        Self { block: low % PAGE_BLOCKS, blocks: (low >> 10) % EXTENT_MAX_BLOCKS + 1, place }
    }
}

/// The extents of one page. Blocks are numbered from the start of the page.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    extents: Vec<Packed>,
}

impl Page {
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

    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.extents.iter().map(Extent::unpack)
    }

    fn first_ending_after(&self, block: u32) -> usize {
        self.extents.partition_point(|packed| Extent::unpack(packed).end() <= block)
    }

    /// The extents in `from..to`, cut to it.
    pub fn range(&self, from: u32, to: u32) -> impl Iterator<Item = Extent> {
        self.extents[self.first_ending_after(from)..]
            .iter()
            .map_while(move |packed| Extent::unpack(packed).clip(from, to))
    }

    /// Maps `from..to` to the units from `place` on, or to nothing. Returns how many of these
    /// blocks were mapped before.
    pub fn set(&mut self, from: u32, to: u32, place: Option<Place>) -> u32 {
        // The extent that ends where this one begins is rewritten too, so that the two can merge.
        let first = self.first_ending_after(from.saturating_sub(1));
        let mut fresh = smallvec::SmallVec::<[Extent; 8]>::new();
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
            for block in (from..to).step_by(EXTENT_MAX_BLOCKS as usize) {
                let blocks = (to - block).min(EXTENT_MAX_BLOCKS);
                let extent = Extent { block, blocks, place: place.plus(block - from) };
                match fresh.last_mut() {
                    Some(before) if before.continues(&extent) => before.blocks += blocks,
                    _ => fresh.push(extent),
                }
            }
        }
        fresh.extend(after);

        let count = self.extents.len() - (last - first) + fresh.len();
        if count > self.extents.capacity() {
            self.extents.reserve_exact(count.next_multiple_of(GROWTH_EXTENTS) - self.extents.len());
        }
        self.extents.splice(first..last, fresh.into_iter().map(Extent::pack));
        if self.extents.capacity() >= count + 2 * GROWTH_EXTENTS {
            self.extents.shrink_to(count.next_multiple_of(GROWTH_EXTENTS));
        }
        replaced
    }
}
