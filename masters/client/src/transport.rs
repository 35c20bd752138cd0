//! How nodes and commands reach the leading master.
//!
//! The client finds the leader by probing all known masters at once, so a hung master delays
//! nothing. While a call is slow the client probes that master too, to tell a busy master from a
//! dead one. If only the followers can reach the leader, the client calls it through a follower.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use cairn_protocol::{
    control::{Code, MasterError, PendingReply, Transport},
    pb,
};
use cairn_security::Guard;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    MASTERS_MAX, MESSAGE_MAX_BYTES,
    api::masters_client::MastersClient,
    channels::{GrpcChannels, cause, is_credential_error, relayed, split_relayed},
    check_address,
    proto::ProbeReply,
    tunnel,
};

/// How long a call looks for a leader: enough for an election, with a margin.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);
/// How long one call may take on a master that still answers probes.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Once a call has taken this long, the client probes the master.
const PROBE_AFTER: Duration = Duration::from_millis(200);
/// If that probe gets no answer for this long, the client looks for another leader.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A search that has lasted this long also tries to reach the leader through its followers.
const RELAY_AFTER: Duration = Duration::from_millis(300);
/// The pause between a search's probes of one address grows from the first to the second.
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// How often the leader is asked who belongs to the group.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

const NO_GROUP: &str = "belongs to no group yet";

/// Calls the masters over gRPC. The calls run on a tokio runtime, and any executor can await them.
pub struct GrpcTransport {
    runtime: Handle,
    finder: Arc<LeaderFinder>,
}

impl GrpcTransport {
    /// `addresses` are HOST:PORT. One live master among them is enough to learn of the others.
    pub fn new(addresses: Vec<String>, guard: Guard, runtime: Handle) -> Self {
        let finder = LeaderFinder {
            configured: addresses,
            channels: GrpcChannels::new(guard),
            searching: Default::default(),
            known: Mutex::new(KnownMasters {
                leaders: Default::default(),
                learned: Vec::new(),
                refreshed: Instant::now(),
                responses: BTreeMap::new(),
                followers: BTreeMap::new(),
            }),
        };
        Self { runtime, finder: Arc::new(finder) }
    }
}

impl Transport for GrpcTransport {
    fn send(&self, request: pb::Request) -> PendingReply {
        // Dropping the set aborts the call.
        let mut call = JoinSet::new();
        call.spawn_on(self.finder.clone().send(request), &self.runtime);
        Box::pin(async move {
            let stopping = |_| Err(MasterError::Unreachable("this process is stopping".to_owned()));
            call.join_next().await.expect("the set has one task").unwrap_or_else(stopping)
        })
    }
}

/// Finds and caches the leader's address, and retries calls when the leader changes.
struct LeaderFinder {
    configured: Vec<String>,
    channels: GrpcChannels,
    /// Held by the one call that searches on behalf of all. Indexed by [`TargetCluster::slot`].
    searching: [tokio::sync::Mutex<()>; 2],
    known: Mutex<KnownMasters>,
}

/// What the client has learned about the masters.
struct KnownMasters {
    /// Indexed by [`TargetCluster::slot`].
    leaders: [Option<String>; 2],
    /// The group's addresses, as a master last gave them.
    learned: Vec<String>,
    refreshed: Instant,
    /// The last response from each address.
    responses: BTreeMap<String, LastResponse>,
    /// When each follower last heard from its leader.
    followers: BTreeMap<String, Instant>,
}

/// Why the master at an address did not serve, for error messages and for choosing relays.
#[derive(Clone)]
enum LastResponse {
    Unreachable(String),
    /// One end does not accept the other's credential.
    Rejected(String),
    /// The master's process answers. The text follows its address.
    NotServing(String),
}

/// The cluster that a call is meant for.
#[derive(Clone, Copy)]
struct TargetCluster {
    /// 0 for any cluster.
    cluster: u64,
    is_blank: bool,
}

impl TargetCluster {
    /// Calls for any cluster cache their leader separately. They may find blank masters, to which
    /// calls for this process's own cluster must not go.
    fn slot(self) -> usize {
        usize::from(self.cluster == 0)
    }

    /// A process that joined blank masters also accepts masters that have since recovered a
    /// cluster, so that they can tell it to restart.
    fn accepts(self, master: &ProbeReply) -> bool {
        self.cluster == 0
            || [0, self.cluster].contains(&master.cluster)
            || self.is_blank && master.has_had_volumes
    }
}

