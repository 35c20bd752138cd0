//! The results of the checks, as text and as JSON.

use std::fmt::Display;

use cairn_ops_cli::{count, escape};
use serde_json::{Value, json};

const WIDTH: usize = 80;
const INDENT: usize = 25;

/// How much a finding matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Severity {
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
pub struct Finding {
    pub check: String,
    severity: Severity,
    detail: String,
    /// Only a warning or a failure has one.
    pub remedy: Option<String>,
}

/// All results so far, in the order of the report.
#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, severity: Severity, check: &str, detail: &str, remedy: Option<&str>) {
        let (check, detail, remedy) = (check.into(), detail.into(), remedy.map(Into::into));
        self.0.push(Finding { check, severity, detail, remedy });
    }

    pub fn ok(&mut self, check: &str, detail: &str) {
        self.add(Severity::Ok, check, detail, None);
    }

    pub fn skip(&mut self, check: &str, detail: &str) {
        self.add(Severity::Skipped, check, detail, None);
    }

    pub fn warn(&mut self, check: &str, detail: &str, remedy: &str) {
        self.add(Severity::Warning, check, detail, Some(remedy));
    }

    pub fn fail(&mut self, check: &str, detail: &str, remedy: &str) {
        self.add(Severity::Failed, check, detail, Some(remedy));
    }

    /// Adds one of Cairn's errors. What follows its last semicolon, if any, replaces `remedy`.
    pub fn add_error(&mut self, severity: Severity, check: &str, why: impl Display, remedy: &str) {
        let message = format!("{why:#}");
        let (detail, remedy) = message.rsplit_once("; ").unwrap_or((&message, remedy));
        self.add(severity, check, detail, Some(remedy.trim_end_matches('.')));
    }

    pub fn count(&self, severity: Severity) -> u64 {
        self.0.iter().filter(|it| it.severity == severity).count() as u64
    }

    pub fn to_json(&self) -> Value {
        let item = |Finding { check, severity, detail, remedy }: &Finding| {
            let check = check.to_lowercase().replace(' ', "_");
            json!({ "check": check, "result": severity.name(), "detail": detail, "remedy": remedy })
        };
        self.0.iter().map(item).collect()
    }

    pub fn to_text(&self) -> String {
        let mut text = String::new();
        for Finding { check, severity, detail, remedy } in &self.0 {
            text += &format!("{:9}{check:16}{}\n", severity.name(), wrapped(detail));
            if let Some(remedy) = remedy {
                text += &format!("{:>INDENT$}{}\n", "remedy: ", wrapped(remedy));
            }
        }
        let (failed, warnings) = (self.count(Severity::Failed), self.count(Severity::Warning));
        format!("{text}\n{} and {}.", count(failed, "failure"), count(warnings, "warning"))
    }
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
