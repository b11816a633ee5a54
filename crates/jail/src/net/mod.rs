//! A sandbox's network access: `its tun device <-> relay <-> passt <-> this machine's sockets`.
//!
//! The relay is a process outside the sandbox, so root inside the sandbox cannot change what it
//! lets through. It does not depend on the gateway, and ends when the sandbox's first process ends.

mod firewall;
mod netlink;
mod packet;
mod passt;
mod relay;

use std::{
    fs::File,
    io,
    net::Ipv4Addr,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{self, Stdio},
    thread,
};

use netlink::Netlink;
use rustix::{
    event::{PollFd, PollFlags},
    process::{Gid, Pid, PidfdFlags, Uid},
    thread::ThreadNameSpaceType,
};
use sandgate_jail::NetworkPlan;

use crate::fd_passing;

/// These addresses are from the range that RFC 7335 reserves for links within one host, so they
/// cannot hide a real server.
const ROUTER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const DEVICE: &str = "eth0";
/// This is large for speed, but small enough for a frame to cross a Unix socket in one piece.
const MTU: u32 = 32_000;
const NOBODY: u32 = 65534;

/// Creates the network device of the sandbox whose first process is `pid`, and starts its relay.
pub(crate) fn attach(plan: &NetworkPlan, pid: i32) -> io::Result<()> {
    let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
    let sandbox = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let (inside, outside) = UnixStream::pair()?;
    // A process cannot leave a user namespace, so fork the relay before entering the sandbox's.
    #[expect(unsafe_code)]
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            drop(inside);
            process::exit(serve(plan, sandbox, outside).is_err().into())
        }
        _ => {
            drop(outside);
            let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::NETWORK;
            rustix::thread::move_into_thread_name_spaces(sandbox.as_fd(), namespaces)?;
            let device = create_device()?;
            Netlink::open()?.route_all_through(DEVICE, ADDRESS, MTU, passt::window()?)?;
            fd_passing::send(&inside, Some(device.as_fd()))
        }
    }
}

/// Finds out whether `attach` can work, without a sandbox and without sending a packet.
pub(crate) fn probe(plan: &NetworkPlan) -> io::Result<()> {
    open_tun()?;
    drop_root()?;
    let (child, socket) = passt::spawn(plan, Stdio::piped())?;
    drop(socket);
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let stderr: Vec<_> = stderr.lines().filter(|line| !line.contains("to syslog")).collect();
    Err(io::Error::other(format!("passt ended with {}: {}", output.status, stderr.join("; "))))
}

fn serve(plan: &NetworkPlan, sandbox: OwnedFd, socket: UnixStream) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::thread::set_name(c"sandgate-relay")?;
    std::env::set_current_dir("/")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    drop_root()?;
    let device = File::from(fd_passing::receive(&socket)?.ok_or(io::ErrorKind::UnexpectedEof)?);
    drop(socket);
    thread::spawn(move || {
        let mut ended = [PollFd::new(&sandbox, PollFlags::IN)];
        let _ = rustix::io::retry_on_intr(|| rustix::event::poll(&mut ended, None));
        // passt exits too, because its socket closes.
        process::exit(0)
    });
    relay::run(plan, &device)
}

fn drop_root() -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_gid(Gid::from_raw(NOBODY))?;
        rustix::thread::set_thread_uid(Uid::from_raw(NOBODY))?;
    }
    Ok(())
}

fn open_tun() -> io::Result<File> {
    let opened = File::options().read(true).write(true).open("/dev/net/tun");
    opened.map_err(|error| sandgate_jail::with_context("cannot open /dev/net/tun", error))
}

#[expect(unsafe_code)]
fn create_device() -> io::Result<File> {
    let tun = open_tun()?;
    // SAFETY: zeroes are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(DEVICE.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`.
    match unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(tun),
    }
}
