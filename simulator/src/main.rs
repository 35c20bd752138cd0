//! `cairn-sim`: runs seeds, replays one, or checks that the simulator can fail.

use std::{
    cell::Cell,
    fmt,
    io::{self, Write},
    num::NonZeroUsize,
    ops::Range,
    panic,
    process::ExitCode,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use cairn_reactor::{Safeguard, sim::log_context};
use cairn_simulator::{Report, Stats, Violation};
use clap::{
    ArgGroup, Parser,
    builder::{PossibleValuesParser, TypedValueParser},
};
use tracing_subscriber::{EnvFilter, fmt::format::Writer};

/// This many seeds must cover every kind of fault and activity, and catch each disabled safeguard.
const THOROUGH_SEEDS: u64 = 500;

/// Runs whole Cairn clusters under faults, each in one thread and from a seed.
#[derive(Parser)]
#[command(name = "cairn-sim", version, group = ArgGroup::new("mode").required(true))]
struct Arguments {
    /// Run this many seeds
    #[arg(long, group = "mode", value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    seeds: Option<u64>,
    /// The first seed to run
    #[arg(long, default_value_t = 0, value_name = "SEED", conflicts_with_all = ["seed", "check_safeguards"])]
    first: u64,
    /// Replay one seed
    #[arg(long, group = "mode")]
    seed: Option<u64>,
    /// Print the seed's log; FILTER is as in RUST_LOG, such as debug or info,cairn_blockserver=debug
    #[arg(long, value_name = "FILTER", conflicts_with_all = ["seeds", "check_safeguards"])]
    #[arg(num_args = 0..=1, default_missing_value = "info", value_parser = parse_filter)]
    log: Option<String>,
    /// Take out each safeguard in turn, and show that one of the first 500 seeds notices
    #[arg(long, group = "mode")]
    check_safeguards: bool,
    /// Pause RoCE on one rack of 100 nodes, and measure the fail-over to TCP; --first is the seed
    #[arg(long, group = "mode", conflicts_with_all = ["log", "without", "jobs"])]
    storm: bool,
    /// Measure the longest I/O through single faults, or those whose lines have TEXT; --first is the seed
    #[arg(long, group = "mode", value_name = "TEXT", conflicts_with_all = ["without", "jobs"])]
    #[arg(num_args = 0..=1, default_missing_value = "")]
    stalls: Option<String>,
    /// Take out one safeguard
    #[arg(long, value_name = "SAFEGUARD", conflicts_with = "check_safeguards")]
    #[arg(value_parser = safeguard_parser())]
    without: Option<SafeguardArg>,
    /// How many seeds run at once [default: one for each core]
    #[arg(long, value_name = "J", conflicts_with = "seed")]
    jobs: Option<NonZeroUsize>,
}

fn parse_filter(text: &str) -> Result<String, String> {
    EnvFilter::try_new(text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}

/// A value of `--without`: a safeguard and its name.
type SafeguardArg = (&'static str, Safeguard);

const SAFEGUARDS: [SafeguardArg; 6] = [
    ("fence", Safeguard::Fence),
    ("flush", Safeguard::Flush),
    ("duplicate-check", Safeguard::DuplicateCheck),
    ("crc-check", Safeguard::CrcCheck),
    ("replica-wait", Safeguard::ReplicaWait),
    ("damaged-tail", Safeguard::DamagedTail),
];

fn safeguard_parser() -> impl TypedValueParser<Value = SafeguardArg> {
    let find = |name: String| SAFEGUARDS.into_iter().find(|it| it.0 == name).expect("it is listed");
    PossibleValuesParser::new(SAFEGUARDS.map(|(name, _)| name)).map(find)
}

/// A run, which prints as the command that replays it.
#[derive(Clone, Copy)]
struct Case {
    seed: u64,
    without: Option<SafeguardArg>,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = std::env::args_os().next().unwrap_or_else(|| "cairn-sim".into());
        write!(f, "{} --seed {}", program.display(), self.seed)?;
        self.without.map_or(Ok(()), |(name, _)| write!(f, " --without {name}"))
    }
}

thread_local! {
    static RUNNING: Cell<Option<Case>> = const { Cell::new(None) };
}

/// Prints a line, and exits if the reader has closed the pipe, as `head` does.
macro_rules! say {
    ($($line:tt)*) => {
        if writeln!(io::stdout(), $($line)*).is_err() {
            std::process::exit(1);
        }
    };
}

impl Case {
    /// Returns `None` after a panic, which the panic hook has already printed.
    fn run(self) -> Option<Report> {
        let safeguard = self.without.map(|(_, safeguard)| safeguard);
        RUNNING.set(Some(self));
        panic::catch_unwind(|| cairn_simulator::run(self.seed, safeguard)).ok()
    }

    /// Runs the case and prints any failure. Returns whether it passed.
    fn run_and_print(self, on_report: impl FnOnce(&Report)) -> bool {
        let Some(report) = self.run() else { return false };
        on_report(&report);
        if let Some((at, violation)) = &report.violation {
            say!("seed {} failed after {at:.3?}: {violation}\n  replay: {self} --log", self.seed);
        }
        report.violation.is_none()
    }
}

/// Gives the seeds to `jobs` threads in order, until `visit` returns false for one.
fn for_each_seed(seeds: Range<u64>, jobs: usize, visit: impl Fn(u64) -> bool + Sync) {
    let (next, end) = (AtomicU64::new(0), AtomicU64::new(seeds.end - seeds.start));
    let work = || {
        loop {
            let nth = next.fetch_add(1, Relaxed);
            if nth >= end.load(Relaxed) {
                return;
            }
            if !visit(seeds.start + nth) {
                end.fetch_min(nth, Relaxed);
            }
        }
    };
    let jobs = usize::try_from(seeds.end - seeds.start).map_or(jobs, |count| count.min(jobs));
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));
}

