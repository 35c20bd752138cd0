//! The screens of `cairn top`, as lines of text. No I/O.

use std::collections::BTreeSet;

use super::model::{Activity, Model};
use super::terminal::{Line, Style};
use crate::render::{count, percent, size, time};
use crate::status::health;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const NAME_WIDTH_MAX: usize = 24;
const CELL_WIDTH: usize = 9;

/// The screen that the user has selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Overview,
    Volumes,
    Links,
    Events,
}

fn latency(us: u64) -> String {
    match us {
        ..1000 => format!("{us}us"),
        1000..10_000 => format!("{:.1}ms", us as f64 / 1e3),
        10_000..1_000_000 => format!("{}ms", us / 1000),
        _ => format!("{:.1}s", us as f64 / 1e6),
    }
}

/// Cuts the middle out of a long name, since names tend to differ at their ends.
fn shortened(name: &str, width: usize) -> String {
    let chars: Vec<_> = name.chars().collect();
    if chars.len() <= width {
        return name.to_owned();
    }
    let (tail, head) = (width / 3, (width - width / 3).saturating_sub(1));
    chars[..head].iter().chain(&['…']).chain(&chars[chars.len() - tail..]).collect()
}

pub fn draw(model: &Model, view: View, width: usize, height: usize) -> Vec<Line> {
    let mut lines = summary(model);
    if view == View::Overview {
        lines.extend(graphs(model, width, (height / 8).clamp(2, 8)));
    }
    let panels = match view {
        View::Overview => vec![volumes(model, width), links(model, width), events(model)],
        View::Volumes => vec![volumes(model, width)],
        View::Links => vec![links(model, width)],
        View::Events => vec![events(model)],
    };
    // Share the rows round-robin, so that rows which one panel does not need go to the others.
    let (mut shares, mut left) = (vec![0; panels.len()], height.saturating_sub(lines.len() + 1));
    for row in 0..height {
        for (share, _) in shares.iter_mut().zip(&panels).filter(|(_, panel)| panel.len() > row) {
            (*share, left) = (*share + usize::from(left > 0), left.saturating_sub(1));
        }
    }
    for (mut panel, share) in panels.into_iter().zip(shares) {
        if share > 1 && panel.len() > share {
            panel[share - 1] =
                Line::of(Style::Faint, format!("and {} more", panel.len() - share + 1));
        }
        let gap = usize::from(left > 0);
        left -= gap;
        lines.extend((0..gap).map(|_| Line::default()).chain(panel.into_iter().take(share)));
    }
    lines.resize_with(height.max(2) - 1, Line::default);
    lines.push(Line::of(Style::Faint, "q quit   o overview   v volumes   l links   e events"));
    lines.truncate(height);
    lines
}

fn summary(model: &Model) -> Vec<Line> {
    let status = &model.status;
    let word = if model.last_error.is_some() { "unavailable" } else { health(status) };
    let style = match word {
        "ok" => Style::Good,
        "degraded" => Style::Warning,
        _ => Style::Bad,
    };
    let (up, all) = (status.nodes.iter().filter(|node| node.up).count(), status.nodes.len());
    let (free, usable) = (size(status.usable_free_bytes), size(status.usable_bytes));
    let facts = format!(
        "   {up}/{all} nodes up   {free} of {usable} free   led by {}",
        status.master_leader
    );
    let mut lines =
        vec![Line::of(Style::Title, "Cairn ").and(style, word).and(Style::Plain, facts)];
    let (done, left) = (status.repair_done_bytes, status.repair_left_bytes);
    let repair = Line::of(Style::Title, "Repair ");
    lines.push(if left == 0 && status.chunks_degraded == 0 {
        repair.and(Style::Plain, format!("nothing to do for {}", count(status.chunks, "chunk")))
    } else {
        let whole = done.saturating_add(left).max(1);
        let bar: String = (1..=20)
            .map(|nth| if done >= whole / 20 * nth && done > 0 { '█' } else { '·' })
            .collect();
        let degraded = count(status.chunks_degraded, "chunk");
        let facts = format!(" {}, {} to go, {degraded} degraded", percent(done, whole), size(left));
        repair.and(Style::Warning, bar).and(Style::Plain, facts)
    });
    let problem = model.last_error.as_ref().or(status.problems.first());
    let style = if word == "ok" { Style::Plain } else { style };
    lines.extend(problem.map(|problem| Line::of(style, problem)));
    lines
}

