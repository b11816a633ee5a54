//! Answers the system calls that the seccomp filter forwards to the keeper. Most of them ask for
//! the machine's size.

#![expect(
    unsafe_code,
    reason = "rustix has neither seccomp's requests nor other processes' memory"
)]

use std::{
    io, iter,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    process::Pid,
    system::sysinfo,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use sandgate_jail::{MemoryUse, Processes};

use super::{DiskLimit, Size, async_io};
use crate::boot::seccomp::Abi;

/// From Linux 6.6, this ioctl can make the keeper run on the caller's core, which is about three
/// times as fast.
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const WAKE_ON_SAME_CORE: u64 = 1;
/// The unit of the sizes that `sysinfo` returns. With this unit they also fit in 32 bits.
const MEMORY_UNIT: u64 = 4096;
const FREEING_MODES: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE;
const LONGEST_DELAY: Duration = Duration::from_millis(200);

pub(super) struct CallServer {
    listener: OwnedFd,
    processes: Processes,
    disk: Arc<Mutex<DiskLimit>>,
}

/// The thread that waits for an answer.
struct Caller {
    id: i32,
    word_bytes: usize,
}

impl CallServer {
    pub(super) fn new(
        listener: OwnedFd,
        processes: Processes,
        disk: Arc<Mutex<DiskLimit>>,
    ) -> Self {
        // SAFETY: the request takes a plain number.
        unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, WAKE_ON_SAME_CORE) };
        Self { listener, processes, disk }
    }

    /// Answers the call that is waiting.
    pub(super) fn answer(&self, size: &mut Size) {
        // SAFETY: the kernel requires a zeroed struct, and writes only within it.
        let call = unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            if libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
                < 0
            {
                // The caller was interrupted or killed.
                return;
            }
            call
        };
        let (val, error, flags) = match self.emulate(&call, size) {
            Ok(Some(value)) => (value as i64, 0, 0),
            // If a security module denies access to the caller's memory, let the kernel answer.
            Ok(None) | Err(Errno::PERM) => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Err(error) => (0, -error.raw_os_error(), 0),
        };
        let reply = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: the kernel only reads the reply.
        unsafe {
            libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const reply)
        };
    }

    /// Returns `None` to let the kernel run the call.
    fn emulate(&self, call: &libc::seccomp_notif, size: &mut Size) -> Result<Option<usize>, Errno> {
        let abi =
            Abi::ALL.iter().find(|abi| abi.architecture == call.data.arch).ok_or(Errno::NOSYS)?;
        let caller = Caller { id: call.pid as i32, word_bytes: abi.word_bytes };
        let processes = self.processes;
        let [first, length, address, ..] = call.data.args;
        let length = length as u32 as usize;
        match (abi.name_of)(call.data.nr as usize) {
            Some("sysinfo") => {
                caller.write(first, &system_info(size, caller.word_bytes)).map(|()| Some(0))
            }
            Some("sched_getaffinity") => {
                let thread = caller.find_thread(first as i32, processes)?;
                let mut mask = size.cpus.mask_of(&sched_getaffinity(Some(thread))?);
                mask.resize(mask.len().next_multiple_of(caller.word_bytes), 0);
                if length < mask.len() || !length.is_multiple_of(caller.word_bytes) {
                    return Err(Errno::INVAL);
                }
                caller.write(address, &mask).map(|()| Some(mask.len()))
            }
            Some("sched_setaffinity") => {
                let mask = caller.read(address, length.min(CpuSet::MAX_CPU / 8))?;
                let thread = caller.find_thread(first as i32, processes)?;
                sched_setaffinity(Some(thread), &size.cpus.real_cpus_of(&mask)).map(|()| Some(0))
            }
            Some("io_setup") => {
                let allowed = throttled(|| async_io::allows(first as u32, processes));
                allowed.then_some(None).ok_or(Errno::AGAIN)
            }
            Some("fallocate") => {
                let [descriptor, mode, _, whole, low, high] = call.data.args;
                let length =
                    if caller.word_bytes == 8 { whole } else { high << 32 | u64::from(low as u32) };
                let file = format!("/proc/{}/fd/{}", caller.id, descriptor as i32);
                let allowed = mode as i32 & FREEING_MODES != 0
                    || self.disk.lock().allows_allocating(&file, length);
                allowed.then_some(None).ok_or(Errno::NOSPC)
            }
            _ => Err(Errno::NOSYS),
        }
    }
}

