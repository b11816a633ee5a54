//! One shell process: starts it, sends it lines, and reads the status of each.

use std::{io, os::fd::AsFd, sync::Arc, time::Duration};

use rustix::process::Signal;
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Ending, SessionOptions},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    time::{sleep, timeout},
};

use super::protocol::{self, Dialect};
use crate::{
    account::Account,
    launcher::Launcher,
    process::{self, Child, Spawn, Tag},
    random::random,
    scratch::ScratchPath,
};

const STARTUP_LIMIT: Duration = Duration::from_secs(60);
/// A shell gets two attempts of this length to respond after an interruption.
const RECOVERY_STEP: Duration = Duration::from_millis(500);

/// Dropping this value kills the shell, but not its background jobs.
pub(super) struct Shell {
    pub dialect: Dialect,
    pub user: Arc<Account>,
    pub child: Child,
    /// The value that the next command sees as `$?`.
    pub status: i32,
    input: pipe::Sender,
    /// The shell's own stderr, on which it reports statuses. Commands write to other pipes.
    shell_stderr: pipe::Receiver,
}

/// The shell process itself has ended.
pub(super) struct ShellExited(pub Ending);

impl Shell {
    pub(super) async fn start(
        launcher: &Launcher,
        options: &SessionOptions,
    ) -> Result<Self, Refusal> {
        // If the start-up files exit or hang, retry without them, so that there is still a session
        // in which to fix them.
        for with_startup_files in [true, false] {
            let mut shell = Self::spawn(launcher, options)?;
            let mut script = shell.dialect.setup() + "\n";
            if with_startup_files {
                script += &shell.dialect.startup(&options.startup_source);
            }
            let file = shell.prepare(launcher, &script, protocol::NO_OUTPUT)?;
            let tag = shell.child.tag;
            let startup = shell.source(&file, tag);
            if let Some(Ok(_)) = launcher.clock.timeout(Some(STARTUP_LIMIT), startup).await {
                return Ok(shell);
            }
            tag.kill_all(None).await;
        }
        Err(Refusal::new(RefusalKind::Internal, "the sandbox's shell does not start"))
    }

    fn spawn(launcher: &Launcher, options: &SessionOptions) -> Result<Self, Refusal> {
        let user = launcher.workspace.account(options.user.as_deref())?;
        let env = match options.without_image_env {
            true => launcher.environment.without_image(&user, &options.env)?,
            false => launcher.environment.for_command(&user, &options.env)?,
        };
        let (dialect, program) = match process::find_shell("bash") {
            Ok(bash) => (Dialect::Bash, bash),
            Err(_) => (Dialect::Posix, process::find_shell("sh")?),
        };
        let pipes = || {
            let ((input, stdin), (stderr, shell_stderr)) = (pipe::pipe()?, pipe::pipe()?);
            crate::pipe_mode::set(&stdin, 0o644)?;
            io::Result::Ok((
                input,
                stdin.into_blocking_fd()?,
                stderr.into_blocking_fd()?,
                shell_stderr,
            ))
        };
        let (input, stdin, stderr, shell_stderr) =
            pipes().map_err(|error| Refusal::cannot("make the shell's pipes", error))?;
        let child = launcher.spawn(&Spawn {
            program: &program,
            argv: dialect.argv(),
            env: &env,
            cwd: &launcher.workspace.start_dir(None),
            user: &user,
            stdio: [Some(stdin.as_fd()), None, Some(stderr.as_fd())],
        })?;
        Ok(Self { dialect, user, child, status: 0, input, shell_stderr })
    }

    pub(super) fn prepare(
        &self,
        launcher: &Launcher,
        command: &str,
        redirections: &str,
    ) -> Result<ScratchPath, Refusal> {
        launcher.scratch.file(&protocol::script(command, redirections, self.status), &self.user)
    }

