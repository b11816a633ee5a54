//! Random numbers, for names that must not collide.

use std::hash::{BuildHasher, RandomState};

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}
