//! The operator's commands.
//!
//! This crate owns their arguments, their output and the format of backup streams. It must not
//! know where the masters are or how they are reached, and it decides nothing for the cluster.

mod blacklist;
mod cluster;
mod console;
mod disk;
mod events;
mod link;
mod load;
mod master;
mod node;
mod parse;
mod removal;
mod render;
mod scrub;
mod sla;
mod snapshot;
mod status;
mod top;
mod transfer;
mod upgrade;
mod volume;

use std::process::ExitCode;

use cairn_protocol::control::Masters;
pub use console::{Console, bar, confirm, note};
pub use load::Workload;
pub use parse::{ParseError, parse_duration, parse_rate, parse_size, volume_or_snapshot};
pub use render::{count, escape, size, table, time};
pub use transfer::Interrupt;
pub use upgrade::v1::complete_status;

use crate::cluster::Cluster;

/// A command that acts on a running cluster.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show the cluster's health, its space and its nodes
    Status,
    /// Watch IOPS, latency, links, repair and events as they happen
    Top(top::Options),
    /// Create, inspect, copy and delete volumes
    #[command(subcommand)]
    Volume(volume::VolumeCommand),
    /// Take, list, restore and delete snapshots
    #[command(subcommand)]
    Snapshot(snapshot::SnapshotCommand),
    /// Check every stored block, and repair the damaged ones
    Scrub {
        /// Wait for the scrub to end, and report what it found
        #[arg(long)]
        wait: bool,
    },
    /// List nodes, and take them out of service
    #[command(subcommand)]
    Node(node::NodeCommand),
    /// List disks and take them out of service, or format and check one
    #[command(subcommand)]
    Disk(disk::DiskCommand),
    /// List the links between nodes, and move them to TCP and back
    #[command(subcommand)]
    Link(link::LinkCommand),
    /// Keep work away from a node that is slow or failing
    #[command(subcommand)]
    Blacklist(blacklist::BlacklistCommand),
    /// Show the cluster's events, such as failures and fail-overs, with their causes
    Events(events::Options),
    /// Show latencies, slow I/Os and errors by volume, node and link
    Sla,
    /// Change the set of masters; `cairn metadata` backs them up
    #[command(subcommand)]
    Master(master::MasterCommand),
    /// See how far an upgrade has come, and finish it
    #[command(subcommand)]
    Upgrade(upgrade::UpgradeCommand),
}

/// Carries out `command` on the calling thread, which must not be a reactor's. The caller need not
/// have called `join` on `masters`.
pub fn run(
    command: Command,
    masters: Masters,
    fabric: cairn_fabric::Config,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let (cluster, console) = (Cluster::new(masters, fabric), Console::new(json));
    match command {
        Command::Status => status::run(&cluster, console)?,
        Command::Top(options) => top::run(options, &cluster, console, json)?,
        Command::Volume(command) => volume::run(command, &cluster, console)?,
        Command::Snapshot(command) => snapshot::run(command, &cluster, console)?,
        Command::Scrub { wait } => scrub::run(wait, &cluster, console)?,
        Command::Node(command) => return node::run(command, &cluster, console),
        Command::Disk(command) => disk::run(command, &cluster, console)?,
        Command::Link(command) => link::run(command, &cluster, console)?,
        Command::Blacklist(command) => blacklist::run(command, &cluster, console)?,
        Command::Events(options) => events::run(options, &cluster, console)?,
        Command::Sla => sla::run(&cluster, console)?,
        Command::Master(command) => master::run(command, &cluster, console)?,
        Command::Upgrade(command) => upgrade::run(command, &cluster, console)?,
    }
    Ok(ExitCode::SUCCESS)
}
