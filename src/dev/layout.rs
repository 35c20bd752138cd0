//! Which daemons a `cairn dev` directory has. It is chosen once, and kept in `dev.json`.

use anyhow::{Context, Result, ensure};
use cairn_config::show_size;
use cairn_process::Ports;
use cairn_protocol::{Level, Levels};
use serde::{Deserialize, Serialize};

use super::options::Options;

const MAGIC: &str = "cairn dev";

/// A role that a process can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Master,
    BlockServer,
    ChunkServer,
    Gateway,
}

/// One daemon of the cluster, with its ports.
#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    pub name: String,
    pub roles: Vec<Role>,
    /// For gRPC on a master, and for the fabric on a BlockServer or ChunkServer.
    pub port: Option<u16>,
    pub metrics_port: u16,
}

impl Process {
    pub fn is(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }
}

/// The contents of `dev.json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClusterLayout {
    magic: String,
    /// The cluster's level, so that an older release refuses the directory before it writes there.
    pub version: u16,
    pub disk_bytes: u64,
    pub preallocated: bool,
    /// The first start got as far as `ready`.
    pub complete: bool,
    pub processes: Vec<Process>,
}

impl ClusterLayout {
    /// A new layout, without ports.
    pub fn new(options: &Options) -> Self {
        let mut processes = Vec::new();
        let mut add = |kind: &str, count: u8, roles: &[Role]| {
            processes.extend((1..=count).map(|number| Process {
                name: format!("{kind}-{number}"),
                roles: roles.to_vec(),
                port: (roles != [Role::Gateway]).then_some(0),
                metrics_port: 0,
            }));
        };
        let (masters, chunkservers) =
            (options.masters.unwrap_or(3), options.chunkservers.unwrap_or(4));
        add("master", masters, &[Role::Master]);
        if options.converged {
            add("storage", chunkservers, &[Role::BlockServer, Role::ChunkServer]);
            processes[usize::from(masters)].roles.push(Role::Gateway);
        } else {
            add("chunkserver", chunkservers, &[Role::ChunkServer]);
            add("blockserver", options.blockservers.unwrap_or(2), &[Role::BlockServer]);
            add("gateway", 1, &[Role::Gateway]);
        }
        Self {
            magic: MAGIC.to_owned(),
            version: Levels::SUPPORTED.max.0,
            disk_bytes: options.disk_size.unwrap_or(8 << 30),
            preallocated: options.preallocate,
            complete: false,
            processes,
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_slice(bytes).context("it is not JSON")?;
        ensure!(json["magic"] == MAGIC, "`cairn dev` did not write it; choose another --dir");
        let version = &json["version"];
        let level = version.as_u64().and_then(|number| number.try_into().ok()).map(Level);
        ensure!(
            level.is_some_and(|level| Levels::SUPPORTED.contains(level)),
            "its format is version {version}, and this release supports {}; upgrade Cairn",
            Levels::SUPPORTED
        );
        let layout: Self = serde_json::from_value(json)?;
        for process in &layout.processes {
            cairn_protocol::names::check("node", &process.name)?;
        }
        Ok(layout)
    }

    pub fn with(&self, role: Role) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(move |process| process.is(role))
    }

    pub fn master_addresses(&self) -> Vec<String> {
        self.with(Role::Master).flat_map(|master| master.port).map(loopback).collect()
    }

    /// Refuses a flag that asks for something other than what is there.
    pub fn check_against(&self, options: &Options) -> Result<()> {
        for (flag, wanted, role) in [
            ("masters", options.masters, Role::Master),
            ("blockservers", options.blockservers, Role::BlockServer),
            ("chunkservers", options.chunkservers, Role::ChunkServer),
        ] {
            let present = self.with(role).count();
            ensure!(wanted.is_none_or(|count| usize::from(count) == present), "--{flag} {present}");
        }
        let is_same_size = options.disk_size.is_none_or(|bytes| bytes == self.disk_bytes);
        ensure!(is_same_size, "--disk-size {}", show_size(self.disk_bytes));
        let converged = self.processes.iter().any(|process| process.roles.len() > 1);
        ensure!(converged || !options.converged, "no --converged");
        ensure!(self.preallocated || !options.preallocate, "no --preallocate");
        Ok(())
    }

    /// Keeps each port that is still free, and picks another for the rest.
    pub fn claim_ports(&mut self, ports: &mut Ports) -> Result<()> {
        let all =
            self.processes.iter_mut().flat_map(|p| p.port.iter_mut().chain([&mut p.metrics_port]));
        let lost: Vec<_> = all.filter(|port| **port == 0 || !ports.claim(**port)).collect();
        for port in lost {
            *port = ports.pick()?;
        }
        Ok(())
    }
}

pub fn loopback(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn options(flags: &str) -> Options {
        let words = ["dev"].into_iter().chain(flags.split_whitespace());
        let matches = Options::augment_args(clap::Command::new("dev")).get_matches_from(words);
        Options::from_arg_matches(&matches).unwrap()
    }

    #[test]
    fn the_first_converged_process_holds_the_gateway() {
        let layout = ClusterLayout::new(&options("--converged --chunkservers 3 --masters 1"));
        let roles: Vec<_> = layout.processes.iter().map(|process| process.roles.len()).collect();
        assert_eq!(roles, [1, 3, 2, 2]);
    }

    #[test]
    fn reopening_accepts_only_flags_that_agree() {
        let stored =
            serde_json::to_vec(&ClusterLayout::new(&options("--masters 1 --disk-size 2G")));
        let layout = ClusterLayout::parse(&stored.unwrap()).unwrap();
        for flags in ["", "--masters 1 --chunkservers 4 --disk-size 2048M", "--nbd 10809"] {
            layout.check_against(&options(flags)).unwrap();
        }
        for (flags, present) in [
            ("--masters 3", "--masters 1"),
            ("--blockservers 1", "--blockservers 2"),
            ("--disk-size 8G", "--disk-size 2G"),
            ("--converged", "no --converged"),
            ("--preallocate", "no --preallocate"),
        ] {
            assert_eq!(layout.check_against(&options(flags)).unwrap_err().to_string(), present);
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let error = ClusterLayout::parse(br#"{"magic": "cairn dev", "version": 9}"#).unwrap_err();
        assert!(error.to_string().contains("version 9"), "{error}");
    }
}
