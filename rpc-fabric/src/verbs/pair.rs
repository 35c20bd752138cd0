//! A reliable-connected queue pair: making, connecting and destroying it, and its receive queue.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_reactor::{Buf, BufMut};

use super::completions::{RECEIVE_BIT, TAG_SHIFT};
use super::send_queue::{SEND_DEPTH, SendQueue};
use super::{Completion, CompletionQueue, Device, Port, Scatter, ThreadDomain, VerbsError};
use super::{check_freed, check_ptr, check_status, sys, to_u32};
use crate::RdmaConfig;
use crate::metrics::METRICS;
use crate::sync::lock;

/// A message's first bytes go to a separate buffer, so that the rest is aligned for a disk.
pub(crate) const PREFIX_BYTES: usize = 192;
/// The most that follows the prefix: the append of a lone block.
pub(crate) const MESSAGE_BYTES: usize = 8 << 10;
/// Fits a prefix and a short body. No verb reports a device's limit, so less is tried on failure.
const INLINE_BYTES: u32 = 252;
/// All of Intel's and Broadcom's NICs accept this. It fits an ack, or a frame with a short head.
const SHORT_INLINE_BYTES: u32 = 96;
/// 0.64 ms. Credits keep a sender from meeting an empty receive queue.
const RNR_TIMER: u8 = 12;
const RNR_RETRIES: u8 = 6;
const HOP_LIMIT: u8 = 64;

/// What the other end needs in order to connect.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpAddress {
    pub(crate) gid: [u8; 16],
    pub(crate) number: u32,
    pub(crate) first_packet: u32,
    /// How many READs this end serves at once.
    pub(crate) reads_max: u32,
}

/// What a peer sent.
pub(crate) struct Message {
    prefix: [u8; PREFIX_BYTES],
    prefix_bytes: usize,
    pub(crate) body: Buf,
}

impl Message {
    pub(crate) fn prefix(&self) -> &[u8] {
        &self.prefix[..self.prefix_bytes]
    }
}

/// A queue pair's state, which another thread may change. It is null once the pair has gone.
struct State {
    device: Arc<Device>,
    raw: *mut sys::Qp,
}

// SAFETY: libibverbs lets any thread modify a queue pair, and the lock keeps it from being destroyed.
unsafe impl Send for State {}

impl State {
    fn modify(&self, mut change: sys::QpAttr, mask: u32) -> Result<(), VerbsError> {
        if self.raw.is_null() {
            return Err(VerbsError("the queue pair has been closed".into()));
        }
        let modify = self.device.verbs.ibv_modify_qp;
        // SAFETY: the queue pair exists, and the structure is of C's size.
        let status = unsafe { modify(self.raw, &raw mut change, sys::IBV_QP_STATE | mask) };
        check_status("set up a queue pair", status)
    }
}

/// The memory of a new queue pair. The thread that will use the pair allocates it, so that it comes
/// from that thread's part of the region.
pub(crate) struct PairBuffers {
    prefixes: BufMut,
    slots: BufMut,
    receives: Vec<BufMut>,
}

impl PairBuffers {
    /// For a pair that is ready for `receives` messages.
    pub(crate) fn new(receives: usize) -> Result<Self, VerbsError> {
        let pinned = |bytes| BufMut::pinned(bytes).ok_or_else(VerbsError::out_of_memory);
        Ok(Self {
            prefixes: pinned(receives * PREFIX_BYTES)?,
            slots: pinned(SendQueue::SLOTS_BYTES)?,
            receives: (0..receives).map(|_| pinned(MESSAGE_BYTES)).collect::<Result<_, _>>()?,
        })
    }
}

/// A reliable-connected queue pair. It owns its receive buffers, and reposts them itself. Dropping
/// it frees the buffers of its unfinished work only once the NIC has let go (safety rule 14).
pub(crate) struct QueuePair {
    /// The send queue.
    pub(crate) sq: SendQueue,
    pub(crate) port: Port,
    device: Arc<Device>,
    raw: *mut sys::Qp,
    state: Arc<Mutex<State>>,
    tag: u64,
    first_packet: u32,
    /// A slot for each receive, and the address of the first.
    _prefixes: BufMut,
    prefixes_at: u64,
    /// In the order of posting: the slot, and the buffer for the rest.
    receives: VecDeque<(usize, BufMut)>,
    _completions: Arc<CompletionQueue>,
    _domain: Arc<ThreadDomain>,
}

// SAFETY: the pair owns all that its pointers lead to. A thread domain's pairs share a doorbell,
// which only posting to a send queue rings, and the thread that makes or drops a pair posts nothing
// there.
unsafe impl Send for QueuePair {}

