//! Which processes are up. Silence counts only while this leader was able to hear heartbeats.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::control::HEARTBEAT_INTERVAL;

use crate::{
    Settings, State,
    holders::HolderTracker,
    stored::{Role, set_down::Change},
};

/// A node's port is checked at most this often, however many clients complain of the node.
const PORT_CHECK_INTERVAL: Duration = Duration::from_millis(30);

/// Whether one role of a node is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessStatus {
    Up,
    Down,
    /// Down for so long that its chunks are repaired elsewhere.
    Overdue,
}

struct ProcessLiveness {
    status: ProcessStatus,
    /// When the process came up or went down.
    since: Duration,
    /// When this leader last heard the process.
    heard: Option<Duration>,
}

#[derive(Default)]
struct PortChecks {
    not_before: Duration,
    /// The last instance that a refused connection showed to be dead, and when that first happened.
    refused: Option<(u64, Duration)>,
}

/// One leader's failure detector, for nodes and for holders of attachments.
#[derive(Default)]
pub struct Liveness {
    settings: Settings,
    port_checks: BTreeMap<String, PortChecks>,
    processes: BTreeMap<String, BTreeMap<Role, ProcessLiveness>>,
    pub holders: HolderTracker,
    /// Silence before this time does not count.
    listening_since: Duration,
    /// The time of the last [`Self::observe`]. The other methods treat it as the present.
    now: Duration,
    topology_stamp: Option<u64>,
    /// Changes whenever a [`ProcessStatus`] does.
    pub stamp: u64,
}

impl Liveness {
    pub fn new(settings: Settings, now: Duration) -> Self {
        Self { settings, listening_since: now, now, ..Self::default() }
    }

    /// Restarts the silence timeout of every process that is up, unless it began after `at`.
    pub fn restart_clocks(&mut self, at: Duration) {
        self.listening_since = self.listening_since.max(at);
    }

    /// Whether this leader has been able to hear heartbeats for the last `span`, without a break.
    pub fn has_listened_for(&self, span: Duration) -> bool {
        self.now >= self.listening_since + span
    }

    /// Detects a stall of the leader itself, and updates the list of processes from `state`.
    pub fn observe(&mut self, state: &State, now: Duration) {
        if now.saturating_sub(self.now) > self.settings.tick + self.settings.stall_after {
            self.restart_clocks(now);
        }
        self.now = now;
        let stamp = state.nodes.topology_stamp;
        if self.topology_stamp.replace(stamp) == Some(stamp) {
            return;
        }
        self.processes.retain(|name, _| state.nodes.contains_key(name));
        self.port_checks.retain(|name, _| state.nodes.contains_key(name));
        for node in state.nodes.values() {
            let processes = self.processes.entry(node.name.clone()).or_default();
            processes.retain(|&role, _| node.process(role).is_some());
            for process in &node.processes {
                let status = if process.down { ProcessStatus::Down } else { ProcessStatus::Up };
                let new = ProcessLiveness { status, since: now, heard: None };
                processes.entry(process.role()).or_insert(new);
            }
        }
    }

    fn process(&self, node: &str, role: Role) -> Option<&ProcessLiveness> {
        self.processes.get(node)?.get(&role)
    }

    fn set(&mut self, node: &str, role: Role, status: ProcessStatus) {
        let Some(entry) = self.processes.get_mut(node).and_then(|it| it.get_mut(&role)) else {
            return;
        };
        let is_up = status == ProcessStatus::Up;
        if (entry.status == ProcessStatus::Up) != is_up {
            tracing::info!(node, role = role.name(), ?status, "liveness changed");
            (entry.status, entry.since) = (status, self.now);
            self.stamp += 1;
        }
        if is_up {
            entry.heard = Some(self.now);
        }
    }

    pub fn hear(&mut self, node: &str, role: Role) {
        self.set(node, role, ProcessStatus::Up);
    }

    pub fn declare_down(&mut self, node: &str, role: Role) {
        self.set(node, role, ProcessStatus::Down);
    }

