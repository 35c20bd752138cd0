//! Writing a list of buffers to a disk.

use std::io;

use cairn_reactor::{Buf, disk::Disk};

use crate::metrics;

/// Bytes and their offsets on the disk.
pub(crate) type Writes = Vec<(u64, Buf)>;

/// Issues the writes without a flush, and returns once all have ended.
pub(crate) async fn write_all(disk: &Disk, writes: &[(u64, Buf)]) -> io::Result<()> {
    let mut result = Ok(());
    for group in writes.chunks(16) {
        group.iter().for_each(|(_, bytes)| metrics::count_write(bytes.len()));
        let ops: Vec<_> =
            group.iter().map(|(at, bytes)| disk.write_at(*at, bytes.clone())).collect();
        for op in ops {
            result = result.and(op.await);
        }
    }
    result
}

pub(crate) async fn write_and_flush(disk: &Disk, writes: &[(u64, Buf)]) -> io::Result<()> {
    write_all(disk, writes).await?;
    disk.flush().await
}
