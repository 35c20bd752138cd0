//! Finding a node's disks by their identifiers when their names have changed, as `/dev/sdb` can at
//! any reboot. It only reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use cairn_protocol::{ChunkId, ClusterId, DiskId, pb};
use cairn_reactor::{disk::NvmeName, try_block_on};
use cairn_ussfs::{DiskIdentity, OfflineDisk};
use cairn_ussfs_cli::read_identity;
use rustix::fs::{major, minor};

/// A device that has not answered by then is passed over.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for reading all of a disk's metadata.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(30);
const CANDIDATES_MAX: usize = 1024;
/// Volumes may need this very node to be read, and hold what their users wrote. The others are
/// never disks.
const NEVER_SEARCHED: [&str; 5] = ["nbd", "ublkb", "sr", "fd", "zram"];

/// What is at a configured path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PathContents {
    Own(DiskId),
    BlankDevice,
    /// Nothing, or something that a mount would refuse.
    Wrong,
    /// Only a mount can tell, or should.
    Undecided,
}

/// The configured paths, and what is at each.
pub struct DiskScan {
    cluster: ClusterId,
    paths: Vec<(PathBuf, PathContents)>,
}

/// The paths to mount, and the configured ones in whose stead some of them are.
#[derive(Default)]
pub struct LocatedDisks {
    pub paths: Vec<PathBuf>,
    pub passed_over: Vec<pb::UnmountedDisk>,
}

/// Whether `path` has the disk as the masters know it, and not a snapshot or backup of it. A mount
/// would write to it before they could tell. None if it is unreadable, or a 0.1.0 master leads.
fn is_current(path: &Path, disk: &pb::DiskStatus) -> Option<bool> {
    let newest_known = disk.newest_chunk?;
    let read = async {
        let contents = OfflineDisk::open(path).ok()?.read().await.ok()??;
        let newest = contents.fs().chunk_before(ChunkId::NONE).unwrap_or_default();
        Some(contents.revision() >= disk.revision && newest.0 >= newest_known)
    };
    try_block_on(read).ok()?
}

fn is_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.file_type().is_block_device())
}

/// The results of the reads that succeed in time. A device that hangs keeps only a thread of its own.
fn read_each<T: Send + 'static>(
    limit: Duration,
    reads: impl Iterator<Item = (PathBuf, impl FnOnce(&Path) -> Option<T> + Send + 'static)>,
) -> BTreeMap<PathBuf, T> {
    let ((report, reports), limit) = (mpsc::channel(), Instant::now() + limit);
    for (path, read) in reads {
        let report = report.clone();
        let read = move || read(&path).and_then(|result| report.send((path, result)).ok());
        thread::Builder::new().name("identify".into()).spawn(read).ok();
    }
    drop(report);
    let next = || reports.recv_timeout(limit.saturating_duration_since(Instant::now())).ok();
    std::iter::from_fn(next).collect()
}

fn identify(paths: impl Iterator<Item = PathBuf>) -> BTreeMap<PathBuf, DiskIdentity> {
    let read = |path: &Path| read_identity(path).ok();
    let readable = paths.filter(|path| path.is_file() || is_device(path));
    read_each(IDENTIFY_TIMEOUT, readable.map(|path| (path, read)))
}

