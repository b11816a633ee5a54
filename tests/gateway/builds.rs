//! The builder: its cache, its log, races, failures and limits.

use std::{fs, os::unix::fs::symlink};

use axum::{Router, routing::get};
use futures::future::join_all;
use sandgate_harness::{Events, Gateway, Reply, eventually, json, oci::Layer, serve_in_background};

const STEPS: &str = "FROM host
    ARG WORD=a
    RUN echo first
    COPY input /input
    RUN cat /input";

async fn sandboxes(gateway: &Gateway, condition: &str) -> i64 {
    gateway.count(&format!("SELECT COUNT(*) FROM sandboxes WHERE {condition}")).await
}

#[tokio::test]
async fn a_step_runs_again_only_if_it_or_its_inputs_have_changed() {
    let gateway = Gateway::start().await;
    let ran = async |query: &str, input: &str, unused: &str| {
        let context = Layer::new().file("input", input).file("unused", unused);
        gateway.build_with(query, STEPS, context).await.success().output().join(" ")
    };
    assert_eq!(ran("task", "1", "").await, "first 1");
    assert_eq!(ran("other", "1", "changed").await, "");
    assert_eq!(ran("task", "2", "").await, "2");
    assert_eq!(ran(r#"task&build_args={"WORD":"b"}"#, "2", "").await, "first 2");
    assert_eq!(ran("task&no_cache=true", "1", "").await, "first 1");
    assert_eq!(gateway.images().await, ["built other:latest", "built task:latest"]);
    assert_eq!(gateway.sandbox_with(json!({"image": "task"})).await.sh("cat /input").await, "1");
}

#[tokio::test]
async fn a_step_that_ran_again_outdates_what_was_built_on_it() {
    let gateway = Gateway::start().await;
    let dockerfile =
        "FROM host AS base\nRUN date +%N | tee /stamp\nFROM base\nRUN true\nRUN cat /stamp";
    gateway.build("task", dockerfile).await.success();
    let base = gateway.build("base&target=base&no_cache=true", dockerfile).await.success();
    assert_eq!(gateway.build("task", dockerfile).await.success().output(), base.output());
    assert!(gateway.build("task", dockerfile).await.success().output().is_empty());
}

#[tokio::test]
async fn a_running_build_keeps_its_steps_through_other_builds_and_pruning() {
    let gateway = Gateway::start().await;
    let dockerfile = "FROM host AS a\nRUN echo first >/x\nFROM host
        RUN echo waiting; until [ -e /go ]; do sleep 0.1; done\nCOPY --from=a /x /x";
    gateway.build("a&target=a", dockerfile).await.success();
    let mut events = Events::open(gateway.build_request("task", dockerfile, Layer::new())).await;
    while events.next().await.data["text"] != "waiting" {}
    for query in ["a&target=a", "a&target=a&no_cache=true"] {
        gateway.build(query, dockerfile).await.success();
        gateway.execute("UPDATE snapshots SET expires_at = 0 WHERE expires_at IS NOT NULL").await;
        gateway.post("/v1/images/prune", json!({"unused_for_s": 0, "all": true})).await.ok();
    }
    let step = gateway.get("/v1/sandboxes?state=running").await.ok()["sandboxes"][0]["id"].take();
    gateway.attach(&step).write("/go", "").await.ok();
    let mut last = events.next().await;
    while last.data["text"].is_string() {
        last = events.next().await;
    }
    assert_eq!(last.name, "built", "{last:?}");
}

#[tokio::test]
async fn equal_builds_on_two_replicas_share_one_run() {
    let first = Gateway::start().await;
    let replicas = [&first, &first.replica()];
    let build_and_start = async |index: usize| {
        let gateway = replicas[index % 2];
        gateway
            .build("task", "FROM host\nRUN sleep 1; head -c 9 /dev/urandom | base64 >/id")
            .await
            .success();
        gateway.sandbox_with(json!({"image": "task"})).await.sh("cat /id").await
    };
    let ids = join_all((0..8).map(build_and_start)).await;
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    assert_eq!(sandboxes(&first, "image = 'host'").await, 1);
}

#[tokio::test]
async fn eight_builds_of_one_template_all_work_from_one_run() {
    let first = Gateway::start().await;
    let replicas = [&first, &first.replica()];
    let build_and_start = async |index: usize| {
        let gateway = replicas[index % 2];
        let steps = json!([{"type": "RUN", "args": ["sleep 1; echo built >/tmp/file"]}]);
        gateway.build_template("task", steps).await;
        let started = gateway.post("/v2/sandboxes", json!({"templateID": "task"})).await.ok();
        assert_eq!(gateway.attach(&started["sandboxID"]).sh("cat /tmp/file").await, "built");
    };
    join_all((0..8).map(build_and_start)).await;
    assert_eq!(sandboxes(&first, "image = 'host'").await, 1);
    assert_eq!(first.images().await, ["template task:default"]);
}

#[tokio::test]
async fn a_failed_build_names_its_line_and_leaves_only_its_cached_steps() {
    let gateway = Gateway::start().await;
    let failed =
        gateway.build("task", "FROM host\nRUN echo fine\n\nRUN echo why >&2; exit 3").await;
    assert_eq!(failed.failure("build_failed"), "line 4 exited with status 3");
    let log = [
        "step line 2: RUN echo fine",
        "output fine",
        "step line 4: RUN echo why >&2; exit 3",
        "output why",
    ];
    assert!(failed.log.ends_with(&log.map(String::from)), "{failed:?}");
    assert!(gateway.images().await.is_empty() && gateway.local_machines().is_empty());
    assert_eq!(gateway.count("SELECT COUNT(*) FROM snapshots").await, 1);

    let mended = gateway.build("task", "FROM host\nRUN echo fine\nRUN echo mended").await.success();
    assert_eq!(mended.output(), ["mended"]);
    let no_user = gateway.build("task", "FROM host\nUSER ghost\nRUN true").await;
    assert_eq!(no_user.failure("build_failed"), r#"line 3: the sandbox has no user "ghost""#);
    gateway.build("task", "FROM host\nUSER ghost").await.success();
    for network in [false, true] {
        let start =
            gateway.post("/v1/sandboxes", json!({"image": "task", "network": network})).await;
        assert!(start.problem(424, "start_failed").contains("ghost"), "{start:?}");
    }
}

#[tokio::test]
async fn what_cannot_be_built_is_refused_before_any_step_runs() {
    let gateway = Gateway::builder().config("[builds]\nmax_context = '1Mi'").start().await;
    let refusal = async |query, dockerfile, context| {
        Reply::to(gateway.build_request(query, dockerfile, context))
            .await
            .problem(422, "invalid_request")
    };
    let secret = "FROM host\nRUN true\nRUN --mount=type=ssh true";
    assert!(refusal("task", secret, Layer::new()).await.starts_with("Dockerfile: line 3: "));
    assert!(refusal("host", "FROM host", Layer::new()).await.contains("reserved"));
    assert!(refusal("task&dockerfile=other", "", Layer::new()).await.contains("no `other`"));
    let large = Layer::new().file("large", vec![0; 1 << 20]);
    assert!(refusal("task", "FROM host", large).await.contains("max_context"));
    let missing = gateway.build("task", "FROM host\nRUN true\nCOPY absent /").await;
    assert!(missing.failure("invalid_request").contains("line 3: `absent` is not in the context"));
    assert_eq!(sandboxes(&gateway, "1 = 1").await, 0);
}

#[tokio::test]
async fn the_log_streams_and_hanging_up_cancels_the_build() {
    let gateway = Gateway::start().await;
    let dockerfile = "FROM host\nRUN echo begun; sleep 600";
    for _ in 0..2 {
        // The second build shows that the first has given up its claim.
        let mut events =
            Events::open(gateway.build_request("task", dockerfile, Layer::new())).await;
        while events.next().await.data["text"] != "begun" {}
        drop(events);
        eventually("its sandbox is gone", async || gateway.local_machines().is_empty()).await;
    }
    assert!(gateway.images().await.is_empty());
}

#[tokio::test]
async fn add_downloads_only_from_the_internet_or_a_listed_host() {
    let server = serve_in_background(Router::new().route("/files/a.txt", get(async || "fetched")));
    let dockerfile = format!(
        "FROM host\nADD http://{server}/files/a.txt?v=1 /in/\nRUN stat -c %a /in/a.txt; cat /in/*"
    );
    let refused = Gateway::start().await.build("task", &dockerfile).await;
    assert!(
        refused.failure("backend_refused").starts_with("line 2: cannot download: it leads"),
        "{refused:?}"
    );

    let gateway =
        Gateway::builder().config(&format!("[builds]\nprivate_hosts = ['{server}']")).start().await;
    assert_eq!(gateway.build("task", &dockerfile).await.success().output(), ["600", "fetched"]);
}

#[tokio::test]
async fn the_cache_is_bounded_and_spares_what_an_image_needs() {
    let gateway = Gateway::builder().config("[builds]\ncache_size = '5Mi'").start().await;
    let steps: String =
        (1..=4).map(|n| format!("RUN head -c 2M /dev/zero >/{n}; echo {n}\n")).collect();
    gateway.build("task", &format!("FROM host\n{steps}")).await.success();
    let cached = async || gateway.get("/v1/images").await.ok()["build_cache"]["steps"].take();
    eventually("the cache is trimmed", async || cached().await == 2).await;
    assert_eq!(
        gateway.sandbox_with(json!({"image": "task"})).await.sh("cat /[1-4] | wc -c").await,
        "8388608"
    );
    let longer = gateway.build("task", &format!("FROM host\n{steps}RUN true")).await.success();
    assert_eq!(longer.output(), ["3", "4"]);
}

#[tokio::test]
async fn the_command_line_builds_lists_and_removes() {
    let gateway = Gateway::start().await;
    let (context, dockerfile) = (gateway.folder().join("task"), gateway.folder().join("elsewhere"));
    fs::create_dir_all(context.join("logs")).unwrap();
    for (name, text) in [
        ("a", ""),
        ("logs/old", ""),
        ("logs/kept", ""),
        (".dockerignore", "logs\r\n!logs/kept\r\n.*"),
    ] {
        fs::write(context.join(name), text).unwrap();
    }
    symlink("/etc/passwd", context.join("link")).unwrap();
    fs::write(&dockerfile, "FROM host\nARG A\nCOPY . /c\nRUN cd /c; echo $A $(find . ! -type d | sort) $(readlink link)").unwrap();
    let run = |arguments: &[&str]| {
        let output = gateway
            .cli(&["images"])
            .args(arguments)
            .env("SANDGATE_URL", &gateway.url)
            .output()
            .unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        (output.status.success(), stdout, stderr)
    };
    let (context, dockerfile) = (context.to_str().unwrap(), dockerfile.to_str().unwrap());
    let (_, name, log) =
        run(&["build", context, "-t", "team/task:1", "-f", dockerfile, "--build-arg", "A=x=y"]);
    assert_eq!(name, "team/task:1\n", "{log}");
    assert!(log.contains("    x=y ./a ./link ./logs/kept /etc/passwd\n"), "{log}");
    assert!(run(&["list"]).1.contains("team/task:1"));
    assert!(run(&["remove", "team/task:1"]).0);
    assert!(run(&["remove", "team/task:1"]).2.contains("not found"));
    assert!(run(&["prune", "--unused-for", "0"]).1.contains("build cache: 2 steps"));
    assert!(run(&["build", context, "-t", "task"]).2.contains("Dockerfile"));
}
