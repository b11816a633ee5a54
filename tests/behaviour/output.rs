//! Large, binary and endless output, alone and in a session.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandgate_harness::{Gateway, json};

use crate::dialogue::time_out;

const WAYS: [Option<&str>; 2] = [None, Some("main")];
const CAP: usize = 16 << 20;

#[tokio::test]
async fn output_arrives_whole_and_unchanged() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let numbers: String = (1..=300_000).map(|n| format!("{n}\n")).collect();

    for session in WAYS {
        let run = |command: &str| sandbox.exec(json!({"command": command, "session": session}));
        let odd = r"printf ' a\377\000b\r\n\033[1m '";
        assert_eq!(run(odd).await.stdout, " a\\xff\0b\r\n\u{1b}[1m ");
        let raw = json!({"command": odd, "session": session, "output_encoding": "base64"});
        let raw = BASE64_STANDARD.decode(sandbox.exec(raw).await.stdout).unwrap();
        assert_eq!(raw, b" a\xff\0b\r\n\x1b[1m ");

        let output = run(r"printf x; yes é | head -n 100000 | tr -d '\n'").await;
        assert!(output.stdout == format!("x{}", "é".repeat(100_000)));

        for _ in 0..3 {
            let output = run("seq 300000 >&2 & seq 300000; wait").await;
            assert!(output.stdout == numbers && output.stderr == numbers && !output.truncated);
        }
    }
}

#[tokio::test]
async fn past_the_cap_the_head_and_tail_are_kept() {
    const FLOOD: usize = 500_000_000;
    let gateway = Gateway::start().await;
    // Too little memory to hold it all.
    let sandbox = gateway.sandbox_with(json!({"memory": "256Mi"})).await;

    for session in WAYS {
        let command = format!(
            "echo START; yes {} | head -c {FLOOD}; echo END; echo err >&2; (exit 4)",
            "y".repeat(999)
        );
        let output = sandbox.exec(json!({"command": command, "session": session})).await;
        assert_eq!((output.exit_code, output.truncated, &*output.stderr), (Some(4), true, "err\n"));
        let mark = format!("\n[... {} bytes cut ...]\n", FLOOD + "START\nEND\n".len() - CAP);
        let (head, tail) = output.stdout.split_once(&mark).expect("the cut is marked");
        assert!(head.starts_with("START\n") && tail.ends_with("y\nEND\n"));
        assert_eq!(head.len() + tail.len(), CAP);
    }
}

#[tokio::test]
async fn endless_output_holds_up_neither_a_timeout_nor_a_reply() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let flood = format!("yes {}", "y".repeat(999));

    for session in WAYS {
        assert!(time_out(&sandbox, session, &flood).await.stdout.starts_with("yyy"));

        let start = format!("{flood} >&2 & echo $!");
        let job = sandbox.exec(json!({"command": start, "session": session})).await;
        let stop = format!("kill {} && echo stopped", job.success());
        let output = sandbox.exec(json!({"command": stop, "session": session})).await;
        assert_eq!((&*output.stdout, &*output.stderr), ("stopped\n", ""));
    }
}
