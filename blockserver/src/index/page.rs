//! The places of 1024 neighbouring blocks, in the volume and in all of its snapshots.
//!
//! The page has the volume's extents. The first change to a block after a snapshot saves the block's
//! old place in an undo layer, so a snapshot costs only what has changed since. A snapshot finds a
//! block in the oldest layer of its own or a later generation that has it, or else in the volume.

use std::{borrow::Cow, rc::Rc};

use cairn_protocol::unit::UNIT_STRIDE;

use super::extents::{Extent, Extents, PAGE_BLOCKS, Packed, Place, Slot};

/// Numbers a segment's cuts in the order of the log, from 1.
pub type Generation = u32;
/// The generation of the volume itself.
pub const HEAD: Generation = Generation::MAX;

/// What the allocator takes for each allocation.
const ALLOCATION_BYTES: usize = 16;

/// One change to a page. `newest` is the newest snapshot at the time, or 0 if there was none.
#[derive(Clone, Debug)]
pub enum Change {
    Write {
        extent: Packed,
        newest: Generation,
    },
    Trim {
        from: u32,
        to: u32,
        newest: Generation,
    },
    Move {
        old: Packed,
        new: Packed,
    },
    Revert {
        to: Generation,
        newest: Generation,
    },
    /// The blocks in these slots, which are sorted, become holes in every version.
    Erase(Rc<Vec<Slot>>),
}

const _: () = assert!(size_of::<Change>() == 16);

impl Change {
    /// The newest snapshot from which the change can make the volume differ, or 0.
    pub fn newest(&self) -> Generation {
        match *self {
            Self::Write { newest, .. } | Self::Trim { newest, .. } => newest,
            Self::Revert { newest, .. } => newest,
            Self::Move { .. } | Self::Erase(_) => 0,
        }
    }
}

/// A bit for every 16 blocks that `from..to` touches.
fn mask(from: u32, to: u32) -> u64 {
    u64::MAX << (from / 16) & u64::MAX >> (63 - (to - 1) / 16)
}

/// The extents and holes that a snapshot has where the next version differs from it.
#[derive(Clone, Debug)]
struct UndoLayer {
    generation: Generation,
    /// Lets a search through thousands of layers skip most without reading their extents.
    mask: u64,
    extents: Extents,
}

impl UndoLayer {
    fn fill(&mut self, extents: impl Iterator<Item = Extent>) {
        self.extents.fill(extents.inspect(|it| self.mask |= mask(it.block, it.end())));
    }
}

/// One page of the index. Blocks are numbered from the start of the page.
#[derive(Clone, Debug, Default)]
pub struct Page {
    head: Extents,
    /// Oldest first.
    layers: Vec<UndoLayer>,
    /// The memory of the layers' extents.
    layer_bytes: usize,
    mapped_blocks: u32,
    is_lost: bool,
}

impl Page {
    /// `layers` are oldest first.
    pub fn new(head: Extents, layers: Vec<(Generation, Extents)>) -> Self {
        let layer = |(generation, extents): (Generation, Extents)| {
            let mask = extents.iter().fold(0, |all, it| all | mask(it.block, it.end()));
            UndoLayer { generation, mask, extents }
        };
        let layers = layers.into_iter().map(layer).collect();
        let mut page = Self { head, layers, ..Self::default() };
        page.measure();
        page
    }

    /// Stands for a stored page that cannot be read. Every version has each block as lost, until a
    /// change gives the block a place.
    pub fn lost() -> Self {
        let mut head = Extents::default();
        head.fill([Extent::lost()].into_iter());
        Self { is_lost: true, ..Self::new(head, Vec::new()) }
    }

