//! Snapshots and built images in the `[storage]` registry, shared by gateways with data folders of their own.

use std::process::Command;

use reqwest::Method;
use rustix::process::Signal;
use sandgate_harness::{Builder, Gateway, Value, eventually, json};

use crate::{
    named,
    registry::{PASSWORD, Registry, USER},
    run,
};

fn with_storage(registry: &Registry) -> Builder {
    let host = registry.address();
    let config = format!(
        "[storage]\nregistry = '{host}/store/'
         [registries.'{host}']\nusername = '{USER}'\npassword_env = 'PASSWORD'\nkeys = ['*']"
    );
    Gateway::builder().config(&config).env("PASSWORD", PASSWORD)
}

#[tokio::test]
async fn a_snapshot_starts_on_another_node_and_no_variable_reaches_the_registry() {
    let registry = Registry::private().await;
    let first =
        with_storage(&registry).config("[sandboxes.env]\nPROXY = 'operators-secret'").start().await;
    let second = first.another_node();
    let image = registry.push("task:1", named("a"));
    let original =
        first.sandbox_with(json!({"image": image, "env": {"TOKEN": "callers-secret"}})).await;
    original.sh("rm /name; echo changed-$((6 * 7)) >/file").await;
    let _: [_; 2] = original.fork().await;
    assert!(registry.stored_images().is_empty());

    let id = original.post("/snapshots", json!({})).await.ok()["id"].take();
    let copy = second.sandbox_with(json!({"snapshot": id})).await;
    assert_eq!(
        copy.sh("test ! -e /name && echo $TOKEN $(cat /file)").await,
        "callers-secret changed-42"
    );
    let pushed = registry.all_content();
    assert!(pushed.contains("changed-42"));
    for secret in ["callers-secret", "operators-secret", PASSWORD] {
        assert!(!pushed.contains(secret), "{secret}");
    }
    assert_eq!(
        first.count("SELECT COUNT(*) FROM snapshots WHERE record LIKE '%-secret%'").await,
        0
    );

    second.delete(&format!("/v1/snapshots/{}", id.as_str().unwrap())).await.ok();
    assert_eq!(registry.stored_images().len(), 1);
    copy.stop().await;
    eventually("nothing is left", async || {
        first.count("SELECT COUNT(*) FROM snapshots").await == 0
    })
    .await;
    assert!(registry.stored_images().is_empty());
}

