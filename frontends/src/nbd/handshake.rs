//! Fixed newstyle negotiation.

use std::{io, mem, time::Duration};

use cairn_client::{Error, Volume};
use cairn_protocol::BLOCK_BYTES;
use cairn_reactor::{Buf, Instant, net::Interrupt, now, timeout_at};
use cairn_security::{Access, Principal};

use super::{
    desk::{Desk, Seat},
    exports::Unavailable,
    line::Inlet,
    peer::{Ending, Extensions},
    request::Terms,
    saved::Negotiation,
    wire::{self, ALLOCATION_CONTEXT, Fields, export, info, option, reply},
};

/// Room for a name and a few queries of the greatest length.
const OPTION_MAX_BYTES: u32 = 16 << 10;
/// Up to this much time spent waiting for the cluster is added to the handshake's deadline.
const GRACE_MAX: Duration = Duration::from_secs(60);

/// One connection's negotiation, from the greeting until the client has chosen an export.
pub struct Handshake<'a> {
    desk: &'a Desk,
    reader: &'a mut Inlet,
    /// The client's authenticated identity, once it has started TLS.
    client: Option<Principal>,
    /// Whether the client may also be served without TLS.
    admits_plaintext: bool,
    deadline: Instant,
    grace: Duration,
    state: &'a mut Negotiation,
    interrupt: Interrupt,
    /// Replies that have not been sent yet.
    output: Vec<u8>,
}

/// An error reply to an option.
struct Refusal(u32, String);

impl Refusal {
    fn malformed() -> Self {
        Self(reply::ERR_INVALID, "the option is malformed".to_owned())
    }
}

impl From<Unavailable> for Refusal {
    fn from(cause: Unavailable) -> Self {
        match cause {
            Unavailable::Client(Error::InUse(_))
            | Unavailable::Crowded(_)
            | Unavailable::Greedy(_)
            | Unavailable::Outdated(_)
            | Unavailable::Denied(_) => Self(reply::ERR_POLICY, cause.to_string()),
            // NBD has no code for "try later". Clients read `ERR_UNKNOWN` as a deleted volume.
            Unavailable::Client(ref error) if error.is_transient() => {
                Self(reply::ERR_SHUTDOWN, cause.to_string())
            }
            Unavailable::TimedOut => Self(reply::ERR_SHUTDOWN, cause.to_string()),
            _ => Self(reply::ERR_UNKNOWN, cause.to_string()),
        }
    }
}

fn violation(text: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text)
}

async fn by<T>(deadline: Instant, io: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout_at(deadline, io).await.map_err(|_| io::ErrorKind::TimedOut)?
}

impl<'a> Handshake<'a> {
    /// Raising `interrupt` makes the handshake fail with [`io::ErrorKind::Interrupted`] when it
    /// next waits for an option. A new `Handshake` can then resume from `state`.
    pub fn new(
        desk: &'a Desk,
        reader: &'a mut Inlet,
        state: &'a mut Negotiation,
        interrupt: Interrupt,
    ) -> Self {
        reader.set_interrupt(Some(interrupt.clone()));
        Self {
            desk,
            client: reader.client(),
            admits_plaintext: desk.admits_plaintext(reader.stream()),
            reader,
            deadline: now() + desk.config().handshake_timeout,
            grace: GRACE_MAX,
            state,
            interrupt,
            output: Vec::new(),
        }
    }

    /// Negotiates until the client has an export, or gives up.
    pub async fn run(mut self, is_greeted: bool) -> io::Result<Option<(Seat, Terms)>> {
        let offered = wire::FIXED_NEWSTYLE | wire::NO_ZEROES;
        if !is_greeted {
            self.output.extend([wire::GREETING, &offered.to_be_bytes()].concat());
            self.flush().await?;
        }
        let flags = match self.state.client_flags {
            Some(flags) => flags,
            None => u32::from_be_bytes(by(self.deadline, self.reader.read_array()).await?),
        };
        self.state.client_flags = Some(flags);
        if flags & !u32::from(offered) != 0 {
            return Err(violation("the client set unknown flags"));
        }
        loop {
            let data = self.next_option().await?;
            let began = now();
            let outcome = match self.state.option {
                option::ABORT => {
                    self.reply(reply::ACK, &[]);
                    return self.flush().await.map(|()| None);
                }
                option::STARTTLS if data.is_empty() && self.offers_tls() => {
                    self.start_tls().await?;
                    continue;
                }
                option::EXPORT_NAME if self.require_tls().is_err() => return Ok(None),
                option::EXPORT_NAME => {
                    // This option has no way to refuse but closing.
                    let Ok((seat, terms)) = self.seat(&data).await else { return Ok(None) };
                    self.output.extend(terms.size_bytes.to_be_bytes());
                    self.output.extend(export_flags(&terms).to_be_bytes());
                    if flags & u32::from(wire::NO_ZEROES) == 0 {
                        self.output.extend([0; 124]);
                    }
                    Some((seat, terms))
                }
                _ => match self.answer(&data).await {
                    Ok(outcome) => {
                        self.reply(reply::ACK, &[]);
                        outcome
                    }
                    Err(Refusal(code, text)) => {
                        self.reply(code, &[wire::string(&text)]);
                        None
                    }
                },
            };
            let waited = began.elapsed().min(self.grace);
            (self.deadline, self.grace) = (self.deadline + waited, self.grace - waited);
            match (self.flush().await, outcome) {
                (Ok(()), None) => {}
                (Ok(()), outcome) => return Ok(outcome),
                (Err(error), outcome) => {
                    if let Some((seat, _)) = outcome {
                        seat.export.leave(seat.member, Ending::Unused).await;
                    }
                    return Err(error);
                }
            }
        }
    }

