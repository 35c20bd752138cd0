//! Which failure domain each ChunkServer is in: the domain that it names, or else its machine's.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::Level;

use crate::{State, stored::Role};

/// The machine on which a ChunkServer reports that it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// 0 if it is not known.
    pub id: u64,
    /// The ChunkServer's configuration names no failure domain.
    pub default_domain: bool,
}

/// The failure domain of every ChunkServer.
#[derive(Debug, Default)]
pub struct Domains {
    by_node: BTreeMap<String, String>,
    /// For each machine, the nodes that are in one domain only because they share that machine.
    pub shared: Vec<BTreeSet<String>>,
    /// How many domains have a working disk, and how many the volumes need.
    pub count: usize,
    pub needed: usize,
    /// Placement treats each node in `shared` as its own domain, as at level 1. Otherwise an
    /// upgrade would stop the writes and repairs of a cluster that has too few machines.
    pub places_by_node: bool,
}

impl Domains {
    /// `heard` has the machines from heartbeats, which the state does not store below level 2.
    pub fn of(state: &State, heard: &BTreeMap<String, Machine>) -> Self {
        let mut domains = Self::default();
        let mut machines = BTreeMap::<u64, Vec<(&String, bool)>>::new();
        for (name, node) in state.nodes.iter() {
            let Some(process) = node.process(Role::Chunkserver) else { continue };
            let machine = match process.machine {
                0 => heard.get(name).copied().unwrap_or_default(),
                id => Machine { id, default_domain: process.default_domain },
            };
            domains.by_node.insert(name.clone(), process.failure_domain.clone());
            if machine.id != 0 {
                machines.entry(machine.id).or_default().push((name, machine.default_domain));
            }
        }
        machines.values().for_each(|nodes| domains.merge_machine(nodes));
        let has_disk = |node| state.chunks.disks_of(node).any(|(_, it)| it.record.is_present());
        let stores = domains.by_node.iter().filter(|it| has_disk(it.0));
        domains.count = stores.map(|(_, domain)| domain).collect::<BTreeSet<_>>().len();
        if !domains.shared.is_empty() {
            let codes =
                state.blocks.volumes().filter_map(|volume| volume.redundancy_type().scheme());
            domains.needed = codes.map(|scheme| scheme.shards()).fold(3, usize::max);
            domains.places_by_node = state.level() == Level::FIRST
                || state.cluster.had_node_domains && domains.count < domains.needed;
        }
        domains
    }

    /// Puts a machine's nodes that name no domain in the domain that its other nodes agree on, or
    /// else in the domain of the first unnamed node.
    fn merge_machine(&mut self, nodes: &[(&String, bool)]) {
        let having = |unnamed| nodes.iter().filter(move |it| it.1 == unnamed).map(|it| it.0);
        let Some(first) = having(true).next() else { return };
        let named: BTreeSet<_> = having(false).map(|node| &self.by_node[node]).collect();
        let agreed = named.first().copied().filter(|_| named.len() == 1);
        let domain = agreed.unwrap_or(&self.by_node[first]).clone();
        having(true).for_each(|node| drop(self.by_node.insert(node.clone(), domain.clone())));
        let members = nodes.iter().map(|it| it.0).filter(|&node| self.by_node[node] == domain);
        let members: BTreeSet<_> = members.cloned().collect();
        self.shared.extend((members.len() > 1).then_some(members));
    }

    /// The node's real failure domain.
    pub fn actual(&self, node: &str) -> Option<&str> {
        self.by_node.get(node).map(String::as_str)
    }

    /// The domain that placement uses for the node. No two replicas of a chunk share one.
    pub fn for_placement<'a>(&'a self, state: &'a State, node: &str) -> &'a str {
        let stated =
            state.nodes.process(node, Role::Chunkserver).map(|it| it.failure_domain.as_str());
        if self.places_by_node { stated } else { self.actual(node) }.unwrap_or_default()
    }
}
