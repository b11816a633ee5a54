//! Starts a sandbox, as two processes.
//!
//! The *init* is born in new namespaces, builds the root, gives up its privileges and becomes the agent.
//! Its parent, the *keeper*, stays outside to record how it ends. Neither depends on the gateway, which
//! learns that the start is over when standard error closes.

mod confine;
mod furnish;
mod root;
mod seccomp;

use std::{
    convert::Infallible,
    fs::{self, File},
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{net::UnixListener, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::{
    fs::Mode,
    io::{FdFlags, fcntl_setfd},
    process::{setsid, umask},
    stdio::{dup2_stderr, dup2_stdin, dup2_stdout},
    thread::UnshareFlags,
};
use sandgate_jail::{Cgroup, Ids, Plan, entry};

use self::root::{MachineFolders, Sources};
use crate::namespaces::{self, Child, Side, path_of};

/// The cgroup namespace follows, once the init is in its cgroup.
const NAMESPACES: UnshareFlags = UnshareFlags::NEWUSER
    .union(UnshareFlags::NEWNS)
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWNET)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS);

/// The workload can write to the agent's output, so only this much of it is kept.
const LOG_BYTES: u64 = 1024;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Standard input is the agent's executable.
pub(crate) fn boot(ids: Ids, folder: &Path) -> Result<()> {
    confine::close_inherited_files()?;
    // A Ctrl-C at the gateway's terminal must not reach the sandbox.
    setsid()?;
    umask(Mode::WGRP | Mode::WOTH);
    let plan: Plan = serde_json::from_slice(&fs::read(folder.join(entry::PLAN))?)?;
    let record = File::create_new(folder.join(entry::INIT))?;
    record.lock()?;

    let (printed, output) = io::pipe()?;
    let machine = MachineFolders::detach(&plan.root, ids);
    let (unified, task_lists) = match &plan.cgroup {
        Some(Cgroup::V2(folder)) => (Some(File::open(folder)?), Vec::new()),
        Some(cgroup) => {
            let open = |folder: &PathBuf| File::create(folder.join("tasks"));
            (None, cgroup.folders().into_iter().map(open).collect::<io::Result<_>>()?)
        }
        None => (None, Vec::new()),
    };
    match namespaces::fork(NAMESPACES, unified.as_ref().map(File::as_fd))? {
        Side::Parent(init) => {
            drop((unified, task_lists, output));
            keep(init, ids, machine, record, printed, File::create(folder.join(entry::LOG))?)
        }
        Side::Child(gate) => {
            for mut tasks in task_lists {
                // Unlike `cgroup.procs`, this takes no machine-wide lock.
                tasks.write_all(b"0").context("cannot enter the cgroup")?;
            }
            gate.wait();
            match become_agent(&plan, ids, folder, machine, output)? {}
        }
    }
}

fn keep(
    mut init: Child,
    ids: Ids,
    machine: MachineFolders,
    mut record: File,
    mut printed: PipeReader,
    mut log: File,
) -> Result<()> {
    record.write_all(format!("{}\n", init.pid).as_bytes())?;
    init.map(ids)?;
    machine.map_owners(init.pid)?;
    init.release()?;
    dup2_stderr(File::create("/dev/null")?)?;
    // A full disk must not end the sandbox.
    io::copy(&mut printed.by_ref().take(LOG_BYTES), &mut log).ok();
    io::copy(&mut printed, &mut io::sink())?;
    let status = init.wait()?;
    Ok(record.write_all(format!("{status}\n").as_bytes())?)
}

fn become_agent(
    plan: &Plan,
    ids: Ids,
    folder: &Path,
    machine: MachineFolders,
    output: PipeWriter,
) -> Result<Infallible> {
    // Only the gateway's user may enter the data folder, so all is opened before that identity goes.
    let listener = UnixListener::bind(path_of(&File::open(folder)?).join(entry::SOCKET))?;

    let oom_counter = plan.cgroup.as_ref().map(|own| File::open(own.oom_counter())).transpose()?;
    let sources = Sources::open(&plan.root, folder, machine)?;

    namespaces::assume_root(ids)?;
    confine::finish_namespaces()?;
    let special = sources.enter(plan)?;
    furnish::furnish(plan, ids)?;
    // Last, so that no link in the image can lead through `/proc/self/fd` to the machine's files.
    special.attach()?;
    confine::confine(plan, ids)?;

    let executable = io::stdin().as_fd().try_clone_to_owned()?;
    let mut agent = Command::new(path_of(&executable));
    agent.arg0("sandgate-agent").arg("serve");
    agent.args(["--deadline", &plan.deadline.as_secs().max(1).to_string()]);
    agent.args(plan.root.user.iter().flat_map(|user| ["--user", user]));
    agent.env_clear().env("PATH", DEFAULT_PATH);
    agent.envs(plan.root.env.iter().filter_map(|variable| variable.split_once('=')));
    let listener = pass(&mut agent, "--listen-fd", listener)?;
    let oom_counter =
        oom_counter.map(|file| pass(&mut agent, "--oom-counter-fd", file)).transpose()?;

    let report = io::stderr().as_fd().try_clone_to_owned()?;
    dup2_stdin(File::open("/dev/null")?)?;
    dup2_stdout(&output)?;
    dup2_stderr(&output)?;
    let error = agent.exec();
    drop((listener, oom_counter));
    dup2_stderr(report)?;
    Err(error).context("cannot start the agent")
}

/// Lets the agent inherit `file`, which must stay open until then.
fn pass(agent: &mut Command, flag: &str, file: impl Into<OwnedFd>) -> io::Result<OwnedFd> {
    let file = file.into();
    fcntl_setfd(&file, FdFlags::empty())?;
    agent.args([flag, &file.as_raw_fd().to_string()]);
    Ok(file)
}
