//! The file in which an operator keeps the masters' state.

use cairn_protocol::{ClusterId, Level};

use crate::{
    FormatError, State,
    block_master::restore::begin_restore,
    stored::{self, BACKUP},
};

/// Why a file is not a usable backup.
#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not a backup of the masters; `cairn metadata backup` makes one")]
    Foreign,
    #[error("it is damaged or cut short ({0}); use another backup")]
    Damaged(String),
    #[error("it is of masters that never had a cluster")]
    Empty,
    #[error(transparent)]
    TooNew(FormatError),
}

impl From<FormatError> for BackupError {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::Magic(_) => Self::Foreign,
            FormatError::Damaged { cause, .. } => Self::Damaged(cause),
            FormatError::Version { .. }
            | FormatError::UnknownCommand
            | FormatError::UnknownField(_) => Self::TooNew(error),
        }
    }
}

/// A backup that has been read and checked.
pub struct Backup {
    pub unix_s: u64,
    state: State,
}

impl Backup {
    /// The file for a [`State::snapshot`] that was taken at this time.
    pub fn encode(image: Vec<u8>, unix_s: u64) -> Vec<u8> {
        // The image has a version of its own.
        BACKUP.encode(Level::FIRST, [stored::Backup { unix_s, image }])
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, BackupError> {
        let stored::Backup { unix_s, image } = BACKUP.decode(bytes)?;
        let state = State::from_snapshot(&image)?;
        if state.cluster() == ClusterId::NONE {
            return Err(BackupError::Empty);
        }
        Ok(Self::of(state, unix_s))
    }

    /// A backup of a state that was last changed at `unix_s`.
    pub fn of(state: State, unix_s: u64) -> Self {
        // Volumes that are still held are as old as the backup that they came from.
        let holds = state.blocks.volumes().any(|volume| volume.held);
        let restored = state.cluster.restore.as_ref().filter(|_| holds);
        let unchecked = Some(state.cluster.restored_unix_s).filter(|_| state.is_restored());
        let origin = unchecked.or(restored.map(|it| it.backup_unix_s));
        Self { unix_s: origin.map_or(unix_s, |it| it.min(unix_s)), state }
    }

    /// Why this backup must not replace `earlier`, if there is a reason.
    pub fn reason_to_keep(&self, earlier: &Self) -> Option<&'static str> {
        if self.cluster() != earlier.cluster() {
            Some("it is a backup of another cluster, perhaps of one that these masters have lost")
        } else if self.state.is_restoring() && self.state.lineage() != earlier.state.lineage() {
            Some("it is from before a restoration that is not finished")
        } else if self.state.is_restored() {
            Some("it may be newer than the restored masters, which have not caught up yet")
        } else if self.state.lineage() == earlier.state.lineage()
            && self.state.position() < earlier.state.position()
        {
            Some("it is newer than the masters, whose directories must have been set back")
        } else {
            None
        }
    }

    pub fn cluster(&self) -> ClusterId {
        self.state.cluster()
    }

    pub fn volumes(&self) -> usize {
        self.state.blocks.volumes().len()
    }

    pub fn chunks(&self) -> usize {
        self.state.chunks.iter().len()
    }

    /// Whether the disks had an archive at the time, from which restored masters can catch up.
    pub fn has_archive(&self) -> bool {
        self.state.cluster.has_archive()
    }

    /// The state with which restored masters start. `lineage` is drawn at random, and is not 0.
    pub fn into_restored(mut self, lineage: u64, unix_ms: u64) -> State {
        if self.state.cluster.has_archive() {
            self.state.cluster.restored_unix_s = self.unix_s.max(1);
        } else {
            self.state.cluster.free_all_names(unix_ms);
            begin_restore(self.state.tables(), self.unix_s, lineage);
        }
        self.state
    }
}
