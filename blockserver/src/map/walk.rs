//! Goes through the pages of an index in order, and reads those that are paged out in large batches.
//! They do not enter the cache, so a walk evicts nothing.

use std::{
    collections::BTreeMap,
    ops::{Deref, Range},
    time::Duration,
};

use cairn_protocol::wire::{Class, Priority};
use cairn_reactor::{timeout, yield_now};
use futures_util::future::try_join_all;

use super::stored;
use crate::{
    chunks::{BackgroundError, ChunkClient},
    index::{Entry, Index, Page, PageAddress, codec},
    meta::Closed,
    metrics,
};

const BATCH_BYTES: u32 = 1 << 20;
const BATCH_PAGES: usize = 256;
const BATCH_READS: usize = 16;
/// Reading over this many unwanted bytes costs less than a second request.
const SKIP_MAX_BYTES: u32 = 16 << 10;
/// A walk must not keep GC's permit for as long as a disk is down.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// Other tasks run after this much of the index has been visited.
const BYTES_PER_YIELD: usize = 128 << 10;

fn end_bytes(at: PageAddress) -> u32 {
    at.offset_bytes.saturating_add(at.length_bytes)
}

fn are_close(a: PageAddress, b: PageAddress) -> bool {
    let gap_bytes = b.offset_bytes.checked_sub(end_bytes(a));
    a.chunk == b.chunk && gap_bytes.is_some_and(|bytes| bytes <= SKIP_MAX_BYTES)
}

/// A stored page of an index with this many `slots`, or [`Page::lost`].
pub async fn read_page(
    chunks: &ChunkClient,
    (number, at): (u32, PageAddress),
    slots: usize,
    priority: Priority,
) -> Result<Page, Closed> {
    let bytes = stored::read(chunks, at, priority).await?;
    metrics::INDEX_PAGE_READS.inc();
    Ok(bytes.and_then(|it| codec::decode_page(&it, number, slots)).unwrap_or_else(Page::lost))
}

/// Each read has its own timeout, since a batch of lost pages takes long to give up on.
async fn in_time<T>(read: impl Future<Output = Result<T, Closed>>) -> Result<T, BackgroundError> {
    Ok(timeout(READ_TIMEOUT, read).await.or(Err(BackgroundError::Failed))??)
}

/// As [`read_page`], for pages that lie close together, in order.
async fn read_pages(
    chunks: &ChunkClient,
    pages: &[(u32, PageAddress)],
    slots: usize,
    priority: Priority,
) -> Result<Vec<Page>, BackgroundError> {
    let (first, last) = (pages[0].1, pages[pages.len() - 1].1);
    let span = PageAddress { length_bytes: end_bytes(last) - first.offset_bytes, ..first };
    let bytes =
        if pages.len() > 1 { in_time(stored::read(chunks, span, priority)).await? } else { None };
    let mut read = Vec::new();
    for &(number, at) in pages {
        let within = (at.offset_bytes - first.offset_bytes) as usize;
        let part = bytes.as_ref().and_then(|it| it[within..].get(..at.length_bytes as usize));
        read.push(match part.and_then(|part| codec::decode_page(part, number, slots)) {
            Some(page) => {
                metrics::INDEX_PAGE_READS.inc();
                page
            }
            // One lost unit must not cost the other pages.
            None => in_time(read_page(chunks, (number, at), slots, priority)).await?,
        });
    }
    Ok(read)
}

/// A position among the pages, and the stored pages that have been read ahead of it.
pub struct PageWalk<'a> {
    chunks: &'a ChunkClient,
    numbers: Range<u32>,
    priority: Priority,
    ahead: BTreeMap<u32, (PageAddress, Page)>,
    visited_bytes: usize,
}

impl<'a> PageWalk<'a> {
    pub fn new(chunks: &'a ChunkClient, numbers: Range<u32>, priority: Priority) -> Self {
        Self { chunks, numbers, priority, ahead: BTreeMap::new(), visited_bytes: 0 }
    }

    /// Over all pages, at the priority of GC.
    pub fn background(chunks: &'a ChunkClient) -> Self {
        Self::new(chunks, 0..u32::MAX, Class::Gc.into())
    }

    /// The next page's number, with its stored copy if it is paged out and `wanted`. That holds
    /// until the caller next waits. The index is asked for afresh each time, so it may change
    /// meanwhile. After a failure, the walk can go on from the same page.
    pub async fn next<I: Deref<Target = Index>>(
        &mut self,
        index: impl Fn() -> I,
        wanted: impl Fn(u32, &Entry) -> bool,
    ) -> Result<Option<(u32, Option<Page>)>, BackgroundError> {
        if self.visited_bytes >= BYTES_PER_YIELD {
            self.visited_bytes = 0;
            yield_now().await;
        }
        loop {
            let (batch, slots) = {
                let index = index();
                let Some((number, entry)) = index.pages.entries(self.numbers.clone()).next() else {
                    return Ok(None);
                };
                let needed = entry.paged_out().filter(|_| wanted(number, entry));
                let read = self.ahead.remove(&number).filter(|(at, _)| Some(*at) == needed);
                if needed.is_none() || read.is_some() {
                    self.numbers.start = number + 1;
                    self.visited_bytes += entry.totals().memory_bytes
                        + needed.map_or(0, |at| at.length_bytes as usize);
                    return Ok(Some((number, read.map(|(_, page)| page))));
                }
                (self.next_batch(&index, &wanted), index.slot_count())
            };
            let spans = batch.chunk_by(|a, b| are_close(a.1, b.1));
            let reads = spans.map(|span| read_pages(self.chunks, span, slots, self.priority));
            let pages = try_join_all(reads).await?.into_iter().flatten();
            let pages = batch.into_iter().zip(pages);
            self.ahead = pages.map(|((number, at), page)| (number, (at, page))).collect();
        }
    }

    /// The pages to read next, by their addresses.
    fn next_batch(
        &self,
        index: &Index,
        wanted: impl Fn(u32, &Entry) -> bool,
    ) -> Vec<(u32, PageAddress)> {
        let entries = index.pages.entries(self.numbers.clone()).take(BATCH_PAGES);
        let entries = entries.filter(|&(number, entry)| wanted(number, entry));
        let (mut batch, mut bytes, mut reads) = (Vec::<(u32, PageAddress)>::new(), 0u32, 0);
        for (number, at) in entries.filter_map(|(number, it)| Some((number, it.paged_out()?))) {
            let before = batch.iter().rfind(|(_, other)| other.chunk == at.chunk);
            reads += usize::from(before.is_none_or(|&(_, other)| !are_close(other, at)));
            bytes = bytes.saturating_add(at.length_bytes);
            batch.push((number, at));
            if bytes >= BATCH_BYTES || reads >= BATCH_READS {
                break;
            }
        }
        batch.sort_unstable_by_key(|(_, at)| (at.chunk, at.offset_bytes));
        batch
    }
}
