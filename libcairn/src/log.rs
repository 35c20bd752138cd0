//! Passes the library's `tracing` events to the program's function, or to standard error.

use std::{
    ffi::{CStr, c_int},
    fmt::{Debug, Write as _},
    io::{self, Write as _},
    sync::{
        Once,
        atomic::{AtomicI32, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

use crate::error::{Error, Result, to_c_string};

/// In the order of the header's `CAIRN_LOG_…`, which begin at 1.
const LEVELS: [Level; 4] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG];

pub type Sink = Box<dyn Fn(c_int, &CStr) + Send + Sync>;

static LEVEL_MAX: AtomicI32 = AtomicI32::new(2);
static SINK: RwLock<Option<Sink>> = RwLock::new(None);

/// The library has its own copy of `tracing`, so this does not concern a program that uses it too.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(tracing::subscriber::set_global_default(Logger)));
}

pub fn set(level_max: c_int, sink: Option<Sink>) -> Result<()> {
    if !(0..=4).contains(&level_max) {
        return Err(Error::invalid(format_args!("{level_max} is not one of CAIRN_LOG_…")));
    }
    *SINK.write() = sink;
    LEVEL_MAX.store(level_max, Relaxed);
    tracing::callsite::rebuild_interest_cache();
    Ok(())
}

fn number_of(level: &Level) -> Option<c_int> {
    (1..).zip(&LEVELS).find_map(|(number, other)| (other == level).then_some(number))
}

/// A subscriber for events only.
struct Logger;

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && metadata.target().starts_with("cairn")
            && number_of(metadata.level()).is_some_and(|level| level <= LEVEL_MAX.load(Relaxed))
    }

    fn event(&self, event: &Event<'_>) {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let line = (message + &fields).replace(char::is_control, "?");
        let level = event.metadata().level();
        match (&*SINK.read(), number_of(level)) {
            (Some(sink), Some(number)) => sink(number, &to_c_string(&line)),
            _ => drop(io::stderr().write_all(format!("libcairn: {level} {line}\n").as_bytes())),
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
