"""Prints which system calls of x86-64 are refused.

Each is made with -1 for every argument, which no call here accepts, so none has an effect. A call that reaches the
kernel's checks of its arguments counts as allowed. EPERM and ENOSYS count alike, since versions of Docker disagree.
"""

import ctypes
import errno
import re
from pathlib import Path

CALLS = """
acct add_key adjtimex bpf capset chroot clock_adjtime clone3 copy_file_range delete_module epoll_pwait2
execveat faccessat2 fanotify_init fanotify_mark finit_module fsconfig fsmount fsopen fspick futex_waitv get_mempolicy
get_robust_list getcpu getrandom init_module inotify_init1 io_setup io_uring_enter io_uring_register io_uring_setup
ioperm iopl ioprio_get ioprio_set kcmp kexec_load keyctl landlock_create_ruleset mbind membarrier memfd_create
memfd_secret migrate_pages mincore mlock2 modify_ldt mount mount_setattr move_mount move_pages mq_open msgctl
name_to_handle_at open_by_handle_at open_tree openat2 perf_event_open pidfd_getfd pidfd_open pidfd_send_signal
pivot_root pkey_alloc process_madvise process_mrelease process_vm_readv process_vm_writev ptrace quotactl reboot
renameat2 request_key rseq sched_setattr seccomp semctl set_mempolicy setdomainname sethostname setns
shmctl splice statx swapoff swapon sysfs syslog umount2 unshare userfaultfd ustat vmsplice
"""
HEADER = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h").read_text()
NUMBERS = {name: int(number) for name, number in re.findall(r"__NR_(\w+) (\d+)", HEADER)}
libc = ctypes.CDLL(None, use_errno=True)


def report(name, call, *arguments):
    failed = libc.syscall(*map(ctypes.c_long, [NUMBERS[call], *arguments])) == -1
    print(name, "refused" if failed and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS) else "allowed")


for call in CALLS.split():
    report(call, call, *[-1] * 6)

# These depend on their argument, and change only this process.
report("modify_ldt to read", "modify_ldt", 0, 0, 0)
report("personality ADDR_NO_RANDOMIZE", "personality", 0x40000)
report("personality PER_LINUX32", "personality", 8)
report("setpriority below 0", "setpriority", 0, 0, -1)
for name, flag in {"mount": 0x20000, "network": 0x40000000, "user": 0x10000000}.items():
    report(f"unshare {name}", "unshare", flag)
