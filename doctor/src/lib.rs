//! `cairn doctor`: checks this host and the cluster, and gives a remedy for each problem. It
//! changes nothing, and can run beside a daemon. `cairn nic` runs the NIC's self-tests alone.

mod cluster;
mod disks;
mod host;
mod huge_pages;
pub mod nic;
mod nics;
mod pfc;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    str::FromStr,
};

use anyhow::Result;
use cairn_config::ClientConfig;
use cairn_fabric::RdmaConfig;
use cairn_ops_cli::{Console, count, escape};
use cairn_reactor::RuntimeConfig;
use serde_json::{Value, json};

pub use self::cluster::unscrapable_nodes;

const WIDTH: usize = 80;
const INDENT: usize = 25;

#[derive(clap::Args)]
pub struct Options {
    /// Check only this host
    #[arg(long, conflicts_with = "cluster")]
    host: bool,
    /// Check only the cluster
    #[arg(long)]
    cluster: bool,
}

/// What a daemon needs of its host.
pub struct Daemon {
    pub runtime: RuntimeConfig,
    pub disks: Vec<PathBuf>,
    /// The size of the buffer pool, if any of `disks` needs SPDK.
    pub spdk_memory_bytes: usize,
    pub master_directory: Option<PathBuf>,
    pub rdma: Option<RdmaConfig>,
    pub watchdog: Option<cairn_watchdog::Config>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Severity {
    Ok,
    /// The check does not apply here.
    Skipped,
    Warning,
    Failed,
}

impl Severity {
    fn name(self) -> &'static str {
        ["ok", "skipped", "warning", "failed"][self as usize]
    }
}

/// The result of one check.
struct Finding {
    check: &'static str,
    severity: Severity,
    detail: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, detail: impl Into<String>) {
        self.0.push(Finding { check, severity: Severity::Ok, detail: detail.into(), remedy: None });
    }

    fn skip(&mut self, check: &'static str, detail: impl Into<String>) {
        self.0.push(Finding {
            check,
            severity: Severity::Skipped,
            detail: detail.into(),
            remedy: None,
        });
    }

    fn problem(
        &mut self,
        severity: Severity,
        check: &'static str,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        self.0.push(Finding {
            check,
            severity,
            detail: detail.into(),
            remedy: Some(remedy.into()),
        });
    }

    /// Adds a problem from one of Cairn's error messages, whose remedy follows the last semicolon.
    fn problem_from_message(
        &mut self,
        severity: Severity,
        check: &'static str,
        message: &str,
        default_remedy: &str,
    ) {
        let (detail, remedy) = message.rsplit_once("; ").unwrap_or((message, default_remedy));
        self.problem(severity, check, detail, remedy.trim_end_matches('.'));
    }
}

fn read_value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Breaks `text` between words, for the right-hand column.
fn wrapped(text: &str) -> String {
    let (mut lines, mut used) = (String::new(), 0);
    for word in escape(text).split(' ') {
        if used > 0 && INDENT + used + word.chars().count() > WIDTH {
            (lines, used) = (format!("{}\n{:INDENT$}", lines.trim_end(), ""), 0);
        }
        (lines, used) = (lines + word + " ", used + word.chars().count() + 1);
    }
    lines.trim_end().to_owned()
}

/// `config` is the outcome of loading the configuration, if one was named.
pub fn run(
    options: &Options,
    config: Result<Option<(ClientConfig, Option<Daemon>)>>,
    console: Console,
) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let config = config.unwrap_or_else(|error| {
        findings.problem_from_message(
            Severity::Failed,
            "configuration",
            &format!("{error:#}"),
            "correct that",
        );
        None
    });
    let daemon = config.as_ref().and_then(|(_, daemon)| daemon.as_ref());
    if !options.cluster {
        host::check(daemon, &mut findings);
        nics::check(daemon, &mut findings);
        disks::check(daemon, &mut findings);
    }
    match &config {
        _ if options.host => {}
        Some((client, _)) => cluster::check(client, &mut findings)?,
        None if options.cluster => findings.problem(
            Severity::Failed,
            "cluster",
            "no usable configuration names one",
            "give --config FILE, or set CAIRN_CONFIG",
        ),
        None => findings.skip("cluster", "no usable configuration names one; give --config FILE"),
    }

    let mut text = String::new();
    for Finding { check, severity, detail, remedy } in &findings.0 {
        text += &format!("{:9}{check:16}{}\n", severity.name(), wrapped(detail));
        if let Some(remedy) = remedy {
            text += &format!("{:>INDENT$}{}\n", "remedy: ", wrapped(remedy));
        }
    }
    let count_of = |severity| findings.0.iter().filter(|it| it.severity == severity).count() as u64;
    let (failed, warnings) = (count_of(Severity::Failed), count_of(Severity::Warning));
    text += &format!("\n{} and {}.", count(failed, "failure"), count(warnings, "warning"));
    let items = findings.0.iter().map(|it| {
        let check = it.check.to_lowercase().replace(' ', "_");
        json!({ "check": check, "result": it.severity.name(), "detail": it.detail, "remedy": it.remedy })
    });
    console.report(items.collect::<Value>(), text)?;
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
