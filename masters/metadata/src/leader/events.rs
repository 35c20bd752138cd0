//! Lists what happens to the cluster as events: elections, outages, drains and repairs.
//!
//! The leader computes the condition of each node, each disk and the cluster as a whole, and
//! commits an event for each condition that has changed. So no other code has to record events.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::{DiskId, pb, pb::status::Health};

use super::{
    Leader, View,
    status::{FULL_PERMILLE, count},
};
use crate::{
    Consensus, Member,
    failure::ApiResult,
    stored::{self, Mode, disk::Condition as DiskCondition},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// In a large cluster the leader pauses this many times as long as a round took, if that is longer.
const PAUSE_FACTOR: u32 = 100;
/// After this long, a new leader has heard from every live node.
const SETTLED_AFTER: Duration = Duration::from_secs(3);
/// A full cluster counts as full until it falls below this, so that GC causes no stream of events.
const FREED_PERMILLE: u32 = 950;

/// What a condition is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Master(String),
    Node(String),
    NodeMode(String),
    /// Before `Disk`, so that a disk is listed as drained before it is listed as removed.
    DiskMode(DiskId),
    Disk(DiskId),
    Failovers,
    Service,
    Redundancy,
    Space,
    Scrub,
}

/// The kinds of event for some subjects. The first of each is the normal condition.
const MASTER: [&str; 2] = ["master-up", "master-down"];
const NODE: [&str; 3] = ["node-up", "node-stopping", "node-down"];
const NODE_MODE: [&str; 4] = ["resumed", "draining", "drained", "maintenance"];
const SERVICE: [&str; 2] = ["outage-ended", "outage"];
const REDUNDANCY: [&str; 4] = ["repaired", "degraded", "repair-started", "repair-stalled"];
const SPACE: [&str; 2] = ["space-freed", "full"];
const MASTER_REMOVED: &str = "master-removed";
const NODE_REMOVED: &str = "node-removed";

#[derive(Clone, Default)]
struct Condition {
    kind: &'static str,
    /// A change of this number is an event too, even if the kind stays the same.
    serial: u64,
    node: String,
    reason: String,
}

fn condition(kind: &'static str, node: &str, reason: impl ToString) -> Condition {
    Condition { kind, serial: 0, node: node.to_owned(), reason: reason.to_string() }
}

/// The conditions that the events have recorded so far.
#[derive(Default)]
pub struct RecordedConditions {
    conditions: BTreeMap<Subject, Condition>,
    /// When this leader first recorded events.
    since: Option<Duration>,
    /// It has looked for a time without a leader before its own.
    has_checked_gap: bool,
}

impl RecordedConditions {
    fn kind(&self, subject: &Subject) -> &'static str {
        self.conditions.get(subject).map_or("", |condition| condition.kind)
    }

    /// Applies an event that an earlier leader recorded.
    fn replay(&mut self, event: &stored::Event) {
        let node = || event.node.clone();
        for (subject, kinds) in [
            (Subject::Master(node()), &MASTER[..]),
            (Subject::Node(node()), &NODE),
            (Subject::NodeMode(node()), &NODE_MODE),
            (Subject::Service, &SERVICE),
            (Subject::Redundancy, &REDUNDANCY),
            (Subject::Space, &SPACE),
        ] {
            if let Some(kind) = kinds.iter().find(|&&kind| kind == event.kind) {
                self.conditions.entry(subject).or_default().kind = kind;
            }
        }
        if event.kind == MASTER_REMOVED {
            self.conditions.remove(&Subject::Master(node()));
        } else if event.kind == NODE_REMOVED {
            self.conditions.remove(&Subject::Node(node()));
            self.conditions.remove(&Subject::NodeMode(node()));
        }
    }

    /// The conditions in `now` that differ from the recorded ones.
    fn changes(&self, now: &BTreeMap<Subject, Condition>) -> Vec<Condition> {
        let is_changed =
            |&(subject, new): &(&Subject, &Condition)| match self.conditions.get(subject) {
                Some(old) => (old.kind, old.serial) != (new.kind, new.serial),
                // A node that joins is one event, however many disks it has.
                None if matches!(subject, Subject::Disk(_)) => {
                    self.conditions.contains_key(&Subject::Node(new.node.clone()))
                }
                None => !["resumed", "disk-resumed", SERVICE[0], REDUNDANCY[0], SPACE[0]]
                    .contains(&new.kind),
            };
        let gone = self.conditions.keys().filter(|subject| !now.contains_key(subject));
        let removals = gone.filter_map(|subject| match subject {
            Subject::Master(name) => {
                Some(condition(MASTER_REMOVED, name, "it is no member any more"))
            }
            Subject::Node(name) => Some(condition(NODE_REMOVED, name, "the operator removed it")),
            _ => None,
        });
        now.iter().filter(is_changed).map(|(_, new)| new.clone()).chain(removals).collect()
    }
}

