//! One shell process: starting it, typing into it, and learning that it is done.

use std::{io, os::fd::AsFd, sync::Arc, time::Duration};

use rustix::{
    fs::Mode,
    process::{Resource, Signal},
};
use sandgate_link::{
    Refusal, RefusalKind,
    calls::{Ending, SessionOptions},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    time::{sleep, timeout},
};

use super::lines::{self, Dialect};
use crate::{
    account::Account,
    launcher::Launcher,
    process::{self, Child, Spawn, Tag},
    random::random,
    scratch::ScratchPath,
};

const STARTUP_LIMIT: Duration = Duration::from_secs(60);
/// Twice this is how long a shell has to come back from an interruption.
const RECOVERY_STEP: Duration = Duration::from_millis(500);

/// Killed when dropped. Its background jobs live on.
pub(super) struct Shell {
    pub dialect: Dialect,
    pub user: Arc<Account>,
    pub child: Child,
    /// What the next command sees as `$?`.
    pub status: i32,
    input: pipe::Sender,
    /// The shell's own stderr. Commands have another.
    complaints: pipe::Receiver,
}

/// The shell itself ended, in this way.
pub(super) struct Lost(pub Ending);

impl Shell {
    pub(super) async fn start(
        launcher: &Launcher,
        options: &SessionOptions,
    ) -> Result<Self, Refusal> {
        // Start-up files that exit or hang must not leave the sandbox with no session to mend them from.
        for with_startup_files in [true, false] {
            let mut shell = Self::spawn(launcher, options)?;
            let mut script = shell.dialect.setup() + "\n";
            if with_startup_files {
                script += &shell.dialect.startup(&options.startup_source);
            }
            let file = shell.prepare(launcher, &script, lines::NO_OUTPUT)?;
            let tag = shell.child.tag;
            let startup = shell.source(&file, tag);
            if let Some(Ok(_)) = launcher.clock.within(Some(STARTUP_LIMIT), startup).await {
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
            let ((input, stdin), (stderr, complaints)) = (pipe::pipe()?, pipe::pipe()?);
            rustix::fs::fchmod(&stdin, Mode::from_raw_mode(0o644))?;
            io::Result::Ok((
                input,
                stdin.into_blocking_fd()?,
                stderr.into_blocking_fd()?,
                complaints,
            ))
        };
        let (input, stdin, stderr, complaints) =
            pipes().map_err(|error| Refusal::cannot("make the shell's pipes", error))?;
        let child = launcher.spawn(&Spawn {
            program: &program,
            argv: dialect.argv(),
            env: &env,
            cwd: &launcher.workspace.start_dir(None),
            user: &user,
            stdio: [Some(stdin.as_fd()), None, Some(stderr.as_fd())],
        })?;
        Ok(Self { dialect, user, child, status: 0, input, complaints })
    }

    pub(super) fn prepare(
        &self,
        launcher: &Launcher,
        command: &str,
        redirections: &str,
    ) -> Result<ScratchPath, Refusal> {
        launcher.scratch.file(&lines::script(command, redirections, self.status), &self.user)
    }

    /// Runs a prepared file's commands, and marks all that they start with `tag`.
    pub(super) async fn source(&mut self, file: &ScratchPath, tag: Tag) -> Result<i32, Lost> {
        let mut line = self.dialect.run(file);
        if rustix::process::prlimit(Some(self.child.pid), Resource::Locks, tag.as_limit()).is_err()
        {
            line.insert_str(0, &lines::carry(tag));
        }
        self.exchange(&line, &self.dialect.rest()).await
    }

    /// Types a line, and gives its status.
    pub(super) async fn ask(&mut self, line: &str) -> Result<i32, Lost> {
        self.exchange(line, "").await
    }

    async fn exchange(&mut self, line: &str, afterwards: &str) -> Result<i32, Lost> {
        let token = format!("{:x}:", random());
        let report = format!("{}; {afterwards}\n", lines::report(&token));
        let _ = self.input.write_all(format!("{line}; {report}").as_bytes()).await;
        tokio::select! {
            biased;
            Some(status) = hear(&mut self.complaints, &token) => Ok(status),
            ending = self.child.wait() => Err(Lost(ending)),
            never = keep_asking(&mut self.input, &report) => match never {},
        }
    }

    /// Abandons the running command and kills all that it started. Says whether the shell came back.
    pub(super) async fn interrupt(&mut self, tag: Tag) -> bool {
        #[expect(unsafe_code)]
        // SAFETY: the C library reserves only the lowest real-time signals.
        let trapped = unsafe { Signal::from_raw_unchecked(lines::INTERRUPT) };
        // SIGINT is for a builtin that waits without looking at traps.
        for signals in [&[trapped][..], &[trapped, Signal::INT]] {
            signals.iter().for_each(|&signal| self.child.signal(signal));
            tag.kill_all(Some(self.child.pid)).await;
            match timeout(RECOVERY_STEP, self.exchange("_=", &self.dialect.rest())).await {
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

    /// Ends the shell as closing a terminal would, and with it the jobs that are not under `nohup`.
    pub(super) async fn hang_up(self) {
        match self.dialect {
            // Bash passes it on, unless all of its jobs are disowned.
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

async fn hear(complaints: &mut pipe::Receiver, token: &str) -> Option<i32> {
    const LONGEST_REPORT: usize = 64;
    let mut said = Vec::with_capacity(4096);
    while complaints.read_buf(&mut said).await.ok()? > 0 {
        if let Some(status) = lines::reported_status(&String::from_utf8_lossy(&said), token) {
            return Some(status);
        }
        said.drain(..said.len().saturating_sub(LONGEST_REPORT));
    }
    None
}

/// After an error such as `${unset?}` a shell drops the rest of its line, and so the report. This keeps
/// one spare report waiting in its input.
async fn keep_asking(input: &mut pipe::Sender, report: &str) -> std::convert::Infallible {
    let mut pause = Duration::from_millis(4);
    loop {
        sleep(pause).await;
        if rustix::io::ioctl_fionread(&*input) == Ok(0) {
            let _ = input.write_all(report.as_bytes()).await;
        }
        pause = Duration::from_secs(1).min(pause * 2);
    }
}
