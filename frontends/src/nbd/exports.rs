//! The volumes that the gateway has attached, each shared by all of its connections.
//!
//! Giving one up needs no lock against a reconnect. That attaches under a newer epoch, and the
//! masters ignore a late `Detach` of the older one.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_client::{Client, Error, SavedVolume, Volume};
use cairn_fabric::Fabric;
use cairn_reactor::{
    JoinHandle, Task,
    net::DetachedStream,
    now, sleep, spawn,
    sync::{Mutex, Notify},
    timeout, timeout_at,
};
use slab::Slab;

/// How long a connection to an attached volume waits for news of it, before it does without.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a closing connection waits for its volume to be free.
const DETACH_WAIT: Duration = Duration::from_secs(1);

/// Why a client cannot have an export.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error(transparent)]
    Client(#[from] Error),
    #[error("there is no default export; name a volume, as in nbd+unix:///NAME?socket=PATH")]
    Unnamed,
    #[error("the cluster did not answer for the volume in time; see `cairn status`")]
    TimedOut,
    #[error("the gateway has reached its limit of {0} connections; close some")]
    Crowded(usize),
    #[error("{0} has half of the gateway's connections already; close some")]
    Greedy(String),
    #[error("{0} does not give access to that volume")]
    Denied(String),
    #[error("{0}")]
    Outdated(String),
}

pub struct Exports {
    client: Client,
    fabric: Fabric,
    slots: RefCell<BTreeMap<String, Weak<Slot>>>,
    detaching: Detaching,
}

/// The volumes that are being given up.
#[derive(Clone, Default)]
struct Detaching(Rc<RefCell<Slab<Volume>>>);

/// A name that is in use, or about to be.
#[derive(Default)]
struct Slot {
    attaching: Mutex<()>,
    export: RefCell<Weak<Export>>,
}

/// An attached volume or an open snapshot. Every reference is given back to [`Export::release`].
pub struct Export {
    pub volume: Volume,
    _slot: Rc<Slot>,
    detaching: Detaching,
    /// Readies a restored volume, so that an idle client does not need the masters later.
    resuming: Cell<Option<Task<()>>>,
    /// Connections that have ended with changes unfinished.
    settling: Cell<usize>,
    settled: Notify,
    /// Connections that may still take requests. One that waits for memory reads nothing, and so
    /// does not see its own end.
    reading: RefCell<Vec<Rc<DetachedStream>>>,
}

impl Exports {
    pub fn new(client: Client, fabric: Fabric) -> Self {
        Self { client, fabric, slots: RefCell::default(), detaching: Detaching::default() }
    }

    pub async fn list(&self) -> Result<Vec<String>, Unavailable> {
        Ok(self.client.list().await?)
    }

    /// Looks at an export without attaching it.
    pub async fn inspect(&self, name: &str) -> Result<Volume, Unavailable> {
        let Some(export) = self.slot(name)?.current(&self.fabric).await else {
            return Ok(self.client.open(name).await?);
        };
        let volume = export.volume.clone();
        export.release().await;
        Ok(volume)
    }

    /// Joins the export's other connections, or attaches it. This must not be cancelled.
    pub async fn acquire(&self, name: &str) -> Result<Rc<Export>, Unavailable> {
        let (slot, deadline) = (self.slot(name)?, now() + ATTACH_TIMEOUT);
        let export = match slot.current(&self.fabric).await {
            Some(export) => export,
            None => {
                let _turn = timeout_at(deadline, slot.attaching.lock())
                    .await
                    .map_err(|_| Unavailable::TimedOut)?;
                if let Some(export) = slot.attached() {
                    return Ok(export);
                }
                let volume = self.client.open(name).await?;
                if !volume.is_read_only() {
                    let attached =
                        timeout_at(deadline, volume.attach_or_stand_by(&self.fabric)).await;
                    if !matches!(attached, Ok(Ok(()))) {
                        self.detaching.start(volume.clone());
                    }
                    attached.map_err(|_| Unavailable::TimedOut)??;
                }
                let export = self.export(volume, slot.clone());
                slot.export.replace(Rc::downgrade(&export));
                export
            }
        };
        // This may be a client that lost its connection and is about to repeat its writes and go
        // on. The originals must not land after that.
        while export.settling.get() > 0 || export.reading.borrow().iter().any(|s| s.has_hung_up()) {
            if timeout_at(deadline, export.settled.notified()).await.is_err() {
                export.release().await;
                return Err(Unavailable::TimedOut);
            }
        }
        Ok(export)
    }

