//! A sandbox's network namespace. Making one is slow, so the keeper does it while the init mounts files.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use rustix::{
    net::{AddressFamily, SocketType, socket},
    thread::UnshareFlags,
};
use sandgate_jail::Ids;

use crate::namespaces;

/// Moves this process into a new one that has loopback only, and returns it.
pub(super) fn create(ids: Ids) -> Result<File> {
    namespaces::unshare(UnshareFlags::NEWNET)?;
    raise_loopback().context("cannot bring up the loopback interface")?;
    // As in Docker, any user may listen on a low port and send a ping. Some containers keep these
    // settings read-only.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").ok();
    let last_group = (ids.counts()[1] - 1).min(i32::MAX as u32);
    fs::write("/proc/sys/net/ipv4/ping_group_range", format!("0 {last_group}")).ok();
    Ok(File::open("/proc/self/ns/net")?)
}

#[expect(unsafe_code, reason = "rustix has no SIOCSIFFLAGS")]
fn raise_loopback() -> io::Result<()> {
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
