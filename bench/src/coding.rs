//! `cairn bench coding`: erasure coding on one core, trailers and checksums included.

use std::{hint::black_box, time::Duration};

use anyhow::Result;
use cairn_ops_cli::{Console, table};
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, ClusterId, Epoch,
    code::{Coder, Group, Redundancy, Scheme},
    crc32c,
    unit::{Kind, Sequence, Stamp, Trailer, UNIT_BYTES, UNIT_STRIDE},
};
use serde_json::json;

use crate::measuring::{rate, rounded};

const CLUSTER: ClusterId = ClusterId(1);
/// As in a stripe that GC writes.
const ROWS: u32 = 256;

fn data_shard(chunk: ChunkId) -> Vec<u8> {
    let mut shard = vec![0; ROWS as usize * UNIT_BYTES];
    fastrand::fill(&mut shard);
    for (row, unit) in (0..ROWS).zip(shard.chunks_mut(UNIT_BYTES)) {
        let sequence = Sequence { epoch: Epoch(1), counter: row.into() };
        let trailer = Trailer::new(Kind::Data, row, sequence, crc32c(&unit[..BLOCK_BYTES]));
        Stamp { cluster: CLUSTER, chunk }.write(unit, trailer, row * UNIT_STRIDE, 0);
    }
    shard
}

/// Gigabytes of data encoded in a second, and microseconds to rebuild one block.
fn measure(scheme: Scheme, time: Duration) -> (f64, f64) {
    let group = Group { first: ChunkId(1), scheme };
    let mut shards: Vec<_> = group.shards().map(data_shard).collect();
    let stripes = rate(time, || {
        let (data, parity) = shards.split_at_mut(scheme.data());
        let coder = |shard| Coder::new(CLUSTER, group, shard);
        let mut coders: Vec<_> = group.shards().skip(data.len()).map(coder).collect();
        for at in (0..ROWS as usize).map(|row| row * UNIT_BYTES) {
            let row: Vec<_> = data.iter().map(|shard| &shard[at..]).collect();
            for (coder, shard) in coders.iter_mut().zip(&mut *parity) {
                coder.derive(&row, black_box(&mut shard[at..]));
            }
        }
    });
    let mut unit = [0; UNIT_BYTES];
    let blocks = rate(time, || {
        let last = group.shards().zip(&shards).skip(scheme.parity());
        let sources = last.map(|(id, shard)| (id, &shard[..UNIT_BYTES]));
        Coder::new(CLUSTER, group, group.first).rebuild(sources, 0, black_box(&mut unit));
    });
    assert!(unit == shards[0][..UNIT_BYTES], "the code is wrong on this processor");
    let stripe_bytes = scheme.data() * ROWS as usize * BLOCK_BYTES;
    (rounded(stripes * stripe_bytes as f64 / 1e9), rounded(1e6 / blocks))
}

pub fn run(time: Duration, console: Console) -> Result<()> {
    let (mut items, mut rows) = (Vec::new(), Vec::new());
    for scheme in [(4, 2), (6, 3), (12, 4)].into_iter().filter_map(|(k, m)| Scheme::new(k, m)) {
        let name = Redundancy::Coded(scheme).to_string();
        let (encode, rebuild) = measure(scheme, time);
        items.push(
            json!({ "redundancy": name, "encode_gb_per_s": encode, "rebuild_block_us": rebuild }),
        );
        rows.push([name, format!("{encode} GB/s"), format!("{rebuild} us")]);
    }
    console.report(items.into(), table(["CODE", ">ENCODE", ">REBUILD 4K"], rows))
}
