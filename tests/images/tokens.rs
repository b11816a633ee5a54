//! Signing in as the large public registries have it: with tokens that expire, and layers in a store.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Redirect, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandgate_harness::{Client, Gateway, json, serve_in_background};

use crate::{
    failure, name_in, named,
    registry::{PASSWORD, Registry, USER, login},
};

/// Stands before a real registry. Its token changes once a manifest has been read.
struct Front {
    registry: String,
    store: String,
    token: AtomicUsize,
}

fn authorization(request: &Request) -> Option<String> {
    Some(request.headers().get(header::AUTHORIZATION)?.to_str().unwrap().to_owned())
}

async fn forward(registry: &str, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let forwarded = Client::new(&format!("http://{registry}"))
        .request(head.method, &head.uri.to_string())
        .headers(head.headers)
        .body(axum::body::to_bytes(body, usize::MAX).await.unwrap());
    axum::http::Response::from(forwarded.send().await.unwrap()).into_response()
}

async fn guard(State(front): State<Arc<Front>>, request: Request) -> Response {
    let (uri, token) = (request.uri().to_string(), front.token.load(SeqCst));
    let shown = authorization(&request).unwrap_or_default();
    if let Some(query) = uri.strip_prefix("/token?") {
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
        let asks_well = query.starts_with("scope=repository%3Ateam%2Ftask%3Apull")
            && query.ends_with("&service=a%2C+b");
        if shown != login || !asks_well {
            return StatusCode::UNAUTHORIZED.into_response();
        }
        return json!({"access_token": token.to_string()}).to_string().into_response();
    }
    if shown != format!("Bearer {token}") {
        let host = request.headers()[header::HOST].to_str().unwrap();
        let challenge = format!(r#"Bearer realm="http://{host}/token",service="a, b""#);
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)]).into_response();
    }
    if uri.contains("/manifests/") {
        front.token.fetch_add(1, SeqCst);
    } else if request.method() == "GET" {
        return Redirect::temporary(&format!("http://{}{uri}", front.store)).into_response();
    }
    forward(&front.registry, request).await
}

#[tokio::test]
async fn a_token_is_renewed_for_pulls_and_pushes_and_never_reaches_the_store() {
    let (gateway, real) = (Gateway::start().await, Registry::public().await);
    real.push("team/task:1", named("task"));
    let registry = real.name("").trim_end_matches('/').to_owned();
    let shown_to_store = Arc::new(Mutex::new(Vec::new()));
    let (shown, behind) = (shown_to_store.clone(), registry.clone());
    let store = serve_in_background(Router::new().fallback(async move |request: Request| {
        shown.lock().unwrap().push(authorization(&request));
        forward(&behind, request).await
    }));
    let front = Arc::new(Front { registry, store: store.to_string(), token: 0.into() });
    let front = serve_in_background(Router::new().fallback(guard).with_state(front));

    let [image, result] = [1, 2].map(|tag| format!("{front}/team/task:{tag}"));
    assert!(failure(&gateway, json!({"image": image})).await.contains("denied access"));
    let sandbox = gateway.sandbox_with(json!({"image": image, "registry_login": login()})).await;
    sandbox.sh("echo changed >>/name").await;
    let commit = json!({"sandbox_id": sandbox.id, "image_tag": result, "username": USER, "password": PASSWORD});
    let reply = gateway.post("/apis/envs/sandbox/v1/commit", commit).await.json();
    assert_eq!(reply["result"]["phase"], "SUCCEEDED", "{reply}");
    let copy = json!({"image": result, "registry_login": login()});
    assert_eq!(name_in(&gateway, copy).await, "taskchanged");

    let shown = shown_to_store.lock().unwrap();
    assert!(!shown.is_empty() && shown.iter().all(Option::is_none), "{shown:?}");
}
