//! `cairn volume export`: writes a volume or a snapshot to a raw image or a backup stream.

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_client::{Content, Extent, Queue, Volume};
use cairn_protocol::pb;
use cairn_reactor::{BufList, remote, spawn};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::interrupt::Interrupt;
use super::output::{Output, Sink};
use super::record::{Record, find_zeros};
use super::stream::{Header, SnapshotIdentity};
use super::{RECORD_BYTES_MAX, RECORDS_IN_FLIGHT, uri};
use crate::cluster::{Cluster, DataPath, block_on, escape_error, token};
use crate::console::{Console, bar, note};
use crate::parse;
use crate::render::size;

/// The arguments of `cairn volume export`.
#[derive(Debug, clap::Args)]
pub struct Export {
    /// A volume, or NAME@SNAPSHOT
    #[arg(value_parser = parse::volume_or_snapshot)]
    source: String,
    /// The file to write, or - for standard output
    file: PathBuf,
    /// Write a backup stream of the whole snapshot, which starts a chain of backups
    #[arg(long, conflicts_with = "since")]
    stream: bool,
    /// Write a backup stream of what differs from this snapshot of the same volume
    #[arg(long, value_name = "SNAPSHOT")]
    since: Option<String>,
    /// Overwrite the file if it exists
    #[arg(long)]
    force: bool,
}

/// What the reactor hands to the writing thread.
enum Item {
    Range(Extent, BufList),
    /// Only this item completes the output, so an interrupted export has no end record.
    End,
}

/// What has been exported.
struct Totals {
    size_bytes: u64,
    data_bytes: u64,
}

pub(crate) fn run(export: Export, cluster: &Cluster, console: Console) -> Result<()> {
    let Export { source, file, .. } = &export;
    let is_stream = export.stream || export.since.is_some();
    ensure!(
        source.contains('@') || !is_stream,
        "a backup stream holds a snapshot; take one with `cairn snapshot create {source}@NAME`, \
         and export that"
    );
    let base = export.base()?;
    let volume = cluster.volume(export.volume())?;
    let output = Output::open(file, export.force).map_err(|error| match uri::of(file) {
        Some(uri) => anyhow!(uri.export_advice(source)),
        None => error,
    });
    let output = output.with_context(|| format!("cannot export to {file:?}"))?;

    let interrupt = Interrupt::catch()?;
    let temporary = (!source.contains('@') && !volume.holder.is_empty())
        .then(|| format!("export-{:016x}", token()));
    let copied = cluster.on_data_path(async |path| {
        // The masters delete a temporary snapshot once its creator's heartbeats have long stopped.
        let _heartbeat = temporary.as_ref().map(|_| spawn(path.client.heartbeat()).abort_on_drop());
        let copying = async {
            let name = match &temporary {
                Some(name) => {
                    let temporary_for = path.client.holder().to_owned();
                    let options = pb::BeginSnapshot { temporary_for, ..Default::default() };
                    path.snapshot(source, name, options).await?;
                    format!("{source}@{name}")
                }
                None => source.clone(),
            };
            copy(&path, &name, base.as_deref(), is_stream, &volume, &output).await
        };
        interrupt.unless_raised(copying).await
    });
    if let Some(name) = temporary {
        let deletion = pb::DeleteSnapshot { volume: source.clone(), name, token: token() };
        cluster.clean_up(
            &format!("cairn snapshot delete {source}@{}", deletion.name),
            deletion.clone(),
        );
    }
    let Totals { size_bytes, data_bytes } =
        copied.with_context(|| format!("cannot export {source} to {file:?}"))?;
    let is_stdout = output.is_stdout();
    output.commit().with_context(|| format!("cannot complete {file:?}"))?;

    let text = format!("Exported {source}: {} of data in {}.", size(data_bytes), size(size_bytes));
    if is_stdout {
        note(&text);
        return Ok(());
    }
    let json = json!({
        "source": source,
        "format": if is_stream { "stream" } else { "raw" },
        "since": base,
        "size_bytes": size_bytes,
        "data_bytes": data_bytes,
    });
    console.report(json, text)
}

impl Export {
    fn volume(&self) -> &str {
        self.source.split_once('@').map_or(&self.source, |(volume, _)| volume)
    }