impl View<'_> {
    fn node_condition(&self, node: &stored::Node) -> Condition {
        let roles = |pick: &dyn Fn(&stored::Process) -> bool| {
            let picked = node.processes.iter().filter(|it| pick(it)).map(|it| it.role().name());
            picked.collect::<Vec<_>>().join(" and ")
        };
        let down = roles(&|process| !self.soft.liveness.is_up(&node.name, process.role()));
        let main = node.processes.first().cloned().unwrap_or_default();
        let (kind, reason) = match (down.is_empty(), roles(&|it| it.departing).is_empty()) {
            (false, true) => ("node-down", format!("its {down} stopped answering")),
            (false, false) => ("node-down", "it was stopped".to_owned()),
            (true, false) => {
                ("node-stopping", "it was told to stop, and hands its work over".into())
            }
            (true, true) => {
                ("node-up", format!("it runs release {} as {}", main.version, roles(&|_| true)))
            }
        };
        // A restart may be too quick for the node to count as down.
        Condition { serial: main.instance, ..condition(kind, &node.name, reason) }
    }

    fn mode_condition(&self, node: &stored::Node) -> Condition {
        let name = &node.name;
        let replicas: usize = self.state.chunks.disks_of(name).map(|(_, it)| it.chunks.len()).sum();
        let is_empty = replicas == 0 && self.state.blocks.owned_by(name).next().is_none();
        match node.mode() {
            Mode::InService => condition("resumed", name, "it is in service again"),
            Mode::Draining if is_empty => condition("drained", name, "it holds nothing any more"),
            Mode::Draining => condition("draining", name, "the operator began to drain it"),
            Mode::Maintenance => {
                condition("maintenance", name, "the operator readied it for a stop")
            }
        }
    }

    fn disk_conditions(&self) -> impl Iterator<Item = (Subject, Condition)> {
        let disks = self.state.chunks.disks();
        disks.filter(|(_, it)| self.state.nodes.contains_key(&it.record.node)).flat_map(
            |(id, disk)| {
                let stored::Disk { node, path, failure, draining, .. } = &disk.record;
                let say =
                    |kind, what: &str| condition(kind, node, format!("disk {id} ({path}) {what}"));
                let state = match disk.record.condition() {
                    DiskCondition::Present => say("disk-up", "is in use"),
                    DiskCondition::Missing => say("disk-missing", "is missing"),
                    DiskCondition::Retired => {
                        say("disk-failed", &format!("was retired: {failure}"))
                    }
                    DiskCondition::Removed => say("disk-removed", "was removed by the operator"),
                };
                let mode = match (draining, disk.chunks.is_empty()) {
                    (false, _) => say("disk-resumed", "is in service again"),
                    (true, false) => say("disk-draining", "began to drain"),
                    (true, true) => say("disk-drained", "holds nothing any more"),
                };
                [(Subject::Disk(id), state), (Subject::DiskMode(id), mode)]
            },
        )
    }

    /// Until every chunk is healthy again, this only advances in the order of [`REDUNDANCY`].
    fn redundancy_condition(&self, before: &'static str) -> Condition {
        let (monitor, chunks) = (&self.soft.monitor, self.soft.monitor.unhealthy());
        let (kind, reason) = if chunks == 0 {
            return condition("repaired", "", "every chunk has all its copies again");
        } else if monitor.is_repairing() {
            let mib = monitor.repair_left_bytes.div_ceil(1 << 20);
            (
                "repair-started",
                format!("{mib} MiB of copies are to be made for {}", count(chunks, "chunk")),
            )
        } else if monitor.unplaceable() > 0 {
            ("repair-stalled", self.repair_obstacle().to_owned())
        } else {
            ("degraded", format!("good copies are lacking for {}", count(chunks, "chunk")))
        };
        let rank = |kind| REDUNDANCY.iter().position(|&it| it == kind);
        condition(if rank(kind) < rank(before) { before } else { kind }, "", reason)
    }

    /// The conditions that depend on this leader's soft state, and not only on committed state.
    fn heard_conditions(
        &self,
        recorded: &RecordedConditions,
        members: &[Member],
        unix_s: u64,
    ) -> Vec<(Subject, Condition)> {
        let mut all = Vec::new();
        for Member { name, address, up, .. } in members {
            let (kind, verb) =
                if *up { ("master-up", "answers") } else { ("master-down", "is silent") };
            all.push((
                Subject::Master(name.clone()),
                condition(kind, name, format!("it {verb} at {address}")),
            ));
        }
        let status: pb::Status = self.status(members, unix_s);
        let is_out = status.health() == Health::Unavailable && status.volumes > 0;
        let service = match status.problems.first().filter(|_| is_out) {
            Some(problem) => condition("outage", "", problem),
            None => condition("outage-ended", "", "every volume can be served again"),
        };
        let before = recorded.kind(&Subject::Redundancy);
        let redundancy = match self.without_inventory().next() {
            Some(_) if !before.is_empty() => recorded.conditions[&Subject::Redundancy].clone(),
            _ => self.redundancy_condition(before),
        };
        let full_permille = 1000 - self.soft.monitor.capacity(self.state).free_permille().min(1000);
        let was_full = recorded.kind(&Subject::Space) == "full";
        let is_full = full_permille >= if was_full { FREED_PERMILLE } else { FULL_PERMILLE };
        let reason = format!("the cluster is {}% full", full_permille / 10);
        let space = condition(SPACE[usize::from(is_full)], "", reason);
        all.extend([
            (Subject::Service, service),
            (Subject::Redundancy, redundancy),
            (Subject::Space, space),
        ]);
        all
    }

    fn committed_conditions(&self, recorded: &RecordedConditions) -> BTreeMap<Subject, Condition> {
        let mut all: BTreeMap<_, _> = self.disk_conditions().collect();
        for (name, node) in &self.state.nodes {
            all.insert(Subject::Node(name.clone()), self.node_condition(node));
            all.insert(Subject::NodeMode(name.clone()), self.mode_condition(node));
        }
        let serial = self.state.cluster.failovers;
        let known = recorded.conditions.get(&Subject::Failovers).map_or(0, |it| it.serial);
        let moved = count(serial.saturating_sub(known), "segment");
        let reason = format!("the masters took {moved} from an owner that seemed dead");
        all.insert(
            Subject::Failovers,
            Condition { serial, ..condition("segments-moved", "", reason) },
        );
        if let Some(scrub) = &self.state.cluster.last_scrub {
            let stored::ScrubResult { repaired_blocks, lost_blocks, .. } = scrub;
            let reason =
                format!("{repaired_blocks} blocks were repaired, and {lost_blocks} are lost");
            let serial = scrub.generation;
            all.insert(Subject::Scrub, Condition { serial, ..condition("scrubbed", "", reason) });
        }
        all
    }

    /// Starts from what earlier leaders have recorded, and returns the event of this one's election.
    fn begin_recording(&self, recorded: &mut RecordedConditions, members: &[Member]) -> Condition {
        recorded.conditions = self.committed_conditions(recorded);
        let events = &self.state.service.events;
        events.iter().for_each(|event| recorded.replay(event));
        let name = members.iter().find(|member| member.leads).map_or("", |member| &member.name);
        let reason = match events.iter().rfind(|event| event.kind == "elected") {
            Some(last) if last.node == name => "it leads the masters again".to_owned(),
            Some(last) => format!("it leads the masters, in place of {}", last.node),
            None => "it leads the masters".to_owned(),
        };
        condition("elected", name, reason)
    }
}

