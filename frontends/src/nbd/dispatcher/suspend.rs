//! Reload: the old program suspends and saves every connection, and the new one restores them.

use std::{io, os::fd::OwnedFd, rc::Rc};

use cairn_reactor::remote::oneshot;

use super::{ActiveConnection, Dispatcher, HANDSHAKE_TASKS_MAX};
use crate::nbd::{
    exports::Export,
    saved::{Phase, SavedConnection, SavedGateway, SavedTransmission, SuspendedGateway},
    stream::DetachedConnection,
    transmission::Backlog,
};

impl Dispatcher {
    /// Never returns. No connection is served afterwards, and no saved volume is detached.
    pub(super) async fn suspend(&self, reply: oneshot::Sender<SuspendedGateway>) {
        // A handshake may have to wait for TLS or the masters. Other connections go on meanwhile.
        self.handshakes.borrow().values().for_each(|(_, interrupt)| interrupt.raise());
        let _all_ended = self.handshake_tasks.acquire(HANDSHAKE_TASKS_MAX).await;
        let handshakes = self.suspended_handshakes.take().into_iter();
        let mut connections: Vec<_> =
            handshakes.map(|(detached, state)| (detached, Phase::Handshake(state))).collect();

        let (mut exports, mut stopping) = (Vec::new(), Vec::new());
        for ActiveConnection { export, params, suspend } in self.active.take().into_values() {
            let known = exports.iter().position(|other| Rc::ptr_eq(other, &export));
            let volume = known.unwrap_or(exports.len()).try_into().expect("a few hundred");
            exports.extend(known.is_none().then_some(export));
            let (report, state) = oneshot::channel();
            drop(suspend.send(report));
            stopping.push((volume, params, state));
        }
        for (volume, params, state) in stopping {
            if let Ok((detached, backlog)) = state.await {
                let state = SavedTransmission { volume, params, backlog };
                connections.push((detached, Phase::Transmission(state)));
            }
        }

        let (mut state, mut sockets) = (SavedGateway::default(), Vec::new());
        exports.iter().for_each(|export| export.save(&mut state));
        self.admission.exports.detaching.save(&mut state);
        for (detached, phase) in connections {
            match detached.save() {
                Ok((stream, socket)) => {
                    state.connections.push(SavedConnection { stream, phase: Some(phase) });
                    sockets.push(socket);
                }
                Err(error) => tracing::warn!(%error, "cannot save an NBD connection"),
            }
        }
        drop(reply.send(SuspendedGateway { state, sockets }));
        // Keep `exports` alive, so that a connection's end does not detach its volume.
        std::future::pending().await
    }

    pub(super) async fn restore(self: &Rc<Self>, suspended: SuspendedGateway) {
        let SuspendedGateway { state, sockets } = suspended;
        let restore = |saved| {
            let export = self.admission.exports.restore(saved);
            export.inspect_err(|error| tracing::warn!(%error, "cannot restore an export")).ok()
        };
        let exports: Vec<_> = state.volumes.iter().map(restore).collect();
        exports.iter().flatten().for_each(|export| export.restore_timed_out(&state.timed_out));
        for (connection, socket) in state.connections.into_iter().zip(sockets) {
            if let Err(error) = self.restore_connection(connection, socket, &exports).await {
                tracing::warn!(%error, "cannot restore an NBD connection");
            }
        }
        for export in exports.into_iter().flatten() {
            export.start_release();
        }
    }

    async fn restore_connection(
        self: &Rc<Self>,
        saved: SavedConnection,
        socket: OwnedFd,
        exports: &[Option<Rc<Export>>],
    ) -> io::Result<()> {
        let detached = DetachedConnection::restore(saved.stream, socket)?;
        match saved.phase.ok_or_else(|| io::Error::other("it is in an unknown phase"))? {
            Phase::Handshake(state) => {
                let (reader, _) = detached.attach(0);
                self.start_handshake(reader, Some(state)).await;
            }
            Phase::Transmission(SavedTransmission { volume, params, backlog }) => {
                let export = exports.get(volume as usize).cloned().flatten();
                let export = export.ok_or_else(|| io::Error::other("its export is missing"))?;
                let permit = self.admission.readmit(&detached, export, params).await?;
                self.dispatch(detached, Backlog::restore(backlog)?, permit);
            }
        }
        Ok(())
    }
}
