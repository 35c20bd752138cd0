//! Typed values out of one table of the file, and the refusal of any key that nobody asked for.

use std::{
    cell::RefCell,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_ops_cli::{parse_duration, parse_rate, parse_size};
use toml::{Table, Value};

/// A key with its section, the value in force as the file would have it, and whether the file gave it.
pub type Setting = (String, Value, bool);

/// The settings of a whole file, in the order in which they were read.
pub type EffectiveSettings = Rc<RefCell<Vec<Setting>>>;

pub struct Section<'a> {
    /// What goes before a key in messages: nothing, or the section's name and a dot.
    prefix: String,
    /// What relative paths start from.
    base: &'a Path,
    table: Table,
    known: Vec<&'static str>,
    effective: EffectiveSettings,
}

impl<'a> Section<'a> {
    pub fn top(table: Table, base: &'a Path) -> Self {
        Self {
            prefix: String::new(),
            base,
            table,
            known: Vec::new(),
            effective: EffectiveSettings::default(),
        }
    }

    pub fn effective(&self) -> EffectiveSettings {
        self.effective.clone()
    }

    /// Enters a key's value, in place of what the file said.
    pub fn record_value(&self, key: &str, value: impl Into<Value>) {
        let (key, mut effective) = (format!("{}{key}", self.prefix), self.effective.borrow_mut());
        let given = effective.pop_if(|(last, ..)| *last == key).is_some();
        effective.push((key, value.into(), given));
    }

    fn take<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(Value) -> Result<T>,
    ) -> Result<Option<T>> {
        self.known.push(key);
        if let Some(value) = self.table.get(key).filter(|value| !value.is_table()) {
            let shown = |value: &Value| match value {
                Value::String(_) => text(value.clone()).map_or_else(|_| value.clone(), Value::from),
                other => other.clone(),
            };
            let shown = value
                .as_array()
                .map_or_else(|| shown(value), |all| Value::Array(all.iter().map(shown).collect()));
            self.effective.borrow_mut().push((format!("{}{key}", self.prefix), shown, true));
        }
        self.table
            .remove(key)
            .map(read)
            .transpose()
            .with_context(|| format!("`{}{key}`", self.prefix))
    }

    pub fn section(&mut self, key: &'static str) -> Result<Option<Self>> {
        let table = self.take(key, |value| match value {
            Value::Table(table) => Ok(table),
            _ => bail!("this is a section; write [{key}] on a line of its own"),
        })?;
        Ok(table.map(|table| Self {
            prefix: format!("{key}."),
            effective: self.effective(),
            ..Self::top(table, self.base)
        }))
    }

    /// One value, whether or not it was quoted.
    pub fn value<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(key, |value| parse(&text(value)?))
    }

    /// A list without repeats. One value stands for a list of one.
    pub fn list<T: PartialEq>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        self.take(key, |value| {
            let mut items = Vec::new();
            for value in if let Value::Array(values) = value { values } else { vec![value] } {
                let text = text(value)?;
                let item = parse(&text)?;
                ensure!(!items.contains(&item), "{text:?} is listed twice");
                items.push(item);
            }
            ensure!(!items.is_empty(), "the list is empty");
            Ok(items)
        })
    }

    /// Reads paths, which are relative to the file.
    pub fn path(&self) -> impl Fn(&str) -> Result<PathBuf> + use<'a> {
        let base = self.base;
        move |text| {
            ensure!(!text.is_empty(), "the path is empty");
            match text.strip_prefix("~/") {
                Some(rest) => Ok(std::env::home_dir().context("HOME is not set")?.join(rest)),
                None => Ok(base.join(text).components().collect()),
            }
        }
    }

    pub fn flag(&mut self, key: &'static str, setting: &mut bool) -> Result<()> {
        self.set(key, setting, parse_flag).map(|()| self.record_value(key, *setting))
    }

    pub fn count<T: Number>(
        &mut self,
        key: &'static str,
        setting: &mut T,
        range: RangeInclusive<u64>,
    ) -> Result<()> {
        self.set(key, setting, |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.and_then(|number| T::try_from(number).ok()).with_context(|| {
                format!("{text:?} is not a whole number from {} to {}", range.start(), range.end())
            })
        })?;
        self.record_value(key, i64::try_from(to_u64(*setting)).unwrap_or(i64::MAX));
        Ok(())
    }

    pub fn size<T: Number>(
        &mut self,
        key: &'static str,
        setting: &mut T,
        range: RangeInclusive<u64>,
    ) -> Result<()> {
        self.set(key, setting, |text| size_within(parse_size(text)?, text, range))?;
        self.record_value(key, show_size(to_u64(*setting)));
        Ok(())
    }

    /// A size for each second, which the text may say or not.
    pub fn rate(
        &mut self,
        key: &'static str,
        setting: &mut u64,
        range: RangeInclusive<u64>,
    ) -> Result<()> {
        self.set(key, setting, |text| size_within(parse_rate(text)?, text, range))?;
        self.record_value(key, show_size(*setting) + "/s");
        Ok(())
    }

    /// The same, or `auto` for none.
    pub fn rate_or_auto(
        &mut self,
        key: &'static str,
        setting: &mut Option<u64>,
        range: RangeInclusive<u64>,
    ) -> Result<()> {
        self.set(key, setting, |text| match text.eq_ignore_ascii_case("auto") {
            true => Ok(None),
            false => size_within(parse_rate(text)?, text, range).map(Some),
        })?;
        self.record_value(key, setting.map_or("auto".into(), |rate| show_size(rate) + "/s"));
        Ok(())
    }

    pub fn duration(
        &mut self,
        key: &'static str,
        setting: &mut Duration,
        min_ms: u64,
    ) -> Result<()> {
        self.set(key, setting, |text| {
            let bare = text.parse::<f64>().is_ok_and(|number| number != 0.0);
            ensure!(!bare, "{text:?} has no unit; write \"{text}s\" or \"{text}ms\"");
            let duration = parse_duration(text)?;
            let range = Duration::from_millis(min_ms)..=Duration::from_secs(366 * 24 * 3600);
            ensure!(
                range.contains(&duration),
                "{text:?} is out of range; give from {min_ms}ms to 366d"
            );
            Ok(duration)
        })?;
        self.record_value(key, show_duration(*setting));
        Ok(())
    }

    /// Changes `setting` if the key is present.
    pub fn set<T>(
        &mut self,
        key: &'static str,
        setting: &mut T,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<()> {
        if let Some(value) = self.value(key, parse)? {
            *setting = value;
        }
        Ok(())
    }

    /// Refuses whatever has not been read. Call it before complaining of a missing key, which is
    /// most often a misspelt one.
    pub fn finish(self) -> Result<()> {
        let Some(key) = self.table.keys().next() else { return Ok(()) };
        let name = format!("{}{}", self.prefix, key.escape_debug());
        let nearest = self.known.iter().min_by_key(|known| edit_distance(key, known));
        if let Some(nearest) = nearest.filter(|known| edit_distance(key, known) <= 2) {
            bail!("unknown key `{name}`; did you mean `{}{nearest}`?", self.prefix);
        }
        let hint = if self.prefix.is_empty() {
            ""
        } else {
            " (the node's own keys go above the first section)"
        };
        bail!("unknown key `{name}`; the keys here are {}{hint}", self.known.join(", "))
    }
}

