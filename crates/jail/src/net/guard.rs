//! Decides whom a sandbox may exchange packets with.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use sandgate_jail::{Destination, NetworkPlan};

use super::packet::Peer;

const fn range(address: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(address), prefix)
}

/// To the network stack these mean the machine itself or all its neighbours, so no rule opens them.
const NEVER: [Ipv4Net; 3] =
    [range([0, 0, 0, 0], 8), range([127, 0, 0, 0], 8), range([224, 0, 0, 0], 3)];

const NOT_THE_INTERNET: [Ipv4Net; 8] = [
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

/// `is_remote` tells other machines' addresses from this one's, which only a rule for the single
/// address opens: whoever allows the office network does not mean the gateway.
pub(super) fn permits(plan: &NetworkPlan, peer: Peer, is_remote: impl FnOnce() -> bool) -> bool {
    let within = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&peer.address));
    let covers = |rule: &&Destination| {
        rule.range.contains(&peer.address) && rule.port.is_none_or(|port| peer.port == Some(port))
    };
    if within(&NEVER) {
        return false;
    }
    match plan.allow.iter().filter(covers).map(|rule| rule.range.prefix_len()).max() {
        Some(32) => true,
        Some(_) => is_remote(),
        None => {
            !within(&NOT_THE_INTERNET) && !plan.deny.iter().any(|rule| covers(&rule)) && is_remote()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddrV4;

    use super::*;

    const OWN_ADDRESSES: [&str; 2] = ["203.0.113.2", "10.0.0.2"];

    fn reaches(allow: &[&str], deny: &[&str], target: &str) -> bool {
        let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let plan = NetworkPlan { allow: rules(allow), deny: rules(deny), ..Default::default() };
        let target: SocketAddrV4 = target.parse().unwrap();
        let peer = Peer { address: *target.ip(), port: Some(target.port()) };
        permits(&plan, peer, || !OWN_ADDRESSES.contains(&target.ip().to_string().as_str()))
    }

    #[test]
    fn by_default_only_other_machines_on_the_internet_are_in_reach() {
        assert!(reaches(&[], &[], "203.0.113.9:443"));
        for address in [
            "203.0.113.2",
            "10.9.9.9",
            "172.31.0.1",
            "192.168.1.1",
            "169.254.7.7",
            "100.127.0.1",
            "127.0.0.1",
            "0.0.0.0",
            "224.0.0.251",
            "255.255.255.255",
        ] {
            assert!(!reaches(&[], &[], &format!("{address}:80")), "{address}");
        }
    }

    #[test]
    fn an_allowed_range_opens_neither_this_machine_nor_loopback() {
        assert!(reaches(&["0.0.0.0/0"], &[], "10.0.0.3:80"));
        assert!(!reaches(&["0.0.0.0/0"], &[], "10.0.0.2:80"));
        assert!(!reaches(&["127.0.0.1"], &[], "127.0.0.1:80"));
    }

    #[test]
    fn a_rule_with_a_port_opens_that_port_alone() {
        assert!(reaches(&["10.0.0.2:3141"], &[], "10.0.0.2:3141"));
        assert!(!reaches(&["10.0.0.2:3141"], &[], "10.0.0.2:8080"));
    }

    #[test]
    fn allow_makes_exceptions_to_deny() {
        assert!(reaches(&["198.51.100.0/24"], &["0.0.0.0/0"], "198.51.100.1:443"));
        assert!(!reaches(&["198.51.100.0/24"], &["0.0.0.0/0"], "203.0.113.9:443"));
    }
}
