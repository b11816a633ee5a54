//! Remembers commands by id, so that one sent twice runs once.

use std::{
    any::{Any, TypeId},
    collections::{HashMap, HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::FileExt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{self, Once, Outcome},
};
use tokio::{sync::oneshot, time::Instant};

use crate::{buffers, clock::Clock, state_dir::StateDir};

/// Running or queued.
const COMMANDS_AT_ONCE: usize = 2048;
/// Of each kind: ids that callers chose, and ids that the gateway chose.
const IDS_KEPT: usize = 4096;
/// At most, since the sandbox's memory pays for this. The latest result is kept whatever its size.
const OUTPUT_KEPT: usize = 16 << 20;
/// Allows for the time that a repeat spent on its way here.
const TRANSIT: Duration = Duration::from_secs(5);

/// Lists the ids that callers chose, so that the next agent does not run those commands again.
const FILE: &str = "commands";

type Id = [u8; 16];
type Verdict = Result<Arc<dyn Kept>, Refusal>;

/// A result that the ledger can keep.
pub(crate) trait Kept: Any + Send + Sync {
    /// The bytes of output that it holds.
    fn size(&self) -> usize {
        0
    }
}

impl Kept for () {}
impl Kept for bool {}
impl Kept for String {}
impl Kept for calls::Entry {}

impl Kept for Outcome {
    fn size(&self) -> usize {
        self.stdout.len() + self.stderr.len()
    }
}

impl<T: Kept> Kept for Result<T, Refusal> {
    fn size(&self) -> usize {
        self.as_ref().map_or(0, T::size)
    }
}

impl<T: Kept> Kept for Vec<T> {
    fn size(&self) -> usize {
        self.iter().map(T::size).sum()
    }
}

/// The value may differ between builds, so it must never be saved or sent.
pub(crate) fn fingerprint(command: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    command.hash(&mut hasher);
    hasher.finish()
}

pub(crate) struct Ledger {
    book: Mutex<Book>,
    clock: &'static Clock,
    state_dir: StateDir,
    from_earlier_agents: HashSet<Id>,
}

impl Ledger {
    pub(crate) fn open(state_dir: &StateDir, clock: &'static Clock) -> Self {
        let from_earlier_agents = read_latest_ids(state_dir).unwrap_or_default();
        Self { book: Mutex::default(), clock, state_dir: state_dir.clone(), from_earlier_agents }
    }

    /// Runs what `begin` returns, unless the id is known. It goes on if this future is dropped.
    ///
    /// A refusal means that nothing ran, so the id stays free. A withheld result is kept like any other.
    pub(crate) async fn once<T: Kept + Clone, F>(
        &'static self,
        once: Once,
        fingerprint: u64,
        begin: impl FnOnce() -> Result<F, Refusal>,
    ) -> Result<T, Refusal>
    where
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        let fingerprint = self::fingerprint((fingerprint, TypeId::of::<T>()));
        let (waiter, verdict) = oneshot::channel();
        if self.from_earlier_agents.contains(&once.id) {
            let message = "the command may have run, but the sandbox's agent has restarted since";
            return Err(Refusal::new(RefusalKind::OutcomeUnknown, message));
        }
        if self.book.lock().admit(once, fingerprint, waiter)? {
            if once.chosen_by_caller {
                self.list(&once.id);
            }
            let (command, busy) = (begin(), self.clock.busy());
            tokio::spawn(async move {
                let verdict = async { command?.await }.await;
                self.book.lock().settle(once, verdict.map(|result| Arc::new(result) as _));
                drop(busy);
            });
        }
        let result: Arc<dyn Any> = verdict.await.expect("every admitted command is settled")?;
        Ok(result.downcast_ref::<T>().expect("the fingerprint covers the type").clone())
    }

    /// A full or read-only disk must not stop commands, so the list is kept only where it can be.
    fn list(&self, id: &Id) {
        let _ = self.state_dir.append(FILE, id);
    }
}

/// Reads only the end of the file, which can be of any size.
fn read_latest_ids(state_dir: &StateDir) -> io::Result<HashSet<Id>> {
    const ID_BYTES: u64 = size_of::<Id>() as u64;
    let file = state_dir.open(FILE)?;
    let total = file.metadata()?.len() / ID_BYTES;
    let count = total.min(IDS_KEPT as u64);
    let mut ids = vec![Id::default(); count as usize];
    file.read_exact_at(ids.as_flattened_mut(), (total - count) * ID_BYTES)?;
    Ok(ids.into_iter().collect())
}

