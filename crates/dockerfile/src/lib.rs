//! Turns a Dockerfile and its context into a list of steps. Nothing here runs a step.
//!
//! The rules are those of Docker's classic builder. `docs/builds.md` lists what comes from BuildKit.

mod budget;
mod context;
mod instruction;
mod lines;
mod pattern;
mod plan;
mod planner;
mod selection;
mod stage;
mod words;

pub use context::Context;
pub use instruction::Dockerfile;
pub use pattern::{Glob, Ignore};
pub use plan::{Action, Copy, Files, Plan, Run, Source, Step, Work};
pub use planner::{Inputs, Need, Unplanned};
pub use selection::Selection;

/// Why a Dockerfile cannot be built.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("line {line}: {cause}")]
    Line { line: usize, cause: String },
    #[error("{0}")]
    File(String),
}

/// Inside this crate, an error is only its cause until the line is added.
type Checked<T> = Result<T, String>;

fn at_line(line: usize) -> impl FnOnce(String) -> Error {
    move |cause| Error::Line { line, cause }
}

#[cfg(test)]
mod tests;
