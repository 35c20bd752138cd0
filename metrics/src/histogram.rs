//! Histograms of durations, made of per-thread numbers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use prometheus::core::{Atomic, Collector, Desc};
use prometheus::proto;

use crate::per_thread::PerThread;

/// A histogram that any thread may add to for every I/O. It is exported in seconds.
#[derive(Clone)]
pub struct DurationHistogram(Arc<Buckets>);

struct Buckets {
    bounds_seconds: Vec<f64>,
    /// One for each bound, and one for longer durations.
    counts: Vec<PerThread>,
    sum_us: PerThread,
}

impl DurationHistogram {
    fn new(bounds_seconds: &[f64]) -> Self {
        let counts = (0..=bounds_seconds.len()).map(|_| PerThread::new(0)).collect();
        let (bounds_seconds, sum_us) = (bounds_seconds.into(), PerThread::new(0));
        Self(Arc::new(Buckets { bounds_seconds, counts, sum_us }))
    }

    pub fn observe(&self, duration: Duration) {
        let (Buckets { bounds_seconds, counts, sum_us }, seconds) =
            (&*self.0, duration.as_secs_f64());
        counts[bounds_seconds.partition_point(|&bound| bound < seconds)].inc_by(1);
        // Nanoseconds would overflow within a month at a depth of some thousands.
        sum_us.inc_by(((duration.as_nanos() + 500) / 1000).try_into().unwrap_or(0));
    }

    fn sample(&self) -> proto::Histogram {
        let Buckets { bounds_seconds, counts, sum_us } = &*self.0;
        let (mut sample, mut total) = (proto::Histogram::default(), 0);
        let bucket = |(&bound, count): (&f64, &PerThread)| {
            let mut bucket = proto::Bucket::default();
            total += count.get();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(total);
            bucket
        };
        sample.set_bucket(bounds_seconds.iter().zip(counts).map(bucket).collect());
        sample.set_sample_count(total + counts[bounds_seconds.len()].get());
        sample.set_sample_sum(sum_us.get() as f64 / 1e6);
        sample
    }
}

/// The histograms of one name, each with its value of the label.
struct Family(Desc, Vec<(&'static str, DurationHistogram)>);

impl Collector for Family {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.0]
    }

    fn collect(&self) -> Vec<proto::MetricFamily> {
        let Self(desc, histograms) = self;
        let metric = |(value, histogram): &(&str, DurationHistogram)| {
            let mut label = proto::LabelPair::default();
            label.set_name(desc.variable_labels[0].clone());
            label.set_value((*value).into());
            let mut metric = proto::Metric::from_label(vec![label]);
            metric.set_histogram(histogram.sample());
            metric
        };
        let mut family = proto::MetricFamily::default();
        family.set_name(desc.fq_name.clone());
        family.set_help(desc.help.clone());
        family.set_field_type(proto::MetricType::HISTOGRAM);
        family.set_metric(histograms.iter().map(metric).collect());
        vec![family]
    }
}

/// Adds a histogram for each of a label's `values` to the default registry. `bounds_seconds` must
/// ascend. Panics if the name is taken.
pub fn register_duration_histograms<const N: usize>(
    name: &str,
    help: &str,
    label: &str,
    values: [&'static str; N],
    bounds_seconds: &[f64],
) -> [DurationHistogram; N] {
    let desc = Desc::new(name.into(), help.into(), vec![label.into()], HashMap::new());
    let histograms = values.map(|_| DurationHistogram::new(bounds_seconds));
    let labelled = values.into_iter().zip(histograms.clone()).collect();
    let family = Family(desc.expect("the name is valid"), labelled);
    prometheus::register(Box::new(family)).expect("the name is unique");
    histograms
}

#[cfg(test)]
mod tests {
    use prometheus::{HistogramOpts, HistogramVec, TextEncoder};

    use super::*;

    #[test]
    fn it_is_exported_as_the_prometheus_crate_s_histogram_is() {
        let bounds = [0.25, 0.5, 2.0];
        let [ours] = register_duration_histograms("took", "Time.", "op", ["read"], &bounds);
        let options = HistogramOpts::new("took", "Time.").buckets(bounds.into());
        let theirs = HistogramVec::new(options, &["op"]).unwrap();
        for took in [0, 250, 375, 500, 4000].map(Duration::from_millis) {
            std::thread::scope(|scope| drop(scope.spawn(|| ours.observe(took))));
            theirs.with_label_values(&["read"]).observe(took.as_secs_f64());
        }
        let text = |families: Vec<_>| TextEncoder.encode_to_string(&families).unwrap();
        assert_eq!(text(prometheus::gather()), text(theirs.collect()));
    }
}
