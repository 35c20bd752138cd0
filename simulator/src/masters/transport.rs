//! The simulated transport to the masters. Like the gRPC one, it retries until a timeout.

use std::{sync::Arc, time::Duration};

use cairn_protocol::{
    control::{MasterError, Pending, Transport},
    pb,
};
use cairn_reactor::{now, remote, sleep};
use cairn_security::Principal;

const SEARCH_LIMIT: Duration = Duration::from_secs(3);
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

/// One attempt at a call. Dropping it tells the caller to look for another master.
pub struct Envelope {
    pub caller: usize,
    pub principal: Arc<Principal>,
    pub request: pb::Request,
    pub reply: remote::oneshot::Sender<pb::Reply>,
}

/// One caller's transport to the `MasterGroup`.
pub struct Line {
    pub caller: usize,
    pub principal: Arc<Principal>,
    pub door: remote::Sender<Envelope>,
}

impl Transport for Line {
    fn send(&self, request: pb::Request) -> Pending {
        let (caller, principal, door) = (self.caller, self.principal.clone(), self.door.clone());
        Box::pin(async move {
            let deadline = now() + SEARCH_LIMIT;
            while now() < deadline {
                let (reply, answer) = remote::oneshot();
                let (principal, request) = (principal.clone(), request.clone());
                drop(door.try_send(Envelope { caller, principal, request, reply }));
                match answer.await {
                    Ok(reply) => return Ok(reply),
                    Err(_) => sleep(SEARCH_PAUSE).await,
                }
            }
            Err(MasterError::Unreachable("no master answers".to_owned()))
        })
    }
}
