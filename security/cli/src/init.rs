//! `cairn init`: a new cluster's authority and first credentials.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use cairn_config::kinds::{parse_master, parse_name};
use cairn_ops_cli::{Console, escape};
use cairn_security::{Access, Authority, Certificate, CredentialSpec, Principal, Role};
use serde_json::json;

use crate::config::{ADMIN, AUTHORITY, CONFIG_FILE, CREDENTIALS, write_config};
use crate::values::{describe, parse_credential_name, read_certificate};

#[derive(clap::Args)]
pub struct Options {
    /// Where to put them
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// The masters' addresses, for the cairn.toml that commands use
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_master)]
    #[arg(default_value = "127.0.0.1:7700")]
    masters: Vec<String>,
    /// Also issue credentials for these nodes
    #[arg(long, alias = "node", value_name = "NAME,...", value_delimiter = ',')]
    #[arg(value_parser = parse_credential_name)]
    nodes: Vec<String>,
    /// The cluster's name in its certificates
    #[arg(long, default_value = "cairn", value_parser = |text: &str| parse_name("cluster", text))]
    cluster: String,
    /// Replace a lost authority: also issue credentials like these directories or certificates,
    /// and keep their cluster's name
    #[arg(long, value_name = "PATH,...", value_delimiter = ',', conflicts_with = "cluster")]
    like: Vec<PathBuf>,
}

/// The credentials to issue, by name.
fn specs(nodes: &[String], old: &[Certificate]) -> Result<BTreeMap<String, CredentialSpec>> {
    let new = |role, name: &str| (name.to_owned(), CredentialSpec::new(Principal::new(role, name)));
    let mut specs: BTreeMap<_, _> = nodes.iter().map(|name| new(Role::Node, name)).collect();
    for spec in old.iter().map(CredentialSpec::like) {
        let name = parse_credential_name(&spec.principal.name)?;
        let rights =
            |spec: &CredentialSpec| (spec.principal.to_string(), spec.principal.volumes.clone());
        ensure!(
            specs.get(&name).is_none_or(|other| rights(other) == rights(&spec)),
            "two credentials are called {name}, and differ in their rights; leave one out"
        );
        specs.insert(name, spec);
    }
    let (name, admin) = new(Role::Admin, ADMIN);
    ensure!(
        specs.entry(name).or_insert(admin).principal.role == Role::Admin,
        "a node cannot be named {ADMIN}"
    );
    Ok(specs)
}

pub fn run(mut options: Options, console: Console) -> Result<()> {
    let directory: PathBuf =
        std::path::absolute(&options.dir).context("--dir is empty")?.components().collect();
    for path in [AUTHORITY, CREDENTIALS, CONFIG_FILE].map(|name| directory.join(name)) {
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists, and a cluster may depend on it; choose another --dir, or add to that \
             cluster with `cairn credential issue`"
        );
    }
    options.masters.sort();
    options.masters.dedup();
    let old = options.like.iter().map(|path| read_certificate(path));
    let old = old.collect::<Result<Vec<_>, _>>()?;
    let mut specs = Vec::from_iter(specs(&options.nodes, &old)?.into_values());
    specs.sort_by_key(|spec| spec.principal.name != ADMIN);
    let clusters: BTreeSet<_> = old.iter().map(|it| &it.principal.cluster).collect();
    ensure!(clusters.len() < 2, "the credentials of --like are of several clusters: {clusters:?}");
    let cluster = clusters.first().copied().unwrap_or(&options.cluster);
    let authority = Authority::create(&directory.join(AUTHORITY), cluster)?;
    let (mut items, mut text) = (Vec::new(), String::new());
    for spec in &specs {
        let path = directory.join(CREDENTIALS).join(&spec.principal.name);
        let issued = authority.issue(spec, &path)?;
        let volumes = issued.principal.volumes.iter().map(|(name, access)| match access {
            Access::Read => format!("{name} (read-only)"),
            Access::Write => name.clone(),
            Access::None => format!("{name} (no access)"),
        });
        let volumes = Vec::from_iter(volumes).join(", ");
        let rights =
            if volumes.is_empty() { volumes } else { format!(", for {}", escape(&volumes)) };
        text += &format!("Issued {} in {path:?}{rights}.\n", issued.principal);
        let mut item = describe(&issued);
        item["directory"] = path.to_string_lossy().into();
        items.push(item);
    }
    let paths = [("credential", &*format!("{CREDENTIALS}/{ADMIN}")), ("authority", AUTHORITY)];
    write_config(&directory, &options.masters, &paths)?;
    let (config, authority) = (directory.join(CONFIG_FILE), directory.join(AUTHORITY));
    let text = format!(
        "Made the authority in {authority:?}. Keep it private, and keep a copy.\n{text}\n\
         Commands reach the masters at {} with --config {config:?}.\n\
         Copy each node's directory to it, and name that as `credential` in its configuration.\n\
         `cairn credential issue` makes more.",
        options.masters.join(", ")
    );
    let (config, authority) = (config.to_string_lossy(), authority.to_string_lossy());
    console.report(json!({ "config": config, "authority": authority, "credentials": items }), text)
}
