//! The tests that need root, and the shared checks for each kind of user.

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

mod with_all_ids {
    every_check!(super::setups::root());
}

mod with_subordinate_ids {
    every_check!(super::setups::user_with_subordinate_ids());
}

mod with_one_id {
    every_check!(super::setups::user_with_one_id());
}
