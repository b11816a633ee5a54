//! Pulls through a proxy that resets connections and refuses requests.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use rustix::net::sockopt;
use sandgate_harness::{
    Gateway, json,
    oci::{Layer, TestImage},
};

use crate::{failure, name_in, named, registry::Registry};

const MB: u64 = 1_000_000;

#[derive(Default)]
struct Faults {
    /// Resets the connection whenever this many more bytes have been sent, at most `resets` times.
    reset_every: u64,
    resets: u64,
    /// Gives the status with which to refuse the request with this number. 0 resets the connection.
    refuse: Option<fn(usize) -> Option<u16>>,
    ignore_range: bool,
}

#[derive(Default)]
struct Traffic {
    /// The time and the first line of each request.
    requests: Vec<(Instant, String)>,
    bytes: u64,
    resets: u64,
}

/// Serves one request per connection, and one connection at a time. Returns the name of the
/// registry's image `task:1` through the proxy.
fn proxy(registry: &Registry, faults: Faults) -> (String, Arc<Mutex<Traffic>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let image = format!("{}/task:1", listener.local_addr().unwrap());
    let traffic = Arc::<Mutex<Traffic>>::default();
    let (upstream, shared) = (registry.address().to_owned(), traffic.clone());
    thread::spawn(move || {
        for client in listener.incoming() {
            relay(client.unwrap(), &upstream, &faults, &mut shared.lock().unwrap()).ok();
        }
    });
    (image, traffic)
}

fn relay(
    mut client: TcpStream,
    upstream: &str,
    faults: &Faults,
    traffic: &mut Traffic,
) -> io::Result<()> {
    // A reset discards the send buffer, whose bytes would count as downloaded.
    sockopt::set_socket_send_buffer_size(&client, 1 << 17)?;
    let reset = |client| Ok(sockopt::set_socket_linger(client, Some(Duration::ZERO))?);
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let mut head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let number = traffic.requests.len();
    traffic.requests.push((Instant::now(), head.first().cloned().unwrap_or_default()));
    match faults.refuse.and_then(|refuse| refuse(number)) {
        Some(0) => return reset(client),
        Some(status) => {
            let wait = if status == 429 { "Retry-After: 1\r\n" } else { "" };
            let rest = "Connection: close\r\nContent-Length: 0\r\n\r\n";
            return client.write_all(format!("HTTP/1.1 {status} No\r\n{wait}{rest}").as_bytes());
        }
        None => {}
    }
    head.retain(|line| !(faults.ignore_range && line.to_lowercase().starts_with("range:")));
    let mut server = TcpStream::connect(upstream)?;
    server.write_all(format!("{}\r\nConnection: close\r\n\r\n", head.join("\r\n")).as_bytes())?;
    let allowed = match traffic.resets < faults.resets {
        true => faults.reset_every * (traffic.resets + 1) - traffic.bytes,
        false => u64::MAX,
    };
    let sent = io::copy(&mut server.take(allowed), &mut client)?;
    traffic.bytes += sent;
    if sent == allowed {
        traffic.resets += 1;
        return reset(client);
    }
    Ok(())
}

/// Pushes `task:1` with this many bytes that do not compress, and returns its size in the registry.
fn push_large(registry: &Registry, bytes: u64) -> u64 {
    let mut noise = Vec::new();
    std::fs::File::open("/dev/urandom").unwrap().take(bytes).read_to_end(&mut noise).unwrap();
    let top = Layer::new().file("noise", noise).file("name", "task");
    let image = registry.push("task:1", TestImage::of([Layer::system(), top]));
    let manifest = registry.manifest(&image);
    manifest["layers"].as_array().unwrap().iter().map(|it| it["size"].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_pull_resumes_after_resets_and_waits_out_429s() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let size = push_large(&registry, 90 * MB);
    let refuse = |number| match number {
        1 => Some(0),
        2 => Some(503),
        _ => (number % 4 == 0).then_some(429),
    };
    let faults =
        Faults { reset_every: 20 * MB, resets: 99, refuse: Some(refuse), ..Faults::default() };
    let (image, traffic) = proxy(&registry, faults);
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "task");

    let Traffic { requests, bytes, resets } = &*traffic.lock().unwrap();
    println!("{bytes} bytes for an image of {size}, with {resets} resets");
    assert!(*resets >= 4 && *bytes <= size * 12 / 10);
    assert!(requests[1].0 - requests[0].0 >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_layer_is_completed_when_the_registry_ignores_range() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    push_large(&registry, 12 * MB);
    let faults = Faults { reset_every: 5 * MB, resets: 2, ignore_range: true, refuse: None };
    let (image, traffic) = proxy(&registry, faults);
    assert_eq!(name_in(&gateway, json!({"image": image})).await, "task");
    let traffic = traffic.lock().unwrap();
    let manifests = traffic.requests.iter().filter(|(_, line)| line.contains("/manifests/"));
    assert_eq!((traffic.resets, manifests.count()), (2, 1));
}

#[tokio::test]
async fn a_pull_from_a_registry_that_keeps_failing_ends() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let faults = Faults { refuse: Some(|_| Some(503)), ..Faults::default() };
    let (image, traffic) = proxy(&registry, faults);
    let list = gateway.folder().join("images.txt");
    std::fs::write(&list, image).unwrap();
    let output = gateway.cli(&["images", "prepare"]).arg(list).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("HTTP 503"), "{output:?}");
    assert_eq!(traffic.lock().unwrap().requests.len(), 6);
}

#[tokio::test]
async fn an_unchanged_tag_is_checked_without_downloading_its_manifest() {
    let (gateway, registry) = (Gateway::start().await, Registry::public().await);
    let image = registry.push("task:1", named("old"));
    let always = json!({"image": image, "pull": "always"});
    for _ in 0..3 {
        assert_eq!(name_in(&gateway, always.clone()).await, "old");
    }
    assert_eq!(registry.downloads("manifests"), 1);

    registry.push("task:1", named("new"));
    assert_eq!(name_in(&gateway, always.clone()).await, "new");
    registry.push("task:1", named("old"));
    assert_eq!(name_in(&gateway, always.clone()).await, "old");
    assert_eq!(name_in(&gateway, json!({"image": image, "pull": "never"})).await, "old");
    assert_eq!(registry.downloads("manifests"), 2);

    drop(registry);
    assert!(failure(&gateway, always).await.contains("cannot be reached"));
}
