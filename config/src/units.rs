//! Sizes, rates and durations, as people type them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// A decimal number, as `numerator / denominator`, and the unit after it in lower case.
fn quantity(text: &str) -> Option<(u128, u128, String)> {
    let text = text.trim();
    let unit_at = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_at);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let denominator = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let numerator = format!("{whole}{fraction}").parse().ok()?;
    Some((numerator, denominator, unit.trim_start().to_ascii_lowercase()))
}

/// Bytes, from `4096`, `10G`, `10g`, `10GiB`, `10 GB` or `1.5T`. All units are binary. A fraction
/// that does not come out even, such as `0.1G`, is rounded up to a multiple of 512 bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    let advice = "write a number and a unit, such as 512M, 10G or 1.5T";
    bytes_in(text, &format!("{text:?} is not a size; {advice}"))
}

/// [`parse_size`], with the error for a text that is no number and unit.
fn bytes_in(text: &str, if_malformed: &str) -> Result<u64> {
    let malformed = || if_malformed.to_owned();
    let too_large = || format!("{text:?} is too large");
    let (numerator, denominator, unit) = quantity(text).with_context(malformed)?;
    let power = match unit.as_bytes() {
        [] | b"b" => 0,
        [prefix] | [prefix, b'b'] | [prefix, b'i'] | [prefix, b'i', b'b'] => {
            b"kmgtpe".iter().position(|known| known == prefix).with_context(malformed)? + 1
        }
        _ => bail!(malformed()),
    };
    let scaled = numerator.checked_mul(1 << (10 * power)).with_context(too_large)?;
    let bytes = match scaled % denominator {
        0 => scaled / denominator,
        _ if power == 0 => bail!("{text:?} is not a whole number of bytes; use a smaller unit"),
        _ => scaled.div_ceil(denominator).next_multiple_of(512),
    };
    bytes.try_into().ok().with_context(too_large)
}

/// Bytes a second: a size, with or without `/s`. A small `b` may mean bits, so it is refused.
pub fn parse_rate(text: &str) -> Result<u64> {
    let malformed =
        format!("{text:?} is not a rate; write bytes a second, such as 200M or 200MiB/s");
    let (size, time) = text.split_once('/').unwrap_or((text, "s"));
    ensure!(["s", "sec", "second"].contains(&&*time.trim().to_lowercase()), malformed);
    let size = size.trim();
    let size = size.strip_suffix("ps").filter(|size| size.ends_with('B')).unwrap_or(size);
    let unit = size.trim_start_matches(|c: char| !c.is_alphabetic());
    let lower = unit.to_lowercase();
    let is_lower_binary = unit == lower && unit.ends_with("ib");
    let has_small_b = unit.ends_with('b') && !is_lower_binary;
    ensure!(
        !(has_small_b || lower.contains("bit") || lower.ends_with("bps")),
        "{text:?} is ambiguous: it may mean bits, and rates are in bytes; write a capital B, as in \
         200MiB/s, and divide bits by 8"
    );
    bytes_in(size, &malformed)
}

/// A duration, from `500ms`, `30s`, `10m`, `1.5h`, `7d`, `1w`, `1y` or `1h30m`. A bare number is
/// seconds, and a year is 365 days.
pub fn parse_duration(text: &str) -> Result<Duration> {
    const HOUR_US: u128 = 3_600_000_000;
    let advice = "write a number and a unit, such as 30s, 10m, 1h30m or 1w";
    let malformed = || format!("{text:?} is not a duration; {advice}");
    let too_large = || format!("{text:?} is too large");
    let (mut rest, mut total_us, mut last_unit_us) = (text.trim(), 0u128, None);
    loop {
        let unit_at = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let end = rest[unit_at..].find(|c: char| !c.is_alphabetic());
        let (part, after) = rest.split_at(end.map_or(rest.len(), |end| unit_at + end));
        let (numerator, denominator, unit) = quantity(part).with_context(malformed)?;
        let unit_us = match unit.as_str() {
            "m" if part.ends_with('M') && last_unit_us != Some(HOUR_US) => bail!(
                "{text:?} is ambiguous: M may mean minutes or months; write m for minutes, or use days"
            ),
            "mo" | "month" | "months" => {
                bail!("{text:?} is ambiguous: months differ in length; use days, such as 30d")
            }
            "us" => 1,
            "ms" => 1_000,
            "" if last_unit_us.is_none() => 1_000_000,
            "s" | "sec" | "second" | "seconds" => 1_000_000,
            "m" | "min" | "minute" | "minutes" => 60_000_000,
            "h" | "hour" | "hours" => HOUR_US,
            "d" | "day" | "days" => 24 * HOUR_US,
            "w" | "week" | "weeks" => 7 * 24 * HOUR_US,
            "y" | "year" | "years" => 365 * 24 * HOUR_US,
            _ => bail!(malformed()),
        };
        ensure!(last_unit_us.replace(unit_us).is_none_or(|last| last > unit_us), malformed());
        let part_us = numerator.checked_mul(unit_us).with_context(too_large)? / denominator;
        total_us = total_us.checked_add(part_us).with_context(too_large)?;
        rest = after.trim_start();
        if rest.is_empty() {
            return total_us.try_into().map(Duration::from_micros).ok().with_context(too_large);
        }
    }
}

