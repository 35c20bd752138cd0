//! A process's HTTP port: `/metrics`, `/health`, `/ready`, and on a master `/targets`.

use std::{
    collections::{BTreeSet, VecDeque},
    convert::Infallible,
    io::ErrorKind,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, anyhow};
use axum::{
    Router,
    extract::{RawQuery, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use cairn_reactor::{Handle, net::BindError};
use futures_util::future::join_all;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinHandle,
    time::timeout,
};

use super::{metrics, overview::ClusterOverview, repair::RepairCheck};

/// What `/ready` says until every role has started.
pub const STARTING: &str = "starting\n";
/// Beyond this the oldest connection is closed, so that idle peers cannot keep others out.
const CONNECTIONS_MAX: usize = 128;
/// A connection serves one request, within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const BUFFER_BYTES_MAX: usize = 16 << 10;
/// With the usual 128, a burst of connections makes others wait a second for a SYN retry.
const BACKLOG: u32 = 1024;
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// Where a process is in its lifecycle.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Starting,
    Serving,
    Stopping,
}

/// The state that the HTTP endpoints report.
#[derive(Default)]
pub struct ProcessHealth {
    phase: Mutex<Phase>,
    threads: Mutex<Vec<Handle>>,
    /// The roles that have failed.
    failures: Mutex<BTreeSet<&'static str>>,
    /// Present on a master.
    overview: Option<Arc<ClusterOverview>>,
    /// Present on a ChunkServer.
    repair: Option<RepairCheck>,
}

impl ProcessHealth {
    pub fn new(
        threads: &[Handle],
        overview: Option<ClusterOverview>,
        repair: Option<RepairCheck>,
    ) -> Self {
        let (threads, overview) = (threads.to_vec().into(), overview.map(Arc::new));
        Self { threads, overview, repair, ..Self::default() }
    }

    /// For a process whose reactors start later than its port, or end sooner.
    pub fn set_threads(&self, threads: &[Handle]) {
        *lock(&self.threads) = threads.to_vec();
    }

    /// Returns once every reactor and the master's thread have responded.
    pub async fn ping_threads(&self) {
        let threads = lock(&self.threads).clone();
        // A reactor that was stopped on purpose returns an error, which counts as a response.
        join_all(threads.iter().map(|thread| thread.spawn(async || ()))).await;
        if let Some(overview) = &self.overview {
            overview.master.ping().await;
        }
    }

    pub fn phase(&self) -> Phase {
        *lock(&self.phase)
    }

    pub fn set_phase(&self, phase: Phase) {
        *lock(&self.phase) = phase;
    }

    pub fn set_failed(&self, role: &'static str, has_failed: bool) {
        metrics::ROLE_FAILED.with_label_values(&[role]).set(has_failed.into());
        match has_failed {
            true => lock(&self.failures).insert(role),
            false => lock(&self.failures).remove(role),
        };
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

type Shared = State<Arc<ProcessHealth>>;

async fn get_metrics(State(health): Shared) -> Response {
    let mut text = metrics::render();
    if let Some(overview) = &health.overview {
        text += &overview.clone().metrics().await;
    }
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response()
}

/// Fails only for a problem that a restart of this process could fix.
async fn get_health(State(health): Shared) -> (StatusCode, &'static str) {
    match timeout(PING_TIMEOUT, health.ping_threads()).await {
        Ok(()) => (StatusCode::OK, "alive\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "a thread does not answer\n"),
    }
}

async fn get_ready(State(health): Shared, RawQuery(query): RawQuery) -> (StatusCode, String) {
    // The port is open to anybody, so the cause stays in the log and the status.
    if let Some(role) = lock(&health.failures).first() {
        return (StatusCode::SERVICE_UNAVAILABLE, format!("the {role} has failed\n"));
    }
    let asks_for_repair =
        query.iter().flat_map(|it| it.split(['&', '='])).any(|it| it == "repaired");
    let reason = match &health.repair {
        Some(repair) if asks_for_repair && health.phase() == Phase::Serving => {
            repair.not_ready_reason().await
        }
        _ => None,
    };
    let is_leaderless = health.overview.as_ref().is_some_and(|it| !it.master.has_leader());
    let why_not = match health.phase() {
        Phase::Starting => STARTING,
        Phase::Stopping => "stopping\n",
        Phase::Serving if is_leaderless => "this master knows no leader\n",
        Phase::Serving => match reason {
            Some(reason) => reason,
            None => return (StatusCode::OK, "ready\n".to_owned()),
        },
    };
    (StatusCode::SERVICE_UNAVAILABLE, why_not.to_owned())
}

async fn get_targets(State(health): Shared) -> Response {
    let Some(overview) = &health.overview else {
        return (StatusCode::NOT_FOUND, "this node is no master\n").into_response();
    };
    match overview.clone().targets().await {
        Some(list) => ([(CONTENT_TYPE, "application/json")], format!("{list}\n")).into_response(),
        // Prometheus keeps the last list.
        None => (StatusCode::SERVICE_UNAVAILABLE, "the masters have no leader\n").into_response(),
    }
}

pub fn serve(
    listener: TcpListener,
    name: &str,
    roles: &[&str],
    health: Arc<ProcessHealth>,
) -> Result<impl Future<Output = Infallible> + use<>> {
    metrics::register(name, roles)?;
    let routes = Router::new()
        .route("/metrics", get(get_metrics))
        .route("/health", get(get_health))
        .route("/ready", get(get_ready))
        .route("/targets", get(get_targets));
    Ok(accept_all(listener, routes.with_state(health)))
}

async fn accept_all(listener: TcpListener, routes: Router) -> Infallible {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).max_buf_size(BUFFER_BYTES_MAX);
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(500)).await;
            continue;
        };
        connections.retain(|task| !task.is_finished());
        if connections.len() >= CONNECTIONS_MAX {
            connections.pop_front().inspect(|oldest| oldest.abort());
        }
        let service = TowerToHyperService::new(routes.clone());
        let serving = http.serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(timeout(CONNECTION_TIMEOUT, serving)));
        tokio::task::yield_now().await;
    }
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|cause| match cause.kind() {
        ErrorKind::AddrInUse => BindError::PortTaken(address).into(),
        ErrorKind::AddrNotAvailable => BindError::NotLocal(address).into(),
        _ => anyhow!("cannot listen on {address}: {cause}"),
    })
}
