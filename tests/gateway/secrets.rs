//! What callers entrust to the gateway is in no log, metric, report or row.

use reqwest::Method;
use rustix::process::Signal;
use sandgate_harness::{Gateway, Reply, json};
use sqlx::{AssertSqlSafe, Row};

const SECRET: &str = "hunter2";

async fn all_text_in_the_database(gateway: &Gateway) -> String {
    let tables = match gateway.database_url().starts_with("sqlite") {
        true => "SELECT name FROM sqlite_master WHERE type = 'table'",
        false => "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = 'public'",
    };
    let (mut database, mut text) = (gateway.database().await, String::new());
    let tables: Vec<String> = sqlx::query_scalar(tables).fetch_all(&mut database).await.unwrap();
    for table in tables.iter().filter(|table| !table.starts_with("_sqlx")) {
        let select = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}")));
        for row in select.fetch_all(&mut database).await.unwrap() {
            text.extend((0..row.len()).filter_map(|column| row.try_get::<String, _>(column).ok()));
        }
    }
    text
}

#[tokio::test]
async fn no_secret_is_logged_stored_or_shown() {
    let admin_key = format!("the-admin-key-is-{SECRET}");
    let builder = Gateway::builder().env("RUST_LOG", "debug").env("SANDGATE_ADMIN_KEY", &admin_key);
    let mut gateway = builder.start().await;
    let key = gateway.key(&["team"]).await;
    let (team, admin) = (gateway.with_key(&key), gateway.with_key(&admin_key));
    let (env, login) = (json!({"TOKEN": SECRET}), json!({"username": "me", "password": SECRET}));

    let start = team.request(Method::POST, "/v1/sandboxes").header("Idempotency-Key", SECRET);
    let started = Reply::to(start.json(&json!({"image": "host", "env": env}))).await.ok();
    let sandbox = team.attach(&started["id"]);
    sandbox.run(&format!("echo {SECRET}; echo $TOKEN >&2; exit 1")).await;
    sandbox.write(&format!("/tmp/{SECRET}"), SECRET).await.ok();
    sandbox.read(&format!("/{SECRET}")).await.problem(404, "not_found_in_sandbox");
    sandbox.post("/snapshots", json!({})).await.ok();
    let e2b = team.post("/v2/sandboxes", json!({"templateID": "host", "envVars": env})).await.ok();

    // The gateway itself stands for a registry that does not have the image.
    let image = format!("{}/private:1", gateway.url.trim_start_matches("http://"));
    let rock = json!({"image": image, "registry_username": "me", "registry_password": SECRET});
    let mut shown = vec![
        admin.post("/v1/sandboxes", json!({"image": image, "registry_login": login})).await,
        admin.post("/apis/envs/sandbox/v1/start", rock).await,
        gateway.with_key(&format!("sg_{SECRET}")).get("/v1/sandboxes").await,
        gateway.get(&format!("/files?path=x&signature=v1_{SECRET}")).await,
    ];
    shown[0].problem(424, "start_failed");
    for path in ["/metrics", "/v1/sandboxes", "/v1/snapshots", &sandbox.path("/receipt")] {
        shown.push(admin.get(path).await);
        shown.last().unwrap().ok();
    }
    gateway.signal(Signal::TERM);
    assert!(gateway.wait().success());

    let (stored, shown) = (all_text_in_the_database(&gateway).await, shown.iter().map(Reply::text));
    assert!(stored.contains(&sandbox.id) && gateway.log().contains(&sandbox.id));
    for text in shown.chain([stored, gateway.log()]) {
        for secret in [SECRET, &key, e2b["envdAccessToken"].as_str().unwrap()] {
            let found = text.lines().find(|line| line.contains(secret));
            assert!(found.is_none(), "{secret} is in: {found:?}");
        }
    }
}
