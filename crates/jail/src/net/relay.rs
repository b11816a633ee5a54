//! Carries the packets that the guard permits between a sandbox's device and the network stack.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::Ipv4Addr,
    process::Stdio,
    thread::{self, Scope},
    time::{Duration, Instant},
};

use sandgate_jail::NetworkPlan;

use super::{
    ROUTER, guard,
    netlink::Netlink,
    packet::{Packet, Peer},
    passt,
};

/// How long an address is taken to be another machine's without asking the kernel again.
const ROUTE_MEMORY: Duration = Duration::from_secs(1);
const RESTART_PAUSE: Duration = Duration::from_millis(200);

/// Returns only when the device is gone.
pub(super) fn run(plan: &NetworkPlan, mut device: &File) -> io::Result<()> {
    let mut checkpoint = Checkpoint::new(plan)?;
    let mut buffer = vec![0; usize::from(u16::MAX)];
    thread::scope(|scope| {
        // Most sandboxes never send a packet, and so never pay for the stack's start or memory.
        let mut stack = None;
        loop {
            let length = device.read(&mut buffer)?;
            let bytes = &buffer[..length];
            let Some(packet) = Packet::parse(bytes) else { continue };
            if !checkpoint.permits(packet.destination()) {
                deliver(device, &packet.refusal(ROUTER));
                continue;
            }
            let sender = stack.take().map_or_else(|| start_stack(scope, plan, device), Ok);
            stack = sender.and_then(|mut sender| sender.send(bytes).map(|()| sender)).ok();
            if stack.is_none() {
                // The packet is lost, as on any network, and the next one gets a new stack.
                thread::sleep(RESTART_PAUSE);
            }
        }
    })
}

fn start_stack<'scope>(
    scope: &'scope Scope<'scope, '_>,
    plan: &'scope NetworkPlan,
    device: &'scope File,
) -> io::Result<passt::Sender> {
    let mut checkpoint = Checkpoint::new(plan)?;
    let (mut child, socket) = passt::spawn(plan, Stdio::null())?;
    let sender = passt::Sender::new(socket.try_clone()?);
    scope.spawn(move || {
        // The stack's UDP sockets hear from anybody, so what comes in is checked too.
        let _ended = passt::receive(&socket, |bytes| {
            if Packet::parse(bytes).is_some_and(|packet| checkpoint.permits(packet.source())) {
                deliver(device, bytes);
            }
        });
        child.kill().and_then(|()| child.wait())
    });
    sender
}

fn deliver(mut device: &File, packet: &[u8]) {
    // A device that the sandbox has set down takes nothing.
    let _ = device.write(packet);
}

struct Checkpoint<'a> {
    plan: &'a NetworkPlan,
    routes: Netlink,
    last_remote: Option<(Ipv4Addr, Instant)>,
}

impl<'a> Checkpoint<'a> {
    fn new(plan: &'a NetworkPlan) -> io::Result<Self> {
        Ok(Self { plan, routes: Netlink::open()?, last_remote: None })
    }

    fn permits(&mut self, peer: Peer) -> bool {
        guard::permits(self.plan, peer, || {
            let known = self.last_remote.is_some_and(|(address, since)| {
                address == peer.address && since.elapsed() < ROUTE_MEMORY
            });
            if !known {
                let is_remote = self.routes.is_remote(peer.address);
                self.last_remote = is_remote.then(|| (peer.address, Instant::now()));
            }
            self.last_remote.is_some()
        })
    }
}
