//! Refusing a request because a disk's queue is full, or because USSFS has failed it.

use cairn_protocol::wire::{Code, Refusal};
use cairn_reactor::sync::{Permit, Semaphore};
use cairn_ussfs::Error;

use crate::metrics;

/// The least that a request is charged, which bounds the number of requests as well as their bytes.
pub(crate) const REQUEST_MIN_BYTES: usize = 4096;

pub(crate) fn admit(budget: &Semaphore, count: usize) -> Result<Permit, Refusal> {
    budget.try_acquire(count).ok_or_else(|| {
        metrics::BUSY.inc();
        Code::Busy.into()
    })
}

pub(crate) fn refusal(error: Error) -> Refusal {
    match error {
        Error::StaleEpoch(epoch) => Refusal::stale(epoch),
        Error::Invalid => Code::Invalid.into(),
        Error::NoSuchChunk => Code::NoSuchChunk.into(),
        Error::Closed => Code::Closed.into(),
        Error::OutOfOrder => Code::OutOfOrder.into(),
        Error::NoSpace => Code::NoSpace.into(),
        Error::Unreadable | Error::Retired => Code::DiskError.into(),
    }
}
