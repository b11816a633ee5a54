//! Files. A relative path starts at the sandbox's working directory.

use serde::{Deserialize, Serialize};

use super::call;

/// Replaces a file with the call's payload. A payload that breaks off changes nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct WriteFile {
    pub path: String,
    /// Who owns what is created, if not the sandbox's user.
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
    /// Where in the file the payload begins.
    pub start: u64,
    /// Exactly how long the payload is.
    pub length: u64,
}
