//! The latencies and complaints reported to one leader, and which servers are slow. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::pb::RequestStats;

use crate::Settings;

/// Stats are kept for one to two periods.
const PERIOD: Duration = Duration::from_secs(30);
const ROWS_MAX: usize = 1 << 16;
/// One stall makes many requests slow, but shows in at most two heartbeats.
const HEARTBEATS_MIN: usize = 3;
/// The fewest calls on which a ChunkServer can be found slow.
const CALLS_MIN: u64 = 8;
/// A ChunkServer is slow only if it takes this many times as long as the median.
const SLOW_FACTOR: u64 = 4;

/// I/O stats by key, for the current period and the previous one.
pub struct RecentStats<K> {
    rows: BTreeMap<K, [RequestStats; 2]>,
    began: [Duration; 2],
}

impl<K: Ord> RecentStats<K> {
    pub fn new(now: Duration) -> Self {
        Self { rows: BTreeMap::new(), began: [now; 2] }
    }

    pub fn add(&mut self, key: K, stats: &RequestStats) {
        if self.rows.len() < ROWS_MAX || self.rows.contains_key(&key) {
            self.rows.entry(key).or_default()[0].add(stats);
        }
    }

    pub fn expire(&mut self, now: Duration) {
        if now >= self.began[0] + PERIOD {
            self.began = [now, self.began[0]];
            self.rows.retain(|_, [present, last]| {
                *last = std::mem::take(present);
                last.requests() > 0
            });
        }
    }

    pub fn since(&self) -> Duration {
        self.began[1]
    }

    pub fn rows(&self) -> impl Iterator<Item = (&K, RequestStats)> {
        self.rows.iter().map(|(key, [present, last])| {
            let mut both = present.clone();
            both.add(last);
            (key, both)
        })
    }
}

/// By BlockServer and client: when each complaint came, and how many requests it was about.
#[derive(Default)]
pub struct Complaints(BTreeMap<String, BTreeMap<String, Vec<(Duration, u64)>>>);

impl Complaints {
    pub fn hear(&mut self, node: &str, client: &str, requests: u64, now: Duration) {
        let heard =
            self.0.entry(node.to_owned()).or_default().entry(client.to_owned()).or_default();
        match heard.last_mut() {
            // A heartbeat that is repeated, or a flood of them, counts as one.
            Some((at, count)) if now < *at + Duration::from_millis(500) => {
                *count = requests.max(*count);
            }
            _ => heard.push((now, requests)),
        }
    }

    /// Forgets old complaints, and all complaints against a node for which `counts` is false.
    pub fn expire(&mut self, window: Duration, now: Duration, counts: impl Fn(&str) -> bool) {
        self.0.retain(|node, clients| {
            clients.retain(|_, heard| {
                heard.retain(|&(at, _)| now < at + window);
                !heard.is_empty()
            });
            counts(node) && !clients.is_empty()
        });
    }

    /// Whether any client has complained of a BlockServer more than once.
    pub fn has_complaints(&self, node: &str) -> bool {
        self.0.get(node).is_some_and(|clients| clients.values().any(|heard| heard.len() > 1))
    }

    /// The BlockServers that enough clients keep complaining of, with those clients.
    pub fn offenders(&self, settings: &Settings) -> BTreeMap<&str, BTreeSet<String>> {
        let keeps_complaining = |heard: &[(Duration, u64)]| {
            let requests = heard.iter().map(|&(_, count)| count).fold(0, u64::saturating_add);
            heard.len() >= HEARTBEATS_MIN && requests >= settings.blacklist_ios
        };
        let all = self.0.iter().map(|(node, clients)| {
            let complainers = clients.iter().filter(|(_, heard)| keeps_complaining(heard));
            (node.as_str(), complainers.map(|(client, _)| client.clone()).collect::<BTreeSet<_>>())
        });
        all.filter(|(_, complainers)| complainers.len() >= settings.blacklist_clients).collect()
    }
}

