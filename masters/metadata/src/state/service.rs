//! Commands that change the operator's rules for links, the blacklist and the list of events.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{Level, pb};

use super::nodes::{NodeTable, no_such_node};
use crate::{
    failure::{ApiResult, Code, failure, refuse},
    stored::{self, Cluster, Event, LinkRule, Role, Service, service_change::Change},
};

const EVENTS_MAX: usize = 4096;
/// Enough hourly samples for more than a day.
const SAMPLES_MAX: usize = 26;
const LINK_RULES_MAX: usize = 1024;

impl LinkRule {
    fn covers(&self, other: &Self) -> bool {
        let covers = |ours: &str, theirs: &str| ours.is_empty() || ours == theirs;
        covers(&self.from, &other.from) && covers(&self.to, &other.to)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &str, b: &str| a.is_empty() || b.is_empty() || a == b;
        meet(&self.from, &other.from) && meet(&self.to, &other.to)
    }

    /// Such as "the links from a to any node".
    pub fn describe(&self) -> String {
        let [from, to] =
            [&*self.from, &*self.to].map(|n| if n.is_empty() { "any node" } else { n });
        format!("the links from {from} to {to}")
    }
}

/// `rules` followed by `new`, without the rules that no longer decide anything.
fn with_rule(rules: &[LinkRule], new: &LinkRule) -> Vec<LinkRule> {
    let mut kept: Vec<LinkRule> = Vec::new();
    for rule in rules.iter().filter(|old| !new.covers(old)).chain([new]) {
        if rule.tcp || kept.iter().any(|earlier| earlier.tcp && earlier.overlaps(rule)) {
            kept.push(rule.clone());
        }
    }
    kept
}

/// Drops the oldest events of the most frequent kinds, so that a link that flaps all night does not
/// push out the outage that began it. A member's newest event of each kind goes last, or the list
/// would end on a condition that no longer holds.
fn drop_most_frequent(events: &mut Vec<Event>, excess: usize, is_member: impl Fn(&str) -> bool) {
    let (mut seen, mut droppable) = (BTreeSet::new(), BTreeMap::<&str, Vec<usize>>::new());
    for (at, event) in events.iter().enumerate().rev() {
        if !(is_member(&event.node) && seen.insert((&event.kind, &event.node))) {
            droppable.entry(&event.kind).or_default().push(at);
        }
    }
    let next = |_| droppable.values_mut().max_by_key(|places| places.len())?.pop();
    let dropped: BTreeSet<_> = (0..excess).map_while(next).collect();
    let mut places = 0..;
    events.retain(|_| places.next().is_some_and(|at| !dropped.contains(&at)));
    events.drain(..excess - dropped.len());
}

impl Service {
    /// Whether a node's BlockServer may be given segments.
    pub fn takes_segments(&self, node: &stored::Node) -> bool {
        node.can_be_fallback() && !self.blacklist.contains_key(&node.name)
    }

    /// The blacklist entries that have expired, or whose node was removed.
    pub fn expired_bans(&self, nodes: &NodeTable, unix_ms: u64) -> Vec<String> {
        let bans = self.blacklist.iter();
        let expired =
            bans.filter(|&(node, ban)| ban.until_unix_ms <= unix_ms || !nodes.contains_key(node));
        expired.map(|(node, _)| node.clone()).collect()
    }

    pub fn change(
        &mut self,
        cluster: &mut Cluster,
        nodes: &NodeTable,
        command: stored::ServiceChange,
    ) -> ApiResult<()> {
        let unix_ms = command.unix_ms;
        let event = |kind: &str, node: &str, reason| Event::new(unix_ms, kind, node, reason);
        let events = match command.change {
            None => Vec::new(),
            Some(Change::Record(stored::service_change::Events { mut events })) => {
                let token = events.first().map_or(0, |event| event.token);
                if token != 0 && self.events.iter().any(|known| known.token == token) {
                    events.clear();
                }
                events
            }
            Some(Change::SetLinks(rule)) => {
                self.set_links(nodes, &rule)?;
                self.links_generation = cluster.issue_epoch().0;
                let (kind, verb) =
                    if rule.tcp { ("failover", "moved") } else { ("restore", "freed") };
                let place = if rule.tcp { " to TCP" } else { "" };
                let reason = format!("the operator {verb} {}{place}", rule.describe());
                vec![event(kind, &rule.from, reason)]
            }
            Some(Change::AddBan(add)) => {
                let ban = add.ban.unwrap_or_default();
                self.check_ban(nodes, &add.node, add.entries_max as usize)?;
                let event = event("blacklisted", &add.node, ban.reason.clone());
                self.blacklist.insert(add.node, ban);
                vec![event]
            }
            Some(Change::LiftBan(node)) => {
                if self.blacklist.remove(&node).is_none() {
                    let message = format!(
                        "{node:?} is not on the blacklist; `cairn blacklist list` shows who is"
                    );
                    return refuse(Code::NotFound, message);
                }
                vec![event("unblacklisted", &node, "the operator removed the entry".into())]
            }
            Some(Change::ExpireBans(_)) => {
                let lapsed = self.expired_bans(nodes, unix_ms);
                self.blacklist.retain(|node, _| !lapsed.contains(node));
                let expired =
                    |node: &String| event("unblacklisted", node, "the entry expired".into());
                lapsed.iter().map(expired).collect()
            }
            Some(Change::Sample(sample)) => {
                let samples = &mut self.samples;
                // The clock may have been set back.
                samples.retain(|known| known.unix_s < sample.unix_s);
                samples.push(sample);
                samples.drain(..samples.len().saturating_sub(SAMPLES_MAX));
                Vec::new()
            }
        };
        self.record(events, cluster.level(), nodes);
        Ok(())
    }

