//! The status of an upgrade, and finishing it, also while a master of release 0.1.0 leads. That
//! release knows no levels, and reports only each node's version.

use cairn_protocol::{Level, Levels, control::Code, pb};

use crate::{Admin, Error, Result};

/// Each process's release, and what keeps the cluster's level from being raised.
pub fn status(admin: &Admin) -> Result<pb::Upgrade> {
    match admin.call(pb::GetUpgrade {}) {
        // The leader does not know the call.
        Err(error) if error.code() == Some(Code::Invalid) => status_by_versions(admin),
        reply => Ok(reply?),
    }
}

/// Raises the cluster's level, after which no process can go back to the older release.
pub fn finish(admin: &Admin) -> Result<pb::Upgrade> {
    match admin.call(pb::FinishUpgrade {}) {
        Err(error) if error.code() == Some(Code::Invalid) => {
            let obstacles = status_by_versions(admin)?.obstacles.join(" ");
            Err(Error::Conflict(format!("the cluster stays at level 1. {obstacles}")))
        }
        // A leader may have logged the call before it stopped answering.
        Err(error) if error.is_transient() => Err(Error::OutcomeUnknown(format!(
            "{error}. The level may still be raised, so downgrade nothing until `cairn upgrade \
             status` shows the outcome"
        ))),
        reply => Ok(reply?),
    }
}

/// Assumes that any release after 0.1.0 supports at least this release's levels.
fn is_upgraded(version: &str) -> bool {
    !version.is_empty() && version != pb::Release::first().version
}

/// Adds what newer masters would have said to the status of older ones.
pub fn complete_status(status: &mut pb::Status) {
    if status.level == 0 {
        status.level = Level::FIRST.into();
        if status.nodes.iter().any(|node| is_upgraded(&node.version)) {
            status.problems.push(pb::Upgrade::unfinished(Level::FIRST, Levels::SUPPORTED.max));
        }
    }
}

fn status_by_versions(admin: &Admin) -> Result<pb::Upgrade> {
    let status = admin.call(pb::GetStatus {})?;
    let (mut processes, mut obstacles) = (Vec::new(), Vec::new());
    for pb::NodeStatus { name, roles, version, up, .. } in &status.nodes {
        let is_current = is_upgraded(version);
        let release = if is_current { pb::Release::current() } else { pb::Release::first() };
        if !up {
            obstacles.push(format!("Node {name} does not answer; start it with the new release."));
        } else if !is_current {
            obstacles.push(release.too_old(&format!("Node {name}")));
        }
        processes.push(pb::upgrade::Process {
            name: name.clone(),
            roles: roles.clone(),
            release: version.clone(),
            level_max: if *up { release.level_max } else { 0 },
        });
    }
    obstacles.push(format!(
        "Exports are listed only once an upgraded master leads, and {} does now.",
        status.master_leader
    ));
    Ok(pb::Upgrade::new(Level::FIRST, processes, obstacles))
}
