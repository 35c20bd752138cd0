//! Applies commands: each at most once, and each to the tables that it concerns.

use cairn_protocol::{Level, VolumeId, crc32c};

use super::{history::mix, level, membership, receipts::Issued, recovery, trust};
use crate::{
    FormatError, State,
    block_master::{
        attachments, clones, restore, segments, snapshots, steps, update, users, volumes,
    },
    failure::{ApiResult, Code, failure, refuse},
    stored::{self, COMMAND, command::Action},
};

/// The result of applying a command. Only the [`crate::Leader`] that proposed it can read it.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome(pub(crate) ApiResult<Issued>);

impl Default for Outcome {
    fn default() -> Self {
        Self(Ok(0))
    }
}

impl State {
    /// Applies a committed command. A stale command is refused in the outcome, and a command with a
    /// known token has the outcome of its first application.
    pub fn apply(&mut self, command: &[u8]) -> Result<Outcome, FormatError> {
        let stored::Command { token, action } = COMMAND.decode(command)?;
        let action = action.ok_or(FormatError::UnknownCommand)?;
        let result = match action {
            Action::Stage(piece) => self.stage(&piece).map(|()| 0),
            Action::Install(install) => match self.install() {
                Ok(()) => return self.apply(&install.then),
                Err(refusal) => Err(refusal),
            },
            action => {
                self.staged = Vec::new();
                let result = self.apply_once(token, action);
                self.advance(command);
                result
            }
        };
        Ok(Outcome(result))
    }

    fn apply_once(&mut self, token: u64, action: Action) -> ApiResult<Issued> {
        if let Some(issued) = self.receipts.get(token) {
            return Ok(issued);
        }
        let result = self.apply_action(action);
        restore::begin_incarnation_if_due(&mut self.cluster, &self.chunks);
        if let Ok(issued) = result {
            self.receipts.keep(stored::Receipt { token, issued });
        }
        result
    }

    /// Dispatches a command to its table, or to the function that applies it to several.
    fn apply_action(&mut self, action: Action) -> ApiResult<Issued> {
        restore::check_restore_rules(self.tables(), &action)?;
        let Self { cluster, nodes, blocks, chunks, service, receipts, .. } = self;
        match action {
            Action::Barrier(_) | Action::Stage(_) | Action::Install(_) => {}
            Action::Bootstrap(_) if cluster.id != 0 => {}
            Action::Bootstrap(c) => {
                (cluster.id, cluster.incarnation, cluster.level) = (c.cluster, 1, c.level);
            }
            _ if cluster.id == 0 => {
                return refuse(Code::Unavailable, "the masters are still starting");
            }
            Action::RaiseLevel(c) => level::raise_level(self.tables(), c),
            Action::ChangeTrust(c) => trust::change_trust(cluster, nodes, c)?,
            Action::Register(c) => membership::register(self.tables(), c)?,
            Action::BindCredential(c) => nodes.bind_credential(c),
            Action::ServiceChange(c) => service.change(cluster, nodes, c)?,
            Action::SetDown(c) => nodes.set_down(c),
            Action::SetNodeMode(c) => nodes.set_mode(&c)?,
            Action::EndMaintenance(c) => nodes.end_maintenance(c.unix_s),
            Action::RemoveNode(c) => membership::remove_node(self.tables(), &c)?,
            Action::SetDiskMode(c) => membership::set_disk_mode(self.tables(), c)?,
            Action::RaiseRevisions(c) => chunks.raise_revisions(&c),
            Action::RemoveDisk(c) => membership::remove_disk(self.tables(), c)?,
            Action::Relocate(c) => segments::relocate(blocks, chunks, c),
            Action::BeginScrub(_) => {
                cluster.scrubs_begun += 1;
                return Ok(cluster.scrubs_begun);
            }
            Action::FinishScrub(result) if result.generation <= cluster.scrubs_finished() => {}
            Action::FinishScrub(result) => cluster.last_scrub = Some(result),
            Action::Assign(c) => segments::assign(self.tables(), c),
            Action::OpenSegment(c) => return Ok(segments::open_segment(self.tables(), &c)?.0),
            Action::UpdateSegment(c) => update::update_segment(self.tables(), c)?,
            Action::PlaceCopy(c) => segments::place_copy(self.tables(), c)?,
            Action::CreateVolume(c) => return Ok(volumes::create_volume(self.tables(), c)?.0),
            Action::DeleteVolume(c) => volumes::delete_volume(self.tables(), &c)?,
            Action::ResizeVolume(c) => volumes::resize_volume(blocks, c)?,
            Action::Attach(c) => return Ok(attachments::attach(self.tables(), c)?.0),
            Action::Detach(c) => {
                attachments::detach(cluster, blocks, c)?;
                receipts.cancel(c.attach_token);
            }
            Action::HandOver(c) => attachments::hand_over(blocks, c)?,
            Action::UpdateUsers(c) => users::update_users(cluster, blocks, c),
            Action::SetVolume(c) => volumes::set_volume(self.tables(), c)?,
            Action::AcceptLoss(c) => segments::accept_loss(self.tables(), c),
            Action::BeginSnapshot(c) => return Ok(snapshots::begin_snapshot(self.tables(), c)?.0),
            Action::FinishSnapshot(c) => snapshots::finish_snapshot(blocks, &c)?,
            Action::DeleteSnapshot(c) => snapshots::delete_snapshot(blocks, &c)?,
            Action::Rollback(c) => return Ok(snapshots::rollback(self.tables(), &c)?.0),
            Action::CloneVolume(c) => return Ok(clones::clone_volume(self.tables(), c)?.0),
            Action::PrepareClone(c) => clones::prepare_clone(self.tables(), c)?,
            Action::AbandonClone(c) => blocks.abandon_clone(VolumeId(c.id)),
            Action::ReleaseDeleted(c) => steps::release_deleted(blocks, chunks, c),
            Action::ConvertChunks(c) => steps::continue_conversion(blocks, chunks, c),
            Action::ExpireTemporary(c) => volumes::expire_temporary(self.tables(), c)?,
            Action::AcceptRestored(c) => restore::accept_restored(self.tables(), c)?,
            Action::FinishRestoration(_) => restore::finish_restore(cluster, blocks)?,
            Action::SetArchiveDisks(c) => {
                (cluster.archive_disks, cluster.previous_archive_disks) = (c.disks, c.previous);
            }
            Action::BeginGeneration(c) => recovery::begin_generation(self.tables(), c)?,
        }
        Ok(0)
    }

    /// Advances the position and digest past an applied command, whatever its outcome.
    fn advance(&mut self, frame: &[u8]) {
        if self.level() > Level::FIRST {
            self.cluster.position += 1;
            self.cluster.digest = mix(self.cluster.digest, crc32c(frame).into());
            self.recent.push(self.mark(), frame);
        }
    }

    fn stage(&mut self, piece: &stored::Stage) -> ApiResult<()> {
        if piece.offset_bytes == 0 {
            self.staged.clear();
        }
        if piece.offset_bytes != self.staged.len() as u64 {
            return refuse(Code::Stale, "a piece of the recovered state is missing");
        }
        self.staged.extend(&piece.data);
        Ok(())
    }

    /// Replaces this state with the one that has been staged.
    fn install(&mut self) -> ApiResult<()> {
        let found = Self::from_snapshot(&std::mem::take(&mut self.staged));
        let found = found.map_err(|error| failure(Code::Stale, error))?;
        if found.cluster() != self.cluster() && !self.is_blank() {
            return refuse(Code::Stale, "the masters have gone on since the recovery began");
        }
        *self = found;
        Ok(())
    }
}
