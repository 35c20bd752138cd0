//! Where a cluster's masters and authority are, and the files that say so.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_config::ClientConfig;
use cairn_ops_cli::escape;
use cairn_protocol::control::Call;
use cairn_sdk::Connection;
use toml::Table;

/// What `cairn init` and `cairn dev` put in their directories.
pub const AUTHORITY: &str = "authority";
pub const CREDENTIALS: &str = "credentials";
pub const ADMIN: &str = "admin";
pub const CONFIG_FILE: &str = "cairn.toml";

/// Where the cluster and its authority are.
#[derive(Debug)]
pub struct Config {
    pub client: ClientConfig,
    /// The authority's directory, which only an administrator's file names.
    pub authority: Option<PathBuf>,
}

impl Config {
    /// Calls the masters, and blocks until they answer or their client gives up.
    pub(crate) fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        self.call_within(Duration::MAX, call)
    }

    pub(crate) fn call_within<C: Call>(&self, limit: Duration, call: C) -> Result<C::Reply> {
        let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let Connection { masters, .. } = Connection::open_on(&self.client, control.handle())?;
        let reply =
            control.block_on(async { tokio::time::timeout(limit, masters.call(call)).await });
        control.shutdown_background();
        reply?.map_err(|error| anyhow!(escape(&error.to_string())))
    }
}

/// Writes a configuration for commands, unless there is one.
pub fn write_config(directory: &Path, masters: &[String], paths: &[(&str, &str)]) -> Result<()> {
    let path = directory.join(CONFIG_FILE);
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    let mut table = Table::from_iter([("masters".to_owned(), masters.to_vec().into())]);
    table.extend(paths.iter().map(|&(key, path)| (key.to_owned(), path.into())));
    let written = File::create_new(&path).and_then(|mut file| write!(file, "{table}"));
    written.with_context(|| format!("cannot write {path:?}"))
}
