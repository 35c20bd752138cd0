//! The paths that a workload's requests take: a queue of the native client, or an NBD connection.

use std::{path::Path, rc::Rc};

use cairn_client::{Client, Error, Queue};
use cairn_fabric::FabricNode;
use cairn_protocol::control::Code;
use cairn_reactor::{Buf, sim::Process, sleep};
use futures_util::future::join_all;

use crate::{
    model::{Change, cells},
    nbd::{self, Connection},
    operator::{RETRY_PAUSE, retry},
    stats::Activity,
    world::{Violation, new_rng},
};

/// A path for requests, whose changes take effect in the order in which they began.
#[derive(Clone)]
pub enum IoPath {
    Native(Queue),
    Nbd(Rc<Connection>),
}

/// Attaches a volume, and returns a path for each thread, or `None` if another holds the volume.
pub async fn attach(
    process: &Process,
    client: Client,
    fabrics: FabricNode,
    name: &str,
) -> Result<Option<Vec<IoPath>>, Violation> {
    let (fabric, volume) = (fabrics.fabric(0), retry("open", || client.open(name)).await?);
    let attach = async || loop {
        match volume.attach(&fabric).await {
            Err(Error::InUse(_)) => return Ok(false),
            // Below level 2, the refusal lasts while an earlier process of this name runs.
            Err(Error::Refused(error)) if error.to_string().contains("another process") => {
                return Ok(false);
            }
            // A late duplicate of an earlier call has already ended this attachment.
            Err(Error::Detached) => {}
            Err(Error::Refused(error)) if error.code() == Some(Code::Stale) => {}
            result => return result.map(|()| true),
        }
        sleep(RETRY_PAUSE).await;
    };
    if !retry("attach", attach).await? {
        return Ok(None);
    }
    let mut paths = vec![IoPath::Native(volume.queue(&fabric))];
    if process.handles().len() > 1 {
        let queue = async move { volume.queue(&fabrics.fabric(1)) };
        paths.push(IoPath::Native(process.spawn_on(1, queue).await));
    }
    Ok(Some(paths))
}

/// Starts an NBD server, and opens a few connections to a volume at once. Returns `None` if a
/// refusal names a remedy: the volume is in use, or the client is stale.
pub async fn connect(
    process: &Process,
    client: Client,
    fabrics: FabricNode,
    name: &str,
    socket: &Path,
) -> Option<Vec<IoPath>> {
    const LASTING: [&str; 3] = ["is attached to", "another process", "readmit"];
    nbd::serve(process, client, fabrics, socket).await;
    let open = async |_| loop {
        match Connection::open(socket, name).await {
            Ok(connection) => return Some(IoPath::Nbd(connection)),
            Err(refusal) if LASTING.iter().any(|words| refusal.contains(words)) => return None,
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    };
    join_all((0..new_rng().u8(1..=3)).map(open)).await.into_iter().collect()
}

impl IoPath {
    pub fn is_attached(&self) -> bool {
        match self {
            Self::Native(queue) => queue.volume().is_attached(),
            Self::Nbd(connection) => connection.is_attached(),
        }
    }

    pub async fn read(&self, span: (u64, u64)) -> Result<Buf, Error> {
        match self {
            Self::Native(queue) => Ok(queue.read(span.0, span.1).await?.into_contiguous()),
            Self::Nbd(connection) => connection.call(Activity::Read, span, Buf::default()).await,
        }
    }

    pub async fn change(
        &self,
        kind: Activity,
        change: &Change,
        span: (u64, u64),
    ) -> Result<(), Error> {
        let (offset_bytes, length_bytes) = span;
        let data = match kind {
            Activity::Write => cells::payload(change.began, change.cells.clone()),
            _ => Buf::default(),
        };
        match (self, kind) {
            (Self::Nbd(connection), _) => connection.call(kind, span, data).await.map(drop),
            (Self::Native(queue), Activity::Write) => queue.write(offset_bytes, data).await,
            (Self::Native(queue), Activity::Zero) => queue.zero(offset_bytes, length_bytes).await,
            (Self::Native(queue), _) => queue.trim(offset_bytes, length_bytes).await,
        }
    }

    pub async fn close(&self, is_orderly: bool) {
        if let Self::Nbd(connection) = self {
            connection.close(is_orderly).await;
        }
    }
}
