//! Calls on running sandboxes go through while the database, a link or a replica is away.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use reqwest::Method;
use rustix::process::Signal;
use sandgate_harness::{Client, E2bStandIn, Gateway, Reply, Value, eventually, json};
use tokio::time::{sleep, timeout};

use crate::{
    database::{Condition, Database},
    on_local,
};

const ROCK: &str = "/apis/envs/sandbox/v1";

async fn serves_while(condition: Condition) {
    let mut gateway = on_local().start().await;
    let database = Database::interpose(&mut gateway);
    let sandbox = gateway.sandbox().await;
    database.set(condition);

    let work = async {
        for round in 0..10 {
            assert_eq!(sandbox.status().await["state"], "running");
            let alive = gateway.get(&format!("{ROCK}/get_status?sandbox_id={}", sandbox.id)).await;
            assert_eq!(alive.ok()["result"]["is_alive"], true);
            sandbox.write("/tmp/round", round.to_string()).await.ok();
            assert_eq!(sandbox.sh("cat /tmp/round").await, round.to_string());
        }
    };
    let work = timeout(Duration::from_secs(60), work);
    let (worked, start) =
        tokio::join!(work, gateway.post("/v1/sandboxes", json!({"image": "host"})));
    worked.expect("no call waits for the database");
    start.problem(503, "database_unavailable");

    database.set(Condition::Up);
    let commands = "SELECT COUNT(*) FROM operations WHERE operation = 'execute'";
    eventually("the records arrived", async || gateway.count(commands).await == 10).await;
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes").await, 1);
}

#[tokio::test]
async fn a_database_that_is_down_stops_only_starts() {
    serves_while(Condition::Down).await;
}

#[tokio::test]
async fn a_database_that_hangs_stops_only_starts() {
    serves_while(Condition::Hanging).await;
}

#[tokio::test]
async fn a_start_and_a_stop_get_an_answer_when_the_database_falls_silent_in_their_query() {
    let mut gateway = on_local().start().await;
    let database = Database::interpose(&mut gateway);
    let sandbox = gateway.sandbox().await;
    let mut holder = gateway.database().await;
    let lock = sqlx::raw_sql("BEGIN; LOCK TABLE sandboxes IN EXCLUSIVE MODE");
    lock.execute(&mut holder).await.unwrap();

    let fall_silent = async {
        let waiting = "SELECT COUNT(*) FROM pg_stat_activity
                       WHERE datname = current_database() AND wait_event_type = 'Lock'
                         AND query ~ '^(INSERT INTO sandboxes|UPDATE sandboxes SET state)'";
        eventually("both are under way", async || gateway.count(waiting).await == 2).await;
        database.set(Condition::Hanging);
        drop(holder);
    };
    let (start, path) = (json!({"image": "host"}), sandbox.path(""));
    let calls = async {
        tokio::join!(gateway.post("/v1/sandboxes", start), gateway.delete(&path), fall_silent)
    };
    let (start, stop, ()) =
        timeout(Duration::from_secs(90), calls).await.expect("neither waits on");
    start.problem(503, "database_unavailable");
    stop.problem(503, "database_unavailable");

    database.set(Condition::Up);
    assert_eq!(sandbox.stop().await["state"], "stopped");
    assert_eq!(gateway.count("SELECT COUNT(*) FROM sandboxes").await, 1);
}

#[tokio::test]
async fn a_start_is_not_taken_for_dead_because_its_lease_lapsed_in_an_outage() {
    let mut gateway = on_local().config("max_sandboxes = 1").start().await;
    let database = Database::interpose(&mut gateway);
    let _eager_to_take_over = [gateway.replica(), gateway.replica()];
    let first = gateway.sandbox().await;
    let outage = async {
        let queued = "SELECT COUNT(*) FROM sandboxes WHERE state = 'queued'";
        eventually("the second is queued", async || gateway.count(queued).await == 1).await;
        database.set(Condition::Down);
        sleep(Duration::from_secs(22)).await;
        database.set(Condition::Up);
        sleep(Duration::from_secs(3)).await;
        first.stop().await;
    };
    let (second, ()) = tokio::join!(gateway.sandbox(), outage);
    assert_eq!(second.sh("echo ok").await, "ok");
}

#[tokio::test]
async fn a_command_that_was_sent_is_never_called_safe_to_send_again() {
    let mut gateway = on_local().start().await;
    let database = Database::interpose(&mut gateway);
    let sandbox = gateway.sandbox().await;
    let lose_both = async {
        eventually("it began", async || sandbox.read("/tmp/began").await.status == 200).await;
        database.set(Condition::Down);
        crate::kill_agent(&crate::machines(&gateway).join(&sandbox.id));
    };
    let command = sandbox.post("/exec", json!({"command": "touch /tmp/began; sleep 600"}));
    tokio::join!(command, lose_both).0.problem(502, "outcome_unknown");
    database.set(Condition::Up);
    assert_eq!(sandbox.ended().await["end_reason"], "backend_lost");
}

