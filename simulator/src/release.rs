//! Which release each process runs. The previous release is today's code, made to report and accept
//! what that release did.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    sync::Arc,
};

use cairn_protocol::{
    control::{Code, MasterError, Masters, PendingReply, Transport},
    pb,
};

use crate::plan::{MEMBERS, Plan};

/// What the operator installs a release on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Master(usize),
    Node(usize),
    Gateways,
}

/// Where the previous release is installed.
#[derive(Default)]
pub struct Installed {
    pub previous: RefCell<BTreeSet<Target>>,
    /// Gateways of the previous release that have started and not yet attached.
    pub starting_gateways: Cell<usize>,
}

impl Installed {
    pub fn new(plan: &Plan) -> Self {
        let all = (0..MEMBERS.len()).map(Target::Master).chain([Target::Gateways]);
        let all = all.chain((0..plan.nodes.len()).map(Target::Node));
        Self { previous: RefCell::new(all.filter(|_| plan.upgrades).collect()), ..Self::default() }
    }

    pub fn is_previous(&self, target: Target) -> bool {
        self.previous.borrow().contains(&target)
    }

    pub fn release(&self, target: Target) -> pb::Release {
        if self.is_previous(target) { pb::Release::first() } else { pb::Release::current() }
    }

    /// How a process that starts on `target` now reaches the masters.
    pub fn masters(&self, target: Target, masters: Masters) -> Masters {
        if self.is_previous(target) { masters.wrap_transport(PreviousRelease) } else { masters }
    }
}

/// Makes calls as the previous release does: it sends no release, and ignores the level in replies.
pub struct PreviousRelease(pub Arc<dyn Transport>);

impl Transport for PreviousRelease {
    fn send(&self, request: pb::Request) -> PendingReply {
        let pending = self.0.send(pb::Request { release: None, ..request });
        Box::pin(async move {
            match pending.await?.body {
                // A real process would exit. This one runs on, to test that its peers refuse it.
                Some(pb::reply::Body::Failure(failure)) if failure.code() == Code::Obsolete => {
                    Err(MasterError::Unreachable(failure.message))
                }
                body => Ok(pb::Reply { body, ..pb::Reply::default() }),
            }
        })
    }
}
