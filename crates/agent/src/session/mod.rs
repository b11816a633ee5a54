//! Named shell sessions. A session outlives its shells: when one is lost, the next command starts another.

mod lines;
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
    launcher::Launcher,
    ledger::{self, Ledger},
    state_dir::{StateDir, remove_entry},
};

const SESSION_LIMIT: usize = 512;
const DISPOSABLE_KEPT: usize = 64;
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
    /// This lock is fair, so it is also the queue of commands.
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
    ledger: &'static Ledger,
    call: RunInSession,
) -> Result<Outcome, Refusal> {
    if call.command.contains('\0') {
        return Err(Refusal::invalid("the command holds a NUL byte"));
    }
    let fingerprint = ledger::fingerprint((&call.name, &call.command));
    ledger
        .once(call.once, fingerprint, move || {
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
    sessions.unmark(&call.name);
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

/// The job is its shell's child and not the agent's, so its end can only be polled for.
pub(crate) async fn await_job(call: AwaitJob) -> Result<(), Refusal> {
    let Some(pid) = Pid::from_raw(call.pid.max(0)) else { return Ok(()) };
    let began = Instant::now();
    while test_kill_process(pid) != Err(Errno::SRCH) && began.elapsed() < call.patience {
        tokio::time::sleep(Duration::from_millis(1).max(began.elapsed() / 10)).await;
    }
    Ok(())
}

/// The file name of a session's mark. Later agents must compute the same name, so this must never change:
/// it is SipHash-1-3 with a zero key, over the name and the byte 0xff.
fn mark_name(session: &str) -> String {
    SipHasher13::new().hash(&[session.as_bytes(), &[0xff]].concat()).to_string()
}

fn missing(name: &str) -> Refusal {
    Refusal::new(RefusalKind::NotFound, format!("the session {name:?} does not exist"))
}

impl Sessions {
    pub(crate) fn new(state_dir: &StateDir) -> Self {
        Self { entries: Mutex::default(), state_dir: state_dir.clone() }
    }

    /// A mark is an empty file. It tells the next agent that a session of this name was open.
    fn mark_of(&self, name: &str) -> io::Result<PathBuf> {
        Ok(self.state_dir.subfolder("sessions")?.join(mark_name(name)))
    }

    /// Returns whether the mark already existed. A full or read-only disk must not stop sessions.
    fn mark(&self, name: &str) -> bool {
        let made = self.mark_of(name).map(fs::File::create_new);
        matches!(made, Ok(Err(error)) if error.kind() == ErrorKind::AlreadyExists)
    }

    fn unmark(&self, name: &str) {
        let _ = self.mark_of(name).and_then(|mark| remove_entry(&mark));
    }

    fn touch(&self, name: &str) -> Option<Arc<Session>> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(name)?;
        entry.last_used = Instant::now();
        Some(entry.session.clone())
    }

    /// A session that this displaces finishes its queue and leaves its background jobs alive.
    /// Also says whether one of this name was open before.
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
            && let Some(leaked) = most_likely_leaked(&entries)
        {
            entries.remove(&leaked);
        }
        if entries.len() >= SESSION_LIMIT && !entries.contains_key(name) {
            let message =
                format!("the sandbox already has {SESSION_LIMIT} sessions; close one first");
            return Err(Refusal::new(RefusalKind::LimitReached, message));
        }
        let was_open = !options.disposable && self.mark(name);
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
            self.unmark(name);
        }
    }
}

/// The disposable session to close so that another fits, if one must go and one is idle.
fn most_likely_leaked(entries: &HashMap<String, Entry>) -> Option<String> {
    let disposable = entries.iter().filter(|(_, entry)| entry.session.options.disposable);
    if disposable.clone().count() < DISPOSABLE_KEPT {
        return None;
    }
    let idle = disposable.filter(|(_, entry)| Arc::strong_count(&entry.session) == 1);
    idle.min_by_key(|(_, entry)| entry.last_used).map(|(name, _)| name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_keep_the_names_that_earlier_agents_gave_them() {
        assert_eq!(mark_name("default"), "5672283188265106657");
        assert_eq!(mark_name("a session named é"), "2376103343517471105");
    }
}
