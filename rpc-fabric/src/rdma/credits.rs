//! Flow control, so that every message finds a receive posted at the peer. It does no I/O.
//!
//! Every message uses a receive, which the peer posts again as soon as it has polled the message. A
//! frame also uses a credit, which returns only when the peer's link or session has taken the
//! frame. Each message reports both counts. An *ack* reports them when there is no frame to send.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Receives beyond the credits. The last is reserved for an ack that returns receives, so that the
/// two ends cannot deadlock.
const SPARE_RECEIVES: u64 = 2;

/// How many messages and frames the sender of a message has received from its peer.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct AckCounts {
    pub(super) messages: u64,
    /// Counts only the frames that the link or session has taken.
    pub(super) frames: u64,
}

/// The flow-control state of one end of a queue pair.
pub(super) struct Credits {
    ours: u64,
    theirs: u64,
    sent: AckCounts,
    confirmed: AckCounts,
    polled: u64,
    reported: AckCounts,
    /// Each frame below this number is acked at once, since the peer holds a large body until then.
    awaited: u64,
}

impl Credits {
    /// `ours` and `theirs` are how many frames each end accepts.
    pub(super) fn new(ours: u32, theirs: u32) -> Self {
        let none = AckCounts::default();
        let (ours, theirs) = (ours.into(), theirs.into());
        Self { ours, theirs, sent: none, confirmed: none, polled: 0, reported: none, awaited: 0 }
    }

    pub(super) fn receives(credits: u32) -> usize {
        usize::try_from(u64::from(credits) + SPARE_RECEIVES).expect("few credits")
    }

    fn receives_left(&self) -> u64 {
        self.theirs + SPARE_RECEIVES - (self.sent.messages - self.confirmed.messages)
    }

    pub(super) fn allow_probe(&self) -> bool {
        self.receives_left() > 1
    }

    pub(super) fn allow_frame(&self) -> bool {
        self.allow_probe() && self.sent.frames - self.confirmed.frames < self.theirs
    }

    /// How many frames must have been taken before an ack is due.
    pub(super) fn ack_due_at(&self) -> u64 {
        self.reported.frames
            + if self.reported.frames < self.awaited { 1 } else { self.ours.div_ceil(2) }
    }

    pub(super) fn want_ack(&self, taken: u64) -> bool {
        let returns_receives =
            self.polled - self.reported.messages > (self.ours + SPARE_RECEIVES) / 2;
        match self.receives_left() {
            0 => false,
            1 => returns_receives,
            _ => returns_receives || taken >= self.ack_due_at(),
        }
    }

    /// Counts a message that is about to be sent, and returns the counts that it must report.
    pub(super) fn spend(&mut self, is_frame: bool, taken: u64) -> AckCounts {
        assert!(self.receives_left() > 0);
        self.sent.messages += 1;
        self.sent.frames += u64::from(is_frame);
        self.reported = AckCounts { messages: self.polled, frames: taken };
        self.reported
    }

    /// Counts a received message. Returns false if its counts are impossible.
    pub(super) fn receive(&mut self, acks: AckCounts) -> bool {
        self.polled += 1;
        let possible = (self.confirmed.messages..=self.sent.messages).contains(&acks.messages)
            && (self.confirmed.frames..=self.sent.frames).contains(&acks.frames);
        if possible {
            self.confirmed = acks;
        }
        possible
    }

    /// Counts received frame `number`. Returns false if the peer had no credit for it.
    pub(super) fn admit(&mut self, number: u64, is_granted: bool) -> bool {
        if is_granted {
            self.awaited = number + 1;
        }
        number - self.reported.frames < self.ours
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct End {
        credits: Credits,
        /// Messages not yet polled: the counts, and for a frame whether it has a grant.
        arrived: VecDeque<(AckCounts, Option<bool>)>,
        unsent: u64,
        received: u64,
        taken: u64,
    }

    #[test]
    fn no_receive_is_overrun_every_frame_arrives_and_the_acks_end() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (sizes, frames) = ([rng.u32(1..8), rng.u32(1..8)], [rng.u64(..60), rng.u64(..60)]);
            let mut ends = [0, 1].map(|side| End {
                credits: Credits::new(sizes[side], sizes[1 - side]),
                arrived: VecDeque::new(),
                unsent: frames[side],
                received: 0,
                taken: 0,
            });
            for step in 0..20_000 {
                let side = rng.usize(..2);
                let end = &mut ends[side];
                let mut message = None;
                match rng.u8(..3) {
                    0 => end.taken = end.received.min(end.taken + 1),
                    1 => {
                        let Some((acks, frame)) = end.arrived.pop_front() else { continue };
                        assert!(end.credits.receive(acks));
                        if let Some(is_granted) = frame {
                            assert!(end.credits.admit(end.received, is_granted));
                            end.received += 1;
                        }
                    }
                    _ if step < 500 && rng.u8(..8) == 0 && end.credits.allow_probe() => {
                        message = Some((end.credits.spend(false, end.taken), None));
                    }
                    _ if end.unsent > 0 && end.credits.allow_frame() => {
                        end.unsent -= 1;
                        message = Some((end.credits.spend(true, end.taken), Some(rng.bool())));
                    }
                    _ if end.credits.want_ack(end.taken) => {
                        message = Some((end.credits.spend(false, end.taken), None));
                    }
                    _ => {}
                }
                ends[1 - side].arrived.extend(message);
                assert!(ends[1 - side].arrived.len() <= Credits::receives(sizes[1 - side]));
            }
            for (side, end) in ends.iter().enumerate() {
                assert_eq!(end.taken, frames[1 - side], "seed {seed}");
                assert!(end.arrived.is_empty() && !end.credits.want_ack(end.taken), "seed {seed}");
                assert!(
                    ends[1 - side].credits.confirmed.frames >= end.credits.awaited,
                    "seed {seed}"
                );
            }
        }
    }
}