impl LeaderFinder {
    async fn send(self: Arc<Self>, request: pb::Request) -> Result<pb::Reply, MasterError> {
        // Time spent in a call to a live leader does not count towards the search for its
        // successor.
        let mut deadline = Instant::now() + SEARCH_TIMEOUT;
        let target = TargetCluster { cluster: request.cluster, is_blank: request.blank };
        let final_deadline = deadline + CALL_TIMEOUT;
        while let Ok(Some(leader)) = timeout_at(deadline, self.leader(target)).await {
            let began = Instant::now();
            let response = match self.call(&leader, request.clone()).await {
                Ok(pb::Reply { body: Some(pb::reply::Body::Failure(failure)), .. })
                    if failure.code() == Code::NotLeader =>
                {
                    LastResponse::NotServing("has stopped leading".into())
                }
                Ok(reply) => {
                    self.refresh_members(leader, target, &reply);
                    return Ok(reply);
                }
                Err(status) if status.code() == tonic::Code::OutOfRange => {
                    let message =
                        format!("a message is too large for the masters: {}", cause(&status));
                    return Err(MasterError::Refused { code: Code::Invalid, message });
                }
                Err(status) => LastResponse::Unreachable(cause(&status)),
            };
            if began.elapsed() > PROBE_AFTER + 2 * PROBE_TIMEOUT {
                deadline = final_deadline.min(deadline + began.elapsed());
            }
            self.known.lock().forget_leader(leader, response);
            if Instant::now() >= deadline {
                break;
            }
            sleep(Duration::from_millis(10)).await;
        }
        let addresses = self.addresses();
        Err(no_leader_error(&addresses, &self.known.lock().responses))
    }

    async fn call(&self, address: &str, request: pb::Request) -> Result<pb::Reply, tonic::Status> {
        let mut client = MastersClient::new(self.channels.get(address)?)
            .max_decoding_message_size(MESSAGE_MAX_BYTES);
        // `SyncArchive` is a long poll. The node's heartbeats already check that the leader is
        // alive.
        let is_long_poll = matches!(request.body, Some(pb::request::Body::SyncArchive(_)));
        let mut request = tonic::Request::new(request);
        if split_relayed(address).is_some() {
            request.metadata_mut().insert(tunnel::HEADER, 1u16.into());
        }
        let silence = async {
            loop {
                sleep(PROBE_AFTER).await;
                if is_long_poll && self.known.lock().leaders[0].as_deref() == Some(address) {
                    continue;
                }
                if let Err(why) = self.channels.probe(address, PROBE_TIMEOUT).await {
                    return why;
                }
            }
        };
        tokio::select! {
            biased;
            reply = client.call(request) => reply.map(tonic::Response::into_inner),
            why = timeout(CALL_TIMEOUT, silence) => Err(tonic::Status::unavailable(
                why.unwrap_or_else(|_| format!("did not finish the call in {CALL_TIMEOUT:?}")),
            )),
        }
    }

    /// Refreshes the members' addresses periodically. Masters may be replaced under one leader, and
    /// the client needs their addresses once that leader dies.
    fn refresh_members(self: &Arc<Self>, leader: String, target: TargetCluster, reply: &pb::Reply) {
        let mut known = self.known.lock();
        if matches!(&reply.body, Some(pb::reply::Body::Failure(f)) if f.code() == Code::WrongCluster)
        {
            known.leaders[target.slot()] = None;
        } else if known.refreshed.elapsed() > REFRESH_INTERVAL {
            known.refreshed = Instant::now();
            let finder = self.clone();
            tokio::spawn(async move {
                finder.probe(&leader, target).await;
                if let Some((direct, _)) = split_relayed(&leader)
                    && finder.probe(direct, target).await
                {
                    finder.known.lock().leaders[target.slot()] = Some(direct.to_owned());
                }
            });
        }
    }

    fn addresses(&self) -> BTreeSet<String> {
        self.configured.iter().chain(&self.known.lock().learned).cloned().collect()
    }

