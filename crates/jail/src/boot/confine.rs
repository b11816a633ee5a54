//! The last steps of the init before it becomes the agent: it sets limits and drops privileges.

use std::io;

use anyhow::{Context, Result, ensure};
use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit, setsid},
    thread::{
        CapabilitySet, CapabilitySets, UnshareFlags, remove_capability_from_bounding_set,
        set_capabilities, unshare_unsafe,
    },
};
use sandgate_jail::Plan;

/// Docker's default capabilities, plus `SYS_PTRACE`. The namespace and the seccomp filter take away
/// most of the effect of `MKNOD` and `NET_RAW`. They stay because a program that is marked as
/// needing a capability cannot start without it.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::AUDIT_WRITE);

/// Under the much higher limits that some services have, programs that close every possible
/// descriptor take minutes.
const MAX_OPEN_FILES: u64 = 1 << 20;

/// Closes descriptors inherited from the gateway's parent, which would otherwise reach the agent.
#[expect(unsafe_code, reason = "rustix has no close_range")]
pub(super) fn close_inherited_files() -> Result<()> {
    // SAFETY: this runs first, when nothing in the program owns a descriptor above the standard three.
    let result = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    ensure!(result == 0, "sandboxes need Linux 5.11 or later: {}", io::Error::last_os_error());
    Ok(())
}

#[expect(unsafe_code, reason = "only unsharing the descriptor table is unsafe")]
pub(super) fn finish_namespaces() -> Result<()> {
    // SAFETY: a cgroup namespace changes nothing that Rust relies on.
    unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }
        .context(crate::namespaces::USER_NAMESPACE_HINT)?;
    setsid()?;
    Ok(())
}

pub(super) fn confine(plan: &Plan) -> Result<()> {
    limit(Resource::Nofile, MAX_OPEN_FILES)?;
    // The keeper lowers the soft limit, which is how the agent knows that the sandbox is over its `disk`.
    limit(Resource::Fsize, u64::MAX)?;
    // A core dump would go to the machine's dump handler, outside the sandbox.
    limit(Resource::Core, 0)?;
    if plan.cgroup.is_none() {
        limit(Resource::Data, plan.memory_bytes)?;
        limit(Resource::Nproc, plan.max_processes.into())?;
    }
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !CAPABILITIES.contains(capability) {
            match remove_capability_from_bounding_set(capability) {
                Err(Errno::INVAL) => break,
                other => other?,
            }
        }
    }
    let (effective, permitted, inheritable) = (CAPABILITIES, CAPABILITIES, CapabilitySet::empty());
    Ok(set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?)
}

fn limit(resource: Resource, most: u64) -> io::Result<()> {
    let most = Some(getrlimit(resource).maximum.map_or(most, |ceiling| ceiling.min(most)));
    Ok(setrlimit(resource, Rlimit { current: most, maximum: most })?)
}
