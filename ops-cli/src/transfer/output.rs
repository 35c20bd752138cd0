//! Where an export goes, and in which form.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::record::Record;
use super::stream::{Encoder, Header};
use super::temp_file::TempFile;

/// An open destination. A regular file gets its name only from [`Output::commit`].
pub(super) struct Output {
    file: File,
    staged: Option<Staged>,
}

/// A temporary file, and the path that it gets on commit.
struct Staged {
    temp_file: TempFile,
    path: PathBuf,
    overwrite: bool,
}

impl Output {
    /// `-` is standard output.
    pub(super) fn open(path: &Path, overwrite: bool) -> Result<Self> {
        if path == "-" {
            ensure!(!io::stdout().is_terminal(), "standard output is a terminal; redirect it");
            let file = io::stdout().as_fd().try_clone_to_owned()?.into();
            return Ok(Self { file, staged: None });
        }
        let kind = match fs::metadata(path) {
            Ok(metadata) => metadata.file_type(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Self::stage(std::path::absolute(path)?, overwrite);
            }
            Err(error) => return Err(error.into()),
        };
        ensure!(!kind.is_dir(), "it is a directory; name a file");
        let holds_data = kind.is_file() || kind.is_block_device();
        ensure!(overwrite || !holds_data, "it exists; add --force to overwrite it");
        if kind.is_file() {
            return Self::stage(fs::canonicalize(path)?, overwrite);
        }
        // On a block device this fails while it is mounted.
        let flags = if kind.is_block_device() { OFlags::EXCL } else { OFlags::empty() };
        let file =
            File::options().write(true).custom_flags(flags.bits().cast_signed()).open(path)?;
        Ok(Self { file, staged: None })
    }

    fn stage(path: PathBuf, overwrite: bool) -> Result<Self> {
        let directory = path.parent().context("it is a directory; name a file")?;
        ensure!(directory.is_dir(), "there is no directory {directory:?}");
        let (file, temp_file) = TempFile::create(directory)?;
        Ok(Self { file, staged: Some(Staged { temp_file, path, overwrite }) })
    }

    /// Whether a report on standard output would end up in the export.
    pub(super) fn is_stdout(&self) -> bool {
        let identity = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        identity(self.file.as_fd()) == identity(io::stdout().as_fd())
    }

    pub(super) fn image(&self, size_bytes: u64) -> Result<Sink> {
        let mut file = self.file.try_clone()?;
        if self.staged.is_some() {
            file.set_len(size_bytes).context("cannot make a file of the volume's size")?;
            return Ok(Sink::Sparse(file));
        }
        if file.metadata()?.file_type().is_block_device() {
            let device_bytes = file.seek(SeekFrom::End(0))?;
            ensure!(device_bytes >= size_bytes, "the device holds only {device_bytes} bytes");
            file.rewind()?;
        }
        Ok(Sink::Dense { output: buffered(file), written_bytes: 0, size_bytes })
    }

    pub(super) fn stream(&self, header: &Header) -> Result<Sink> {
        let encoder = Encoder::begin(buffered(self.file.try_clone()?), header)?;
        Ok(Sink::Stream { encoder, with_zeros: header.base.is_some() })
    }

    /// Makes the export durable, and then gives it its name.
    pub(super) fn commit(self) -> Result<()> {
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

fn buffered(file: File) -> BufWriter<File> {
    BufWriter::with_capacity(256 << 10, file)
}

/// Writes records in one of the output formats. They must arrive in the order of their offsets.
pub(super) enum Sink {
    Sparse(File),
    /// An image on something that cannot have holes.
    Dense {
        output: BufWriter<File>,
        written_bytes: u64,
        size_bytes: u64,
    },
    Stream {
        encoder: Encoder<BufWriter<File>>,
        with_zeros: bool,
    },
}

impl Sink {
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

    fn fill(mut sink: Sink) {
        sink.put(&Record::Zeros { offset_bytes: 0, length_bytes: 1 }).unwrap();
        sink.put(&Record::Data { offset_bytes: 2, data: Buf::copy_from(b"ab") }).unwrap();
        sink.finish().unwrap();
    }

    #[test]
    fn a_file_appears_whole_or_not_at_all_and_replaces_none_unasked() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        drop(Output::open(&path, false).unwrap());
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

        let (first, rival) = (Output::open(&path, false).unwrap(), Output::open(&path, false));
        fill(first.image(6).unwrap());
        assert!(!path.exists());
        first.commit().unwrap();
        assert!(rival.unwrap().commit().is_err());
        assert!(Output::open(&path, false).err().unwrap().to_string().contains("--force"));
        drop(Output::open(&path, true).unwrap());
        assert_eq!(fs::read(&path).unwrap(), b"\0\0ab\0\0");

        Output::open(&path, true).unwrap().commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn a_pipe_gets_its_holes_as_zeros() {
        let (mut reader, writer) = io::pipe().unwrap();
        let output = Output { file: std::os::fd::OwnedFd::from(writer).into(), staged: None };
        fill(output.image(6).unwrap());
        output.commit().unwrap();
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, b"\0\0ab\0\0");
    }
}
