//! Folders and their entries. What a call creates belongs to its `user`, or else to the sandbox's user.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Once, call};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Absolute.
    pub path: String,
    /// Like the fields below it, this describes what a link points to, unless that is missing.
    pub kind: EntryKind,
    pub size: u64,
    /// Permission bits, with set-id and sticky.
    pub mode: u32,
    /// A name, or the number where there is none.
    pub owner: String,
    pub group: String,
    pub modified_at: SystemTime,
    /// Set for every symbolic link.
    pub link_target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Folder,
    /// A link that leads nowhere, a pipe, a socket or a device.
    Other,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stat {
    pub path: String,
}
call!(Stat, "/files/stat" => Entry);

/// Lists by name, each folder before its content. Links inside the folder are not followed.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListFolder {
    pub path: String,
    /// 1 for the folder's own entries.
    pub depth: u32,
}
call!(ListFolder, "/folders/list" => Vec<Entry>, at most |_| 64 << 20);

/// Makes a folder and its parents.
#[derive(Clone, Serialize, Deserialize)]
pub struct MakeFolder {
    pub path: String,
    pub user: Option<String>,
}
call!(MakeFolder, "/folders/make" => MadeFolder);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MadeFolder {
    pub entry: Entry,
    pub existed: bool,
}

/// Renames, making the new name's parents. It replaces a file or an empty folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct Move {
    pub once: Once,
    pub from: String,
    pub to: String,
    pub user: Option<String>,
}
call!(Move, "/files/move" => Entry);

/// Removes a file, link or folder. A missing one is no error.
#[derive(Clone, Serialize, Deserialize)]
pub struct Remove {
    pub path: String,
    /// Without this, a folder must be empty.
    pub recursive: bool,
}
call!(Remove, "/files/remove" => ());

/// Reads a folder's content, as a tar archive in the reply's payload.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackFolder {
    pub path: String,
}
call!(PackFolder, "/folders/pack" => ());

/// Unpacks the call's payload, a tar archive, into a folder that is made if need be. An archive that is
/// refused or breaks off changes nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnpackFolder {
    pub path: String,
    pub user: Option<String>,
}
call!(UnpackFolder, "/folders/unpack" => Unpacked);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Unpacked {
    pub entries: u64,
    pub bytes: u64,
}

/// Starts to record a folder's changes, under a name that the caller makes up. Safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
pub struct Watch {
    pub watcher: String,
    pub path: String,
    pub recursive: bool,
    /// Fills in [`Change::entry`].
    pub describe: bool,
}
call!(Watch, "/watchers/open" => ());

/// Takes recorded changes, waiting up to `wait` for the first. A watcher that fell too far behind is refused.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadChanges {
    pub watcher: String,
    /// How many the caller has received in all, so that a lost reply is sent again. Without this, the
    /// changes since the last reply.
    pub seen: Option<u64>,
    pub wait: Duration,
}
call!(ReadChanges, "/watchers/read" => Vec<Change>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// Relative to the watched folder.
    pub path: String,
    pub kind: ChangeKind,
    pub entry: Option<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Made here, or moved here.
    Created,
    Written,
    Removed,
    MovedAway,
    /// Its mode, owner or times.
    Attributes,
}

/// A missing watcher is no error.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unwatch {
    pub watcher: String,
}
call!(Unwatch, "/watchers/close" => ());
