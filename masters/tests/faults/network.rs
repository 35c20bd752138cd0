//! A TCP proxy before each master. It knows a caller by its source address, which `syscalls` sets.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
};

pub fn source_address(master: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 78, 0, u8::try_from(master + 1).unwrap())
}

pub struct Network {
    /// The proxies' addresses, which are the masters' addresses to everyone else.
    pub addresses: Vec<String>,
    links: Mutex<Links>,
}

struct Links {
    /// Where each master that is plugged in listens, and how often it has been plugged in.
    masters: Vec<(Option<SocketAddr>, u64)>,
    /// The connections from the first master to the second are held up.
    cut: BTreeSet<(usize, usize)>,
}

impl Network {
    pub fn start(size: usize) -> Arc<Self> {
        let bind = |_| std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let listeners: Vec<_> = (0..size).map(bind).collect();
        let network = Arc::new(Self {
            addresses: listeners.iter().map(|it| it.local_addr().unwrap().to_string()).collect(),
            links: Mutex::new(Links { masters: vec![(None, 0); size], cut: BTreeSet::new() }),
        });
        for (to, listener) in listeners.into_iter().enumerate() {
            listener.set_nonblocking(true).unwrap();
            let (listener, network) = (TcpListener::from_std(listener).unwrap(), network.clone());
            tokio::spawn(async move {
                loop {
                    let (caller, source) = listener.accept().await.unwrap();
                    let from = (0..size).find(|&it| source.ip() == IpAddr::V4(source_address(it)));
                    tokio::spawn(network.clone().forward(caller, from, to));
                }
            });
        }
        network
    }

    pub fn cut(&self, links: impl Iterator<Item = (usize, usize)>) {
        self.links.lock().unwrap().cut.extend(links);
    }

    /// What the cut links have held up arrives late, as with TCP.
    pub fn heal(&self) {
        self.links.lock().unwrap().cut.clear();
    }

    pub fn plug_in(&self, master: usize, address: SocketAddr) {
        let master = &mut self.links.lock().unwrap().masters[master];
        *master = (Some(address), master.1 + 1);
    }

    /// Nothing that the master sends from now on arrives.
    pub fn unplug(&self, master: usize) {
        self.links.lock().unwrap().masters[master].0 = None;
    }

    /// `from` is `None` for a client, whose links are never cut.
    async fn forward(
        self: Arc<Self>,
        mut caller: TcpStream,
        from: Option<usize>,
        to: usize,
    ) -> io::Result<()> {
        let ends = |links: &Links| (from.map(|from| links.masters[from]), links.masters[to]);
        let opened = ends(&self.links.lock().unwrap());
        let (None | Some((Some(_), _)), (Some(address), _)) = opened else { return Ok(()) };
        let mut master = TcpStream::connect(address).await?;
        caller.set_nodelay(true)?;
        master.set_nodelay(true)?;
        let is_cut = || {
            let links = self.links.lock().unwrap();
            if ends(&links) != opened {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            Ok(from.is_some_and(|from| links.cut.contains(&(from, to))))
        };
        let (caller, master) = (caller.split(), master.split());
        tokio::select! {
            result = copy(caller.0, master.1, is_cut) => result,
            result = copy(master.0, caller.1, is_cut) => result,
        }
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    is_cut: impl Fn() -> io::Result<bool>,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        while is_cut()? {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        if length == 0 {
            return Ok(());
        }
        to.write_all(&buffer[..length]).await?;
    }
}
