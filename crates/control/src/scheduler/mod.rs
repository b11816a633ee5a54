//! Where and when a sandbox may start. It applies [`sandgate_model::scheduling`] to the store and the backends.

mod admission;
mod planner;
mod pools;
mod queue;
mod quotas;
mod request;

pub(crate) use self::{
    admission::{Admission, Admitted},
    planner::{Candidate, Plan, find_snapshot, not_resting},
    pools::{PoolSizeClass, Pools},
    queue::Queue,
    quotas::{Kept, Quotas},
    request::pause_keeping,
};
pub use self::{
    planner::Planner,
    pools::PoolConfig,
    request::{Origin, StartRequest},
};
