//! A caller and a server on two reactor threads, joined by the production fabric.

use std::{
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU16,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use cairn_fabric::{Call, Config, Fabric, FabricNode, Rdma, RdmaConfig, Sharing, Transport};
use cairn_protocol::{
    BLOCK_BYTES, ClusterId, Endpoint,
    wire::{Append, Service},
};
use cairn_reactor::{
    Buf, BufList, Handle, Runtime, RuntimeConfig, Spin, net::Listener, now, random, sleep,
};
use cairn_security::{Authority, CredentialSpec, Guard, Principal, Protection, Role};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};

use crate::measuring::random_data;

const TIMEOUT: Duration = Duration::from_secs(10);
const STOPPED: &str = "a reactor thread has stopped";
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub const LARGE_BYTES: usize = 1 << 20;

/// The settings of a run.
#[derive(Clone, Copy)]
pub struct FabricBench {
    pub time: Duration,
    pub polls: bool,
    pub protection: Protection,
}

/// One transport's latency, and its throughput for 4 KiB and 1 MiB calls.
pub struct Measurement {
    pub median_us: f64,
    pub p99_us: f64,
    pub small: Throughput,
    pub large: Throughput,
}

/// The throughput of calls of one size.
pub struct Throughput {
    pub calls_per_second: f64,
    /// The CPU time of both ends for one call, including their polling.
    pub cpu_us: f64,
}

struct Caller {
    fabric: Fabric,
    /// The server's second thread. The caller shares the first.
    to: Endpoint,
}

fn serve(node: &FabricNode, thread: u16) -> Fabric {
    let fabric = node.fabric(thread);
    fabric.serve(Service::Chunk, |mut request| {
        drop(request.take_body());
        request.reply(&(), BufList::new());
    });
    fabric
}

/// The default settings, with a node's credential from a temporary authority.
fn base_config(protection: Protection) -> Result<Config> {
    let directory = tempfile::tempdir()?;
    let (spec, path) =
        (CredentialSpec::new(Principal::new(Role::Node, "bench")), directory.path().join("node"));
    Authority::create(directory.path(), "bench")?.issue(&spec, &path)?;
    Ok(Config { protection, ..Config::new(Guard::load(&path)?) })
}

impl FabricBench {
    /// Runs `work` once the link is on `transport`.
    fn run<T: Send + 'static>(
        self,
        transport: Transport,
        (ip, calling, serving): (IpAddr, Config, Config),
        work: impl AsyncFnOnce(&Caller) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let spin = if self.polls { Spin::For(TIMEOUT) } else { Spin::NEVER };
        let runtime = Runtime::start_with(&RuntimeConfig { spin, ..RuntimeConfig::new(2) })?;
        let cluster = ClusterId(random());
        let server = FabricNode::new(cluster, runtime.handles(), serving);
        let second = server.clone();
        let started = runtime.handles()[1].spawn(async move || drop(serve(&second, 1)));
        started.wait().context(STOPPED)?;
        let done = runtime.handles()[0].spawn(async move || {
            let listener = Listener::bind_tcp((ip, 0).into())?;
            let to = Endpoint { address: listener.local_addr().context("no address")?, thread: 1 };
            server.listen(listener, to.address);
            let mut fabric = serve(&server, 0);
            if transport != Transport::Memory {
                let calling = Config { name: "bench".into(), ..calling };
                fabric = FabricNode::new(cluster, &[Handle::current()], calling).fabric(0);
            }
            let caller = Caller { fabric, to };
            let began = now();
            while caller.fabric.transport(to) != Some(transport) && began.elapsed() < TIMEOUT {
                caller.call(to, &Buf::default()).await?;
                sleep(Duration::from_millis(5)).await;
            }
            caller.require(transport).await?;
            let result = work(&caller).await?;
            caller.require(transport).await.map(|()| result)
        });
        done.wait().context(STOPPED)?
    }

    pub fn measure(self, transport: Transport, nics: Option<[IpAddr; 2]>) -> Result<Measurement> {
        let base = base_config(self.protection)?;
        let config = |side: usize| {
            let rdma = nics.map_or_else(Rdma::default, |nics| {
                Rdma::open(&RdmaConfig {
                    enabled: Some(true),
                    memory_bytes: 64 << 20,
                    probing: cairn_fabric::Probing::lenient(),
                    ..RdmaConfig::new(nics[side], 1)
                })
            });
            if let (Some(_), Err(reason)) = (nics, rdma.status()) {
                bail!("cannot measure RDMA: {reason}");
            }
            let shared_memory = transport == Transport::SharedMemory;
            Ok(Config { rdma, shared_memory, sharing: Sharing::Mesh, ..base.clone() })
        };
        let ends = (nics.map_or(LOOPBACK, |nics| nics[1]), config(0)?, config(1)?);
        self.run(transport, ends, async move |caller| {
            let (small, large) = (random_data(BLOCK_BYTES), random_data(LARGE_BYTES));
            caller.rate(&large, 8, self.time / 10).await?;
            let [times] = caller.latencies([caller.to], &small, self.time).await?;
            Ok(Measurement {
                median_us: quantile_us(&times, 0.5),
                p99_us: quantile_us(&times, 0.99),
                small: caller.rate(&small, 32, self.time).await?,
                large: caller.rate(&large, 8, self.time).await?,
            })
        })
    }

    /// The cost of one hand-off between threads. Calls over one shared link alternate between the
    /// thread that holds the link and another thread. The latter need two hand-offs: the request's
    /// and the reply's.
    pub fn hand_off_us(self) -> Result<f64> {
        let sharing = Sharing::Groups(NonZeroU16::MIN);
        let config = Config { shared_memory: true, sharing, ..base_config(self.protection)? };
        self.run(Transport::SharedMemory, (LOOPBACK, config.clone(), config), async move |caller| {
            let targets = [Endpoint { thread: 0, ..caller.to }, caller.to];
            let [direct, relayed] = caller.latencies(targets, &Buf::default(), self.time).await?;
            Ok((quantile_us(&relayed, 0.5) - quantile_us(&direct, 0.5)) / 2.0)
        })
    }
}

