//! Units that lie close together are read at once, with the unwanted ones between them.

use super::fetch::UnitRange;

const SPAN_MAX_BYTES: u32 = 1 << 20;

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
