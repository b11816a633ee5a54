//! Commands outside a session.

use reqwest::Method;
use sandgate_harness::{Gateway, Reply, Value, eventually, image, json, on_gvisor};

use crate::dialogue::{has_bash, sleepers, time_out};

#[tokio::test]
async fn a_result_says_how_the_command_ended() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    let output = sandbox.run("echo out; echo err >&2; exit 3").await;
    assert_eq!((&*output.stdout, &*output.stderr), ("out\n", "err\n"));
    assert_eq!((&*output.ended, output.exit_code), ("exited", Some(3)));

    let output = sandbox.run("kill -9 $$").await;
    assert_eq!((&*output.ended, output.exit_code), ("signaled", Some(137)));

    for (call, code, cause) in [
        (json!({"command": "no_such_cmd"}), 127, "no_such_cmd"),
        (json!({"command": ["no_such_cmd"]}), 127, "no_such_cmd"),
        (json!({"command": ["/etc/passwd"]}), 126, "/etc/passwd"),
        (json!({"command": "true", "cwd": "/no/such"}), 126, "/no/such"),
        (json!({"command": "true", "cwd": "/no/such", "session": "s"}), 126, "/no/such"),
    ] {
        let output = sandbox.exec(call).await;
        assert!(output.exit_code == Some(code) && output.stderr.contains(cause), "{output:?}");
    }

    for (call, cause) in [
        (json!({"command": "echo \0"}), "NUL"),
        (json!({"command": "echo \0", "session": "a"}), "NUL"),
        (json!({"command": []}), "empty"),
        (json!({"command": "true", "env": {"A=B": "1"}}), "A=B"),
        (json!({"command": "true", "user": "nobody-by-this-name"}), "nobody-by-this-name"),
    ] {
        let reply = sandbox.post("/exec", call).await;
        assert!(reply.status == 422 && reply.text().contains(cause), "{reply:?}");
    }
}

#[tokio::test]
async fn a_command_gets_its_own_input_and_nothing_of_ours() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox_with(json!({"env": {"A": "1", "B": "1"}})).await;

    let call = json!({"command": "echo $A $B $PWD; ls -d /", "env": {"B": "2"}, "cwd": "/etc"});
    assert_eq!(sandbox.exec(call).await.success(), "1 2 /etc\n/");
    let call = json!({"command": ["printf", "[%s]", "a b", "$A", "", "*"]});
    assert_eq!(sandbox.exec(call).await.success(), "[a b][$A][][*]");

    assert_eq!(sandbox.sh("cat; read v; echo rc=$?").await, "rc=1");
    let input = "x".repeat(1 << 20);
    let call = json!({"command": "wc -c </dev/stdin", "stdin": input});
    assert_eq!(sandbox.exec(call).await.success(), "1048576");
    assert_eq!(
        sandbox.exec(json!({"command": "echo unread", "stdin": input})).await.success(),
        "unread"
    );

    // The fourth is the folder that `ls` is reading.
    assert_eq!(sandbox.sh("ls /proc/self/fd").await, "0\n1\n2\n3");
    // An image without bash has BusyBox's shell, which ignores SIGQUIT by itself.
    let quit = has_bash(&sandbox).await.then_some(3);
    for signal in [1, 2, 13, 15].into_iter().chain(quit) {
        assert_eq!(sandbox.run(&format!("kill -{signal} $$")).await.exit_code, Some(128 + signal));
    }
    // gVisor does not show the masks.
    if !on_gvisor() {
        let masks = sandbox.sh("grep -E '^Sig(Ign|Blk)' /proc/self/status | cut -f2").await;
        assert_eq!(masks, "0000000000000000\n0000000000000000");
    }
    assert_eq!(sandbox.sh("umask").await, "0022");
    let output = sandbox.exec(json!({"command": "echo e >/dev/stderr", "user": "65534"})).await;
    assert_eq!(output.stderr, "e\n");

    let long = format!("echo '{}' | wc -c", "é".repeat(150 << 10));
    assert_eq!(sandbox.sh(&long).await, "307201");
}

#[tokio::test]
async fn a_background_child_neither_holds_up_the_reply_nor_dies() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    for session in [None, Some("main")] {
        let job = "rm -f /tmp/go /tmp/done
            (until test -e /tmp/go; do sleep 0.1; done; seq 100000 && touch /tmp/done) & echo started";
        let output = sandbox.exec(json!({"command": job, "session": session})).await;
        assert_eq!((&*output.stdout, &*output.stderr), ("started\n", ""));

        let wait = "touch /tmp/go; until test -e /tmp/done; do sleep 0.1; done; echo mine";
        let output =
            sandbox.exec(json!({"command": wait, "session": session, "timeout_s": 60})).await;
        assert_eq!((&*output.stdout, &*output.stderr), ("mine\n", ""));
    }
    let no_zombies =
        async || sandbox.run("grep -qs zombie /proc/[0-9]*/status").await.exit_code != Some(0);
    eventually("orphans are reaped", no_zombies).await;
}

