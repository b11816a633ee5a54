//! The namespaces that start out the same for all sandboxes. They are slow to create, so the
//! gateway has a keeper create them before there is a sandbox to start.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd},
    process,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    net::{AddressFamily, SocketType, socket},
    system::sethostname,
    thread::{UnshareFlags, move_into_link_name_space},
};
use sandgate_jail::{Ids, read_number};

use super::runtime_files::HOST_NAME;
use crate::namespaces::{self, ForkResult};

const KINDS: UnshareFlags = UnshareFlags::NEWUSER
    .union(UnshareFlags::NEWNET)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS);

pub(super) struct Namespaces {
    pub user: File,
    others: [File; 3],
}

impl Namespaces {
    /// Creates the namespaces in a child, because only a process outside a user namespace can map
    /// its ids.
    pub(super) fn create(ids: Ids) -> Result<Self> {
        let owner = ids.namespace_owner(process::id());
        match namespaces::owned_by(owner, || namespaces::fork(KINDS, None))? {
            ForkResult::Parent(mut child) => {
                child.map(ids)?;
                let open = |kind| File::open(format!("/proc/{}/ns/{kind}", child.pid));
                let made = Self {
                    user: open("user")?,
                    others: [open("net")?, open("ipc")?, open("uts")?],
                };
                child.release()?;
                ensure!(child.wait()? == 0, "cannot set up the sandbox's namespaces");
                Ok(made)
            }
            ForkResult::Child(barrier) => {
                barrier.wait();
                set_up(ids, owner.is_some())?;
                process::exit(0)
            }
        }
    }

    /// This process gains all capabilities in the namespaces, and loses root's privileges on the
    /// machine.
    pub(super) fn enter(self) -> Result<()> {
        for namespace in [self.user].iter().chain(&self.others) {
            move_into_link_name_space(namespace.as_fd(), None)
                .context("cannot enter a namespace")?;
        }
        Ok(())
    }
}

fn set_up(ids: Ids, has_own_owner: bool) -> Result<()> {
    namespaces::assume_root(ids)?;
    sethostname(HOST_NAME.as_bytes())?;
    bring_up_loopback().context("cannot bring up the loopback interface")?;
    // As in Docker, any user may listen on a low port and send a ping. Some containers keep these
    // settings read-only.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").ok();
    let last_group = (ids.counts()[1] - 1).min(i32::MAX as u32);
    fs::write("/proc/sys/net/ipv4/ping_group_range", format!("0 {last_group}")).ok();
    if !has_own_owner {
        limit_inotify();
    }
    Ok(())
}

/// When all sandboxes count against one user's inotify limits, each sandbox may use at most a
/// quarter.
fn limit_inotify() {
    for kind in ["instances", "watches"] {
        let shared = read_number(format!("/proc/sys/fs/inotify/max_user_{kind}").as_ref());
        let own = format!("/proc/sys/user/max_inotify_{kind}");
        shared.map(|shared| fs::write(own, shared.div_ceil(4).to_string()));
    }
}

#[expect(unsafe_code, reason = "rustix has no SIOCSIFFLAGS")]
fn bring_up_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request only reads an `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
