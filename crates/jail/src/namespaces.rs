//! Starting a process in a user namespace, and giving it the sandboxes' ids.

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

pub(crate) const REMEDY: &str = "sandboxes need user namespaces: set the sysctls \
    user.max_user_namespaces above 0 and, where they exist, kernel.unprivileged_userns_clone=1 and \
    kernel.apparmor_restrict_unprivileged_userns=0; run a container with --privileged";

pub(crate) enum Side {
    Parent(Child),
    Child(Gate),
}

/// The new process, which waits at its [`Gate`].
pub(crate) struct Child {
    pub(crate) pid: Pid,
    gate: PipeWriter,
}

pub(crate) struct Gate(PipeReader);

/// Goes on as the sandboxes' root, in a child. The caller's process waits, and exits as the child does.
pub(crate) fn become_root(ids: Ids) -> Result<()> {
    match fork(UnshareFlags::NEWUSER, None)? {
        Side::Parent(mut child) => {
            child.map(ids)?;
            child.release()?;
            process::exit(child.wait()?)
        }
        Side::Child(gate) => {
            gate.wait();
            assume_root(ids)
        }
    }
}

/// Forks into new namespaces and, if one is given, a version 2 cgroup. This must be the only thread.
#[expect(unsafe_code, reason = "no safe wrapper forks")]
pub(crate) fn fork(namespaces: UnshareFlags, cgroup: Option<BorrowedFd>) -> Result<Side> {
    let (reader, writer) = io::pipe()?;
    let (flags, signal) = (u64::from(namespaces.bits()), libc::SIGCHLD as u64);
    // SAFETY: with no stack given, both calls act as `fork` does, and no other thread can hold a lock.
    // The array is laid out as `struct clone_args`.
    let forked = unsafe {
        match cgroup.map(|cgroup| cgroup.as_raw_fd() as u64) {
            // Moving a process in afterwards would stall for several milliseconds.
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
            _ => anyhow!("the kernel answered `{error}`; {REMEDY}"),
        });
    }
    Ok(match Pid::from_raw(forked as i32) {
        Some(pid) => Side::Parent(Child { pid, gate: writer }),
        None => Side::Child(Gate(reader)),
    })
}

/// Takes on the namespace's id 0, and ties this process's life to its parent's.
pub(crate) fn assume_root(ids: Ids) -> Result<()> {
    if ids != Ids::Single {
        set_thread_groups(&[]).context(REMEDY)?;
    }
    set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT).context(REMEDY)?;
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT).context(REMEDY)?;
    // Last, because a change of user clears it.
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Runs `fork` as the user `owner`, with all of root's rights. The new user namespace belongs to that user.
pub(crate) fn owned_by(owner: Option<u32>, fork: impl FnOnce() -> Result<Side>) -> Result<Side> {
    let Some(owner) = owner else { return fork() };
    let rights = capabilities(None)?;
    set_thread_res_uid(None, Uid::from_raw(owner), None)?;
    set_capabilities(None, rights)?;
    let side = fork()?;
    if matches!(side, Side::Parent(_)) {
        set_thread_res_uid(None, Uid::ROOT, None)?;
    }
    Ok(side)
}

/// Gains all rights over the sandbox whose first process is `init`, and gives up root's over the
/// machine. This must be the only thread.
pub(crate) fn join_users_of(init: i32) -> io::Result<()> {
    let namespace = fs::File::open(format!("/proc/{init}/ns/user"))?;
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
}

/// The text of a `uid_map` or `gid_map` with `count` ids, of which the first are those of `lower`.
fn shifted_map(lower: Range, count: u32) -> String {
    let map = format!("0 {} {}\n", lower.first, lower.count);
    match count - lower.count {
        0 => map,
        rest => format!("{map}{} {} {rest}\n", lower.count, Range::UPPER.first),
    }
}

/// A path to an open file that needs no right to the folders above it.
pub(crate) fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Gate {
    /// Exits in silence if the parent gives up, since the parent gives the reason.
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
        self.gate.write_all(&[0])
    }

    /// The exit status as a shell would give it.
    pub(crate) fn wait(&self) -> Result<i32> {
        let status = waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED)?
            .context("the child has no status")?;
        Ok(status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0)))
    }

    fn write(&self, file: &str, text: &str) -> Result<()> {
        fs::write(format!("/proc/{}/{file}", self.pid), text)
            .with_context(|| format!("cannot write {file}"))
            .context(REMEDY)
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
