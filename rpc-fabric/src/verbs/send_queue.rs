//! A queue pair's send queue: SENDs, READs, and the windows through which a peer may read.
//!
//! Requests collect in a chain, which [`SendQueue::flush`] posts at once. Few of them ask for a
//! completion, since one completion covers all earlier requests.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{mem, ptr};

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::{TRAILER_BYTES, UNIT_BYTES};
use cairn_reactor::{Buf, BufList, BufMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::completions::{RECEIVE_BIT, TAG_SHIFT};
use super::device::GrantedBuffer;
use super::key_pool::{KeyPool, MemoryWindow, Refill, RefillBatch};
use super::keys::{CONFIGURE_REQUESTS, Key, KeyExtras, KeyLayout};
use super::{Device, Scatter, VerbsError, check_status, sys, to_u32};

pub(crate) const SEND_DEPTH: usize = 128;
/// The number of registered buffers for the first bytes of messages.
const SLOTS: usize = 32;
pub(crate) const SLOT_BYTES: usize = 768;
const UNSIGNALLED_MAX: u64 = 8;
const WINDOWS_MAX: usize = 64;
/// Of each kind. A READ through a key takes four places in the send queue.
const KEYS_MAX: usize = SEND_DEPTH / 4;
/// Makes a READ through a key no longer than any other.
const KEYED_BLOCKS_MAX: usize = 64;

/// The address, key and length of a buffer that the peer may READ, as they are sent to the peer.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RemoteReadGrant {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) bytes: u32,
}

impl RemoteReadGrant {
    /// Cuts off the first `bytes`.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let first = Self { bytes: to_u32(bytes), ..*self };
        self.address = self.address.wrapping_add(bytes as u64);
        self.bytes -= first.bytes;
        first
    }
}

/// The granting side's handle on the memory window behind a [`RemoteReadGrant`].
#[must_use = "the buffer stays readable until it is revoked"]
pub(crate) struct Window(usize);

/// A buffer that READs fill. Each READ holds a reference to it until the READ completes.
#[derive(Clone)]
pub(crate) struct ReadBuffer(Arc<BufMut>);

impl ReadBuffer {
    pub(crate) fn new(bytes: usize) -> Option<Self> {
        BufMut::pinned(bytes).map(|buf| Self(Arc::new(buf)))
    }

    /// Takes the buffer, unless the NIC may still write to it.
    pub(crate) fn take(&mut self) -> Option<BufMut> {
        Arc::get_mut(&mut self.0).map(mem::take)
    }
}

/// A key of a send queue's pool.
#[derive(Clone, Copy)]
struct KeyIndex {
    signed: bool,
    index: usize,
}

/// What a work request keeps alive until it completes.
enum InFlightRequest {
    Send { _body: BufList },
    Read { _into: ReadBuffer, bytes: usize, key: Option<KeyIndex> },
    Revocation(usize),
}

/// The send queue of one queue pair, with its memory windows and keys.
pub(crate) struct SendQueue {
    device: Arc<Device>,
    pair: *mut sys::Qp,
    tag: u64,
    inline_bytes: usize,
    scatter: Scatter,
    chain: Vec<sys::SendWr>,
    pieces: Vec<sys::Sge>,
    /// Running counts of the send queue's entries.
    queued: u64,
    signalled: u64,
    completed: u64,
    /// The chain's last request must ask for a completion.
    urgent: bool,
    /// Plain keys, and signed keys. They are dropped before the buffers that they point to.
    keys: [KeyPool<Key>; 2],
    in_flight: VecDeque<(u64, InFlightRequest)>,
    slots: BufMut,
    sends_begun: usize,
    sends_ended: usize,
    read_bytes: usize,
    windows: KeyPool<MemoryWindow>,
    /// The buffer that each window is bound to.
    granted: Vec<Option<GrantedBuffer>>,
}

impl SendQueue {
    pub(super) const SLOTS_BYTES: usize = SLOTS * SLOT_BYTES;

    pub(super) fn new(
        device: Arc<Device>,
        pair: *mut sys::Qp,
        tag: u64,
        slots: BufMut,
        inline_bytes: usize,
        scatter: Scatter,
    ) -> Self {
        Self {
            device,
            pair,
            tag,
            inline_bytes,
            scatter,
            chain: Vec::new(),
            pieces: Vec::new(),
            queued: 0,
            signalled: 0,
            completed: 0,
            urgent: false,
            in_flight: VecDeque::new(),
            slots,
            sends_begun: 0,
            sends_ended: 0,
            read_bytes: 0,
            windows: KeyPool::new(WINDOWS_MAX),
            granted: Vec::new(),
            keys: [(); 2].map(|()| KeyPool::new(KEYS_MAX)),
        }
    }

