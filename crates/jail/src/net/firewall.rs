//! Decides which addresses a sandbox may exchange packets with.

use sandgate_jail::{Destination, NetworkPlan, is_public, is_routable};

use super::packet::Peer;

/// `is_remote` returns whether the peer is another machine. An address of this machine is allowed
/// only by a rule for that single address, because allowing an office network should not expose the
/// gateway.
pub(super) fn permits(plan: &NetworkPlan, peer: Peer, is_remote: impl FnOnce() -> bool) -> bool {
    let covers = |rule: &&Destination| {
        rule.range.contains(&peer.address) && rule.port.is_none_or(|port| peer.port == Some(port))
    };
    if !is_routable(peer.address) {
        return false;
    }
    match plan.allow.iter().filter(covers).map(|rule| rule.range.prefix_len()).max() {
        Some(32) => true,
        Some(_) => is_remote(),
        None => {
            is_public(peer.address) && !plan.deny.iter().any(|rule| covers(&rule)) && is_remote()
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
