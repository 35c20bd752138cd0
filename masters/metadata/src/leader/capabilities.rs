//! Signs capabilities, and filters each reply by what its caller may see.
//!
//! A leader generates a key when it first has something to sign, and commits only the public half.
//! So no Raft log, snapshot or backup of the masters holds a secret.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{
    Epoch, VolumeId,
    pb::{self, reply::Body as Reply, request::Body as Request},
    wire::{Claims, right},
};
use cairn_security::{Access, CapabilitySigner, CredentialId, Principal, Role};
use zerocopy::IntoBytes;

use super::{Leader, attachments::is_holder};
use crate::{
    Consensus,
    failure::{ApiResult, Code, failure, refuse, sanitize},
    stored::{ChangeTrust, Revocation, command::Action},
};

const KEY_TICK: Duration = Duration::from_secs(1);

/// A key whose public half is committed, and its identifier.
struct SigningKey(Rc<CapabilitySigner>, u64);

impl<C: Consensus> Leader<C> {
    async fn signing_key(&self) -> ApiResult<SigningKey> {
        let generate = || Rc::new(CapabilitySigner::new(&self.consensus.secret()));
        let signer = self.soft.borrow_mut().signer.get_or_insert_with(generate).clone();
        let find = || {
            self.consensus.read(|state| {
                let mut keys = state.cluster.keys.iter().rev();
                keys.find(|key| key.public == signer.public_key()).map(|key| key.id)
            })
        };
        if find().is_none() {
            let change = ChangeTrust { add_key: signer.public_key().into(), ..<_>::default() };
            self.commit(Action::ChangeTrust(change)).await?;
        }
        let id = find().ok_or_else(|| failure(Code::Unavailable, "the signing key is changing"))?;
        Ok(SigningKey(signer, id))
    }

    fn sign(
        &self,
        signing_key: &SigningKey,
        caller: &Principal,
        id: u64,
        attachment: u64,
    ) -> ApiResult<Vec<u8>> {
        self.consensus.read(|state| {
            let volume = state.blocks.volume(VolumeId(id))?;
            let writes = attachment != 0 && volume.access(caller) == Access::Write;
            let rights = [
                (volume.access(caller) >= Access::Read, right::READ),
                (writes, right::WRITE),
                (caller.role == Role::Admin, right::SNAPSHOT),
            ];
            let claims = Claims {
                cluster: state.cluster(),
                key: signing_key.1,
                volume: VolumeId(id),
                rights: rights.into_iter().filter(|(held, _)| *held).map(|(_, bit)| bit).sum(),
                // A capability for a future epoch would lock out all holders before that epoch.
                attachment: Epoch(if writes { attachment.min(volume.attachment) } else { 0 }),
                subject: caller.subject(),
            };
            Ok(signing_key.0.sign(claims).as_bytes().to_vec())
        })
    }

    /// Executes a permitted request, then adds a capability to the reply and filters it.
    pub(super) async fn serve(&self, caller: &Principal, mut body: Request) -> ApiResult<Reply> {
        let access = |id| {
            let volume = VolumeId(id);
            let of = |volume: &crate::stored::Volume| volume.access(caller);
            self.consensus.read(|state| state.blocks.volume(volume).map_or(Access::None, of))
        };
        // Whether the reply has a capability, and whether that allows changes.
        let mut writes = None;
        match &mut body {
            Request::Attach(_) | Request::Detach(pb::Detach { force: true, .. }) => {
                writes = Some(true);
            }
            Request::GetVolume(_) | Request::BeginSnapshot(_) if caller.role != Role::ReadOnly => {
                writes = Some(false);
            }
            Request::ClientHeartbeat(heartbeat) => {
                heartbeat.volumes.retain(|&id| access(id) > Access::None)
            }
            Request::Locate(call) => {
                call.activate &= access(call.segment.unwrap_or_default().volume) == Access::Write;
            }
            _ => {}
        }
        let signing_key = if writes.is_some() { Some(self.signing_key().await?) } else { None };
        let mut reply = self.execute(caller, body).await?;
        match &mut reply {
            Reply::VolumeInfo(info)
            | Reply::PendingSnapshot(pb::PendingSnapshot { volume: Some(info), .. }) => {
                if let Some((signing_key, writes)) = signing_key.zip(writes) {
                    let attachment = if writes { info.attachment } else { 0 };
                    info.capability = self.sign(&signing_key, caller, info.id, attachment)?;
                    info.read_only =
                        caller.access_to(&info.name, info.name_freed_unix_ms) < Access::Write;
                }
            }
            Reply::VolumeList(list) if caller.role == Role::Client => {
                list.volumes
                    .retain(|it| caller.access_to(&it.name, it.name_freed_unix_ms) > Access::None);
            }
            Reply::Trust(trust) if caller.role == Role::Client => {
                trust.revoked.iter_mut().for_each(|it| (it.name, it.unix_s) = <_>::default());
            }
            Reply::ClientDirectives(directives) => {
                let newest = self.consensus.read(|state| state.cluster.keys.last().map(|k| k.id));
                directives.signing_key = newest.unwrap_or(0);
            }
            _ => {}
        }
        Ok(reply)
    }

