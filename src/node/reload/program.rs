//! The program that is installed at the path by which this process was started.

use std::{
    env,
    ffi::CString,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

/// A program file, as it was when it was found.
pub struct Program {
    pub path: PathBuf,
    identity: Identity,
}

/// A file's device and inode, and when it last changed.
type Identity = (u64, u64, i64, i64);

fn identity(path: &Path) -> Result<Identity> {
    let file = fs::metadata(path).with_context(|| format!("cannot find the program {path:?}"))?;
    Ok((file.dev(), file.ino(), file.ctime(), file.ctime_nsec()))
}

fn own_name() -> PathBuf {
    env::args_os().next().unwrap_or_default().into()
}

impl Program {
    /// Looks where `execvp` would.
    pub fn find() -> Result<Self> {
        let mut path = own_name();
        if !path.as_os_str().as_bytes().contains(&b'/') {
            let directories = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
            // An empty entry is the working directory.
            let in_directory = |directory| Path::new(".").join::<PathBuf>(directory).join(&path);
            let runs = |file: &PathBuf| file.is_file() && access(file, Access::EXEC_OK).is_ok();
            let found = env::split_paths(&directories).map(in_directory).find(runs);
            path = found.with_context(|| format!("cannot find the program {path:?} in PATH"))?;
        }
        Ok(Self { identity: identity(&path)?, path })
    }

    pub fn is_at(&self, path: &Path) -> bool {
        identity(path).is_ok_and(|found| found == self.identity)
    }

    /// Handing work over can take long enough for another program to be installed.
    pub fn check_unchanged(&self) -> Result<()> {
        ensure!(
            identity(&self.path)? == self.identity,
            "{:?} has changed since it was checked; reload again",
            self.path
        );
        Ok(())
    }
}

/// A process that has started itself through `/proc` would be listed as `exe`.
pub fn restore_name() {
    if let Some(Ok(name)) = own_name().file_name().map(|name| CString::new(name.as_bytes())) {
        rustix::thread::set_name(&name).ok();
    }
}
