//! Lists that come a page at a time.

use crate::error::{ApiError, Result};

/// How many entries a page has.
#[derive(Clone, Copy)]
pub(crate) struct Limit(u32);

impl Limit {
    pub(crate) fn new(asked: u32, most: u32) -> Result<Self> {
        let limit = (1..=most).contains(&asked).then_some(Self(asked));
        limit.ok_or_else(|| ApiError::invalid("limit", format_args!("expected 1 to {most}")))
    }

    /// One more than is shown tells whether there is a next page.
    pub(crate) fn to_fetch(self) -> u32 {
        self.0 + 1
    }

    /// Leaves one page of what was `found`. If there was more, gives the entry after which to go on.
    pub(crate) fn cut<T>(self, found: &mut Vec<T>) -> Option<&T> {
        let more = found.len() > self.0 as usize;
        found.truncate(self.0 as usize);
        found.last().filter(|_| more)
    }
}
