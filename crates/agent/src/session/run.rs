//! One command in a session, from the check of its syntax to its outcome.

use std::time::Instant;

use sandgate_link::{
    Refusal,
    calls::{Ending, Outcome, RunInSession},
};

use super::{
    Session,
    shell::{Lost, Shell},
    syntax::{self, Quick},
};
use crate::{
    launcher::Launcher,
    output::{Output, Tap},
    process::Tag,
    scratch::ScratchPath,
};

/// What `$?` is after these, as it would be after `timeout` and after `sh -n`.
const TIMED_OUT: i32 = 124;
const UNPARSED: i32 = 2;

pub(super) async fn run(
    launcher: &Launcher,
    session: &Session,
    slot: &mut Option<Shell>,
    call: &RunInSession,
) -> Result<Outcome, Refusal> {
    let (started, baseline, tag) = (Instant::now(), launcher.limits.baseline(), Tag::new());
    let mut shell = shell_in(slot, launcher, session).await?;
    let check = syntax::check_quickly(launcher, shell, &call.command).await?;
    let was_broken = matches!(check, Quick::ShellIsBroken);
    if was_broken {
        *slot = None;
        shell = shell_in(slot, launcher, session).await?;
    }
    let complaint = match check {
        Quick::Parses => None,
        _ => syntax::complaint(launcher, shell.dialect, call).await?,
    };
    let mut outcome = match complaint {
        Some(outcome) => {
            shell.status = UNPARSED;
            outcome
        }
        None => run_checked(launcher, session, shell, call, tag).await?,
    };
    if outcome.shell_replaced {
        *slot = None;
    }
    outcome.ending = launcher.limits.judge(outcome.ending, baseline)?;
    if outcome.shell_replaced && outcome.ending == Ending::OutOfMemory {
        // The kernel takes the largest process, so what filled the memory is a crowd of smaller ones.
        tag.kill_all(None).await;
    }
    outcome.shell_replaced |= was_broken;
    outcome.duration = started.elapsed();
    Ok(outcome)
}

async fn shell_in<'a>(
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
    // Pipes of this command's own, so that no earlier background job can write into its reply.
    let (stdout_path, stdout) = tap(launcher, call.output_cap)?;
    let separate = (!call.merge_output).then(|| tap(launcher, call.output_cap));
    let (stderr_path, stderr) = separate.transpose()?.unzip();
    let redirections = match &stderr_path {
        Some(stderr_path) => format!(">|{stdout_path} 2>|{stderr_path}"),
        None => format!(">|{stdout_path} 2>&1"),
    };
    let file = shell.prepare(launcher, &call.command, &redirections)?;

    let mut output = Output { stdout, stderr };
    let command = session.closed.run_until_cancelled(shell.source(&file, tag));
    let result = output.during(launcher.clock.within(call.timeout, command)).await;
    let ending = match result {
        Some(Some(Ok(status))) => Ending::Exited(status),
        Some(Some(Err(Lost(ending)))) => ending,
        Some(None) => Ending::Signaled(libc::SIGHUP),
        None => Ending::Timeout,
    };
    // Taken before any kill, which the shell would remark on.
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

fn tap(launcher: &Launcher, cap: usize) -> Result<(ScratchPath, Tap), Refusal> {
    let (path, reader) = launcher.scratch.fifo()?;
    let tap = Tap::new(reader, cap).map_err(|error| Refusal::cannot("read the output", error))?;
    Ok((path, tap))
}
