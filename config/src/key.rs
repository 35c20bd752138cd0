//! One key of the file: how serde reads its value, and how the value replaces a default.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use toml::Value;

/// The syntax and range of a key's value.
pub trait Kind {
    type Value: Clone;

    fn read(value: &Value) -> Result<Self::Value>;

    /// The value in a standard form, for the kinds whose defaults `cairn node --check` shows.
    fn show(_: &Self::Value) -> Option<Value> {
        None
    }
}

/// A key of kind `K`, which the file may omit.
pub struct Key<K: Kind> {
    value: Option<K::Value>,
    /// What it serializes as: the file's value, or the one that [`Key::apply`] left in force.
    shown: Option<Value>,
}

impl<K: Kind> Key<K> {
    /// The value, if the file has one.
    pub fn get(&self) -> Option<K::Value> {
        self.value.clone()
    }

    /// Overwrites `setting`, which holds the default, if the file has a value. Either way, it
    /// records the value in force. `T` must be able to hold the whole of the kind's range.
    pub fn apply<T: Clone + TryFrom<K::Value> + TryInto<K::Value>>(&mut self, setting: &mut T) {
        if let Some(value) = self.get() {
            *setting = T::try_from(value).unwrap_or_else(|_| panic!("a key's range is too wide"));
        }
        let shown = setting.clone().try_into().ok().and_then(|value| K::show(&value));
        self.shown = shown.or(self.shown.take());
    }
}

impl<K: Kind> Default for Key<K> {
    fn default() -> Self {
        Self { value: None, shown: None }
    }
}

impl<'de, K: Kind> Deserialize<'de> for Key<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read = |shown| Ok(Self { value: Some(K::read(&shown)?), shown: Some(shown) });
        expand(Value::deserialize(deserializer)?)
            .and_then(read)
            .map_err(|error| de::Error::custom(format!("{error:#}")))
    }
}

impl<K: Kind> Serialize for Key<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.shown.serialize(serializer)
    }
}

/// One value as text, whether or not it was quoted.
pub fn text(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) | Value::Table(_) => bail!("it takes one value, not a list or a section"),
        other => Ok(other.to_string()),
    }
}

/// Trims strings and replaces each `${NAME}` in them, so that one file can serve many nodes.
fn expand(value: Value) -> Result<Value> {
    match value {
        Value::Array(all) => all.into_iter().map(expand).collect::<Result<_>>().map(Value::Array),
        Value::String(text) => {
            let (mut done, mut text) = (String::new(), text.trim());
            while let Some((before, rest)) = text.split_once("${") {
                let (name, after) = rest.split_once('}').context("a `${` has no `}`")?;
                let value = std::env::var(name).ok().with_context(|| {
                    format!("the environment has no variable {name:?}; set it, or write the value")
                })?;
                (done, text) = (done + before + &value, after);
            }
            Ok((done + text).into())
        }
        other => Ok(other),
    }
}
