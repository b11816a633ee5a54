//! Background processes.

use futures::future::join_all;
use reqwest::Method;
use sandgate_harness::{Events, Gateway, Reply, Sandbox, Value, eventually, json, on_gvisor};

/// Returns the process's path.
async fn start(sandbox: &Sandbox, fields: Value) -> String {
    let process = sandbox.post("/processes", fields).await.ok();
    format!("/processes/{}", process["id"].as_str().unwrap())
}

async fn exit(sandbox: &Sandbox, process: &str) -> Value {
    let exit = &sandbox.get(&format!("{process}?wait_s=120")).await.ok()["exit"];
    json!([exit["ended"], exit["exit_code"]])
}

async fn output(sandbox: &Sandbox, process: &str, query: &str) -> Value {
    sandbox.get(&format!("{process}/output?{query}")).await.ok()
}

async fn follow(sandbox: &Sandbox, process: &str) -> Events {
    Events::open(sandbox.request(Method::GET, &format!("{process}/events"))).await
}

async fn send(sandbox: &Sandbox, process: &str, data: &str) {
    sandbox.post(&format!("{process}/input"), json!({"data": data})).await.ok();
}

/// Waits until exactly these `sleep 777N` run.
async fn sleepers_are(sandbox: &Sandbox, expected: &str) {
    let list = r"for p in /proc/[0-9]*; do tr '\0' ' ' < $p/cmdline; echo; done | sed -n 's/^sleep \(777.\) $/\1/p' | sort | xargs";
    eventually(&format!("only {expected:?} sleep"), async || sandbox.sh(list).await == expected)
        .await;
}

#[tokio::test]
async fn a_process_reports_how_it_really_ended() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    for (command, expected) in [
        (json!("exit 3"), json!(["exited", 3])),
        (json!("no_such_cmd"), json!(["exited", 127])),
        (json!(["no_such_cmd"]), json!(["exited", 127])),
        (json!("kill -9 $$"), json!(["signaled", 137])),
        (json!("cat; read v"), json!(["exited", 1])),
        (json!(format!("#{}\nexit 4", "x".repeat(300 << 10))), json!(["exited", 4])),
    ] {
        let process = start(&sandbox, json!({"command": command})).await;
        assert_eq!(exit(&sandbox, &process).await, expected, "{:.50}", command.to_string());
    }
    let listed = sandbox.get("/processes").await;
    assert_eq!(listed.ok()["processes"].as_array().unwrap().len(), 6);
    assert_eq!(listed.ok()["processes"][0]["command"], "exit 3");
    assert!(listed.bytes.len() < 10_000);

    let lost = start(&sandbox, json!({"command": "true", "cwd": "/nowhere"})).await;
    assert_eq!(exit(&sandbox, &lost).await, json!(["exited", 126]));
    assert!(output(&sandbox, &lost, "").await["stderr"].as_str().unwrap().contains("/nowhere"));
    sandbox.get("/processes/tag:nobody").await.problem(404, "not_found_in_sandbox");
    let stranger = sandbox.post("/processes", json!({"command": "true", "user": "zed"})).await;
    assert!(stranger.problem(422, "invalid_request").contains("zed"));
}

#[tokio::test]
async fn input_reaches_a_process_in_order_until_it_is_closed() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let command = "echo $A $PWD > /dev/stderr; cat";
    let fields =
        json!({"command": command, "stdin": true, "tag": "t", "cwd": "/etc", "env": {"A": "1"}});
    let process = start(&sandbox, fields).await;
    assert_eq!(sandbox.get(&format!("{process}?wait_s=0.1")).await.ok()["exit"], Value::Null);

    let long = "é".repeat(500_000);
    send(&sandbox, "/processes/tag:t", &long).await;
    let last = json!({"data": "/wA=", "encoding": "base64", "close": true});
    sandbox.post(&format!("{process}/input"), last).await.ok();
    assert_eq!(exit(&sandbox, &process).await, json!(["exited", 0]));
    let all = output(&sandbox, &process, "").await;
    assert!(all["stdout"] == long + "\\xff\0");
    assert_eq!([&all["stderr"], &all["next_offset"]], ["1 /etc\n", "1000002:7"]);
    let tail = output(&sandbox, &process, "offset=1000000:7&encoding=base64").await;
    assert_eq!([&tail["stdout"], &tail["stderr"]], ["/wA=", ""]);

    let late = sandbox.post(&format!("{process}/input"), json!({"data": "x"})).await;
    assert!(late.problem(404, "not_found_in_sandbox").contains("ended"));
    sandbox.get(&format!("{process}/output?offset=0:8")).await.problem(422, "invalid_request");
    let deaf = start(&sandbox, json!({"command": "sleep 600"})).await;
    let refused = sandbox.post(&format!("{deaf}/input"), json!({"data": "x"})).await;
    assert!(refused.problem(422, "invalid_request").contains("without input"));
}