/// The least exponent for which 4.096 µs × 2^exponent is no less than `timeout`.
fn timeout_exponent(timeout: Duration) -> u8 {
    (1..31).find(|exponent| 4096 << exponent >= timeout.as_nanos()).unwrap_or(31)
}

impl QueuePair {
    /// The pair may put `SEND_DEPTH` completions in the queue, and one for each of its receives.
    /// All pairs of one `domain` must send from one thread.
    pub(crate) fn new(
        completions: &Arc<CompletionQueue>,
        domain: &Arc<ThreadDomain>,
        PairBuffers { prefixes, slots, receives }: PairBuffers,
        scatter: Scatter,
    ) -> Result<Self, VerbsError> {
        static TAGS: AtomicU64 = AtomicU64::new(1);
        let device = completions.notifier.device.clone();
        let port = device.port()?;
        let create = |max_inline_data| {
            let mut attr = sys::QpInitAttr {
                send_cq: completions.raw,
                recv_cq: completions.raw,
                max_send_wr: to_u32(SEND_DEPTH),
                max_recv_wr: to_u32(receives.len()),
                max_send_sge: to_u32(device.pieces_max),
                max_recv_sge: 2,
                max_inline_data,
                qp_type: sys::IBV_QPT_RC,
                pd: domain.raw(),
                ..Default::default()
            };
            // SAFETY: the protection domain and the completion queue exist.
            let raw = unsafe {
                match scatter {
                    Scatter::List => (device.verbs.ibv_create_qp)(attr.pd, &raw mut attr),
                    _ => device.create_keyed_pair(&mut attr),
                }
            };
            check_ptr("make a queue pair", raw).map(|raw| (raw, max_inline_data as usize))
        };
        let (raw, inline_bytes) =
            create(INLINE_BYTES).or_else(|_| create(SHORT_INLINE_BYTES)).or_else(|_| create(0))?;
        METRICS.queue_pairs.inc();
        let tag = TAGS.fetch_add(1, Ordering::Relaxed);
        let mut pair = Self {
            sq: SendQueue::new(device.clone(), raw, tag, slots, inline_bytes, scatter),
            port,
            raw,
            state: Arc::new(Mutex::new(State { device: device.clone(), raw })),
            tag,
            // Random, so that a late packet for an earlier pair of the same number is rejected.
            first_packet: u32::try_from(cairn_reactor::random() >> 40).expect("24 bits"),
            prefixes_at: device.address_of(&prefixes),
            _prefixes: prefixes,
            receives: VecDeque::with_capacity(receives.len()),
            _completions: completions.clone(),
            _domain: domain.clone(),
            device,
        };
        let initial = sys::QpAttr {
            qp_state: sys::IBV_QPS_INIT,
            port_num: port.number,
            qp_access_flags: sys::IBV_ACCESS_REMOTE_READ,
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        lock(&pair.state).modify(initial, mask)?;
        for (slot, rest) in receives.into_iter().enumerate() {
            pair.post_receive(slot, rest)?;
        }
        // The link's first large bodies then need not wait for windows.
        if pair.device.has_windows() && !pair.sq.has_windows(1) {
            pair.sq.refill_now()?;
        }
        Ok(pair)
    }

    pub(crate) fn tag(&self) -> u64 {
        self.tag
    }

    pub(crate) fn address(&self) -> QpAddress {
        QpAddress {
            gid: self.port.gid,
            // SAFETY: the queue pair exists.
            number: unsafe { (*self.raw).qp_num },
            first_packet: self.first_packet,
            reads_max: self.device.reads_max,
        }
    }

    /// Returns a function that connects the pair, for another thread to run. It blocks while the
    /// kernel resolves the peer's GID, for a second if no host has that GID.
    pub(crate) fn connector(
        &self,
        peer: QpAddress,
        config: &RdmaConfig,
    ) -> impl FnOnce() -> Result<(), VerbsError> + Send + use<> {
        let depth = |reads: u32| u8::try_from(reads.clamp(1, self.device.reads_max)).expect("few");
        let settings = sys::QpAttr {
            path_mtu: sys::IBV_MTU_256 + (self.port.mtu_bytes / 256).ilog2(),
            dest_qp_num: peer.number & 0xff_ffff,
            rq_psn: peer.first_packet & 0xff_ffff,
            sq_psn: self.first_packet,
            max_dest_rd_atomic: depth(self.device.reads_max),
            max_rd_atomic: depth(peer.reads_max),
            min_rnr_timer: RNR_TIMER,
            rnr_retry: RNR_RETRIES,
            timeout: timeout_exponent(config.timeout),
            retry_cnt: config.retries,
            is_global: 1,
            dgid: peer.gid,
            sgid_index: self.port.gid_index,
            hop_limit: HOP_LIMIT,
            // The UDP source port, and with it the path, follows from this.
            flow_label: self.first_packet & 0xf_ffff,
            traffic_class: config.traffic_class,
            sl: config.service_level,
            ah_port_num: self.port.number,
            ..Default::default()
        };
        let receiving = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let sending = sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        let (ours, theirs) = (super::gid_to_ip(self.port.gid), super::gid_to_ip(peer.gid));
        let state = self.state.clone();
        move || {
            let state = lock(&state);
            let ready =
                state.modify(sys::QpAttr { qp_state: sys::IBV_QPS_RTR, ..settings }, receiving);
            ready.map_err(|error| {
                VerbsError(format!("the GID {theirs} cannot be reached from {ours} ({error})"))
            })?;
            state.modify(sys::QpAttr { qp_state: sys::IBV_QPS_RTS, ..settings }, sending)
        }
    }

    fn prefix_at(&self, slot: usize) -> u64 {
        self.prefixes_at + (slot * PREFIX_BYTES) as u64
    }

    fn post_receive(&mut self, slot: usize, rest: BufMut) -> Result<(), VerbsError> {
        let lkey = self.device.local_key;
        let mut pieces = [
            sys::Sge { addr: self.prefix_at(slot), length: to_u32(PREFIX_BYTES), lkey },
            sys::Sge { addr: self.device.address_of(&rest), length: to_u32(rest.len()), lkey },
        ];
        self.receives.push_back((slot, rest));
        let mut request = sys::RecvWr {
            wr_id: self.tag << TAG_SHIFT | RECEIVE_BIT,
            next: ptr::null_mut(),
            sg_list: pieces.as_mut_ptr(),
            num_sge: 2,
        };
        let (post, mut bad) = (self.device.ops.post_recv.expect("a verb"), ptr::null_mut());
        // SAFETY: both pieces are left alone until the request completes or the pair is destroyed.
        check_status("post a receive", unsafe { post(self.raw, &raw mut request, &raw mut bad) })
    }

    /// Takes one of this pair's completions, in order. A receive is posted again at once. After an
    /// error the pair is of no more use.
    pub(crate) fn complete(&mut self, ended: Completion) -> Result<Option<Message>, VerbsError> {
        assert_eq!(ended.tag(), self.tag);
        ended.check(&self.device)?;
        if ended.id & RECEIVE_BIT == 0 {
            return self.sq.complete(ended.id).map(|()| None);
        }
        let (slot, mut rest) = self.receives.pop_front().expect("a receive was posted");
        let bytes = ended.bytes as usize;
        // SAFETY: the slot lies in `_prefixes`, and the NIC is done with it.
        let prefix = unsafe {
            let address = usize::try_from(self.prefix_at(slot)).expect("an address");
            ptr::with_exposed_provenance::<[u8; PREFIX_BYTES]>(address).read()
        };
        let body = match bytes.saturating_sub(PREFIX_BYTES) {
            0 => Buf::default(),
            body_bytes => match BufMut::pinned(MESSAGE_BYTES) {
                Some(fresh) => std::mem::replace(&mut rest, fresh).freeze().slice(..body_bytes),
                None => {
                    METRICS.copied.staging.inc_by(body_bytes as u64);
                    Buf::copy_from(&rest[..body_bytes])
                }
            },
        };
        self.post_receive(slot, rest)?;
        Ok(Some(Message { prefix, prefix_bytes: bytes.min(PREFIX_BYTES), body }))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        // The error state ends all work, so that no window is being bound as it is freed.
        let _ = state.modify(sys::QpAttr { qp_state: sys::IBV_QPS_ERR, ..Default::default() }, 0);
        state.raw = ptr::null_mut();
        // Soft-RoCE cannot destroy a queue pair to which a window is bound.
        self.sq.close_windows();
        // SAFETY: the queue pair is destroyed once. Its buffers are freed only after this.
        check_freed("a queue pair", unsafe { (self.device.verbs.ibv_destroy_qp)(self.raw) });
        METRICS.queue_pairs.dec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_rounded_up_to_what_a_nic_can_count() {
        for (ms, exponent) in [(0, 1), (1, 8), (60, 14), (67, 14), (68, 15), (1 << 40, 31)] {
            assert_eq!(timeout_exponent(Duration::from_millis(ms)), exponent, "{ms} ms");
        }
    }
}
