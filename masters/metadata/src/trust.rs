//! The public halves of the signing keys, and the revoked credentials.

use cairn_protocol::pb;
use cairn_security::CredentialId;

use crate::{
    State,
    failure::{ApiResult, Code, refuse},
    stored::{self, Revocation},
};

/// Adding a key beyond this limit retires the oldest.
const KEYS_MAX: usize = 256;
const REVOKED_MAX: usize = 65_536;

impl State {
    pub(crate) fn change_trust(&mut self, change: stored::ChangeTrust) -> ApiResult<()> {
        if self.cluster.revoked.len() + change.revoke.len() > REVOKED_MAX {
            let message = format!("at most {REVOKED_MAX} credentials can be revoked");
            return refuse(Code::Invalid, message + "; replace the authority instead");
        }
        change.revoke.iter().for_each(|revocation| self.unbind_credential(&revocation.name));
        self.cluster.trust_changes += 1;
        let id = self.trust_serial();
        let stored::Cluster { keys, revoked, .. } = &mut self.cluster;
        if !change.add_key.is_empty() && keys.iter().all(|key| key.public != change.add_key) {
            keys.push(stored::Key { id, public: change.add_key });
        }
        // The newest key always stays: BlockServers take keys before the oldest listed as retired.
        let retired = keys.iter().take_while(|key| key.id < change.retire_below).count();
        keys.drain(..retired.clamp(keys.len().saturating_sub(KEYS_MAX), keys.len().max(1) - 1));
        for revocation in change.revoke {
            if let Err(at) = revoked.binary_search_by(|known| known.id.cmp(&revocation.id)) {
                revoked.insert(at, revocation);
            }
        }
        Ok(())
    }

    fn trust_serial(&self) -> u64 {
        self.identifier(self.cluster.trust_changes)
    }

    pub fn is_revoked(&self, id: CredentialId) -> bool {
        self.cluster.revoked.binary_search_by(|known| known.id[..].cmp(&id.0)).is_ok()
    }

    pub fn trust(&self, question: pb::GetTrust) -> pb::Trust {
        let serial = self.trust_serial();
        if serial <= question.known_serial {
            return pb::Trust { serial, ..pb::Trust::default() };
        }
        let key = |stored::Key { id, public }| pb::trust::Key { id, public };
        let revocation = |Revocation { id, name, unix_s }| pb::Revocation { id, name, unix_s };
        pb::Trust {
            serial,
            keys: self.cluster.keys.iter().cloned().map(key).collect(),
            revoked: self.cluster.revoked.iter().cloned().map(revocation).collect(),
        }
    }
}
