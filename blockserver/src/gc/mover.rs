//! Writes verified units to cold chunks, and logs their moves (safety rule 10).

use std::time::Duration;

use cairn_fabric::Units;
use cairn_metrics::IntCounter;
use cairn_protocol::{
    BLOCK_BYTES,
    unit::{Trailer, UNIT_BYTES, UNIT_STRIDE},
    wire::Class,
};
use cairn_reactor::{Buf, Instant, now, sleep};

use crate::{
    chunks::{BackgroundError, ChunkSpec, ChunkWriter, UnitRange, fetch},
    disks::ReadFailure,
    log::SegmentLog,
    meta::{Chunk, MetaClient},
    policy,
    records::{Address, RECORDS_MAX, Record},
};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// GC works for at least this long between two pauses.
const STEP_MIN: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_millis(50);
/// Clients' writes wait behind this many moves at most, while they are logged and applied.
const MOVES_AT_ONCE: usize = 16 * RECORDS_MAX;

/// Verified units of neighbouring blocks, in their stored layout.
pub struct Run {
    pub first_block: u32,
    pub units: Buf,
}

/// Reads extents that lie close together in one request, and returns a run for each.
pub async fn read_runs(
    meta: &MetaClient,
    chunk: &Chunk,
    span: &[UnitRange],
) -> Result<Vec<Run>, ReadFailure> {
    let units = fetch(meta, chunk, span, Class::Gc.into(), false, READ_TIMEOUT).await;
    let bytes = units.map(Units::into_stored)?;
    let within = |offset_bytes| (offset_bytes - span[0].offset_bytes) as usize;
    let run = |wanted: &UnitRange| Run {
        first_block: wanted.first_block,
        units: bytes.slice(within(wanted.offset_bytes)..within(wanted.end_bytes())),
    };
    Ok(span.iter().map(run).collect())
}

/// The cold chunk that is being filled, and the moves into it.
pub struct BlockMover<'a> {
    log: &'a SegmentLog,
    spec: ChunkSpec,
    /// The largest cold chunk to ask for.
    pub chunk_limit_bytes: u64,
    writer: Option<ChunkWriter<'a>>,
    moves: Vec<Record>,
    left_units: u64,
    moved_bytes: &'a IntCounter,
    step_began: Instant,
}

impl<'a> BlockMover<'a> {
    /// A mover for up to `units`, which counts what it commits in `moved_bytes`.
    pub fn new(
        log: &'a SegmentLog,
        spec: ChunkSpec,
        units: u64,
        moved_bytes: &'a IntCounter,
    ) -> Self {
        let (writer, moves) = Default::default();
        Self {
            log,
            spec,
            chunk_limit_bytes: u64::MAX,
            writer,
            moves,
            left_units: units,
            moved_bytes,
            step_began: now(),
        }
    }

    /// A cold chunk that has room.
    pub async fn writer(&mut self) -> Result<&mut ChunkWriter<'a>, BackgroundError> {
        if self.writer.as_ref().is_some_and(ChunkWriter::is_full) {
            self.commit().await?;
        }
        if self.writer.is_none() {
            let Self { log, spec, left_units, chunk_limit_bytes, .. } = *self;
            let writer =
                ChunkWriter::with_limit(&log.chunks, spec, left_units, chunk_limit_bytes).await?;
            (self.writer, self.step_began) = (Some(writer), now());
        }
        Ok(self.writer.as_mut().expect("it was just made"))
    }

    /// Writes `runs` in the order of their blocks. A run stays whole, since sorting single units
    /// would interleave the versions that snapshots keep of it.
    pub async fn write_sorted(&mut self, mut runs: Vec<Run>) -> Result<(), BackgroundError> {
        runs.sort_unstable_by_key(|run| run.first_block);
        for run in runs {
            for unit in run.units.chunks(UNIT_BYTES) {
                self.move_unit(unit).await?;
            }
            self.pause().await;
        }
        Ok(())
    }

    /// Leaves clients their share of the time since the last pause.
    pub async fn pause(&mut self) {
        let (log, step) = (self.log, self.step_began.elapsed());
        if step < STEP_MIN {
            return;
        }
        let factor = policy::gc_pause_factor(log.chunks.cluster.free_permille.get());
        if factor > 0 && log.map.limits.last_request.get() > self.step_began {
            sleep((step * factor).min(PAUSE_MAX)).await;
        }
        self.step_began = now();
    }

    async fn move_unit(&mut self, unit: &[u8]) -> Result<(), BackgroundError> {
        // The acknowledged length belongs to the old chunk, and no parity would cover it.
        let trailer = Trailer::of(unit).with_acknowledged(0);
        let new = self.writer().await?.push(&unit[..BLOCK_BYTES], trailer).await?;
        self.left_units -= 1;

        let number = trailer.block;
        let old = Address { chunk: trailer.chunk, offset_bytes: trailer.offset_bytes };
        let after = |at: Address, units: u32| Address {
            offset_bytes: at.offset_bytes + units * UNIT_STRIDE,
            ..at
        };
        match self.moves.last_mut() {
            Some(Record::Move { block, blocks, from, to })
                if (*block + *blocks, after(*from, *blocks), after(*to, *blocks))
                    == (number, old, new) =>
            {
                *blocks += 1;
            }
            _ => self.moves.push(Record::Move { block: number, blocks: 1, from: old, to: new }),
        }
        Ok(())
    }

    /// Seals the cold chunk, and only then logs the moves, so that no log names an unsealed one.
    /// After any other method has failed, the mover must be dropped instead.
    pub async fn commit(&mut self) -> Result<(), BackgroundError> {
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        writer.flush().await?;
        let (_, bytes) = writer.finish();
        self.log.chunks.meta.commit_seals().await?;
        for moves in std::mem::take(&mut self.moves).chunks(MOVES_AT_ONCE) {
            self.log.append_records(moves.to_vec()).await?;
        }
        self.moved_bytes.inc_by(bytes);
        Ok(())
    }
}