    fn measure(&mut self) {
        self.mapped_blocks = self.head.iter().map(|extent| extent.blocks).sum();
        self.layer_bytes = self.layers.iter().map(|layer| layer.extents.heap_bytes()).sum();
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// Whether no version has a block here.
    pub fn is_empty(&self) -> bool {
        let is_blank = |layer: &UndoLayer| layer.extents.iter().all(|extent| extent.is_hole());
        self.head.is_empty() && self.layers.iter().all(is_blank)
    }

    pub fn mapped_blocks(&self) -> u32 {
        self.mapped_blocks
    }

    pub fn memory_bytes(&self) -> usize {
        let layers = self.layers.capacity() * (size_of::<UndoLayer>() + ALLOCATION_BYTES);
        size_of::<Self>()
            + 2 * ALLOCATION_BYTES
            + self.head.heap_bytes()
            + layers
            + self.layer_bytes
    }

    pub fn head(&self) -> &Extents {
        &self.head
    }

    /// Oldest first.
    pub fn layers(
        &self,
    ) -> impl DoubleEndedIterator<Item = (Generation, &Extents)> + ExactSizeIterator {
        self.layers.iter().map(|layer| (layer.generation, &layer.extents))
    }

    /// The extents of one version, of which only those in `from..to` count. They may include holes.
    pub fn view(&self, generation: Generation, from: u32, to: u32) -> Cow<'_, Extents> {
        if generation == HEAD {
            return Cow::Borrowed(&self.head);
        }
        let first = self.layers.partition_point(|layer| layer.generation < generation);
        let (mut view, mut left, wanted) = (Extents::default(), to - from, mask(from, to));
        for layer in self.layers[first..].iter().filter(|layer| layer.mask & wanted != 0) {
            left -= view.fill(layer.extents.range(from, to));
            if left == 0 {
                return Cow::Owned(view);
            }
        }
        if view.is_empty() {
            return Cow::Borrowed(&self.head);
        }
        view.fill(self.head.range(from, to));
        Cow::Owned(view)
    }

    /// Keeps what the volume has in `from..to` for the snapshots, unless a layer has done that.
    fn save(&mut self, from: u32, to: u32, newest: Generation) {
        if newest == 0 {
            return;
        }
        // A layer of a later generation is that of a deleted snapshot, and serves as well.
        if self.layers.last().is_none_or(|last| last.generation < newest) {
            if self.layers.len() == self.layers.capacity() {
                self.layers.reserve_exact(1 + self.layers.len() / 4);
            }
            self.layers.push(UndoLayer { generation: newest, mask: 0, extents: <_>::default() });
        }
        let layer = self.layers.last_mut().expect("there is one now");
        // One hole then does for all the first writes to the page.
        let (from, to) = if self.head.is_empty() { (0, PAGE_BLOCKS) } else { (from, to) };
        self.layer_bytes -= layer.extents.heap_bytes();
        layer.fill(self.head.cover(from, to));
        self.layer_bytes += layer.extents.heap_bytes();
    }

    /// Gives the volume these extents, which may include holes.
    pub fn replace(&mut self, extents: &Extents, newest: Generation) {
        if newest > 0 {
            let changed: Vec<_> = extents.differences(&self.head).collect();
            for run in changed.chunk_by(|a, b| a.end() == b.block) {
                self.save(run[0].block, run[run.len() - 1].end(), newest);
            }
        }
        self.head = Extents::default();
        self.mapped_blocks = self.head.fill(extents.iter().filter(|extent| !extent.is_hole()));
    }

    pub fn apply(&mut self, change: &Change) {
        match *change {
            Change::Write { ref extent, newest } => {
                let new = Extent::unpack(extent);
                self.save(new.block, new.end(), newest);
                self.mapped_blocks +=
                    new.blocks - self.head.set(new.block, new.end(), Some(new.place));
            }
            Change::Trim { from, to, newest } => {
                if self.head.range(from, to).next().is_some() {
                    self.save(from, to, newest);
                    self.mapped_blocks -= self.head.set(from, to, None);
                }
            }
            Change::Move { ref old, ref new } => {
                self.relocate(Extent::unpack(old), Extent::unpack(new).place);
            }
            Change::Revert { to, newest } => {
                if let Cow::Owned(extents) = self.view(to, 0, PAGE_BLOCKS) {
                    self.replace(&extents, newest);
                }
            }
            Change::Erase(ref slots) => self.erase(slots),
        }
    }