/// The ChunkServers that are slower than `floor` and far slower than most, each with its median
/// latency and the overall median in microseconds. If all are slow, the cause is the load, and
/// avoiding some would make it worse.
pub fn slow_servers<K>(served: &BTreeMap<K, RequestStats>, floor: Duration) -> Vec<(&K, u64, u64)> {
    let sampled = served.iter().filter(|(_, stats)| stats.requests() >= CALLS_MIN);
    let mut medians: Vec<_> = sampled.map(|(key, stats)| (key, stats.percentile_us(500))).collect();
    medians.sort_by_key(|&(_, us)| us);
    let Some(&(_, usual_us)) = medians.get(medians.len() / 2) else { return Vec::new() };
    let is_slow =
        |us: u64| Duration::from_micros(us) >= floor && us > usual_us.saturating_mul(SLOW_FACTOR);
    medians.retain(|&(_, us)| is_slow(us));
    medians.into_iter().map(|(key, us)| (key, us, usual_us)).collect()
}

#[cfg(test)]
pub mod tests {
    use cairn_protocol::stats::{Meter, Stage, Timing};

    use super::*;

    /// The stats of requests that each took `each_ms`.
    pub fn uniform_stats(requests: u64, each_ms: u64) -> RequestStats {
        let (meter, mut timing) = (Meter::default(), Timing::default());
        timing.set(Stage::Server, Duration::from_millis(each_ms));
        for _ in 0..requests {
            meter.record(timing, false, Duration::from_millis(100));
        }
        meter.take().unwrap()
    }

    #[test]
    fn a_chunkserver_is_slow_only_beside_quick_ones() {
        for (servers, slow) in [
            (&[(9, 1), (9, 1), (9, 50)][..], &[2][..]),
            (&[(9, 1), (9, 1), (9, 15)], &[]),
            (&[(9, 1), (9, 1), (7, 50)], &[]),
            (&[(9, 1), (9, 50)], &[]),
            (&[(9, 1), (9, 50), (9, 50)], &[]),
            (&[(9, 30), (9, 30), (9, 90)], &[]),
            (&[(9, 40), (9, 1), (9, 1), (9, 2), (9, 900)], &[0, 4]),
            (&[], &[]),
        ] {
            let served = servers.iter().map(|&(n, ms)| uniform_stats(n, ms)).enumerate().collect();
            let found = slow_servers(&served, Duration::from_millis(20));
            assert!(found.iter().map(|(key, ..)| *key).eq(slow), "{servers:?}");
        }
    }

    #[test]
    fn an_offender_needs_repeated_complaints_from_several_clients() {
        // Clients, heartbeats per client, milliseconds between heartbeats, and requests in each.
        for (clients, heartbeats, apart_ms, requests, offenders) in [
            (3, 3, 1000, 2, true),
            (2, 9, 1000, u64::MAX, false),
            (9, 2, 1000, 1000, false),
            (3, 9, 10, 1000, false),
            (3, 3, 1000, 1, false),
            (3, 3, 20_000, 1000, false),
        ] {
            let (mut complaints, settings) = (Complaints::default(), Settings::default());
            for now in (0..heartbeats).map(|nth| Duration::from_millis(nth * apart_ms)) {
                (0..clients).for_each(|nth| complaints.hear("b", &nth.to_string(), requests, now));
                complaints.expire(settings.blacklist_window, now, |_| true);
            }
            assert_eq!(complaints.offenders(&settings).len(), usize::from(offenders));
        }
    }

    #[test]
    fn stats_last_for_two_periods() {
        let mut recent = RecentStats::new(Duration::ZERO);
        recent.add("a", &uniform_stats(2, 1));
        recent.expire(PERIOD);
        recent.add("a", &uniform_stats(3, 1));
        for (periods, requests) in [(1, Some(5)), (2, Some(3)), (3, None)] {
            recent.expire(PERIOD * periods);
            assert_eq!(recent.rows().next().map(|(_, stats)| stats.requests()), requests);
        }
    }
}
