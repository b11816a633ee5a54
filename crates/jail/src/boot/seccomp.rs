//! The system call filter.
//!
//! Missing capabilities already stop a workload from managing the machine. The filter stops it from
//! regaining them in a new user namespace, and from using the parts of the kernel that namespaces
//! do not isolate or that have a history of escapes. The filter also forwards to the keeper the
//! calls that ask for the machine's size, or that could use up a resource at once.

use std::{
    io,
    mem::offset_of,
    os::fd::{FromRawFd, OwnedFd},
};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET,
    BPF_W, EAFNOSUPPORT, ENOSYS, EPERM, seccomp_data, sock_filter,
};
use sandgate_jail::Ids;

/// A system call convention, with its own call numbers.
pub(crate) struct Abi {
    pub architecture: u32,
    pub word_bytes: usize,
    pub name_of: fn(usize) -> Option<&'static str>,
    number_of: fn(&str) -> Option<i32>,
}

macro_rules! abi {
    ($calls:ty, $architecture:literal, $word:ty) => {
        Abi {
            architecture: $architecture,
            word_bytes: size_of::<$word>(),
            name_of: |number| Some(<$calls>::new(number)?.name()),
            number_of: |name| Some(name.parse::<$calls>().ok()?.id()),
        }
    };
}

impl Abi {
    #[cfg(target_arch = "x86_64")]
    pub(crate) const ALL: &[Self] =
        &[abi!(syscalls::Sysno, 0xc000_003e, u64), abi!(syscalls::x86::Sysno, 0x4000_0003, u32)];
    #[cfg(target_arch = "aarch64")]
    pub(crate) const ALL: &[Self] = &[abi!(syscalls::Sysno, 0xc000_00b7, u64)];
}

/// The number of `removexattrat`. Higher numbers are refused: later calls have not been reviewed,
/// and the calls of the x32 ABI lie far above.
const NEWEST_CALL: u32 = 466;

const FORBIDDEN: &str = "acct add_key bpf delete_module fanotify_init finit_module fsconfig fsmount fsopen \
    fspick init_module kexec_load modify_ldt mount mount_setattr move_mount open_by_handle_at open_tree \
    perf_event_open pivot_root quotactl quotactl_fd reboot request_key setns swapoff swapon syslog umount \
    umount2 userfaultfd";

/// These fail with `ENOSYS`, so that programs fall back on older calls. `clone3` is here because a
/// filter cannot read its flags.
const REPORTED_AS_MISSING: &str = "clone3 io_uring_enter io_uring_register io_uring_setup keyctl";

/// In a sandbox with a single id, these calls report success and do nothing. If they failed, `su`
/// and package managers would fail too.
const CHANGES_OF_ID: &str = "setgid setgid32 setgroups setgroups32 setregid setregid32 setresgid \
    setresgid32 setresuid setresuid32 setreuid setreuid32 setuid setuid32";

/// These calls take a user and a group as their second and third arguments. `fchownat` has them one
/// place later.
const CHANGES_OF_OWNER: &str = "chown chown32 fchown fchown32 lchown lchown32";

/// The operations that `socketcall` may not perform: `socket`, `socketpair` and `setsockopt`. It
/// passes their arguments in memory, where a filter cannot check them.
const UNCHECKABLE_SOCKET_CALLS: [i32; 3] = [1, 8, 14];
/// An old name for a packet socket, under the family `AF_INET`.
const SOCK_PACKET: i32 = 10;
const SOCKET_TYPE_MASK: u32 = 0xf;

const ALLOW: sock_filter = instruction(BPF_RET, libc::SECCOMP_RET_ALLOW);
const ASK_KEEPER: sock_filter = instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF);

type Instructions = Vec<sock_filter>;

/// Returns the descriptor on which the calls named in `emulated` arrive. Returns `None` if the
/// gateway itself runs under a filter with a listener, since the kernel allows only one listener.
/// Those calls then run unchanged.
pub(super) fn install(ids: Ids, emulated: &str) -> io::Result<Option<OwnedFd>> {
    let (mut instructions, listen) =
        (filter(ids, emulated), libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // From Linux 5.19, this keeps a signal from interrupting a call that the keeper is answering.
    set_filter(&mut instructions, listen | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
        .or_else(|_| set_filter(&mut instructions, listen))
        .or_else(|_| set_filter(&mut filter(ids, ""), 0))
}

/// Leaves `no_new_privs` unset, so that `su` and `sudo` work among the sandbox's own users.
#[expect(unsafe_code, reason = "the wrappers of seccomp set no_new_privs")]
fn set_filter(
    instructions: &mut Instructions,
    flags: libc::c_ulong,
) -> io::Result<Option<OwnedFd>> {
    let program =
        libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    // SAFETY: the kernel copies the program, and the descriptor that it returns is new.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) {
            -1 => Err(io::Error::last_os_error()),
            listener => Ok((flags != 0).then(|| OwnedFd::from_raw_fd(listener as _))),
        }
    }
}

