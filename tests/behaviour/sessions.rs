//! Shell sessions: what they keep, and how they end.

use futures::future::join_all;
use sandgate_harness::{Gateway, eventually, json};

use crate::dialogue::{Step, has_bash, on_each_shell, play, sleepers, time_out};

const EVERYDAY: &[&[Step]] = &[
    &[
        (
            "cd /etc; A=1; export B=2; f() { echo f$1; }; alias a='echo a'; set -- x y; umask 027",
            0,
            "",
        ),
        ("pwd; echo $A $2; sh -c 'echo $A$B'; f 1; a; umask", 0, "/etc\n1 y\n2\nf1\na\n0027"),
    ],
    &[
        ("(exit 7)", 7, ""),
        ("echo $?", 0, "7"),
        ("no_such_cmd", 127, ""),
        ("# a note", 0, ""),
        ("", 0, ""),
    ],
    &[("sleep 0.1 & p=$!", 0, ""), ("test $! = $p && wait $p", 0, "")],
    &[("cat >/tmp/h <<'X'\n$HOME y\nX", 0, ""), ("cat /tmp/h", 0, "$HOME y")],
    &[("cat <<X\nunfinished", 0, "unfinished"), ("echo next", 0, "next")],
    &[("cat; read v; echo rc=$?", 0, "rc=1"), ("echo next", 0, "next")],
    &[("echo \"ok!go\" '\t' '\u{3}\u{4}\u{1b}\r' é", 0, "ok!go \t \u{3}\u{4}\u{1b}\r é")],
    &[("echo a \\\n b # c", 0, "a b"), ("printf 'no line end'", 0, "no line end")],
    &[("ls /proc/self/fd", 0, "0\n1\n2\n3")],
    &[("echo $(grep -E '^Sig(Ign|Blk)' /proc/self/status | cut -f2 | tr -d 0).", 0, ".")],
    &[("A=1; return 3; echo rest", 3, ""), ("echo $A", 0, "1")],
    &[("A=1; exit 5", 5, ""), ("echo fresh$A", 0, "fresh")],
    &[("A=1; exec echo last", 0, "last"), ("echo fresh$A", 0, "fresh")],
    &[
        ("set -eu; A=1", 0, ""),
        ("false && true", 1, ""),
        ("echo $? $A", 0, "1 1"),
        ("if", 2, ""),
        ("echo $A; false; echo rest", 1, "1"),
        ("echo fresh$A", 0, "fresh"),
    ],
];

#[tokio::test]
async fn a_session_runs_commands_as_one_script_would() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    on_each_shell(&sandbox, async |shell| {
        play(&sandbox, EVERYDAY).await;

        let output = sandbox.run_in(shell, "echo out; echo err >/dev/stderr").await;
        assert_eq!((&*output.stdout, &*output.stderr), ("out\n", "err\n"));
        assert!(!output.shell_replaced && sandbox.run_in(shell, "exit").await.shell_replaced);

        let output = sandbox.run_in(shell, "A=1; echo ${unset?}; echo rest").await;
        assert!(output.exit_code > Some(0) && output.stdout.is_empty(), "{output:?}");
        assert_eq!(sandbox.run_in(shell, "echo $A").await.success(), "1");

        let long = format!("n=0\n{}echo $n", "n=$((n+1))\n".repeat(30_000));
        assert_eq!(sandbox.run_in(shell, &long).await.success(), "30000");

        // Jobs end while the shell waits for its next command.
        let jobs = sandbox
            .run_in(shell, "for i in $(seq 60); do sleep 7760 & printf '%s ' $!; done")
            .await;
        sandbox
            .sh(&format!("for job in {}; do kill -9 $job; sleep 0.01; done", jobs.success()))
            .await;
        let output = sandbox.run_in(shell, "echo $n").await;
        assert_eq!((&*output.stdout, &*output.stderr), ("30000\n", ""));
    })
    .await;
}