#[tokio::test]
async fn two_nodes_share_a_build_that_no_other_key_can_name() {
    let registry = Registry::private().await;
    let first = with_storage(&registry).start().await;
    let second = first.another_node();
    let dockerfile = format!(
        "FROM {}\nARG SECRET\nRUN sleep 1; echo ran\nCMD [\"id\"]",
        registry.push("task:1", named("a"))
    );
    first.key(&["admin", "--admin"]).await;
    let (owner, stranger) = (first.key(&["owner"]).await, first.key(&["stranger"]).await);
    eventually("both know the keys", async || {
        second.with_key(&stranger).get("/v1/images").await.status == 200
            && second.get("/v1/images").await.status == 401
    })
    .await;
    let build = async |gateway: &Gateway| {
        let client = gateway.with_key(&owner);
        let built = client
            .build(r#"task&build_args={"SECRET":"an-argument"}"#, &dockerfile)
            .await
            .success();
        let sandbox = client.sandbox_with(json!({"image": "task"})).await;
        assert_eq!(sandbox.sh("cat /name").await, "a");
        built.output().len()
    };
    let (here, there) = tokio::join!(build(&first), build(&second));
    assert_eq!(here + there, 1);

    let [stored] = &registry.stored_images()[..] else { panic!("{:?}", registry.stored_images()) };
    let inspect =
        ["inspect", "--config", "--tls-verify=false", &format!("--creds={USER}:{PASSWORD}")];
    let config = run(Command::new("skopeo").args(inspect).arg(format!("docker://{stored}")));
    assert_eq!(serde_json::from_str::<Value>(&config).unwrap()["config"]["Cmd"], json!(["id"]));
    assert!(!registry.all_content().contains("an-argument"));

    let stranger = second.with_key(&stranger);
    let sandbox = stranger.sandbox_with(json!({"image": "host"})).await;
    for name in [stored.clone(), stored.replace("127.0.0.1", "localhost")] {
        stranger
            .post("/v1/sandboxes", json!({"image": name}))
            .await
            .problem(422, "invalid_request");
        stranger.build("copy", &format!("FROM {name}")).await.failure("invalid_request");
        let commit = json!({"sandbox_id": sandbox.id, "image_tag": name, "username": USER, "password": PASSWORD});
        assert!(
            stranger.post("/apis/envs/sandbox/v1/commit", commit).await.text().contains("reserved")
        );
    }
    assert_eq!(stranger.images().await, [format!("pulled {}", registry.name("task:1"))]);
}

#[tokio::test]
async fn the_registry_replaces_a_lost_local_copy_and_its_outage_is_retryable() {
    let registry = Registry::private().await;
    let mut gateway = with_storage(&registry).start().await;
    gateway
        .build("task", &format!("FROM {}\nRUN echo b >/name", registry.push("task:1", named("a"))))
        .await
        .success();
    gateway.kill();
    std::fs::rename(gateway.data_dir().join("local"), gateway.folder().join("lost")).unwrap();
    gateway.restart();
    let sandbox = gateway.sandbox_with(json!({"image": "task"})).await;
    assert_eq!(sandbox.sh("cat /name").await, "b");

    let doctor = || String::from_utf8(gateway.cli(&["doctor"]).output().unwrap().stdout).unwrap();
    assert!(doctor().contains("ok    storage"));
    drop(registry);
    assert!(doctor().contains("FAIL  storage"));
    sandbox.post("/snapshots", json!({})).await.problem(503, "backend_unavailable");
}

#[tokio::test]
async fn a_fork_that_does_not_fit_overflows_to_another_backend() {
    let registry = Registry::private().await;
    let backends =
        "[backends.near]\nkind = 'local'\nmax_sandboxes = 2\n[backends.far]\nkind = 'local'";
    let gateway = with_storage(&registry).backends(backends).start().await;
    let start =
        json!({"image": registry.push("task:1", named("a")), "backend": "near", "env": {"A": "1"}});
    let original = gateway.sandbox_with(start).await;
    original.sh("echo changed >/name").await;

    let mut backends = Vec::new();
    for copy in original.fork::<3>().await {
        assert_eq!(copy.sh("echo $A $(cat /name)").await, "1 changed");
        backends.push(copy.stop().await["backend"].as_str().unwrap().to_owned());
    }
    backends.sort();
    assert_eq!(backends, ["far", "far", "near"]);
    eventually("the pushed image is gone", async || registry.stored_images().is_empty()).await;
}

#[tokio::test]
async fn a_gateway_killed_during_a_push_leaves_nothing() {
    let registry = Registry::private().await;
    let mut gateway = with_storage(&registry).start().await;
    let sandbox = gateway.sandbox_with(json!({"image": registry.push("task:1", named("a"))})).await;
    // The first push is held up before its layers. The second is complete, but never recorded.
    for is_complete in [false, true] {
        registry.signal(Signal::STOP);
        tokio::spawn(sandbox.request(Method::POST, "/snapshots").send());
        let begun = "SELECT COUNT(*) FROM snapshots WHERE record LIKE '%\"is_pushed\":false%'";
        eventually("the push began", async || {
            gateway.count(begun).await == 1 + i64::from(is_complete)
        })
        .await;
        let mut database = gateway.database().await;
        if is_complete {
            sqlx::raw_sql("BEGIN; UPDATE snapshots SET deleted = deleted")
                .execute(&mut database)
                .await
                .unwrap();
            registry.signal(Signal::CONT);
            eventually("the image is there", async || registry.stored_images().len() == 1).await;
        }
        gateway.kill();
        sqlx::Connection::close(database).await.unwrap();
        registry.signal(Signal::CONT);
        gateway.restart();
    }
    eventually("the rows are gone", async || {
        gateway.count("SELECT COUNT(*) FROM snapshots").await == 0
    })
    .await;
    assert!(registry.stored_images().is_empty());
    assert_eq!(std::fs::read_dir(gateway.data_dir().join("local/layers")).unwrap().count(), 0);
}