#[derive(Default)]
struct Book {
    entries: HashMap<Id, Entry>,
    running: usize,
    /// Oldest first. Callers' ids are apart, so that other traffic does not push them out.
    finished: [VecDeque<Id>; 2],
    /// Those of `finished` that still hold output.
    holding: [VecDeque<Id>; 2],
    held_bytes: usize,
    latest_forgotten_arrival: Option<Instant>,
}

struct Entry {
    fingerprint: u64,
    arrived: Instant,
    state: State,
}

enum State {
    Running(Vec<oneshot::Sender<Verdict>>),
    Finished(Verdict),
    Expired,
}

impl Book {
    /// Sees to it that `waiter` gets the verdict, and says whether the command has yet to be started.
    fn admit(
        &mut self,
        once: Once,
        fingerprint: u64,
        waiter: oneshot::Sender<Verdict>,
    ) -> Result<bool, Refusal> {
        let expired = || {
            let message = "the command may have run, but its result is no longer kept";
            Refusal::new(RefusalKind::OutcomeUnknown, message)
        };
        if let Some(entry) = self.entries.get_mut(&once.id) {
            if entry.fingerprint != fingerprint {
                let message = "this idempotency key was already used for a different command";
                return Err(Refusal::new(RefusalKind::Conflict, message));
            }
            match &mut entry.state {
                State::Running(waiters) => {
                    waiters.retain(|waiter| !waiter.is_closed());
                    waiters.push(waiter);
                }
                State::Finished(verdict) => drop(waiter.send(verdict.clone())),
                State::Expired => return Err(expired()),
            }
            return Ok(false);
        }
        if let (Some(age), Some(forgotten)) = (once.first_sent, self.latest_forgotten_arrival)
            && forgotten.elapsed() <= age.saturating_add(TRANSIT)
        {
            return Err(expired());
        }
        if self.running == COMMANDS_AT_ONCE {
            let message = format!("the sandbox already has {COMMANDS_AT_ONCE} commands under way");
            return Err(Refusal::new(RefusalKind::LimitReached, message));
        }
        self.running += 1;
        let state = State::Running(vec![waiter]);
        self.entries.insert(once.id, Entry { fingerprint, arrived: Instant::now(), state });
        Ok(true)
    }

    fn settle(&mut self, once: Once, verdict: Verdict) {
        self.running -= 1;
        let Some(mut entry) = self.entries.remove(&once.id) else { return };
        if let State::Running(waiters) = entry.state {
            waiters.into_iter().for_each(|waiter| drop(waiter.send(verdict.clone())));
        }
        let size = match &verdict {
            Ok(outcome) => outcome.size(),
            Err(refusal) if refusal.kind == RefusalKind::MachineShortage => 0,
            Err(_) => return,
        };
        let kind = usize::from(once.chosen_by_caller);
        self.make_room(kind);
        if size > 0 {
            self.held_bytes += size;
            self.holding[kind].push_back(once.id);
        }
        self.finished[kind].push_back(once.id);
        entry.state = State::Finished(verdict);
        self.entries.insert(once.id, entry);
    }

    fn make_room(&mut self, kind: usize) {
        if self.finished[kind].len() == IDS_KEPT
            && let Some(id) = self.finished[kind].pop_front()
        {
            self.holding[kind].pop_front_if(|oldest| *oldest == id);
            self.expire(id);
            let arrived = self.entries.remove(&id).map(|entry| entry.arrived);
            self.latest_forgotten_arrival = self.latest_forgotten_arrival.max(arrived);
        }
        while self.held_bytes > buffers::COMMANDS.for_ended(OUTPUT_KEPT)
            && let Some(id) = self.holding.iter_mut().find_map(VecDeque::pop_front)
        {
            self.expire(id);
        }
    }

    fn expire(&mut self, id: Id) {
        if let Some(entry) = self.entries.get_mut(&id)
            && let State::Finished(Ok(outcome)) =
                std::mem::replace(&mut entry.state, State::Expired)
        {
            self.held_bytes -= outcome.size();
        }
    }
}
