//! One host's use of a volume: its connections, and which of their clients may reconnect.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_client::Volume;
use cairn_fabric::Fabric;
use cairn_protocol::{pb::VolumeUser, users::LOCAL_HOST_PREFIX};
use cairn_reactor::{
    Task,
    net::DetachedStream,
    remote::oneshot,
    sleep, spawn,
    sync::{Mutex, Notify},
    timeout,
};
use slab::Slab;

use super::release::Detaching;
use crate::{
    nbd::{
        peer::{CloseReason, Peer},
        saved::{SavedGateway, TimedOutClient},
    },
    process,
};

/// How long a connection to an attached volume waits for the masters before it goes on without
/// them.
pub(super) const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a closing connection waits for its volume to be detached.
const DETACH_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long, a process that only sets a connection up, such as `nbd-client`, has exited.
const HAND_OFF_DELAY: Duration = Duration::from_secs(1);

/// The state that all exports of one volume or snapshot name share.
#[derive(Default)]
pub(super) struct NameSlot {
    pub attaching: Mutex<()>,
    /// By host. At most one is attached. The others stand by, or have lost their attachment.
    pub exports: RefCell<BTreeMap<String, Weak<Export>>>,
    /// The connections that may change the volume.
    members: RefCell<Slab<Member>>,
}

/// A connection that may change the volume.
#[derive(Clone)]
struct Member {
    peer: Peer,
    export: Weak<Export>,
    /// Whether the masters knew its client before this connection.
    has_returned: bool,
}

/// A connection's reference to its export. It must end in [`Membership::leave`].
pub struct Membership {
    pub export: Rc<Export>,
    /// Its key among the name's members, if it may change the volume.
    key: Option<usize>,
}

/// An attached volume or an open snapshot. Every reference must end in [`Export::release`].
pub struct Export {
    pub volume: Volume,
    pub(super) slot: Rc<NameSlot>,
    detaching: Detaching,
    /// Attaches a restored volume right away, so that an idle client does not need the masters
    /// later.
    pub(super) resuming: Cell<Option<Task<()>>>,
    /// Connections that have ended with changes unfinished.
    draining: Cell<usize>,
    pub(super) drained: Notify,
    /// Connections that may still take requests. A connection that waits for memory does not read,
    /// so it cannot see that its peer has closed.
    reading: RefCell<Vec<Rc<DetachedStream>>>,
    /// Clients whose connections timed out, and that have not reconnected.
    timed_out: RefCell<Vec<VolumeUser>>,
    /// Whether a client that is known only by its host may reconnect. Another program on that host,
    /// such as `qemu-img info`, counts as that client only once it writes.
    is_host_away: Cell<bool>,
}

impl NameSlot {
    /// The export of a `wanted` host. An attached export is preferred to one that stands by.
    pub fn usable(&self, wanted: impl Fn(&str) -> bool) -> Option<Rc<Export>> {
        let mut exports = self.exports.borrow_mut();
        exports.retain(|_, export| export.strong_count() > 0);
        let exports = exports.iter().filter(|(host, _)| wanted(host));
        let usable = exports.filter_map(|(_, it)| it.upgrade()).filter(|it| it.is_usable());
        usable.min_by_key(|export| export.volume.is_standing_by())
    }

    /// Like [`Self::usable`], but first asks the masters whether the attachment or the volume is
    /// gone.
    pub async fn current(
        &self,
        fabric: &Fabric,
        wanted: impl Fn(&str) -> bool,
    ) -> Option<Rc<Export>> {
        let export = self.usable(wanted)?;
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

    /// Whether a client has closed a connection that has yet to leave.
    pub fn has_closed_member(&self) -> bool {
        self.members.borrow().iter().any(|(_, member)| member.peer.stream.has_hung_up())
    }

    /// Finds a stale user that `user` may be. Also removes the volume's users that cannot
    /// reconnect.
    pub fn find_stale_user(&self, volume: &Volume, user: &VolumeUser) -> Option<VolumeUser> {
        // A process that still has its connection is opening another, and is not reconnecting.
        let is_connected = |(_, Member { peer, .. }): (_, &Member)| {
            peer.user.is(user) && !peer.user.stale && !peer.stream.has_hung_up()
        };
        let is_extra_connection = user.pid != 0 && self.members.borrow().iter().any(is_connected);
        let is_local = |old: &VolumeUser| {
            old.host == user.host && old.host.starts_with(LOCAL_HOST_PREFIX) && old.pid != 0
        };
        let mut found = None;
        for old in volume.recorded_users() {
            // A local process that cannot be seen is from before a reboot.
            let has_ended = process::is_running(&old).map_or(is_local(&old), |runs| !runs);
            if has_ended || (old.stale && is_extra_connection && old.is(user)) {
                volume.remove_user(&old);
            } else if old.stale && old.may_be(user) {
                found = Some(old);
            }
        }
        found
    }
}

impl Export {
    pub(super) fn new(volume: Volume, slot: Rc<NameSlot>, detaching: Detaching) -> Rc<Self> {
        let (resuming, draining, drained, reading, timed_out, is_host_away) = Default::default();
        Rc::new(Self {
            volume,
            slot,
            detaching,
            resuming,
            draining,
            drained,
            reading,
            timed_out,
            is_host_away,
        })
    }

    /// Sets `is_host_away` from the masters' records. Call it before any connection joins.
    pub(super) fn note_host_away(&self, host: &str) {
        let users = self.volume.recorded_users();
        self.is_host_away.set(users.iter().any(|user| user.pid == 0 && user.host == host));
    }

    /// Whether a closed connection still has changes in flight.
    pub(super) fn is_draining(&self) -> bool {
        self.draining.get() > 0 || self.reading.borrow().iter().any(|stream| stream.has_hung_up())
    }

