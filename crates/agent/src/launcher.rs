//! Starts programs and waits for them, on behalf of commands, sessions and background processes.

use std::{os::fd::BorrowedFd, path::Path, time::Duration};

use sandgate_link::{
    Refusal,
    calls::{Ending, Env, Program},
};

use crate::{
    clock::Clock,
    environment::Environment,
    limits::Limits,
    process::{self, Child, Children, Spawn, SpawnError},
    scratch::{Scratch, ScratchPath},
    workspace::Workspace,
};

/// Linux limits a single argument to 128 KiB, so longer scripts are passed in a file.
const LONGEST_ARGUMENT: usize = 100 << 10;

pub(crate) struct Launcher {
    pub children: Children,
    pub clock: &'static Clock,
    pub environment: &'static Environment,
    pub limits: &'static Limits,
    pub scratch: Scratch,
    pub workspace: &'static Workspace,
}

impl Launcher {
    pub(crate) fn spawn(&self, spawn: &Spawn) -> Result<Child, SpawnError> {
        crate::pipe_mode::hand_over(spawn.stdio, spawn.user)
            .map_err(|error| Refusal::cannot("give the command its pipes", error))?;
        self.children.spawn(spawn, self.limits)
    }

    /// Starts a caller's program. For a long script it also returns the script's file, which must
    /// be kept until the program ends.
    pub(crate) fn start(
        &self,
        program: &Program,
        cwd: Option<&str>,
        env: &Env,
        user: Option<&str>,
        stdio: [Option<BorrowedFd>; 3],
    ) -> Result<(Child, Option<ScratchPath>), SpawnError> {
        let user = &*self.workspace.account(user)?;
        let env = &self.environment.for_command(user, env)?;
        let cwd = &self.workspace.start_dir(cwd);
        let spawn = |program: &Path, argv: &[&str]| {
            self.spawn(&Spawn { program, argv, env, cwd, user, stdio })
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
                let file = self.scratch.file(text, user)?;
                let source = format!(". {file}");
                Ok((spawn(&process::find_shell("sh")?, &["sh", "-c", &source])?, Some(file)))
            }
        }
    }

    /// Waits for a child. At the timeout, kills the child and all processes that it started.
    pub(crate) async fn wait(&self, child: &Child, timeout: Option<Duration>) -> Ending {
        if let Some(ending) = self.clock.timeout(timeout, child.wait()).await {
            return ending;
        }
        child.kill_all().await;
        // A process that is stuck in the kernel cannot be killed, and must not delay the reply.
        let _ = tokio::time::timeout(Duration::from_secs(1), child.wait()).await;
        Ending::Timeout
    }
}
