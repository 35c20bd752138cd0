//! The public halves of the signing keys, and the revoked credentials.

use cairn_protocol::pb;

use super::nodes::NodeTable;
use crate::{
    failure::{ApiResult, Code, refuse},
    stored::{self, Cluster, Revocation},
};

/// Adding a key beyond this limit retires the oldest.
const KEYS_MAX: usize = 256;
const REVOKED_MAX: usize = 65_536;

pub fn change_trust(
    cluster: &mut Cluster,
    nodes: &mut NodeTable,
    change: stored::ChangeTrust,
) -> ApiResult<()> {
    if cluster.revoked.len() + change.revoke.len() > REVOKED_MAX {
        let message = format!("at most {REVOKED_MAX} credentials can be revoked");
        return refuse(Code::Invalid, message + "; replace the authority instead");
    }
    change.revoke.iter().for_each(|revocation| nodes.unbind_credential(&revocation.name));
    cluster.trust_changes += 1;
    let id = trust_serial(cluster);
    let Cluster { keys, revoked, .. } = cluster;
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

fn trust_serial(cluster: &Cluster) -> u64 {
    cluster.identifier(cluster.trust_changes)
}

pub fn trust(cluster: &Cluster, question: pb::GetTrust) -> pb::Trust {
    let serial = trust_serial(cluster);
    if serial <= question.known_serial {
        return pb::Trust { serial, ..pb::Trust::default() };
    }
    let key = |stored::Key { id, public }| pb::trust::Key { id, public };
    let revocation = |Revocation { id, name, unix_s }| pb::Revocation { id, name, unix_s };
    pb::Trust {
        serial,
        keys: cluster.keys.iter().cloned().map(key).collect(),
        revoked: cluster.revoked.iter().cloned().map(revocation).collect(),
    }
}
