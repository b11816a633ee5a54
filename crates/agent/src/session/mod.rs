//! Named shell sessions. A session outlives its shell: if the shell exits, the next command starts
//! a new shell.

mod protocol;
mod run;
mod shell;
mod syntax;

use std::{
    collections::HashMap,
    fs,
    io::{self, ErrorKind},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{AwaitJob, CloseSession, OpenSession, Outcome, RunInSession, SessionOptions},
};
use siphasher::sip::SipHasher13;
use tokio_util::sync::CancellationToken;

use self::shell::Shell;
use crate::{
    dedup::{self, Deduplicator},
    launcher::Launcher,
    state_dir::{StateDir, remove_entry},
};

const SESSION_LIMIT: usize = 512;
const MAX_DISPOSABLE: usize = 64;
const NAME_LIMIT: usize = 1024;

pub(crate) struct Sessions {
    entries: Mutex<HashMap<String, Entry>>,
    state_dir: StateDir,
}

struct Entry {
    session: Arc<Session>,
    opened_by_command: bool,
    last_used: Instant,
}

struct Session {
    options: SessionOptions,
    /// This lock is fair, so it also serves as the queue of commands.
    shell: tokio::sync::Mutex<Option<Shell>>,
    closed: CancellationToken,
}

pub(crate) async fn open(
    sessions: &Sessions,
    launcher: &Launcher,
    call: OpenSession,
) -> Result<(), Refusal> {
    if sessions.entries.lock().get(&call.name).is_some_and(|entry| !entry.opened_by_command) {
        return Ok(());
    }
    let (session, _) = sessions.insert(&call.name, call.options, false)?;
    let mut slot = session.shell.lock().await;
    let shell = Shell::start(launcher, &session.options).await;
    *slot = Some(shell.inspect_err(|_| sessions.forget(&call.name, &session))?);
    Ok(())
}

pub(crate) async fn run(
    sessions: &Sessions,
    launcher: &'static Launcher,
    dedup: &'static Deduplicator,
    call: RunInSession,
) -> Result<Outcome, Refusal> {
    if call.command.contains('\0') {
        return Err(Refusal::invalid("the command holds a NUL byte"));
    }
    let fingerprint = dedup::fingerprint((&call.name, &call.command));
    dedup
        .run_once(call.once, fingerprint, move || {
            let (session, was_lost) = match (sessions.touch(&call.name), &call.open_with) {
                (Some(session), _) => (session, false),
                (None, Some(options)) => sessions.insert(&call.name, options.clone(), true)?,
                (None, None) => return Err(missing(&call.name)),
            };
            Ok(async move {
                let mut slot = session.shell.lock().await;
                if session.closed.is_cancelled() {
                    return Err(missing(&call.name));
                }
                let mut outcome = run::run(launcher, &session, &mut slot, &call).await?;
                outcome.shell_replaced |= was_lost;
                Ok(outcome)
            })
        })
        .await
}

pub(crate) async fn close(sessions: &Sessions, call: CloseSession) -> Result<(), Refusal> {
    sessions.remove_marker(&call.name);
    let Some(Entry { session, .. }) = sessions.entries.lock().remove(&call.name) else {
        return Ok(());
    };
    session.closed.cancel();
    let shell = session.shell.lock().await.take();
    if let Some(shell) = shell {
        shell.hang_up().await;
    }
    Ok(())
}

/// The job is a child of the shell, not of the agent, so the agent has to poll for its end.
pub(crate) async fn await_job(call: AwaitJob) -> Result<(), Refusal> {
    let Some(pid) = Pid::from_raw(call.pid.max(0)) else { return Ok(()) };
    let began = Instant::now();
    while test_kill_process(pid) != Err(Errno::SRCH) && began.elapsed() < call.patience {
        tokio::time::sleep(Duration::from_millis(1).max(began.elapsed() / 10)).await;
    }
    Ok(())
}

/// Returns the file name of a session's marker. Later agents must compute the same name, so this
/// must never change: it is SipHash-1-3 with a zero key, over the name and the byte 0xff.
fn marker_name(session: &str) -> String {
    SipHasher13::new().hash(&[session.as_bytes(), &[0xff]].concat()).to_string()
}

fn missing(name: &str) -> Refusal {
    Refusal::new(RefusalKind::NotFound, format!("the session {name:?} does not exist"))
}

impl Sessions {
    pub(crate) fn new(state_dir: &StateDir) -> Self {
        Self { entries: Mutex::default(), state_dir: state_dir.clone() }
    }

    /// A marker is an empty file. It tells the next agent that a session of this name was open.
    fn marker_path(&self, name: &str) -> io::Result<PathBuf> {
        Ok(self.state_dir.subfolder("sessions")?.join(marker_name(name)))
    }

    /// Returns whether the marker already existed. Ignores errors, because a full or read-only disk
    /// must not stop sessions.
    fn create_marker(&self, name: &str) -> bool {
        let made = self.marker_path(name).map(fs::File::create_new);
        matches!(made, Ok(Err(error)) if error.kind() == ErrorKind::AlreadyExists)
    }

    fn remove_marker(&self, name: &str) {
        let _ = self.marker_path(name).and_then(|create_marker| remove_entry(&create_marker));
    }

    fn touch(&self, name: &str) -> Option<Arc<Session>> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(name)?;
        entry.last_used = Instant::now();
        Some(entry.session.clone())
    }

    /// Adds a session, and also returns whether a session of this name was open before. A session
    /// that is replaced finishes its queued commands, and its background jobs keep running.
    fn insert(
        &self,
        name: &str,
        options: SessionOptions,
        opened_by_command: bool,
    ) -> Result<(Arc<Session>, bool), Refusal> {
        if name.len() > NAME_LIMIT {
            return Err(Refusal::invalid(format!(
                "a session's name is at most {NAME_LIMIT} bytes"
            )));
        }
        let mut entries = self.entries.lock();
        while options.disposable
            && let Some(leaked) = session_to_evict(&entries)
        {
            entries.remove(&leaked);
        }
        if entries.len() >= SESSION_LIMIT && !entries.contains_key(name) {
            let message =
                format!("the sandbox already has {SESSION_LIMIT} sessions; close one first");
            return Err(Refusal::new(RefusalKind::LimitReached, message));
        }
        let was_open = !options.disposable && self.create_marker(name);
        let session =
            Arc::new(Session { options, shell: None.into(), closed: CancellationToken::new() });
        let entry =
            Entry { session: session.clone(), opened_by_command, last_used: Instant::now() };
        entries.insert(name.to_owned(), entry);
        Ok((session, was_open))
    }

    fn forget(&self, name: &str, session: &Arc<Session>) {
        let mut entries = self.entries.lock();
        if entries.get(name).is_some_and(|entry| Arc::ptr_eq(&entry.session, session)) {
            entries.remove(name);
            self.remove_marker(name);
        }
    }
}

/// At the limit on disposable sessions, returns the idle disposable session that was used least
/// recently.
fn session_to_evict(entries: &HashMap<String, Entry>) -> Option<String> {
    let disposable = entries.iter().filter(|(_, entry)| entry.session.options.disposable);
    if disposable.clone().count() < MAX_DISPOSABLE {
        return None;
    }
    let idle = disposable.filter(|(_, entry)| Arc::strong_count(&entry.session) == 1);
    idle.min_by_key(|(_, entry)| entry.last_used).map(|(name, _)| name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_keep_the_names_that_earlier_agents_gave_them() {
        assert_eq!(marker_name("default"), "5672283188265106657");
        assert_eq!(marker_name("a session named é"), "2376103343517471105");
    }
}
