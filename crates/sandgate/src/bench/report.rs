//! Percentiles and dollars, with the backends of one measure side by side.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};

use super::{probe::Samples, trials::Trial};
use crate::client::table;

const COLUMNS: [&str; 7] = ["measure", "backend", "samples", "p50_ms", "p95_ms", "p99_ms", "note"];

#[derive(Default)]
pub(super) struct Report {
    rows: Vec<Value>,
    failed: bool,
}

impl Report {
    pub(super) fn add(&mut self, backend: &str, samples: Samples) {
        for (measure, mut times) in samples {
            times.sort_unstable();
            let [p50, p95, p99] = [50, 95, 99].map(|rank| percentile_ms(&times, rank));
            self.insert(json!({
                "measure": measure, "backend": backend, "samples": times.len(),
                "p50_ms": p50, "p95_ms": p95, "p99_ms": p99,
            }));
        }
    }

    pub(super) fn skip(&mut self, trial: Trial, backend: &str) {
        self.note(trial, backend, "not offered".into());
    }

    pub(super) fn fail(&mut self, trial: Trial, backend: &str, error: &anyhow::Error) {
        self.failed = true;
        self.note(trial, backend, format!("failed: {error:#}"));
    }

    pub(super) fn has_failures(&self) -> bool {
        self.failed
    }

    pub(super) fn print(&self, experiment: &str, sandboxes: &[Value], json: bool) -> Result<()> {
        let mut by_backend = BTreeMap::<_, Vec<_>>::new();
        for sandbox in sandboxes {
            by_backend.entry(sandbox["backend"].as_str()).or_default().push(sandbox.clone());
        }
        let costs = Value::from_iter(by_backend.iter().map(|(backend, sandboxes)| {
            json!({"backend": backend, "sandboxes": sandboxes.len(), "cost_usd": cost(sandboxes)})
        }));
        let all = json!({"experiment": experiment, "measures": self.rows, "backends": costs});
        if json {
            return table::print(&all, &[], true);
        }
        table::print(&all["measures"], &COLUMNS, false)?;
        eprintln!();
        table::print(&all["backends"], &["backend", "sandboxes", "cost_usd"], false)
    }

    fn note(&mut self, trial: Trial, backend: &str, note: String) {
        self.insert(json!({"measure": trial.to_string(), "backend": backend, "note": note}));
    }

    fn insert(&mut self, row: Value) {
        let last_alike = self.rows.iter().rposition(|other| other["measure"] == row["measure"]);
        self.rows.insert(last_alike.map_or(self.rows.len(), |index| index + 1), row);
    }
}

pub(super) fn cost(sandboxes: &[Value]) -> f64 {
    sandboxes.iter().filter_map(|sandbox| sandbox["cost_usd"].as_f64()).sum()
}

/// Uses the nearest-rank method, so the result is always a time that was measured.
fn percentile_ms(sorted: &[Duration], rank: usize) -> f64 {
    sorted[(sorted.len() * rank).div_ceil(100) - 1].as_micros() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_least_time_that_covers_its_share() {
        let times = Vec::from_iter((1..=20).map(Duration::from_millis));
        assert_eq!([50, 95, 99].map(|rank| percentile_ms(&times, rank)), [10.0, 19.0, 20.0]);
        assert_eq!(percentile_ms(&times[..1], 50), 1.0);
    }
}
