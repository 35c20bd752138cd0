//! Giving up a volume that has no connection left.
//!
//! That needs no lock against a reconnect, which attaches under a newer epoch: the masters ignore a
//! late `Detach` of the older one.

use std::{cell::RefCell, rc::Rc, time::Duration};

use cairn_client::{Error, SavedVolume, Volume};
use cairn_protocol::pb::VolumeUser;
use cairn_reactor::{remote::oneshot, sleep, spawn};
use slab::Slab;

use super::Slot;
use crate::{nbd::saved::TimedOutClient, process};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The volumes that are being given up.
#[derive(Clone, Default)]
pub struct Detaching(Rc<RefCell<Slab<Entry>>>);

/// With the clients that it is kept for.
type Entry = (Volume, Vec<VolumeUser>);

impl Detaching {
    pub fn save(&self) -> Vec<SavedVolume> {
        self.0.borrow().iter().map(|(_, (volume, _))| volume.save()).collect()
    }

    pub fn save_timed_out(&self) -> Vec<TimedOutClient> {
        let all = self.0.borrow();
        all.iter().flat_map(|(_, (volume, users))| TimedOutClient::all(volume, users)).collect()
    }

    /// Keeps trying in the background, since nothing else ends the attachment. `timed_out` are the
    /// clients whose connections ended for their silence. The result is ready after the first try.
    pub(super) fn start(
        &self,
        volume: Volume,
        slot: Rc<Slot>,
        timed_out: Vec<VolumeUser>,
    ) -> oneshot::Receiver<()> {
        let (all, key) =
            (self.0.clone(), self.0.borrow_mut().insert((volume.clone(), timed_out.clone())));
        let (tried, first_try) = oneshot::channel();
        slot.releasing.update(|count| count + 1);
        spawn(async move {
            let mut outcome = try_detach(&volume, &timed_out).await;
            slot.releasing.update(|count| count - 1);
            drop((slot, tried));
            if outcome == Ok(false) {
                tracing::info!(
                    volume = volume.name(),
                    "keeping a volume for a client to reconnect"
                );
            }
            while outcome != Ok(true) {
                if let Err(error) = outcome {
                    tracing::warn!(volume = volume.name(), %error, "cannot detach a volume");
                    if matches!(error, Error::Refused(refusal) if !refusal.is_transient()) {
                        break;
                    }
                }
                sleep(RETRY_INTERVAL).await;
                outcome = try_detach(&volume, &timed_out).await;
            }
            all.borrow_mut().remove(key);
        });
        first_try
    }
}

/// Returns false, and keeps the volume, while a client that did not end its own connection may
/// still run.
async fn try_detach(volume: &Volume, timed_out: &[VolumeUser]) -> Result<bool, Error> {
    if volume.is_attached() {
        let refreshed = async { volume.record_users().await.and(volume.refresh().await) };
        if let Err(error) = refreshed.await
            && error.is_transient()
        {
            return Err(error);
        }
        // These had the volume before the gateway was restarted.
        let is_awaited = |user: &VolumeUser| {
            !user.stale
                && user.attachment < volume.attachment().0
                && process::is_running(user) == Some(true)
        };
        let is_expected = volume.recorded_users().iter().any(is_awaited)
            || timed_out.iter().any(|user| process::is_running(user) != Some(false));
        if is_expected && volume.is_attached() {
            return Ok(false);
        }
    }
    volume.detach().await.map(|()| true)
}
