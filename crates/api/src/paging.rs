//! Pagination.

use crate::error::{ApiError, Result};

/// How many entries a page has.
#[derive(Clone, Copy)]
pub(crate) struct Limit(u32);

impl Limit {
    pub(crate) fn new(asked: u32, max: u32) -> Result<Self> {
        let limit = (1..=max).contains(&asked).then_some(Self(asked));
        limit.ok_or_else(|| ApiError::invalid("limit", format_args!("expected 1 to {max}")))
    }

    /// One more than the page size. The extra entry shows whether there is a next page.
    pub(crate) fn to_fetch(self) -> u32 {
        self.0 + 1
    }

    /// Truncates `found` to one page. If there are more pages, returns this page's last entry.
    pub(crate) fn truncate<T>(self, found: &mut Vec<T>) -> Option<&T> {
        let more = found.len() > self.0 as usize;
        found.truncate(self.0 as usize);
        found.last().filter(|_| more)
    }
}
