//! Agents type anything into a shell. Whatever state they leave, the next command works.

use sandgate_harness::{Gateway, Sandbox};

use crate::dialogue::{Step, on_each_shell, play};

/// After each of these, the same shell runs the next command.
const HARMLESS: &[&str] = &[
    "set -a -C -f -u",
    "set -e",
    "set -x",
    "set -v",
    "set -o vi",
    "IFS=0123456789",
    "PATH=",
    "unset PATH HOME PS1 IFS",
    "readonly PS1",
    "PS1='$(cat)' PS2='$(exit)' PS4=",
    "exec >/dev/null 2>&1 </dev/zero",
    "exec <&- >&- 2>&-",
    "exec 3>&1 4>&2 5<&0 9>/dev/null",
    "trap 'echo trapped' INT TERM HUP EXIT",
    "trap '' INT CHLD PIPE",
    "kill $$",
    "alias command=false builtin=false .=false exec=false unset=false return=false eval=false",
    "command() { :; }; builtin() { :; }; printf() { :; }; cat() { :; }",
    "mkdir /tmp/gone; cd /tmp/gone; rmdir /tmp/gone",
    "umask 777",
    "ulimit -n 32",
    "ulimit -f 0",
];

const HARMLESS_IN_BASH: &[&str] = &[
    "set -euo pipefail",
    "set -o posix",
    "set -H -o history",
    "set -m -b -k -n",
    "set -ET; trap 'x=1' DEBUG ERR RETURN",
    "shopt -s extglob failglob nocasematch lastpipe; shopt -u expand_aliases",
    "PROMPT_COMMAND='cat; exit' PS0='$(cat)' TMOUT=1",
    "BASH_XTRACEFD=2; set -x",
    "enable -n . source builtin command exec eval return printf read kill trap",
    "exec() { :; }; eval() { :; }; return() { :; }; .() { :; }",
    "exec 10>&- 11>&- 12>&-",
    "for fd in {3..255}; do eval \"exec $fd>&-\"; done",
    "exec > >(cat >/dev/null) 2>&1",
];

/// These leave a shell that can run nothing, so the next command gets a fresh one.
const FATAL: &[&str] = &["ulimit -n 3"];
const FATAL_IN_BASH: &[&str] = &["set -r", "set -t", "shopt -s extdebug; trap false DEBUG"];

const KEPT_IN_BASH: &[&[Step]] = &[
    &[
        ("declare -A m=([k]=v); a=(x y); pushd /etc >/dev/null", 0, ""),
        ("echo ${m[k]} ${a[1]} ${#DIRSTACK[@]}", 0, "v y 2"),
    ],
    &[
        ("exec 10>/tmp/10 11>/tmp/11", 0, ""),
        ("echo a >&10; echo b >&11; cat /tmp/10 /tmp/11", 0, "a\nb"),
    ],
    &[("coproc cat", 0, ""), ("echo hi >&${COPROC[1]}; read -u ${COPROC[0]} l; echo $l", 0, "hi")],
    &[
        ("PS1=p PROMPT_COMMAND='echo prompt'", 0, ""),
        ("echo $PS1 $PROMPT_COMMAND", 0, "p echo prompt"),
    ],
    &[("trap 'echo line $LINENO' ERR", 0, ""), ("true\nfalse", 1, "line 2"), ("true", 0, "")],
    &[("trap 'echo bye' EXIT", 0, ""), ("exit 4", 4, "bye")],
    &[("shopt -s extglob\necho /et@(c)", 0, "/etc"), ("echo /e+(t)c", 0, "/etc")],
    &[("A=1", 0, ""), ("[[ a", 2, ""), ("a=(", 2, ""), ("echo $A", 0, "1")],
    &[("set -euo pipefail", 0, ""), ("echo a", 0, "a"), ("false", 1, ""), ("echo b", 0, "b")],
];

#[tokio::test]
async fn no_state_breaks_a_session() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    on_each_shell(&sandbox, async |shell| {
        let in_bash = |list: &'static [&'static str]| if shell == "bash" { list } else { &[] };
        for state in HARMLESS.iter().chain(in_bash(HARMLESS_IN_BASH)) {
            assert_eq!(
                after(&sandbox, shell, state).await,
                ("[1]\n".into(), false),
                "{state} on {shell}"
            );
        }
        for state in FATAL.iter().chain(in_bash(FATAL_IN_BASH)) {
            assert_eq!(
                after(&sandbox, shell, state).await,
                ("[]\n".into(), true),
                "{state} on {shell}"
            );
        }
    })
    .await;
}

/// The next command's output, and whether the shell was replaced on the way.
async fn after(sandbox: &Sandbox, shell: &str, state: &str) -> (String, bool) {
    let session = format!("{shell} {state}");
    let first = sandbox.run_in(&session, &format!("A=1; {state}")).await;
    let failure = sandbox.run_in(&session, "! A=${A-}").await;
    assert_eq!((failure.exit_code, &*failure.stdout), (Some(1), ""), "{session}: {failure:?}");
    let next = sandbox.run_in(&session, r#"echo "[${A-}]""#).await;
    // At most the shell's trace of the command itself.
    assert!(next.stderr.lines().all(|line| line.contains("echo")), "{session}: {next:?}");
    (next.stdout, first.shell_replaced || failure.shell_replaced || next.shell_replaced)
}

#[tokio::test]
async fn state_carries_over_to_the_next_command() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    on_each_shell(&sandbox, async |shell| {
        let descriptors: &[Step] = &[("exec 3>/tmp/3", 0, ""), ("echo x >&3; cat /tmp/3", 0, "x")];
        let traps: &[Step] = &[("trap 'echo usr1' USR1", 0, ""), ("kill -USR1 $$; :", 0, "usr1")];
        play(&sandbox, &[descriptors, traps]).await;
        play(&sandbox, if shell == "bash" { KEPT_IN_BASH } else { &[] }).await;
    })
    .await;
}
