//! The results of a run, as a table and as JSON.

use std::time::Duration;

use anyhow::Result;
use cairn_ops_cli::{Console, table};
use serde_json::{Value, json};

use crate::measuring::rounded;

/// Named results, grouped in sections.
#[derive(Default)]
pub struct Report {
    /// The section to which the next results belong.
    pub section: String,
    json: Value,
    rows: Vec<[String; 3]>,
}

impl Report {
    /// JSON adds `suffix` to the name, and has `value` where the table has `shown`.
    fn add(&mut self, name: &str, suffix: &str, value: f64, shown: String) {
        self.json[&self.section][format!("{name}{suffix}")] = json!(value);
        let words = |name: &str| name.replace("_per_s", " a second").replace('_', " ");
        self.rows.push([words(&self.section), words(name), shown]);
    }

    pub fn count(&mut self, name: &str, count: f64) {
        self.add(name, "", count.round(), format!("{count:.0}"));
    }

    pub fn time(&mut self, name: &str, time: Duration) {
        let ms = time.as_secs_f64() * 1e3;
        self.add(name, "_ms", rounded(ms), format!("{ms:.0} ms"));
    }

    pub fn bytes(&mut self, name: &str, bytes: f64) {
        let shown = match bytes / 1024.0 {
            kib if kib < 1024.0 => format!("{kib:.1} KiB"),
            kib => format!("{:.1} MiB", kib / 1024.0),
        };
        self.add(name, "_bytes", bytes.round(), shown);
    }

    pub fn print(self, console: Console) -> Result<()> {
        console.report(self.json, table(["STEP", "FIGURE", ">VALUE"], self.rows))
    }
}
