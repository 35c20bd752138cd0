//! The lowest layer of a leader: reads the committed state, proposes commands, and keeps time.

use std::{cell::Cell, pin::pin, time::Duration};

use cairn_protocol::{ClusterId, Level};
use futures_util::future::{Either, select};
use tokio::sync::{Notify, futures::Notified};

use crate::{
    Consensus, Member, NotLeader, Settings, State,
    failure::ApiResult,
    state::{level::stored_level, receipts::Issued},
    stored::{self, COMMAND, Event, command::Action, service_change::Change},
};

/// How often a waiting request checks its condition.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Whether a leader answers requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The state may be behind the archive.
    Checking,
    Serving,
    /// The state is being replaced, and another leader will serve it.
    Ended,
}

/// Undoes a change to soft state, even if the request that made it is dropped.
pub struct Undo<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

pub fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A leader's access to its [`Consensus`]. It commits only while the leader serves.
pub struct Committer<C> {
    consensus: C,
    pub settings: Settings,
    /// Wakes the calls that wait for something to send. Each commit and change of phase does that.
    pub long_polls: Notify,
    phase: Cell<Phase>,
    phase_changed: Notify,
    listening_since: Cell<Duration>,
}

impl<C: Consensus> Committer<C> {
    pub fn new(consensus: C, mut settings: Settings) -> Self {
        settings.min_copies = settings.min_copies.clamp(2, 3);
        let (long_polls, phase_changed) = <_>::default();
        let (phase, listening_since) = (Cell::new(Phase::Checking), Cell::default());
        Self { consensus, settings, long_polls, phase, phase_changed, listening_since }
    }

    pub fn consensus(&self) -> &C {
        &self.consensus
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        self.consensus.read(read)
    }

    pub fn members(&self) -> Vec<Member> {
        self.consensus.members()
    }

    pub fn is_master(&self, name: &str) -> bool {
        self.members().iter().any(|member| member.name == name)
    }

    pub fn now(&self) -> Duration {
        self.consensus.now()
    }

    pub fn unix_ms(&self) -> u64 {
        millis(self.consensus.unix_time())
    }

    pub fn unix_s(&self) -> u64 {
        self.consensus.unix_time().as_secs()
    }

    pub async fn sleep(&self, duration: Duration) {
        self.consensus.sleep(duration).await;
    }

    /// Sleeps to the next multiple of the tick, so that all background loops share one wake-up.
    pub async fn next_tick(&self) {
        let tick = self.settings.tick;
        let past_ns = self.now().as_nanos() % tick.as_nanos();
        let past = Duration::from_nanos(past_ns.try_into().expect("less than a tick"));
        self.sleep(tick - past).await;
    }

