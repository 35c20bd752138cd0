//! The adaptive limit on repair to and from one disk while its node serves clients.
//!
//! While repair uses the disk, the throttle times clients' requests in short windows. In one window
//! of eight, repair is held to its minimum rate, which gives the baseline latency. In the others
//! the rate rises until requests take notably longer than the baseline, and then falls.

use std::cell::RefCell;
use std::time::Duration;

use cairn_protocol::wire::{Class, REPAIR_RATE_STEP_BYTES};
use cairn_reactor::{Instant, now};

use crate::pace::Clock;
use crate::schedule::Direction;

const WINDOW: Duration = Duration::from_millis(250);
const WINDOWS_BETWEEN_BASELINES: u8 = 7;
/// After so long without repair, timing stops and the rates start over.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// A window with fewer requests than this is ignored.
const SAMPLES_MIN: u32 = 4;
/// An added delay that is too small to matter in a client's round trip.
const NEGLIGIBLE: Duration = Duration::from_micros(50);

/// The minimum rate of a kind of repair, and how much longer it may make clients' requests take.
struct Terms {
    least_bytes_per_second: u64,
    delay_percent: u32,
}

/// For ordinary repair, and for a chunk that is down to one copy.
const TERMS: [Terms; 2] = [
    Terms { least_bytes_per_second: REPAIR_RATE_STEP_BYTES, delay_percent: 25 },
    Terms { least_bytes_per_second: 3 * REPAIR_RATE_STEP_BYTES, delay_percent: 150 },
];

fn terms_of(class: Class) -> usize {
    usize::from(class == Class::LastCopy)
}

/// Exists while repair is active. Latencies are by direction, and rates and limiters by policy.
struct Spell {
    last_repair: Instant,
    window_began: Instant,
    latencies: [(Duration, u32); 2],
    baselines: [Option<Duration>; 2],
    /// 0 in a window that measures the baselines.
    windows_left: u8,
    bytes_per_second: [u64; 2],
    clocks: [Clock; 2],
}

impl Spell {
    fn new(at: Instant) -> Self {
        Self {
            last_repair: at,
            window_began: at,
            latencies: Default::default(),
            baselines: [None; 2],
            windows_left: 0,
            bytes_per_second: TERMS.map(|terms| terms.least_bytes_per_second),
            clocks: Default::default(),
        }
    }

    fn end_window(&mut self, most_bytes_per_second: u64) {
        let means = std::mem::take(&mut self.latencies)
            .map(|(sum, count)| (count >= SAMPLES_MIN).then(|| sum / count));
        if self.windows_left == 0 {
            for (baseline, mean) in self.baselines.iter_mut().zip(means) {
                *baseline = mean.map(|mean| (mean + baseline.unwrap_or(mean)) / 2).or(*baseline);
            }
            self.windows_left = WINDOWS_BETWEEN_BASELINES;
            return;
        }
        let compared = || means.iter().zip(self.baselines).filter_map(|(a, b)| Some(((*a)?, b)));
        if compared().any(|(_, baseline)| baseline.is_none()) {
            self.windows_left = 0;
            return;
        }
        for (rate, terms) in self.bytes_per_second.iter_mut().zip(&TERMS) {
            let limit = |baseline| baseline * (100 + terms.delay_percent) / 100 + NEGLIGIBLE;
            let hurts = compared().any(|(mean, baseline)| Some(mean) > baseline.map(limit));
            let next = if hurts { *rate * 3 / 4 } else { *rate * 5 / 4 };
            *rate = next.min(most_bytes_per_second).max(terms.least_bytes_per_second);
        }
        self.windows_left -= 1;
    }
}

/// One disk's repair rate, adapted to its clients' latency.
#[derive(Default)]
pub(crate) struct Allowance {
    most_bytes_per_second: u64,
    spell: RefCell<Option<Spell>>,
}

impl Allowance {
    pub fn new(most_bytes_per_second: u64) -> Self {
        Self { most_bytes_per_second, spell: RefCell::default() }
    }

    /// The start time of a client's request, if it is to be timed. Without repair no clock is read.
    pub fn begin_request(&self) -> Option<Instant> {
        self.spell.borrow().is_some().then(now)
    }

