//! Calls about the sandbox as a whole.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Env, call};

/// The status with which the agent, and so the sandbox, exits when nobody stopped it in time.
pub mod exit_status {
    pub const IDLE: i32 = 75;
    pub const LIFETIME: i32 = 76;
}

/// The first call on every link. Its shape never changes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hello {}
call!(Hello, "/hello" => Greeting, at most |_| 1024);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    pub boot_id: String,
}

/// Hands the sandbox to its owner, and restarts the idle clock. Safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configure {
    /// Laid over the image's variables and those of earlier calls. The agent keeps them in its state
    /// folder, so they survive a restart or a snapshot and the gateway never stores them.
    pub env: Env,
    pub idle_timeout: Duration,
    pub lifetime_left: Duration,
    /// How long after either limit the agent waits for the gateway before it ends the sandbox itself.
    pub grace: Duration,
}
call!(Configure, "/configure" => ());

/// Reads the idle clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Status {
    /// Whether this counts as a call, which restarts the clock.
    pub touch: bool,
}
call!(Status, "/status" => Activity);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Activity {
    /// Zero while a call or a command is in flight.
    pub idle_for: Duration,
}

/// How long a call or a command has been in flight since this was last asked. It does not count as a call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CollectBusyTime {}
call!(CollectBusyTime, "/busy-time" => Duration);