fn text(value: Value) -> Result<String> {
    match value {
        Value::String(text) => expand_variables(text.trim(), |name| std::env::var(name).ok()),
        Value::Array(_) | Value::Table(_) => bail!("it takes one value, not a list or a section"),
        other => Ok(other.to_string()),
    }
}

/// Replaces each `${NAME}`, so that one file can serve many nodes.
pub fn expand_variables(
    mut text: &str,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<String> {
    let mut done = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        let (name, after) = rest.split_once('}').context("a `${` has no `}`")?;
        let value = variable(name).with_context(|| {
            format!("the environment has no variable {name:?}; set it, or write the value")
        })?;
        (done, text) = (done + before + &value, after);
    }
    Ok(done + text)
}

pub trait Number: Copy + TryFrom<u64> + TryInto<u64> {}

impl<T: Copy + TryFrom<u64> + TryInto<u64>> Number for T {}

fn to_u64(number: impl Number) -> u64 {
    number.try_into().unwrap_or(u64::MAX)
}

fn size_within<T: Number>(bytes: u64, text: &str, range: RangeInclusive<u64>) -> Result<T> {
    let bytes = Some(bytes).filter(|size| range.contains(size));
    bytes.and_then(|bytes| T::try_from(bytes).ok()).with_context(|| {
        let (min, max) = (show_size(*range.start()), show_size(*range.end()));
        format!("{text:?} is out of range; give a size from {min} to {max}")
    })
}

/// Exactly, in the largest unit that divides it.
fn show_duration(duration: Duration) -> String {
    let units = [
        (86_400_000_000, "d"),
        (3_600_000_000, "h"),
        (60_000_000, "m"),
        (1_000_000, "s"),
        (1000, "ms"),
    ];
    let us = duration.as_micros();
    let (each, unit) =
        units.into_iter().find(|(each, _)| us.is_multiple_of(*each)).unwrap_or((1, "us"));
    if us == 0 { "0s".to_owned() } else { format!("{}{unit}", us / each) }
}

pub fn parse_flag(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => bail!("{text:?} is neither true nor false"),
    }
}

/// Exactly, in the largest unit that divides it.
pub fn show_size(bytes: u64) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    let unit = units.into_iter().find(|(bits, _)| bytes != 0 && bytes.trailing_zeros() >= *bits);
    unit.map_or_else(|| bytes.to_string(), |(bits, unit)| format!("{}{unit}", bytes >> bits))
}

/// An address to listen on: IP:PORT, HOST:PORT, or a port of the loopback interface.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    let loopback = text.strip_prefix("localhost:").unwrap_or(text);
    if let Ok(port) = loopback.parse() {
        return Ok(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port));
    }
    let found = text.to_socket_addrs().and_then(|mut all| {
        all.next().ok_or_else(|| std::io::Error::other("the name has no address"))
    });
    found.map_err(|why| {
        anyhow!("{text:?} is no address ({why}); write HOST:PORT, such as 127.0.0.1:7701")
    })
}

fn edit_distance(a: &str, b: &str) -> usize {
    let mut row: Vec<_> = (0..=b.len()).collect();
    for (i, x) in a.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.bytes().enumerate() {
            let best = (diagonal + usize::from(x != y)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[b.len()]
}
