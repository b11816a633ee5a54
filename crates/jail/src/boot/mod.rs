//! Starts a sandbox, as two processes.
//!
//! The *init* is created in new namespaces, mounts the root, drops its privileges and executes the
//! agent. Its parent, the [keeper](crate::keeper), stays outside. Neither depends on the gateway,
//! which learns that the start has finished when standard error closes.

mod confine;
mod counters;
mod kernel_mounts;
mod mounts;
mod prebuilt;
mod root;
mod runtime_files;
pub(crate) mod seccomp;

use std::{
    convert::Infallible,
    fs::File,
    io::{self, PipeWriter, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{net::UnixListener, process::CommandExt},
    },
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};
use rustix::{
    fs::Mode,
    io::{FdFlags, fcntl_setfd},
    net::{AddressFamily, SocketFlags, SocketType, socketpair},
    process::{getpriority_process, setpriority_process, setsid, umask},
    stdio::{dup2_stderr, dup2_stdin, dup2_stdout},
    thread::UnshareFlags,
    time::{TimerfdClockId, TimerfdFlags, timerfd_create},
};
use sandgate_jail::{Cgroup, Ids, Plan, entry};

use self::{
    kernel_mounts::{KernelMounts, PrivilegedHandles},
    prebuilt::Namespaces,
    root::{MachineFolders, RootSources},
};
use crate::{
    fd_passing,
    keeper::{Keeper, Size},
    namespaces::{self, ForkResult, path_of},
};

/// The namespaces that are not prebuilt. The cgroup namespace is created later, once the init is in
/// its cgroup.
const NAMESPACES: UnshareFlags = UnshareFlags::NEWNS.union(UnshareFlags::NEWPID);
const HIGHEST_PRIORITY: i32 = -20;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Reads the [`Plan`] as JSON from standard input. Standard output is the agent's executable file.
pub(crate) fn boot(ids: Ids) -> Result<()> {
    confine::close_inherited_files()?;
    // A Ctrl-C at the gateway's terminal must not reach the sandbox.
    setsid()?;
    umask(Mode::WGRP | Mode::WOTH);
    let prebuilt = Namespaces::create(ids)?;
    let plan = io::read_to_string(io::stdin())?;
    if plan.is_empty() {
        // The gateway exited without using this keeper.
        return Ok(());
    }
    let plan: Plan = serde_json::from_str(&plan)?;
    let folder = &plan.folder;
    let mut record = File::create_new(folder.join(entry::INIT))?;
    record.lock()?;

    let (agent_output, output) = io::pipe()?;
    let (socket, keeper) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let watchdog =
        timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
    let size = Size::of(&plan)?;
    let machine = MachineFolders::detach(&plan.root, ids);
    let (unified, task_lists) = match &plan.cgroup {
        Some(Cgroup::V2(folder)) => (Some(File::open(folder)?), Vec::new()),
        Some(cgroup) => {
            let open = |folder: &PathBuf| File::create(folder.join("tasks"));
            (None, cgroup.folders().into_iter().map(open).collect::<io::Result<_>>()?)
        }
        None => (None, Vec::new()),
    };
    machine.map_owners(&prebuilt.user);
    // The agent shares the sandbox's CPU time with any number of busy processes, and must still
    // enforce their timeouts. Only root may raise a priority, and commands do not inherit it.
    let usual_priority = getpriority_process(None)?;
    if plan.cgroup.is_some() {
        setpriority_process(None, HIGHEST_PRIORITY).ok();
    }
    prebuilt.enter()?;
    match namespaces::fork(NAMESPACES, unified.as_ref().map(File::as_fd))? {
        ForkResult::Parent(mut init) => {
            drop((unified, task_lists, output, keeper, machine));
            record.write_all(format!("{}\n", init.pid).as_bytes())?;
            init.release()?;
            setpriority_process(None, usual_priority)?;
            let changes = File::open(folder.join(entry::CHANGES))?;
            Keeper { init, record, changes, agent_output, socket, watchdog }.run(&plan, size)
        }
        ForkResult::Child(barrier) => {
            drop(socket);
            for mut tasks in task_lists {
                // Unlike `cgroup.procs`, this takes no machine-wide lock.
                tasks.write_all(b"0").context("cannot enter the cgroup")?;
            }
            barrier.wait();
            let mut descriptors = enter_sandbox(&plan, ids, machine, size, keeper)?;
            descriptors.push(("--watchdog-fd", watchdog));
            match become_agent(&plan, descriptors, output)? {}
        }
    }
}

/// Returns the descriptors that the agent inherits, each with the flag that names it.
fn enter_sandbox(
    plan: &Plan,
    ids: Ids,
    machine: MachineFolders,
    mut size: Size,
    keeper: OwnedFd,
) -> Result<Vec<(&'static str, OwnedFd)>> {
    // Only the gateway's user may enter the data folder, so open everything before changing user.
    let listener = UnixListener::bind(path_of(&File::open(&plan.folder)?).join(entry::SOCKET))?;
    let counters = plan.cgroup.as_ref().map(counters::open).transpose()?.unwrap_or_default();
    let (sources, handles) =
        (RootSources::open(&plan.root, &plan.folder, machine)?, PrivilegedHandles::open(plan)?);

    namespaces::assume_root(ids)?;
    confine::finish_namespaces()?;
    let stage = sources.stage()?;
    let kernel_mounts = KernelMounts::prepare(plan, ids, handles, &mut size, &stage.0, &keeper)?;
    sources.enter(&plan.root, &stage)?;
    runtime_files::create(plan, ids)?;
    // Do this last, so that no link in the image can lead through `/proc/self/fd` to the machine's
    // files.
    kernel_mounts.attach()?;

    let cpu_calls = if size.has_every_cpu() { "" } else { "sched_getaffinity sched_setaffinity" };
    let calls = seccomp::install(ids, &format!("sysinfo io_setup fallocate {cpu_calls}"))
        .context("sandboxes need a kernel with seccomp filters")?;
    fd_passing::send(&keeper, calls.as_ref().map(AsFd::as_fd))?;
    confine::confine(plan)?;
    Ok([("--listen-fd", listener.into()), ("--keeper-fd", keeper)]
        .into_iter()
        .chain(counters)
        .collect())
}

fn become_agent(
    plan: &Plan,
    descriptors: Vec<(&str, OwnedFd)>,
    output: PipeWriter,
) -> Result<Infallible> {
    let executable = io::stdout().as_fd().try_clone_to_owned()?;
    let mut agent = Command::new(path_of(&executable));
    agent.arg0("sandgate-agent").arg("serve");
    agent.args(["--deadline", &plan.deadline.as_secs().max(1).to_string()]);
    agent.args(plan.root.user.iter().flat_map(|user| ["--user", user]));
    agent.env_clear().env("PATH", DEFAULT_PATH).env("HOSTNAME", runtime_files::HOST_NAME);
    agent.envs(plan.root.env.iter().filter_map(|variable| variable.split_once('=')));
    for (flag, descriptor) in &descriptors {
        fcntl_setfd(descriptor, FdFlags::empty())?;
        agent.args([flag, descriptor.as_raw_fd().to_string().as_str()]);
    }

    let report = io::stderr().as_fd().try_clone_to_owned()?;
    dup2_stdin(File::open("/dev/null")?)?;
    dup2_stdout(&output)?;
    dup2_stderr(&output)?;
    let error = agent.exec();
    dup2_stderr(report)?;
    Err(error).context("cannot start the agent")
}
