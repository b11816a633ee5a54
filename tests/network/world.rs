//! A little internet for one test: two new network namespaces, joined to each other and to nothing else.
//!
//! The test's thread moves into the first, "the machine", and the gateway that it starts follows.

use std::{
    fs,
    io::{self, Write},
    net::{Shutdown, TcpListener, UdpSocket},
    process::Command,
    thread,
};

use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};
use tempfile::NamedTempFile;

pub(crate) const MACHINE: &str = "203.0.113.2";
pub(crate) const MACHINE_PRIVATE: &str = "10.7.0.2";
pub(crate) const INTERNET: &str = "198.51.100.7";
pub(crate) const INTERNET_V6: &str = "2001:db8::7";
pub(crate) const PRIVATE: &str = "10.7.0.1";
pub(crate) const LINK_LOCAL: &str = "169.254.7.7";
/// On every address of both namespaces, a server at this port says `hello`.
pub(crate) const GREETER: u16 = 7000;
/// And one at this port sends back what it gets.
pub(crate) const ECHO: u16 = 7001;
/// And one at this port sends 100 MB as fast as it can.
pub(crate) const FLOOD: u16 = 7002;

/// The machine's `/etc/resolv.conf` names `name_server`, which finds every name at [`INTERNET`].
pub(crate) fn enter(name_server: &'static str) {
    unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS);
    let resolv_conf = NamedTempFile::new().unwrap();
    fs::write(&resolv_conf, format!("nameserver {name_server}\n")).unwrap();
    let path = resolv_conf.path().display();
    sh(&format!(
        "chmod a+r {path}; mount --make-rprivate /; mount --bind {path} /etc/resolv.conf; ip link set lo up"
    ));

    let machine = gettid();
    let outside = thread::spawn(move || {
        unshare(UnshareFlags::NEWNET);
        sh(&format!(
            "ip link add name inward type veth peer name outward netns {machine}
             ip address add 203.0.113.1/24 dev inward
             ip address add {PRIVATE}/24 dev inward
             ip address add {INTERNET} dev inward
             ip address add {LINK_LOCAL} dev inward
             ip address add {INTERNET_V6}/64 dev inward nodad
             ip link set inward up; ip link set lo up"
        ));
        serve(name_server);
    });
    outside.join().unwrap();
    sh(&format!(
        "ip address add {MACHINE}/24 dev outward
         ip address add {MACHINE_PRIVATE}/24 dev outward
         ip address add 2001:db8::2/64 dev outward nodad
         ip link set outward up; ip route add default via 203.0.113.1"
    ));
    serve(name_server);
}

#[track_caller]
pub(crate) fn sh(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

#[expect(unsafe_code)]
fn unshare(flags: UnshareFlags) {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(flags) }.expect("these tests need root");
}

fn serve(name_server: &str) {
    let greeter = TcpListener::bind(("::", GREETER)).unwrap();
    thread::spawn(move || {
        greeter.incoming().flatten().for_each(|mut client| drop(client.write_all(b"hello\n")));
    });
    let echo = TcpListener::bind(("::", ECHO)).unwrap();
    thread::spawn(move || {
        for client in echo.incoming().flatten() {
            thread::spawn(move || {
                io::copy(&mut &client, &mut &client).and(client.shutdown(Shutdown::Write))
            });
        }
    });
    let flood = TcpListener::bind(("::", FLOOD)).unwrap();
    thread::spawn(move || {
        for mut client in flood.incoming().flatten() {
            client.write_all(&vec![0; 100_000_000]).unwrap();
        }
    });
    // Both namespaces try, and the one that has the address succeeds.
    if let Ok(socket) = UdpSocket::bind((name_server, 53)) {
        thread::spawn(move || answer_queries(&socket));
    }
}

fn answer_queries(socket: &UdpSocket) -> io::Result<()> {
    const HEADER: usize = 12;
    let address: std::net::Ipv4Addr = INTERNET.parse().unwrap();
    let mut query = [0; 512];
    loop {
        let (_, client) = socket.recv_from(&mut query)?;
        let name_length = query[HEADER..].iter().position(|byte| *byte == 0).unwrap() + 1;
        let question = &query[HEADER..HEADER + name_length + 4];
        let one_answer = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
        let same_name_type_a = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4];
        let reply = [&query[..2], &one_answer, question, &same_name_type_a, &address.octets()];
        socket.send_to(&reply.concat(), client)?;
    }
}
