//! The local backend's network. Needs root and what `.ci/images` installs.
//!
//! Every test first leaves this machine's network for one of its own; see `world`.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod world;

use std::{fs, io::Read, net::TcpStream};

use rustix::process::{Pid, Signal, kill_process};
use sandgate_harness::{Gateway, Sandbox, eventually, json};
use world::{
    ECHO, FLOOD, GREETER, INTERNET, INTERNET_V6, LINK_LOCAL, MACHINE, MACHINE_PRIVATE, PRIVATE,
};

async fn gateway_with(settings: &str) -> Gateway {
    world::enter(PRIVATE);
    Gateway::builder().config(&format!("network = {{ {settings} }}")).start().await
}

async fn greets(sandbox: &Sandbox, host: &str) -> bool {
    sandbox.run(&format!("bash -c 'head -1 </dev/tcp/{host}/{GREETER}'")).await.stdout == "hello\n"
}

/// Checks that the machine reaches `host`, and that the sandbox is turned away without a wait.
async fn assert_refused(sandbox: &Sandbox, host: &str, port: u16) {
    TcpStream::connect((host, port)).unwrap();
    let output = sandbox.run(&format!("LC_ALL=C bash -c ': </dev/tcp/{host}/{port}'")).await;
    let refusals = ["No route to host", "Network is unreachable", "Connection refused"];
    assert!(refusals.iter().any(|text| output.stderr.contains(text)), "{host}: {output:?}");
}

/// The processes in the test's network namespace whose command line has `text`.
fn processes(text: &str) -> Vec<Pid> {
    let ours = fs::read_link("/proc/thread-self/ns/net").unwrap();
    let matching = |entry: fs::DirEntry| {
        let mut command = String::new();
        fs::File::open(entry.path().join("cmdline")).ok()?.read_to_string(&mut command).ok()?;
        let is_ours = fs::read_link(entry.path().join("ns/net")).ok()? == ours;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        (is_ours && command.contains(text)).then_some(pid)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(matching).collect()
}
const RELAY: &str = "AttachNetwork";
const STACK: &str = "--no-map-gw";

async fn reaches_the_internet_by_name(name_server: &'static str) {
    world::enter(name_server);
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    assert!(!sandbox.status().await["limitations"].to_string().contains("loopback"));
    assert!(greets(&sandbox, "packages.example").await);
}

#[tokio::test]
async fn names_resolve_through_a_private_name_server() {
    reaches_the_internet_by_name(PRIVATE).await;
}

#[tokio::test]
async fn names_resolve_through_a_name_server_on_the_machine() {
    reaches_the_internet_by_name(MACHINE_PRIVATE).await;
}

#[tokio::test]
async fn names_resolve_through_a_name_server_on_the_machines_loopback() {
    reaches_the_internet_by_name("127.0.0.53").await;
}

#[tokio::test]
async fn a_large_transfer_arrives_intact_both_ways() {
    let gateway = gateway_with("").await;
    let script = format!(
        "head -c 50M /dev/urandom >/tmp/sent; exec 3<>/dev/tcp/{INTERNET}/{ECHO}
         cat /tmp/sent >&3 & head -c 50M <&3 | cmp - /tmp/sent && echo same"
    );
    assert_eq!(gateway.sandbox().await.run_in("main", &script).await.success(), "same");
}

#[tokio::test]
async fn a_fast_download_does_not_overrun_the_relay() {
    let gateway = gateway_with("").await;
    let script = format!(
        "cat </dev/tcp/{INTERNET}/{FLOOD} >/dev/null
         awk '/eth0/ {{ print $2 }}' /proc/net/dev"
    );
    let output = gateway.sandbox().await.run_in("main", &script).await;
    // Lost frames are sent again with all that followed them, which adds a third or more.
    assert!(
        (100_000_000..120_000_000).contains(&output.success().parse::<u64>().unwrap()),
        "{output:?}"
    );
}

#[tokio::test]
async fn the_machine_private_ranges_and_ipv6_are_out_of_reach() {
    let gateway = gateway_with("").await;
    let sandbox = gateway.sandbox().await;
    assert!(greets(&sandbox, INTERNET).await);
    world::sh("ip address add 203.0.113.99/24 dev outward");
    for host in [MACHINE, "203.0.113.99", MACHINE_PRIVATE, PRIVATE, LINK_LOCAL, INTERNET_V6] {
        assert_refused(&sandbox, host, GREETER).await;
    }
    assert_refused(&sandbox, "127.0.0.1", gateway.url.rsplit(':').next().unwrap().parse().unwrap())
        .await;
    // The stack's own addresses, which by its defaults lead to the machine's loopback.
    for host in ["192.0.0.1", "192.0.0.3"] {
        assert!(!greets(&sandbox, host).await, "{host}");
    }
}

#[tokio::test]
async fn a_sandboxs_server_is_open_to_neither_the_machine_nor_other_sandboxes() {
    let gateway = gateway_with("allow = ['0.0.0.0/0']").await;
    let (server, other) = (gateway.sandbox().await, gateway.sandbox().await);
    assert!(greets(&server, INTERNET).await);
    server.sh("python3 -m http.server 8080 >/dev/null 2>&1 &").await;
    let connects = async |sandbox: &Sandbox, host: &str| {
        sandbox.run(&format!("bash -c ': </dev/tcp/{host}/8080'")).await.exit_code == Some(0)
    };
    eventually("it listens", async || connects(&server, "192.0.0.2").await).await;
    for host in ["127.0.0.1", "192.0.0.2", MACHINE] {
        assert!(!connects(&other, host).await, "{host}");
    }
    assert!(TcpStream::connect(("127.0.0.1", 8080)).is_err());
}

#[tokio::test]
async fn root_inside_cannot_lift_the_guard() {
    let gateway = gateway_with("").await;
    let sandbox = gateway.sandbox().await;
    assert!(sandbox.run("ip route flush table all").await.stderr.contains("not permitted"));
    // A socket that is tied to the device passes over the sandbox's routes.
    let script = format!(
        "import socket\ns = socket.socket()
s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'eth0')
print(s.connect_ex(('{MACHINE}', {GREETER})))"
    );
    let output = sandbox.exec(json!({"command": "python3 -c \"$S\"", "env": {"S": script}})).await;
    assert_eq!(output.success(), rustix::io::Errno::HOSTUNREACH.raw_os_error().to_string());
}