    fn has_room(&self, requests: u64) -> bool {
        self.queued - self.completed + requests <= SEND_DEPTH as u64
    }

    /// Whether there is room for a SEND, after granting this many buffers.
    pub(crate) fn can_send(&self, grants: usize) -> bool {
        self.has_room(grants as u64 + 1) && self.sends_begun - self.sends_ended < SLOTS
    }

    /// Whether this many buffers can be granted. If not, there may be a refill to take.
    pub(crate) fn has_windows(&mut self, grants: usize) -> bool {
        self.windows.has_idle(grants)
    }

    /// Whether there is a key for a [`Self::scatter`], or none is needed. If not, there may be an
    /// refill to take.
    pub(crate) fn has_scatter_key(&mut self) -> bool {
        let signed = self.scatter == Scatter::Signed;
        self.scatter == Scatter::List || self.keys[usize::from(signed)].has_idle(1)
    }

    /// As [`Self::has_scatter_key`], for a [`Self::gather`].
    pub(crate) fn has_gather_key(&mut self) -> bool {
        self.scatter == Scatter::List || self.keys[0].has_idle(1)
    }

    /// The windows and keys that have been lacking. Take no other refill before its batch is added.
    pub(crate) fn take_refill(&mut self) -> Option<Refill> {
        let windows = mem::take(&mut self.windows.wanted);
        let keys = self.keys.each_mut().map(|keys| mem::take(&mut keys.wanted));
        (windows > 0 || keys != [0; 2]).then(|| Refill {
            device: self.device.clone(),
            windows,
            keys,
        })
    }

    pub(crate) fn add_batch(&mut self, RefillBatch { windows, keys }: RefillBatch) {
        self.windows.add(windows);
        self.granted.resize_with(self.windows.all.len(), || None);
        self.keys.iter_mut().zip(keys).for_each(|(pool, batch)| pool.add(batch));
    }

    /// Takes and fills a refill, for a thread that may block.
    pub(crate) fn refill_now(&mut self) -> Result<(), VerbsError> {
        let Some(refill) = self.take_refill() else { return Ok(()) };
        refill.fill().map(|batch| self.add_batch(batch))
    }

    /// Whether there is room for a READ of any kind, or for a revocation.
    pub(crate) fn can_post(&self) -> bool {
        self.has_room(CONFIGURE_REQUESTS + 1)
    }

    /// The total length of the READs that have yet to complete.
    pub(crate) fn read_bytes(&self) -> usize {
        self.read_bytes
    }

    /// Whether any buffer is granted, or its revocation has yet to complete.
    pub(crate) fn has_grants(&self) -> bool {
        self.windows.idle.len() < self.windows.all.len()
    }

    fn next_id(&self) -> u64 {
        self.tag << TAG_SHIFT | ((self.queued + 1) % RECEIVE_BIT)
    }

    /// The request's pieces are the last `num_sge` that were added.
    fn push(&mut self, request: sys::SendWr, request_state: Option<InFlightRequest>) {
        assert!(self.has_room(1));
        self.chain.push(sys::SendWr { wr_id: self.next_id(), ..request });
        self.queued += 1;
        self.in_flight.extend(request_state.map(|request_state| (self.queued, request_state)));
    }

    fn add_piece(&mut self, addr: u64, bytes: usize) {
        self.pieces.push(sys::Sge { addr, length: to_u32(bytes), lkey: self.device.local_key });
    }

    /// Sends a copy of `first`, then `body`, in fewer than `pieces_max` pieces, all pinned.
    pub(crate) fn send(&mut self, first: &[u8], body: BufList) {
        assert!(self.can_send(0) && body.iter().len() < self.device.pieces_max);
        let at = self.sends_begun % SLOTS * SLOT_BYTES;
        self.sends_begun += 1;
        let slot = &mut self.slots[at..at + SLOT_BYTES][..first.len()];
        slot.copy_from_slice(first);
        let address = self.device.address_of(slot);
        self.add_piece(address, first.len());
        body.iter().for_each(|piece| self.add_piece(self.device.address_of(piece), piece.len()));
        let inline = first.len() + body.len() <= self.inline_bytes;
        let request = sys::SendWr {
            opcode: sys::IBV_WR_SEND,
            send_flags: if inline { sys::IBV_SEND_INLINE } else { 0 },
            num_sge: to_u32(1 + body.iter().len()),
            ..Default::default()
        };
        self.push(request, Some(InFlightRequest::Send { _body: body }));
    }

    /// Makes the chain ask for a completion, so that its buffers are released soon.
    pub(crate) fn request_completion(&mut self) {
        self.urgent = true;
    }

