//! Reads `cairn.toml`, the configuration file of daemons, commands and programs.
//! `docs/reference/configuration.md` lists its keys.
//!
//! This crate owns the keys, the syntax and range of each value, and errors that name the line. It
//! must not know the servers: their defaults are their own, and the binary checks that a daemon's
//! keys fit together.

mod key;
pub mod kinds;
pub mod schema;
mod source;
#[cfg(test)]
mod tests;
mod units;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use cairn_security::Protection;
pub use key::{Key, Kind};
use schema::Keys;
pub use source::{Error, Source, read_table};
pub use units::{parse_duration, parse_rate, parse_size, show_size};

/// What any process needs in order to reach a cluster.
#[derive(Clone, Debug)]
pub struct ClientConfig {
    /// HOST:PORT. One master that answers is enough to learn of the others.
    pub masters: Vec<String>,
    /// The credential's directory. Only commands that work offline can do without it.
    pub credential: Option<PathBuf>,
    pub protection: Protection,
    /// Whether links to servers on this host move to shared memory.
    pub shared_memory: bool,
}

impl ClientConfig {
    pub fn load(path: &Path) -> Result<Self, Error> {
        File::load(path)?.client()
    }
}

/// A configuration file whose keys are all known, and whose values are each valid.
pub struct File {
    pub keys: Keys,
    pub source: Source,
}

impl File {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(path, &source::read(path)?)
    }

    /// Takes `bytes` as the contents of the file at `path`.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let (keys, source) = Source::parse(path, bytes)?;
        // serde would take a list for a section's values, in the order of its keys.
        if let Some(name) = Keys::SECTIONS.into_iter().find(|name| source.has_value(name)) {
            let cause = format!("this is a section; write [{name}] on a line of its own");
            return Err(source.error(format!("{}: {cause}", source.locate(name))));
        }
        Ok(Self { keys, source })
    }

    /// The keys that concern every process.
    pub fn client(&self) -> Result<ClientConfig, Error> {
        let (keys, fabric) = (&self.keys, self.keys.fabric.as_ref());
        let missing = "`masters` is missing; list them, as in masters = [\"10.0.0.1:7700\"]";
        Ok(ClientConfig {
            masters: keys.masters.get().ok_or_else(|| self.source.error(missing.into()))?,
            credential: self.source.path_of(&keys.credential),
            protection: fabric.and_then(|it| it.protection.get()).unwrap_or_default(),
            shared_memory: fabric.and_then(|it| it.shared_memory.get()).unwrap_or(true),
        })
    }

    /// The file's values and the defaults that [`Key::apply`] has recorded, by `section.key`.
    pub fn settings(&self) -> BTreeMap<String, toml::Value> {
        let mut settings = BTreeMap::new();
        for (name, value) in toml::Table::try_from(&self.keys).expect("keys hold TOML values") {
            match value {
                toml::Value::Table(section) => settings
                    .extend(section.into_iter().map(|(key, it)| (format!("{name}.{key}"), it))),
                value => drop(settings.insert(name, value)),
            }
        }
        settings
    }

    /// [`File::settings`] as the lines of a file, in which a comment marks each default.
    pub fn settings_as_lines(&self) -> Vec<String> {
        let mut prefix = String::new();
        let mark = |line: &str| match line.split_once(" = ") {
            Some((key, _)) if self.source.has_value(&format!("{prefix}{key}")) => line.to_owned(),
            Some(_) => format!("{line}  # default"),
            None => {
                prefix = format!("{}.", line.trim_matches(['[', ']']));
                line.to_owned()
            }
        };
        toml::to_string(&self.keys).expect("keys hold TOML values").lines().map(mark).collect()
    }
}
