//! The results of a run, as a table and as JSON.

use std::time::Duration;

use cairn_ops_cli::table;
use serde_json::{Value, json};

use crate::rounded;

struct Entry {
    section: &'static str,
    name: &'static str,
    /// What JSON adds to the name.
    suffix: &'static str,
    value: f64,
    shown: String,
}

/// Named results, grouped in sections.
#[derive(Default)]
pub struct Report {
    section: &'static str,
    entries: Vec<Entry>,
}

impl Report {
    /// Starts the section to which the next results belong.
    pub fn section(&mut self, name: &'static str) {
        self.section = name;
    }

    fn add(&mut self, name: &'static str, suffix: &'static str, value: f64, shown: String) {
        self.entries.push(Entry { section: self.section, name, suffix, value, shown });
    }

    pub fn count(&mut self, name: &'static str, count: f64) {
        self.add(name, "", count.round(), format!("{count:.0}"));
    }

    pub fn time(&mut self, name: &'static str, time: Duration) {
        let ms = time.as_secs_f64() * 1e3;
        self.add(name, "_ms", rounded(ms), format!("{ms:.0} ms"));
    }

    pub fn bytes(&mut self, name: &'static str, bytes: f64) {
        let shown = match bytes / 1024.0 {
            kib if kib < 1024.0 => format!("{kib:.1} KiB"),
            kib => format!("{:.1} MiB", kib / 1024.0),
        };
        self.add(name, "_bytes", bytes.round(), shown);
    }

    pub fn json(&self) -> Value {
        let mut all = json!({});
        for Entry { section, name, suffix, value, .. } in &self.entries {
            all[section][format!("{name}{suffix}")] = json!(value);
        }
        all
    }

    pub fn text(&self) -> String {
        let words = |name: &str| name.replace("_per_s", " a second").replace('_', " ");
        let row = |it: &Entry| [words(it.section), words(it.name), it.shown.clone()];
        table(["STEP", "FIGURE", ">VALUE"], self.entries.iter().map(row))
    }
}
