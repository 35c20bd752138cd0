//! Times and names, as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_config::{kinds::parse_name, parse_duration};
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};

/// `--for` in seconds, or 0 for the masters' default.
pub(crate) fn period_s(duration: Option<Duration>) -> Result<u32> {
    let Some(duration) = duration else { return Ok(0) };
    let seconds = duration.as_secs().try_into().ok().filter(|&seconds| seconds > 0);
    seconds.context("--for must be between a second and a century")
}

/// Parses a time into milliseconds since 1970. The text is in `now`'s time zone unless it names
/// another, and a bare time of day means its latest occurrence in the past.
pub(crate) fn unix_ms<Z: TimeZone>(text: &str, now: &DateTime<Z>) -> Result<i64> {
    let normalized = text.trim().to_uppercase().replace(".M.", "M");
    if let Ok(at) = normalized.parse::<DateTime<chrono::FixedOffset>>() {
        return Ok(at.timestamp_millis());
    }
    let dated = ["%F %T", "%F %R", "%FT%T", "%FT%R"].iter();
    let dated = dated.filter_map(|format| NaiveDateTime::parse_from_str(&normalized, format).ok());
    let midnight = normalized.parse::<NaiveDate>().ok().map(|day| day.and_time(NaiveTime::MIN));
    // chrono requires minutes, so append them to a bare hour.
    let hour = NaiveTime::parse_from_str(&format!("{normalized}:0"), "%I %p:%M").ok();
    let clock = |format| NaiveTime::parse_from_str(&normalized, format).ok();
    let clock = ["%T", "%R", "%I:%M %p"].into_iter().find_map(clock).or(hour);
    let latest = clock.and_then(|clock| {
        let today = now.date_naive();
        Some(if clock <= now.time() { today } else { today.pred_opt()? }.and_time(clock))
    });
    if let Some(local) = dated.chain(midnight).chain(latest).next() {
        let at = now.timezone().from_local_datetime(&local).single();
        let advice = "add its offset, as in 2026-03-29T02:30:00+01:00";
        let unclear = || format!("{text:?} is skipped or repeated as the clocks change; {advice}");
        return Ok(at.with_context(unclear)?.timestamp_millis());
    }
    // A bare number could be an hour.
    let ago =
        Some(text.trim().trim_end_matches("ago")).filter(|it| it.contains(char::is_alphabetic));
    let ago_ms = ago.and_then(|it| i64::try_from(parse_duration(it).ok()?.as_millis()).ok());
    let advice =
        "write 03:00, \"2026-03-01 03:00\" or 2026-03-01T03:00:00Z, or how long ago, such as 2h";
    let ago_ms = ago_ms.with_context(|| format!("{text:?} is not a time; {advice}"))?;
    Ok(now.timestamp_millis() - ago_ms)
}

pub(crate) fn volume_name(text: &str) -> Result<String> {
    parse_name("volume", text)
}

/// `NAME` or `NAME@SNAPSHOT`, checked.
pub fn volume_or_snapshot(text: &str) -> Result<String> {
    match text.contains('@') {
        true => text.parse().map(|path: SnapshotPath| path.to_string()),
        false => volume_name(text),
    }
}

pub(crate) fn node_name(text: &str) -> Result<String> {
    parse_name("node", text)
}

pub(crate) fn disk_id(text: &str) -> Result<u64> {
    let id = u64::from_str_radix(text, 16).ok();
    id.with_context(|| format!("{text:?} is not a disk's identifier; `cairn disk list` shows them"))
}

/// `VOLUME@SNAPSHOT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotPath {
    pub(crate) volume: String,
    pub(crate) snapshot: String,
}

impl FromStr for SnapshotPath {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || format!("{text:?} names no snapshot; write VOLUME@SNAPSHOT");
        let (volume, snapshot) = text.split_once('@').with_context(malformed)?;
        Ok(Self { volume: volume_name(volume)?, snapshot: parse_name("snapshot", snapshot)? })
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
            assert_eq!(unix_ms(text, &now).unwrap(), expected, "{text}");
        }
        for text in ["", "3", "25:00", "night", "2026-02-30"] {
            let message = unix_ms(text, &now).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{text:?} is not a time; write")), "{message}");
        }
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
