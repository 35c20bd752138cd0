//! Where an export goes, and in which form.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::record::Record;
use super::stream::{Encoder, Header};
use super::temp_file::TempFile;
use crate::error::{Result, ensure, io_error};

/// Where an export goes.
pub enum Output {
    /// A regular file, whose contents are replaced. An image has holes in it.
    Sparse(File),
    /// A block device, which must be as large as an image.
    Device(File),
    /// It gets an image's holes as zeros, and is flushed at the end.
    Writer(Box<dyn Write + Send>),
}

/// A file, device or pipe to export to. A regular file gets its name only from [`Self::commit`].
pub struct OutputFile {
    file: File,
    staged: Option<Staged>,
    is_used: Cell<bool>,
}

/// A temporary file, and the path that it gets on commit.
struct Staged {
    temp_file: TempFile,
    path: PathBuf,
    overwrite: bool,
}

impl From<File> for OutputFile {
    /// A file that is written in place, such as standard output.
    fn from(file: File) -> Self {
        Self { file, staged: None, is_used: false.into() }
    }
}

impl OutputFile {
    pub fn open(path: &Path, overwrite: bool) -> Result<Self> {
        let kind = match fs::metadata(path) {
            Ok(metadata) => metadata.file_type(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Self::stage(std::path::absolute(path)?, overwrite);
            }
            Err(error) => return Err(error.into()),
        };
        ensure!(!kind.is_dir(), Invalid, "it is a directory; name a file");
        let holds_data = kind.is_file() || kind.is_block_device();
        ensure!(overwrite || !holds_data, Conflict, "it exists; add --force to overwrite it");
        if kind.is_file() {
            return Self::stage(fs::canonicalize(path)?, overwrite);
        }
        // On a block device this fails while it is mounted.
        let flags = if kind.is_block_device() { OFlags::EXCL } else { OFlags::empty() };
        Ok(File::options().write(true).custom_flags(flags.bits().cast_signed()).open(path)?.into())
    }

    fn stage(path: PathBuf, overwrite: bool) -> Result<Self> {
        let directory = path.parent().expect("only the root has none, and that is a directory");
        ensure!(directory.is_dir(), NotFound, "there is no directory {directory:?}");
        let (file, temp_file) = TempFile::create(directory)?;
        Ok(Self { staged: Some(Staged { temp_file, path, overwrite }), ..file.into() })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Succeeds once: a write of a failed export could still land in a second export's bytes.
    pub fn output(&self) -> Result<Output> {
        ensure!(!self.is_used.replace(true), Conflict, "it has had an export; open it again");
        let file = self.file.try_clone()?;
        Ok(match self.staged {
            Some(_) => Output::Sparse(file),
            None if file.metadata()?.file_type().is_block_device() => Output::Device(file),
            None => Output::Writer(Box::new(file)),
        })
    }

    /// Makes the export durable, and then gives it its name.
    pub fn commit(self) -> Result<()> {
        match self.file.sync_all() {
            // Pipes have nothing to make durable.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && self.staged.is_none() => {}
            synced => synced?,
        }
        let Some(Staged { temp_file, path, overwrite }) = self.staged else { return Ok(()) };
        temp_file.persist(&path, overwrite)?;
        Ok(File::open(path.parent().expect("it was staged there"))?.sync_all()?)
    }
}

type Buffered = BufWriter<Box<dyn Write + Send>>;

/// Writes records in one of the output formats. They must arrive in the order of their offsets.
pub(super) enum Sink {
    /// An image whose zeros are holes.
    Sparse(File),
    /// An image on something that cannot have holes.
    Dense { output: Buffered, written_bytes: u64, size_bytes: u64 },
    /// A backup stream. Only an incremental one records zeros.
    Stream { encoder: Encoder<Buffered>, with_zeros: bool },
}

impl Sink {
    /// Begins a backup stream if there is a `header`, and otherwise an image.
    pub(super) fn new(
        mut output: Output,
        size_bytes: u64,
        header: Option<&Header>,
    ) -> Result<Self> {
        if let Output::Sparse(file) = &mut output {
            file.set_len(0)?;
            file.rewind()?;
        }
        let writer = match (output, header) {
            (Output::Sparse(file), None) => {
                let action = "cannot make a file of the volume's size";
                file.set_len(size_bytes).map_err(|error| io_error(action, error))?;
                return Ok(Self::Sparse(file));
            }
            (Output::Device(mut file), None) => {
                let bytes = file.seek(SeekFrom::End(0))?;
                ensure!(bytes >= size_bytes, Invalid, "the device holds only {bytes} bytes");
                file.rewind()?;
                Box::new(file)
            }
            (Output::Sparse(file) | Output::Device(file), Some(_)) => Box::new(file),
            (Output::Writer(writer), _) => writer,
        };
        let output = Buffered::with_capacity(256 << 10, writer);
        let Some(header) = header else {
            return Ok(Self::Dense { output, written_bytes: 0, size_bytes });
        };
        let encoder = Encoder::begin(output, header)?;
        Ok(Self::Stream { encoder, with_zeros: header.base.is_some() })
    }

