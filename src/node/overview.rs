//! What a master tells Prometheus about the whole cluster: its targets, and the leader's metrics.

use std::{
    fmt::{Display, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use cairn_doctor::unscrapable_nodes;
use cairn_masters::MasterControl;
use cairn_protocol::{
    ClusterId, DiskId,
    control::{Call, Masters},
    pb,
    stats::{Operation, Stage},
};
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::timeout};

/// Pages are cached, so that callers of this unauthenticated port cannot keep the leader busy.
const CACHE_TTL: Duration = Duration::from_millis(500);
/// For all the calls of one page. It is below Prometheus's usual scrape timeout.
const PAGE_TIMEOUT: Duration = Duration::from_secs(8);
/// Only this many of the fullest volumes have their own series. The rest share one.
const VOLUMES_MAX: usize = 500;
const OTHERS: &str = "(others)";
/// From 10 us, doubling up to 10 s.
const BUCKETS: u32 = 21;

pub(super) type Cache<T> = Arc<Mutex<Option<(Instant, T)>>>;

/// Builds and caches the cluster-wide pages.
pub struct ClusterOverview {
    pub master: MasterControl,
    masters: Masters,
    targets: Cache<Option<Value>>,
    metrics: Cache<Arc<str>>,
}

/// Returns the cached value, or refreshes it with `make`. `make` runs to its end even if the caller
/// hangs up, so only one runs at a time. It gets its own thread, since a call's future is not
/// `Send` and a handler's must be.
pub(super) async fn cached<T: Clone + Default + Send + 'static>(
    cache: Cache<T>,
    make: impl AsyncFnOnce() -> T + Send + 'static,
) -> T {
    let mut cache = cache.lock_owned().await;
    if let Some((_, kept)) = cache.as_ref().filter(|(at, _)| at.elapsed() < CACHE_TTL) {
        return kept.clone();
    }
    let runtime = tokio::runtime::Handle::current();
    let refresh = move || {
        let made = runtime.block_on(async { timeout(PAGE_TIMEOUT, make()).await });
        cache.insert((Instant::now(), made.unwrap_or_default())).1.clone()
    };
    tokio::task::spawn_blocking(refresh).await.unwrap_or_default()
}

impl ClusterOverview {
    pub fn new(master: MasterControl, masters: Masters) -> Self {
        Self { master, masters, targets: Cache::default(), metrics: Cache::default() }
    }

    async fn ask<C: Call>(&self, call: C) -> Option<C::Reply> {
        self.masters.call(call).await.ok()
    }

    /// In the form of Prometheus's HTTP discovery.
    pub async fn targets(self: Arc<Self>) -> Option<Value> {
        let cache = self.targets.clone();
        cached(cache, async move || Some(targets(&self.ask(pb::GetStatus {}).await?))).await
    }

    /// Empty unless this master leads, so that each series has one source.
    pub async fn metrics(self: Arc<Self>) -> Arc<str> {
        if !self.master.is_serving() {
            return "".into();
        }
        let cache = self.metrics.clone();
        let gather = async move || {
            let mut page = MetricsPage::default();
            let Some(status) = self.ask(pb::GetStatus {}).await else { return "".into() };
            page.cluster(&status);
            page.nodes(&status.nodes);
            if let Some(list) = self.ask(pb::GetBlacklist {}).await {
                let listed =
                    |node: &pb::NodeStatus| list.entries.iter().any(|it| it.node == node.name);
                let rows =
                    status.nodes.iter().map(|it| (label("node", &it.name), u8::from(listed(it))));
                page.family("node_blacklisted", "1 while work is kept away from a node.", rows);
            }
            if let Some(list) = self.ask(pb::ListVolumes {}).await {
                page.volumes(list.volumes);
            }
            if let Some(totals) = self.ask(pb::GetTotals {}).await {
                page.totals(&totals);
            }
            page.0.into()
        };
        cached(cache, gather).await
    }
}

