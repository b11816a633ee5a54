//! The local backend under each kind of user, and in unusual places. Needs root: `.ci/local` runs it.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[path = "../../harness/mod.rs"]
mod harness;

#[macro_use]
#[path = "../checks/mod.rs"]
mod checks;

mod accounts;
mod disk_limit;
mod full_disk;
mod limits;
mod neighbours;
mod places;
mod power_cut;
mod programs;
mod recovery;
mod setups;

mod as_root {
    every_check!(crate::setups::root());
}

mod with_subordinate_ids {
    every_check!(crate::setups::user_with_subordinate_ids());
}

mod with_one_id {
    every_check!(crate::setups::user_with_one_id());
}
