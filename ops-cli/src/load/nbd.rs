//! A minimal NBD client, for `cairn bench` and the simulator.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cairn_reactor::net::{Reader, Stream};
use cairn_reactor::sync::{Notify, oneshot};
use cairn_reactor::{Buf, BufList, Task, spawn, timeout};

use super::job::Target;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const FIXED_NEWSTYLE: u32 = 1;
const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_BYTES_MAX: u32 = 4096;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;

/// The data, or an error number.
type Answer = Result<Buf, u32>;

#[derive(Default)]
struct Shared {
    /// By cookie: the length of the answer's data, and who waits for it.
    in_flight: RefCell<BTreeMap<u64, (usize, oneshot::Sender<Answer>)>>,
    last_cookie: Cell<u64>,
    unsent: RefCell<BufList>,
    has_unsent: Notify,
    is_broken: Cell<bool>,
}

/// One pipelined connection to a gateway's Unix socket.
pub struct NbdClient {
    /// The export's size, which a connection keeps.
    pub size_bytes: u64,
    stream: Stream,
    shared: Rc<Shared>,
    _tasks: [Task<()>; 2],
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("within the message")
}

/// Returns the export's size.
async fn handshake(reader: &mut Reader, export: &str) -> Result<u64> {
    let greeting = reader.read_array::<18>().await?;
    ensure!(greeting.starts_with(b"NBDMAGICIHAVEOPT"), "it does not speak NBD");
    let length = u32::try_from(export.len())?;
    let option = [
        &FIXED_NEWSTYLE.to_be_bytes()[..],
        b"IHAVEOPT",
        &OPTION_GO.to_be_bytes(),
        &(length + 6).to_be_bytes(),
        &length.to_be_bytes(),
        export.as_bytes(),
        &[0, 0],
    ];
    reader.stream().send_all(Buf::copy_from(&option.concat()).into()).await?;
    let mut size_bytes = 0;
    loop {
        let head = reader.read_array::<20>().await?;
        let [kind, length] = [12, 16].map(|at| u32::from_be_bytes(field(&head, at)));
        ensure!(length <= REPLY_BYTES_MAX, "its answer is too long");
        let body = reader.read_buf(length as usize).await?;
        match kind {
            REPLY_ACK => return Ok(size_bytes),
            REPLY_INFO if body.len() >= 10 && body.starts_with(&[0, 0]) => {
                size_bytes = u64::from_be_bytes(field(&body, 2));
            }
            _ if kind >> 31 == 1 => bail!("{}", String::from_utf8_lossy(&body)),
            _ => {}
        }
    }
}

impl Shared {
    async fn receive(&self, reader: &mut Reader) -> Option<()> {
        let head = reader.read_array::<16>().await.ok()?;
        let [magic, error] = [0, 4].map(|at| u32::from_be_bytes(field(&head, at)));
        let found = self.in_flight.borrow_mut().remove(&u64::from_be_bytes(field(&head, 8)));
        let (length, waiter) = found.filter(|_| magic == SIMPLE_REPLY_MAGIC)?;
        let answer = if error == 0 { Ok(reader.read_buf(length).await.ok()?) } else { Err(error) };
        let _ = waiter.send(answer);
        Some(())
    }
}

impl NbdClient {
    /// Fails unless the export has `size_bytes`, and begins with `mark` if that is given.
    pub(super) async fn connect(
        socket: &Path,
        export: &str,
        size_bytes: u64,
        mark: Option<Buf>,
    ) -> Result<Self> {
        const WRONG_VOLUME: &str = "the export of that name is another volume";
        let nbd = Self::open(socket, export).await?;
        ensure!(nbd.size_bytes == size_bytes, WRONG_VOLUME);
        if let Some(mark) = mark {
            ensure!(nbd.call(READ, 0, mark.len(), Buf::default()).await? == mark, WRONG_VOLUME);
        }
        Ok(nbd)
    }

    /// Connects to an export. If the gateway refuses, the error is its text.
    pub async fn open(socket: &Path, export: &str) -> Result<Self> {
        let stream = Stream::connect_unix(socket).await?;
        let mut reader = Reader::new(&stream);
        let found = timeout(HANDSHAKE_TIMEOUT, handshake(&mut reader, export)).await;
        let size_bytes = found.ok().context("it does not answer")??;
        let shared = Rc::<Shared>::default();
        let (sending, receiving, writer) = (shared.clone(), shared.clone(), stream.clone());
        let send = async move {
            loop {
                let unsent = sending.unsent.take();
                if unsent.is_empty() {
                    sending.has_unsent.notified().await;
                } else if writer.send_all(unsent).await.is_err() {
                    return writer.shutdown();
                }
            }
        };
        let receive = async move {
            while receiving.receive(&mut reader).await.is_some() {}
            receiving.is_broken.set(true);
            receiving.in_flight.take();
        };
        let _tasks = [spawn(send).abort_on_drop(), spawn(receive).abort_on_drop()];
        Ok(Self { size_bytes, stream, shared, _tasks })
    }

    /// Closes the connection at once, which fails the requests in flight.
    pub fn close(&self) {
        self.stream.shutdown();
    }

    /// Sends NBD_CMD_DISC. The gateway answers by closing the connection.
    pub async fn disconnect(&self) {
        let _ = timeout(HANDSHAKE_TIMEOUT, self.call(DISCONNECT, 0, 0, Buf::default())).await;
    }

    /// Sends a request, and returns the data of a read. An error reply is a [`std::io::Error`].
    pub async fn call(
        &self,
        command: u16,
        offset_bytes: u64,
        length: usize,
        data: Buf,
    ) -> Result<Buf> {
        const BROKEN: &str = "the gateway has closed the connection; see its log";
        let shared = &*self.shared;
        ensure!(!shared.is_broken.get(), BROKEN);
        shared.last_cookie.update(|cookie| cookie + 1);
        let (cookie, (waiter, answer)) = (shared.last_cookie.get(), oneshot::channel());
        let reply_bytes = if command == READ { length } else { 0 };
        shared.in_flight.borrow_mut().insert(cookie, (reply_bytes, waiter));
        let head = [
            &REQUEST_MAGIC.to_be_bytes()[..],
            &[0, 0],
            &command.to_be_bytes(),
            &cookie.to_be_bytes(),
            &offset_bytes.to_be_bytes(),
            &u32::try_from(length)?.to_be_bytes(),
        ];
        shared.unsent.borrow_mut().push(Buf::copy_from(&head.concat()));
        shared.unsent.borrow_mut().push(data);
        shared.has_unsent.notify_all();
        let answer = answer.await.ok().context(BROKEN)?;
        Ok(answer.map_err(|error| std::io::Error::from_raw_os_error(error.cast_signed()))?)
    }
}

impl Target for NbdClient {
    async fn read(&self, offset_bytes: u64, length_bytes: u64) -> Result<()> {
        self.call(READ, offset_bytes, length_bytes.try_into()?, Buf::default()).await.map(drop)
    }

    async fn write(&self, offset_bytes: u64, data: Buf) -> Result<()> {
        self.call(WRITE, offset_bytes, data.len(), data).await.map(drop)
    }
}
