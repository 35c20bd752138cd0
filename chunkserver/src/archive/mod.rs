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

use self::log::ArchiveLog;
use crate::Error;
use crate::node::Node;

/// How often the records are read again. The leader replaces what has been damaged.
const SCRUB_INTERVAL: Duration = Duration::from_secs(3600);

/// Keeps one disk's archive log in step with the leader.
pub(crate) struct ArchiveSync {
    node: Arc<Node>,
    path: PathBuf,
    cluster: ClusterId,
    log: ArchiveLog,
    scrubbed_at: Instant,
    term: u64,
    /// Report to the masters of any cluster: this cluster's do not answer, and blank ones may have
    /// replaced them.
    any_cluster: bool,
    extract: Option<pb::ArchiveExtract>,
}

impl ArchiveSync {
    pub async fn load(
        node: &Arc<Node>,
        fs: &Ussfs,
        path: &Path,
        cluster: ClusterId,
    ) -> Result<Self, Error> {
        let log = ArchiveLog::load(fs, cluster).await;
        let log =
            log.map_err(|frame::UnknownVersion(it)| Error::ArchiveVersion(path.into(), it))?;
        Ok(Self {
            node: node.clone(),
            path: path.into(),
            cluster,
            log,
            scrubbed_at: now(),
            term: 0,
            any_cluster: false,
            extract: None,
        })
    }

    /// Reserves space for the log to grow, and puts its state in the next heartbeats.
    pub fn publish(&self, fs: &Ussfs) {
        let reserved_bytes = self.log.reserved_bytes(fs);
        fs.set_reserved_space(reserved_bytes);
        self.node.heartbeat.update_archive(fs.id(), self.log.summary().known, reserved_bytes);
    }

    /// Reports the log's state, and waits for the leader's directives.
    pub async fn send_report(&mut self, fs: &Ussfs) -> Result<pb::ArchiveDirectives, MasterError> {
        let report = pb::SyncArchive {
            node: self.node.config.name.clone(),
            disk: fs.id().0,
            path: self.path.to_string_lossy().into_owned(),
            cluster: self.cluster.0,
            revision: fs.status().revision(),
            awaits_admission: self.node.heartbeat.awaits_admission(fs.id()),
            term: self.term,
            summary: Some(self.log.summary()),
            damaged: self.log.is_damaged(),
            wants_snapshot: self.log.wants_snapshot(fs),
            extract: self.extract.take(),
        };
        let result = match self.any_cluster {
            true => self.node.masters.unjoined().call(report).await,
            false => self.node.masters.call(report).await,
        };
        match &result {
            Ok(directives) => self.any_cluster &= !directives.idle,
            Err(error) => {
                self.any_cluster = matches!(error.code(), None | Some(Code::WrongCluster))
            }
        }
        result
    }

    pub async fn apply(&mut self, fs: &Ussfs, directives: pb::ArchiveDirectives) {
        self.term = directives.term;
        for record in directives.store {
            if let Err(error) = self.log.append(fs, record).await {
                tracing::debug!(disk = %fs.id(), %error, "cannot store the masters' archive");
                sleep(HEARTBEAT_INTERVAL).await;
                break;
            }
        }
        if let Some(first) = directives.read_from {
            self.extract = self.log.extract(fs, first).await;
        }
        let is_unreadable = directives.read_from.is_some() && self.extract.is_none();
        if is_unreadable || self.scrubbed_at.elapsed() > SCRUB_INTERVAL {
            self.log.scrub(fs).await;
            self.scrubbed_at = now();
        }
    }

    pub async fn run(mut self, fs: Rc<Ussfs>, mut wakeups: remote::Receiver<()>) {
        let mut is_idle = true;
        loop {
            if is_idle && self.log.summary().head.is_none() && wakeups.recv().await.is_none() {
                return;
            }
            // A retired disk cannot be read, and its missing records would prove nothing.
            if fs.status().failure().is_some() {
                return;
            }
            let was_joined = !self.any_cluster;
            is_idle = match self.send_report(&fs).await {
                Ok(directives) => {
                    let is_idle = directives.idle;
                    self.apply(&fs, directives).await;
                    self.publish(&fs);
                    is_idle
                }
                Err(_) => !(self.any_cluster && was_joined),
            };
            if is_idle {
                sleep(HEARTBEAT_INTERVAL / 4).await;
            }
        }
    }
}
