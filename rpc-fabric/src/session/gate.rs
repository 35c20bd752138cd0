//! Authorizes each request of a connection before it is dispatched.

use cairn_protocol::wire::{Code, Op};
use cairn_reactor::BufList;
use cairn_security::{Pass, Role};

use crate::frame::{Frame, Head, Kind, PROBE_OP, SURVEY_OP};

/// Returns the answer if the request is refused, or only presents capabilities. `None` lets it
/// through. There is no authorizer for calls within a process, or if peers are not authenticated.
#[inline]
pub(crate) fn intercept(pass: Option<&Pass>, request: &Frame) -> Option<Frame> {
    let verdict = match (Op::from_number(request.op), pass) {
        (Some(Op::Show), _) => {
            pass.map_or(Ok(()), |pass| pass.show(&request.body.clone().into_contiguous()))
        }
        (_, None) => return None,
        (Some(op), Some(pass)) => Err(pass.admit(op, &request.head).err()?),
        (None, Some(pass)) => match (request.op, pass.role()) {
            (PROBE_OP, _) | (_, Role::Node) | (SURVEY_OP, Role::Admin | Role::ReadOnly) => {
                return None;
            }
            (SURVEY_OP, _) => Err(Code::Forbidden),
            _ => Err(Code::Unsupported),
        },
    };
    Some(match verdict {
        Ok(()) => request.answered(Kind::Reply, Head::new(&[]), BufList::new()),
        Err(code) => request.refused(code.into()),
    })
}
