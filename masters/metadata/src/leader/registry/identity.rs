//! Which nodes a credential may act for.
//!
//! A credential acts for the node of its own name. A credential that is named after no node is
//! shared, as by the pods of a chart, and acts for the nodes that joined with it. The masters
//! record this from level 2 on. A node that joined earlier is bound by its next heartbeat.

use cairn_protocol::pb::{self, request::Body};

use crate::{
    block_master::BlockTable,
    stored::{self, Role, segment_id},
};

/// The node that a request acts for, and the role, unless the request is for all its roles.
pub fn acting_node<'a>(blocks: &'a BlockTable, body: &'a Body) -> Option<(&'a str, Option<Role>)> {
    let of_heartbeat =
        |node: &'a Option<pb::NodeIdentity>, role| Some((&*node.as_ref()?.name, Some(role)));
    // Under any other epoch the call is refused as stale.
    let owner = |key: Option<pb::SegmentKey>, epoch| {
        let segment = blocks.segment(segment_id(key?.volume, key?.index))?;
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
