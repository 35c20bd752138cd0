//! Sizes, durations, times and names, as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use cairn_protocol::names::{self, BadName};
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};

/// Why a value that the user typed is invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("{0:?} is not a size; write a number and a unit, such as 512M, 10G or 1.5T")]
    Size(String),
    #[error("{0:?} is not a duration; write a number and a unit, such as 30s, 10m, 1h30m or 1w")]
    Duration(String),
    #[error("{0:?} is ambiguous: M may mean minutes or months; write m for minutes, or use days")]
    MinuteOrMonth(String),
    #[error("{0:?} is ambiguous: months differ in length; use days, such as 30d")]
    Months(String),
    #[error("{0:?} is not a rate; write bytes a second, such as 200M or 200MiB/s")]
    Rate(String),
    #[error(
        "{0:?} is ambiguous: it may mean bits, and rates are in bytes; write a capital B, as in \
         200MiB/s, and divide bits by 8"
    )]
    Bits(String),
    #[error(
        "{0:?} is not a time; write 03:00, \"2026-03-01 03:00\" or 2026-03-01T03:00:00Z, or how \
         long ago, such as 2h"
    )]
    Time(String),
    #[error(
        "{0:?} is skipped or repeated as the clocks change; add its offset, as in 2026-03-29T02:30:00+01:00"
    )]
    AmbiguousTime(String),
    #[error("--for must be between a second and a century")]
    Period,
    #[error("{0:?} is too large")]
    TooLarge(String),
    #[error("{0:?} is not a whole number of bytes; use a smaller unit")]
    Fractional(String),
    #[error("{0:?} names no snapshot; write VOLUME@SNAPSHOT")]
    NoSnapshot(String),
    #[error("{0:?} is not a disk's identifier; `cairn disk list` shows them")]
    Disk(String),
    #[error(transparent)]
    Name(#[from] BadName),
}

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
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    let malformed = || ParseError::Size(text.to_owned());
    let too_large = || ParseError::TooLarge(text.to_owned());
    let (numerator, denominator, unit) = quantity(text).ok_or_else(malformed)?;
    let power = match unit.as_bytes() {
        [] | b"b" => 0,
        [prefix] | [prefix, b'b'] | [prefix, b'i'] | [prefix, b'i', b'b'] => {
            b"kmgtpe".iter().position(|known| known == prefix).ok_or_else(malformed)? + 1
        }
        _ => return Err(malformed()),
    };
    let scaled = numerator.checked_mul(1 << (10 * power)).ok_or_else(too_large)?;
    let bytes = match scaled % denominator {
        0 => scaled / denominator,
        _ if power == 0 => return Err(ParseError::Fractional(text.to_owned())),
        _ => scaled.div_ceil(denominator).next_multiple_of(512),
    };
    bytes.try_into().map_err(|_| too_large())
}

/// Bytes a second: a size, with or without `/s`. A small `b` may mean bits, so it is refused.
pub fn parse_rate(text: &str) -> Result<u64, ParseError> {
    let size = match text.split_once('/') {
        None => text.trim(),
        Some((size, time)) if ["s", "sec", "second"].contains(&&*time.trim().to_lowercase()) => {
            size.trim()
        }
        Some(_) => return Err(ParseError::Rate(text.to_owned())),
    };
    let size = size.strip_suffix("ps").filter(|size| size.ends_with('B')).unwrap_or(size);
    let unit = size.trim_start_matches(|c: char| !c.is_alphabetic());
    let lower = unit.to_lowercase();
    let is_lower_binary = unit == lower && unit.ends_with("ib");
    if (unit.ends_with('b') && !is_lower_binary) || lower.contains("bit") || lower.ends_with("bps")
    {
        return Err(ParseError::Bits(text.to_owned()));
    }
    parse_size(size).map_err(|error| match error {
        ParseError::Size(_) => ParseError::Rate(text.to_owned()),
        other => other,
    })
}

