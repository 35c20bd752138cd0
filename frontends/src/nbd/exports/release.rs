//! Detaches a volume that has no connection left.
//!
//! This needs no lock against a reconnect, which attaches under a newer epoch: the masters ignore a
//! late `Detach` of the older epoch.

use std::{cell::RefCell, rc::Rc, time::Duration};

use cairn_client::{Error, Volume};
use cairn_protocol::pb::VolumeUser;
use cairn_reactor::{Task, remote::oneshot, sleep, spawn};
use slab::Slab;

use crate::{nbd::saved::SavedGateway, process};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The volumes that are being detached.
#[derive(Clone, Default)]
pub struct Detaching(Rc<RefCell<Slab<Entry>>>);

struct Entry {
    volume: Volume,
    timed_out: Vec<VolumeUser>,
    /// Attaches a restored volume, in case it must stay attached.
    resuming: Option<Task<()>>,
    is_on_first_try: bool,
}

impl Detaching {
    /// Saves the volumes, since they may still be attached.
    pub fn save(&self, saved: &mut SavedGateway) {
        for (_, entry) in self.0.borrow_mut().iter_mut() {
            entry.resuming = None;
            saved.add_volume(&entry.volume, &entry.timed_out);
        }
    }

    /// Whether an export of `name` has just lost its last connection.
    pub(super) fn is_on_first_try(&self, name: &str) -> bool {
        self.0.borrow().iter().any(|(_, it)| it.is_on_first_try && it.volume.name() == name)
    }

    /// Detaches in the background and retries, since nothing else ends the attachment. `timed_out`
    /// are the clients whose connections timed out. The result is ready after the first try.
    pub(super) fn start(
        &self,
        volume: Volume,
        timed_out: Vec<VolumeUser>,
        resuming: Option<Task<()>>,
    ) -> oneshot::Receiver<()> {
        let (all, is_on_first_try) = (self.0.clone(), true);
        let entry = Entry {
            volume: volume.clone(),
            timed_out: timed_out.clone(),
            resuming,
            is_on_first_try,
        };
        let key = all.borrow_mut().insert(entry);
        let (tried, first_try) = oneshot::channel();
        spawn(async move {
            let try_detach = async || {
                if must_stay_attached(&volume, &timed_out).await? {
                    return Ok(false);
                }
                all.borrow_mut()[key].resuming = None;
                volume.detach().await.map(|()| true)
            };
            let mut outcome = try_detach().await;
            all.borrow_mut()[key].is_on_first_try = false;
            drop(tried);
            if outcome == Ok(false) {
                let volume = volume.name();
                tracing::info!(volume, "keeping a volume for a client to reconnect");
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
    if let Err(error) = volume.record_users().await.and(volume.refresh().await)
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
