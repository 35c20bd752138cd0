//! Reads and writes a connection's bytes, with or without TLS.

use std::{cell::RefCell, io, mem, os::fd::OwnedFd, rc::Rc, time::Duration};

use cairn_fabric::tls;
use cairn_reactor::{
    Buf, BufList, BufMut,
    net::{DetachedStream, Interrupt, Reader, Stream},
    timeout,
};
use cairn_security::{Guard, Principal, RECORD_BYTES_MAX, RecordLayer, ServerHandshake};

use super::saved::SavedStream;

/// How much is encrypted ahead of the socket.
const SEND_BYTES_MAX: usize = 128 << 10;
const CLOSE_NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);

/// The receiving side. Its methods are those of a [`Reader`].
pub struct StreamReader {
    reader: Reader,
    tls: Option<TlsReader>,
}

/// The TLS state of a [`StreamReader`].
struct TlsReader {
    records: Rc<RefCell<RecordLayer>>,
    /// One decrypted record, or the bytes that an interrupted read has put back. `at` bytes of it
    /// have been read.
    plain: Vec<u8>,
    at: usize,
    ended: bool,
}

/// A connection that belongs to no thread, so that it can move to another thread or be saved.
pub struct DetachedConnection {
    stream: DetachedStream,
    /// Everything but the TLS session, which is in `records` until the connection is saved.
    buffered: SavedStream,
    records: Option<RecordLayer>,
}

/// The sending side.
pub struct StreamWriter {
    stream: Stream,
    records: Option<Rc<RefCell<RecordLayer>>>,
    /// Bytes in wire format, which are sent before any others.
    unsent: BufList,
    /// Once it is raised, sending does not wait for the peer.
    pub interrupt: Interrupt,
}

impl TlsReader {
    fn new(records: RecordLayer, plain: Vec<u8>, ended: bool) -> Self {
        Self { records: Rc::new(RefCell::new(records)), plain, at: 0, ended }
    }

    /// Waits for unread bytes, and returns false at the end of the stream.
    async fn fill(&mut self, reader: &mut Reader) -> io::Result<bool> {
        while self.at == self.plain.len() {
            if self.ended || reader.at_end().await? {
                return Ok(false);
            }
            let bytes = tls::await_record(reader).await?;
            self.plain.clear();
            self.plain.shrink_to(RECORD_BYTES_MAX);
            self.at = 0;
            let record = &reader.buffered()[..bytes];
            self.ended = !self.records.borrow_mut().decrypt(record, &mut self.plain)?;
            reader.consume(bytes);
        }
        Ok(true)
    }

    /// Takes at least one byte, and at most `len`.
    async fn read_some(&mut self, reader: &mut Reader, len: usize) -> io::Result<&[u8]> {
        if !self.fill(reader).await? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (start, end) = (self.at, self.plain.len().min(self.at + len));
        self.at = end;
        Ok(&self.plain[start..end])
    }

