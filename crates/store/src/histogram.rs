//! Durations in buckets that grow by 3%, so that a percentile is within 1.5% and histograms merge by addition.
//!
//! A histogram stores only the range of buckets in use, because most hold few calls and there may
//! be a million.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

const GROWTH: f64 = 1.03;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// Bucket `n` holds the durations up to `GROWTH^n` microseconds.
    first_bucket: usize,
    counts: Vec<u64>,
    /// How many of the calls failed, by cause.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub errors: BTreeMap<String, u64>,
}

impl Histogram {
    pub fn record(&mut self, duration: Duration, error: Option<&str>) {
        let bucket = (duration.as_secs_f64() * 1e6).max(1.0).log(GROWTH).ceil();
        self.add_calls(bucket as usize, 1);
        if let Some(cause) = error {
            *self.errors.entry(cause.to_owned()).or_default() += 1;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.add(other.first_bucket, &other.counts);
        for (cause, count) in &other.errors {
            *self.errors.entry(cause.clone()).or_default() += count;
        }
    }

    pub fn calls(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The duration that this fraction of the calls stayed within.
    pub fn quantile(&self, fraction: f64) -> Duration {
        let rank = (self.calls() as f64 * fraction).ceil() as u64;
        let mut seen = 0;
        let offset = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        let middle = |offset| GROWTH.powf((self.first_bucket + offset) as f64 - 0.5) / 1e6;
        offset.map_or(Duration::ZERO, |offset| Duration::from_secs_f64(middle(offset)))
    }

    /// The buckets that are not empty, in order, with their counts.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = (usize, u64)> {
        (self.first_bucket..).zip(self.counts.iter().copied()).filter(|(_, count)| *count > 0)
    }

    #[inline]
    pub(crate) fn add_calls(&mut self, bucket: usize, count: u64) {
        match self.counts.get_mut(bucket.wrapping_sub(self.first_bucket)) {
            Some(total) => *total += count,
            None => self.add(bucket, &[count]),
        }
    }

    fn add(&mut self, first_bucket: usize, counts: &[u64]) {
        if counts.is_empty() {
            return;
        }
        if self.counts.is_empty() {
            self.first_bucket = first_bucket;
        } else if first_bucket < self.first_bucket {
            self.counts.splice(..0, std::iter::repeat_n(0, self.first_bucket - first_bucket));
            self.first_bucket = first_bucket;
        }
        let offset = first_bucket - self.first_bucket;
        self.counts.resize(self.counts.len().max(offset + counts.len()), 0);
        self.counts[offset..].iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn merged_percentiles_are_within_two_percent(parts in vec(vec(1.0..24.0f64, 1..40), 1..6)) {
            let duration = |exponent: &f64| Duration::from_micros(exponent.exp() as u64);
            let mut merged = Histogram::default();
            for part in &parts {
                let mut histogram = Histogram::default();
                part.iter().for_each(|exponent| histogram.record(duration(exponent), None));
                merged.merge(&histogram);
            }
            let mut exact = Vec::from_iter(parts.iter().flatten().map(duration));
            exact.sort();
            for fraction in [0.5, 0.95, 0.99] {
                let expected = exact[(exact.len() as f64 * fraction).ceil() as usize - 1];
                prop_assert!((merged.quantile(fraction).div_duration_f64(expected) - 1.0).abs() < 0.02);
            }
        }
    }
}
