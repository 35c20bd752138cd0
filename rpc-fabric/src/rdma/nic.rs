//! A process's NICs: opening and testing them, and what they can do.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::pull::{CrcForm, ScatterMode};
use super::read_budget::ReadBudget;
use super::self_test::{self, WindowSupport};
#[cfg(feature = "simulation")]
use super::sim;
use crate::channel::control::{Decline, QpInfo, sanitize};
use crate::metrics::METRICS;
use crate::sync::lock;
use crate::verbs::{Device, OpenError, Scatter, VerbsError};
use crate::{Probing, RdmaConfig};

const REOPEN_INTERVAL: Duration = Duration::from_secs(2);
/// The sizes of the start-up self-test's appends, in units. They cover one READ, several READs and
/// the reuse of keys.
const START_SIZES: [u16; 3] = [1, 100, 5];
const IN_PARTS: &str = "large bodies go in SENDs and the CPU copies them";

/// An open NIC that has passed its self-test.
pub(super) struct Nic {
    pub(super) device: Arc<Device>,
    pub(super) config: RdmaConfig,
    pub(super) mode: ScatterMode,
    pub(super) reads: Arc<ReadBudget>,
}

/// A process's access to RDMA. The default is a client's, which has none.
#[derive(Clone, Default)]
pub struct Rdma(Option<Arc<Shared>>);

struct Shared {
    config: RdmaConfig,
    /// Whether the operator would be surprised to find the node without RDMA.
    expected: bool,
    nic: Mutex<Result<Arc<Nic>, Decline>>,
    #[cfg(feature = "simulation")]
    sim: Option<sim::SimRoce>,
    second: Option<Rdma>,
}

/// The NIC that a node uses, and its offloads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicStatus {
    pub device: String,
    /// How blocks are put in their units: `umr`, `list`, or `copy` if the NIC has no windows.
    pub scatter: &'static str,
    /// What computes the blocks' checksums: `nic` or `cpu`.
    pub crc: &'static str,
}

/// The result of one of [`qualify`]'s checks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckResult {
    Passed(String),
    /// The NIC does not claim the feature, and Cairn works without it.
    Absent(String),
    Failed(String),
}

fn open_device(config: &RdmaConfig) -> Result<Arc<Device>, OpenError> {
    if config.enabled == Some(false) {
        return Err(OpenError::Absent("RDMA is turned off by `rdma.enabled`".into()));
    }
    if config.address.is_loopback() && config.enabled.is_none() {
        return Err(OpenError::Absent(format!("{} is a loopback address", config.address)));
    }
    Device::open(config)
}

impl Nic {
    fn open(config: &RdmaConfig) -> Result<Arc<Self>, OpenError> {
        let device = open_device(config)?;
        let name = &device.name;
        let failed = |why| VerbsError(format!("{name} fails its self-test: {why}"));
        self_test::sends(&device, config).map_err(failed)?;
        let test = |scatter| self_test::scattering(&device, config, scatter, &START_SIZES);
        let mut mode = ScatterMode { scatter: Scatter::List, crc_form: CrcForm::RAW };
        match self_test::memory_windows(&device, config).map_err(failed)? {
            WindowSupport::Works => mode = test(Scatter::List).map_err(failed)?,
            WindowSupport::Absent => tracing::info!("{name} has no memory windows, so {IN_PARTS}"),
            WindowSupport::Broken(why) => {
                tracing::warn!(
                    "{name}'s memory windows fail their self-test ({why}), so {IN_PARTS}"
                )
            }
        }
        for (scatter, feature, wanted) in [
            (Scatter::Interleaved, "UMR keys", config.umr),
            (Scatter::Signed, "CRC32C offload", config.crc_offload),
        ] {
            let offered = if wanted { device.offers(scatter) } else { Err("turned off".into()) };
            match offered.map(|()| test(scatter)) {
                Ok(Ok(better)) => {
                    mode = better;
                    continue;
                }
                Ok(Err(why)) => {
                    tracing::warn!("not using {name}'s {feature}: its self-test failed: {why}")
                }
                Err(why) => tracing::info!("no {feature} on {name}: {why}"),
            }
            // Signatures are a kind of interleaved key.
            break;
        }
        let reads = ReadBudget::new(config.reads_max, config.threads);
        let nic = Self { device, config: config.clone(), mode, reads };
        let NicStatus { device, scatter, crc } = nic.status();
        let registers_grants = nic.device.registers_grants();
        tracing::info!(device, scatter, crc, registers_grants, address = %config.address, "RDMA is ready");
        METRICS.nic.with_label_values(&[&device, scatter, crc]).set(1);
        METRICS.registered_bytes.set(nic.device.registered.len().try_into().unwrap_or(i64::MAX));
        Ok(Arc::new(nic))
    }

