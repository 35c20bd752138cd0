//! Retries one request until a segment's owner answers it, however long that takes.

use std::{pin::pin, rc::Rc, time::Duration};

use cairn_fabric::CallError;
use cairn_protocol::{
    Epoch,
    wire::{Code, Request, Target},
};
use cairn_reactor::{Buf, BufList, sleep, timeout};
use futures_util::future::{Either, select};

use crate::{
    Error, Queue,
    experience::Stopwatch,
    link::{Link, Trouble, Way},
    metrics::count_retry,
};

/// After this long without an answer, the masters are asked whether the segment has moved.
const SUSPICION: Duration = Duration::from_millis(500);
/// After this long without an answer, the request is sent again to the same owner. The wait doubles
/// each time, so that a read from very slow disks gets to its end.
const RESEND_FIRST_S: u32 = 5;
const RESEND_MAX_S: u32 = 20;
const BACKOFF_FIRST: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(250);

/// What to do about a call that failed.
#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Raise(Epoch),
    Show,
    Retry(Trouble, &'static str),
    Fail(Code),
}

fn judge(error: &CallError, sent: Epoch) -> Verdict {
    let refusal = match error {
        CallError::Unreachable => return Verdict::Retry(Trouble::Unreachable, "unreachable"),
        CallError::TimedOut => return Verdict::Retry(Trouble::Unserved, "timeout"),
        CallError::Refused(refusal) => refusal,
    };
    match refusal.code {
        Code::StaleEpoch if refusal.epoch > sent => Verdict::Raise(refusal.epoch),
        Code::StaleEpoch | Code::NotOwner => Verdict::Retry(Trouble::Unserved, "not_owner"),
        Code::Unauthorized => Verdict::Show,
        Code::Corrupt => Verdict::Retry(Trouble::Unserved, "corrupt"),
        Code::Lost | Code::NoSpace | Code::Detached | Code::NoSuchSnapshot | Code::Invalid => {
            Verdict::Fail(refusal.code)
        }
        _ => Verdict::Retry(Trouble::Unserved, "busy"),
    }
}

impl Queue {
    /// Sends what `make` gives until `accept` takes a reply or the refusal is final. Each attempt
    /// uses the newest route known at the time. A segment that has no owner is given one.
    pub(crate) async fn exchange<R: Request, T>(
        &self,
        link: &Rc<Link>,
        attachment: Epoch,
        make: impl Fn(Target) -> (R, BufList),
        accept: impl Fn(R::Reply, Buf, Way) -> Option<T>,
    ) -> Result<T, Error> {
        let (mut backoff, mut shown) = (BACKOFF_FIRST, false);
        let mut watch = Stopwatch::start(self, link, R::OP);
        let fabric = &self.0.fabric;
        let mut patience_s = RESEND_FIRST_S;
        loop {
            self.volume().0.check(attachment)?;
            let Some(way) = link.way() else {
                watch.detour();
                link.moved(fabric, None, Trouble::Unowned).await;
                continue;
            };
            let mut call = {
                let (head, body) =
                    make(Target { patience_s, ..Target::new(link.segment, way.epoch) });
                fabric.call(way.owner, &head, body, Duration::from_secs(patience_s.into()))
            };
            let outcome = match timeout(SUSPICION, &mut call).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    patience_s = (patience_s * 2).min(RESEND_MAX_S);
                    let moved = link.moved(fabric, Some(way), Trouble::Unserved);
                    match select(&mut call, pin!(moved)).await {
                        Either::Left((outcome, _)) => outcome,
                        Either::Right(_) => {
                            count_retry("moved");
                            watch.detour();
                            continue;
                        }
                    }
                }
            };
            let verdict = match outcome.map(|(head, body)| accept(head, body, way)) {
                Ok(Some(value)) => {
                    watch.stop(way, call.timing(), false);
                    return Ok(value);
                }
                Ok(None) => Verdict::Retry(Trouble::Unserved, "corrupt"),
                Err(error) => judge(&error, way.epoch),
            };
            let again = std::mem::replace(&mut shown, verdict == Verdict::Show);
            match verdict {
                Verdict::Show => {
                    count_retry("capability");
                    watch.detour();
                    if !Box::pin(self.show_capabilities(way.owner, again)).await? {
                        sleep(backoff).await;
                        backoff = (backoff * 2).min(BACKOFF_MAX);
                    }
                }
                Verdict::Raise(epoch) => {
                    count_retry("stale_epoch");
                    watch.detour();
                    link.route.raise(epoch);
                }
                Verdict::Retry(trouble, cause) => {
                    count_retry(cause);
                    watch.setback(way, !matches!(cause, "not_owner" | "busy"), call.timing());
                    if attachment != Epoch::NONE && fabric.is_cut_off(way.owner) {
                        link.give_up_on(way.owner);
                    }
                    // The known owner is tried again whatever the masters do: they may be away.
                    let moved = link.moved(fabric, Some(way), trouble);
                    select(pin!(moved), pin!(sleep(backoff))).await;
                    backoff = (backoff * 2).min(BACKOFF_MAX);
                }
                Verdict::Fail(code) => {
                    watch.stop(way, call.timing(), true);
                    return Err(self.failure(code, attachment));
                }
            }
        }
    }

    fn failure(&self, code: Code, attachment: Epoch) -> Error {
        match code {
            Code::Lost => Error::Lost,
            Code::NoSpace => Error::NoSpace,
            Code::NoSuchSnapshot => Error::NoSuchSnapshot(self.volume().name().to_owned()),
            Code::Detached => {
                self.volume().0.end(attachment);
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
        for (refusal, verdict) in [
            (Refusal::stale(Epoch(6)), Verdict::Raise(Epoch(6))),
            (Refusal::stale(Epoch(5)), Verdict::Retry(Trouble::Unserved, "not_owner")),
            (Code::DiskError.into(), Verdict::Retry(Trouble::Unserved, "busy")),
            (Code::Lost.into(), Verdict::Fail(Code::Lost)),
        ] {
            assert_eq!(judge(&CallError::Refused(refusal), Epoch(5)), verdict);
        }
    }
}
