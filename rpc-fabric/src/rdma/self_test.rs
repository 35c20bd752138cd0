//! The NIC's self-test: known patterns go through loopback queue pairs, by the production code.
//!
//! The tests block their thread, so they must not run on a reactor that serves I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_protocol::{BLOCK_BYTES, crc32c};
use cairn_reactor::{Buf, BufList, BufMut, Locality};

use super::pull::{CrcForm, LayoutChange, Pull, ScatterMode};
use super::read_budget::READ_BYTES_MAX;
use crate::frame::{BodyLayout, Split};
use crate::verbs::{
    CompletionQueue, Device, MESSAGE_BYTES, Notifier, PREFIX_BYTES, PairBuffers, QueuePair,
    RemoteReadGrant, SEND_DEPTH, Scatter, ThreadDomain, VerbsError, Window,
};
use crate::{RdmaConfig, Units};

const TIMEOUT: Duration = Duration::from_secs(5);
const RECEIVES: usize = 2;
const SENDER: usize = 0;
const READER: usize = 1;

type Outcome<T = ()> = Result<T, VerbsError>;

fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(VerbsError(otherwise.into())) }
}

fn pattern(bytes: usize, seed: u64) -> Outcome<Buf> {
    let mut buf = BufMut::pinned(bytes).ok_or_else(VerbsError::out_of_memory)?;
    fastrand::Rng::with_seed(seed).fill(&mut buf);
    Ok(buf.freeze())
}

/// Two queue pairs of one device, connected to each other.
struct Loopback {
    pairs: [QueuePair; 2],
    queue: Arc<CompletionQueue>,
    mode: ScatterMode,
    /// The messages that the reader has received.
    received: VecDeque<Vec<u8>>,
    denied: bool,
}

impl Loopback {
    fn new(device: &Arc<Device>, config: &RdmaConfig, scatter: Scatter) -> Outcome<Self> {
        let notifier = Notifier::new(device, &Locality::default())?;
        let queue = CompletionQueue::new(&notifier, 2 * (SEND_DEPTH + RECEIVES))?;
        let domain = ThreadDomain::new(device);
        let pair = || QueuePair::new(&queue, &domain, PairBuffers::new(RECEIVES)?, scatter);
        let pairs = [pair()?, pair()?];
        // A long timeout, so that a busy host at start-up does not fail a working NIC.
        let config = RdmaConfig { timeout: Duration::from_secs(1), retries: 3, ..config.clone() };
        for side in [SENDER, READER] {
            let peer = pairs[1 - side].address();
            pairs[side].connector(peer, &config)()?;
        }
        let mode = ScatterMode { scatter, crc_form: CrcForm::RAW };
        Ok(Self { pairs, queue, mode, received: VecDeque::new(), denied: false })
    }

    fn run_until<T>(
        &mut self,
        mut step: impl FnMut(&mut Self) -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let began = Instant::now();
        loop {
            if let Some(result) = step(self)? {
                return Ok(result);
            }
            require(began.elapsed() < TIMEOUT, "a transfer did not end")?;
            self.pairs.iter_mut().try_for_each(|pair| pair.sq.flush())?;
            let mut completions = Vec::new();
            if !self.queue.poll(|completion| completions.push(completion)) {
                std::thread::sleep(Duration::from_micros(100));
            }
            self.denied |= completions.iter().any(|completion| completion.is_denied());
            // A flushed completion says nothing about the cause of the failure.
            for completion in completions.into_iter().filter(|completion| !completion.is_flushed())
            {
                let side = usize::from(completion.tag() == self.pairs[READER].tag());
                if let Some(message) = self.pairs[side].complete(completion)? {
                    self.received.push_back([message.prefix(), &message.body].concat());
                }
            }
        }
    }

    /// Once the message has arrived, all of the sender's earlier requests have taken effect.
    fn send(&mut self, first: &[u8], body: BufList) -> Outcome<Vec<u8>> {
        self.pairs[SENDER].sq.send(first, body);
        self.run_until(|this| Ok(this.received.pop_front()))
    }

    fn grant_reads(&mut self, pieces: &[Buf]) -> Outcome<(Vec<Window>, VecDeque<RemoteReadGrant>)> {
        let sq = &mut self.pairs[SENDER].sq;
        if !sq.has_windows(pieces.len()) {
            sq.refill_now()?;
        }
        let granted = pieces.iter().map(|piece| sq.grant_read(piece));
        let granted = granted.collect::<Outcome<_>>()?;
        self.send(b"lent", BufList::new()).map(|_| granted)
    }

