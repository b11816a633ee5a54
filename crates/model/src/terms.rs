//! Start options that do not concern the machine: deadlines, auto-resume, port access and the default user.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The default is a sandbox that runs until it is idle, and that only its owner reaches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// Sets a deadline this long after the sandbox last entered `running`. Activity does not extend it.
    pub run_for: Option<Duration>,
    /// Pauses the sandbox at the deadline instead of stopping it.
    pub pause_at_deadline: bool,
    /// Resumes the paused sandbox when a call arrives with one of its tokens.
    pub wake_on_call: bool,
    /// Keeps the paused sandbox for less time than the operator's retention.
    pub keep_paused_for: Option<Duration>,
    /// Makes the sandbox's ports reachable without a token.
    pub public_ports: bool,
    pub login: Login,
    /// The image's own command, if it is to run whenever the sandbox boots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
}

/// The default user and working folder, for calls that name none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub user: Option<String>,
    pub folder: Option<String>,
}