/// Returns the names of the calls that are not simply allowed, each with the instructions that
/// decide the call.
fn rules(ids: Ids, emulated: &str) -> Vec<(&str, Instructions)> {
    let new_user = when(BPF_JSET, libc::CLONE_NEWUSER as u32, &[return_errno(EPERM)]);
    let unchecked = when_among(&UNCHECKABLE_SOCKET_CALLS, &[return_errno(EPERM)]);
    // With this option, a raw socket could send any packet at all.
    let own_headers =
        [&[argument(2)], &when_among(&[libc::IP_HDRINCL], &[return_errno(EPERM)])[..]].concat();
    let mut rules = vec![
        ("clone unshare", [&[argument(0)], &new_user[..], &[ALLOW]].concat()),
        ("socket socketpair", socket_rule()),
        ("socketcall", [&[argument(0)], &unchecked[..], &[ALLOW]].concat()),
        (
            "setsockopt",
            [&[argument(1)], &when_among(&[libc::SOL_IP], &own_headers)[..], &[ALLOW]].concat(),
        ),
        (CHANGES_OF_OWNER, owner_rule(ids, 1)),
        ("fchownat", owner_rule(ids, 2)),
        (FORBIDDEN, vec![return_errno(EPERM)]),
        (REPORTED_AS_MISSING, vec![return_errno(ENOSYS)]),
        (emulated, vec![ASK_KEEPER]),
    ];
    rules.extend((ids == Ids::Single).then(|| (CHANGES_OF_ID, vec![return_errno(0)])));
    rules
}

/// Only the listed families are allowed, because others, such as vsock, bypass network namespaces.
/// Raw sockets are allowed only for `ping`.
fn socket_rule() -> Instructions {
    let icmp = when_among(&[libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6], &[ALLOW]);
    let raw = [&[argument(2)], &icmp[..], &[return_errno(EPERM)]].concat();
    let internet = [
        vec![argument(1), instruction(BPF_ALU | BPF_AND, SOCKET_TYPE_MASK)],
        when_among(&[libc::SOCK_RAW], &raw),
        when_among(&[SOCK_PACKET], &[return_errno(EPERM)]),
        vec![ALLOW],
    ];
    [
        vec![argument(0)],
        when_among(&[libc::AF_UNIX, libc::AF_NETLINK], &[ALLOW]),
        when_among(&[libc::AF_INET, libc::AF_INET6], &internet.concat()),
        vec![return_errno(EAFNOSUPPORT)],
    ]
    .concat()
}

/// Changing a file's owner to an id that the sandbox lacks succeeds and changes nothing, so that
/// any archive can be unpacked.
fn owner_rule(ids: Ids, first_argument: usize) -> Instructions {
    // The highest id means "no change".
    let check = |(index, count)| {
        let unless_unchanged = [jump(BPF_JEQ, u32::MAX, 1, 0), return_errno(0)];
        [&[argument(index)], &when(BPF_JGE, count, &unless_unchanged)[..]].concat()
    };
    (first_argument..).zip(ids.counts()).flat_map(check).chain([ALLOW]).collect()
}

/// Builds the filter. For each ABI it has a list of jumps from a call's number to its rule. The
/// rules follow, shared by all ABIs, because compiling a longer filter slows down every start.
fn filter(ids: Ids, emulated: &str) -> Instructions {
    let rules = rules(ids, emulated);
    // The filter is built backwards, so that each jump's distance is known.
    let mut reversed = Instructions::new();
    let mut starts = Vec::new();
    for (_, instructions) in &rules {
        reversed.extend(instructions.iter().rev());
        starts.push(reversed.len());
    }
    reversed.push(return_errno(ENOSYS));
    let unknown = reversed.len();
    for abi in Abi::ALL.iter().rev() {
        let next_abi = reversed.len();
        let distance = |instructions: &Instructions, to| {
            u8::try_from(instructions.len() - to).expect("the filter is short")
        };
        reversed.push(ALLOW);
        for ((names, _), start) in rules.iter().zip(&starts) {
            for number in names.split_whitespace().filter_map(abi.number_of) {
                reversed.push(jump(BPF_JEQ, number as u32, distance(&reversed, *start), 0));
            }
        }
        reversed.push(jump(BPF_JGT, NEWEST_CALL, distance(&reversed, unknown), 0));
        reversed.push(load(offset_of!(seccomp_data, nr)));
        reversed.push(jump(BPF_JEQ, abi.architecture, 0, distance(&reversed, next_abi)));
    }
    reversed.push(load(offset_of!(seccomp_data, arch)));
    reversed.into_iter().rev().collect()
}

/// Runs `then` if the loaded value passes the test, and skips it otherwise.
fn when(test: u32, value: u32, then: &[sock_filter]) -> Instructions {
    [&[jump(test, value, 0, then.len() as u8)], then].concat()
}

/// Runs `then` if the loaded value is in `values`, and skips it otherwise.
fn when_among(values: &[i32], then: &[sock_filter]) -> Instructions {
    let test = |(later, value): (usize, &i32)| {
        jump(BPF_JEQ, *value as u32, later as u8, if later == 0 { then.len() as u8 } else { 0 })
    };
    (0..values.len()).rev().zip(values).map(test).chain(then.iter().copied()).collect()
}

/// Loads the lower half of an argument, which is all that these calls read.
fn argument(index: usize) -> sock_filter {
    load(offset_of!(seccomp_data, args) + 8 * index)
}

fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

/// Ends the call with this error number, without running it.
fn return_errno(errno: i32) -> sock_filter {
    instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32)
}

/// Skips `jt` instructions if the test passes, and `jf` instructions otherwise.
fn jump(test: u32, value: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { jt, jf, ..instruction(BPF_JMP | test, value) }
}

const fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn no_name_is_misspelled_and_the_longest_filter_fits() {
        assert!(
            filter(Ids::Single, "sysinfo sched_getaffinity sched_setaffinity io_setup fallocate")
                .len()
                < 256
        );
        for name in rules(Ids::Single, "").iter().flat_map(|(names, _)| names.split_whitespace()) {
            assert!(Abi::ALL.iter().any(|abi| (abi.number_of)(name).is_some()), "{name}");
        }
    }
}
