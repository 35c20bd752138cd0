//! Showing the progress of the library's long calls.

use std::cell::RefCell;

use cairn_admin::{CancellationToken, Observer, Progress};
use indicatif::ProgressBar;

use crate::console::{bar, note, spinner};
use crate::interrupt::cancel_on_signal;
use crate::render::{escape, size};

/// One call's bar or spinner, until this is dropped. Signals cancel a call that has to clean up.
#[derive(Default)]
pub(crate) struct ProgressLine {
    line: RefCell<Option<ProgressBar>>,
    cancellation: CancellationToken,
}

impl Observer for ProgressLine {
    fn report(&self, progress: Progress) {
        let mut line = self.line.borrow_mut();
        match progress {
            Progress::Started => {
                *line = None;
                if let Err(error) = cancel_on_signal(&self.cancellation) {
                    note(&format!("Cannot handle signals: {error}."));
                    self.cancellation.cancel();
                }
            }
            Progress::Position { stage, done_bytes, size_bytes } => {
                let new = || bar(format!("{stage:?}"), size_bytes);
                line.get_or_insert_with(new).set_position(done_bytes);
            }
            Progress::Draining(text) => line.get_or_insert_with(spinner).set_message(escape(&text)),
            Progress::Scrubbing { checked_bytes } => {
                let text = format!("Scrubbing: {} checked", size(checked_bytes));
                line.get_or_insert_with(spinner).set_message(text);
            }
            Progress::CleanUp(notice) => {
                *line = None;
                note(&escape(&notice.to_string()));
            }
        }
    }

    fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }
}
