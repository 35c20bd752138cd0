//! Writing a volume or a snapshot to a raw image or a backup stream.

use std::{io, thread};

use cairn_client::{Content, Extent, Queue, Volume};
use cairn_protocol::{names, pb};
use cairn_reactor::{BufList, remote, spawn};
use futures_executor::block_on;
use futures_util::{StreamExt, stream};

use super::output::{Output, Sink};
use super::record::{Record, find_zeros, pieces};
use super::stream::{Header, SnapshotIdentity};
use super::{RECORD_BYTES_MAX, RECORDS_IN_FLIGHT};
use crate::error::ensure;
use crate::{
    Admin, CancellationToken, DataPath, Error, Observer, Progress, Result, Stage, token,
    unless_cancelled,
};

/// What an export writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportFormat<'a> {
    Raw,
    /// A backup stream of the whole snapshot.
    Stream,
    /// A backup stream of what differs from this `SNAPSHOT` or `NAME@SNAPSHOT` of the same volume.
    Since(&'a str),
}

/// An export whose arguments have been checked, so that its output is worth opening.
pub struct Export {
    source: String,
    is_stream: bool,
    base: Option<String>,
    /// The source's volume before the export.
    volume: pb::VolumeInfo,
}

/// What has been exported.
#[derive(Debug)]
pub struct Exported {
    pub size_bytes: u64,
    pub data_bytes: u64,
    /// The `NAME@SNAPSHOT` that an incremental stream applies to.
    pub base: Option<String>,
}

/// What the reactor hands to the writing thread.
enum Item {
    Range(Extent, BufList),
    /// Only this item completes the output, so an interrupted export has no end record.
    End,
}

impl Export {
    /// `source` is `NAME` or `NAME@SNAPSHOT`.
    pub fn new(admin: &Admin, source: &str, format: ExportFormat) -> Result<Self> {
        let is_stream = format != ExportFormat::Raw;
        ensure!(
            source.contains('@') || !is_stream,
            Invalid,
            "a backup stream holds a snapshot; take one with `cairn snapshot create {source}@NAME`, \
             and export that"
        );
        let own = source.split_once('@').map_or(source, |(volume, _)| volume);
        let mut base = None;
        if let ExportFormat::Since(since) = format {
            let (volume, snapshot) = since.split_once('@').unwrap_or(("", since));
            ensure!(["", own].contains(&volume), Invalid, "--since must name a snapshot of {own}");
            names::check("snapshot", snapshot)?;
            base = Some(format!("{own}@{snapshot}"));
        }
        let is_other = base.as_deref() != Some(source);
        ensure!(is_other, Invalid, "--since must name another snapshot than the one exported");
        Ok(Self { source: source.to_owned(), is_stream, base, volume: admin.volume(own)? })
    }

    /// Writes one instant of the source. An attached volume is read through a temporary snapshot.
    pub fn run(self, admin: &Admin, output: Output, observer: &dyn Observer) -> Result<Exported> {
        let source = &self.source;
        observer.report(Progress::Started);
        let temporary = (!source.contains('@') && !self.volume.holder.is_empty())
            .then(|| format!("export-{:016x}", token()));
        let name = temporary.as_ref().map_or(source.clone(), |name| format!("{source}@{name}"));
        let copied = admin.on_data_path(async |path| {
            // The masters delete a temporary snapshot once its creator's heartbeats have long
            // stopped.
            let _heartbeat =
                temporary.as_ref().map(|_| spawn(path.client.heartbeat()).abort_on_drop());
            let copying = async {
                if let Some(name) = &temporary {
                    let temporary_for = path.client.holder().to_owned();
                    let options = pb::BeginSnapshot { temporary_for, ..Default::default() };
                    path.snapshot(source, name, options).await?;
                }
                self.copy(&path, &name, output, observer).await
            };
            unless_cancelled(observer.cancellation(), copying).await
        });
        if temporary.is_some() {
            admin.clean_up(&name, observer);
        }
        copied
    }

