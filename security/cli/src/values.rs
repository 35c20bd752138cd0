//! The values that several commands read from their arguments or put in their reports.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use cairn_config::{kinds::parse_name, parse_duration};
use cairn_security::{Access, CERTIFICATE_FILE, Certificate, Principal};
use serde_json::{Value, json};

pub fn parse_credential_name(text: &str) -> Result<String> {
    parse_name("credential", text)
}

pub fn parse_lifetime(text: &str) -> Result<Duration> {
    let life = parse_duration(text)?;
    ensure!(life >= Duration::from_secs(60), "it is under a minute; give a unit, as in 90d");
    Ok(life)
}

pub fn now() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn describe(certificate: &Certificate) -> Value {
    let Principal { role, name, volumes, id, .. } = &certificate.principal;
    let with = |wanted| volumes.keys().filter(|&name| volumes[name] == wanted).collect::<Vec<_>>();
    json!({
        "name": name,
        "role": role.name(),
        "id": id.to_string(),
        "volumes": with(Access::Write),
        "read_only_volumes": with(Access::Read),
        "expires_unix_s": certificate.expires_unix_s,
    })
}

/// Reads a certificate's file, or the certificate in a credential's directory.
pub fn read_certificate(path: &Path) -> Result<Certificate> {
    let file = if path.is_dir() { &path.join(CERTIFICATE_FILE) } else { path };
    Ok(Certificate::read(file)?)
}
