//! Which failures of a disk request are transient, and when to retry.
//!
//! Any failure that reaches the caller can get the disk retired.

use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};

use super::file;
use crate::driver::{Command, DiskRequest};

const BACKOFF_FIRST: Duration = Duration::from_micros(100);
const BACKOFF_MAX: Duration = Duration::from_millis(100);
/// About a minute of backoff. A disk that fails for so long is of no use, whatever the cause.
const RETRIES_MAX: u32 = 600;

/// Counts the failures of one request.
#[derive(Default)]
pub(super) struct Retries(u32);

impl Retries {
    /// The pause before `request` is retried, or `None` if its failure with `code` is final.
    pub(super) fn next_backoff(&mut self, request: &DiskRequest, code: i32) -> Option<Duration> {
        if self.0 == RETRIES_MAX || !is_transient(request, code) {
            return None;
        }
        self.0 += 1;
        Some(BACKOFF_FIRST.saturating_mul(2u32.saturating_pow(self.0 - 1)).min(BACKOFF_MAX))
    }
}

fn is_transient(request: &DiskRequest, code: i32) -> bool {
    let DiskRequest { disk, command } = request;
    let syncs = matches!(command, Command::Flush | Command::Write { durable: true, .. });
    match code {
        // Nothing here cancels a disk request. io_uring does when it cannot start a kernel thread.
        libc::EINTR | libc::ECANCELED => true,
        // The page cache reports a failed write-back once and drops the pages, so there a second
        // sync would succeed without them.
        libc::EAGAIN | libc::ENOMEM | libc::ENOBUFS => {
            !syncs || fcntl_getfl(file::of(disk)).is_ok_and(|flags| flags.contains(OFlags::DIRECT))
        }
        _ => false,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::BufMut;
    use crate::driver::Descriptor;

    /// A file of 64 KiB that is opened as a disk, and whether that gave direct I/O.
    pub(in crate::os) fn scratch_disk() -> (Descriptor, bool) {
        let scratch = tempfile::NamedTempFile::new().unwrap();
        scratch.as_file().set_len(64 << 10).unwrap();
        let disk = file::open(scratch.path()).unwrap().0;
        let is_direct = fcntl_getfl(file::of(&disk)).unwrap().contains(OFlags::DIRECT);
        (disk, is_direct)
    }

    #[test]
    fn a_sync_is_repeated_only_if_the_page_cache_cannot_have_dropped_its_data() {
        let cached: Descriptor = Arc::new(tempfile::tempfile().unwrap());
        for (disk, is_direct) in [(cached, false), scratch_disk()] {
            let request = |command| DiskRequest { disk: disk.clone(), command };
            let write = |durable| {
                request(Command::Write { offset: 0, data: BufMut::zeroed(4096).into(), durable })
            };
            assert!(is_transient(&write(false), libc::ENOMEM));
            for sync in [write(true), request(Command::Flush)] {
                assert_eq!(is_transient(&sync, libc::ENOMEM), is_direct);
                assert!(is_transient(&sync, libc::ECANCELED));
                assert!(!is_transient(&sync, libc::EIO) && !is_transient(&sync, libc::ENOSPC));
            }
        }
    }

    #[test]
    fn retries_end_after_about_a_minute() {
        let (disk, mut retries) = (scratch_disk().0, Retries::default());
        let request = DiskRequest { disk, command: Command::Discard { offset: 0, len: 4096 } };
        let total: Duration =
            std::iter::from_fn(|| retries.next_backoff(&request, libc::EAGAIN)).sum();
        assert!((55..65).contains(&total.as_secs()), "{total:?}");
    }
}