    async fn copy(
        &self,
        path: &DataPath,
        name: &str,
        output: Output,
        observer: &dyn Observer,
    ) -> Result<Exported> {
        let queue = path.open(name).await?;
        let base = match &self.base {
            Some(base) => Some(path.client.open(base).await?),
            None => None,
        };
        let size_bytes = queue.volume().size_bytes();
        let header = self.is_stream.then(|| header(queue.volume(), base.as_ref())).transpose()?;
        let sink = Sink::new(output, size_bytes, header.as_ref())?;
        let (items, received) = remote::channel(RECORDS_IN_FLIGHT);
        let (report, written) = remote::oneshot();
        let abandoned = CancellationToken::new();
        let _abandon_on_return = abandoned.clone().drop_guard();
        thread::spawn(move || report.send(write_all(sink, received, &abandoned)));

        read_all(&queue, base.as_ref(), &items, observer).await?;
        if queue.volume().snapshot().is_none() {
            let after = path.call(pb::GetVolume { name: name.to_owned() }).await?;
            ensure!(
                (after.id, after.attachment) == (self.volume.id, self.volume.attachment),
                Conflict,
                "the volume was attached meanwhile; try again, or export a snapshot"
            );
        }
        // If the writing thread has exited, its result says why.
        let _ = items.send(Item::End).await;
        let data_bytes =
            written.await.map_err(|_| io::Error::other("the writing thread failed"))??;
        Ok(Exported { size_bytes, data_bytes, base: self.base.clone() })
    }
}

fn header(snapshot: &Volume, base: Option<&Volume>) -> Result<Header> {
    let identity = |volume: &Volume| {
        let info = volume.snapshot().expect("it was opened as a snapshot");
        SnapshotIdentity { name: info.name.clone(), fingerprint: info.fingerprint }
    };
    let size_bytes = snapshot.size_bytes();
    ensure!(
        base.is_none_or(|base| base.size_bytes() <= size_bytes),
        Invalid,
        "the snapshot of --since is the larger one, and volumes cannot shrink; name an earlier one"
    );
    let created_unix_s = snapshot.snapshot().and_then(|it| it.created_unix_s.try_into().ok());
    Ok(Header {
        size_bytes,
        snapshot: identity(snapshot),
        created_unix_s: created_unix_s.unwrap_or(0),
        base: base.map(identity),
    })
}

/// Stops early, without an error of its own, if the writing thread has exited.
async fn read_all(
    queue: &Queue,
    base: Option<&Volume>,
    items: &remote::Sender<Item>,
    observer: &dyn Observer,
) -> Result<()> {
    let size_bytes = queue.volume().size_bytes();
    let progress = Stage::Exporting.begin(size_bytes, observer);
    let wanted = |extent: &Extent| match extent.content {
        Content::Data => true,
        Content::Zeros => base.is_some(),
        Content::Unchanged => false,
    };
    let read = async |piece: Extent| match piece.content {
        Content::Data => (piece, queue.read(piece.offset_bytes, piece.length_bytes).await),
        _ => (piece, Ok(BufList::new())),
    };
    let mut mapped_bytes = 0;
    while mapped_bytes < size_bytes {
        let extents = match base {
            Some(base) => queue.differences(base, mapped_bytes, size_bytes - mapped_bytes).await,
            None => queue.extents(mapped_bytes, size_bytes - mapped_bytes).await,
        }?;
        mapped_bytes = extents.last().map_or(mapped_bytes, Extent::end_bytes);
        let pieces = extents.into_iter().filter(wanted).flat_map(|extent| match extent.content {
            Content::Data => pieces(extent, RECORD_BYTES_MAX as u64),
            _ => pieces(extent, u64::MAX),
        });
        let mut reads = stream::iter(pieces).map(read).buffered(RECORDS_IN_FLIGHT);
        while let Some((piece, data)) = reads.next().await {
            let data = data.map_err(|error| Error::Read(piece.offset_bytes, error))?;
            if items.send(Item::Range(piece, data)).await.is_err() {
                return Ok(());
            }
            progress(piece.end_bytes());
        }
        progress(mapped_bytes);
    }
    Ok(())
}

/// Returns the bytes of data written.
fn write_all(
    mut sink: Sink,
    mut items: remote::Receiver<Item>,
    abandoned: &CancellationToken,
) -> Result<u64> {
    let mut data_bytes = 0;
    loop {
        let item = block_on(items.recv()).filter(|_| !abandoned.is_cancelled());
        let Item::Range(piece, data) = item.ok_or(Error::Cancelled)? else { break };
        let Extent { offset_bytes, length_bytes, .. } = piece;
        if data.is_empty() {
            sink.put(&Record::Zeros { offset_bytes, length_bytes })?;
            continue;
        }
        for record in find_zeros(offset_bytes, data.into_contiguous()) {
            sink.put(&record)?;
            if let Record::Data { data, .. } = record {
                data_bytes += data.len() as u64;
            }
        }
    }
    sink.finish()?;
    Ok(data_bytes)
}
