//! The calls of several requests, against masters that answer from a script.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::Cursor;
use std::sync::{Arc, Mutex};

use cairn_protocol::control::{Code, MasterError, Masters, PendingReply, Transport};
use cairn_protocol::pb::{self, Mode, reply::Body, request};

use crate::transfer::{Export, ExportFormat, Import, ImportFormat, Input, StreamError};
use crate::{Admin, CancellationToken, Error, Notice, Observer, Progress};
use crate::{cluster, upgrade, volume};

type Reply = Result<Body, MasterError>;

/// Gives its replies in order, and records the requests. One request too many fails the test.
#[derive(Clone)]
struct Script(Arc<Mutex<(VecDeque<Reply>, Vec<request::Body>)>>);

impl Transport for Script {
    fn send(&self, request: pb::Request) -> PendingReply {
        let (replies, requests) = &mut *self.0.lock().unwrap();
        let reply = replies.pop_front().unwrap_or_else(|| panic!("unexpected {request:?}"));
        requests.extend(request.body);
        Box::pin(std::future::ready(reply.map(|body| pb::Reply { level: 2, ..body.into() })))
    }
}

impl Script {
    fn last_request(&self) -> request::Body {
        self.0.lock().unwrap().1.pop().unwrap()
    }
}

fn scripted(replies: impl IntoIterator<Item = Reply>) -> (Admin, Script) {
    let script = Script(Arc::new(Mutex::new((replies.into_iter().collect(), Vec::new()))));
    (Admin::new(Masters::new(script.clone()), cairn_fabric::Config::unchecked()), script)
}

#[derive(Default)]
struct Recorder {
    reports: RefCell<Vec<Progress>>,
    cancellation: CancellationToken,
    cancels_at_first_report: bool,
}

impl Observer for Recorder {
    fn report(&self, progress: Progress) {
        self.reports.borrow_mut().push(progress);
        if self.cancels_at_first_report {
            self.cancellation.cancel();
        }
    }

    fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }
}

fn refused(code: Code) -> Reply {
    Err(MasterError::Refused { code, message: "refused".into() })
}

fn unreachable() -> Reply {
    Err(MasterError::Unreachable("no answer".into()))
}

/// A cluster of the node `a`, whose disk 7 is in the same mode.
fn status(mode: Mode, replicas: u32) -> Reply {
    let (mode, replicas) = (mode.into(), replicas.into());
    let disks = vec![pb::DiskStatus { id: 7, mode, replicas, ..Default::default() }];
    let nodes = vec![pb::NodeStatus { name: "a".into(), mode, disks, ..Default::default() }];
    let problems = vec!["Another problem.".into(), format!("Node a is draining: {replicas} left.")];
    Ok(Body::Status(pb::Status { nodes, problems, ..Default::default() }))
}

fn volume_held_by(holder: &str) -> Reply {
    let holder = holder.to_owned();
    Ok(Body::VolumeInfo(pb::VolumeInfo { id: 3, attachment: 5, holder, ..Default::default() }))
}

#[test]
fn threads_share_a_connection_and_a_missing_volume_is_no_error() {
    let (admin, _) = scripted([refused(Code::NotFound), refused(Code::Denied)]);
    let found = std::thread::scope(|scope| scope.spawn(|| admin.find_volume("vm")).join());
    assert_eq!(found.unwrap(), Ok(None));
    assert_eq!(admin.find_volume("vm").unwrap_err().code(), Some(Code::Denied));
}

#[test]
fn a_drain_is_awaited_through_an_outage() {
    let replies = [status(Mode::Draining, 2), unreachable(), status(Mode::Draining, 0)];
    let ((admin, _), recorder) = (scripted(replies), Recorder::default());
    let status = cluster::await_node_drained(&admin, "a", &recorder).unwrap();
    assert!(cluster::is_drained(&status.nodes[0]));
    let reports = recorder.reports.take();
    assert!(matches!(&reports[..], [Progress::Draining(first), _] if first.ends_with("2 left.")));
}

