//! Detaches a volume that has no connection left.
//!
//! This needs no lock against a reconnect, which attaches under a newer epoch: the masters ignore a
//! late `Detach` of the older epoch.

use std::{cell::RefCell, rc::Rc, time::Duration};

use cairn_client::{Error, SavedVolume, Volume};
use cairn_protocol::pb::VolumeUser;
use cairn_reactor::{Task, remote::oneshot, sleep, spawn};
use slab::Slab;

use super::NameSlot;
use crate::{nbd::saved::TimedOutClient, process};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The volumes that are being detached.
#[derive(Clone, Default)]
pub struct Detaching(Rc<RefCell<Slab<Entry>>>);

struct Entry {
    volume: Volume,
    timed_out: Vec<VolumeUser>,
    /// Attaches a restored volume, in case it must stay attached.
    resuming: Option<Task<()>>,
}

impl Detaching {
    pub fn save(&self) -> Vec<SavedVolume> {
        let save = |(_, entry): (_, &mut Entry)| {
            entry.resuming = None;
            entry.volume.save()
        };
        self.0.borrow_mut().iter_mut().map(save).collect()
    }

    pub fn save_timed_out(&self) -> Vec<TimedOutClient> {
        let all = self.0.borrow();
        all.iter().flat_map(|(_, it)| TimedOutClient::all(&it.volume, &it.timed_out)).collect()
    }

    /// Detaches in the background and retries, since nothing else ends the attachment. `timed_out`
    /// are the clients whose connections timed out. The result is ready after the first try.
    pub(super) fn start(
        &self,
        volume: Volume,
        slot: Rc<NameSlot>,
        timed_out: Vec<VolumeUser>,
        resuming: Option<Task<()>>,
    ) -> oneshot::Receiver<()> {
        let entry = Entry { volume: volume.clone(), timed_out: timed_out.clone(), resuming };
        let (all, key) = (self.0.clone(), self.0.borrow_mut().insert(entry));
        let (tried, first_try) = oneshot::channel();
        slot.releasing.update(|count| count + 1);
        spawn(async move {
            let try_detach = async || {
                if must_stay_attached(&volume, &timed_out).await? {
                    return Ok(false);
                }
                all.borrow_mut()[key].resuming = None;
                volume.detach().await.map(|()| true)
            };
            let mut outcome = try_detach().await;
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
                outcome = try_detach().await;
            }
            all.borrow_mut().remove(key);
        });
        first_try
    }
}

/// Whether a client that did not close its own connection may still be running.
async fn must_stay_attached(volume: &Volume, timed_out: &[VolumeUser]) -> Result<bool, Error> {
    let is_held = || volume.is_attached() || volume.is_resuming();
    if !is_held() {
        return Ok(false);
    }
    let refreshed = async { volume.record_users().await.and(volume.refresh().await) };
    if let Err(error) = refreshed.await
        && error.is_transient()
    {
        return Err(error);
    }
    // Such users had the volume before the gateway was restarted.
    let is_awaited = |user: &VolumeUser| {
        !user.stale
            && user.attachment < volume.attachment().0
            && process::is_running(user) == Some(true)
    };
    let is_expected = volume.recorded_users().iter().any(is_awaited)
        || timed_out.iter().any(|user| process::is_running(user) != Some(false));
    Ok(is_expected && is_held())
}