    /// Whether to check a BlockServer's port now. If this process was heard after a refused
    /// connection, a firewall does the refusing, and a check would prove nothing.
    pub fn begin_port_check(&mut self, node: &str, instance: u64) -> bool {
        let heard = self.heard(node, Role::Blockserver);
        let checks = self.port_checks.entry(node.to_owned()).or_default();
        let has_outlived = |(refused, at): (u64, Duration)| {
            refused == instance && heard > Some(at + HEARTBEAT_INTERVAL)
        };
        let is_due = self.now >= checks.not_before && !checks.refused.is_some_and(has_outlived);
        if is_due {
            checks.not_before = self.now + PORT_CHECK_INTERVAL;
        }
        is_due
    }

    pub fn note_refusal(&mut self, node: &str, instance: u64) {
        let refused = &mut self.port_checks.entry(node.to_owned()).or_default().refused;
        *refused = refused.filter(|&(known, _)| known == instance).or(Some((instance, self.now)));
    }

    /// Declares processes down, and later overdue, once they have been silent for too long.
    pub fn check_timeouts(&mut self) {
        let (mut silent, now) = (Vec::new(), self.now);
        for (node, processes) in &mut self.processes {
            for (&role, entry) in processes {
                let limit = match role {
                    Role::Chunkserver => self.settings.chunkserver_down_after,
                    Role::Blockserver => self.settings.blockserver_dead_after,
                    Role::Gateway => self.settings.holder_dead_after,
                };
                let quiet_since = entry.heard.unwrap_or(entry.since).max(self.listening_since);
                if entry.status == ProcessStatus::Up && now >= quiet_since + limit {
                    silent.push((node.clone(), role));
                } else if entry.status == ProcessStatus::Down
                    && now >= entry.since + self.settings.repair_delay
                {
                    entry.status = ProcessStatus::Overdue;
                    self.stamp += 1;
                }
            }
        }
        silent.into_iter().for_each(|(node, role)| self.declare_down(&node, role));
        self.holders.forget_until(now.saturating_sub(self.settings.holder_dead_after));
    }

    pub fn status(&self, node: &str, role: Role) -> ProcessStatus {
        self.process(node, role).map_or(ProcessStatus::Overdue, |entry| entry.status)
    }

    pub fn is_up(&self, node: &str, role: Role) -> bool {
        self.status(node, role) == ProcessStatus::Up
    }

    /// When this leader last heard the process, if it is up.
    pub fn heard(&self, node: &str, role: Role) -> Option<Duration> {
        self.process(node, role).filter(|entry| entry.status == ProcessStatus::Up)?.heard
    }

    pub fn silence(&self, node: &str, role: Role) -> Duration {
        let heard = self.process(node, role).map(|entry| entry.heard.unwrap_or(entry.since));
        self.now.saturating_sub(heard.unwrap_or_default().max(self.listening_since))
    }

    /// Whether the process has been up for long enough to take part in balancing.
    pub fn is_steady(&self, node: &str, role: Role) -> bool {
        let is_settled = |it: &ProcessLiveness| self.now >= it.since + self.settings.balance_after;
        self.heard(node, role).is_some()
            && self.silence(node, role) < self.settings.blockserver_unreachable_after
            && self.process(node, role).is_some_and(is_settled)
    }

    /// With `instance` 0, any process of the holder's name counts.
    pub fn is_holder_alive(&self, holder: &str, instance: u64) -> bool {
        let heard = self.holders.last_heard(holder, instance).unwrap_or_default();
        !holder.is_empty()
            && self.now < heard.max(self.listening_since) + self.settings.holder_dead_after
    }

    /// The processes whose stored `down` flag differs from this leader's view.
    pub fn down_changes(&self, state: &State) -> Vec<Change> {
        let all = state.nodes.values().flat_map(|n| n.processes.iter().map(move |p| (&n.name, p)));
        let differing = all.filter(|(node, it)| it.down == self.is_up(node, it.role()));
        differing.map(|(n, p)| Change { node: n.clone(), role: p.role, down: !p.down }).collect()
    }
}
