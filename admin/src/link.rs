//! Listing the fabric's links, and waiting until they follow a rule.

use std::time::{Duration, Instant};

use cairn_fabric::{LinkReport, OPERATOR_REASON, Transport, keeps_on_tcp};
use cairn_protocol::pb;
use futures_util::future::join_all;

use crate::{Admin, DataPath, Result, cluster::has_role};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// Nodes ask for the rules once a second.
const RULE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What the storage nodes say of their incoming links.
#[derive(Default)]
pub struct Listing {
    /// Each link, after the name of its callee.
    pub links: Vec<(String, LinkReport)>,
    /// The nodes that did not answer, each with the cause.
    pub unanswered: Vec<(String, String)>,
}

/// Asks each storage node among `nodes` for its incoming links. Every link ends at a storage node.
pub async fn list(path: &DataPath, nodes: &[pb::NodeStatus]) -> Listing {
    let serves = |node: &&pb::NodeStatus| {
        node.up && (has_role(node, "blockserver") || has_role(node, "chunkserver"))
    };
    let ask = async |node: &pb::NodeStatus| -> Result<_, Box<dyn std::error::Error>> {
        Ok(path.fabric.list_links(node.address.parse()?, QUERY_TIMEOUT).await?)
    };
    let asked = nodes.iter().filter(serves).map(async |node| (node.name.clone(), ask(node).await));
    let mut listing = Listing::default();
    for (to, answer) in join_all(asked).await {
        match answer {
            Ok(found) => listing.links.extend(found.into_iter().map(|link| (to.clone(), link))),
            Err(error) => listing.unanswered.push((to, error.to_string())),
        }
    }
    listing
}

/// Waits a few seconds at most until the links that `rule` selects follow `rules`, which
/// [`pb::SetLinks`] returned. Returns those links, and how many of them do not follow yet.
pub fn await_rule(
    admin: &Admin,
    rule: pb::LinkRule,
    rules: &[pb::LinkRule],
) -> Result<(Listing, u64)> {
    let selected = [pb::LinkRule { tcp: true, ..rule }];
    let is_behind = |(to, link): &&(String, LinkReport)| match keeps_on_tcp(rules, &link.from, to) {
        true => link.transport != Transport::Tcp.name(),
        false => link.reason == OPERATOR_REASON,
    };
    let (nodes, began) = (admin.call(pb::GetStatus {})?.nodes, Instant::now());
    admin.on_data_path(async |path| {
        loop {
            let mut listing = list(&path, &nodes).await;
            listing.links.retain(|(to, link)| keeps_on_tcp(&selected, &link.from, to));
            let behind = listing.links.iter().filter(is_behind).count() as u64;
            if behind == 0 || began.elapsed() > RULE_TIMEOUT {
                return Ok((listing, behind));
            }
            cairn_reactor::sleep(POLL_INTERVAL).await;
        }
    })
}
