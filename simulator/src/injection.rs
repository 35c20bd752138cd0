//! What the code of each kind of fault starts from.

use std::time::Duration;

use fastrand::Rng;

use crate::{cluster::Node, operator::Operator, stats::Fault};

/// One fault, from its beginning to its end.
pub struct Injection {
    pub operator: Operator,
    pub fault: Fault,
    pub span: Duration,
    pub rng: Rng,
}

impl Injection {
    /// Logs and counts the fault, once it has a target.
    pub fn record(&self, target: &str) {
        tracing::info!(fault = ?self.fault, target, span = ?self.span, "fault");
        self.operator.world().count_fault(self.fault);
    }

    pub fn choose<'a>(&mut self, nodes: impl Iterator<Item = &'a Node>) -> Option<&'a Node> {
        let node = self.rng.choice(nodes.collect::<Vec<_>>())?;
        self.record(&node.name);
        Some(node)
    }
}
