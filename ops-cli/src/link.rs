//! `cairn link`: lists the fabric's links, and forces them to TCP and back.

use anyhow::Result;
use cairn_admin::link::{self, Listing};
use cairn_admin::{Admin, token};
use cairn_protocol::pb;
use serde_json::json;

use crate::console::{Console, note};
use crate::parse;
use crate::render::{count, escape, table};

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

pub(crate) fn run(command: LinkCommand, admin: &Admin, console: Console) -> Result<()> {
    match command {
        LinkCommand::List => {
            let nodes = admin.call(pb::GetStatus {})?.nodes;
            let listing =
                admin.on_data_path(async |path| anyhow::Ok(link::list(&path, &nodes).await))?;
            show(listing, None, "No link is open. One opens with its first request.", console)
        }
        LinkCommand::Failover(selection) => set(selection, true, admin, console),
        LinkCommand::Restore(selection) => set(selection, false, admin, console),
    }
}

fn set(selection: LinkSelection, tcp: bool, admin: &Admin, console: Console) -> Result<()> {
    let [from, to] = [selection.from, selection.to].map(Option::unwrap_or_default);
    let rule = pb::LinkRule { from, to, tcp };
    let rules = admin.call(pb::SetLinks { rule: Some(rule.clone()), token: token() })?.rules;
    let (listing, caveat) = match link::await_rule(admin, rule, &rules) {
        Ok((listing, 0)) => (listing, None),
        Ok((listing, late)) => (listing, Some(format!("and {} will follow", count(late, "link")))),
        Err(why) => (Listing::default(), Some(format!("but the links cannot be listed: {why}"))),
    };
    let warning = caveat.map(|caveat| format!("The rule is in force, {caveat}."));
    show(listing, warning, "The rule also holds for links that open later.", console)
}

fn show(listing: Listing, warning: Option<String>, if_none: &str, console: Console) -> Result<()> {
    let Listing { mut links, unanswered } = listing;
    let left_out = |(to, error)| format!("The links to {to} are left out: {error}.");
    unanswered.into_iter().map(left_out).chain(warning).for_each(|text| note(&escape(&text)));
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
