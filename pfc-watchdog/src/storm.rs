//! Whether a series of readings shows a storm. No I/O and no clock.

use std::time::Duration;

use crate::Config;
use crate::counters::{Reading, WHOLE_PORT, increase};

/// How much a port was paused between two readings. The highest value of any priority counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum PauseRate {
    /// The counters are missing, or were reset.
    Unknown,
    Zero,
    Mild,
    Pressure,
}

fn pause_rate(before: &Reading, after: &Reading, span: Duration, config: &Config) -> PauseRate {
    let counts = |priority| priority == WHOLE_PORT || config.priority.is_none_or(|p| p == priority);
    let rates = after.iter().filter(|(priority, _)| counts(**priority)).map(|(priority, now)| {
        let then = before.get(priority).copied().unwrap_or_default();
        let (increase, limit) = match now.duration_us {
            Some(_) => {
                let limit = span.as_micros() * u128::from(config.paused_permille) / 1000;
                (increase(then.duration_us, now.duration_us), limit)
            }
            None => {
                let limit = span.as_millis() * u128::from(config.pause_frames_per_second) / 1000;
                (increase(then.frames, now.frames), limit)
            }
        };
        match increase {
            None => PauseRate::Unknown,
            Some(0) => PauseRate::Zero,
            Some(increase) if u128::from(increase) < limit => PauseRate::Mild,
            Some(_) => PauseRate::Pressure,
        }
    });
    rates.max().unwrap_or(PauseRate::Unknown)
}

/// Detects the start and end of storms on one interface.
#[derive(Default)]
pub struct StormDetector {
    last: Reading,
    /// The time since `last`, if one reading has been skipped.
    skipped: Option<Duration>,
    pressure: Duration,
    calm: Duration,
    in_storm: bool,
}

impl StormDetector {
    pub fn in_storm(&self) -> bool {
        self.in_storm
    }

    pub fn observe(&mut self, reading: Reading, elapsed: Duration, config: &Config) {
        let earlier = self.skipped.take();
        let span = elapsed + earlier.unwrap_or_default();
        match pause_rate(&self.last, &reading, span, config) {
            // Some drivers fetch their counters only once a second.
            PauseRate::Zero if !self.pressure.is_zero() && earlier.is_none() => {
                self.skipped = Some(elapsed);
                return;
            }
            PauseRate::Pressure => {
                // One reading, however late, cannot tell a burst from a storm.
                let is_first = self.pressure.is_zero();
                (self.pressure, self.calm) = (self.pressure + elapsed, Duration::ZERO);
                self.in_storm |= !is_first && self.pressure >= config.storm_after;
            }
            pause_rate => {
                self.calm += span;
                if pause_rate != PauseRate::Unknown || self.calm >= config.calm_after {
                    self.pressure = Duration::ZERO;
                }
                self.in_storm &= self.calm < config.calm_after;
            }
        }
        self.last = reading;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::counters::Pauses;

    /// A character a second: the tenths of it that were paused, `X` for a huge jump, `r` for a
    /// reset and `-` for no counters. Returns `S` for each second of a storm.
    fn detect(seconds: &str, has_durations: bool, priority: Option<u8>) -> String {
        let (config, mut detector) =
            (Config { priority, ..Config::default() }, StormDetector::default());
        let mut tenths = 1000;
        let step = |second: char| {
            tenths = match second {
                'r' => 0,
                'X' => tenths + 1000,
                digit => tenths + u64::from(digit.to_digit(10).unwrap_or(0)),
            };
            let (frames, duration_us) =
                (Some(tenths * 200), has_durations.then_some(tenths * 100_000));
            let reading = (second != '-').then_some((3, Pauses { frames, duration_us }));
            detector.observe(reading.into_iter().collect(), Duration::from_secs(1), &config);
            if detector.in_storm() { 'S' } else { '.' }
        };
        seconds.chars().map(step).collect()
    }

    #[test]
    fn only_sustained_pauses_are_a_storm() {
        for (seconds, expected) in [
            ("09999000000", "...SSSSSS.."),
            ("X00X000X0X0", "..........."),
            ("09919919919", "..........."),
            ("04444444444", "..........."),
            ("0X0X0X0X0X0", ".....SSSSSS"),
            ("099r9911111", "....SSSSSS."),
            ("09999-99999", "...SSSSSSSS"),
            ("0999-------", "...SSSSS..."),
            ("---X0000000", "..........."),
            ("09991111911", "...SSSSSSSS"),
        ] {
            assert_eq!(detect(seconds, true, None), expected, "{seconds}");
            assert_eq!(detect(seconds, false, Some(3)), expected, "{seconds}, by frames");
            assert!(!detect(seconds, true, Some(4)).contains('S'));
        }
    }
}