    fn status(&self) -> NicStatus {
        NicStatus {
            device: self.device.name.clone(),
            scatter: match self.mode.scatter {
                _ if !self.device.has_windows() => "copy",
                Scatter::List => "list",
                Scatter::Interleaved | Scatter::Signed => "umr",
            },
            crc: if self.mode.scatter == Scatter::Signed { "nic" } else { "cpu" },
        }
    }
}

fn to_decline(unusable: OpenError) -> Decline {
    match unusable {
        OpenError::NotReady(reason) => Decline { reason, transient: true },
        OpenError::Absent(reason) | OpenError::Broken(reason) => Decline::permanent(reason),
    }
}

impl From<VerbsError> for Decline {
    fn from(error: VerbsError) -> Self {
        Self { reason: error.0, transient: true }
    }
}

impl Shared {
    fn keep_trying(shared: &Weak<Self>) {
        loop {
            std::thread::sleep(REOPEN_INTERVAL);
            let Some(shared) = shared.upgrade() else { return };
            let nic = Nic::open(&shared.config).map_err(to_decline);
            if let Err(Decline { reason, transient: false }) = &nic {
                tracing::warn!("serving over TCP: {reason}");
            }
            let is_final = !matches!(nic, Err(Decline { transient: true, .. }));
            *lock(&shared.nic) = nic;
            if is_final {
                return;
            }
        }
    }
}

/// The settings of the second port, if there is one.
fn second_of(config: &RdmaConfig) -> Option<RdmaConfig> {
    Some(RdmaConfig { address: config.second_address?, second_address: None, ..config.clone() })
}

impl Rdma {
    /// Ports on a simulated network.
    #[cfg(feature = "simulation")]
    pub fn simulated(config: &RdmaConfig, network: &sim::SimRoce) -> Self {
        Self(Some(Arc::new(Shared {
            config: config.clone(),
            expected: true,
            nic: Mutex::new(Err(Decline::permanent("it is imitated"))),
            sim: Some(network.clone()),
            second: second_of(config).map(|config| Self::simulated(&config, network)),
        })))
    }

    /// Opens and self-tests a storage node's NIC, which blocks for a moment. On failure it logs
    /// why, and links stay on TCP. After a transient failure a background thread keeps retrying.
    pub fn open(config: &RdmaConfig) -> Self {
        let nic = Nic::open(config);
        let expected = config.enabled == Some(true) || !matches!(nic, Err(OpenError::Absent(_)));
        let nic = nic.map_err(to_decline);
        match &nic {
            Err(decline) if expected => tracing::warn!("serving over TCP: {}", decline.reason),
            Err(decline) => tracing::info!("not using RDMA: {}", decline.reason),
            Ok(_) => {}
        }
        let is_transient = matches!(nic, Err(Decline { transient: true, .. }));
        let second = second_of(config).map(|config| Self::open(&config));
        let (config, nic) = (config.clone(), Mutex::new(nic));
        let shared = Arc::new(Shared {
            config,
            expected,
            nic,
            #[cfg(feature = "simulation")]
            sim: None,
            second,
        });
        if is_transient {
            let weak = Arc::downgrade(&shared);
            let thread = std::thread::Builder::new().name("rdma-open".into());
            if let Err(error) = thread.spawn(move || Shared::keep_trying(&weak)) {
                tracing::warn!("RDMA will not be tried again until a restart: {error}");
            }
        }
        Self(Some(shared))
    }

    /// The NIC in use, or why there is none.
    pub fn status(&self) -> Result<NicStatus, String> {
        let first = self.nic().map(|nic| nic.status()).map_err(|decline| decline.reason);
        match (first, self.ports().nth(1).and_then(|second| second.status().ok())) {
            (Ok(first), Some(second)) if first.device != second.device => {
                Ok(NicStatus { device: format!("{} and {}", first.device, second.device), ..first })
            }
            (Err(_), Some(second)) => Ok(second),
            (first, _) => first,
        }
    }