    /// Lets the peer of this queue pair, and nobody else, read exactly `buf`, which is pinned. A
    /// window must be idle.
    pub(crate) fn grant_read(
        &mut self,
        buf: &Buf,
    ) -> Result<(Window, RemoteReadGrant), VerbsError> {
        let buffer = GrantedBuffer::new(&self.device, buf)?;
        let index = self.windows.idle.pop().expect("a window is idle");
        let (raw, bind_mr) =
            (self.windows.all[index].raw, self.granted[index].insert(buffer).region);
        // SAFETY: the window exists.
        let previous = unsafe { (*raw).rkey };
        // The key's low byte is ours to set. Changing it invalidates the last grant's key.
        let key = previous & !0xff | previous.wrapping_add(1) & 0xff;
        let grant =
            RemoteReadGrant { address: self.device.address_of(buf), key, bytes: to_u32(buf.len()) };
        let request = sys::SendWr {
            opcode: sys::IBV_WR_BIND_MW,
            mw: raw,
            bind_rkey: key,
            bind_mr,
            bind_addr: grant.address,
            bind_length: grant.bytes.into(),
            bind_access: sys::IBV_ACCESS_REMOTE_READ,
            ..Default::default()
        };
        self.push(request, None);
        Ok((Window(index), grant))
    }

    /// Revokes a grant that has been flushed. The buffer is released when the revocation completes.
    pub(crate) fn revoke(&mut self, Window(index): Window) {
        let request = sys::SendWr {
            opcode: sys::IBV_WR_LOCAL_INV,
            // SAFETY: the window exists.
            invalidate_rkey: unsafe { (*self.windows.all[index].raw).rkey },
            ..Default::default()
        };
        self.push(request, Some(InFlightRequest::Revocation(index)));
        self.urgent = true;
    }

    fn address_in(&self, into: &ReadBuffer, at: usize, bytes: usize) -> u64 {
        self.device.address_of(&into.0[at..at + bytes])
    }

    fn push_read(
        &mut self,
        from: RemoteReadGrant,
        pieces: usize,
        into: &ReadBuffer,
        key: Option<KeyIndex>,
    ) {
        let request = sys::SendWr {
            opcode: sys::IBV_WR_RDMA_READ,
            remote_addr: from.address,
            rkey: from.key,
            num_sge: to_u32(pieces),
            ..Default::default()
        };
        let bytes = from.bytes as usize;
        self.push(request, Some(InFlightRequest::Read { _into: into.clone(), bytes, key }));
        (self.read_bytes, self.urgent) = (self.read_bytes + bytes, true);
    }

    /// Reads all of `from` to `at`.
    pub(crate) fn read(&mut self, from: RemoteReadGrant, into: &ReadBuffer, at: usize) {
        self.add_piece(self.address_in(into, at, from.bytes as usize), from.bytes as usize);
        self.push_read(from, 1, into, None);
    }

    /// The most blocks for one [`Self::scatter`].
    pub(crate) fn scatter_blocks_max(&self) -> usize {
        if self.scatter == Scatter::List { self.device.pieces_max } else { KEYED_BLOCKS_MAX }
    }

    /// Reads the whole blocks of `from` into units that begin at `at`, leaving their trailers
    /// alone. A pair that signs stores four bytes for each block from `checksums_at` on.
    pub(crate) fn scatter(
        &mut self,
        from: RemoteReadGrant,
        into: &ReadBuffer,
        at: usize,
        checksums_at: usize,
    ) -> Result<(), VerbsError> {
        let blocks = from.bytes as usize / BLOCK_BYTES;
        assert!(blocks * BLOCK_BYTES == from.bytes as usize && blocks <= self.scatter_blocks_max());
        let first_block = self.address_in(into, at, blocks * UNIT_BYTES);
        if self.scatter == Scatter::List {
            (0..blocks).for_each(|nth| {
                self.add_piece(first_block + (nth * UNIT_BYTES) as u64, BLOCK_BYTES)
            });
            self.push_read(from, blocks, into, None);
            return Ok(());
        }
        let extras = match self.scatter {
            Scatter::Signed => {
                KeyExtras::Checksums(self.address_in(into, checksums_at, blocks * size_of::<u32>()))
            }
            _ => KeyExtras::Gaps,
        };
        self.read_through_key(from, into, &KeyLayout { first_block, blocks, extras })
    }

    /// The most units for one [`Self::gather`].
    pub(crate) fn gather_units_max(&self) -> usize {
        match self.scatter {
            Scatter::List => self.device.pieces_max / 2,
            _ => KEYED_BLOCKS_MAX * BLOCK_BYTES / UNIT_BYTES,
        }
    }

