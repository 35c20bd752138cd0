//! A volume's capabilities: keeping them fresh, and showing them to a BlockServer that asks.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use cairn_fabric::CallError;
use cairn_protocol::{
    Endpoint,
    control::{Code, MasterError},
    pb,
    wire::{self, Capability, ShowCapabilities, right},
};
use cairn_reactor::{Buf, spawn};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Error, Queue, attachment::FlagGuard, route::lock, volume::Shared};

/// No longer than a request waits before it asks whether its segment has moved.
const SHOW_TIMEOUT: Duration = Duration::from_millis(500);

/// The capabilities that the client holds for one volume.
#[derive(Default)]
pub(crate) struct Capabilities {
    /// For writing and then for reading, the newest and the one before. A BlockServer may not have
    /// heard of the newest key yet, and I/O must not depend on its reaching the masters.
    held: Mutex<[[Option<Capability>; 2]; 2]>,
    renewing: AtomicBool,
}

impl Capabilities {
    pub fn learn(&self, bytes: &[u8]) {
        let Ok(new) = Capability::read_from_bytes(bytes) else { return };
        let rank = |it: Capability| (it.claims.attachment, it.claims.key);
        let mut held = lock(&self.held);
        let [newest, before] = &mut held[usize::from(new.claims.rights & right::WRITE == 0)];
        if newest.is_none_or(|newest| rank(newest) < rank(new)) {
            *before = newest.replace(new);
        }
    }

    fn for_writing(&self) -> Option<wire::Claims> {
        lock(&self.held)[0][0].map(|capability| capability.claims)
    }

    fn newest_key(&self) -> Option<u64> {
        lock(&self.held).iter().flatten().flatten().map(|held| held.claims.key).max()
    }

    fn to_show(&self) -> Buf {
        let held: Vec<_> = lock(&self.held).iter().flatten().flatten().copied().collect();
        Buf::copy_from(held.as_bytes())
    }
}

impl Shared {
    /// Does nothing while another task is renewing.
    async fn renew_capability(&self) -> Result<(), MasterError> {
        let own = &self.capabilities;
        if own.renewing.swap(true, SeqCst) {
            return Ok(());
        }
        let _guard = FlagGuard(&own.renewing);
        let attachment = own.for_writing().map_or(0, |claims| claims.attachment.0);
        let call = pb::Authorize { volume: self.id.0, attachment, id: self.client.id() };
        let reply = self.client.masters().call(call);
        let capability = reply.await?.capability;
        own.learn(&capability);
        let rights = Capability::read_from_bytes(&capability).map(|it| it.claims.rights);
        if attachment != 0 && rights.is_ok_and(|rights| rights & right::WRITE == 0) {
            // The attachment has ended, or the credential was replaced by a read-only one.
            self.end(cairn_protocol::Epoch(attachment));
        }
        Ok(())
    }

    /// Renews ahead of need, so that no I/O waits for the masters when a key is retired.
    pub fn renew_if_outdated(self: &Arc<Self>, signing_key: u64) {
        if self.capabilities.newest_key().is_some_and(|key| key < signing_key) {
            let shared = self.clone();
            spawn(async move { shared.renew_capability().await.ok() });
        }
    }
}

impl Queue {
    /// Shows the capabilities after an `Unauthorized` refusal, and returns whether to retry at
    /// once. `again` means that showing them did not help last time.
    pub(crate) async fn show_capabilities(&self, to: Endpoint, again: bool) -> Result<bool, Error> {
        let shared = &self.volume().0;
        let body = shared.capabilities.to_show().into();
        match self.0.fabric.call(to, &ShowCapabilities::default(), body, SHOW_TIMEOUT).await {
            Ok(_) if !again => return Ok(true),
            Ok(_) => {}
            Err(CallError::Refused(refusal)) if refusal.code == wire::Code::Unauthorized => {}
            Err(_) => return Ok(false),
        }
        match shared.renew_capability().await {
            Err(error) if error.code() == Some(Code::Denied) => Err(error.into()),
            Err(error) if error.code() == Some(Code::NotFound) => Err(shared.mark_deleted()),
            _ => Ok(false),
        }
    }
}
