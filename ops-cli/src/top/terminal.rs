//! The full-screen terminal of `cairn top`, and lines of coloured text.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::SignalKind;

use crate::{interrupt, render::escape};

pub const CTRL_C: u8 = 3;
/// The alternate screen, without a cursor or wrapping; and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// How text is drawn. The values are ANSI SGR codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Plain = 0,
    Title = 1,
    Faint = 2,
    Bad = 31,
    Good = 32,
    Warning = 33,
    Graph = 36,
}

/// One line of the screen, as styled parts.
#[derive(Default)]
pub struct Line(Vec<(Style, String)>);

impl Line {
    pub fn of(style: Style, text: impl AsRef<str>) -> Self {
        Self::default().and(style, text)
    }

    /// Appends a part. The text is escaped, so it may be untrusted.
    pub fn and(mut self, style: Style, text: impl AsRef<str>) -> Self {
        self.0.push((style, escape(text.as_ref())));
        self
    }

    /// The parts, cut to `width`. An ellipsis shows the cut.
    fn fit(&self, width: usize) -> Vec<(Style, String)> {
        let whole: String = self.0.iter().map(|(_, text)| text.as_str()).collect();
        let is_long = whole.trim_end().chars().count() > width;
        let mut left = width.saturating_sub(is_long.into());
        let cut = |(style, text): &(Style, String)| {
            let text: String = text.chars().take(left).collect();
            left -= text.chars().count();
            (*style, text)
        };
        self.0.iter().map(cut).chain(is_long.then(|| (Style::Faint, "…".into()))).collect()
    }

    pub fn plain(&self, width: usize) -> String {
        self.fit(width).into_iter().map(|(_, text)| text).collect::<String>().trim_end().into()
    }
}

/// Columns and rows.
pub fn size() -> (usize, usize) {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|it| it.ws_col > 0 && it.ws_row > 0);
    size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
}

/// The terminal in raw mode, on the alternate screen. Dropping it restores the terminal.
pub struct Terminal {
    before: Termios,
    /// Finishes at the first SIGINT or SIGTERM.
    signal_thread: JoinHandle<()>,
    coloured: bool,
    shown: (String, (usize, usize)),
}

impl Terminal {
    pub fn enter() -> Result<Self> {
        let mut await_signal =
            interrupt::listen(vec![SignalKind::interrupt(), SignalKind::terminate()])?;
        let signal_thread = thread::spawn(move || await_signal(usize::MAX));
        let before = termios::tcgetattr(io::stdin()).context("cannot use the terminal")?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        let coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let terminal = Self { before, signal_thread, coloured, shown: <_>::default() };
        write(ENTER).map(|()| terminal)
    }

    /// What has been typed. `None` after a signal, or once the terminal has gone.
    pub fn keys(&self) -> Option<Vec<u8>> {
        if self.signal_thread.is_finished() {
            return None;
        }
        let (input, mut typed) = (io::stdin(), [0; 64]);
        if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&<_>::default())) != Ok(1) {
            return Some(Vec::new());
        }
        let count = rustix::io::read(&input, &mut typed).ok().filter(|&count| count > 0)?;
        // The sequence of an arrow or a function key ends in a letter that nobody typed.
        Some(typed[..count].iter().copied().take_while(|&byte| byte != 0x1b).collect())
    }

    pub fn draw(&mut self, lines: &[Line], (width, height): (usize, usize)) -> Result<()> {
        let mut frame = String::new();
        for row in 0..height {
            let _ = write!(frame, "\x1b[{};1H\x1b[K", row + 1);
            for (style, text) in lines.get(row).map(|line| line.fit(width)).unwrap_or_default() {
                let code = if self.coloured || style == Style::Title { style as u8 } else { 0 };
                let _ = write!(frame, "\x1b[{code}m{text}\x1b[0m");
            }
        }
        let next = (frame, (width, height));
        if next != self.shown {
            write(&next.0)?;
            self.shown = next;
        }
        Ok(())
    }
}

fn write(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
    written.context("cannot write to the terminal")
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Flush, &self.before);
    }
}
