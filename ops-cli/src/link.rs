//! `cairn link`: lists the fabric's links, and forces them to TCP and back.

use std::time::{Duration, Instant};

use anyhow::Result;
use cairn_fabric::{LinkReport, OPERATOR_REASON, Transport, keeps_on_tcp};
use cairn_protocol::pb;
use futures_util::future::join_all;
use serde_json::json;

use crate::cluster::{Cluster, DataPath, token};
use crate::console::{Console, note};
use crate::parse;
use crate::render::{count, escape, table};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// Nodes ask for the rules once a second.
const RULE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The subcommands of `cairn link`.
#[derive(Debug, clap::Subcommand)]
pub enum LinkCommand {
    /// List the links between processes, the transport of each, and why any uses TCP
    List,
    /// Move links to TCP, and keep them there until they are restored
    Failover(LinkSelection),
    /// Let links choose their transport again, and end their hold-downs
    Restore(LinkSelection),
}

/// The links that a command applies to.
#[derive(Debug, clap::Args)]
#[group(required = true)]
pub struct LinkSelection {
    /// The links over which this node calls
    #[arg(long, value_name = "NODE", value_parser = parse::node_name)]
    from: Option<String>,
    /// The links over which this node is called
    #[arg(long, value_name = "NODE", value_parser = parse::node_name)]
    to: Option<String>,
    /// Every link
    #[arg(long, conflicts_with_all = ["from", "to"])]
    all: bool,
}

/// Links with the names of their callees, and a warning for each node that did not answer.
type LinkListing = (Vec<(String, LinkReport)>, Vec<String>);

pub(crate) fn run(command: LinkCommand, cluster: &Cluster, console: Console) -> Result<()> {
    match command {
        LinkCommand::List => {
            let nodes = cluster.call(pb::GetStatus {})?.nodes;
            let listing = cluster.on_data_path(async |path| Ok(list_links(&path, &nodes).await))?;
            show(listing, "No link is open. One opens with its first request.", console)
        }
        LinkCommand::Failover(selection) => set(selection, true, cluster, console),
        LinkCommand::Restore(selection) => set(selection, false, cluster, console),
    }
}

/// Asks each storage node for its incoming links. Every link ends at a storage node.
pub(crate) async fn list_links(path: &DataPath, nodes: &[pb::NodeStatus]) -> LinkListing {
    let serves = |node: &&pb::NodeStatus| {
        node.up && node.roles.iter().any(|role| role == "blockserver" || role == "chunkserver")
    };
    let ask = async |node: &pb::NodeStatus| {
        let links = async {
            anyhow::Ok(path.fabric.list_links(node.address.parse()?, QUERY_TIMEOUT).await?)
        };
        (node.name.clone(), links.await)
    };
    let (mut links, mut warnings) = LinkListing::default();
    for (to, listing) in join_all(nodes.iter().filter(serves).map(ask)).await {
        match listing {
            Ok(found) => links.extend(found.into_iter().map(|link| (to.clone(), link))),
            Err(error) => warnings.push(format!("The links to {to} are left out: {error}.")),
        }
    }
    (links, warnings)
}

fn set(selection: LinkSelection, tcp: bool, cluster: &Cluster, console: Console) -> Result<()> {
    let [from, to] = [selection.from, selection.to].map(Option::unwrap_or_default);
    let rule = pb::LinkRule { from, to, tcp };
    let rules = cluster.call(pb::SetLinks { rule: Some(rule.clone()), token: token() })?.rules;
    let selected = [pb::LinkRule { tcp: true, ..rule }];
    let is_behind = |(to, link): &&(String, LinkReport)| match keeps_on_tcp(&rules, &link.from, to)
    {
        true => link.transport != Transport::Tcp.name(),
        false => link.reason == OPERATOR_REASON,
    };
    let watch = || {
        let (nodes, began) = (cluster.call(pb::GetStatus {})?.nodes, Instant::now());
        cluster.on_data_path(async |path| {
            loop {
                let (mut links, mut warnings) = list_links(&path, &nodes).await;
                links.retain(|(to, link)| keeps_on_tcp(&selected, &link.from, to));
                let behind = links.iter().filter(is_behind).count() as u64;
                if behind == 0 || began.elapsed() > RULE_TIMEOUT {
                    let late = || {
                        format!("The rule is in force, and {} will follow.", count(behind, "link"))
                    };
                    warnings.extend((behind > 0).then(late));
                    return Ok((links, warnings));
                }
                cairn_reactor::sleep(POLL_INTERVAL).await;
            }
        })
    };
    let listing = watch().unwrap_or_else(|error| {
        (
            Vec::new(),
            vec![format!("The rule is in force, but the links cannot be listed: {error}.")],
        )
    });
    show(listing, "The rule also holds for links that open later.", console)
}

fn show((mut links, warnings): LinkListing, if_none: &str, console: Console) -> Result<()> {
    warnings.iter().for_each(|warning| note(&escape(warning)));
    links.sort_by_key(|(to, link)| {
        (link.from.clone(), to.clone(), link.from_thread, link.to_thread)
    });
    let items = links.iter().map(|(to, link)| {
        json!({
            "from": link.from,
            "from_thread": link.from_thread,
            "to": to,
            "to_thread": link.to_thread,
            "transport": link.transport,
            "reason": link.reason,
            "path": link.path,
            "version": cairn_protocol::Level::from_field(link.version).0,
        })
    });
    let rows = links.iter().map(|(to, link)| {
        let threads = format!("{} > {}", link.from_thread, link.to_thread);
        let detail = format!("{}{}", link.path, link.reason);
        [link.from.clone(), to.clone(), threads, link.transport.clone(), detail]
    });
    let text = match links.len() {
        0 => if_none.to_owned(),
        _ => table(["FROM", "TO", "THREADS", "TRANSPORT", "PATH OR REASON"], rows),
    };
    console.report(items.collect(), text)
}