#[tokio::test]
async fn the_configuration_opens_and_closes_destinations() {
    let allow = format!("allow = ['10.0.0.0/8', '{MACHINE}:{GREETER}']");
    let gateway = gateway_with(&format!("{allow}, deny = ['198.51.100.0/24']")).await;
    let sandbox = gateway.sandbox().await;
    assert!(greets(&sandbox, PRIVATE).await && greets(&sandbox, MACHINE).await);
    for (host, port) in [(MACHINE, ECHO), (MACHINE_PRIVATE, GREETER), (INTERNET, GREETER)] {
        assert_refused(&sandbox, host, port).await;
    }
}

#[tokio::test]
async fn network_false_cuts_a_sandbox_off() {
    let gateway = gateway_with("").await;
    let sandbox = gateway.sandbox_with(json!({"network": false})).await;
    assert_refused(&sandbox, INTERNET, GREETER).await;
    assert_refused(&sandbox, PRIVATE, GREETER).await;
    assert!(processes(RELAY).is_empty());
}

#[tokio::test]
async fn the_network_outlives_the_gateway_and_its_stack_and_ends_with_the_sandbox() {
    let mut gateway = gateway_with("").await;
    let sandbox = gateway.sandbox().await;
    assert_eq!((processes(RELAY).len(), processes(STACK).len()), (1, 0));
    sandbox.run_in("main", &format!("exec 3<>/dev/tcp/{INTERNET}/{ECHO}")).await.success();

    gateway.restart();
    assert_eq!(sandbox.run_in("main", "echo still >&3; head -1 <&3").await.success(), "still");

    kill_process(processes(STACK)[0], Signal::KILL).unwrap();
    assert!(greets(&sandbox, INTERNET).await);

    sandbox.stop().await;
    let gone = async || processes(RELAY).is_empty() && processes(STACK).is_empty();
    eventually("the relay and the stack ended", gone).await;
}

#[tokio::test]
async fn without_passt_or_a_route_a_sandbox_has_loopback_and_says_why() {
    world::enter(PRIVATE);
    let without_passt = Gateway::builder().env("PATH", "/nonexistent").start().await;
    world::sh("ip route delete default");
    let without_route = Gateway::start().await;
    for (gateway, cause) in [(without_passt, "not on PATH"), (without_route, "passt ended")] {
        let sandbox = gateway.sandbox().await;
        assert_refused(&sandbox, "203.0.113.1", GREETER).await;
        for text in [sandbox.status().await["limitations"].to_string(), gateway.log()] {
            assert!(text.contains(cause) && text.contains("install the package"), "{text}");
        }
    }
}
