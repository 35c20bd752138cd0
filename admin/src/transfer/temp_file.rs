//! The temporary file that an export writes, which must not outlive a failed or killed export.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FlockOperation, OFlags, flock, linkat};
use tempfile::{Builder, TempPath};

const PREFIX: &str = "cairn-export-";
const SUFFIX: &str = ".partial";
/// A free lock does not prove that a file is abandoned, since some network file systems hide locks
/// from other hosts. So the file must also be this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// An export's output until it is complete and gets its final name.
pub(super) enum TempFile {
    /// An `O_TMPFILE` file, named only by this path under `/proc`. The kernel frees it with the
    /// process.
    Unnamed(PathBuf),
    /// For file systems without `O_TMPFILE`, such as NFS. The file is locked while it is open.
    Named(TempPath),
}

fn names() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(PREFIX).suffix(SUFFIX);
    builder
}

impl TempFile {
    /// The file is readable by its owner only, and must stay open until [`Self::persist`].
    pub(super) fn create(directory: &Path) -> io::Result<(File, Self)> {
        remove_abandoned(directory);
        Self::unnamed(directory).map_or_else(|| Self::named(directory), Ok)
    }

    fn unnamed(directory: &Path) -> Option<(File, Self)> {
        let flags = OFlags::TMPFILE.bits().cast_signed();
        let file =
            File::options().write(true).mode(0o600).custom_flags(flags).open(directory).ok()?;
        let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        link.exists().then_some((file, Self::Unnamed(link)))
    }

    fn named(directory: &Path) -> io::Result<(File, Self)> {
        let (file, path) = names().tempfile_in(directory)?.into_parts();
        // Where locking fails, it also fails for another export, which then leaves the file alone.
        let _ = flock(&file, FlockOperation::NonBlockingLockExclusive);
        Ok((file, Self::Named(path)))
    }

    pub(super) fn persist(self, path: &Path, overwrite: bool) -> io::Result<()> {
        let link = |from: &Path, to: &Path| -> io::Result<()> {
            Ok(linkat(CWD, from, CWD, to, AtFlags::SYMLINK_FOLLOW)?)
        };
        let named = match self {
            Self::Unnamed(from) if !overwrite => return link(&from, path),
            // Only a rename replaces a file in one step.
            Self::Unnamed(from) => {
                let directory = path.parent().expect("it was made there");
                names().make_in(directory, |to| link(&from, to))?.into_temp_path()
            }
            Self::Named(named) => named,
        };
        let renamed = if overwrite { named.persist(path) } else { named.persist_noclobber(path) };
        renamed.map_err(|failure| failure.error)
    }
}

/// Removes the named files of exports that were killed.
fn remove_abandoned(directory: &Path) {
    let remove = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let random = name.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?;
        let metadata = entry.metadata().ok()?;
        let is_ours = random.len() == 6 && metadata.is_file();
        if !is_ours || metadata.modified().ok()?.elapsed().ok()? < ABANDONED_AFTER {
            return None;
        }
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let file = File::options().write(true).custom_flags(flags).open(entry.path()).ok()?;
        flock(&file, FlockOperation::NonBlockingLockExclusive).ok()?;
        fs::remove_file(entry.path()).ok()
    };
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        remove(entry);
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_named_file_is_removed_only_once_it_is_old_and_its_export_has_ended() {
        let directory = tempfile::tempdir().unwrap();
        let begin = |age| {
            let (file, temp_file) = TempFile::named(directory.path()).unwrap();
            file.set_modified(SystemTime::now() - age).unwrap();
            (file, temp_file)
        };
        let kill = |(_, temp_file)| match temp_file {
            TempFile::Named(path) => path.keep().unwrap(),
            TempFile::Unnamed(_) => unreachable!("it was made with a name"),
        };
        let (_open, running) = begin(2 * ABANDONED_AFTER);
        let (old, recent) = (kill(begin(2 * ABANDONED_AFTER)), kill(begin(Duration::ZERO)));
        let other = directory.path().join("cairn-export-of-monday.partial");
        File::create(&other).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();

        drop(TempFile::create(directory.path()).unwrap());
        assert_eq!([old, recent, other].map(|path| path.exists()), [false, true, true]);
        running.persist(&directory.path().join("image"), false).unwrap();
    }
}
