//! The units in the reply to a read.

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, Trailer, UNIT_BYTES};
use cairn_reactor::{Buf, BufMut};
use zerocopy::{FromBytes, IntoBytes};

use crate::metrics::count_layout_copy;

/// Complete units, in either of two layouts.
#[derive(Clone, Debug)]
pub enum Units {
    /// Each block followed by its trailer, as on disk.
    Whole(Buf),
    /// The blocks back to back, and then their trailers, as gathered in transit.
    Apart(Buf),
}

impl Units {
    pub fn new(bytes: Buf, is_apart: bool) -> Self {
        if is_apart { Self::Apart(bytes) } else { Self::Whole(bytes) }
    }

    pub fn bytes(&self) -> &Buf {
        let (Self::Whole(bytes) | Self::Apart(bytes)) = self;
        bytes
    }

    pub fn into_bytes(self) -> Buf {
        let (Self::Whole(bytes) | Self::Apart(bytes)) = self;
        bytes
    }

    /// The offset of the `nth` block, and its unverified trailer. `None` past the last block.
    #[inline]
    pub fn get(&self, nth: usize) -> Option<(usize, Trailer)> {
        let count = self.bytes().len() / UNIT_BYTES;
        let (block_at, trailer_at) = match self {
            _ if nth >= count => return None,
            Self::Whole(_) => (nth * UNIT_BYTES, nth * UNIT_BYTES + BLOCK_BYTES),
            Self::Apart(_) => (nth * BLOCK_BYTES, count * BLOCK_BYTES + nth * TRAILER_BYTES),
        };
        let (trailer, _) = Trailer::read_from_prefix(&self.bytes()[trailer_at..]).ok()?;
        Some((block_at, trailer))
    }

    /// Each block, with its trailer.
    pub fn each(&self) -> impl Iterator<Item = (&[u8], Trailer)> {
        let places = (0..).map_while(|nth| self.get(nth));
        places.map(|(at, trailer)| (&self.bytes()[at..at + BLOCK_BYTES], trailer))
    }

    /// The units as they are stored, which takes a copy if they were gathered.
    pub fn into_whole(self) -> Buf {
        if let Self::Whole(bytes) = self {
            return bytes;
        }
        let mut whole = BufMut::zeroed(self.bytes().len());
        for (unit, (block, trailer)) in whole.chunks_mut(UNIT_BYTES).zip(self.each()) {
            unit[..BLOCK_BYTES].copy_from_slice(block);
            unit[BLOCK_BYTES..].copy_from_slice(trailer.as_bytes());
        }
        count_layout_copy(whole.len());
        whole.freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_that_came_apart_are_the_same_units() {
        let mut stored = vec![0; 3 * UNIT_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut stored);
        let parts = || stored.chunks(UNIT_BYTES).map(|unit| unit.split_at(BLOCK_BYTES));
        let apart: Vec<_> = parts().map(|it| it.0).chain(parts().map(|it| it.1)).collect();
        let apart = Units::Apart(Buf::copy_from(&apart.concat()));
        assert!(apart.each().eq(Units::Whole(Buf::copy_from(&stored)).each()));
        assert_eq!(apart.get(2).map(|(at, _)| at), Some(2 * BLOCK_BYTES));
        assert_eq!(apart.get(3), None);
        assert!(*apart.into_whole() == *stored);
    }
}
