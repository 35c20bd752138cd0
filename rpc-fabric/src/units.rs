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
    Stored(Buf),
    /// The blocks back to back, and then their trailers, as gathered in transit.
    Gathered(Buf),
}

impl Units {
    pub fn new(bytes: Buf, is_gathered: bool) -> Self {
        if is_gathered { Self::Gathered(bytes) } else { Self::Stored(bytes) }
    }

    pub fn bytes(&self) -> &Buf {
        let (Self::Stored(bytes) | Self::Gathered(bytes)) = self;
        bytes
    }

    pub fn into_bytes(self) -> Buf {
        let (Self::Stored(bytes) | Self::Gathered(bytes)) = self;
        bytes
    }

    /// The offset of the `nth` block, and its unverified trailer. `None` past the last block.
    #[inline]
    pub fn get(&self, nth: usize) -> Option<(usize, Trailer)> {
        let count = self.bytes().len() / UNIT_BYTES;
        let (block_at, trailer_at) = match self {
            _ if nth >= count => return None,
            Self::Stored(_) => (nth * UNIT_BYTES, nth * UNIT_BYTES + BLOCK_BYTES),
            Self::Gathered(_) => (nth * BLOCK_BYTES, count * BLOCK_BYTES + nth * TRAILER_BYTES),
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
    pub fn into_stored(self) -> Buf {
        if let Self::Stored(bytes) = self {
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
    fn gathered_units_are_the_same_units() {
        let mut stored = vec![0; 3 * UNIT_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut stored);
        let parts = || stored.chunks(UNIT_BYTES).map(|unit| unit.split_at(BLOCK_BYTES));
        let gathered: Vec<_> = parts().map(|it| it.0).chain(parts().map(|it| it.1)).collect();
        let gathered = Units::Gathered(Buf::copy_from(&gathered.concat()));
        assert!(gathered.each().eq(Units::Stored(Buf::copy_from(&stored)).each()));
        assert_eq!(gathered.get(2).map(|(at, _)| at), Some(2 * BLOCK_BYTES));
        assert_eq!(gathered.get(3), None);
        assert!(*gathered.into_stored() == *stored);
    }
}
