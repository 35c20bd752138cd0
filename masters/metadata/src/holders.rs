//! Which processes send heartbeats under each holder's name.
//!
//! Silence never ends an attachment. It only lets a holder reattach its own volumes after a restart
//! elsewhere, when it cannot prove that its earlier process has ended.

use std::{collections::BTreeMap, time::Duration};

use crate::failure::{ApiResult, Code, refuse};

const PROCESSES_MAX: usize = 1 << 16;
/// A heartbeat this long after another process's first is not merely late: both processes run.
const OVERLAP_MIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct HeardTimes {
    first: Duration,
    last: Duration,
    /// The process has run alongside an earlier process of its name, so it is not a restart.
    is_duplicate: bool,
}

/// The holders' processes, by name and instance. The instance is 0 if a request gives none.
#[derive(Default)]
pub struct HolderTracker(BTreeMap<(String, u64), HeardTimes>);

impl HolderTracker {
    pub fn hear(&mut self, name: &str, instance: u64, now: Duration) -> ApiResult<()> {
        let key = (name.to_owned(), instance);
        if self.0.len() >= PROCESSES_MAX && !self.0.contains_key(&key) {
            let message = format!("the masters already serve {PROCESSES_MAX} clients");
            return refuse(Code::Unavailable, message);
        }
        let new = HeardTimes { first: now, last: now, is_duplicate: false };
        let own = self.0.entry(key).or_insert(new);
        own.last = now;
        let rank = (own.first, instance);
        let named = self.0.range_mut((name.to_owned(), 1)..=(name.to_owned(), u64::MAX));
        for (&(_, other), heard) in named.filter(|_| instance != 0) {
            heard.is_duplicate |= (heard.first, other) > rank && now >= heard.first + OVERLAP_MIN;
        }
        Ok(())
    }

    pub fn forget_until(&mut self, time: Duration) {
        self.0.retain(|_, heard| heard.last > time);
    }

    fn named(&self, name: &str) -> impl Iterator<Item = (u64, HeardTimes)> {
        let named = self.0.range((name.to_owned(), 0)..=(name.to_owned(), u64::MAX));
        named.map(|(&(_, instance), &heard)| (instance, heard))
    }

    /// When the process was last heard. With `instance` 0, any process of that name counts.
    pub fn last_heard(&self, name: &str, instance: u64) -> Option<Duration> {
        let matching = self.named(name).filter(|&(other, _)| instance == 0 || other == instance);
        matching.map(|(_, heard)| heard.last).max()
    }

    /// Whether the process has run alongside an earlier process of its name. With `instance` 0,
    /// whether any process of that name has.
    pub fn is_duplicate(&self, name: &str, instance: u64) -> bool {
        self.named(name).any(|(other, it)| (instance == 0 || other == instance) && it.is_duplicate)
    }

    /// Whether several processes of the name are heard at present.
    pub fn has_several(&self, name: &str) -> bool {
        self.named(name).filter(|&(instance, _)| instance != 0).count() > 1
    }

    /// Whether the process `old` has been heard well after the process `new` first was.
    pub fn overlap(&self, old: (&str, u64), new: (&str, u64)) -> bool {
        let first = self.0.get(&(new.0.to_owned(), new.1)).map(|heard| heard.first);
        let times = self.last_heard(old.0, old.1).zip(first);
        times.is_some_and(|(last, first)| last >= first + OVERLAP_MIN)
    }
}