impl<C: Consensus> Leader<C> {
    /// Lists the time in which no master led as an outage, once the other masters have reported.
    /// Every quorum has a member of the last one, so the shortest gap among them is the group's.
    async fn record_gap(
        &self,
        recorded: &mut RecordedConditions,
        members: &[Member],
    ) -> ApiResult<()> {
        let led_for = recorded.since.map(|since| self.consensus.now().saturating_sub(since));
        let Some(led_for) = led_for.filter(|&it| it >= SETTLED_AFTER && !recorded.has_checked_gap)
        else {
            return Ok(());
        };
        let gaps = members.iter().filter(|it| it.up).map(|it| it.leaderless_ms);
        if let Some(gap_ms) = gaps.min().filter(|&ms| ms != 0 && ms != u64::MAX) {
            let began =
                self.consensus.unix_time().saturating_sub(led_for + Duration::from_millis(gap_ms));
            let event = stored::Event {
                unix_ms: began.as_millis().try_into().unwrap_or_default(),
                kind: SERVICE[1].to_owned(),
                reason: format!(
                    "no master led for about {} s, since too few of them ran or reached each other",
                    (gap_ms + 500) / 1000
                ),
                ..stored::Event::default()
            };
            self.record(vec![event]).await?;
            recorded.conditions.entry(Subject::Service).or_default().kind = SERVICE[1];
        }
        recorded.has_checked_gap = true;
        Ok(())
    }

