//! Detecting an input's format, and checking that it can be imported.

use std::io::{BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use cairn_protocol::{names, pb};

use super::container::{self, FooterCheck, HEAD_BYTES, TAIL_BYTES};
use super::image::{Image, Input};
use super::restore::{self, Source};
use super::stream::{self, Decoder, Header, SnapshotIdentity};
use crate::volume::{Layout, ensure_detached};
use crate::{Admin, Error, Observer, Result, Stage, error::ensure};

const SECTOR_BYTES: u64 = 512;

/// Makes a volume from a raw image or a backup stream, or applies an incremental stream to one.
#[derive(Clone, Debug)]
pub struct Import {
    pub name: String,
    /// `None` tells the formats by their first bytes, and refuses a [`super::Container`].
    pub format: Option<ImportFormat>,
    /// The exact size of a raw image. An [`Input::Pipe`] needs it.
    pub size_bytes: Option<u64>,
    pub layout: Layout,
}

/// What an import reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportFormat {
    Raw,
    Stream,
}

/// What has been imported.
#[derive(Debug)]
pub struct Imported {
    pub data_bytes: u64,
    /// The name of the snapshot that a backup stream made.
    pub snapshot: Option<String>,
}

/// The input's first bytes, and the input from its beginning.
fn peek(input: Input) -> Result<(Vec<u8>, Input)> {
    let mut head = Vec::new();
    match input {
        Input::Seekable(mut file) => {
            file.rewind()?;
            (&file).take(HEAD_BYTES as u64).read_to_end(&mut head)?;
            file.rewind()?;
            Ok((head, Input::Seekable(file)))
        }
        Input::Pipe(mut pipe) => {
            (&mut pipe).take(HEAD_BYTES as u64).read_to_end(&mut head)?;
            Ok((head.clone(), Input::Pipe(Box::new(Cursor::new(head).chain(pipe)))))
        }
    }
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
    /// Takes effect wholly or not at all, unless its error or a [`crate::Notice`] says otherwise.
    pub fn run(&self, admin: &Admin, input: Input, observer: &dyn Observer) -> Result<Imported> {
        names::check("volume", &self.name)?;
        let (head, input) = peek(input)?;
        ensure!(!head.is_empty(), Invalid, "it is empty");
        let input = match self.format {
            Some(ImportFormat::Raw) => input,
            None if !stream::is_stream(&head) => refuse_containers(&head, input)?,
            _ => return self.import_stream(admin, input, observer),
        };
        let size_bytes = match &input {
            Input::Seekable(file) => { file }.seek(SeekFrom::End(0))?,
            Input::Pipe(_) => self.size_bytes.ok_or_else(|| {
                Error::Invalid("an image in a pipe has no size; give it with --size".to_owned())
            })?,
        };
        ensure!(
            self.size_bytes.is_none_or(|expected| expected == size_bytes),
            Invalid,
            "it has {size_bytes} bytes, which is not what --size says; leave that out, and resize \
             the volume afterwards"
        );
        let volume_bytes = size_bytes.checked_next_multiple_of(SECTOR_BYTES).unwrap_or(u64::MAX);
        let request = self.layout.request(&self.name, volume_bytes)?;
        let mut image = Image::new(input, size_bytes);
        let source = Box::new(move || image.next());
        let data_bytes = restore::create(admin, request, source, None, observer)?;
        Ok(Imported { data_bytes, snapshot: None })
    }

    fn import_stream(
        &self,
        admin: &Admin,
        input: Input,
        observer: &dyn Observer,
    ) -> Result<Imported> {
        let has_size = self.size_bytes.is_some();
        ensure!(!has_size, Invalid, "a backup stream has a size of its own; leave out --size");
        let (again, input): (_, Box<dyn Read + Send>) = match input {
            Input::Seekable(file) => (Some(file.try_clone()?), Box::new(file)),
            Input::Pipe(pipe) => (None, pipe),
        };
        let (header, mut decoder) = Decoder::begin(BufReader::new(input))?;
        let source = |mut decoder: Decoder<_>| -> Source { Box::new(move || Ok(decoder.next()?)) };
        let data_bytes = match &header.base {
            None => {
                let request = self.layout.request(&self.name, header.size_bytes)?;
                restore::create(admin, request, source(decoder), Some(&header), observer)?
            }
            Some(base) => {
                let is_default = self.layout == Layout::default();
                ensure!(is_default, Invalid, "the layout of an existing volume cannot change");
                let volume = admin.find_volume(&self.name)?;
                let base = find_base(volume.as_ref(), &self.name, &header, base)?;
                // Verify a seekable file in a first pass, so that damage is found before anything
                // changes.
                if let Some(mut file) = again {
                    let progress = Stage::Checking.begin(header.size_bytes, observer);
                    while let Some(record) = decoder.next()? {
                        if observer.cancellation().is_cancelled() {
                            return Err(Error::Cancelled);
                        }
                        progress(record.end_bytes());
                    }
                    file.rewind()?;
                    let reread;
                    (reread, decoder) = Decoder::begin(BufReader::new(Box::new(file) as _))?;
                    ensure!(reread == header, Conflict, "it changed while it was being read");
                }
                restore::update(admin, &self.name, base, &header, source(decoder), observer)?
            }
        };
        Ok(Imported { data_bytes, snapshot: Some(header.snapshot.name) })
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
        let holds = format!("the stream holds the changes from snapshot {from} to {to}");
        Error::MissingBase(format!("{holds}, and {fault}"))
    };
    let volume = volume.ok_or_else(|| lacking(&format!("there is no volume {name}")))?;
    if let Some(taken) = volume.snapshots.iter().find(|snapshot| snapshot.name == *to) {
        let is_same = taken.fingerprint == header.snapshot.fingerprint;
        ensure!(is_same, Conflict, "the volume has another snapshot named {to}; delete that first");
        return Err(Error::AlreadyImported);
    }
    let found = volume.snapshots.iter().find(|snapshot| snapshot.fingerprint == base.fingerprint);
    let found = found.ok_or_else(|| match volume.snapshots.iter().any(|s| s.name == *from) {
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
