//! Writing an import to the cluster, so that it takes effect wholly or not at all.

use std::collections::VecDeque;
use std::{io, thread};

use cairn_client::{Content, Extent, Queue};
use cairn_protocol::names::NAME_MAX_BYTES;
use cairn_protocol::pb;
use cairn_reactor::{remote, spawn};
use futures_executor::block_on;
use futures_util::FutureExt;
use futures_util::future::try_join;

use super::record::{Record, is_zeros, pieces};
use super::stream::Header;
use super::{RECORD_BYTES_MAX, RECORDS_IN_FLIGHT, STAGING_MARK};
use crate::connection::snapshot_deletion;
use crate::error::{Error, Result, ensure};
use crate::{Admin, DataPath, Notice, Observer, Progress, Stage, token, unless_cancelled};

/// Yields records, and `None` only at an intact end. It may block.
pub(super) type Source = Box<dyn FnMut() -> Result<Option<Record>> + Send>;

const STAGED_SNAPSHOT: &str = "whole";

/// Makes a new volume, and for a `stream` its snapshot. Returns the bytes of data written.
///
/// The data goes to a staging volume, which is then cloned. So even if this process is killed, the
/// requested name never refers to a partial image.
pub(super) fn create(
    admin: &Admin,
    request: pb::CreateVolume,
    source: Source,
    stream: Option<&Header>,
    observer: &dyn Observer,
) -> Result<u64> {
    let name = request.name.clone();
    let is_free = admin.find_volume(&name)?.is_none();
    ensure!(is_free, Conflict, "the volume exists; choose another name, or delete it first");
    let suffix = format!("{STAGING_MARK}{:08x}", token() >> 32);
    let staged = format!("{name:.0$}{suffix}", NAME_MAX_BYTES - suffix.len());
    observer.report(Progress::Started);
    let mut may_exist = false;
    let outcome = admin.on_data_path(async |path| {
        let temporary_for = path.client.holder().to_owned();
        may_exist = true;
        path.call(pb::CreateVolume { name: staged.clone(), temporary_for, ..request }).await?;
        let queue = path.open(&staged).await?;
        let _heartbeat = spawn(path.client.heartbeat()).abort_on_drop();
        let filling = async {
            queue.volume().attach(&path.fabric).await?;
            let data_bytes = write_all(&queue, source, false, observer).await?;
            snapshot_attached(&path, &queue, STAGED_SNAPSHOT, pb::BeginSnapshot::default()).await?;
            Result::<_>::Ok(data_bytes)
        };
        let filled = unless_cancelled(observer.cancellation(), filling).await;
        // If this fails, so does the deletion, which says what to do.
        let _ = queue.volume().detach().await;
        let data_bytes = filled?;

        let (volume, whole) = (staged.clone(), STAGED_SNAPSHOT.to_owned());
        path.call(pb::CloneVolume { volume, snapshot: whole, name: name.clone(), token: token() })
            .await?;
        if let Some(header) = stream {
            let taken = snapshot_unattached(&path, &name, header).await;
            taken.map_err(|error| Error::MissingSnapshot(name, Box::new(error)))?;
        }
        Ok(data_bytes)
    });
    if may_exist {
        admin.clean_up(&staged, observer);
    }
    outcome
}

/// The options that give an imported snapshot the fingerprint and creation time of its original.
fn snapshot_options(header: &Header) -> pb::BeginSnapshot {
    let (fingerprint, created_unix_s) = (header.snapshot.fingerprint, header.created_unix_s.into());
    pb::BeginSnapshot { fingerprint, created_unix_s, ..Default::default() }
}

/// Snapshots a volume under the stream's fingerprint. Fails if anyone has attached the volume,
/// since the contents might then not match the fingerprint.
async fn snapshot_unattached(path: &DataPath, name: &str, header: &Header) -> Result<()> {
    let snapshot = &header.snapshot;
    let describe = || path.call(pb::GetVolume { name: name.to_owned() });
    let before = describe().await?;
    ensure!(before.holder.is_empty(), Conflict, "it has been attached");
    path.snapshot(name, &snapshot.name, snapshot_options(header)).await?;
    if describe().await?.attachment != before.attachment {
        path.call(snapshot_deletion(name, &snapshot.name)).await?;
        return Err(Error::Conflict("it has been attached".to_owned()));
    }
    Ok(())
}

