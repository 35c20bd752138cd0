//! Reload: the old program suspends and saves every connection, and the new one restores them.

use std::{io, os::fd::OwnedFd, rc::Rc};

use cairn_reactor::remote::oneshot;

use super::{Desk, HANDSHAKE_TASKS_MAX, Seat, Served};
use crate::nbd::{
    Suspended,
    exports::Export,
    line::Parcel,
    peer::Extensions,
    request::Terms,
    saved::{Phase, SavedConnection, SavedTransmission},
    transmission::Backlog,
};

impl Desk {
    /// Never returns. No connection is served afterwards, and no saved volume is detached.
    pub(super) async fn suspend(&self, reply: oneshot::Sender<Suspended>) {
        // A handshake may have to wait for TLS or the masters. Other connections go on meanwhile.
        self.handshakes.borrow().values().for_each(|(_, interrupt)| interrupt.raise());
        while self.handshake_tasks.available() < HANDSHAKE_TASKS_MAX {
            self.handshake_ended.notified().await;
        }
        let handshakes = self.suspended_handshakes.take().into_iter();
        let mut connections: Vec<_> =
            handshakes.map(|(parcel, state)| (parcel, Phase::Handshake(state))).collect();

        let (mut exports, mut stopping) = (Vec::new(), Vec::new());
        for Served { export, terms, suspend } in self.served.take().into_values() {
            let known = exports.iter().position(|other| Rc::ptr_eq(other, &export));
            let volume = known.unwrap_or(exports.len()).try_into().expect("a few hundred");
            exports.extend(known.is_none().then_some(export));
            let (report, state) = oneshot::channel();
            drop(suspend.send(report));
            stopping.push((volume, terms, state));
        }
        for (volume, terms, state) in stopping {
            if let Ok((parcel, backlog)) = state.await {
                let state = SavedTransmission { volume, terms, backlog };
                connections.push((parcel, Phase::Transmission(state)));
            }
        }

        let mut suspended = Suspended::default();
        suspended.state.volumes = exports.iter().map(|export| export.save()).collect();
        suspended.state.volumes.extend(self.exports.save_detaching());
        suspended.state.timed_out = self.exports.save_timed_out(&exports);
        for (parcel, phase) in connections {
            match parcel.save() {
                Ok((stream, socket)) => {
                    suspended
                        .state
                        .connections
                        .push(SavedConnection { stream, phase: Some(phase) });
                    suspended.sockets.push(socket);
                }
                Err(error) => tracing::warn!(%error, "cannot save an NBD connection"),
            }
        }
        drop(reply.send(suspended));
        // Keep `exports` alive, so that a connection's end does not detach its volume.
        std::future::pending().await
    }

    pub(super) async fn restore(self: &Rc<Self>, Suspended { state, sockets }: Suspended) {
        let restore = |saved| {
            let export = self.exports.restore(saved);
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
        let parcel = Parcel::restore(saved.stream, socket)?;
        match saved.phase.ok_or_else(|| io::Error::other("it is in an unknown phase"))? {
            Phase::Handshake(state) => {
                let (reader, _) = parcel.attach(0);
                self.start_handshake(reader, Some(state)).await;
            }
            Phase::Transmission(SavedTransmission { volume, terms, backlog }) => {
                let export = exports.get(volume as usize).cloned().flatten();
                let export = export.ok_or_else(|| io::Error::other("its export is missing"))?;
                let Terms { structured, allocation, .. } = terms;
                let extensions = Extensions { structured, allocation };
                let peer = self.identify(parcel.stream(), parcel.client(), extensions).await;
                if parcel.client().is_none() && !self.admits_plaintext(&parcel.stream().attach()) {
                    export.keep_for(peer.user);
                    return Err(io::Error::other("it has no TLS, which is now required"));
                }
                let counted = parcel.client().and_then(|it| self.census.enter(it.id, usize::MAX));
                let member = export.join(peer);
                let seat =
                    Seat { export, member, _counted: counted, _permit: self.seats.try_acquire(1) };
                self.dispatch(parcel, Backlog::restore(backlog)?, seat, terms);
            }
        }
        Ok(())
    }
}
