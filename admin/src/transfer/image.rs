//! Reading a raw image, without its holes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use cairn_protocol::BLOCK_BYTES;
use cairn_reactor::BufMut;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::RECORD_BYTES_MAX;
use super::record::{Record, find_zeros};
use crate::error::{Error, Result, ensure, io_error};

/// What an import reads.
pub enum Input {
    /// A regular file or a block device, from its start.
    Seekable(File),
    /// Any other reader.
    Pipe(Box<dyn Read + Send>),
}

/// Reads a raw image as a sequence of records.
pub(super) struct Image {
    input: Input,
    size_bytes: u64,
    read_bytes: u64,
    found: VecDeque<Record>,
}

impl Image {
    pub(super) fn new(input: Input, size_bytes: u64) -> Self {
        Self { input, size_bytes, read_bytes: 0, found: VecDeque::new() }
    }

    pub(super) fn next(&mut self) -> Result<Option<Record>> {
        if self.found.is_empty() {
            self.read_more()?;
        }
        Ok(self.found.pop_front())
    }

    fn read_more(&mut self) -> Result<()> {
        let size_bytes = self.size_bytes;
        let at = match &self.input {
            Input::Seekable(file) => next_data(file, self.read_bytes, size_bytes)?,
            Input::Pipe(_) => self.read_bytes,
        };
        // End at a multiple of the record size, so that no request spans two stripes.
        let end_bytes = (at + 1).next_multiple_of(RECORD_BYTES_MAX as u64).min(size_bytes);
        let mut data = BufMut::new(usize::try_from(end_bytes - at).expect("at most a record"));
        let read = match &mut self.input {
            Input::Seekable(file) => file.read_exact_at(&mut data, at),
            Input::Pipe(pipe) if data.is_empty() => {
                let ends = io::copy(&mut pipe.take(1), &mut io::sink())? == 0;
                ensure!(ends, Invalid, "the image is longer than the {size_bytes} bytes of --size");
                Ok(())
            }
            Input::Pipe(pipe) => pipe.read_exact(&mut data),
        };
        read.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::Invalid(format!("the image ends before its size of {size_bytes} bytes"))
            }
            _ => io_error(&format!("cannot read the image at byte {at}"), error),
        })?;
        self.read_bytes = end_bytes;
        self.found.extend(find_zeros(at, data.freeze()));
        Ok(())
    }
}

/// The start of the first block from `at` on that may hold data, or else the size.
fn next_data(file: &File, at: u64, size_bytes: u64) -> Result<u64> {
    Ok(match seek(file, SeekFrom::Data(at)) {
        Ok(found) => (found - found % BLOCK_BYTES as u64).clamp(at, size_bytes),
        Err(Errno::NXIO) => {
            let now_bytes = seek(file, SeekFrom::End(0)).map_err(io::Error::from)?;
            ensure!(now_bytes >= size_bytes, Conflict, "the image shrank while it was being read");
            size_bytes
        }
        // Not every file system knows its holes.
        Err(_) => at,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offset and length of each piece of data.
    fn data_of(mut image: Image) -> Result<Vec<(u64, usize)>> {
        let mut pieces = Vec::new();
        while let Some(record) = image.next()? {
            if let Record::Data { offset_bytes, data } = record {
                pieces.push((offset_bytes, data.len()));
            }
        }
        Ok(pieces)
    }

    #[test]
    fn holes_and_written_zeros_yield_no_data() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[0; 8192], 0).unwrap();
        file.write_all_at(&[1; 2], (64 << 20) - 1).unwrap();
        file.write_all_at(&[1], (128 << 20) + 99).unwrap();
        let image = Image::new(Input::Seekable(file), (128 << 20) + 100);
        let expected = [((64 << 20) - 4096, 4096), (64 << 20, 4096), (128 << 20, 100)];
        assert_eq!(data_of(image).unwrap(), expected);
    }

    #[test]
    fn a_pipe_must_have_the_size_promised() {
        let piped = |size| data_of(Image::new(Input::Pipe(Box::new(&[1; 5000][..])), size));
        assert_eq!(piped(5000).unwrap(), [(0, 5000)]);
        assert!(piped(5001).unwrap_err().to_string().contains("ends before"));
        assert!(piped(4999).unwrap_err().to_string().contains("is longer"));
    }
}
