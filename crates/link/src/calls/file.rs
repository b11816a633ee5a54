//! Files. A relative path starts at the sandbox's working directory.

use serde::{Deserialize, Serialize};

use super::call;

/// Replaces a file with the call's payload. If the payload is interrupted, nothing changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct WriteFile {
    pub path: String,
    /// The owner of any new file or folder. `None` means the sandbox's default user.
    pub user: Option<String>,
}
call!(WriteFile, "/files/write" => Written);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Written {
    pub bytes: u64,
}

/// Reads a regular file, whose bytes are the reply's payload.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadFile {
    pub path: String,
    pub range: Option<Range>,
}
call!(ReadFile, "/files/read" => Reading);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Range {
    From { start: u64, length: Option<u64> },
    Last(u64),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub file_size: u64,
    /// The offset in the file at which the payload begins.
    pub start: u64,
    /// The exact length of the payload.
    pub length: u64,
}