    /// Commits an event for each change since the last call. Returns how long it took to find them.
    pub(super) async fn record_changes(&self) -> ApiResult<Duration> {
        let mut recorded = self.recorded.lock().await;
        let members = self.consensus.members();
        self.record_gap(&mut recorded, &members).await?;
        let (unix_ms, began) = (self.unix_ms(), self.consensus.now());
        let (conditions, changes) = self.view(|view| {
            let election =
                recorded.since.is_none().then(|| view.begin_recording(&mut recorded, &members));
            let mut conditions = view.committed_conditions(&recorded);
            if recorded.since.is_some_and(|since| began >= since + SETTLED_AFTER) {
                conditions.extend(view.heard_conditions(&recorded, &members, unix_ms / 1000));
            } else {
                let is_heard = |subject: &Subject| {
                    use Subject::{Master, Redundancy, Service, Space};
                    matches!(subject, Master(_) | Service | Redundancy | Space)
                };
                conditions
                    .extend(recorded.conditions.clone().into_iter().filter(|it| is_heard(&it.0)));
            }
            let changes: Vec<_> =
                election.into_iter().chain(recorded.changes(&conditions)).collect();
            (conditions, changes)
        });
        let took = self.consensus.now().saturating_sub(began);
        let event = |Condition { kind, node, reason, .. }| stored::Event {
            unix_ms,
            kind: kind.to_owned(),
            node,
            reason,
            ..stored::Event::default()
        };
        self.record(changes.into_iter().map(event).collect()).await?;
        recorded.conditions = conditions;
        recorded.since.get_or_insert(began);
        Ok(took)
    }

    /// Keeps the events and the samples of growth up to date.
    pub(super) async fn event_loop(&self) {
        loop {
            let round = async {
                let took = self.record_changes().await?;
                self.sample_growth().await.map(|()| took)
            };
            let took = round.await.unwrap_or_else(|failure| {
                tracing::debug!(cause = failure.message, "could not record the events");
                Duration::ZERO
            });
            self.consensus.sleep(INTERVAL.max(took * PAUSE_FACTOR)).await;
        }
    }

    pub(super) async fn events(&self) -> ApiResult<pb::Events> {
        self.confirm().await?;
        let shown = |stored::Event { unix_ms, kind, node, peers, reason, .. }| pb::Event {
            unix_ms,
            age_ms: 0,
            kind,
            node,
            peers,
            reason,
        };
        let mut events = self.view(|view| view.state.service.events.clone());
        events.sort_by_key(|event| event.unix_ms);
        Ok(pb::Events { events: events.into_iter().map(shown).collect() })
    }
}
