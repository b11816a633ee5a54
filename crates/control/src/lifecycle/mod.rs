//! Carries out [`sandgate_model::lifecycle`]: stores each event's outcome, and then acts on the machine.
//!
//! `records` applies events, and `machines` carries out their effects. The other modules produce events: for
//! callers (`starts`, `stops`, `pauses`, `deadlines`), for a start in progress (`launcher`, `attempt`), and
//! for what no caller asks for (`connections`, `reconciler`, `nodes`, `pool_keeper`).

mod attempt;
mod connections;
mod database_monitor;
mod deadlines;
mod entrypoint;
mod launcher;
mod machines;
mod nodes;
mod pauses;
mod pending;
mod pool_keeper;
mod reconciler;
mod records;
mod starts;
mod stops;

pub(crate) use self::{
    attempt::AttemptContext,
    connections::Connections,
    database_monitor::DatabaseMonitor,
    launcher::Launcher,
    machines::Machines,
    nodes::NodeMonitor,
    pending::{PendingStarts, show_progress},
    pool_keeper::PoolKeeper,
    reconciler::Reconciler,
    starts::check_group_size,
};
pub use self::{
    deadlines::Deadlines, pauses::Pauses, records::Records, starts::Starts, stops::Stops,
};
