//! Commands outside any session.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use bytes::Bytes;
use sandgate_link::{
    Refusal,
    calls::{Ending, Env, Execute, Outcome, Program},
};
use tokio::{io::AsyncWriteExt, net::unix::pipe};

use crate::{
    agent::Agent,
    ledger,
    output::{self, Output, Tap},
    process::{self, Child, Spawn, SpawnError},
    scratch::ScratchPath,
};

/// Linux takes no single argument past 128 KiB.
const LONGEST_ARGUMENT: usize = 100 << 10;

pub(crate) async fn execute(agent: &'static Agent, call: Execute) -> Result<Outcome, Refusal> {
    let fingerprint =
        ledger::fingerprint((&call.program, &call.cwd, &call.env, &call.user, &call.stdin));
    ledger::once(agent, call.once, fingerprint, move || Ok(run(agent, call))).await
}

async fn run(agent: &Agent, call: Execute) -> Result<Outcome, Refusal> {
    let (started, baseline) = (Instant::now(), agent.limits.baseline());
    let failed = |error| Refusal::cannot("make the command's pipes", error);
    let (mut output, writers) = capture(call.output_cap).map_err(failed)?;
    let (stdin, feeding) = call.stdin.map(feed).transpose().map_err(failed)?.unzip();

    let stdio =
        [stdin.as_ref().map(AsFd::as_fd), Some(writers[0].as_fd()), Some(writers[1].as_fd())];
    let (cwd, user) = (call.cwd.as_deref(), call.user.as_deref());
    let (child, _script) = match start(agent, &call.program, cwd, &call.env, user, stdio) {
        Ok(started) => started,
        Err(SpawnError::Refused(refusal)) => return Err(refusal),
        Err(SpawnError::Command { status, mut message }) => {
            message.truncate(message.floor_char_boundary(8 << 10));
            let outcome = output.into_outcome(Ending::Exited(status), started.elapsed());
            return Ok(Outcome { stderr: (message + "\n").into(), ..outcome });
        }
    };
    drop((stdin, writers));

    let ending = output.during(wait(agent, &child, call.timeout)).await;
    drop(feeding);
    Ok(output.into_outcome(agent.limits.judge(ending, baseline)?, started.elapsed()))
}

/// Starts a caller's program. The file that holds a long script must be kept while it runs.
pub(crate) fn start(
    agent: &Agent,
    program: &Program,
    cwd: Option<&str>,
    env: &Env,
    user: Option<&str>,
    stdio: [Option<BorrowedFd>; 3],
) -> Result<(Child, Option<ScratchPath>), SpawnError> {
    let user = &*agent.account(user)?;
    let env = &agent.environment.for_command(user, env)?;
    let cwd = &agent.start_dir(cwd);
    let spawn = |program: &std::path::Path, argv: &[&str]| {
        agent.children.spawn(&Spawn { program, argv, env, cwd, user, stdio }, &agent.limits)
    };
    match program {
        Program::Argv(argv) => {
            let name = argv.first().ok_or_else(|| Refusal::invalid("the command is empty"))?;
            let argv: Vec<_> = argv.iter().map(String::as_str).collect();
            Ok((spawn(&process::find_program(name, env, cwd)?, &argv)?, None))
        }
        Program::Script(text) if text.len() <= LONGEST_ARGUMENT => {
            Ok((spawn(&process::find_shell("sh")?, &["sh", "-c", "--", text])?, None))
        }
        Program::Script(text) => {
            let file = agent.scratch.file(text, user)?;
            let source = format!(". {file}");
            Ok((spawn(&process::find_shell("sh")?, &["sh", "-c", &source])?, Some(file)))
        }
    }
}

/// Waits for a child, and at the timeout kills all that it started.
pub(crate) async fn wait(agent: &Agent, child: &Child, timeout: Option<Duration>) -> Ending {
    if let Some(ending) = agent.clock.within(timeout, child.wait()).await {
        return ending;
    }
    child.kill_all().await;
    // A process stuck in the kernel can't be killed, and must not hold up the reply.
    let _ = tokio::time::timeout(Duration::from_secs(1), child.wait()).await;
    Ending::Timeout
}

/// The output of a command to come, and the ends that it writes to.
pub(crate) fn capture(cap: usize) -> io::Result<(Output, [OwnedFd; 2])> {
    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (output::pipe()?, output::pipe()?);
    let output = Output { stdout: Tap::new(stdout, cap)?, stderr: Some(Tap::new(stderr, cap)?) };
    Ok((output, [stdout_writer, stderr_writer]))
}

/// A pipe to read `input` from, which is filled for as long as the guard is kept.
fn feed(input: Bytes) -> io::Result<(OwnedFd, impl Sized)> {
    let (mut writer, reader) = pipe::pipe()?;
    let reader = reader.into_blocking_fd()?;
    rustix::fs::fchmod(&reader, rustix::fs::Mode::from_raw_mode(0o644))?;
    let task = tokio::spawn(async move { writer.write_all(&input).await });
    Ok((reader, tokio_util::task::AbortOnDropHandle::new(task)))
}
