//! A model of one Raft term: the [`Consensus`] that a production [`cairn_metadata::Leader`] runs
//! on.

use std::{
    cell::{Cell, RefCell},
    io::ErrorKind,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use cairn_metadata::{Consensus, Member, NotLeader, Outcome, State};
use cairn_reactor::{
    Instant,
    net::Stream,
    now, random, sleep, sleep_until,
    sync::{Notify, oneshot},
};

use crate::{
    plan::MEMBERS,
    release::Target,
    world::{Violation, World, new_rng},
};

/// How long a leader that has lost its followers still believes that they are up.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(1);
const UNIX_ORIGIN: Duration = Duration::from_secs(1 << 30);
/// Every 3 s the wall clock jumps by this much: forward, back, back and forward again.
const CLOCK_JUMP: Duration = Duration::from_secs(600);

/// A command, or none for a read barrier.
type Proposal = (Option<Vec<u8>>, oneshot::Sender<Outcome>);

/// One leader's term, with its state machine and the proposals that are not yet committed.
pub struct Term {
    world: Rc<World>,
    /// Which of the members leads.
    pub leader: usize,
    began: Instant,
    pub state: RefCell<State>,
    /// The commands that this term has applied.
    pub applied: RefCell<Vec<Vec<u8>>>,
    /// The addresses that have refused the leader's connections since `CopyCheck` last took them.
    pub refused: RefCell<Vec<SocketAddr>>,
    uncommitted: RefCell<Vec<Proposal>>,
    proposed: Notify,
    pub stalled_until: Cell<Instant>,
    /// The masters have been running since their state was checked against the disks.
    pub is_fresh: Cell<bool>,
    /// When the leader lost its quorum. It commits nothing after that, though it may not know.
    deposed: Cell<Option<Instant>>,
    ended: Cell<bool>,
    end: Notify,
}

impl Term {
    pub fn new(world: Rc<World>, state: State, is_fresh: bool) -> Self {
        world.level.raise(state.level());
        Self {
            world,
            leader: new_rng().usize(..MEMBERS.len()),
            began: now(),
            state: RefCell::new(state),
            applied: RefCell::default(),
            refused: RefCell::default(),
            uncommitted: RefCell::default(),
            proposed: Notify::new(),
            stalled_until: Cell::new(now()),
            is_fresh: Cell::new(is_fresh),
            deposed: Cell::new(None),
            ended: Cell::new(false),
            end: Notify::new(),
        }
    }

    /// Commits proposals in batches, until the term is deposed.
    pub async fn commit(&self) {
        let mut rng = new_rng();
        loop {
            self.proposed.notified().await;
            sleep(Duration::from_micros(rng.u64(100..2000))).await;
            if self.stalled_until.get() > now() {
                sleep_until(self.stalled_until.get()).await;
            }
            if self.deposed.get().is_some() {
                return;
            }
            for (command, proposer) in self.uncommitted.take() {
                let mut outcome = Outcome::default();
                if let Some(command) = command {
                    outcome = self.state.borrow_mut().apply(&command).expect("a readable command");
                    self.check_level(&command);
                    self.applied.borrow_mut().push(command);
                }
                drop(proposer.send(outcome));
            }
        }
    }

    /// Every master must be able to read a command that has been applied.
    fn check_level(&self, command: &[u8]) {
        self.world.level.raise(self.state.borrow().level());
        // Reverted masters commit a later level's state before their own level has risen to it.
        let (version, level) = (command[8], self.world.level.get());
        let reads =
            |member| self.world.installed.release(Target::Master(member)).levels().contains(level);
        if u16::from(version) > level.0 || !(0..MEMBERS.len()).all(reads) {
            let what =
                format!("a master cannot read a command of version {version} at level {level}");
            self.world.fail(Violation::Data(what));
        }
    }

    /// Takes the quorum away, and returns the commands in flight that the next term commits.
    pub fn depose(&self) -> Vec<Vec<u8>> {
        self.deposed.set(Some(now()));
        let uncommitted = self.uncommitted.borrow();
        let replicated = &uncommitted[..new_rng().usize(..=uncommitted.len())];
        replicated.iter().filter_map(|(command, _)| command.clone()).collect()
    }

    /// Tells the leader that it no longer leads.
    pub fn end(&self) {
        self.ended.set(true);
        self.uncommitted.take();
        self.end.notify_all();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.get()
    }

    pub async fn ended(&self) {
        if !self.has_ended() {
            self.end.notified().await;
        }
    }

    async fn submit(&self, command: Option<Vec<u8>>) -> Result<Outcome, NotLeader> {
        if self.has_ended() {
            return Err(NotLeader::default());
        }
        let (proposer, outcome) = oneshot::channel();
        self.uncommitted.borrow_mut().push((command, proposer));
        self.proposed.notify_one();
        outcome.await.map_err(|_| NotLeader::default())
    }
}

/// Implements [`Consensus`] on a `Term`.
pub struct SimConsensus(pub Rc<Term>);

impl Consensus for SimConsensus {
    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.0.state.borrow())
    }

    async fn propose(&self, command: Vec<u8>) -> Result<Outcome, NotLeader> {
        self.0.submit(Some(command)).await
    }

    async fn confirm_leadership(&self) -> Result<(), NotLeader> {
        self.0.submit(None).await.map(drop)
    }

    fn now(&self) -> Duration {
        self.0.began.elapsed()
    }

    fn unix_time(&self) -> Duration {
        let elapsed = self.0.world.sim.elapsed();
        let jumps = match elapsed.as_secs() / 3 % 4 {
            1 => 2,
            3 => 0,
            _ => 1,
        };
        UNIX_ORIGIN + elapsed + CLOCK_JUMP * jumps
    }

    async fn sleep(&self, duration: Duration) {
        sleep(duration).await;
    }

    fn random(&self) -> u64 {
        random()
    }

    fn secret(&self) -> [u8; 32] {
        std::array::from_fn(|_| random().to_le_bytes()[0])
    }

    fn members(&self) -> Vec<Member> {
        let followed = self.0.deposed.get().is_none_or(|at| at.elapsed() < FOLLOWER_TIMEOUT);
        let member = |index: usize| Member {
            name: MEMBERS[index].to_owned(),
            address: String::new(),
            up: index == self.0.leader || followed,
            silence: Duration::ZERO,
            leads: index == self.0.leader,
            problems: Vec::new(),
            leaderless_ms: 0,
            release: Some(self.0.world.installed.release(Target::Master(index))),
        };
        (0..MEMBERS.len()).map(member).collect()
    }

    fn is_fresh(&self) -> bool {
        self.0.is_fresh.get()
    }

    fn set_fresh(&self, is_latest: bool) {
        if self.0.deposed.get().is_none() {
            self.0.is_fresh.set(is_latest);
        }
    }

    async fn is_refused_at(&self, address: SocketAddr) -> bool {
        let connected = Stream::connect_tcp(address).await;
        let is_refused = connected.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        self.0.refused.borrow_mut().extend(is_refused.then_some(address));
        is_refused
    }

    async fn offload<T>(&self, work: impl FnOnce() -> T) -> T {
        sleep(Duration::from_micros(new_rng().u64(..5000))).await;
        work()
    }
}
