//! Masters and BlockServers that keep one volume in memory and check what clients send them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use cairn_fabric::{Fabric, Incoming};
use cairn_protocol::{
    BLOCK_BYTES, Epoch, SnapshotId,
    control::{self, MasterError, PendingReply, Transport},
    crc32c,
    pb::{self, reply::Body as Reply, request::Body as Call},
    unit::{Kind, Sequence, Trailer},
    wire::{self, Code, Op, Refusal, Target, WriteId},
};
use cairn_reactor::{Buf, sleep, spawn};
use zerocopy::{FromBytes, IntoBytes};

pub const MIB: u64 = 1 << 20;
/// Few, so that long maps are cut short.
const MAP_MAX_RUNS: usize = 16;

type Blocks = BTreeMap<u32, Arc<Vec<u8>>>;
/// A reply's head and body.
type Answer = Result<(Vec<u8>, Vec<u8>), Refusal>;

/// What happens to a request instead of being served.
pub enum Fault {
    Refuse(Code),
    Delay(Duration),
    /// It takes effect, and is then refused as `Busy`.
    LoseReply,
    FlipBit,
}

/// A mock segment's owner and contents.
#[derive(Default)]
pub struct Segment {
    pub epoch: u64,
    pub owner: usize,
    attachment: Epoch,
    blocks: Blocks,
    cuts: BTreeMap<SnapshotId, Blocks>,
    applied: BTreeSet<(Epoch, u32, u64)>,
}

/// The mock cluster's state, which tests inspect and change.
#[derive(Default)]
pub struct State {
    pub volume: pb::VolumeInfo,
    pub segments: BTreeMap<u32, Segment>,
    pub servers: Vec<SocketAddr>,
    pub masters_away: bool,
    pub attach_replies_lost: bool,
    attach_token: u64,
    /// Each is used once, by the next request of its kind.
    pub faults: Vec<(Op, Fault)>,
    pub served: Vec<Op>,
    pub locates: Vec<pb::Locate>,
    pending: pb::SnapshotInfo,
}

/// A handle that acts as both the masters and the BlockServers.
#[derive(Clone)]
pub struct Mock(Arc<Mutex<State>>);

