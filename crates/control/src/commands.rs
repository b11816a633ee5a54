//! Commands and shell sessions.

use std::time::Duration;

use bytes::Bytes;
use sandgate_link::{
    Refusal,
    calls::{
        Action, AwaitJob, Call, CloseSession, Done, Ending, Env, Execute, Once, OpenSession,
        Outcome, Program, RunInSession, SessionOptions, Step,
    },
};

use crate::{
    Error, Handle, Resend, Result, Upload,
    request::{check_env, digest},
};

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

impl SessionCommand {
    /// Changes the session's directory and variables first, and runs the command only if that worked.
    pub fn after_setting(self, cwd: Option<String>, env: &Env) -> Result<Self> {
        Ok(Self { command: Self::text_after_setting(self.command, cwd, env)?, ..self })
    }

    pub fn text_after_setting(command: String, cwd: Option<String>, env: &Env) -> Result<String> {
        if cwd.is_none() && env.is_empty() {
            return Ok(command);
        }
        let cd = cwd.map(|cwd| ("cd --", cwd));
        let exports = env.iter().map(|(name, value)| ("export", format!("{name}={value}")));
        let steps = cd.into_iter().chain(exports).chain([("eval", command)]);
        let steps = steps.map(|(builtin, word)| match shlex::try_quote(&word) {
            // A directory that cannot be entered is 126 outside a session too.
            Ok(word) if builtin == "cd --" => Ok(format!("{builtin} {word} || (exit 126)")),
            Ok(word) => Ok(format!("{builtin} {word}")),
            Err(cause) => Err(Error::invalid("command", cause)),
        });
        Ok(steps.collect::<Result<Vec<_>>>()?.join(" && "))
    }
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

    pub async fn run_in_session(&self, command: SessionCommand) -> Result<Outcome> {
        let call = RunInSession {
            once: self.once(command.idempotency_key.as_deref()),
            name: command.session,
            open_with: command.open_with,
            command: command.command,
            merge_output: command.merge_output,
            timeout: command.timeout,
            output_cap: self.output_cap(),
        };
        self.run("run_in_session", call, |call| &mut call.once).await
    }

    /// Gives a session's background job this long to end. It only saves time, so it cannot fail.
    pub async fn await_job(&self, pid: i32, patience: Duration) {
        let ended = self.send(AwaitJob { pid, patience }, Resend::Never, Upload::None);
        tokio::time::timeout(patience, ended).await.ok();
    }

    pub async fn close_session(&self, name: String) -> Result<()> {
        self.hang_up(&name).await?;
        self.call("close_session", CloseSession { name }, Resend::Freely).await
    }

    /// Gives a result for each action up to the first that failed.
    pub async fn step(
        &self,
        actions: Vec<Action>,
        user: Option<String>,
        idempotency_key: Option<&str>,
    ) -> Result<Vec<std::result::Result<Done, Refusal>>> {
        let call =
            Step { once: self.once(idempotency_key), actions, user, output_cap: self.output_cap() };
        self.call("step", call, Resend::WithId(|call| &mut call.once)).await
    }

    pub(crate) fn output_cap(&self) -> usize {
        self.settings().max_output.0 as usize
    }

    async fn run<C: Call<Reply = Outcome>>(
        &self,
        operation: &'static str,
        call: C,
        id: fn(&mut C) -> &mut Once,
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

    /// The id under which the agent runs something once. It is this sandbox's own, since a fork may
    /// remember the original's results.
    pub(crate) fn once(&self, idempotency_key: Option<&str>) -> Once {
        let id =
            idempotency_key.map_or_else(rand::random, |key| digest(&(&self.sandbox().id, key)));
        Once { id, chosen_by_caller: idempotency_key.is_some(), first_sent: None }
    }
}
