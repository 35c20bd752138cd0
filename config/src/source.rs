//! From a file's bytes to serde's structs, keeping the positions that errors need.

use std::{
    fs,
    io::{ErrorKind, Read},
    ops::Range,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use crate::{
    Key,
    kinds::{self, FilePath},
};

const FILE_MAX_BYTES: u64 = 256 << 10;

/// Why a configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the configuration {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: String },
    /// `cause` begins with the line, unless it is about a key that is missing.
    #[error("in {path:?}: {cause}")]
    Invalid { path: PathBuf, cause: String },
}

pub fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let read =
        fs::File::open(path).and_then(|it| it.take(FILE_MAX_BYTES + 1).read_to_end(&mut bytes));
    let cause = match read {
        Ok(length) if length as u64 <= FILE_MAX_BYTES => return Ok(bytes),
        Ok(_) => "it is too large to be a configuration file".to_owned(),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            "permission denied; run this as a user who may read it".to_owned()
        }
        Err(error) => error.to_string(),
    };
    Err(Error::Unreadable { path: path.into(), cause })
}

/// Reads a file in order to edit it: its keys are normalized, and its values are not checked.
pub fn read_table(path: &Path) -> Result<toml::Table, Error> {
    Ok(Source::parse(path, &read(path)?)?.0)
}

/// Where a file is, and where each of its values is written.
pub struct Source {
    path: PathBuf,
    /// What relative paths start from.
    directory: PathBuf,
    text: String,
    /// Each `section.key` that has a value, with the span of `key = value`.
    values: Vec<(String, Range<usize>)>,
}

impl Source {
    pub(crate) fn parse<T: DeserializeOwned>(
        path: &Path,
        bytes: &[u8],
    ) -> Result<(T, Self), Error> {
        // As the Encoding Standard has it, a byte order mark may select UTF-16 instead.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        let mut directory = std::path::absolute(path)
            .map_err(|error| Error::Unreadable { path: path.into(), cause: error.to_string() })?;
        directory.pop();
        let mut source =
            Self { path: path.into(), directory, text: text.to_string(), values: Vec::new() };
        if let Some(at) = text.find(|c| c == '\0' || is_malformed && c == '\u{fffd}') {
            let cause = format!("line {} is not UTF-8; save the file as UTF-8", source.line(at));
            return Err(source.error(cause));
        }
        let (table, mut errors) = DeTable::parse_recoverable(&text);
        let span = table.span();
        let table = source.normalize("", table.into_inner(), &mut errors)?;
        if let Some(error) = errors.iter().min_by_key(|error| start(error)) {
            return Err(source.error(source.explain_syntax(error)));
        }
        match T::deserialize(Deserializer::from(Spanned::new(span, table))) {
            Ok(keys) => Ok((keys, source)),
            Err(error) => Err(source.error(source.explain_value(&error))),
        }
    }

