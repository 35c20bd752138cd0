//! Authorizes each request of a connection before it is dispatched.

use cairn_protocol::wire::{Code, Op};
use cairn_reactor::BufList;
use cairn_security::{Authorizer, Role};

use crate::frame::{Frame, LIST_LINKS_OP, PROBE_OP};

/// Returns the answer if the request is refused, or only presents capabilities. `None` lets it
/// through. There is no authorizer for calls within a process, or if peers are not authenticated.
#[inline]
pub(crate) fn intercept(authorizer: Option<&Authorizer>, request: &Frame) -> Option<Frame> {
    let result = match (Op::from_number(request.op), authorizer) {
        (Some(Op::ShowCapabilities), _) => authorizer.map_or(Ok(()), |authorizer| {
            authorizer.add_capabilities(&request.body.clone().into_contiguous())
        }),
        (_, None) => return None,
        (Some(op), Some(authorizer)) => Err(authorizer.authorize(op, &request.head).err()?),
        (None, Some(authorizer)) => match (request.op, authorizer.role()) {
            (PROBE_OP, _) | (_, Role::Node) | (LIST_LINKS_OP, Role::Admin | Role::ReadOnly) => {
                return None;
            }
            (LIST_LINKS_OP, _) => Err(Code::Forbidden),
            _ => Err(Code::Unsupported),
        },
    };
    Some(match result {
        Ok(()) => request.reply(&[], BufList::new()),
        Err(code) => request.refused(code.into()),
    })
}
