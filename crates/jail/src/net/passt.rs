//! Runs `passt`, the network stack that turns a sandbox's packets into ordinary sockets on this
//! machine.
//!
//! passt reads and writes length-prefixed Ethernet frames on a stream socket.

use std::{
    fs::File,
    io::{self, BufReader, IoSlice, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd},
        unix::net::UnixStream,
    },
    process::{Child, Command, Stdio},
};

use rustix::{
    io::FdFlags,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sockopt},
};
use sandgate_jail::{NetworkPlan, RESOLVER};

use super::{ADDRESS, ROUTER};

/// Two made-up hardware addresses, which passt does not check, and the type for IPv4.
const ETHERNET_HEADER: [u8; 14] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0];

/// Releases of passt before mid-2024 lose their place in the stream if a read ends inside a frame's
/// length prefix. They would then treat a packet's content as frames that the firewall never saw.
/// Only a read that fills passt's buffer of several MiB can end there, and a read never continues
/// past a message that carries a descriptor. So a descriptor is sent at this interval.
const BYTES_BETWEEN_DESCRIPTORS: usize = 1 << 20;

/// The kernel grants at most `net.core.wmem_max`.
const WANTED_BUFFER_BYTES: usize = 4 << 20;

/// Returns the relay's end and passt's end.
fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    sockopt::set_socket_send_buffer_size(&theirs, WANTED_BUFFER_BYTES)?;
    Ok((ours, theirs))
}

/// Returns how many bytes a connection may have in flight to the sandbox. passt drops what its
/// socket cannot take and may then stall for seconds, which makes a download ten times slower.
pub(super) fn window() -> io::Result<u32> {
    // The kernel reports twice the usable size, to allow for its own bookkeeping.
    Ok((sockopt::socket_send_buffer_size(socket_pair()?.1)? / 2) as u32)
}

pub(super) fn spawn(plan: &NetworkPlan, errors: Stdio) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = socket_pair()?;
    rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
    // With this option, all replies from the machine's first name server appear to come from
    // `RESOLVER`.
    let dns_forwarding = ["--dns-forward".to_owned(), RESOLVER.ip().to_string()];
    let child = Command::new(&plan.passt)
        .args(["--foreground", "--quiet", "--ipv4-only", "--no-map-gw", "--no-dhcp"])
        .args(["--fd", &theirs.as_raw_fd().to_string()])
        .args(["--address", &ADDRESS.to_string(), "--netmask", "29"])
        .args(["--gateway", &ROUTER.to_string()])
        .args(dns_forwarding.iter().filter(|_| plan.allow.contains(&RESOLVER.into())))
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(errors)
        .spawn()?;
    Ok((child, ours))
}

pub(super) struct Sender {
    socket: UnixStream,
    any_descriptor: File,
    bytes_since_descriptor: usize,
}

impl Sender {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        Ok(Self { socket, any_descriptor: File::open("/dev/null")?, bytes_since_descriptor: 0 })
    }

    /// After an error, the stream cannot be used again.
    pub(super) fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        let length = ((ETHERNET_HEADER.len() + packet.len()) as u32).to_be_bytes();
        let frame = [&length[..], &ETHERNET_HEADER, packet].map(IoSlice::new);
        let frame_bytes: usize = frame.iter().map(|part| part.len()).sum();

        let descriptors = [self.any_descriptor.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        self.bytes_since_descriptor += frame_bytes;
        if self.bytes_since_descriptor > BYTES_BETWEEN_DESCRIPTORS {
            self.bytes_since_descriptor = 0;
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        let sent = rustix::net::sendmsg(&self.socket, &frame, &mut control, SendFlags::NOSIGNAL)?;
        if sent == frame_bytes { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }
}

/// Calls `deliver` with each packet that passt sends, until the stream ends.
pub(super) fn receive(socket: &UnixStream, mut deliver: impl FnMut(&[u8])) -> io::Result<()> {
    let mut stream = BufReader::with_capacity(1 << 17, socket);
    let mut buffer = vec![0; ETHERNET_HEADER.len() + usize::from(u16::MAX)];
    loop {
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        let frame = buffer.get_mut(..length).ok_or(io::ErrorKind::InvalidData)?;
        stream.read_exact(frame)?;
        deliver(frame.get(ETHERNET_HEADER.len()..).unwrap_or_default());
    }
}