    fn offers_tls(&self) -> bool {
        let is_tcp = self.reader.stream().peer_addr().is_some();
        is_tcp && self.client.is_none() && self.desk.config().guard.has_certificate()
    }

    fn require_tls(&self) -> Result<(), Refusal> {
        if self.client.is_some() || self.admits_plaintext {
            return Ok(());
        }
        let text = "this gateway needs TLS and a client's certificate; use nbds://";
        self.desk.report_refusal(&io::Error::other(text));
        Err(Refusal(reply::ERR_TLS_REQD, text.to_owned()))
    }

    async fn start_tls(&mut self) -> io::Result<()> {
        self.reply(reply::ACK, &[]);
        self.flush().await?;
        self.reader.set_interrupt(None);
        let started = by(self.deadline, self.reader.start_tls(&self.desk.config().guard)).await;
        started.inspect_err(|error| self.desk.report_refusal(error))?;
        self.reader.set_interrupt(Some(self.interrupt.clone()));
        self.client = self.reader.client();
        // Options from before TLS are not authenticated, so forget them.
        (self.state.structured, self.state.allocation) = (false, None);
        Ok(())
    }

    async fn next_option(&mut self) -> io::Result<Buf> {
        // Otherwise a client that always has another option ready would never time out.
        if now() > self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let bytes = match self.state.option_bytes {
            Some(bytes) => bytes,
            None => self.next_option_header().await?,
        };
        self.state.option_bytes = Some(bytes);
        let data = by(self.deadline, self.reader.read_buf(bytes as usize)).await?;
        self.state.option_bytes = None;
        Ok(data)
    }

    /// Returns the length of the option's data.
    async fn next_option_header(&mut self) -> io::Result<u32> {
        let head: [u8; 16] = by(self.deadline, self.reader.read_array()).await?;
        let mut fields = Fields(&head);
        match (fields.u64(), fields.u32(), fields.u32()) {
            (Some(wire::OPTION_MAGIC), Some(option), Some(bytes @ ..=OPTION_MAX_BYTES)) => {
                self.state.option = option;
                Ok(bytes)
            }
            _ => Err(violation("an option is too long or has the wrong magic number")),
        }
    }

    /// Queues every reply to an option except the final one.
    async fn answer(&mut self, data: &[u8]) -> Result<Option<(Seat, Terms)>, Refusal> {
        if self.state.option == option::STARTTLS && (self.client.is_some() || self.offers_tls()) {
            return Err(Refusal::malformed());
        }
        self.require_tls()?;
        match self.state.option {
            option::LIST | option::STRUCTURED_REPLY if !data.is_empty() => {
                return Err(Refusal::malformed());
            }
            option::LIST => {
                for name in self.desk.list(self.client.as_ref()).await? {
                    self.reply(reply::SERVER, &[&wire::length(name.len()), name.as_bytes()]);
                }
            }
            option::STRUCTURED_REPLY => self.state.structured = true,
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => self.contexts(data)?,
            option::INFO => {
                let (name, wants_name) = parse_info(data).ok_or_else(Refusal::malformed)?;
                self.desk.access(self.client.as_ref(), &String::from_utf8_lossy(name)).await?;
                let volume = self.desk.exports.inspect(&String::from_utf8_lossy(name)).await?;
                self.describe(&self.terms(&volume), wants_name.then_some(name));
            }
            option::GO => {
                let (name, wants_name) = parse_info(data).ok_or_else(Refusal::malformed)?;
                let (seat, terms) = self.seat(name).await?;
                self.describe(&terms, wants_name.then_some(name));
                return Ok(Some((seat, terms)));
            }
            _ => return Err(Refusal(reply::ERR_UNSUP, "the option is not supported".to_owned())),
        }
        Ok(None)
    }

