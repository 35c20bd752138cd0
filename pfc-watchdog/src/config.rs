//! The watchdog's settings.

use std::path::PathBuf;
use std::time::Duration;

/// What the watchdog counts as a storm or as drift, and how it responds.
#[derive(Clone, Debug)]
pub struct Config {
    /// The time between readings of the counters.
    pub interval: Duration,
    /// The only priority whose pauses count, besides those of the whole port.
    pub priority: Option<u8>,
    /// A port is under pressure while it is paused for this share of the time or, if its driver
    /// does not count the time, while it receives this many pause frames a second.
    pub paused_permille: u32,
    pub pause_frames_per_second: u64,
    /// Pressure for `storm_after` starts a storm, and no pressure for `calm_after` ends it.
    pub storm_after: Duration,
    pub calm_after: Duration,
    pub response: Response,
    pub shutdown_for: Duration,
    /// From this rate on, retransmissions are reported.
    pub retransmits_per_second: u64,
    pub expected: Expected,
    /// The time between comparisons with `expected`.
    pub drift_interval: Duration,
    /// Where the host's sysfs is mounted.
    pub sysfs: PathBuf,
    /// A directory with the output of `ethtool -S` for each interface, to be read in place of the
    /// kernel's figures.
    pub statistics: Option<PathBuf>,
}

/// What is done about a storm, besides reporting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    /// Links move off the port.
    Switch,
    /// The interface is taken down for a while if another is healthy. Otherwise as `Switch`.
    Shutdown,
    Alert,
}

/// How the interfaces should be set up. A setting that is not given is not checked.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    /// A bit for each priority that has PFC.
    pub pfc: Option<u8>,
    /// A bit for each priority on which the NIC answers ECN marks with CNPs, and reacts to CNPs.
    pub ecn: Option<u8>,
    /// Parameters by the driver's names.
    pub dcqcn: Vec<(String, u64)>,
    /// DSCP values, and the priorities that they map to.
    pub qos: Vec<(u8, u8)>,
    pub mtu: Option<u32>,
    pub lro: Option<bool>,
    pub numa_node: Option<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(1),
            priority: None,
            paused_permille: 500,
            pause_frames_per_second: 1000,
            storm_after: Duration::from_secs(3),
            calm_after: Duration::from_secs(5),
            response: Response::Switch,
            shutdown_for: Duration::from_secs(5),
            retransmits_per_second: 10,
            expected: Expected::default(),
            drift_interval: Duration::from_secs(30),
            sysfs: "/sys".into(),
            statistics: None,
        }
    }
}