    pub(super) fn put(&mut self, record: &Record) -> io::Result<()> {
        match (self, record) {
            (Self::Stream { encoder, with_zeros: true }, _)
            | (Self::Stream { encoder, .. }, Record::Data { .. }) => encoder.put(record),
            (_, Record::Zeros { .. }) => Ok(()),
            (Self::Sparse(file), Record::Data { offset_bytes, data }) => {
                file.write_all_at(data, *offset_bytes)
            }
            (Self::Dense { output, written_bytes, .. }, Record::Data { offset_bytes, data }) => {
                write_zeros(output, offset_bytes - *written_bytes)?;
                *written_bytes = record.end_bytes();
                output.write_all(data)
            }
        }
    }

    pub(super) fn finish(self) -> io::Result<()> {
        match self {
            Self::Sparse(_) => Ok(()),
            Self::Dense { mut output, written_bytes, size_bytes } => {
                write_zeros(&mut output, size_bytes - written_bytes)?;
                output.flush()
            }
            Self::Stream { encoder, .. } => encoder.finish(),
        }
    }
}

fn write_zeros(output: &mut impl Write, length_bytes: u64) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(length_bytes), output).map(drop)
}

#[cfg(test)]
mod tests {
    use cairn_reactor::Buf;

    use super::*;

    fn fill(file: &OutputFile) {
        let mut sink = Sink::new(file.output().unwrap(), 6, None).unwrap();
        assert!(matches!(file.output(), Err(crate::Error::Conflict(_))));
        sink.put(&Record::Zeros { offset_bytes: 0, length_bytes: 1 }).unwrap();
        sink.put(&Record::Data { offset_bytes: 2, data: Buf::copy_from(b"ab") }).unwrap();
        sink.finish().unwrap();
    }

    #[test]
    fn a_file_appears_whole_or_not_at_all_and_replaces_none_unasked() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        drop(OutputFile::open(&path, false).unwrap());
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

        let (first, rival) =
            (OutputFile::open(&path, false).unwrap(), OutputFile::open(&path, false));
        fill(&first);
        assert!(!path.exists());
        first.commit().unwrap();
        assert!(rival.unwrap().commit().is_err());
        assert!(OutputFile::open(&path, false).err().unwrap().to_string().contains("--force"));
        drop(OutputFile::open(&path, true).unwrap());
        assert_eq!(fs::read(&path).unwrap(), b"\0\0ab\0\0");

        OutputFile::open(&path, true).unwrap().commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn old_contents_do_not_show_through_an_image_s_holes() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(b"old contents").unwrap();
        let output = Output::Sparse(file.as_file().try_clone().unwrap());
        Sink::new(output, 3, None).unwrap().finish().unwrap();
        assert_eq!(fs::read(&file).unwrap(), [0; 3]);
    }

    #[test]
    fn a_pipe_gets_its_holes_as_zeros() {
        let (mut reader, writer) = io::pipe().unwrap();
        let output = OutputFile::from(File::from(std::os::fd::OwnedFd::from(writer)));
        fill(&output);
        output.commit().unwrap();
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, b"\0\0ab\0\0");
    }
}