/// A duration, from `500ms`, `30s`, `10m`, `1.5h`, `7d`, `1w`, `1y` or `1h30m`. A bare number is
/// seconds, and a year is 365 days.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    const HOUR_US: u128 = 3_600_000_000;
    let malformed = || ParseError::Duration(text.to_owned());
    let too_large = || ParseError::TooLarge(text.to_owned());
    let (mut rest, mut total_us, mut last_unit_us) = (text.trim(), 0u128, None);
    loop {
        let unit_at = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let end = rest[unit_at..].find(|c: char| !c.is_alphabetic());
        let (part, after) = rest.split_at(end.map_or(rest.len(), |end| unit_at + end));
        let (numerator, denominator, unit) = quantity(part).ok_or_else(malformed)?;
        let unit_us = match unit.as_str() {
            "m" if part.ends_with('M') && last_unit_us != Some(HOUR_US) => {
                return Err(ParseError::MinuteOrMonth(text.to_owned()));
            }
            "mo" | "month" | "months" => return Err(ParseError::Months(text.to_owned())),
            "us" => 1,
            "ms" => 1_000,
            "" if last_unit_us.is_none() => 1_000_000,
            "s" | "sec" | "second" | "seconds" => 1_000_000,
            "m" | "min" | "minute" | "minutes" => 60_000_000,
            "h" | "hour" | "hours" => HOUR_US,
            "d" | "day" | "days" => 24 * HOUR_US,
            "w" | "week" | "weeks" => 7 * 24 * HOUR_US,
            "y" | "year" | "years" => 365 * 24 * HOUR_US,
            _ => return Err(malformed()),
        };
        if last_unit_us.replace(unit_us).is_some_and(|last| last <= unit_us) {
            return Err(malformed());
        }
        let part_us = numerator.checked_mul(unit_us).ok_or_else(too_large)? / denominator;
        total_us = total_us.checked_add(part_us).ok_or_else(too_large)?;
        rest = after.trim_start();
        if rest.is_empty() {
            return total_us.try_into().map(Duration::from_micros).map_err(|_| too_large());
        }
    }
}

/// `--for` in seconds, or 0 for the masters' default.
pub(crate) fn period_s(duration: Option<Duration>) -> Result<u32, ParseError> {
    let Some(duration) = duration else { return Ok(0) };
    duration.as_secs().try_into().ok().filter(|&seconds| seconds > 0).ok_or(ParseError::Period)
}

/// Parses a time into milliseconds since 1970. The text is in `now`'s time zone unless it names
/// another, and a bare time of day means its latest occurrence in the past.
pub(crate) fn unix_ms<Z: TimeZone>(text: &str, now: &DateTime<Z>) -> Result<i64, ParseError> {
    let normalized = text.trim().to_uppercase().replace(".M.", "M");
    if let Ok(at) = normalized.parse::<DateTime<chrono::FixedOffset>>() {
        return Ok(at.timestamp_millis());
    }
    let dated = ["%F %T", "%F %R", "%FT%T", "%FT%R"].iter();
    let dated = dated.filter_map(|format| NaiveDateTime::parse_from_str(&normalized, format).ok());
    let midnight = normalized.parse::<NaiveDate>().ok().map(|day| day.and_time(NaiveTime::MIN));
    // chrono requires minutes, so append them to a bare hour.
    let clock = [
        (&normalized, "%T"),
        (&normalized, "%R"),
        (&normalized, "%I:%M %p"),
        (&format!("{normalized}:0"), "%I %p:%M"),
    ]
    .into_iter()
    .find_map(|(text, format)| NaiveTime::parse_from_str(text, format).ok());
    let latest = clock.and_then(|clock| {
        let today = now.date_naive();
        Some(if clock <= now.time() { today } else { today.pred_opt()? }.and_time(clock))
    });
    if let Some(local) = dated.chain(midnight).chain(latest).next() {
        let at = now.timezone().from_local_datetime(&local).single();
        return at
            .map(|at| at.timestamp_millis())
            .ok_or(ParseError::AmbiguousTime(text.to_owned()));
    }
    // A bare number could be an hour.
    let ago =
        Some(text.trim().trim_end_matches("ago")).filter(|it| it.contains(char::is_alphabetic));
    let ago_ms = ago.and_then(|it| i64::try_from(parse_duration(it).ok()?.as_millis()).ok());
    ago_ms.map(|ms| now.timestamp_millis() - ms).ok_or(ParseError::Time(text.to_owned()))
}

pub(crate) fn volume_name(text: &str) -> Result<String, ParseError> {
    names::check("volume", text)?;
    Ok(text.to_owned())
}

/// `NAME` or `NAME@SNAPSHOT`, checked.
pub fn volume_or_snapshot(text: &str) -> Result<String, ParseError> {
    match text.contains('@') {
        true => text.parse().map(|path: SnapshotPath| path.to_string()),
        false => volume_name(text),
    }
}

pub(crate) fn node_name(text: &str) -> Result<String, ParseError> {
    names::check("node", text)?;
    Ok(text.to_owned())
}

pub(crate) fn disk_id(text: &str) -> Result<u64, ParseError> {
    u64::from_str_radix(text, 16).map_err(|_| ParseError::Disk(text.to_owned()))
}

/// `VOLUME@SNAPSHOT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotPath {
    pub(crate) volume: String,
    pub(crate) snapshot: String,
}

