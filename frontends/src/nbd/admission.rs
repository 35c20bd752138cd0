//! Decides whether a client may have an export: by its certificate, the policy on plaintext and the
//! limits on connections. A client without TLS has all of the gateway's own rights.

use std::{cell::Cell, io, rc::Rc, time::Duration};

use cairn_client::{Client, Volume};
use cairn_fabric::Fabric;
use cairn_reactor::{
    Instant,
    net::{DetachedStream, Stream},
    now,
    sync::{Permit, Semaphore},
};
use cairn_security::{Access, CredentialQuota, Principal, QuotaPermit};

use super::{
    Config,
    exports::{Export, ExportError, ExportResult, Exports, Membership},
    peer::{CloseReason, Extensions, Peer},
    request::ExportParams,
    saved::HandshakeState,
    stream::DetachedConnection,
};

const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// Admits clients to the gateway's exports, on thread 0.
pub struct Admission {
    pub config: Config,
    pub exports: Exports,
    permits: Semaphore,
    quota: CredentialQuota,
    next_warning_at: Cell<Instant>,
}

/// An admitted connection's export, and its share of the gateway's connection limits.
pub struct ConnectionPermit {
    pub member: Membership,
    pub params: ExportParams,
    /// Counts against the limit for each credential, if the client used TLS.
    _quota_permit: Option<QuotaPermit>,
    /// A restored connection may be beyond the limit.
    _permit: Option<Permit>,
}

fn volume_of(export: &str) -> &str {
    export.split_once('@').map_or(export, |(volume, _)| volume)
}

impl Admission {
    pub fn new(client: &Client, config: &Config, fabric: &Fabric) -> Self {
        Self {
            config: config.clone(),
            exports: Exports::new(client.clone(), fabric.clone()),
            permits: Semaphore::new(config.connections_max),
            quota: CredentialQuota::default(),
            next_warning_at: Cell::new(now()),
        }
    }

    /// Admits a client that has chosen the export `name`.
    pub async fn admit(
        &self,
        stream: DetachedStream,
        client: Option<&Principal>,
        state: &HandshakeState,
        name: &str,
    ) -> ExportResult<ConnectionPermit> {
        let extensions =
            Extensions { structured: state.structured, allocation: state.allocation.is_some() };
        let peer = Peer::identify(self.exports.client.holder(), stream, client, extensions).await;
        let (access, limit) = (self.access(client, name).await?, self.config.connections_max);
        let permit = self.permits.try_acquire(1).ok_or(ExportError::TooManyConnections(limit))?;
        let count = |client: &Principal| {
            let quota_permit = self.quota.try_acquire(client.id, limit.div_ceil(2));
            quota_permit.ok_or_else(|| ExportError::CredentialLimit(client.to_string()))
        };
        let _quota_permit = client.map(count).transpose()?;
        let member = match access {
            Access::Write => self.exports.acquire(name, peer).await?,
            _ => self.exports.open(name).await?,
        };
        // The name may have passed to another volume meanwhile.
        if let Err(refusal) = self.access_to(client, &member.export.volume) {
            member.leave(CloseReason::Unused).await;
            return Err(refusal);
        }
        let params = self.params(client, state, &member.export.volume);
        Ok(ConnectionPermit { member, params, _quota_permit, _permit: Some(permit) })
    }

    /// Admits a connection that had `export` before a reload, even if it is beyond the limits.
    pub async fn readmit(
        &self,
        connection: &DetachedConnection,
        export: Rc<Export>,
        params: ExportParams,
    ) -> io::Result<ConnectionPermit> {
        let (stream, client) = (connection.stream(), connection.client());
        let extensions =
            Extensions { structured: params.structured, allocation: params.allocation };
        let peer = Peer::identify(self.exports.client.holder(), stream, client, extensions).await;
        if client.is_none() && !self.admits_plaintext(&connection.stream().attach()) {
            export.keep_attached_for(peer.user);
            return Err(io::Error::other("it has no TLS, which is now required"));
        }
        let _quota_permit = client.and_then(|it| self.quota.try_acquire(it.id, usize::MAX));
        let (member, _permit) = (export.join(peer), self.permits.try_acquire(1));
        Ok(ConnectionPermit { member, params, _quota_permit, _permit })
    }

    /// What a client would be told of `volume`, after the options that it has negotiated.
    pub fn params(
        &self,
        client: Option<&Principal>,
        state: &HandshakeState,
        volume: &Volume,
    ) -> ExportParams {
        let may_write = matches!(self.access_to(client, volume), Ok(Access::Write));
        ExportParams {
            size_bytes: volume.size_bytes(),
            read_only: volume.is_read_only() || !may_write,
            structured: state.structured,
            allocation: state.allocation.as_deref() == Some(volume.name().as_bytes()),
        }
    }

    /// Whether a connection may be served without TLS. False if its user cannot be determined.
    pub fn admits_plaintext(&self, stream: &Stream) -> bool {
        self.config.plaintext.admits(stream).unwrap_or_else(|error| {
            let text = format!("the kernel does not say which user it runs as: {error}");
            self.report_refusal(&io::Error::other(text));
            false
        })
    }

    /// Logs missing or failed TLS, rate-limited so that unauthenticated peers cannot fill the log.
    pub fn report_refusal(&self, error: &io::Error) {
        if now() >= self.next_warning_at.get() {
            self.next_warning_at.set(now() + WARNING_INTERVAL);
            tracing::warn!("refusing an NBD client: {}", cairn_security::explain_tls_error(error));
        }
    }

    /// The client's access to an export that is not open yet. This attaches nothing.
    pub async fn access(&self, client: Option<&Principal>, export: &str) -> ExportResult<Access> {
        let (Some(client), name) = (client, volume_of(export)) else { return Ok(Access::Write) };
        let by_name = self.check(client, name, 0)?;
        // A grant for all volumes does not depend on when the name was last freed.
        if client.access_to(name, u64::MAX) == by_name {
            return Ok(by_name);
        }
        self.check(client, name, self.exports.inspect(name).await?.name_freed_unix_ms())
    }

    fn access_to(&self, client: Option<&Principal>, volume: &Volume) -> ExportResult<Access> {
        let Some(client) = client else { return Ok(Access::Write) };
        self.check(client, volume_of(volume.name()), volume.name_freed_unix_ms())
    }

    /// The exports that a client may use.
    pub async fn list(&self, client: Option<&Principal>) -> ExportResult<Vec<String>> {
        let (all, mut allowed) = (self.exports.client.list().await?, Vec::new());
        for exports in all.chunk_by(|a, b| volume_of(a) == volume_of(b)) {
            if self.access(client, &exports[0]).await.is_ok() {
                allowed.extend_from_slice(exports);
            }
        }
        Ok(allowed)
    }

    fn check(
        &self,
        client: &Principal,
        volume: &str,
        name_freed_unix_ms: u64,
    ) -> ExportResult<Access> {
        if client.access(volume) == Access::None || self.config.guard.is_revoked(client.id) {
            return Err(ExportError::Denied(client.to_string()));
        }
        match client.access_to(volume, name_freed_unix_ms) {
            Access::None => {
                let message = client.outdated_grant_message(volume);
                Err(ExportError::OutdatedGrant(format!("{client} {message}")))
            }
            access => Ok(access),
        }
    }
}
