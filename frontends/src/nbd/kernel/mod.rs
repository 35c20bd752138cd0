//! A volume as `/dev/nbdN`, through the kernel's NBD client and a gateway in this process.
//!
//! `nbd-client` sets a device up so that its I/O fails when the server exits. Here I/O waits
//! instead. The next process for the volume finds the device by its label, and gives it a new
//! socket.

mod commands;

use std::{
    fs,
    io::{self, ErrorKind, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use bytes::Buf;
use cairn_netlink::{Family, require};
use cairn_reactor::net::Listener;
use cairn_security::Guard;
use parking_lot::Mutex;

use super::{
    Config, Gateway,
    wire::{self, export, info, option, reply},
};
use crate::{
    ClientRuntime,
    host::{self, Device, DeviceClaim, DeviceError, DeviceLabel, failed_to},
};

/// How often the kernel checks an unanswered request, and resends it if the socket has been
/// replaced. The kernel's default is 30 s.
const RESEND_AFTER_MS: &str = "3000";
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// The kernel's NBD driver.
pub struct Driver(Mutex<Family>);

/// A device that is being served.
pub struct Export {
    driver: Driver,
    gateway: Gateway,
    claim: DeviceClaim,
    label: DeviceLabel,
    index: u32,
    path: PathBuf,
    /// Whether the device has been removed. The lock serializes removal and reconnection.
    removed: Mutex<bool>,
}

fn block_path(index: u32) -> PathBuf {
    format!("/dev/nbd{index}").into()
}

fn find(claim: &DeviceClaim) -> Option<(u32, DeviceLabel)> {
    host::numbered_entries("/sys/block", "nbd").find_map(|index| {
        let backend = fs::read_to_string(format!("/sys/block/nbd{index}/backend")).ok()?;
        Some((index, DeviceLabel::parse(&backend).filter(|&label| claim.matches_name(label))?))
    })
}

/// Connects to this process's gateway, and returns the socket with the export's size and flags.
fn connect_gateway(claim: &DeviceClaim) -> io::Result<Result<(UnixStream, u64, u16), String>> {
    let mut stream = UnixStream::connect(claim.path_stem.with_extension("sock"))?;
    stream.read_exact(&mut [0; wire::GREETING.len() + 2])?;
    let name = claim.name.as_bytes();
    let hello = [
        &u32::from(wire::FIXED_NEWSTYLE).to_be_bytes()[..],
        &wire::OPTION_MAGIC.to_be_bytes(),
        &option::GO.to_be_bytes(),
        &wire::length(4 + name.len() + 2),
        &wire::length(name.len()),
        name,
        &[0; 2],
    ];
    stream.write_all(&hello.concat())?;
    let mut params = None;
    loop {
        let mut head = [[0; 4]; 5];
        stream.read_exact(head.as_flattened_mut())?;
        let [.., kind, length] = head.map(u32::from_be_bytes);
        let mut body = vec![0; length as usize];
        stream.read_exact(&mut body)?;
        let mut fields = &body[..];
        match (kind, params) {
            (reply::INFO, None) if fields.try_get_u16() == Ok(info::EXPORT) => {
                params = fields.try_get_u64().ok().zip(fields.try_get_u16().ok());
            }
            (reply::INFO, _) => {}
            (reply::ACK, Some((size_bytes, flags))) => return Ok(Ok((stream, size_bytes, flags))),
            _ => return Ok(Err(String::from_utf8_lossy(&body).into_owned())),
        }
    }
}

impl Driver {
    pub fn open() -> Result<Self, DeviceError> {
        Family::open("nbd").map(|family| Self(family.into())).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => DeviceError::NoNbd,
            _ => failed_to("reach the kernel's NBD client")(cause),
        })
    }

    /// Removes the name's device, and returns its path. Its waiting I/O fails.
    pub fn remove(&self, claim: &DeviceClaim) -> Result<PathBuf, DeviceError> {
        let (index, _) = find(claim).ok_or_else(|| DeviceError::NoDevice(claim.name.clone()))?;
        let removed = self.0.lock().call(commands::DISCONNECT, &commands::device(index));
        removed.map_err(failed_to("remove the device"))?;
        Ok(block_path(index))
    }

    /// Attaches the volume, and creates its device or reconnects the existing one.
    pub fn start(self, runtime: &ClientRuntime, claim: DeviceClaim) -> Result<Export, DeviceError> {
        let volume = runtime.open(&claim.name)?;
        let label = claim.label(&volume);
        let found = find(&claim);
        if let Some((index, _)) = found.filter(|&(_, found)| found != label) {
            return Err(DeviceError::Replaced(block_path(index)));
        }
        if found.is_some() && !volume.is_read_only() {
            runtime.run(async move |fabric| volume.reattach(&fabric).await)?;
        }
        let config = Config { ignores_no_hole: true, ..Config::new(Guard::without_credential()) };
        let gateway = Gateway::new(runtime.client.clone(), config);
        let (serving, socket) = (gateway.clone(), claim.path_stem.with_extension("sock"));
        let listening = runtime.run(async move |fabric| {
            serving.start(fabric);
            Listener::bind_unix(&socket).map(|listener| drop(serving.listen(listener)))
        });
        listening.map_err(|error| DeviceError::Refused(error.to_string()))?;
        let index = self.connect(&claim, label, found.map(|(index, _)| index))?;
        let path = block_path(index);
        Ok(Export { driver: self, gateway, claim, label, index, path, removed: false.into() })
    }

    /// Gives a new connection to the device `index`, or else to a free one.
    fn connect(
        &self,
        claim: &DeviceClaim,
        label: DeviceLabel,
        index: Option<u32>,
    ) -> Result<u32, DeviceError> {
        let failed = failed_to("connect the kernel's NBD client");
        let (stream, size_bytes, flags) =
            connect_gateway(claim).map_err(&failed)?.map_err(DeviceError::Refused)?;
        // Gateways do not offer WRITE_ZEROES to the kernel, but this one ignores NO_HOLE, so it
        // can.
        let zeroes = if flags & export::READ_ONLY == 0 { export::SEND_WRITE_ZEROES } else { 0 };
        let (label, socket) = (label.to_string(), stream.as_raw_fd());
        let settings = commands::settings(index, size_bytes, flags | zeroes, &label, socket);
        let command = if index.is_some() { commands::RECONFIGURE } else { commands::CONNECT };
        let reply = self.0.lock().call(command, &settings).map_err(&failed)?;
        let given = || require(&reply, commands::INDEX).map(u32::from_ne_bytes);
        let index = index.map_or_else(given, Ok).map_err(&failed)?;
        fs::write(format!("/sys/block/nbd{index}/queue/io_timeout"), RESEND_AFTER_MS)
            .map_err(failed)?;
        Ok(index)
    }
}

impl Device for Export {
    fn path(&self) -> &Path {
        &self.path
    }

    fn wait(&self) -> Result<(), DeviceError> {
        loop {
            thread::sleep(WATCH_INTERVAL);
            let removed = self.removed.lock();
            if *removed {
                return Ok(());
            } else if self.gateway.connections() > 0 {
                continue;
            }
            // The kernel ignores a new socket until it has seen the old one close, so this repeats.
            let exists = || find(&self.claim) == Some((self.index, self.label));
            if !exists() {
                return Ok(());
            }
            if let Err(error) = self.driver.connect(&self.claim, self.label, Some(self.index)) {
                return if exists() { Err(error) } else { Ok(()) };
            }
        }
    }

    fn remove(&self) -> Result<(), DeviceError> {
        let mut removed = self.removed.lock();
        *removed = true;
        self.driver.remove(&self.claim)?;
        while self.gateway.connections() > 0 {
            thread::sleep(WATCH_INTERVAL / 10);
        }
        fs::remove_file(self.claim.path_stem.with_extension("sock")).ok();
        Ok(())
    }
}
