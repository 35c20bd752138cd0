//! Whether a node is safe to stop, now or during its maintenance.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::pb;

use super::{Leader, View, forecast::width_and_tolerance, status::list_names};
use crate::{
    Consensus, Member,
    failure::ApiResult,
    nodes::no_such_node,
    stored::{self, Mode, Role},
};

const SERVERS: [Role; 2] = [Role::Chunkserver, Role::Blockserver];
/// How long a poll waits for every node to be heard. By default a dead node is down by then.
pub(super) const POLL_TIMEOUT: Duration = Duration::from_millis(2500);

impl View<'_> {
    /// The other masters and servers that count as up, but have not been heard after `since`.
    fn silent(&self, name: &str, members: &[Member], since: Duration) -> BTreeSet<String> {
        let liveness = &self.soft.liveness;
        let is_silent = |node: &&String| {
            SERVERS.into_iter().any(|role| {
                liveness.is_up(node, role)
                    && liveness.heard(node, role).is_none_or(|at| at <= since)
            })
        };
        let masters = members.iter().filter(|m| m.up && self.now.saturating_sub(m.silence) < since);
        let all = self.state.nodes.keys().filter(is_silent).chain(masters.map(|m| &m.name));
        all.filter(|node| *node != name).cloned().collect()
    }

    /// The reasons why a node is not safe to stop.
    fn obstacles_to_stop(&self, name: &str, members: &[Member]) -> Vec<String> {
        let (state, monitor, liveness) = (self.state, &self.soft.monitor, &self.soft.liveness);
        let mut reasons = Vec::new();
        let staying = members.iter().filter(|member| member.up && member.name != name).count();
        if members.iter().any(|member| member.name == name && member.up)
            && staying <= members.len() / 2
        {
            reasons.push(format!(
                "Only {staying} of the {} masters would be up, which is no quorum.",
                members.len()
            ));
        }
        if liveness.is_up(name, Role::Chunkserver) {
            let disks: BTreeSet<_> = state.chunks.disks_of(name).map(|(id, _)| id).collect();
            let others =
                monitor.disk_statuses().filter(|(id, s)| s.writable && !disks.contains(id));
            let domains = others.map(|(_, s)| s.domain).collect::<BTreeSet<_>>().len();
            if domains < self.settings.min_copies {
                reasons.push(format!(
                    "Writes need {} failure domains, and only {domains} would be in service.",
                    self.settings.min_copies
                ));
            }
            let endangered =
                monitor.work_items().filter(|&item| monitor.would_endanger(state, item, &disks));
            let volumes = self.volumes_of(endangered.map(|(chunk, _)| chunk));
            if !volumes.is_empty() {
                reasons.push(format!(
                    "Some data of {} would have one good copy or none; wait for repair.",
                    list_names("volume", &volumes)
                ));
            }
            let unheard =
                |node: &str| format!("The masters do not know yet what {node} holds; ask again.");
            reasons.extend(self.without_inventory().filter(|&node| node != name).map(unheard));
        }
        let is_stopping = |node: &&stored::Node| {
            let shares = |role| liveness.is_up(name, role) && liveness.is_up(&node.name, role);
            node.name != name
                && SERVERS.into_iter().any(|role| shares(role) && node.is_departing(role))
        };
        let stopping = state.nodes.values().filter(is_stopping);
        reasons.extend(stopping.map(|node| format!("Node {} is stopping; ask again.", node.name)));
        let serves = |node: &String| liveness.is_up(node, Role::Blockserver);
        if state.blocks.volumes().len() > 0 && state.nodes.keys().filter(|n| serves(n)).eq([name]) {
            reasons.push("It is the only blockserver that is up.".to_owned());
        }
        let attached = state.blocks.volumes().filter(|volume| volume.holder == name);
        let attached: BTreeSet<_> = attached.map(|volume| volume.name.clone()).collect();
        if !attached.is_empty() && liveness.is_holder_alive(name, self.settings, self.now) {
            reasons.push(format!(
                "Clients use {} through it; disconnect them.",
                list_names("volume", &attached)
            ));
        }
        reasons
    }

    /// Why volumes could not be served once `name` has stopped, together with the nodes that are
    /// down, `silent` or in maintenance.
    pub(super) fn obstacle_to_maintenance(
        &self,
        name: &str,
        members: &[Member],
        silent: &BTreeSet<String>,
    ) -> Option<String> {
        let (state, monitor, liveness) = (self.state, &self.soft.monitor, &self.soft.liveness);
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
                working.insert(monitor.domain_of(id));
            } else if !disk.chunks.is_empty() {
                absent.insert(monitor.domain_of(id));
            }
        }
        let stores = liveness.is_up(name, Role::Chunkserver);
        let tolerance =
            self.redundancies_in_use().into_iter().map(|it| width_and_tolerance(it).1).min();
        let voters =
            members.iter().filter(|it| it.up && it.name != name && !is_out(&it.name)).count();
        let obstacle = if stores && working.len() < self.settings.min_copies {
            let (needed, left) = (self.settings.min_copies, working.len());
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
        let is_away = |node: &&stored::Node| {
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
}

impl<C: Consensus> Leader<C> {
    /// A node that was stopped a moment ago still counts as up, so this waits until each node but
    /// `name` has been heard again or is declared down. Returns the nodes that are still neither.
    pub(super) async fn hear_others(&self, name: &str) -> ApiResult<BTreeSet<String>> {
        let began = self.consensus.now();
        let silent = || {
            let members = self.consensus.members();
            self.view(|view| view.silent(name, &members, began))
        };
        while !silent().is_empty() && self.consensus.now() < began + POLL_TIMEOUT {
            self.consensus.sleep(self.settings.tick / 4).await;
        }
        self.await_reports().await?;
        Ok(silent())
    }

    pub(super) async fn check_stop(&self, request: pb::CheckStop) -> ApiResult<pb::StopSafety> {
        let name = &request.node;
        self.confirm().await?;
        let is_master = self.consensus.members().iter().any(|member| member.name == *name);
        if !is_master && !self.view(|view| view.state.nodes.contains_key(name)) {
            return Err(no_such_node(name));
        }
        let silent = self.hear_others(name).await?;
        let members = self.consensus.members();
        let mut reasons = self.view(|view| view.obstacles_to_stop(name, &members));
        // A node in maintenance may be stopped at any moment.
        let with_maintenance = self.view(|view| {
            let mut others = view.state.nodes.values().filter(|node| node.name != *name);
            let applies = reasons.is_empty() && others.any(|it| it.mode() == Mode::Maintenance);
            applies.then(|| view.obstacle_to_maintenance(name, &members, &silent)).flatten()
        });
        reasons.extend(
            with_maintenance.map(|it| format!("With the nodes in maintenance away, {it}.")),
        );
        reasons.extend(silent.iter().map(|node| format!("Node {node} is silent; ask again.")));
        Ok(pb::StopSafety { safe: reasons.is_empty(), reasons })
    }
}
