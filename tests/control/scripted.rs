//! A backend in memory, whose operations a test can hold up or make fail.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use hyper::{Request, Response, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sandgate_backends::{
    Backend, BackendError, Capabilities, Connection, Created, Health, Launch, Machine, NewSnapshot,
    Progress, Saved, Source,
};
use sandgate_link::{
    calls::{Activity, Call, CollectBusyTime, Env, Hello, HelloReply, SaveVariables, Status},
    wire,
};
use sandgate_model::{Image, Keeps, Resources, SandboxId};
use tokio_util::sync::{CancellationToken, DropGuard};

type Result<T> = std::result::Result<T, BackendError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Create,
    Destroy,
    Pause,
    Halt,
    Resume,
    Snapshot,
    Commit,
}

enum Step {
    Fail(BackendError),
    Hold { reached: CancellationToken, released: CancellationToken },
}

/// Clones share their machines, as replicas share a cluster.
#[derive(Clone, Default)]
pub(crate) struct Scripted {
    state: Arc<Mutex<State>>,
    pub(crate) bound_to_node: bool,
}

#[derive(Default)]
struct State {
    machines: HashMap<SandboxId, Health>,
    snapshots: BTreeSet<String>,
    script: HashMap<Operation, VecDeque<Step>>,
    calls: Vec<(Operation, String)>,
}

/// Keeps one call waiting, before it takes effect, until this is dropped.
pub(crate) struct Held {
    reached: CancellationToken,
    _releases: DropGuard,
}

impl Held {
    pub(crate) async fn reached(&self) {
        self.reached.cancelled().await;
    }
}

impl Scripted {
    pub(crate) fn on_one_node() -> Self {
        Self { bound_to_node: true, ..Self::default() }
    }

    pub(crate) fn hold_next(&self, operation: Operation) -> Held {
        let (reached, released) = (CancellationToken::new(), CancellationToken::new());
        self.add(operation, Step::Hold { reached: reached.clone(), released: released.clone() });
        Held { reached, _releases: released.drop_guard() }
    }

    pub(crate) fn fail_next(&self, operation: Operation, error: BackendError) {
        self.add(operation, Step::Fail(error));
    }

    pub(crate) fn machines(&self) -> Vec<Health> {
        self.state.lock().unwrap().machines.values().cloned().collect()
    }

    pub(crate) fn snapshots(&self) -> usize {
        self.state.lock().unwrap().snapshots.len()
    }

    /// The machine or snapshot of each call of this kind so far.
    pub(crate) fn calls(&self, operation: Operation) -> Vec<String> {
        let calls = &self.state.lock().unwrap().calls;
        calls.iter().filter(|(kind, _)| *kind == operation).map(|(_, id)| id.clone()).collect()
    }

    fn add(&self, operation: Operation, step: Step) {
        self.state.lock().unwrap().script.entry(operation).or_default().push_back(step);
    }

    async fn follow_script(&self, operation: Operation, subject: &str) -> Result<()> {
        let step = {
            let mut state = self.state.lock().unwrap();
            state.calls.push((operation, subject.to_owned()));
            state.script.get_mut(&operation).and_then(VecDeque::pop_front)
        };
        match step {
            Some(Step::Fail(error)) => return Err(error),
            Some(Step::Hold { reached, released }) => {
                reached.cancel();
                released.cancelled().await;
            }
            None => tokio::task::yield_now().await,
        }
        Ok(())
    }

    async fn change(&self, operation: Operation, machine: &Machine, health: Health) -> Result<()> {
        self.follow_script(operation, machine.sandbox.as_str()).await?;
        let mut state = self.state.lock().unwrap();
        let found = state.machines.get_mut(&machine.sandbox);
        *found.ok_or_else(|| BackendError::permanent("there is no such machine"))? = health;
        Ok(())
    }
}

