//! Limits the memory and time that planning takes. A short Dockerfile can ask for any amount, since
//! each line may double a variable, or copy a large context again.

use std::cell::Cell;

use crate::Checked;

/// Counts bytes that are kept, and entries that are looked at.
const LIMIT: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Budget(Cell<usize>);

impl Budget {
    pub(crate) fn spend(&self, amount: usize) -> Checked<()> {
        self.0.update(|spent| spent.saturating_add(amount));
        let fits = (self.0.get() <= LIMIT).then_some(());
        fits.ok_or_else(|| {
            "the Dockerfile expands to too many variables, ports, steps or files".into()
        })
    }
}
