//! The authority and the credentials of a `cairn dev` cluster.

use std::path::Path;

use anyhow::Result;
use cairn_security::{
    ALL_VOLUMES, Access, Authority, CERTIFICATE_FILE, Certificate, CredentialSpec, Guard,
    Principal, Role as CredentialRole,
};
use cairn_security_cli::{ADMIN, AUTHORITY, CREDENTIALS};

use super::layout::{ClusterLayout, Role};

/// Relative to the cluster's directory.
pub fn path_of(name: &str) -> String {
    format!("{CREDENTIALS}/{name}")
}

/// Issues each credential that is missing, unusable or about to expire.
pub fn issue_missing(directory: &Path, layout: &ClusterLayout) -> Result<()> {
    let home = directory.join(AUTHORITY);
    let is_new = !Authority::exists(&home);
    if is_new {
        if directory.join(CREDENTIALS).exists() {
            cairn_ops_cli::note(
                "The authority is gone; making a new one. Issue your own credentials again.",
            );
        }
        Authority::create(&home, "dev")?;
    }
    let daemons = layout.processes.iter().map(|process| {
        let principal = match process.roles[..] {
            [Role::Gateway] => Principal::new(CredentialRole::Client, &process.name)
                .with_volume(ALL_VOLUMES, Access::Write),
            _ => Principal::new(CredentialRole::Node, &process.name),
        };
        let hosts = ["localhost", "127.0.0.1", "::1"].map(str::to_owned);
        let hosts = if process.is(Role::Gateway) { hosts.into() } else { Vec::new() };
        CredentialSpec { hosts, ..CredentialSpec::new(principal) }
    });
    for spec in daemons.chain([CredentialSpec::new(Principal::new(CredentialRole::Admin, ADMIN))]) {
        let path = directory.join(path_of(&spec.principal.name));
        let is_valid =
            Certificate::read(&path.join(CERTIFICATE_FILE)).is_ok_and(|it| !it.is_expiring);
        if is_new || !is_valid || Guard::load(&path).is_err() {
            Authority::open(&home)?.issue(&spec, &path)?;
        }
    }
    Ok(())
}
