//! `cairn status`: the cluster's health, space and nodes.

use anyhow::Result;
use cairn_admin::{Admin, upgrade::complete_status};
use cairn_protocol::pb::status::Health;
use cairn_protocol::{ClusterId, pb};
use serde_json::{Value, json};

use crate::console::Console;
use crate::node;
use crate::render::{count, fields, non_empty, percent, section, size};

pub(crate) fn run(admin: &Admin, console: Console) -> Result<()> {
    let answer = admin.call(pb::GetStatus {});
    // A refusal says nothing about the cluster's health.
    if let Some(outage) = answer.as_ref().err().filter(|error| error.is_outage()) {
        let (health, problems) = (Health::Unavailable.into(), vec![outage.to_string()]);
        let unknown = pb::Status { health, problems, ..Default::default() };
        console.report(to_json(&unknown), "Health: unavailable")?;
    }
    let mut status = answer?;
    complete_status(&mut status);
    console.report(to_json(&status), to_text(&status))
}

pub(crate) fn health(status: &pb::Status) -> &'static str {
    match Health::try_from(status.health) {
        Ok(Health::Ok) => "ok",
        Ok(Health::Unavailable) => "unavailable",
        Ok(Health::Degraded) | Err(_) => "degraded",
    }
}

fn to_json(status: &pb::Status) -> Value {
    let forecast = status.forecast.as_ref();
    json!({
        "health": health(status),
        "problems": status.problems,
        "cluster": (status.cluster != 0).then(|| ClusterId(status.cluster).to_string()),
        "master_leader": non_empty(&status.master_leader),
        "raw_bytes": status.raw_bytes,
        "raw_used_bytes": status.raw_used_bytes,
        "usable_bytes": status.usable_bytes,
        "usable_free_bytes": status.usable_free_bytes,
        "provisioned_bytes": forecast.map(|it| it.provisioned_bytes),
        "data_bytes": forecast.map(|it| it.data_bytes),
        "absorbable_bytes": forecast.map(|it| it.absorbable_bytes),
        "daily_growth_bytes": forecast.and_then(|it| it.growth_bytes_per_day),
        "days_left": forecast.and_then(|it| it.days_left),
        "volumes": status.volumes,
        "volumes_affected": status.volumes_affected,
        "chunks": status.chunks,
        "chunks_degraded": status.chunks_degraded,
        "chunks_unavailable": status.chunks_unavailable,
        "repair_done_bytes": status.repair_done_bytes,
        "repair_left_bytes": status.repair_left_bytes,
        "failovers": status.failovers,
        "restoring": status.restoring,
        "level": (status.level != 0).then_some(status.level),
        "nodes": status.nodes.iter().map(node::to_json).collect::<Value>(),
    })
}

fn growth(forecast: &pb::CapacityForecast) -> String {
    match (forecast.growth_bytes_per_day, forecast.days_left) {
        (None, _) => "not known yet".to_owned(),
        (Some(_), None) => "none".to_owned(),
        (Some(bytes), Some(days)) => {
            let left = if days == 0 { "less than a day".to_owned() } else { count(days, "day") };
            format!("{} a day, full in {left}", size(bytes.unsigned_abs()))
        }
    }
}

/// Describes what the loss of the largest failure domain would mean.
fn after_loss(forecast: &pb::CapacityForecast) -> String {
    let (name, data) = (&forecast.largest_domain, size(forecast.data_bytes));
    let limit = format!("up to {} of data; it has {data}", size(forecast.absorbable_bytes));
    match forecast.domains_after_loss {
        _ if name.is_empty() => String::new(),
        left if left < forecast.domains_for_writes => format!("without {name}, writes would stop"),
        2 => format!("without {name}, the cluster goes on with two copies, and holds {limit}"),
        left if left < forecast.domains_for_repair => format!(
            "without {name}, coded data stays degraded until there are {} failure domains again",
            forecast.domains_for_repair
        ),
        _ => format!("without {name}, the cluster can repair {limit}"),
    }
}