    /// Reads the whole units of `from`, so that their blocks lie back to back from `blocks_at` on,
    /// and their trailers from `trailers_at` on.
    pub(crate) fn gather(
        &mut self,
        from: RemoteReadGrant,
        into: &ReadBuffer,
        blocks_at: usize,
        trailers_at: usize,
    ) -> Result<(), VerbsError> {
        let blocks = from.bytes as usize / UNIT_BYTES;
        assert!(blocks * UNIT_BYTES == from.bytes as usize && blocks <= self.gather_units_max());
        let first_block = self.address_in(into, blocks_at, blocks * BLOCK_BYTES);
        let trailers = self.address_in(into, trailers_at, blocks * TRAILER_BYTES);
        if self.scatter != Scatter::List {
            let layout = KeyLayout { first_block, blocks, extras: KeyExtras::Trailers(trailers) };
            return self.read_through_key(from, into, &layout);
        }
        for nth in 0..blocks {
            self.add_piece(first_block + (nth * BLOCK_BYTES) as u64, BLOCK_BYTES);
            self.add_piece(trailers + (nth * TRAILER_BYTES) as u64, TRAILER_BYTES);
        }
        self.push_read(from, 2 * blocks, into, None);
        Ok(())
    }

    /// All of `layout` lies in `into`.
    fn read_through_key(
        &mut self,
        from: RemoteReadGrant,
        into: &ReadBuffer,
        layout: &KeyLayout,
    ) -> Result<(), VerbsError> {
        let signed = matches!(layout.extras, KeyExtras::Checksums(_));
        let index = self.keys[usize::from(signed)].idle.pop().expect("a key is idle");
        // Keys are configured through another interface, which must not overtake the chain.
        self.flush()?;
        assert!(self.can_post());
        let key = &self.keys[usize::from(signed)].all[index];
        // SAFETY: the pair was made for keys, the key was idle, and the one READ that names it
        // holds both it and the landing.
        let lkey = unsafe { key.configure(self.pair, self.next_id(), layout) }?;
        self.queued += CONFIGURE_REQUESTS;
        // An address in a key is an offset, and a length is what crosses the wire.
        self.pieces.push(sys::Sge { addr: 0, length: from.bytes, lkey });
        self.push_read(from, 1, into, Some(KeyIndex { signed, index }));
        Ok(())
    }

    /// Posts the chain.
    pub(crate) fn flush(&mut self) -> Result<(), VerbsError> {
        let Some(last) = self.chain.last_mut() else { return Ok(()) };
        if mem::take(&mut self.urgent) || self.queued - self.signalled >= UNSIGNALLED_MAX {
            last.send_flags |= sys::IBV_SEND_SIGNALED;
            self.signalled = self.queued;
        }
        let (count, first) = (self.chain.len(), self.chain.as_mut_ptr());
        let (post, mut bad) = (self.device.ops.post_send.expect("a verb"), ptr::null_mut());
        // SAFETY: the links stay within the two vectors, which the verb only reads. What the pieces
        // point to is held until the request completes or the pair is destroyed.
        let status = unsafe {
            let mut pieces = self.pieces.as_mut_ptr();
            for nth in 0..count {
                let request = first.add(nth);
                (*request).next = if nth + 1 < count { request.add(1) } else { ptr::null_mut() };
                (*request).sg_list = pieces;
                pieces = pieces.add((*request).num_sge as usize);
            }
            post(self.pair, first, &raw mut bad)
        };
        for bind in self.chain.drain(..).filter(|request| request.opcode == sys::IBV_WR_BIND_MW) {
            // SAFETY: the window exists. The provider needed its old key, and leaves this to us.
            unsafe { (*bind.mw).rkey = bind.bind_rkey };
        }
        self.pieces.clear();
        check_status("post to a queue pair", status)
    }

    pub(super) fn complete(&mut self, id: u64) -> Result<(), VerbsError> {
        self.completed += id.wrapping_sub(self.completed) % RECEIVE_BIT;
        assert!(self.completed <= self.queued, "a request completed before it was posted");
        while self.in_flight.front().is_some_and(|(place, _)| *place <= self.completed) {
            match self.in_flight.pop_front().expect("it was seen").1 {
                InFlightRequest::Send { .. } => self.sends_ended += 1,
                InFlightRequest::Read { bytes, key, .. } => {
                    self.read_bytes -= bytes;
                    if let Some(KeyIndex { signed, index }) = key {
                        let keys = &mut self.keys[usize::from(signed)];
                        keys.all[index].check()?;
                        keys.idle.push(index);
                    }
                }
                InFlightRequest::Revocation(index) => {
                    self.granted[index] = None;
                    self.windows.idle.push(index);
                }
            }
        }
        Ok(())
    }

    /// Call it just before the pair is destroyed. The granted buffers are kept until then.
    pub(super) fn close_windows(&mut self) {
        self.windows.all.clear();
    }
}