    fn relocate(&mut self, old: Extent, new: Place) {
        self.head.relocate(old, new);
        let wanted = mask(old.block, old.end());
        for layer in self.layers.iter_mut().filter(|layer| layer.mask & wanted != 0) {
            self.layer_bytes -= layer.extents.heap_bytes();
            layer.extents.relocate(old, new);
            self.layer_bytes += layer.extents.heap_bytes();
        }
    }

    fn erase(&mut self, slots: &[Slot]) {
        let erase = |extents: &mut Extents, keeps_holes: bool| {
            let gone = extents.iter().filter(|it| slots.binary_search(&it.place.slot).is_ok());
            for hole in gone.map(|it| Extent::hole(it.block, it.end())).collect::<Vec<_>>() {
                extents.set(hole.block, hole.end(), keeps_holes.then_some(hole.place));
            }
        };
        erase(&mut self.head, false);
        self.layers.iter_mut().for_each(|layer| erase(&mut layer.extents, true));
        self.measure();
    }

    /// Whether a layer belongs to none of the snapshots `kept`, which are sorted.
    pub fn needs_pruning(&self, kept: &[Generation]) -> bool {
        self.layers.iter().any(|layer| kept.binary_search(&layer.generation).is_err())
    }

    /// Gives the layer of each deleted snapshot to the snapshot before it, which takes the blocks
    /// that it has not saved itself. No version needs the others.
    pub fn prune(&mut self, kept: &[Generation]) {
        for layer in std::mem::take(&mut self.layers) {
            let older = &kept[..kept.partition_point(|&it| it <= layer.generation)];
            match (older.last(), self.layers.last_mut()) {
                (None, _) => {}
                (Some(&heir), Some(last)) if last.generation == heir => {
                    last.fill(layer.extents.iter());
                }
                (Some(&generation), _) => self.layers.push(UndoLayer { generation, ..layer }),
            }
        }
        self.layers.shrink_to_fit();
        self.measure();
    }

    /// Calls `visit` with the units that the page names, each once. After a rollback, several
    /// layers can name the same unit.
    pub fn visit_units(&self, mut visit: impl FnMut(Extent)) {
        if self.layers.is_empty() {
            return self.head.iter().filter(Extent::has_units).for_each(visit);
        }
        let saved = self.layers.iter().flat_map(|layer| layer.extents.iter());
        let mut extents: Vec<_> = self.head.iter().chain(saved).filter(Extent::has_units).collect();
        extents.sort_unstable_by_key(|extent| extent.place);
        let mut counted: Option<Place> = None;
        for extent in extents {
            let seen = match counted {
                Some(end) if end > extent.place => {
                    (end.offset_bytes - extent.place.offset_bytes) / UNIT_STRIDE
                }
                _ => 0,
            };
            if let Some(rest) = extent.clip(extent.block + seen, extent.end()) {
                counted = Some(rest.place.plus(rest.blocks));
                visit(rest);
            }
        }
    }

    /// Adds the page's units to counts by slot.
    pub fn count_units(&self, by_slot: &mut Vec<u32>) {
        self.visit_units(|extent| {
            let slot = usize::from(extent.place.slot);
            if slot >= by_slot.len() {
                by_slot.resize(slot + 1, 0);
            }
            by_slot[slot] = by_slot[slot].saturating_add(extent.blocks);
        });
    }

    /// Undoes [`Self::count_units`].
    pub fn uncount_units(&self, by_slot: &mut [u32]) {
        self.visit_units(|extent| {
            if let Some(units) = by_slot.get_mut(usize::from(extent.place.slot)) {
                *units = units.saturating_sub(extent.blocks);
            }
        });
    }
}
