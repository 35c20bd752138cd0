//! Which of a process's links must stay on TCP: the operator's rules, and disabled ports.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cairn_protocol::pb;
use cairn_reactor::remote;

use crate::RdmaConfig;
use crate::sync::lock;

/// The reason shown for a link that the operator keeps on TCP.
pub const OPERATOR_REASON: &str = "the operator's choice; `cairn link restore` ends it";

/// Whether the rules keep the link between these nodes on TCP.
pub fn keeps_on_tcp(rules: &[pb::LinkRule], from: &str, to: &str) -> bool {
    let fits = |pattern: &str, name: &str| pattern.is_empty() || pattern == name;
    rules.iter().rfind(|r| fits(&r.from, from) && fits(&r.to, to)).is_some_and(|rule| rule.tcp)
}

/// Says which transports a process's links may use. Any thread may change it.
#[derive(Default)]
pub struct TransportPolicy {
    version: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rules: pb::LinkRules,
    awaits_rules: bool,
    disabled: [Option<String>; RdmaConfig::PORTS_MAX],
    subscribers: Vec<remote::Sender<()>>,
}

impl TransportPolicy {
    /// Wakes the subscribers if `change` returns true.
    fn update(&self, change: impl FnOnce(&mut State) -> bool) {
        let mut state = lock(&self.state);
        if change(&mut state) {
            self.version.fetch_add(1, SeqCst);
            // A full channel already holds a wake-up.
            state.subscribers.iter().for_each(|sender| drop(sender.try_send(())));
        }
    }

    /// Keeps links off port 0 or 1 for this reason. `None` enables the port again.
    pub fn set_port_disabled(&self, port: usize, reason: Option<String>) {
        self.update(|state| std::mem::replace(&mut state.disabled[port], reason.clone()) != reason);
    }

    /// Rules that are older than those in force are ignored.
    pub fn set_rules(&self, rules: pb::LinkRules) {
        self.update(|state| {
            let is_newer = rules.generation > state.rules.generation;
            if is_newer {
                state.rules = rules;
            }
            std::mem::take(&mut state.awaits_rules) || is_newer
        });
    }

    /// Inbound links stay on TCP until the rules are set.
    pub(crate) fn await_rules(&self) {
        lock(&self.state).awaits_rules = true;
    }

    pub(crate) fn awaits_rules(&self) -> bool {
        lock(&self.state).awaits_rules
    }

    pub(crate) fn keeps_on_tcp(&self, from: &str, to: &str) -> bool {
        keeps_on_tcp(&lock(&self.state).rules.rules, from, to)
    }

    pub(crate) fn disabled_reason(&self, port: usize) -> Option<String> {
        lock(&self.state).disabled[port].clone()
    }

    /// Rises with each change.
    pub(crate) fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    pub(crate) fn subscribe(&self) -> remote::Receiver<()> {
        let (sender, receiver) = remote::channel(1);
        lock(&self.state).subscribers.push(sender);
        receiver
    }
}
