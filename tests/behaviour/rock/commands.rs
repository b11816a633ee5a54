//! `execute` and sessions, above all where ROCK itself gets them wrong.

use futures::future::join_all;
use sandgate_harness::{Gateway, Reply, Value, json};

use super::{Enveloped, Rock, assert_has};

#[tokio::test]
async fn execute_says_why_a_command_did_not_run_or_finish() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    for (fields, exit_code, stdout, stderr) in [
        (json!({"command": "echo hi"}), 0, "hi\n", ""),
        (json!({"command": ["echo $0", "named"], "shell": true}), 0, "named\n", ""),
        (
            json!({"command": "echo $B; ls -d /", "env": {"B": "2"}, "timeout": null}),
            0,
            "2\n/\n",
            "",
        ),
        (json!({"command": ["no_such_cmd"]}), 127, "", "no_such_cmd"),
        (json!({"command": ["true"], "cwd": "/nowhere"}), 126, "", "/nowhere"),
        (
            json!({"command": "echo step1; sleep 60", "timeout": 2}),
            -1,
            "step1\n",
            "timeout after 2 s",
        ),
        (json!({"command": "sleep 300 & echo left"}), 0, "left\n", ""),
    ] {
        let result = sandbox.call("execute", fields).await.result();
        assert_eq!((&result["exit_code"], &result["stdout"]), (&json!(exit_code), &json!(stdout)));
        assert_eq!(result["exitCode"], exit_code);
        assert_has(result["stderr"].as_str().unwrap(), stderr);
    }

    let checked = json!({"command": "echo why; exit 3", "check": true, "error_msg": "no build"});
    let error = sandbox.call("execute", checked).await.failure("command_failed");
    assert_eq!(error, "no build: command failed with exit code 3; its output:\nwhy\n");
}

#[tokio::test]
async fn a_session_survives_what_agents_type() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    for (command, output) in [
        ("cat > /tmp/h <<X\n\ta\nX\ncat /tmp/h; echo b", "a\nb"),
        ("cat; read v; echo rc=$?", "rc=1"),
        ("echo \"ok!go\"", "ok!go"),
        ("sleep 1 &\necho next", "next"),
        ("PS1='(venv) '; echo SHELLPS1PREFIX; echo 2 >&2; echo 3", "SHELLPS1PREFIX\n2\n3"),
        (r"printf '\n  \033[31mred\033[0m\r\n\tb  \n\n'", "red\r\n\tb"),
        ("cd /tmp; A=1", ""),
    ] {
        assert_eq!(sandbox.sh(command).await, output, "{command}");
    }

    let stuck = json!({"command": "echo step1; while :; do :; done", "timeout": 2});
    let error = sandbox.call("run_in_session", stuck).await.failure("timeout");
    assert_eq!(error, "timeout after 2 s; its output:\nstep1");
    sandbox.run("echo \"open").await.failure("syntax_error");
    assert_has(sandbox.run("no_such_cmd").await.failure("command_failed"), "exit code 127");
    assert_eq!(sandbox.sh("echo $? $A $PWD").await, "127 1 /tmp");

    let ignored = json!({"command": "false", "check": "ignore"});
    assert!(sandbox.call("run_in_session", ignored).await.result()["exit_code"].is_null());
    let strict = json!({"command": "set -euo pipefail; false", "check": "silent"});
    let died = sandbox.call("run_in_session", strict).await.result();
    assert_eq!(died["exit_code"], 1);
    assert_has(died["failure_reason"].as_str().unwrap(), "fresh");
    assert_eq!(sandbox.sh("echo b$A").await, "b");
}

#[tokio::test]
async fn sessions_take_the_typescript_sdks_options() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    assert_eq!(sandbox.sh("echo SRC=s > /tmp/rc; echo [$LANG] $USER $HOME").await, "[] root /root");

    // `default` was opened by the way, so an explicit create still takes effect.
    let options = json!({"envEnable": true, "startupSource": ["/tmp/rc"], "env": {"OWN": "o"}, "remoteUser": null});
    assert_eq!(sandbox.call("create_session", options).await.result()["sessionType"], "bash");
    assert_eq!(sandbox.sh("echo $LANG $SRC $OWN").await, "C.UTF-8 s o");

    let stranger = json!({"session": "other", "remoteUser": "stranger"});
    assert_has(
        sandbox.call("create_session", stranger).await.failure("invalid_request"),
        "stranger",
    );
}

#[tokio::test]
async fn a_nohup_job_is_polled_truly_after_its_session_made_room_for_others() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let in_first = async |command: &str| {
        sandbox.call("run_in_session", json!({"session": "bash-1", "command": command})).await
    };
    sandbox.call("create_session", json!({"session": "bash-1"})).await.result();
    let submit = "KEPT=1; nohup sleep 300 < /dev/null > /tmp/out 2>&1 & echo $!;disown";
    let pid: u32 = in_first(submit).await.result()["output"].as_str().unwrap().parse().unwrap();

    for number in 2..=70 {
        sandbox.call("create_session", json!({"session": format!("bash-{number}")})).await.result();
    }

    assert_eq!(in_first(&format!("kill -0 {pid} && echo [$KEPT]")).await.result()["output"], "[]");
    in_first(&format!("kill {pid}; while kill -0 {pid}; do sleep 0.05; done")).await.result();
    in_first(&format!("kill -0 {pid}")).await.failure("command_failed");
}