    async fn read_into(&mut self, reader: &mut Reader, into: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < into.len() {
            match self.read_some(reader, into.len() - done).await {
                Ok(piece) => {
                    into[done..][..piece.len()].copy_from_slice(piece);
                    done += piece.len();
                }
                Err(error) => {
                    if error.kind() == io::ErrorKind::Interrupted {
                        (self.plain, self.at) = (into[..done].to_vec(), 0);
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

impl StreamReader {
    pub fn new(reader: Reader) -> Self {
        Self { reader, tls: None }
    }

    /// No interrupt may be set, since a TLS handshake cannot be saved half-way.
    pub async fn start_tls(&mut self, guard: &Guard) -> io::Result<()> {
        let mut handshake = ServerHandshake::new(guard)?;
        tls::shake_hands(&mut handshake.session, &mut self.reader).await?;
        tls::flush(&mut handshake.session, self.reader.stream()).await?;
        self.tls = Some(TlsReader::new(handshake.finish()?, Vec::new(), false));
        Ok(())
    }

    /// The client's authenticated identity, once it has started TLS.
    pub fn client(&self) -> Option<Principal> {
        self.tls.as_ref().map(|tls| tls.records.borrow().peer().clone())
    }

    pub fn stream(&self) -> &Stream {
        self.reader.stream()
    }

    pub fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        self.reader.set_interrupt(interrupt);
    }

    pub fn writer(&self) -> StreamWriter {
        StreamWriter {
            stream: self.stream().clone(),
            records: self.tls.as_ref().map(|tls| tls.records.clone()),
            unsent: BufList::new(),
            interrupt: Interrupt::default(),
        }
    }

    /// `unsent` is from [`StreamWriter::into_unsent`]. Panics if a writer still shares the TLS
    /// state.
    pub fn detach(self, unsent: Vec<u8>) -> DetachedConnection {
        let (stream, unread) = self.reader.detach();
        let mut buffered = SavedStream { unread: unread.to_vec(), unsent, ..Default::default() };
        let records = self.tls.map(|TlsReader { records, mut plain, at, ended }| {
            (buffered.decrypted, buffered.tls_ended) = (plain.split_off(at), ended);
            Rc::into_inner(records).expect("there is no writer").into_inner()
        });
        DetachedConnection { stream, buffered, records }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.tls.as_ref().map_or(self.reader.buffered().len(), |tls| tls.plain.len() - tls.at)
    }

    pub async fn at_end(&mut self) -> io::Result<bool> {
        match &mut self.tls {
            None => self.reader.at_end().await,
            Some(tls) => Ok(!tls.fill(&mut self.reader).await?),
        }
    }

    pub async fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let Some(tls) = &mut self.tls else { return self.reader.read_array().await };
        let mut array = [0; N];
        tls.read_into(&mut self.reader, &mut array).await.map(|()| array)
    }

    pub async fn read_buf(&mut self, len: usize) -> io::Result<Buf> {
        let Some(tls) = &mut self.tls else { return self.reader.read_buf(len).await };
        let mut buf = BufMut::new(len);
        tls.read_into(&mut self.reader, &mut buf).await.map(|()| buf.freeze())
    }

    /// Discards at least one byte and at most `len`, and says how many.
    pub async fn skip_some(&mut self, len: usize) -> io::Result<usize> {
        if let Some(tls) = &mut self.tls {
            return Ok(tls.read_some(&mut self.reader, len).await?.len());
        }
        self.reader.peek(1).await?;
        let ready = self.reader.buffered().len().min(len);
        self.reader.consume(ready);
        Ok(ready)
    }
}

impl DetachedConnection {
    /// Binds the connection to the calling thread. The reader may read `window_bytes` ahead.
    pub fn attach(self, window_bytes: usize) -> (StreamReader, StreamWriter) {
        let SavedStream { unread, unsent, decrypted, tls_ended, .. } = self.buffered;
        let mut reader = Reader::resume(&self.stream.attach(), &unread);
        reader.limit_window(window_bytes);
        let tls = self.records.map(|records| TlsReader::new(records, decrypted, tls_ended));
        let reader = StreamReader { reader, tls };
        let writer = StreamWriter { unsent: Buf::copy_from(&unsent).into(), ..reader.writer() };
        (reader, writer)
    }

    pub fn client(&self) -> Option<&Principal> {
        self.records.as_ref().map(RecordLayer::peer)
    }

    /// Another handle on its socket.
    pub fn stream(&self) -> DetachedStream {
        self.stream.clone()
    }

    pub fn save(self) -> io::Result<(SavedStream, OwnedFd)> {
        let tls = self.records.map(|records| records.save());
        Ok((SavedStream { tls, ..self.buffered }, self.stream.into_descriptor()?))
    }

    pub fn restore(mut saved: SavedStream, socket: OwnedFd) -> io::Result<Self> {
        let records = saved.tls.take().map(RecordLayer::restore).transpose()?;
        Ok(Self { stream: DetachedStream::from_descriptor(socket)?, buffered: saved, records })
    }
}

impl StreamWriter {
    /// The bytes that the writer has accepted and not yet sent.
    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Sends some bytes, and returns the part of `data` that it has not accepted.
    pub async fn send(&mut self, mut data: BufList) -> io::Result<BufList> {
        if self.unsent.is_empty() {
            if self.records.is_none() {
                return self.stream.send_unless(data, &self.interrupt).await;
            }
            let mut wire = Vec::new();
            self.encode_some(&mut data, &mut wire);
            self.unsent = Buf::copy_from(&wire).into();
        }
        self.unsent = self.stream.send_unless(mem::take(&mut self.unsent), &self.interrupt).await?;
        Ok(data)
    }

    /// Moves the start of `data` to `wire`, in the form in which it is sent.
    fn encode_some(&self, data: &mut BufList, wire: &mut Vec<u8>) {
        let mut plain = Vec::with_capacity(data.len().min(SEND_BYTES_MAX));
        for piece in &*data {
            plain.extend_from_slice(&piece[..piece.len().min(SEND_BYTES_MAX - plain.len())]);
            if plain.len() == SEND_BYTES_MAX {
                break;
            }
        }
        data.advance(plain.len());
        // With room for the records' headers and tags.
        wire.reserve(plain.len() + 256);
        match &self.records {
            Some(records) => records.borrow_mut().encrypt(&plain, |it| wire.extend_from_slice(it)),
            None => wire.append(&mut plain),
        }
    }

    pub async fn send_all(mut self, mut data: BufList) -> io::Result<()> {
        while !data.is_empty() || !self.unsent.is_empty() {
            data = self.send(data).await?;
        }
        Ok(())
    }

    /// The unsent bytes followed by `data`, all in wire format.
    pub fn into_unsent(self, mut data: BufList) -> Vec<u8> {
        let mut wire = Vec::new();
        self.unsent.iter().for_each(|piece| wire.extend_from_slice(piece));
        while !data.is_empty() {
            self.encode_some(&mut data, &mut wire);
        }
        wire
    }

    pub async fn close(mut self) {
        if let Some(records) = &self.records {
            self.unsent.push(Buf::copy_from(&records.borrow_mut().close_notify()));
            timeout(CLOSE_NOTIFY_TIMEOUT, self.stream.send_all(self.unsent)).await.ok();
        }
        self.stream.shutdown();
    }
}
