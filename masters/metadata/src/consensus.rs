//! What a leader needs from the replicated log and from its surroundings.

use std::{future::Future, net::SocketAddr, time::Duration};

use cairn_protocol::pb;

use crate::{Outcome, State};

/// This master no longer leads in the term that its [`crate::Leader`] was made for, or cannot reach
/// a quorum. A proposal that ends this way may still be committed.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("this master is not the leader")]
pub struct NotLeader {
    /// What goes into `Failure.leader`; empty if unknown.
    pub leader: String,
}

/// One of the master group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub address: String,
    /// It has answered the leader lately. The leader itself is up.
    pub up: bool,
    /// For how long it has not, if it is up.
    pub silence: Duration,
    /// It is this master, the leader.
    pub leads: bool,
    /// What it ran when it last answered, if it has.
    pub release: Option<pb::Release>,
    /// What is known to be wrong with it, each in words that follow its name.
    pub problems: Vec<String>,
    /// For how long it knew of no serving leader before this one, if that was longer than an
    /// election. The largest number means that it had never known of one.
    pub leaderless_ms: u64,
}

/// A replicated log with a [`State`] applied to it, for one term of leadership, on one thread.
///
/// `propose` and `confirm_leadership` must fail once that term has ended, even if the same master
/// leads again: a leader's soft state is valid only while no other has led.
pub trait Consensus {
    /// Runs `read` on the applied state. It may call any other synchronous method but `read`.
    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T;

    /// Commits a command, and yields what [`State::apply`] made of it. By then `read` shows it.
    /// A command that fails is either committed before any that is proposed later, or never.
    fn propose(&self, command: Vec<u8>) -> impl Future<Output = Result<Outcome, NotLeader>>;

    /// A linearizable read barrier: this master led at some moment after the call, and `read` shows
    /// everything that was committed before the call, in earlier terms too.
    fn confirm_leadership(&self) -> impl Future<Output = Result<(), NotLeader>>;

    /// Monotonic time, from any origin.
    fn now(&self) -> Duration;

    /// Time since 1970. It only dates things, and may jump.
    fn unix_time(&self) -> Duration;

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()>;

    fn random(&self) -> u64;

    /// Random bytes that are fit for a key.
    fn secret(&self) -> [u8; 32];

    /// The voting members of the master group.
    fn members(&self) -> Vec<Member>;

    /// Whether this master has lately served, or kept up with a leader that did. Its state then
    /// cannot have been set back behind the disks', as that of one which has just started may.
    fn is_vouched_for(&self) -> bool;

    /// Says whether this leader's state is known to be the latest, for followers and later terms.
    fn vouch(&self, is_latest: bool);

    /// Opens a TCP connection and closes it again. Yields whether it was refused, as it is where
    /// nothing listens. It may take minutes.
    fn is_refused_at(&self, address: SocketAddr) -> impl Future<Output = bool>;

    /// Does long work without holding up the thread.
    fn offload<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T>;
}
