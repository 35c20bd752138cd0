//! Checking the replicas of a disk that no ChunkServer has mounted.

use cairn_protocol::ChunkId;
use cairn_protocol::unit::Stamp;
use cairn_ussfs::{ChunkInfo, DiskContents, Error};

use crate::verify::UnitScan;

/// How many units are bad or missing in what a replica is known to hold, as a scrub counts them.
pub async fn count_bad_blocks(
    disk: &DiskContents,
    chunk: ChunkId,
    info: &ChunkInfo,
) -> Result<u32, Error> {
    let stamp = Stamp { cluster: disk.cluster.unwrap_or_default(), chunk };
    let mut scan = UnitScan::new(stamp, info.alignment_bytes, 0..info.length_bytes);
    while let Some(range) = scan.next_window(disk.fs().alignment_bytes()) {
        let bytes = disk.fs().salvage(chunk, range.start, range.end - range.start).await?;
        scan.step(&bytes, range.start);
    }
    Ok(scan.bad_blocks)
}
