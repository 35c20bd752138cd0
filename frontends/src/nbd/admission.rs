//! Checks a client's certificate against an export. A client without TLS has all of the gateway's
//! own rights.

use cairn_client::Volume;
use cairn_security::{Access, Principal};

use super::Dispatcher;
use crate::nbd::exports::ExportError;

fn volume_of(export: &str) -> &str {
    export.split_once('@').map_or(export, |(volume, _)| volume)
}

impl Dispatcher {
    /// The client's access to an export that is not open yet. This attaches nothing.
    pub async fn access(
        &self,
        client: Option<&Principal>,
        export: &str,
    ) -> Result<Access, ExportError> {
        let (Some(client), name) = (client, volume_of(export)) else { return Ok(Access::Write) };
        let by_name = self.check(client, name, 0)?;
        // A grant for all volumes does not depend on when the name was last freed.
        if client.access_to(name, u64::MAX) == by_name {
            return Ok(by_name);
        }
        self.check(client, name, self.exports.inspect(name).await?.name_freed_unix_ms())
    }

    pub fn access_to(
        &self,
        client: Option<&Principal>,
        volume: &Volume,
    ) -> Result<Access, ExportError> {
        let Some(client) = client else { return Ok(Access::Write) };
        self.check(client, volume_of(volume.name()), volume.name_freed_unix_ms())
    }

    /// The exports that a client may use.
    pub async fn list(&self, client: Option<&Principal>) -> Result<Vec<String>, ExportError> {
        let (all, mut allowed) = (self.exports.list().await?, Vec::new());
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
    ) -> Result<Access, ExportError> {
        if client.access(volume) == Access::None || self.config().guard.is_revoked(client.id) {
            return Err(ExportError::Denied(client.to_string()));
        }
        match client.access_to(volume, name_freed_unix_ms) {
            Access::None => Err(ExportError::OutdatedGrant(format!(
                "{client} {}",
                client.outdated_grant_message(volume)
            ))),
            access => Ok(access),
        }
    }
}