    /// Runs a prepared file's commands, and gives `tag` to every process that they start.
    pub(super) async fn source(
        &mut self,
        file: &ScratchPath,
        tag: Tag,
    ) -> Result<i32, ShellExited> {
        let mut line = self.dialect.run(file);
        if rustix::process::prlimit(Some(self.child.pid), tag.resource, tag.as_limit()).is_err() {
            line.insert_str(0, &protocol::set_tag(tag));
        }
        self.exchange(&line, &self.dialect.suspend_idle_hooks()).await
    }

    /// Sends a line to the shell, and returns its exit status.
    pub(super) async fn run_line(&mut self, line: &str) -> Result<i32, ShellExited> {
        self.exchange(line, "").await
    }

    async fn exchange(&mut self, line: &str, afterwards: &str) -> Result<i32, ShellExited> {
        let token = format!("{:x}:", random());
        let report = format!("{}; {afterwards}\n", protocol::report(&token));
        let _ = self.input.write_all(format!("{line}; {report}").as_bytes()).await;
        tokio::select! {
            biased;
            Some(status) = read_status(&mut self.shell_stderr, &token) => Ok(status),
            ending = self.child.wait() => Err(ShellExited(ending)),
            never = resend_report(&mut self.input, &report) => match never {},
        }
    }

    /// Aborts the running command and kills its processes. Returns whether the shell is still
    /// usable.
    pub(super) async fn interrupt(&mut self, tag: Tag) -> bool {
        #[expect(unsafe_code)]
        // SAFETY: the C library reserves only the lowest real-time signals.
        let trapped = unsafe { Signal::from_raw_unchecked(protocol::INTERRUPT) };
        // The second attempt adds SIGINT, for builtins that block without checking for traps.
        for signals in [&[trapped][..], &[trapped, Signal::INT]] {
            signals.iter().for_each(|&signal| self.child.signal(signal));
            tag.kill_all(Some(self.child.pid)).await;
            match timeout(RECOVERY_STEP, self.exchange("_=", &self.dialect.suspend_idle_hooks()))
                .await
            {
                Ok(Ok(_)) => {
                    tag.kill_all(Some(self.child.pid)).await;
                    return true;
                }
                Ok(Err(_)) => break,
                Err(_) => {}
            }
        }
        self.child.signal(Signal::KILL);
        tag.kill_all(None).await;
        false
    }

    /// Ends the shell as closing a terminal would. That also ends the jobs that are not under
    /// `nohup`.
    pub(super) async fn hang_up(self) {
        match self.dialect {
            // Bash forwards the signal to its jobs, unless they are all disowned.
            Dialect::Bash => self.child.signal(Signal::HUP),
            Dialect::Posix => self.child.signal_group(Signal::HUP),
        }
        let _ = timeout(RECOVERY_STEP, self.child.wait()).await;
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.child.signal(Signal::KILL);
    }
}

async fn read_status(shell_stderr: &mut pipe::Receiver, token: &str) -> Option<i32> {
    const LONGEST_REPORT: usize = 64;
    let mut printed = Vec::with_capacity(4096);
    while shell_stderr.read_buf(&mut printed).await.ok()? > 0 {
        if let Some(status) = protocol::reported_status(&String::from_utf8_lossy(&printed), token) {
            return Some(status);
        }
        printed.drain(..printed.len().saturating_sub(LONGEST_REPORT));
    }
    None
}

/// After an error such as `${unset?}`, a shell drops the rest of its line, including the status
/// report. So this keeps one spare report request waiting in the shell's input.
async fn resend_report(input: &mut pipe::Sender, report: &str) -> std::convert::Infallible {
    let mut pause = Duration::from_millis(4);
    loop {
        sleep(pause).await;
        if rustix::io::ioctl_fionread(&*input) == Ok(0) {
            let _ = input.write_all(report.as_bytes()).await;
        }
        pause = Duration::from_secs(1).min(pause * 2);
    }
}
