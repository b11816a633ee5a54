//! Finds syntax errors before any part of a command has run.

use std::{os::fd::AsFd, path::Path, time::Duration};

use sandgate_link::{
    Refusal,
    calls::{Ending, Outcome, RunInSession},
};

use super::{
    protocol::{self, Dialect},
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
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum QuickCheck {
    Parses,
    /// The text probably has a syntax error. But a script may contain things that this check
    /// rejects, such as an unfinished here-document.
    Inconclusive,
    ShellIsBroken,
}

/// Checks the text in the session's own shell, which needs no new process and knows the session's
/// aliases and options.
pub(super) async fn check_quickly(
    launcher: &Launcher,
    shell: &mut Shell,
    text: &str,
) -> Result<QuickCheck, Refusal> {
    if text.len() <= LONGEST_QUICK_CHECK {
        match parses(launcher, shell, text).await? {
            Some(true) => return Ok(QuickCheck::Parses),
            Some(false) => {}
            None => return Ok(QuickCheck::ShellIsBroken),
        }
    }
    if parses(launcher, shell, "").await? == Some(true) {
        return Ok(QuickCheck::Inconclusive);
    }
    launcher.clock.timeout(Some(CHECK_TIMEOUT), shell.run_line(&shell.dialect.repair())).await;
    let repaired = parses(launcher, shell, "").await? == Some(true);
    Ok(if repaired { QuickCheck::Inconclusive } else { QuickCheck::ShellIsBroken })
}

/// Returns `None` if the shell does not answer.
async fn parses(
    launcher: &Launcher,
    shell: &mut Shell,
    text: &str,
) -> Result<Option<bool>, Refusal> {
    let file = launcher.scratch.file(&protocol::parse_only_script(text), &shell.user)?;
    let line = shell.dialect.check(&file, text);
    let status = launcher.clock.timeout(Some(CHECK_TIMEOUT), shell.run_line(&line)).await;
    Ok(status.and_then(Result::ok).map(|status| status == protocol::PARSED))
}

/// Checks the command in a separate shell. Returns the outcome to reply with if it has a syntax
/// error.
pub(super) async fn syntax_error(
    launcher: &Launcher,
    dialect: Dialect,
    call: &RunInSession,
) -> Result<Option<Outcome>, Refusal> {
    let text = &call.command;
    // With `-n`, a command that enables `extglob` does not run, so enable the option in advance.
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
    let ending = output.collect_while(launcher.wait(&child, Some(CHECK_TIMEOUT))).await;
    let outcome = output.into_outcome(Ending::SyntaxError, Duration::ZERO);
    // Before 5.2, bash reports a malformed array and still exits with 0.
    let printed =
        String::from_utf8_lossy(if call.merge_output { &outcome.stdout } else { &outcome.stderr });
    let is_error = matches!(ending, Ending::Exited(1..))
        || printed.lines().any(|line| !line.contains("warning"));
    Ok(is_error.then_some(outcome))
}