    fn is_usable(&self) -> bool {
        self.volume.is_resuming() || self.volume.is_standing_by() || self.volume.is_attached()
    }

    /// The export's connections must have been suspended.
    pub fn save(&self, saved: &mut SavedGateway) {
        self.resuming.take();
        saved.add_volume(&self.volume, &self.timed_out.borrow());
    }

    pub fn restore_timed_out(&self, saved: &[TimedOutClient]) {
        let own = saved.iter().filter(|it| it.volume == self.volume.id().0);
        self.timed_out.borrow_mut().extend(own.map(|it| it.user.clone()));
    }

    /// Keeps the volume attached for a client that the gateway has disconnected or timed out.
    pub fn keep_attached_for(&self, user: VolumeUser) {
        self.timed_out.borrow_mut().push(user);
    }

    /// Counts a connection's client among the volume's users.
    pub fn join(self: Rc<Self>, peer: Peer) -> Membership {
        if self.volume.is_read_only() {
            return self.into();
        }
        let has_returned = self.volume.recorded_users().iter().any(|old| old.is(&peer.user));
        self.timed_out.borrow_mut().retain(|other| !other.is(&peer.user));
        self.volume.add_user(&peer.user);
        let member = Member { peer, export: Rc::downgrade(&self), has_returned };
        let key = self.slot.members.borrow_mut().insert(member);
        Membership { export: self, key: Some(key) }
    }

    /// Makes new connections wait from when `stream` closes until `drained` is ready. Returns the
    /// output of `hung_up`.
    pub async fn track_connection<T>(
        &self,
        stream: DetachedStream,
        hung_up: impl Future<Output = T>,
        drained: impl Future,
    ) -> T {
        let stream = Rc::new(stream);
        self.reading.borrow_mut().push(stream.clone());
        let close_reason = hung_up.await;
        self.reading.borrow_mut().retain(|other| !Rc::ptr_eq(other, &stream));
        self.draining.update(|count| count + 1);
        drained.await;
        self.draining.update(|count| count - 1);
        self.drained.notify_all();
        close_reason
    }

    /// Detaches the volume if this was its last user.
    pub async fn release(self: Rc<Self>) {
        if let Some(detached) = self.start_release() {
            let _ = timeout(DETACH_TIMEOUT, detached).await;
        }
    }

    /// [`Self::release`], without the wait.
    pub fn start_release(self: Rc<Self>) -> Option<oneshot::Receiver<()>> {
        let Self { volume, detaching, timed_out, resuming, .. } = Rc::into_inner(self)?;
        Some(detaching.start(volume, timed_out.into_inner(), resuming.into_inner()))
    }
}

/// A connection that may only read is not among the name's members.
impl From<Rc<Export>> for Membership {
    fn from(export: Rc<Export>) -> Self {
        Self { export, key: None }
    }
}

impl Membership {
    /// Records that the connection has changed the volume.
    pub fn note_written(&self) {
        if self.key.is_some_and(|key| self.export.slot.members.borrow()[key].peer.user.pid == 0) {
            self.export.is_host_away.set(false);
        }
    }

    /// `nbd-client` gives its connection to the kernel and exits, and reconnects from another
    /// process. This task detects that, and from then on identifies the client only by its host.
    pub fn watch_process(&self) -> Task<()> {
        let (export, key) = (Rc::downgrade(&self.export), self.key);
        let watch = async move {
            sleep(HAND_OFF_DELAY).await;
            let Some((export, key)) = export.upgrade().zip(key) else { return };
            let Peer { user, stream, reconnects } = &mut export.slot.members.borrow_mut()[key].peer;
            if process::is_running(user) == Some(false) && !user.stale && !stream.has_hung_up() {
                export.volume.remove_user(user);
                *user = process::volume_user(std::mem::take(&mut user.host), None);
                export.volume.add_user(user);
                *reconnects = true;
            }
        };
        spawn(watch).abort_on_drop()
    }

    /// Removes the connection from the export, and detaches the volume if it was the last.
    pub async fn leave(self, close_reason: CloseReason) {
        let Self { export, key } = self;
        let Some(key) = key else { return export.release().await };
        let Member { peer: Peer { user, reconnects, .. }, has_returned, .. } =
            export.slot.members.borrow()[key].clone();
        let is_done = match close_reason {
            CloseReason::Disconnected => true,
            CloseReason::Unused => !has_returned,
            CloseReason::TimedOut => false,
            CloseReason::Closed if reconnects => false,
            CloseReason::Closed if user.pid != 0 => true,
            // The client may have given up on a broken network, and its close may arrive only after
            // the network is back and the volume has been detached by force.
            CloseReason::Closed => {
                let _ = timeout(REFRESH_TIMEOUT, export.volume.refresh()).await;
                export.is_usable()
            }
        };
        export.slot.members.borrow_mut().remove(key);
        if user.pid == 0 && !is_done && close_reason != CloseReason::Unused {
            export.is_host_away.set(true);
        }
        let is_same = |(_, other): (_, &Member)| {
            other.peer.user.is(&user) && other.export.as_ptr() == Rc::as_ptr(&export)
        };
        if !export.slot.members.borrow().iter().any(is_same) {
            if is_done && !(user.pid == 0 && export.is_host_away.get()) {
                export.volume.remove_user(&user);
            } else if close_reason == CloseReason::TimedOut {
                export.keep_attached_for(user);
            }
        }
        if Rc::strong_count(&export) > 1 {
            let _ = timeout(REFRESH_TIMEOUT, export.volume.record_users()).await;
        }
        export.release().await;
    }
}