#[tokio::test]
async fn only_a_client_that_would_give_up_gets_a_stream_of_spaces() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let spaces = async |user_agent| {
        let slow = json!({"session": format!("bash-{}", str::len(user_agent)), "command": "sleep 0.5; false", "timeout": 60});
        let request = sandbox.request("run_in_session", slow).header("user-agent", user_agent);
        let reply = Reply::to(request).await;
        reply.failure("command_failed");
        reply.bytes.iter().take_while(|byte| **byte == b' ').count()
    };
    let counts = join_all(["axios/1.7.0", "python-httpx/0.28"].map(spaces)).await;
    assert!(counts[0] > 0 && counts[1] == 0, "{counts:?}");
}

#[tokio::test]
async fn an_interactive_program_is_driven_line_by_line_from_any_replica() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let replica = gateway.replica();
    let elsewhere = Rock(replica.attach(&json!(sandbox.0.id)));
    let prompt = |line: &str| json!({"command": line, "is_interactive_command": true, "expect": ["never", ">{3} "]});
    let heard = |reply: Reply| {
        let result = reply.result();
        Value::from_iter(["output", "expect_string", "exit_code"].map(|key| result[key].clone()))
    };
    sandbox.sh("cd /tmp; export MINE=yes").await;

    assert_eq!(
        heard(sandbox.call("run_in_session", prompt("python3 -q")).await),
        json!(["", ">>> ", 0])
    );
    let ask = prompt("import os; print(os.getcwd(), os.environ['MINE'], os.isatty(0))");
    assert_eq!(
        heard(elsewhere.call("run_in_session", ask).await),
        json!(["/tmp yes True", ">>> ", 0])
    );

    let mut slow = prompt("import time; print('begun'); time.sleep(300)");
    slow["timeout"] = 2.into();
    assert_has(sandbox.call("run_in_session", slow).await.failure("timeout"), "begun");
    assert_has(
        heard(sandbox.call("run_in_session", prompt("\u{3}")).await).to_string(),
        "KeyboardInterrupt",
    );

    let quit = json!({"command": "exit(4)", "is_interactive_quit": true});
    assert_eq!(heard(sandbox.call("run_in_session", quit).await)[2], 4);
    assert_eq!(sandbox.sh("echo $MINE").await, "yes");

    let unclosed = json!({"command": "true", "expect": ["("]});
    assert_has(sandbox.call("run_in_session", unclosed).await.failure("invalid_request"), "expect");
}

#[tokio::test]
async fn closing_a_session_ends_its_interactive_program() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let start = json!({"command": "echo $$ waits; exec sleep 300", "expect": ["waits"]});
    let pid = sandbox.call("run_in_session", start).await.result()["output"].take();

    sandbox.call("close_session", json!({})).await.result();

    let wait = format!("while kill -0 {}; do sleep 0.05; done", pid.as_str().unwrap());
    let gone = sandbox.call("execute", json!({"command": wait, "timeout": 60})).await.result();
    assert_eq!(gone["exit_code"], 0);
}

#[tokio::test]
async fn a_command_that_loses_its_sandbox_has_no_exit_code() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let execute = json!({"command": "touch /tmp/one; sleep 300"});
    let run = json!({"command": "touch /tmp/two; sleep 300", "check": "silent"});
    let stop = async {
        sandbox.0.sh("until [ -e /tmp/one -a -e /tmp/two ]; do sleep 0.05; done").await;
        sandbox.call("stop", json!({})).await.result()
    };

    let (executed, ran, _) =
        tokio::join!(sandbox.call("execute", execute), sandbox.call("run_in_session", run), stop);

    executed.failure("sandbox_stopped");
    ran.failure("sandbox_stopped");
}

#[tokio::test]
async fn a_command_resent_with_its_idempotency_key_runs_once() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    for route in ["execute", "execute", "run_in_session", "run_in_session"] {
        let request = sandbox.request(route, json!({"command": format!("echo {route} >> /tmp/n")}));
        Reply::to(request.header("idempotency-key", route)).await.result();
    }
    assert_eq!(sandbox.sh("cat /tmp/n").await, "execute\nrun_in_session");
}

#[tokio::test]
async fn the_first_poll_of_a_short_job_finds_it_finished() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let long = sandbox.sh("nohup sleep 600 >/dev/null 2>&1 & echo $!; disown").await;
    let short = sandbox.sh("nohup sleep 0.2 >/dev/null 2>&1 & echo $!; disown").await;
    sandbox.run(&format!("kill -0 {short}")).await.failure("command_failed");
    sandbox.run(&format!("kill -0 {long}")).await.result();
}