    pub fn end_request(&self, direction: Direction, began: Instant) {
        let (at, spell) = (now(), &mut *self.spell.borrow_mut());
        spell.take_if(|spell| at.duration_since(spell.last_repair) > IDLE_AFTER);
        if let Some(spell) = spell {
            let (sum, count) = &mut spell.latencies[direction as usize];
            (*sum, *count) = (*sum + at.duration_since(began), *count + 1);
        }
    }

    /// The current rate for `class`. Calling this counts as repair activity.
    pub fn bytes_per_second(&self, class: Class) -> u64 {
        self.with_spell(class, |_, rate| rate)
    }

    /// Reserves `bytes` of this disk's rate, and returns when they may be fetched.
    pub fn turn(&self, class: Class, bytes: u32) -> Instant {
        self.with_spell(class, |spell, rate| spell.clocks[terms_of(class)].turn(bytes, rate))
    }

    fn with_spell<T>(&self, class: Class, work: impl FnOnce(&mut Spell, u64) -> T) -> T {
        let (at, spell) = (now(), &mut *self.spell.borrow_mut());
        spell.take_if(|spell| at.duration_since(spell.last_repair) > IDLE_AFTER);
        let spell = spell.get_or_insert_with(|| Spell::new(at));
        spell.last_repair = at;
        if at.duration_since(spell.window_began) >= WINDOW {
            spell.end_window(self.most_bytes_per_second);
            spell.window_began = at;
        }
        let rate = match spell.windows_left {
            0 => TERMS[terms_of(class)].least_bytes_per_second,
            _ => spell.bytes_per_second[terms_of(class)],
        };
        work(spell, rate)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use cairn_protocol::wire::Priority;
    use cairn_reactor::sync::Semaphore;
    use cairn_reactor::{sim::Sim, sleep, sleep_until, spawn};

    use super::*;
    use crate::schedule::Scheduler;

    const PIECE_BYTES: u32 = 512 << 10;
    const SECONDS: u32 = 20;

    /// Returns the MiB/s of repair, and the requests of four clients that never pause. The device
    /// serves `parallelism` requests at once, each at 500 MB/s.
    fn run(channels: usize, class: Option<Class>) -> (u32, u32) {
        Sim::new(1).block_on(async {
            let (scheduler, device) =
                (Scheduler::new(1 << 20, 400 << 20), Semaphore::new(channels));
            let counts = Rc::new([Cell::new(0), Cell::new(0)]);
            for class in [Class::Foreground; 4].into_iter().chain(class) {
                let (scheduler, device, counts) =
                    (scheduler.clone(), device.clone(), counts.clone());
                let is_repair = class != Class::Foreground;
                let bytes = if is_repair { PIECE_BYTES } else { 32 << 10 };
                spawn(async move {
                    loop {
                        if is_repair {
                            sleep_until(scheduler.allowance.turn(class, bytes)).await;
                        }
                        let priority = Priority::from(class);
                        let _turn = scheduler.turn(Direction::Read, priority, bytes).await;
                        let _device = device.acquire(1).await;
                        sleep(Duration::from_nanos(u64::from(bytes) * 2 + 200_000)).await;
                        counts[usize::from(is_repair)].update(|count| count + 1);
                    }
                });
            }
            sleep(Duration::from_secs(SECONDS.into())).await;
            (counts[1].get() / 2 / SECONDS, counts[0].get())
        })
    }

    #[test]
    fn repair_takes_what_clients_do_not_notice() {
        let (alone, (rate, requests)) = (run(8, None).1, run(8, Some(Class::Repair)));
        assert!(rate > 250 && requests * 100 > alone * 99, "{rate}, {requests} of {alone}");
    }

    #[test]
    fn repair_yields_on_a_saturated_disk_but_less_for_a_last_copy() {
        let [(_, alone), ordinary, last] =
            [None, Some(Class::Repair), Some(Class::LastCopy)].map(|class| run(1, class));
        let shown = format!("{ordinary:?} and {last:?} against {alone}");
        assert!(ordinary.0 > 48 && ordinary.1 * 100 > alone * 70, "{shown}");
        assert!(last.0 > ordinary.0 * 3 / 2 && last.1 * 100 > alone * 33, "{shown}");
    }
}
