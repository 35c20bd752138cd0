//! Adding, replacing, moving and removing masters.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_masters_client::{MASTERS_MAX, check_address};
use cairn_protocol::{control::Code, names, pb};
use openraft::ChangeMembers;

use crate::{
    codec::{Membership, Peer, StoreId, matched_index},
    error::failure,
    node::MasterNode,
};

/// How long a change of membership, or a new master's catching up, may take before the call fails.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);

type ChangeResult = Result<(), pb::Failure>;

/// Makes the master at the given address a voter, replacing any member of the same name. If it is
/// meant to replace the member `former`, does nothing once an operator has removed that one.
pub async fn add(node: &MasterNode, new: pb::AddMaster, former: Option<StoreId>) -> ChangeResult {
    let _exclusive = node.changing_members.lock().await;
    if former.is_some_and(|id| node.group().membership().get_node(&id).is_none()) {
        return Ok(());
    }
    let pb::AddMaster { name, address } = new;
    names::check("master", &name).map_err(|error| failure(Code::Invalid, error))?;
    check_address(&address).map_err(|error| failure(Code::Invalid, error))?;
    let probe = node.peers.channels.probe(&address, Duration::from_secs(2)).await;
    let newcomer = probe.map_err(|why| {
        failure(Code::NotFound, format!("no master answers at {address} ({why}); start it first"))
    })?;
    let (id, group) = (newcomer.id, node.group());
    let before = group.membership();
    if newcomer.name != name {
        let message = format!("the master at {address} is named {:?}, not {name:?}", newcomer.name);
        return Err(failure(Code::Invalid, message));
    }
    let release = newcomer.release.clone().unwrap_or_else(pb::Release::first);
    node.state.inspect(|state| state.admit_release(&release)).await.map_err(|refusal| {
        failure(Code::Invalid, format!("{name} cannot join: {}", refusal.message))
    })?;
    if before.get_node(&id).is_none() && !newcomer.blank {
        let message = format!(
            "{name} has belonged to a group before; start it with an empty directory, and with \
             this cluster's masters in its `masters` list"
        );
        return Err(failure(Code::Invalid, message));
    }
    let same_name = &named(before, &name) - &BTreeSet::from([id]);
    if let Some(duplicate) = same_name.iter().find(|&&id| node.is_up(id)) {
        let at = before.get_node(duplicate).map_or("", |peer| &peer.address);
        // A member that was wiped a moment ago still counts as up, but the newcomer has its
        // address.
        if at != address {
            let message = format!("another master named {name} is running at {at}");
            return Err(failure(Code::Exists, message));
        }
    }
    if before.nodes().count() - same_name.len() >= MASTERS_MAX && before.get_node(&id).is_none() {
        return Err(failure(Code::Invalid, format!("a group has at most {MASTERS_MAX} masters")));
    }

    let peer = Peer { name: name.clone(), address };
    change(node, ChangeMembers::SetNodes(BTreeMap::from([(id, peer)]))).await?;
    let target = node.metrics.borrow().last_log_index;
    let is_caught_up = |raft: &_| id == node.id || matched_index(raft, id) >= target;
    let wait = node.raft.wait(Some(CHANGE_TIMEOUT));
    wait.metrics(is_caught_up, "a new master catches up").await.map_err(|_| {
        failure(Code::Unavailable, format!("{name} is still catching up; run the command again"))
    })?;
    let voters = before.voter_ids().filter(|id| !same_name.contains(id)).chain([id]).collect();
    change(node, ChangeMembers::ReplaceAllVoters(voters)).await?;
    remove_learners(node, same_name).await?;
    tracing::info!("master {name} has joined the group");
    Ok(())
}

pub async fn remove(node: &MasterNode, request: pb::RemoveMaster) -> ChangeResult {
    let name = request.name;
    let _exclusive = node.changing_members.lock().await;
    let before = node.group();
    let leaving = named(before.membership(), &name);
    if leaving.is_empty() {
        return Err(failure(Code::NotFound, format!("no master is named {name:?}")));
    }
    let staying: BTreeSet<_> = before.voter_ids().filter(|id| !leaving.contains(id)).collect();
    let up = staying.iter().filter(|&&id| node.is_up(id)).count();
    if 2 * up <= staying.len() {
        let message = format!(
            "without {name}, {up} of {} masters would be up, which is no quorum; add a master, or \
             remove one that is down, first",
            staying.len()
        );
        return Err(failure(Code::InUse, message));
    }
    change(node, ChangeMembers::ReplaceAllVoters(staying)).await?;
    remove_learners(node, leaving).await?;
    tracing::info!("master {name} has left the group");
    Ok(())
}

/// Leaves joint consensus, in case a leader died between the two steps of a change.
pub async fn finish_interrupted_change(node: &MasterNode) {
    let _exclusive = node.changing_members.lock().await;
    if node.group().membership().get_joint_config().len() > 1
        && let Err(error) = change(node, ChangeMembers::AddVoterIds(BTreeSet::new())).await
    {
        tracing::warn!("cannot finish a change of masters: {}", error.message);
    }
}

fn named(group: &Membership, name: &str) -> BTreeSet<StoreId> {
    group.nodes().filter(|(_, peer)| peer.name == name).map(|(&id, _)| id).collect()
}

/// Removes the learners among `ids`. Raft removed the voters among them when they lost their vote.
async fn remove_learners(node: &MasterNode, ids: BTreeSet<StoreId>) -> ChangeResult {
    let learners = &ids & &node.group().membership().learner_ids().collect();
    if learners.is_empty() {
        return Ok(());
    }
    change(node, ChangeMembers::RemoveNodes(learners)).await
}

async fn change(node: &MasterNode, change: ChangeMembers<StoreId, Peer>) -> ChangeResult {
    match tokio::time::timeout(CHANGE_TIMEOUT, node.raft.change_membership(change, false)).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if error.forward_to_leader::<Peer>().is_some() => {
            Err(node.not_leader().into())
        }
        Ok(Err(error)) => Err(failure(Code::Unavailable, error)),
        Err(_) => Err(failure(Code::Unavailable, "no quorum of the masters confirmed the change")),
    }
}
