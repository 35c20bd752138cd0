//! `cairn node --check`: validates a configuration file, and prints the settings in force.

use std::path::Path;

use anyhow::Result;
use cairn_ops_cli::{Console, escape};
use serde_json::{Map, Value, json};

use crate::config::Config;

pub fn check(path: &Path, json: bool) -> Result<()> {
    let control = tokio::runtime::Builder::new_current_thread().build()?;
    let (_, daemon, _) = super::load(path, control.handle())?;
    let (roles, listeners) = (daemon.roles(), daemon.listeners());
    let mut text = format!("# {path:?} is valid: {} runs as {}.\n", daemon.name, roles.join(", "));
    for (key, address) in &listeners {
        text += &format!("# It listens on {address} for `{key}`.\n");
    }
    let (mut settings, mut last_section) = (Map::new(), String::new());
    for (key, value, given) in Config::load_with_settings(path)?.1 {
        let (section, name) = key.split_once('.').unwrap_or(("", &key));
        if std::mem::replace(&mut last_section, section.to_owned()) != section {
            text += &format!("\n[{section}]\n");
        }
        text += &escape(&format!("{name} = {value}"));
        text += if given { "\n" } else { "  # default\n" };
        settings.insert(key, serde_json::to_value(value)?);
    }
    let listeners: Map<_, _> =
        listeners.iter().map(|(key, at)| ((*key).into(), Value::from(at.to_string()))).collect();
    let report =
        json!({ "name": daemon.name, "roles": roles, "listens": listeners, "settings": settings });
    Console::new(json).report(report, text)
}
