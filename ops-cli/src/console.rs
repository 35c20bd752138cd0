//! Terminal output: reports, confirmation prompts and progress bars.

use std::borrow::Cow;
use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serializer;
use serde_json::Value;

/// Standard output, for a person or for a script.
#[derive(Clone, Copy)]
pub struct Console {
    pub(crate) json: bool,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    /// Prints `json` or `text`. A closed pipe, as after `head`, is not an error.
    pub fn report(self, json: Value, text: impl AsRef<str>) -> Result<()> {
        self.print(|out| writeln!(out, "{json:#}"), text.as_ref())
    }

    /// Like [`Self::report`] for a list. The JSON items are built one at a time, and only if
    /// needed.
    pub fn report_list(self, items: impl Iterator<Item = Value>, text: &str) -> Result<()> {
        let json = |out: &mut dyn Write| {
            serde_json::Serializer::pretty(&mut *out).collect_seq(items)?;
            writeln!(out)
        };
        self.print(json, text)
    }

    fn print(self, json: impl FnOnce(&mut dyn Write) -> io::Result<()>, text: &str) -> Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        let written = match (self.json, text.trim_end()) {
            (true, _) => json(&mut out),
            (false, "") => Ok(()),
            (false, text) => writeln!(out, "{text}"),
        };
        match written.and_then(|()| out.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write to standard output"),
        }
    }
}

/// Prints to standard error, so that the text stays out of a report that a script reads.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Fails unless the user agrees. `action` completes "This will ...".
pub fn confirm(action: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    // A script run from a terminal passes on its standard input, but captures the output.
    ensure!(
        io::stdin().is_terminal() && io::stderr().is_terminal(),
        "this would {action}, and there is no terminal to ask on; add --yes to confirm"
    );
    let _ = write!(io::stderr(), "This will {action}. Go on? [y/N] ");
    let mut answer = String::new();
    io::stdin().lock().take(1024).read_line(&mut answer).context("cannot read the answer")?;
    let agrees = matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes");
    ensure!(agrees, "not confirmed; nothing was changed");
    Ok(())
}

fn progress(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// A line that says what is being waited for. It shows only on a terminal.
pub(crate) fn spinner() -> ProgressBar {
    progress(None, "{spinner} {wide_msg} {elapsed}")
}

/// How far through a volume a transfer has come. It shows only on a terminal.
pub fn bar(action: impl Into<Cow<'static, str>>, size_bytes: u64) -> ProgressBar {
    let template = "{msg} [{wide_bar}] {binary_bytes} of {binary_total_bytes}, {eta} left";
    progress(Some(size_bytes), template).with_message(action)
}