    /// Puts keys in lower case with `_` between words, and records where they are. A simple value
    /// that lacks its quotes, such as `10s` or `True`, becomes a string, and leaves `errors`.
    fn normalize<'i>(
        &mut self,
        prefix: &str,
        table: DeTable<'i>,
        errors: &mut Vec<toml::de::Error>,
    ) -> Result<DeTable<'i>, Error> {
        let mut normalized = DeTable::new();
        for (key, mut value) in table {
            let name = key.get_ref().trim().to_lowercase().replace(['-', ' '], "_");
            let (full_name, span) = (format!("{prefix}{name}"), value.span());
            if let DeValue::Table(section) = value.get_mut() {
                *section =
                    self.normalize(&format!("{full_name}."), std::mem::take(section), errors)?;
            } else {
                let is_inside = |error: &_| (span.start..=span.end).contains(&start(error));
                if let Some(text) = self.simple_value(span.clone())
                    && errors.extract_if(.., |error| is_inside(error)).count() > 0
                {
                    *value.get_mut() = DeValue::String(text.to_owned().into());
                }
                self.values.push((full_name.clone(), key.span().start..span.end));
            }
            if normalized.insert(Spanned::new(key.span(), name.into()), value).is_some() {
                let line = self.line(key.span().start);
                let cause = format!("line {line}: the key {full_name:?} is given twice; keep one");
                return Err(self.error(cause));
            }
        }
        Ok(normalized)
    }

    /// The text at `span`, if it is simple enough to need no quotes, and all that its line has left.
    fn simple_value(&self, span: Range<usize>) -> Option<&str> {
        let (text, rest) = (self.text.get(span.clone())?, self.text[span.end..].lines().next());
        let is_simple = |c: char| c.is_ascii_alphanumeric() || " ._-:/%".contains(c);
        // A `#` that follows at once may be part of a path.
        let ends_line = rest.is_none_or(|rest| {
            rest.trim().is_empty() || !rest.starts_with('#') && rest.trim().starts_with('#')
        });
        (!text.is_empty() && text.chars().all(is_simple) && ends_line).then_some(text)
    }

    fn explain_syntax(&self, error: &toml::de::Error) -> String {
        let line = self.line(start(error));
        let text = self.text.lines().nth(line - 1).unwrap_or_default();
        let shown: String = text.trim().chars().take(100).collect();
        let cause = match text.contains('\u{a0}') {
            true => "it has a no-break space; type an ordinary one",
            false => error.message(),
        };
        format!("line {line}, {shown:?}, is not TOML: {cause}")
    }

    fn explain_value(&self, error: &toml::de::Error) -> String {
        let (at, message) = (start(error), error.message());
        let key = self.values.iter().find(|(_, span)| span.contains(&at)).map(|(key, _)| key);
        let unknown = message.strip_prefix("unknown field `");
        let cause = match (unknown.and_then(|rest| rest.rsplit_once("`, expected ")), key) {
            (Some((name, known)), _) => {
                let prefix = key.and_then(|key| key.strip_suffix(name)).unwrap_or_default();
                explain_unknown(prefix, name, known.split('`').skip(1).step_by(2).collect())
            }
            (None, Some(key)) => format!("`{key}`: {message}"),
            (None, None) => message.to_owned(),
        };
        format!("line {}: {}", self.line(at), cause.replace(char::is_control, "?"))
    }

    fn line(&self, at: usize) -> usize {
        1 + self.text.bytes().take(at).filter(|&byte| byte == b'\n').count()
    }

    pub(crate) fn error(&self, cause: String) -> Error {
        Error::Invalid { path: self.path.clone(), cause }
    }

    /// Whether the file gives `section.key` a value.
    pub fn has_value(&self, key: &str) -> bool {
        self.values.iter().any(|(name, _)| name == key)
    }

    /// The line and the name of `section.key`, to begin a message about its value.
    pub fn locate(&self, key: &str) -> String {
        let found = self.values.iter().find(|(name, _)| name == key);
        let line = found.map(|(_, span)| format!("line {}: ", self.line(span.start)));
        format!("{}`{key}`", line.unwrap_or_default())
    }

    /// Makes a path absolute, if it is relative to the file.
    pub fn resolve(&self, path: FilePath) -> PathBuf {
        match path {
            FilePath::Relative(path) => self.directory.join(path).components().collect(),
            FilePath::Resolved(path) => path,
        }
    }

    /// The [resolved](Self::resolve) value of `key`.
    pub fn path_of(&self, key: &Key<kinds::Path>) -> Option<PathBuf> {
        key.get().map(|path| self.resolve(path))
    }
}

fn start(error: &toml::de::Error) -> usize {
    error.span().map_or(0, |span| span.start)
}

fn explain_unknown(prefix: &str, name: &str, known: Vec<&str>) -> String {
    let nearest = known.iter().map(|key| (strsim::levenshtein(name, key), key)).min();
    let (keys, elsewhere) = (known.join(", "), "the node's own keys go above the first section");
    let advice = match nearest {
        Some((..=2, key)) => format!("did you mean `{prefix}{key}`?"),
        _ if prefix.is_empty() => format!("the keys here are {keys}"),
        _ => format!("the keys here are {keys} ({elsewhere})"),
    };
    format!("unknown key `{prefix}{name}`; {advice}")
}
