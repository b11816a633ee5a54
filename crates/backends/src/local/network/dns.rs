//! Gives sandboxes the machine's name servers, including one that listens on loopback.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddrV4},
};

use sandgate_jail::RESOLVER;

pub(super) struct Dns {
    /// The servers' addresses as seen from inside a sandbox.
    servers: Vec<Ipv4Addr>,
}

impl Dns {
    pub(super) fn of_this_machine() -> Self {
        Self::parse(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
    }

    fn parse(resolv_conf: &str) -> Self {
        let server = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["nameserver", address, ..] => address.parse::<Ipv4Addr>().ok(),
            _ => None,
        };
        let from_inside = |(index, address): (usize, Ipv4Addr)| match address.is_loopback() {
            true => (index == 0).then_some(*RESOLVER.ip()),
            false => Some(address),
        };
        let servers = resolv_conf.lines().filter_map(server).enumerate();
        Self { servers: servers.filter_map(from_inside).collect() }
    }

    pub(super) fn servers(&self) -> impl Iterator<Item = SocketAddrV4> {
        self.servers.iter().map(|address| SocketAddrV4::new(*address, RESOLVER.port()))
    }

    /// With `edns0`, long answers fit in UDP too.
    pub(super) fn resolv_conf(&self) -> String {
        let servers = self.servers.iter().map(|address| format!("nameserver {address}\n"));
        servers.chain(["options edns0\n".into()]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_on_loopback_gets_a_stand_in_and_nothing_else_is_passed_on() {
        let machine = "# nameserver 10.9.9.9\r\nnameserver\t127.0.0.53\r\nnameserver fd00::1\r\n\
            search corp.example\r\nnameserver 10.0.0.2 # second";
        let expected = "nameserver 192.0.0.3\nnameserver 10.0.0.2\noptions edns0\n";
        assert_eq!(Dns::parse(machine).resolv_conf(), expected);
    }
}
