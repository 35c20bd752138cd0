//! How nodes and commands reach the leading master.
//!
//! The client finds the leader by probing all known masters at once, so a hung master delays
//! nothing. While a call is slow the client probes that master too, to tell a busy master from a
//! dead one. If only the followers can reach the leader, the client calls it through a follower.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use cairn_protocol::{
    control::{Code, MasterError, Pending, Transport},
    pb,
};
use cairn_security::Guard;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    runtime::Handle,
    task::JoinHandle,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    MASTERS_MAX, MESSAGE_MAX_BYTES,
    api::masters_client::MastersClient,
    channels::{Channels, cause, is_distrust, relayed, split_relayed},
    check_address,
    peers::lock,
    proto::Standing,
    relay,
};

/// How long a call looks for a leader: enough for an election, with a margin.
const SEARCH_LIMIT: Duration = Duration::from_secs(3);
/// How long one call may take on a master that still answers probes.
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// Once a call has taken this long, the client probes the master.
const SLOW_CALL: Duration = Duration::from_millis(200);
/// If that probe gets no answer for this long, the client looks for another leader.
const SILENT_MASTER: Duration = Duration::from_millis(500);
/// A search that has lasted this long also tries to reach the leader through its followers.
const RELAY_AFTER: Duration = Duration::from_millis(300);
/// How often the leader is asked who belongs to the group.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

const NO_GROUP: &str = "belongs to no group yet";

/// Calls the masters over gRPC. The calls run on a tokio runtime, and any executor can await them.
pub struct GrpcTransport {
    runtime: Handle,
    finder: Arc<Finder>,
}

impl GrpcTransport {
    /// `addresses` are HOST:PORT. One live master among them is enough to learn of the others.
    pub fn new(addresses: Vec<String>, guard: Guard, runtime: Handle) -> Self {
        let finder = Finder {
            configured: addresses,
            channels: Channels::new(guard),
            searching: Default::default(),
            known: Mutex::new(Known {
                leaders: Default::default(),
                learned: Vec::new(),
                refreshed: Instant::now(),
                notes: BTreeMap::new(),
                followers: BTreeMap::new(),
            }),
        };
        Self { runtime, finder: Arc::new(finder) }
    }
}

impl Transport for GrpcTransport {
    fn send(&self, request: pb::Request) -> Pending {
        let mut call = AbortOnDrop(self.runtime.spawn(self.finder.clone().send(request)));
        Box::pin(async move {
            let stopping = |_| Err(MasterError::Unreachable("this process is stopping".to_owned()));
            let result = (&mut call.0).await.unwrap_or_else(stopping);
            drop(call);
            result
        })
    }
}

struct AbortOnDrop<T>(JoinHandle<T>);

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Finds and caches the leader's address, and retries calls when the leader changes.
struct Finder {
    configured: Vec<String>,
    channels: Channels,
    /// Held by the one call that searches on behalf of all. Indexed by [`TargetCluster::slot`].
    searching: [tokio::sync::Mutex<()>; 2],
    known: Mutex<Known>,
}

/// What the client has learned about the masters.
struct Known {
    /// Indexed by [`TargetCluster::slot`].
    leaders: [Option<String>; 2],
    /// The group's addresses, as a master last gave them.
    learned: Vec<String>,
    refreshed: Instant,
    /// The last response from each address.
    notes: BTreeMap<String, Note>,
    /// When each follower last heard from its leader.
    followers: BTreeMap<String, Instant>,
}

/// Why the master at an address did not serve, for error messages and for choosing relays.
#[derive(Clone)]
enum Note {
    Silent(String),
    /// One end does not accept the other's credential.
    Distrust(String),
    Answers(&'static str),
    /// The master's process runs, but its store is full or damaged.
    Failed(String),
}

/// The cluster that a call is meant for.
#[derive(Clone, Copy)]
struct Sought {
    /// 0 for any cluster.
    cluster: u64,
    is_blank: bool,
}

impl Sought {
    /// Calls for any cluster cache their leader separately. They may find blank masters, to which
    /// calls for this process's own cluster must not go.
    fn kind(self) -> usize {
        usize::from(self.cluster == 0)
    }

