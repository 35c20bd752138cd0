//! Signs capabilities, and filters each reply by what its caller may see.
//!
//! A leader generates a key when it first has something to sign, and commits only the public half.
//! So no Raft log, snapshot or backup of the masters holds a secret.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{
    Epoch, VolumeId,
    pb::{self, reply::Body as Reply, request::Body as Request},
    wire::{Claims, right},
};
use cairn_security::{Access, CapabilitySigner, CredentialId, Principal, Role};
use zerocopy::IntoBytes;

use super::attachments::is_holder;
use crate::{
    Committer, Consensus,
    failure::{ApiResult, Code, failure, log_failure, refuse, sanitize},
    stored::{ChangeTrust, Revocation, Volume, command::Action},
};

const KEY_TICK: Duration = Duration::from_secs(1);

/// A key whose public half is committed, and its identifier.
struct SigningKey(Rc<CapabilitySigner>, u64);

/// Owns the signing key, and commits changes to the keys and revocations that servers trust.
pub struct Capabilities<C> {
    committer: Rc<Committer<C>>,
    signer: RefCell<Option<Rc<CapabilitySigner>>>,
}

impl<C: Consensus> Capabilities<C> {
    pub fn new(committer: Rc<Committer<C>>) -> Self {
        Self { committer, signer: RefCell::default() }
    }

    async fn change_trust(&self, change: ChangeTrust) -> ApiResult<()> {
        self.committer.commit(Action::ChangeTrust(change)).await.map(drop)
    }

    async fn signing_key(&self) -> ApiResult<SigningKey> {
        let generate = || Rc::new(CapabilitySigner::new(&self.committer.consensus().secret()));
        let signer = self.signer.borrow_mut().get_or_insert_with(generate).clone();
        let find = || {
            self.committer.read(|state| {
                let mut keys = state.cluster.keys.iter().rev();
                keys.find(|key| key.public == signer.public_key()).map(|key| key.id)
            })
        };
        if find().is_none() {
            let add_key = signer.public_key().into();
            self.change_trust(ChangeTrust { add_key, ..<_>::default() }).await?;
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
        self.committer.read(|state| {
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
    pub async fn serve(
        &self,
        caller: &Principal,
        mut body: Request,
        execute: impl AsyncFnOnce(Request) -> ApiResult<Reply>,
    ) -> ApiResult<Reply> {
        let access = |id| {
            let of = |volume: &Volume| volume.access(caller);
            self.committer.read(|state| state.blocks.volume(VolumeId(id)).map_or(Access::None, of))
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
        let mut reply = execute(body).await?;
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
                let newest = self.committer.read(|state| state.cluster.keys.last().map(|k| k.id));
                directives.signing_key = newest.unwrap_or(0);
            }
            _ => {}
        }
        Ok(reply)
    }

    pub async fn authorize(
        &self,
        caller: &Principal,
        request: pb::Authorize,
    ) -> ApiResult<pb::Authorization> {
        self.committer.confirm().await?;
        let signing_key = self.signing_key().await?;
        let is_entitled = self.committer.read(|state| {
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

    pub async fn rotate_key(&self, request: pb::RotateKey) -> ApiResult<()> {
        self.signer.take();
        let SigningKey(_, id) = self.signing_key().await?;
        if request.retire { self.retire_below(id).await } else { Ok(()) }
    }

    async fn retire_below(&self, retire_below: u64) -> ApiResult<()> {
        self.change_trust(ChangeTrust { retire_below, ..<_>::default() }).await
    }

    pub async fn revoke(&self, caller: &Principal, request: pb::Revoke) -> ApiResult<()> {
        let (mut revoke, unix_s) = (Vec::new(), self.committer.unix_s());
        for pb::Revocation { id, name, .. } in request.credentials {
            match CredentialId::from_bytes(&id) {
                None => return refuse(Code::Invalid, "a credential's identifier has 16 bytes"),
                Some(id) if id == caller.id => {
                    let message = format!("{caller} cannot revoke itself; use another admin's");
                    return refuse(Code::Invalid, message);
                }
                Some(_) => revoke.push(Revocation { id, name: sanitize(&name), unix_s }),
            }
        }
        self.change_trust(ChangeTrust { revoke, ..<_>::default() }).await?;
        // The revoked credential's capabilities would otherwise work for a later credential of its
        // name, for as long as their key is valid.
        self.rotate_key(pb::RotateKey { retire: true }).await
    }

    /// Rotates the key when it is old, and retires keys that were replaced long enough ago. Ages
    /// are on this leader's monotonic clock, so an election can only extend a key's life.
    pub async fn key_loop(&self) {
        let mut first_seen = BTreeMap::new();
        loop {
            self.committer.sleep(KEY_TICK).await;
            let now = self.committer.now();
            self.committer.read(|state| {
                let since = |id| (id, first_seen.get(&id).copied().unwrap_or(now));
                first_seen = state.cluster.keys.iter().map(|key| since(key.id)).collect();
            });
            let Some((_, &newest)) = first_seen.last_key_value() else { continue };
            let (mut successors, settings) = (first_seen.iter().skip(1), &self.committer.settings);
            let outcome = match successors.rfind(|it| now >= *it.1 + settings.key_overlap) {
                Some((&settled, _)) => self.retire_below(settled).await,
                None if now >= newest + settings.key_lifetime => {
                    self.rotate_key(pb::RotateKey { retire: false }).await
                }
                None => Ok(()),
            };
            log_failure(outcome, "could not rotate the signing keys");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn a_key_is_committed_once_and_a_revocation_retires_it() {
        let fixture = Fixture::new(0, 0);
        let capabilities = Capabilities::new(fixture.committer.clone());
        let keys =
            || fixture.committer.read(|it| Vec::from_iter(it.cluster.keys.iter().map(|it| it.id)));
        let signing_key = || at_once(capabilities.signing_key()).unwrap().1;
        let first = signing_key();
        assert_eq!((signing_key(), keys()), (first, vec![first]));

        let [admin, other] = ["a", "b"].map(|name| Principal::new(Role::Admin, name));
        let revoke = |whom: &Principal| {
            let credentials = vec![pb::Revocation { id: whom.id.0.into(), ..<_>::default() }];
            at_once(capabilities.revoke(&admin, pb::Revoke { credentials })).map_err(|it| it.code())
        };
        assert_eq!([revoke(&admin), revoke(&other)], [Err(Code::Invalid), Ok(())]);
        assert!(signing_key() > first);
        assert_eq!(keys(), [signing_key()]);
    }
}
