//! The masters: the production state machine and leader, on a model of Raft and of gRPC.

mod copies;
mod term;
mod transport;

use std::{
    cell::{Cell, RefCell},
    pin::pin,
    rc::Rc,
    time::Duration,
};

use cairn_metadata::{Leader, State};
use cairn_protocol::{
    ClusterId, Level,
    control::{Code, Masters},
    pb,
};
use cairn_reactor::{
    now, random, remote,
    sim::{Host, Process},
    sleep, spawn,
};
use cairn_security::{Principal, Role};
use futures_util::future::{join, select};

use self::{
    term::{SimConsensus, Term},
    transport::{CallAttempt, SimTransport},
};
use crate::{
    plan::millis,
    world::{Violation, World, new_rng},
};

/// How long a caller waits for a master that is silent.
const CALL_TIMEOUT: Duration = Duration::from_millis(700);
/// No call arrives later than this.
const LATENESS_MAX_MS: u64 = 2000;

type LeaderRc = Rc<Leader<SimConsensus>>;
/// A Raft snapshot, and the commands committed after it.
type RaftStore = (Vec<u8>, Vec<Vec<u8>>);

fn blank() -> RaftStore {
    (State::default().snapshot(), Vec::new())
}

/// The masters' Raft group, modelled as one process that runs one leader after another.
pub struct MasterGroup {
    world: Rc<World>,
    process: Process,
    inbox: remote::Sender<CallAttempt>,
    callers: RefCell<Vec<Host>>,
    leader: RefCell<Option<LeaderRc>>,
    /// A deposed leader, and a bit for each caller that still talks to it.
    stale: RefCell<Option<(LeaderRc, u64)>>,
    /// What the next leader starts from.
    stored: RefCell<RaftStore>,
    is_fresh: Cell<bool>,
    /// The ID of the real cluster, once the masters have lost their state.
    lost_cluster: Cell<Option<ClusterId>>,
    /// The masters have allocated a chunk at level 2, so the disks must hold an archive.
    pub has_archive: Cell<bool>,
    /// How many `disturb_calls` faults are active.
    unreliable: Cell<u32>,
    was_unreliable: Cell<bool>,
    copies: RefCell<copies::CopyCheck>,
}

