//! The operator's commands.
//!
//! This crate owns their arguments and their output, and `cairn-admin` does their work. It must
//! not know where the masters are or how they are reached, and it decides nothing for the cluster.

mod blacklist;
mod console;
mod disk;
mod events;
mod interrupt;
mod link;
mod load;
mod master;
mod node;
mod parse;
mod progress;
mod removal;
mod render;
mod scrub;
mod sla;
mod snapshot;
mod status;
mod top;
mod upgrade;
mod volume;

use std::process::ExitCode;

use cairn_admin::Admin;
pub use console::{Console, bar, confirm, note};
pub use interrupt::cancel_on_signal;
pub use load::{NbdClient, Workload};
pub use parse::volume_or_snapshot;
pub use render::{count, escape, size, table, time};

use crate::render::escape_error;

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

/// Carries out `command` on the calling thread, which must not be a reactor's.
pub fn run(command: Command, admin: &Admin, console: Console) -> anyhow::Result<ExitCode> {
    let outcome = match command {
        Command::Status => status::run(admin, console),
        Command::Top(options) => top::run(options, admin, console),
        Command::Volume(command) => volume::run(command, admin, console),
        Command::Snapshot(command) => snapshot::run(command, admin, console),
        Command::Scrub { wait } => scrub::run(wait, admin, console),
        Command::Node(command) => return node::run(command, admin, console).map_err(escape_error),
        Command::Disk(command) => disk::run(command, admin, console),
        Command::Link(command) => link::run(command, admin, console),
        Command::Blacklist(command) => blacklist::run(command, admin, console),
        Command::Events(options) => events::run(options, admin, console),
        Command::Sla => sla::run(admin, console),
        Command::Master(command) => master::run(command, admin, console),
        Command::Upgrade(command) => upgrade::run(command, admin, console),
    };
    outcome.map(|()| ExitCode::SUCCESS).map_err(escape_error)
}