    pub(super) async fn authorize(
        &self,
        caller: &Principal,
        request: pb::Authorize,
    ) -> ApiResult<pb::Authorization> {
        self.confirm().await?;
        let signing_key = self.signing_key().await?;
        let is_entitled = self.consensus.read(|state| {
            let volume = state.blocks.volume(VolumeId(request.volume))?;
            let holds = volume.attachment == request.attachment
                && is_holder(volume, caller, request.id.unwrap_or_default());
            // An admin announces the epoch of a forced detach, which nobody holds.
            ApiResult::Ok(holds || caller.role == Role::Admin)
        })?;
        let attachment = if is_entitled { request.attachment } else { 0 };
        let capability = self.sign(&signing_key, caller, request.volume, attachment)?;
        Ok(pb::Authorization { capability })
    }

    pub(super) async fn rotate_key(&self, request: pb::RotateKey) -> ApiResult<()> {
        self.soft.borrow_mut().signer = None;
        let SigningKey(_, id) = self.signing_key().await?;
        if request.retire { self.retire_below(id).await } else { Ok(()) }
    }

    async fn retire_below(&self, retire_below: u64) -> ApiResult<()> {
        let change = ChangeTrust { retire_below, ..ChangeTrust::default() };
        self.commit(Action::ChangeTrust(change)).await.map(drop)
    }

    pub(super) async fn revoke(&self, caller: &Principal, request: pb::Revoke) -> ApiResult<()> {
        let mut revoke = Vec::new();
        for pb::Revocation { id, name, .. } in request.credentials {
            match CredentialId::from_bytes(&id) {
                None => return refuse(Code::Invalid, "a credential's identifier has 16 bytes"),
                Some(id) if id == caller.id => {
                    let message = format!("{caller} cannot revoke itself; use another admin's");
                    return refuse(Code::Invalid, message);
                }
                Some(_) => {
                    revoke.push(Revocation { id, name: sanitize(&name), unix_s: self.unix_s() })
                }
            }
        }
        self.commit(Action::ChangeTrust(ChangeTrust { revoke, ..<_>::default() })).await?;
        // The revoked credential's capabilities would otherwise work for a later credential of its
        // name, for as long as their key is valid.
        self.rotate_key(pb::RotateKey { retire: true }).await
    }

    /// Rotates the key when it is old, and retires keys that were replaced long enough ago. Ages
    /// are on this leader's monotonic clock, so an election can only extend a key's life.
    pub(super) async fn key_loop(&self) {
        let mut first_seen = BTreeMap::new();
        loop {
            self.consensus.sleep(KEY_TICK).await;
            let now = self.consensus.now();
            self.consensus.read(|state| {
                let since = |id| (id, first_seen.get(&id).copied().unwrap_or(now));
                first_seen = state.cluster.keys.iter().map(|key| since(key.id)).collect();
            });
            let Some((_, &newest)) = first_seen.last_key_value() else { continue };
            let mut successors = first_seen.iter().skip(1);
            let outcome = match successors.rfind(|it| now >= *it.1 + self.settings.key_overlap) {
                Some((&settled, _)) => self.retire_below(settled).await,
                None if now >= newest + self.settings.key_lifetime => {
                    self.rotate_key(pb::RotateKey { retire: false }).await
                }
                None => Ok(()),
            };
            if let Err(failure) = outcome {
                tracing::debug!(cause = failure.message, "could not rotate the signing keys");
            }
        }
    }
}
