//! Forks, through `/v1`, of sandboxes that were made through the E2B dialect.

use jiff::Timestamp;
use reqwest::Method;
use sandgate_harness::{Gateway, Reply, Sandbox, Value, json};

/// The sandbox as `GET /sandboxes/{id}` shows it.
async fn e2b_view(sandbox: &Sandbox) -> Value {
    sandbox.client.get(&format!("/sandboxes/{}", sandbox.id)).await.ok()
}

/// The folder and the home of a process that E2B's SDK starts without naming a user or a folder.
async fn default_folder_and_home(sandbox: &Sandbox) -> String {
    let process = json!({"process": {"cmd": "sh", "args": ["-c", "echo $PWD $HOME >/tmp/login"]}});
    let message = process.to_string().into_bytes();
    let frame = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
    let request = (sandbox.client.request(Method::POST, "/process.Process/Start"))
        .header("E2b-Sandbox-Id", &sandbox.id)
        .header("X-Access-Token", e2b_view(sandbox).await["envdAccessToken"].as_str().unwrap());
    Reply::to(request.body(frame)).await.ok();
    sandbox.sh("cat /tmp/login && rm /tmp/login").await
}

#[tokio::test]
async fn a_v1_fork_inherits_what_an_e2b_fork_does_except_the_timeout() {
    let gateway = Gateway::start().await;
    let steps = json!([{"type": "WORKDIR", "args": ["/task"]}, {"type": "USER", "args": ["root"]}]);
    gateway.build_template("task", steps).await;
    let create = json!({
        "templateID": "task",
        "timeout": 600,
        "autoPause": true,
        "autoResume": {"enabled": true},
        "network": {"allowPublicTraffic": true},
    });
    let original = gateway.attach(&gateway.post("/v2/sandboxes", create).await.ok()["sandboxID"]);
    let [fork] = original.fork().await;

    for (which, sandbox) in [("the original", &original), ("the fork", &fork)] {
        let view = e2b_view(sandbox).await;
        let login = default_folder_and_home(sandbox).await;
        let expected = json!([
            "/task /root",
            {"autoResume": true, "onTimeout": "pause"},
            {"allowPublicTraffic": true},
        ]);
        assert_eq!(json!([login, view["lifecycle"], view["network"]]), expected, "in {which}");
    }
    let deadline = async |sandbox| {
        e2b_view(sandbox).await["endAt"].as_str().unwrap().parse::<Timestamp>().unwrap()
    };
    assert!(deadline(&fork).await > deadline(&original).await);
}
