//! The program's memory, which requests copy from and to.
#![allow(unsafe_code)]

use std::ptr;

use cairn_reactor::{Buf, BufList, BufMut};
use libc::iovec;
use smallvec::SmallVec;

use crate::error::{Error, Result};

/// `CAIRN_TRANSFER_MAX`.
const TRANSFER_BYTES_MAX: usize = 64 << 20;

fn total_bytes(parts: &[iovec]) -> Result<usize> {
    if parts.iter().any(|part| part.iov_base.is_null() && part.iov_len > 0) {
        return Err(Error::invalid("a buffer is NULL"));
    }
    match parts.iter().fold(0usize, |total, part| total.saturating_add(part.iov_len)) {
        total @ ..=TRANSFER_BYTES_MAX => Ok(total),
        total => Err(Error::invalid(format_args!(
            "{total} bytes exceed CAIRN_TRANSFER_MAX, {TRANSFER_BYTES_MAX}; split the request"
        ))),
    }
}

/// Copies a write's data into one buffer of the pool.
///
/// # Safety
///
/// Each part must be NULL, or valid for reads of its length.
pub unsafe fn gather(parts: &[iovec]) -> Result<Buf> {
    let (mut data, mut at) = (BufMut::new(total_bytes(parts)?), 0);
    for part in parts {
        let to = &mut data[at..at + part.iov_len];
        // SAFETY: the caller vouches for the source, which cannot overlap a buffer that is ours.
        unsafe { ptr::copy_nonoverlapping(part.iov_base.cast(), to.as_mut_ptr(), to.len()) };
        at += part.iov_len;
    }
    Ok(data.freeze())
}

/// Where a read's data goes.
pub struct ReadBuffers {
    parts: SmallVec<[iovec; 1]>,
    pub length_bytes: usize,
}

impl ReadBuffers {
    /// # Safety
    ///
    /// Each part must be NULL, or valid for writes of its length until the result is dropped.
    pub unsafe fn new(parts: &[iovec]) -> Result<Self> {
        Ok(Self { length_bytes: total_bytes(parts)?, parts: parts.into() })
    }

    pub fn fill(self, data: &BufList) {
        assert_eq!(data.len(), self.length_bytes);
        let (mut sources, mut source) = (data.iter(), &[][..]);
        for part in &self.parts {
            let mut done = 0;
            while done < part.iov_len {
                if source.is_empty() {
                    source = sources.next().expect("the lengths are equal");
                }
                let piece;
                (piece, source) = source.split_at(source.len().min(part.iov_len - done));
                // SAFETY: the range lies within `part`, which the caller of `new` vouches for.
                unsafe {
                    let to = part.iov_base.cast::<u8>().add(done);
                    ptr::copy_nonoverlapping(piece.as_ptr(), to, piece.len());
                }
                done += piece.len();
            }
        }
    }
}