    /// A process that joined blank masters also accepts masters that have since recovered a
    /// cluster, so that they can tell it to restart.
    fn accepts(self, master: &Standing) -> bool {
        self.cluster == 0
            || [0, self.cluster].contains(&master.cluster)
            || self.is_blank && master.has_had_volumes
    }
}

impl Finder {
    async fn send(self: Arc<Self>, request: pb::Request) -> Result<pb::Reply, MasterError> {
        // Time spent in a call to a live leader does not count towards the search for its
        // successor.
        let mut deadline = Instant::now() + SEARCH_LIMIT;
        let sought = Sought { cluster: request.cluster, is_blank: request.blank };
        let last_chance = deadline + CALL_LIMIT;
        while let Ok(Some(leader)) = timeout_at(deadline, self.leader(sought)).await {
            let began = Instant::now();
            let note = match self.call(&leader, request.clone()).await {
                Ok(pb::Reply { body: Some(pb::reply::Body::Failure(failure)), .. })
                    if failure.code() == Code::NotLeader =>
                {
                    Note::Answers("has stopped leading")
                }
                Ok(reply) => {
                    self.keep_fresh(leader, sought, &reply);
                    return Ok(reply);
                }
                Err(status) if status.code() == tonic::Code::OutOfRange => {
                    let message =
                        format!("a message is too large for the masters: {}", cause(&status));
                    return Err(MasterError::Refused { code: Code::Invalid, message });
                }
                Err(status) => Note::Silent(cause(&status)),
            };
            if began.elapsed() > SLOW_CALL + 2 * SILENT_MASTER {
                deadline = last_chance.min(deadline + began.elapsed());
            }
            {
                let mut known = lock(&self.known);
                for cached in &mut known.leaders {
                    cached.take_if(|current| *current == leader);
                }
                known.notes.insert(leader, note);
            }
            if Instant::now() >= deadline {
                break;
            }
            sleep(Duration::from_millis(10)).await;
        }
        let addresses = self.addresses();
        Err(explain(&addresses, &lock(&self.known).notes))
    }

    async fn call(&self, address: &str, request: pb::Request) -> Result<pb::Reply, tonic::Status> {
        let mut client = MastersClient::new(self.channels.get(address)?)
            .max_decoding_message_size(MESSAGE_MAX_BYTES);
        // `SyncArchive` is a long poll. The node's heartbeats already check that the leader is
        // alive.
        let is_held = matches!(request.body, Some(pb::request::Body::SyncArchive(_)));
        let mut request = tonic::Request::new(request);
        if split_relayed(address).is_some() {
            request.metadata_mut().insert(relay::HEADER, 1u16.into());
        }
        let silence = async {
            loop {
                sleep(SLOW_CALL).await;
                if is_held && lock(&self.known).leaders[0].as_deref() == Some(address) {
                    continue;
                }
                if let Err(why) = self.channels.probe(address, SILENT_MASTER).await {
                    return why;
                }
            }
        };
        tokio::select! {
            biased;
            reply = client.call(request) => reply.map(tonic::Response::into_inner),
            why = timeout(CALL_LIMIT, silence) => Err(tonic::Status::unavailable(
                why.unwrap_or_else(|_| format!("did not finish the call in {CALL_LIMIT:?}")),
            )),
        }
    }

    /// Refreshes the members' addresses periodically. Masters may be replaced under one leader, and
    /// the client needs their addresses once that leader dies.
    fn keep_fresh(self: &Arc<Self>, leader: String, sought: Sought, reply: &pb::Reply) {
        let mut known = lock(&self.known);
        if matches!(&reply.body, Some(pb::reply::Body::Failure(f)) if f.code() == Code::WrongCluster)
        {
            known.leaders[sought.kind()] = None;
        } else if known.refreshed.elapsed() > REFRESH_INTERVAL {
            known.refreshed = Instant::now();
            let finder = self.clone();
            tokio::spawn(async move {
                finder.ask(&leader, sought).await;
                if let Some((direct, _)) = split_relayed(&leader)
                    && finder.ask(direct, sought).await
                {
                    lock(&finder.known).leaders[sought.kind()] = Some(direct.to_owned());
                }
            });
        }
    }

    fn addresses(&self) -> BTreeSet<String> {
        self.configured.iter().chain(&lock(&self.known).learned).cloned().collect()
    }

    /// Waits until a master of `target` serves. Returns `None` once a credential has been refused
    /// at every address.
    async fn leader(&self, sought: Sought) -> Option<String> {
        let kind = sought.kind();
        if let Some(leader) = lock(&self.known).leaders[kind].clone() {
            return Some(leader);
        }
        let _alone = self.searching[kind].lock().await;
        if let Some(leader) = lock(&self.known).leaders[kind].clone() {
            return Some(leader);
        }
        let began = Instant::now();
        let (mut asked, mut probes) = (BTreeSet::new(), FuturesUnordered::new());
        let mut refusing = BTreeSet::new();
        loop {
            let relays = lock(&self.known).relays(began);
            for address in self.addresses().into_iter().chain(relays) {
                if asked.insert(address.clone()) {
                    probes.push(async move {
                        let serves = self.ask(&address, sought).await;
                        if !serves {
                            let pause = began.elapsed() / 8;
                            sleep(
                                pause.clamp(Duration::from_millis(20), Duration::from_millis(100)),
                            )
                            .await;
                        }
                        (address, serves)
                    });
                }
            }
            match probes.next().await {
                Some((address, true)) => {
                    return Some(lock(&self.known).leaders[kind].insert(address).clone());
                }
                Some((address, false)) => {
                    asked.remove(&address);
                    if let Some(Note::Distrust(_)) = lock(&self.known).notes.get(&address) {
                        refusing.insert(address);
                    }
                    if refusing.is_superset(&self.addresses()) {
                        return None;
                    }
                }
                None => std::future::pending().await,
            }
        }
    }