    fn revoke(&mut self, windows: Vec<Window>) -> Outcome {
        windows.into_iter().for_each(|window| self.pairs[SENDER].sq.revoke(window));
        self.run_until(|this| Ok((!this.pairs[SENDER].sq.has_grants()).then_some(())))
    }

    fn pull(
        &mut self,
        grants: VecDeque<RemoteReadGrant>,
        change: LayoutChange,
    ) -> Outcome<(Buf, BodyLayout)> {
        let bytes = grants.iter().map(|grant| grant.bytes as usize).sum();
        let mut pull = Pull::new(grants, bytes, change).expect("valid grants");
        if !pull.begin() {
            return Err(VerbsError::out_of_memory());
        }
        self.run_until(|this| {
            let sq = &mut this.pairs[READER].sq;
            while pull.wanted_bytes().is_some()
                && sq.read_bytes() < 4 * READ_BYTES_MAX
                && pull.can_read(sq)
            {
                pull.read_next(sq, READ_BYTES_MAX)?;
            }
            sq.refill_now()?;
            Ok(pull.finish(this.mode))
        })
    }
}

/// Tests SENDs, inline and not.
pub(super) fn sends(device: &Arc<Device>, config: &RdmaConfig) -> Outcome {
    let mut loopback = Loopback::new(device, config, Scatter::List)?;
    for bytes in [0, 16, MESSAGE_BYTES] {
        let whole = pattern(PREFIX_BYTES + bytes, bytes as u64)?;
        let received = loopback.send(&whole[..PREFIX_BYTES], whole.slice(PREFIX_BYTES..).into())?;
        require(received == *whole, "a SEND arrived changed")?;
    }
    let inline = pattern(40, 3)?;
    require(loopback.send(&inline, BufList::new())? == *inline, "a short SEND arrived changed")
}

/// Tests a plain READ of granted buffers.
fn reads(device: &Arc<Device>, config: &RdmaConfig) -> Outcome {
    let mut loopback = Loopback::new(device, config, Scatter::List)?;
    let whole = pattern(70_001, 1)?;
    let (windows, grants) = loopback.grant_reads(&[whole.slice(..9999), whole.slice(9999..)])?;
    require(
        loopback.pull(grants, LayoutChange::None)?.0 == whole,
        "a READ brought other bytes than were granted",
    )?;
    loopback.revoke(windows)
}

/// A READ that the NIC must refuse.
#[derive(Clone, Copy)]
enum IllegalRead {
    BeyondGrant,
    WithRegionKey,
    OtherPeersGrant,
    AfterRevocation,
}

fn is_refused(device: &Arc<Device>, config: &RdmaConfig, illegal: IllegalRead) -> Outcome<bool> {
    let whole = pattern(3 * BLOCK_BYTES, 2)?;
    let mut loopback = Loopback::new(device, config, Scatter::List)?;
    let (windows, mut grants) =
        loopback.grant_reads(&[whole.slice(BLOCK_BYTES..BLOCK_BYTES + 1000)])?;
    let mut other = None;
    match illegal {
        IllegalRead::BeyondGrant => grants[0].bytes += 1,
        IllegalRead::WithRegionKey => grants[0].key = device.region_key(),
        IllegalRead::OtherPeersGrant => other = Some(Loopback::new(device, config, Scatter::List)?),
        IllegalRead::AfterRevocation => loopback.revoke(windows)?,
    }
    let reader = other.as_mut().unwrap_or(&mut loopback);
    match reader.pull(grants, LayoutChange::None) {
        Err(error) if !reader.denied => Err(error),
        outcome => Ok(outcome.is_err()),
    }
}

/// Tests that a peer can read only its own grants, and only until they are revoked. A device that
/// ignores a window's bounds is first set to register each granted buffer.
fn isolation(device: &Arc<Device>, config: &RdmaConfig) -> Outcome {
    if !is_refused(device, config, IllegalRead::BeyondGrant)? {
        device.distrust_window_bounds();
    }
    for (illegal, failure) in [
        (IllegalRead::BeyondGrant, "a peer can read beyond a grant"),
        (IllegalRead::WithRegionKey, "a peer can read without a grant"),
        (IllegalRead::OtherPeersGrant, "a peer can read another peer's grant"),
        (IllegalRead::AfterRevocation, "a peer can read a grant that has been revoked"),
    ] {
        require(is_refused(device, config, illegal)?, failure)?;
    }
    Ok(())
}

