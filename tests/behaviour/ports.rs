//! Servers inside a sandbox.

use std::{fs, path::Path, process::Command, sync::LazyLock};

use futures::{SinkExt, StreamExt};
use reqwest::Method;
use sandgate_harness::{Client, Events, Gateway, Reply, Sandbox, eventually, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::{
    connect_async,
    tungstenite::{Error, Message, protocol::frame::coding::CloseCode},
};

const HTTP: &str = "/ports/8000/http";

static SERVER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let source = sandgate_harness::repository_file("tests/behaviour/programs/server.rs");
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.arg(source).args(["--edition=2024", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"]);
    assert!(rustc.arg("--out-dir").arg(folder.path()).status().unwrap().success());
    fs::read(folder.path().join("server")).unwrap()
});

async fn serving(client: &Client) -> Sandbox {
    let sandbox = client.sandbox().await;
    sandbox.write("/tmp/server", SERVER.clone()).await.ok();
    sandbox.post("/processes", json!({"command": "chmod +x /tmp/server; /tmp/server"})).await.ok();
    eventually("it listens", async || sandbox.get(HTTP).await.status == 200).await;
    sandbox
}

fn tunnel_url(sandbox: &Sandbox, port: u16) -> String {
    sandbox.client.url.replace("http", "ws") + &sandbox.path(&format!("/ports/{port}/tcp"))
}

fn noise(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

#[tokio::test]
async fn requests_and_responses_pass_unchanged() {
    let gateway = Gateway::start().await;
    let sandbox = serving(&gateway).await;
    let request = sandbox.request(Method::PATCH, &format!("{HTTP}/a%2Fb//c/?x=%20&y"));
    let head = Reply::to(request.header("X-Mine", "1")).await.text();
    assert!(head.starts_with("PATCH /a%2Fb//c/?x=%20&y HTTP/1.1\r\n"), "{head}");
    assert!(head.contains("X-Mine: 1\r\n") && head.contains("Host: localhost:8000\r\n"), "{head}");
    assert!(sandbox.get(&format!("{HTTP}?q")).await.text().starts_with("GET /?q "));

    let body = noise(12 << 20);
    let request = sandbox.request(Method::POST, &format!("{HTTP}/body")).body(body.clone());
    assert!(Reply::to(request).await.bytes == body);
}

#[tokio::test]
async fn a_faulty_server_is_never_taken_for_a_sound_one() {
    let gateway = Gateway::start().await;
    let sandbox = serving(&gateway).await;
    assert!(sandbox.get("/ports/8001/http/").await.problem(502, "port_closed").contains("8001"));
    sandbox.get(&format!("{HTTP}/garbage")).await.problem(502, "bad_response");
    let short = sandbox.request(Method::GET, &format!("{HTTP}/short")).send();
    assert!(async { short.await?.bytes().await }.await.is_err());
}

#[tokio::test]
async fn a_server_gets_no_gateway_credential_and_no_hold_on_its_origin() {
    let gateway = Gateway::start().await;
    let key = gateway.key(&["team"]).await;
    let sandbox = serving(&gateway.with_key(&key)).await;
    let keyless = || gateway.request(Method::GET, &sandbox.path(HTTP));
    Reply::to(keyless()).await.problem(401, "unauthenticated");
    let stranger = gateway.key(&["other"]).await;
    Reply::to(keyless().bearer_auth(stranger)).await.problem(404, "not_found");

    let everywhere = (keyless().basic_auth("", Some(&key)))
        .header("XRL-Authorization", format!("Bearer {key}"))
        .header("X-Key", &key)
        .header("X-API-Key", &key)
        .header("Cookie", format!("a=1; sandgate_session={key}; b=2"));
    let head = Reply::to(everywhere).await.text();
    assert!(!head.contains(&key) && !head.contains("Authorization"), "{head}");
    assert!(head.contains("Cookie: a=1; b=2\r\n"), "{head}");
    let head = Reply::to(keyless().header("X-Key", &key).bearer_auth("theirs")).await.text();
    assert!(head.contains("Authorization: Bearer theirs\r\n") && !head.contains(&key), "{head}");

    let reply = sandbox.get(&format!("{HTTP}/overreach")).await;
    let values = |name| reply.headers.get_all(name).iter().collect::<Vec<_>>();
    assert_eq!(reply.status, 418);
    assert_eq!(values("content-security-policy"), ["default-src *", "sandbox"]);
    assert_eq!(values("set-cookie"), ["app=1"]);
    assert_eq!(values("location"), [&sandbox.path(&format!("{HTTP}/login"))]);
    assert!(values("service-worker-allowed").is_empty());
}

#[tokio::test]
async fn an_endless_response_streams_until_the_caller_hangs_up() {
    let gateway = Gateway::start().await;
    let sandbox = serving(&gateway).await;
    let mut events = Events::open(sandbox.request(Method::GET, &format!("{HTTP}/events"))).await;
    assert_eq!([events.next().await.name, events.next().await.name], ["tick", "tick"]);
    drop(events);
    eventually("the server knows", async || sandbox.read("/tmp/hung-up").await.status == 200).await;
}

#[tokio::test]
async fn an_upgraded_connection_carries_bytes_both_ways() {
    let gateway = Gateway::start().await;
    let sandbox = serving(&gateway).await;
    let request = sandbox.request(Method::GET, &format!("{HTTP}/socket"));
    let request =
        request.header("Connection", "keep-alive, Upgrade").header("Upgrade", "websocket");
    let response = request.send().await.unwrap();
    assert_eq!(response.headers()["upgrade"], "websocket");
    let mut socket = response.upgrade().await.unwrap();
    socket.write_u32(0xff00_8102).await.unwrap();
    assert_eq!(socket.read_u32().await.unwrap(), 0xff00_8102);
    socket.write_all(b"bye").await.unwrap();
    assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_tunnel_carries_raw_tcp_and_says_how_it_ended() {
    let gateway = Gateway::start().await;
    let sandbox = serving(&gateway).await;
    let open = async |port| connect_async(tunnel_url(&sandbox, port)).await.map(|opened| opened.0);
    let close_code = |message| match message {
        Some(Ok(Message::Close(Some(frame)))) => frame.code,
        other => panic!("{other:?}"),
    };
    assert!(matches!(open(9002).await, Err(Error::Http(response)) if response.status() == 502));

    let mut echo = open(9000).await.unwrap();
    echo.send(Message::binary(&b"\xff"[..])).await.unwrap();
    assert_eq!(echo.next().await.unwrap().unwrap().into_data(), &b"\xff"[..]);
    echo.send(Message::text("bye")).await.unwrap();
    assert_eq!(close_code(echo.next().await), CloseCode::Normal);

    let (mut sink, sent) = (open(9001).await.unwrap(), noise(6 << 20));
    sink.send(Message::binary(sent.clone())).await.unwrap();
    sink.close(None).await.unwrap();
    assert!(matches!(sink.next().await, Some(Ok(Message::Close(_)))));
    eventually("it is saved", async || sandbox.read("/tmp/received").await.status == 200).await;
    assert!(sandbox.read("/tmp/received").await.bytes == sent);

    let mut cut = open(9000).await.unwrap();
    sandbox.stop().await;
    assert!(matches!(close_code(cut.next().await), CloseCode::Error | CloseCode::Normal));
}