    /// Waits until a master of `target` serves. Returns `None` once a credential has been refused
    /// at every address.
    async fn leader(&self, target: TargetCluster) -> Option<String> {
        let slot = target.slot();
        if let Some(leader) = self.known.lock().leaders[slot].clone() {
            return Some(leader);
        }
        let _exclusive = self.searching[slot].lock().await;
        if let Some(leader) = self.known.lock().leaders[slot].clone() {
            return Some(leader);
        }
        let began = Instant::now();
        let (mut asked, mut probes) = (BTreeSet::new(), FuturesUnordered::new());
        let mut refusing = BTreeSet::new();
        loop {
            let relays = self.known.lock().relays(began);
            for address in self.addresses().into_iter().chain(relays) {
                if asked.insert(address.clone()) {
                    probes.push(async move {
                        let serves = self.probe(&address, target).await;
                        if !serves {
                            sleep((began.elapsed() / 8).clamp(PAUSE_MIN, PAUSE_MAX)).await;
                        }
                        (address, serves)
                    });
                }
            }
            match probes.next().await {
                Some((address, true)) => {
                    return Some(self.known.lock().leaders[slot].insert(address).clone());
                }
                Some((address, false)) => {
                    asked.remove(&address);
                    if let Some(LastResponse::Rejected(_)) =
                        self.known.lock().responses.get(&address)
                    {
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
    async fn probe(&self, address: &str, target: TargetCluster) -> bool {
        let answer = self.channels.try_probe(address, Duration::from_secs(2)).await;
        let mut known = self.known.lock();
        let response = match answer {
            Err(status) if is_credential_error(&status) => LastResponse::Rejected(cause(&status)),
            // The master's store is full or damaged.
            Err(status) if status.code() == tonic::Code::Aborted => {
                LastResponse::NotServing(format!("has stopped: {}", cause(&status)))
            }
            Err(status) => LastResponse::Unreachable(cause(&status)),
            Ok(other) if !target.accepts(&other) => {
                LastResponse::NotServing("belongs to another cluster".into())
            }
            Ok(probed) => {
                known.learn(&probed);
                if probed.serving {
                    known.responses.clear();
                    known.followers.clear();
                    return true;
                }
                let silence = Duration::from_millis(probed.silence_ms);
                if let Some(heard) = Instant::now().checked_sub(silence)
                    && !(probed.leads || probed.blank)
                    && split_relayed(address).is_none()
                {
                    known.followers.insert(address.to_owned(), heard);
                }
                LastResponse::NotServing(match probed {
                    ProbeReply { blank: true, .. } => NO_GROUP.into(),
                    ProbeReply { leads: true, .. } => "leads without a quorum".into(),
                    _ => "does not lead".into(),
                })
            }
        };
        known.responses.insert(address.to_owned(), response);
        false
    }
}

impl KnownMasters {
    fn forget_leader(&mut self, address: String, response: LastResponse) {
        for cached in &mut self.leaders {
            cached.take_if(|current| *current == address);
        }
        self.responses.insert(address, response);
    }

    /// Relayed addresses for the masters that do not answer, through each follower that has heard
    /// from a leader since the search `began`. So there are none while the leader is dead.
    fn relays(&self, began: Instant) -> Vec<String> {
        let is_usable = |heard: &Instant| *heard > began && began.elapsed() >= RELAY_AFTER;
        let is_silent = |at: &&String| {
            matches!(self.responses.get(*at), None | Some(LastResponse::Unreachable(_)))
        };
        let followers = self.followers.iter().filter(|(_, heard)| is_usable(heard));
        let through = |(follower, _): (&String, _)| -> Vec<_> {
            self.learned.iter().filter(is_silent).map(|leader| relayed(leader, follower)).collect()
        };
        followers.flat_map(through).collect()
    }

    /// The leader's list of members replaces the known one. A follower's may be stale, so it only
    /// adds.
    fn learn(&mut self, probed: &ProbeReply) {
        if probed.serving {
            self.learned.clear();
        }
        for address in &probed.members {
            let room = self.learned.len() < 2 * MASTERS_MAX;
            if room && !self.learned.contains(address) && check_address(address).is_ok() {
                self.learned.push(address.clone());
            }
        }
    }
}

fn no_leader_error(
    addresses: &BTreeSet<String>,
    responses: &BTreeMap<String, LastResponse>,
) -> MasterError {
    let describe = |address| match responses.get(address) {
        Some(LastResponse::NotServing(what)) => format!("{address} {what}"),
        Some(LastResponse::Unreachable(why) | LastResponse::Rejected(why)) => {
            format!("{address}: {why}")
        }
        None => format!("{address}: no answer"),
    };
    let tried = addresses.iter().map(describe).collect::<Vec<_>>().join("; ");
    if addresses.iter().any(|at| matches!(responses.get(at), Some(LastResponse::NotServing(_)))) {
        let is_blank = |it: &_| matches!(it, LastResponse::NotServing(what) if what == NO_GROUP);
        let remedy = match responses.values().any(is_blank) {
            true => {
                "; if most have lost their directories, start them all and run `cairn metadata recover`"
            }
            false => "",
        };
        MasterError::Unreachable(format!(
            "the masters have no leader ({tried}); a quorum, more than half of them, must be running and reach each other{remedy}"
        ))
    } else if responses.values().any(|response| matches!(response, LastResponse::Rejected(_))) {
        MasterError::Distrusted(format!(
            "a credential is refused ({tried}); set `credential` in the configuration to a valid one of this cluster, from `cairn credential issue`"
        ))
    } else {
        MasterError::Unreachable(format!(
            "no master answers ({tried}); check that the masters are running and that `masters` in the configuration lists them"
        ))
    }
}
