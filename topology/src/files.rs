//! Reading the small files of sysfs and procfs.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub(crate) fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The entries of a directory whose names begin with `prefix`, each with the rest of its name.
pub(crate) fn entries(directory: &Path, prefix: &str) -> Vec<(String, PathBuf)> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    all.filter_map(|it| Some((it.file_name().to_str()?.strip_prefix(prefix)?.into(), it.path())))
        .collect()
}

/// The entries that are named by `prefix` and a number, in the order of the numbers.
pub(crate) fn numbered_entries(directory: &Path, prefix: &str) -> Vec<(u32, PathBuf)> {
    let all = entries(directory, prefix).into_iter();
    let mut numbered: Vec<_> =
        all.filter_map(|(it, path)| Some((it.parse().ok()?, path))).collect();
    numbered.sort();
    numbered
}

/// The CPUs in a file such as `0-3,8`.
pub(crate) fn cpu_list(path: &Path) -> Vec<usize> {
    cairn_reactor::parse_cpu_list(&value::<String>(path).unwrap_or_default()).into_iter().collect()
}
