//! Taking a backup, from a running leader or a stopped master's directory, and restoring one.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use cairn_metadata::Backup;
use cairn_protocol::{control::Code, pb};
use parking_lot::Mutex;

use crate::{Config, Error, codec::Peer, error::failure, node::MasterNode, store::offline};

const PIECE_BYTES: usize = 16 << 20;
const SNAPSHOT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Holds the backup that a client is fetching piece by piece, and its identifier.
#[derive(Default)]
pub struct BackupCache(Mutex<Option<(u64, Arc<Vec<u8>>)>>);

impl BackupCache {
    pub async fn get_piece(
        &self,
        node: &MasterNode,
        request: pb::GetBackup,
    ) -> Result<pb::BackupPiece, pb::Failure> {
        let (id, bytes) = if request.id == 0 {
            let taken = take_backup(node).await.ok_or_else(|| node.not_leader())?;
            self.0.lock().insert((fastrand::u64(1..), Arc::new(taken))).clone()
        } else {
            let kept = self.0.lock().clone().filter(|(id, _)| *id == request.id);
            let gone = "another backup was begun, or another master leads; run the command again";
            kept.ok_or_else(|| failure(Code::Stale, gone))?
        };
        let start = usize::try_from(request.offset_bytes).unwrap_or(usize::MAX).min(bytes.len());
        let end = bytes.len().min(start + PIECE_BYTES);
        if end == bytes.len() {
            self.0.lock().take_if(|(kept, _)| *kept == id);
        }
        let data = bytes[start..end].to_vec();
        Ok(pb::BackupPiece { id, total_bytes: bytes.len() as u64, data })
    }
}

/// Returns a backup of everything that was committed before the call. It uses a Raft snapshot,
/// since building one does not delay heartbeats.
async fn take_backup(node: &MasterNode) -> Option<Vec<u8>> {
    let committed = node.raft.ensure_linearizable().await.ok()?;
    let unix_s = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    while node.metrics.borrow().snapshot < committed {
        node.raft.trigger().snapshot().await.ok()?;
        tokio::time::sleep(SNAPSHOT_POLL_INTERVAL).await;
    }
    let image = node.raft.get_snapshot().await.ok()??.snapshot.into_inner();
    tokio::task::spawn_blocking(move || Backup::encode(image, unix_s)).await.ok()
}

/// A backup of all that a stopped master has logged, dated by the last change to its store.
pub fn back_up_directory(config: &Config) -> Result<Vec<u8>, Error> {
    let (state, unix_s) = offline::read_state(&config.directory, &config.name)
        .map_err(|cause| Error::store(config, cause))?;
    Ok(Backup::encode(state.snapshot(), unix_s))
}

/// Creates a store for a group of one master, with `backup`'s state. The directory must have no
/// store yet. The other listed masters join the group once they have all started.
pub fn restore_directory(config: &Config, address: String, backup: Backup) -> Result<(), Error> {
    offline::create_restored(&config.directory, Peer { name: config.name.clone(), address }, backup)
        .map_err(|cause| Error::store(config, cause))
}
