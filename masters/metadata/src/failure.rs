//! Helpers that refuse a request, and that word refusals and problems. Errors have the API's type,
//! since each ends up in a reply.

use std::{collections::BTreeSet, fmt::Display};

use cairn_protocol::{SegmentId, names, pb};

pub use cairn_protocol::control::Code;

/// How many names a sentence lists, and how many segments get a sentence of their own.
pub const NAMES_MAX: usize = 8;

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

pub fn check_segment(segment: Option<pb::SegmentKey>) -> ApiResult<SegmentId> {
    segment.map(Into::into).ok_or_else(|| failure(Code::Invalid, "the request names no segment"))
}

/// For background work, which has no caller to refuse and is tried again in its next round.
pub fn log_failure<T>(result: ApiResult<T>, message: &str) -> Option<T> {
    result.inspect_err(|failure| tracing::debug!(cause = failure.message, "{message}")).ok()
}

/// "volume a", or "volumes a, b and 3 more".
pub fn list_names(kind: &str, names: &BTreeSet<String>) -> String {
    let shown = names.iter().take(NAMES_MAX).map(String::as_str).collect::<Vec<_>>().join(", ");
    match names.len() {
        1 => format!("{kind} {shown}"),
        count if count <= NAMES_MAX => format!("{kind}s {shown}"),
        count => format!("{kind}s {shown} and {} more", count - NAMES_MAX),
    }
}

/// "1 chunk", or "2 chunks".
pub fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1.into() { "" } else { "s" })
}

/// Truncates untrusted text, and makes it safe to print on a terminal.
pub fn sanitize(text: &str) -> String {
    let kept = text.chars().take(512);
    kept.map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}
