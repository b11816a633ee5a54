//! Tests a real agent through a link, for behaviour that the gateway relies on but its API cannot
//! show.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod dropped_links;
mod sessions;
mod state_dir;

use std::{
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use sandgate_link::{Link, LinkError, RefusalKind, calls::*};
use tempfile::TempDir;
use tokio::{
    net::UnixStream,
    process::{Child, Command},
    task::JoinHandle,
};

/// An agent whose home, working directory and state are in a scratch folder.
struct Agent {
    process: Child,
    folder: TempDir,
}

impl Agent {
    fn start(options: &[&str]) -> Self {
        Self::start_in(TempDir::new().unwrap(), options)
    }

    fn start_in(folder: TempDir, options: &[&str]) -> Self {
        let socket = folder.path().join("socket");
        let _ = std::fs::remove_file(&socket);
        let process = Command::new(env!("CARGO_BIN_EXE_sandgate-agent"))
            .args(["serve", "--listen-fd", "0", "--state-dir", "state"])
            .args(options)
            .env_clear()
            .envs([("HOME", folder.path()), ("IMAGE", "1".as_ref())])
            .current_dir(&folder)
            .stdin(OwnedFd::from(UnixListener::bind(socket).unwrap()))
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self { process, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Aborting the task cuts the link.
    async fn link(&self) -> (Link, JoinHandle<()>) {
        let mut socket = UnixStream::connect(self.path("socket")).await.unwrap();
        let (ours, mut theirs) = tokio::io::duplex(1 << 16);
        let wire =
            async move { drop(tokio::io::copy_bidirectional(&mut socket, &mut theirs).await) };
        let wire = tokio::spawn(wire);
        (Link::open(ours).await.unwrap(), wire)
    }
}

fn once() -> CallId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let id = u128::from(NEXT.fetch_add(1, Ordering::Relaxed)).to_be_bytes();
    CallId { id, chosen_by_caller: false, first_sent: None }
}

fn script(text: &str) -> Execute {
    Execute {
        once: once(),
        program: Program::Script(text.into()),
        cwd: None,
        env: Env::new(),
        user: None,
        stdin: None,
        timeout: Some(Duration::from_secs(60)),
        output_cap: 16 << 20,
    }
}

#[track_caller]
fn refusal<T>(result: Result<T, LinkError>) -> RefusalKind {
    match result.err() {
        Some(LinkError::Refused(refusal)) => refusal.kind,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

async fn eventually(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
}

#[tokio::test]
async fn an_agent_that_nobody_configures_ends_itself() {
    let mut agent = Agent::start(&["--deadline", "0.1"]);
    assert_eq!(agent.process.wait().await.unwrap().code(), Some(exit_status::IDLE));
}

#[tokio::test]
async fn the_next_agent_has_the_variables_but_another_boot_id() {
    let mut agent = Agent::start(&[]);
    let (first, _) = agent.link().await;
    let configure = Configure {
        cpus: None,
        memory_bytes: None,
        disk_bytes: None,
        env: Env::from([("KEPT".into(), "2".into())]),
        defaults: Default::default(),
        idle_timeout: Duration::MAX,
        lifetime_left: Duration::from_secs(1),
        grace: Duration::ZERO,
    };
    first.call(&configure).await.unwrap();
    assert_eq!(agent.process.wait().await.unwrap().code(), Some(exit_status::LIFETIME));

    let agent = Agent::start_in(agent.folder, &[]);
    let (second, _) = agent.link().await;
    assert_ne!(first.boot_id(), second.boot_id());
    assert_eq!(second.call(&script("echo $IMAGE $KEPT")).await.unwrap().stdout, "1 2\n");
}
