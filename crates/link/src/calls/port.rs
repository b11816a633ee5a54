//! Servers inside the sandbox.

use serde::{Deserialize, Serialize};

use super::call;

/// Opens a TCP connection on the sandbox's loopback. The two payloads are its two directions.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ConnectPort {
    pub port: u16,
}
call!(ConnectPort, "/ports/connect" => ());
