//! Saved files: snapshots and forks, commits to a registry, and the builds of images and templates.
//!
//! All that is saved is a snapshot. A template gives one a name, and a built image is a template.

mod builder;
mod catalogue;
mod commits;
mod dockerfile_builds;
mod forks;
mod recipe;
mod snapshots;
mod template_builds;
mod templates;

pub(crate) use builder::{BuildCache, Builder, StepRunner};
pub use builder::{LineKind, LogLine};
pub use catalogue::{CacheUse, Catalogue, Entry, EntryKind};
pub use commits::Commits;
pub use dockerfile_builds::{BuildEvent, DockerfileBuild, DockerfileBuilds};
pub use forks::{Fork, Forks};
pub use recipe::{BuildStep, Recipe};
pub use snapshots::Snapshots;
pub use template_builds::TemplateBuilds;
pub use templates::Templates;
