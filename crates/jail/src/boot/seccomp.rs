//! The system call filter.
//!
//! Missing capabilities already stop a workload from managing the machine. The filter keeps it from
//! regaining them in a user namespace of its own, and from the parts of the kernel that namespaces do not
//! divide or that have a record of escapes.

use std::{io, mem::offset_of};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, EAFNOSUPPORT, ENOSYS,
    EPERM, c_long, seccomp_data, sock_filter,
};
use sandgate_jail::Ids;

use super::confine::checked;

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

/// `removexattrat`. Later calls have not been reviewed, and those of the x32 ABI lie far above.
const NEWEST_CALL: u32 = 466;

const FORBIDDEN: &[c_long] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_delete_module,
    libc::SYS_fanotify_init,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_kexec_load,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_modify_ldt,
];

/// Callers fall back on older calls. A filter cannot read the flags of `clone3`.
const ABSENT: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    libc::SYS_keyctl,
];

/// With one id these could only fail, and take `tar`, `su` and package managers with them.
const CHANGES_OF_ID: &[c_long] = &[
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setgid,
    libc::SYS_setgroups,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setreuid,
    libc::SYS_setuid,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

/// Others, such as vsock, reach past a network namespace.
const SOCKET_FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

const ALLOW: sock_filter = step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0);

/// Leaves `no_new_privs` unset, so that `su` and `sudo` work among the sandbox's own users.
#[expect(unsafe_code, reason = "the wrappers of seccomp set no_new_privs")]
pub(super) fn install(ids: Ids) -> io::Result<()> {
    let mut steps = filter(ids);
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, whose steps outlive the call.
    checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) })
}

fn filter(ids: Ids) -> Vec<sock_filter> {
    let first_argument = load(offset_of!(seccomp_data, args));
    let mut steps = vec![
        load(offset_of!(seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ, ARCHITECTURE, 1, 0),
        answer(ENOSYS),
        load(offset_of!(seccomp_data, nr)),
    ];
    steps.extend(when(BPF_JGT, NEWEST_CALL, &[answer(ENOSYS)]));
    let mut on = |calls: &[c_long], then: &[sock_filter]| {
        steps.extend(calls.iter().flat_map(|call| when(BPF_JEQ, *call as u32, then)));
    };

    let new_user = when(BPF_JSET, libc::CLONE_NEWUSER as u32, &[answer(EPERM)]);
    on(
        &[libc::SYS_clone, libc::SYS_unshare],
        &[&[first_argument], &new_user[..], &[ALLOW]].concat(),
    );
    let known = SOCKET_FAMILIES.map(|family| when(BPF_JEQ, family as u32, &[ALLOW])).concat();
    let by_family = [&[first_argument], &known[..], &[answer(EAFNOSUPPORT)]].concat();
    on(&[libc::SYS_socket, libc::SYS_socketpair], &by_family);
    on(FORBIDDEN, &[answer(EPERM)]);
    on(ABSENT, &[answer(ENOSYS)]);
    if ids == Ids::Single {
        on(CHANGES_OF_ID, &[answer(0)]);
    }
    steps.push(ALLOW);
    steps
}

/// Runs `then` if the loaded value passes the test, and skips it otherwise.
fn when(test: u32, value: u32, then: &[sock_filter]) -> Vec<sock_filter> {
    [&[step(BPF_JMP | test, value, 0, then.len() as u8)], then].concat()
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)
}

/// Ends the call with this error number, without running it.
fn answer(errno: i32) -> sock_filter {
    step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0, 0)
}

const fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}
