//! One thread's calls to the owners of a volume's segments. Each is retried until the owner answers
//! it, however long that takes.

use std::{cell::RefCell, collections::BTreeMap, pin::pin, rc::Rc, sync::Arc, time::Duration};

use cairn_fabric::{CallError, Fabric};
use cairn_protocol::{
    Endpoint, Epoch,
    control::Code::{Denied, NotFound},
    pb,
    wire::{Announce, Code, Request, ShowCapabilities, Target},
};
use cairn_reactor::{Buf, BufList, sleep, timeout};
use futures_util::{
    StreamExt, TryStreamExt,
    future::{Either, select},
    stream,
};

use crate::{
    Error, Result,
    io_stats::{QueueMeter, Stopwatch},
    metrics::count_retry,
    router::{Destination, RerouteReason, SegmentRouter},
    volume_state::VolumeState,
};

/// How many segments are sent a request without payload at once.
pub(crate) const SEGMENTS_AT_ONCE: usize = 64;
/// No longer than a request waits before it asks whether its segment has moved.
const SHOW_TIMEOUT: Duration = LOCATE_AFTER;
/// After this long without an answer, the masters are asked whether the segment has moved.
const LOCATE_AFTER: Duration = Duration::from_millis(500);
/// After this long without an answer, the request is sent again to the same owner. The wait doubles
/// each time, so that a read from very slow disks gets to its end.
const RESEND_FIRST_S: u32 = 5;
const RESEND_MAX_S: u32 = 20;
const BACKOFF_FIRST: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(250);

/// What to do about a call that failed.
#[derive(Debug, PartialEq, Eq)]
enum RetryDecision {
    RaiseEpoch(Epoch),
    ShowCapabilities,
    Retry(RerouteReason, &'static str),
    Fail(Code),
}

fn decide_retry(error: &CallError, sent: Epoch) -> RetryDecision {
    use RerouteReason::{Unreachable, Unserved};
    let refusal = match error {
        CallError::Unreachable => return RetryDecision::Retry(Unreachable, "unreachable"),
        CallError::TimedOut => return RetryDecision::Retry(Unserved, "timeout"),
        CallError::Refused(refusal) => refusal,
    };
    match refusal.code {
        Code::StaleEpoch if refusal.epoch > sent => RetryDecision::RaiseEpoch(refusal.epoch),
        Code::StaleEpoch | Code::NotOwner => RetryDecision::Retry(Unserved, "not_owner"),
        Code::Unauthorized => RetryDecision::ShowCapabilities,
        Code::Corrupt => RetryDecision::Retry(Unserved, "corrupt"),
        Code::Lost | Code::NoSpace | Code::Detached | Code::NoSuchSnapshot | Code::Invalid => {
            RetryDecision::Fail(refusal.code)
        }
        _ => RetryDecision::Retry(Unserved, "busy"),
    }
}

/// Calls the owners of one volume's segments, from one thread.
pub(crate) struct SegmentClient {
    pub volume: Arc<VolumeState>,
    pub fabric: Fabric,
    pub meter: Arc<QueueMeter>,
    routers: RefCell<BTreeMap<u32, Rc<SegmentRouter>>>,
}

impl SegmentClient {
    pub fn new(volume: Arc<VolumeState>, fabric: &Fabric) -> Self {
        let meter = volume.masters.io_stats.meter(volume.id, &volume.name);
        Self { volume, fabric: fabric.clone(), meter, routers: RefCell::default() }
    }

    pub fn router(&self, segment: u32) -> Rc<SegmentRouter> {
        let make = || Rc::new(SegmentRouter::new(self.volume.clone(), segment));
        self.routers.borrow_mut().entry(segment).or_insert_with(make).clone()
    }

    /// Returns once none of `segments` can take a change of an attachment before `attachment`.
    pub async fn announce(&self, segments: &[pb::SegmentRoute], attachment: Epoch) -> Result<()> {
        let tell = async |route: &pb::SegmentRoute| {
            let make = |target| (Announce { target, attachment }, BufList::default());
            let router = self.router(route.index);
            match self.call_owner(&router, Epoch::NONE, make, |(), _, _| Some(())).await {
                // The segment already has a later attachment, which blocks the earlier ones too.
                Err(Error::Detached) => {
                    self.volume.end(attachment);
                    Ok(())
                }
                result => result,
            }
        };
        stream::iter(segments).map(tell).buffer_unordered(SEGMENTS_AT_ONCE).try_collect().await
    }

