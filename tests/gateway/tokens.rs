//! Sandboxes' own tokens, as E2B's dialect uses them.

use reqwest::Method;
use sandgate_harness::{Gateway, Reply, Value, image, json};

async fn create(gateway: &Gateway) -> Value {
    gateway.post("/v2/sandboxes", json!({"templateID": "base"})).await.ok()
}

fn configured() -> sandgate_harness::Builder {
    Gateway::builder().config(&format!("[images]\nbase = \"{}\"", image()))
}

async fn envd(
    gateway: &Gateway,
    sandbox: &Value,
    method: Method,
    path: &str,
    body: &[u8],
) -> Reply {
    let request = gateway
        .request(method, path)
        .header("E2b-Sandbox-Id", sandbox["sandboxID"].as_str().unwrap())
        .header("X-Access-Token", sandbox["envdAccessToken"].as_str().unwrap());
    Reply::to(request.body(body.to_vec())).await
}

async fn write(gateway: &Gateway, sandbox: &Value) -> Reply {
    envd(gateway, sandbox, Method::POST, "/files?path=note", b"kept").await
}

#[tokio::test]
async fn a_token_outlives_a_restart_but_not_its_secret() {
    let mut gateway = configured().start().await;
    let sandbox = create(&gateway).await;

    gateway.restart();
    write(&gateway, &sandbox).await.ok();

    gateway.restart_with(|builder| builder.env("SANDGATE_TOKEN_SECRET", "a secret that is new"));
    assert_eq!(write(&gateway, &sandbox).await.json()["code"], 401);
    let connect = format!("/v2/sandboxes/{}/connect", sandbox["sandboxID"].as_str().unwrap());
    write(&gateway, &gateway.post(&connect, json!({})).await.ok()).await.ok();
}

#[tokio::test]
async fn commands_and_files_need_no_database() {
    let gateway = configured().start().await;
    let sandbox = create(&gateway).await;
    let alter = async |statement| {
        sqlx::query(statement).execute(&mut gateway.database().await).await.unwrap()
    };
    alter("ALTER TABLE sandboxes RENAME TO away").await;

    let written = write(&gateway, &sandbox).await;
    let start = br#"{"process":{"cmd":"cat","args":["note"]}}"#;
    let frame = [&[0, 0, 0, 0, start.len() as u8], &start[..]].concat();
    let events = envd(&gateway, &sandbox, Method::POST, "/process.Process/Start", &frame).await;
    let read = envd(&gateway, &sandbox, Method::GET, "/files?path=note", b"").await;

    alter("ALTER TABLE away RENAME TO sandboxes").await;
    written.ok();
    assert!(events.text().contains(r#""stdout":"a2VwdA==""#), "{}", events.text());
    assert_eq!(read.text(), "kept");
}
