//! From a file's bytes to a TOML table, forgiving what editors and habit do to it.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::{Table, Value};

const FILE_MAX_BYTES: u64 = 256 << 10;
/// Each forgiven line costs another parse.
const BARE_VALUES_MAX: usize = 500;

/// Reads a configuration file. The keys of the result are in lower case, with `_` between words.
pub fn read(path: &Path) -> Result<Table> {
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("permission denied; run this as a user who may read it")
        }
        _ => error.into(),
    })?;
    file.take(FILE_MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= FILE_MAX_BYTES, "it is too large to be a configuration file");
    parse(&bytes)
}

pub fn parse(bytes: &[u8]) -> Result<Table> {
    let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().map(String::from).collect();
    for _ in 0..BARE_VALUES_MAX {
        let text = lines.join("\n");
        let error = match text.parse() {
            Ok(table) => return normalize_keys(table),
            Err(error) => error,
        };
        let error: toml::de::Error = error;
        let start = error.span().map_or(0, |span| span.start);
        let index = text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        let line = lines.get_mut(index).ok_or_else(|| anyhow!("{}", error.message()))?;
        *line = fix_line(line).with_context(|| {
            let shown: String = line.trim().chars().take(100).collect();
            format!("line {}, {shown:?}, is not TOML: {}", index + 1, error.message())
        })?;
    }
    bail!("it is not TOML")
}

fn decode(bytes: &[u8]) -> Result<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes.to_vec()).map_err(|error| {
                let good = &bytes[..error.utf8_error().valid_up_to()];
                let line = good.split(|&byte| byte == b'\n').count();
                anyhow!("line {line} is not UTF-8; save the file as UTF-8")
            });
        }
    };
    let (pairs, odd) = bytes.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    text.ok().filter(|_| odd.is_empty()).context("it is damaged UTF-16; save it as UTF-8")
}

/// Mends a line that TOML refuses but that has one meaning: one with a no-break space in it, or
/// with a bare value, such as `delay = 10s` or `enabled = True`.
fn fix_line(line: &str) -> Option<String> {
    if line.contains('\u{a0}') {
        return Some(line.replace('\u{a0}', " "));
    }
    let (key, rest) = line.split_once('=')?;
    let value = rest.split_once(" #").map_or(rest, |(value, _comment)| value).trim();
    let plain = |c: char| c.is_ascii_alphanumeric() || " ._-:/%".contains(c);
    (!value.is_empty() && value.chars().all(plain) && value.parse::<Value>().is_err())
        .then(|| format!("{key}= \"{value}\""))
}

fn normalize_keys(table: Table) -> Result<Table> {
    let mut plain = Table::new();
    for (key, value) in table {
        let value = match value {
            Value::Table(inner) => Value::Table(normalize_keys(inner)?),
            other => other,
        };
        let key = key.trim().to_lowercase().replace(['-', ' '], "_");
        ensure!(!plain.contains_key(&key), "the key {key:?} is given twice; keep one");
        plain.insert(key, value);
    }
    Ok(plain)
}
