//! A program's connection to a cluster.

use std::{collections::BTreeSet, env, path::PathBuf, sync::Arc};

use cairn_protocol::VolumeId;
use cairn_reactor::{IoDriver, RuntimeConfig};
use cairn_sdk::{ClientConfig, Options};
use parking_lot::Mutex;

use crate::{
    error::{Error, Result},
    log,
    signals::with_signals_blocked,
};

/// The region of huge pages that buffers come from while it has room. Only what is used counts as
/// memory.
const BUFFER_REGION_BYTES: usize = 256 << 20;
/// Lets each thread keep 32 MiB of free buffers. With many threads, the rest come from the heap.
const BUFFER_REGION_THREADS: usize = 2;

/// `cairn_cluster`. Its volumes and queues each hold a clone.
#[derive(Clone)]
pub struct Cluster {
    pub connection: cairn_sdk::Cluster,
    /// Chosen once, so that a fallback is logged once.
    pub driver: IoDriver,
    /// The volumes that have a handle for writing.
    pub writable: Arc<Mutex<BTreeSet<VolumeId>>>,
}

impl Cluster {
    pub fn connect(config: Option<PathBuf>, holder: Option<String>) -> Result<Self> {
        log::start();
        let config = config
            .or_else(|| env::var_os("CAIRN_CONFIG").filter(|it| !it.is_empty()).map(Into::into))
            .ok_or_else(|| Error::invalid("name the cluster's cairn.toml, or set CAIRN_CONFIG"))?;
        let config = ClientConfig::load(&config).map_err(cairn_sdk::Error::from)?;
        let mapped =
            cairn_reactor::pin_buffers(BUFFER_REGION_BYTES, BUFFER_REGION_THREADS, |_| Ok(()));
        if let Err(error) = mapped {
            tracing::info!(%error, "cannot map a region for buffers, so they come from the heap");
        }
        let driver = IoDriver::Automatic.resolve();
        let reactors = RuntimeConfig { driver, ..RuntimeConfig::new(1) };
        let options = Options { holder, reactors };
        let connection =
            with_signals_blocked(|| cairn_sdk::connect_with(config, options)).wait()?;
        Ok(Self { connection, driver, writable: Arc::default() })
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.writable, &other.writable)
    }
}
