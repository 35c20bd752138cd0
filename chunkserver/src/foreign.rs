//! Disks that belong to a different cluster from the masters'. That is a configuration mistake,
//! unless the masters have lost their directories and begun an empty cluster.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use cairn_protocol::control::{Code, HEARTBEAT_INTERVAL, Masters};
use cairn_protocol::{ClusterId, pb};
use cairn_reactor::sleep;
use cairn_ussfs::{MountError, MountFailure, OfflineDisk, Options, Ussfs};

use crate::Error;
use crate::archive::ArchiveSync;
use crate::node::Node;

/// The other cluster, if that is why a disk was not mounted.
pub(crate) fn cluster_of(error: &MountError) -> Option<ClusterId> {
    match error {
        MountError::Failed { failure: MountFailure::OtherCluster { found, .. }, .. } => {
            Some(*found)
        }
        _ => None,
    }
}

/// Waits until the masters answer. If they have superseded this process, it is restarted meanwhile.
async fn hello(masters: &Masters) -> pb::HelloReply {
    loop {
        match masters.call(pb::Hello {}).await {
            Ok(reply) => return reply,
            Err(error) if error.is_transient() || error.code() == Some(Code::Superseded) => {
                sleep(HEARTBEAT_INTERVAL).await;
            }
            Err(_) => return pb::HelloReply::default(),
        }
    }
}

/// Asks as a new node and as a member, since the masters that this process joined may be lost too.
async fn are_masters_blank(masters: &Masters) -> bool {
    hello(&masters.unjoined()).await.blank || hello(masters).await.blank
}

/// Mounts a disk. A disk that joined blank masters before their metadata recovery holds nothing,
/// and is formatted again.
pub(crate) async fn mount(
    masters: &Masters,
    path: &Path,
    cluster: ClusterId,
    options: Options,
) -> Result<Ussfs, MountError> {
    let result = Ussfs::mount(path, cluster, options).await;
    let Some(found) = result.as_ref().err().and_then(cluster_of) else { return result };
    if !hello(&masters.unjoined()).await.superseded.contains(&found.0) {
        return result;
    }
    tracing::info!(
        ?path,
        "formatting an empty disk that had joined the masters before their recovery"
    );
    OfflineDisk::open_when_free(path).await?.format(options.extent_bytes).await?;
    Ussfs::mount(path, cluster, options).await
}

/// Offers a disk's archive for as long as the masters are blank, and then fails with `refusal`.
/// Nothing is written to the disk until the operator has started metadata recovery from it.
pub(crate) async fn offer_archive(
    node: &Arc<Node>,
    path: &Path,
    refusal: MountError,
) -> Result<Infallible, Error> {
    let (masters, options) = (&node.masters, node.config.mount_options(path));
    let contents = match are_masters_blank(masters).await {
        true => OfflineDisk::open_when_free(path).await?.read().await.ok().flatten(),
        false => return Err(refusal.into()),
    };
    // Only a cluster that gives out revisions has an archive.
    let contents = contents.filter(|it| it.revision() > 0 || !it.fs().list_reserved().is_empty());
    let Some((contents, cluster)) = contents.zip(cluster_of(&refusal)) else {
        tracing::error!(
            ?path,
            "the masters are blank, and a disk of another cluster has no archive; if they have lost \
             their directories, see `cairn metadata restore`"
        );
        return Err(refusal.into());
    };
    tracing::warn!(
        ?path,
        %cluster,
        "the masters are blank, and a disk belongs to another cluster; if they have lost their \
         directories, run `cairn metadata recover`"
    );
    let mut sync = ArchiveSync::load(node, contents.fs(), path, cluster).await?;
    if sync_archive(node, &mut sync, contents.fs(), false).await {
        drop(contents);
        let fs = Ussfs::mount(path, cluster, options).await?;
        let mut sync = ArchiveSync::load(node, &fs, path, cluster).await?;
        sync_archive(node, &mut sync, &fs, true).await;
    }
    Err(refusal.into())
}

/// Returns false once the masters are no longer blank, or true if it must write but may not.
async fn sync_archive(node: &Node, sync: &mut ArchiveSync, fs: &Ussfs, may_write: bool) -> bool {
    loop {
        match sync.send_report(fs).await {
            Ok(directives) if !directives.store.is_empty() && !may_write => return true,
            Ok(directives) if !directives.idle => sync.apply(fs, directives).await,
            _ if are_masters_blank(&node.masters).await => sleep(HEARTBEAT_INTERVAL).await,
            _ => return false,
        }
    }
}
