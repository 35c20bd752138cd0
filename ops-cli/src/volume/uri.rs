//! Advice for a user who gives an import or export a URI instead of a file.

use std::path::Path;

/// The kind of a URI, by scheme. The advice leaves the URI out, since a shell would need it quoted.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Uri {
    Nbd,
    Other,
}

pub(super) fn of(path: &Path) -> Option<Uri> {
    let (scheme, _) = path.to_str()?.split_once("://")?;
    let is_scheme =
        !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    is_scheme.then(|| if scheme.starts_with("nbd") { Uri::Nbd } else { Uri::Other })
}

impl Uri {
    pub(super) fn import_advice(&self, name: &str) -> String {
        match self {
            Self::Nbd => format!(
                "an import reads a file or a pipe, not an NBD server; run `nbdcopy URI - | cairn \
                 volume import - {name} --raw --size $(nbdinfo --size URI)`"
            ),
            Self::Other => format!(
                "an import reads a file or a pipe, not a URI; download the file, or pipe it to \
                 `cairn volume import - {name}`, with --size for a raw image"
            ),
        }
    }

    pub(super) fn export_advice(&self, source: &str) -> String {
        match self {
            Self::Nbd => format!(
                "an export writes a file or a pipe, not to an NBD server; run `cairn volume export \
                 {source} - | nbdcopy - URI`"
            ),
            Self::Other => format!(
                "an export writes a file or a pipe, not to a URI; pipe `cairn volume export \
                 {source} -` to a program that uploads it"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_is_told_from_a_path() {
        for (text, expected) in [
            ("nbd://host/vm", Some(Uri::Nbd)),
            ("nbds+unix:///vm?socket=/run/nbd.sock", Some(Uri::Nbd)),
            ("https://host/debian.raw", Some(Uri::Other)),
            ("images/nbd://vm", None),
            ("nbd.raw", None),
        ] {
            assert_eq!(of(Path::new(text)), expected, "{text}");
        }
    }
}
