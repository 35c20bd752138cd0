//! Prometheus counters and histograms for the data path.
//!
//! The `prometheus` crate keeps a metric in one atomic number, whose cache line moves between the
//! cores with each update. Here each thread adds to a number of its own, and a scrape sums them.
//! This crate must not know what is counted.

mod histogram;
mod per_thread;

pub use histogram::{DurationHistogram, register_duration_histograms};
pub use per_thread::PerThread;
use prometheus::Opts;
use prometheus::core::{Collector, GenericCounter, GenericCounterVec};

/// A counter that any thread may add to for every I/O.
pub type IntCounter = GenericCounter<PerThread>;
/// Counters with a label. The label's values must be a fixed few, and looking one up takes a lock.
pub type IntCounterVec = GenericCounterVec<PerThread>;

fn register<C: Collector + Clone + 'static>(metric: prometheus::Result<C>) -> C {
    let metric = metric.expect("the name is valid");
    prometheus::register(Box::new(metric.clone())).expect("the name is unique");
    metric
}

/// Adds a counter to the default registry. Panics if the name is taken.
pub fn register_counter(name: &str, help: &str) -> IntCounter {
    register(IntCounter::new(name, help))
}

/// Defines a static counter for each line of item, name and help, and a function `register` that
/// makes them all visible before their first use.
#[macro_export]
macro_rules! counters {
    ($($item:ident $name:literal $help:literal,)*) => {
        $(pub(crate) static $item: std::sync::LazyLock<$crate::IntCounter> =
            std::sync::LazyLock::new(|| $crate::register_counter($name, $help));)*

        /// Makes every counter visible before its first use.
        pub fn register() {
            $(std::sync::LazyLock::force(&$item);)*
        }
    };
}

/// As [`register_counter`], with a label.
pub fn register_counters(name: &str, help: &str, label: &str) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), &[label]))
}