#[tokio::test]
async fn output_resumes_where_it_was_left_even_from_a_new_gateway() {
    let mut gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let command = r"printf 'one\303'; read v; printf '\251two'; read v; exit 5";
    let process = start(&sandbox, json!({"command": command, "stdin": true})).await;
    let (first, offset) = follow(&sandbox, &process).await.stdout_until("one").await;
    assert_eq!((&*first, &*offset), ("one", "3:0"));

    gateway.restart();
    let sandbox = sandgate_harness::Client::new(&gateway.url).attach(&json!(sandbox.id));
    let request = sandbox.request(Method::GET, &format!("{process}/events"));
    let mut events = Events::open(request.header("Last-Event-ID", offset)).await;
    send(&sandbox, &process, "\n").await;
    assert_eq!(events.stdout_until("two").await.0, "étwo");
    send(&sandbox, &process, "\n").await;
    let last = events.next().await;
    assert_eq!((&*last.name, &last.data["exit_code"]), ("exit", &json!(5)));
}

#[tokio::test]
async fn a_flood_loses_nothing_for_a_reader_and_only_its_start_without_one() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let flood = |bytes: u64| format!("head -c {bytes} /dev/zero | tr '\\0' x; echo END; exit 4");

    let unread = start(&sandbox, json!({"command": flood(200_000_000)})).await;
    assert_eq!(exit(&sandbox, &unread).await, json!(["exited", 4]));
    let kept = output(&sandbox, &unread, "").await;
    assert!(kept["stdout"].as_str().unwrap().ends_with("xEND\n"));
    assert_eq!(kept["missed_bytes"], 200_000_004 - (4 << 20));
    assert_eq!(follow(&sandbox, &unread).await.next().await.name, "missed");
    let used = sandbox.get("/statistics").await.ok()["memory_used_bytes"].as_u64().unwrap();
    assert!(used < 64 << 20, "{used}");

    let read = start(&sandbox, json!({"command": flood(12_000_000), "await_reader": true})).await;
    let mut events = follow(&sandbox, &read).await;
    assert_eq!(events.stdout_until("END\n").await.0.len(), 12_000_004);
    assert_eq!(events.next().await.data["exit_code"], 4);
}

#[tokio::test]
async fn a_terminal_has_a_size_and_turns_keys_into_signals() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    // The gVisor of the test cluster cannot open `/dev/tty`.
    let terminal = if on_gvisor() { "&0" } else { "/dev/tty" };
    let command = format!("stty size <{terminal}; read v; echo $(stty size) >&2; exec sleep 600");
    let fields = json!({"command": command, "terminal": {"columns": 80, "rows": 24}});
    let process = start(&sandbox, fields).await;
    let mut events = follow(&sandbox, &process).await;
    assert_eq!(events.stdout_until("\n").await.0, "24 80\r\n");

    sandbox.post(&format!("{process}/resize"), json!({"columns": 132, "rows": 50})).await.ok();
    send(&sandbox, &process, "typed\n").await;
    assert_eq!(events.stdout_until("132\r\n").await.0, "typed\r\n50 132\r\n");
    send(&sandbox, &process, "\u{3}").await;
    assert_eq!(exit(&sandbox, &process).await[1], 130);

    let fields = json!({"command": "seq 30000", "terminal": {"columns": 80, "rows": 24}});
    let quick = start(&sandbox, fields).await;
    exit(&sandbox, &quick).await;
    assert!(output(&sandbox, &quick, "").await["stdout"].as_str().unwrap().ends_with("30000\r\n"));
}