    /// Adds events to the list, and drops others if that makes it too long.
    pub fn record(&mut self, events: Vec<Event>, level: Level, nodes: &NodeTable) {
        self.events.extend(events);
        let is_member = |name: &str| name.is_empty() || nodes.contains_key(name);
        match self.events.len().saturating_sub(EVENTS_MAX) {
            0 => {}
            excess if level == Level::FIRST => drop(self.events.drain(..excess)),
            excess => drop_most_frequent(&mut self.events, excess, is_member),
        }
    }

    fn set_links(&mut self, nodes: &NodeTable, rule: &LinkRule) -> ApiResult<()> {
        let rules = &self.link_rules;
        for name in [&rule.from, &rule.to] {
            // A rule may outlive its node.
            let is_named =
                !rule.tcp && rules.iter().any(|old| [&old.from, &old.to].contains(&name));
            if !(name.is_empty() || is_named || nodes.contains_key(name)) {
                return Err(no_such_node(name));
            }
        }
        let rules = with_rule(rules, rule);
        if rules.len() > LINK_RULES_MAX {
            let message = format!(
                "there are {LINK_RULES_MAX} rules for links, which is the limit; name whole nodes, \
                 or begin anew with `cairn link restore --all`"
            );
            return refuse(Code::Invalid, message);
        }
        self.link_rules = rules;
        Ok(())
    }

    fn check_ban(&self, nodes: &NodeTable, name: &str, entries_max: usize) -> ApiResult<()> {
        let node = nodes.get(name).ok_or_else(|| no_such_node(name))?;
        let serves = |node: &stored::Node| node.process(Role::Blockserver).is_some();
        if !serves(node) && node.process(Role::Chunkserver).is_none() {
            let message = format!("{name} is neither a blockserver nor a chunkserver");
            return refuse(Code::Invalid, message);
        }
        let blacklist = &self.blacklist;
        if blacklist.contains_key(name) {
            return Ok(());
        }
        if blacklist.len() >= entries_max {
            let message = format!(
                "the blacklist is full, with {entries_max} entries; remove one, or raise \
                 `master.blacklist_max`"
            );
            return refuse(Code::InUse, message);
        }
        let mut others = nodes.values().filter(|other| other.name != name);
        if serves(node) && !others.any(|other| serves(other) && self.takes_segments(other)) {
            return Err(last_blockserver_error(name));
        }
        Ok(())
    }
}

pub fn last_blockserver_error(name: &str) -> pb::Failure {
    let message = format!(
        "{name} is the last blockserver that can take segments; start or resume another, or take \
         one off the blacklist"
    );
    failure(Code::InUse, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_frequent_kind_of_event_loses_its_oldest() {
        let event =
            |(unix_ms, kind): (u64, char)| Event { unix_ms, kind: kind.into(), ..<_>::default() };
        let mut events = (0..).zip("oabaaaab".chars()).map(event).collect();
        drop_most_frequent(&mut events, 3, |_| true);
        assert!(events.iter().map(|event| event.unix_ms).eq([0, 2, 5, 6, 7]));
        events[2].node = "other".into();
        drop_most_frequent(&mut events, 2, |_| true);
        assert!(events.iter().map(|event| event.unix_ms).eq([5, 6, 7]));
        events[1].node = "removed".into();
        drop_most_frequent(&mut events, 1, |name| name != "removed");
        assert!(events.iter().map(|event| event.unix_ms).eq([5, 7]));
    }

    #[test]
    fn dropping_rules_never_changes_what_they_decide() {
        let (mut rng, names) = (fastrand::Rng::with_seed(1), ["", "a", "b", "c"]);
        let (mut all, mut kept) = (Vec::new(), Vec::new());
        for _ in 0..500 {
            let [from, to] = [(); 2].map(|()| names[rng.usize(..4)].to_owned());
            all.push(LinkRule { from, to, tcp: rng.bool() });
            kept = with_rule(&kept, &all[all.len() - 1]);
            for (from, to) in names[1..].iter().flat_map(|a| names[1..].iter().map(move |b| (a, b)))
            {
                let link = LinkRule { from: (*from).into(), to: (*to).into(), tcp: false };
                let decide = |rules: &[LinkRule]| {
                    rules.iter().rfind(|r| r.covers(&link)).is_some_and(|r| r.tcp)
                };
                assert_eq!(decide(&kept), decide(&all));
            }
            assert!(kept.len() <= 16);
        }
        assert_eq!(with_rule(&kept, &LinkRule::default()), []);
    }
}
