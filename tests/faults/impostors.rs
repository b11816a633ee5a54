//! A workload may replace its agent. That costs its own sandbox, and nothing else.

use std::{convert::Infallible, fs};

use axum::{
    body::{Body, Bytes},
    http::{Request, Response},
};
use futures::{StreamExt, stream};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sandgate_harness::{Reply, json};
use sandgate_link::{calls::HelloReply, wire};
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::{UnixListener, UnixStream},
};

use crate::{machines, memory_mib, on_local};

/// The reply to a command, when `impostor` takes each link in place of the agent.
async fn command_to<F>(impostor: fn(UnixStream) -> F) -> Reply
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut gateway = on_local().config("[sandboxes]\noutage_timeout_s = 5").start().await;
    let (victim, bystander) = (gateway.sandbox().await, gateway.sandbox().await);
    gateway.kill();
    // Under a short name first, since a socket's path may have only 107 bytes.
    let short = gateway.folder().join("impostor");
    let listener = UnixListener::bind(&short).unwrap();
    fs::rename(short, machines(&gateway).join(&victim.id).join("agent.sock")).unwrap();
    tokio::spawn(async move {
        while let Ok((link, _)) = listener.accept().await {
            tokio::spawn(impostor(link));
        }
    });
    gateway.restart();
    let before = memory_mib(&gateway, "VmHWM");

    let command = victim.post("/exec", json!({"command": "true"}));
    let (reply, served) = tokio::join!(command, bystander.sh("echo ok"));
    assert_eq!(served, "ok");
    assert_eq!(victim.stop().await["state"], "stopped");
    assert!(!machines(&gateway).join(&victim.id).exists());
    assert!(memory_mib(&gateway, "VmHWM") < before + 64);
    reply
}

/// Greets as an agent does, and then gives `answer` to every call.
async fn greet_and(link: UnixStream, answer: fn() -> Body) {
    let service = service_fn(move |request: Request<Incoming>| async move {
        let greeting = HelloReply { version: wire::VERSION, boot_id: "impostor".into() };
        let is_hello = request.uri().path() == "/hello";
        let body = if is_hello { Body::new(wire::encode(&greeting, None)) } else { answer() };
        Ok::<_, Infallible>(Response::new(body))
    });
    let server = http2::Builder::new(TokioExecutor::new());
    server.serve_connection(TokioIo::new(link), service).await.ok();
}

#[tokio::test]
async fn an_agent_that_never_answers_is_unreachable() {
    let silent = |mut link: UnixStream| async move { drop(copy(&mut link, &mut sink()).await) };
    command_to(silent).await.problem(503, "sandbox_unreachable");
}

#[tokio::test]
async fn an_agent_that_sends_noise_is_unreachable() {
    let noisy =
        |mut link: UnixStream| async move { while link.write_all(&[0xfe; 4096]).await.is_ok() {} };
    command_to(noisy).await.problem(503, "sandbox_unreachable");
}

#[tokio::test]
async fn a_reply_that_is_garbage_or_endless_is_no_exit_code() {
    command_to(|link| greet_and(link, garbage)).await.problem(502, "agent_failed");
    command_to(|link| greet_and(link, endless)).await.problem(502, "agent_failed");
}

fn garbage() -> Body {
    Body::from(&b"\0\0\0\x03\0\xc1\xc1\xc1"[..])
}

fn endless() -> Body {
    Body::from_stream(stream::repeat(Bytes::from_static(&[0xff; 4096])).map(Ok::<_, Infallible>))
}
