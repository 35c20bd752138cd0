//! Lists what happens to the cluster as events: elections, outages, drains and repairs.
//!
//! The leader computes the condition of each node, each disk and the cluster as a whole, and
//! commits an event for each condition that has changed. So no other code has to record events.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{
    DiskId,
    pb::{self, status::Health},
};
use tokio::sync::Mutex;

use super::{
    forecast::{repair_obstacle, sample_growth},
    status::{FULL_PERMILLE, StatusReporter},
};
use crate::{
    ClusterTracker, Committer, Consensus, Member, View,
    committer::millis,
    failure::{ApiResult, count, log_failure},
    stored::{self, Event, Mode, disk::Condition as DiskCondition},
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
struct RecordedConditions {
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
    fn replay(&mut self, event: &Event) {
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

fn node_condition(view: &View, node: &stored::Node) -> Condition {
    let roles = |pick: &dyn Fn(&stored::Process) -> bool| {
        let picked = node.processes.iter().filter(|it| pick(it)).map(|it| it.role().name());
        picked.collect::<Vec<_>>().join(" and ")
    };
    let down = roles(&|process| !view.liveness.is_up(&node.name, process.role()));
    let main = node.processes.first().cloned().unwrap_or_default();
    let (kind, reason) = match (down.is_empty(), roles(&|it| it.departing).is_empty()) {
        (false, true) => ("node-down", format!("its {down} stopped answering")),
        (false, false) => ("node-down", "it was stopped".to_owned()),
        (true, false) => ("node-stopping", "it was told to stop, and hands its work over".into()),
        (true, true) => {
            ("node-up", format!("it runs release {} as {}", main.version, roles(&|_| true)))
        }
    };
    // A restart may be too quick for the node to count as down.
    Condition { serial: main.instance, ..condition(kind, &node.name, reason) }
}

fn mode_condition(view: &View, node: &stored::Node) -> Condition {
    let name = &node.name;
    let is_empty = view.state.load_of(name) == (0, 0);
    match node.mode() {
        Mode::InService => condition("resumed", name, "it is in service again"),
        Mode::Draining if is_empty => condition("drained", name, "it holds nothing any more"),
        Mode::Draining => condition("draining", name, "the operator began to drain it"),
        Mode::Maintenance => condition("maintenance", name, "the operator readied it for a stop"),
    }
}

fn disk_conditions(view: &View) -> impl Iterator<Item = (Subject, Condition)> {
    let disks = view.state.chunks.disks();
    let disks = disks.filter(|(_, it)| view.state.nodes.contains_key(&it.record.node));
    disks.flat_map(|(id, disk)| {
        let stored::Disk { node, path, failure, draining, .. } = &disk.record;
        let say = |kind, what: &str| condition(kind, node, format!("disk {id} ({path}) {what}"));
        let state = match disk.record.condition() {
            DiskCondition::Present => say("disk-up", "is in use"),
            DiskCondition::Missing => say("disk-missing", "is missing"),
            DiskCondition::Retired => say("disk-failed", &format!("was retired: {failure}")),
            DiskCondition::Removed => say("disk-removed", "was removed by the operator"),
        };
        let mode = match (draining, disk.chunks.is_empty()) {
            (false, _) => say("disk-resumed", "is in service again"),
            (true, false) => say("disk-draining", "began to drain"),
            (true, true) => say("disk-drained", "holds nothing any more"),
        };
        [(Subject::Disk(id), state), (Subject::DiskMode(id), mode)]
    })
}

/// Until every chunk is healthy again, this only advances in the order of [`REDUNDANCY`].
fn redundancy_condition(view: &View, before: &'static str) -> Condition {
    let (monitor, chunks) = (&view.monitor, view.monitor.work.unhealthy);
    let (kind, reason) = if chunks == 0 {
        return condition("repaired", "", "every chunk has all its copies again");
    } else if monitor.work.is_repairing() {
        let mib = monitor.work.repair_left_bytes.div_ceil(1 << 20);
        let chunks = count(chunks, "chunk");
        ("repair-started", format!("{mib} MiB of copies are to be made for {chunks}"))
    } else if monitor.work.unplaceable() > 0 {
        ("repair-stalled", repair_obstacle(view).to_owned())
    } else {
        ("degraded", format!("good copies are lacking for {}", count(chunks, "chunk")))
    };
    let rank = |kind| REDUNDANCY.iter().position(|&it| it == kind);
    condition(if rank(kind) < rank(before) { before } else { kind }, "", reason)
}

/// The conditions that depend on this leader's soft state, and not only on committed state.
fn heard_conditions(
    view: &View,
    recorded: &RecordedConditions,
    members: &[Member],
    status: &pb::Status,
) -> Vec<(Subject, Condition)> {
    let masters = members.iter().map(|Member { name, address, up, .. }| {
        let (kind, verb) =
            if *up { ("master-up", "answers") } else { ("master-down", "is silent") };
        (Subject::Master(name.clone()), condition(kind, name, format!("it {verb} at {address}")))
    });
    let is_out = status.health() == Health::Unavailable && status.volumes > 0;
    let service = match status.problems.first().filter(|_| is_out) {
        Some(problem) => condition("outage", "", problem),
        None => condition("outage-ended", "", "every volume can be served again"),
    };
    let before = recorded.kind(&Subject::Redundancy);
    let redundancy = match view.without_inventory().next() {
        Some(_) if !before.is_empty() => recorded.conditions[&Subject::Redundancy].clone(),
        _ => redundancy_condition(view, before),
    };
    let full_permille = view.full_permille();
    let was_full = recorded.kind(&Subject::Space) == "full";
    let is_full = full_permille >= if was_full { FREED_PERMILLE } else { FULL_PERMILLE };
    let reason = format!("the cluster is {}% full", full_permille / 10);
    let space = condition(SPACE[usize::from(is_full)], "", reason);
    let cluster =
        [(Subject::Service, service), (Subject::Redundancy, redundancy), (Subject::Space, space)];
    masters.chain(cluster).collect()
}

fn committed_conditions(
    view: &View,
    recorded: &RecordedConditions,
) -> BTreeMap<Subject, Condition> {
    let mut all: BTreeMap<_, _> = disk_conditions(view).collect();
    for (name, node) in view.state.nodes.iter() {
        all.insert(Subject::Node(name.clone()), node_condition(view, node));
        all.insert(Subject::NodeMode(name.clone()), mode_condition(view, node));
    }
    let serial = view.state.cluster.failovers;
    let known = recorded.conditions.get(&Subject::Failovers).map_or(0, |it| it.serial);
    let moved = count(serial.saturating_sub(known), "segment");
    let reason = format!("the masters took {moved} from an owner that seemed dead");
    all.insert(Subject::Failovers, Condition { serial, ..condition("segments-moved", "", reason) });
    if let Some(scrub) = &view.state.cluster.last_scrub {
        let stored::ScrubResult { repaired_blocks, lost_blocks, .. } = scrub;
        let reason = format!("{repaired_blocks} blocks were repaired, and {lost_blocks} are lost");
        let serial = scrub.generation;
        all.insert(Subject::Scrub, Condition { serial, ..condition("scrubbed", "", reason) });
    }
    all
}

/// Starts from what earlier leaders have recorded, and returns the event of this one's election.
fn begin_recording(
    view: &View,
    recorded: &mut RecordedConditions,
    members: &[Member],
) -> Condition {
    recorded.conditions = committed_conditions(view, recorded);
    let events = &view.state.service.events;
    events.iter().for_each(|event| recorded.replay(event));
    let name = members.iter().find(|member| member.leads).map_or("", |member| &member.name);
    let reason = match events.iter().rfind(|event| event.kind == "elected") {
        Some(last) if last.node == name => "it leads the masters again".to_owned(),
        Some(last) => format!("it leads the masters, in place of {}", last.node),
        None => "it leads the masters".to_owned(),
    };
    condition("elected", name, reason)
}

/// Commits an event whenever a condition differs from the one that was last recorded.
pub struct EventRecorder<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    status: Rc<StatusReporter<C>>,
    recorded: Mutex<RecordedConditions>,
}

impl<C: Consensus> EventRecorder<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, status: Rc<StatusReporter<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, status, recorded: Mutex::default() }
    }

    /// Lists the time in which no master led as an outage, once the other masters have reported.
    /// Every quorum has a member of the last one, so the shortest gap among them is the group's.
    async fn record_gap(
        &self,
        recorded: &mut RecordedConditions,
        members: &[Member],
    ) -> ApiResult<()> {
        let led_for = recorded.since.map(|since| self.committer.now().saturating_sub(since));
        let Some(led_for) = led_for.filter(|&it| it >= SETTLED_AFTER && !recorded.has_checked_gap)
        else {
            return Ok(());
        };
        let gaps = members.iter().filter(|it| it.up).map(|it| it.leaderless_ms);
        if let Some(gap_ms) = gaps.min().filter(|&ms| ms != 0 && ms != u64::MAX) {
            let unix_time = self.committer.consensus().unix_time();
            let began = unix_time.saturating_sub(led_for + Duration::from_millis(gap_ms));
            let reason = format!(
                "no master led for about {} s, since too few of them ran or reached each other",
                (gap_ms + 500) / 1000
            );
            self.committer.record(vec![Event::new(millis(began), SERVICE[1], "", reason)]).await?;
            recorded.conditions.entry(Subject::Service).or_default().kind = SERVICE[1];
        }
        recorded.has_checked_gap = true;
        Ok(())
    }

    /// Commits an event for each change since the last call. Returns how long it took to find them.
    pub async fn record_changes(&self) -> ApiResult<Duration> {
        let mut recorded = self.recorded.lock().await;
        let members = self.committer.members();
        self.record_gap(&mut recorded, &members).await?;
        let (unix_ms, began) = (self.committer.unix_ms(), self.committer.now());
        let (conditions, changes) = self.cluster.view(|view| {
            let election =
                recorded.since.is_none().then(|| begin_recording(view, &mut recorded, &members));
            let mut conditions = committed_conditions(view, &recorded);
            if recorded.since.is_some_and(|since| began >= since + SETTLED_AFTER) {
                let status = self.status.current(view, &members, unix_ms / 1000);
                conditions.extend(heard_conditions(view, &recorded, &members, &status));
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
        let took = self.committer.now().saturating_sub(began);
        let event = |it: Condition| Event::new(unix_ms, it.kind, &it.node, it.reason);
        self.committer.record(changes.into_iter().map(event).collect()).await?;
        recorded.conditions = conditions;
        recorded.since.get_or_insert(began);
        Ok(took)
    }

    /// Keeps the events and the samples of growth up to date.
    pub async fn event_loop(&self) {
        loop {
            let round = async {
                let took = self.record_changes().await?;
                sample_growth(&self.cluster).await.map(|()| took)
            };
            let took = log_failure(round.await, "could not record the events").unwrap_or_default();
            self.committer.sleep(INTERVAL.max(took * PAUSE_FACTOR)).await;
        }
    }

    pub async fn list(&self) -> ApiResult<pb::Events> {
        self.committer.confirm().await?;
        let shown = |event| {
            let Event { unix_ms, kind, node, peers, reason, .. } = event;
            pb::Event { unix_ms, age_ms: 0, kind, node, peers, reason }
        };
        let mut events = self.cluster.view(|view| view.state.service.events.clone());
        events.sort_by_key(|event| event.unix_ms);
        Ok(pb::Events { events: events.into_iter().map(shown).collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        stored::{Role, command::Action},
        tests::fixture::Fixture,
    };

    #[test]
    fn only_a_changed_condition_is_an_event() {
        let (fixture, mut recorded) = (Fixture::new(1, 1), RecordedConditions::default());
        assert_eq!(
            fixture.cluster.view(|it| begin_recording(it, &mut recorded, &[])).kind,
            "elected"
        );
        let mut changes = || {
            let conditions = fixture.cluster.view(|view| committed_conditions(view, &recorded));
            let changes = recorded.changes(&conditions);
            recorded.conditions = conditions;
            Vec::from_iter(changes.iter().map(|it| format!("{} {}", it.kind, it.node)))
        };
        assert!(changes().is_empty());
        fixture.declare_down("b1", Role::Blockserver);
        fixture.commit(Action::SetDiskMode(stored::SetDiskMode { disk: 1, draining: true }));
        assert_eq!(changes(), ["node-down b1", "disk-drained c1"]);
        assert!(changes().is_empty());
        fixture.commit(Action::RemoveNode(stored::RemoveNode { node: "b1".into(), force: false }));
        assert_eq!(changes(), ["node-removed b1"]);
    }
}
