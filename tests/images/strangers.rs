//! Servers that a caller names as a registry, and that the operator never chose.

use std::{convert::Infallible, io::ErrorKind, net::TcpListener};

use axum::{
    Router,
    body::Body,
    extract::Path,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use sandgate_harness::{E2bStandIn, Gateway, json, oci::digest, serve_in_background};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{failure, name_in, named, registry::Registry};

const INTERNAL: &str = "for insiders only";

/// Each repository misbehaves in the way that its name says.
async fn misbehave(
    Path((name, kind, _)): Path<(String, String, String)>,
    headers: HeaderMap,
) -> Response {
    static SPACES: [u8; 1 << 16] = [b' '; 1 << 16];
    let endless = Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>(&SPACES[..])));
    let host = headers[header::HOST].to_str().unwrap();
    match (name.as_str(), kind.as_str()) {
        ("endless-token", _) => {
            let challenge = format!(r#"Bearer realm="http://{host}/v2/endless/token/1""#);
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)]).into_response()
        }
        ("endless-config" | "false-config", "manifests") => {
            json!({"config": {"digest": digest(b""), "size": 1}}).to_string().into_response()
        }
        ("endless-error", _) => (StatusCode::BAD_REQUEST, endless).into_response(),
        ("page" | "false-config", _) => json!(INTERNAL).to_string().into_response(),
        ("error", _) => {
            let complaint = json!({"errors": [{"code": INTERNAL, "message": INTERNAL}]});
            (StatusCode::BAD_REQUEST, complaint.to_string()).into_response()
        }
        _ => endless.into_response(),
    }
}

/// The local backend pulls, and the one for E2B reads an image's settings.
async fn gateway_and_backends() -> (Gateway, [&'static str; 2]) {
    let builder = Gateway::builder().e2b("cloud", &E2bStandIn::start().await);
    (builder.start().await, ["test", "cloud"])
}

#[tokio::test]
async fn an_answer_is_neither_read_without_end_nor_quoted() {
    let server = serve_in_background(Router::new().route("/v2/{a}/{b}/{c}", get(misbehave)));
    let (gateway, backends) = gateway_and_backends().await;
    for backend in backends {
        for (name, expected) in [
            ("endless-manifest", "larger than 8 MiB"),
            ("endless-token", "larger than 8 MiB"),
            ("endless-config", "larger than 8 MiB"),
            ("endless-error", "HTTP 400"),
            ("false-config", "does not match"),
            ("page", "not that of an image registry"),
            ("error", "HTTP 400"),
        ] {
            let start = json!({"image": format!("{server}/{name}:1"), "backend": backend});
            let cause = failure(&gateway, start).await;
            assert!(cause.contains(expected) && !cause.contains(INTERNAL), "{name}: {cause}");
        }
    }
}

#[tokio::test]
async fn a_tenant_cannot_send_the_gateway_to_a_private_address() {
    let (gateway, backends) = gateway_and_backends().await;
    let tenant = gateway.with_key(&gateway.key(&["tenant"]).await);
    let inside = TcpListener::bind("127.0.0.2:0").unwrap();
    let port = inside.local_addr().unwrap().port();
    for backend in backends {
        for host in ["127.0.0.2", "0x7f.2", "2130706434"] {
            let start = json!({"image": format!("{host}:{port}/task:1"), "backend": backend});
            let cause = failure(&tenant, start).await;
            assert!(cause.contains("`private_registries`"), "{host}: {cause}");
        }
    }

    let start = json!({"image": named("task").load(&gateway), "backend": "test"});
    let (sandbox, name) = (tenant.sandbox_with(start).await, format!("127.0.0.2:{port}/task:1"));
    let commit =
        json!({"sandbox_id": sandbox.id, "image_tag": name, "username": "", "password": ""});
    let reply = tenant.post("/apis/envs/sandbox/v1/commit", commit).await.text();
    assert!(reply.contains("`private_registries`"), "{reply}");

    inside.set_nonblocking(true).unwrap();
    assert_eq!(inside.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
async fn a_private_registry_serves_an_admin_and_whoever_names_an_alias() {
    let registry = Registry::public().await;
    let [own, _] = ["own", "mirrored"].map(|name| registry.push(name, named(name)));
    let mirror = format!("[images]\n'public.invalid/*' = '{}'", registry.name("*"));
    let gateway = Gateway::builder().config(&mirror).start().await;
    let admin = gateway.with_key(&gateway.key(&["admin", "--admin"]).await);
    let tenant = gateway.with_key(&gateway.key(&["tenant"]).await);

    assert!(failure(&tenant, json!({"image": own})).await.contains("`private_registries`"));
    assert_eq!(name_in(&admin, json!({"image": own})).await, "own");
    assert_eq!(name_in(&tenant, json!({"image": "public.invalid/mirrored"})).await, "mirrored");
}

#[tokio::test]
async fn a_key_whose_pulls_hang_holds_up_no_other_key() {
    let listed = Gateway::builder().config("images.private_registries = ['127.0.0.1:*']");
    let (gateway, registry) = (listed.start().await, Registry::public().await);
    let slow = gateway.with_key(&gateway.key(&["slow"]).await);
    let other = gateway.with_key(&gateway.key(&["other"]).await);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let starts = (0..9).map(async |index| {
        let start = json!({"image": format!("{address}/task:{index}"), "startup_timeout_s": 3});
        slow.post("/v1/sandboxes", start).await.text()
    });
    let replies = futures::future::join_all(starts).await;
    assert!(replies.iter().any(|reply| reply.contains("this key's other pulls")), "{replies:?}");

    let image = registry.push("task:1", named("task"));
    assert_eq!(name_in(&other, json!({"image": image})).await, "task");
}

#[tokio::test]
async fn a_proxy_on_a_private_address_leads_to_the_internet_and_is_no_registry() {
    let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("localhost:{}", proxy.local_addr().unwrap().port());
    let builder = Gateway::builder().env("HTTPS_PROXY", &format!("http://{address}"));
    let gateway = builder.start().await;
    let tenant = gateway.with_key(&gateway.key(&["tenant"]).await);
    let cause = failure(&tenant, json!({"image": format!("{address}/task:1")})).await;
    assert!(cause.contains("`private_registries`"), "{cause}");

    let first_line = async {
        let mut lines = BufReader::new(proxy.accept().await.unwrap().0).lines();
        lines.next_line().await.unwrap().unwrap()
    };
    let start = failure(&tenant, json!({"image": "public.invalid/task:1"}));
    assert_eq!(tokio::join!(first_line, start).0, "CONNECT public.invalid:443 HTTP/1.1");
}
