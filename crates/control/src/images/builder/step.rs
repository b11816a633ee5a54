//! Runs one step in an ordinary sandbox, which is admitted and billed like any other.

use std::sync::Arc;

use derive_new::new;
use sandgate_dockerfile::{Action as DockerfileAction, Run, Source, Work};
use sandgate_link::{
    Payload,
    calls::{CopyIn, Program, Sources, WriteFile},
};
use sandgate_model::{Login, SandboxId, lifecycle::LEASE};
use tokio_util::task::TaskTracker;

use super::{
    copy,
    job::{Action, Job},
    log::{Log, TIME_LIMIT, run_command},
};
use crate::{
    Result,
    auth::Caller,
    images::snapshots::{Made, Snapshots, WORKING_TIME},
    lifecycle::{Records, Starts, Stops},
    sandbox::{Command, Handle, Sandboxes, Upload},
    scheduler::StartRequest,
    settings::BuildSettings,
    tasks::Tasks,
};

const ROOT: &str = "0:0";
/// No snapshot includes this folder.
const SCRIPT_PATH: &str = "/dev/shm/.sandgate-script";

#[derive(new)]
pub(crate) struct StepRunner {
    records: Arc<Records>,
    starts: Arc<Starts>,
    stops: Arc<Stops>,
    sandboxes: Arc<Sandboxes>,
    snapshots: Arc<Snapshots>,
    settings: Arc<BuildSettings>,
    tasks: Tasks,
}

/// Stops its sandbox when it is dropped.
pub(super) struct StepSandbox {
    id: SandboxId,
    caller: Caller,
    stops: Arc<Stops>,
    tasks: Tasks,
    background: TaskTracker,
}

impl StepRunner {
    /// `starts` has a start for each of the work's inputs. Returns the sandbox with the step's result.
    pub(super) async fn run(
        &self,
        job: &Job,
        work: &Work<Action>,
        starts: &[StartRequest],
        log: &Log,
    ) -> Result<(StepSandbox, Login)> {
        let mut copied = None;
        if let (Some(Action::Dockerfile(DockerfileAction::Copy(it), _)), [_, from]) =
            (work.actions.last(), starts)
            && let Source::Patterns(patterns) = &it.source
        {
            let (_sandbox, handle) = self.start(job, from, log).await?;
            copied = Some(copy::from_sandbox(&handle, patterns, self.settings.max_context).await?);
        }
        let ((sandbox, handle), mut login) =
            (self.start(job, &starts[0], log).await?, Login::default());
        for action in &work.actions {
            match action {
                Action::Recipe(part) => login = part.run(&handle, log).await?,
                Action::Dockerfile(DockerfileAction::MakeFolder(path), _) => {
                    handle.make_folder(path.clone(), Some(ROOT.into())).await?;
                }
                Action::Dockerfile(DockerfileAction::Run(it), _) => {
                    run(&handle, it.clone(), log).await?
                }
                Action::Dockerfile(DockerfileAction::Copy(it), context) => {
                    let files = match &it.source {
                        Source::Context(selection) => Some(copy::from_context(selection, context)),
                        Source::Patterns(_) => copied.take(),
                    };
                    copy_in(&handle, it, files).await?;
                }
                Action::Dockerfile(DockerfileAction::Configure(_), _) => {
                    unreachable!("it needs no sandbox")
                }
            }
        }
        Ok((sandbox, login))
    }

    pub(super) async fn save(&self, sandbox: StepSandbox) -> Result<Made> {
        let (caller, id) = (&sandbox.caller, &sandbox.id);
        let (record, handle) =
            (self.records.running(caller, id).await?, self.sandboxes.handle(caller, id).await?);
        let stay_busy = async {
            loop {
                tokio::time::sleep(LEASE).await;
                handle.touch().await.ok();
            }
        };
        tokio::select! { made = self.snapshots.make(&record, WORKING_TIME) => made, never = stay_busy => never }
    }

    async fn start(
        &self,
        job: &Job,
        request: &StartRequest,
        log: &Log,
    ) -> Result<(StepSandbox, Handle)> {
        // The id is chosen here, so that the sandbox is stopped even if this is cancelled.
        let (id, caller) = (SandboxId::random(), &job.caller);
        let (stops, tasks, background) =
            (self.stops.clone(), self.tasks.clone(), job.background.clone());
        let sandbox =
            StepSandbox { id: id.clone(), caller: caller.clone(), stops, tasks, background };
        let request = StartRequest {
            id: Some(id.clone()),
            startup_timeout: Some(TIME_LIMIT),
            // If the gateway dies, this ends the sandbox.
            idle_timeout: Some(3 * LEASE),
            ..request.clone()
        };
        self.starts.start(caller, request).await?;
        if let Some(start) = self.records.pending_start(caller, &id) {
            tokio::select! {
                running = self.records.running(caller, &id) => drop(running?),
                never = log.follow(&start.progress) => match never {},
            }
        }
        Ok((sandbox, self.sandboxes.handle(caller, &id).await?))
    }
}

impl Drop for StepSandbox {
    fn drop(&mut self) {
        let (stops, caller, id) = (self.stops.clone(), self.caller.clone(), self.id.clone());
        self.tasks.spawn(
            self.background.track_future(async move { stops.stop(&caller, &id).await.is_ok() }),
        );
    }
}

async fn run(
    handle: &Handle,
    Run { mut argv, script, env, user, folder, folders }: Run,
    log: &Log,
) -> Result<()> {
    for (path, owner) in folders {
        handle.make_folder(path, Some(owner)).await?;
    }
    if let Some(script) = script {
        let write = WriteFile { path: SCRIPT_PATH.into(), user: Some(user.clone()) };
        handle.write_file(write, Upload::Whole(script.into())).await?;
        argv.push(SCRIPT_PATH.into());
    }
    let command =
        Command { cwd: Some(folder), env, user: Some(user), ..Command::new(Program::Argv(argv)) };
    run_command(handle, command, log).await
}

async fn copy_in(
    handle: &Handle,
    copy: &sandgate_dockerfile::Copy,
    files: Option<(Sources, Payload)>,
) -> Result<()> {
    let Some((sources, archive)) = files.filter(|(sources, _)| sources.count > 0) else {
        return Ok(());
    };
    let (destination, owner) = (copy.destination.clone(), copy.owner.clone());
    handle.copy_in(CopyIn { sources, destination, owner, mode: copy.mode }, archive).await
}
