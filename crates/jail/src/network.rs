//! The rules for which network addresses a sandbox may reach.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    path::PathBuf,
    str::FromStr,
};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// The address at which sandboxes reach the machine's first name server over UDP, if that server is
/// on loopback.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 0, 3), 53);

const fn range(address: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(address), prefix)
}

/// These addresses mean the machine itself or all its neighbours, so no rule can allow them.
const UNROUTABLE: [Ipv4Net; 3] =
    [range([0, 0, 0, 0], 8), range([127, 0, 0, 0], 8), range([224, 0, 0, 0], 3)];

const PRIVATE: [Ipv4Net; 8] = [
    range([10, 0, 0, 0], 8),
    range([100, 64, 0, 0], 10),
    // Azure's host services, which lie outside the link-local range that other clouds use.
    range([168, 63, 129, 16], 32),
    range([169, 254, 0, 0], 16),
    range([172, 16, 0, 0], 12),
    range([192, 0, 0, 0], 24),
    range([192, 168, 0, 0], 16),
    range([198, 18, 0, 0], 15),
];

/// Whether `address` can refer to a single other machine.
pub fn is_routable(address: Ipv4Addr) -> bool {
    !UNROUTABLE.iter().any(|range| range.contains(&address))
}

/// Whether `address` belongs to the internet.
pub fn is_public(address: Ipv4Addr) -> bool {
    is_routable(address) && !PRIVATE.iter().any(|range| range.contains(&address))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NetworkPlan {
    pub passt: PathBuf,
    pub allow: Vec<Destination>,
    pub deny: Vec<Destination>,
}

/// An address or a range, with one port or all: `10.0.0.0/8`, `10.1.2.3:3141`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Destination {
    pub range: Ipv4Net,
    pub port: Option<u16>,
}

impl From<SocketAddrV4> for Destination {
    fn from(socket: SocketAddrV4) -> Self {
        Self { range: (*socket.ip()).into(), port: Some(socket.port()) }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |text: &str| {
            let (range, port) = match text.split_once(':') {
                Some((range, port)) => (range, Some(port.parse().ok()?)),
                None => (text, None),
            };
            let single = || range.parse::<Ipv4Addr>().ok().map(Ipv4Net::from);
            Some(Self { range: range.parse().ok().or_else(single)?, port })
        };
        parse(text.trim()).ok_or_else(|| {
            format!("`{text}` is not an IPv4 address or range such as 10.0.0.0/8 or 10.1.2.3:3141")
        })
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(Destination { range, port }: Destination) -> Self {
        port.map_or_else(|| range.to_string(), |port| format!("{range}:{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_ranges_are_read_with_or_without_a_port() {
        let read = |text: &str| text.parse::<Destination>().map(String::from);
        assert_eq!(read(" 10.1.2.3 ").unwrap(), "10.1.2.3/32");
        assert_eq!(read("10.0.0.0/8:443").unwrap(), "10.0.0.0/8:443");
        for bad in ["", "example.com", "10.0.0.0/33", "10.0.0.1:http", "fd00::/8"] {
            assert!(read(bad).unwrap_err().contains("not an IPv4 address"), "{bad}");
        }
    }
}
