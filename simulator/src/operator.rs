//! The operator, on a host that never crashes but can be partitioned.

use std::{fmt::Debug, rc::Rc, time::Duration};

use cairn_client::{Client, Config};
use cairn_fabric::{Fabric, FabricNode};
use cairn_protocol::{
    control::{Call, MasterError},
    pb,
};
use cairn_reactor::{Handle, random, sim::Host, sleep};
use cairn_security::{Principal, Role};

use crate::{
    cluster::{self, Cluster},
    world::{Violation, World},
};

pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// An admin client, through which the simulator runs commands and reads the status.
#[derive(Clone)]
pub struct Operator {
    pub cluster: Rc<Cluster>,
    pub host: Host,
    pub client: Client,
    pub fabric: Fabric,
}

/// A token that makes a call idempotent.
pub fn token() -> u64 {
    random().max(1)
}

/// Retries `attempt` for as long as the masters are unreachable or the refusal is transient.
pub async fn retry<T>(
    what: &str,
    attempt: impl AsyncFn() -> Result<T, cairn_client::Error>,
) -> Result<T, Violation> {
    use cairn_client::Error::{MastersUnreachable, Refused};
    loop {
        match attempt().await.inspect_err(|error| tracing::debug!(what, %error, "refused")) {
            Ok(value) => return Ok(value),
            Err(MastersUnreachable(_)) => {}
            Err(Refused(error)) if error.is_transient() => {}
            Err(error) => return Err(Violation::Refusal(format!("{what}: {error}"))),
        }
        sleep(RETRY_PAUSE).await;
    }
}

impl Operator {
    /// Must be called on the simulation's supervisor.
    pub async fn join(cluster: &Rc<Cluster>) -> Self {
        let host = cluster.world.sim.host("supervisor");
        let admin = Principal::new(Role::Admin, "operator");
        let masters = cluster::join(&cluster.masters.handle_for(&host, &admin)).await;
        let fabrics =
            FabricNode::new(masters.cluster(), &[Handle::current()], cluster::client_fabric(admin));
        let client = Client::new(Config::new("operator"), masters);
        Self { cluster: cluster.clone(), host, client, fabric: fabrics.fabric(0) }
    }

    pub fn world(&self) -> &Rc<World> {
        &self.cluster.world
    }

    /// Calls the masters until they give a final answer.
    pub async fn ask<C: Call + Clone>(&self, call: C) -> Result<C::Reply, MasterError> {
        loop {
            match self.client.masters().call(call.clone()).await {
                Err(error) if error.is_transient() => {
                    tracing::debug!(%error, "asking the masters again");
                    sleep(RETRY_PAUSE).await;
                }
                result => return result,
            }
        }
    }

    /// Makes a call that the masters have no reason to refuse. A refusal is a violation.
    pub async fn require<C: Call + Clone + Debug>(&self, call: C) -> Result<C::Reply, Violation> {
        let refusal = |error| Violation::Refusal(format!("{call:?}: {error}"));
        self.ask(call.clone()).await.map_err(refusal)
    }

    pub async fn volume(&self, name: &str) -> Result<pb::VolumeInfo, Violation> {
        self.require(pb::GetVolume { name: name.to_owned() }).await
    }

    pub async fn status(&self) -> pb::Status {
        self.ask(pb::GetStatus {}).await.expect("the masters always give their status")
    }

    /// The masters may refuse, since the node may not have joined yet. The call is forced, so that
    /// drains that cannot finish are tested too.
    pub async fn set_mode(&self, node: &str, mode: pb::Mode) -> Result<(), MasterError> {
        let (node, mode) = (node.to_owned(), mode.into());
        let call = pb::SetNodeMode { node, mode, duration_s: 0, force: true };
        self.ask(call).await.map(drop)
    }

    pub async fn set_disk_mode(&self, disk: u64, mode: pb::Mode) -> Result<(), MasterError> {
        self.ask(pb::SetDiskMode { disk, mode: mode.into(), force: true }).await.map(drop)
    }
}
