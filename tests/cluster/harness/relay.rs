//! A relay on loopback in front of a node's fabric port. The node's heartbeats do not pass it.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard, mpsc},
    thread,
    time::{Duration, Instant},
};

use super::{Cluster, eventually, free_address};

/// What the relay does to the bytes that pass.
pub trait Interceptor: Default + Send + 'static {
    /// May change the bytes, and returns how long to delay them.
    fn intercept(&mut self, data: &mut Vec<u8>, is_request: bool) -> Duration;
}

/// Delays every reply by this long.
impl Interceptor for Duration {
    fn intercept(&mut self, _: &mut Vec<u8>, is_request: bool) -> Duration {
        if is_request { Self::ZERO } else { *self }
    }
}

/// A TCP relay that passes a node's fabric traffic through the `Interceptor` `M`.
pub struct Relay<M>(Arc<Mutex<M>>);

fn pump<M: Interceptor>(mut from: TcpStream, mut to: TcpStream, with: &Mutex<M>, requests: bool) {
    let (sender, held) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        for (due, data) in held {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&data).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both).ok();
    });
    let mut buffer = vec![0; 1 << 16];
    while let Ok(bytes @ 1..) = from.read(&mut buffer) {
        let mut data = buffer[..bytes].to_vec();
        let delay = with.lock().unwrap().intercept(&mut data, requests);
        if sender.send((Instant::now() + delay, data)).is_err() {
            break;
        }
    }
}

impl<M: Interceptor> Relay<M> {
    /// Moves a node to another port, and relays to it from the one that the others know.
    pub fn interpose(cluster: &mut Cluster, name: &str) -> Self {
        cluster.configure(name, "fabric", "shared_memory", false);
        let (mut config, hidden) = (cluster.config(name), free_address());
        let known: SocketAddr = config["listen"].as_str().unwrap().parse().unwrap();
        config.insert("advertise".into(), known.to_string().into());
        config.insert("listen".into(), hidden.clone().into());
        cluster.replace_config(name, &config);
        cluster.kill(name);
        let mut listener = None;
        eventually("its port is free", || {
            listener = TcpListener::bind(known).ok();
            listener.is_some()
        });
        cluster.restart(name);
        let relay = Self(Arc::default());
        let shared = Arc::downgrade(&relay.0);
        thread::spawn(move || {
            for caller in listener.unwrap().incoming().flatten() {
                let Some(with) = shared.upgrade() else { return };
                let Ok(callee) = TcpStream::connect(&hidden) else { continue };
                for (from, to, requests) in [(&caller, &callee, true), (&callee, &caller, false)] {
                    let (from, to, with) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), with.clone());
                    to.set_nodelay(true).ok();
                    thread::spawn(move || pump(from, to, &with, requests));
                }
            }
        });
        relay
    }

    pub fn lock(&self) -> MutexGuard<'_, M> {
        self.0.lock().unwrap()
    }
}
