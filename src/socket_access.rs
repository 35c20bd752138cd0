//! The owner and the mode of a Unix socket's file, which decide who can connect to it.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown},
    },
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use cairn_config::kinds::parse_mode;
use rustix::{
    fs::{MemfdFlags, Mode, OFlags, memfd_create},
    process::{getegid, geteuid},
};

const PRIVATE: u32 = 0o600;
const SHARED_WITH_GROUP: u32 = 0o660;

/// A uid, a gid or both, as `chown` takes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketOwner {
    user: Option<u32>,
    group: Option<u32>,
}

/// By default only this process's user can connect.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct SocketAccess {
    /// Who owns the socket: USER, USER:GROUP or :GROUP [default: whoever runs this]
    #[arg(long = "socket-owner", value_name = "OWNER", value_parser = parse_owner)]
    pub owner: Option<SocketOwner>,
    /// The socket's mode, in octal [default: 0600, or 0660 if the owner names a group]
    #[arg(long = "socket-mode", value_name = "MODE", value_parser = parse_mode)]
    pub mode: Option<u32>,
}

/// To `chown`, the highest number means no change.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// A name or a number.
pub fn parse_user(text: &str) -> Result<u32> {
    let uid = parse_id(text).or_else(|| Some(uzers::get_user_by_name(text)?.uid()));
    uid.with_context(|| format!("this host has no user {text:?}; see `getent passwd`"))
}

fn parse_group(text: &str) -> Result<u32> {
    let gid = parse_id(text).or_else(|| Some(uzers::get_group_by_name(text)?.gid()));
    gid.with_context(|| format!("this host has no group {text:?}; see `getent group`"))
}

pub fn parse_owner(text: &str) -> Result<SocketOwner> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    let [user, group] = [user, group].map(|name| Some(name.trim()).filter(|it| !it.is_empty()));
    ensure!(user.or(group).is_some(), "{text:?} names nobody; write USER, USER:GROUP or :GROUP");
    Ok(SocketOwner {
        user: user.map(parse_user).transpose()?,
        group: group.map(parse_group).transpose()?,
    })
}

impl SocketAccess {
    pub fn mode(&self) -> u32 {
        let has_group = self.owner.is_some_and(|owner| owner.group.is_some());
        self.mode.unwrap_or(if has_group { SHARED_WITH_GROUP } else { PRIVATE })
    }

    /// Checks that this process may set this owner and mode, without touching a socket.
    pub fn check(&self) -> Result<()> {
        let dummy = File::from(memfd_create("cairn-socket", MemfdFlags::CLOEXEC)?);
        self.change(&dummy, getegid().as_raw())
    }

    /// Gives a socket exactly these rights, whatever it had.
    pub fn apply(&self, socket: &Path) -> Result<()> {
        // Whoever can write to the directory could put a link there between two calls.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = rustix::fs::open(socket, flags, Mode::empty());
        let file = File::from(file.with_context(|| format!("cannot find {socket:?}"))?);
        ensure!(file.metadata()?.file_type().is_socket(), "{socket:?} is no longer a socket");
        let directory = fs::metadata(socket.with_file_name("."))?;
        let inherits_group = Mode::from_raw_mode(directory.mode()).contains(Mode::SGID);
        self.change(&file, if inherits_group { directory.gid() } else { getegid().as_raw() })
    }

    fn change(&self, file: &File, default_gid: u32) -> Result<()> {
        let (SocketOwner { user, group }, own_uid) =
            (self.owner.unwrap_or_default(), geteuid().as_raw());
        let (uid, gid) = (user.unwrap_or(own_uid), group.unwrap_or(default_gid));
        let now = file.metadata()?;
        // A group without rights does not matter, and some file systems choose their own.
        let has_group = now.gid() == gid || (group.is_none() && self.mode() == PRIVATE);
        if now.uid() == uid && has_group && now.mode() & 0o777 == self.mode() {
            return Ok(());
        }
        // `fchmod` does not work on an `O_PATH` descriptor.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let chmod = |mode| fs::set_permissions(&path, Permissions::from_mode(mode));
        // In this order, no step admits a user whom both the old and the new rights deny.
        let steps = || -> io::Result<()> {
            chown(&path, Some(own_uid), None)?;
            chmod(PRIVATE)?;
            chown(&path, None, Some(gid))?;
            chmod(self.mode())?;
            chown(&path, Some(uid), None)
        };
        steps().map_err(|cause| match cause.kind() {
            ErrorKind::PermissionDenied => anyhow!(
                "user {own_uid} may not give a socket to {uid}:{gid}; only root can name another \
                 user, so write :GROUP, and add this process's user to that group"
            ),
            _ => anyhow!("cannot give a socket to {uid}:{gid}: {cause}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_are_read_as_chown_reads_them() {
        let owner = |text| parse_owner(text).ok().map(|it| (it.user, it.group));
        assert_eq!(owner("root"), Some((Some(0), None)));
        assert_eq!(owner("7:root"), Some((Some(7), Some(0))));
        assert_eq!(owner(":12"), Some((None, Some(12))));
        for text in ["", ":", "no such user", "0:no such group", "4294967295", "-1", "a\0b"] {
            assert_eq!(owner(text), None, "{text}");
        }
    }
}