impl FromStr for SnapshotPath {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (volume, snapshot) =
            text.split_once('@').ok_or_else(|| ParseError::NoSnapshot(text.to_owned()))?;
        let volume = volume_name(volume)?;
        names::check("snapshot", snapshot)?;
        Ok(Self { volume, snapshot: snapshot.to_owned() })
    }
}

impl fmt::Display for SnapshotPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.volume, self.snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_typed() {
        for text in ["10G", "10g", "10GiB", "10 GB", "10Gi", " 10240M ", "10737418240", "10.0G"] {
            assert_eq!(parse_size(text), Ok(10 << 30), "{text}");
        }
        for (text, bytes) in [
            ("1.5T", 3 << 39),
            (".5k", 512),
            ("0", 0),
            ("513 B", 513),
            ("0.1G", 107_374_592),
            ("15E", 15 << 60),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn bad_sizes_are_refused_with_the_cause() {
        for text in
            ["", "G", ".", "-1G", "+1G", "1.2.3G", "10X", "10GG", "1e9", "1,5G", "1 ib", "1é"]
        {
            assert_eq!(parse_size(text), Err(ParseError::Size(text.into())));
        }
        for text in ["16E", "18446744073709551616", "99999999999999999999999999999999P"] {
            assert_eq!(parse_size(text), Err(ParseError::TooLarge(text.into())));
        }
        assert_eq!(parse_size("1.5"), Err(ParseError::Fractional("1.5".into())));
    }

    #[test]
    fn rates_are_bytes_and_never_bits() {
        for text in ["200M", "200m/s", "200MB/s", "200 MiB / sec", "200mib/s", "200MBps", "200MB/S"]
        {
            assert_eq!(parse_rate(text), Ok(200 << 20), "{text}");
        }
        for text in ["200Mb/s", "200mb/s", "200Mb", "1Gib/s", "1Gbps", "1GBPS", "1 Gbit/s", "8b/s"]
        {
            assert_eq!(parse_rate(text), Err(ParseError::Bits(text.into())));
        }
        for text in ["", "/s", "200M/min", "200M/s/s", "200Mps"] {
            assert_eq!(parse_rate(text), Err(ParseError::Rate(text.into())));
        }
    }

    #[test]
    fn a_time_is_local_unless_it_says_otherwise() {
        let now = DateTime::parse_from_rfc3339("2026-03-02T09:00:00+02:00").unwrap();
        for (text, expected) in [
            ("03:00", "2026-03-02T01:00:00Z"),
            (" 3AM ", "2026-03-02T01:00:00Z"),
            ("11:30 p.m.", "2026-03-01T21:30:00Z"),
            ("09:00:01", "2026-03-01T07:00:01Z"),
            ("2026-02-28", "2026-02-27T22:00:00Z"),
            ("2026-02-28 03:00", "2026-02-28T01:00:00Z"),
            ("2026-02-28T03:00:05", "2026-02-28T01:00:05Z"),
            ("2026-02-28 03:00:05 UTC", "2026-02-28T03:00:05Z"),
            ("2026-02-28 03:00:05 -01:00", "2026-02-28T04:00:05Z"),
            ("90m", "2026-03-02T05:30:00Z"),
            ("2h ago", "2026-03-02T05:00:00Z"),
        ] {
            let expected = DateTime::parse_from_rfc3339(expected).unwrap().timestamp_millis();
            assert_eq!(unix_ms(text, &now), Ok(expected), "{text}");
        }
        for text in ["", "3", "25:00", "night", "2026-02-30"] {
            assert_eq!(unix_ms(text, &now), Err(ParseError::Time(text.into())));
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
                assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
            }
        }
        for text in ["", "m", "-1s", "1h30", "30m1h", "1m1m", "1h-5m", "1:30", "1 2s", "1é"] {
            assert_eq!(parse_duration(text), Err(ParseError::Duration(text.into())));
        }
        for text in ["1M", "6 M", "1Y6M", "1M15D"] {
            assert_eq!(parse_duration(text), Err(ParseError::MinuteOrMonth(text.into())));
        }
        assert_eq!(parse_duration("3mo"), Err(ParseError::Months("3mo".into())));
        assert!(matches!(parse_duration("999999999999d"), Err(ParseError::TooLarge(_))));
    }

    #[test]
    fn snapshot_paths_need_two_good_names() {
        assert_eq!("vm@monday".parse::<SnapshotPath>().unwrap().to_string(), "vm@monday");
        for text in ["vm", "vm@", "@monday", "vm@a@b", "vm@\x1b[2J"] {
            let message = text.parse::<SnapshotPath>().unwrap_err().to_string();
            assert!(!message.contains('\x1b'), "{message}");
        }
    }
}
