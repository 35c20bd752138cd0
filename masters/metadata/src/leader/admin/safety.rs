//! What it would cost to stop, drain or remove a node: I/O, redundancy or data. No I/O.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{DiskId, pb::check_removal::Target};

use crate::{
    Member, View,
    failure::list_names,
    leader::forecast::{obstacle_to_emptying, width_and_tolerance},
    stored::{self, Mode, Node, Role},
};

const SERVERS: [Role; 2] = [Role::Chunkserver, Role::Blockserver];

/// The other masters and servers that count as up, but have not been heard after `since`.
pub fn unheard(view: &View, name: &str, members: &[Member], since: Duration) -> BTreeSet<String> {
    let liveness = &view.liveness;
    let is_silent = |node: &&String| {
        SERVERS.into_iter().any(|role| {
            liveness.is_up(node, role) && liveness.heard(node, role).is_none_or(|at| at <= since)
        })
    };
    let masters = members.iter().filter(|m| m.up && view.now.saturating_sub(m.silence) < since);
    let all = view.state.nodes.keys().filter(is_silent).chain(masters.map(|m| &m.name));
    all.filter(|node| *node != name).cloned().collect()
}

/// The reasons why a node is not safe to stop.
pub fn obstacles_to_stop(view: &View, name: &str, members: &[Member]) -> Vec<String> {
    let (state, monitor, liveness) = (view.state, &view.monitor, &view.liveness);
    let mut reasons = Vec::new();
    let staying = members.iter().filter(|member| member.up && member.name != name).count();
    if members.iter().any(|member| member.name == name && member.up) && staying <= members.len() / 2
    {
        reasons.push(format!(
            "Only {staying} of the {} masters would be up, which is no quorum.",
            members.len()
        ));
    }
    if liveness.is_up(name, Role::Chunkserver) {
        let disks: BTreeSet<_> = state.chunks.disk_ids_of(name).collect();
        let others = monitor.disks.statuses().filter(|(id, s)| s.writable && !disks.contains(id));
        let domains = others.map(|(_, s)| s.domain).collect::<BTreeSet<_>>().len();
        if domains < view.settings.min_copies {
            reasons.push(format!(
                "Writes need {} failure domains, and only {domains} would be in service.",
                view.settings.min_copies
            ));
        }
        let inspector = monitor.inspector(state);
        let endangered =
            monitor.work.items().filter(|&(id, item)| inspector.would_endanger(id, item, &disks));
        let volumes = view.state.volumes_of(endangered.map(|(chunk, _)| chunk));
        if !volumes.is_empty() {
            reasons.push(format!(
                "Some data of {} would have one good copy or none; wait for repair.",
                list_names("volume", &volumes)
            ));
        }
        let unheard =
            |node: &str| format!("The masters do not know yet what {node} holds; ask again.");
        reasons.extend(view.without_inventory().filter(|&node| node != name).map(unheard));
    }
    let is_stopping = |node: &&Node| {
        let shares = |role| liveness.is_up(name, role) && liveness.is_up(&node.name, role);
        node.name != name && SERVERS.into_iter().any(|role| shares(role) && node.is_departing(role))
    };
    let stopping = state.nodes.values().filter(is_stopping);
    reasons.extend(stopping.map(|node| format!("Node {} is stopping; ask again.", node.name)));
    let serves = |node: &String| liveness.is_up(node, Role::Blockserver);
    if state.blocks.volumes().len() > 0 && state.nodes.keys().filter(|n| serves(n)).eq([name]) {
        reasons.push("It is the only blockserver that is up.".to_owned());
    }
    let attached = state.blocks.volumes().filter(|volume| volume.holder == name);
    let attached: BTreeSet<_> = attached.map(|volume| volume.name.clone()).collect();
    if !attached.is_empty() && liveness.is_holder_alive(name, 0) {
        reasons.push(format!(
            "Clients use {} through it; disconnect them.",
            list_names("volume", &attached)
        ));
    }
    reasons
}

