//! The channel within a process. It passes bodies by reference.

use std::{mem, vec};

use cairn_reactor::remote::{self, Receiver, Sender};

use super::{ChannelError, Receive, Transmit, count_sent};
use crate::Transport;
use crate::frame::Frame;

const BATCHES_IN_TRANSIT_MAX: usize = 4;

/// One end of a channel between threads of one process.
pub(crate) type MemoryChannel = (Sender<Vec<Frame>>, Unbatcher);

/// The two ends of a new channel. Either may go to another thread.
pub(crate) fn pair() -> (MemoryChannel, MemoryChannel) {
    let (out, far_in) = remote::channel(BATCHES_IN_TRANSIT_MAX);
    let (far_out, back) = remote::channel(BATCHES_IN_TRANSIT_MAX);
    let unbatcher = |receiver| Unbatcher { receiver, batch: vec::IntoIter::default() };
    ((out, unbatcher(back)), (far_out, unbatcher(far_in)))
}

impl Transmit for Sender<Vec<Frame>> {
    async fn send(&mut self, batch: &mut Vec<Frame>) -> Result<(), ChannelError> {
        count_sent(Transport::Memory, batch);
        for frame in batch.iter_mut() {
            frame.lay_out();
            // The handler must not keep the other replicas' ciphertext in memory.
            frame.body_cache = None;
        }
        let next = Vec::with_capacity(batch.len());
        Sender::send(self, mem::replace(batch, next)).await.map_err(|_| ChannelError::Closed)
    }
}

/// Yields the frames of each batch one at a time.
pub(crate) struct Unbatcher {
    receiver: Receiver<Vec<Frame>>,
    batch: vec::IntoIter<Frame>,
}

impl Receive for Unbatcher {
    async fn receive(&mut self) -> Result<Frame, ChannelError> {
        loop {
            if let Some(frame) = self.batch.next() {
                return Ok(frame);
            }
            self.batch = self.receiver.recv().await.ok_or(ChannelError::Closed)?.into_iter();
        }
    }
}