fn targets(status: &pb::Status) -> Value {
    let hidden: Vec<_> = unscrapable_nodes(status).map(|node| &node.name).collect();
    let shown =
        status.nodes.iter().filter(|it| !it.metrics.is_empty() && !hidden.contains(&&it.name));
    let group = |node: &pb::NodeStatus| {
        let labels = json!({
            "instance": node.name,
            "__meta_cairn_cluster": ClusterId(status.cluster).to_string(),
            "__meta_cairn_roles": node.roles.join(","),
            "__meta_cairn_failure_domain": node.failure_domain,
        });
        json!({ "targets": [node.metrics], "labels": labels })
    };
    shown.map(group).collect()
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

/// A page in Prometheus's text format. The `prometheus` crate cannot take a histogram that is
/// already counted.
#[derive(Default)]
struct MetricsPage(String);

impl MetricsPage {
    fn head(&mut self, name: &str, kind: &str, help: &str) {
        let _ = write!(self.0, "# HELP cairn_{name} {help}\n# TYPE cairn_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "cairn_{name} {value}"),
            _ => writeln!(self.0, "cairn_{name}{{{labels}}} {value}"),
        };
    }

    fn family<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        rows: impl IntoIterator<Item = (String, V)>,
    ) {
        self.head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        rows.into_iter().for_each(|(labels, value)| self.sample(name, &labels, value));
    }

    fn cluster(&mut self, status: &pb::Status) {
        let mut add = |name: &str, help, value: i128| {
            self.family(&format!("cluster_{name}"), help, [(String::new(), value)]);
        };
        add(
            "health",
            "0 is ok, 1 degraded and 2 unavailable.",
            status.health.unsigned_abs().into(),
        );
        add("raw_bytes", "The space of all disks.", status.raw_bytes.into());
        add("raw_used_bytes", "The space that replicas take.", status.raw_used_bytes.into());
        add("usable_bytes", "What volumes can hold at three copies.", status.usable_bytes.into());
        add("usable_free_bytes", "What of that is free.", status.usable_free_bytes.into());
        add("volumes", "Volumes.", status.volumes.into());
        let help = "Volumes in which some reads fail or wait.";
        add("affected_volumes", help, status.volumes_affected.len() as i128);
        add("level", "The level of its formats and messages.", status.level.into());
        add("chunks", "Chunks.", status.chunks.into());
        add("degraded_chunks", "Chunks with too few good copies.", status.chunks_degraded.into());
        let help = "Chunks with no reachable good replica.";
        add("unavailable_chunks", help, status.chunks_unavailable.into());
        add("repair_left_bytes", "What repair has yet to copy.", status.repair_left_bytes.into());
        let help = "Segments taken from an owner that seemed dead.";
        add("failovers_total", help, status.failovers.into());
        add("restoring", "1 until the restoring of a backup is finished.", status.restoring.into());

        let Some(forecast) = &status.forecast else { return };
        add("provisioned_bytes", "The sizes of all volumes.", forecast.provisioned_bytes.into());
        add("data_bytes", "The usable space that data takes.", forecast.data_bytes.into());
        let help = "The most data that leaves room for the loss of a failure domain.";
        add("absorbable_bytes", help, forecast.absorbable_bytes.into());
        let growth_bytes = forecast.growth_bytes_per_day.unwrap_or(0);
        add("daily_growth_bytes", "The data's growth over the last day.", growth_bytes.into());
    }

    fn nodes(&mut self, nodes: &[pb::NodeStatus]) {
        let each = |of: fn(&pb::NodeStatus) -> u32| {
            nodes.iter().map(move |it| (label("node", &it.name), of(it)))
        };
        let help = "1 if every role of a node answers the leader.";
        self.family("node_up", help, each(|it| it.up.into()));
        let out_of_service = each(|it| (it.mode() != pb::Mode::InService).into());
        self.family("node_out_of_service", "1 during a drain or maintenance.", out_of_service);
        self.family("node_segments", "The segments that a node owns.", each(|it| it.segments));
        let portable = each(|it| it.portable_driver.into());
        self.family("node_portable_driver", "1 if a node runs without io_uring.", portable);
        let info = nodes.iter().map(|it| {
            let roles = it.roles.join(",");
            let labels = [("node", &it.name), ("roles", &roles), ("version", &it.version)];
            (labels.map(|(name, value)| label(name, value)).join(","), 1)
        });
        self.family("node_info", "Always 1.", info);
        let disks = nodes.iter().flat_map(|node| node.disks.iter().map(move |disk| (node, disk)));
        let disks = disks.map(|(node, disk)| {
            let labels = format!("{},disk=\"{}\"", label("node", &node.name), DiskId(disk.id));
            (labels, u8::from(matches!(&*disk.state, "missing" | "retired")))
        });
        self.family("disk_gone", "1 for a disk that is missing or retired.", disks);
    }

    fn volumes(&mut self, mut volumes: Vec<pb::VolumeInfo>) {
        volumes.sort_by_key(|volume| std::cmp::Reverse(volume.raw_bytes));
        if volumes.len() > VOLUMES_MAX {
            let mut others = pb::VolumeInfo { name: OTHERS.into(), ..<_>::default() };
            for it in volumes.drain(VOLUMES_MAX..) {
                others.size_bytes = others.size_bytes.saturating_add(it.size_bytes);
                others.used_bytes += it.used_bytes;
                others.raw_bytes += it.raw_bytes;
            }
            volumes.push(others);
        }
        let each = |of: fn(&pb::VolumeInfo) -> u64| {
            volumes.iter().map(move |it| (label("volume", &it.name), of(it)))
        };
        self.family("volume_size_bytes", "A volume's size.", each(|it| it.size_bytes));
        self.family("volume_used_bytes", "The data that it maps.", each(|it| it.used_bytes));
        let help = "What its chunks take on all disks.";
        self.family("volume_raw_bytes", help, each(|it| it.raw_bytes));
    }

    fn totals(&mut self, totals: &pb::Sla) {
        let volume = |row: &pb::sla::Row| {
            label("volume", if row.name.is_empty() { OTHERS } else { &row.name })
        };
        let what = "Reads and writes, as holders time them";
        self.requests("volume_io", what, &totals.volumes, volume);
        let each = |counts: fn(&pb::RequestStats) -> &[u64]| {
            totals.volumes.iter().flat_map(move |row| {
                let counts = row.stats.as_ref().map_or(&[][..], counts);
                Operation::ALL.map(|op| {
                    let count = counts.get(op as usize).copied().unwrap_or(0);
                    ([volume(row), label("op", op.name())].join(","), count)
                })
            })
        };
        let help = "Requests that succeeded. Writing zeros counts as a trim.";
        self.family("volume_io_operations_total", help, each(|it| &it.operations));
        let help = "The bytes that those requests covered.";
        self.family("volume_io_bytes_total", help, each(|it| &it.bytes));
        let node =
            |row: &pb::sla::Row| [label("node", &row.name), label("role", &row.role)].join(",");
        self.requests("node_call", "Calls to a node, as callers time them", &totals.nodes, node);
    }

    fn requests(
        &mut self,
        stem: &str,
        what: &str,
        rows: &[pb::sla::Row],
        name: impl Fn(&pb::sla::Row) -> String,
    ) {
        let rows: Vec<_> =
            rows.iter().filter_map(|row| Some((name(row), row.stats.as_ref()?))).collect();
        let histogram = format!("{stem}_duration_seconds");
        self.head(&histogram, "histogram", &format!("{what}."));
        let [bucket, sum, count] = ["bucket", "sum", "count"].map(|it| format!("{histogram}_{it}"));
        for (labels, figures) in &rows {
            for us in (0..BUCKETS).map(|nth| 10 << nth) {
                let labels = format!("{labels},le=\"{}\"", us as f64 / 1e6);
                self.sample(&bucket, &labels, figures.requests_below(us));
            }
            self.sample(&bucket, &format!("{labels},le=\"+Inf\""), figures.requests());
            self.sample(&sum, labels, figures.spent_us as f64 / 1e6);
            self.sample(&count, labels, figures.requests());
        }
        let errors = rows.iter().map(|(labels, figures)| (labels.clone(), figures.errors));
        self.family(&format!("{stem}_errors_total"), &format!("{what}, that failed."), errors);
        let slow = rows.iter().flat_map(|(labels, figures)| {
            Stage::ALL.map(|stage| {
                let count = figures.slow.get(stage as usize).copied().unwrap_or(0);
                (format!("{labels},stage=\"{}\"", stage.name()), count)
            })
        });
        self.family(&format!("{stem}_slow_total"), &format!("{what}, that were slow."), slow);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        assert_eq!(label("version", "1\"} 2\n\\"), r#"version="1\"} 2\n\\""#);
    }

    #[test]
    fn volumes_beyond_the_limit_share_a_series() {
        let (mut page, volume) =
            (MetricsPage::default(), pb::VolumeInfo { size_bytes: 7, ..<_>::default() });
        page.volumes(vec![volume; VOLUMES_MAX + 3]);
        assert!(page.0.contains("cairn_volume_size_bytes{volume=\"(others)\"} 21\n"));
    }

    #[test]
    fn another_hosts_loopback_is_no_target() {
        let node = |name: &str, address: &str, metrics: &str| pb::NodeStatus {
            name: name.into(),
            address: address.into(),
            metrics: metrics.into(),
            ..<_>::default()
        };
        let mut status =
            pb::Status { nodes: vec![node("a", "127.0.0.1:1", "127.0.0.1:2")], ..<_>::default() };
        assert_eq!(targets(&status)[0]["targets"][0], "127.0.0.1:2");
        status.nodes.push(node("b", "10.0.0.2:1", "10.0.0.2:2"));
        assert_eq!(targets(&status)[0]["labels"]["instance"], "b");
        assert!(targets(&status)[1].is_null());
    }
}