/// Why volumes could not be served once `name` has stopped, together with the nodes that are
/// down, `silent` or in maintenance.
pub fn obstacle_to_maintenance(
    view: &View,
    name: &str,
    members: &[Member],
    silent: &BTreeSet<String>,
) -> Option<String> {
    let (state, monitor, liveness) = (view.state, &view.monitor, &view.liveness);
    let is_out = |node: &str| {
        silent.contains(node)
            || state.nodes.get(node).is_some_and(|it| it.mode() == Mode::Maintenance)
    };
    let stays = |node: &str, role| {
        node != name
            && !is_out(node)
            && liveness.is_up(node, role)
            && !state.nodes[node].is_departing(role)
    };
    let (mut working, mut absent) = (BTreeSet::new(), BTreeSet::new());
    for (id, disk) in state.chunks.disks() {
        if disk.record.is_present() && stays(&disk.record.node, Role::Chunkserver) {
            working.insert(monitor.disks.domain_of(id));
        } else if !disk.chunks.is_empty() {
            absent.insert(monitor.disks.domain_of(id));
        }
    }
    let stores = liveness.is_up(name, Role::Chunkserver);
    let tolerance =
        view.state.redundancies_in_use().into_iter().map(|it| width_and_tolerance(it).1).min();
    let voters = members.iter().filter(|it| it.up && it.name != name && !is_out(&it.name)).count();
    let obstacle = if stores && working.len() < view.settings.min_copies {
        let (needed, left) = (view.settings.min_copies, working.len());
        format!("writes need {needed} failure domains, and {left} would be left")
    } else if stores && tolerance.is_some_and(|tolerance| absent.len() > tolerance) {
        format!(
            "{} failure domains would be away, and some data may be only in those",
            absent.len()
        )
    } else if members.iter().any(|it| it.name == name && it.up) && voters <= members.len() / 2 {
        format!("{voters} of the {} masters would be left, which is no quorum", members.len())
    } else if liveness.is_up(name, Role::Blockserver)
        && !state.nodes.keys().any(|node| stays(node, Role::Blockserver))
    {
        "no blockserver would be left".to_owned()
    } else {
        return None;
    };
    let is_away = |node: &&Node| {
        node.name != name
            && SERVERS.iter().any(|&it| node.process(it).is_some() && !stays(&node.name, it))
    };
    let masters = members.iter().filter(|it| it.name != name && (!it.up || is_out(&it.name)));
    let away = state.nodes.values().filter(is_away).map(|node| &node.name);
    let away: BTreeSet<_> = away.chain(masters.map(|it| &it.name)).cloned().collect();
    Some(match away.is_empty() {
        true => format!("{obstacle}; add a node first"),
        false => format!("{obstacle}; start and resume {} first", list_names("node", &away)),
    })
}

pub fn obstacle_to_drain(view: &View, name: &str) -> Option<String> {
    let can_own = |node: &Node| {
        node.name != name
            && node.mode() != Mode::Draining
            && node.process(Role::Blockserver).is_some()
    };
    if view.state.blocks.owned_by(name).next().is_some() && !view.state.nodes.values().any(can_own)
    {
        return Some("no other blockserver could take its segments; add one first".to_owned());
    }
    obstacle_to_emptying(view, &view.state.chunks.disk_ids_of(name).collect())
}

/// The volumes that would lose data with `target`. No replica on the `unheard` nodes is relied on.
pub fn losing_data(view: &View, target: &Target, unheard: &BTreeSet<String>) -> BTreeSet<String> {
    let (state, monitor) = (view.state, &view.monitor);
    let removed = match target {
        Target::Node(node) => state.chunks.disk_ids_of(node).collect(),
        Target::Disk(disk) => BTreeSet::from([DiskId(*disk)]),
    };
    let unheard = unheard.iter().map(String::as_str).chain(view.without_inventory());
    let doubtful = unheard.flat_map(|node| state.chunks.disk_ids_of(node)).collect();
    let chunks = monitor.inspector(state).lost_without(&removed, &doubtful);
    let referrers = chunks.into_iter().flat_map(|chunk| {
        state.chunks.referrers(chunk).iter().filter(move |&&it| state.blocks.needs(it, chunk))
    });
    let mut volumes: BTreeSet<_> = referrers.map(|referrer| referrer.volume).collect();
    // A segment recovery that waits for a replica has found that the others may not be enough.
    let is_awaited = |chunk: &stored::Chunk| {
        chunk.sealed_bytes.is_none() && chunk.disk_ids().any(|disk| removed.contains(&disk))
    };
    let waiting = state.blocks.segments().filter(|segment| {
        view.usage.current(segment).is_some_and(|usage| usage.awaits_replicas)
            && segment.listed().filter_map(|chunk| state.chunks.get(chunk)).any(is_awaited)
    });
    volumes.extend(waiting.map(|segment| segment.id().volume));
    volumes.into_iter().filter_map(|id| view.state.blocks.volume_name(id)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::Fixture;

    #[test]
    fn a_node_is_not_safe_to_stop_if_service_depends_on_it() {
        let fixture = Fixture::new(3, 1);
        fixture.create("v");
        let reasons = |node| fixture.cluster.view(|view| obstacles_to_stop(view, node, &[]));
        assert_eq!(reasons("b1"), ["It is the only blockserver that is up."]);
        assert!(reasons("c1").is_empty());
        fixture.declare_down("c2", Role::Chunkserver);
        assert_eq!(
            reasons("c1"),
            ["Writes need 2 failure domains, and only 1 would be in service."]
        );
    }

    #[test]
    fn a_removal_relies_on_no_node_that_has_not_been_heard() {
        let fixture = Fixture::new(3, 1);
        fixture.create_with_chunk("v", &[1, 2, 3]);
        let losing = |unheard: &[&str]| {
            let unheard = unheard.iter().map(|&node| node.to_owned()).collect();
            Vec::from_iter(
                fixture.cluster.view(|view| losing_data(view, &Target::Disk(1), &unheard)),
            )
        };
        assert!(losing(&["c2"]).is_empty());
        assert_eq!(losing(&["c2", "c3"]), ["v"]);
    }
}
