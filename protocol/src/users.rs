//! Comparing the programs that use a volume through its holder.

use crate::pb::VolumeUser;

/// The prefix of the host of a user that runs on its holder's machine and has no credential.
pub const LOCAL_HOST_PREFIX: &str = "local:";

impl VolumeUser {
    /// Whether the two are one entry of a volume's list.
    pub fn is(&self, other: &Self) -> bool {
        self.host == other.host
            && (self.pid, self.pid_space, self.started)
                == (other.pid, other.pid_space, other.started)
    }

    /// Whether the two cannot be told apart.
    pub fn may_be(&self, other: &Self) -> bool {
        self.is(other) || (self.host == other.host && (self.pid == 0 || other.pid == 0))
    }

    /// The error, with its remedy, for a client that cannot be told apart from this stale user.
    pub fn refusal(&self, volume: &str) -> String {
        let host = &self.host;
        format!(
            "volume {volume} has changed since a client on {host} lost its connection, so what \
             that client has cached is out of date; make sure that it has ended, then run \
             `cairn volume readmit {volume} {host}`"
        )
    }
}
