//! What a process tells systemd, if that started it: that it is ready, and that it still responds.

use std::{
    convert::Infallible,
    env, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    time::Duration,
};

fn send(message: &str, may_wait: bool) -> io::Result<()> {
    let Some(path) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match path.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&path),
    }?;
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(!may_wait)?;
    socket.send_to_addr(message.as_bytes(), &address).map(drop)
}

/// Readiness is sent only once, so a blocking thread waits until systemd takes the message.
pub fn notify_ready() {
    tokio::task::spawn_blocking(|| {
        if let Err(error) = send("READY=1", true) {
            tracing::warn!("cannot notify systemd: {error}");
        }
    });
}

/// The unit's `WatchdogSec`, unless that is meant for a parent of this process.
fn watchdog_timeout() -> Option<Duration> {
    let is_own =
        env::var("WATCHDOG_PID").ok().is_none_or(|it| it == std::process::id().to_string());
    let micros = env::var("WATCHDOG_USEC").ok()?.parse().ok()?;
    (is_own && micros > 0).then(|| Duration::from_micros(micros))
}

/// Resets the watchdog's timer, as before a long step during which no thread is pinged.
pub fn feed_watchdog() {
    if watchdog_timeout().is_some()
        && let Err(error) = send("WATCHDOG=1", false)
    {
        tracing::warn!("cannot feed systemd's watchdog: {error}");
    }
}

/// Feeds the watchdog several times within its timeout, each time after `ping_threads` returns.
pub async fn keep_feeding_watchdog<F: Future>(ping_threads: impl Fn() -> F) -> Infallible {
    let Some(timeout) = watchdog_timeout() else { return std::future::pending().await };
    loop {
        ping_threads().await;
        feed_watchdog();
        tokio::time::sleep(timeout / 8).await;
    }
}