    async fn seat(&self, name: &[u8]) -> Result<(Seat, Terms), Unavailable> {
        let (stream, client) = (self.reader.stream().clone().detach(), self.client.as_ref());
        let (structured, allocation) = (self.state.structured, self.state.allocation.is_some());
        let peer = self.desk.identify(stream, client, Extensions { structured, allocation }).await;
        // Many clients do not show the text of a refusal.
        let seat = (self.desk.seat(client, peer, &String::from_utf8_lossy(name)).await)
            .inspect_err(|cause| tracing::warn!(%cause, "refusing an NBD client"))?;
        let terms = self.terms(&seat.export.volume);
        Ok((seat, terms))
    }

    fn terms(&self, volume: &Volume) -> Terms {
        Terms {
            size_bytes: volume.size_bytes(),
            read_only: volume.is_read_only()
                || !matches!(self.desk.access_to(self.client.as_ref(), volume), Ok(Access::Write)),
            structured: self.state.structured,
            allocation: self.state.allocation.as_deref() == Some(volume.name().as_bytes()),
        }
    }

    fn describe(&mut self, terms: &Terms, name: Option<&[u8]>) {
        let (size, flags) = (terms.size_bytes.to_be_bytes(), export_flags(terms).to_be_bytes());
        self.reply(reply::INFO, &[&info::EXPORT.to_be_bytes(), &size, &flags]);
        let sizes = [1, BLOCK_BYTES, wire::PAYLOAD_MAX_BYTES as usize].map(wire::length);
        self.reply(reply::INFO, &[&info::BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
        if let Some(name) = name {
            self.reply(reply::INFO, &[&info::NAME.to_be_bytes(), name]);
        }
    }

    fn contexts(&mut self, data: &[u8]) -> Result<(), Refusal> {
        let select = self.state.option == option::SET_META_CONTEXT;
        if select {
            self.state.allocation = None;
            if !self.state.structured {
                let text = "negotiate structured replies first";
                return Err(Refusal(reply::ERR_INVALID, text.to_owned()));
            }
        }
        let (name, queries) = parse_contexts(data).ok_or_else(Refusal::malformed)?;
        let wildcard = queries.is_empty() || queries.contains(&&b"base:"[..]);
        if queries.contains(&ALLOCATION_CONTEXT) || (wildcard && !select) {
            let id = if select { wire::ALLOCATION_CONTEXT_ID } else { 0 };
            self.reply(reply::META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION_CONTEXT]);
            if select {
                self.state.allocation = Some(name.to_vec());
            }
        }
        Ok(())
    }

    fn reply(&mut self, kind: u32, parts: &[&[u8]]) {
        self.output.extend(wire::OPTION_REPLY_MAGIC.to_be_bytes());
        self.output.extend(self.state.option.to_be_bytes());
        self.output.extend(kind.to_be_bytes());
        self.output.extend(wire::length(parts.iter().map(|part| part.len()).sum()));
        self.output.extend(parts.iter().copied().flatten());
    }

    async fn flush(&mut self) -> io::Result<()> {
        let output = Buf::copy_from(&mem::take(&mut self.output));
        by(self.deadline, self.reader.outlet().send_all(output.into())).await
    }
}

fn export_flags(terms: &Terms) -> u16 {
    use export::*;
    // Linux's client, which has no structured replies, would turn the refusal of NO_HOLE into an
    // I/O error. If WRITE_ZEROES is not offered, it writes zeros as data.
    let zeroes = if terms.structured { SEND_WRITE_ZEROES | SEND_FAST_ZERO } else { 0 };
    let changes = SEND_FUA | SEND_TRIM | zeroes;
    let access = if terms.read_only { READ_ONLY } else { changes };
    HAS_FLAGS | SEND_FLUSH | CAN_MULTI_CONN | access | if terms.structured { SEND_DF } else { 0 }
}

/// The export's name, and whether the client wants it repeated.
fn parse_info(data: &[u8]) -> Option<(&[u8], bool)> {
    let mut fields = Fields(data);
    let name = fields.counted()?;
    let wanted: Vec<_> = (0..fields.u16()?).map(|_| fields.u16()).collect::<Option<_>>()?;
    fields.0.is_empty().then(|| (name, wanted.contains(&info::NAME)))
}

/// The export's name and the queries.
fn parse_contexts(data: &[u8]) -> Option<(&[u8], Vec<&[u8]>)> {
    let mut fields = Fields(data);
    let name = fields.counted()?;
    let queries = (0..fields.u32()?).map(|_| fields.counted()).collect::<Option<_>>()?;
    fields.0.is_empty().then_some((name, queries))
}
