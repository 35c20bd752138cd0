//! Fixed newstyle negotiation.

use std::{borrow::Cow, io, mem, time::Duration};

use bytes::Buf as _;
use cairn_client::Error;
use cairn_protocol::BLOCK_BYTES;
use cairn_reactor::{Buf, Instant, net::Interrupt, now, timeout_at};
use cairn_security::Principal;

use super::{
    admission::{Admission, ConnectionPermit},
    exports::ExportError,
    peer::CloseReason,
    request::ExportParams,
    saved::HandshakeState,
    stream::StreamReader,
    wire::{self, ALLOCATION_CONTEXT, export, info, option, reply},
};

/// Room for a name and a few queries of the greatest length.
const OPTION_MAX_BYTES: u32 = 16 << 10;
/// Up to this much time spent waiting for the cluster is added to the handshake's deadline.
const GRACE_MAX: Duration = Duration::from_secs(60);

/// One connection's negotiation, from the greeting until the client has chosen an export.
pub struct Handshake<'a> {
    admission: &'a Admission,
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
struct OptionError(u32, Cow<'static, str>);

const MALFORMED: OptionError =
    OptionError(reply::ERR_INVALID, Cow::Borrowed("the option is malformed"));

impl From<ExportError> for OptionError {
    fn from(cause: ExportError) -> Self {
        let code = match &cause {
            ExportError::Client(Error::InUse(_))
            | ExportError::TooManyConnections(_)
            | ExportError::CredentialLimit(_)
            | ExportError::OutdatedGrant(_)
            | ExportError::Denied(_) => reply::ERR_POLICY,
            // NBD has no code for "try later". Clients read `ERR_UNKNOWN` as a deleted volume.
            ExportError::Client(error) if error.is_transient() => reply::ERR_SHUTDOWN,
            ExportError::TimedOut => reply::ERR_SHUTDOWN,
            _ => reply::ERR_UNKNOWN,
        };
        Self(code, cause.to_string().into())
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
        admission: &'a Admission,
        reader: &'a mut StreamReader,
        state: &'a mut HandshakeState,
        interrupt: Interrupt,
    ) -> Self {
        reader.set_interrupt(Some(interrupt.clone()));
        Self {
            admission,
            client: reader.client(),
            admits_plaintext: admission.admits_plaintext(reader.stream()),
            reader,
            deadline: now() + admission.config.handshake_timeout,
            grace: GRACE_MAX,
            state,
            interrupt,
            output: Vec::new(),
        }
    }

    /// Negotiates until the client has an export, or gives up.
    pub async fn run(mut self, is_greeted: bool) -> io::Result<Option<ConnectionPermit>> {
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
                    let Ok(permit) = self.admit(&data).await else { return Ok(None) };
                    self.output.extend(permit.params.size_bytes.to_be_bytes());
                    self.output.extend(export_flags(&permit.params).to_be_bytes());
                    if flags & u32::from(wire::NO_ZEROES) == 0 {
                        self.output.extend([0; 124]);
                    }
                    Some(permit)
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
            if let Err(error) = self.flush().await {
                if let Some(permit) = outcome {
                    permit.member.leave(CloseReason::Unused).await;
                }
                return Err(error);
            }
            if outcome.is_some() {
                return Ok(outcome);
            }
        }
    }

    fn offers_tls(&self) -> bool {
        let is_tcp = self.reader.stream().peer_addr().is_some();
        is_tcp && self.client.is_none() && self.admission.config.guard.has_certificate()
    }

    fn require_tls(&self) -> Result<(), OptionError> {
        if self.client.is_some() || self.admits_plaintext {
            return Ok(());
        }
        let text = "this gateway needs TLS and a client's certificate; use nbds://";
        self.admission.report_refusal(&io::Error::other(text));
        Err(OptionError(reply::ERR_TLS_REQD, text.into()))
    }

    async fn start_tls(&mut self) -> io::Result<()> {
        self.reply(reply::ACK, &[]);
        self.flush().await?;
        self.reader.set_interrupt(None);
        let handshake = self.reader.start_tls(&self.admission.config.guard);
        let started = with_deadline(self.deadline, handshake).await;
        started.inspect_err(|error| self.admission.report_refusal(error))?;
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
            None => {
                let head: [u8; 16] = with_deadline(self.deadline, self.reader.read_array()).await?;
                let mut fields = &head[..];
                let (magic, option, bytes) = (fields.get_u64(), fields.get_u32(), fields.get_u32());
                if magic != wire::OPTION_MAGIC || bytes > OPTION_MAX_BYTES {
                    return Err(protocol_error(
                        "an option is too long or has the wrong magic number",
                    ));
                }
                self.state.option = option;
                bytes
            }
        };
        self.state.option_bytes = Some(bytes);
        let data = with_deadline(self.deadline, self.reader.read_buf(bytes as usize)).await?;
        self.state.option_bytes = None;
        Ok(data)
    }

    /// Queues every reply to an option except the final one.
    async fn answer(&mut self, data: &[u8]) -> Result<Option<ConnectionPermit>, OptionError> {
        if self.state.option == option::STARTTLS && (self.client.is_some() || self.offers_tls()) {
            return Err(MALFORMED);
        }
        self.require_tls()?;
        match self.state.option {
            option::LIST | option::STRUCTURED_REPLY if !data.is_empty() => return Err(MALFORMED),
            option::LIST => {
                for name in self.admission.list(self.client.as_ref()).await? {
                    self.reply(reply::SERVER, &[&wire::length(name.len()), name.as_bytes()]);
                }
            }
            option::STRUCTURED_REPLY => self.state.structured = true,
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
                self.answer_meta_context(data)?
            }
            option::INFO => {
                let (name, wants_name) = parse_info(data).ok_or(MALFORMED)?;
                let (client, export) = (self.client.as_ref(), String::from_utf8_lossy(name));
                self.admission.access(client, &export).await?;
                let volume = self.admission.exports.inspect(&export).await?;
                let params = self.admission.params(client, self.state, &volume);
                self.reply_info(&params, wants_name.then_some(name));
            }
            option::GO => {
                let (name, wants_name) = parse_info(data).ok_or(MALFORMED)?;
                let permit = self.admit(name).await?;
                self.reply_info(&permit.params, wants_name.then_some(name));
                return Ok(Some(permit));
            }
            _ => return Err(OptionError(reply::ERR_UNSUP, "the option is not supported".into())),
        }
        Ok(None)
    }

    async fn admit(&self, name: &[u8]) -> Result<ConnectionPermit, ExportError> {
        let (stream, name) = (self.reader.stream().clone().detach(), String::from_utf8_lossy(name));
        let admitted = self.admission.admit(stream, self.client.as_ref(), self.state, &name).await;
        // Many clients do not show the text of a refusal.
        admitted.inspect_err(|cause| tracing::warn!(%cause, "refusing an NBD client"))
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
                return Err(OptionError(reply::ERR_INVALID, text.into()));
            }
        }
        let (name, queries) = parse_contexts(data).ok_or(MALFORMED)?;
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

/// Takes a 32-bit length and that many bytes off the front of `data`.
fn take_string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let bytes = data.try_get_u32().ok()? as usize;
    data.split_off(..bytes)
}

/// The export's name, and whether the client wants it repeated.
fn parse_info(mut data: &[u8]) -> Option<(&[u8], bool)> {
    let (name, count) = (take_string(&mut data)?, data.try_get_u16().ok()?);
    let wanted: Vec<_> = (0..count).map(|_| data.try_get_u16().ok()).collect::<Option<_>>()?;
    data.is_empty().then(|| (name, wanted.contains(&info::NAME)))
}

/// The export's name and the queries.
fn parse_contexts(mut data: &[u8]) -> Option<(&[u8], Vec<&[u8]>)> {
    let (name, count) = (take_string(&mut data)?, data.try_get_u32().ok()?);
    let queries = (0..count).map(|_| take_string(&mut data)).collect::<Option<_>>()?;
    data.is_empty().then_some((name, queries))
}
