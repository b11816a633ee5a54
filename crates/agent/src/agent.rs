//! Builds the agent's parts and connects them. Only `main` and `routes` use this module.

use std::error::Error;

use sandgate_archive::PassStart;

use crate::{
    account::Account, background, clock::Clock, dedup::Deduplicator, environment::Environment,
    files::Files, folders::Watchers, launcher::Launcher, limits::Limits, options::Options,
    process::Children, random::random, scratch::Scratch, session::Sessions, state_dir::StateDir,
    workspace::Workspace,
};

pub(crate) struct Agent {
    pub boot_id: String,
    /// Files that are older than this came with the image.
    pub boot: PassStart,
    pub state_dir: StateDir,
    pub clock: &'static Clock,
    pub environment: &'static Environment,
    pub limits: &'static Limits,
    pub workspace: &'static Workspace,
    pub files: Files,
    pub launcher: Launcher,
    pub dedup: Deduplicator,
    pub processes: background::ProcessTable,
    pub sessions: Sessions,
    pub watchers: Watchers,
}

impl Agent {
    pub(crate) fn start(mut options: Options) -> Result<&'static Self, Box<dyn Error>> {
        let user = match &options.user {
            Some(user) => Account::look_up(user)?,
            None => Account::current(),
        };
        let children = Children::new()?;
        let clock = leak(Clock::new(options.deadline));
        let environment = leak(Environment::load(&options.state_dir, &user));
        let limits = leak(Limits::new(&mut options)?);
        let workspace = leak(Workspace::new(user));
        let scratch = Scratch::new(&options.state_dir);
        let agent = leak(Self {
            boot_id: format!("{:016x}{:016x}", random(), random()),
            boot: PassStart::now([]),
            state_dir: options.state_dir.clone(),
            clock,
            environment,
            limits,
            workspace,
            files: Files::new(workspace, &limits.disk),
            launcher: Launcher { children, clock, environment, limits, scratch, workspace },
            dedup: Deduplicator::open(&options.state_dir, clock),
            processes: background::ProcessTable::default(),
            sessions: Sessions::new(&options.state_dir),
            watchers: Watchers::default(),
        });
        tokio::spawn(agent.launcher.children.reap()?);
        Ok(agent)
    }
}

/// The parts live as long as the process, so tasks borrow them without reference counting.
fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}
