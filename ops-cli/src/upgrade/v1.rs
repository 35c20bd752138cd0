//! The status of an upgrade while a master of release 0.1.0 leads. That release knows no levels,
//! and reports only each node's version.

use cairn_protocol::{Level, Levels, pb};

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

pub(super) fn upgrade(status: &pb::Status) -> pb::Upgrade {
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
    pb::Upgrade::new(Level::FIRST, processes, obstacles)
}
