//! Tables of commands and their replies. Many share one sandbox, each in a session of its own.

use sandgate_harness::{Output, Sandbox, json, on_gvisor};

/// A command, its exit code, and its standard output less the last line end.
pub(crate) type Step = (&'static str, i32, &'static str);

/// Plays each dialogue in a new session.
pub(crate) async fn play(sandbox: &Sandbox, dialogues: &[&[Step]]) {
    for dialogue in dialogues {
        let session = format!("{:08x}", rand::random::<u32>());
        for &(command, exit_code, stdout) in *dialogue {
            let output = sandbox
                .exec(json!({"command": command, "session": session, "timeout_s": 60}))
                .await;
            let got =
                (output.exit_code, output.stdout.strip_suffix('\n').unwrap_or(&output.stdout));
            assert_eq!(
                got,
                (Some(exit_code), stdout),
                "{command:?} in {dialogue:#?} gave {output:?}"
            );
        }
    }
}

/// Tries something on the image's bash, if it has one, and then on its `sh`.
pub(crate) async fn on_each_shell(sandbox: &Sandbox, check: impl AsyncFn(&str)) {
    if has_bash(sandbox).await {
        check("bash").await;
        // An ordinary user's `host` sandbox can't change the machine's programs.
        sandbox.run("rm -f /bin/bash /usr/bin/bash").await;
    }
    if !has_bash(sandbox).await {
        check("sh").await;
    }
}

pub(crate) async fn has_bash(sandbox: &Sandbox) -> bool {
    sandbox.run("test -x /bin/bash").await.exit_code == Some(0)
}

/// Runs a command that is to time out, alone or in a session.
pub(crate) async fn time_out(sandbox: &Sandbox, session: Option<&str>, command: &str) -> Output {
    // On a busy machine, gVisor can take more than a second to start a program.
    let seconds = if on_gvisor() { 5 } else { 1 };
    let output =
        sandbox.exec(json!({"command": command, "session": session, "timeout_s": seconds})).await;
    assert_eq!((&*output.ended, output.exit_code), ("timeout", None), "{command}: {output:?}");
    output
}

/// The argument of every `sleep` that is running, in order.
pub(crate) async fn sleepers(sandbox: &Sandbox) -> Vec<String> {
    let list = r"for p in /proc/[0-9]*; do tr '\0' ' ' <$p/cmdline; echo; done 2>/dev/null | sort";
    let commands = sandbox.sh(list).await;
    commands.lines().filter_map(|line| Some(line.strip_prefix("sleep ")?.trim().into())).collect()
}
