//! The guard sees the addresses and ports that a network stack would, and its refusal is a valid packet.
#![no_main]

#[path = "../../crates/jail/src/net/packet.rs"]
mod packet;

use std::net::Ipv4Addr;

use packet::Packet;

const ROUTER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn has_its_checksum(bytes: &[u8]) -> bool {
    (0..bytes.len()).step_by(2).map(|at| u32::from(word(bytes, at))).sum::<u32>() % 0xffff == 0
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(packet) = Packet::parse(bytes) else { return };
    let (header_length, more_fragments) = (usize::from(bytes[0] & 15) * 4, bytes[6] & 0x20 != 0);
    assert!(bytes[0] >> 4 == 4 && !more_fragments && word(bytes, 6) << 3 == 0);
    assert!(usize::from(word(bytes, 2)) >= header_length + 4);
    let port = |offset| (bytes[9] != 1).then(|| word(bytes, header_length + offset));
    let (source, destination) = (packet.source(), packet.destination());
    assert_eq!([source.address.octets(), destination.address.octets()].concat(), bytes[12..20]);
    assert_eq!((source.port, destination.port), (port(0), port(2)));

    let refusal = packet.refusal(ROUTER);
    let back = Packet::parse(&refusal).unwrap();
    assert_eq!((back.source().address, back.destination().address), (ROUTER, source.address));
    assert_eq!(usize::from(word(&refusal, 2)), refusal.len());
    assert!(has_its_checksum(&refusal[..20]) && has_its_checksum(&refusal[20..]));
    assert_eq!(refusal[28..], bytes[..header_length + 8]);
});
