//! `cairn node --check`: validates a configuration file, and prints the settings in force.

use std::path::Path;

use anyhow::Result;
use cairn_config::File;
use cairn_ops_cli::{Console, escape};
use serde_json::{Map, Value, json};

use super::load::load;
use crate::config::Config;

pub fn check(path: &Path, json: bool) -> Result<()> {
    let control = tokio::runtime::Builder::new_current_thread().build()?;
    let (_, daemon, _) = load(path, control.handle())?;
    let (roles, listeners) = (daemon.roles(), daemon.listeners());
    let mut text = format!("# {path:?} is valid: {} runs as {}.\n", daemon.name, roles.join(", "));
    for (key, address) in &listeners {
        text += &format!("# It listens on {address} for `{key}`.\n");
    }
    if daemon.has_data_role() {
        text += &format!("# It runs {}.\n", daemon.thread_plan);
    }
    let mut file = File::load(path)?;
    Config::from_file(path, &mut file)?;
    text.extend(file.settings_as_lines().iter().map(|line| escape(line) + "\n"));
    let settings = file.settings();
    let listeners: Map<_, _> =
        listeners.iter().map(|(key, at)| ((*key).into(), Value::from(at.to_string()))).collect();
    let report =
        json!({ "name": daemon.name, "roles": roles, "listens": listeners, "settings": settings });
    Console::new(json).report(report, text)
}