/// One row, from the bottom, of a graph that has a column for each value and ends at the right.
fn bars(values: &[u64], row: usize, rows: usize, width: usize) -> String {
    let most = u128::from(values.iter().copied().max().unwrap_or(0).max(1));
    let bar = |&value: &u64| {
        let eighths = (u128::from(value) * 8 * rows as u128).div_ceil(most);
        BARS[usize::try_from(eighths).unwrap_or(0).saturating_sub(8 * row).min(8)]
    };
    format!("{:>width$}", values.iter().map(bar).collect::<String>())
}

fn graphs(model: &Model, width: usize, rows: usize) -> Vec<Line> {
    let each = width.saturating_sub(2) / 2;
    let shown = || model.history.iter().skip(model.history.len().saturating_sub(each));
    let iops: Vec<_> = shown().map(|all| all.iops).collect();
    let p99: Vec<_> = shown().map(|all| all.stats.percentile_us(990)).collect();
    let title = |name: &str, values: &[u64], show: fn(u64) -> String| {
        let [now, most] = [values.last(), values.iter().max()].map(|it| show(*it.unwrap_or(&0)));
        format!("{:each$.each$}", format!("{name} {now}, peak {most}"))
    };
    let titles =
        [title("IOPS", &iops, |count| count.to_string()), title("p99 latency", &p99, latency)];
    let row = |row| {
        Line::of(Style::Graph, bars(&iops, row, rows, each) + "  ")
            .and(Style::Warning, bars(&p99, row, rows, each))
    };
    let title = Line::of(Style::Title, titles.join("  "));
    [title].into_iter().chain((0..rows).rev().map(row)).collect()
}

fn volumes(model: &Model, width: usize) -> Vec<Line> {
    let names = width.saturating_sub(6 * 9).clamp(8, 40);
    let row = |name: &str, cells: [String; 6]| {
        let cells = cells.map(|cell| format!("{cell:>9}")).concat();
        format!("{:names$}{cells}", shortened(name, names))
    };
    let titles = ["IOPS", "P50", "P99", "P99.9", "SLOW", "ERRORS"].map(String::from);
    let mut lines = vec![Line::of(Style::Title, row("VOLUME", titles))];
    let mut busy: Vec<_> = model.volumes.iter().filter(|(_, it)| it.iops > 0).collect();
    busy.sort_by_key(|(_, activity)| std::cmp::Reverse(activity.iops));
    for (name, Activity { iops, stats }) in &busy {
        let [p50, p99, p999] = [500, 990, 999].map(|it| latency(stats.percentile_us(it)));
        let (slow, errors) = (stats.slow_requests(), stats.errors);
        let cells = [iops.to_string(), p50, p99, p999, slow.to_string(), errors.to_string()];
        let style = if slow > 0 || errors > 0 { Style::Bad } else { Style::Plain };
        lines.push(Line::of(style, row(if name.is_empty() { "(others)" } else { name }, cells)));
    }
    lines.extend(busy.is_empty().then(|| Line::of(Style::Faint, "no volume has I/O")));
    lines
}

