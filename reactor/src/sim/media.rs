//! A disk's bytes: sparse durable extents, under a cache of writes that a power cut may undo.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use fastrand::Rng;

use crate::Buf;

/// Like a real cache, the simulated one writes back its oldest entry when full.
const CACHE_ENTRIES_MAX: usize = 1024;

/// A write or a discard in the cache.
#[derive(Clone)]
struct Change {
    serial: u64,
    range: Range<u64>,
    /// `None` for a discard.
    data: Option<Buf>,
}

pub(super) fn index(bytes: u64) -> usize {
    usize::try_from(bytes).expect("an offset within a buffer")
}

fn span(offset: u64, data: &[u8]) -> Range<u64> {
    offset..offset + data.len() as u64
}

fn common(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

fn within(part: &Range<u64>, start: u64) -> Range<usize> {
    index(part.start - start)..index(part.end - start)
}

impl Change {
    fn part(&self, range: Range<u64>) -> Option<Self> {
        let range = common(&self.range, &range)?;
        let data = self.data.as_ref().map(|data| data.slice(within(&range, self.range.start)));
        Some(Self { serial: self.serial, range, data })
    }
}

/// The contents of one simulated disk.
pub(super) struct Media {
    /// By offset; no two overlap.
    durable: BTreeMap<u64, Buf>,
    /// Oldest first.
    cache: VecDeque<Change>,
    next_serial: u64,
    garbage_seed: Option<u64>,
}

impl Media {
    pub(super) fn new(garbage_seed: Option<u64>) -> Self {
        Self { durable: BTreeMap::new(), cache: VecDeque::new(), next_serial: 0, garbage_seed }
    }

    pub(super) fn read(&self, offset: u64, out: &mut [u8]) {
        let wanted = span(offset, out);
        let first = self.durable.range(..=offset).next_back().map_or(offset, |(start, _)| *start);
        let mut filled = 0;
        for (&start, data) in self.durable.range(first..wanted.end) {
            if let Some(part) = common(&wanted, &span(start, data)) {
                let to = within(&part, offset);
                self.fill_unwritten(offset + filled as u64, &mut out[filled..to.start]);
                filled = to.end;
                out[to].copy_from_slice(&data[within(&part, start)]);
            }
        }
        self.fill_unwritten(offset + filled as u64, &mut out[filled..]);
        for change in self.cache.iter().filter_map(|change| change.part(wanted.clone())) {
            let to = &mut out[within(&change.range, offset)];
            match &change.data {
                Some(data) => to.copy_from_slice(data),
                None => self.fill_unwritten(change.range.start, to),
            }
        }
    }

    /// Fills `out` with what unwritten space holds, which depends on the position alone.
    fn fill_unwritten(&self, mut offset: u64, mut out: &mut [u8]) {
        let Some(seed) = self.garbage_seed else { return out.fill(0) };
        while !out.is_empty() {
            let word = Rng::with_seed(seed ^ (offset / 8)).u64(..).to_le_bytes();
            let word = &word[index(offset % 8)..];
            let len = word.len().min(out.len());
            out[..len].copy_from_slice(&word[..len]);
            out = &mut out[len..];
            offset += len as u64;
        }
    }

    pub(super) fn write(&mut self, offset: u64, data: Buf, durable: bool) {
        let range = span(offset, &data);
        if !durable {
            return self.cache(range, Some(data));
        }
        // Older cached writes must never come back over this one.
        if self.cache.iter().any(|old| common(&old.range, &range).is_some()) {
            let around = |old: &Change| [old.part(0..range.start), old.part(range.end..u64::MAX)];
            self.cache = self.cache.iter().flat_map(around).flatten().collect();
        }
        self.persist(Change { serial: 0, range, data: Some(data) });
    }

    pub(super) fn discard(&mut self, range: Range<u64>) {
        self.cache(range, None);
    }

    fn cache(&mut self, range: Range<u64>, data: Option<Buf>) {
        self.cache.push_back(Change { serial: self.next_serial, range, data });
        self.next_serial += 1;
        if self.cache.len() > CACHE_ENTRIES_MAX {
            self.flush(self.cache[0].serial + 1);
        }
    }

    /// Marks the writes so far, for a flush that begins now.
    pub(super) fn barrier(&self) -> u64 {
        self.next_serial
    }

    fn pop_before(&mut self, barrier: u64) -> Option<Change> {
        self.cache.front().filter(|oldest| oldest.serial < barrier)?;
        self.cache.pop_front()
    }

    pub(super) fn flush(&mut self, barrier: u64) {
        while let Some(change) = self.pop_before(barrier) {
            self.persist(change);
        }
    }

    /// Keeps, loses or tears each cached write before `barrier`. Each is decided independently, so
    /// a later write can survive an earlier one.
    pub(super) fn crash(&mut self, barrier: u64, sector_bytes: u32, rng: &mut Rng) {
        while let Some(change) = self.pop_before(barrier) {
            for range in surviving_ranges(change.range.clone(), sector_bytes, rng) {
                change.part(range).into_iter().for_each(|part| self.persist(part));
            }
        }
    }

    fn persist(&mut self, change: Change) {
        let Range { start, end } = change.range;
        while start < end
            && let Some((&at, old)) = self.durable.range(..end).next_back()
            && span(at, old).end > start
        {
            let old = self.durable.remove(&at).expect("the extent just seen");
            if span(at, &old).end > end {
                self.durable.insert(end, old.slice(index(end - at)..));
            }
            if at < start {
                self.durable.insert(at, old.slice(..index(start - at)));
            }
        }
        self.durable.extend(change.data.filter(|data| !data.is_empty()).map(|data| (start, data)));
    }

    pub(super) fn wipe(&mut self) {
        self.durable.clear();
        self.cache.clear();
    }

    pub(super) fn written_ranges(&self) -> Vec<Range<u64>> {
        let mut flushed =
            Self { durable: self.durable.clone(), cache: self.cache.clone(), ..*self };
        flushed.flush(u64::MAX);
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for range in flushed.durable.iter().map(|(&start, data)| span(start, data)) {
            match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range),
            }
        }
        ranges
    }
}

