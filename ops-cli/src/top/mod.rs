//! `cairn top`: a live view of IOPS, latency, links, repair and events.

mod model;
mod panels;
mod terminal;

use std::cell::RefCell;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use cairn_admin::{Admin, DataPath, link};
use cairn_protocol::{control::MasterError, pb};
use cairn_reactor::sleep;

use self::model::Model;
use self::panels::View;
use self::terminal::Terminal;
use crate::console::Console;

const INTERVAL: Duration = Duration::from_secs(1);
/// Links and events are costlier to ask for, and change seldom.
const DETAILS_INTERVAL: Duration = Duration::from_secs(3);
const KEY_INTERVAL: Duration = Duration::from_millis(50);

/// The options of `cairn top`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Print one screen after two seconds, as it does without a terminal or with --json
    #[arg(long)]
    once: bool,
}

pub(crate) fn run(options: Options, admin: &Admin, console: Console) -> Result<()> {
    let is_live =
        !(options.once || console.json) && io::stdin().is_terminal() && io::stdout().is_terminal();
    admin.on_data_path(async |path| {
        let model = RefCell::new(Model::default());
        sample(&path, &model).await?;
        if is_live {
            return tokio::select! {
                biased;
                result = show(&model) => result,
                result = sample_loop(&path, &model) => result,
                result = details_loop(&path, &model) => result,
            };
        }
        sleep(2 * INTERVAL).await;
        sample(&path, &model).await?;
        sample_details(&path, &model).await?;
        let (model, (width, height)) = (model.borrow(), terminal::size());
        let mut lines = panels::draw(&model, View::Overview, width, height.max(40));
        // Drop the last line, which lists the keys.
        lines.pop();
        let lines: Vec<_> = lines.iter().map(|line| line.plain(width)).collect();
        console.report(model.to_json(), lines.join("\n"))
    })
}

async fn sample(path: &DataPath, model: &RefCell<Model>) -> Result<(), MasterError> {
    let status = path.call(pb::GetStatus {}).await?;
    let totals = path.call(pb::GetTotals {}).await?;
    model.borrow_mut().advance(status, totals);
    Ok(())
}

async fn sample_details(path: &DataPath, model: &RefCell<Model>) -> Result<()> {
    let (events, sla) = (path.call(pb::GetEvents {}).await?, path.call(pb::GetSla {}).await?);
    let nodes = model.borrow().status.nodes.clone();
    model.borrow_mut().events = events.events;
    let links = link::list(path, &nodes).await.links;
    model.borrow_mut().set_links(&links, &sla.links);
    Ok(())
}

/// Keeps sampling through an outage of the masters, and fails if they refuse this caller.
async fn sample_loop(path: &DataPath, model: &RefCell<Model>) -> Result<()> {
    loop {
        sleep(INTERVAL).await;
        let last_error = match sample(path, model).await {
            Err(error) if !error.is_outage() => return Err(error.into()),
            result => result.err(),
        };
        model.borrow_mut().last_error = last_error.map(|error| error.to_string());
    }
}

async fn details_loop(path: &DataPath, model: &RefCell<Model>) -> Result<()> {
    loop {
        // `sample_loop` reports an outage of the masters.
        let _ = sample_details(path, model).await;
        sleep(DETAILS_INTERVAL).await;
    }
}

/// Draws the screen and handles keys, without ever waiting for the cluster.
async fn show(model: &RefCell<Model>) -> Result<()> {
    let (mut terminal, mut view) = (Terminal::enter()?, View::Overview);
    let mut drawn = None;
    while let Some(keys) = terminal.keys() {
        for key in keys {
            view = match key.to_ascii_lowercase() {
                b'q' | terminal::CTRL_C => return Ok(()),
                b'o' => View::Overview,
                b'v' => View::Volumes,
                b'l' => View::Links,
                b'e' => View::Events,
                _ => view,
            };
        }
        let size = terminal::size();
        let is_stale = |at: Instant| at.elapsed() > INTERVAL / 4;
        if drawn.is_none_or(|(at, shown)| is_stale(at) || shown != (view, size)) {
            terminal.draw(&panels::draw(&model.borrow(), view, size.0, size.1), size)?;
            drawn = Some((Instant::now(), (view, size)));
        }
        sleep(KEY_INTERVAL).await;
    }
    Ok(())
}