    /// `--since` in the form `NAME@SNAPSHOT`. The user may leave out `NAME@`.
    fn base(&self) -> Result<Option<String>> {
        let Some(since) = &self.since else { return Ok(None) };
        let (volume, snapshot) = since.split_once('@').unwrap_or(("", since));
        let own = self.volume();
        ensure!(volume.is_empty() || volume == own, "--since must name a snapshot of {own}");
        let base = format!("{own}@{}", parse::snapshot_name(snapshot)?);
        ensure!(base != self.source, "--since must name another snapshot than the one exported");
        Ok(Some(base))
    }
}

async fn copy(
    path: &DataPath,
    name: &str,
    base: Option<&str>,
    is_stream: bool,
    before: &pb::VolumeInfo,
    output: &Output,
) -> Result<Totals> {
    let (queue, base) = match base {
        Some(base) => (path.open(name).await?, Some(path.open(base).await?.volume().clone())),
        None => (path.open(name).await?, None),
    };
    let size_bytes = queue.volume().size_bytes();
    let sink = match is_stream {
        true => output.stream(&header(queue.volume(), base.as_ref())?)?,
        false => output.image(size_bytes)?,
    };
    let (items, received) = remote::channel(RECORDS_IN_FLIGHT);
    let (report, written) = remote::oneshot();
    thread::spawn(move || report.send(write_all(sink, received)));

    read_all(&queue, base.as_ref(), &items).await?;
    if queue.volume().snapshot().is_none() {
        let after = path.call(pb::GetVolume { name: before.name.clone() }).await?;
        ensure!(
            (after.id, after.attachment) == (before.id, before.attachment),
            "the volume was attached meanwhile; try again, or export a snapshot"
        );
    }
    // If the writing thread has exited, its result says why.
    let _ = items.send(Item::End).await;
    let data_bytes = written.await.map_err(|_| anyhow!("the writing thread failed"))??;
    Ok(Totals { size_bytes, data_bytes })
}

fn header(snapshot: &Volume, base: Option<&Volume>) -> Result<Header> {
    let identity = |volume: &Volume| {
        let info = volume.snapshot().expect("it was opened as a snapshot");
        SnapshotIdentity { name: info.name.clone(), fingerprint: info.fingerprint }
    };
    let size_bytes = snapshot.size_bytes();
    ensure!(
        base.is_none_or(|base| base.size_bytes() <= size_bytes),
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
) -> Result<()> {
    let size_bytes = queue.volume().size_bytes();
    let progress = bar("Exporting", size_bytes);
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
        };
        let extents = extents.map_err(escape_error)?;
        mapped_bytes = extents.last().map_or(mapped_bytes, Extent::end_bytes);
        let pieces = extents.into_iter().filter(wanted).flat_map(|extent| match extent.content {
            Content::Data => pieces(extent, RECORD_BYTES_MAX as u64),
            _ => pieces(extent, u64::MAX),
        });
        let mut reads = stream::iter(pieces).map(read).buffered(RECORDS_IN_FLIGHT);
        while let Some((piece, data)) = reads.next().await {
            let data = data.map_err(escape_error);
            let data = data.with_context(|| format!("cannot read at {}", piece.offset_bytes))?;
            if items.send(Item::Range(piece, data)).await.is_err() {
                return Ok(());
            }
            progress.set_position(piece.end_bytes());
        }
        progress.set_position(mapped_bytes);
    }
    Ok(())
}

/// Cuts `extent` at the multiples of `step_bytes`.
pub(super) fn pieces(extent: Extent, step_bytes: u64) -> impl Iterator<Item = Extent> {
    let mut at = extent.offset_bytes;
    std::iter::from_fn(move || {
        let length_bytes = (extent.end_bytes() - at).min(step_bytes - at % step_bytes);
        let piece = Extent { offset_bytes: at, length_bytes, ..extent };
        at += length_bytes;
        (length_bytes > 0).then_some(piece)
    })
}

/// Returns the bytes of data written.
fn write_all(mut sink: Sink, mut items: remote::Receiver<Item>) -> Result<u64> {
    let mut data_bytes = 0;
    loop {
        match block_on(items.recv()) {
            Some(Item::Range(Extent { offset_bytes, length_bytes, .. }, data))
                if data.is_empty() =>
            {
                sink.put(&Record::Zeros { offset_bytes, length_bytes })?;
            }
            Some(Item::Range(piece, data)) => {
                for record in find_zeros(piece.offset_bytes, data.into_contiguous()) {
                    sink.put(&record)?;
                    if let Record::Data { data, .. } = record {
                        data_bytes += data.len() as u64;
                    }
                }
            }
            Some(Item::End) => break,
            None => bail!("the export was aborted"),
        }
    }
    sink.finish()?;
    Ok(data_bytes)
}