impl MasterGroup {
    pub fn start(world: &Rc<World>) -> Rc<Self> {
        let (inbox, mut calls) = remote::channel(1 << 16);
        let group = Rc::new(Self {
            world: world.clone(),
            process: world.sim.host("masters").start("masters", 1),
            inbox,
            callers: RefCell::default(),
            leader: RefCell::default(),
            stale: RefCell::default(),
            stored: RefCell::new(blank()),
            is_fresh: Cell::new(false),
            lost_cluster: Cell::new(None),
            has_archive: Cell::new(false),
            unreliable: Cell::new(0),
            was_unreliable: Cell::new(false),
            copies: RefCell::default(),
        });
        group.elect();
        let server = group.clone();
        group.process.spawn(async move {
            while let Some(attempt) = calls.recv().await {
                spawn(server.clone().serve(attempt));
            }
        });
        group
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn host(&self) -> &Host {
        self.process.host()
    }

    /// A handle to the masters for the processes of `host`. Partitions of that host cut its calls.
    pub fn handle_for(&self, host: &Host, principal: &Principal) -> Masters {
        let mut callers = self.callers.borrow_mut();
        callers.push(host.clone());
        let (caller, principal) = (callers.len() - 1, principal.clone().into());
        Masters::new(SimTransport { caller, principal, inbox: self.inbox.clone() })
    }

    /// Whether this one of the plan's `MEMBERS` leads.
    pub fn leads(&self, member: usize) -> bool {
        self.leader.borrow().as_ref().is_some_and(|leader| leader.consensus().0.leader == member)
    }

    /// Whether a call may have taken effect after its caller had moved on.
    pub fn was_unreliable(&self) -> bool {
        self.was_unreliable.get()
    }

    /// A number that changes with each command that the current leader commits. It ignores the
    /// rotation of signing keys, which never stops.
    pub fn commands(&self) -> u64 {
        self.leader.borrow().as_ref().map_or(0, |leader| {
            let term = &leader.consensus().0;
            let trust = term.state.borrow().trust(pb::GetTrust { known_serial: u64::MAX });
            (term.applied.borrow().len() as u64).wrapping_sub(trust.serial)
        })
    }

    /// Leaves the masters without a leader for `gap`. For `stale_for`, the old leader goes on
    /// answering some callers from its old state.
    pub async fn change_leader(self: &Rc<Self>, gap: Duration, stale_for: Duration) {
        self.interrupt(gap, stale_for, |_| {}).await;
    }

    /// Like `change_leader`, but also applies `meanwhile` to the masters' store. Returns false if
    /// there was no leader.
    async fn interrupt(
        self: &Rc<Self>,
        gap: Duration,
        stale_for: Duration,
        meanwhile: impl FnOnce(&mut RaftStore),
    ) -> bool {
        let Some(old) = self.leader.take() else { return false };
        let term = old.consensus().0.clone();
        self.stored.borrow_mut().1.append(&mut term.applied.borrow_mut());
        let image = term.state.borrow().snapshot();
        let replayed = self.load_state().snapshot();
        assert!(replayed == image, "a follower's state differs from the leader's");
        if new_rng().bool() {
            self.stored.replace((image, Vec::new()));
        }
        self.stored.borrow_mut().1.extend(term.depose());
        self.is_fresh.set(term.is_fresh.get());
        meanwhile(&mut self.stored.borrow_mut());
        self.stale.replace(Some((old, random())));
        let end = async {
            sleep(stale_for).await;
            term.end();
        };
        let election = async {
            sleep(gap).await;
            self.elect();
        };
        join(end, election).await;
        true
    }

    /// Whether blank masters bootstrapped `cluster` after the real one was lost.
    pub fn is_interim(&self, cluster: ClusterId) -> bool {
        self.lost_cluster.get().is_some_and(|lost| lost != cluster)
    }

    /// Whether the masters have lost their state and not yet recovered it.
    pub fn is_blank(&self) -> bool {
        let leader = self.leader.borrow();
        let cluster = leader.as_ref().map(|leader| leader.consensus().0.state.borrow().cluster());
        self.is_interim(cluster.unwrap_or(ClusterId::NONE))
    }

    /// A copy of the masters' directories, or `None` if they are blank or the disks have no
    /// archive.
    pub fn copy_directories(&self) -> Option<RaftStore> {
        let leader = self.leader.borrow().clone()?;
        let state = leader.consensus().0.state.borrow();
        (self.has_archive.get() && !self.is_blank()).then(|| (state.snapshot(), Vec::new()))
    }

    /// Stops every master, and starts them again after `gap` with these directories or their own.
    pub async fn restart(self: &Rc<Self>, gap: Duration, directories: Option<RaftStore>) -> bool {
        let replace = |stored: &mut RaftStore| {
            self.is_fresh.set(false);
            if let Some(directories) = directories {
                *stored = directories;
            }
        };
        // A stale leader from an earlier fault stops too.
        self.stale.borrow().iter().for_each(|(leader, _)| leader.consensus().0.end());
        self.interrupt(gap, Duration::ZERO, replace).await
    }

    /// Restarts the masters of `cluster` with blank directories, unless the disks have no archive.
    pub async fn lose(self: &Rc<Self>, cluster: ClusterId, gap: Duration) -> Option<()> {
        self.has_archive.get().then_some(())?;
        self.lost_cluster.set(Some(cluster));
        self.restart(gap, Some(blank())).await.then_some(())
    }

    /// Whether the masters are blank, or have yet to check their state against the disks.
    pub fn is_recovering(&self) -> bool {
        let is_unchecked = |leader: &LeaderRc| !leader.consensus().0.is_fresh.get();
        self.is_blank() || self.leader.borrow().as_ref().is_some_and(is_unchecked)
    }

    /// Stops commits for `span`, without a change of leader.
    pub fn stall(&self, span: Duration) {
        if let Some(leader) = &*self.leader.borrow() {
            leader.consensus().0.stalled_until.set(now() + span);
        }
    }

    /// For `span`, some calls arrive after their retries, and some replies are late or lost.
    pub async fn disturb_calls(&self, span: Duration) {
        self.was_unreliable.set(true);
        self.unreliable.update(|count| count + 1);
        sleep(span).await;
        self.unreliable.update(|count| count - 1);
        sleep(Duration::from_millis(LATENESS_MAX_MS)).await;
    }

    fn load_state(&self) -> State {
        let (snapshot, commands) = &*self.stored.borrow();
        let mut state = State::from_snapshot(snapshot).expect("a readable snapshot");
        commands.iter().for_each(|command| drop(state.apply(command).expect("a readable command")));
        state
    }

    fn elect(self: &Rc<Self>) {
        let term = Rc::new(Term::new(self.world.clone(), self.load_state(), self.is_fresh.get()));
        let leader =
            Rc::new(Leader::new(SimConsensus(term.clone()), self.world.plan.masters.clone()));
        self.leader.replace(Some(leader.clone()));
        self.copies.borrow_mut().note_election();
        let group = Rc::downgrade(self);
        self.process.spawn(async move {
            let commit = async {
                term.commit().await;
                term.ended().await;
            };
            let (ended, commit, run) = (pin!(term.ended()), pin!(commit), pin!(leader.run()));
            select(select(ended, commit), run).await;
            // `Leader::run` returns after metadata recovery, and a new leader takes its place.
            if let Some(group) = group.upgrade().filter(|group| group.is_current(&leader)) {
                group.change_leader(millis(&mut new_rng(), 1..250), Duration::ZERO).await;
            }
        });
    }

    fn is_current(&self, leader: &LeaderRc) -> bool {
        self.leader.borrow().as_ref().is_some_and(|current| Rc::ptr_eq(current, leader))
    }

    async fn serve(self: Rc<Self>, CallAttempt { caller, principal, request, reply }: CallAttempt) {
        let (sim, host) = (&self.world.sim, self.callers.borrow()[caller].clone());
        if !sim.reaches(&host, self.host()) {
            return sleep(CALL_TIMEOUT).await;
        }
        let mut rng = new_rng();
        let fault = if self.unreliable.get() > 0 { rng.u8(..8) } else { u8::MAX };
        if fault == 0 {
            drop(reply);
            sleep(millis(&mut rng, 0..LATENESS_MAX_MS)).await;
            return drop(self.answer(caller, &principal, request).await);
        }
        let Some(answer) = self.answer(caller, &principal, request).await else { return };
        if fault <= 2 {
            sleep(CALL_TIMEOUT.mul_f64(rng.f64())).await;
        }
        if !sim.reaches(self.host(), &host) {
            sleep(CALL_TIMEOUT).await;
        } else if fault != 1 {
            drop(reply.send(answer));
        }
    }

    async fn answer(
        &self,
        caller: usize,
        principal: &Principal,
        request: pb::Request,
    ) -> Option<pb::Reply> {
        let stale = self.stale.borrow().clone().filter(|(leader, caller_mask)| {
            !leader.consensus().0.has_ended() && caller_mask >> (caller % 64) & 1 == 1
        });
        let leader = stale.map(|(leader, _)| leader).or_else(|| self.leader.borrow().clone())?;
        // A gateway that joined blank masters would rightly be told that its volume does not exist.
        let cluster = leader.consensus().0.state.borrow().cluster();
        if self.is_interim(cluster) && principal.role == Role::Client {
            return None;
        }
        let call = self.copies.borrow_mut().note_request(&request);
        let level = leader.consensus().0.state.borrow().level();
        let reply = leader.handle(principal, request).await;
        if matches!(&reply.body, Some(pb::reply::Body::SegmentUpdated(it)) if it.allocated.is_some())
        {
            self.has_archive.update(|has| has || level > Level::FIRST);
        }
        self.copies.borrow_mut().note_refusals(&leader.consensus().0.refused.take());
        if let Some(call) = call
            && self.is_current(&leader)
            && let Some(what) =
                self.copies.borrow_mut().check(call, &reply, &self.world.plan.masters)
        {
            self.world.fail(Violation::Data(what));
        }
        // The real transport also moves on from a master of another cluster.
        let redirects = matches!(&reply.body, Some(pb::reply::Body::Failure(failure))
            if matches!(failure.code(), Code::NotLeader | Code::WrongCluster));
        (!redirects && !leader.consensus().0.has_ended()).then_some(reply)
    }
}
