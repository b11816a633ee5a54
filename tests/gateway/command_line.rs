//! The commands that call a gateway.

use std::{
    io::{BufRead, BufReader},
    process::{Output, Stdio},
};

use sandgate_harness::{Gateway, Value, eventually};

fn run(gateway: &Gateway, arguments: &[&str]) -> Output {
    gateway.cli(arguments).env("SANDGATE_URL", format!("{}/", gateway.url)).output().unwrap()
}

fn printed(gateway: &Gateway, arguments: &[&str]) -> String {
    let output = run(gateway, arguments);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

#[tokio::test]
async fn a_sandbox_from_start_to_its_cost() {
    let gateway = Gateway::start().await;
    let id = printed(&gateway, &["start", "host", "--experiment", "red\x1b[31m"]);
    let listed = printed(&gateway, &["ls"]);
    assert!(
        listed.starts_with("ID") && listed.contains(&id) && !listed.contains('\x1b'),
        "{listed}"
    );

    let failed = run(&gateway, &["exec", &id, r"printf '\377'; echo no >&2; exit 3"]);
    assert_eq!(
        (failed.status.code(), &failed.stdout[..], &failed.stderr[..]),
        (Some(3), &b"\xff"[..], &b"no\n"[..])
    );
    assert_eq!(printed(&gateway, &["exec", "--session", "s", &id, "echo", "-n", "a  $b"]), "a  $b");
    assert_eq!(
        run(&gateway, &["exec", "--timeout", "0.1", &id, "sleep 9"]).status.code(),
        Some(124)
    );
    assert_eq!(run(&gateway, &["exec", "absent", "true"]).status.code(), Some(125));

    assert!(printed(&gateway, &["stop", &id]).contains("stopped"));
    assert!(!printed(&gateway, &["ls"]).contains(&id));
    assert!(printed(&gateway, &["ls", "--all"]).contains(&id));
    let cost: Value =
        serde_json::from_str(&printed(&gateway, &["cost", "--by", "backend", "--json"])).unwrap();
    assert_eq!(cost[0]["cost_usd"], gateway.attach(&id.into()).status().await["cost_usd"]);
    assert!(printed(&gateway, &["latency"]).contains("run_in_session"));
}

#[tokio::test]
async fn keys_are_listed_without_their_secrets() {
    let gateway = Gateway::start().await;
    let key = gateway.key(&["team", "--admin"]).await;
    let listed = printed(&gateway, &["keys", "list"]);
    assert!(listed.contains("team") && !listed.contains(&key), "{listed}");
    assert!(!run(&gateway, &["keys", "create", "team"]).status.success());
    assert!(String::from_utf8(run(&gateway, &["ls"]).stderr).unwrap().contains("SANDGATE_API_KEY"));
    printed(&gateway, &["ls", "--api-key", &key]);
}

#[tokio::test]
async fn the_doctor_tries_every_backend_and_gives_the_fix() {
    let gateway = Gateway::start().await;
    assert!(printed(&gateway, &["doctor"]).contains("ok    backend test: ran a command in `host`"));

    let file = gateway.folder().join("two.toml");
    let cloud = "kind = 'e2b'\napi_url = 'http://127.0.0.1:1'\nsandbox_url = 'http://127.0.0.1:1'\napi_key_env = 'UNSET_KEY'";
    std::fs::write(&file, format!("[backends.cloud]\n{cloud}\n[backends.test]\nkind = 'local'"))
        .unwrap();
    let output = run(&gateway, &["doctor", "--config", file.to_str().unwrap()]);
    let findings = String::from_utf8(output.stdout).unwrap();
    assert!(
        !output.status.success()
            && findings.contains("set UNSET_KEY")
            && findings.contains("ran a command"),
        "{findings}"
    );
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes WHERE check_at IS NOT NULL").await, 0);
}

#[tokio::test]
async fn the_doctor_finds_what_is_wrong_with_pools_and_names() {
    let gateway = Gateway::start().await;
    let file = gateway.folder().join("doubtful.toml");
    for (text, finding) in [
        ("[keys.trainr]\nmax_sandboxes = 1", "no stored key is named `trainr`"),
        ("max_sandboxes = 1\n[[pools]]\nbackend = 'test'\nimage = 'host'\nsize = 5", "1 at most"),
        ("max_sandbox = 3", "also takes `kind`, `price` and `max_sandboxes`"),
    ] {
        std::fs::write(&file, format!("[backends.test]\nkind = 'local'\n{text}")).unwrap();
        let output = run(&gateway, &["doctor", "--config", file.to_str().unwrap()]);
        assert!(String::from_utf8_lossy(&output.stdout).contains(finding), "{output:?}");
    }
}

#[tokio::test]
async fn a_new_limit_leaves_a_budget_on_its_experiment() {
    let gateway = Gateway::start().await;
    printed(
        &gateway,
        &["budgets", "set", "sweep", "--limit", "200", "--experiment", "a", "--period", "day"],
    );
    let listed = printed(&gateway, &["budgets", "set", "sweep", "--limit", "1", "--json"]);
    let budget = &serde_json::from_str::<Value>(&listed).unwrap()[0];
    assert!(
        budget["limit_usd"] == 1.0 && budget["experiment"] == "a" && budget["period"] == "day",
        "{budget}"
    );
    assert!(printed(&gateway, &["budgets", "list"]).contains("sweep"));
    assert!(!printed(&gateway, &["budgets", "delete", "sweep"]).contains("sweep"));
}

#[tokio::test]
async fn a_pool_may_name_the_default_backend() {
    let gateway = Gateway::start().await;
    let file = gateway.folder().join("pool.toml");
    std::fs::write(&file, "[[pools]]\nbackend = 'local'\nimage = 'host'\nsize = 1").unwrap();
    let output =
        run(&gateway, &["doctor", "--config", file.to_str().unwrap(), "--database-url=none"]);
    assert!(output.stdout.starts_with(b"ok    configuration"), "{output:?}");
}

#[tokio::test]
async fn a_slow_start_says_what_it_waits_for() {
    let one_place = "[backends.only]\nkind = 'local'\nmax_sandboxes = 1";
    let gateway = Gateway::builder().backends(one_place).start().await;
    let first = printed(&gateway, &["start", "host"]);
    let mut start = gateway.cli(&["start", "host", "--url", &gateway.url]);
    let mut second = start.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(second.stderr.take().unwrap()).lines();
    let news = said.next().unwrap().unwrap();
    assert!(news.starts_with("queued, since"), "{news}");
    eventually("the log says so too", async || gateway.log().contains(&news)).await;
    printed(&gateway, &["stop", &first]);
    assert!(second.wait().unwrap().success());
}

#[tokio::test]
async fn a_gateway_on_loopback_is_reached_without_certificates_and_past_a_proxy() {
    let gateway = Gateway::start().await;
    let mut ls = gateway.cli(&["ls", "--url", &gateway.url]);
    ls.env("SSL_CERT_FILE", "/dev/null").env("SSL_CERT_DIR", gateway.folder().join("absent"));
    let output = ls
        .env("HTTP_PROXY", "http://127.0.0.1:1")
        .env_remove("NO_PROXY")
        .env_remove("no_proxy")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}
