//! Which nodes a credential may act for.
//!
//! A credential acts for the node of its own name. A credential that is named after no node is
//! shared, as by the pods of a chart, and acts for the nodes that joined with it. The masters
//! record this from level 2 on. A node that joined earlier is bound by its next heartbeat.

use cairn_protocol::{pb, pb::request::Body};

use crate::{
    State,
    stored::{self, Role, segment_id},
};

impl State {
    pub(crate) fn bind_credential(&mut self, command: stored::BindCredential) {
        if let Some(node) = self.nodes.get_mut(&command.node) {
            node.credentials.insert(command.role, command.credential);
        }
    }

    /// Lets another shared credential replace a revoked one.
    pub(crate) fn unbind_credential(&mut self, credential: &str) {
        for node in self.nodes.values_mut().filter(|node| node.name != credential) {
            node.credentials.values_mut().filter(|it| *it == credential).for_each(String::clear);
        }
    }

    /// The node that a request acts for, and the role, unless the request is for all its roles.
    pub(crate) fn acting_node<'a>(&'a self, body: &'a Body) -> Option<(&'a str, Option<Role>)> {
        let of_heartbeat =
            |node: &'a Option<pb::NodeIdentity>, role| Some((&*node.as_ref()?.name, Some(role)));
        // Under any other epoch the call is refused as stale.
        let owner = |key: Option<pb::SegmentKey>, epoch| {
            let segment = self.blocks.segment(segment_id(key?.volume, key?.index))?;
            (segment.epoch == epoch).then_some((&*segment.node, Some(Role::Blockserver)))
        };
        match body {
            Body::ChunkHeartbeat(call) => of_heartbeat(&call.node, Role::Chunkserver),
            Body::BlockHeartbeat(call) => of_heartbeat(&call.node, Role::Blockserver),
            Body::ClientHeartbeat(call) if call.gateway => of_heartbeat(&call.node, Role::Gateway),
            Body::SyncArchive(call) => Some((&call.node, Some(Role::Chunkserver))),
            Body::Report(call) => Some((&call.node, None)),
            Body::OpenSegment(call) => Some((&call.node, Some(Role::Blockserver))),
            Body::GetSegment(call) => owner(call.segment, call.epoch),
            Body::UpdateSegment(call) => owner(call.segment, call.epoch),
            Body::PlaceCopy(call) => owner(call.segment, call.epoch),
            _ => None,
        }
    }
}

impl stored::Node {
    pub fn admits(
        &self,
        credential: &str,
        role: Option<Role>,
        is_shared: impl Fn() -> bool,
    ) -> bool {
        let runs = |process: &stored::Process| match self.credentials.get(&process.role) {
            None => true,
            Some(bound) if bound.is_empty() => is_shared(),
            Some(bound) => bound == credential,
        };
        match role.map(|role| self.process(role)) {
            Some(Some(process)) => runs(process),
            // A role that the node has not had before.
            Some(None) if self.credentials.values().all(String::is_empty) => is_shared(),
            Some(None) => self.credentials.values().any(|bound| bound == credential),
            None => self.processes.iter().any(runs),
        }
    }
}
