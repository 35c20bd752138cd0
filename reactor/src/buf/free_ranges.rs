//! The free space of one part of the pinned region.

use std::collections::{BTreeMap, BTreeSet};

/// A best-fit free list that merges adjacent ranges.
#[derive(Default)]
pub(super) struct FreeRanges {
    by_start: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
    pub(super) bytes: usize,
}

impl FreeRanges {
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(length, start) = self.by_length.range((bytes, 0)..).next()?;
        self.remove(start, length);
        if length > bytes {
            self.insert(start + bytes, length - bytes);
        }
        Some(start)
    }

    pub(super) fn release(&mut self, mut start: usize, mut bytes: usize) {
        if let Some(&length) = self.by_start.get(&(start + bytes)) {
            self.remove(start + bytes, length);
            bytes += length;
        }
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
        {
            self.remove(before, length);
            (start, bytes) = (before, bytes + length);
        }
        self.insert(start, bytes);
    }

    fn insert(&mut self, start: usize, length: usize) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
        self.bytes += length;
    }

    fn remove(&mut self, start: usize, length: usize) {
        self.by_start.remove(&start);
        self.by_length.remove(&(length, start));
        self.bytes -= length;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_merge_back_into_one() {
        let (mut rng, mut free) = (fastrand::Rng::with_seed(1), FreeRanges::default());
        let (mut owned, mut taken) = ([false; 1000], Vec::new());
        free.release(0, owned.len());
        for _ in 0..20_000 {
            let bytes = rng.usize(1..60);
            if let Some(start) = rng.bool().then(|| free.take(bytes)).flatten() {
                assert!(!owned[start..start + bytes].contains(&true));
                owned[start..start + bytes].fill(true);
                taken.push((start, bytes));
            } else if !taken.is_empty() {
                let (start, bytes) = taken.swap_remove(rng.usize(..taken.len()));
                owned[start..start + bytes].fill(false);
                free.release(start, bytes);
            }
            assert_eq!(free.bytes, owned.iter().filter(|&&owned| !owned).count());
        }
        taken.into_iter().for_each(|(start, bytes)| free.release(start, bytes));
        assert_eq!(free.take(owned.len()), Some(0));
    }
}
