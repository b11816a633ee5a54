//! The state that all calls share, and the calls about the sandbox as a whole.

use std::{
    error::Error,
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use sandgate_link::{
    Refusal,
    calls::{Activity, CollectBusyTime, Configure, Env, Greeting, Hello, SaveVariables, Status},
    wire,
};

use crate::{
    account::Account, background, buffers, clock::Clock, environment::Environment, files::Replaced,
    folders::Watchers, ledger::Ledger, limits::Limits, options::Options, process::Children,
    scratch::Scratch, session::Sessions,
};

pub(crate) struct Agent {
    pub children: Children,
    pub clock: Clock,
    pub environment: Environment,
    pub ledger: Ledger,
    pub limits: Limits,
    pub processes: background::Table,
    pub replaced: Replaced,
    pub scratch: Scratch,
    pub sessions: Sessions,
    pub watchers: Watchers,
    boot_id: String,
    user: Arc<Account>,
    working_dir: PathBuf,
}

impl Agent {
    /// The agent lives as long as the process, so its tasks simply borrow it.
    pub(crate) fn start(mut options: Options) -> Result<&'static Self, Box<dyn Error>> {
        let user = match &options.user {
            Some(user) => Account::look_up(user)?,
            None => Account::current(),
        };
        let agent: &Self = Box::leak(Box::new(Self {
            children: Children::new()?,
            clock: Clock::new(options.deadline),
            environment: Environment::load(&options.state_dir, &user),
            ledger: Ledger::open(&options.state_dir),
            limits: Limits::new(&mut options)?,
            processes: background::Table::default(),
            replaced: Replaced::new(),
            scratch: Scratch::new(&options.state_dir),
            sessions: Sessions::new(&options.state_dir),
            watchers: Watchers::default(),
            boot_id: format!("{:016x}{:016x}", random(), random()),
            user: Arc::new(user),
            working_dir: std::env::current_dir().unwrap_or_else(|_| "/".into()),
        }));
        tokio::spawn(agent.children.reap()?);
        Ok(agent)
    }

    /// The named user, or else the sandbox's.
    pub(crate) fn account(&self, user: Option<&str>) -> Result<Arc<Account>, Refusal> {
        user.map_or_else(|| Ok(self.user.clone()), |user| Account::look_up(user).map(Arc::new))
    }

    /// Anchors a caller's path at the working directory.
    pub(crate) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.working_dir.join(path)
    }

    /// Where a command starts. A sandbox stays usable after its working directory is removed.
    pub(crate) fn start_dir(&self, cwd: Option<&str>) -> PathBuf {
        match cwd {
            Some(cwd) => self.path(cwd),
            None if self.working_dir.is_dir() => self.working_dir.clone(),
            None => "/".into(),
        }
    }
}

/// For names that must not collide.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}

pub(crate) async fn hello(agent: &Agent, _: Hello) -> Result<Greeting, Refusal> {
    Ok(Greeting { version: wire::VERSION, boot_id: agent.boot_id.clone() })
}

pub(crate) async fn configure(agent: &Agent, call: Configure) -> Result<(), Refusal> {
    agent.environment.extend(call.env, &call.defaults)?;
    call.cpus.into_iter().for_each(|cpus| agent.environment.fit_to(cpus));
    call.memory_bytes.into_iter().for_each(buffers::fit_to);
    if let Some(bytes) = call.disk_bytes {
        agent
            .limits
            .disk
            .limit_to(bytes)
            .await
            .map_err(|error| Refusal::cannot("limit the disk", error))?;
    }
    agent.clock.limit(
        call.idle_timeout.saturating_add(call.grace),
        call.lifetime_left.saturating_add(call.grace),
    );
    Ok(())
}

pub(crate) async fn save_variables(agent: &Agent, _: SaveVariables) -> Result<Env, Refusal> {
    Ok(agent.environment.save_again())
}

pub(crate) async fn status(agent: &Agent, call: Status) -> Result<Activity, Refusal> {
    if call.touch {
        drop(agent.clock.busy());
    }
    Ok(Activity { idle_for: agent.clock.idle_for() })
}

pub(crate) async fn collect_busy_time(
    agent: &Agent,
    _: CollectBusyTime,
) -> Result<Duration, Refusal> {
    Ok(agent.clock.collect_busy_time())
}
