//! Runs a step, which is several actions in one round trip.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{
        Action, ActionOutcome, CallId, Execute, ReadFile, RunInSession, SessionOptions, Step,
        WriteFile,
    },
};

use crate::{
    dedup::{self, Deduplicator, Storable},
    execute,
    files::{self, Files},
    launcher::Launcher,
    random::random,
    session::{self, Sessions},
};

const ACTION_LIMIT: usize = 256;

type Results = Vec<Result<ActionOutcome, Refusal>>;

/// The parts of the agent that a step's actions use.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub files: &'static Files,
    pub launcher: &'static Launcher,
    pub dedup: &'static Deduplicator,
    pub sessions: &'static Sessions,
}

pub(crate) async fn step(context: Context, call: Step) -> Result<Results, Refusal> {
    if call.actions.len() > ACTION_LIMIT {
        let message = format!("a step can have {ACTION_LIMIT} actions at most");
        return Err(Refusal::invalid(message));
    }
    let fingerprint = dedup::fingerprint((&call.actions, &call.user));
    context
        .dedup
        .run_once(call.once, fingerprint, || Ok(async move { Ok(run(context, call).await) }))
        .await
}

async fn run(context: Context, call: Step) -> Results {
    let (mut budget_left, mut results) = (call.budget(), Vec::new());
    for action in call.actions {
        let output_cap = call.output_cap.min(budget_left / 2);
        let result = run_action(context, action, call.user.clone(), output_cap, budget_left).await;
        let succeeded = result.as_ref().is_ok_and(ActionOutcome::succeeded);
        budget_left = budget_left.saturating_sub(result.size());
        results.push(result);
        if !succeeded {
            break;
        }
    }
    results
}

async fn run_action(
    Context { files, launcher, dedup, sessions }: Context,
    action: Action,
    user: Option<String>,
    output_cap: usize,
    budget_left: usize,
) -> Result<ActionOutcome, Refusal> {
    // The step's own id already prevents repeats, so each action gets a random id.
    let id = (u128::from(random()) << 64 | u128::from(random())).to_ne_bytes();
    let once = CallId { id, chosen_by_caller: false, first_sent: None };
    match action {
        Action::Write { path, data } => {
            let content = stream::iter([Ok(data)]).boxed();
            Ok(ActionOutcome::Wrote(
                files::write(files, WriteFile { path, user }, content).await?.0.bytes,
            ))
        }
        Action::Execute { program, cwd, env, timeout } => {
            let call = Execute { once, program, cwd, env, user, stdin: None, timeout, output_cap };
            execute::execute(launcher, dedup, call).await.map(ActionOutcome::Ran)
        }
        Action::RunInSession { name, command, timeout } => {
            let open_with = Some(SessionOptions { user, ..Default::default() });
            let merge_output = false;
            let call =
                RunInSession { once, name, open_with, command, merge_output, timeout, output_cap };
            session::run(sessions, launcher, dedup, call).await.map(ActionOutcome::Ran)
        }
        Action::Read { path } => read(files, path, budget_left).await.map(ActionOutcome::Read),
    }
}

async fn read(files: &Files, path: String, budget_left: usize) -> Result<Bytes, Refusal> {
    let call = ReadFile { path: path.clone(), range: None };
    let (reading, content) = files::read(files, call, stream::empty().boxed()).await?;
    if reading.length > budget_left as u64 {
        let message = format!(
            "{path} has {} bytes, and this step has room for {budget_left}",
            reading.length
        );
        return Err(Refusal::new(RefusalKind::LimitReached, message));
    }
    let chunks = stream::iter(content).flatten().try_collect::<Vec<_>>().await;
    Ok(chunks.map_err(|error| Refusal::cannot(format!("read {path}"), error))?.concat().into())
}

impl Storable for ActionOutcome {
    fn size(&self) -> usize {
        match self {
            Self::Wrote(_) => 0,
            Self::Ran(outcome) => outcome.size(),
            Self::Read(content) => content.len(),
        }
    }
}