#[tokio::test]
async fn a_syntax_error_runs_nothing_and_harms_nothing() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let long = ":\n".repeat(50_000) + "fi";
    let faults = [
        "echo \"open",
        "if true",
        "}",
        "}; {",
        ")",
        "fi",
        ";; esac",
        "echo $(",
        "a=(;)",
        "true && ;",
        "echo `",
        &long,
    ];
    on_each_shell(&sandbox, async |shell| {
        sandbox.run_in(shell, "A=1").await;
        for fault in faults {
            let output = sandbox.run_in(shell, &format!("A=2; echo ran\n{fault}\nA=3")).await;
            assert_eq!((output.exit_code, &*output.stdout), (Some(2), ""), "{fault:.20}");
            assert!(!output.stderr.is_empty());
            assert_eq!(sandbox.run_in(shell, "echo $? $A").await.success(), "2 1", "{fault:.20}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_timeout_keeps_the_session_and_earlier_jobs() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let stuck = [
        "while :; do :; done",
        "sleep 7772 & setsid sleep 7773 & wait",
        "trap '' TERM INT; sleep 7771 | cat",
        "f() { for i in 1 2; do x=$(sleep 7774) || A=2; done; }; f",
        "set -e; sleep 7775",
    ];
    on_each_shell(&sandbox, async |shell| {
        join_all(stuck.map(async |command| {
            let session = format!("{shell} {command}");
            sandbox.run_in(&session, "cd /tmp; A=1; sleep 7770 & job=$!").await;
            let output =
                time_out(&sandbox, Some(&session), &format!("echo step1; {command}\nA=2")).await;
            assert_eq!((&*output.stdout, &*output.stderr), ("step1\n", ""), "{command}");
            let after = sandbox.run_in(&session, "echo $A $PWD; kill $job").await;
            assert_eq!(after.success(), "1 /tmp", "{command} on {shell}");
        }))
        .await;
        eventually("nothing is left", async || sleepers(&sandbox).await.is_empty()).await;

        assert!(time_out(&sandbox, Some(shell), "kill -STOP $$").await.shell_replaced);
        assert_eq!(sandbox.run_in(shell, "echo ok").await.success(), "ok");
    })
    .await;
}

#[tokio::test]
async fn a_timeout_reaches_the_session_of_another_user() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    on_each_shell(&sandbox, async |shell| {
        sandbox.exec(json!({"command": "A=1", "session": shell, "user": "65534"})).await.success();
        assert!(
            !time_out(&sandbox, Some(shell), "setsid sleep 7773 & sleep 7774").await.shell_replaced
        );
        eventually("nothing is left", async || sleepers(&sandbox).await.is_empty()).await;
        assert_eq!(sandbox.run_in(shell, "echo $A >/dev/stdout").await.success(), "1");
    })
    .await;
}

#[tokio::test]
async fn commands_queue_in_a_session_and_block_no_other() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    let first =
        sandbox.run_in("a", ": >/tmp/begun; until test -e /tmp/go; do sleep 0.1; done; n=0");
    let rest = async {
        eventually("it has begun", async || sandbox.read("/tmp/begun").await.status == 200).await;
        let queued = join_all((0..20).map(|_| sandbox.run_in("a", "n=$((n+1)); echo $n")));
        tokio::join!(queued, sandbox.run_in("b", ": >/tmp/go")).0
    };
    let (_, queued) = tokio::join!(first, rest);
    let mut counts: Vec<u32> =
        queued.iter().map(|output| output.success().parse().unwrap()).collect();
    counts.sort();
    assert_eq!(counts, (1..=20).collect::<Vec<_>>());
}

#[tokio::test]
async fn closing_a_session_ends_its_command_and_jobs_but_not_those_under_nohup() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;

    sandbox.run_in("a", "A=1; nohup sleep 7770 >/dev/null 2>&1 & sleep 7771 &").await;
    let close = async {
        eventually("all three run", async || sleepers(&sandbox).await.len() == 3).await;
        sandbox.client.delete(&sandbox.path("/sessions/a")).await.ok()
    };
    let (running, _) = tokio::join!(sandbox.run_in("a", "sleep 7772"), close);
    assert_eq!(running.ended, "signaled");
    eventually("one is left", async || sleepers(&sandbox).await == ["7770"]).await;
    assert_eq!(sandbox.run_in("a", "echo fresh$A").await.success(), "fresh");
}

#[tokio::test]
async fn a_session_reads_bashrc_as_an_interactive_bash_would() {
    let gateway = Gateway::start().await;
    let env = json!({"HOME": "/tmp/home", "PATH": "/opt/a:/usr/bin:/bin"});
    let sandbox = gateway.sandbox_with(json!({"env": env})).await;
    let bashrc = r#"case $- in *i*) ;; *) return;; esac; [ -z "$PS1" ] && return
        echo a banner; read -r answer; exec 2>/dev/null; PATH=$PATH:/opt/b"#;
    sandbox.write("/tmp/home/.bashrc", bashrc).await.ok();

    let added = if has_bash(&sandbox).await { ":/opt/b" } else { "" };
    assert_eq!(
        sandbox.run_in("a", "echo $PATH").await.success(),
        format!("/opt/a:/usr/bin:/bin{added}")
    );
    let again = sandbox.run_in("a", "PATH=/bin; . ~/.bashrc >/dev/null; echo $PATH").await;
    assert_eq!(again.success(), "/bin:/opt/b");
    sandbox.run_in("a", "exit").await;
    assert_eq!(sandbox.sh("ls -A ~").await, ".bashrc");

    sandbox.write("/tmp/home/.bashrc", "exit 1").await.ok();
    assert_eq!(sandbox.run_in("b", "echo usable").await.success(), "usable");
}
