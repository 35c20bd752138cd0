//! What `node remove` and `disk remove` ask of the operator before they give up replicas.

use anyhow::{Result, ensure};
use cairn_admin::Admin;
use cairn_protocol::DiskId;
use cairn_protocol::pb::{self, check_removal::Target};

use crate::console::confirm;
use crate::parse;
use crate::render::{count, escape};

/// The options that `node remove` and `disk remove` share.
#[derive(Debug, clap::Args)]
pub struct RemovalOptions {
    /// Forget it even if it holds replicas, and count those as lost
    #[arg(long)]
    pub(crate) force: bool,
    /// The volumes that may lose data because it holds their last copy, separated by commas
    #[arg(long, value_name = "VOLUMES", value_delimiter = ',', requires = "force")]
    #[arg(value_parser = parse::volume_name)]
    pub(crate) accept_loss: Vec<String>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl RemovalOptions {
    /// Fails unless the operator accepts every loss that the removal causes. The masters check
    /// again when they remove the node or disk.
    pub(crate) fn confirm(&self, target: Target, admin: &Admin) -> Result<()> {
        if !self.force {
            return Ok(());
        }
        let subject = match &target {
            Target::Node(name) => format!("node {name}"),
            Target::Disk(id) => format!("disk {}", DiskId(*id)),
        };
        let result = admin.call(pb::CheckRemoval { target: Some(target) })?;
        let volumes = result.volumes_losing_data;
        let (number, names) = (count(volumes.len() as u64, "volume"), escape(&volumes.join(",")));
        ensure!(
            volumes.iter().all(|name| self.accept_loss.contains(name)),
            "{subject} holds the last copy of some data, or the other copies are down too, so \
             {number} would lose data: {names}. Bring the other copies back, or drain it; to give \
             that data up, add --accept-loss {names}"
        );
        let mut action = format!("count every replica on {subject} as lost");
        if !volumes.is_empty() {
            action += &format!(", with the last copy of some data of {number}: {names}");
        }
        confirm(&action, self.yes)
    }
}
