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

/// Linux takes no single argument past 128 KiB.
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
        self.children.spawn(spawn, self.limits)
    }

    /// Starts a caller's program. The file that holds a long script must be kept while it runs.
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

    /// Waits for a child, and at the timeout kills all that it started.
    pub(crate) async fn wait(&self, child: &Child, timeout: Option<Duration>) -> Ending {
        if let Some(ending) = self.clock.within(timeout, child.wait()).await {
            return ending;
        }
        child.kill_all().await;
        // A process stuck in the kernel can't be killed, and must not hold up the reply.
        let _ = tokio::time::timeout(Duration::from_secs(1), child.wait()).await;
        Ending::Timeout
    }
}
