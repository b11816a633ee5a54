//! Folders and their entries. Whatever a call creates belongs to the call's `user`, or by default
//! to the sandbox's user.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{CallId, call};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The absolute path.
    pub path: String,
    /// For a symbolic link, this field and those below describe the link's target, unless the
    /// target is missing.
    pub kind: EntryKind,
    pub size: u64,
    /// The permission bits, including the set-id and sticky bits.
    pub mode: u32,
    /// The user's name, or the numeric id if it has no name.
    pub owner: String,
    pub group: String,
    pub modified_at: SystemTime,
    /// This is set for every symbolic link.
    pub link_target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Folder,
    /// A dangling link, a pipe, a socket or a device.
    Other,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stat {
    pub path: String,
}
call!(Stat, "/files/stat" => Entry);

/// Lists entries in order of name, each folder before its content. Links inside the folder are not
/// followed.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListFolder {
    pub path: String,
    /// How many levels to list. With 1, only the folder's own entries are listed.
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

/// Renames a file or folder, and creates the parents of `to`. An existing file or empty folder at
/// `to` is replaced.
#[derive(Clone, Serialize, Deserialize)]
pub struct Move {
    pub once: CallId,
    pub from: String,
    pub to: String,
    pub user: Option<String>,
}
call!(Move, "/files/move" => Entry);

/// Removes a file, link or folder. A missing path is not an error.
#[derive(Clone, Serialize, Deserialize)]
pub struct Remove {
    pub path: String,
    /// If this is false, a folder must be empty to be removed.
    pub recursive: bool,
}
call!(Remove, "/files/remove" => ());

/// Reads a folder's content, as a tar archive in the reply's payload.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackFolder {
    pub path: String,
}
call!(PackFolder, "/folders/pack" => ());

/// Unpacks the call's payload, a tar archive, into a folder, which is created if necessary. If the
/// archive is refused or interrupted, nothing changes.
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

/// Starts recording a folder's changes, under a name that the caller chooses. The call is safe to
/// repeat.
#[derive(Clone, Serialize, Deserialize)]
pub struct Watch {
    pub watcher: String,
    pub path: String,
    pub recursive: bool,
    /// Whether to fill in [`Change::entry`].
    pub describe: bool,
}
call!(Watch, "/watchers/open" => ());

/// Returns recorded changes, waiting up to `wait` for the first. The call is refused if the watcher
/// has fallen too far behind.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadChanges {
    pub watcher: String,
    /// How many changes the caller has received in total, so that the agent can resend a lost
    /// reply. With `None`, the reply has the changes since the previous reply.
    pub seen: Option<u64>,
    pub wait: Duration,
}
call!(ReadChanges, "/watchers/read" => Vec<Change>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// The path relative to the watched folder.
    pub path: String,
    pub kind: ChangeKind,
    pub entry: Option<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// The entry was created here, or moved here.
    Created,
    Written,
    Removed,
    MovedAway,
    /// The entry's mode, owner or times changed.
    Attributes,
}

/// Stops a watcher. A missing watcher is not an error.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unwatch {
    pub watcher: String,
}
call!(Unwatch, "/watchers/close" => ());
