//! Reads every port's counters and settings, and responds to storms, drift and retransmissions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io, mem};

use crate::counters::{self, OUT_OF_SEQUENCE, RETRANSMITS, Reading, WHOLE_PORT, increase};
use crate::metrics::METRICS;
use crate::storm::StormDetector;
use crate::sysfs::{PortLocation, Sysfs};
use crate::{Config, Response, dcb, drift, ethtool};

/// How often a port that has not been found is looked for.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);
/// Retransmissions that go on are reported this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);
/// If no link was late, an event names the links in use, but only if there are at most this many.
const NAMED_PEERS_MAX: usize = 8;

/// What the watchdog needs of the node. Ports are numbered as their addresses were given.
pub trait Links {
    /// Keeps links off a port for this reason. `None` enables the port again.
    fn set_disabled(&self, port: usize, reason: Option<String>);
    /// The peers of the links that have used a port since the last call, and how often each was late.
    fn take_activity(&self, port: usize) -> BTreeMap<String, u64>;
    /// Records an event for `cairn events`.
    fn record(&self, kind: &str, peers: Vec<String>, reason: &str);
    /// Replaces the node's alerts with all that is wrong now.
    fn set_alerts(&self, alerts: Vec<String>);
}

/// Watches a node's RDMA ports. When dropped, it brings up the interfaces that it has taken down.
pub struct Watchdog<L: Links> {
    config: Config,
    sysfs: Sysfs,
    links: L,
    /// The suffix of an interface's alias while this node keeps the interface down.
    mark: String,
    tcp_address: IpAddr,
    /// The physical interfaces beneath `tcp_address`.
    tcp_members: Vec<String>,
    ports: Vec<Port>,
    members: BTreeMap<String, Member>,
    drifts: BTreeSet<String>,
    clock: Duration,
    rescan_at: Duration,
}

struct Port {
    address: IpAddr,
    /// The last known location of the address.
    location: Option<PortLocation>,
    counters: BTreeMap<&'static str, u64>,
    /// Retransmissions to report at the next poll, once the links have counted their late calls.
    pending_report: Option<(u64, BTreeMap<String, u64>)>,
    quiet_until: Duration,
}

/// The state of a physical interface, such as a member of a bond.
#[derive(Default)]
struct Member {
    detector: StormDetector,
    last: Reading,
    in_storm: bool,
    down_until: Option<Duration>,
    /// The interface could not be taken down in this storm.
    shutdown_failed: bool,
}

/// The peers to name for a port's retransmissions, likeliest first.
pub(crate) fn likely_peers(activity: BTreeMap<String, u64>) -> Vec<String> {
    let mut peers: Vec<_> = activity.into_iter().collect();
    if peers.len() > NAMED_PEERS_MAX || peers.iter().any(|&(_, late_count)| late_count > 0) {
        peers.retain(|&(_, late_count)| late_count > 0);
    }
    peers.sort_by_key(|&(_, late_count)| std::cmp::Reverse(late_count));
    peers.into_iter().map(|(peer, _)| peer).collect()
}

fn storm_on(interface: &str) -> String {
    format!("{interface} is in a PFC storm")
}

impl<L: Links> Watchdog<L> {
    /// `addresses` are the node's RDMA addresses. This also brings up any interface that an earlier
    /// process of the same `node` has left down.
    pub fn new(
        config: Config,
        node: &str,
        addresses: &[IpAddr],
        tcp_address: IpAddr,
        links: L,
    ) -> Self {
        let port = |&address| Port {
            address,
            location: None,
            counters: BTreeMap::new(),
            pending_report: None,
            quiet_until: Duration::ZERO,
        };
        let watchdog = Self {
            sysfs: Sysfs(config.sysfs.clone()),
            config,
            links,
            mark: format!("[down by cairn {node}]"),
            tcp_address,
            tcp_members: Vec::new(),
            ports: addresses.iter().map(port).collect(),
            members: BTreeMap::new(),
            drifts: BTreeSet::new(),
            clock: Duration::ZERO,
            rescan_at: Duration::ZERO,
        };
        for interface in watchdog.sysfs.marked(&watchdog.mark) {
            watchdog.bring_up(&interface);
        }
        watchdog
    }

