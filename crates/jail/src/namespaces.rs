//! Starts a process in a user namespace, and maps the sandboxes' ids in it.

use std::{
    fs,
    io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::PathBuf,
    process::{self, Command},
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    process::{
        Gid, Pid, Signal, Uid, WaitId, WaitIdOptions, getegid, geteuid,
        set_parent_process_death_signal, waitid,
    },
    thread::{
        LinkNameSpaceType, UnshareFlags, capabilities, move_into_link_name_space, set_capabilities,
        set_thread_groups, set_thread_res_gid, set_thread_res_uid,
    },
};
use sandgate_jail::{Ids, Range};

const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub(crate) const USER_NAMESPACE_HINT: &str = "sandboxes need user namespaces: set the sysctls \
    user.max_user_namespaces above 0 and, where they exist, kernel.unprivileged_userns_clone=1 and \
    kernel.apparmor_restrict_unprivileged_userns=0; run a container with --privileged";

pub(crate) enum ForkResult {
    Parent(Child),
    Child(StartBarrier),
}

/// The parent's handle on the new process, which waits at its [`StartBarrier`] until it is
/// released.
pub(crate) struct Child {
    pub(crate) pid: Pid,
    barrier: PipeWriter,
}

pub(crate) struct StartBarrier(PipeReader);

/// Returns in a child process that runs as the sandboxes' root. The original process waits, and
/// exits with the child's status.
pub(crate) fn become_root(ids: Ids) -> Result<()> {
    match fork(UnshareFlags::NEWUSER, None)? {
        ForkResult::Parent(mut child) => {
            child.map(ids)?;
            child.release()?;
            process::exit(child.wait()?)
        }
        ForkResult::Child(barrier) => {
            barrier.wait();
            assume_root(ids)
        }
    }
}

/// Forks into new namespaces and, if given, into a v2 cgroup. The caller must be the process's only
/// thread.
#[expect(unsafe_code, reason = "no safe wrapper forks")]
pub(crate) fn fork(namespaces: UnshareFlags, cgroup: Option<BorrowedFd>) -> Result<ForkResult> {
    let (reader, writer) = io::pipe()?;
    let (flags, signal) = (u64::from(namespaces.bits()), libc::SIGCHLD as u64);
    // SAFETY: with no stack given, both calls act as `fork` does, and no other thread can hold a lock.
    // The array is laid out as `struct clone_args`.
    let forked = unsafe {
        match cgroup.map(|cgroup| cgroup.as_raw_fd() as u64) {
            // Moving the process into the cgroup afterwards would stall for several milliseconds.
            Some(cgroup) => {
                let arguments = [flags | CLONE_INTO_CGROUP, 0, 0, 0, signal, 0, 0, 0, 0, 0, cgroup];
                libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
            }
            None => libc::syscall(libc::SYS_clone, flags | signal, 0usize, 0usize, 0usize, 0usize),
        }
    };
    if forked < 0 {
        let error = io::Error::last_os_error();
        return Err(match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::OutOfMemory => error.into(),
            _ => anyhow!("the kernel answered `{error}`; {USER_NAMESPACE_HINT}"),
        });
    }
    Ok(match Pid::from_raw(forked as i32) {
        Some(pid) => ForkResult::Parent(Child { pid, barrier: writer }),
        None => ForkResult::Child(StartBarrier(reader)),
    })
}

/// Switches to id 0 of the namespace, and arranges for this process to be killed when its parent
/// dies.
pub(crate) fn assume_root(ids: Ids) -> Result<()> {
    if ids != Ids::Single {
        set_thread_groups(&[]).context(USER_NAMESPACE_HINT)?;
    }
    set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT).context(USER_NAMESPACE_HINT)?;
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT).context(USER_NAMESPACE_HINT)?;
    // Do this last, because a change of user clears the setting.
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Runs `fork` as the user `owner`, but with root's capabilities. The new user namespace belongs to
/// `owner`.
pub(crate) fn owned_by(
    owner: Option<u32>,
    fork: impl FnOnce() -> Result<ForkResult>,
) -> Result<ForkResult> {
    let Some(owner) = owner else { return fork() };
    let rights = capabilities(None)?;
    set_thread_res_uid(None, Uid::from_raw(owner), None)?;
    set_capabilities(None, rights)?;
    let side = fork()?;
    if matches!(side, ForkResult::Parent(_)) {
        set_thread_res_uid(None, Uid::ROOT, None)?;
    }
    Ok(side)
}

/// Gains all capabilities over the sandbox whose first process is `init`, and loses root's
/// privileges on the machine. The caller must be the process's only thread.
pub(crate) fn join_user_namespace(init: i32) -> io::Result<()> {
    let namespace = fs::File::open(format!("/proc/{init}/ns/user"))?;
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}

/// Returns the text of a `uid_map` or `gid_map` with `count` ids, starting with those of `lower`.
fn shifted_map(lower: Range, count: u32) -> String {
    let map = format!("0 {} {}\n", lower.first, lower.count);
    match count - lower.count {
        0 => map,
        rest => format!("{map}{} {} {rest}\n", lower.count, Range::UPPER.first),
    }
}

/// Returns a path to an open file that works without permission on the folders above the file.
pub(crate) fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl StartBarrier {
    /// Waits until the parent releases the child. If the parent fails instead, exits silently,
    /// since the parent reports the error.
    pub(crate) fn wait(mut self) {
        if self.0.read_exact(&mut [0]).is_err() {
            process::exit(1);
        }
    }
}

impl Child {
    pub(crate) fn map(&self, ids: Ids) -> Result<()> {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        match ids {
            Ids::Shifted { users, groups, .. } => {
                let [all_users, all_groups] = ids.counts();
                self.write("uid_map", &shifted_map(users, all_users))?;
                self.write("gid_map", &shifted_map(groups, all_groups))
            }
            Ids::Subordinate { users, groups } => {
                self.map_through("newuidmap", user, users)?;
                self.map_through("newgidmap", group, groups)
            }
            Ids::Single => {
                self.write("setgroups", "deny")?;
                self.write("uid_map", &format!("0 {user} 1"))?;
                self.write("gid_map", &format!("0 {group} 1"))
            }
        }
    }

    pub(crate) fn release(&mut self) -> io::Result<()> {
        self.barrier.write_all(&[0])
    }

    /// Waits for the child, and returns its exit status as a shell would report it.
    pub(crate) fn wait(&self) -> Result<i32> {
        let status = waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED)?
            .context("the child has no status")?;
        Ok(status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0)))
    }

    fn write(&self, file: &str, text: &str) -> Result<()> {
        fs::write(format!("/proc/{}/{file}", self.pid), text)
            .with_context(|| format!("cannot write {file}"))
            .context(USER_NAMESPACE_HINT)
    }

    fn map_through(&self, program: &str, own: u32, others: Range) -> Result<()> {
        let output = Command::new(program)
            .arg(self.pid.to_string())
            .args([0, own, 1, 1, others.first, others.count].map(|number| number.to_string()))
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}
