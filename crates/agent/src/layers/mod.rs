//! The calls with which images are made.

mod changes;
mod copy;
mod suspend;

pub(crate) use changes::pack_changes;
pub(crate) use copy::{copy_in, pack_sources};
