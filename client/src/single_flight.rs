//! Keeps a volume's threads from asking the masters the same thing at once.

use std::{sync::Arc, time::Duration};

use cairn_reactor::{Instant, now};
use parking_lot::Mutex;

/// A call holds the others back for no longer than this. Its task may be on a reactor that the
/// program has stopped driving, and then never learns the answer.
const EXCLUSIVE_FOR: Duration = Duration::from_secs(4);

/// When the call in flight began, if there is one. The call must be safe to repeat.
#[derive(Default)]
pub(crate) struct SingleFlight(Arc<Mutex<Option<Instant>>>);

/// Held while the call is in flight.
pub(crate) struct FlightGuard {
    latest: Arc<Mutex<Option<Instant>>>,
    pub began: Instant,
}

impl SingleFlight {
    /// The right to call, unless another task has it.
    pub fn try_begin(&self) -> Option<FlightGuard> {
        let (mut latest, began) = (self.0.lock(), now());
        if latest.is_some_and(|other| began - other < EXCLUSIVE_FOR) {
            return None;
        }
        *latest = Some(began);
        Some(FlightGuard { latest: self.0.clone(), began })
    }
}

impl Drop for FlightGuard {
    fn drop(&mut self) {
        self.latest.lock().take_if(|latest| *latest == self.began);
    }
}

#[cfg(test)]
mod tests {
    use cairn_reactor::{sim::Sim, sleep};

    use super::*;

    #[test]
    fn a_stalled_call_holds_the_others_back_only_for_a_while() {
        Sim::new(1).block_on(async {
            let flight = SingleFlight::default();
            let stalled = flight.try_begin().unwrap();
            sleep(EXCLUSIVE_FOR / 2).await;
            assert!(flight.try_begin().is_none());
            sleep(EXCLUSIVE_FOR / 2).await;
            let next = flight.try_begin().unwrap();
            drop(stalled);
            assert!(flight.try_begin().is_none());
            drop(next);
            assert!(flight.try_begin().is_some());
        });
    }
}