    /// Probes one address, records the response, and returns whether a master of `target` serves
    /// there.
    async fn ask(&self, address: &str, sought: Sought) -> bool {
        let answer = self.channels.ask(address, Duration::from_secs(2)).await;
        let mut known = lock(&self.known);
        let note = match answer {
            Err(status) if is_distrust(&status) => Note::Distrust(cause(&status)),
            Err(status) if status.code() == tonic::Code::Aborted => Note::Failed(cause(&status)),
            Err(status) => Note::Silent(cause(&status)),
            Ok(other) if !sought.accepts(&other) => Note::Answers("belongs to another cluster"),
            Ok(standing) => {
                known.learn(&standing);
                if standing.serving {
                    known.notes.clear();
                    known.followers.clear();
                    return true;
                }
                let silence = Duration::from_millis(standing.silence_ms);
                if let Some(heard) = Instant::now().checked_sub(silence)
                    && !(standing.leads || standing.blank)
                    && split_relayed(address).is_none()
                {
                    known.followers.insert(address.to_owned(), heard);
                }
                Note::Answers(match standing {
                    Standing { blank: true, .. } => NO_GROUP,
                    Standing { leads: true, .. } => "leads without a quorum",
                    _ => "does not lead",
                })
            }
        };
        known.notes.insert(address.to_owned(), note);
        false
    }
}

impl Known {
    /// Relayed addresses for the masters that do not answer, through each follower that has heard
    /// from a leader since the search `began`. So there are none while the leader is dead.
    fn relays(&self, began: Instant) -> Vec<String> {
        let is_usable = |heard: &Instant| *heard > began && began.elapsed() >= RELAY_AFTER;
        let is_silent = |at: &&String| matches!(self.notes.get(*at), None | Some(Note::Silent(_)));
        let followers = self.followers.iter().filter(|(_, heard)| is_usable(heard));
        let through = |(follower, _): (&String, _)| -> Vec<_> {
            self.learned.iter().filter(is_silent).map(|leader| relayed(leader, follower)).collect()
        };
        followers.flat_map(through).collect()
    }

    /// The leader's list of members replaces the known one. A follower's may be stale, so it only
    /// adds.
    fn learn(&mut self, standing: &Standing) {
        if standing.serving {
            self.learned.clear();
        }
        for address in &standing.members {
            let room = self.learned.len() < 2 * MASTERS_MAX;
            if room && !self.learned.contains(address) && check_address(address).is_ok() {
                self.learned.push(address.clone());
            }
        }
    }
}

fn explain(addresses: &BTreeSet<String>, notes: &BTreeMap<String, Note>) -> MasterError {
    let mut anyone = false;
    let describe = |address| match notes.get(address) {
        Some(Note::Answers(what)) => {
            anyone = true;
            format!("{address} {what}")
        }
        Some(Note::Failed(why)) => {
            anyone = true;
            format!("{address} has stopped: {why}")
        }
        Some(Note::Silent(why) | Note::Distrust(why)) => format!("{address}: {why}"),
        None => format!("{address}: no answer"),
    };
    let tried = addresses.iter().map(describe).collect::<Vec<_>>().join("; ");
    if anyone {
        let is_blank = |note: &Note| matches!(note, Note::Answers(NO_GROUP));
        let remedy = match notes.values().any(is_blank) {
            true => {
                "; if most have lost their directories, start them all and run `cairn metadata recover`"
            }
            false => "",
        };
        MasterError::Unreachable(format!(
            "the masters have no leader ({tried}); a quorum, more than half of them, must be running and reach each other{remedy}"
        ))
    } else if notes.values().any(|note| matches!(note, Note::Distrust(_))) {
        MasterError::Distrusted(format!(
            "a credential is refused ({tried}); set `credential` in the configuration to a valid one of this cluster, from `cairn credential issue`"
        ))
    } else {
        MasterError::Unreachable(format!(
            "no master answers ({tried}); check that the masters are running and that `masters` in the configuration lists them"
        ))
    }
}