#[test]
fn a_wait_ends_when_its_drain_or_its_caller_does() {
    let wait = |reply, id, cancels_at_first_report| {
        let recorder = Recorder { cancels_at_first_report, ..Default::default() };
        cluster::await_disk_drained(&scripted([reply]).0, id, &recorder).unwrap_err()
    };
    assert!(matches!(wait(status(Mode::InService, 1), 7, false), Error::Conflict(_)));
    assert!(matches!(wait(status(Mode::Draining, 1), 8, false), Error::NotFound(_)));
    assert!(matches!(wait(refused(Code::Denied), 7, false), Error::Masters(_)));
    assert!(matches!(wait(status(Mode::Draining, 1), 7, true), Error::Cancelled));
}

#[test]
fn only_a_clean_up_that_leaves_something_is_reported() {
    let (admin, script) = scripted([refused(Code::NotFound), unreachable(), unreachable()]);
    let recorder = Recorder::default();
    ["gone", "vm", "vm@export"].iter().for_each(|path| admin.clean_up(path, &recorder));
    let request::Body::DeleteSnapshot(sent) = script.last_request() else { panic!("no deletion") };
    assert_eq!((&*sent.volume, &*sent.name), ("vm", "export"));
    assert!(matches!(
        &recorder.reports.take()[..],
        [Progress::CleanUp(Notice::VolumeLeft(..)), Progress::CleanUp(Notice::SnapshotLeft(..))]
    ));
}

#[test]
fn an_unanswered_finish_may_have_raised_the_level_and_an_old_leader_cannot() {
    let finish = |replies: Vec<Reply>| upgrade::finish(&scripted(replies).0).unwrap_err();
    assert!(matches!(finish(vec![unreachable()]), Error::OutcomeUnknown(_)));
    assert!(matches!(finish(vec![refused(Code::Denied)]), Error::Masters(_)));
    let error = finish(vec![refused(Code::Invalid), status(Mode::InService, 0)]);
    assert!(error.to_string().contains("stays at level 1. Node a does not answer"), "{error}");
}

#[test]
fn a_hand_over_to_a_host_stays_on_the_holder_and_needs_one() {
    let to_host = |admin| volume::hand_over(&admin, "vm", None, Some("host".into()));
    let (admin, script) =
        scripted([volume_held_by("a"), status(Mode::InService, 0), volume_held_by("a")]);
    to_host(admin).unwrap();
    let request::Body::HandOver(sent) = script.last_request() else { panic!("no hand-over") };
    assert_eq!((sent.attachment, &*sent.successor, &*sent.successor_host), (5, "a", "host"));
    assert!(matches!(to_host(scripted([volume_held_by("")]).0), Err(Error::Conflict(_))));
}

#[test]
fn an_export_checks_its_arguments_before_it_asks_the_masters() {
    let (admin, _) = scripted([]);
    let new = |source, format| Export::new(&admin, source, format).err().unwrap();
    assert!(matches!(new("vm", ExportFormat::Stream), Error::Invalid(_)));
    assert!(matches!(new("vm@b", ExportFormat::Since("other@a")), Error::Invalid(_)));
    assert!(matches!(new("vm@b", ExportFormat::Since("vm@b")), Error::Invalid(_)));
    assert!(matches!(new("vm@b", ExportFormat::Since("a b")), Error::Name(_)));
}

#[test]
fn an_import_that_is_refused_has_not_started() {
    let run = |bytes: &'static [u8], format, replies: Vec<Reply>| {
        let (name, size_bytes) = ("vm".into(), (bytes == b"disk").then_some(4));
        let import = Import { name, format, size_bytes, layout: Default::default() };
        let (input, recorder) = (Input::Pipe(Box::new(Cursor::new(bytes))), Recorder::default());
        let error = import.run(&scripted(replies).0, input, &recorder).unwrap_err();
        assert!(recorder.reports.take().is_empty());
        error
    };
    assert!(matches!(run(b"", None, vec![]), Error::Invalid(_)));
    assert!(matches!(run(b"QFI\xfb", None, vec![]), Error::Container(_)));
    assert!(matches!(run(b"QFI\xfb", Some(ImportFormat::Raw), vec![]), Error::Invalid(_)));
    assert!(matches!(run(b"CAIRN-BACK", None, vec![]), Error::Stream(StreamError::Truncated)));
    assert!(matches!(run(b"disk", None, vec![volume_held_by("")]), Error::Conflict(_)));
}
