//! Budgets, and the reports of cost and latency.

mod budgets;
mod usage;

pub use budgets::Budgets;
pub use usage::{Failures, Period, Receipt, Usage};
