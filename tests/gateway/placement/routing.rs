use super::*;

fn two() -> Builder {
    with(&[local("dear", 2, ""), local("cheap", 1, "")])
}

#[tokio::test]
async fn starts_overflow_in_order_and_a_pinned_one_never_does() {
    let backends = [local("own", 1, "max_sandboxes = 2"), local("hired", 3, "")];
    let gateway = with(&backends).config("[routing]\norder = ['own', 'hired']").start().await;
    futures::future::join_all((0..6).map(|_| start(&gateway, json!({})))).await;
    assert_eq!(list(&gateway, "state=running&backend=own").await.len(), 2);
    let overflowed = list(&gateway, "state=running&backend=hired").await;
    assert_eq!(overflowed.len(), 4);
    assert_eq!(route(&overflowed[0]), "own full, hired chosen");
    assert_eq!(overflowed[0]["usd_per_hour"], 10800.0);

    let pinned = start(&gateway, json!({"backend": "own", "startup_timeout_s": 0.3})).await;
    let cause = pinned.problem(424, "start_failed");
    assert!(cause.contains("queued, since there is no room on `own`"), "{cause}");
}

#[tokio::test]
async fn a_backend_outside_the_order_takes_only_starts_that_name_it() {
    let backends = [local("own", 1, "max_sandboxes = 0"), local("other", 1, "")];
    let gateway = with(&backends).config("[routing]\norder = ['own']").start().await;
    let plan = dry_run(&gateway, json!({})).await.ok();
    assert_eq!(
        (&plan["backend"], route(&plan).as_str()),
        (&Value::Null, "other excluded, own full")
    );
    assert_eq!(start(&gateway, json!({"backend": "other"})).await.ok()["backend"], "other");
}

#[tokio::test]
async fn a_dry_run_gives_the_cheapest_and_leaves_no_trace() {
    let routing = "[routing]\npolicy = 'cheapest'\norder = ['dear', 'cheap']";
    let gateway = two().config(routing).start().await;
    let plan = dry_run(&gateway, json!({"idle_timeout_s": 10})).await.ok();
    assert_eq!((&plan["backend"], &plan["reserves_usd"]), (&json!("cheap"), &json!(10.0)));
    let cause = dry_run(&gateway, json!({"gpus": 1})).await.problem(422, "invalid_request");
    assert!(
        cause.contains("`dear`") && cause.contains("`cheap`") && cause.contains("GPU"),
        "{cause}"
    );
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes").await, 0);
    assert_eq!(start(&gateway, json!({})).await.ok()["backend"], "cheap");
}

#[tokio::test]
async fn fastest_measures_each_backend_and_then_follows_the_figures() {
    let gateway = two().config("[routing]\npolicy = 'fastest'").start().await;
    let first = start(&gateway, json!({})).await.ok();
    assert_ne!(start(&gateway, json!({})).await.ok()["backend"], first["backend"]);

    let backends = gateway.get("/v1/backends").await.ok()["backends"].as_array().unwrap().clone();
    let time = |backend: &Value| backend["start_ms"].as_u64().unwrap();
    let chosen = dry_run(&gateway, json!({})).await.ok()["backend"].clone();
    let chosen = backends.iter().find(|backend| backend["name"] == chosen).unwrap();
    assert_eq!(Some(time(chosen)), backends.iter().map(time).min());
}

#[tokio::test]
async fn every_rule_that_matches_narrows_the_choice_even_of_a_pinned_start() {
    let config = "
        [images]
        'corp.test/app:1' = 'host'
        [routing]
        order = ['dear', 'cheap']
        rules = [
            { images = ['corp.test/*', 'secret:*'], backends = ['cheap'] },
            { experiments = ['eval-*'], keys = ['red'], backends = ['dear'] },
        ]";
    let gateway = two().config(config).start().await;
    let red = gateway.with_key(&gateway.key(&["red"]).await);
    let blue = gateway.with_key(&gateway.key(&["blue"]).await);

    let private =
        start(&blue, json!({"image": "corp.test/app:1", "experiment": "eval-1"})).await.ok();
    assert_eq!(route(&private), "dear excluded, cheap chosen");
    let spelled_out = json!({"image": "docker.io/library/secret:2"});
    assert_eq!(dry_run(&blue, spelled_out).await.ok()["backend"], "cheap");

    let pinned = start(&red, json!({"experiment": "eval-1", "backend": "cheap"})).await;
    assert!(pinned.problem(422, "invalid_request").contains("routing rule 2"));
    let both = start(&red, json!({"image": "corp.test/app:1", "experiment": "eval-1"})).await;
    let cause = both.problem(422, "invalid_request");
    assert!(cause.contains("rule 1") && cause.contains("rule 2"), "{cause}");
}

#[tokio::test]
async fn a_configuration_that_cannot_be_meant_is_refused() {
    let gateway = Gateway::start().await;
    for (config, cause) in [
        ("[routing]\nrules = [{ keys = ['a'], backends = ['b'] }]", "no [backends.b]"),
        ("[routing]\npolicy = 'nearest'", "expected one of"),
        ("[keys.red]\nmax_sandbox = 1", "unknown field"),
        ("[registries.'a.example']\npasword = 'hunter2'", "unknown field `pasword`"),
        ("[[pools]]\nbackend = 'b'\nimage = 'host'\nsize = 1", "no [backends.b]"),
        ("[[pools]]\nbackend = 'a'\nimage = 'host'\nsize = 3", "2 at most"),
        ("[[pools]]\nbackend = 'a'\nimage = 'host'\nsize = 1\ncpus = 0", "cpus: expected"),
    ] {
        let file = gateway.folder().join("wrong.toml");
        std::fs::write(&file, local("a", 1, "max_sandboxes = 2") + config).unwrap();
        let refused = gateway.cli(&["serve"]).env("SANDGATE_CONFIG", file).output().unwrap();
        let message = String::from_utf8_lossy(&refused.stderr);
        assert!(message.contains(cause) && !message.contains("hunter2"), "{refused:?}");
    }
}
