//! Runs one command in a session: checks its syntax, runs it and builds its outcome.

use std::time::Instant;

use sandgate_link::{
    Refusal,
    calls::{Ending, Outcome, RunInSession},
};

use super::{
    Session,
    shell::{Shell, ShellExited},
    syntax::{self, QuickCheck},
};
use crate::{
    launcher::Launcher,
    output::{Output, OutputPipe},
    process::Tag,
    scratch::ScratchPath,
};

/// The values of `$?` after a timeout and after a syntax error. They match `timeout` and `sh -n`.
const TIMED_OUT: i32 = 124;
const SYNTAX_ERROR: i32 = 2;

pub(super) async fn run(
    launcher: &Launcher,
    session: &Session,
    slot: &mut Option<Shell>,
    call: &RunInSession,
) -> Result<Outcome, Refusal> {
    let (started, baseline, tag) = (Instant::now(), launcher.limits.baseline(), Tag::new());
    let mut shell = get_or_start_shell(slot, launcher, session).await?;
    let check = syntax::check_quickly(launcher, shell, &call.command).await?;
    let was_broken = matches!(check, QuickCheck::ShellIsBroken);
    if was_broken {
        *slot = None;
        shell = get_or_start_shell(slot, launcher, session).await?;
    }
    let syntax_error = match check {
        QuickCheck::Parses => None,
        _ => syntax::syntax_error(launcher, shell.dialect, call).await?,
    };
    let mut outcome = match syntax_error {
        Some(outcome) => {
            shell.status = SYNTAX_ERROR;
            outcome
        }
        None => run_checked(launcher, session, shell, call, tag).await?,
    };
    if outcome.shell_replaced {
        *slot = None;
    }
    outcome.ending = launcher.limits.classify_ending(outcome.ending, baseline)?;
    if outcome.shell_replaced && outcome.ending == Ending::OutOfMemory {
        // The kernel kills the largest process. If that was the shell, many smaller processes
        // filled the memory, so kill them too.
        tag.kill_all(None).await;
    }
    outcome.shell_replaced |= was_broken;
    outcome.duration = started.elapsed();
    Ok(outcome)
}

async fn get_or_start_shell<'a>(
    slot: &'a mut Option<Shell>,
    launcher: &Launcher,
    session: &Session,
) -> Result<&'a mut Shell, Refusal> {
    match slot {
        Some(shell) => Ok(shell),
        None => Ok(slot.insert(Shell::start(launcher, &session.options).await?)),
    }
}

async fn run_checked(
    launcher: &Launcher,
    session: &Session,
    shell: &mut Shell,
    call: &RunInSession,
    tag: Tag,
) -> Result<Outcome, Refusal> {
    // Each command gets new pipes, so that an earlier background job cannot write into its reply.
    let (stdout_path, stdout) = output_pipe(launcher, call.output_cap)?;
    let separate = (!call.merge_output).then(|| output_pipe(launcher, call.output_cap));
    let (stderr_path, stderr) = separate.transpose()?.unzip();
    let redirections = match &stderr_path {
        Some(stderr_path) => format!(">|{stdout_path} 2>|{stderr_path}"),
        None => format!(">|{stdout_path} 2>&1"),
    };
    let file = shell.prepare(launcher, &call.command, &redirections)?;

    let mut output = Output { stdout, stderr };
    let command = session.closed.run_until_cancelled(shell.source(&file, tag));
    let result = output.collect_while(launcher.clock.timeout(call.timeout, command)).await;
    let ending = match result {
        Some(Some(Ok(status))) => Ending::Exited(status),
        Some(Some(Err(ShellExited(ending)))) => ending,
        Some(None) => Ending::Signaled(libc::SIGHUP),
        None => Ending::Timeout,
    };
    // Take the output before any kill, because the shell would print a message about the kill.
    let mut outcome = output.into_outcome(ending, Default::default());
    match result {
        Some(Some(Ok(status))) => shell.status = status,
        Some(Some(Err(_))) => outcome.shell_replaced = true,
        Some(None) | None => {
            outcome.shell_replaced = !shell.interrupt(tag).await;
            shell.status = TIMED_OUT;
        }
    }
    Ok(outcome)
}

fn output_pipe(launcher: &Launcher, cap: usize) -> Result<(ScratchPath, OutputPipe), Refusal> {
    let (path, reader) = launcher.scratch.fifo()?;
    let output_pipe =
        OutputPipe::new(reader, cap).map_err(|error| Refusal::cannot("read the output", error))?;
    Ok((path, output_pipe))
}
