//! Deduplicates commands by id: a command that is sent twice runs once, and both calls get its
//! result.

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
    calls::{self, CallId, Outcome},
};
use tokio::{sync::oneshot, time::Instant};

use crate::{buffers, clock::Clock, state_dir::StateDir};

/// This counts both running and queued commands.
const MAX_COMMANDS_IN_FLIGHT: usize = 2048;
/// This applies separately to ids that callers chose and to ids that the gateway chose.
const MAX_IDS: usize = 4096;
/// Stored output counts against the sandbox's memory. The latest result is kept even if it is
/// larger.
const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// Allows for the time that a repeated call spent in transit.
const TRANSIT_MARGIN: Duration = Duration::from_secs(5);

/// Lists the ids that callers chose, so that the next agent does not run those commands again.
const FILE: &str = "commands";

type Id = [u8; 16];
type StoredResult = Result<Arc<dyn Storable>, Refusal>;

/// A result that can be stored for repeated calls.
pub(crate) trait Storable: Any + Send + Sync {
    /// Returns how many bytes of output the result holds.
    fn size(&self) -> usize {
        0
    }
}

impl Storable for () {}
impl Storable for bool {}
impl Storable for String {}
impl Storable for calls::Entry {}

impl Storable for Outcome {
    fn size(&self) -> usize {
        self.stdout.len() + self.stderr.len()
    }
}

impl<T: Storable> Storable for Result<T, Refusal> {
    fn size(&self) -> usize {
        self.as_ref().map_or(0, T::size)
    }
}

impl<T: Storable> Storable for Vec<T> {
    fn size(&self) -> usize {
        self.iter().map(T::size).sum()
    }
}

/// Hashes a command, to detect an id that is reused for a different command. The value may differ
/// between builds, so it must never be saved or sent.
pub(crate) fn fingerprint(command: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    command.hash(&mut hasher);
    hasher.finish()
}

pub(crate) struct Deduplicator {
    table: Mutex<CommandTable>,
    clock: &'static Clock,
    state_dir: StateDir,
    earlier_agents_ids: HashSet<Id>,
}

impl Deduplicator {
    pub(crate) fn open(state_dir: &StateDir, clock: &'static Clock) -> Self {
        let earlier_agents_ids = read_latest_ids(state_dir).unwrap_or_default();
        Self { table: Mutex::default(), clock, state_dir: state_dir.clone(), earlier_agents_ids }
    }

    /// Runs the future that `begin` returns, or waits for the earlier run's result if the id is
    /// known. The command keeps running if the caller drops this future.
    ///
    /// A refusal means that nothing ran, so the id can be used again. The exception is a result
    /// withheld for a machine shortage, which is stored like any other result.
    pub(crate) async fn run_once<T: Storable + Clone, F>(
        &'static self,
        once: CallId,
        fingerprint: u64,
        begin: impl FnOnce() -> Result<F, Refusal>,
    ) -> Result<T, Refusal>
    where
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        let fingerprint = self::fingerprint((fingerprint, TypeId::of::<T>()));
        let (waiter, stored) = oneshot::channel();
        if self.earlier_agents_ids.contains(&once.id) {
            let message = "the command may have run, but the sandbox's agent has restarted since";
            return Err(Refusal::new(RefusalKind::OutcomeUnknown, message));
        }
        if self.table.lock().register(once, fingerprint, waiter)? {
            if once.chosen_by_caller {
                self.save_id(&once.id);
            }
            let (command, busy) = (begin(), self.clock.busy());
            tokio::spawn(async move {
                let stored = async { command?.await }.await;
                self.table.lock().complete(once, stored.map(|result| Arc::new(result) as _));
                drop(busy);
            });
        }
        let result: Arc<dyn Any> = stored.await.expect("every registered command is completed")?;
        Ok(result.downcast_ref::<T>().expect("the fingerprint covers the type").clone())
    }

    /// Ignores errors, because a full or read-only disk must not stop commands.
    fn save_id(&self, id: &Id) {
        let _ = self.state_dir.append(FILE, id);
    }
}

