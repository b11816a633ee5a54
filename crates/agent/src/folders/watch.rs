//! Records the changes in a folder, for a caller that polls for them.

use std::{
    collections::{HashMap, VecDeque},
    ffi::OsStr,
    io::{self, ErrorKind},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};
use sandgate_archive::Walk;
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Change, ChangeKind, ReadChanges, Unwatch, Watch},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use super::{describe, invalid, locate};
use crate::{account::AccountNames, readiness, scratch::is_draft, workspace::Workspace};

const WATCHER_LIMIT: usize = 32;
/// At the limit on watchers, those that have not been read for this long are removed.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
const BACKLOG_LIMIT: usize = 50_000;
const CHANGES_PER_REPLY: usize = 1000;

const KINDS: [(ReadFlags, ChangeKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), ChangeKind::Created),
    (ReadFlags::MODIFY, ChangeKind::Written),
    (ReadFlags::DELETE, ChangeKind::Removed),
    (ReadFlags::MOVED_FROM, ChangeKind::MovedAway),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];

#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<String, Watcher>>);

struct Watcher {
    backlog: watch::Sender<Backlog>,
    last_read: Instant,
    _recording: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Backlog {
    changes: VecDeque<Change>,
    /// The number of changes before `changes`, all of which the caller has received.
    confirmed: u64,
    sent: u64,
    /// The reason why recording has stopped.
    failure: Option<Refusal>,
}

pub(crate) async fn watch(
    watchers: &Watchers,
    workspace: &Workspace,
    call: Watch,
) -> Result<(), Refusal> {
    let root = locate(workspace, &call.path);
    let failed = move |error| Refusal::cannot(format!("watch {}", call.path), error);
    let backlog = watch::Sender::default();
    let opened = Recorder::open(root, call.recursive, call.describe, backlog.clone()).await;
    let mut recorder = opened.map_err(&failed)?;

    let mut watchers = watchers.0.lock();
    if watchers.contains_key(&call.watcher) {
        return Ok(());
    }
    if watchers.len() == WATCHER_LIMIT {
        watchers.retain(|_, watcher| watcher.last_read.elapsed() < ABANDONED_AFTER);
    }
    if watchers.len() == WATCHER_LIMIT {
        let message = format!("the sandbox already has {WATCHER_LIMIT} watchers");
        return Err(Refusal::new(RefusalKind::LimitReached, message));
    }
    let _recording = AbortOnDropHandle::new(tokio::spawn(async move {
        let Err(error) = recorder.record().await;
        recorder.backlog.send_modify(|backlog| backlog.failure = Some(failed(error)));
    }));
    watchers.insert(call.watcher, Watcher { backlog, last_read: Instant::now(), _recording });
    Ok(())
}

pub(crate) async fn read_changes(
    watchers: &Watchers,
    call: ReadChanges,
) -> Result<Vec<Change>, Refusal> {
    let backlog = {
        let mut watchers = watchers.0.lock();
        let watcher = watchers.get_mut(&call.watcher).ok_or_else(|| {
            Refusal::new(RefusalKind::NotFound, format!("there is no watcher {}", call.watcher))
        })?;
        watcher.last_read = Instant::now();
        watcher.backlog.clone()
    };
    backlog.send_modify(|backlog| {
        let seen = call.seen.unwrap_or(backlog.sent).clamp(backlog.confirmed, backlog.sent);
        backlog.changes.drain(..(seen - backlog.confirmed) as usize);
        backlog.confirmed = seen;
    });
    let mut updates = backlog.subscribe();
    let news = updates.wait_for(|backlog| !backlog.changes.is_empty() || backlog.failure.is_some());
    drop(tokio::time::timeout(call.wait, news).await);

    let mut reply = Ok(Vec::new());
    backlog.send_modify(|backlog| {
        let changes: Vec<_> = backlog.changes.iter().take(CHANGES_PER_REPLY).cloned().collect();
        backlog.sent = backlog.confirmed + changes.len() as u64;
        reply = backlog.failure.clone().filter(|_| changes.is_empty()).map_or(Ok(changes), Err);
    });
    reply
}

pub(crate) async fn unwatch(watchers: &Watchers, call: Unwatch) -> Result<(), Refusal> {
    watchers.0.lock().remove(&call.watcher);
    Ok(())
}

struct Recorder {
    inotify: AsyncFd<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    /// This is set if each change should include a description of its entry.
    names: Option<AccountNames>,
    /// Whether the last event was the rename of a finished draft. If so, the next event names the
    /// file that the draft became.
    draft_moved: bool,
    /// The watched folders, by watch descriptor.
    folders: HashMap<i32, PathBuf>,
    backlog: watch::Sender<Backlog>,
}

impl Recorder {
    async fn open(
        root: PathBuf,
        recursive: bool,
        describe: bool,
        backlog: watch::Sender<Backlog>,
    ) -> io::Result<Self> {
        let inotify = readiness::register(inotify::init(CreateFlags::CLOEXEC)?)?;
        let (names, folders) = (describe.then(AccountNames::load), HashMap::new());
        let mut recorder = Self {
            inotify,
            root: root.clone(),
            recursive,
            names,
            draft_moved: false,
            folders,
            backlog,
        };
        recorder.add_watches(root, false).await?;
        Ok(recorder)
    }

