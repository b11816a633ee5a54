//! Finds a syntax error before any of a command has run.

use std::{os::fd::AsFd, path::Path, time::Duration};

use sandgate_link::{
    Refusal,
    calls::{Ending, Outcome, RunInSession},
};

use super::{
    lines::{self, Dialect},
    shell::Shell,
};
use crate::{
    environment::Variables,
    launcher::Launcher,
    output::capture,
    process::{self, Spawn},
};

/// A longer text could exhaust the stack of a shell that parses it as one command.
const LONGEST_QUICK_CHECK: usize = 64 << 10;
/// Only a shell that is stuck takes this long.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) enum Quick {
    Parses,
    /// Usually a syntax error, but scripts get away with some things, such as an unfinished here-document.
    Doubtful,
    ShellIsBroken,
}

/// Asks the session's own shell, which takes no new process and knows its aliases and options.
pub(super) async fn check_quickly(
    launcher: &Launcher,
    shell: &mut Shell,
    text: &str,
) -> Result<Quick, Refusal> {
    if text.len() <= LONGEST_QUICK_CHECK {
        match parses(launcher, shell, text).await? {
            Some(true) => return Ok(Quick::Parses),
            Some(false) => {}
            None => return Ok(Quick::ShellIsBroken),
        }
    }
    if parses(launcher, shell, "").await? == Some(true) {
        return Ok(Quick::Doubtful);
    }
    launcher.clock.within(Some(PATIENCE), shell.ask(&shell.dialect.repair())).await;
    let repaired = parses(launcher, shell, "").await? == Some(true);
    Ok(if repaired { Quick::Doubtful } else { Quick::ShellIsBroken })
}

/// `None` if the shell gives no answer.
async fn parses(
    launcher: &Launcher,
    shell: &mut Shell,
    text: &str,
) -> Result<Option<bool>, Refusal> {
    let file = launcher.scratch.file(&lines::unreachable(text), &shell.user)?;
    let line = shell.dialect.check(&file, text);
    let status = launcher.clock.within(Some(PATIENCE), shell.ask(&line)).await;
    Ok(status.and_then(Result::ok).map(|status| status == lines::PARSED))
}

/// Asks a shell of its own, and gives the reply to a command that does not parse.
pub(super) async fn complaint(
    launcher: &Launcher,
    dialect: Dialect,
    call: &RunInSession,
) -> Result<Option<Outcome>, Refusal> {
    let text = &call.command;
    // With `-n` the command that turns this option on does not run.
    let may_use_extglob = text.len() > LONGEST_QUICK_CHECK || text.contains("extglob");
    let argv: &[&str] = match dialect {
        Dialect::Bash if may_use_extglob => &["bash", "-n", "-O", "extglob"],
        Dialect::Bash => &["bash", "-n"],
        Dialect::Posix => &["sh", "-n"],
    };
    let failed = |error| Refusal::cannot("check the command's syntax", error);
    let file = launcher.scratch.file(text, &*launcher.workspace.account(None)?)?;
    let stdin = std::fs::File::open(&file.0).map_err(failed)?;
    let (mut output, writers) = capture(call.output_cap).map_err(failed)?;
    let child = launcher.spawn(&Spawn {
        program: &process::find_shell(argv[0])?,
        argv,
        env: &Variables::new(),
        cwd: Path::new("/"),
        user: &*launcher.workspace.account(None)?,
        stdio: [Some(stdin.as_fd()), None, Some(writers[usize::from(!call.merge_output)].as_fd())],
    })?;
    let ending = output.during(launcher.wait(&child, Some(PATIENCE))).await;
    let outcome = output.into_outcome(Ending::SyntaxError, Duration::ZERO);
    // Before 5.2, bash reports a malformed array and still exits with 0.
    let said =
        String::from_utf8_lossy(if call.merge_output { &outcome.stdout } else { &outcome.stderr });
    let is_error =
        matches!(ending, Ending::Exited(1..)) || said.lines().any(|line| !line.contains("warning"));
    Ok(is_error.then_some(outcome))
}