fn to_text(status: &pb::Status) -> String {
    let pb::Status { raw_bytes, raw_used_bytes, usable_bytes, usable_free_bytes, .. } = *status;
    let mut data =
        format!("{} in {}", count(status.volumes, "volume"), count(status.chunks, "chunk"));
    if status.chunks_degraded > 0 {
        data += &format!(", {} degraded", status.chunks_degraded);
    }
    if status.chunks_unavailable > 0 {
        data += &format!(", {} unavailable", status.chunks_unavailable);
    }
    let repair = match (status.repair_done_bytes, status.repair_left_bytes) {
        (_, 0) => String::new(),
        (done, left) => {
            let share = percent(done, done.saturating_add(left));
            format!("{share} done, {} copied, {} to go", size(done), size(left))
        }
    };
    let raw_share = percent(raw_used_bytes, raw_bytes);
    let of_forecast = |describe: &dyn Fn(&pb::CapacityForecast) -> String| {
        status.forecast.as_ref().map(describe).unwrap_or_default()
    };
    let provisioned = of_forecast(&|it| {
        let share = percent(it.provisioned_bytes, usable_bytes);
        format!("{} provisioned ({share} of usable)", size(it.provisioned_bytes))
    });
    let mut text = fields(&[
        ("Health", health(status).to_owned()),
        ("Cluster", format!("{}, led by {}", ClusterId(status.cluster), status.master_leader)),
        ("Space", format!("{} free of {} usable", size(usable_free_bytes), size(usable_bytes))),
        ("Volumes", provisioned),
        ("Growth", of_forecast(&growth)),
        ("Loss", of_forecast(&after_loss)),
        ("Disks", format!("{} used of {} ({raw_share})", size(raw_used_bytes), size(raw_bytes))),
        ("Data", data),
        ("Release", node::releases(&status.nodes)),
        ("Level", status.level.to_string()),
        ("Repair", repair),
        ("Affected", status.volumes_affected.join(", ")),
    ]);
    text += &section("Problems", &status.problems);
    text += &format!("\n{}", node::to_table(&status.nodes));
    let with_rdma = status.nodes.iter().filter(|node| !node.rdma.is_empty());
    let nics: Vec<_> = with_rdma.map(|node| format!("{}: {}", node.name, node.rdma)).collect();
    text + &section("RDMA", &nics)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outcome_of_a_loss_depends_on_what_writes_and_repair_need() {
        for (domains_after_loss, domains_for_writes, domains_for_repair, words) in [
            (1, 2, 3, "writes would stop"),
            (2, 3, 3, "writes would stop"),
            (2, 2, 3, "goes on with two copies"),
            (5, 2, 6, "stays degraded until there are 6"),
            (6, 2, 6, "can repair"),
        ] {
            let text = after_loss(&pb::CapacityForecast {
                largest_domain: "a".into(),
                domains_after_loss,
                domains_for_writes,
                domains_for_repair,
                ..Default::default()
            });
            assert!(text.contains(words), "{text}");
        }
    }

    #[test]
    fn a_degraded_cluster_shows_its_problems_and_its_repair() {
        let status = pb::Status {
            health: Health::Degraded.into(),
            problems: vec!["node \x1b[31mb is down".into()],
            master_leader: "master-1".into(),
            chunks: 9,
            chunks_degraded: 4,
            volumes: 1,
            volumes_affected: vec!["vm".into()],
            repair_done_bytes: 1 << 30,
            repair_left_bytes: 3 << 30,
            usable_bytes: 100 << 30,
            forecast: Some(pb::CapacityForecast {
                provisioned_bytes: 250 << 30,
                data_bytes: 20 << 30,
                largest_domain: "rack-1".into(),
                domains_after_loss: 3,
                absorbable_bytes: 60 << 30,
                growth_bytes_per_day: Some(2 << 30),
                days_left: Some(40),
                domains_for_writes: 2,
                domains_for_repair: 3,
            }),
            nodes: vec![pb::NodeStatus {
                name: "b".into(),
                roles: vec!["chunkserver".into()],
                ..Default::default()
            }],
            ..Default::default()
        };
        let text = to_text(&status);
        for line in [
            "Health:   degraded\n",
            "Data:     1 volume in 9 chunks, 4 degraded\n",
            "Repair:   25% done, 1 GiB copied, 3 GiB to go\n",
            "Affected: vm\n",
            "Volumes:  250 GiB provisioned (250% of usable)\n",
            "Growth:   2 GiB a day, full in 40 days\n",
            "Loss:     without rack-1, the cluster can repair up to 60 GiB of data; it has 20 GiB\n",
            "  - node \\u{1b}[31mb is down\n",
        ] {
            assert!(text.contains(line), "{line:?} in {text}");
        }
        let json = to_json(&status);
        assert_eq!(json["health"], "degraded");
        assert_eq!(json["master_leader"], "master-1");
        assert_eq!(json["chunks_degraded"], 4);
        assert_eq!(json["nodes"][0]["state"], "down");
        assert_eq!(json["nodes"][0]["roles"], json!(["chunkserver"]));
    }
}
