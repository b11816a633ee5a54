//! A pack: many histograms, encoded compactly in one database row.
//!
//! By image or label there is a histogram for nearly every sandbox and operation, so a month has
//! too many to read as rows. In a pack, a call takes about a byte. Numbers are LEB128, each list
//! begins with its length, and a text is stored as its position in `texts`, counted from 1:
//!
//! ```text
//! numbers   = [series]
//! series    = [dimension value] [operation histogram]
//! histogram = [cause count] [bucket]
//! bucket    = 2 * (distance from the one before), for a single call; or that plus 1, and the count
//! ```

use std::collections::HashMap;

use crate::{Dimension, Histogram, Report, Result, Series, totals::Totals};

/// The position that means "no text".
const NONE: usize = 0;

pub(crate) struct Pack {
    pub(crate) texts: Vec<String>,
    pub(crate) numbers: Vec<u8>,
}

impl Pack {
    /// Packs the histograms of each series, given per operation.
    pub(crate) fn of(calls: HashMap<Series, Vec<(String, Histogram)>>) -> Self {
        let mut calls = Vec::from_iter(calls);
        // Sort by image, so that a report by image adds to one histogram at a time.
        calls.sort_by(|(a, _), (b, _)| a.value(&Dimension::Image).cmp(&b.value(&Dimension::Image)));
        let mut writer = Writer::default();
        writer.list(calls, |writer, (series, operations)| {
            writer.list(series.values(), |writer, (dimension, value)| {
                writer.text(dimension.to_string());
                writer.text(value.to_owned());
            });
            writer.list(operations, |writer, (operation, histogram)| {
                writer.text(operation);
                writer.histogram(&histogram);
            });
        });
        let mut texts = Vec::from_iter(writer.positions);
        texts.sort_by_key(|(_, position)| *position);
        Self { texts: texts.into_iter().map(|(text, _)| text).collect(), numbers: writer.numbers }
    }

    /// Adds the pack's calls that the report covers to `totals`. All of them were made on `day`.
    pub(crate) fn add_to(&self, totals: &mut Totals, report: &Report, day: i64) -> Result<()> {
        let names =
            Vec::from_iter(report.group_by.iter().map(|it| self.position_of(&it.to_string())));
        let (key_name, wanted_key) =
            (self.position_of("key"), report.owner.as_ref().map(|it| self.position_of(it)));
        // `group` holds the positions of the current row's texts, and `slots` caches each group's
        // slot in `totals`.
        let (mut group, mut slots) = (vec![NONE; names.len()], HashMap::<Vec<usize>, usize>::new());
        let (mut reader, mut unwanted) = (Reader(&self.numbers), Histogram::default());

        for _ in 0..reader.number()? {
            group.fill(NONE);
            let mut key = NONE;
            for _ in 0..reader.number()? {
                let (name, value) = (reader.number()?, reader.number()?);
                let columns = names.iter().zip(&mut group).filter(|(it, _)| **it == Some(name));
                columns.for_each(|(_, text)| *text = value);
                if Some(name) == key_name {
                    key = value;
                }
            }
            let is_wanted = wanted_key.is_none_or(|wanted| wanted == Some(key));
            for _ in 0..reader.number()? {
                let operation = reader.number()?;
                let columns = report.group_by.iter().zip(&mut group);
                let columns = columns.filter(|(dimension, _)| **dimension == Dimension::Operation);
                columns.for_each(|(_, text)| *text = operation);
                let total = if !is_wanted {
                    &mut unwanted
                } else if let Some(slot) = slots.get(&group) {
                    totals.at(*slot)
                } else {
                    let slot = totals.slot(day, |column, _| self.text(group[column]));
                    slots.insert(group.clone(), slot);
                    totals.at(slot)
                };
                self.read_histogram(&mut reader, total)?;
            }
        }
        Ok(())
    }

    fn read_histogram(&self, reader: &mut Reader, total: &mut Histogram) -> Result<()> {
        for _ in 0..reader.number()? {
            let cause = self.text(reader.number()?).unwrap_or_default();
            *total.errors.entry(cause.to_owned()).or_default() += reader.number()? as u64;
        }
        let mut bucket = 0;
        for _ in 0..reader.number()? {
            let step = reader.number()?;
            bucket += step / 2;
            total.add_calls(bucket, if step % 2 == 0 { 1 } else { reader.number()? as u64 });
        }
        Ok(())
    }

    fn text(&self, position: usize) -> Option<&str> {
        self.texts.get(position.checked_sub(1)?).map(String::as_str)
    }

    fn position_of(&self, text: &str) -> Option<usize> {
        self.texts.iter().position(|known| known == text).map(|index| index + 1)
    }
}

#[derive(Default)]
struct Writer {
    positions: HashMap<String, usize>,
    numbers: Vec<u8>,
}

impl Writer {
    fn number(&mut self, number: u64) {
        leb128::write::unsigned(&mut self.numbers, number).expect("a vector takes any write");
    }

    fn text(&mut self, text: String) {
        let next = self.positions.len() + 1;
        let position = *self.positions.entry(text).or_insert(next);
        self.number(position as u64);
    }

    fn list<T>(&mut self, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Self, T)) {
        let items = Vec::from_iter(items);
        self.number(items.len() as u64);
        items.into_iter().for_each(|item| write(self, item));
    }

    fn histogram(&mut self, histogram: &Histogram) {
        self.list(&histogram.errors, |writer, (cause, count)| {
            writer.text(cause.clone());
            writer.number(*count);
        });
        let mut before = 0;
        self.list(histogram.buckets(), |writer, (bucket, count)| {
            let distance = bucket - std::mem::replace(&mut before, bucket);
            writer.number(2 * distance as u64 + u64::from(count > 1));
            if count > 1 {
                writer.number(count);
            }
        });
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn number(&mut self) -> std::result::Result<usize, leb128::read::Error> {
        leb128::read::unsigned(&mut self.0).map(|number| number as usize)
    }
}