/// How a device carries large bodies.
pub(super) enum WindowSupport {
    /// Through memory windows.
    Works,
    /// In SENDs, since it has no windows.
    Absent,
    /// In SENDs, since its windows have failed the self-test with this error.
    Broken(VerbsError),
}

/// Tests the memory windows, and disables them unless they work and are safe. Fails if a peer can
/// read memory even without a window.
pub(super) fn memory_windows(device: &Arc<Device>, config: &RdmaConfig) -> Outcome<WindowSupport> {
    let tried = device
        .has_windows()
        .then(|| reads(device, config).and_then(|()| isolation(device, config)));
    let support = match tried {
        Some(Ok(())) => return Ok(WindowSupport::Works),
        Some(Err(why)) => WindowSupport::Broken(why),
        None => WindowSupport::Absent,
    };
    device.disable_windows();
    let (private, mut loopback) =
        (pattern(BLOCK_BYTES, 4)?, Loopback::new(device, config, Scatter::List)?);
    loopback.send(b"connected", BufList::new())?;
    let grant = RemoteReadGrant {
        address: private.as_ptr().addr() as u64,
        key: device.region_key(),
        bytes: 1000,
    };
    let is_refused = loopback.pull([grant].into(), LayoutChange::None).is_err();
    require(is_refused, "a peer can read without a grant").map(|()| support)
}

/// Tests scattering and gathering at each of `sizes`, in units. Later sizes reuse the keys.
pub(super) fn scattering(
    device: &Arc<Device>,
    config: &RdmaConfig,
    scatter: Scatter,
    sizes: &[u16],
) -> Outcome<ScatterMode> {
    let mut loopback = Loopback::new(device, config, scatter)?;
    let mut forms: Vec<_> = [(true, false), (false, false), (true, true), (false, true)]
        .map(|(big_endian, inverted)| CrcForm { big_endian, inverted })
        .into();
    // Every pattern is random, so that stale bytes in a reused buffer cannot pass the test.
    for &units in sizes {
        let (count, seed) = (usize::from(units), cairn_reactor::random());
        let blocks = pattern(count * BLOCK_BYTES, seed)?;
        let trailers = pattern(count * TRAILER_BYTES, !seed)?;
        let body_bytes = (count * UNIT_BYTES).next_multiple_of(BLOCK_BYTES);
        let split = Split { units, body_bytes: body_bytes.try_into().expect("an append") };
        let cut = count / 3 * BLOCK_BYTES;
        let pieces = BufList::from_iter([blocks.slice(..cut), blocks.slice(cut..), trailers]);
        let (windows, grants) = loopback.grant_reads(pieces.iter().as_slice())?;
        let (body, layout) = loopback.pull(grants, LayoutChange::Scatter(split))?;
        loopback.revoke(windows)?;
        require(body == split.lay_out(&pieces), "the blocks did not land in their units")?;
        if let BodyLayout::Checksummed(stored) = layout {
            let expected = || blocks.chunks(BLOCK_BYTES).map(crc32c);
            forms.retain(|form| stored.iter().map(|&crc| form.read(crc)).eq(expected()));
        }

        let stored = pattern(count * UNIT_BYTES, seed.rotate_left(1))?;
        // The cuts fall in a block and in a trailer.
        let cuts = [0, 1000, count / 2 * UNIT_BYTES + BLOCK_BYTES + 7, stored.len()];
        let pieces: Vec<_> = cuts.windows(2).map(|cut| stored.slice(cut[0]..cut[1])).collect();
        let (windows, grants) = loopback.grant_reads(&pieces)?;
        let (body, _) = loopback.pull(grants, LayoutChange::Gather)?;
        loopback.revoke(windows)?;
        let gathered = Units::Gathered(body);
        let is_right = gathered.each().eq(Units::Stored(stored).each());
        require(is_right, "the blocks were not gathered from their units")?;
    }
    let crc_form = forms.first().copied();
    let wrong = || VerbsError("the NIC's checksums are not the blocks' CRC32C".into());
    Ok(ScatterMode { scatter, crc_form: crc_form.ok_or_else(wrong)? })
}
