//! No key and no slow client starves the others, or grows the gateway without bound.

use std::time::Duration;

use futures::{StreamExt, stream};
use reqwest::{Body, Method};
use sandgate_harness::{Client, Gateway, Reply, Sandbox, eventually, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

async fn limited(limits: &str) -> Gateway {
    Gateway::builder().config(&format!("[limits]\n{limits}")).start().await
}

/// Sends the start of a request, and no more.
async fn begin(gateway: &Gateway, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(gateway.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// All that the gateway says before it hangs up.
async fn last_words(mut stream: TcpStream) -> String {
    let mut words = Vec::new();
    let closed = timeout(Duration::from_secs(60), stream.read_to_end(&mut words)).await;
    closed.expect("the gateway hangs up").ok();
    String::from_utf8_lossy(&words).into_owned()
}

async fn is_refused(client: &Client) -> bool {
    client.get("/v1/backends").await.status == 429
}

/// A command that takes a seat until its connection is dropped.
async fn occupy(gateway: &Gateway, sandbox: &Sandbox, key: &str) -> TcpStream {
    let (path, body) = (sandbox.path("/exec"), r#"{"command": "sleep 600"}"#);
    let length = body.len();
    let head = format!("POST {path} HTTP/1.1\r\nX-Key: {key}\r\nContent-Length: {length}\r\n\r\n");
    let stream = begin(gateway, &(head + body)).await;
    // Asking after it could take the seat first.
    tokio::time::sleep(Duration::from_millis(500)).await;
    stream
}

#[tokio::test]
async fn a_head_that_is_slow_or_large_loses_its_connection_and_frees_its_place() {
    let gateway = limited("header_timeout_s = 2\nmax_connections = 2").await;
    let (silent, slow) = (begin(&gateway, "").await, begin(&gateway, "GET /health HT").await);
    gateway.get("/health").await.ok();
    assert_eq!((last_words(silent).await, last_words(slow).await), Default::default());

    let large = format!("GET /health HTTP/1.1\r\nX-Filler: {}\r\n\r\n", "x".repeat(66_000));
    assert!(last_words(begin(&gateway, &large).await).await.starts_with("HTTP/1.1 431"));
}

#[tokio::test]
async fn an_upload_that_stalls_or_is_too_large_changes_nothing() {
    let gateway = limited("stall_timeout_s = 2\nmax_upload = '2Mi'").await;
    let sandbox = gateway.sandbox().await;
    sandbox.write("/tmp/f", "first").await.ok();
    let put = async |length: u64| {
        let path = sandbox.path("/files?path=/tmp/f");
        let request = format!("PUT {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\nx");
        last_words(begin(&gateway, &request).await).await
    };
    let (held, streamed, large) = tokio::join!(put(100), put(2 << 20), put(3 << 20));
    assert!(held.contains("stall_timeout_s"), "{held}");
    assert!(streamed.contains("stall_timeout_s"), "{streamed}");
    assert!(large.starts_with("HTTP/1.1 413") && large.contains("max_upload"), "{large}");

    let just_too_long = [vec![0; 2 << 20], vec![0]].map(std::io::Result::Ok);
    let body = Body::wrap_stream(stream::iter(just_too_long).chain(stream::pending()));
    assert!(
        sandbox.write("/tmp/f", body).await.problem(400, "upload_broken").contains("max_upload")
    );
    assert_eq!(sandbox.sh("ls -A /tmp; cat /tmp/f").await, "f\nfirst");
}

#[tokio::test]
async fn a_reader_that_takes_nothing_loses_its_seat() {
    let gateway = limited("stall_timeout_s = 2\nmax_requests = 1").await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("dd if=/dev/zero of=/tmp/huge bs=1 count=0 seek=1G").await;
    let request = format!("GET {} HTTP/1.1\r\n\r\n", sandbox.path("/files?path=/tmp/huge"));
    let mut reader = begin(&gateway, &request).await;
    let mut status = [0; 12];
    reader.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    eventually("its seat is free", async || !is_refused(&gateway).await).await;
}

#[tokio::test]
async fn a_key_at_its_limit_is_refused_but_its_polls_wait_and_other_keys_are_served() {
    let gateway = limited("max_requests_per_key = 1\nmax_requests = 2").await;
    let keys = [gateway.key(&["a"]).await, gateway.key(&["b"]).await, gateway.key(&["c"]).await];
    let [greedy, second, third] = keys.each_ref().map(|key| gateway.with_key(key));
    let (sandbox, seconds) = (greedy.sandbox().await, second.sandbox().await);

    let seat = occupy(&gateway, &sandbox, &keys[0]).await;
    eventually("its seat is taken", async || is_refused(&greedy).await).await;
    assert!(sandbox.get("").await.problem(429, "overloaded").contains("max_requests_per_key"));
    assert_eq!(seconds.sh("echo served").await, "served");

    let last_seat = occupy(&gateway, &seconds, &keys[1]).await;
    eventually("all seats are taken", async || is_refused(&third).await).await;
    gateway.get("/health").await.ok();

    let poll = json!({"sandbox_id": sandbox.id, "command": "kill -0 $$", "timeout": 1});
    let poll = greedy.request(Method::POST, "/apis/envs/sandbox/v1/run_in_session").json(&poll);
    let mut waiting = poll.send().await.unwrap();
    assert_eq!(waiting.chunk().await.unwrap().unwrap(), " ");
    drop(seat);
    assert_eq!(waiting.json::<serde_json::Value>().await.unwrap()["result"]["exit_code"], 0);

    drop(last_seat);
    for sandbox in [sandbox, seconds] {
        let stop = async || sandbox.client.delete(&sandbox.path("")).await.status == 200;
        eventually("it has a seat to stop with", stop).await;
    }
}

#[tokio::test]
async fn large_bodies_take_turns_in_a_keys_share_of_the_memory() {
    let gateway = limited("max_body_memory = '1Mi'\nmemory_wait_s = 2").await;
    let key = gateway.key(&["greedy"]).await;
    let sandbox = gateway.with_key(&key).sandbox().await;
    let others = gateway.with_key(&gateway.key(&["other"]).await).sandbox().await;
    let exec = async |sandbox: &Sandbox, kib: usize| {
        let body = format!(r#"{{"command": "true"}}{}"#, " ".repeat(kib << 10));
        Reply::to(sandbox.request(Method::POST, "/exec").body(body)).await
    };
    for reply in futures::future::join_all((0..3).map(|_| exec(&sandbox, 300))).await {
        reply.ok();
    }
    let partly = |length: usize| {
        let (path, start) = (sandbox.path("/exec"), " ".repeat(70_000));
        format!("POST {path} HTTP/1.1\r\nX-Key: {key}\r\nContent-Length: {length}\r\n\r\n{start}")
    };
    let too_large = last_words(begin(&gateway, &partly(600_000)).await).await;
    assert!(too_large.contains("half of max_body_memory"), "{too_large}");
    sandbox.sh("truncate -s 600000 /tmp/large").await;
    let read = json!({"sandbox_id": sandbox.id, "path": "/tmp/large"});
    let read = sandbox.client.post("/apis/envs/sandbox/v1/read_file", read).await;
    assert!(read.text().contains("half of max_body_memory"), "{read:?}");

    let stalled = begin(&gateway, &partly(500_000)).await;
    eventually("its share is full", async || exec(&sandbox, 70).await.status == 429).await;
    exec(&sandbox, 1).await.ok();
    exec(&others, 300).await.ok();
    drop(stalled);
    exec(&sandbox, 300).await.ok();
}
