//! Parses as much of IPv4 as the firewall needs.

use std::net::Ipv4Addr;

const HEADER_BYTES: usize = 20;
/// This many bytes include both ports of TCP or UDP, and everything that an ICMP error must quote.
const QUOTED_BYTES: usize = HEADER_BYTES + 8;
const VERSION_4_WITHOUT_OPTIONS: u8 = 0x45;
const FRAGMENT_BITS: u16 = 0x3fff;
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const UNREACHABLE: u8 = 3;
const PROHIBITED: u8 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Peer {
    pub(super) address: Ipv4Addr,
    pub(super) port: Option<u16>,
}

/// The first bytes of a packet whose addresses and ports are unambiguous.
pub(super) struct Packet<'a>(&'a [u8; QUOTED_BYTES]);

impl<'a> Packet<'a> {
    /// Accepts only unfragmented TCP, UDP and ICMP packets without IP options.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = Self(bytes.first_chunk()?);
        let plain = bytes[0] == VERSION_4_WITHOUT_OPTIONS
            && usize::from(packet.number(2)) >= QUOTED_BYTES
            && packet.number(6) & FRAGMENT_BITS == 0
            && [ICMP, TCP, UDP].contains(&packet.protocol());
        plain.then_some(packet)
    }

    pub(super) fn source(&self) -> Peer {
        self.peer(12, HEADER_BYTES)
    }

    pub(super) fn destination(&self) -> Peer {
        self.peer(16, HEADER_BYTES + 2)
    }

    /// Builds the ICMP error that makes the sender's `connect` fail immediately.
    pub(super) fn refusal(&self, router: Ipv4Addr) -> Vec<u8> {
        let mut icmp = [&[UNREACHABLE, PROHIBITED, 0, 0, 0, 0, 0, 0][..], self.0].concat();
        set_checksum(&mut icmp, 2);
        let length = (HEADER_BYTES + icmp.len()) as u8;
        let mut refusal = vec![VERSION_4_WITHOUT_OPTIONS, 0, 0, length, 0, 0, 0, 0, 64, ICMP, 0, 0];
        refusal.extend(router.octets());
        refusal.extend(self.source().address.octets());
        set_checksum(&mut refusal, 10);
        refusal.extend(icmp);
        refusal
    }

    fn protocol(&self) -> u8 {
        self.0[9]
    }

    fn peer(&self, address_at: usize, port_at: usize) -> Peer {
        let octets: [u8; 4] = std::array::from_fn(|index| self.0[address_at + index]);
        let port = (self.protocol() != ICMP).then(|| self.number(port_at));
        Peer { address: octets.into(), port }
    }

    fn number(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }
}

fn set_checksum(bytes: &mut [u8], at: usize) {
    let words = bytes.as_chunks().0.iter().map(|word| u16::from_be_bytes(*word));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    bytes[at..at + 2].copy_from_slice(&(!sum).to_be_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: [u8; 28] = [
        0x45, 0, 0, 28, 0, 0, 0x40, 0, 64, UDP, 0, 0, 192, 0, 0, 2, 10, 0, 0, 1, 1, 0, 0, 53, 0, 8,
        0, 0,
    ];

    #[test]
    fn both_ends_are_read() {
        let packet = Packet::parse(&QUERY).unwrap();
        assert_eq!(packet.source(), Peer { address: [192, 0, 0, 2].into(), port: Some(256) });
        assert_eq!(packet.destination(), Peer { address: [10, 0, 0, 1].into(), port: Some(53) });
    }

    #[test]
    fn a_packet_whose_ports_could_lie_elsewhere_is_not_taken() {
        let (options, ipv6, too_short) = ((0, 0x46), (0, 0x65), (3, 20));
        let (first_fragment, later_fragment, tunnel) = ((6, 0x20), (7, 1), (9, 4));
        for (at, byte) in [options, ipv6, too_short, first_fragment, later_fragment, tunnel] {
            let mut bytes = QUERY;
            bytes[at] = byte;
            assert!(Packet::parse(&bytes).is_none(), "{byte} at {at}");
        }
        assert!(Packet::parse(&QUERY[..27]).is_none());
    }
}
