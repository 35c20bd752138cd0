//! The listening sockets of the roles that run on the reactors, all of which thread 0 holds.

use std::{net::SocketAddr, os::fd::OwnedFd, path::PathBuf};

use anyhow::{Context, Result};
use cairn_fabric::FabricNode;
use cairn_frontends::nbd::{Acceptor, Gateway, SuspendedGateway};
use cairn_reactor::net::Listener;
use tokio::sync::oneshot;

use crate::config::{FabricPort, GatewayRole};

/// Removes the socket's file when it is dropped, which a reload never does.
pub struct SocketFile(pub PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        std::fs::remove_file(&self.0).ok();
    }
}

/// A gateway's listeners, as descriptors or as [`Listener`]s, each with its address.
pub struct Listeners<T> {
    pub tcp: Option<(SocketAddr, T)>,
    pub unix: Option<(SocketFile, T)>,
}

/// What a reload passes on.
#[derive(Default)]
pub struct GatewaySockets {
    pub listeners: Listeners<OwnedFd>,
    pub connections: SuspendedGateway,
}

impl<T> Default for Listeners<T> {
    fn default() -> Self {
        Self { tcp: None, unix: None }
    }
}

impl Listeners<OwnedFd> {
    /// Closes the inherited listeners that `role` no longer configures, to free their addresses.
    pub fn close_unconfigured(&mut self, role: Option<&GatewayRole>) {
        let (listen, socket) =
            role.map_or((None, None), |role| (role.listen, role.socket.as_ref()));
        self.tcp.take_if(|(address, _)| listen != Some(*address));
        self.unix.take_if(|(SocketFile(path), _)| socket != Some(path) || !path.exists());
    }
}

impl Listeners<Listener> {
    /// Binds what has not been inherited.
    fn bind(role: &GatewayRole, Listeners { tcp, unix }: Listeners<OwnedFd>) -> Result<Self> {
        let tcp = match (tcp, role.listen) {
            (Some((address, socket)), _) => Some((address, Listener::from_descriptor(socket)?)),
            (None, Some(address)) => {
                Some((address, Listener::bind_tcp(address).context("`gateway.listen`")?))
            }
            (None, None) => None,
        };
        let unix = match (unix, &role.socket) {
            (Some((file, socket)), _) => Some((file, Listener::from_descriptor(socket)?)),
            (None, Some(path)) => {
                let listener = Listener::bind_unix(path).context("`gateway.socket`")?;
                Some((SocketFile(path.clone()), listener))
            }
            (None, None) => None,
        };
        // A new socket is private, and an inherited one has the previous configuration's rights.
        if let Some((SocketFile(path), _)) = &unix {
            role.socket_access.apply(path).context("`gateway.socket_owner`")?;
        }
        Ok(Self { tcp, unix })
    }
}

async fn stop_accepting<A>(listener: Option<(A, Acceptor)>) -> Option<(A, OwnedFd)> {
    let (address, acceptor) = listener?;
    let socket = acceptor.stop().await.into_descriptor();
    let socket = socket.inspect_err(|error| tracing::warn!(%error, "cannot save a listener"));
    Some((address, socket.ok()?))
}

/// The fabric's and the gateway's listeners, bound but not yet accepting.
pub struct Sockets {
    fabric: Option<(Listener, FabricPort)>,
    nbd: Listeners<Listener>,
}

impl Sockets {
    pub fn bind(
        port: Option<FabricPort>,
        gateway: Option<GatewayRole>,
        inherited: Listeners<OwnedFd>,
    ) -> Result<Self> {
        let nbd = gateway.map(|role| Listeners::bind(&role, inherited)).transpose()?;
        let bind = |port: FabricPort| Listener::bind_tcp(port.listen).map(|it| (it, port));
        let fabric = port.map(bind).transpose().context("`listen`")?;
        Ok(Self { fabric, nbd: nbd.unwrap_or_default() })
    }

    /// Accepts connections from when the roles have started until a reload suspends the gateway.
    pub async fn serve(
        self,
        started: oneshot::Receiver<(FabricNode, Option<Gateway>)>,
        suspend: oneshot::Receiver<oneshot::Sender<GatewaySockets>>,
    ) {
        let Ok((node, gateway)) = started.await else { return };
        if let Some((listener, port)) = self.fabric {
            node.listen(listener, port.advertise);
        }
        let Some(gateway) = gateway else { return };
        let tcp = self.nbd.tcp.map(|(address, listener)| (address, gateway.listen(listener)));
        let unix = self.nbd.unix.map(|(file, listener)| (file, gateway.listen(listener)));
        let Ok(reply) = suspend.await else { return };
        let (tcp, unix) = (stop_accepting(tcp).await, stop_accepting(unix).await);
        let connections = gateway.suspend().await.unwrap_or_default();
        reply.send(GatewaySockets { listeners: Listeners { tcp, unix }, connections }).ok();
    }
}
