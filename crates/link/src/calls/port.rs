//! Servers inside the sandbox.

use serde::{Deserialize, Serialize};

use super::call;

/// Opens a TCP connection on the sandbox's loopback interface. The call's payload is sent to the
/// server, and the reply's payload is what the server sends.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ConnectPort {
    pub port: u16,
}
call!(ConnectPort, "/ports/connect" => ());
