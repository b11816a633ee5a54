//! The running totals of a latency report.

use std::collections::{BTreeMap, HashMap};

use crate::{Dimension, Group, Histogram};

/// Accumulates a latency report's rows. Each row has a slot number, so that it can be found again
/// without hashing its group.
pub(crate) struct Totals<'a> {
    group_by: &'a [Dimension],
    slots: HashMap<Group, usize>,
    histograms: Vec<Histogram>,
}

impl<'a> Totals<'a> {
    pub(crate) fn new(group_by: &'a [Dimension]) -> Self {
        Self { group_by, slots: HashMap::new(), histograms: Vec::new() }
    }

    /// The slot of the row for calls in the period that begins at `start`. `value` gives each
    /// column that is not a time.
    pub(crate) fn slot<'v>(
        &mut self,
        start: i64,
        value: impl Fn(usize, &Dimension) -> Option<&'v str>,
    ) -> usize {
        let group = self.group_by.iter().enumerate().map(|(column, by)| match by.period() {
            Some(_) => Some(by.name_period(start)),
            None => value(column, by).map(String::from),
        });
        *self.slots.entry(group.collect()).or_insert_with(|| {
            self.histograms.push(Histogram::default());
            self.histograms.len() - 1
        })
    }

    pub(crate) fn at(&mut self, slot: usize) -> &mut Histogram {
        &mut self.histograms[slot]
    }

    pub(crate) fn into_rows(self) -> BTreeMap<Group, Histogram> {
        let Totals { slots, mut histograms, .. } = self;
        let row = |(group, slot): (_, usize)| (group, std::mem::take(&mut histograms[slot]));
        slots.into_iter().map(row).collect()
    }
}
