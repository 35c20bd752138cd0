//! A disk's copy of the masters' archive: storing what the leader sends, and reading it back for
//! metadata recovery.

mod frame;
mod log;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cairn_protocol::control::{Code, HEARTBEAT_INTERVAL, MasterError};
use cairn_protocol::{ClusterId, pb};
use cairn_reactor::{Instant, now, remote, sleep};
use cairn_ussfs::Ussfs;

use self::log::Log;
use crate::Error;
use crate::server::Node;

/// How often the records are read again. The leader replaces what has been damaged.
const SCRUB_INTERVAL: Duration = Duration::from_secs(3600);

/// Keeps one disk's archive log in step with the leader.
pub(crate) struct Sync {
    node: Arc<Node>,
    path: PathBuf,
    cluster: ClusterId,
    log: Log,
    scrubbed: Instant,
    term: u64,
    /// Report to the masters of any cluster: this cluster's do not answer, and blank ones may have
    /// replaced them.
    asks_any: bool,
    extract: Option<pb::ArchiveExtract>,
}

impl Sync {
    pub async fn load(
        node: &Arc<Node>,
        fs: &Ussfs,
        path: &Path,
        cluster: ClusterId,
    ) -> Result<Self, Error> {
        let log = Log::load(fs, cluster).await;
        let log = log.map_err(|frame::Version(it)| Error::ArchiveVersion(path.into(), it))?;
        let (node, path) = (node.clone(), path.into());
        Ok(Self {
            node,
            path,
            cluster,
            log,
            scrubbed: now(),
            term: 0,
            asks_any: false,
            extract: None,
        })
    }

    /// Reserves space for the log to grow, and puts its state in the next heartbeats.
    pub fn post(&self, fs: &Ussfs) {
        let room_bytes = self.log.room_bytes(fs);
        fs.set_reserved_room(room_bytes);
        self.node.board.post_archive(fs.id(), self.log.summary().known, room_bytes);
    }

    /// Reports the log's state, and waits for the leader's directives.
    pub async fn ask(&mut self, fs: &Ussfs) -> Result<pb::ArchiveOrders, MasterError> {
        let report = pb::SyncArchive {
            node: self.node.config.name.clone(),
            disk: fs.id().0,
            path: self.path.to_string_lossy().into_owned(),
            cluster: self.cluster.0,
            revision: fs.vitals().revision(),
            awaits_admission: self.node.board.awaits_admission(fs.id()),
            term: self.term,
            summary: Some(self.log.summary()),
            damaged: self.log.is_damaged(),
            wants_snapshot: self.log.wants_snapshot(fs),
            extract: self.extract.take(),
        };
        let masters = &self.node.masters;
        let result = match self.asks_any {
            true => masters.unjoined().call(report).await,
            false => masters.call(report).await,
        };
        match &result {
            Ok(orders) => self.asks_any &= !orders.idle,
            Err(error) => self.asks_any = matches!(error.code(), None | Some(Code::WrongCluster)),
        }
        result
    }

    pub async fn obey(&mut self, fs: &Ussfs, orders: pb::ArchiveOrders) {
        self.term = orders.term;
        for record in orders.store {
            if let Err(error) = self.log.append(fs, record).await {
                tracing::debug!(disk = %fs.id(), %error, "cannot store the masters' archive");
                sleep(HEARTBEAT_INTERVAL).await;
                break;
            }
        }
        if let Some(first) = orders.read_from {
            self.extract = self.log.extract(fs, first).await;
        }
        let is_unreadable = orders.read_from.is_some() && self.extract.is_none();
        if is_unreadable || self.scrubbed.elapsed() > SCRUB_INTERVAL {
            self.log.scrub(fs).await;
            self.scrubbed = now();
        }
    }

    pub async fn run(mut self, fs: Rc<Ussfs>, mut calls: remote::Receiver<()>) {
        let mut is_idle = true;
        loop {
            if is_idle && self.log.summary().head.is_none() && calls.recv().await.is_none() {
                return;
            }
            // A retired disk cannot be read, and its missing records would prove nothing.
            if fs.vitals().failure().is_some() {
                return;
            }
            let was_joined = !self.asks_any;
            is_idle = match self.ask(&fs).await {
                Ok(orders) => {
                    let is_idle = orders.idle;
                    self.obey(&fs, orders).await;
                    self.post(&fs);
                    is_idle
                }
                Err(_) => !(self.asks_any && was_joined),
            };
            if is_idle {
                sleep(HEARTBEAT_INTERVAL / 4).await;
            }
        }
    }
}