impl Mock {
    /// A cluster with the volume `disk`, of 8 segments.
    pub fn new() -> Self {
        let volume = pb::VolumeInfo {
            id: 1,
            name: "disk".into(),
            size_bytes: 64 * MIB,
            segment_bytes: 8 * MIB,
            stripe_bytes: 2 << 20,
            stripe_width: 4,
            attachment: 1,
            ..Default::default()
        };
        Self(Arc::new(Mutex::new(State { volume, ..Default::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Acts as the BlockServer at `servers[node]`.
    pub fn serve(&self, fabric: &Fabric, node: usize) {
        let mock = self.clone();
        fabric.serve(wire::Service::Block, move |incoming| {
            spawn(mock.clone().handle(incoming, node));
        });
    }

    async fn handle(self, mut incoming: Incoming, node: usize) {
        let fault = {
            let faults = &mut self.state().faults;
            faults.iter().position(|(op, _)| *op == incoming.op()).map(|at| faults.remove(at).1)
        };
        match fault {
            Some(Fault::Refuse(code)) => return incoming.refuse(code.into()),
            Some(Fault::Delay(delay)) => sleep(delay).await,
            _ => {}
        }
        let answer = self.state().serve(&mut incoming, node);
        match (answer, fault) {
            (Err(refusal), _) => incoming.refuse(refusal),
            (_, Some(Fault::LoseReply)) => incoming.refuse(Code::Busy.into()),
            (Ok((head, mut body)), fault) => {
                if let Some(Fault::FlipBit) = fault {
                    body[0] ^= 1;
                }
                let body = Buf::copy_from(&body).into();
                match incoming.op() {
                    Op::Read => {
                        incoming.reply(&wire::PresentBlocks::read_from_bytes(&head).unwrap(), body)
                    }
                    Op::Map => incoming.reply(&<[u8; 4]>::read_from_bytes(&head).unwrap(), body),
                    _ => incoming.reply(&(), body),
                }
            }
        }
    }
}

impl Transport for Mock {
    fn send(&self, request: pb::Request) -> PendingReply {
        let mock = self.clone();
        Box::pin(async move {
            sleep(Duration::from_millis(1)).await;
            if mock.state().masters_away {
                sleep(Duration::from_secs(3)).await;
                return Err(MasterError::Unreachable("no master answers".into()));
            }
            let body = mock.state().decide(request.body.unwrap())?;
            Ok(body.into())
        })
    }
}

impl State {
    fn route(&self, index: u32) -> pb::SegmentRoute {
        self.segments.get(&index).map_or_else(Default::default, |segment| pb::SegmentRoute {
            index,
            epoch: segment.epoch,
            node: format!("server-{}", segment.owner),
            address: self.servers[segment.owner].to_string(),
            thread: 0,
        })
    }

    fn info(&self) -> pb::VolumeInfo {
        let segments = self.segments.keys().map(|&index| self.route(index)).collect();
        pb::VolumeInfo { segments, ..self.volume.clone() }
    }

    fn decide(&mut self, call: Call) -> Result<Reply, MasterError> {
        use control::Code::{InUse, NotFound, Stale};
        let refuse =
            |code, message: &str| Err(MasterError::Refused { code, message: message.into() });
        let volume = &mut self.volume;
        match call {
            Call::ClientHeartbeat(request) => {
                let pb::VolumeInfo { id, size_bytes, limits, .. } = *volume;
                let update = pb::client_directives::Volume { id, size_bytes, limits };
                let volumes = request.volumes.contains(&id).then_some(update).into_iter().collect();
                return Ok(Reply::ClientDirectives(pb::ClientDirectives {
                    volumes,
                    ..Default::default()
                }));
            }
            Call::ListVolumes(_) => {
                return Ok(Reply::VolumeList(pb::VolumeList { volumes: vec![self.info()] }));
            }
            Call::GetVolume(call) if call.name == volume.name => {}
            Call::Attach(call) if call.volume == volume.id => {
                if !volume.holder.is_empty() && volume.holder != call.holder {
                    return refuse(InUse, &format!("attached by {}", volume.holder));
                }
                (volume.holder, volume.attachment) = (call.holder, volume.attachment + 1);
                self.attach_token = call.token;
                if self.attach_replies_lost {
                    return Err(MasterError::Unreachable("the reply was lost".into()));
                }
            }
            Call::Detach(call) if call.volume == volume.id => {
                if call.force
                    || call.attachment == volume.attachment
                    || call.attach_token == self.attach_token
                {
                    (volume.holder, volume.attachment) = (String::new(), volume.attachment + 1);
                }
            }
            Call::Locate(call) if call.segment.unwrap().volume == volume.id => {
                let (index, attachment) = (call.segment.unwrap().index, Epoch(volume.attachment));
                if call.activate {
                    let new = Segment { epoch: 1, attachment, ..Default::default() };
                    self.segments.entry(index).or_insert(new);
                }
                self.locates.push(call);
                return Ok(Reply::SegmentRoute(self.route(index)));
            }
            Call::BeginSnapshot(pb::BeginSnapshot { name, fingerprint, .. }) => {
                let (id, size_bytes) = (self.pending.id + 1, volume.size_bytes);
                self.pending =
                    pb::SnapshotInfo { id, name, size_bytes, fingerprint, ..Default::default() };
                let volume = Some(self.info());
                return Ok(Reply::PendingSnapshot(pb::PendingSnapshot { id, volume }));
            }
            Call::FinishSnapshot(call) => {
                let current = self.segments.iter().map(|(&index, segment)| (index, segment.epoch));
                if !call.abandon {
                    if !current.eq(call.cuts.clone()) {
                        return refuse(Stale, "a segment has no current cut");
                    }
                    self.pending.segments = call.cuts.into_keys().collect();
                    volume.snapshots.push(self.pending.clone());
                }
                return Ok(Reply::Done(pb::Done {}));
            }
            _ => return refuse(NotFound, "not found"),
        }
        Ok(Reply::VolumeInfo(self.info()))
    }

    fn serve(&mut self, incoming: &mut Incoming, node: usize) -> Answer {
        let (op, body) = (incoming.op(), incoming.take_body());
        macro_rules! parse {
            ($kind:ident) => {{
                let head = incoming.parse::<wire::$kind>()?;
                (self.segment(head.target, node, op)?, head)
            }};
        }
        match op {
            Op::Write => {
                let (segment, head) = parse!(Write);
                let (data, crcs) = body.split_at(head.length_bytes.try_into().unwrap());
                let expected: Vec<_> =
                    wire::block_parts(head.offset_bytes, data).map(crc32c).collect();
                assert_eq!(crcs, expected.as_bytes());
                assert!(expected.len() <= wire::IO_MAX_BLOCKS as usize);
                segment.change(head.write_id, head.offset_bytes, data, false)?;
            }
            Op::Zero => {
                let (segment, head) = parse!(Zero);
                let zeros = vec![0; head.length_bytes.try_into().unwrap()];
                segment.change(head.write_id, head.offset_bytes, &zeros, true)?;
            }
            Op::Read => {
                let (segment, head) = parse!(Read);
                return segment.read(head);
            }
            Op::Map => {
                let (segment, head) = parse!(Map);
                return Ok(segment.map(head));
            }
            Op::Announce => {
                let (segment, head) = parse!(Announce);
                segment.attachment = segment.attachment.max(head.attachment);
            }
            Op::Freeze => {
                let (segment, head) = parse!(Freeze);
                segment.cuts.insert(head.snapshot, segment.blocks.clone());
            }
            Op::Prepare => _ = parse!(Prepare),
            Op::Unfreeze => _ = parse!(Unfreeze),
            _ => return Err(Code::Unsupported.into()),
        }
        Ok(Default::default())
    }

    fn segment(&mut self, target: Target, node: usize, op: Op) -> Result<&mut Segment, Refusal> {
        let segment = self.segments.get_mut(&target.index);
        let segment = segment.filter(|s| s.owner == node && target.volume.0 == self.volume.id);
        let segment = segment.ok_or(Code::NotOwner)?;
        if target.epoch.0 != segment.epoch {
            return Err(Refusal::stale(Epoch(segment.epoch)));
        }
        self.served.push(op);
        Ok(segment)
    }
}

impl Segment {
    fn change(
        &mut self,
        write_id: WriteId,
        mut at: u64,
        data: &[u8],
        free: bool,
    ) -> Result<(), Code> {
        if write_id.attachment < self.attachment {
            return Err(Code::Detached);
        }
        assert!(write_id.completed_below <= write_id.serial);
        if !self.applied.insert((write_id.attachment, write_id.lane, write_id.serial)) {
            return Ok(());
        }
        for part in wire::block_parts(at, data) {
            let (number, within) = (u32::try_from(at / 4096).unwrap(), (at % 4096) as usize);
            at += part.len() as u64;
            if free && (part.len() == BLOCK_BYTES || !self.blocks.contains_key(&number)) {
                self.blocks.remove(&number);
                continue;
            }
            let block = self.blocks.entry(number).or_insert_with(|| vec![0; BLOCK_BYTES].into());
            Arc::make_mut(block)[within..within + part.len()].copy_from_slice(part);
        }
        Ok(())
    }

    fn contents(&self, snapshot: SnapshotId) -> &Blocks {
        if snapshot == SnapshotId::NONE { &self.blocks } else { &self.cuts[&snapshot] }
    }

    fn read(&self, head: wire::Read) -> Answer {
        assert!(head.blocks <= wire::IO_MAX_BLOCKS);
        if head.attachment != Epoch::NONE && head.attachment < self.attachment {
            return Err(Code::Detached.into());
        }
        let (mut present, mut units) = (wire::PresentBlocks::default(), Vec::new());
        // As a NIC gathers them, for half of the reads.
        let mut trailers = Vec::new();
        present.trailers_last = head.first_block % 2;
        let range = head.first_block..head.first_block + head.blocks;
        for (&number, data) in self.contents(head.snapshot).range(range) {
            present.set(number - head.first_block);
            let trailer = Trailer::new(Kind::Data, number, Sequence::default(), crc32c(data));
            units.extend_from_slice(data);
            let place = if present.trailers_last == 1 { &mut trailers } else { &mut units };
            place.extend_from_slice(trailer.as_bytes());
        }
        units.append(&mut trailers);
        Ok((present.as_bytes().to_vec(), units))
    }

    fn map(&self, head: wire::Map) -> (Vec<u8>, Vec<u8>) {
        let (new, none) = (self.contents(head.snapshot), Blocks::new());
        let old = if head.base == SnapshotId::NONE { &none } else { &self.cuts[&head.base] };
        let (mut runs, mut blocks) = (Vec::<wire::Run>::new(), 0u32);
        while blocks < head.blocks && runs.len() < MAP_MAX_RUNS {
            let number = head.first_block + blocks;
            blocks += 1;
            let data = new.contains_key(&number).into();
            match runs.last_mut() {
                _ if new.get(&number) == old.get(&number) => {}
                Some(run) if run.first_block + run.blocks == number && run.data == data => {
                    run.blocks += 1;
                }
                _ => runs.push(wire::Run { first_block: number, blocks: 1, data }),
            }
        }
        (blocks.as_bytes().to_vec(), runs.as_bytes().to_vec())
    }
}
