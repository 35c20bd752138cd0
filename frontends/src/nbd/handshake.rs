//! Fixed newstyle negotiation.

use std::{io, mem, time::Duration};

use cairn_client::{Error, Volume};
use cairn_protocol::BLOCK_BYTES;
use cairn_reactor::{Buf, Instant, net::Interrupt, now, timeout_at};
use cairn_security::{Access, Principal};

use super::{
    dispatcher::{ConnectionPermit, Dispatcher},
    exports::ExportError,
    peer::{CloseReason, Extensions},
    request::ExportParams,
    saved::HandshakeState,
    stream::StreamReader,
    wire::{self, ALLOCATION_CONTEXT, FieldReader, export, info, option, reply},
};

/// Room for a name and a few queries of the greatest length.
const OPTION_MAX_BYTES: u32 = 16 << 10;
/// Up to this much time spent waiting for the cluster is added to the handshake's deadline.
const GRACE_MAX: Duration = Duration::from_secs(60);

/// One connection's negotiation, from the greeting until the client has chosen an export.
pub struct Handshake<'a> {
    dispatcher: &'a Dispatcher,
    reader: &'a mut StreamReader,
    /// The client's authenticated identity, once it has started TLS.
    client: Option<Principal>,
    /// Whether the client may also be served without TLS.
    admits_plaintext: bool,
    deadline: Instant,
    grace: Duration,
    state: &'a mut HandshakeState,
    interrupt: Interrupt,
    /// Replies that have not been sent yet.
    output: Vec<u8>,
}

/// An error reply to an option.
struct OptionError(u32, String);

impl OptionError {
    fn malformed() -> Self {
        Self(reply::ERR_INVALID, "the option is malformed".to_owned())
    }
}

impl From<ExportError> for OptionError {
    fn from(cause: ExportError) -> Self {
        match cause {
            ExportError::Client(Error::InUse(_))
            | ExportError::TooManyConnections(_)
            | ExportError::CredentialLimit(_)
            | ExportError::OutdatedGrant(_)
            | ExportError::Denied(_) => Self(reply::ERR_POLICY, cause.to_string()),
            // NBD has no code for "try later". Clients read `ERR_UNKNOWN` as a deleted volume.
            ExportError::Client(ref error) if error.is_transient() => {
                Self(reply::ERR_SHUTDOWN, cause.to_string())
            }
            ExportError::TimedOut => Self(reply::ERR_SHUTDOWN, cause.to_string()),
            _ => Self(reply::ERR_UNKNOWN, cause.to_string()),
        }
    }
}

fn protocol_error(text: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text)
}

async fn with_deadline<T>(
    deadline: Instant,
    io: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout_at(deadline, io).await.map_err(|_| io::ErrorKind::TimedOut)?
}

impl<'a> Handshake<'a> {
    /// Raising `interrupt` makes the handshake fail with [`io::ErrorKind::Interrupted`] when it
    /// next waits for an option. A new `Handshake` can then resume from `state`.
    pub fn new(
        dispatcher: &'a Dispatcher,
        reader: &'a mut StreamReader,
        state: &'a mut HandshakeState,
        interrupt: Interrupt,
    ) -> Self {
        reader.set_interrupt(Some(interrupt.clone()));
        Self {
            dispatcher,
            client: reader.client(),
            admits_plaintext: dispatcher.admits_plaintext(reader.stream()),
            reader,
            deadline: now() + dispatcher.config().handshake_timeout,
            grace: GRACE_MAX,
            state,
            interrupt,
            output: Vec::new(),
        }
    }