#[tokio::test]
async fn a_kill_or_timeout_takes_all_of_one_process_and_nothing_of_another() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let signal = async |process: &str, name: &str| {
        sandbox.post(&format!("{process}/signal"), json!({"signal": name})).await
    };
    let parent = start(&sandbox, json!({"command": "sleep 7770 & echo left"})).await;
    assert_eq!(exit(&sandbox, &parent).await, json!(["exited", 0]));

    let tree = start(&sandbox, json!({"command": "sleep 7772 & setsid sleep 7773 & wait"})).await;
    sleepers_are(&sandbox, "7770 7772 7773").await;
    assert_eq!(signal(&tree, "sigkill").await.ok()["was_running"], true);
    assert_eq!(exit(&sandbox, &tree).await, json!(["signaled", 137]));

    let stubborn = json!({"command": "trap '' TERM; echo step1; sleep 7771 | cat", "timeout_s": 2});
    let stubborn = start(&sandbox, stubborn).await;
    assert_eq!(exit(&sandbox, &stubborn).await, json!(["timeout", null]));
    assert_eq!(output(&sandbox, &stubborn, "").await["stdout"], "step1\n");

    let polite = start(&sandbox, json!({"command": "trap 'exit 7' TERM; sleep 7774 & wait"})).await;
    sleepers_are(&sandbox, "7770 7774").await;
    signal(&polite, "POLITELY").await.problem(422, "invalid_request");
    signal(&polite, "TERM").await.ok();
    assert_eq!(exit(&sandbox, &polite).await, json!(["exited", 7]));

    sleepers_are(&sandbox, "7770").await;
    assert_eq!(signal(&parent, "KILL").await.ok()["was_running"], false);
    sleepers_are(&sandbox, "").await;
}

#[tokio::test]
async fn one_idempotency_key_starts_one_process() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let start = |command: &str| {
        let request = sandbox.request(Method::POST, "/processes").header("Idempotency-Key", "k");
        Reply::to(request.json(&json!({"command": command, "tag": "once"})))
    };
    let replies = join_all((0..8).map(|_| start("echo x >> /tmp/n"))).await;
    assert!(replies.iter().all(|reply| reply.ok()["id"] == replies[0].ok()["id"]));
    exit(&sandbox, "/processes/tag:once").await;
    assert_eq!(sandbox.sh("cat /tmp/n").await, "x");
    start("true").await.problem(409, "conflict");
}

#[tokio::test]
async fn past_the_limit_a_start_is_refused_until_one_ends() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let sleeper = json!({"command": ["sleep", "600"]});
    let mut last = String::new();
    for _ in 0..256 {
        last = start(&sandbox, sleeper.clone()).await;
    }
    sandbox.post("/processes", sleeper.clone()).await.problem(429, "limit_reached");
    sandbox.post(&format!("{last}/signal"), json!({"signal": "TERM"})).await.ok();
    exit(&sandbox, &last).await;
    start(&sandbox, sleeper).await;
}

#[tokio::test]
async fn a_reader_is_told_when_the_sandbox_ends() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let process = start(&sandbox, json!({"command": "sleep 600"})).await;
    let mut events = follow(&sandbox, &process).await;
    sandbox.stop().await;
    let last = events.next().await;
    assert_eq!((&*last.name, &last.data["code"]), ("error", &json!("sandbox_stopped")));
}

#[tokio::test]
async fn statistics_show_the_work_and_keep_nothing_alive() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let hog = "held=$(head -c 30000000 /dev/zero | tr '\\0' x); echo full; while :; do :; done";
    let process = start(&sandbox, json!({"command": hog})).await;
    follow(&sandbox, &process).await.stdout_until("full").await;
    let measure = async |name: &str| sandbox.get("/statistics").await.ok()[name].as_f64().unwrap();
    assert!((30e6..300e6).contains(&measure("memory_used_bytes").await));
    eventually("the CPU is busy", async || measure("cpus_busy").await > 0.0).await;
    assert!(measure("disk_used_bytes").await < measure("disk_total_bytes").await);
    sandbox.post(&format!("{process}/signal"), json!({"signal": "KILL"})).await.ok();
    assert!(measure("cpu_seconds").await > 0.0);

    let sandbox = gateway.sandbox_with(json!({"idle_timeout_s": 1})).await;
    eventually("it stopped", async || sandbox.get("/statistics").await.status != 200).await;
    assert_eq!(sandbox.ended().await["end_reason"], "idle");
}