/// Applies a difference to the volume `name` and snapshots the result. Returns the bytes of data
/// written.
///
/// The volume must equal `base`, so that going back to it after a failure loses nothing.
pub(super) fn update(
    admin: &Admin,
    name: &str,
    base: &pb::SnapshotInfo,
    header: &Header,
    source: Source,
    observer: &dyn Observer,
) -> Result<u64> {
    let base_path = format!("{name}@{}", base.name);
    observer.report(Progress::Started);
    admin.on_data_path(async |path| {
        let (queue, old) = (path.open(name).await?, path.open(&base_path).await?);
        let is_same = old.volume().snapshot().is_some_and(|opened| opened.id == base.id);
        ensure!(is_same, Conflict, "{base_path} was replaced meanwhile");
        let _heartbeat = spawn(path.client.heartbeat()).abort_on_drop();
        let mut touched = false;
        let applying = async {
            queue.volume().attach(&path.fabric).await?;
            if !has_same_contents(&queue, &old).await? {
                return Err(Error::ChangedSince(base_path.clone()));
            }
            let size_bytes = header.size_bytes;
            if queue.volume().size_bytes() < size_bytes {
                path.call(pb::ResizeVolume { name: name.to_owned(), size_bytes }).await?;
                queue.volume().refresh().await?;
            }
            touched = true;
            let data_bytes = write_all(&queue, source, true, observer).await?;
            snapshot_attached(&path, &queue, &header.snapshot.name, snapshot_options(header))
                .await?;
            Ok(data_bytes)
        };
        let applied = unless_cancelled(observer.cancellation(), applying).await;

        // A holder that has preempted this process may have written data that a rollback would
        // discard.
        let ours = queue.volume().refresh().await.is_ok() && queue.volume().is_attached();
        // If this fails, the next command on the volume says what to do.
        let _ = queue.volume().detach().await;
        if applied.is_err() && touched {
            let undo =
                pb::Rollback { volume: name.to_owned(), name: base.name.clone(), token: token() };
            let is_undone = ours && path.call(undo).await.is_ok();
            let notice = if is_undone { Notice::RolledBack } else { Notice::NotRolledBack };
            observer.report(Progress::CleanUp(notice(base_path)));
        }
        applied
    })
}

/// Snapshots what this process has written, and keeps the snapshot only if nobody else could write.
async fn snapshot_attached(
    path: &DataPath,
    queue: &Queue,
    name: &str,
    options: pb::BeginSnapshot,
) -> Result<()> {
    let volume = queue.volume();
    path.snapshot(volume.name(), name, options).await?;
    volume.refresh().await?;
    if !volume.is_attached() {
        path.call(snapshot_deletion(volume.name(), name)).await?;
        return Err(cairn_client::Error::Detached.into());
    }
    Ok(())
}

/// Whether a volume has the same contents as `base`, its snapshot. Blocks that were rewritten with
/// the same data count as equal.
async fn has_same_contents(volume: &Queue, base: &Queue) -> Result<bool> {
    let (size_bytes, base_bytes) = (volume.volume().size_bytes(), base.volume().size_bytes());
    let mut mapped_bytes = 0;
    while mapped_bytes < size_bytes {
        let extents = volume.differences(base.volume(), mapped_bytes, size_bytes - mapped_bytes);
        let extents = extents.await?;
        mapped_bytes = extents.last().map_or(mapped_bytes, Extent::end_bytes);
        let changed = extents.into_iter().filter(|extent| extent.content != Content::Unchanged);
        for piece in changed.flat_map(|extent| pieces(extent, RECORD_BYTES_MAX as u64)) {
            let [from, to] = [piece.offset_bytes, piece.end_bytes()].map(|at| at.min(base_bytes));
            let new = volume.read(piece.offset_bytes, piece.length_bytes);
            let (new, old) = try_join(new, base.read(from, to - from)).await?;
            let (new, old) = (new.into_contiguous(), old.into_contiguous());
            if !new.strip_prefix(&*old).is_some_and(is_zeros) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Returns the bytes of data written. A blank volume needs no zeros.
async fn write_all(
    queue: &Queue,
    mut source: Source,
    with_zeros: bool,
    observer: &dyn Observer,
) -> Result<u64> {
    let (records, mut received) = remote::channel(RECORDS_IN_FLIGHT);
    thread::spawn(move || {
        loop {
            let record = source();
            let more = matches!(record, Ok(Some(_)));
            if block_on(records.send(record)).is_err() || !more {
                return;
            }
        }
    });

    let progress = Stage::Importing.begin(queue.volume().size_bytes(), observer);
    let (mut changes, mut data_bytes) = (VecDeque::new(), 0);
    let failed = || io::Error::other("the reading thread failed");
    while let Some(record) = received.recv().await.ok_or_else(failed)?? {
        progress(record.end_bytes());
        match record {
            Record::Data { offset_bytes, data } => {
                data_bytes += data.len() as u64;
                changes.push_back(queue.write(offset_bytes, data).left_future());
            }
            Record::Zeros { offset_bytes, length_bytes } if with_zeros => {
                changes.push_back(queue.zero(offset_bytes, length_bytes).right_future());
            }
            Record::Zeros { .. } => {}
        }
        if changes.len() == RECORDS_IN_FLIGHT {
            changes.pop_front().expect("it is not empty").await?;
        }
    }
    for change in changes {
        change.await?;
    }
    Ok(data_bytes)
}
