//! Servers and clients for the tests. They run on either reactor.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_fabric::{Call, Config, Fabric, FabricNode, Incoming, Sharing};
use cairn_protocol::wire::{Append, Code, Fence, Fenced, Op, Refusal, Service};
use cairn_protocol::{ClusterId, Endpoint, Epoch};
use cairn_reactor::net::Listener;
use cairn_reactor::sim::{Host, Process, Sim};
use cairn_reactor::sync::mpsc;
use cairn_reactor::{ALIGNMENT_BYTES, Buf, BufList, BufMut, Handle, Runtime, block_on, spawn};

use crate::media::Medium;

pub const CLUSTER: ClusterId = ClusterId(0xc1);
pub const TIMEOUT: Duration = Duration::from_secs(100);

/// Two threads. `Append` is echoed, `Fence` is refused as stale unless its epoch is 0, and `Block`
/// requests are held until a `Check` comes.
#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    pub node: FabricNode,
    /// The offsets of the appends handled, in order.
    pub seen: Arc<Mutex<Vec<u32>>>,
}

impl Server {
    /// Also returns thread 0's fabric. Call it on that thread.
    pub async fn start(threads: Vec<Handle>, at: SocketAddr, config: Config) -> (Self, Fabric) {
        let listener = Listener::bind_tcp(at).unwrap();
        let node = FabricNode::new(CLUSTER, &threads, config);
        let address = listener.local_addr().unwrap();
        let server = Self { address, node: node.clone(), seen: Arc::default() };
        let (other, second) = (server.clone(), node.clone());
        threads[1].spawn(move || async move { other.serve(&second.fabric(1)) }).await.unwrap();
        let fabric = node.fabric(0);
        server.serve(&fabric);
        node.listen(listener, server.address);
        (server, fabric)
    }

    pub fn simulated(host: &Host, config: Config) -> (Self, Process) {
        let process = host.start("server", 2);
        let start = Self::start(process.handles().to_vec(), host.address(9000), config);
        (process.block_on(start).0, process)
    }

    pub fn real() -> (Self, Runtime) {
        Self::real_at(loopback(), Config::unchecked())
    }

    pub fn real_at(at: SocketAddr, config: Config) -> (Self, Runtime) {
        let runtime = Runtime::start(2).unwrap();
        let threads = runtime.handles().to_vec();
        let start = move || async move { Self::start(threads, at, config).await.0 };
        (runtime.handles()[0].spawn(start).wait().unwrap(), runtime)
    }

    pub fn thread(&self, thread: u16) -> Endpoint {
        Endpoint { address: self.address, thread }
    }

    fn serve(&self, fabric: &Fabric) {
        let (hold, held) = mpsc::channel::<Incoming>(1 << 20);
        let held = std::cell::RefCell::new(held);
        fabric.serve(Service::Block, move |request| assert!(hold.try_send(request).is_ok()));
        let (seen, own) = (self.seen.clone(), fabric.clone());
        fabric.serve(Service::Chunk, move |mut request| match request.op() {
            Op::Append => {
                seen.lock().unwrap().push(request.parse::<Append>().unwrap().offset_bytes);
                let body = request.take_body();
                assert!(body.is_empty() || body.as_ptr().addr().is_multiple_of(ALIGNMENT_BYTES));
                request.reply(&(), body.into());
            }
            Op::Fence => match request.parse::<Fence>().unwrap().epoch {
                Epoch::NONE => {
                    let fenced = Fenced { end_bytes: own.thread().into(), ..Default::default() };
                    spawn(async move { request.reply(&fenced, BufList::new()) });
                }
                epoch => request.refuse(Refusal::stale(Epoch(epoch.0 + 1))),
            },
            Op::Check => {
                while let Some(waiting) = held.borrow_mut().try_recv() {
                    waiting.reply(&(), BufList::new());
                }
                request.reply(&(), BufList::new());
            }
            Op::Scan => drop(request),
            _ => request.refuse(Code::Invalid.into()),
        });
    }
}

pub fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub fn client(cluster: ClusterId, config: Config) -> Fabric {
    FabricNode::new(cluster, &[Handle::current()], config).fabric(0)
}

pub fn plain_client() -> Fabric {
    client(CLUSTER, Config::unchecked())
}

pub fn append(
    fabric: &Fabric,
    to: Endpoint,
    offset_bytes: u32,
    body: impl Into<BufList>,
    timeout: Duration,
) -> Call<Append> {
    fabric.call(to, &Append { offset_bytes, ..Default::default() }, body.into(), timeout)
}

pub fn ping(fabric: &Fabric, to: Endpoint) -> Call<Append> {
    append(fabric, to, 0, Buf::default(), TIMEOUT)
}

/// Runs `test` against a server in another process, simulated and then real.
pub fn over_tcp(test: impl AsyncFn(&Server)) {
    let sim = Sim::new(1);
    let (server, _process) = Server::simulated(&sim.host("server"), Config::unchecked());
    sim.block_on(test(&server));
    drop(sim);
    let (server, _runtime) = Server::real();
    block_on(test(&server));
}

/// Runs `test` on thread 0 of the server's own process, simulated and then real.
pub fn within_a_process(test: impl AsyncFn(&Server, &Fabric)) {
    let run = async |threads, at| {
        let (server, fabric) = Server::start(threads, at, Config::unchecked()).await;
        assert!(fabric.is_local(server.thread(1)));
        test(&server, &fabric).await;
    };
    let sim = Sim::new(1);
    let process = sim.host("both").start("both", 2);
    process.block_on(run(process.handles().to_vec(), process.host().address(9000)));
    drop(sim);
    let runtime = Runtime::start(1).unwrap();
    block_on(async {
        run(vec![Handle::current(), runtime.handles()[0].clone()], loopback()).await
    });
}

/// Runs `test` over every channel, shared or not, towards both threads.
pub fn on_every_channel(test: impl AsyncFn(&Server, &Fabric, Endpoint)) {
    let both = async |server: &Server, fabric: &Fabric| {
        for thread in 0..2 {
            server.seen.lock().unwrap().clear();
            test(server, fabric, server.thread(thread)).await;
        }
    };
    for sharing in [Sharing::Mesh, Sharing::Groups(NonZeroU16::MIN)] {
        let sim = Sim::new(1);
        let (server, _process) = Server::simulated(&sim.host("server"), Config::unchecked());
        let config = Config { sharing, ..Config::unchecked() };
        sim.block_on(async { both(&server, &client(CLUSTER, config)).await });
        drop(sim);
        for medium in Medium::all() {
            let (server, _runtime) = medium.server();
            block_on(async {
                let fabric = medium.connect(&server, sharing).await;
                both(&server, &fabric).await;
                medium.assert_in_use(&fabric, &server);
            });
        }
    }
    within_a_process(both);
}

/// A call that the server answers at once, and does not record.
pub fn fence(fabric: &Fabric, to: Endpoint) -> Call<Fence> {
    fabric.call(to, &Fence::default(), BufList::new(), TIMEOUT)
}

/// Bytes that depend on `seed`.
pub fn noise(seed: u32, bytes: usize) -> Buf {
    let mut buf = BufMut::new(bytes);
    fastrand::Rng::with_seed(seed.into()).fill(&mut buf);
    buf.freeze()
}
