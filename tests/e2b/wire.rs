//! The backend and the stand-in's dialect could share one misreading of E2B. So here the backend meets
//! only the answers that the official SDK accepted, and its requests are held against that SDK's.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock, Mutex},
};

use axum::{
    Json, Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use sandgate_backends::{
    Backend, Context, Health, Launch, Machine, NewSnapshot, Source,
    e2b::{E2bBackend, E2bConfig},
};
use sandgate_harness::{Gateway, RecordedRequest, Value, json, serve_in_background};
use sandgate_model::{
    ByteSize, Credentials, DeploymentId, Image, RegistryLogin, Resources, SandboxId, SnapshotId,
    Spec,
};

static RECORDED: LazyLock<Vec<Value>> = LazyLock::new(|| {
    include_str!("sdk-requests.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
});

/// The recorded exchanges of this route, whatever the ids in its path.
fn recorded(method: &Method, path: &str) -> Vec<&'static Value> {
    let shape = |path: &str| {
        let segments = Vec::from_iter(path.split('?').next().unwrap().split('/'));
        let is_id = |pair: &[&str]| {
            ["sandboxes", "templates", "builds", "aliases"].contains(&pair[0])
                && pair[1] != "aliases"
        };
        Vec::from_iter(segments.windows(2).map(|pair| if is_id(pair) { "*" } else { pair[1] }))
            .join("/")
    };
    RECORDED
        .iter()
        .filter(|row| {
            row["method"] == method.as_str() && shape(row["path"].as_str().unwrap()) == shape(path)
        })
        .collect()
}

/// Each field, as its path and its JSON type. Metadata and variables have the caller's own names.
fn fields(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Object(_) if path.ends_with("metadata") || path.ends_with("envs") => {
            [format!("{path}: map")].into()
        }
        Value::Object(map) => {
            map.iter().flat_map(|(name, value)| fields(value, &format!("{path}.{name}"))).collect()
        }
        Value::Array(items) => {
            items.iter().flat_map(|item| fields(item, &format!("{path}[]"))).collect()
        }
        other => [format!("{path}: {:?}", std::mem::discriminant(other))].into(),
    }
}

fn parts(
    headers: impl Iterator<Item = (String, String)>,
    path: &str,
    body: &Value,
) -> BTreeSet<String> {
    let query = path.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
    let headers = headers
        .filter(|(name, _)| !["host", "accept", "user-agent", "content-length"].contains(&&**name));
    let header = |(name, value): (String, String)| match name.starts_with("con")
        || name.ends_with("port")
        || name == "authorization"
    {
        true => format!("{name}: {value}"),
        false => name,
    };
    let query = query.map(|pair| format!("?{}", pair.split('=').next().unwrap()));
    headers.map(header).chain(query).chain(fields(body, "body")).collect()
}

/// The route's recorded successes in turn, and then its last one for good.
fn reply(request: &RecordedRequest, earlier: &[RecordedRequest]) -> Response {
    let turn = earlier
        .iter()
        .filter(|other| (&other.method, other.uri.path()) == (&request.method, request.uri.path()))
        .count();
    // The SDK never lists a template's builds, so there is no recording of this route.
    if request.method == Method::GET && request.uri.path() == "/templates/t1" {
        return Json(json!({"templateID": "t1", "builds": []})).into_response();
    }
    let rows = recorded(&request.method, request.uri.path());
    let row =
        rows.get(turn).or(rows.last()).unwrap_or_else(|| panic!("the SDK has no {request:?}"));
    if request.uri.path() == "/process.Process/Start" {
        let event = json!({"event": {"data": {"stdout": "b2s="}}}).to_string();
        return [&[0][..], &(event.len() as u32).to_be_bytes(), event.as_bytes()]
            .concat()
            .into_response();
    }
    let next =
        (request.method == Method::GET && request.uri.path() == "/v2/sandboxes" && turn == 0)
            .then_some([("x-next-token", "cursor1")]);
    (
        StatusCode::from_u16(row["stub_status"].as_u64().unwrap() as u16).unwrap(),
        next,
        Json(&row["stub_response"]),
    )
        .into_response()
}

