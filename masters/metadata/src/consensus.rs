//! What a leader needs from the replicated log and from its surroundings.

use std::{future::Future, net::SocketAddr, time::Duration};

use cairn_protocol::pb;

use crate::{
    Outcome, State,
    failure::{Code, failure},
};

/// This master no longer leads in the term that its [`crate::Leader`] was made for, or cannot reach
/// a quorum. A proposal that ends this way may still be committed.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("this master is not the leader")]
pub struct NotLeader {
    /// What goes into `Failure.leader`; empty if unknown.
    pub leader: String,
}

impl From<NotLeader> for pb::Failure {
    fn from(error: NotLeader) -> Self {
        Self { leader: error.leader.clone(), ..failure(Code::NotLeader, error) }
    }
}

/// A member of the master group, as the leader sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub address: String,
    /// The member has answered the leader recently. Always true of the leader itself.
    pub up: bool,
    /// The time since its last answer, if it is up.
    pub silence: Duration,
    /// The member is this master, the leader.
    pub leads: bool,
    /// The release that it ran when it last answered, if it ever has.
    pub release: Option<pb::Release>,
    /// Its known problems, each worded to follow its name in a sentence.
    pub problems: Vec<String>,
    /// For how long it knew of no serving leader before this one, if that was longer than an
    /// election. The largest number means that it had never known of one.
    pub leaderless_ms: u64,
}

/// A replicated log with a [`State`] applied to it, for one term of leadership, on one thread.
///
/// `propose` and `confirm_leadership` must fail once that term has ended, even if the same master
/// leads again: a leader's soft state is valid only while no other master has led.
pub trait Consensus {
    /// Runs `read` on the applied state. It may call any other synchronous method but `read`.
    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T;

    /// Commits a command, and returns the outcome of [`State::apply`]. By then `read` shows it. A
    /// failed proposal is committed either before any later proposal, or never.
    fn propose(&self, command: Vec<u8>) -> impl Future<Output = Result<Outcome, NotLeader>>;

    /// A linearizable read barrier: this master led at some moment after the call, and `read` shows
    /// everything that was committed before the call, in earlier terms too.
    fn confirm_leadership(&self) -> impl Future<Output = Result<(), NotLeader>>;

    /// Monotonic time, from any origin.
    fn now(&self) -> Duration;

    /// Time since 1970. It is used only for timestamps, and may jump.
    fn unix_time(&self) -> Duration;

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()>;

    fn random(&self) -> u64;

    /// Random bytes from a secure source, for a key.
    fn secret(&self) -> [u8; 32];

    /// The voting members of the master group.
    fn members(&self) -> Vec<Member>;

    /// Whether this master has recently served, or kept up with a leader that did. Its state then
    /// cannot be older than the archive, whereas the state of a newly started master can.
    fn is_fresh(&self) -> bool;

    /// Records whether this leader's state is known to be the latest, for followers and later
    /// terms.
    fn set_fresh(&self, is_latest: bool);

    /// Opens a TCP connection and closes it again. Returns whether the connection was refused,
    /// which means that nothing listens there. This may take minutes.
    fn is_refused_at(&self, address: SocketAddr) -> impl Future<Output = bool>;

    /// Runs long work without blocking the leader's thread.
    fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T>;
}