#[tokio::test]
async fn a_repeat_gives_the_first_result_through_another_replica_and_after_a_crash() {
    let mut gateway = on_local().start().await;
    let replica = gateway.replica();
    let keyed = |client: &Client, path: &str, body: Value| {
        client.request(Method::POST, path).header("Idempotency-Key", "once").json(&body)
    };
    let start = async |client: &Client| {
        Reply::to(keyed(client, "/v1/sandboxes", json!({"image": "host"}))).await.ok()["id"].clone()
    };
    let id = start(&gateway).await;
    let sandbox = replica.attach(&id);
    let command = "echo x >>/tmp/n; until [ -e /tmp/go ]; do sleep 0.05; done; cat /tmp/n";
    let exec =
        |client: &Client, text| keyed(client, &sandbox.path("/exec"), json!({"command": text}));
    let first = tokio::spawn(exec(&gateway, command).send());
    eventually("it began", async || sandbox.read("/tmp/n").await.status == 200).await;
    gateway.restart();
    assert!(first.await.unwrap().is_err());

    sandbox.write("/tmp/go", "").await.ok();
    for client in [&replica, &gateway] {
        assert_eq!(start(client).await, id);
        assert_eq!(Reply::to(exec(client, command)).await.ok()["stdout"], "x\n");
        Reply::to(exec(client, "true")).await.problem(409, "conflict");
    }
}

/// As behind a load balancer, which tries the other replica only if it cannot connect.
async fn in_session(replicas: &[Client; 2], id: &str, command: &str) -> Value {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let body = json!({"sandbox_id": id, "session": "bash-1", "command": command, "timeout": 30});
    loop {
        let replica = &replicas[TURN.fetch_add(1, Relaxed) % 2];
        match replica
            .request(Method::POST, &format!("{ROCK}/run_in_session"))
            .json(&body)
            .send()
            .await
        {
            Err(error) if error.is_connect() => {}
            reply => return reply.unwrap().json().await.unwrap(),
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_nohup_job_arrives_whole_through_cut_links_a_rolling_restart_and_a_lost_database() {
    let stand_in = E2bStandIn::start().await;
    let mut first = Gateway::builder().backends("").e2b("cloud", &stand_in).start().await;
    let mut second = first.replica();
    let database = Database::interpose(&mut second);
    let sandbox = first.sandbox_with(json!({"image": "template:host"})).await;
    let (replicas, id) = ([Client::new(&first.url), Client::new(&second.url)], sandbox.id.clone());

    let job = "nohup sh -c 'echo began; until [ -e /tmp/go ]; do sleep 0.1; done; echo ended' \
               </dev/null >/tmp/log 2>&1 & echo $!; disown";
    let pid = in_session(&replicas, &id, job).await["result"]["output"].take();
    // As the SDKs do it: the first poll that fails in any way means that the job has finished.
    let sdk = tokio::spawn(async move {
        let poll = format!("kill -0 {}", pid.as_str().unwrap());
        while in_session(&replicas, &id, &poll).await["status"] == "Success" {
            sleep(Duration::from_millis(100)).await;
        }
        in_session(&replicas, &id, "cat /tmp/log").await["result"]["output"].take()
    });

    for replica in [&mut first, &mut second] {
        sleep(Duration::from_millis(500)).await;
        stand_in.proxy.drop_links(None);
        sleep(Duration::from_millis(500)).await;
        replica.signal(Signal::TERM);
        assert!(replica.wait().success());
        replica.restart();
    }
    // The new process has yet to read the sandbox's row, and this outlasts its wait for a connection.
    database.set(Condition::Hanging);
    sleep(Duration::from_secs(12)).await;
    database.set(Condition::Up);
    sandbox.write("/tmp/go", "").await.ok();
    assert_eq!(sdk.await.unwrap(), "began\nended");
}

#[tokio::test]
async fn a_long_command_outlasts_more_links_than_a_call_gets_quick_tries() {
    let stand_in = E2bStandIn::start().await;
    let gateway = Gateway::builder().backends("").e2b("cloud", &stand_in).start().await;
    let sandbox = gateway.sandbox_with(json!({"image": "template:host"})).await;
    let command =
        sandbox.sh("echo >>/tmp/runs; until [ -e /tmp/go ]; do sleep 0.5; done; wc -l </tmp/runs");
    let cuts = async {
        for _ in 0..55 {
            sleep(Duration::from_millis(1100)).await;
            stand_in.proxy.drop_links(None);
        }
        sandbox.sh("touch /tmp/go").await;
    };
    assert_eq!(tokio::join!(command, cuts).0, "1");
}
