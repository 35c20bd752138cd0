//! Replies that are ready, encoded for one vectored send.

use cairn_client::{Content, Extent};
use cairn_reactor::{Buf, BufList};

use super::{
    budget::MemoryGrant,
    request::{ErrorReply, Request},
    wire::{self, chunk},
};

/// What a successful request returns.
pub enum ReplyBody {
    Done,
    Data(BufList),
    Extents(Vec<Extent>),
}

/// Replies in the order in which they became ready.
#[derive(Default)]
pub struct ReplyQueue {
    /// Everything but the data of reads.
    headers: Vec<u8>,
    /// The data of each read, and how much of `headers` goes before it.
    payloads: Vec<(usize, BufList)>,
    grants: Vec<MemoryGrant>,
}

impl ReplyQueue {
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    pub fn push(
        &mut self,
        request: &Request,
        structured: bool,
        result: Result<ReplyBody, ErrorReply>,
        grant: MemoryGrant,
    ) {
        self.grants.push(grant);
        match result {
            Ok(ReplyBody::Done) => self.simple(request, 0),
            Ok(ReplyBody::Data(data)) => {
                if !structured {
                    self.simple(request, 0);
                } else if data.is_empty() {
                    self.chunk(request, chunk::NONE, 0);
                } else {
                    // Always one chunk, so DF needs no path of its own.
                    self.chunk(request, chunk::OFFSET_DATA, 8 + data.len());
                    self.headers.extend(request.offset_bytes.to_be_bytes());
                }
                self.payloads.push((self.headers.len(), data));
            }
            Ok(ReplyBody::Extents(extents)) => {
                self.chunk(request, chunk::BLOCK_STATUS, 4 + 8 * extents.len());
                self.headers.extend(wire::ALLOCATION_CONTEXT_ID.to_be_bytes());
                for extent in extents {
                    let length = u32::try_from(extent.length_bytes).expect("within the request");
                    let hole = extent.content == Content::Zeros;
                    let state = if hole { wire::STATE_HOLE_AND_ZERO } else { 0 };
                    self.headers.extend([length, state].map(u32::to_be_bytes).as_flattened());
                }
            }
            Err(failure) if structured => {
                let text = wire::string(&failure.text);
                self.chunk(request, chunk::ERROR, 6 + text.len());
                self.headers.extend((failure.errno as u32).to_be_bytes());
                self.headers.extend(u16::try_from(text.len()).expect("a string").to_be_bytes());
                self.headers.extend(text);
            }
            Err(failure) => self.simple(request, failure.errno as u32),
        }
    }

    /// Takes all queued replies. The caller keeps `grants` until the bytes have been sent.
    pub fn take(&mut self, grants: &mut Vec<MemoryGrant>) -> BufList {
        let (headers, mut batch, mut at) = (Buf::copy_from(&self.headers), BufList::new(), 0);
        for (end, data) in self.payloads.drain(..) {
            batch.push(headers.slice(at..end));
            batch.extend(data);
            at = end;
        }
        batch.push(headers.slice(at..));
        self.headers.clear();
        self.headers.shrink_to(16 << 10);
        grants.append(&mut self.grants);
        batch
    }

    fn simple(&mut self, request: &Request, errno: u32) {
        self.headers.extend(wire::SIMPLE_REPLY_MAGIC.to_be_bytes());
        self.headers.extend(errno.to_be_bytes());
        self.headers.extend(request.cookie.to_be_bytes());
    }

    fn chunk(&mut self, request: &Request, kind: u16, length_bytes: usize) {
        self.headers.extend(wire::STRUCTURED_REPLY_MAGIC.to_be_bytes());
        self.headers.extend(chunk::FLAG_DONE.to_be_bytes());
        self.headers.extend(kind.to_be_bytes());
        self.headers.extend(request.cookie.to_be_bytes());
        self.headers.extend(wire::length(length_bytes));
    }
}