/// The block devices in the directories of a path and of what it links to. If it is a file, the
/// files too.
fn neighbours(path: &Path) -> impl Iterator<Item = PathBuf> {
    let is_searched = |device: &Path| {
        let Ok(number) = device.metadata().map(|it| it.rdev()) else { return false };
        let link = fs::read_link(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
        let name = link.as_deref().unwrap_or(device).file_name().unwrap_or_default();
        !NEVER_SEARCHED.iter().any(|kind| name.to_string_lossy().starts_with(kind))
    };
    let locations = [Some(path.to_owned()), path.canonicalize().ok()].into_iter().flatten();
    let entries = locations.filter_map(|it| fs::read_dir(it.parent()?).ok()).flatten().flatten();
    let takes_files = path.is_file();
    let fits = move |it: &PathBuf| is_device(it) && is_searched(it) || takes_files && it.is_file();
    entries.map(|entry| entry.path()).filter(fits)
}

/// The same for all names of one device or file.
fn inode(path: &Path) -> Option<(u64, u64)> {
    let file = path.metadata().ok()?;
    Some(if file.is_file() { (file.dev(), file.ino()) } else { (0, file.rdev()) })
}

impl DiskScan {
    /// This blocks, as does [`Self::search`].
    pub fn new(cluster: ClusterId, paths: Vec<PathBuf>) -> Self {
        let identities = identify(paths.iter().cloned());
        let classify = |path: &PathBuf| match identities.get(path) {
            Some(&DiskIdentity::Ussfs { cluster: of, disk }) if of == cluster => {
                PathContents::Own(disk)
            }
            Some(DiskIdentity::Ussfs { cluster: ClusterId::NONE, .. }) => PathContents::Undecided,
            Some(DiskIdentity::Zeros) if is_device(path) => PathContents::BlankDevice,
            Some(DiskIdentity::Zeros | DiskIdentity::Unreadable) => PathContents::Undecided,
            Some(_) => PathContents::Wrong,
            None if !matches!(NvmeName::of(path), Ok(None)) => PathContents::Undecided,
            // One that cannot be read may be ours and failing, with a backup of it nearby.
            None if path.try_exists().is_ok_and(|exists| !exists) => PathContents::Wrong,
            None => PathContents::Undecided,
        };
        Self { cluster, paths: paths.iter().map(|path| (path.clone(), classify(path))).collect() }
    }

    fn unmatched_paths(&self) -> impl Iterator<Item = &PathBuf> {
        let paths = self.paths.iter();
        paths
            .filter(|(_, it)| matches!(it, PathContents::Wrong | PathContents::BlankDevice))
            .map(|(path, _)| path)
    }

    /// Whether a search could change anything.
    pub fn has_unmatched_paths(&self) -> bool {
        self.unmatched_paths().next().is_some()
    }

    /// `known` are the disks that the masters list for this node, and `mounted` those that it holds.
    pub fn search(self, known: &[pb::DiskStatus], mounted: &[PathBuf]) -> LocatedDisks {
        let is_listed =
            |id| self.paths.iter().any(|(_, found)| *found == PathContents::Own(DiskId(id)));
        let missing: Vec<_> = known.iter().filter(|disk| !is_listed(disk.id)).collect();
        let mut seen: BTreeSet<_> = self.paths.iter().map(|(path, _)| inode(path)).collect();
        let near: BTreeSet<_> = self
            .unmatched_paths()
            .filter(|_| !missing.is_empty())
            .flat_map(|it| neighbours(it))
            .collect();
        // A disk that is mounted keeps the name by which it was.
        let held = mounted.iter().filter(|it| near.iter().any(|other| inode(other) == inode(it)));
        let near =
            held.chain(&near).filter(|path| seen.insert(inode(path))).take(CANDIDATES_MAX).cloned();
        let as_sought = |(path, identity)| match identity {
            DiskIdentity::Ussfs { cluster, disk } if cluster == self.cluster => {
                Some((path, *missing.iter().find(|known| known.id == disk.0)?))
            }
            _ => None,
        };
        let copies: Vec<_> = identify(near).into_iter().filter_map(as_sought).collect();
        let unmounted = copies.iter().filter(|(path, _)| !mounted.contains(path));
        let mut current = read_each(
            VERIFY_TIMEOUT,
            unmounted.map(|(path, known)| {
                let known = (*known).clone();
                (path.clone(), move |path: &Path| is_current(path, &known))
            }),
        );
        current.extend(mounted.iter().map(|path| (path.clone(), true)));
        let mut unused: BTreeMap<u64, Vec<PathBuf>> = BTreeMap::new();
        for (path, known) in copies.iter().filter(|(path, _)| current.get(path) != Some(&false)) {
            unused.entry(known.id).or_default().push(path.clone());
        }
        // Only the operator knows which of two equal copies is to be written.
        let mut locations = BTreeMap::new();
        for (&id, paths) in &unused {
            let mut verified = paths.iter().filter(|path| current.contains_key(*path));
            match (verified.next(), verified.next()) {
                (Some(path), None) => drop(locations.insert(id, path.clone())),
                _ => tracing::warn!(
                    disk = %DiskId(id),
                    ?paths,
                    "cannot tell which of these, if any, is the disk and not a copy; list the right one"
                ),
            }
        }
        unused.retain(|id, _| !locations.contains_key(id));
        assign(self.paths, &missing, locations, &unused)
    }
}

fn left_untouched(path: &Path, cause: String) -> pb::UnmountedDisk {
    tracing::warn!("{cause}");
    pb::UnmountedDisk { path: path.to_string_lossy().into_owned(), cause, ..Default::default() }
}

/// Puts the disks that were found at other `locations` in place of paths that hold no disk of ours.
/// `unused` are the disks that were found, but have no one place that is known to be current.
fn assign(
    mut paths: Vec<(PathBuf, PathContents)>,
    missing: &[&pb::DiskStatus],
    mut locations: BTreeMap<u64, PathBuf>,
    unused: &BTreeMap<u64, Vec<PathBuf>>,
) -> LocatedDisks {
    let mut passed_over = Vec::new();
    let was_at = |disk: &pb::DiskStatus, path: &Path| disk.path == path.to_string_lossy();
    let mut substitute = |(path, found): &mut (PathBuf, PathContents), disk: &pb::DiskStatus| {
        let Some(location) = locations.remove(&disk.id) else { return false };
        let cause = format!(
            "{path:?} holds no disk of this node and was left untouched, and disk {} serves from \
             {location:?} in its stead; list that disk by its name in /dev/disk/by-id, and \
             reload the node",
            DiskId(disk.id)
        );
        passed_over.push(left_untouched(path, cause));
        (*path, *found) = (location, PathContents::Own(DiskId(disk.id)));
        true
    };
    let is_unmatched = |it: &&mut (_, PathContents)| {
        matches!(it.1, PathContents::Wrong | PathContents::BlankDevice)
    };
    for entry in paths.iter_mut().filter(is_unmatched) {
        let path = entry.0.clone();
        let mut previous = missing.iter().filter(|disk| was_at(disk, &path));
        previous.any(|disk| disk.state != "retired" && substitute(entry, disk));
    }
    // A blank device is not formatted while a disk with data is off the list. But a path whose own
    // disk is gone must not keep one that the operator has taken off it.
    let is_wanted = |it: &&&pb::DiskStatus| it.state != "retired" && it.replicas > 0;
    for entry in paths.iter_mut().filter(is_unmatched) {
        if entry.1 == PathContents::BlankDevice
            || !missing.iter().any(|disk| was_at(disk, &entry.0))
        {
            missing.iter().filter(is_wanted).any(|disk| substitute(entry, disk));
        }
    }
    let unplaced = missing.iter().filter(is_wanted).find_map(|it| unused.get_key_value(&it.id));
    if let Some((&id, copies)) = unplaced {
        for (path, _) in paths.extract_if(.., |(_, found)| *found == PathContents::BlankDevice) {
            let cause = format!(
                "{path:?} is blank and was left untouched, since disk {} is not listed and seems \
                 to be at {copies:?}; list that disk by its name in /dev/disk/by-id, and reload \
                 the node",
                DiskId(id)
            );
            passed_over.push(left_untouched(&path, cause));
        }
    }
    LocatedDisks { paths: paths.into_iter().map(|(path, _)| path).collect(), passed_over }
}

#[cfg(test)]
mod tests {
    use super::{PathContents::*, *};

    #[test]
    fn a_disk_found_at_another_path_is_substituted_by_table() {
        let disk = |id, path: &str, state: &str, replicas| pb::DiskStatus {
            id,
            path: path.into(),
            state: state.into(),
            replicas,
            ..Default::default()
        };
        // Disk 1 is at z, and disk 2 nowhere.
        for (at_b, missing, used) in [
            (Wrong, vec![disk(1, "b", "down", 0)], "z"),
            (BlankDevice, vec![disk(1, "b", "down", 9)], "z"),
            // The names have changed a second time, or three have gone round.
            (Wrong, vec![disk(1, "y", "down", 9)], "z"),
            (BlankDevice, vec![disk(1, "z", "up", 9)], "z"),
            // The operator is replacing it, or taking it out.
            (BlankDevice, vec![disk(1, "z", "up", 0)], "b"),
            (BlankDevice, vec![disk(1, "b", "retired", 9)], "b"),
            (Wrong, vec![disk(1, "z", "up", 0)], "b"),
            (Wrong, vec![disk(1, "z", "up", 9), disk(2, "b", "missing", 9)], "b"),
            (Undecided, vec![disk(1, "b", "down", 9)], "b"),
            (Wrong, vec![], "b"),
        ] {
            let paths = vec![("a".into(), Own(DiskId(3))), ("b".into(), at_b)];
            let locations = BTreeMap::from([(1, "z".into())]);
            let found =
                assign(paths, &missing.iter().collect::<Vec<_>>(), locations, &BTreeMap::new());
            assert_eq!(found.passed_over.len(), usize::from(used == "z"));
            assert_eq!(found.paths, ["a", used].map(PathBuf::from), "{at_b:?} with {missing:?}");
        }
    }

    #[test]
    fn a_blank_device_is_kept_blank_while_a_disk_with_replicas_has_no_certain_place() {
        for (replicas, used) in [(9, &["a"][..]), (0, &["a", "b"])] {
            let disk = pb::DiskStatus { id: 1, replicas, ..Default::default() };
            let paths = vec![("a".into(), Own(DiskId(3))), ("b".into(), BlankDevice)];
            let unused = BTreeMap::from([(1, vec!["y".into(), "z".into()])]);
            let found = assign(paths, &[&disk], BTreeMap::new(), &unused);
            assert_eq!(found.paths, used.iter().map(PathBuf::from).collect::<Vec<_>>());
            assert_eq!(found.passed_over.len(), 2 - used.len());
        }
    }
}