/// Reads only the end of the file, which can be of any size.
fn read_latest_ids(state_dir: &StateDir) -> io::Result<HashSet<Id>> {
    const ID_BYTES: u64 = size_of::<Id>() as u64;
    let file = state_dir.open(FILE)?;
    let total = file.metadata()?.len() / ID_BYTES;
    let count = total.min(MAX_IDS as u64);
    let mut ids = vec![Id::default(); count as usize];
    file.read_exact_at(ids.as_flattened_mut(), (total - count) * ID_BYTES)?;
    Ok(ids.into_iter().collect())
}

#[derive(Default)]
struct CommandTable {
    entries: HashMap<Id, Entry>,
    running: usize,
    /// The ids of finished commands, oldest first. The second queue holds the ids that callers
    /// chose, so that other traffic does not evict them.
    finished: [VecDeque<Id>; 2],
    /// The ids in `finished` whose results still hold output.
    with_output: [VecDeque<Id>; 2],
    held_bytes: usize,
    latest_forgotten_arrival: Option<Instant>,
}

struct Entry {
    fingerprint: u64,
    arrived: Instant,
    state: State,
}

enum State {
    Running(Vec<oneshot::Sender<StoredResult>>),
    Finished(StoredResult),
    Expired,
}

impl CommandTable {
    /// Arranges for `waiter` to receive the result. Returns true if the caller must start the
    /// command.
    fn register(
        &mut self,
        once: CallId,
        fingerprint: u64,
        waiter: oneshot::Sender<StoredResult>,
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
                State::Finished(stored) => drop(waiter.send(stored.clone())),
                State::Expired => return Err(expired()),
            }
            return Ok(false);
        }
        if let (Some(age), Some(forgotten)) = (once.first_sent, self.latest_forgotten_arrival)
            && forgotten.elapsed() <= age.saturating_add(TRANSIT_MARGIN)
        {
            return Err(expired());
        }
        if self.running == MAX_COMMANDS_IN_FLIGHT {
            let message =
                format!("the sandbox already has {MAX_COMMANDS_IN_FLIGHT} commands under way");
            return Err(Refusal::new(RefusalKind::LimitReached, message));
        }
        self.running += 1;
        let state = State::Running(vec![waiter]);
        self.entries.insert(once.id, Entry { fingerprint, arrived: Instant::now(), state });
        Ok(true)
    }

    fn complete(&mut self, once: CallId, stored: StoredResult) {
        self.running -= 1;
        let Some(mut entry) = self.entries.remove(&once.id) else { return };
        if let State::Running(waiters) = entry.state {
            waiters.into_iter().for_each(|waiter| drop(waiter.send(stored.clone())));
        }
        let size = match &stored {
            Ok(outcome) => outcome.size(),
            Err(refusal) if refusal.kind == RefusalKind::MachineShortage => 0,
            Err(_) => return,
        };
        let kind = usize::from(once.chosen_by_caller);
        self.evict(kind);
        if size > 0 {
            self.held_bytes += size;
            self.with_output[kind].push_back(once.id);
        }
        self.finished[kind].push_back(once.id);
        entry.state = State::Finished(stored);
        self.entries.insert(once.id, entry);
    }

    fn evict(&mut self, kind: usize) {
        if self.finished[kind].len() == MAX_IDS
            && let Some(id) = self.finished[kind].pop_front()
        {
            self.with_output[kind].pop_front_if(|oldest| *oldest == id);
            self.expire(id);
            let arrived = self.entries.remove(&id).map(|entry| entry.arrived);
            self.latest_forgotten_arrival = self.latest_forgotten_arrival.max(arrived);
        }
        while self.held_bytes > buffers::COMMANDS.limit_for_finished(MAX_OUTPUT_BYTES)
            && let Some(id) = self.with_output.iter_mut().find_map(VecDeque::pop_front)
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