    /// Call it at the configured interval, with the time since the last call.
    pub fn poll(&mut self, elapsed: Duration) {
        self.clock += elapsed;
        if self.clock >= self.rescan_at {
            self.rescan();
        }
        let interfaces: Vec<_> = self.members.keys().cloned().collect();
        interfaces.iter().for_each(|interface| self.read_pauses(interface, elapsed));
        interfaces.iter().for_each(|interface| self.respond(interface));
        for nth in 0..self.ports.len() {
            self.links.set_disabled(nth, self.disable_reason(&self.ports[nth]));
            self.read_rdma_counters(nth, elapsed);
        }
        let storms = self.members.iter().filter(|(_, member)| member.in_storm);
        let storms = storms.map(|(interface, _)| storm_on(interface));
        self.links.set_alerts(storms.chain(self.drifts.iter().cloned()).collect());
        METRICS.readings.inc();
    }

    fn report(&self, kind: &str, reason: &str) {
        self.report_about(kind, Vec::new(), reason);
    }

    fn report_about(&self, kind: &str, peers: Vec<String>, reason: &str) {
        tracing::warn!(kind, ?peers, "{reason}");
        self.links.record(kind, peers, reason);
    }

    /// Finds the ports' interfaces afresh, and checks their settings.
    fn rescan(&mut self) {
        let (sysfs, expected, mut drifts) = (&self.sysfs, &self.config.expected, BTreeSet::new());
        for port in &mut self.ports {
            port.location = sysfs.locate(port.address).or(port.location.take());
        }
        if let Some(location) = sysfs.locate(self.tcp_address) {
            self.tcp_members = location.members;
        }
        let locations = || self.ports.iter().filter_map(|port| port.location.as_ref());
        let present: BTreeSet<_> = locations().flat_map(|location| &location.members).collect();
        self.members.retain(|name, member| present.contains(name) || member.down_until.is_some());
        for interface in present {
            self.members.entry(interface.clone()).or_default();
            let dcb = dcb::read(interface).ok();
            drifts.extend(drift::find(sysfs, interface, dcb.as_ref(), expected));
        }
        let layers =
            locations().flat_map(|location| location.members.iter().chain([&location.interface]));
        drifts.extend(layers.filter_map(|interface| drift::mtu(sysfs, interface, expected)));
        for drift in drifts.difference(&self.drifts) {
            self.report("drift", drift);
        }
        for drift in self.drifts.difference(&drifts) {
            self.report("drift-over", &format!("no longer so: {drift}"));
        }
        METRICS.drifted.set(drifts.len().try_into().unwrap_or(i64::MAX));
        let pause = match locations().count() == self.ports.len() {
            true => self.config.drift_interval,
            false => self.config.drift_interval.min(SEARCH_INTERVAL),
        };
        (self.drifts, self.rescan_at) = (drifts, self.clock + pause);
    }

    fn pauses_of(&self, interface: &str) -> io::Result<Reading> {
        if let Some(directory) = &self.config.statistics {
            let text = fs::read_to_string(directory.join(interface))?;
            return Ok(counters::pauses(counters::parse_statistics(&text)));
        }
        let mut reading = ethtool::statistics(interface).map(counters::pauses).unwrap_or_default();
        if reading.is_empty() {
            for (priority, frames) in (0..).zip(dcb::read(interface)?.indications) {
                reading.entry(priority).or_default().frames = Some(frames);
            }
        }
        Ok(reading)
    }

    fn read_pauses(&mut self, interface: &str, elapsed: Duration) {
        let reading = self.pauses_of(interface).unwrap_or_default();
        let member = self.members.get_mut(interface).expect("it was listed");
        for (priority, now) in &reading {
            let then = member.last.get(priority).copied().unwrap_or_default();
            let priority =
                if *priority == WHOLE_PORT { "all".into() } else { priority.to_string() };
            let labels = [interface, &priority];
            if let Some(frames) = increase(then.frames, now.frames) {
                METRICS.pause_frames.with_label_values(&labels).inc_by(frames);
            }
            if let Some(us) = increase(then.duration_us, now.duration_us) {
                METRICS.pause_seconds.with_label_values(&labels).inc_by(us as f64 / 1e6);
            }
        }
        member.last.clone_from(&reading);
        member.detector.observe(reading, elapsed, &self.config);
        // A port that is down receives nothing, which does not end its storm.
        let in_storm = member.detector.in_storm() || member.down_until.is_some();
        METRICS.storm.with_label_values(&[interface]).set(in_storm.into());
        member.shutdown_failed &= in_storm;
        match (mem::replace(&mut member.in_storm, in_storm), in_storm) {
            (false, true) => self.report("storm", &storm_on(interface)),
            (true, false) => {
                self.report("storm-over", &format!("the PFC storm on {interface} is over"));
            }
            _ => {}
        }
    }

