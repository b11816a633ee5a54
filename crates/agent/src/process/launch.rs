//! Creates a child process, with `clone` and `exec`.
//!
//! The child shares the agent's memory, as with `vfork`, so a start costs the same however much
//! output the agent holds. The standard library would use a full `fork` as soon as a user or a
//! limit is set.

#![expect(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_int, c_void},
    fs::{self, File},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    ptr,
};

use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
    process::{self, DumpableBehavior, Pid, Resource, Rlimit},
    stdio, thread,
};
use sandgate_link::Refusal;

use super::{Spawn, SpawnError, Tag};
use crate::{account::Account, limits::Limits};

/// Resets what the agent inherited and commands must not: open descriptors, ignored and blocked
/// signals, and the umask. Also raises the agent's limit on open files, and returns the old limit.
pub(super) fn reset_inherited_state() -> Rlimit {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<c_int>().ok());
    // SAFETY: these calls take plain numbers, and zeroes are the default action.
    unsafe {
        for fd in descriptors.filter(|&fd| fd > 2) {
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
            // `libc::signal` would refuse the two internal signals that glibc's `posix_spawn`
            // leaves ignored.
            libc::syscall(libc::SYS_rt_sigaction, signal, &[0u64; 4], 0usize, size_of::<u64>());
        }
    }
    set_signal_mask(NO_SIGNALS);
    process::umask(Mode::WGRP | Mode::WOTH);
    let original = process::getrlimit(Resource::Nofile);
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: original.maximum, ..original });
    original
}

const NO_SIGNALS: u64 = 0;
const ALL_SIGNALS: u64 = u64::MAX;

/// Blocks exactly these signals on this thread.
fn set_signal_mask(mask: u64) {
    // SAFETY: the kernel reads only the eight bytes of `mask`.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, 0usize, size_of::<u64>());
    }
}

#[derive(Clone, Copy)]
enum Step {
    Prepare,
    ChangeDirectory,
    BecomeUser,
    Exec,
}

/// Everything that the child needs. It is prepared in advance, because the child must not allocate.
struct Plan<'a> {
    program: CString,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    cwd: CString,
    user: Option<&'a Account>,
    stdio: [BorrowedFd<'a>; 3],
    tag: Tag,
    open_files: Rlimit,
    step: Step,
    failure: Option<Errno>,
}

pub(super) fn launch(
    spawn: &Spawn,
    tag: Tag,
    null: &File,
    open_files: Rlimit,
    limits: &Limits,
) -> Result<Pid, SpawnError> {
    let argv: Vec<_> = spawn.argv.iter().map(|&word| c_string(word)).collect::<Result<_, _>>()?;
    let env: Vec<_> = (spawn.env.iter())
        .map(|(name, value)| c_string([name.as_bytes(), b"=", value.as_bytes()].concat()))
        .collect::<Result<_, _>>()?;
    let mut plan = Plan {
        program: c_string(spawn.program.as_os_str().as_bytes())?,
        argv: pointers(&argv),
        env: pointers(&env),
        cwd: c_string(spawn.cwd.as_os_str().as_bytes())?,
        user: Some(spawn.user).filter(|user| !user.is_agent_user()),
        stdio: spawn.stdio.map(|fd| fd.unwrap_or(null.as_fd())),
        tag,
        open_files,
        step: Step::Prepare,
        failure: None,
    };

    let mut stack = [MaybeUninit::<u128>::uninit(); 2048];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // gVisor leaves a signal pending if it arrives while this thread waits for the child. A lost
    // SIGCHLD would hang every later command. Unblocking makes gVisor deliver it.
    set_signal_mask(ALL_SIGNALS);
    // SAFETY: this thread sleeps until the child has called `exec` or exited, so the child has the stack
    // and the plan to itself. It makes only system calls.
    let pid = unsafe {
        libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut plan).cast())
    };
    set_signal_mask(NO_SIGNALS);
    let Some(pid) = Pid::from_raw(pid.max(0)) else {
        return Err(limits.explain_failed_fork(io::Error::last_os_error()).into());
    };
    if plan.user.is_some() {
        // Changing the user made the shared memory non-dumpable, which would stop the gateway from
        // opening `/proc/1/exe`.
        let _ = process::set_dumpable_behavior(DumpableBehavior::Dumpable);
    }
    plan.failure.map_or(Ok(pid), |errno| Err(explain(spawn, plan.step, errno, limits)))
}

extern "C" fn child(plan: *mut c_void) -> c_int {
    // SAFETY: `launch` passes its plan, and does not touch it until this process is gone or replaced.
    let plan = unsafe { &mut *plan.cast::<Plan>() };
    let Err(errno) = plan.exec();
    plan.failure = Some(errno);
    127
}

impl Plan<'_> {
    fn exec(&mut self) -> Result<std::convert::Infallible, Errno> {
        process::setsid()?;
        stdio::dup2_stdin(self.stdio[0])?;
        // This has an effect only if standard input is a terminal.
        let _ = process::ioctl_tiocsctty(self.stdio[0]);
        stdio::dup2_stdout(self.stdio[1])?;
        stdio::dup2_stderr(self.stdio[2])?;
        // When memory runs out, the kernel should kill a command rather than the agent.
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        if let Ok(score) = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
            let _ = rustix::io::write(score, b"1000");
        }
        let _ = process::setrlimit(self.tag.resource, self.tag.as_limit());
        let _ = process::setrlimit(Resource::Nofile, self.open_files);

        self.step = Step::ChangeDirectory;
        process::chdir(self.cwd.as_c_str())?;
        if let Some(user) = self.user {
            self.step = Step::BecomeUser;
            // A user namespace may forbid `setgroups`, so its failure is ignored.
            let _ = thread::set_thread_groups(&user.groups);
            thread::set_thread_res_gid(user.gid, user.gid, user.gid)?;
            thread::set_thread_res_uid(user.uid, user.uid, user.uid)?;
        }

        self.step = Step::Exec;
        set_signal_mask(NO_SIGNALS);
        // SAFETY: both lists end in a null pointer, and `launch` keeps their strings alive.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(self.program.as_ptr(), self.argv.as_ptr(), self.env.as_ptr());
        }
        Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NOEXEC))
    }
}

fn explain(spawn: &Spawn, step: Step, errno: Errno, limits: &Limits) -> SpawnError {
    match step {
        Step::Prepare => Refusal::cannot("start a process", errno).into(),
        Step::BecomeUser => Refusal::cannot(format!("run as {}", spawn.user.name), errno).into(),
        Step::Exec if matches!(errno, Errno::AGAIN | Errno::NOMEM) => {
            limits.explain_failed_fork(errno.into()).into()
        }
        Step::ChangeDirectory => SpawnError::Command {
            status: 126,
            message: format!("cannot change to {}: {errno}", spawn.cwd.display()),
        },
        Step::Exec => SpawnError::Command {
            status: if errno == Errno::NOENT { 127 } else { 126 },
            message: format!("{}: {errno}", spawn.program.display()),
        },
    }
}

fn c_string(bytes: impl Into<Vec<u8>>) -> Result<CString, Refusal> {
    CString::new(bytes).map_err(|_| Refusal::invalid("a command or its directory holds a NUL byte"))
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}
