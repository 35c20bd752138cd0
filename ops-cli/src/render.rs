//! Formatting of sizes, times and tables for a terminal.

use std::fmt::Write;

use chrono::{DateTime, Utc};

/// Makes text from the cluster or from a file safe for a terminal.
pub fn escape(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// An error may quote the cluster or a file, so every command's error is escaped as a whole.
pub(crate) fn escape_error(error: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!(escape(&format!("{error:#}")))
}

/// Such as `512 B`, `10 GiB` or `1.5 TiB`.
pub fn size(bytes: u64) -> String {
    let tenths_of = |power: usize| (u128::from(bytes) * 20 / (1 << (10 * power))).div_ceil(2);
    let power = (0..6).find(|&power| tenths_of(power) < 10_240).unwrap_or(6);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
    match (tenths_of(power) / 10, tenths_of(power) % 10) {
        (whole, 0) => format!("{whole} {unit}"),
        (whole, tenth) => format!("{whole}.{tenth} {unit}"),
    }
}

/// Rounded down, so that only the whole is 100%.
pub(crate) fn percent(part: u64, whole: u64) -> String {
    format!("{}%", (u128::from(part) * 100).checked_div(whole.into()).unwrap_or(0))
}

/// Such as `1 chunk` or `2 chunks`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Such as `2026-03-01 12:00:00 UTC`.
pub fn time(unix_s: u64) -> String {
    let at = unix_s.try_into().ok().and_then(|seconds| DateTime::from_timestamp(seconds, 0));
    at.unwrap_or(DateTime::<Utc>::MAX_UTC).format("%F %T UTC").to_string()
}

/// Aligned columns. A title that begins with `>` makes its column flush right. Cells are escaped,
/// and an empty one is a dash.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let shown = |cell: String| if cell.is_empty() { "-".to_owned() } else { escape(&cell) };
    let mut lines = vec![titles.map(|title| title.trim_start_matches('>').to_owned())];
    lines.extend(rows.into_iter().map(|row| row.map(shown)));
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = String::new();
    for line in &lines {
        for ((cell, title), width) in line.iter().zip(titles).zip(widths) {
            let _ = match title.starts_with('>') {
                true => write!(text, "{cell:>width$}  "),
                false => write!(text, "{cell:width$}  "),
            };
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    text
}

/// A label and an escaped value on each line. Empty values are left out.
pub(crate) fn fields(fields: &[(&str, String)]) -> String {
    let shown = || fields.iter().filter(|(_, value)| !value.is_empty());
    let width = shown().map(|(label, _)| label.len() + 1).max().unwrap_or(0);
    shown()
        .map(|(label, value)| format!("{:width$} {}\n", format!("{label}:"), escape(value)))
        .collect()
}

/// An escaped item on each line.
pub(crate) fn bullets(items: &[String]) -> String {
    items.iter().map(|item| format!("  - {}\n", escape(item))).collect()
}

/// [`bullets`] under a heading, after an empty line. Without items it is empty.
pub(crate) fn section(heading: &str, items: &[String]) -> String {
    if items.is_empty() { String::new() } else { format!("\n{heading}:\n{}", bullets(items)) }
}

/// `None` for the empty text that stands for an absent value in the masters' messages.
pub(crate) fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_nearest_unit() {
        for (bytes, text) in [
            (0, "0 B"),
            (1023, "1023 B"),
            (1024, "1 KiB"),
            ((1 << 20) - 1, "1 MiB"),
            (3 << 39, "1.5 TiB"),
            (u64::MAX, "16 EiB"),
        ] {
            assert_eq!(size(bytes), text);
        }
    }

    #[test]
    fn times_are_utc() {
        assert_eq!(time(0), "1970-01-01 00:00:00 UTC");
        assert_eq!(time(951_868_799), "2000-02-29 23:59:59 UTC");
        assert_eq!(time(4_107_542_400), "2100-03-01 00:00:00 UTC");
        assert!(time(u64::MAX).ends_with("UTC"));
    }

    #[test]
    fn tables_align_and_escape() {
        let rows = [["a\x1b[2J\n", "1 GiB", ""], ["b's", "10 GiB", "\u{202e}x"]];
        assert_eq!(
            table(["NAME", ">SIZE", "HOLDER"], rows.map(|row| row.map(String::from))),
            "NAME            SIZE  HOLDER\n\
             a\\u{1b}[2J\\n   1 GiB  -\n\
             b's           10 GiB  \\u{202e}x\n"
        );
    }
}
