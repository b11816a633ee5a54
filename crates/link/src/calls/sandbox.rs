//! Calls about the sandbox as a whole.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Env, call};

/// The statuses with which the agent ends its sandbox.
pub mod exit_status {
    pub const IDLE: i32 = 75;
    pub const LIFETIME: i32 = 76;
    /// The kernel killed one of the sandbox's processes, although the sandbox was within its own limit.
    pub const MACHINE_OUT_OF_MEMORY: i32 = 77;
}

/// The signals with which a backend tells the agent that the machine has just run out of a
/// resource. The results of the commands that were running are then withheld.
pub mod shortage_signal {
    /// `SIGUSR1`.
    pub const DISK: i32 = 10;
    /// `SIGUSR2`.
    pub const PIDS: i32 = 12;
}

/// The first call on every link. Its format never changes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hello {}
call!(Hello, "/hello" => HelloReply, at most |_| 1024);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelloReply {
    pub version: u32,
    pub boot_id: String,
}

/// Sets the sandbox's variables and limits, and restarts the idle clock. The call is safe to
/// repeat.
#[derive(Clone, Serialize, Deserialize)]
pub struct Configure {
    /// These override the image's variables and those of earlier calls. The agent saves them in its
    /// state folder, so they survive a restart or a snapshot, and the gateway never stores them.
    pub env: Env,
    /// The names in `env` whose values are only the operator's defaults. A default replaces an earlier
    /// default, but never a value that a caller set, in this sandbox or in the one it was copied from.
    #[serde(default)]
    pub defaults: BTreeSet<String>,
    pub idle_timeout: Duration,
    pub lifetime_left: Duration,
    /// How long after either limit the agent waits for the gateway before it ends the sandbox itself.
    pub grace: Duration,
    /// The limit on CPUs, rounded up.
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// The disk limit, for a backend that learns it through the agent. That lets it limit a pooled
    /// machine too.
    pub disk_bytes: Option<u64>,
}
call!(Configure, "/configure" => ());

/// Rewrites the saved variables from the agent's memory, which undoes any change that the workload made
/// to them. Replies with the variables that callers set, without the defaults, even if the write fails.
///
/// It does not restart the idle clock. An older agent refuses it with [`crate::RefusalKind::Invalid`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SaveVariables {}
call!(SaveVariables, "/variables/save" => Env, at most |_| 2 << 20);

/// Reads the idle clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Status {
    /// Whether this call counts as use of the sandbox, which restarts the idle clock.
    pub touch: bool,
}
call!(Status, "/status" => Activity);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Activity {
    /// This is zero while a call or a command is in flight.
    pub idle_for: Duration,
}

/// Returns how long calls or commands have been in flight since this call was last made. It does
/// not restart the idle clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CollectBusyTime {}
call!(CollectBusyTime, "/busy-time" => Duration);
