//! Where and when a sandbox may start. It applies [`sandgate_model::scheduling`] to the store and the backends.

mod admission;
mod origin;
mod planner;
mod pools;
mod queue;
mod quotas;
mod request;
mod stored_images;

pub(crate) use self::{
    admission::{Admission, Admitted},
    origin::{Origins, check_not_stored, find_snapshot},
    planner::{Candidate, Plan, not_resting},
    pools::{PoolSizeClass, Pools},
    queue::Queue,
    quotas::{Kept, Quotas},
    request::{BuildStart, pause_keeping},
    stored_images::StoredImages,
};
pub use self::{
    planner::Planner,
    pools::PoolConfig,
    request::{Origin, StartRequest},
};