#[async_trait]
impl Backend for Scripted {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            bound_to_node: self.bound_to_node,
            pause: Some(Keeps::Processes),
            halt: Some(Keeps::Files),
            snapshot: Some(Keeps::Files),
            commit: true,
            ..Capabilities::default()
        }
    }

    fn allocate(&self, launch: &Launch) -> Result<Resources> {
        Ok(launch.spec.resources.clone())
    }

    async fn create(&self, launch: &Launch, _: &Progress) -> Result<Created> {
        self.follow_script(Operation::Create, launch.sandbox.as_str()).await?;
        self.state.lock().unwrap().machines.insert(launch.sandbox.clone(), Health::Running);
        Ok(Created::default())
    }

    async fn connect(&self, machine: &Machine) -> Result<Connection> {
        if self.inspect(machine).await? != Health::Running {
            return Err(BackendError::retryable("the machine does not run"));
        }
        let (gateway, agent) = tokio::io::duplex(64 << 10);
        let server = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(agent), service_fn(answer_as_agent)));
        Ok(Box::new(gateway))
    }

    async fn inspect(&self, machine: &Machine) -> Result<Health> {
        let machines = &self.state.lock().unwrap().machines;
        Ok(machines.get(&machine.sandbox).cloned().unwrap_or(Health::Gone))
    }

    async fn list(&self) -> Result<Vec<Machine>> {
        let machines = &self.state.lock().unwrap().machines;
        Ok(machines.keys().map(|id| Machine::with_id(id.clone())).collect())
    }

    async fn destroy(&self, machine: &Machine) -> Result<()> {
        self.follow_script(Operation::Destroy, machine.sandbox.as_str()).await?;
        self.state.lock().unwrap().machines.remove(&machine.sandbox);
        Ok(())
    }

    async fn pause(&self, machine: &Machine) -> Result<()> {
        self.change(Operation::Pause, machine, Health::Paused).await
    }

    async fn halt(&self, machine: &Machine) -> Result<()> {
        self.change(Operation::Halt, machine, Health::Paused).await
    }

    async fn resume(&self, machine: &Machine, _: Duration, _: &Progress) -> Result<()> {
        self.change(Operation::Resume, machine, Health::Running).await
    }

    async fn snapshot(&self, _: &Machine, NewSnapshot { id, .. }: &NewSnapshot) -> Result<Saved> {
        // Made first, so that a scripted failure leaves a part behind.
        self.state.lock().unwrap().snapshots.insert(id.to_string());
        self.follow_script(Operation::Snapshot, id.as_str()).await?;
        Ok(Saved { handle: format!("{id}:taken"), ..Saved::default() })
    }

    async fn delete_snapshot(&self, handle: &str) -> Result<()> {
        self.state.lock().unwrap().snapshots.remove(handle.trim_end_matches(":taken"));
        Ok(())
    }

    async fn commit(&self, snapshot: &Source, _: &Image) -> Result<()> {
        let Source::Snapshot(snapshot) = snapshot else { panic!("{snapshot:?}") };
        self.follow_script(Operation::Commit, snapshot).await?;
        let exists =
            self.state.lock().unwrap().snapshots.contains(snapshot.trim_end_matches(":taken"));
        exists.then_some(()).ok_or_else(|| BackendError::permanent("there is no such snapshot"))
    }
}

/// Answers the calls that the lifecycle makes.
async fn answer_as_agent(
    request: Request<Incoming>,
) -> std::result::Result<Response<wire::OutgoingBody>, Infallible> {
    Ok(Response::new(match request.uri().path() {
        Hello::PATH => {
            wire::encode(&HelloReply { version: wire::VERSION, boot_id: "1".into() }, None)
        }
        Status::PATH => wire::encode(&Activity { idle_for: Duration::ZERO }, None),
        CollectBusyTime::PATH => wire::encode(&Duration::ZERO, None),
        SaveVariables::PATH => wire::encode(&Env::new(), None),
        _ => wire::encode(&(), None),
    }))
}