fn cpu_us() -> f64 {
    let used = clock_gettime(ClockId::ProcessCPUTime);
    used.tv_sec as f64 * 1e6 + used.tv_nsec as f64 / 1e3
}

fn quantile_us(times_ns: &Histogram<u64>, quantile: f64) -> f64 {
    times_ns.value_at_quantile(quantile) as f64 / 1e3
}

impl Caller {
    fn call(&self, to: Endpoint, body: &Buf) -> Call<Append> {
        self.fabric.call(to, &Append::default(), body.clone().into(), TIMEOUT)
    }

    async fn require(&self, transport: Transport) -> Result<()> {
        if self.fabric.transport(self.to) != Some(transport) {
            let links = self.fabric.list_links(self.to.address, TIMEOUT).await?;
            let reason = links.first().map_or("", |link| &link.reason);
            bail!("cannot measure {transport}, since the link is on TCP: {reason}");
        }
        Ok(())
    }

    /// The nanoseconds of single calls to each target, which take turns.
    async fn latencies<const N: usize>(
        &self,
        targets: [Endpoint; N],
        body: &Buf,
        time: Duration,
    ) -> Result<[Histogram<u64>; N]> {
        let empty = Histogram::new(3)?;
        let (mut times, end) = (targets.map(|_| empty.clone()), now() + time);
        while times[0].is_empty() || now() < end {
            for (&to, times) in targets.iter().zip(&mut times) {
                let began = now();
                self.call(to, body).await?;
                times.record(began.elapsed().as_nanos().try_into()?)?;
            }
        }
        Ok(times)
    }

    /// Measures throughput with `depth` calls in flight.
    async fn rate(&self, body: &Buf, depth: usize, time: Duration) -> Result<Throughput> {
        let (began, cpu_before_us, mut answered) = (now(), cpu_us(), 0u32);
        let mut calls: VecDeque<_> = (0..depth).map(|_| self.call(self.to, body)).collect();
        while let Some(call) = calls.pop_front() {
            call.await?;
            answered += 1;
            if began.elapsed() < time {
                calls.push_back(self.call(self.to, body));
            }
        }
        Ok(Throughput {
            calls_per_second: f64::from(answered) / began.elapsed().as_secs_f64(),
            cpu_us: (cpu_us() - cpu_before_us) / f64::from(answered),
        })
    }
}