impl AsFd for CallServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// Runs work that reads all of a sandbox's processes, and then sleeps for a multiple of the time it
/// took. The keeper's time does not count against the sandbox's CPU limit, so this bounds what a
/// workload can make it spend.
fn throttled<T>(work: impl FnOnce() -> T) -> T {
    let (began, result) = (Instant::now(), work());
    thread::sleep(LONGEST_DELAY.min(9 * began.elapsed()));
    result
}

/// Builds a `struct sysinfo`. All but two of its fields are machine words.
fn system_info(size: &mut Size, word_bytes: usize) -> Vec<u8> {
    let (machine, MemoryUse { used, cached }) = (sysinfo(), size.memory_use());
    let [total, free] =
        [size.memory_bytes, size.memory_bytes - used - cached].map(|bytes| bytes / MEMORY_UNIT);
    let [load_1, load_5, load_15] = machine.loads;
    let (uptime, processes) = (machine.uptime as u64, machine.procs.into());
    let words = [uptime, load_1, load_5, load_15, total, free, 0, 0, 0, 0, processes, 0, 0];
    let words = words.into_iter().flat_map(|word| word.to_le_bytes().into_iter().take(word_bytes));
    words.chain((MEMORY_UNIT as u32).to_le_bytes()).collect()
}

fn check_copied(copied: isize, length: usize) -> Result<(), Errno> {
    match copied {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::FAULT)),
        _ if copied as usize == length => Ok(()),
        _ => Err(Errno::FAULT),
    }
}

impl Caller {
    /// Returns the machine's id for the thread that the sandbox knows as `inner`, where 0 means the
    /// caller.
    fn find_thread(&self, inner: i32, processes: Processes) -> Result<Pid, Errno> {
        let wanted = inner.to_string();
        let matches_id = |thread: &i32| {
            let status = Processes::read(*thread, "status");
            let ids = status.lines().find(|line| line.starts_with("NSpid:"));
            ids.and_then(|ids| ids.rsplit('\t').next()) == Some(&wanted)
        };
        // The thread is nearly always the caller, or another thread of the same process.
        let search = || {
            iter::once(self.id)
                .chain(processes.iter())
                .flat_map(Processes::threads)
                .find(matches_id)
        };
        let found =
            if inner == 0 || matches_id(&self.id) { Some(self.id) } else { throttled(search) };
        found.and_then(Pid::from_raw).ok_or(Errno::SRCH)
    }

    fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; length];
        let [ours, theirs] = self.iovecs(bytes.as_mut_ptr(), address, length);
        // SAFETY: the kernel writes at most `length` bytes to the vector.
        let copied = unsafe { libc::process_vm_readv(self.id, &ours, 1, &theirs, 1, 0) };
        check_copied(copied, length).map(|()| bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let [ours, theirs] = self.iovecs(bytes.as_ptr().cast_mut(), address, bytes.len());
        // SAFETY: in this process, the kernel only reads the slice.
        let copied = unsafe { libc::process_vm_writev(self.id, &ours, 1, &theirs, 1, 0) };
        check_copied(copied, bytes.len())
    }

    fn iovecs(&self, ours: *mut u8, theirs: u64, iov_len: usize) -> [libc::iovec; 2] {
        // A 32-bit call ignores the upper half of a register.
        let theirs = theirs & (u64::MAX >> (64 - 8 * self.word_bytes));
        [ours.cast(), theirs as _].map(|iov_base| libc::iovec { iov_base, iov_len })
    }
}
