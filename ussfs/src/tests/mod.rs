//! Tests of whole disks, and the helpers that they share.

mod crashes;
mod fixture;
mod growing;
mod mounting;
mod offline;
mod packed;
mod pinned;
mod readers;
mod running;

use std::path::Path;

use cairn_protocol::{ChunkId, ClusterId, Epoch};
use cairn_reactor::sim::{DiskConfig, Host, Sim, SimDisk};
use cairn_reactor::{Buf, BufMut};

use self::fixture::{Fixture, on_both};
use crate::{Error, MountError, Options, Ussfs};

const CLUSTER: ClusterId = ClusterId(7);
const PATH: &str = "/dev/a";
const OPTIONS: Options =
    Options { extent_bytes: 16 << 10, sparse: false, discard: false, format_blank: true };
const CAPACITY_BYTES: u32 = 512 << 10;
const EPOCH: Epoch = Epoch(1);
const CHUNK: ChunkId = ChunkId(1);

fn world(seed: u64) -> (Sim, Host, SimDisk) {
    let sim = Sim::new(seed);
    let host = sim.host("a");
    let disk = host.add_disk(PATH, DiskConfig::new(4 << 20));
    (sim, host, disk)
}

async fn mount() -> Result<Ussfs, MountError> {
    Ussfs::mount(&fixture::path(), CLUSTER, OPTIONS).await
}

/// What a chunk holds in a range of whole blocks.
fn contents(chunk: ChunkId, offset_bytes: u32, length_bytes: u32) -> Buf {
    let mut bytes = BufMut::zeroed(length_bytes as usize);
    for (sector, index) in bytes.chunks_mut(512).zip(u64::from(offset_bytes / 512)..) {
        sector[..8].copy_from_slice(&(chunk.0 << 32 | index).to_le_bytes());
    }
    bytes.freeze()
}

async fn create(fs: &Ussfs, chunk: ChunkId) -> Result<(), Error> {
    fs.create(chunk, EPOCH, CAPACITY_BYTES, 4096).await
}

async fn append(
    fs: &Ussfs,
    chunk: ChunkId,
    offset_bytes: u32,
    length_bytes: u32,
) -> Result<(), Error> {
    let data = contents(chunk, offset_bytes, length_bytes);
    fs.durable(fs.append(chunk, EPOCH, offset_bytes, &data)?).await
}

async fn holds(fs: &Ussfs, chunk: ChunkId, length_bytes: u32) -> bool {
    let found = fs.read(chunk, 0, length_bytes).await.unwrap().into_contiguous();
    found == contents(chunk, 0, length_bytes)
}
