//! Erasure coding. `docs/formats.md` defines the code.
//!
//! Each shard is a chunk of ordinary units, so it is appended, read, scrubbed and copied like any
//! other. The units at one offset of a group's shards form a *row*, and each row is coded alone.

mod field;
mod scheme;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use scheme::{BadRedundancy, Group, Redundancy, Scheme};

use self::field::{Element, RUN_BYTES};
use crate::{
    BLOCK_BYTES, ChunkId, ClusterId, crc32c,
    unit::{SUMMARY_BYTES, Stamp, Trailer, UNIT_BYTES},
};

impl Scheme {
    /// The weight of each data shard in a shard. It is a Cauchy matrix, scaled so that the first
    /// parity is a plain sum. Every weight lies in the subfield of the elements below 256.
    fn weights(self, shard: usize) -> Vec<Element> {
        let element = |number: usize| Element::try_from(number).expect("there are few shards");
        let weight = |data: usize| match shard.checked_sub(self.data()) {
            None => Element::from(data == shard),
            Some(parity) => field::scale(element(16 + data), 1, element((16 + data) ^ parity)),
        };
        (0..self.data()).map(weight).collect()
    }
}

/// Computes the units of one shard from those of its siblings.
pub struct Coder {
    cluster: ClusterId,
    group: Group,
    target: ChunkId,
    /// The shards that were last used, and their weights.
    sources: Vec<ChunkId>,
    weights: Vec<Element>,
}

impl Coder {
    /// `target` is a shard of `group`.
    pub fn new(cluster: ClusterId, group: Group, target: ChunkId) -> Self {
        Self { cluster, group, target, sources: Vec::new(), weights: Vec::new() }
    }

    fn stamp(&self, chunk: ChunkId) -> Stamp {
        Stamp { cluster: self.cluster, chunk }
    }

    /// Whether `trailer` is valid and from a shard that `row` does not have yet.
    fn adds_to<'a>(&self, mut row: impl Iterator<Item = &'a Trailer>, trailer: &Trailer) -> bool {
        trailer.kind().is_ok()
            && self.group.position(trailer.chunk).is_some()
            && row.all(|other| other.chunk != trailer.chunk)
    }

    /// The target's summary, from as many trailers of one row as there are data shards.
    fn summary(&mut self, row: &[Trailer]) -> [u8; SUMMARY_BYTES] {
        assert_eq!(row.len(), self.group.scheme.data());
        if !row.iter().map(|trailer| &trailer.chunk).eq(&self.sources) {
            let Group { scheme, .. } = self.group;
            let weights = |chunk| scheme.weights(self.group.position(chunk).expect("a shard"));
            self.sources = row.iter().map(|trailer| trailer.chunk).collect();
            let vectors: Vec<_> = self.sources.iter().copied().map(weights).collect();
            self.weights = field::solve(&vectors, &weights(self.target));
        }
        // Each byte is an element of the subfield, so the high bytes stay zero.
        let (mut runs, mut sum) = ([[0; RUN_BYTES]; Scheme::DATA_MAX as usize], [0; RUN_BYTES]);
        for (run, trailer) in runs.iter_mut().zip(row) {
            run[..SUMMARY_BYTES].copy_from_slice(&trailer.summary());
        }
        field::combine(self.weights.iter().copied().zip(runs.iter().map(|run| &run[..])), &mut sum);
        *sum.first_chunk().expect("a summary is shorter than a run")
    }

    /// Fills `unit` from as many intact units of one row as there are data shards. Returns false,
    /// and leaves no trailer, if the data fails the checksum that its writer gave it.
    pub fn derive(&mut self, row: &[&[u8]], unit: &mut [u8]) -> bool {
        let trailers: Vec<_> = row.iter().map(|unit| Trailer::of(unit)).collect();
        let summary = self.summary(&trailers);
        let blocks = row.iter().map(|unit| &unit[..BLOCK_BYTES]);
        field::combine(self.weights.iter().copied().zip(blocks), &mut unit[..BLOCK_BYTES]);
        let crc = crc32c(&unit[..BLOCK_BYTES]);
        let trailer = match self.group.is_parity(self.target) {
            true => Trailer::of_parity(summary, crc),
            false => Trailer::from_summary(summary),
        };
        if trailer.data_crc == crc {
            let Trailer { offset_bytes, following, .. } = trailers[0];
            self.stamp(self.target).write(unit, trailer, offset_bytes, following);
        } else {
            unit[BLOCK_BYTES..UNIT_BYTES].fill(0);
        }
        trailer.data_crc == crc
    }

    /// Puts into `bytes` every unit of the target for which `sources` have enough intact ones.
    /// They all hold the range that begins at `offset_bytes`, and may repeat a shard.
    pub fn rebuild<'a>(
        &mut self,
        sources: impl IntoIterator<Item = (ChunkId, &'a [u8])>,
        offset_bytes: u32,
        bytes: &mut [u8],
    ) {
        let needed = self.group.scheme.data();
        let mut rows = BTreeMap::<u32, (Vec<Trailer>, Vec<&[u8]>)>::new();
        for (shard, source) in sources {
            for found in self.stamp(shard).find(source, offset_bytes) {
                let (trailers, units) = rows.entry(found.trailer.offset_bytes).or_default();
                if units.len() < needed
                    && self.adds_to(trailers.iter(), &found.trailer)
                    && found.is_intact()
                {
                    trailers.push(found.trailer);
                    units.push(found.unit);
                }
            }
        }
        for (at, (_, units)) in rows.into_iter().filter(|(_, (_, units))| units.len() == needed) {
            self.derive(&units, &mut bytes[(at - offset_bytes) as usize..][..UNIT_BYTES]);
        }
    }

    /// The trailers of a data shard, in order, as far as its siblings' intact trailers yield them.
    pub fn trailers(&mut self, others: impl IntoIterator<Item = Trailer>) -> Vec<Trailer> {
        let needed = self.group.scheme.data();
        let mut rows = BTreeMap::<u32, Vec<Trailer>>::new();
        for trailer in others {
            let row = rows.entry(trailer.offset_bytes).or_default();
            if row.len() < needed && self.adds_to(row.iter(), &trailer) {
                row.push(trailer);
            }
        }
        let stamp = self.stamp(self.target);
        let rebuild = |(at, row): (u32, Vec<Trailer>)| {
            stamp.place(Trailer::from_summary(self.summary(&row)), at, row[0].following)
        };
        rows.into_iter().filter(|(_, row)| row.len() == needed).map(rebuild).collect()
    }
}