    /// Whether both RDMA and TCP can do without this interface.
    fn is_redundant(&self, interface: &str) -> bool {
        let is_healthy = |other: &String| {
            other != interface
                && self.sysfs.is_up(other)
                && !self.members.get(other).is_some_and(|member| member.in_storm)
        };
        self.members.keys().any(is_healthy)
            && (self.tcp_members.iter().all(|name| name != interface)
                || self.tcp_members.iter().any(is_healthy))
    }

    fn respond(&mut self, interface: &str) {
        let Member { in_storm, down_until, shutdown_failed, .. } = self.members[interface];
        if down_until.is_some_and(|until| self.clock >= until) {
            let down_until = (!self.bring_up(interface)).then_some(self.clock + REMINDER_INTERVAL);
            let member = Member { in_storm, down_until, ..Member::default() };
            self.members.insert(interface.to_owned(), member);
        } else if self.config.response == Response::Shutdown
            && (in_storm && down_until.is_none() && !shutdown_failed)
            && self.is_redundant(interface)
        {
            let marked = self.sysfs.set_mark(interface, &self.mark, true);
            let outcome = marked.and_then(|()| ethtool::set_up(interface, false));
            let down_for = self.config.shutdown_for;
            let member = self.members.get_mut(interface).expect("it was listed");
            member.shutdown_failed = outcome.is_err();
            member.down_until = outcome.is_ok().then_some(self.clock + down_for);
            match outcome {
                Ok(()) => {
                    self.report("port-down", &format!("{interface} is down for {down_for:?}"))
                }
                Err(error) => {
                    let _ = self.sysfs.set_mark(interface, &self.mark, false);
                    let reason = format!(
                        "{interface} cannot be taken down ({error}); that needs CAP_NET_ADMIN and a \
                         sysfs that can be written"
                    );
                    self.report("port-error", &reason);
                }
            }
        }
    }

    /// Returns whether the interface is up.
    fn bring_up(&self, interface: &str) -> bool {
        let raised = ethtool::set_up(interface, true);
        let is_up = raised.is_ok();
        match raised.and_then(|()| self.sysfs.set_mark(interface, &self.mark, false)) {
            Ok(()) => self.report("port-up", &format!("{interface} is up again")),
            Err(error) => {
                let reason = format!(
                    "{interface} may still be down ({error}); run `ip link set {interface} up`"
                );
                self.report("port-error", &reason);
            }
        }
        is_up
    }

    fn disable_reason(&self, port: &Port) -> Option<String> {
        let members =
            &port.location.as_ref().filter(|_| self.config.response != Response::Alert)?.members;
        // A bond stops using a member that is down, so its port can stay enabled.
        let hinders = |member: &Member| {
            member.in_storm && (member.down_until.is_none() || members.len() == 1)
        };
        let hindering = members.iter().find(|name| self.members.get(*name).is_some_and(hinders))?;
        Some(storm_on(hindering))
    }

    fn read_rdma_counters(&mut self, nth: usize, elapsed: Duration) {
        let (activity, port) = (self.links.take_activity(nth), &mut self.ports[nth]);
        let Some(location) = &port.location else { return };
        let (before, mut resent) = (mem::take(&mut port.counters), 0_u64);
        for (kind, names) in counters::RDMA {
            for &name in names {
                let Some(value) = location.counter(name) else { continue };
                port.counters.insert(name, value);
                let increase = increase(before.get(name).copied(), Some(value)).unwrap_or(0);
                METRICS.rdma.with_label_values(&[&location.interface, kind]).inc_by(increase);
                if [RETRANSMITS, OUT_OF_SEQUENCE].contains(&kind) {
                    resent = resent.saturating_add(increase);
                }
            }
        }
        let limit = elapsed.as_millis() * u128::from(self.config.retransmits_per_second) / 1000;
        if let Some((earlier, mut peers)) = port.pending_report.take() {
            activity.into_iter().for_each(|(peer, more)| *peers.entry(peer).or_default() += more);
            let (count, interface) = (earlier.saturating_add(resent), &location.interface);
            let reason =
                format!("{count} packets were sent again or came out of sequence on {interface}");
            self.report_about("retransmissions", likely_peers(peers), &reason);
        } else if u128::from(resent) >= limit.max(1) && self.clock >= port.quiet_until {
            (port.pending_report, port.quiet_until) =
                (Some((resent, activity)), self.clock + REMINDER_INTERVAL);
        }
    }
}

impl<L: Links> Drop for Watchdog<L> {
    fn drop(&mut self) {
        let down = self.members.iter().filter(|(_, member)| member.down_until.is_some());
        for (interface, _) in down {
            self.bring_up(interface);
        }
    }
}