/// The parts of an interrupted write that reach the media.
pub(super) fn surviving_ranges(
    range: Range<u64>,
    sector_bytes: u32,
    rng: &mut Rng,
) -> Vec<Range<u64>> {
    let sector = u64::from(sector_bytes);
    let sectors = (range.end - range.start).div_ceil(sector);
    let part = |from: u64, to: u64| {
        range.start + from * sector..(range.start + to * sector).min(range.end)
    };
    let cut = rng.u64(..=sectors);
    match rng.u8(..8) {
        0 | 1 => Vec::new(),
        2 | 3 => vec![part(0, sectors)],
        4 => vec![part(0, cut)],
        5 => vec![part(0, cut), part(cut + 1, sectors)],
        // A huge discard is cut into no more pieces than a write.
        _ => {
            let step = sectors.div_ceil(256).max(1);
            let pieces = (0..sectors.div_ceil(step)).filter(|_| rng.bool());
            pieces.map(|piece| part(piece * step, (piece + 1) * step)).collect()
        }
    }
    .into_iter()
    .filter(|range| !range.is_empty())
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_match_a_flat_model() {
        for seed in 0..40 {
            let mut rng = Rng::with_seed(seed);
            let mut media = Media::new(rng.bool().then_some(seed));
            let mut blank = [0; 300];
            media.read(0, &mut blank);
            let mut model = blank;
            for step in 0..200 {
                let start = rng.usize(..250);
                let range = start..start + rng.usize(..50);
                let offset = start as u64;
                match rng.u8(..5) {
                    0 => media.flush(rng.u64(..=media.barrier())),
                    1 => {
                        media.discard(offset..range.end as u64);
                        model[range.clone()].copy_from_slice(&blank[range]);
                    }
                    kind => {
                        model[range.clone()].fill(step);
                        media.write(offset, Buf::copy_from(&model[range]), kind == 2);
                    }
                }
                let (at, mut read) = (rng.usize(..200), [0xEE; 100]);
                media.read(at as u64, &mut read);
                assert_eq!(read, model[at..at + 100], "seed {seed}, step {step}");
            }
        }
    }
}
