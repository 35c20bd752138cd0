//! Turns the next units of a queue into the body of one append.

use cairn_fabric::{SharedBody, count_layout_copy};
use cairn_protocol::{
    BLOCK_BYTES, Level, crc32c,
    unit::{self, Kind, Sequence, TRAILER_BYTES, Trailer, UNIT_BYTES, UNIT_STRIDE},
};
use cairn_reactor::{Buf, BufList, BufMut};
use zerocopy::IntoBytes;

use super::queue::{Content, Queue};
use crate::{chunks::ChunkClient, meta::Chunk, records};

/// The first unsent `units` of a queue, and the place that they go to.
pub struct NextAppend<'a, T> {
    pub chunks: &'a ChunkClient,
    pub queue: &'a Queue<T>,
    pub chunk: &'a Chunk,
    pub offset_bytes: u32,
    pub units: u16,
}

impl<T> NextAppend<'_, T> {
    pub fn body(&self) -> SharedBody {
        self.split().unwrap_or_else(|| self.lay_out().into())
    }

    pub fn bytes(&self) -> u32 {
        unit::append_bytes(self.units.into(), self.chunk.alignment_bytes)
    }

    /// Makes the trailer of the nth unit from its kind, block and checksum. Each trailer also has
    /// the chunk's acknowledged length, for recovery.
    fn trailers(&self) -> impl Fn(u16, Kind, u32, u32) -> Trailer {
        let (stamp, epoch) = (self.chunks.cluster.stamp(self.chunk.id), self.chunks.meta.epoch);
        let has_field = self.chunks.cluster.masters.level().get() >= Level(2);
        let acknowledged_bytes = if has_field { self.chunk.length_bytes.get() } else { 0 };
        move |nth, kind, block, crc| {
            let sequence = Sequence { epoch, counter: self.queue.next_counter() + u64::from(nth) };
            let trailer = Trailer::new(kind, block, sequence, crc);
            let at = self.offset_bytes + u32::from(nth) * UNIT_STRIDE;
            stamp.place(trailer.with_acknowledged(acknowledged_bytes), at, self.units - 1 - nth)
        }
    }

    /// The units without copying their blocks, so that each link can interleave blocks and trailers
    /// in its own way. `None` if the runs are so short that some link would copy them anyway.
    fn split(&self) -> Option<SharedBody> {
        if self.units == 1 {
            return None;
        }
        let (cluster, mut runs) = (&self.chunks.cluster, BufList::new());
        let blocks = || {
            self.queue.unsent().take(self.units.into()).map(|entry| match &entry.content {
                Content::Data(number, block) => Some((*number, block)),
                Content::Records(_) => None,
            })
        };
        for block in blocks() {
            runs.join(&block?.1.data);
        }
        let (known, disks) = (cluster.disks.borrow(), self.chunk.disks.borrow());
        let encrypts =
            |&disk| known.endpoint(disk).is_some_and(|to| cluster.fabric.encrypts_into_layout(to));
        if !SharedBody::is_worth_splitting(&runs) && !disks.iter().all(encrypts) {
            return None;
        }
        let mut trailers = BufMut::new(usize::from(self.units) * TRAILER_BYTES);
        let (places, trailer) = (trailers.chunks_mut(TRAILER_BYTES), self.trailers());
        for ((nth, (number, block)), place) in (0..).zip(blocks().flatten()).zip(places) {
            place.copy_from_slice(trailer(nth, Kind::Data, number, block.crc).as_bytes());
        }
        Some(SharedBody::split_append(runs, trailers.freeze(), self.bytes()))
    }

    /// The units as they will lie on disk.
    fn lay_out(&self) -> Buf {
        let (mut body, trailer) = (BufMut::new(self.bytes() as usize), self.trailers());
        let (places, padding) = body.split_at_mut(usize::from(self.units) * UNIT_BYTES);
        padding.fill(0);
        count_layout_copy(usize::from(self.units) * BLOCK_BYTES);
        let places = places.chunks_mut(UNIT_BYTES);
        for ((nth, entry), place) in (0..self.units).zip(self.queue.unsent()).zip(places) {
            let (data, end) = place.split_at_mut(BLOCK_BYTES);
            let trailer = match &entry.content {
                Content::Data(number, block) => {
                    data.copy_from_slice(&block.data);
                    trailer(nth, Kind::Data, *number, block.crc)
                }
                Content::Records(list) => {
                    records::encode(list, data);
                    trailer(nth, Kind::Records, 0, crc32c(data))
                }
            };
            end.copy_from_slice(trailer.as_bytes());
        }
        body.freeze()
    }
}
