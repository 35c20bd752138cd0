//! The simulated transport to the masters. Like the gRPC one, it retries until a timeout.

use std::{sync::Arc, time::Duration};

use cairn_protocol::{
    control::{MasterError, PendingReply, Transport},
    pb,
};
use cairn_reactor::{now, remote, sleep};
use cairn_security::Principal;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

/// One attempt at a call. Dropping it tells the caller to look for another master.
pub struct CallAttempt {
    pub caller: usize,
    pub principal: Arc<Principal>,
    pub request: pb::Request,
    pub reply: remote::oneshot::Sender<pb::Reply>,
}

/// One caller's transport to the `MasterGroup`.
pub struct SimTransport {
    pub caller: usize,
    pub principal: Arc<Principal>,
    pub inbox: remote::Sender<CallAttempt>,
}

impl Transport for SimTransport {
    fn send(&self, request: pb::Request) -> PendingReply {
        let (caller, principal, inbox) = (self.caller, self.principal.clone(), self.inbox.clone());
        Box::pin(async move {
            let deadline = now() + SEARCH_TIMEOUT;
            while now() < deadline {
                let (reply, answer) = remote::oneshot();
                let (principal, request) = (principal.clone(), request.clone());
                drop(inbox.try_send(CallAttempt { caller, principal, request, reply }));
                match answer.await {
                    Ok(reply) => return Ok(reply),
                    Err(_) => sleep(SEARCH_PAUSE).await,
                }
            }
            Err(MasterError::Unreachable("no master answers".to_owned()))
        })
    }
}
