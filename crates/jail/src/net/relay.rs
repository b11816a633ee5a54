//! Relays the packets that the firewall permits between a sandbox's device and passt, the network
//! stack.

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
    ROUTER, firewall,
    netlink::Netlink,
    packet::{Packet, Peer},
    passt,
};

/// How long to remember that an address belongs to another machine before asking the kernel again.
const ROUTE_CACHE_TTL: Duration = Duration::from_secs(1);
const RESTART_PAUSE: Duration = Duration::from_millis(200);

/// Returns only when the device is gone.
pub(super) fn run(plan: &NetworkPlan, mut device: &File) -> io::Result<()> {
    let mut filter = PacketFilter::new(plan)?;
    let mut buffer = vec![0; usize::from(u16::MAX)];
    thread::scope(|scope| {
        // Start passt lazily. Most sandboxes never send a packet, and so save its start-up time and
        // memory.
        let mut stack = None;
        loop {
            let length = device.read(&mut buffer)?;
            let bytes = &buffer[..length];
            let Some(packet) = Packet::parse(bytes) else { continue };
            if !filter.permits(packet.destination()) {
                deliver(device, &packet.refusal(ROUTER));
                continue;
            }
            let sender = stack.take().map_or_else(|| start_stack(scope, plan, device), Ok);
            stack = sender.and_then(|mut sender| sender.send(bytes).map(|()| sender)).ok();
            if stack.is_none() {
                // The packet is lost, as it can be on any network. The next packet starts passt
                // again.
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
    let mut filter = PacketFilter::new(plan)?;
    let (mut child, socket) = passt::spawn(plan, Stdio::null())?;
    let sender = passt::Sender::new(socket.try_clone()?);
    scope.spawn(move || {
        // passt's UDP sockets accept packets from any sender, so incoming packets are checked too.
        let _ended = passt::receive(&socket, |bytes| {
            if Packet::parse(bytes).is_some_and(|packet| filter.permits(packet.source())) {
                deliver(device, bytes);
            }
        });
        child.kill().and_then(|()| child.wait())
    });
    sender
}

fn deliver(mut device: &File, packet: &[u8]) {
    // The write fails if the sandbox has brought the device down.
    let _ = device.write(packet);
}

struct PacketFilter<'a> {
    plan: &'a NetworkPlan,
    routes: Netlink,
    last_remote: Option<(Ipv4Addr, Instant)>,
}

impl<'a> PacketFilter<'a> {
    fn new(plan: &'a NetworkPlan) -> io::Result<Self> {
        Ok(Self { plan, routes: Netlink::open()?, last_remote: None })
    }

    fn permits(&mut self, peer: Peer) -> bool {
        firewall::permits(self.plan, peer, || {
            let known = self.last_remote.is_some_and(|(address, since)| {
                address == peer.address && since.elapsed() < ROUTE_CACHE_TTL
            });
            if !known {
                let is_remote = self.routes.is_remote(peer.address);
                self.last_remote = is_remote.then(|| (peer.address, Instant::now()));
            }
            self.last_remote.is_some()
        })
    }
}
