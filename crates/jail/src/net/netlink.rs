//! The few netlink requests that query routes and configure the sandbox's device.

use std::{io, net::Ipv4Addr, os::fd::OwnedFd};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_BYTES: usize = 16;
/// Where `struct rtmsg` has the route's type.
const ROUTE_TYPE: usize = 7;
const RTAX_WINDOW: u16 = 3;
const INET: u8 = libc::AF_INET as u8;
const CHANGE: i32 = libc::NLM_F_ACK;
const CREATE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE;

/// A routing socket. It acts on the network namespace in which it was opened.
pub(super) struct Netlink(OwnedFd);

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?))
    }

    /// Whether packets for `address` go to a single other machine.
    pub(super) fn is_remote(&self, address: Ipv4Addr) -> bool {
        let route = [INET, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        self.request(libc::RTM_GETROUTE, 0, &[&route, &attribute(libc::RTA_DST, &address.octets())])
            .is_ok_and(|route| route.get(ROUTE_TYPE) == Some(&libc::RTN_UNICAST))
    }

    /// Brings up a point-to-point device and makes it the default route. `window` caps TCP's
    /// receive window.
    pub(super) fn route_all_through(
        &self,
        device: &str,
        address: Ipv4Addr,
        mtu: u32,
        window: u32,
    ) -> io::Result<()> {
        let index = rustix::net::netdevice::name_to_index(&self.0, device)?.to_ne_bytes();
        let up = (libc::IFF_UP as u32).to_ne_bytes();
        let mtu = attribute(libc::IFLA_MTU, &mtu.to_ne_bytes());
        self.request(libc::RTM_NEWLINK, CHANGE, &[&[0; 4], &index, &up, &up, &mtu])?;

        let alone = [INET, 32, 0, libc::RT_SCOPE_UNIVERSE];
        let address = attribute(libc::IFA_LOCAL, &address.octets());
        self.request(libc::RTM_NEWADDR, CREATE, &[&alone, &index, &address])?;

        let everywhere = [INET, 0, 0, 0];
        let how = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let device = attribute(libc::RTA_OIF, &index);
        let metrics = attribute(libc::RTA_METRICS, &attribute(RTAX_WINDOW, &window.to_ne_bytes()));
        self.request(libc::RTM_NEWROUTE, CREATE, &[&everywhere, &how, &[0; 4], &device, &metrics])
            .map(drop)
    }

    /// Returns the body of the answer.
    fn request(&self, kind: u16, flags: i32, fields: &[&[u8]]) -> io::Result<Vec<u8>> {
        let body = fields.concat();
        let message = [
            &((HEADER_BYTES + body.len()) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
            &[0; 8],
            &body,
        ];
        rustix::net::send(&self.0, &message.concat(), SendFlags::empty())?;

        let mut answer = [0; 1024];
        let (length, _) = rustix::net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let is_status = i32::from(u16::from_ne_bytes([answer[4], answer[5]])) == libc::NLMSG_ERROR;
        match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
            status if is_status && status != 0 => Err(io::Error::from_raw_os_error(-status)),
            _ => Ok(answer.get(HEADER_BYTES..length).unwrap_or_default().to_vec()),
        }
    }
}

/// `value` is a multiple of four bytes long, so it needs no padding.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat()
}
