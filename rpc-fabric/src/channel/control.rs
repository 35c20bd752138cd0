//! The control messages with which the two ends of a connection set up and end a fast path.

use cairn_reactor::Buf;
use prost::Message;

use super::ChannelError;
use crate::frame::{Frame, Kind};

const BYTES_MAX: usize = 4096;
const REASON_CHARS_MAX: usize = 500;

#[derive(Clone, PartialEq, Message)]
struct Wrapper {
    #[prost(oneof = "Control", tags = "1, 2, 3, 4, 5, 40, 41, 42, 43")]
    control: Option<Control>,
}

/// A control message. It always goes over TCP.
#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Control {
    /// From the caller. The callee answers with `Accept`, `Decline` or `Hold`.
    #[prost(message, tag = "1")]
    Offer(Offer),
    #[prost(message, tag = "2")]
    Accept(Accept),
    #[prost(message, tag = "3")]
    Decline(Decline),
    /// The sender's further frames come over the fast path.
    #[prost(message, tag = "4")]
    Switch(()),
    /// The sender has closed its end of the fast path. Each end sends this once for each `Accept`.
    #[prost(message, tag = "5")]
    Abandon(Abandon),
    /// The callee's policy allows no fast path, for this reason. `Invite` follows when it changes.
    #[prost(string, tag = "40")]
    Hold(String),
    #[prost(message, tag = "41")]
    Invite(()),
    /// From the caller, along with a probe of the fast path. Only one is in flight at a time.
    #[prost(message, tag = "42")]
    Ping(Ping),
    #[prost(message, tag = "43")]
    Pong(()),
}

/// The fast paths that the caller can use.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Offer {
    #[prost(message, optional, tag = "1")]
    pub(crate) rdma: Option<QpInfo>,
    /// Names the socket at which the caller awaits shared memory.
    #[prost(fixed64, optional, tag = "2")]
    pub(crate) rendezvous: Option<u64>,
    /// Why the caller does not offer RDMA.
    #[prost(string, tag = "3")]
    pub(crate) no_rdma_reason: String,
    /// Which of its ports the callee is asked to use, if it has two.
    #[prost(bool, tag = "40")]
    pub(crate) second_port: bool,
}

/// The callee's acceptance of an offer. Without `rdma`, it accepts shared memory.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Accept {
    #[prost(message, optional, tag = "1")]
    pub(crate) rdma: Option<QpInfo>,
    #[prost(bool, tag = "40")]
    pub(crate) two_ports: bool,
    /// Which port the callee has used.
    #[prost(bool, tag = "41")]
    pub(crate) second_port: bool,
}

/// Whether the fast path has carried calls since the last ping, and whether it has been late.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Ping {
    #[prost(bool, tag = "1")]
    pub(crate) in_use: bool,
    #[prost(bool, tag = "2")]
    pub(crate) was_late: bool,
}

/// Why an end cannot set up a fast path.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Decline {
    #[prost(string, tag = "1")]
    pub(crate) reason: String,
    /// Whether a later offer could succeed.
    #[prost(bool, tag = "2")]
    pub(crate) transient: bool,
}

impl Decline {
    pub(crate) fn permanent(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), transient: false }
    }
}

/// Ends a fast path, and tells the peer which frames to send again.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Abandon {
    /// How many frames the sender took from the fast path. The peer sends the rest again over TCP.
    /// It is 0 for shared memory, which the sender drains once it has its peer's `Abandon`.
    #[prost(uint64, tag = "1")]
    pub(crate) taken: u64,
    /// Empty if the sender is only answering its peer's `Abandon`.
    #[prost(string, tag = "2")]
    pub(crate) reason: String,
    /// The fast path was ended on purpose, and has not failed.
    #[prost(bool, tag = "40")]
    pub(crate) orderly: bool,
}

/// What the peer needs in order to connect to one end of an RDMA channel.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct QpInfo {
    #[prost(string, tag = "1")]
    pub(crate) podset: String,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) gid: Vec<u8>,
    #[prost(uint32, tag = "3")]
    pub(crate) mtu_bytes: u32,
    #[prost(uint32, tag = "4")]
    pub(crate) queue_pair: u32,
    #[prost(uint32, tag = "5")]
    pub(crate) first_packet: u32,
    #[prost(uint32, tag = "6")]
    pub(crate) reads_max: u32,
    /// How many frames the peer may send ahead of those that this end has taken.
    #[prost(uint32, tag = "7")]
    pub(crate) credits: u32,
    /// Never 0, and unique within a process. It selects the keys for what this end sends.
    #[prost(uint64, tag = "50")]
    pub(crate) channel: u64,
    /// This end can send and receive a large body as a series of SENDs. Release 0.1.0 cannot.
    #[prost(bool, tag = "215")]
    pub(crate) knows_parts: bool,
    /// This end's NIC has no memory windows, so large bodies must go in parts in both directions.
    #[prost(bool, tag = "216")]
    pub(crate) needs_parts: bool,
}

/// Truncates text from a peer and replaces its control characters, so that it is safe to log.
pub(crate) fn sanitize(text: &str) -> String {
    text.chars().take(REASON_CHARS_MAX).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl Control {
    pub(crate) fn into_frame(self) -> Frame {
        let body = Buf::copy_from(&Wrapper { control: Some(self) }.encode_to_vec()).into();
        Frame { kind: Kind::Control, ..Frame::request(0, 0, &[], body) }
    }

    /// `None` for a message of a later release.
    pub(crate) fn parse(frame: Frame) -> Result<Option<Self>, ChannelError> {
        let body = frame.body.into_contiguous();
        let wrapper = (body.len() <= BYTES_MAX).then(|| Wrapper::decode(&*body).ok()).flatten();
        Ok(wrapper.ok_or_else(|| ChannelError::bad_frame("is not a control message"))?.control)
    }
}
