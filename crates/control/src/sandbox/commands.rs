//! Commands and shell sessions.

use std::time::Duration;

use bytes::Bytes;
use sandgate_link::{
    Refusal,
    calls::{
        Action, ActionOutcome, AwaitJob, Call, CallId, CloseSession, Ending, Env, Execute,
        OpenSession, Outcome, Program, RunInSession, Selector, SessionOptions, SignalProcess, Step,
    },
};

use super::handle::{Handle, Resend, Upload};
use crate::{Result, settings::check_env};

const SIGKILL: i32 = 9;

/// One command outside any session.
pub struct Command {
    pub program: Program,
    pub cwd: Option<String>,
    pub env: Env,
    pub user: Option<String>,
    pub stdin: Option<Bytes>,
    pub timeout: Option<Duration>,
    /// A repeat with the same key gives the first run's result.
    pub idempotency_key: Option<String>,
}

impl Command {
    /// With every option at its default.
    pub fn new(program: Program) -> Self {
        let (cwd, env, user, stdin, timeout, idempotency_key) = Default::default();
        Self { program, cwd, env, user, stdin, timeout, idempotency_key }
    }
}

#[derive(Clone)]
pub struct SessionCommand {
    pub session: String,
    /// Opens the session with these options if it is missing.
    pub open_with: Option<SessionOptions>,
    pub command: String,
    pub merge_output: bool,
    pub timeout: Option<Duration>,
    pub idempotency_key: Option<String>,
}

impl Handle {
    pub async fn execute(&self, command: Command) -> Result<Outcome> {
        let Command { program, cwd, env, user, stdin, timeout, idempotency_key } = command;
        check_env(&env)?;
        let (once, output_cap) = (self.once(idempotency_key.as_deref()), self.output_cap());
        let call = Execute { once, program, cwd, env, user, stdin, timeout, output_cap };
        self.run("execute", call, |call| &mut call.once).await
    }

    pub async fn open_session(&self, name: String, options: SessionOptions) -> Result<()> {
        check_env(&options.env)?;
        self.call("create_session", OpenSession { name, options }, Resend::Freely).await
    }

    pub async fn run_in_session(&self, asked: SessionCommand) -> Result<Outcome> {
        let SessionCommand { session: name, open_with, command, merge_output, timeout, .. } = asked;
        let (once, output_cap) = (self.once(asked.idempotency_key.as_deref()), self.output_cap());
        let call =
            RunInSession { once, name, open_with, command, merge_output, timeout, output_cap };
        self.run("run_in_session", call, |call| &mut call.once).await
    }

    /// Waits up to `patience` for a session's background job to end. Failures are ignored.
    pub async fn await_job(&self, pid: i32, patience: Duration) {
        let ended = self.send(AwaitJob { pid, patience }, Resend::Never, Upload::None);
        tokio::time::timeout(patience, ended).await.ok();
    }

    /// A background process with this tag belongs to the session, and is killed when that is closed.
    pub fn session_tag(session: &str) -> String {
        format!("session:{session}")
    }

    pub async fn close_session(&self, name: String) -> Result<()> {
        let process = Selector::Tag(Self::session_tag(&name));
        self.send_if_found(SignalProcess { once: self.once(None), process, signal: SIGKILL })
            .await?;
        self.call("close_session", CloseSession { name }, Resend::Freely).await
    }

    /// Gives a result for each action up to the first that failed.
    pub async fn step(
        &self,
        actions: Vec<Action>,
        user: Option<String>,
        idempotency_key: Option<&str>,
    ) -> Result<Vec<std::result::Result<ActionOutcome, Refusal>>> {
        let call =
            Step { once: self.once(idempotency_key), actions, user, output_cap: self.output_cap() };
        self.call("step", call, Resend::WithId(|call| &mut call.once)).await
    }

    async fn run<C: Call<Reply = Outcome>>(
        &self,
        operation: &'static str,
        call: C,
        id: fn(&mut C) -> &mut CallId,
    ) -> Result<Outcome> {
        let mut timer = self.timer(operation);
        let sent = self.send(call, Resend::WithId(id), Upload::None).await;
        timer.observe(&sent);
        let (outcome, _) = sent?;
        timer.bytes().add(outcome.stdout.len() + outcome.stderr.len());
        match outcome.ending {
            Ending::Timeout => timer.fail("timeout"),
            Ending::OutOfMemory => timer.fail("out_of_memory"),
            Ending::OutOfDisk => timer.fail("out_of_disk"),
            _ => {}
        }
        Ok(outcome)
    }
}