    /// One or two ports. A client has one port, which never works.
    pub(crate) fn ports(&self) -> impl Iterator<Item = Self> {
        [self.clone()].into_iter().chain(self.0.as_ref().and_then(|shared| shared.second.clone()))
    }

    #[cfg(feature = "simulation")]
    pub(crate) fn create_sim_qp(&self) -> Option<sim::SimQp> {
        let shared = self.0.as_ref()?;
        Some(shared.sim.as_ref()?.create_qp(&shared.config))
    }

    pub(crate) fn probing(&self) -> Probing {
        self.config().map(|config| config.probing).unwrap_or_default()
    }

    pub(super) fn nic(&self) -> Result<Arc<Nic>, Decline> {
        let client = || Err(Decline::permanent(CLIENT_REASON));
        self.0.as_ref().map_or_else(client, |shared| lock(&shared.nic).clone())
    }

    pub(crate) fn check_podset(&self, qp_info: &QpInfo) -> Result<(), Decline> {
        let Some(ours) = self.config().map(|config| &config.podset) else { return Ok(()) };
        if qp_info.podset == *ours {
            return Ok(());
        }
        let reason =
            format!("the nodes are in different podsets, {} and {ours}", sanitize(&qp_info.podset));
        Err(Decline::permanent(reason))
    }

    fn config(&self) -> Option<&RdmaConfig> {
        self.0.as_ref().map(|shared| &shared.config)
    }

    pub(crate) fn is_client(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the node is meant to use RDMA.
    pub fn is_expected(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.expected)
    }

    pub(crate) fn retry_after(&self) -> Duration {
        self.config().map_or(Duration::from_secs(1), |config| config.retry_after)
    }
}

/// The reason shown for a client's link being on TCP.
pub(crate) const CLIENT_REASON: &str = "RDMA is for links between storage nodes";

impl fmt::Debug for Rdma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            None => f.write_str("None"),
            Some(_) => self.status().fmt(f),
        }
    }
}

/// Tests every feature that Cairn uses of a NIC through loopback queue pairs, at more sizes than a
/// daemon does when it starts. Returns each check's name and result.
pub fn qualify(config: &RdmaConfig) -> Vec<(&'static str, CheckResult)> {
    use CheckResult::{Absent, Failed, Passed};
    let opened = open_device(config).map_err(|unusable| to_decline(unusable).reason);
    let (port, device) = match opened.and_then(|it| Ok((it.port().map_err(|why| why.0)?, it))) {
        Ok(found) => found,
        Err(reason) => return vec![("device", Failed(reason))],
    };
    let to_result = |outcome: Result<(), VerbsError>, shown: &str| match outcome {
        Ok(()) => Passed(shown.into()),
        Err(error) => Failed(error.0),
    };
    let scattering = |scatter, shown| match device.offers(scatter) {
        Err(why) => Absent(why),
        Ok(()) => {
            let sizes = [1, 2, 16, 17, 64, 65, 200, 512, 3];
            to_result(self_test::scattering(&device, config, scatter, &sizes).map(drop), shown)
        }
    };
    let (name, firmware, mtu) = (&device.name, &device.firmware, port.mtu_bytes);
    let memory = device.registered.len() >> 20;
    let summary = format!("{name}, firmware {firmware}, RoCE MTU {mtu}, {memory} MiB registered");
    let transfers = self_test::sends(&device, config);
    let windows = match self_test::memory_windows(&device, config) {
        Ok(WindowSupport::Works) if device.registers_grants() => Passed(
            "a peer reads only what it is granted, at the cost of registering each buffer".into(),
        ),
        Ok(WindowSupport::Works) => Passed("a peer reads only what it is granted".into()),
        Ok(WindowSupport::Absent) => Absent(format!("it has none, so {IN_PARTS}")),
        Ok(WindowSupport::Broken(why)) => Failed(format!("{why}, so {IN_PARTS}")),
        Err(error) => Failed(error.0),
    };
    let keyed = "blocks enter and leave units by interleaved keys";
    vec![
        ("device", Passed(summary)),
        ("transfers", to_result(transfers, "SENDs bring the right bytes")),
        ("windows", windows),
        ("scatter", scattering(Scatter::List, "blocks enter and leave units by scatter lists")),
        ("umr", scattering(Scatter::Interleaved, keyed)),
        ("crc", scattering(Scatter::Signed, "a signature key computes each block's CRC32C")),
    ]
}
