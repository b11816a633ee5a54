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
    agent::Agent,
    output::{Output, Tap},
    process::Tag,
    scratch::ScratchPath,
};

/// What `$?` is after these, as it would be after `timeout` and after `sh -n`.
const TIMED_OUT: i32 = 124;
const UNPARSED: i32 = 2;

pub(super) async fn run(
    agent: &Agent,
    session: &Session,
    slot: &mut Option<Shell>,
    call: &RunInSession,
) -> Result<Outcome, Refusal> {
    let (started, baseline, tag) = (Instant::now(), agent.limits.baseline(), Tag::new());
    let mut shell = shell_in(slot, agent, session).await?;
    let check = syntax::check_quickly(agent, shell, &call.command).await?;
    let was_broken = matches!(check, Quick::ShellIsBroken);
    if was_broken {
        *slot = None;
        shell = shell_in(slot, agent, session).await?;
    }
    let complaint = match check {
        Quick::Parses => None,
        _ => syntax::complaint(agent, shell.dialect, call).await?,
    };
    let mut outcome = match complaint {
        Some(outcome) => {
            shell.status = UNPARSED;
            outcome
        }
        None => run_checked(agent, session, shell, call, tag).await?,
    };
    if outcome.shell_replaced {
        *slot = None;
    }
    outcome.ending = agent.limits.judge(outcome.ending, baseline)?;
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
    agent: &Agent,
    session: &Session,
) -> Result<&'a mut Shell, Refusal> {
    match slot {
        Some(shell) => Ok(shell),
        None => Ok(slot.insert(Shell::start(agent, &session.options).await?)),
    }
}

async fn run_checked(
    agent: &Agent,
    session: &Session,
    shell: &mut Shell,
    call: &RunInSession,
    tag: Tag,
) -> Result<Outcome, Refusal> {
    // Pipes of this command's own, so that no earlier background job can write into its reply.
    let (stdout_path, stdout) = tap(agent, call.output_cap)?;
    let separate = (!call.merge_output).then(|| tap(agent, call.output_cap));
    let (stderr_path, stderr) = separate.transpose()?.unzip();
    let redirections = match &stderr_path {
        Some(stderr_path) => format!(">|{stdout_path} 2>|{stderr_path}"),
        None => format!(">|{stdout_path} 2>&1"),
    };
    let file = shell.prepare(agent, &call.command, &redirections)?;

    let mut output = Output { stdout, stderr };
    let command = session.closed.run_until_cancelled(shell.source(&file, tag));
    let result = output.during(agent.clock.within(call.timeout, command)).await;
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

fn tap(agent: &Agent, cap: usize) -> Result<(ScratchPath, Tap), Refusal> {
    let (path, reader) = agent.scratch.fifo()?;
    let tap = Tap::new(reader, cap).map_err(|error| Refusal::cannot("read the output", error))?;
    Ok((path, tap))
}