#[tokio::test]
async fn a_timeout_kills_all_that_the_command_started_and_nothing_else() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    sandbox.sh("sleep 7770 &").await;
    let escapes = "echo step1; trap '' TERM INT HUP
        sleep 7772 & setsid sleep 7773 & (env -i setsid sleep 7774 &); sleep 7771 | cat";
    assert_eq!(time_out(&sandbox, None, escapes).await.stdout, "step1\n");
    eventually("only the earlier job is left", async || sleepers(&sandbox).await == ["7770"]).await;
}

#[tokio::test]
async fn a_repeated_command_runs_once() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    for (key, session) in [("alone", None), ("in-a-session", Some("main"))] {
        let send = |command: String| {
            let body = json!({"command": command, "session": session});
            Reply::to(
                sandbox.request(Method::POST, "/exec").header("Idempotency-Key", key).json(&body),
            )
        };
        let count = || send(format!("echo x >>/tmp/{key}; sleep 0.2; wc -l </tmp/{key}"));
        let (first, meanwhile) = tokio::join!(count(), count());
        for reply in [first, meanwhile, count().await] {
            assert_eq!(reply.ok()["stdout"], "1\n");
        }
        assert_eq!(send("true".into()).await.status, 409);
    }
}

#[tokio::test]
async fn hundreds_of_commands_run_at_once() {
    const COMMANDS: usize = 200;
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    // None can end until all have begun.
    sandbox.sh("mkdir /tmp/begun; mkfifo /tmp/gate").await;
    let waiter = async |n: usize| {
        sandbox.sh(&format!("exec 3<>/tmp/gate; : >/tmp/begun/{n}; read go <&3; echo {n}")).await
    };
    let release = async {
        let all_begun = async || sandbox.sh("ls /tmp/begun | wc -l").await == COMMANDS.to_string();
        eventually("all have begun", all_begun).await;
        sandbox.sh(&format!("seq {COMMANDS} >/tmp/gate")).await
    };
    let (replies, _) = tokio::join!(futures::future::join_all((0..COMMANDS).map(waiter)), release);
    assert_eq!(replies, (0..COMMANDS).map(|n| n.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_command_that_ends_while_another_starts_is_reported() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    let exit = async |code: i32| {
        sandbox.exec(json!({"command": format!("exit {code}"), "timeout_s": 60})).await.exit_code
    };
    let codes = futures::future::join_all((0..50).map(exit)).await;
    assert_eq!(codes, (0..50).map(Some).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_agent_outlives_what_a_workload_does() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    sandbox.run_in("main", "A=1").await;
    // gVisor does not shield PID 1 from a signal that cannot be handled.
    let strongest = if on_gvisor() { "INT" } else { "KILL" };
    sandbox.run(&format!("kill -TERM 1; kill -{strongest} 1; kill -9 -1")).await;
    let output = sandbox.run_in("main", "echo fresh$A").await;
    assert_eq!((output.success(), output.shell_replaced), ("fresh", true));

    sandbox.run_in("main", "A=2; rm -rf /.sandgate /dev/shm/.sandgate*").await;
    assert_eq!(sandbox.run_in("main", "echo $A").await.success(), "2");

    sandbox
        .sh("rm -f /etc/passwd /etc/group; mkfifo /etc/passwd; ln -s /dev/zero /etc/group")
        .await;
    let as_nobody = json!({"command": ["echo", "alive"], "user": "65534"});
    assert_eq!(sandbox.exec(as_nobody).await.success(), "alive");
}

#[tokio::test]
async fn a_start_with_more_variables_than_a_program_can_take_is_refused() {
    let gateway = Gateway::start().await;
    let env = |count| {
        Value::from_iter((0..count).map(|index| (format!("V{index}"), "x".repeat(100_000))))
    };
    let start = json!({"image": image(), "env": env(36)});
    assert!(
        gateway.post("/v1/sandboxes", start).await.problem(422, "invalid_request").contains("env")
    );
    assert_eq!(
        gateway.sandbox_with(json!({"env": env(15)})).await.sh("echo ${#V14}").await,
        "100000"
    );
}