    /// Sends what `make` gives until `accept` takes a reply or the refusal is final. Each attempt
    /// uses the newest route known at the time. A segment that has no owner is given one.
    pub async fn call_owner<R: Request, T>(
        &self,
        router: &Rc<SegmentRouter>,
        attachment: Epoch,
        make: impl Fn(Target) -> (R, BufList),
        accept: impl Fn(R::Reply, Buf, Destination) -> Option<T>,
    ) -> Result<T> {
        let (mut backoff, mut shown) = (BACKOFF_FIRST, false);
        let Self { volume, fabric, meter, .. } = self;
        let mut watch = Stopwatch::start(&volume.masters.io_stats, meter, &router.route, R::OP);
        let mut timeout_s = RESEND_FIRST_S;
        loop {
            volume.check(attachment)?;
            let Some(dest) = router.destination() else {
                watch.note_retry();
                router.wait_for_new_route(fabric, None, RerouteReason::Unowned).await;
                continue;
            };
            let mut call = {
                let (head, body) =
                    make(Target { timeout_s, ..Target::new(router.segment, dest.epoch) });
                fabric.call(dest.owner, &head, body, Duration::from_secs(timeout_s.into()))
            };
            let outcome = match timeout(LOCATE_AFTER, &mut call).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    timeout_s = (timeout_s * 2).min(RESEND_MAX_S);
                    let moved =
                        router.wait_for_new_route(fabric, Some(dest), RerouteReason::Unserved);
                    match select(&mut call, pin!(moved)).await {
                        Either::Left((outcome, _)) => outcome,
                        Either::Right(_) => {
                            count_retry("moved");
                            watch.note_retry();
                            continue;
                        }
                    }
                }
            };
            let decision = match outcome.map(|(head, body)| accept(head, body, dest)) {
                Ok(Some(value)) => {
                    watch.stop(dest.owner, call.timing(), false);
                    return Ok(value);
                }
                Ok(None) => RetryDecision::Retry(RerouteReason::Unserved, "corrupt"),
                Err(error) => decide_retry(&error, dest.epoch),
            };
            let again = std::mem::replace(&mut shown, decision == RetryDecision::ShowCapabilities);
            match decision {
                RetryDecision::ShowCapabilities => {
                    count_retry("capability");
                    watch.note_retry();
                    if !Box::pin(self.show_capabilities(dest.owner, again)).await? {
                        sleep(backoff).await;
                        backoff = (backoff * 2).min(BACKOFF_MAX);
                    }
                }
                RetryDecision::RaiseEpoch(epoch) => {
                    count_retry("stale_epoch");
                    watch.note_retry();
                    router.route.raise(epoch);
                }
                RetryDecision::Retry(reason, cause) => {
                    count_retry(cause);
                    let failed = !matches!(cause, "not_owner" | "busy");
                    watch.note_failed_attempt(dest.owner, failed, call.timing());
                    if attachment != Epoch::NONE && fabric.is_cut_off(dest.owner) {
                        router.report_partitioned(dest.owner);
                    }
                    // The known owner is tried again whatever the masters do: they may be away.
                    let moved = router.wait_for_new_route(fabric, Some(dest), reason);
                    select(pin!(moved), pin!(sleep(backoff))).await;
                    backoff = (backoff * 2).min(BACKOFF_MAX);
                }
                RetryDecision::Fail(code) => {
                    watch.stop(dest.owner, call.timing(), true);
                    return Err(self.failure(code, attachment));
                }
            }
        }
    }

    /// Shows the capabilities after an `Unauthorized` refusal, and returns whether to retry at
    /// once. `again` means that showing them did not help last time.
    async fn show_capabilities(&self, to: Endpoint, again: bool) -> Result<bool> {
        let body = self.volume.capabilities.to_show().into();
        match self.fabric.call(to, &ShowCapabilities::default(), body, SHOW_TIMEOUT).await {
            Ok(_) if !again => return Ok(true),
            Ok(_) => {}
            Err(CallError::Refused(refusal)) if refusal.code == Code::Unauthorized => {}
            Err(_) => return Ok(false),
        }
        match self.volume.renew_capability().await {
            Err(error) if matches!(error.code(), Some(Denied | NotFound)) => {
                Err(self.volume.convert_error(error))
            }
            _ => Ok(false),
        }
    }

    fn failure(&self, code: Code, attachment: Epoch) -> Error {
        match code {
            Code::Lost => Error::Lost,
            Code::NoSpace => Error::NoSpace,
            Code::NoSuchSnapshot => Error::NoSuchSnapshot(self.volume.name.clone()),
            Code::Detached => {
                self.volume.end(attachment);
                Error::Detached
            }
            _ => Error::Invalid(format!("a BlockServer refused the request: {code}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use cairn_protocol::wire::Refusal;

    use super::*;

    #[test]
    fn only_a_newer_epoch_is_retried_at_once() {
        for (refusal, decision) in [
            (Refusal::stale(Epoch(6)), RetryDecision::RaiseEpoch(Epoch(6))),
            (Refusal::stale(Epoch(5)), RetryDecision::Retry(RerouteReason::Unserved, "not_owner")),
            (Code::DiskError.into(), RetryDecision::Retry(RerouteReason::Unserved, "busy")),
            (Code::Lost.into(), RetryDecision::Fail(Code::Lost)),
        ] {
            assert_eq!(decide_retry(&CallError::Refused(refusal), Epoch(5)), decision);
        }
    }
}
