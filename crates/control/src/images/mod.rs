//! Saved copies of sandboxes: snapshots and forks, commits to a registry, and templates with their builds.

mod build_steps;
mod builds;
mod commits;
mod snapshots;
mod templates;

pub use build_steps::{BuildStep, Recipe};
pub use builds::Builds;
pub use commits::Commits;
pub use snapshots::{Fork, Snapshots};
pub use templates::Templates;
