//! A disk's long-poll call about the archive, which both the archive and its recovery rely on.

use std::time::Duration;

use cairn_protocol::{DiskId, pb};

use super::{
    archive::{Archive, directives::idle},
    recovery::MetadataRecovery,
};
use crate::{
    Committer, Consensus, NotLeader, State, committer::Phase, failure::ApiResult,
    state::history::generation_of,
};

/// How long a disk's long-poll call waits for work.
const LONG_POLL: Duration = Duration::from_secs(1);
/// How long it waits if the disk's admission is on its way. Replies wait for that disk's archive,
/// and the disk gets no records until it reports that it has been admitted.
const ADMISSION_POLL: Duration = Duration::from_millis(25);

/// Passes on a disk's report, and holds the call until there are directives for the disk.
pub async fn sync_archive<C: Consensus>(
    committer: &Committer<C>,
    archive: &Archive<C>,
    recovery: &MetadataRecovery<C>,
    mut sync: pb::SyncArchive,
) -> ApiResult<pb::ArchiveDirectives> {
    let (term, mut deadline) = (archive.term, committer.now() + LONG_POLL);
    if sync.term != term {
        return Ok(pb::ArchiveDirectives { term, ..<_>::default() });
    }
    let (extract, summary) = (sync.extract.take(), sync.summary.unwrap_or_default());
    let is_ours = committer.read(|state| state.cluster().0 == sync.cluster);
    let head = summary.head.unwrap_or_default().position;
    let generation = summary.promised.max(generation_of(summary.known.max(head)));
    committer.read(|state| state.cluster.check_generation(generation))?;
    if !recovery.reader.note_report(&sync, extract) {
        committer.sleep(LONG_POLL).await;
        return Ok(pb::ArchiveDirectives { term, ..idle() });
    }
    if committer.phase() == Phase::Serving && is_ours {
        recovery.check_not_behind(summary.known, summary.promised, summary.head).await?;
        archive.note_report(&sync);
    }
    loop {
        let woken = committer.long_polls.notified();
        let directives = match committer.phase() {
            Phase::Serving if is_ours => archive.directives(&sync),
            Phase::Serving => summary.head.is_none().then(idle),
            Phase::Checking => recovery.directives(&sync),
            Phase::Ended => return Err(NotLeader::default().into()),
        };
        if let Some(directives) = directives {
            return Ok(pb::ArchiveDirectives { term, ..directives });
        }
        let is_present = |state: &State| {
            let disk = state.disk(DiskId(sync.disk)).filter(|it| it.revision <= sync.revision);
            disk.is_some_and(|it| it.is_present() && it.node == sync.node)
        };
        if sync.awaits_admission
            && committer.phase() == Phase::Serving
            && committer.read(is_present)
        {
            deadline = deadline.min(committer.now() + ADMISSION_POLL);
        }
        if !committer.wait(woken, deadline).await {
            let idle = !is_ours && !committer.read(State::is_blank);
            return Ok(pb::ArchiveDirectives { term, idle, ..<_>::default() });
        }
    }
}
