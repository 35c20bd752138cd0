//! Helpers that refuse a request. Errors have the API's type, since each ends up in a reply.

pub use cairn_protocol::control::Code;
use cairn_protocol::{names, pb};

use crate::NotLeader;

/// A value, or the failure that goes into the reply.
pub type ApiResult<T> = Result<T, pb::Failure>;

pub fn failure(code: Code, message: impl ToString) -> pb::Failure {
    pb::Failure { code: code.into(), message: message.to_string(), leader: String::new() }
}

pub fn refuse<T>(code: Code, message: impl ToString) -> ApiResult<T> {
    Err(failure(code, message))
}

pub fn check_name(kind: &'static str, name: &str) -> ApiResult<()> {
    names::check(kind, name).map_err(|bad| failure(Code::Invalid, bad))
}

/// Truncates untrusted text, and makes it safe to print on a terminal.
pub fn sanitize(text: &str) -> String {
    let kept = text.chars().take(512);
    kept.map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

impl From<NotLeader> for pb::Failure {
    fn from(error: NotLeader) -> Self {
        Self { leader: error.leader.clone(), ..failure(Code::NotLeader, error) }
    }
}
