//! Whether a series of readings shows a storm. No I/O and no clock.

use std::time::Duration;

use crate::Config;
use crate::counters::{Reading, WHOLE_PORT, rise};

/// How much a port was paused between two readings. The highest value of any priority counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    /// The counters are missing, or were reset.
    Unknown,
    Still,
    Mild,
    Pressure,
}

fn sign(before: &Reading, after: &Reading, span: Duration, config: &Config) -> Sign {
    let counts = |priority| priority == WHOLE_PORT || config.priority.is_none_or(|p| p == priority);
    let signs = after.iter().filter(|(priority, _)| counts(**priority)).map(|(priority, now)| {
        let then = before.get(priority).copied().unwrap_or_default();
        let (rise, limit) = match now.duration_us {
            Some(_) => {
                let limit = span.as_micros() * u128::from(config.paused_permille) / 1000;
                (rise(then.duration_us, now.duration_us), limit)
            }
            None => {
                let limit = span.as_millis() * u128::from(config.pause_frames_per_second) / 1000;
                (rise(then.frames, now.frames), limit)
            }
        };
        match rise {
            None => Sign::Unknown,
            Some(0) => Sign::Still,
            Some(rise) if u128::from(rise) < limit => Sign::Mild,
            Some(_) => Sign::Pressure,
        }
    });
    signs.max().unwrap_or(Sign::Unknown)
}

/// Detects the start and end of storms on one interface.
#[derive(Default)]
pub struct Detector {
    last: Reading,
    /// The time since `last`, if one reading has been skipped.
    passed_over: Option<Duration>,
    pressure: Duration,
    calm: Duration,
    is_raging: bool,
}

impl Detector {
    pub fn is_raging(&self) -> bool {
        self.is_raging
    }

    pub fn observe(&mut self, reading: Reading, elapsed: Duration, config: &Config) {
        let earlier = self.passed_over.take();
        let span = elapsed + earlier.unwrap_or_default();
        match sign(&self.last, &reading, span, config) {
            // Some drivers fetch their counters only once a second.
            Sign::Still if !self.pressure.is_zero() && earlier.is_none() => {
                self.passed_over = Some(elapsed);
                return;
            }
            Sign::Pressure => {
                // One reading, however late, cannot tell a burst from a storm.
                let is_first = self.pressure.is_zero();
                (self.pressure, self.calm) = (self.pressure + elapsed, Duration::ZERO);
                self.is_raging |= !is_first && self.pressure >= config.storm_after;
            }
            sign => {
                self.calm += span;
                if sign != Sign::Unknown || self.calm >= config.calm_after {
                    self.pressure = Duration::ZERO;
                }
                self.is_raging &= self.calm < config.calm_after;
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
    fn verdicts(seconds: &str, has_durations: bool, priority: Option<u8>) -> String {
        let (config, mut detector) =
            (Config { priority, ..Config::default() }, Detector::default());
        let mut tenths = 1000;
        let verdict = |second: char| {
            tenths = match second {
                'r' => 0,
                'X' => tenths + 1000,
                digit => tenths + u64::from(digit.to_digit(10).unwrap_or(0)),
            };
            let (frames, duration_us) =
                (Some(tenths * 200), has_durations.then_some(tenths * 100_000));
            let reading = (second != '-').then_some((3, Pauses { frames, duration_us }));
            detector.observe(reading.into_iter().collect(), Duration::from_secs(1), &config);
            if detector.is_raging() { 'S' } else { '.' }
        };
        seconds.chars().map(verdict).collect()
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
            assert_eq!(verdicts(seconds, true, None), expected, "{seconds}");
            assert_eq!(verdicts(seconds, false, Some(3)), expected, "{seconds}, by frames");
            assert!(!verdicts(seconds, true, Some(4)).contains('S'));
        }
    }
}