    /// Negotiates until the client has an export, or gives up.
    pub async fn run(
        mut self,
        is_greeted: bool,
    ) -> io::Result<Option<(ConnectionPermit, ExportParams)>> {
        let offered = wire::FIXED_NEWSTYLE | wire::NO_ZEROES;
        if !is_greeted {
            self.output.extend([wire::GREETING, &offered.to_be_bytes()].concat());
            self.flush().await?;
        }
        let flags = match self.state.client_flags {
            Some(flags) => flags,
            None => {
                u32::from_be_bytes(with_deadline(self.deadline, self.reader.read_array()).await?)
            }
        };
        self.state.client_flags = Some(flags);
        if flags & !u32::from(offered) != 0 {
            return Err(protocol_error("the client set unknown flags"));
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
                    let Ok((permit, params)) = self.admit(&data).await else { return Ok(None) };
                    self.output.extend(params.size_bytes.to_be_bytes());
                    self.output.extend(export_flags(&params).to_be_bytes());
                    if flags & u32::from(wire::NO_ZEROES) == 0 {
                        self.output.extend([0; 124]);
                    }
                    Some((permit, params))
                }
                _ => match self.answer(&data).await {
                    Ok(outcome) => {
                        self.reply(reply::ACK, &[]);
                        outcome
                    }
                    Err(OptionError(code, text)) => {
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
                    if let Some((permit, _)) = outcome {
                        permit.export.leave(permit.member, CloseReason::Unused).await;
                    }
                    return Err(error);
                }
            }
        }
    }

    fn offers_tls(&self) -> bool {
        let is_tcp = self.reader.stream().peer_addr().is_some();
        is_tcp && self.client.is_none() && self.dispatcher.config().guard.has_certificate()
    }

    fn require_tls(&self) -> Result<(), OptionError> {
        if self.client.is_some() || self.admits_plaintext {
            return Ok(());
        }
        let text = "this gateway needs TLS and a client's certificate; use nbds://";
        self.dispatcher.report_refusal(&io::Error::other(text));
        Err(OptionError(reply::ERR_TLS_REQD, text.to_owned()))
    }

    async fn start_tls(&mut self) -> io::Result<()> {
        self.reply(reply::ACK, &[]);
        self.flush().await?;
        self.reader.set_interrupt(None);
        let started =
            with_deadline(self.deadline, self.reader.start_tls(&self.dispatcher.config().guard))
                .await;
        started.inspect_err(|error| self.dispatcher.report_refusal(error))?;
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
        let data = with_deadline(self.deadline, self.reader.read_buf(bytes as usize)).await?;
        self.state.option_bytes = None;
        Ok(data)
    }

    /// Returns the length of the option's data.
    async fn next_option_header(&mut self) -> io::Result<u32> {
        let head: [u8; 16] = with_deadline(self.deadline, self.reader.read_array()).await?;
        let mut fields = FieldReader(&head);
        match (fields.u64(), fields.u32(), fields.u32()) {
            (Some(wire::OPTION_MAGIC), Some(option), Some(bytes @ ..=OPTION_MAX_BYTES)) => {
                self.state.option = option;
                Ok(bytes)
            }
            _ => Err(protocol_error("an option is too long or has the wrong magic number")),
        }
    }

    /// Queues every reply to an option except the final one.
    async fn answer(
        &mut self,
        data: &[u8],
    ) -> Result<Option<(ConnectionPermit, ExportParams)>, OptionError> {
        if self.state.option == option::STARTTLS && (self.client.is_some() || self.offers_tls()) {
            return Err(OptionError::malformed());
        }
        self.require_tls()?;
        match self.state.option {
            option::LIST | option::STRUCTURED_REPLY if !data.is_empty() => {
                return Err(OptionError::malformed());
            }
            option::LIST => {
                for name in self.dispatcher.list(self.client.as_ref()).await? {
                    self.reply(reply::SERVER, &[&wire::length(name.len()), name.as_bytes()]);
                }
            }
            option::STRUCTURED_REPLY => self.state.structured = true,
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
                self.answer_meta_context(data)?
            }
            option::INFO => {
                let (name, wants_name) = parse_info(data).ok_or_else(OptionError::malformed)?;
                self.dispatcher
                    .access(self.client.as_ref(), &String::from_utf8_lossy(name))
                    .await?;
                let volume =
                    self.dispatcher.exports.inspect(&String::from_utf8_lossy(name)).await?;
                self.reply_info(&self.params(&volume), wants_name.then_some(name));
            }
            option::GO => {
                let (name, wants_name) = parse_info(data).ok_or_else(OptionError::malformed)?;
                let (permit, params) = self.admit(name).await?;
                self.reply_info(&params, wants_name.then_some(name));
                return Ok(Some((permit, params)));
            }
            _ => {
                return Err(OptionError(
                    reply::ERR_UNSUP,
                    "the option is not supported".to_owned(),
                ));
            }
        }
        Ok(None)
    }

    async fn admit(&self, name: &[u8]) -> Result<(ConnectionPermit, ExportParams), ExportError> {
        let (stream, client) = (self.reader.stream().clone().detach(), self.client.as_ref());
        let (structured, allocation) = (self.state.structured, self.state.allocation.is_some());
        let peer =
            self.dispatcher.identify(stream, client, Extensions { structured, allocation }).await;
        // Many clients do not show the text of a refusal.
        let permit = (self.dispatcher.admit(client, peer, &String::from_utf8_lossy(name)).await)
            .inspect_err(|cause| tracing::warn!(%cause, "refusing an NBD client"))?;
        let params = self.params(&permit.export.volume);
        Ok((permit, params))
    }

    fn params(&self, volume: &Volume) -> ExportParams {
        ExportParams {
            size_bytes: volume.size_bytes(),
            read_only: volume.is_read_only()
                || !matches!(
                    self.dispatcher.access_to(self.client.as_ref(), volume),
                    Ok(Access::Write)
                ),
            structured: self.state.structured,
            allocation: self.state.allocation.as_deref() == Some(volume.name().as_bytes()),
        }
    }

    fn reply_info(&mut self, params: &ExportParams, name: Option<&[u8]>) {
        let (size, flags) = (params.size_bytes.to_be_bytes(), export_flags(params).to_be_bytes());
        self.reply(reply::INFO, &[&info::EXPORT.to_be_bytes(), &size, &flags]);
        let sizes = [1, BLOCK_BYTES, wire::PAYLOAD_MAX_BYTES as usize].map(wire::length);
        self.reply(reply::INFO, &[&info::BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
        if let Some(name) = name {
            self.reply(reply::INFO, &[&info::NAME.to_be_bytes(), name]);
        }
    }

    fn answer_meta_context(&mut self, data: &[u8]) -> Result<(), OptionError> {
        let select = self.state.option == option::SET_META_CONTEXT;
        if select {
            self.state.allocation = None;
            if !self.state.structured {
                let text = "negotiate structured replies first";
                return Err(OptionError(reply::ERR_INVALID, text.to_owned()));
            }
        }
        let (name, queries) = parse_contexts(data).ok_or_else(OptionError::malformed)?;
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
        with_deadline(self.deadline, self.reader.writer().send_all(output.into())).await
    }
}

fn export_flags(params: &ExportParams) -> u16 {
    use export::*;
    // Linux's client, which has no structured replies, would turn the refusal of NO_HOLE into an
    // I/O error. If WRITE_ZEROES is not offered, it writes zeros as data.
    let zeroes = if params.structured { SEND_WRITE_ZEROES | SEND_FAST_ZERO } else { 0 };
    let changes = SEND_FUA | SEND_TRIM | zeroes;
    let access = if params.read_only { READ_ONLY } else { changes };
    HAS_FLAGS | SEND_FLUSH | CAN_MULTI_CONN | access | if params.structured { SEND_DF } else { 0 }
}

/// The export's name, and whether the client wants it repeated.
fn parse_info(data: &[u8]) -> Option<(&[u8], bool)> {
    let mut fields = FieldReader(data);
    let name = fields.counted()?;
    let wanted: Vec<_> = (0..fields.u16()?).map(|_| fields.u16()).collect::<Option<_>>()?;
    fields.0.is_empty().then(|| (name, wanted.contains(&info::NAME)))
}

/// The export's name and the queries.
fn parse_contexts(data: &[u8]) -> Option<(&[u8], Vec<&[u8]>)> {
    let mut fields = FieldReader(data);
    let name = fields.counted()?;
    let queries = (0..fields.u32()?).map(|_| fields.counted()).collect::<Option<_>>()?;
    fields.0.is_empty().then_some((name, queries))
}