#[tokio::test]
async fn it_asks_as_the_sdk_does_and_understands_what_the_sdk_accepts() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let stub = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
        let (request, mut earlier) =
            (RecordedRequest { method, uri, headers, body }, log.lock().unwrap());
        let response = reply(&request, &earlier);
        earlier.push(request);
        std::future::ready(response)
    };
    let url = format!(
        "http://{}",
        serve_in_background(
            Router::new().fallback(stub).layer(axum::extract::DefaultBodyLimit::disable())
        )
    );
    let scratch = Gateway::builder().backends("").start().await;
    // Any variable that is set will do for a key.
    let config: E2bConfig =
        serde_json::from_value(json!({"api_url": url, "sandbox_url": url, "api_key_env": "PATH", "architecture": std::env::consts::ARCH}))
            .unwrap();
    let context = Context::new("cloud".into(), DeploymentId::random(), scratch.folder());
    let backend = E2bBackend::new(config, &context).unwrap();

    let credentials =
        Some(RegistryLogin::Caller(Credentials { username: "u".into(), password: "p".into() }));
    let image = Image {
        reference: crate::templates::image(&scratch),
        pull: sandgate_model::PullPolicy::Always,
        credentials,
        vouched: true,
    };
    let (resources, hour) = (
        Resources { millicpus: 2000, memory: ByteSize::gib(1), ..Resources::default() },
        std::time::Duration::from_secs(3600),
    );
    let spec = Spec {
        resources,
        network: false,
        own_kernel: false,
        idle_timeout: hour,
        max_lifetime: hour,
    };
    let launch = Launch::new(SandboxId::random(), Source::Image(image), spec, hour);
    let progress = tokio::sync::watch::Sender::default();
    let machine = Machine {
        sandbox: launch.sandbox.clone(),
        handle: backend.create(&launch, &progress).await.unwrap().handle,
        stale_until: None,
    };
    assert!(machine.handle.as_ref().unwrap().starts_with("isb0001/"));
    assert_eq!(backend.inspect(&machine).await.unwrap(), Health::Running);
    assert_eq!(backend.list().await.unwrap(), []);
    let snapshot = backend
        .snapshot(&machine, &NewSnapshot { id: SnapshotId::random(), stored: None })
        .await
        .unwrap()
        .handle;
    assert_eq!(snapshot, "team/snap:default");
    backend.delete_snapshot(&snapshot).await.unwrap();
    backend.pause(&machine).await.unwrap();
    backend.resume(&machine, hour, &progress).await.unwrap();
    // The second finds it gone.
    backend.destroy(&machine).await.and(backend.destroy(&machine).await).unwrap();

    let seen = seen.lock().unwrap();
    assert_eq!(
        BTreeSet::from_iter(
            seen.iter().map(|request| (request.method.as_str(), request.uri.path()))
        )
        .len(),
        15
    );
    for RecordedRequest { method, uri, headers, body } in seen.iter() {
        let json = serde_json::from_slice(body)
            .or_else(|_| serde_json::from_slice(body.get(5..).unwrap_or_default()));
        let headers = headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()));
        let mut unknown = parts(headers, &uri.to_string(), &json.unwrap_or_default());
        for row in recorded(method, uri.path()) {
            let headers = row["headers"]
                .as_object()
                .unwrap()
                .iter()
                .map(|(name, value)| (name.clone(), value.as_str().unwrap().into()));
            let body = row.get("body").unwrap_or(&row["envelopes"][0]["json"]);
            unknown = &unknown - &parts(headers, row["path"].as_str().unwrap(), body);
        }
        // E2B's API specification has these, which the SDK was not recorded sending.
        let specified = |part: &str| {
            matches!(
                (uri.path().rsplit('/').next(), part.split(':').next()),
                (Some("snapshots"), Some("idempotency-key"))
                    | (Some("connect"), Some("body.timeout"))
                    | (Some("t1"), Some("x-api-key" | "body"))
            )
        };
        unknown.retain(|part| !specified(part));
        assert!(unknown.is_empty(), "{method} {uri}: the SDK never sends {unknown:?}");
    }
}
