//! Who may make which call. Every request is listed, so a new request needs a rule to compile.

use cairn_protocol::{VolumeId, pb::request::Body};
use cairn_security::{Access, Principal, Role};

use crate::{
    block_master::BlockTable,
    failure::{ApiResult, Code, refuse, sanitize},
};

/// The permission that a call requires of its caller's credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission<'a> {
    /// Any credential of the cluster. A reply to a client leaves out other clients' volumes.
    AnyCredential,
    Node,
    /// Any credential but a client's.
    Observer,
    /// These calls go to the audit log.
    Admin,
    /// An observer's credential, or that of a client of the named volume.
    VolumeInfo(&'a str),
    VolumeData(VolumeId, Access),
    /// The credential of a node, of a client of all volumes, or of a client with this name.
    Gateway(&'a str),
}

impl<'a> Permission<'a> {
    pub fn of(body: &'a Body) -> Self {
        let contents = |volume, access| Self::VolumeData(VolumeId(volume), access);
        match body {
            Body::Hello(_) | Body::GetTrust(_) | Body::ListVolumes(_) => Self::AnyCredential,
            Body::ClientHeartbeat(heartbeat) if !heartbeat.gateway => Self::AnyCredential,
            Body::ClientHeartbeat(heartbeat) => {
                Self::Gateway(heartbeat.node.as_ref().map_or("", |n| &n.name))
            }

            Body::Report(report) => Self::Gateway(&report.node),

            Body::GetVolume(call) => Self::VolumeInfo(&call.name),
            Body::Locate(call) => {
                let access = if call.partitioned.is_empty() { Access::Read } else { Access::Write };
                contents(call.segment.unwrap_or_default().volume, access)
            }
            Body::Authorize(call) => contents(call.volume, Access::Read),
            Body::Attach(call) => contents(call.volume, Access::Write),
            Body::Detach(call) if !call.force => contents(call.volume, Access::Write),
            Body::UpdateUsers(call) => contents(call.volume, Access::Write),
            Body::HandOver(call) => contents(call.volume, Access::Write),

            Body::ChunkHeartbeat(_)
            | Body::SyncArchive(_)
            | Body::BlockHeartbeat(_)
            | Body::OpenSegment(_)
            | Body::GetSegment(_)
            | Body::UpdateSegment(_)
            | Body::PlaceCopy(_) => Self::Node,

            Body::GetStatus(_) | Body::CheckStop(_) | Body::CheckRemoval(_) => Self::Observer,
            Body::GetBlacklist(_) | Body::GetEvents(_) | Body::GetSla(_) => Self::Observer,
            Body::GetTotals(_) | Body::GetRestoration(_) | Body::GetUpgrade(_) => Self::Observer,
            Body::GetBackup(_) | Body::AcceptRestored(_) | Body::FinishRestoration(_) => {
                Self::Admin
            }
            Body::GetRecovery(_) => Self::Observer,
            Body::Scrub(call) if call.generation != 0 => Self::Observer,

            Body::CreateVolume(_)
            | Body::DeleteVolume(_)
            | Body::ResizeVolume(_)
            | Body::SetVolume(_)
            | Body::Detach(_)
            | Body::AcceptLoss(_)
            | Body::BeginSnapshot(_)
            | Body::FinishSnapshot(_)
            | Body::DeleteSnapshot(_)
            | Body::Rollback(_)
            | Body::CloneVolume(_)
            | Body::SetLinks(_)
            | Body::AddToBlacklist(_)
            | Body::RemoveFromBlacklist(_)
            | Body::SetNodeMode(_)
            | Body::RemoveNode(_)
            | Body::SetDiskMode(_)
            | Body::RemoveDisk(_)
            | Body::AcceptStaleDisk(_)
            | Body::Scrub(_)
            | Body::AddMaster(_)
            | Body::RemoveMaster(_)
            | Body::FinishUpgrade(_)
            | Body::Recover(_)
            | Body::Revoke(_)
            | Body::RotateKey(_) => Self::Admin,
        }
    }

    /// Refuses a caller who lacks this permission.
    pub(crate) fn check(self, caller: &Principal, blocks: &BlockTable) -> ApiResult<()> {
        let is_client = caller.role == Role::Client;
        let reason = match self {
            Self::Node if caller.role != Role::Node => "is not a node's".to_owned(),
            Self::Admin if caller.role != Role::Admin => {
                "may not do that; use an admin credential".to_owned()
            }
            Self::Observer if is_client => {
                "may not do that; use an admin or read-only credential".to_owned()
            }
            Self::VolumeInfo(name) if is_client && caller.access(name) == Access::None => {
                format!("is not for the volume {:?}; use one that names it", sanitize(name))
            }
            Self::VolumeInfo(name) => match blocks.volume_named(name) {
                Ok(volume) if is_client && volume.access(caller) == Access::None => {
                    caller.outdated_grant_message(name)
                }
                _ => return Ok(()),
            },
            Self::VolumeData(id, needed) => match blocks.volume(id) {
                Ok(volume) if volume.access(caller) < needed => {
                    let verb = if needed == Access::Write { "change" } else { "read" };
                    format!("may not {verb} that volume; use one that may")
                }
                // The handler refuses a missing volume as not found.
                _ => return Ok(()),
            },
            // The masters list each gateway as a node, so a caller must not invent gateways.
            Self::Gateway(name)
                if caller.access(cairn_security::ALL_VOLUMES) == Access::None
                    && !(is_client && caller.name == name) =>
            {
                format!("is not for the gateway {:?}; issue one of that name", sanitize(name))
            }
            _ => return Ok(()),
        };
        refuse(Code::Denied, format!("{caller} {reason}"))
    }
}
