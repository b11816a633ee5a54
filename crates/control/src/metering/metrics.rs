//! Prometheus metrics. Every label comes from the configuration or from the code, so their number is bounded.

use std::time::Duration;

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::*},
    registry::{Registry, Unit::*},
};
use sandgate_store::{Operation, StateCount, Store};
use tokio::time::timeout;

use crate::{Result, auth::Caller};

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    store: Store,
    calls: Family<Labels, Counter>,
    durations: Family<Labels, Histogram, fn() -> Histogram>,
    bytes: Family<Labels, Counter>,
}

impl Metrics {
    pub(crate) fn new(store: Store) -> Self {
        // From a quarter of a millisecond to over 17 minutes.
        let histogram = || Histogram::new(exponential_buckets(0.000_25, 2.0, 23));
        let durations = Family::new_with_constructor(histogram as fn() -> _);
        Self { store, calls: Family::default(), durations, bytes: Family::default() }
    }

    pub(super) fn observe(&self, operation: &Operation) {
        let mut labels = vec![
            ("backend", operation.series.backend.clone()),
            ("operation", operation.kind.to_owned()),
        ];
        self.durations.get_or_create(&labels).observe(operation.duration.as_secs_f64());
        self.bytes.get_or_create(&labels).inc_by(operation.bytes);
        labels.push(("outcome", operation.outcome().to_owned()));
        self.calls.get_or_create(&labels).inc();
    }

    /// In the OpenMetrics text format. Calls are this replica's own; sandboxes are the whole deployment's.
    pub async fn render(&self, caller: &Caller) -> Result<String> {
        caller.require_admin()?;
        let (sandboxes, database_up) = (Family::<Labels, Gauge>::default(), <Gauge>::default());
        // A scrape must work while the database does not.
        let counts = timeout(Duration::from_secs(2), self.store.live_sandboxes()).await;
        if let Ok(Ok(counts)) = counts {
            database_up.set(1);
            for StateCount { backend, state, count } in counts {
                sandboxes.get_or_create(&vec![("backend", backend), ("state", state)]).set(count);
            }
        }

        let mut registry = Registry::with_prefix("sandgate");
        let (durations, bytes) = (self.durations.clone(), self.bytes.clone());
        registry.register("calls", "Calls that this replica served", self.calls.clone());
        registry.register_with_unit("call_duration", "How long they took", Seconds, durations);
        registry.register_with_unit("transferred", "Their files and output", Bytes, bytes);
        registry.register("sandboxes", "Sandboxes that have not ended", sandboxes);
        registry.register("database_up", "Whether the database answered this scrape", database_up);
        let mut text = String::new();
        // Writing to a string cannot fail.
        encode(&mut text, &registry).ok();
        Ok(text)
    }
}
