//! Units that lie close together are read at once, with the unwanted ones between them.

use cairn_protocol::{
    ChunkId,
    unit::UNIT_STRIDE,
    wire::{self, Code, Priority},
};
use cairn_reactor::BufList;
use futures_util::{FutureExt, future::try_join_all};

use super::{ChunkClient, UnitRange};

/// The units of a client's longest read.
const SPAN_MAX_BYTES: u32 = wire::IO_MAX_BLOCKS * UNIT_STRIDE;
/// Reading over this many unwanted bytes costs less than a second request.
pub const SKIP_MAX_BYTES: u32 = 20 << 10;

/// Groups one chunk's extents, sorted by offset, across gaps of up to `skip_max_bytes`.
pub fn spans(mut extents: &[UnitRange], skip_max_bytes: u32) -> impl Iterator<Item = &[UnitRange]> {
    std::iter::from_fn(move || {
        let start_bytes = extents.first()?.offset_bytes;
        let joins = |pair: &[UnitRange]| {
            pair[1].offset_bytes <= pair[0].end_bytes() + skip_max_bytes
                && pair[1].end_bytes() <= start_bytes + SPAN_MAX_BYTES
        };
        extents.split_off(..1 + extents.windows(2).take_while(|pair| joins(pair)).count())
    })
}

/// The units of several extents, in the order of their blocks, as a buffer for each extent.
pub async fn read_scattered(
    client: &ChunkClient,
    parts: &mut [(ChunkId, UnitRange)],
) -> Result<BufList, Code> {
    parts.sort_unstable_by_key(|(chunk, wanted)| (*chunk, wanted.offset_bytes));
    let extents: Vec<_> = parts.iter().map(|&(_, wanted)| wanted).collect();
    let (mut rest, mut plan, mut bottleneck_cost) = (&extents[..], Vec::new(), 0);
    for of_chunk in parts.chunk_by(|a, b| a.0 == b.0) {
        let extents = rest.split_off(..of_chunk.len()).expect("one for each part");
        let cost = |span: &[UnitRange]| {
            wire::cost(span[span.len() - 1].end_bytes() - span[0].offset_bytes)
        };
        let part_cost: u32 = spans(extents, SKIP_MAX_BYTES).map(cost).sum();
        bottleneck_cost = part_cost.max(bottleneck_cost);
        plan.extend(spans(extents, SKIP_MAX_BYTES).map(|s| (of_chunk[0].0, s, part_cost)));
    }
    let reads = plan.into_iter().map(|(chunk, span, part_cost)| {
        let priority = Priority::of_part(part_cost, bottleneck_cost);
        let read = client.read_span(chunk, span, priority, false);
        read.map(move |units| Ok::<_, Code>((span, units?.ok_or(Code::Lost)?.into_stored())))
    });
    let mut pieces = Vec::with_capacity(extents.len());
    for (span, bytes) in try_join_all(reads).await? {
        let within = |offset_bytes| (offset_bytes - span[0].offset_bytes) as usize;
        pieces.extend(span.iter().map(|wanted| {
            let range = within(wanted.offset_bytes)..within(wanted.end_bytes());
            (wanted.first_block, bytes.slice(range))
        }));
    }
    pieces.sort_unstable_by_key(|&(block, _)| block);
    Ok(pieces.into_iter().map(|(_, units)| units).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_skip_long_dead_stretches_and_stay_small() {
        let at = |kib: u32, units| UnitRange { offset_bytes: kib << 10, units, first_block: 0 };
        let extents = [at(0, 1), at(60, 1), at(200, 1), at(208, 200), at(1040, 256), at(2080, 1)];
        assert!(spans(&extents, 64 << 10).map(<[UnitRange]>::len).eq([2, 2, 1, 1]));
    }
}