fn links(model: &Model, width: usize) -> Vec<Line> {
    let callers: BTreeSet<_> = model.links.keys().map(|(from, _)| from).collect();
    let callees: BTreeSet<_> = model.links.keys().map(|(_, to)| to).collect();
    let longest = callers.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let names = longest.clamp("LINKS, P99".len(), NAME_WIDTH_MAX) + 1;
    // A large cluster has room for the transports only.
    let room = width.saturating_sub(names) / callees.len().max(1);
    let column = if room >= CELL_WIDTH { room.min(15) } else { room.max(1) };
    let head = |name: &&String| {
        let tail = name.chars().skip(name.chars().count().saturating_sub((column - 1).max(1)));
        let name = if column >= 5 { shortened(name, column - 1) } else { tail.collect() };
        format!("{name:>column$}")
    };
    let heads: String = callees.iter().map(head).collect();
    let mut lines = vec![Line::of(Style::Title, format!("{:names$}{heads}", "LINKS, P99"))];
    for &from in &callers {
        let name = format!("{:names$}", shortened(from, names - 1));
        lines.push(callees.iter().fold(Line::of(Style::Plain, name), |line, &to| {
            let Some(cell) = model.links.get(&(from.clone(), to.clone())) else {
                return line.and(Style::Faint, format!("{:>column$}", "·"));
            };
            let time = cell.p99_us.filter(|_| column >= CELL_WIDTH).map(latency);
            let kind: String =
                cell.transport.chars().take(if column > 10 { 4 } else { 1 }).collect();
            let text = time.map_or(kind.clone(), |time| format!("{kind} {time}"));
            let style = if cell.transport == "tcp" { Style::Warning } else { Style::Good };
            line.and(style, format!("{text:>column$}"))
        }));
    }
    lines.extend(callers.is_empty().then(|| Line::of(Style::Faint, "no link is open")));
    lines
}

fn events(model: &Model) -> Vec<Line> {
    let mut lines = vec![Line::of(Style::Title, "EVENTS, NEWEST FIRST (UTC)")];
    for event in model.events.iter().rev() {
        let when = time(event.unix_ms / 1000);
        let when = when.trim_end_matches("UTC").split_once('-').map_or("", |(_, rest)| rest);
        let subject = format!(" {}", event.node);
        let what = format!("{}: {}", subject.trim_end(), event.reason);
        let line = Line::of(Style::Faint, when).and(Style::Warning, &event.kind);
        lines.push(line.and(Style::Plain, what));
    }
    lines.extend(model.events.is_empty().then(|| Line::of(Style::Faint, "none")));
    lines
}

#[cfg(test)]
mod tests {
    use cairn_protocol::pb;

    use super::*;
    use crate::top::model::LinkCell;

    #[test]
    fn every_view_fits_every_size_and_text_stays_text() {
        let mut model = Model::default();
        for nth in 0..30 {
            let name = format!("a-long-name-\x1b[2J-{nth}");
            let activity = Activity { iops: 1 << (2 * nth), ..<_>::default() };
            model.volumes.insert(name.clone(), activity.clone());
            model.history.push_back(activity);
            let cell = LinkCell { transport: "rdma".into(), p99_us: Some(nth) };
            model.links.insert((name.clone(), name.clone()), cell);
            model.events.push(pb::Event { reason: name, ..<_>::default() });
        }
        for view in [View::Overview, View::Volumes, View::Links, View::Events] {
            for (width, height) in [(1, 1), (20, 5), (80, 24), (400, 200)] {
                let lines = draw(&model, view, width, height);
                assert!(lines.len() <= height);
                for line in lines.iter().map(|line| line.plain(width)) {
                    assert!(line.chars().count() <= width && !line.contains('\x1b'), "{line}");
                }
            }
        }
        let screen: Vec<_> =
            draw(&model, View::Overview, 80, 24).iter().map(|it| it.plain(80)).collect();
        for title in ["Repair", "IOPS", "VOLUME", "LINKS", "EVENTS", "q quit"] {
            assert!(screen.iter().any(|line| line.starts_with(title)), "{title}: {screen:#?}");
        }
    }
}
