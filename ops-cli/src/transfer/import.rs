//! `cairn volume import`: detects a file's format, and checks that it can be imported.

use std::fs::File;
use std::io::{self, BufReader, Cursor, IsTerminal, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_protocol::pb;
use serde_json::json;

use super::container::{self, FooterCheck, HEAD_BYTES, TAIL_BYTES};
use super::image::{Image, Input};
use super::restore::{self, Source};
use super::stream::{self, Decoder, Header, SnapshotIdentity};
use super::uri;
use crate::cluster::Cluster;
use crate::console::{Console, bar};
use crate::parse;
use crate::render::{escape, size};
use crate::volume::{self, VolumeLayout, ensure_detached};

const SECTOR_BYTES: u64 = 512;

/// The arguments of `cairn volume import`.
#[derive(Debug, clap::Args)]
pub struct Import {
    /// A raw image or a backup stream, or - for standard input
    file: PathBuf,
    /// The volume to create or, for an incremental stream, to bring up to date
    #[arg(value_parser = parse::volume_name)]
    name: String,
    /// Treat the file as a raw image, even if it looks like a container or an archive
    #[arg(long, conflicts_with = "stream")]
    raw: bool,
    /// Refuse the file unless it is a backup stream
    #[arg(long)]
    stream: bool,
    /// The exact size of a raw image that comes through a pipe
    #[arg(long, value_parser = parse::parse_size)]
    size: Option<u64>,
    #[command(flatten)]
    layout: VolumeLayout,
}

pub(crate) fn run(import: Import, cluster: &Cluster, console: Console) -> Result<()> {
    let Import { file, name, .. } = &import;
    let (data_bytes, snapshot) = import
        .import_file(cluster)
        .with_context(|| format!("cannot import {file:?} into {name}"))?;
    let volume = cluster.volume(name)?;
    let mut json = volume::to_json(&volume);
    (json["data_bytes"], json["snapshot"]) = (json!(data_bytes), json!(snapshot));
    let target = snapshot.map_or(name.clone(), |snapshot| format!("{name}@{snapshot}"));
    let (data, all) = (size(data_bytes), size(volume.size_bytes));
    console.report(json, format!("Imported {target}: {data} of data in {all}."))
}

/// Fails if the input is a container. A pipe's footer is seen only at its end, and fails the import
/// then.
fn refuse_containers(head: &[u8], reader: Input) -> Result<Input> {
    container::of_head(head).map_or(Ok(()), Err)?;
    let mut file = match reader {
        Input::Pipe(pipe) => return Ok(Input::Pipe(Box::new(FooterCheck::new(pipe)))),
        Input::Seekable(file) => file,
    };
    if let Some(at) = file.seek(SeekFrom::End(0))?.checked_sub(TAIL_BYTES as u64) {
        let mut tail = [0; TAIL_BYTES];
        file.read_exact_at(&mut tail, at)?;
        container::of_tail(&tail).map_or(Ok(()), Err)?;
    }
    Ok(Input::Seekable(file))
}

impl Import {
    /// Returns the bytes of data written, and the snapshot made.
    fn import_file(&self, cluster: &Cluster) -> Result<(u64, Option<String>)> {
        let (start, reader) = self.open()?;
        ensure!(!start.is_empty(), "it is empty");
        let magic = &start[..start.len().min(stream::MAGIC.len())];
        if self.stream || (!self.raw && stream::is_stream(magic)) {
            return self.import_stream(reader, cluster);
        }
        let reader = if self.raw { reader } else { refuse_containers(&start, reader)? };
        let size_bytes = match (&reader, self.size) {
            (Input::Seekable(file), expected) => {
                let size_bytes = { file }.seek(SeekFrom::End(0))?;
                ensure!(
                    expected.is_none_or(|expected| expected == size_bytes),
                    "it has {size_bytes} bytes, which is not what --size says; leave that out, and \
                     resize the volume afterwards"
                );
                size_bytes
            }
            (Input::Pipe(_), Some(size_bytes)) => size_bytes,
            (Input::Pipe(_), None) => bail!("an image in a pipe has no size; give it with --size"),
        };
        let volume_bytes = size_bytes.checked_next_multiple_of(SECTOR_BYTES).unwrap_or(u64::MAX);
        let request = self.layout.request(&self.name, volume_bytes)?;
        let mut image = Image::new(reader, size_bytes);
        Ok((restore::create(cluster, request, Box::new(move || image.next()), None)?, None))
    }

    /// The file's first bytes, and the file from its beginning.
    fn open(&self) -> Result<(Vec<u8>, Input)> {
        let first_bytes = |input: &mut dyn Read| {
            let mut start = Vec::new();
            input.take(HEAD_BYTES as u64).read_to_end(&mut start).map(|_| start)
        };
        let mut pipe: Box<dyn Read + Send> = if self.file.as_os_str() == "-" {
            ensure!(!io::stdin().is_terminal(), "standard input is a terminal; redirect it");
            Box::new(io::stdin())
        } else {
            let mut file = File::open(&self.file).map_err(|error| match uri::of(&self.file) {
                Some(uri) => anyhow!(uri.import_advice(&self.name)),
                None => error.into(),
            })?;
            let kind = file.metadata()?.file_type();
            if kind.is_file() || kind.is_block_device() {
                let start = first_bytes(&mut file)?;
                file.rewind()?;
                return Ok((start, Input::Seekable(file)));
            }
            Box::new(file)
        };
        let start = first_bytes(&mut pipe)?;
        Ok((start.clone(), Input::Pipe(Box::new(Cursor::new(start).chain(pipe)))))
    }

    fn import_stream(&self, reader: Input, cluster: &Cluster) -> Result<(u64, Option<String>)> {
        ensure!(self.size.is_none(), "a backup stream has a size of its own; leave out --size");
        let (again, input): (_, Box<dyn Read + Send>) = match reader {
            Input::Seekable(file) => (Some(file.try_clone()?), Box::new(file)),
            Input::Pipe(pipe) => (None, pipe),
        };
        let (header, mut decoder) = Decoder::begin(BufReader::new(input))?;
        let source = |mut decoder: Decoder<_>| -> Source { Box::new(move || Ok(decoder.next()?)) };
        let data_bytes = match &header.base {
            None => {
                let request = self.layout.request(&self.name, header.size_bytes)?;
                restore::create(cluster, request, source(decoder), Some(&header))?
            }
            Some(base) => {
                ensure!(self.layout.is_default(), "the layout of an existing volume cannot change");
                let volume = cluster.find_volume(&self.name)?;
                let base = find_base(volume.as_ref(), &self.name, &header, base)?;
                // Verify a seekable file in a first pass, so that damage is found before anything
                // changes.
                if let Some(mut file) = again {
                    let progress = bar("Checking", header.size_bytes);
                    while let Some(record) = decoder.next()? {
                        progress.set_position(record.end_bytes());
                    }
                    file.rewind()?;
                    let reread;
                    (reread, decoder) = Decoder::begin(BufReader::new(Box::new(file) as _))?;
                    ensure!(reread == header, "it changed while it was being read");
                }
                restore::update(cluster, &self.name, base, &header, source(decoder))?
            }
        };
        Ok((data_bytes, Some(header.snapshot.name)))
    }
}

/// The snapshot of `volume` that an incremental stream applies to.
fn find_base<'a>(
    volume: Option<&'a pb::VolumeInfo>,
    name: &str,
    header: &Header,
    base: &SnapshotIdentity,
) -> Result<&'a pb::SnapshotInfo> {
    let (from, to) = (&base.name, &header.snapshot.name);
    let lacking = |fault: &str| {
        format!(
            "the stream holds the changes from snapshot {from} to {to}, and {fault}; import the \
             earlier streams first, beginning with one exported with --stream"
        )
    };
    let volume = volume.with_context(|| lacking(&format!("there is no volume {name}")))?;
    if let Some(taken) = volume.snapshots.iter().find(|snapshot| snapshot.name == *to) {
        ensure!(taken.fingerprint != header.snapshot.fingerprint, "it has been imported already");
        bail!("the volume has another snapshot named {}; delete that first", escape(&taken.name));
    }
    let found = volume.snapshots.iter().find(|snapshot| snapshot.fingerprint == base.fingerprint);
    let found = found.with_context(|| match volume.snapshots.iter().any(|s| s.name == *from) {
        true => lacking(&format!("{name}@{from} is another snapshot of that name, not its base")),
        false => lacking(&format!("volume {name} lacks that base")),
    })?;
    ensure_detached(volume)?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_applies_only_to_its_own_base() {
        let identity =
            |name: &str, fingerprint| SnapshotIdentity { name: name.into(), fingerprint };
        let header =
            Header { size_bytes: 512, snapshot: identity("b", 2), created_unix_s: 0, base: None };
        let check = |snapshots: &[(&str, u64)], holder: &str| {
            let snapshots = snapshots.iter().map(|&(name, fingerprint)| pb::SnapshotInfo {
                name: name.into(),
                fingerprint,
                ..Default::default()
            });
            let volume = pb::VolumeInfo {
                snapshots: snapshots.collect(),
                holder: holder.into(),
                holder_alive: true,
                ..Default::default()
            };
            match find_base(Some(&volume), "vm", &header, &identity("a", 1)) {
                Ok(base) => format!("onto {}", base.name),
                Err(error) => error.to_string(),
            }
        };
        for (snapshots, holder, expected) in [
            (&[("a", 1)][..], "", "onto a"),
            (&[("a", 7), ("older", 1)], "", "onto older"),
            (&[], "", "lacks that base"),
            (&[("a", 7)], "", "another snapshot of that name"),
            (&[("a", 1), ("b", 2)], "", "imported already"),
            (&[("a", 1), ("b", 7)], "", "another snapshot named b"),
            (&[("a", 1)], "gateway", "attached to gateway"),
        ] {
            assert!(check(snapshots, holder).contains(expected), "{}", check(snapshots, holder));
        }
    }
}