fn run_many(seeds: Range<u64>, jobs: usize, without: Option<SafeguardArg>) -> bool {
    let (stats, failed) = (Mutex::new(Stats::default()), AtomicU64::new(0));
    let count = seeds.end - seeds.start;
    for_each_seed(seeds, jobs, |seed| {
        let on_report =
            |report: &Report| stats.lock().expect("adding cannot panic").add(&report.stats);
        failed.fetch_add(u64::from(!Case { seed, without }.run_and_print(on_report)), Relaxed);
        true
    });
    let (stats, failed) = (stats.into_inner().expect("adding cannot panic"), failed.into_inner());
    let missing = if count >= THOROUGH_SEEDS { stats.missing() } else { Vec::new() };
    say!("{}", stats.to_string().trim_end());
    if !missing.is_empty() {
        say!("these never occurred, so the run tested too little: {}", missing.join(", "));
    }
    say!("{} passed, {failed} failed", count - failed);
    failed == 0 && missing.is_empty()
}

fn start_log(filter: String) {
    fn origin(out: &mut Writer<'_>) -> fmt::Result {
        log_context().map_or(Ok(()), |at| {
            write!(out, "{:10.6} {}#{}", at.elapsed.as_secs_f64(), at.process, at.thread)
        })
    }
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    let logger = logger.with_target(false).log_internal_errors(false);
    logger.with_timer(origin as fn(&mut Writer<'_>) -> fmt::Result).init();
}

fn replay(case: Case) -> bool {
    let passed = case.run_and_print(|Report { stats, digest, elapsed, .. }| {
        say!("{stats}digest {digest:016x} after {elapsed:.3?} of simulated time");
    });
    say!("{} passed, {} failed", u8::from(passed), u8::from(!passed));
    passed
}

/// Looks for a seed that sees wrong or lost data without the safeguard, and passes with it.
fn check_safeguard(disabled @ (name, _): SafeguardArg, jobs: usize) -> bool {
    let caught = Mutex::new(Vec::new());
    for_each_seed(0..THOROUGH_SEEDS, jobs, |seed| {
        let case = Case { seed, without: Some(disabled) };
        match case.run().and_then(|report| report.violation) {
            Some((_, Violation::Data(what)))
                if Case { seed, without: None }.run_and_print(|_| {}) =>
            {
                caught.lock().expect("pushing cannot panic").push((case, what));
                false
            }
            _ => true,
        }
    });
    let caught = caught.into_inner().expect("pushing cannot panic");
    let Some((case, what)) = caught.into_iter().min_by_key(|(case, _)| case.seed) else {
        say!("without {name}: NOT caught by the first {THOROUGH_SEEDS} seeds");
        return false;
    };
    say!("without {name}: caught by seed {}: {what}\n  replay: {case} --log", case.seed);
    true
}

fn measure_storm(seed: u64) -> bool {
    let outcome = cairn_simulator::podset::run(seed);
    say!("{}", outcome.as_ref().map_or_else(String::clone, ToString::to_string));
    let passed = outcome.is_ok_and(|outcome| outcome.meets_goals());
    say!("{} passed, {} failed", u8::from(passed), u8::from(!passed));
    passed
}

fn measure_stalls(text: &str, seed: u64) -> ExitCode {
    let mut cases = cairn_simulator::stalls::cases();
    cases.retain(|case| case.to_string().contains(text));
    if cases.is_empty() {
        eprintln!("error: no case has {text:?} in its line; --stalls alone runs them all");
        return ExitCode::from(2);
    }
    let mut failed = 0;
    for case in &cases {
        let outcome = case.run(seed);
        let passed = outcome.as_ref().is_ok_and(|outcome| outcome.meets_goal());
        let shown = outcome.map_or_else(|violation| violation.to_string(), |it| it.to_string());
        say!("{case:60} {shown}{}", if passed { "" } else { "  MISSED" });
        failed += usize::from(!passed);
    }
    say!("{} passed, {failed} failed", cases.len() - failed);
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    let Arguments { seeds, first, seed, log, without, jobs, storm, stalls, .. } =
        Arguments::parse();
    log.into_iter().for_each(start_log);
    if let Some(text) = stalls {
        return measure_stalls(&text, first);
    }
    if storm {
        return if measure_storm(first) { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let jobs = jobs.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    // A release build aborts on a panic, so the seed has to be named before anything unwinds.
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report_panic(info);
        if let Some(case) = RUNNING.get() {
            say!("seed {} failed with a panic\n  replay: {case} --log", case.seed);
        }
    }));
    let passed = match (seed, seeds.map(|count| first.checked_add(count))) {
        (Some(seed), _) => replay(Case { seed, without }),
        (_, Some(Some(end))) => run_many(first..end, jobs, without),
        (_, Some(None)) => {
            eprintln!("error: --first and --seeds add up to more than {}; lower one", u64::MAX);
            return ExitCode::from(2);
        }
        (None, None) => SAFEGUARDS.map(|it| check_safeguard(it, jobs)).iter().all(|&caught| caught),
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
