//! The limits of this process's control group, in either version. Those of its parents apply too.

use std::path::{Path, PathBuf};

use crate::files::value;

/// The quota in whole CPUs, rounded down.
pub(crate) fn cpu_quota(root: &Path) -> Option<usize> {
    let quota = |group: &PathBuf| -> Option<usize> {
        let (quota_us, period_us): (usize, usize) = match value::<String>(group.join("cpu.max")) {
            Some(text) => {
                let (quota, period) = text.split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => {
                (value(group.join("cpu.cfs_quota_us"))?, value(group.join("cpu.cfs_period_us"))?)
            }
        };
        quota_us.checked_div(period_us)
    };
    groups(root, "cpu").iter().filter_map(quota).min()
}

pub(crate) fn memory_bytes(root: &Path) -> Option<u64> {
    let limits = |group: PathBuf| {
        ["memory.max", "memory.high", "memory.limit_in_bytes"].map(|it| value(group.join(it)))
    };
    groups(root, "memory").into_iter().flat_map(limits).flatten().min()
}

/// The directories of the process's group and of its parents. In a container the mount may show
/// only the group itself, at its top.
fn groups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let text: String = value(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut found = Vec::new();
    for line in text.lines() {
        let mount = root.join("sys/fs/cgroup");
        let (mount, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (mount, path),
            [_, names, path] if names.split(',').any(|it| it == controller) => {
                (mount.join(controller), path)
            }
            _ => continue,
        };
        found.extend(Path::new(path.trim_start_matches('/')).ancestors().map(|it| mount.join(it)));
    }
    found
}