    /// Opens an export for one client that may only read it, and attaches nothing.
    pub async fn open(&self, name: &str) -> Result<Rc<Export>, Unavailable> {
        let slot = self.slot(name)?;
        Ok(self.export(self.client.open(name).await?, slot))
    }

    /// Takes over an export of the program before this one.
    pub fn restore(&self, saved: &SavedVolume) -> Result<Rc<Export>, Unavailable> {
        let volume = self.client.restore(saved)?;
        let slot = self.slot(volume.name())?;
        let export = self.export(volume.clone(), slot.clone());
        if volume.is_standing_by() || volume.is_attached() {
            slot.export.replace(Rc::downgrade(&export));
        }
        let fabric = self.fabric.clone();
        let resuming = spawn(async move { volume.resume(&fabric).await });
        export.resuming.set(Some(resuming.abort_on_drop()));
        Ok(export)
    }

    /// The volumes that have no user, and may still be attached.
    pub fn save_detaching(&self) -> Vec<SavedVolume> {
        self.detaching.0.borrow().iter().map(|(_, volume)| volume.save()).collect()
    }

    fn export(&self, volume: Volume, slot: Rc<Slot>) -> Rc<Export> {
        let (resuming, settling, settled, reading) = Default::default();
        let detaching = self.detaching.clone();
        Rc::new(Export { volume, _slot: slot, detaching, resuming, settling, settled, reading })
    }

    fn slot(&self, name: &str) -> Result<Rc<Slot>, Unavailable> {
        if name.is_empty() {
            return Err(Unavailable::Unnamed);
        }
        let mut slots = self.slots.borrow_mut();
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = slots.get(name).and_then(Weak::upgrade).unwrap_or_default();
        slots.insert(name.to_owned(), Rc::downgrade(&slot));
        Ok(slot)
    }
}

impl Slot {
    fn attached(&self) -> Option<Rc<Export>> {
        self.export.borrow().upgrade().filter(|export| export.is_usable())
    }

    /// The attachment, unless the masters say that it has ended or its volume is gone.
    async fn current(&self, fabric: &Fabric) -> Option<Rc<Export>> {
        let export = self.attached()?;
        let refresh = async {
            export.volume.resume(fabric).await;
            export.volume.refresh().await
        };
        let _ = timeout(REFRESH_TIMEOUT, refresh).await;
        if export.is_usable() {
            return Some(export);
        }
        export.release().await;
        None
    }
}

impl Export {
    fn is_usable(&self) -> bool {
        self.volume.is_resuming() || self.volume.is_standing_by() || self.volume.is_attached()
    }

    /// Its connections must have been suspended.
    pub fn save(&self) -> SavedVolume {
        self.resuming.take();
        self.volume.save()
    }

    /// Keeps new connections waiting from when `stream` ends until `settled` is ready.
    pub async fn follow(&self, stream: DetachedStream, hung_up: impl Future, settled: impl Future) {
        let stream = Rc::new(stream);
        self.reading.borrow_mut().push(stream.clone());
        hung_up.await;
        self.reading.borrow_mut().retain(|other| !Rc::ptr_eq(other, &stream));
        self.settling.update(|count| count + 1);
        settled.await;
        self.settling.update(|count| count - 1);
        self.settled.notify_all();
    }

    /// Detaches the volume if this was its last user.
    pub async fn release(self: Rc<Self>) {
        if let Some(detached) = self.start_release() {
            let _ = timeout(DETACH_WAIT, detached).await;
        }
    }

    /// [`Self::release`], without the wait.
    pub fn start_release(self: Rc<Self>) -> Option<JoinHandle<()>> {
        Rc::into_inner(self).map(|export| export.detaching.start(export.volume))
    }
}

impl Detaching {
    /// Keeps trying in the background, since the gateway's heartbeat keeps the attachment alive.
    fn start(&self, volume: Volume) -> JoinHandle<()> {
        let (all, key) = (self.0.clone(), self.0.borrow_mut().insert(volume.clone()));
        spawn(async move {
            while let Err(error) = volume.detach().await {
                tracing::warn!(volume = volume.name(), %error, "cannot detach a volume");
                if matches!(error, Error::Refused(refusal) if !refusal.is_transient()) {
                    break;
                }
                sleep(Duration::from_secs(1)).await;
            }
            all.borrow_mut().remove(key);
        })
    }
}
