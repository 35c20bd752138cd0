//! The audit log: a line of JSON for each administrative call, and for refusals.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use cairn_protocol::pb::request::Body;
use parking_lot::Mutex;
use serde_json::json;

use crate::acceptor::Caller;

const FILE: &str = "audit.log";
/// A full file becomes `audit.log.1`, and so on.
const FILE_BYTES_MAX: u64 = 16 << 20;
const OLD_FILES: u32 = 7;
const REQUEST_CHARS_MAX: usize = 2000;
/// Keeps refusals from quickly rotating other lines out. The next refusal that is logged says how
/// many were left out.
const REFUSALS_PER_MINUTE: u32 = 30;

/// Appends to the audit log in a master's directory, and rotates it.
pub struct AuditLog {
    /// The lock serializes writes to the file.
    path: Arc<Mutex<PathBuf>>,
    /// When the current minute began, the refusals logged in it, and the refusals left out since
    /// the last line.
    refusals: Mutex<(Instant, u32, u64)>,
}

/// The fields that all of one call's lines share: the caller, the action and the request.
pub struct AuditEntry(serde_json::Value);

impl AuditEntry {
    pub fn new(caller: &Caller, body: &Body) -> Self {
        let (who, request) = (&caller.principal, format!("{body:?}"));
        let (action, request) = request.split_once('(').unwrap_or((&request, ""));
        let request = request.trim_start_matches(action).trim_end_matches(')').trim();
        let mut request = request.chars().take(REQUEST_CHARS_MAX).collect::<String>();
        if let Body::Revoke(revoke) = body {
            let id = |id| cairn_security::CredentialId::from_bytes(id).unwrap_or_default();
            let all = revoke.credentials.iter().map(|it| format!("{} {:?}", id(&it.id), it.name));
            request = all.collect::<Vec<_>>().join(", ");
        }
        Self(json!({
            "call": format!("{:016x}", fastrand::u64(..)),
            "name": who.name,
            "role": who.role.name(),
            "credential": who.id.to_string(),
            "from": caller.address.to_string(),
            "action": action,
            "request": request,
        }))
    }
}

fn append(path: &Path, line: &str, durable: bool) -> io::Result<()> {
    if path.metadata().is_ok_and(|file| file.len() >= FILE_BYTES_MAX) {
        let old = |nth: u32| path.with_extension(format!("log.{nth}"));
        (1..OLD_FILES).rev().for_each(|nth| drop(fs::rename(old(nth), old(nth + 1))));
        fs::rename(path, old(1))?;
    }
    // Reopen the file for each line, so that an operator may move it away.
    let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
    let length = file.metadata()?.len();
    // A full file system may accept only part of the line.
    file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(length)))?;
    if length == 0 {
        File::open(path.parent().unwrap_or(path))?.sync_all()?;
    }
    if durable { file.sync_data() } else { Ok(()) }
}

impl AuditLog {
    pub fn new(directory: &Path) -> Self {
        let path = Arc::new(Mutex::new(directory.join(FILE)));
        Self { path, refusals: Mutex::new((Instant::now(), 0, 0)) }
    }

    async fn write(&self, entry: &AuditEntry, outcome: &str, detail: &str) -> io::Result<()> {
        let mut line = entry.0.clone();
        let unix_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        line["unix_ms"] = u64::try_from(unix_ms).unwrap_or(u64::MAX).into();
        (line["outcome"], line["detail"]) = (outcome.into(), detail.into());
        let (path, durable) = (self.path.clone(), outcome == "begun");
        let write = move || append(&path.lock(), &format!("{line}\n"), durable);
        let written = tokio::task::spawn_blocking(write).await.map_err(io::Error::other)?;
        written.inspect_err(|error| tracing::error!("cannot write the audit log: {error}"))
    }

    /// The call must not be carried out unless this succeeds.
    pub async fn begin(&self, entry: &AuditEntry) -> io::Result<()> {
        self.write(entry, "begun", "").await
    }

    pub async fn end(&self, entry: &AuditEntry, failure: Option<&str>) {
        self.write(entry, failure.map_or("done", |_| "failed"), failure.unwrap_or("")).await.ok();
    }

    pub async fn refused(&self, caller: &Caller, body: &Body, reason: &str) {
        let left_out = {
            let (began, count, left_out) = &mut *self.refusals.lock();
            if began.elapsed() > Duration::from_secs(60) {
                (*began, *count) = (Instant::now(), 0);
            }
            if *count == REFUSALS_PER_MINUTE {
                return *left_out += 1;
            }
            *count += 1;
            std::mem::take(left_out)
        };
        let mut entry = AuditEntry::new(caller, body);
        entry.0["refusals_left_out"] = left_out.into();
        self.write(&entry, "denied", reason).await.ok();
    }
}
