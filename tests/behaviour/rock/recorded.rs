//! Replays exchanges that were recorded from ROCK 1.11.0, and demands the same replies.
//!
//! `$SANDBOX_ID` is a running sandbox of the user `rec`, whose image has `IMAGE_VAR` and an account
//! `agent`. `$NEW_ID` is an unused id.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{
    Method,
    multipart::{Form, Part},
};
use sandgate_harness::{Client, Gateway, Reply, Value, eventually, image, json};

use super::{Enveloped, ROCK};

const RECORDED: &str = include_str!("recorded.jsonl");
/// Needs a start that hangs, and so has a test of its own.
const PENDING: &str = "status_pending";
/// What differs between any two deployments, and prose. Only its presence is compared.
const FREE_FORM: [&str; 14] = [
    "host_name",
    "host_ip",
    "port_mapping",
    "gateway_version",
    "swe_rex_version",
    "disk",
    "disk_limit_rootfs",
    "message",
    "error",
    "failure_reason",
    "detail",
    "expect_string",
    "timestamp",
    "image_pull",
];

#[tokio::test]
async fn every_recorded_exchange_gets_rocks_reply() {
    let config = format!(
        "[images]\n'python:3.11' = '{}'\n[sandboxes]\nenv = {{ IMAGE_VAR = 'from-image' }}",
        image()
    );
    let gateway = Gateway::builder().config(&config).start().await;
    let start = json!({"method": "POST", "path": format!("{ROCK}/start"), "headers": {"X-User-Id": "rec"}, "json": {"image": "python:3.11"}});
    let sandbox = gateway.attach(&send(&gateway, &start).await.result()["sandbox_id"]);
    sandbox.sh("useradd agent").await;
    let backend = gateway.get("/v1/backends").await.ok()["backends"][0].take();
    let keeps_files = !backend["restart"].is_null();
    let has_accounts =
        sandbox.exec(json!({"command": "whoami", "user": "agent"})).await.success() == "agent";

    let mut faults = Vec::new();
    for (number, line) in RECORDED.lines().enumerate() {
        let new_id = format!("new-{number}-{}", sandbox.id);
        let line = line.replace("$SANDBOX_ID", &sandbox.id).replace("$NEW_ID", &new_id);
        let mut exchange: Value = serde_json::from_str(&line).unwrap();
        let name = exchange["name"].as_str().unwrap().to_owned();
        let expected = &mut exchange["response"];
        match name.as_str() {
            PENDING => continue,
            // What docs/rock.md says of backends that lack these.
            "status_kept_after_stop" if !keeps_files => {
                *expected = json!({"result": {"state": "deleted"}})
            }
            "restart" if !keeps_files => {
                *expected = json!({"status": "Failed", "result": {"code": 4000}})
            }
            "session_remote_user" if !has_accounts => expected["result"]["output"] = "root".into(),
            _ => {}
        }
        for step in exchange["setup"].as_array().unwrap() {
            send(&gateway, step).await.ok();
        }
        faults.extend(replay(&gateway, &exchange).await);
        gateway.post(&format!("{ROCK}/stop"), json!({"sandbox_id": new_id})).await.result();
        gateway.post(&format!("{ROCK}/delete"), json!({"sandbox_id": new_id})).await.result();
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[tokio::test]
async fn a_start_that_hangs_is_pending_until_it_is_stopped() {
    let silent_registry = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let slow_image = format!("{}/slow:1", silent_registry.local_addr().unwrap());
    let line = RECORDED.lines().find(|line| line.contains(PENDING)).unwrap();
    let line = line.replace("$NEW_ID", "slow").replace("python:3.11", &slow_image);
    let exchange: Value = serde_json::from_str(&line).unwrap();
    let gateway = Gateway::start().await;

    let poll = async {
        let exists = async || gateway.get("/v1/sandboxes/slow").await.status == 200;
        eventually("the start is on record", exists).await;
        replay(&gateway, &exchange).await
    };
    let (started, faults) = tokio::join!(send(&gateway, &exchange["setup"][0]), poll);
    assert_eq!(started.result()["sandbox_id"], "slow");
    assert!(faults.is_empty(), "{faults:#?}");

    let listed = gateway.get(&format!("{ROCK}/sandboxes")).await.result();
    assert_eq!(listed["items"][0]["is_alive"], false);
    gateway.post(&format!("{ROCK}/stop"), json!({"sandbox_id": "slow"})).await.result();
    assert_eq!(gateway.get("/v1/sandboxes/slow").await.ok()["end_reason"], "requested");
}

async fn replay(client: &Client, exchange: &Value) -> Vec<String> {
    let reply = send(client, &exchange["request"]).await;
    let name = exchange["name"].as_str().unwrap();
    let mut faults = Vec::new();
    compare(&format!("{name} HTTP"), &exchange["http_status"], &reply.status.into(), &mut faults);
    compare(name, &exchange["response"], &reply.json(), &mut faults);
    faults
}

async fn send(client: &Client, step: &Value) -> Reply {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let method = Method::from_bytes(text(&step["method"]).as_bytes()).unwrap();
    let mut request = client.request(method, &text(&step["path"]));
    for (name, value) in step["headers"].as_object().into_iter().flatten() {
        request = request.header(name, text(value));
    }
    if let Some(parts) = step["multipart"].as_array() {
        let content = |part: &Value| match part["base64"].as_str() {
            Some(bytes) => Part::bytes(BASE64_STANDARD.decode(bytes).unwrap())
                .file_name(text(&part["filename"])),
            None => Part::text(text(&part["value"])),
        };
        let add = |form: Form, part: &Value| form.part(text(&part["name"]), content(part));
        request = request.multipart(parts.iter().fold(Form::new(), add));
    } else if step["json"].is_object() {
        request = request.json(&step["json"]);
    }
    Reply::to(request).await
}

/// Our reply may have more keys than ROCK's, and may leave out one whose value would be null.
fn compare(place: &str, recorded: &Value, ours: &Value, faults: &mut Vec<String>) {
    match (recorded, ours) {
        (Value::Object(recorded), Value::Object(fields)) => {
            for (key, recorded) in recorded {
                let same = match key.as_str() {
                    "rock_authorization_encrypted" => !fields.contains_key(key),
                    // ROCK leaves these out of a start's reply.
                    "cpus" | "memory" if recorded.is_null() => true,
                    key if FREE_FORM.contains(&key) => {
                        recorded.is_null() || fields.contains_key(key)
                    }
                    key if key.ends_with("_time") => recorded.is_null() == ours[key].is_null(),
                    key => {
                        compare(&format!("{place}.{key}"), recorded, &ours[key], faults);
                        true
                    }
                };
                faults.extend(
                    (!same).then(|| format!("{place}.{key}: {}, not {recorded}", ours[key])),
                );
            }
        }
        (Value::Array(recorded), Value::Array(ours)) if recorded.len() == ours.len() => {
            recorded
                .iter()
                .zip(ours)
                .for_each(|(recorded, ours)| compare(place, recorded, ours, faults));
        }
        _ if recorded == ours => {}
        _ => faults.push(format!("{place}: {ours}, not {recorded}")),
    }
}
