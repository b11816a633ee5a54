//! Interactive programs, such as a debugger, driven one line at a time.
//!
//! A session's shell has no terminal, so the program runs as a separate process on its own
//! terminal, with the session's directory, variables and user. Any replica can find the process by
//! its tag.

use std::time::Duration;

use futures::TryStreamExt;
use regex::bytes::Regex;
use sandgate_control::{Error, Handle, Result, SessionCommand};
use sandgate_link::calls::{
    Ending, Env, Input, Offsets, OutputEvent, ProcessSpec, Program, ReadOutput, Selector,
    SessionOptions, TerminalSize,
};

const TERMINAL: TerminalSize = TerminalSize { columns: 80, rows: 24 };
/// How far back into earlier output a match may begin, which keeps the search linear.
const LOOKBACK: usize = 4096;
const DESCRIBE_SESSION: &str =
    r#"command printf '%s\0' "${BASH:-sh}" "$PWD" "$(id -u)"; command cat /proc/self/environ"#;

pub(super) struct Interaction {
    pub session: String,
    pub open_with: Option<SessionOptions>,
    /// The input for the session's program or, if none is running, the command that starts the program.
    pub line: String,
    /// Regular expressions. The first match ends the wait.
    pub expect: Vec<String>,
    pub timeout: Option<Duration>,
}

/// The program's output since the line was sent, and why the wait ended.
pub(super) struct Answer {
    pub output: Vec<u8>,
    pub until: WaitEnd,
}

pub(super) enum WaitEnd {
    Matched(Vec<u8>),
    Ended(Ending),
    /// The program keeps running.
    Timeout,
}

pub(super) async fn interact(sandbox: &Handle, interaction: Interaction) -> Result<Answer> {
    let Interaction { session, open_with, line, expect, timeout } = interaction;
    let patterns = Vec::from_iter(expect.iter().map(|pattern| format!("(?s:{pattern})")));
    let pattern = (!expect.is_empty()).then(|| Regex::new(&patterns.join("|"))).transpose();
    let pattern = pattern.map_err(|cause| Error::invalid("expect", cause))?;

    let mut output = Vec::new();
    let exchange = async {
        let (process, from) = type_line(sandbox, session, open_with, line).await?;
        let read = ReadOutput { process, from: Some(from), follow: true };
        listen(sandbox, read, pattern.as_ref(), &mut output).await
    };
    let until = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), exchange).await;
    Ok(Answer { until: until.unwrap_or(Ok(WaitEnd::Timeout))?, output })
}

/// Sends the line or starts the program. Returns the process, and the offsets at which its answer begins.
async fn type_line(
    sandbox: &Handle,
    session: String,
    open_with: Option<SessionOptions>,
    line: String,
) -> Result<(Selector, Offsets)> {
    let found = sandbox.find_process(Selector::Tag(Handle::session_tag(&session))).await?;
    if let Some(running) = found.filter(|found| found.exit.is_none()) {
        let process = Selector::Id(running.id);
        sandbox.write_input(process.clone(), format!("{line}\n").into(), false, None).await?;
        return Ok((process, running.written));
    }
    let spec = terminal_spec(sandbox, session, open_with, &line).await?;
    let started = sandbox.start_process(spec, true, None).await?;
    Ok((Selector::Id(started.id), Offsets::default()))
}

/// How to run `command` on a terminal as the session's shell would.
async fn terminal_spec(
    sandbox: &Handle,
    session: String,
    open_with: Option<SessionOptions>,
    command: &str,
) -> Result<ProcessSpec> {
    let tag = Some(Handle::session_tag(&session));
    let describe = SessionCommand {
        session,
        open_with,
        command: DESCRIBE_SESSION.into(),
        merge_output: false,
        timeout: None,
        idempotency_key: None,
    };
    let described = sandbox.run_in_session(describe).await?;
    let fields = String::from_utf8_lossy(&described.stdout);
    let fields = Vec::from_iter(fields.split('\0'));
    let (Ending::Exited(0), [shell, cwd, uid, variables @ ..]) = (described.ending, &*fields)
    else {
        let cause = String::from_utf8_lossy(&described.stderr);
        return Err(Error::invalid("session", format!("its state cannot be read: {cause}")));
    };
    let variables = variables.iter().filter_map(|variable| variable.split_once('='));
    let env = variables.chain([("TERM", "dumb")]).map(|(name, value)| (name.into(), value.into()));
    // An echo of the typed line would count as output, and could match a pattern.
    let script = format!("stty -echo 2>/dev/null\n{command}");
    Ok(ProcessSpec {
        program: Program::Argv(vec![shell.to_string(), "-c".into(), script]),
        cwd: Some(cwd.to_string()),
        env: Env::from_iter(env),
        user: Some(uid.to_string()),
        tag,
        input: Input::Terminal(TERMINAL),
        timeout: None,
    })
}

async fn listen(
    sandbox: &Handle,
    read: ReadOutput,
    pattern: Option<&Regex>,
    output: &mut Vec<u8>,
) -> Result<WaitEnd> {
    let (_, mut events) = sandbox.read_output(read).await?;
    while let Some(event) = events.try_next().await? {
        let data = match event {
            OutputEvent::Data { data, .. } => data,
            OutputEvent::Exit(exit) => return Ok(WaitEnd::Ended(exit.ending)),
        };
        if output.len() > sandbox.output_cap() {
            let (head, tail) = (output.len() / 4, output.len() * 3 / 4);
            output.splice(head..tail, *b"\n[... output cut ...]\n");
        }
        let from = output.len().saturating_sub(LOOKBACK);
        output.extend_from_slice(&data);
        if let Some(found) = pattern.and_then(|pattern| pattern.find_at(output, from)) {
            let (start, matched) = (found.start(), found.as_bytes().to_vec());
            output.truncate(start);
            return Ok(WaitEnd::Matched(matched));
        }
    }
    Err(Error::BadReply("the output ended before the program did".into()))
}
