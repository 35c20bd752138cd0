//! Large bodies as a series of SENDs, for a link on which one NIC has no memory windows.
//!
//! Such a NIC cannot give one peer access to one buffer, so the link uses no remote READs. The
//! receiver copies each part into place.

use cairn_reactor::{Buf, BufList, BufMut};

use crate::metrics::METRICS;
use crate::verbs::MESSAGE_BYTES;

/// Cuts the next part off `unsent`: as much as one SEND holds in `pieces_max` pieces.
pub(super) fn next_part(unsent: &mut BufList, pieces_max: usize) -> BufList {
    let mut part = BufList::new();
    for piece in unsent.iter().take(pieces_max) {
        match MESSAGE_BYTES - part.len() {
            0 => break,
            room_bytes => part.push(piece.slice(..piece.len().min(room_bytes))),
        }
    }
    unsent.advance(part.len());
    part
}

/// A body whose parts are arriving.
pub(super) struct Assembly {
    body_bytes: usize,
    /// Allocated with the first part.
    body: BufMut,
    filled_bytes: usize,
}

impl Assembly {
    pub(super) fn new(body_bytes: usize) -> Self {
        Self { body_bytes, body: BufMut::default(), filled_bytes: 0 }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.filled_bytes == self.body_bytes
    }

    /// False if the part reaches beyond the body.
    pub(super) fn add(&mut self, part: &[u8]) -> bool {
        if part.len() > self.body_bytes - self.filled_bytes {
            return false;
        }
        if self.filled_bytes == 0 {
            self.body = BufMut::new(self.body_bytes);
        }
        self.body[self.filled_bytes..][..part.len()].copy_from_slice(part);
        self.filled_bytes += part.len();
        METRICS.copied.joining.inc_by(part.len() as u64);
        true
    }

    /// The body, once all of it has come.
    pub(super) fn finish(&mut self) -> Option<Buf> {
        self.is_complete().then(|| std::mem::take(&mut self.body).freeze())
    }
}
