//! What a start may ask for beyond its machine.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The default is a sandbox that runs until it is idle, and that only its owner reaches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// Sets a deadline this long after it last began to run, which holds however busy it is.
    pub run_for: Option<Duration>,
    /// It is paused at the deadline, where it would be stopped.
    pub pause_at_deadline: bool,
    /// A call with one of its tokens resumes it.
    pub wake_on_call: bool,
    /// Shortens the time for which it is kept while paused.
    pub keep_paused_for: Option<Duration>,
    /// Its id is enough to reach its ports.
    pub public_ports: bool,
    pub login: Login,
}

/// As whom and where work is done when a call does not say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub user: Option<String>,
    pub folder: Option<String>,
}