/// Exactly, in the largest unit that divides it.
pub fn show_size(bytes: u64) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    let unit = units.into_iter().find(|(bits, _)| bytes != 0 && bytes.trailing_zeros() >= *bits);
    unit.map_or_else(|| bytes.to_string(), |(bits, unit)| format!("{}{unit}", bytes >> bits))
}

/// Exactly, in the largest unit that divides it.
pub fn show_duration(duration: Duration) -> String {
    let (mut count, mut unit) = (duration.as_micros(), "us");
    for (factor, larger) in [(1000, "ms"), (1000, "s"), (60, "m"), (60, "h"), (24, "d")] {
        if !count.is_multiple_of(factor) {
            break;
        }
        (count, unit) = (count / factor, larger);
    }
    if count == 0 { "0s".to_owned() } else { format!("{count}{unit}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_refused<T: std::fmt::Debug>(parse: fn(&str) -> Result<T>, text: &str, cause: &str) {
        let message = parse(text).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{text:?} {cause}")), "{message}");
    }

    #[test]
    fn sizes_are_binary_however_they_are_typed() {
        for text in ["10G", "10g", "10GiB", "10 GB", "10Gi", " 10240M ", "10737418240", "10.0G"] {
            assert_eq!(parse_size(text).unwrap(), 10 << 30, "{text}");
        }
        for (text, bytes) in [
            ("1.5T", 3 << 39),
            (".5k", 512),
            ("0", 0),
            ("513 B", 513),
            ("0.1G", 107_374_592),
            ("15E", 15 << 60),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
    }

    #[test]
    fn bad_sizes_are_refused_with_the_cause() {
        for text in
            ["", "G", ".", "-1G", "+1G", "1.2.3G", "10X", "10GG", "1e9", "1,5G", "1 ib", "1é"]
        {
            assert_refused(parse_size, text, "is not a size");
        }
        for text in ["16E", "18446744073709551616", "99999999999999999999999999999999P"] {
            assert_refused(parse_size, text, "is too large");
        }
        assert_refused(parse_size, "1.5", "is not a whole number of bytes");
    }

    #[test]
    fn rates_are_bytes_and_never_bits() {
        for text in ["200M", "200m/s", "200MB/s", "200 MiB / sec", "200mib/s", "200MBps", "200MB/S"]
        {
            assert_eq!(parse_rate(text).unwrap(), 200 << 20, "{text}");
        }
        for text in ["200Mb/s", "200mb/s", "200Mb", "1Gib/s", "1Gbps", "1GBPS", "1 Gbit/s", "8b/s"]
        {
            assert_refused(parse_rate, text, "is ambiguous: it may mean bits");
        }
        for text in ["", "/s", "200M/min", "200M/s/s", "200Mps"] {
            assert_refused(parse_rate, text, "is not a rate");
        }
    }

    #[test]
    fn durations() {
        for (texts, millis) in [
            (&["500ms", "0.5s", "500MS"][..], 500),
            (&["30", " 30 S "], 30_000),
            (&["10m", "10 MIN", "9m60s"], 600_000),
            (&["1.5 h", "1h30m", "1H30M", "1 hour 30 minutes"], 5_400_000),
            (&["1w", "7D", "6d24h"], 604_800_000),
            (&["1y", "52w1d"], 31_536_000_000),
            (&["0s", "0"], 0),
        ] {
            for text in texts {
                assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(millis), "{text}");
            }
        }
        for text in ["", "m", "-1s", "1h30", "30m1h", "1m1m", "1h-5m", "1:30", "1 2s", "1é"] {
            assert_refused(parse_duration, text, "is not a duration");
        }
        for text in ["1M", "6 M", "1Y6M", "1M15D"] {
            assert_refused(parse_duration, text, "is ambiguous: M may mean");
        }
        assert_refused(parse_duration, "3mo", "is ambiguous: months");
        assert_refused(parse_duration, "999999999999d", "is too large");
    }
}