    /// Watches a folder and, in recursive mode, its subfolders. If `is_new`, existing entries are
    /// reported as created, because they may have appeared before the watch began.
    async fn add_watches(&mut self, folder: PathBuf, is_new: bool) -> io::Result<()> {
        let events = KINDS.iter().fold(0, |all, (flags, _)| all | flags.bits());
        let flags = WatchFlags::from_bits_retain(events) | WatchFlags::ONLYDIR;
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            let descriptor = match inotify::add_watch(&self.inotify, &folder, flags) {
                Err(Errno::NOENT | Errno::NOTDIR) if folder != self.root => continue,
                Err(Errno::NOSPC) => return Err(invalid("it has too many folders for the kernel")),
                other => other?,
            };
            let content = self.recursive.then(|| Walk::new(&folder, 1).ok()).flatten();
            self.folders.insert(descriptor, folder);
            for (path, metadata) in content.into_iter().flatten().flatten() {
                if is_new {
                    self.push_change(&path, ChangeKind::Created)?;
                }
                pending.extend(metadata.is_dir().then_some(path));
                tokio::task::consume_budget().await;
            }
        }
        Ok(())
    }

    async fn record(&mut self) -> io::Result<std::convert::Infallible> {
        loop {
            let events = self.inotify.async_io(Interest::READABLE, read_events).await?;
            for (descriptor, flags, name) in events {
                self.handle(descriptor, flags, &name).await?;
            }
        }
    }

    async fn handle(&mut self, descriptor: i32, flags: ReadFlags, name: &Path) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(overflow_error());
        }
        if flags.contains(ReadFlags::IGNORED)
            && self.folders.remove(&descriptor).is_some_and(|folder| folder == self.root)
        {
            return Err(io::Error::new(ErrorKind::NotFound, "it was removed"));
        }
        // Skip an event without a name. It is about the folder itself, and the parent's watch
        // reports it too.
        let folder = self.folders.get(&descriptor).filter(|_| !name.as_os_str().is_empty());
        let kind = KINDS.into_iter().find(|(wanted, _)| flags.intersects(*wanted));
        let (Some(folder), Some((_, kind))) = (folder, kind) else { return Ok(()) };
        let path = folder.join(name);
        let draft_moved = is_draft(&path) && kind == ChangeKind::MovedAway;
        let was_draft = std::mem::replace(&mut self.draft_moved, draft_moved);
        self.push_change(&path, kind)?;
        match kind {
            ChangeKind::Created if was_draft && !flags.contains(ReadFlags::ISDIR) => {
                self.push_change(&path, ChangeKind::Written)?;
            }
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            ChangeKind::Created => self.add_watches(path, true).await?,
            ChangeKind::MovedAway => {
                for (descriptor, _) in self.folders.extract_if(|_, inner| inner.starts_with(&path))
                {
                    let _ = inotify::remove_watch(&self.inotify, descriptor);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn push_change(&self, path: &Path, kind: ChangeKind) -> io::Result<()> {
        if is_draft(path) {
            return Ok(());
        }
        if self.backlog.borrow().changes.len() == BACKLOG_LIMIT {
            return Err(overflow_error());
        }
        let is_there = !matches!(kind, ChangeKind::Removed | ChangeKind::MovedAway);
        let names = self.names.as_ref().filter(|_| is_there);
        let entry = names.and_then(|names| describe(path, names).ok());
        let path = path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy().into();
        self.backlog.send_modify(|backlog| backlog.changes.push_back(Change { path, kind, entry }));
        Ok(())
    }
}

fn read_events(inotify: &OwnedFd) -> io::Result<Vec<(i32, ReadFlags, PathBuf)>> {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let (mut reader, mut events) = (inotify::Reader::new(inotify, &mut buffer), Vec::new());
    while events.is_empty() || !reader.is_buffer_empty() {
        let event = reader.next()?;
        let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
        events.push((event.wd(), event.events(), name.into()));
    }
    Ok(events)
}

fn overflow_error() -> io::Error {
    invalid("it changed faster than the changes were read")
}