    /// Returns whether `woken` completed before the deadline.
    pub async fn wait(&self, woken: impl Future<Output = ()>, deadline: Duration) -> bool {
        let left = deadline.saturating_sub(self.now());
        !left.is_zero()
            && matches!(select(pin!(woken), pin!(self.sleep(left))).await, Either::Left(_))
    }

    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn phase_changed(&self) -> Notified<'_> {
        self.phase_changed.notified()
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.phase_changed.notify_waiters();
        self.long_polls.notify_waiters();
    }

    /// Runs `work`, or cancels it and returns `None` if the masters stop serving first.
    pub async fn while_serving<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let halted = async {
            while self.phase() == Phase::Serving {
                self.phase_changed().await;
            }
        };
        match select(pin!(halted), pin!(work)).await {
            Either::Left(_) => None,
            Either::Right((result, _)) => Some(result),
        }
    }

    /// Nodes could not rely on reaching this leader before then, so their silence does not count.
    pub fn listening_since(&self) -> Duration {
        self.listening_since.get()
    }

    pub fn restart_clocks(&self) {
        self.listening_since.set(self.now());
    }

    /// Awaits a call that needs a quorum. Nodes leave a leader without a quorum to look for
    /// another, so their silence during a failed or slow call does not count.
    async fn with_quorum<T>(
        &self,
        wait: impl Future<Output = Result<T, NotLeader>>,
    ) -> ApiResult<T> {
        let began = self.now();
        let result = wait.await;
        if result.is_err() || self.now() > began + self.settings.blockserver_dead_after / 2 {
            self.restart_clocks();
        }
        Ok(result?)
    }

    /// A linearizable read barrier: see [`Consensus::confirm_leadership`].
    pub async fn confirm(&self) -> ApiResult<()> {
        self.with_quorum(self.consensus.confirm_leadership()).await
    }

    /// Waits until the state includes all earlier terms, and the cluster has its identifier.
    pub async fn bootstrap(&self) -> ApiResult<()> {
        self.confirm().await?;
        if self.read(State::cluster) == ClusterId::NONE {
            let cluster = self.consensus.random().max(1);
            let own = self.members().into_iter().find(|member| member.leads);
            let newest = own.and_then(|own| own.release).map_or(Level::FIRST, |it| it.levels().max);
            let command = stored::Bootstrap { cluster, level: stored_level(newest) };
            self.propose(0, Action::Bootstrap(command)).await?;
        }
        Ok(())
    }

    pub async fn commit(&self, action: Action) -> ApiResult<Issued> {
        self.commit_once(0, action).await
    }

    /// A command whose `token` is not 0 takes effect once, however often it is committed.
    pub async fn commit_once(&self, token: u64, action: Action) -> ApiResult<Issued> {
        if self.phase() != Phase::Serving {
            return Err(NotLeader::default().into());
        }
        self.propose(token, action).await
    }

    /// Commits in any phase. Only the commands that lead to serving may use this.
    pub async fn propose(&self, token: u64, action: Action) -> ApiResult<Issued> {
        tracing::trace!(?action, "proposing");
        let level = action.new_level().unwrap_or_else(|| self.read(State::level));
        let command = COMMAND.encode(level, [stored::Command { token, action: Some(action) }]);
        let outcome = self.with_quorum(self.consensus.propose(command)).await?;
        self.long_polls.notify_waiters();
        outcome.0
    }

    pub async fn change_service(&self, token: u64, change: Change) -> ApiResult<()> {
        let command = stored::ServiceChange { unix_ms: self.unix_ms(), change: Some(change) };
        self.commit_once(token, Action::ServiceChange(command)).await.map(drop)
    }

    pub async fn record(&self, events: Vec<Event>) -> ApiResult<()> {
        if events.is_empty() {
            return Ok(());
        }
        self.change_service(0, Change::Record(stored::service_change::Events { events })).await
    }

    /// `value`, or below level 2 the default, which leaves the field out of a command.
    pub fn at_level_2<T: Default>(&self, value: T) -> T {
        if self.read(State::level) > Level::FIRST { value } else { T::default() }
    }

    /// About how many chunks a command that runs in steps may visit. 0 means all.
    pub fn step(&self) -> u32 {
        self.at_level_2(self.settings.step_chunks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        failure::Code,
        tests::{
            cluster::poll,
            fixture::{Fixture, at_once},
        },
    };

    #[test]
    fn only_a_serving_leader_commits() {
        let Fixture { committer, .. } = &Fixture::new(0, 0);
        let scrub = || at_once(committer.commit(Action::BeginScrub(stored::BeginScrub {})));
        assert_eq!(scrub(), Ok(1));
        for phase in [Phase::Checking, Phase::Ended] {
            committer.enter(phase);
            assert_eq!(scrub().unwrap_err().code(), Code::NotLeader);
        }
        assert_eq!(committer.read(|state| state.cluster.scrubs_begun), 1);
    }

    #[test]
    fn work_is_cancelled_when_the_leader_stops_serving() {
        let Fixture { committer, .. } = &Fixture::new(0, 0);
        let mut work = pin!(committer.while_serving(std::future::pending::<()>()));
        assert!(poll(work.as_mut()).is_pending());
        committer.enter(Phase::Checking);
        assert_eq!(at_once(work), None);
    }

    #[test]
    fn silence_does_not_count_until_a_quorum_was_last_missed() {
        let fixture = Fixture::new(0, 0);
        for (is_deposed, since_ms) in [(false, 0), (true, 200), (false, 200)] {
            fixture.run_ms(100);
            fixture.log.deposed.set(is_deposed);
            assert_eq!(at_once(fixture.committer.confirm()).is_err(), is_deposed);
            assert_eq!(millis(fixture.committer.listening_since()), since_ms);
        }
    }
}
