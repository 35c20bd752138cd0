//! What the authority has issued, and where on this machine each credential is now.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use cairn_security::{Authority, CERTIFICATE_FILE, Certificate, Principal, Role};

use crate::config::{CREDENTIALS, Config};

/// An open authority, and the certificates that it has issued.
pub struct AuthorityRecords {
    pub authority: Authority,
    pub issued: Vec<Certificate>,
    /// The parent of the authority's directory.
    pub base: PathBuf,
}

/// Where an issued credential is on this machine.
pub enum Location {
    Directory(PathBuf),
    /// A credential of the same name and role has taken its place.
    Replaced,
    /// It has been moved away, or release 0.1.0 issued it with `--out`.
    Unknown,
}

fn principal_in(directory: &Path) -> Option<Principal> {
    Certificate::read(&directory.join(CERTIFICATE_FILE)).ok().map(|it| it.principal)
}

impl AuthorityRecords {
    pub fn open(config: &Config) -> Result<Self> {
        let home = std::path::absolute(config.authority.as_ref().context(
            "the configuration names no `authority`; use the cairn.toml that `cairn init` wrote",
        )?)?;
        ensure!(
            Authority::exists(&home),
            "there is no authority in {home:?}; work where it is, or if it is lost make a new one \
             with `cairn init --like`"
        );
        let base = home.parent().unwrap_or(&home).into();
        Ok(Self { authority: Authority::open(&home)?, issued: Authority::issued(&home)?, base })
    }

    pub fn default_directory(&self, name: &str) -> PathBuf {
        self.base.join(CREDENTIALS).join(name)
    }

    pub fn named(&self, name: &str, role: Option<Role>) -> impl Iterator<Item = &Certificate> {
        self.issued.iter().filter(move |it| {
            it.principal.name == name && role.is_none_or(|role| role == it.principal.role)
        })
    }

    /// The default directory comes first, since it moves with the authority.
    pub fn locate(&self, credential: &Principal) -> Location {
        let default = self.default_directory(&credential.name);
        let recorded = self.authority.destination(credential.id);
        let holds_it =
            |path: &&PathBuf| principal_in(path).is_some_and(|it| it.id == credential.id);
        if let Some(path) = [&default].into_iter().chain(&recorded).find(holds_it) {
            return Location::Directory(path.clone());
        }
        match recorded.as_deref().and_then(principal_in) {
            Some(other) if other.subject() == credential.subject() => Location::Replaced,
            _ => Location::Unknown,
        }
    }

    /// Where the credential of this name was issued to.
    pub fn directory_to_renew(&self, name: &str, role: Option<Role>) -> Result<PathBuf> {
        let default = self.default_directory(name);
        let is_wanted = |it: Principal| it.name == name && role.is_none_or(|role| role == it.role);
        if principal_in(&default).is_some_and(is_wanted) || self.named(name, role).next().is_none()
        {
            return Ok(default);
        }
        let recorded = self.named(name, role).map(|it| self.authority.destination(it.principal.id));
        let mut paths: BTreeSet<_> = recorded.flatten().collect();
        if paths.iter().any(|path| principal_in(path).is_some_and(is_wanted)) {
            paths.retain(|path| principal_in(path).is_some_and(is_wanted));
        }
        match paths.len() {
            0 => bail!("{name} is not in {default:?}; give its directory with --out"),
            1 => Ok(paths.pop_first().expect("one path")),
            _ => bail!("{name} was issued to each of {paths:?}; choose with --out"),
        }
    }
}
