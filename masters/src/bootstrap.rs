//! Bootstrapping a new Raft group from the configured list of masters.
//!
//! A group is bootstrapped only when every listed master answers and none has ever belonged to a
//! group. So a master that has lost its directory cannot start a second cluster beside the first.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cairn_masters_client::proto::ProbeReply;
use cairn_protocol::{Levels, pb};
use futures_util::future::join_all;

use crate::{
    codec::{Peer, StoreId},
    node::MasterNode,
};

/// A master that lists only itself waits this long, so that an existing leader can call it first.
const SINGLE_MASTER_DELAY: Duration = Duration::from_millis(500);

/// Returns once this master belongs to a group.
pub async fn bootstrap(node: &MasterNode) {
    let (started, listed) = (Instant::now(), &node.config.masters);
    let mut reported = String::new();
    if listed.len() == 1 && node.probe_reply().blank {
        // The group may have grown since the list was written.
        tokio::time::sleep(SINGLE_MASTER_DELAY).await;
    }
    while node.probe_reply().blank {
        let probes = listed.iter().map(async |at| (at.as_str(), node.peers.probe(at).await));
        let is_starting = started.elapsed() < Duration::from_secs(3);
        match decide(&node.probe_reply(), &join_all(probes).await) {
            Ok(members) => {
                tracing::info!("bootstrapping a new cluster with {} master(s)", members.len());
                if let Err(error) = node.raft.initialize(members).await {
                    tracing::warn!("cannot bootstrap the cluster: {error}");
                }
            }
            Err(reason) if !is_starting && reason != reported => {
                tracing::warn!("this master belongs to no group yet: {reason}");
                reported = reason;
            }
            Err(_) => {}
        }
        tokio::time::sleep(Duration::from_millis(if is_starting { 40 } else { 500 })).await;
    }
}

/// The members with which `me` should bootstrap the group, or the reason to wait.
fn decide(
    me: &ProbeReply,
    answers: &[(&str, Result<ProbeReply, String>)],
) -> Result<BTreeMap<StoreId, Peer>, String> {
    let replies = || answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    if me.lost_store || replies().any(|other| !other.blank || other.lost_store) {
        let mine = answers.iter().find(|(_, answer)| answer.as_ref().is_ok_and(|s| s.id == me.id));
        let address = mine.map_or("HOST:PORT", |(address, _)| address);
        return Err(format!(
            "a cluster exists, whose leader adds this master again if it was a member at this \
             address; to join it otherwise, run `cairn master add {} {address}`",
            me.name
        ));
    }
    let mut members = BTreeMap::<_, Peer>::new();
    for (address, answer) in answers {
        let other = answer.as_ref().map_err(|why| {
            format!("a new cluster needs every listed master, and {address} is unreachable ({why})")
        })?;
        if other.listed != me.listed {
            return Err(format!("{address} lists other masters; give them all the same list"));
        }
        // A new cluster begins at the newest level.
        let release = other.release.clone().unwrap_or_else(pb::Release::first);
        if !release.levels().contains(Levels::SUPPORTED.max) {
            let version = release.version;
            return Err(format!("{address} runs release {version:?}; give them all the same one"));
        }
        if let Some(duplicate) = members.values().find(|peer| peer.name == other.name) {
            let name = &other.name;
            return Err(format!("{} and {address} are both named {name:?}", duplicate.address));
        }
        members.insert(other.id, Peer { name: other.name.clone(), address: (*address).to_owned() });
    }
    if !members.contains_key(&me.id) {
        return Err("none of the addresses in `masters` is this master's; add its own".to_owned());
    }
    match members.values().map(|peer| &peer.name).min() {
        Some(first) if *first != me.name => Err(format!("{first:?} will bootstrap the cluster")),
        _ => Ok(members),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank(id: StoreId, name: &str) -> ProbeReply {
        let release = Some(pb::Release::current());
        ProbeReply { id, name: name.to_owned(), blank: true, release, ..ProbeReply::default() }
    }

    #[test]
    fn only_the_first_of_a_complete_and_blank_list_bootstraps() {
        let (a, b) = (blank(9, "a"), blank(2, "b"));
        let with = |me: &ProbeReply, other| decide(me, &[("x:1", Ok(a.clone())), ("y:1", other)]);
        assert_eq!(with(&a, Ok(b.clone())).unwrap().len(), 2);
        for (me, other, reason) in [
            (&b, Ok(b.clone()), "\"a\" will bootstrap"),
            (&a, Err("no answer".to_owned()), "y:1 is unreachable"),
            (&a, Ok(ProbeReply { blank: false, ..b.clone() }), "master add a x:1"),
            (&a, Ok(ProbeReply { lost_store: true, ..b.clone() }), "a cluster exists"),
            (&a, Ok(ProbeReply { listed: vec!["z:1".into()], ..b.clone() }), "same list"),
            (&a, Ok(ProbeReply { release: None, ..b.clone() }), "runs release \"0.1.0\""),
            (&a, Ok(blank(2, "a")), "both named"),
            (&blank(5, "0"), Ok(b.clone()), "add its own"),
        ] {
            let said = with(me, other).unwrap_err();
            assert!(said.contains(reason), "{said}");
        }
    }
}
