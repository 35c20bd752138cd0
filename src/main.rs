//! The `cairn` program: it reads the configuration and wires the other crates together, as a daemon
//! (`cairn node`), as a cluster on one machine (`cairn dev`) or as an operator's command.
//!
//! It owns the command line, the configuration and the process's lifecycle. It must hold no storage
//! logic.

mod config;
mod dev;
mod export;
mod node;
mod socket_access;
mod spdk;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use cairn_bench as bench;
use cairn_doctor::{self as doctor, nic};
use cairn_masters_cli as metadata;
use cairn_ops_cli::Console;
use cairn_process as process;
use cairn_sdk::Connection;
use cairn_security_cli as credential;
use cairn_ussfs_cli as disk;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::Config;

/// Replicated block storage for virtual machines
#[derive(Parser)]
#[command(name = "cairn", version, after_help = "To try it on this machine, run `cairn dev`.")]
struct Cli {
    /// The configuration file [default: $CAIRN_CONFIG, else that of `cairn dev`]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole cluster on this machine, in the foreground
    Dev(dev::Options),
    /// Make a new cluster's certificate authority and first credentials
    Init(credential::init::Options),
    /// Issue, list and revoke credentials
    #[command(subcommand)]
    Credential(credential::Command),
    /// Serve a volume to a VM, or make it a block device, in the foreground
    Export(export::Options),
    #[command(flatten)]
    Operator(cairn_ops_cli::Command),
    /// Back the masters up, and restore them
    #[command(subcommand)]
    Metadata(metadata::Command),
    /// Check this host and the cluster, and say what to do about each finding
    Doctor(doctor::Options),
    /// Print a shell's completions for this program
    Completions { shell: clap_complete::Shell },
    /// Check this machine's RDMA NIC
    #[command(subcommand)]
    Nic(nic::Command),
    /// Load a volume and show its speed, or measure a part of Cairn on this machine
    Bench(Bench),
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
struct Bench {
    #[command(flatten)]
    load: cairn_ops_cli::Workload,
    #[command(subcommand)]
    part: Option<bench::Command>,
}

fn main() -> ExitCode {
    process::abort_on_panic();
    let code = run().unwrap_or_else(|error| {
        process::report_failure(&error);
        ExitCode::FAILURE
    });
    process::flush_output();
    code
}

/// `cairn node` alone is the daemon, and with a subcommand is one of the operator's commands.
fn command_line() -> clap::Command {
    let check = Arg::new("check").long("check").action(ArgAction::SetTrue);
    let check_reload = Arg::new(node::CHECK_RELOAD).long(node::CHECK_RELOAD).hide(true);
    let line = Cli::command().mut_subcommand("disk", disk::Command::augment_subcommands);
    line.mut_subcommand("node", |node| {
        node.about("Run the daemon that --config describes, or manage the cluster's nodes")
            .subcommand_required(false)
            .arg_required_else_help(false)
            .arg(check.help("Print the settings that the daemon would use, and start nothing"))
            .arg(check_reload.action(ArgAction::SetTrue))
    })
}

fn run() -> Result<ExitCode> {
    let matches = command_line().get_matches();
    let from_environment = std::env::var_os("CAIRN_CONFIG").filter(|path| !path.is_empty());
    let named = matches.get_one::<PathBuf>("config").cloned().or(from_environment.map(Into::into));
    let json = matches.get_flag("json");
    let is_offline = disk::Command::has_subcommand;
    match matches.subcommand() {
        Some(("node", flags)) if flags.subcommand().is_none() => run_daemon(flags, named, json)?,
        Some(("node", flags)) if flags.get_flag("check") => {
            bail!("--check goes with `cairn node --config FILE` alone")
        }
        Some(("disk", disk)) if disk.subcommand_name().is_some_and(is_offline) => {
            disk::run(<_>::from_arg_matches(disk)?, spdk::start_for_disk, Console::new(json))?;
        }
        _ => return run_command(Cli::from_arg_matches(&matches)?, named),
    }
    Ok(ExitCode::SUCCESS)
}

fn run_daemon(flags: &ArgMatches, named: Option<PathBuf>, json: bool) -> Result<()> {
    let path = named.context(
        "a daemon needs --config FILE; `cairn node --help` lists the other uses of `node`",
    )?;
    if flags.get_flag(node::CHECK_RELOAD) {
        node::check_reload(&path)
    } else if flags.get_flag("check") {
        node::check(&path, json)
    } else {
        node::run(&path)
    }
}

/// `named` is the file that `--config` or the environment names.
fn run_command(cli: Cli, named: Option<PathBuf>) -> Result<ExitCode> {
    let console = Console::new(cli.json);
    let config_path = || named.clone().map_or_else(dev::default_config, Ok);
    match cli.command {
        Command::Dev(options) => {
            ensure!(cli.config.is_none(), "`cairn dev` writes its own configuration; use --dir");
            dev::run(&options, cli.json)?;
        }
        Command::Init(options) => {
            ensure!(cli.config.is_none(), "`cairn init` writes its own configuration; use --dir");
            credential::init::run(options, console)?;
        }
        Command::Credential(command) => {
            credential::run(command, &Config::load(&config_path()?)?.for_credentials(), console)?;
        }
        Command::Metadata(command) => {
            let mut config = Config::load(&config_path()?)?;
            let master = config.daemon.take().and_then(|daemon| daemon.master);
            let master = master.as_ref().map(|master| (&master.config, master.listen));
            metadata::run(command, &config.for_credentials(), master, console)?;
        }
        Command::Doctor(options) => {
            let config = config_path().ok().map(|path| Config::load(&path).map(Config::for_doctor));
            return doctor::run(&options, config.transpose(), console);
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command_line(), "cairn", &mut script);
            let script = String::from_utf8(script)?;
            console.report(script.as_str().into(), &script)?;
        }
        Command::Nic(command) => {
            let config = named.as_deref().map(Config::load).transpose()?;
            nic::run(command, config.and_then(|config| config.daemon?.rdma), console)?;
        }
        Command::Bench(Bench { part: Some(part), .. }) => {
            bench::run(part, spdk::start_for_disk, console)?;
        }
        Command::Bench(Bench { load, .. }) => {
            let path = std::path::absolute(config_path()?)?;
            load.run(&connect_as_operator(&path)?.into(), path.parent().unwrap_or(&path), console)?;
        }
        Command::Export(export) => {
            spdk::restore_sigbus();
            export::run(export, Config::load(&config_path()?)?, cli.json)?;
        }
        Command::Operator(command) => {
            let mut connection = connect_as_operator(&config_path()?)?;
            // A command is too short to gain from shared memory.
            connection.fabric.shared_memory = false;
            return cairn_ops_cli::run(command, &connection.into(), console);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn connect_as_operator(path: &Path) -> Result<Connection> {
    let config = Config::load(path)?;
    process::log_to_stderr("error", false)?;
    Ok(Connection::open(&config.client)?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn node_is_both_the_daemon_and_a_group_of_commands() {
        super::command_line().debug_assert();
        for (line, subcommand) in [("node --config x", None), ("node list --json", Some("list"))] {
            let words = ["cairn"].into_iter().chain(line.split(' '));
            let matches = super::command_line().try_get_matches_from(words).unwrap();
            assert_eq!(matches.subcommand_matches("node").unwrap().subcommand_name(), subcommand);
        }
    }
}
