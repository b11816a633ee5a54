//! The calls with which images are made. Their payloads are tar archives that keep owners, attributes
//! and hard links.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::call;

/// Packs what has changed since the agent started, as an image layer. The call's payload lists the
/// image's files. Mounts are left out, except `volume`.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackChanges {
    /// The `mark` from an earlier reply. Only what has changed since that call is then packed, and the
    /// sandbox's processes are stopped meanwhile.
    pub after: Option<Bytes>,
    pub volume: Option<String>,
}
call!(PackChanges, "/layers/changes" => PackedChanges);

#[derive(Clone, Serialize, Deserialize)]
pub struct PackedChanges {
    pub mark: Bytes,
    /// As Rust spells it.
    pub architecture: String,
    /// The variables, folder and ids with which the agent was started. They stand in for the image's
    /// configuration if the gateway cannot read that.
    pub env: Vec<(String, String)>,
    pub folder: String,
    pub ids: (u32, u32),
}

/// Packs the sources of a Dockerfile's `COPY`: a file under its last name, and a folder's content
/// without the folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackSources {
    pub paths: Vec<String>,
}
call!(PackSources, "/layers/sources" => Sources);

/// What a `COPY` copies, which decides what its destination means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub count: usize,
    pub has_folder: bool,
}

/// Unpacks the call's payload as a Dockerfile's `COPY` does.
#[derive(Clone, Serialize, Deserialize)]
pub struct CopyIn {
    pub sources: Sources,
    /// An absolute path. One file gets this very name, unless it is a folder or ends in a slash.
    pub destination: String,
    /// `USER[:GROUP]`, instead of the entries' own.
    pub owner: Option<String>,
    pub mode: Option<u32>,
}
call!(CopyIn, "/layers/copy" => ());
