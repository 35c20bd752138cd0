//! Which nodes a credential may act for.
//!
//! A credential acts for the node of its own name. A credential that is named after no node is
//! shared, as by the pods of a chart, and acts for the nodes that joined with it. The masters
//! record this from level 2 on. A node that joined earlier is bound by its next heartbeat.

use cairn_protocol::{Level, pb, pb::request::Body};
use cairn_security::Principal;

use super::Leader;
use crate::{
    Consensus, State,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Role, command::Action, segment_id},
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
    fn acting_node<'a>(&'a self, body: &'a Body) -> Option<(&'a str, Option<Role>)> {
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
    fn admits(&self, credential: &str, role: Option<Role>, is_shared: impl Fn() -> bool) -> bool {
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

impl<C: Consensus> Leader<C> {
    /// Refuses a request that acts for a node which is not `caller`'s. Returns whether the request
    /// was verified to act for one of `caller`'s nodes.
    pub(super) fn check_acting_node(&self, caller: &Principal, body: &Body) -> ApiResult<bool> {
        let result = self.consensus.read(|state| {
            let (name, role) = state.acting_node(body).filter(|_| state.level() > Level::FIRST)?;
            let is_shared = || {
                !state.nodes.contains_key(&caller.name)
                    && !state.cluster.removed_nodes.contains(&caller.name)
                    && self.consensus.members().iter().all(|master| master.name != caller.name)
            };
            let is_own = name == caller.name
                || match state.nodes.get(name) {
                    Some(node) => node.admits(&caller.name, role, is_shared),
                    None => is_shared(),
                };
            Some(if is_own { Ok(()) } else { Err(sanitize(name)) })
        });
        let Some(Err(name)) = result else { return Ok(result.is_some()) };
        let message = format!(
            "{caller} is not for the node {name:?}; give that node a credential of its own name, \
             or of the name that it joined with"
        );
        if caller.role == cairn_security::Role::Node {
            self.view(|view| view.notice(format!("A daemon is refused: {message}.")));
        }
        refuse(Code::Denied, message)
    }

    /// Records the credential of a process whose heartbeat has been accepted.
    pub(super) async fn bind(&self, caller: &Principal, node: &str, role: Role) -> ApiResult<()> {
        let is_due = self.consensus.read(|state| {
            let known = state.nodes.get(node).filter(|known| known.process(role).is_some());
            known.is_some_and(|it| it.credentials.get(&role.into()) != Some(&caller.name))
        });
        if is_due {
            let (node, credential) = (node.to_owned(), caller.name.clone());
            let command = stored::BindCredential { node, role: role.into(), credential };
            self.commit(Action::BindCredential(command)).await?;
        }
        Ok(())
    }
}
